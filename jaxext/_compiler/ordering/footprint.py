"""Make the kernel that only records which programs touch which parts of some buffers.

A part is as large as the accesses allow, such as a row or a block, so the tables stay small.
"""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from jaxext._compiler.analysis import ownership
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import record, within_limits
from jaxext._compiler.ir.nodes import Affine, Buffer, KernelIR, LoadOp, MemoryOp, Op, Place
from jaxext._compiler.ir.rewrite import Rewriter
from jaxext._compiler.ir.types import BOOL, I32
from jaxext._compiler.passes.dce import slice_outputs

#: `Visitors.lowest` counts down from here, so that a table of zeros means that nobody came.
TOP = 2**31 - 1


class Visitors(NamedTuple):
    """For each part of a buffer, the programs that touch it, by their ids along one axis.

    Attributes:
        highest: The greatest id.
        lowest: `TOP` less the least id.
        written: Whether any program writes it. It is `None` if all that read it also write it.
    """

    axis: int
    highest: Buffer
    lowest: Buffer
    written: Buffer | None


class Footprint(NamedTuple):
    """If the indices depend on what programs write, those buffers are outputs of `kernel` too."""

    kernel: KernelIR
    visitors: list[Visitors]

    @property
    def tables(self) -> list[Buffer]:
        return list(dict.fromkeys(table for v in self.visitors for table in v[1:] if table))


def _lane_span(affine: Affine, place: Place) -> tuple[int, int]:
    return Affine(affine.const, (), affine.strides).bounds(place.access.shape)


def _part_sizes(kernel: KernelIR, buffer: Buffer) -> list[int]:
    """Along each dimension, a size of parts such that each access keeps to one, or else 1."""
    places, sizes = [op.place for op, _ in kernel.uses[buffer]], []
    for length, *affines in zip(buffer.shape, *map(ownership.affines, places), strict=True):
        if not all(affines):
            sizes.append(1)
            continue
        spans = list(map(_lane_span, affines, places))
        steps = [c for affine in affines for _, c in affine.symbols]
        size = math.gcd(*steps, *(low for low, _ in spans)) or max(length, 1)
        sizes.append(size if all(high - low < size for low, high in spans) else 1)
    return sizes


def _telling_accesses(kernel: KernelIR, buffer: Buffer) -> list[MemoryOp]:
    """All but the loads of cells that the same block also writes, which would add nothing."""
    found = []
    for block in kernel.blocks:
        ops = [op for op in block.ops if isinstance(op, MemoryOp) and op.place.buffer is buffer]
        written = {op.place for op in ops if not isinstance(op, LoadOp)}
        found += [op for op in ops if not isinstance(op, LoadOp) or op.place not in written]
    return found


class _RecordVisitors(Rewriter):
    def __init__(self, kernel: KernelIR, axes: Mapping[Buffer, Collection[int]]) -> None:
        super().__init__(kernel)
        self.sizes = {buffer: _part_sizes(kernel, buffer) for buffer in axes}
        self.visitors: dict[Buffer, list[Visitors]] = {}
        self.recorded: set[Op] = set()
        for buffer, sizes in self.sizes.items():
            ops = _telling_accesses(kernel, buffer)
            self.recorded.update(ops)
            reads = any(isinstance(op, LoadOp) for op in ops)
            shape = [-(-n // size) for n, size in zip(buffer.shape, sizes, strict=True)]
            written = Buffer("written", shape, BOOL) if reads else None
            self.visitors[buffer] = [
                Visitors(axis, Buffer("highest", shape, I32), Buffer("lowest", shape, I32), written)
                for axis in sorted(axes[buffer])
            ]

    def _parts(self, old: Place, table: Buffer) -> Place:
        """The parts that an access touches, with one lane for all that keep to the same part."""
        b, coordinates, place = self.b, [], self.place(old)
        affines, sizes = ownership.affines(old), self.sizes[old.buffer]
        for x, affine, size in zip(b.coordinates(place), affines, sizes, strict=True):
            if affine and size > 1:
                symbols = tuple((self.env[symbol], c // size) for symbol, c in affine.symbols)
                x = b.from_affine(Affine(_lane_span(affine, old)[0] // size, symbols), x.dtype)
            coordinates.append(b.shrink(x))
        rank = len(place.access.shape)
        shape = [max([1, *(x.shape[a] for x in coordinates if x.shape)]) for a in range(rank)]
        mask = place.mask
        if mask and mask.shape:
            merged = [a for a in range(rank) if shape[a] == 1]
            mask = b.reshape(b.reduce("or", mask, merged), list(map(min, shape, mask.shape)))
        return b.explicit(table, shape, coordinates, mask)

    def visit(self, op: Op) -> Values:
        if isinstance(op, MemoryOp) and op in self.recorded:
            b, visitors = self.b, self.visitors[op.place.buffer]
            for axis, highest, lowest, _ in visitors:
                id_ = self.env[self.kernel.body.params[axis]]
                b.accumulate("max", self._parts(op.place, highest), id_)
                b.accumulate("max", self._parts(op.place, lowest), b.map("sub", TOP, id_))
            if (written := visitors[0].written) and not isinstance(op, LoadOp):
                b.accumulate("or", self._parts(op.place, written), b.const(True, BOOL))
        return super().visit(op)


def footprint(kernel: KernelIR, axes: Mapping[Buffer, Collection[int]]) -> Footprint:
    """Record the visitors of some buffers, each along its own axes of the grid."""
    rewriter = _RecordVisitors(kernel, axes)
    found = Footprint(kernel, [v for visitors in rewriter.visitors.values() for v in visitors])
    with within_limits(kernel.name):
        both = rewriter.run(outputs=(*kernel.outputs, *found.tables), name=f"{kernel.name}_check")
    return found._replace(kernel=slice_outputs(record("footprint", both), found.tables, False))
