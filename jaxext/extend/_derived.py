"""The rules that follow from an implementation alone.

Under `vmap` a primitive becomes a second primitive, whose rules are those of the first, mapped.
Mapping the implementation instead would lose the derivative rules under `grad` of `vmap`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxext._compat import AbstractRef, Aval, ad, ad_util, core
from jaxext.extend._checks import Arrays, Dims, Function, Rule
from jaxext.extend._tangents import instantiate_zeros, is_linear, is_zero, wants, zero_tangent

#: The parameters of the primitive that is mapped.
Inner = tuple[tuple[str, object], ...]


def abstract_eval(rule: Rule) -> Function:
    @functools.lru_cache(maxsize=256, typed=True)
    def specialise(**params: object) -> Function:
        """One function for each set of parameters, so that JAX caches its traces."""
        return lambda *args: rule.arrays(rule(*args, **params))

    def run(*avals: Aval, **params: object) -> PyTree:
        if any(isinstance(aval, AbstractRef) for aval in avals):
            rule.fail("cannot take a ref. Give the primitive a `def_discharge` rule instead")
        with jax.disable_jit(False):
            traced = jax.make_jaxpr(specialise(**params))(*avals)
        if any(isinstance(c, core.Tracer | jax.Ref) for c in traced.consts):
            rule.fail("closes over a traced value or a ref. Pass it to `bind` as an argument")
        return rule.pack(traced.out_avals), traced.effects - {core.internal_mutable_array_effect}

    return run


def batching(primitive: core.Primitive, implementation: Function) -> Function:
    mapped = functools.cache(lambda: _mapped(primitive, implementation))

    def batch(size: int, args: Arrays, dims: Dims, /, **params: object) -> tuple[PyTree, PyTree]:
        out = mapped().bind(*args, dims=tuple(dims), inner=tuple(sorted(params.items())))
        return out, [0] * len(out) if primitive.multiple_results else 0

    return batch


def _mapped(primitive: core.Primitive, implementation: Function) -> core.Primitive:
    """`primitive` along the dimensions `dims` of its arguments, with the batch first on outputs."""
    many = primitive.multiple_results

    def run(*args: Array, dims: Dims, inner: Inner) -> PyTree:
        return jax.vmap(functools.partial(implementation, **dict(inner)), tuple(dims))(*args)

    define = cast(Callable, type(primitive))  # Ours, which takes an implementation.
    mapped = define(f"vmap_{primitive.name}", run, multiple_results=many)

    @mapped.def_jvp
    def _(primals: Arrays, tangents: Arrays, *, dims: Dims, inner: Inner) -> Any:
        def one(primals: Arrays, given: Sequence[Array | None]) -> PyTree:
            pairs = zip(primals, given, strict=True)
            dots = [zero_tangent(x) if t is None else t for x, t in pairs]
            out, dot = ad.primitive_jvps[primitive](primals, dots, **dict(inner))
            return out, [_or_none(t) for t in dot] if many else _or_none(dot)

        given = [_or_none(t) for t in tangents]
        return jax.vmap(one, (list(dims), list(dims)))(list(primals), given)

    @mapped.def_accumulating_transpose
    def _(cotangent: Any, *args: Any, dims: Dims, inner: Inner) -> Any:
        cotangents = cotangent if many else [cotangent]
        size = cotangents[0].aval.shape[0] if is_zero(cotangents[0]) else len(cotangents[0])

        def one(given: Sequence[Array | None], values: Sequence[Any]) -> PyTree:
            cts = [
                ad_util.Zero(core.mapped_aval(size, 0, ct.aval)) if x is None else x
                for x, ct in zip(given, cotangents, strict=True)
            ]
            operands = [
                _fresh(x, size, dim) if is_linear(x) else value
                for x, value, dim in zip(args, values, dims, strict=True)
            ]
            logs = ad.fancy_transposes[primitive](cts if many else cts[0], *operands, **dict(inner))
            return [instantiate_zeros(x.freeze()) if wants(x) else None for x in operands], logs

        values = [None if is_linear(x) else x for x in args]
        given = [_or_none(ct) for ct in cotangents]
        parts, logs = jax.vmap(one, (0, list(dims)), axis_size=size)(given, values)
        for x, part, dim in zip(args, parts, dims, strict=True):
            if part is not None:
                x.accum(part.sum(0) if dim is None else jnp.moveaxis(part, 0, dim))
        return logs

    return mapped


def _or_none(tangent: Array) -> Array | None:
    return None if is_zero(tangent) else tangent


def _fresh(accumulator: Any, size: int, dim: int | None) -> Any:
    """An empty accumulator for one element of the batch."""
    aval = core.mapped_aval(size, dim, accumulator.aval)
    return ad.ValAccum(aval) if wants(accumulator) else ad.NullAccum(aval)
