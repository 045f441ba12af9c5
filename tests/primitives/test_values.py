import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings

from tests.primitives import model
from tests.primitives.model import assert_same
from tests.primitives.strategies import WIDE, cases, numbers, traced

EXAMPLES = settings().max_examples


@pytest.mark.slow
@given(cases(special=True))
def test_jit_matches_the_model(case):
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert_same(jax.jit(case.pure)(*case.args), case.expected())


@settings(max_examples=EXAMPLES // 3)
@given(cases(dtypes=[*WIDE, "float32", "int32"], x64=True))
def test_x64_matches_the_model(case):
    with jax.enable_x64():
        assert_same(jax.jit(case.pure)(*case.args), case.expected())


@settings(max_examples=EXAMPLES // 5)
@given(cases(views=0))
def test_eager_matches_the_model(case):
    assert_same(case.pure(*case.args), case.expected())


@settings(max_examples=EXAMPLES // 2)
@given(cases())
def test_vmap_is_a_loop_over_any_operands_and_axes(case):
    rng, size = case.rng, 2
    lanes = case.addresses().shape

    def batch(x, again):
        """The operand for `vmap`, its axis, and its value for each element."""
        if x is None or rng.random() < 0.4:
            return x, None, [x] * size
        axis, items = int(rng.integers(x.ndim + 1)), [x, np.asarray(again(x))]
        return np.stack(items, axis), axis, items

    fresh = lambda x: numbers(rng, x.shape, x.dtype)
    operands = [batch(x, fresh) for x in (case.array, case.values, case.mask)]
    # JAX's `ref.at` cannot broadcast a batched index against another.
    fixed = len(case.indices) - len(traced(case.idx)) if case.mixes_view_indices else 0
    operands += [(x, None, [x] * size) for x in case.indices[:fixed]]
    operands += [batch(x, lambda x: x ^ x.dtype.type(1)) for x in case.indices[fixed:]]
    args, axes, items = zip(*operands, strict=False)

    @jax.jit
    def mapped(array, *args):
        ref = jax.new_ref(array)
        one = lambda ref, values, mask, *indices: case.apply(ref, values, mask, indices)
        out = jax.vmap(one, axes, axis_size=size)(ref, *args)
        return ref[...], out

    arrays, values, masks, *indices = items
    addresses = [case.addresses([x[i] for x in indices]) for i in range(size)]
    if axes[0] is None:
        stack = lambda xs: np.stack([np.broadcast_to(True if x is None else x, lanes) for x in xs])
        wanted = model.run(case.op, case.array, stack(addresses), stack(values), stack(masks))
    else:
        after, outs = zip(
            *map(model.run, [case.op] * size, arrays, addresses, values, masks), strict=False
        )
        wanted = np.stack(after, axes[0]), np.stack(outs)
    assert_same(mapped(*args), wanted)


@settings(max_examples=EXAMPLES // 8)
@given(cases())
def test_scan_and_cond_carry_the_ref(case):
    @jax.jit
    def looped(array, values, mask, indices, flags):
        ref = jax.new_ref(array)
        act = lambda: case.apply(ref, values, mask, indices)
        skip = lambda: jnp.zeros(case.addresses().shape, array.dtype)
        _, outs = jax.lax.scan(lambda _, flag: (None, jax.lax.cond(flag, act, skip)), None, flags)
        return ref[...], outs

    middle, first = case.expected()
    after, last = model.run(case.op, middle, case.addresses(), case.values, case.mask)
    wanted = after, np.stack([first, np.zeros_like(first), last])
    assert_same(looped(*case.args, np.array([True, False, True])), wanted)
