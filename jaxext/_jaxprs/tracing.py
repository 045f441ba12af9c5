"""Make, call and prune closed jaxprs."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.extend import core as jex
from jaxtyping import Array, PyTree

from jaxext import _compat
from jaxext._compat import Eqn, Jaxpr, PyTreeDef, close_jaxpr, core, effects, pe, weak_as
from jaxext._jaxprs.masks import Mask, T

#: JAX types a jaxpr's avals as a base class that lacks their shapes and dtypes.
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


def trace_with(function: Callable[..., tuple[Any, T]], avals: Sequence[Aval]) -> tuple[Jaxpr, T]:
    """Trace a function that gives a list of arrays and something static, such as their pytree."""
    statics: list[T] = []

    def arrays(*args: Array) -> Sequence[Array]:
        found, static = function(*args)
        statics.append(static)
        return found

    return trace(arrays, avals), statics[0]


def trace_tree(fn: Callable[..., PyTree], *args: PyTree) -> tuple[Jaxpr, list[Array], PyTreeDef]:
    """The jaxpr of a function of pytrees, the leaves that it takes, and the form of its result."""
    leaves, tree = jax.tree.flatten(args)
    jaxpr, result = trace_with(lambda *xs: jax.tree.flatten(fn(*tree.unflatten(xs))), types(leaves))
    return jaxpr, leaves, result


def alone(eqn: Eqn) -> Jaxpr:
    """An equation as a function of its operands."""
    avals = [x.aval for x in eqn.invars]
    return trace(lambda *args: _compat.bind_again(eqn, args, eqn.params), avals)


def call(jaxpr: Jaxpr, *args: Array) -> list[Array]:
    """The results of a jaxpr, as arrays. JAX hands back a constant as a Python number."""
    results = jex.jaxpr_as_fun(jaxpr)(*args)
    return [
        weak_as(jnp.asarray(x, aval.dtype), aval) if isinstance(x, int | float | complex) else x
        for x, aval in zip(results, result_types(jaxpr), strict=True)
    ]


def behind_jit(jaxpr: Jaxpr) -> Jaxpr:
    """The same function as one equation, which is traced and lowered once for all its calls."""

    def block(*args: Array) -> list[Array]:
        return call(jaxpr, *args)

    return trace(jax.jit(block), jaxpr.in_avals)


def call_type(*avals: Aval, jaxpr: Jaxpr, **_: object) -> tuple[list[Aval], set[effects.Effect]]:
    """The abstract evaluation of a call. Its own refs are discharged when it is lowered."""
    outward = {e for e in jaxpr.effects if not isinstance(e, core.InternalMutableArrayEffect)}
    return result_types(jaxpr), outward


def staged(
    fn: Callable[..., PyTree], run: Callable[[Jaxpr, list[Array]], list[Array]], *args: PyTree
) -> PyTree:
    """`fn(*args)`, traced to a jaxpr that `run` applies to the leaves."""
    jaxpr, leaves, result = trace_tree(fn, *args)
    return result.unflatten(run(jaxpr, leaves))


def lift_constants(jaxpr: Jaxpr) -> tuple[Jaxpr, list[Array]]:
    """A jaxpr that takes its constants as leading arguments, and those constants."""
    return close_jaxpr(_compat.without_constants(jaxpr)), list(jaxpr.consts)


def body_of(jaxpr: Jaxpr) -> core.Jaxpr:
    """The variables and equations of a jaxpr."""
    return _compat.open_jaxpr(jaxpr)[0]


def takes_refs(jaxpr: Jaxpr) -> bool:
    body = body_of(jaxpr)
    return any(isinstance(x.aval, _compat.AbstractRef) for x in (*body.constvars, *body.invars))


def with_body(jaxpr: Jaxpr, body: core.Jaxpr) -> Jaxpr:
    """The open jaxpr `body`, closed with the constants of `jaxpr`."""
    return close_jaxpr(body, jaxpr.consts)


def prune(
    jaxpr: Jaxpr, outputs: Mask, *, keep_inputs: bool | Mask = False
) -> tuple[Jaxpr, list[bool]]:
    """The part of `jaxpr` that `outputs` need, and which inputs it takes."""
    pruned, inputs = pe.dce_jaxpr(body_of(jaxpr), list(outputs), instantiate=keep_inputs)
    return with_body(jaxpr, pruned), list(inputs)
