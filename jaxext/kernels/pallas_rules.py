"""Import the primitives of Pallas. Several have the names of ours, and other parameters."""

import contextlib
import dataclasses
import functools
import string
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxext import _compat, primitives
from jaxext._compat import Eqn, PyTreeDef, TransformedRef
from jaxext._compiler.frontend import keys
from jaxext._compiler.frontend.reader import ImportRule, Item, Reader, as_values, specialize
from jaxext._compiler.ir.nodes import Buffer, KernelIR, Value
from jaxext._compiler.ir.source import source_line
from jaxext.kernels._pallas_order import sequential_axes
from jaxext.kernels.definition import Dialect
from jaxext.primitives.indexing import is_ref


def _as(function: Callable) -> ImportRule:
    """The rule for a primitive that does what `function(*args, **params)` does."""
    return lambda importer, eqn, args: importer.apply(specialize(function, **eqn.params), *args)


def _load(*args: Array, args_tree: PyTreeDef, is_volatile: bool, **hints: Any) -> Array:
    ref, transforms, mask, other = args_tree.unflatten(args)
    other = None if other is None else other.astype(ref.dtype)
    view = TransformedRef(ref, tuple(transforms))
    return primitives.load(view, ..., mask=mask, other=other, volatile=is_volatile, **hints)


def _swap(*args: Array, args_tree: PyTreeDef, **hints: Any) -> Array:
    ref, transforms, values, mask = args_tree.unflatten(args)
    old = primitives.swap(TransformedRef(ref, tuple(transforms)), ..., values, mask=mask, **hints)
    if mask is None:
        return old
    return jnp.where(mask, old, values)  # In Pallas, a masked-off lane gets its own value back.


def _atomic(*args: Array, args_tree: PyTreeDef, atomic_type: Any) -> Array:
    ref, transforms, values, mask = args_tree.unflatten(args)
    view, op = TransformedRef(ref, tuple(transforms)), primitives.AtomicOpType[atomic_type.name]
    return primitives.atomic_rmw(view, ..., values, mask=mask, atomic_type=op)


def _roll(x: Array, shift: Array, *, axis: int, stride: Array, stride_axis: int | None) -> Array:
    position = functools.partial(jax.lax.broadcasted_iota, shift.dtype, x.shape)
    shift = shift if stride_axis is None else shift + stride * position(stride_axis)
    return jnp.take_along_axis(x, (position(axis) - shift) % x.shape[axis], axis)


def _escape(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def _print(
    *args: Array, fmt: str, in_tree: PyTreeDef, static_args: Any, has_placeholders: bool
) -> None:
    """Move what is not an array into the text, and give every other value its own `{}`."""
    fixed, arrays = dict(static_args), iter(args)
    leaves = [fixed[k] if k in fixed else next(arrays) for k in range(in_tree.num_leaves)]
    positional, named = in_tree.unflatten(leaves)
    if not has_placeholders:
        fmt = _escape(fmt) + " {}" * len(positional)
    text, values, following, formatter = "", [], iter(range(len(fmt))), string.Formatter()
    for before, field, spec, _ in formatter.parse(fmt):
        text += _escape(before)
        if field is None:
            continue
        try:
            value, _ = formatter.get_field(field or str(next(following)), positional, named)
        except LookupError:
            raise ValueError(
                f"debug_print: `fmt` is {fmt!r}, which has more placeholders than arguments."
            ) from None
        if is_ref(value) or isinstance(value, jax.Array):
            text += f"{{:{spec}}}"
            values.append(primitives.load(value, ...) if is_ref(value) else value)
        else:
            text += _escape(format(value, spec or ""))
    primitives.debug_print(text, *values)


def _debug_print(importer: Reader, eqn: Eqn, args: list[Item]) -> Sequence[Item]:
    wanted = ("fmt", "in_tree", "static_args", "has_placeholders")
    return importer.apply(specialize(_print, **{k: eqn.params[k] for k in wanted}), *args)


def _run_scoped(importer: Reader, eqn: Eqn, args: list[Item]) -> Sequence[Item]:
    jaxpr: Any = _compat.without_constants(eqn.params["jaxpr"])
    avals = [var.aval.inner_aval for var in jaxpr.invars[len(args) :]]
    for aval in avals:
        check_allocation(f"`run_scoped` at {source_line(importer.b.source)}", aval)
    refs = [importer.b.alloc("scoped", *keys.raw_type(aval)) for aval in avals]
    return importer.run(jaxpr, [*args, *refs])


def _run_state(importer: Reader, eqn: Eqn, args: list[Item]) -> Sequence[Item]:
    b, refs = importer.b, []
    if not all(eqn.params["is_initialized"]) or not all(isinstance(x, Value) for x in args):
        return _refuse(importer, eqn, args)
    for x in as_values(args):
        refs.append(b.alloc("state", x.shape, x.dtype, zeroed=False))
        b.store(b.whole(refs[-1]), x)
    importer.run(eqn.params["jaxpr"], refs)
    return [b.load(b.whole(ref)) for ref in refs]


def _inline_asm(importer: Reader, eqn: Eqn, args: list[Item]) -> Sequence[Item]:
    if eqn.params["asm"] in [f"tanh.approx.{t} $0, $1;" for t in ("f16", "bf16", "f32", "f64")]:
        return importer.apply(jnp.tanh, *args)
    return _refuse(importer, eqn, args)


def _refuse(importer: Reader, eqn: Eqn, args: list[Item]) -> Sequence[Item]:
    raise NotImplementedError(
        f"pallas_call: `{eqn.primitive.name}` at {source_line(importer.b.source)} is specific to "
        "one chip. Use plain loads, stores and atomics, or keep Pallas's own `pallas_call` here."
    )


def check_allocation(what: str, x: object) -> None:
    """Refuse the semaphores and barriers that Pallas allocates as if they were arrays."""
    described = str(getattr(x, "dtype", type(x).__name__))
    if any(word in described.lower() for word in ("sem", "barrier")):
        raise NotImplementedError(
            f"pallas_call: {what} holds a semaphore or a barrier ({described}), which is specific "
            "to one chip. Use plain loads, stores and atomics, or keep Pallas's own `pallas_call`."
        )


_RULES: dict[str, ImportRule | None] = {
    "masked_load": _as(_load),
    "masked_swap": _as(_swap),
    "atomic_rmw": _as(_atomic),
    "atomic_cas": _as(primitives.atomic_cas),
    "reciprocal": _as(lambda x, **accuracy: 1 / x),
    "roll": _as(_roll),
    "run_scoped": _run_scoped,
    "elementwise_inline_asm": _inline_asm,
    **dict.fromkeys(("delay", "debug_barrier"), lambda importer, eqn, args: []),
    # These are the same as ours.
    **dict.fromkeys(("program_id", "num_programs", "multiple_of", "max_contiguous")),
}


@dataclasses.dataclass(frozen=True)
class Pallas(Dialect):
    """Pallas's meaning of a body, for a grid whose axes may have names."""

    grid: tuple[int | Array, ...]
    names: tuple[Hashable, ...]

    def tracing(self) -> contextlib.AbstractContextManager[object]:
        return _compat.pallas_tracing(self.grid, self.names)

    def rule_for(self, eqn: Eqn) -> ImportRule | None:
        name = eqn.primitive.name
        if name == "axis_index" and eqn.params["axis_name"] in self.names:
            axis = self.names.index(eqn.params["axis_name"])
            return lambda importer, eqn, args: [importer.b.program_ids[axis]]
        if name == "debug_print" and "in_tree" in eqn.params:
            return _debug_print
        if name == "run_state":
            return _run_state
        if _compat.is_pallas_primitive(eqn.primitive):
            return _RULES.get(name.removesuffix("_p"), _refuse)
        return None

    def sequential(self, kernel: KernelIR, scratch: Sequence[Buffer]) -> set[int]:
        return sequential_axes(kernel, scratch)
