"""The pure functions, on any `Access`, as a back end calls them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings

from jaxext.primitives import functional
from jaxext.primitives._access import Access, Dim
from tests.primitives import model
from tests.primitives.strategies import NARROW, broadcastable, generators, numbers, ops_for

EXAMPLES = settings().max_examples


def random_dim(rng, lanes, strides):
    """A `Dim`, its operand, the size of its dimension, and each lane's coordinate."""
    static = sum(
        (s * p for s, p in zip(strides, np.indices(lanes), strict=False)), np.zeros(lanes, int)
    )
    low, high = (int(static.min()), int(static.max())) if static.size else (0, 0)
    tight = rng.random() < 0.7
    offset = -low + int(rng.integers(3) if tight else rng.integers(-2, 2))
    size = max(offset + high + int(rng.integers(1, 4) if tight else rng.integers(-1, 2)), 1)
    if rng.random() < 0.5:
        return Dim(offset, strides), None, size, static + offset
    shape = () if rng.random() < 0.4 else tuple(n if rng.random() < 0.5 else 1 for n in lanes)
    if not any(strides) and rng.random() < 0.5:
        index = np.asarray(rng.integers(-size - 1, size + 1, shape), np.int32)
        return Dim(0, strides, True, wraps=True), index, size, np.where(index < 0, size, 0) + index
    index = np.asarray(rng.integers(-1, 3, shape), np.int32)
    limits = (int(index.min()), int(index.max())) if index.size and rng.random() < 0.7 else None
    return Dim(offset, strides, True, limits=limits), index, size, static + offset + index


def random_access(rng):
    lanes = tuple(map(int, rng.choice(5, rng.integers(5), p=[0.01, 0.19, 0.35, 0.3, 0.15])))
    strides = np.zeros((rng.choice(4, p=[0.05, 0.35, 0.4, 0.2]), len(lanes)), int)
    for axis in rng.permutation(len(lanes)):
        for d in rng.permutation(len(strides))[: rng.choice(3, p=[0.2, 0.7, 0.1])]:
            extent = 1 + np.abs(strides[d]) @ np.maximum(np.array(lanes) - 1, 0)
            step = extent + rng.choice([0, 0, 1, 2]) if rng.random() < 0.7 else rng.integers(1, 3)
            strides[d, axis] = step * rng.choice([1, 1, 1, -1])
    parts = [random_dim(rng, lanes, tuple(map(int, row))) for row in strides]
    addresses, inside = np.zeros(lanes, int), True
    for _, _, size, coordinate in parts:
        addresses = addresses * size + coordinate
        inside = inside & (coordinate >= 0) & (coordinate < size)
    indices = [index for _, index, _, _ in parts if index is not None]
    access = Access(lanes, tuple(part[0] for part in parts))
    return access, indices, tuple(part[2] for part in parts), np.where(inside, addresses, -1)


def random_mask(rng, lanes):
    if rng.random() < 0.4:
        return None
    shape = broadcastable(rng, lanes)
    return np.asarray(rng.random((1,) * (len(lanes) - len(shape)) + shape if shape else ()) < 0.7)


@pytest.mark.slow
@given(generators())
def test_read_update_and_old_values(rng):
    access, indices, sizes, addresses = random_access(rng)
    dtype = jnp.dtype(rng.choice(NARROW))
    op = str(rng.choice(ops_for(dtype)[2:]))
    array, values = (numbers(rng, shape, dtype, special=True) for shape in (sizes, access.shape))
    mask, reverse, poison = random_mask(rng, access.shape), rng.random() < 0.5, rng.random() < 0.5
    touched = addresses[(addresses >= 0) & (True if mask is None else mask)]
    injective = len(set(touched)) == len(touched) and rng.random() < 0.7

    @jax.jit
    def run(array, indices, values, mask):
        args, order = (op, array, access, indices, values, mask), dict(reverse=reverse)
        return (
            functional.read(array, access, indices, mask, values, poison),
            functional.update(*args, **order, injective=injective),
            functional.old_values(*args, **order, poison=poison, injective=injective),
        )

    args, fill = (array, addresses, values, mask), None if poison else 0
    wanted = model.run("load", *args, fill=fill)[1], *model.run(op, *args, reverse, fill=fill)
    model.assert_same(run(array, indices, values, mask), wanted)


@settings(max_examples=EXAMPLES // 2)
@given(generators())
def test_compare_and_swap(rng):
    access, indices, sizes, addresses = random_access(rng)
    dtype = rng.choice(["bool", "int32", "float32"])
    shapes = sizes, access.shape, access.shape
    array, cmp, values = (numbers(rng, shape, dtype, special=True) for shape in shapes)
    mask = random_mask(rng, access.shape)
    run = jax.jit(lambda array, *rest: functional.compare_and_swap(array, access, *rest))
    wanted = model.run("cas", array, addresses, values, mask, cmp=cmp)
    model.assert_same(run(array, indices, cmp, values, mask), wanted)
