import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxext as jx
from jaxext.primitives.grid import tracing_grid

ONES = np.ones((2, 3), np.float32)


def new(dtype, shape=()):
    return jax.new_ref(jnp.zeros(shape, dtype))


def in_grid(call):
    with tracing_grid((4,)):
        call()


# Each call gets a float32 ref of shape (4, 3) and a traced integer.
BAD = [
    (lambda r, i: jx.load(ONES, 0), TypeError, "load: `ref` must be a ref.*jax.new_ref"),
    (lambda r, i: jx.atomic_or(ONES, 0, 1), TypeError, "atomic_or: `ref` must be a ref"),
    (lambda r, i: jx.atomic_cas(ONES, 0, 1), TypeError, "atomic_cas: `ref` must be a ref"),
    (lambda r, i: jx.load(jax.new_ref(jax.random.key(0)), ()), TypeError, "holds PRNG keys"),
    (lambda r, i: jx.load(r.bitcast(jnp.int32), 0), NotImplementedError, "BitcastTransform"),
    (lambda r, i: jx.load(new(int).reshape(1), i), IndexError, "reshaped scalar"),
    (lambda r, i: jx.load(r, (0, 0, 0)), IndexError, "`idx` has 3 indices.* 2 dimensions"),
    (lambda r, i: jx.load(r, (..., ...)), IndexError, "only one `...`"),
    (lambda r, i: jx.load(r, 1.0), TypeError, "`idx` must hold integers.*astype"),
    (lambda r, i: jx.load(r, "a"), TypeError, "`idx` must hold integers"),
    (lambda r, i: jx.load(r, i > 0), TypeError, "holds bool.*`mask=`"),
    (lambda r, i: jx.load(r, True), TypeError, "holds bool.*`mask=`"),
    (lambda r, i: jx.load(r, new(int)), TypeError, "`idx` holds a ref"),
    (lambda r, i: jx.load(r, ([0, 1], [0, 1, 2])), IndexError, "do not broadcast.*None"),
    (lambda r, i: jx.load(r, slice(i, i + 2)), TypeError, r"traced bound.*jx.ds\(start, size\)"),
    (lambda r, i: jx.load(r, slice(0, 2, 0)), ValueError, "load: `idx` holds slice.*step"),
    (lambda r, i: jx.load(r, slice(0, 2.0)), ValueError, "load: `idx` holds slice.*integers"),
    (lambda r, i: jx.load(r, jx.ds(i, 5, 2**30)), ValueError, "overflows an index"),
    (lambda r, i: jx.ds(0, i), ValueError, "`size` must be.*use a mask"),
    (lambda r, i: jx.ds(0, 2, -1), ValueError, "`stride` must be a non-negative"),
    (lambda r, i: jx.ds(0.5, 2), TypeError, "`start` must be an integer scalar"),
    (lambda r, i: jx.ds(i[None], 2), TypeError, "`start` must be an integer scalar"),
    (lambda r, i: jx.ds(new(int), 2), TypeError, "`start` is a ref"),
    (lambda r, i: jx.load(r, 0, mask=i), TypeError, "`mask` must be bool.*mask != 0"),
    (lambda r, i: jx.load(r, ..., mask=np.ones(4, bool)), ValueError, r"`mask\[:, None\]`"),
    (lambda r, i: jx.load(r, 0, mask=new(bool)), TypeError, "`mask` is a ref"),
    (lambda r, i: jx.load(r, 0, mask=True, other=ONES), ValueError, r"`other` has shape \(2, 3\)"),
    (lambda r, i: jx.load(r, 0, cache_modifier="x"), ValueError, "`cache_modifier` is 'x'.*.ca"),
    (lambda r, i: jx.store(r, 0, 1, eviction_policy="x"), ValueError, "`eviction_policy` is 'x'"),
    (lambda r, i: jx.store(r, 0, ONES), ValueError, r"store: `val` has shape \(2, 3\).*\(3,\)"),
    (lambda r, i: jx.store(r, 0, i), TypeError, "`val` is int32, but the ref holds float32"),
    (lambda r, i: jx.store(r, 0, None), TypeError, "`val` must be an array"),
    (lambda r, i: jx.swap(r, 0, 1j), TypeError, "swap: `val` is complex64.*astype"),
    (lambda r, i: jx.store(r, ..., r), TypeError, "`val` is a ref"),
    (lambda r, i: jx.store(r, 0, jax.random.key(0)), TypeError, "`val` is key.*holds float32"),
    (lambda r, i: jx.store(new("int8"), (), 200), OverflowError, "200.*does not fit.*int8"),
    (lambda r, i: jx.atomic_xor(r, 0, 1), TypeError, "atomic_xor.*float32.*bitcast"),
    (lambda r, i: jx.atomic_max(new("complex64"), (), 1), TypeError, "has no order"),
    (lambda r, i: jx.atomic_rmw(r, 0, 1, atomic_type="add"), TypeError, "jx.AtomicOpType.ADD"),
    (lambda r, i: jx.atomic_cas(r, 0, 1), ValueError, r"must be a scalar.*ref.at\[i\]"),
    (lambda r, i: jx.atomic_cas(new(int), 0, 1.5), TypeError, "`val` is float32.*holds int32"),
    (lambda r, i: jx.atomic_cas(new(int), 1.5, 0), TypeError, "`cmp` is float32.*holds int32"),
    (lambda r, i: jx.program_id(0), RuntimeError, "program_id was called outside a kernel"),
    (lambda r, i: jx.num_programs(0), RuntimeError, "num_programs was called outside a kernel"),
    (lambda r, i: in_grid(lambda: jx.program_id(1)), ValueError, r"`axis` is 1.*grid \(4,\)"),
    (lambda r, i: in_grid(lambda: jx.program_id(i)), ValueError, "Pass a Python integer"),
    (lambda r, i: jx.when(ONES > 0), ValueError, "`cond` must be a scalar.*mask"),
    (lambda r, i: jx.when(new(bool)), TypeError, "`cond` is a ref"),
    (lambda r, i: jx.when(i > 0)(lambda: i), TypeError, "returned a value.*lax.cond"),
    (lambda r, i: jx.multiple_of(i, 0), ValueError, "multiple_of: `values` is 0"),
    (lambda r, i: jx.max_contiguous(ONES, [2]), ValueError, "each of the 2 axes"),
    (lambda r, i: jx.multiple_of(r, 2), TypeError, "`x` is a ref"),
    (lambda r, i: jx.dot(r, ONES), TypeError, "`a` is a ref"),
    (lambda r, i: jx.dot(ONES, ONES[0]), ValueError, "`b` must be a matrix"),
    (lambda r, i: jx.dot(ONES, ONES), ValueError, "lengths 3 and 2.*trans_a"),
    (lambda r, i: jx.dot(ONES, ONES.T, allow_tf32=True, precision="high"), ValueError, "only one"),
    (lambda r, i: jx.debug_print(i), TypeError, "`fmt` must be a string"),
    (lambda r, i: jx.debug_print("{}", r), TypeError, "an argument is a ref"),
    (lambda r, i: jx.debug_print("{}", "text"), TypeError, "`args` must be arrays.*into `fmt`"),
    (lambda r, i: jx.debug_print("{} {}", i), ValueError, "2 placeholders, but got 1"),
    (lambda r, i: jx.debug_print("{}", i, i), ValueError, "1 placeholders, but got 2"),
    (lambda r, i: jx.debug_print("{x}", i), ValueError, "only a position and a format"),
    (lambda r, i: jx.debug_print("{", i), ValueError, "for a brace"),
    (lambda r, i: jx.debug_print("{:d}", ONES), ValueError, "Unknown format code"),
]


@pytest.mark.parametrize("call, error, message", BAD, ids=[row[2] for row in BAD])
def test_bad_input_fails_at_trace_time(call, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda i: call(new("float32", (4, 3)), i), np.int32(0))


@pytest.mark.parametrize("op", [jx.store, jx.atomic_add])
def test_a_derivative_with_nowhere_to_go(op):
    ref = new("float32")
    with pytest.raises(TypeError, match="`val` is differentiated, but `ref` is not.*stop_gradient"):
        jax.grad(lambda x: (op(ref, (), x), x)[1])(1.0)
    assert ref[...] == 0


def test_a_written_ref_needs_a_cotangent_ref():
    _, pull = jax.vjp(lambda ref, x: jx.swap(ref, (), x), new("float32"), 1.0)
    with pytest.raises(TypeError, match="needs a cotangent ref.*with_refs"):
        pull.with_refs(jax.ad.DontWant(), jax.ad.GradValue())(1.0)


def test_an_extreme_has_no_transpose():
    with pytest.raises(TypeError, match="atomic_max is not linear"):
        jax.linear_transpose(lambda x: jx.atomic_max(jax.new_ref(x), (), x), 1.0)(1.0)
