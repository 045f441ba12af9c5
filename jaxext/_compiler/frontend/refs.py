"""Import operations on refs: ours, and JAX's own."""

from collections.abc import Sequence

import jax
from jaxtyping import Array

from jaxext._compat import Eqn, PyTreeDef, TransformedRef
from jaxext._compiler.frontend import keys
from jaxext._compiler.frontend.blocks import locate
from jaxext._compiler.frontend.reader import ImportRule, Item, Reader, as_values, specialize
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.nodes import Buffer, CheckOp, Place, Value
from jaxext._compiler.ir.types import BOOL
from jaxext.primitives import atomic_add, load, swap


def _places(
    reader: Reader, eqn: Eqn, args: list[Item], values: int = 1
) -> tuple[Place, Place, list[Value]]:
    """The place as the body sees it, that in the buffer, and the lane-shaped operands."""
    b, params, ref = reader.b, eqn.params, args[0]
    first, mask, *rest = as_values(args[1:])
    assert not isinstance(ref, Value)
    indices = rest[values - 1 :]
    seen, place = locate(b, ref, params["access"], indices, mask if params["masked"] else None)
    if reader.backend == "debug" and params["poison"] and seen.access.size:
        b.append(CheckOp(seen, tuple(b.program_ids)))
    return seen, place, [first, *rest[: values - 1]]


def _load(reader: Reader, eqn: Eqn, args: list[Item]) -> Values:
    b, (seen, place, (other,)) = reader.b, _places(reader, eqn, args)
    if seen.mask is not place.mask:  # Over the edge of the array, a block reads zeros.
        other = b.select(seen.mask, b.zeros(other), other)
    return [b.load(place, other, eqn.params["poison"], eqn.params["hints"])]


def _swap(reader: Reader, eqn: Eqn, args: list[Item]) -> Values:
    _, place, (x,) = _places(reader, eqn, args)
    old = reader.b.load(place, None, eqn.params["poison"])
    reader.b.store(place, x, eqn.params["hints"])
    return [old]


def _atomic(reader: Reader, eqn: Eqn, args: list[Item]) -> Values:
    params, (_, place, (x,)) = eqn.params, _places(reader, eqn, args)
    fn = "or" if params["op"] == "add" and x.dtype == BOOL else params["op"]
    return [reader.b.atomic(fn, place, x, params["reverse"], params["poison"])]


def _cas(reader: Reader, eqn: Eqn, args: list[Item]) -> Values:
    _, place, (x, expected) = _places(reader, eqn, args, values=2)
    return [reader.b.cas(place, expected, x)]


def _with_our_primitives(name: str, tree: PyTreeDef, ref: jax.Ref, *args: Array) -> Array:
    values = args[: int(name != "get")]
    view = TransformedRef(ref, tuple(jax.tree.unflatten(tree, args[len(values) :])))
    return {"get": load, "swap": swap, "addupdate": atomic_add}[name](view, ..., *values)


def _plain(reader: Reader, eqn: Eqn, args: list[Item]) -> Values:
    """`ref[idx]`, `ref[idx] = x` or `ref.addupdate`."""
    fn = specialize(_with_our_primitives, eqn.primitive.name, eqn.params["tree"])
    return reader.apply(fn, *args)


def _new_ref(reader: Reader, eqn: Eqn, args: list[Item]) -> Sequence[Item]:
    b, type_ = reader.b, keys.raw_type(eqn.outvars[0].aval)
    return [b.copy("ref", as_values(args)[0]) if args else b.alloc("ref", *type_)]


def _freeze(reader: Reader, eqn: Eqn, args: list[Item]) -> Values:
    assert isinstance(args[0], Buffer)
    return [reader.b.load(reader.b.whole(args[0]))]


RULES: dict[str, ImportRule] = {
    "masked_load": _load,
    "masked_swap": _swap,
    "atomic_rmw": _atomic,
    "atomic_cas": _cas,
    "get": _plain,
    "swap": _plain,
    "addupdate": _plain,
    "new_ref": _new_ref,
    "empty_ref": _new_ref,
    "free_ref": lambda reader, eqn, args: [],
    "freeze": _freeze,
}
