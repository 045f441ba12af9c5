"""Reduce each style of derivative rule to a JVP and an accumulating transpose."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxext._compat import ad, core
from jaxext.extend._checks import Arrays, Function, Rule
from jaxext.extend._tangents import instantiate_zeros, is_linear, is_zero, zero_tangent


def _is_inexact(x: Array) -> bool:
    return jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact)


def sum_of_terms(
    primitive: core.Primitive, functions: Sequence[Function | None], with_output: bool
) -> Function:
    """The JVP that adds up one term for each argument that has a tangent."""
    terms = [
        None if function is None else Rule(primitive, f"JVP (argument {i})", function)
        for i, function in enumerate(functions)
    ]

    def jvp(primals: Arrays, tangents: Arrays, /, **params: object) -> tuple[PyTree, PyTree]:
        if len(terms) != len(primals):
            Rule(primitive, "JVP", jvp).fail(
                f"has {len(terms)} terms for {len(primals)} arguments. "
                "Give a function for each argument, or None where the derivative is zero"
            )
        out = primitive.bind(*primals, **params)
        outs = out if primitive.multiple_results else [out]
        totals = [zero_tangent(x) for x in outs]
        for term, tangent in zip(terms, tangents, strict=True):
            if term is not None and not is_zero(tangent):
                part = term(tangent, *[out] * with_output, *primals, **params)
                totals = list(map(ad.add_tangents, totals, term.tangents(part, outs)))
        return out, totals if primitive.multiple_results else totals[0]

    return jvp


def zero_jvp(
    primitive: core.Primitive, primals: Arrays, tangents: Arrays, /, **params: object
) -> tuple[PyTree, PyTree]:
    out = primitive.bind(*primals, **params)
    return out, jax.tree.map(zero_tangent, out)


def linear_jvp(primitive: core.Primitive) -> Function:
    """The JVP of a primitive that is linear in its inexact arguments, taken together."""

    def jvp(primals: Arrays, tangents: Arrays, /, **params: object) -> tuple[PyTree, PyTree]:
        pairs = zip(primals, tangents, strict=True)
        dots = [instantiate_zeros(t) if _is_inexact(x) else x for x, t in pairs]
        out, out_dot = primitive.bind(*primals, **params), primitive.bind(*dots, **params)
        return out, jax.tree.map(lambda x: x if _is_inexact(x) else None, out_dot)

    return jvp


def bilinear_jvp(primitive: core.Primitive) -> Function:
    terms = [
        lambda dot, x, y, /, **params: primitive.bind(dot, y, **params),
        lambda dot, x, y, /, **params: primitive.bind(x, dot, **params),
    ]
    return sum_of_terms(primitive, terms, with_output=False)


def bilinear_transpose(left: Rule, right: Rule) -> Function:
    def transpose(cotangent: Array, x: Array, y: Array, /, **params: object) -> Sequence[PyTree]:
        if is_linear(x) and is_linear(y):
            left.fail("cannot transpose both arguments at once, as their product is not linear")
        if is_linear(x):
            return left(cotangent, x, y, **params), None
        return None, right(cotangent, x, y, **params)

    return transpose


def accumulate(rule: Rule, writes: Callable[[], Sequence[int]]) -> Function:
    """The accumulating form of a transpose that returns its cotangents."""

    def transpose(cotangent: Any, /, *args: Any, **params: Any) -> None:
        if writes():
            rule.fail("must update the cotangents of its refs. Use `def_accumulating_transpose`")
        cotangents = cotangent if rule.primitive.multiple_results else [cotangent]
        if all(map(is_zero, cotangents)):
            return
        undefined = [ad.UndefinedPrimal(x.aval) if is_linear(x) else x for x in args]
        result = rule(cotangent, *undefined, **params)
        parts = rule.items(result, len(args), "a cotangent or None for each argument")
        for i, (x, part) in enumerate(zip(args, parts, strict=True)):
            if is_linear(x) and part is not None and not is_zero(part):
                rule.expect(part, x.aval, f"the cotangent of argument {i}")
                x.accum(part)

    return transpose


def linearization(forward: Rule, linear: Rule) -> Function:
    """The rule that `_compat.register_linearization` takes."""

    def linearize(*primals: Array, **params: object) -> tuple[PyTree, ...]:
        out, residuals = forward.items(forward(*primals, **params), 2, "the output and residuals")
        outs = forward.primals(out, map(jax.typeof, primals), params)
        moving = [_is_inexact(x) for x in outs]

        def apply(residuals: Array, *tangents: Array) -> PyTree:
            dots = linear.tangents(linear(residuals, *tangents, **params), outs)
            return linear.pack(
                [instantiate_zeros(d) if m else d for d, m in zip(dots, moving, strict=True)]
            )

        return forward.pack(outs), forward.pack(moving), residuals, apply

    return linearize


def linearization_jvp(linearize: Function) -> Function:
    def jvp(primals: Arrays, tangents: Arrays, /, **params: object) -> tuple[PyTree, PyTree]:
        out, _, residuals, apply = linearize(*primals, **params)
        return out, apply(residuals, *tangents)

    return jvp
