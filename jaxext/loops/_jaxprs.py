"""Small helpers for closed jaxprs, and for lists with masks."""

from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax.extend import core as jex
from jaxtyping import Array, PyTree

from jaxext._compat import (
    PyTreeDef,
    close_jaxpr,
    core,
    equations,
    marked_name,
    open_jaxpr,
    pe,
    weak_as,
    without_constants,
)

Jaxpr: TypeAlias = Any  # A closed jaxpr, whose class depends on the version of JAX.
Aval: TypeAlias = Any
Mask: TypeAlias = Sequence[bool]
T = TypeVar("T")


def pick(values: Iterable[T], mask: Iterable[bool]) -> list[T]:
    return list(compress(values, mask))


def spread(values: Iterable[Any], mask: Mask, others: Sequence[Any] | None = None) -> list[Any]:
    """The inverse of `pick`. Where `mask` is false the result has `others`, or None."""
    remaining = iter(values)
    return [next(remaining) if m else others and others[i] for i, m in enumerate(mask)]


def present(values: Iterable[object]) -> list[bool]:
    return [value is not None for value in values]


def compact(values: Iterable[T | None]) -> list[T]:
    return [value for value in values if value is not None]


def either(first: Mask, second: Mask) -> list[bool]:
    return [a or b for a, b in zip(first, second, strict=True)]


def types(values: Iterable[Array]) -> list[Aval]:
    return [jax.typeof(value) for value in values]


def is_inexact(aval: Aval) -> bool:
    return isinstance(aval, core.ShapedArray) and jnp.issubdtype(aval.dtype, jnp.inexact)


def trace(function: Callable[..., Sequence[Array]], avals: Sequence[Aval]) -> Jaxpr:
    # The lambda keeps `function` out of JAX's tracing cache, so that it really runs.
    return jax.make_jaxpr(lambda *args: list(function(*args)))(*avals)


def call(jaxpr: Jaxpr, *args: Array) -> list[Array]:
    """The results of a jaxpr, as arrays. JAX hands back a constant as a Python number."""
    results = jex.jaxpr_as_fun(jaxpr)(*args)
    return [
        weak_as(jnp.asarray(x, aval.dtype), aval) if isinstance(x, int | float | complex) else x
        for x, aval in zip(results, jaxpr.out_avals, strict=True)
    ]


def staged(
    fn: Callable[..., PyTree], run: Callable[[Jaxpr, list[Array]], list[Array]], *args: PyTree
) -> PyTree:
    """`fn(*args)`, traced to a jaxpr that `run` applies to the leaves."""
    leaves, tree = jax.tree.flatten(args)
    trees: list[PyTreeDef] = []

    def flat(*leaves: Array) -> list[Array]:
        found, structure = jax.tree.flatten(fn(*tree.unflatten(leaves)))
        trees.append(structure)
        return found

    found = run(trace(flat, types(leaves)), leaves)
    return trees[0].unflatten(found)


def lift_constants(jaxpr: Jaxpr) -> tuple[Jaxpr, list[Array]]:
    """A jaxpr that takes its constants as leading arguments, and those constants."""
    return close_jaxpr(without_constants(jaxpr)), list(jaxpr.consts)


def body_of(jaxpr: Jaxpr) -> core.Jaxpr:
    """The variables and equations of a jaxpr."""
    return open_jaxpr(jaxpr)[0]


def with_body(jaxpr: Jaxpr, body: core.Jaxpr) -> Jaxpr:
    """The open jaxpr `body`, closed with the constants of `jaxpr`."""
    return close_jaxpr(body, jaxpr.consts)


def prune(
    jaxpr: Jaxpr, outputs: Mask, *, keep_inputs: bool | Mask = False
) -> tuple[Jaxpr, list[bool]]:
    """The part of `jaxpr` that `outputs` need, and which inputs it takes."""
    pruned, inputs = pe.dce_jaxpr(body_of(jaxpr), list(outputs), instantiate=keep_inputs)
    return with_body(jaxpr, pruned), list(inputs)


def makes_refs(jaxpr: Jaxpr) -> bool:
    return any(isinstance(effect, core.InternalMutableArrayEffect) for effect in jaxpr.effects)


def marked_names(jaxpr: Jaxpr) -> list[str]:
    """The names that `checkpoint_name` gives to values in `jaxpr`."""
    return sorted({name for eqn in equations(jaxpr) if (name := marked_name(eqn)) is not None})
