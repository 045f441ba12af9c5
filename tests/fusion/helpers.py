import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxext as jx

XLA = pytest.param("xla", marks=pytest.mark.no_region)


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng([seed, *shape]).normal(size=shape), jnp.float32)


def swing(rate, y, steps=20):
    """A pendulum, with the angle at each step."""
    step = lambda y, _: (y + 0.05 * jnp.stack([y[1], -rate * jnp.sin(y[0])]), y[0])
    return lax.scan(step, y, length=steps)


swings = jax.vmap(swing, (None, 0))


def total(f):
    return lambda *args: sum(jnp.sin(x).sum() for x in jax.tree.leaves(f(*args)))


def assert_same(found, expected, tolerance=1e-4):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        scale = max(float(np.abs(np.nan_to_num(b)).max(initial=0)), 1)
        np.testing.assert_allclose(a, b, 0, tolerance * scale)


def text_of(f, *args):
    return jax.jit(lambda *args: f(*args)).lower(*args).as_text()


def temporaries(f, *args):
    return jax.jit(f).lower(*args).compile().memory_analysis().temp_size_in_bytes


def is_compiled(f, *args):
    """Whether kernels do the work, and XLA has no loop left."""
    text = text_of(f, *args)
    return "jaxext_kernel" in text and "stablehlo.while" not in text


def check(f, *args, programs=None, tolerance=1e-4):
    """Compare with plain `jit`, and give the report.

    There must be a kernel, unless `programs` is 0, and the first has that many.
    """
    assert_same(jx.fuse(f)(*args), jax.jit(f)(*args), tolerance)
    report = jx.explain(jx.fuse(f), *args)
    assert bool(report.kernels) == (programs != 0), report
    assert not programs or report.kernels[0].programs == programs, report
    return report
