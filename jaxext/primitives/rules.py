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
from jax.typing import DTypeLike
from jaxtyping import Array, PyTree, Shaped

from jaxext import _compat
from jaxext._compat import Eqn, RefLike, core, pp
from jaxext.extend import Primitive, is_zero
from jaxext.extend import wants as wants
from jaxext.extend import zero_tangent as zero_tangent
from jaxext.extend._refs import is_untracked
from jaxext.primitives import indexing
from jaxext.primitives.access import Access, Dim, unit


def operands(
    name: str, ref: RefLike, idx: object, mask: Any, **values: object
) -> tuple[list[Any], dict[str, Any]]:
    """Check a user's arguments, and return the operands and common parameters."""
    with _compat.lenient_promotion():
        ref, access, indices = indexing.resolve(name, ref, idx)
        if jnp.issubdtype(ref.dtype, jax.dtypes.prng_key):
            raise TypeError(f"{name}: `ref` holds PRNG keys. Read it with `ref[idx]`.")
        first, *extra = (_value(name, key, x, ref.dtype, access.shape) for key, x in values.items())
        args = [first, np.True_ if mask is None else _mask(name, mask, access.shape)]
        args += [*extra, *indices]
    return [ref, *map(_compat.replicate, args)], dict(
        access=access, masked=mask is not None, poison=True
    )


def _check_shape(name: str, argument: str, shape: tuple[int, ...], lanes: tuple[int, ...]) -> None:
    if len(shape) > len(lanes) or any(
        n not in (1, m) for n, m in zip(shape[::-1], lanes[::-1], strict=False)
    ):
        hint = f"{argument}[:, None]" if shape == lanes[:1] else f"{argument}.reshape(...)"
        raise ValueError(
            f"{name}: `{argument}` has shape {shape}, which does not broadcast to the indexed "
            f"shape {lanes}. Line up its axes, as in `{hint}`."
        )


def _as_array(name: str, argument: str, x: object) -> Shaped[Array, "..."]:
    if indexing.is_ref(x):
        raise TypeError(f"{name}: `{argument}` is a ref. Load it first, as in `{argument}[...]`.")
    try:
        return jnp.asarray(x)
    except (TypeError, ValueError):
        raise TypeError(f"{name}: `{argument}` must be an array, but it is {x!r}.") from None


def _mask(name: str, mask: Array, lanes: tuple[int, ...]) -> Shaped[Array, "..."]:
    mask = _as_array(name, "mask", mask)
    if mask.dtype != np.bool_:
        raise TypeError(
            f"{name}: `mask` must be bool, but it is {mask.dtype}. Compare it, as in `mask != 0`."
        )
    _check_shape(name, "mask", mask.shape, lanes)
    return mask.reshape((1,) * (len(lanes) - mask.ndim) + mask.shape) if mask.ndim else mask


def _kind(dtype: DTypeLike) -> int:
    kinds = (np.bool_, np.integer, np.floating, np.complexfloating)
    return next(i for i, kind in enumerate(kinds) if jnp.issubdtype(dtype, kind))


def _fits(x: int, dtype: DTypeLike) -> bool:
    return jnp.iinfo(dtype).min <= x <= jnp.iinfo(dtype).max


def _value(name: str, argument: str, x: object, dtype: DTypeLike, lanes: tuple[int, ...]) -> Array:
    if x is None and argument == "other":
        x = np.zeros((), dtype)
    elif type(x) is int and _kind(dtype) == 1 and not _fits(x, dtype):
        raise OverflowError(f"{name}: `{argument}` is {x}, which does not fit the ref's {dtype}.")
    elif type(x) in (bool, int, float, complex) and _kind(type(x)) <= _kind(dtype):
        with np.errstate(over="ignore"):
            x = np.asarray(x).astype(dtype)
    x = _as_array(name, argument, x)
    if x.dtype != dtype and not (x.weak_type and _kind(x.dtype) <= _kind(dtype)):
        raise TypeError(
            f"{name}: `{argument}` is {x.dtype}, but the ref holds {dtype}. "
            f"Cast it, as in `jnp.asarray({argument}).astype(ref.dtype)`."
        )
    _check_shape(name, argument, x.shape, lanes)
    return jnp.broadcast_to(lax.convert_element_type(x, dtype), lanes)


def define(name: str, *, writes: bool, atomic: bool = False, values: int = 1) -> Primitive:
    """A ref primitive with all but its derivative and discharge rules.

    It takes `values - 1` further lane-shaped operands after the mask. An atomic applies once for
    each element of a `vmap`, even if no operand is batched.
    """
    primitive = Primitive(name)
    primitive.def_abstract_eval(functools.partial(_abstract_eval, name, writes))
    primitive.def_batching(functools.partial(_batch, primitive, values), always=atomic)
    primitive.def_printing(functools.partial(_print, writes, values))
    return primitive


def discharge(primitive: Primitive, *, writes: bool) -> Callable[[Callable], object]:
    """Register `rule(array, values, mask, *rest) -> (new array or None, result)`."""

    def register(rule: Callable) -> object:
        def run(
            array: Array, values: Array, mask: Array, *rest: Array, masked: bool, **params: object
        ) -> PyTree:
            with _compat.lenient_promotion():
                whole = _compat.replicate(array)
                new, out = rule(whole, values, mask if masked else None, *rest, **params)
            new = None if new is None else _compat.shard_like(new, array)
            axes = _compat.varying_axes(jax.typeof(values))
            return [new, None, None, *[None] * len(rest)], _compat.vary(out, axes)

        primitive.def_discharge(run, reads=[] if writes else [0], writes=[0] if writes else [])
        return rule

    return register


def _abstract_eval(
    name: str, writes: bool, ref: RefLike, *args: Array, access: Access, **_: object
) -> Any:
    axes = frozenset().union(*map(_compat.varying_axes, args))
    if writes and (extra := sorted(axes - _compat.varying_axes(ref))):
        raise TypeError(
            f"{name}: an argument varies along the mesh axes {extra}, but `ref` does not. "
            f"Make the ref from `jax.lax.pcast(x, {tuple(extra)}, to='varying')`."
        )
    return _compat.array_type(access.shape, ref.dtype, like=args[0])


def _batch(
    primitive: Primitive, values: int, size: int, args: Sequence[Array], dims: Sequence[int | None],
    *, access: Access, **params: object,
) -> tuple[Array, int]:  # fmt: skip
    """The batch becomes the lanes' first axis. On an unbatched ref it is simply more lanes."""
    rank = len(access.shape) + 1
    batched = []
    for position, (x, dim) in enumerate(zip(args[1:], dims[1:], strict=True)):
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


def _print(
    writes: bool,
    values: int,
    eqn: Eqn,
    context: core.JaxprPpContext,
    settings: core.JaxprPpSettings,
) -> pp.Doc:
    ref, value, mask, *rest = (
        str(np.asarray(var.val) if isinstance(var, core.Literal) else core.pp_var(var, context))
        for var in eqn.invars
    )
    params = eqn.params
    words = [eqn.primitive.name + (f"[{params['op']}]" if "op" in params else "")]
    words += [f"{ref}[{params['access'].describe(rest[values - 1 :])}]", *rest[: values - 1]]
    words += [value] * writes + [f"mask={mask}"] * params["masked"]
    words += [f"other={value}"] * (params["masked"] and not writes)
    words += [f"{key}={item}" for key, item in params.get("hints", ())]
    words += ["reverse"] * params.get("reverse", False)
    out = core.pp_vars(eqn.outvars, context, print_shapes=settings.print_shapes)
    return pp.concat([out, pp.text(" = " + " ".join(words))])


def has_tangent(ref: Any) -> bool:
    """Whether derivatives flow through a ref."""
    return jnp.issubdtype(ref.dtype, np.inexact) and not is_untracked(jax.typeof(ref))


def tracks_tangent(name: str, ref: object, ref_dot: Array, values_dot: Array) -> bool:
    """Whether a write has a tangent ref to update. A tangent with no place to go is an error."""
    if not has_tangent(ref):
        return False
    if is_zero(ref_dot) and not is_zero(values_dot):
        raise TypeError(
            f"{name}: `val` is differentiated, but `ref` is not, so its derivative would be lost. "
            "Make the ref inside the differentiated function, pass it as an argument, or write "
            "`jax.lax.stop_gradient(val)`."
        )
    return not is_zero(ref_dot)
