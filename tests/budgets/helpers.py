import re

import jax
import numpy as np

import jaxext as jx


def normal(*shape, scale=1.0):
    return jax.numpy.asarray(np.random.default_rng(sum(shape)).normal(0, scale, shape), "float32")


def run(fn, *args):
    """The results of a compiled function, and its temporary bytes."""
    compiled = jax.jit(fn).lower(*args).compile()
    return compiled(*args), compiled.memory_analysis().temp_size_in_bytes


def assert_close(found, expected, tolerance=1e-4):
    def compare(x, y):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        np.testing.assert_allclose(x, y, 0, tolerance * max(np.abs(y).max(), 1e-3))

    jax.tree.map(compare, found, expected)


def smallest_in(error):
    return int(re.findall(r"would is (\d+) bytes", str(error))[0])


def quoted_in(error):
    """The smallest budget as the error rounds it, such as "49.2 KiB"."""
    return re.findall(r"would is \d+ bytes \((.*?)\)", str(error))[0]


def check(loss, args, share, reference=None, **options):
    """The gradient fits a share of the memory that it would take, and is the same."""
    expected, plain = run(jax.value_and_grad(reference or loss, **options), *args)
    budgeted = jx.checkpoint(loss, memory_budget=int(share * plain))
    found, memory = run(jax.value_and_grad(budgeted, **options), *args)
    assert_close(found, expected)
    assert memory <= share * plain
