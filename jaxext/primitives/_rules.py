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
from jaxext._compat import Eqn, Params, RefLike, core, pp
from jaxext.extend import Primitive, is_zero
from jaxext.extend._refs import is_untracked
from jaxext.primitives import indexing
from jaxext.primitives._access import Access, Dim, unit
from jaxext.primitives._windows import Indices, Mask

#: From the ref's array, `values`, the mask or `None`, the other operands and the parameters, it
#: gives the ref's new array or `None`, and the result.
Meaning = Callable[[Array, Array, Mask, Indices, Params], tuple[Array | None, Array]]
#: The kinds of number. Each holds the values of those before it.
KINDS = (np.bool_, np.integer, np.floating, np.complexfloating)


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
    params = dict(access=access, masked=mask is not None, poison=True)
    return [ref, *map(_compat.replicate, args)], params


def for_tangents(params: Params) -> dict[str, Any]:
    """The common parameters, for the same access to a ref of tangents or cotangents."""
    return dict(access=params["access"], masked=params["masked"], poison=False)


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
    indexing.refuse_ref(name, argument, x)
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


def kind_of(dtype: DTypeLike) -> int:
    """The position of a dtype's kind in `KINDS`."""
    return next(i for i, kind in enumerate(KINDS) if jnp.issubdtype(dtype, kind))


def _value(name: str, argument: str, x: object, dtype: DTypeLike, lanes: tuple[int, ...]) -> Array:
    if type(x) is int and jnp.issubdtype(dtype, np.integer):
        if not jnp.iinfo(dtype).min <= x <= jnp.iinfo(dtype).max:
            raise OverflowError(
                f"{name}: `{argument}` is {x}, which does not fit the ref's {dtype}."
            )
    if x is None and argument == "other":
        x = np.zeros((), dtype)
    elif type(x) in (bool, int, float, complex) and kind_of(type(x)) <= kind_of(dtype):
        with np.errstate(over="ignore"):
            x = np.asarray(x).astype(dtype)
    x = _as_array(name, argument, x)
    if x.dtype != dtype and not (x.weak_type and kind_of(x.dtype) <= kind_of(dtype)):
        raise TypeError(
            f"{name}: `{argument}` is {x.dtype}, but the ref holds {dtype}. "
            f"Cast it, as in `jnp.asarray({argument}).astype(ref.dtype)`."
        )
    _check_shape(name, argument, x.shape, lanes)
    return jnp.broadcast_to(lax.convert_element_type(x, dtype), lanes)


def define(
    name: str, meaning: Meaning, *, writes: bool = True, atomic: bool = False, values: int = 1
) -> Primitive:
    """A ref primitive with all but its derivative rules.

    It takes `values - 1` further lane-shaped operands after the mask. An atomic applies once for
    each element of a `vmap`, even if no operand is batched.
    """

    def discharge(array: Array, x: Array, mask: Array, *rest: Array, **params: object) -> PyTree:
        with _compat.lenient_promotion():
            whole = _compat.replicate(array)
            new, out = meaning(whole, x, mask if params["masked"] else None, rest, params)
        new = None if new is None else _compat.shard_like(new, array)
        axes = _compat.varying_axes(jax.typeof(x))
        return [new, None, None, *[None] * len(rest)], _compat.vary(out, axes)

    primitive = Primitive(name)
    primitive.def_abstract_eval(functools.partial(_abstract_eval, name, writes))
    primitive.def_batching(functools.partial(_batch, primitive, values), always=atomic)
    primitive.def_printing(functools.partial(_print, writes, values))
    primitive.def_discharge(discharge, reads=[] if writes else [0], writes=[0] if writes else [])
    return primitive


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
