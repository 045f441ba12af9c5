"""What the ref primitives have in common: their operands, checks and structural rules.

Each takes `(ref, values, mask, *indices)` and the parameters `access`, `masked` and `poison`.
`values` has the lanes' shape, and is `other` for a load. `mask` is a placeholder unless `masked`.
Without `poison`, a lane out of range reads 0 rather than NaN, which keeps tangents linear.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Shaped

from jaxext import _compat
from jaxext._compat import ReadEffect, WriteEffect, ad, ad_util, core, pp
from jaxext.extend import Primitive
from jaxext.primitives import indexing
from jaxext.primitives.access import Access, Dim, unit


def operands(
    name: str, ref: Any, idx: Any, mask: Any, **values: Any
) -> tuple[list[Any], dict[str, Any]]:
    """Check a user's arguments, and return the operands and common parameters."""
    with _compat.lenient_promotion():
        ref, access, indices = indexing.resolve(name, ref, idx)
        if jnp.issubdtype(ref.dtype, jax.dtypes.prng_key):
            raise TypeError(f"{name}: `ref` holds PRNG keys. Read it with `ref[idx]`.")
        first, *extra = (_value(name, key, x, ref.dtype, access.shape) for key, x in values.items())
        args = [first, np.True_ if mask is None else _mask(name, mask, access.shape)]
        args += [*extra, *indices]
    axes = _compat.varying_axes(jax.typeof(ref))
    params = dict(access=access, masked=mask is not None, poison=True)
    return [ref, *(_compat.vary(x, axes) for x in args)], params


def _check_shape(name: str, argument: str, shape: tuple[int, ...], lanes: tuple[int, ...]) -> None:
    if len(shape) > len(lanes) or any(n not in (1, m) for n, m in zip(shape[::-1], lanes[::-1])):
        hint = f"{argument}[:, None]" if shape == lanes[:1] else f"{argument}.reshape(...)"
        raise ValueError(
            f"{name}: `{argument}` has shape {shape}, which does not broadcast to the indexed "
            f"shape {lanes}. Line up its axes, as in `{hint}`."
        )


def _as_array(name: str, argument: str, x: Any) -> Shaped[Array, "..."]:
    if indexing.is_ref(x):
        raise TypeError(f"{name}: `{argument}` is a ref. Load it first, as in `{argument}[...]`.")
    try:
        return jnp.asarray(x)
    except (TypeError, ValueError):
        raise TypeError(f"{name}: `{argument}` must be an array, but it is {x!r}.") from None


def _mask(name: str, mask: Any, lanes: tuple[int, ...]) -> Shaped[Array, "..."]:
    mask = _as_array(name, "mask", mask)
    if mask.dtype != np.bool_:
        raise TypeError(
            f"{name}: `mask` must be bool, but it is {mask.dtype}. Compare it, as in `mask != 0`."
        )
    _check_shape(name, "mask", mask.shape, lanes)
    return mask.reshape((1,) * (len(lanes) - mask.ndim) + mask.shape) if mask.ndim else mask


def _kind(dtype: Any) -> int:
    kinds = (np.bool_, np.integer, np.floating, np.complexfloating)
    return next(i for i, kind in enumerate(kinds) if jnp.issubdtype(dtype, kind))


def _value(name: str, argument: str, x: Any, dtype: Any, lanes: tuple[int, ...]) -> Array:
    if x is None and argument == "other":
        x = np.zeros((), dtype)
    elif (
        type(x) is int and _kind(dtype) == 1 and not np.iinfo(dtype).min <= x <= np.iinfo(dtype).max
    ):
        raise OverflowError(f"{name}: `{argument}` is {x}, which does not fit the ref's {dtype}.")
    elif type(x) in (bool, int, float, complex) and _kind(type(x)) <= _kind(dtype):
        x = np.asarray(x).astype(dtype)
    x = _as_array(name, argument, x)
    if x.dtype != dtype and not (x.weak_type and _kind(x.dtype) <= _kind(dtype)):
        raise TypeError(
            f"{name}: `{argument}` is {x.dtype}, but the ref holds {dtype}. "
            f"Cast it, as in `jnp.asarray({argument}).astype(ref.dtype)`."
        )
    _check_shape(name, argument, x.shape, lanes)
    return jnp.broadcast_to(lax.convert_element_type(x, dtype), lanes)


def define(name: str, *, writes: bool, values: int = 1) -> Primitive:
    """A ref primitive with all but its derivative and discharge rules.

    It takes `values - 1` further lane-shaped operands after the mask.
    """
    primitive = Primitive(name)
    primitive.is_effectful = lambda params: True  # pyright: ignore[reportAttributeAccessIssue]
    primitive.def_effectful_abstract_eval(functools.partial(_abstract_eval, name, writes))
    primitive.def_batching(functools.partial(_batch, primitive, values))
    primitive.def_partial_eval(_partial_eval)
    primitive.def_dce(functools.partial(_dce, writes))
    primitive.def_printing(functools.partial(_print, writes, values))
    return primitive


def discharge(primitive: Primitive) -> Callable[[Callable[..., Any]], Any]:
    """Register `rule(array, values, mask, *rest) -> (new array or None, result)`."""

    def register(rule: Callable[..., Any]) -> Any:
        def run(array: Any, values: Any, mask: Any, *rest: Any, masked: bool, **params: Any) -> Any:
            with _compat.lenient_promotion():
                new, out = rule(array, values, mask if masked else None, *rest, **params)
            axes = _compat.varying_axes(jax.typeof(array))
            return [new, None, None, *[None] * len(rest)], _compat.vary(out, axes)

        primitive.def_discharge(run)
        return rule

    return register


def _abstract_eval(name: str, writes: bool, ref: Any, *args: Any, access: Access, **_: Any) -> Any:
    for arg in args:
        if extra := _compat.varying_axes(arg) - _compat.varying_axes(ref):
            raise TypeError(
                f"{name}: an argument varies along the mesh axes {sorted(extra)}, but `ref` does "
                f"not. Make the ref from `jax.lax.pcast(x, {tuple(sorted(extra))}, to='varying')`."
            )
    out = _compat.array_type(access.shape, ref.dtype, like=ref.inner_aval)
    return out, {WriteEffect(0) if writes else ReadEffect(0)}


def _batch(
    primitive: Primitive, values: int, size: int, args: Sequence[Any], dims: Sequence[int | None],
    *, access: Access, **params: Any,
) -> tuple[Any, int]:  # fmt: skip
    """The batch becomes the lanes' first axis. On an unbatched ref it is simply more lanes."""
    rank = len(access.shape) + 1
    batched = []
    for position, (x, dim) in enumerate(zip(args[1:], dims[1:])):
        if dim is not None:
            x = jnp.moveaxis(x, dim, 0)
            x = x.reshape(x.shape + (1,) * (rank - x.ndim))
        elif np.ndim(x):
            x = x[None]
        lane_shaped = position == 0 or 2 <= position <= values
        batched.append(jnp.broadcast_to(x, (size, *access.shape)) if lane_shaped else x)
    moved = [dataclasses.replace(dim, strides=(0, *dim.strides)) for dim in access.dims]
    if dims[0] is not None:
        moved.insert(dims[0], Dim(0, unit(rank, 0)))
    access = Access((size, *access.shape), tuple(moved))
    return primitive.bind(args[0], *batched, access=access, **params), 0


def _partial_eval(saveable: Any, unknown: list[bool], staged: list[bool], eqn: Any) -> Any:
    """Like JAX's own ref operations, run in both halves, as the ref is made again in the second."""
    residuals = [var for var, ready in zip(eqn.invars, staged) if not ready]
    if unknown[0]:
        return None, eqn, [True], [True], residuals
    if any(unknown):
        raise NotImplementedError(
            f"{eqn.primitive.name}: under `jax.checkpoint`, a differentiated value cannot go into "
            "a ref that starts from a constant. Start the ref from a differentiated value, as in "
            "`jax.new_ref(0 * x)`."
        )
    return eqn, eqn, [False], [True], residuals


def _dce(writes: bool, used: list[bool], live: list[bool], eqn: Any) -> tuple[list[bool], Any]:
    keep = any(used) or (writes and live[0])
    return [keep] * len(eqn.invars), eqn if keep else None


def _print(writes: bool, values: int, eqn: Any, context: Any, settings: Any) -> Any:
    ref, value, mask, *rest = (str(core.pp_var(var, context)) for var in eqn.invars)
    params = eqn.params
    words = [eqn.primitive.name + (f"[{params['op']}]" if "op" in params else "")]
    words += [f"{ref}[{params['access'].describe(rest[values - 1 :])}]", *rest[: values - 1]]
    words += [value] * writes + [f"mask={mask}"] * params["masked"]
    words += [f"other={value}"] * (params["masked"] and not writes)
    words += [f"{key}={item}" for key, item in params.get("hints", ())]
    words += ["reverse"] * params.get("reverse", False)
    out = core.pp_vars(eqn.outvars, context, print_shapes=settings.print_shapes)
    return pp.concat([out, pp.text(" = " + " ".join(words))])


def is_zero(tangent: Any) -> bool:
    return type(tangent) is ad_util.Zero


def zero_tangent(primal: Any) -> Any:
    return ad_util.Zero(jax.typeof(primal).to_tangent_aval())


def tracks_tangent(name: str, ref: Any, ref_dot: Any, values_dot: Any) -> bool:
    """Whether a write has a tangent ref to update. A tangent with no place to go is an error."""
    if not jnp.issubdtype(ref.dtype, np.inexact) or jax.typeof(ref).kind == "no_grad_no_remat":
        return False
    if is_zero(ref_dot) and not is_zero(values_dot):
        raise TypeError(
            f"{name}: `val` is differentiated, but `ref` is not, so its derivative would be lost. "
            "Make the ref inside the differentiated function, pass it as an argument, or write "
            "`jax.lax.stop_gradient(val)`."
        )
    return not is_zero(ref_dot)


def cotangent_ref(name: str, accumulator: Any) -> Any:
    """The ref that holds the cotangent of a ref that is written."""
    if not isinstance(accumulator, ad.RefAccum):
        raise TypeError(
            f"{name}: the backward pass needs a cotangent ref for `ref`, which is written. "
            "Pass one with `vjp(...)[1].with_refs(jax.new_ref(zeros))`."
        )
    return accumulator.inst().ref


def wants(x: Any) -> bool:
    """Whether an operand of a transpose rule is linear, and its cotangent is wanted."""
    return isinstance(x, ad.GradAccum) and not isinstance(x, ad.NullAccum)
