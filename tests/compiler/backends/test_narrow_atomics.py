"""Atomics on a few narrow cells, from many programs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxext as jx
from tests.kernels.helpers import everywhere, run

FLOATS = ["bfloat16", "float16"]
INTEGERS = ["int8", "uint8", "int16", "uint16"]
UFUNCS = {"add": np.add, "max": np.maximum, "min": np.minimum}
BITWISE = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


@everywhere
@pytest.mark.parametrize("dtype", FLOATS)
def test_ones_sum_into_a_scalar(backend, dtype):
    @jx.kernel(out_shape=jax.ShapeDtypeStruct((), dtype), grid=256, backend=backend)
    def count(x, out):
        jx.atomic_add(out, (), x[jx.program_id(0)])

    assert run(count, jnp.ones(256, dtype)) == 256


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", ["bool", *FLOATS, *INTEGERS])
@pytest.mark.parametrize(("programs", "shape"), [(5, ()), (257, ()), (2**18, ()), (2**17, (3,))])
def test_every_atomic_on_cpu(change_host, dtype, programs, shape):
    """The long grids get several threads, each with a private copy of the cells."""
    change_host(cores=3)
    ufuncs = {"bool": BITWISE} | dict.fromkeys(FLOATS, UFUNCS)
    ufuncs = ufuncs.get(dtype, UFUNCS | BITWISE)
    x = np.zeros((programs, *shape), jnp.dtype(dtype))
    x[[0, programs // 2, -1]] = np.array([3, -7, 33]).reshape(3, *[1] * len(shape)).astype(x.dtype)
    cell = jax.ShapeDtypeStruct(shape, dtype)

    @jx.kernel(out_shape=dict.fromkeys(ufuncs, cell), grid=programs, backend="cpu")
    def combine(x, outs):
        for name, out in outs.items():
            getattr(jx, f"atomic_{name}")(out, ..., x[jx.program_id(0)])

    for name, found in run(combine, x).items():
        np.testing.assert_array_equal(found, ufuncs[name].reduce(x, 0, x.dtype), name)


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS])
def test_old_values_on_cpu(dtype):
    cell, row = jax.ShapeDtypeStruct((), dtype), jax.ShapeDtypeStruct((100, 3), dtype)

    @jx.kernel(out_shape=(cell, cell, cell, row), grid=100, backend="cpu")
    def take_turns(x, total, last, claimed, old):
        i = jx.program_id(0)
        old[i, 0] = jx.atomic_add(total, (), jnp.ones((), dtype))
        old[i, 1] = jx.atomic_xchg(last, (), x[i] + 1)
        old[i, 2] = jx.atomic_cas(claimed, x[i], x[i] + 1)

    *cells, old = run(take_turns, jnp.arange(100, dtype=dtype))
    assert [int(x) for x in cells] == [100] * 3
    np.testing.assert_array_equal(old.astype(int), np.arange(100).repeat(3).reshape(100, 3))
