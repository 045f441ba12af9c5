"""Make, call and prune closed jaxprs."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.extend import core as jex
from jaxtyping import Array, PyTree

from jaxext._compat import (
    Jaxpr,
    PyTreeDef,
    close_jaxpr,
    core,
    open_jaxpr,
    pe,
    weak_as,
    without_constants,
)
from jaxext._jaxprs.masks import Mask

Aval: TypeAlias = Any


def types(values: Iterable[Array]) -> list[Aval]:
    return [jax.typeof(value) for value in values]


def result_types(jaxpr: Jaxpr) -> list[Aval]:
    return list(jaxpr.out_avals)


def is_inexact(aval: Aval) -> bool:
    return isinstance(aval, core.ShapedArray) and jnp.issubdtype(aval.dtype, jnp.inexact)


def is_on_host(aval: Aval) -> bool:
    return getattr(aval, "memory_space", None) == jax.memory.Space.Host


def trace(function: Callable[..., Sequence[Array]], avals: Sequence[Aval]) -> Jaxpr:
    # The lambda keeps `function` out of JAX's tracing cache, so that it really runs.
    return jax.make_jaxpr(lambda *args: list(function(*args)))(*avals)


def call(jaxpr: Jaxpr, *args: Array) -> list[Array]:
    """The results of a jaxpr, as arrays. JAX hands back a constant as a Python number."""
    results = jex.jaxpr_as_fun(jaxpr)(*args)
    return [
        weak_as(jnp.asarray(x, aval.dtype), aval) if isinstance(x, int | float | complex) else x
        for x, aval in zip(results, result_types(jaxpr), strict=True)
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
