"""Just below each limit a kernel works. Past it, it is refused before anything is compiled."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxext as jx
from jaxext._compiler.analysis import limits
from jaxext._compiler.ir import values
from tests.kernels.helpers import as_kernel, assert_close, compiled, f32, i32, normal, run


def chain(length):
    """A function of `length` operations, each of which needs the one before."""

    def fn(x):
        y = x
        for _ in range(length // 2):
            y = lax.sub(x, lax.abs(y))
        return y

    return fn


def test_a_body_deeper_than_the_python_stack():
    length, x = 1500, np.arange(-8, 9, dtype=np.int32)
    expected = x
    for _ in range(length // 2):
        expected = x - np.abs(expected)
    assert_close(run(as_kernel(chain(length), "cpu"), x), expected, 0)


@compiled
def test_a_derivative_may_be_longer_than_a_body(backend, monkeypatch):
    monkeypatch.setattr(limits, "MAX_OPERATIONS", 50)
    gradient = lambda fn: run(jax.grad(lambda x: fn(x).sum()), -np.abs(normal(3)))
    assert_close(gradient(as_kernel(chain(46), backend)), gradient(chain(46)))
    with pytest.raises(ValueError, match="5. operations.*at most 50.*fori_loop"):
        jax.eval_shape(as_kernel(chain(50), backend), normal(3))


def test_the_largest_tile():
    def flip(size):
        @jx.kernel(out_shape=i32(), scratch_shapes=jax.ShapeDtypeStruct((size,), np.int8))
        def kernel(at, out, tile):
            tile[...] = (lax.iota(np.int32, size) & 1).astype(np.int8)
            tile[at[...]] = np.int8(5)
            out[...] = tile[...].astype(np.int32).sum()

        return kernel

    assert run(flip(limits.MAX_TILE), limits.MAX_TILE - 2) == limits.MAX_TILE // 2 + 5
    with pytest.raises(ValueError, match=r"test_limits.py:\d+ has the shape.*smaller blocks"):
        jax.eval_shape(flip(limits.MAX_TILE + 1), 0)


def test_too_much_scratch():
    def body(at, out, scratch):
        scratch[at[...], 0] = 1.0
        out[...] = scratch[0, 0]

    with pytest.raises(ValueError, match="bytes of scratch"):
        jax.eval_shape(jx.kernel(body, out_shape=f32(), scratch_shapes=f32(2**15, 2**15)), 0)


@pytest.mark.parametrize("shape", [(2**31 + 2**16,), (2**15 + 1, 2**16)], ids=["long", "wide"])
def test_more_cells_than_an_int32_counts(shape):
    """The zeros take no memory until they are touched, and JAX borrows an aligned array."""
    raw = np.zeros(2**31 + 2**16 + 64, np.int8)
    cells = raw[-raw.ctypes.data % 64 :][: 2**31 + 2**16]
    cells[2**31 + 3], cells[-1] = 7, 9
    block = 2**16
    spec = jx.BlockSpec((None, block) if shape[1:] else (block,), lambda i: (i, 0)[: len(shape)])

    @jx.kernel(out_shape=i32(3), grid=2**15 + 1, in_specs=[spec, None, None], backend="cpu")
    def kernel(x, whole, at, out):
        jx.atomic_add(out, 0, x[3].astype(np.int32))
        jx.atomic_max(out, 1, whole[tuple(at[...])].astype(np.int32))
        jx.atomic_max(out, 2, whole[tuple(-jnp.ones_like(at[...]))].astype(np.int32))

    with jax.enable_x64(len(shape) == 1):
        x = jax.device_put(cells.reshape(shape), may_alias=True)
        at = np.array(np.unravel_index(2**31 + 3, shape))
        assert kernel(x, x, at).tolist() == [7, 7, 9]


@compiled
@pytest.mark.slow  # It takes 2 GiB or more.
@pytest.mark.parametrize("shape", [(2**31 + 2**16,), (2**15 + 1, 2**16)], ids=["long", "wide"])
def test_writing_more_cells_than_an_int32_counts(backend, shape):
    @jx.kernel(out_shape=(jax.ShapeDtypeStruct(shape, np.int8), i32(2)), backend=backend)
    def kernel(at, out, found):
        cells = tuple(at[...])
        out[cells] = jnp.array([3, 4], np.int8)
        jx.atomic_add(out, cells, jnp.array([10, 20], np.int8))
        found[...] = out[cells].astype(np.int32)

    flat = [5, 2**31 + 3]
    with jax.enable_x64(len(shape) == 1):
        out, found = kernel(np.array(np.unravel_index(flat, shape)))
    out = np.asarray(out).ravel()
    assert out[flat].tolist() == found.tolist() == [13, 24]
    assert np.count_nonzero(out) == 2


def test_a_body_that_explodes_when_it_is_inlined(monkeypatch):
    monkeypatch.setattr(values, "MAX_STEPS", 5000)
    fn = jnp.sin
    for _ in range(40):
        fn = jax.jit(lambda x, fn=fn: fn(fn(x)))
    with pytest.raises(ValueError, match="body: compiling it takes more than 5,000.*fori_loop"):
        jax.eval_shape(as_kernel(fn, None), 1.0)


def test_nesting_past_the_stack_is_refused():
    def body(x, out, depth=400):
        jx.when(x[...] > depth)(lambda: body(x, out, depth - 1) if depth else None)

    with pytest.raises(ValueError, match="nested too deeply"):
        jx.kernel(lambda x, out: body(x, out), out_shape=f32())(1.0)


def test_too_many_large_values_at_once():
    def fn(x):
        tiles = [jnp.sin(x + k + lax.iota(np.float32, 2**26)) for k in range(40)]
        return sum(tiles[::-1]).sum()

    with pytest.raises(ValueError, match="bytes of values at once.*smaller blocks"):
        jax.eval_shape(as_kernel(fn, None), 1.0)
