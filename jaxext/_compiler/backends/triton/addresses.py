"""Give each memory operation a flat offset and a mask that keeps it inside its buffer.

Afterwards a place has one operand, the offset, and no dimensions, so this pass comes last. What
the dimensions showed is left in three attributes:

- `ordered`: the axes along which lanes may share a cell, if their order shows.
- `once`: the operation never touches a cell twice.
- `shared`: other programs may see or change its cells while it runs, as they do a lock's.
"""

import math
from collections.abc import Sequence
from typing import Any

from jaxext._compiler.analysis import ownership
from jaxext._compiler.ir.nodes import I32, I64, Kernel, Op, Place, Value
from jaxext._compiler.ir.rewrite import Rewriter
from jaxext._compiler.passes.dce import sweep
from jaxext.primitives.access import Access
from jaxext.primitives.functional import poison_of


class _Flatten(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.parents = dict(kernel.body.walk())
        self.shared = {
            buffer
            for buffer in kernel.outputs
            if not ownership.is_owned(kernel, buffer) and not ownership.accumulation(kernel, buffer)
        }

    def visit(self, op: Op) -> Sequence[Value]:
        b, args = self.b, self.values(op.args)
        if op.kind == "alloc":
            buffer = op.attrs["buffer"]
            zeroed = op.attrs["zeroed"] and not ownership.is_overwritten(self.kernel, buffer)
            b.append("alloc", (), (), buffer=buffer, zeroed=zeroed)
            if args:
                place, _ = self._flat(b.whole(buffer))
                b.append("store", args, (), place, hints=(), ordered=(), once=True, shared=False)
            return ()
        if op.at is None:
            return super().visit(op)
        place = self.place(op.place)
        flat, valid = self._flat(place)
        attrs: dict[str, Any] = dict(op.attrs, ordered=self._ordered(op, place))
        attrs["once"] = ownership.touches_once(self.kernel, op, self.parents[op])
        attrs["shared"] = place.buffer in self.shared
        types, dtype = [x.type for x in op.results], place.buffer.dtype
        untouched = args[0] if op.kind == "load" else b.const(0, dtype)
        if valid is not None and op.results:
            outside = b.const(poison_of(dtype) if op.attrs.get("poison", True) else 0, dtype)
            untouched = b.select(place.mask, outside, untouched)
        if op.kind == "load":
            return b.append("load", [untouched], types, flat, **attrs)
        results = b.append(op.kind, args, types, flat, **attrs)
        return [b.select(flat.mask, old, untouched) for old in results]

    def _flat(self, place: Place) -> tuple[Place, Value | None]:
        """The flat place, and which lanes are in range, unless every live one is."""
        b, buffer, shape = self.b, place.buffer, place.access.shape
        dtype = I64 if buffer.size >= 2**31 else I32
        limits = list(filter(None, ownership.mask_limits(place.mask)))
        offset, valid = b.const(0, dtype, shape), None
        for d, (x, size) in enumerate(zip(b.coordinates(place), buffer.shape)):
            if x.bounds[0] < 0:
                valid = b.both(valid, b.map("ge", x, 0))
            if x.bounds[1] >= size and not any(f == x.form and n <= size for f, n in limits):
                valid = b.both(valid, b.map("lt", x, size))
            step = b.map("mul", b.convert(x, dtype), math.prod(buffer.shape[d + 1 :]))
            offset = b.map("add", offset, step)
        return Place(buffer, Access(shape, ()), (offset,), b.both(place.mask, valid)), valid

    def _pattern(self, index: Value, size: int) -> Value:
        """An index whose lanes meet where these do, with no hint or start to hide it."""
        if hint := index.made_by("hint"):
            return self._pattern(hint.args[0], size)
        if view := index.made_by("view"):
            return self.b.view(self._pattern(view.args[0], size), view.attrs["access"])
        if (add := index.made_by("map", "add")) and not index.form:
            start, lanes = sorted(add.args, key=lambda x: x.size)
            if not start.shape and lanes.bounds[1] - lanes.bounds[0] < size:  # Else one may wrap.
                return lanes
        return index

    def _ordered(self, op: Op, place: Place) -> tuple[int, ...]:
        if op.kind == "load" or not (op.results or op.attrs.get("fn", "xchg") == "xchg"):
            return ()
        indices = zip(place.access.spread(place.indices), place.buffer.shape)
        bare = [self._pattern(index, size) for index, size in indices if index]
        place = self.b.place(place.buffer, place.access, bare, place.mask)
        if ownership.lanes_differ(place):
            return ()
        apart = {f.strides[0][0] for f in ownership.forms(place) if f and len(f.strides) == 1}
        return tuple(a for a, n in enumerate(place.access.shape) if n > 1 and a not in apart)


def flatten(kernel: Kernel) -> Kernel:
    return sweep(_Flatten(kernel).run())
