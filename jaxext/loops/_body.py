"""Tracing the user's body, with its pytrees and named arrays, to a flat step."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core as jex
from jax.tree_util import KeyPath
from jaxtyping import Array, PyTree

from jaxext._compat import Jaxpr, vary, varying_axes, without_local_refs
from jaxext._jaxprs.tracing import Aval, lift_constants, result_types, trace_with, types
from jaxext._jaxprs.trees import Skeleton
from jaxext.axes._placement import mesh_axes, resharded
from jaxext.axes._trees import Label, Sliced, is_array, is_named, take_arrays


class Body(NamedTuple):
    step: Jaxpr  # (*consts, *carry, *x) -> (*carry, *y)
    consts: list[Array]
    init: list[Array]
    carry: Skeleton
    output: Skeleton


def split_result(result: PyTree) -> tuple[PyTree, PyTree]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(
            f"The body of a scan must return a pair (carry, output), got {type(result).__name__}. "
            "Return (carry, None), or use fold, if there is no output."
        )
    return result[0], result[1]


def _paths(skeleton: Skeleton) -> list[str]:
    tree = skeleton.treedef.unflatten(range(len(skeleton.leaves)))
    return ["carry" + jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]


def _match_carry(expected: Skeleton, carry: PyTree) -> list[Array]:
    """The arrays of `carry`, with their axes in the order of the initial carry."""
    arrays, found = take_arrays(carry)
    if found.treedef != expected.treedef:
        raise TypeError(
            f"The body must return a carry with the structure of `init`, {expected.treedef}, but "
            f"it returned {jax.tree.structure(carry, is_leaf=is_named)}."
        )
    remaining, matched = iter(arrays), []
    for number, (old, new) in enumerate(zip(expected.leaves, found.leaves, strict=True)):
        if isinstance(old, Label) and isinstance(new, Label):
            array = next(remaining)
            if sorted(old.names) == sorted(new.names):
                matched.append(new.transpose(array, old))
                continue
        elif old is new or old == new:
            continue
        raise TypeError(
            f"{_paths(expected)[number]} goes in as {_describe(old)} and comes out as "
            f"{_describe(new)}. Only the values of the carry's arrays may change in a step."
        )
    return matched


def _describe(leaf: object) -> str:
    if not isinstance(leaf, Label):
        return repr(leaf)
    return "an unnamed array" if leaf.kind is None else f"an array with axes {leaf.names}"


def _promote(value: Array, after: Aval) -> Array:
    """An initial value, given the type that a step gives it where that loses nothing."""
    before = jax.typeof(value)
    if before.weak_type and (before.dtype != after.dtype or not after.weak_type):
        if jnp.result_type(value, after.dtype) == after.dtype:
            value = jax.lax.convert_element_type(value, after.dtype)
    if before.shape == after.shape and any(after.sharding.spec) and not any(before.sharding.spec):
        value = jax.sharding.reshard(value, after.sharding)
    return vary(value, varying_axes(after))


def _sharded_as(old: Array, new: Array) -> Array:
    """A carry that starts sharded stays so. One that does not takes what a step gives it."""
    if any(mesh_axes(old)) and jnp.shape(new) == old.shape:
        return resharded(jnp.asarray(new), mesh_axes(old), old)
    return new


def _check_unchanged(
    before: Sequence[tuple[KeyPath, object]], after: Sequence[tuple[KeyPath, object]]
) -> None:
    """The body gets copies of its arguments. A change to one that holds state would be lost."""
    now = dict(after)
    for path, leaf in before:
        is_state = any(isinstance(key, jax.tree_util.GetAttrKey) for key in path)
        if is_state and is_array(leaf) and now.get(path, leaf) is not leaf:
            where = jax.tree_util.keystr(path[1:])
            raise ValueError(
                f"The body of the loop changes its argument {where} in place, and that change "
                "would be lost. Put the object in the carry and return it, or return its new state "
                "as an output."
            )


def trace_body(f: Callable, init: PyTree, sliced: Sliced) -> Body:
    """Trace `f(carry, *args, **kwargs) -> (carry, output)` on one slice of the arguments."""
    values, carry = take_arrays(init)
    count = len(values)
    slices = [
        jex.mapped_aval(sliced.axis.size, dim, aval)
        for aval, dim in zip(types(sliced.arrays), sliced.dims, strict=True)
    ]

    def step(*flat: Array) -> tuple[list[Array], Skeleton]:
        args, kwargs = sliced.skeleton.fill(flat[count:])
        state, before = carry.fill(flat[:count]), jax.tree.leaves_with_path((args, kwargs))
        after, output = split_result(f(state, *args, **kwargs))
        _check_unchanged(before, jax.tree.leaves_with_path((args, kwargs)))
        arrays, skeleton = take_arrays(output)
        return [*map(_sharded_as, flat, _match_carry(carry, after)), *arrays], skeleton

    while True:
        before = types(values)
        jaxpr, output = trace_with(step, before + slices)
        values = list(map(_promote, values, jaxpr.out_avals))
        if types(values) == before:
            break
    numbers = [i for i, leaf in enumerate(carry.leaves) if isinstance(leaf, Label)]
    for number, old, new in zip(numbers, before, result_types(jaxpr), strict=False):
        if (old.shape, old.dtype) != (new.shape, new.dtype):
            raise TypeError(
                f"{_paths(carry)[number]} goes in as {old.str_short()} and comes out as "
                f"{new.str_short()}. Give `init` the shape and dtype that the body returns."
            )
    # JAX would move a ref out of the loop, and leave its writes behind.
    return Body(*lift_constants(without_local_refs(jaxpr)), values, carry, output)
