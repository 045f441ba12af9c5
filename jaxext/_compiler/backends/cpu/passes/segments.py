"""Split the long blocks of a kernel into segments, and find the segments that are alike.

Where a segment ends depends only on the operations nearby, so code that a Python loop wrote is
split in the same way each time round.
"""

import bisect
import collections
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence

from jaxext._compiler.analysis.updates import final_loads
from jaxext._compiler.backends.cpu.codegen.tile_plan import crossed_axis, is_window
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.nodes import Buffer, KernelIR, Op, Value
from jaxext._compiler.ir.types import is_inexact

#: How many operations around a place decide whether a segment ends there.
_NEARBY = 8

Datum = Value | Buffer


def own_weight(op: Op) -> int:
    """Roughly how long the code of an operation is, without that of its blocks."""
    if isinstance(op, nodes.ConstOp | nodes.ViewOp):
        return 0
    if isinstance(op, nodes.ReduceOp | nodes.DotOp):
        return 12
    is_scalar = all([x.size == 1 for x in op.results or op.args])
    return (1 if is_scalar else 2) + (3 if isinstance(op, nodes.MemoryOp) else 0)


def _defined(op: Op) -> Sequence[Datum]:
    return (op.buffer,) if isinstance(op, nodes.LocalOp) else op.results


def _used(op: Op) -> Sequence[Datum]:
    return (*op.operands, op.place.buffer) if isinstance(op, nodes.MemoryOp) else op.operands


def _describe(op: Op) -> Hashable:
    """All that an operation is, but for its operands and its blocks."""
    if isinstance(op, nodes.MapOp):
        return op.fn, op.results[0].shape, op.results[0].dtype
    if isinstance(op, nodes.LocalOp):
        return type(op), op.buffer.type, isinstance(op, nodes.AllocOp) and op.zeroed
    place = (op.place.access, op.place.mask is None) if isinstance(op, nodes.MemoryOp) else ()
    return type(op), *nodes.attributes(op).values(), *place, *(x.type for x in op.results)


class Listing:
    """The operations of a kernel, numbered in the order of its text.

    Attributes:
        aliases: For what takes no code, the operation that gives it: a constant, a view, a snapshot
            or a load of memory that no longer changes. It is built again wherever it is used.
        weight: For each operation but the aliases, its `own_weight` and that of all inside it.
        kind: A number that is equal for operations that differ only in operands and blocks.
        start: Where each operation is, and what it defines.
        end: Where each operation is over.
        last: Where each value and buffer is last used, directly or by way of an alias.
    """

    def __init__(self, kernel: KernelIR) -> None:
        self.kernel, self.final_loads = kernel, final_loads(kernel)
        self.aliases: dict[Datum, Op] = {}
        self.weight: dict[Op, int] = {}
        self.kind: dict[Op, int] = {}
        self.start: dict[Op | Datum, int] = {}
        self.end: dict[Op, int] = {}
        self.last: dict[Datum, int] = collections.defaultdict(int)
        self._constant = set(kernel.inputs) - set(kernel.outputs)
        # What is only loaded to be stored, as a carry's first value is, need not wait in a tile.
        stores = (op for op in kernel.body.ops if isinstance(op, nodes.StoreOp))
        self._copied = {op.x for op in stores if kernel.readers[op.x] == 1}
        self._kinds: dict[Hashable, int] = {}
        self._clock = itertools.count(1)
        self._number(kernel.body)

    def _is_alias(self, op: Op) -> bool:
        if isinstance(op, nodes.ViewOp):
            return crossed_axis(op.result) is None
        if isinstance(op, nodes.LoadOp):
            is_constant = op.place.buffer in self._constant or op.result in self.final_loads
            return is_constant and (is_window(op) or op.result in self._copied)
        return isinstance(op, nodes.ConstOp | nodes.IotaOp | nodes.SnapshotOp)

    def _use(self, data: Iterable[Datum], time: int) -> None:
        for x in data:
            self.last[x] = time
            if x in self.aliases:
                self._use(_used(self.aliases[x]), time)

    def _number(self, block: nodes.Block) -> int:
        total = 0
        for op in block.ops:
            time = self.start[op] = next(self._clock)
            for x in _defined(op):
                self.start[x] = time
            if self._is_alias(op):
                self.aliases[_defined(op)[0]] = op
                continue
            self.kind[op] = self._kinds.setdefault(_describe(op), len(self._kinds))
            self._use(_used(op), time)
            self.weight[op] = max(own_weight(op), 1) + sum(map(self._number, op.blocks))
            self.end[op] = next(self._clock)
            total += self.weight[op]
        self._use(block.results, next(self._clock))
        return total

    def _scores(self, ops: Sequence[Op]) -> list[tuple[int, int]]:
        """How bad it is to end a segment after each operation.

        What passes between near neighbours would have stayed out of memory, so its bytes come
        first. A hash of integers, which is the same in every process, breaks the ties.
        """
        ends, kinds = [self.end[op] for op in ops], tuple(self.kind[op] for op in ops)
        changes = [0] * (len(ops) + 1)
        for k, op in enumerate(ops):
            for x in _defined(op):
                if (user := bisect.bisect_left(ends, self.last[x], k)) <= k + _NEARBY:
                    changes[k] += x.nbytes
                    changes[user] -= x.nbytes
        passing = enumerate(itertools.accumulate(changes))
        return [(nbytes, hash(kinds[max(k - _NEARBY, 0) : k + 1])) for k, nbytes in passing]

    def segments(self, block: nodes.Block, least: int, most: int) -> Iterator["Segment"]:
        """Segments that weigh from `least` to `most`. A heavier loop or branch is in none."""

        def is_heavy(op: Op) -> bool:
            return bool(op.blocks) and self.weight[op] > most

        for are_heavy, group in itertools.groupby(filter(self.weight.get, block.ops), is_heavy):
            run = list(group)
            if are_heavy:
                for inner in (inner for op in run for inner in op.blocks):
                    yield from self.segments(inner, least, most)
                continue
            scores, first = self._scores(run), 0
            totals = [0, *itertools.accumulate(self.weight[op] for op in run)]
            while first < len(run):
                last = bisect.bisect_right(totals, totals[first] + most) - 2
                last = max(last, first)
                if last < len(run) - 1:
                    shortest = min(bisect.bisect_left(totals, totals[first] + least) - 1, last)
                    last = min(range(shortest, last + 1), key=scores.__getitem__)
                yield Segment(self, run[first : last + 1])
                first = last + 1


class Segment:
    """Some neighbouring operations, and how they meet the rest of the kernel.

    Attributes:
        key: It is equal for two segments if one function can stand for both.
        args: The values that it takes from outside.
        buffers: The same for buffers.
        numbers: The constant floats that it uses, which the key leaves out.
        results: The values that it gives to later operations.
        allocations: Those of its buffers that are used later too, and so must be made outside it.
    """

    def __init__(self, listing: Listing, ops: Sequence[Op]) -> None:
        self._listing, self.first = listing, ops[0]
        self.weight = sum(listing.weight[op] for op in ops)
        self.args: list[Value] = []
        self.buffers: list[Buffer] = []
        self.numbers: list[Value] = []
        self._names: dict[Datum, int] = {}
        self._words: list[Hashable] = []
        end, last = listing.end[ops[-1]], listing.last
        self.results = [x for op in ops for x in op.results if last[x] > end]
        self.allocations = [x for x in ops if isinstance(x, nodes.AllocOp) and last[x.buffer] > end]
        self.ops = [op for op in ops if op not in self.allocations]
        self._spell(self.ops, self.results)
        self.key = tuple(self._words)

    def _spell(self, ops: Iterable[Op], results: Iterable[Value]) -> None:
        """Write down some operations, with each value and buffer as the number of its first use."""
        names, words, kinds = self._names, self._words, self._listing.kind
        for op in ops:
            if op in kinds:
                words.append((kinds[op], *[self._name(x) for x in _used(op)]))
                for block in op.blocks:
                    for x in block.params:
                        names[x] = len(names)
                    self._spell(block.ops, block.results)
                for x in _defined(op):
                    names[x] = len(names)
        words.append(("yield", *map(self._name, results)))

    def _name(self, x: Datum) -> int:
        if x not in self._names:
            op = self._listing.aliases.get(x)
            if isinstance(x, Value) and isinstance(op, nodes.ConstOp) and _is_float(x):
                self.numbers.append(x)
                word = "number", x.dtype
            elif op and self._is_built_inside(op):
                word = _describe(op), *map(self._name, _used(op))
            elif isinstance(x, Value):
                self.args.append(x)
                word = "argument", x.type, x.bounds
            else:
                self.buffers.append(x)
                word = "buffer", x.type
            self._words.append(word)
            self._names[x] = len(self._names)
        return self._names[x]

    def _is_built_inside(self, alias: Op) -> bool:
        """Whether the function builds an alias. As arguments, different windows leave it alike."""
        listing = self._listing
        if isinstance(alias, nodes.ViewOp):
            if source := listing.aliases.get(alias.x):
                return self._is_built_inside(source)
            # A parameter of a block inside has no position, but has a name by now.
            return alias.x in self._names and alias.x not in self.args
        if isinstance(alias, nodes.LoadOp):
            if alias.place.buffer.size == 1 or not is_window(alias):
                return True
            is_new = listing.start[alias] > listing.start[self.first]
            return is_new and alias.result in listing.final_loads
        return not isinstance(alias, nodes.ConstOp) or not alias.result.shape


def _is_float(x: Value) -> bool:
    return not x.shape and is_inexact(x.dtype)
