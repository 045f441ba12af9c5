"""Give each memory operation a flat offset and a mask that keeps it inside its buffer.

Afterwards each place is a `FlatPlace`, which no other pass takes, so this one comes last.
"""

import dataclasses
import math

from jaxext._compiler.analysis import ownership
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import KernelIR, Op, Place, Use, Value
from jaxext._compiler.ir.rewrite import Rewriter
from jaxext._compiler.ir.types import I32, I64
from jaxext.primitives._access import Access
from jaxext.primitives.functional import poison_of


class _Flatten(Rewriter):
    def __init__(self, kernel: KernelIR) -> None:
        super().__init__(kernel)
        self.parents = dict(kernel.sites)
        self.shared = {
            buffer
            for buffer in kernel.outputs
            if not ownership.is_owned(kernel, buffer) and not ownership.accumulation(kernel, buffer)
        }

    def visit(self, op: Op) -> Values:
        b, args = self.b, self.values(op.args)
        if isinstance(op, nodes.LocalOp):
            zeroed = isinstance(op, nodes.AllocOp) and op.zeroed
            zeroed = zeroed and not ownership.is_overwritten(self.kernel, op.buffer)
            self.buffers[op.buffer] = buffer = b.alloc(op.buffer.name, *op.buffer.type, zeroed)
            for x in args:
                whole, _ = self._flat(b.whole(buffer))
                b.append(nodes.StoreOp(x, dataclasses.replace(whole, once=True), ()))
            return ()
        if not isinstance(op, nodes.MemoryOp):
            return super().visit(op)
        place = self.place(op.place)
        flat, valid = self._flat(place)
        flat = dataclasses.replace(
            flat,
            ordered=self._ordered(op, place),
            once=ownership.touches_once(self.kernel, Use(op, self.parents[op])),
            shared=place.buffer in self.shared,
        )
        types, dtype = [x.type for x in op.results], place.buffer.dtype
        untouched = args[0] if isinstance(op, nodes.LoadOp) else b.const(0, dtype)
        if valid is not None and op.results:
            outside = b.const(poison_of(dtype) if op.poison else 0, dtype)
            untouched = b.select(place.mask, outside, untouched)
        match op:
            case nodes.LoadOp():
                return b.append(nodes.LoadOp(flat, untouched, op.poison, op.hints), types)
            case nodes.CasOp():
                results = b.append(nodes.CasOp(flat, *args), types)
            case _:
                results = b.append(dataclasses.replace(op, place=flat, x=args[0]), types)
        return [b.select(flat.mask, old, untouched) for old in results]

    def _flat(self, place: Place) -> tuple[nodes.FlatPlace, Value | None]:
        """The flat place, and which lanes are in range, unless every live one is."""
        b, buffer, shape = self.b, place.buffer, place.access.shape
        dtype = I64 if buffer.size >= 2**31 else I32
        limits = list(filter(None, ownership.mask_limits(place.mask)))
        offset, valid = b.const(0, dtype, shape), None
        for d, (x, size) in enumerate(zip(b.coordinates(place), buffer.shape, strict=True)):
            if x.bounds[0] < 0:
                valid = b.both(valid, b.map("ge", x, 0))
            if x.bounds[1] >= size and not any(f == x.affine and n <= size for f, n in limits):
                valid = b.both(valid, b.map("lt", x, size))
            step = b.map("mul", b.convert(x, dtype), math.prod(buffer.shape[d + 1 :]))
            offset = b.map("add", offset, step)
        return nodes.FlatPlace(
            buffer, Access(shape, ()), (offset,), b.both(place.mask, valid)
        ), valid

    def _pattern(self, index: Value, size: int) -> Value:
        """An index with the same repeats as this one, less any hint or scalar start, which would
        keep the analysis from seeing its formula."""
        if isinstance(index.op, nodes.HintOp):
            return self._pattern(index.op.x, size)
        if isinstance(index.op, nodes.ViewOp):
            return self.b.view(self._pattern(index.op.x, size), index.op.access)
        if (terms := index.args_of("add")) and not index.affine:
            start, lanes = sorted(terms, key=lambda x: x.size)
            if not start.shape and lanes.bounds[1] - lanes.bounds[0] < size:  # Else one may wrap.
                return lanes
        return index

    def _ordered(self, op: nodes.MemoryOp, place: Place) -> tuple[int, ...]:
        if isinstance(op, nodes.LoadOp) or not (op.results or op.fn == "xchg"):
            return ()
        indices = zip(place.access.spread(place.indices), place.buffer.shape, strict=True)
        bare = [self._pattern(index, size) for index, size in indices if index]
        place = self.b.place(place.buffer, place.access, bare, place.mask)
        if ownership.lanes_differ(place):
            return ()
        apart = {f.strides[0][0] for f in ownership.affines(place) if f and len(f.strides) == 1}
        return tuple(a for a, n in enumerate(place.access.shape) if n > 1 and a not in apart)


@compiler_pass
def flatten_addresses(kernel: KernelIR) -> KernelIR:
    return _Flatten(kernel).run() if any(kernel.uses.values()) else kernel
