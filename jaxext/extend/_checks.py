"""Run a rule and check what it returns, with errors that name the primitive and the rule."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxext import _compat
from jaxext._compat import AbstractRef, Aval, Params, ad, core
from jaxext.extend._tangents import is_zero, zero_tangent

Function = Callable[..., Any]
Arrays = Sequence[Array]
#: The batch dimension of each argument, where it has one.
Dims = Sequence[int | None]


def as_arrays(args: Sequence[object]) -> list[Any]:
    """JAX passes on Python's scalars as they came, and a rule expects a shape and a dtype."""
    return [jnp.asarray(x) if isinstance(x, int | float | complex) else x for x in args]


def describe(x: object) -> str:
    if isinstance(x, list | tuple):
        return f"a {type(x).__name__} of {len(x)}"
    return "None" if x is None else f"a {type(x).__name__}"


def missing(primitive: core.Primitive, kind: str, fix: str) -> Callable[..., NoReturn]:
    """What stands in for a rule until it is defined."""

    def refuse(*args: Array, **params: object) -> NoReturn:
        raise NotImplementedError(f"The primitive `{primitive.name}` has no {kind} rule. {fix}")

    return refuse


def output_types(primitive: core.Primitive, avals: Iterable[Aval], params: Params) -> list[Any]:
    out, _ = primitive.abstract_eval(*avals, **params)
    return list(out) if primitive.multiple_results else [out]


@dataclasses.dataclass(frozen=True)
class Rule:
    """A user's function, in its role for a primitive."""

    primitive: core.Primitive
    kind: str
    function: Callable

    def __post_init__(self) -> None:
        if not callable(self.function):
            self.fail(f"must be a function, but it is {describe(self.function)}")

    def __call__(self, /, *args: object, **params: object) -> PyTree:
        try:
            return self.function(*args, **params)
        except Exception as error:
            if not getattr(error, "__notes__", None):
                error.add_note(f"Raised in the {self.kind} rule of `{self.primitive.name}`.")
            raise

    def fail(self, problem: str) -> NoReturn:
        raise TypeError(f"The {self.kind} rule of `{self.primitive.name}` {problem}.") from None

    def items(self, result: PyTree, count: int | None, what: str) -> list[Any]:
        """Check that `result` is a sequence, of `count` items if that is given."""
        if not isinstance(result, list | tuple) or count not in (None, len(result)):
            size = "" if count is None else f" of {count}"
            self.fail(f"must return {what} as a tuple{size}, but it returned {describe(result)}")
        return list(result)

    def outputs(self, result: PyTree, count: int | None, what: str) -> list[Any]:
        """One item for each output, whether or not the primitive has multiple results."""
        return self.items(result, count, what) if self.primitive.multiple_results else [result]

    def pack(self, outputs: Sequence[object]) -> PyTree:
        return list(outputs) if self.primitive.multiple_results else outputs[0]

    def typeof(self, x: Any, what: str) -> Any:
        try:
            return x.aval if is_zero(x) else jax.typeof(x)
        except TypeError:
            self.fail(f"returned {describe(x)} for {what}, which must be an array")

    def arrays(self, result: PyTree) -> list[Any]:
        """Check that `result` holds an array for each output."""
        outs = self.outputs(result, None, "the outputs")
        for i, out in enumerate(outs):
            self.typeof(out, f"output {i}")
        return outs

    def expect(self, x: object, wanted: object, what: str) -> None:
        """Check the shape and dtype of a value."""
        found = self.typeof(x, what)
        if not isinstance(wanted, core.ShapedArray):
            return
        if found.shape != wanted.shape or not (is_zero(x) or found.dtype == wanted.dtype):
            self.fail(f"returned {found.str_short()} for {what}, which is {wanted.str_short()}")

    def primals(self, result: PyTree, avals: Iterable[Aval], params: Params) -> list[Any]:
        """Check the primitive's outputs, as a rule computed them from arguments of these types."""
        types = output_types(self.primitive, avals, params)
        outs = self.outputs(result, len(types), "the outputs")
        for i, (out, wanted) in enumerate(zip(outs, types, strict=True)):
            self.expect(out, wanted, f"output {i}")
        return outs

    def tangents(self, result: PyTree, outs: Sequence[Array]) -> list[Any]:
        """Check the outputs' tangents, and turn each `None` into a symbolic zero."""
        dots = self.outputs(result, len(outs), "the tangents")
        for i, out in enumerate(outs):
            dots[i] = zero_tangent(out) if dots[i] is None else dots[i]
            self.expect(dots[i], jax.typeof(out).to_tangent_aval(), f"the tangent of output {i}")
        return dots


def abstract_eval(rule: Rule) -> Callable:
    """Check `rule(*avals, **params) -> (types, effects)`. A type may be a `ShapeDtypeStruct`."""

    def as_type(x: object, avals: Sequence[Aval]) -> object:
        if isinstance(x, core.AbstractValue):
            return x
        if not isinstance(x, jax.ShapeDtypeStruct):
            rule.fail(f"returned {describe(x)}. Return a `jax.ShapeDtypeStruct` for each output")
        arrays = [getattr(aval, "inner_aval", aval) for aval in avals]
        like = max(arrays, key=lambda aval: len(_compat.varying_axes(aval)), default=None)
        return _compat.array_type(x.shape, jax.dtypes.canonicalize_dtype(x.dtype), like)

    def run(*avals: Aval, **params: object) -> PyTree:
        out, effects = rule.items(rule(*avals, **params), 2, "the types and the effects")
        types = [as_type(x, avals) for x in rule.outputs(out, None, "the types")]
        return rule.pack(types), effects

    return run


def jvp(rule: Rule) -> Callable:
    def run(primals: Arrays, tangents: Arrays, /, **params: object) -> PyTree:
        result = rule(primals, tangents, **params)
        out, dot = rule.items(result, 2, "the output and its tangent")
        outs = rule.primals(out, map(jax.typeof, primals), params)
        return rule.pack(outs), rule.pack(rule.tangents(dot, outs))

    return run


def accumulating_transpose(rule: Rule) -> Callable:
    def run(cotangent: Array, /, *args: Array, **params: object) -> PyTree:
        try:
            logs = rule(cotangent, *args, **params)
        except ValueError as error:
            if not str(error).startswith("Expected cotangent type"):
                raise
            rule.fail(f"added a cotangent of the wrong type. {error}")
        if logs is not None and not isinstance(logs, dict):
            rule.fail(
                f"must return None or a dict of logs, but it returned {describe(logs)}. "
                "Call `x.accum(cotangent)`, or use `def_transpose` to return cotangents"
            )
        for i, x in enumerate(args):
            held = getattr(x, "val", getattr(x, "ref", None))
            if isinstance(x, ad.GradAccum) and held is not None:
                rule.expect(held, x.aval, f"the cotangent of argument {i}")
        return logs

    return run


def batching(rule: Rule, always: bool) -> Callable:
    primitive = rule.primitive

    def run(axis: Any, args: Arrays, dims: Dims, /, **params: Any) -> PyTree:
        if not always and all(dim is None for dim in dims):
            out = primitive.bind(*args, **params)
            return out, [None] * len(out) if primitive.multiple_results else None
        args = as_arrays(args)
        result = rule(axis.size, args, dims, **params)
        out, out_dim = rule.items(result, 2, "the output and its batch dimension")
        avals = [
            core.mapped_aval(axis.size, d, jax.typeof(x)) for x, d in zip(args, dims, strict=True)
        ]
        types = output_types(primitive, avals, params)
        outs = rule.outputs(out, len(types), "the outputs")
        out_dims = rule.outputs(out_dim, len(types), "the batch dimensions")
        for i, (x, dim, wanted) in enumerate(zip(outs, out_dims, types, strict=True)):
            if dim is None:
                rule.expect(x, wanted, f"output {i} with no batch dimension")
            elif isinstance(dim, int | np.integer) and 0 <= dim <= wanted.ndim:
                shape = (*wanted.shape[:dim], axis.size, *wanted.shape[dim:])
                batched = _compat.array_type(shape, wanted.dtype)
                rule.expect(x, batched, f"output {i} batched on dimension {dim}")
            else:
                rule.fail(
                    f"returned the batch dimension {dim!r} for output {i}. "
                    f"Return None, or an integer from 0 to {wanted.ndim}"
                )
        return rule.pack(outs), rule.pack(out_dims)

    return run


def discharge(rule: Rule, reads: Sequence[int], writes: Sequence[int]) -> Callable:
    def run(*args: Array, **params: object) -> PyTree:
        news, out = rule.items(rule(*args, **params), 2, "the new values and the output")
        news = rule.items(news, len(args), "a new value or None for each argument")
        avals = [jax.typeof(x) for x in args]
        for i, new in enumerate(news):
            if new is None:
                continue
            if i not in writes:
                rule.fail(f"returned a new value for argument {i}, which is not among `writes`")
            rule.expect(new, avals[i], f"the new value of argument {i}")
        avals = [AbstractRef(a) if i in (*reads, *writes) else a for i, a in enumerate(avals)]
        rule.primals(out, avals, params)
        return news, out

    return run
