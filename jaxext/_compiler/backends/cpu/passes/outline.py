"""Move the code of a large kernel into small functions, one for all the segments that are alike.

LLVM's time grows faster than the length of a function. And code is long mostly because a Python
loop wrote it, so most of it need not be compiled at all.
"""

import collections
from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np

from jaxext._compiler.analysis import ownership
from jaxext._compiler.backends.cpu.passes.segments import Listing, Segment, own_weight
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import Buffer, FunctionIR, KernelIR, Op, Value
from jaxext._compiler.ir.rewrite import Rewriter, finished
from jaxext.primitives._access import Access, Dim

#: The least and the most weight of a segment. Long ones run faster, and short ones repeat more.
_GRAINS = (96, 384), (40, 160), (16, 64)
#: So much weight compiles quickly enough.
_LIGHT = 500


def is_large(kernel: KernelIR) -> bool:
    return sum(map(own_weight, kernel.ops)) > _GRAINS[0][1]


class _OnDemand(dict[Value, Value]):
    """It builds a missing value and does not keep it, as the next use may be in another block."""

    def __init__(self, build: Callable[[Value], Value]) -> None:
        self._build = build

    def __missing__(self, x: Value) -> Value:
        return self._build(x)


class _Mover(Rewriter):
    """It builds the aliases of a kernel where they are used."""

    def __init__(self, listing: Listing) -> None:
        super().__init__(listing.kernel)
        self.listing = listing
        self.env = _OnDemand(lambda x: self.visit(listing.aliases[x])[0])

    def buffer(self, old: Buffer) -> Buffer:
        if isinstance(op := self.listing.aliases.get(old), nodes.SnapshotOp):
            return self.b.snapshot(self.env[op.x])
        return super().buffer(old)

    def ops(self, ops: Iterable[Op]) -> None:
        super().ops(op for op in ops if op in self.listing.weight)


class _Shared:
    """The function for some segments that are alike.

    It takes their arguments, and then a table for each dtype of the numbers in which they differ.
    """

    def __init__(self, listing: Listing, segments: Sequence[Segment]) -> None:
        model, mover = segments[0], _Mover(listing)
        self.tables: dict[np.dtype, list[int]] = collections.defaultdict(list)
        for k, x in enumerate(model.numbers):
            if any(other.numbers[k] is not x for other in segments):
                self.tables[x.dtype].append(k)
        b, own = mover.b, [Buffer(x.name, *x.type) for x in model.buffers]
        mover.buffers.update(zip(model.buffers, own, strict=True))
        likes = [Value((len(found),), dtype) for dtype, found in self.tables.items()]
        with b.function([*model.args, *likes]) as body:
            mover.env.update(zip(model.args, body.params, strict=False))
            tables = body.params[len(model.args) :]
            for table, found in zip(tables, self.tables.values(), strict=True):
                for row, k in enumerate(found):
                    mover.env[model.numbers[k]] = b.view(table, Access((), (Dim(row, ()),)))
            mover.ops(model.ops)
            body.results = tuple(mover.values(model.results))
        written = {x for op in body.ops for x, writes in nodes.touched_by(op).items() if writes}
        outputs = tuple(x for x in own if x in written)
        self.function = finished(FunctionIR("segment", (), tuple(own), outputs, body), b)


class _Outline(_Mover):
    def __init__(self, listing: Listing, groups: Iterable[Sequence[Segment]]) -> None:
        super().__init__(listing)
        self.calls: dict[Op, tuple[Segment, _Shared]] = {}
        self.moved: set[Op] = set()
        for segments in groups:
            shared = _Shared(listing, segments)
            for segment in segments:
                self.calls[segment.first] = segment, shared
                self.moved.update(segment.ops, segment.allocations)

    def ops(self, ops: Iterable[Op]) -> None:
        for op in ops:
            if op in self.calls:
                self._call(*self.calls[op])
            elif op not in self.moved:
                super().ops([op])

    def _call(self, segment: Segment, shared: _Shared) -> None:
        b = self.b
        b.source = segment.first.source
        for op in segment.allocations:
            zeroed = op.zeroed and not ownership.is_overwritten(self.kernel, op.buffer)
            self.buffers[op.buffer] = b.alloc(op.buffer.name, *op.buffer.type, zeroed)
        args = self.values(segment.args)
        # The function counts on the old bounds. They still hold, though the formulas that gave
        # them do not pass through calls.
        for x, old in zip(args, segment.args, strict=True):
            x.bounds = max(x.bounds[0], old.bounds[0]), min(x.bounds[1], old.bounds[1])
        for dtype, found in shared.tables.items():
            args.append(b.const(np.array([segment.numbers[k].number for k in found]), dtype))
        results = b.call(shared.function, args, [self.buffer(x) for x in segment.buffers])
        self.env.update(zip(segment.results, results, strict=True))


def _alike(listing: Listing, lengths: tuple[int, int]) -> list[list[Segment]]:
    groups: dict[Hashable, list[Segment]] = collections.defaultdict(list)
    for segment in listing.segments(listing.kernel.body, *lengths):
        groups[segment.key].append(segment)
    return list(groups.values())


def _left_to_compile(groups: Sequence[Sequence[Segment]]) -> int:
    """A call costs about as much to compile as an operation on a tile does."""
    return sum(segments[0].weight + 2 * len(segments) for segments in groups)


@compiler_pass
def outline(kernel: KernelIR) -> KernelIR:
    """No pass may follow, since none expects a function to touch its caller's buffers."""
    if not is_large(kernel):
        return kernel
    listing = Listing(kernel)
    groups = _alike(listing, _GRAINS[0])
    for grain in _GRAINS[1:]:
        if _left_to_compile(groups) > _LIGHT:
            finer = _alike(listing, grain)
            groups = finer if 2 * _left_to_compile(finer) < _left_to_compile(groups) else groups
    return _Outline(listing, groups).run()
