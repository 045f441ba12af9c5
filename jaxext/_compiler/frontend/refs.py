"""Import operations on refs: ours, and JAX's own."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax

from jaxext._compat import TransformedRef
from jaxext._compiler.frontend import keys
from jaxext._compiler.frontend.blocks import locate
from jaxext._compiler.ir.nodes import Place, Value
from jaxext.primitives import atomic_add, load, swap

if TYPE_CHECKING:
    from jaxext._compiler.frontend.importer import Importer


def _place(
    importer: "Importer", eqn: Any, ref: Any, mask: Any, indices: Any
) -> tuple[Place, Place]:
    b, params = importer.b, eqn.params
    seen, place = locate(b, ref, params["access"], indices, mask if params["masked"] else None)
    if importer.backend == "debug" and params["poison"] and seen.access.size:
        b.append("check", b.program_ids, (), seen)
    return seen, place


def _load(importer: "Importer", eqn: Any, args: list[Any]) -> Sequence[Value]:
    b, (ref, other, mask, *indices) = importer.b, args
    seen, place = _place(importer, eqn, ref, mask, indices)
    if seen.mask is not place.mask:  # Over the edge of the array, a block reads zeros.
        other = b.select(seen.mask, b.zeros(other), other)
    return [b.load(place, other, eqn.params["poison"], eqn.params["hints"])]


def _swap(importer: "Importer", eqn: Any, args: list[Any]) -> Sequence[Value]:
    ref, values, mask, *indices = args
    _, place = _place(importer, eqn, ref, mask, indices)
    old = importer.b.load(place, None, eqn.params["poison"])
    importer.b.store(place, values, eqn.params["hints"])
    return [old]


def _atomic(importer: "Importer", eqn: Any, args: list[Any]) -> Sequence[Value]:
    (ref, values, mask, *indices), params = args, eqn.params
    _, place = _place(importer, eqn, ref, mask, indices)
    fn = "or" if params["op"] == "add" and values.dtype == bool else params["op"]
    return [importer.b.atomic(fn, place, values, params["reverse"], params["poison"])]


def _cas(importer: "Importer", eqn: Any, args: list[Any]) -> Sequence[Value]:
    ref, values, mask, expected, *indices = args
    return [importer.b.cas(_place(importer, eqn, ref, mask, indices)[1], expected, values)]


@dataclasses.dataclass(frozen=True)
class _Plain:
    """`ref[idx]`, `ref[idx] = x` or `ref.addupdate`, in terms of our primitives."""

    name: str
    tree: Any

    def __call__(self, ref: Any, *args: Any) -> Any:
        first = int(self.name != "get")
        view = TransformedRef(ref, tuple(jax.tree.unflatten(self.tree, args[first:])))
        return {"get": load, "swap": swap, "addupdate": atomic_add}[self.name](
            view, ..., *args[:first]
        )


def _plain(importer: "Importer", eqn: Any, args: list[Any]) -> Sequence[Value]:
    return importer.apply(_Plain(eqn.primitive.name, eqn.params["tree"]), *args)


def _new_ref(importer: "Importer", eqn: Any, args: list[Any]) -> Sequence[Any]:
    b = importer.b
    buffer = b.alloc("ref", *keys.raw_type(eqn.outvars[0].aval.inner_aval), zeroed=not args)
    if args:
        b.store(b.whole(buffer), args[0])
    return [buffer]


RULES = {
    "masked_load": _load,
    "masked_swap": _swap,
    "atomic_rmw": _atomic,
    "atomic_cas": _cas,
    "get": _plain,
    "swap": _plain,
    "addupdate": _plain,
    "new_ref": _new_ref,
    "empty_ref": _new_ref,
    "free_ref": lambda importer, eqn, args: [],
    "freeze": lambda importer, eqn, args: [importer.b.load(importer.b.whole(args[0]))],
}
