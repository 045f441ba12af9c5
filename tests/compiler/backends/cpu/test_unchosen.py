"""The side of a select that no lane chooses is skipped, and the values stay."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies as st
from jax import lax

from jaxext._compiler import pipeline
from jaxext._compiler.backends import debug
from jaxext._compiler.backends.cpu.passes.unchosen import skip_unchosen
from jaxext._compiler.ir.nodes import IfOp
from jaxext._compiler.ir.verify import verify
from tests.compiler.passes.samples import floats, import_kernel
from tests.kernels.helpers import as_kernel, run


def costly(x):
    return jnp.sin(jnp.exp(jnp.cos(x)))


def imported(fn, *shape):
    def body(x, out):
        out[...] = fn(x[...])

    return pipeline.EXPAND(import_kernel(body, floats(*shape)))


@pytest.mark.parametrize(
    ("fn", "branches"),
    [
        (lambda x: jnp.where(x > 0, costly(x), x), 1),
        (lambda x: jnp.where(x > 0, costly(x), costly(-x)), 1),
        (lambda x: jnp.where(x > 0, x * x, x), 0),
        (lambda x: jnp.where(x > 0, costly(x), x) + costly(x), 0),
        (lambda x: jnp.where(jnp.isnan(x) | (x == 0), 1, costly(x)), 0),
        (lambda x: jnp.where(jnp.isfinite(x), x, costly(x)), 1),
    ],
)
def test_only_much_work_that_may_be_unwanted_gets_a_branch(fn, branches):
    assert len(skip_unchosen(imported(fn, 16)).find(IfOp)) == branches


@pytest.mark.slow
@given(st.randoms(use_true_random=True))
def test_selects_that_share_work_and_predicates(rng):
    def fn(x):
        values, tests = [x], [x > 0]
        for _ in range(14):
            a, b = values[-1], rng.choice(values[-4:])
            kind, limit = rng.randrange(6), rng.choice([-9, 0, 9])
            if kind == 0:
                tests.append(rng.choice([b, b.sum(1, keepdims=True) / 9, b[0, 0]]) > limit)
            elif kind == 1:
                values.append(costly(a) + b.mean(0))
            else:
                values.append(jnp.where(rng.choice(tests), *rng.sample([costly(a), b], 2)))
        return values[-1] + rng.choice(values)

    before = imported(fn, 3, 8)
    verify(after := skip_unchosen(before))
    for shift in -5, 0, 5:
        x = np.linspace(-1, 1, 24, dtype=np.float32).reshape(3, 8) + shift
        # XLA runs both, and a branch changes which products it fuses with sums.
        np.testing.assert_allclose(*(debug.run_now(k, [x])[0] for k in (before, after)), 0, 1e-5)


def test_a_rare_reset_in_a_loop():
    def rollout(x):
        def step(x, key):
            fresh = jax.random.uniform(key, x.shape)
            return jnp.where(x.sum(1, keepdims=True) > 40, fresh, x + 0.25), x

        return lax.scan(step, x, jax.random.split(jax.random.key(0), 90))

    x = np.arange(48, dtype=np.float32).reshape(3, 16) / 32
    for found, expected in zip(run(as_kernel(rollout, "cpu"), x), rollout(x), strict=True):
        np.testing.assert_array_equal(found, expected)
