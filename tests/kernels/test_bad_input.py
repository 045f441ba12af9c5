"""Bad input gets an error at trace time that names the argument and the fix."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxext as jx

X = np.arange(4.0, dtype=np.float32)
Spec = jx.BlockSpec


def copy(x, out):
    out[...] = x[...]


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        (dict(out_shape=(X, X)), TypeError, r"3 refs \(1 for inputs, 2 for outputs"),
        (dict(scratch_shapes=X), TypeError, "1 for scratch"),
        (dict(out_shape=4), TypeError, "`out_shape` holds 4.*ShapeDtypeStruct"),
        (dict(out_shape=(4,)), TypeError, "`out_shape` holds 4.*ShapeDtypeStruct"),
        (dict(out_shape=jnp.float32), TypeError, "`out_shape`"),
        (dict(out_shape=lambda: X), TypeError, "`out_shape` is a function.*1 argument"),
        (dict(out_shape=np.array(["a"])), TypeError, "`out_shape` has the dtype"),
        (dict(grid=2.0), TypeError, "`grid` must be integers"),
        (dict(grid=lambda x: x[0]), TypeError, "`grid`.*traced size must be an integer"),
        (dict(grid=-1), ValueError, r"`grid` is \(-1,\)"),
        (dict(grid=2, sequential=1), ValueError, "`sequential`"),
        (dict(grid=2, sequential=True), ValueError, "`sequential`"),
        (dict(in_specs=Spec((2, 2))), ValueError, "block.*of `x`.*rank"),
        (dict(in_specs=Spec((0,))), ValueError, "block.*of `x` holds 0"),
        (dict(out_specs=Spec((2.0,))), ValueError, "block.*of `out` holds 2.0"),
        (dict(in_specs=[None, None]), ValueError, "`in_specs` has the structure"),
        (dict(in_specs=(2,)), TypeError, "`in_specs` holds 2"),
        (dict(in_specs=Spec(lambda i: i, (4,))), (TypeError, ValueError), "block"),
        (dict(in_specs=Spec((4,), (0,))), TypeError, "`index_map` of `x`"),
        (dict(grid=2, in_specs=Spec((4,), lambda: 0)), TypeError, "`index_map` of `x` must take 1"),
        (dict(grid=2, in_specs=Spec((4,), lambda i: (i, i))), ValueError, "must return 1 integer"),
        (dict(grid=2, in_specs=Spec((4,), lambda i: i / 2)), ValueError, "must return 1 integer"),
        (dict(grid=2, in_specs=Spec((4,), lambda i: None)), ValueError, "must return 1 integer"),
        (dict(input_output_aliases={1: 0}), ValueError, "`input_output_aliases` maps 1 to 0"),
        (dict(input_output_aliases=[0]), TypeError, "`input_output_aliases`"),
        (dict(out_shape=X[:2], input_output_aliases={0: 0}), ValueError, "same shape and dtype"),
        (dict(backend="gpu"), ValueError, "`backend` is 'gpu'. Use one of"),
    ],
)
def test_settings(settings, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(jx.kernel(copy, **{"out_shape": X} | settings), X)


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (lambda x, out: x[...], TypeError, "returned an array, but it must return nothing"),
        (lambda x, out: jx.store(out, ..., 1.0, mask=x[...]), TypeError, "`mask`"),
        (lambda x, out: jx.store(out, ..., 1.0, mask=x[:3] > 0), ValueError, "`mask`"),
        (lambda x, out: jx.store(out, ..., jnp.arange(4)), TypeError, "int32"),
        (lambda x, out: jx.atomic_or(out, ..., x[...]), TypeError, "float32"),
        (lambda x, out: jx.program_id(1), ValueError, r"`axis` is 1.*grid \(2,\)"),
        (lambda x, out: jax.debug.print("{}", x[0]), NotImplementedError, "`jx.debug_print`"),
        (3, TypeError, "`body` must be a function"),
    ],
)
def test_bodies(body, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(jx.kernel(body, out_shape=X, grid=2), X)


def test_arguments():
    kernel = jx.kernel(copy, out_shape=X)
    with pytest.raises(TypeError, match=r"`args\[0\]\['mode'\]` is 'fast'.*keyword"):
        kernel({"mode": "fast"})
    with pytest.raises(TypeError, match="keyword `by` is static"):
        kernel(X, by=jnp.ones(2))
    with pytest.raises(TypeError, match="keyword `by` is static"):
        jax.jit(lambda by: kernel(X, by=by))(1.0)
    with pytest.raises(TypeError, match=r"keywords \['by'\]"):
        kernel(X, by=2)
    with pytest.raises(TypeError, match=r"`args\[0\]` is a view"):
        jax.jit(lambda ref: kernel(ref.at[:4]))(jax.new_ref(jnp.ones(8)))
    with pytest.raises(TypeError, match=r"`args\[0\]` is ShapeDtypeStruct.*not an array"):
        kernel(jax.ShapeDtypeStruct((4,), np.float32))
    with pytest.raises(RuntimeError, match="outside a kernel"):
        jx.program_id(0)


def test_symbolic_sizes():
    (n,) = jax.export.symbolic_shape("n")
    kernel = jx.kernel(copy, out_shape=lambda x: x)
    with pytest.raises(TypeError, match="needs fixed sizes"):
        jax.export.export(jax.jit(kernel))(jax.ShapeDtypeStruct((n,), np.float32))


@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_a_wild_block_touches_nothing(backend):
    blocks = jnp.array([2**31 - 1, -(2**31), 2**30, -1, 2**31 // 3 + 1, 1], jnp.int32)
    spec = Spec((3,), lambda i: blocks[i])

    def body(x, out):
        out[...] = x[...] + 10

    kernel = jx.kernel(body, out_shape=X, grid=6, in_specs=spec, out_specs=spec, backend=backend)
    np.testing.assert_array_equal(kernel(X), [0, 0, 0, 13])
