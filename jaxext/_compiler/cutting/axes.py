"""Find the axes of a gridless kernel along which positions never mix, so that it can be cut there.

Axes that must move together are joined into classes, and a number labels each class. A class can be
cut unless something reads across it. A sum over it is allowed if `batch_sums.py` finds a sound way
to take it.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence

from jaxext import _compat
from jaxext._compiler.analysis.flows import value_flows
from jaxext._compiler.analysis.work import transform_axis
from jaxext._compiler.cutting.batch_sums import BatchSums, batch_sums, total_of
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.nodes import Block, Buffer, KernelIR, Node, Op, Value
from jaxext._compiler.ir.types import Shape
from jaxext.primitives._access import Dim

#: An operand of an operation, or a result of a block, by its position.
Operand = tuple[Op | Block, int]
#: Something with a shape. That of a memory operation is its lanes'.
Shaped = Node | Operand
#: The class of each axis of a shape. It is 0 for an axis that has fewer than two positions.
Labels = tuple[int, ...]

_POSITIONAL = nodes.MapOp | nodes.ConstOp | nodes.ViewOp | nodes.IotaOp
_DEEPEST_FORMULA = 12
#: The most cells of a local buffer that programs may scatter into. Each has a copy.
_SMALL_TABLE = 2**12


@dataclasses.dataclass(frozen=True)
class Cut:
    """Some classes of axes, with a program for each of their `length` positions.

    Attributes:
        axes: The axis of everything that has one in those classes.
        sums: The sums over them.
        local: What depends on which programs run together, by way of a pool.
    """

    length: int = 1
    axes: Mapping[Shaped, int] = dataclasses.field(default_factory=dict)
    sums: BatchSums = BatchSums()
    local: frozenset[Node] = frozenset()


def axis_among(labels: Labels, classes: Collection[int]) -> int | None:
    """The axis that is in one of some classes."""
    for axis, label in enumerate(labels):
        if label in classes:
            return axis
    return None


class Axes:
    """The classes of a kernel's axes, found by union-find in one walk.

    All programs may scatter into an output that is a `table`.

    Attributes:
        formulas: The values that are cheap functions of position, such as a broadcast, each with
            its depth. Each use may cut one along another axis, so only its uses have labels.
        labels: Those of everything else.
        boundary: Those of the arguments and, for a function, of its results.
        classes: The classes that reach an argument and may be cut, with their lengths.
    """

    def __init__(self, kernel: KernelIR, table: Buffer | None = None) -> None:
        self.kernel, self.table = kernel, table
        self.formulas: dict[Value, int] = {}
        self.labels: dict[Shaped, Labels] = {}
        self._parents = [0]
        self._mixed: list[int] = []
        self._summed: list[tuple[int, Op]] = []
        controls = []
        for op in kernel.ops:
            if isinstance(op, nodes.ControlOp):
                controls.append(op)  # It is not yet known which results of its blocks are formulas.
            elif not self._is_formula(op):
                self._visit(op, self._operands(op, op.operands))
        for op in controls:
            self._control(op)
        arguments = kernel.inputs + kernel.outputs
        for x in (*arguments, *kernel.body.params):
            self._label(x, x.shape)
        self._operands(kernel.body, kernel.body.results)

        roots = list(map(self._find, range(len(self._parents))))
        final = {old: tuple([roots[x] for x in old]) for old in set(self.labels.values())}
        self.labels = {shaped: final[old] for shaped, old in self.labels.items()}
        self._summed = [(roots[x], op) for x, op in self._summed]
        self._distinct = set(final.values())
        barred = {0, *(roots[x] for x in self._mixed)}
        # A cut takes at most one axis of each shape, so those that share a shape are rivals.
        self._rivals: dict[int, set[int]] = collections.defaultdict(set)
        for labels in self._distinct:
            for axis, x in enumerate(labels):
                self._rivals[x].update(labels[:axis], labels[axis + 1 :])
        edges, results = (*arguments, *kernel.body.params), kernel.body.results
        self.boundary = [self.labels[x] for x in edges]
        self.boundary += [self.labels.get((kernel.body, k), ()) for k in range(len(results))]
        shapes = [x.shape for x in (*edges, *results)]
        self.classes = {
            x: n
            for labels, shape in zip(self.boundary, shapes, strict=True)
            for x, n in zip(labels, shape, strict=True)
            if x not in barred and x not in self._rivals[x]
        }

    def _find(self, x: int) -> int:
        parents = self._parents
        while parents[x] != x:
            parents[x] = parents[parents[x]]
            x = parents[x]
        return x

    def _join(self, a: Sequence[int], b: Sequence[int]) -> None:
        """Join each axis with its counterpart. One that is broadcast has none."""
        for x, y in zip(a, b, strict=False):
            if x != y and x and y:
                self._parents[self._find(x)] = self._find(y)

    def _label(self, shaped: Shaped, shape: Shape) -> Labels:
        """The labels of something, which are new classes if it has none yet."""
        if (found := self.labels.get(shaped)) is None:
            first = len(self._parents)
            self._parents += range(first, first + len(shape))
            found = tuple([first + a if n > 1 else 0 for a, n in enumerate(shape)])
            self.labels[shaped] = found
        return found

    def _operands(self, holder: Op | Block, operands: Sequence[Value]) -> list[Labels]:
        found = []
        for k, x in enumerate(operands):
            labels = ()
            if x.shape:
                labels = self._label((holder, k) if x in self.formulas else x, x.shape)
                self.labels[holder, k] = labels
            found.append(labels)
        return found

    def _is_formula(self, op: Op) -> bool:
        """Whether an operation makes a formula, which is then recorded."""
        if not isinstance(op, _POSITIONAL):
            return False
        deepest = 0
        for x in op.operands:
            if x.size > 1:
                if (depth := self.formulas.get(x, _DEEPEST_FORMULA)) == _DEEPEST_FORMULA:
                    return False
                deepest = max(deepest, depth)
        self.formulas[op.result] = deepest + 1
        return True

    def _visit(self, op: Op, operands: Sequence[Labels]) -> None:
        match op:
            case nodes.PrimitiveOp() if op.fn.is_library_call:
                rank = op.fn.params["batch"]
                for labels in (*operands, *(self._label(x, x.shape) for x in op.results)):
                    self._join(labels[:rank], operands[0])
                    self._mixed += labels[rank:]
            case nodes.PrimitiveOp() if (axis := transform_axis(op)) is not None:
                for labels in (*operands, *(self._label(x, x.shape) for x in op.results)):
                    self._join(labels, operands[0])
                self._mixed.append(operands[0][axis])
            case nodes.MapOp() | nodes.PrimitiveOp() | nodes.HintOp() | nodes.PoolOp():
                self._elementwise(op, operands)
            case nodes.ViewOp():
                result = self._label(op.result, op.result.shape)
                self._follow(operands[0], op.x.shape, op.access.dims, result, op.result.shape)
            case nodes.ReshapeOp():
                self._reshape(op, operands[0])
            case nodes.ReduceOp():
                self._reduce(op, operands[0])
            case nodes.DotOp():
                (a, b), result = operands, self._label(op.result, op.result.shape)
                self._join(a[:-1], result)
                self._join((*b[:-2], 0, b[-1]), result)
                self._join([a[-1]], [b[-2]])
                self._summed.append((b[-2], op))
            case nodes.CallOp():
                self._call(op, operands)
            case nodes.SnapshotOp():
                self._join(operands[0], self._label(op.buffer, op.buffer.shape))
            case nodes.LoadOp() | nodes.StoreOp() | nodes.AtomicOp() | nodes.CasOp():
                self._memory(op, operands)

    def _call(self, op: nodes.CallOp, operands: Sequence[Labels]) -> None:
        """A call joins and mixes the axes of its arguments and results as its function does."""
        inner, outer = axes_of(op.function), dict[int, int]()
        edges = [*operands, *(self._label(x, x.shape) for x in op.results)]
        for own, theirs in zip(edges, inner.boundary, strict=True):
            self._join(own, [outer.setdefault(y, x) for x, y in zip(own, theirs, strict=True)])
        self._mixed += [x for y, x in outer.items() if y not in inner.classes]
        self._summed += [(outer[y], op) for y in {y for y, _ in inner._summed} if y in outer]

    def _elementwise(self, op: Op, operands: Sequence[Labels]) -> None:
        result = op.result
        for x, labels in zip(op.operands, operands, strict=True):
            if x.shape == result.shape:  # Most operations then need no new class and no join.
                self.labels.setdefault(result, labels)
                break
        own = self._label(result, result.shape)
        for labels in operands:
            if labels and labels is not own:
                self._join(labels, own)

    def _control(self, op: nodes.ControlOp) -> None:
        rows = [self._operands(block, block.results) for block in op.blocks]
        operands = self._operands(op, op.operands)
        if isinstance(op, nodes.LoopOp):
            rows += [operands[1:], [self._label(x, x.shape) for x in op.params]]
        for x, *sources in zip(op.results, *rows, strict=True):
            for labels in sources:
                self._join(labels, self._label(x, x.shape))

    def _follow(
        self, source: Labels, sizes: Shape, dims: Sequence[Dim], target: Labels, shape: Shape
    ) -> None:
        """A dimension and the axes that index it move together only if they are the same run."""
        for label, size, dim in zip(source, sizes, dims, strict=True):
            moving = [a for a, stride in enumerate(dim.strides) if stride]
            is_plain = len(moving) == 1 and 1 in dim.strides and not (dim.offset or dim.dynamic)
            if is_plain and shape[moving[0]] == size:
                self._join([label], [target[moving[0]]])
            else:
                self._mixed += [label, *(target[a] for a in moving)]

    def _reshape(self, op: nodes.ReshapeOp, source: Labels) -> None:
        def spans(shape: Shape, labels: Labels) -> dict[tuple[int, int], int]:
            return {(math.prod(shape[:a]), shape[a]): x for a, x in enumerate(labels) if x}

        old = spans(op.x.shape, source)
        new = spans(op.result.shape, self._label(op.result, op.result.shape))
        for span in old.keys() & new.keys():
            self._join([old.pop(span)], [new.pop(span)])
        self._mixed += [*old.values(), *new.values()]

    @functools.cached_property
    def _pools(self) -> Mapping[Value, int]:
        return collections.Counter(op.x for op in self.kernel.ops if isinstance(op, nodes.PoolOp))

    def _reduce(self, op: nodes.ReduceOp, source: Labels) -> None:
        kept = [x for a, x in enumerate(source) if a not in op.axes]
        self._join(kept, self._label(op.result, op.result.shape))
        if op.fn == "add" or self._pools[op.result] == self.kernel.readers.get(op.result, 0):
            self._summed += [(source[a], op) for a in op.axes]
        else:
            self._mixed += [source[a] for a in op.axes]

    def _memory(self, op: nodes.MemoryOp, operands: Sequence[Labels]) -> None:
        buffer, access = op.place.buffer, op.place.access
        lanes = self._label(op, access.shape)
        for labels in (*operands, *(self._label(x, x.shape) for x in op.results)):
            self._join(labels, lanes)
        cells = self._label(buffer, buffer.shape)
        self._follow(cells, buffer.shape, access.dims, lanes, access.shape)
        if buffer is self.table:
            self._mixed += cells
        elif isinstance(op, nodes.WriteOp):
            meeting = [x for a, x in enumerate(lanes) if not any(d.strides[a] for d in access.dims)]
            if op.fn == "add" and not op.results and buffer.size <= _SMALL_TABLE:
                self._summed += [(x, op) for x in meeting]
            else:
                self._mixed += meeting

    def length(self, classes: Collection[int]) -> int | None:
        """The length that some classes have in common, if each may be cut and none has a rival."""
        lengths = {self.classes.get(x) for x in classes} or {1}
        has_rivals = any(not self._rivals[x].isdisjoint(classes) for x in classes)
        return None if has_rivals or len(lengths) > 1 else lengths.pop()

    def extended(self, classes: Iterable[int], others: Iterable[int]) -> frozenset[int]:
        """Some classes, with each of the `others` in turn that has no rival among them."""
        found = set(classes)
        for x in others:
            if self._rivals[x].isdisjoint(found):
                found.add(x)
        return frozenset(found)

    def sums_over(self, classes: Collection[int]) -> list[Op]:
        """The operations that reduce some classes."""
        return [op for x, op in self._summed if x in classes]

    def cut(self, classes: Collection[int], local: Collection[Buffer] = ()) -> Cut | None:
        """The cut along some classes at once, if it is sound. Some inputs may be `local`."""
        if (length := self.length(classes)) is None:
            return None
        where = {labels: axis_among(labels, classes) for labels in self._distinct}
        axes = {x: a for x, labels in self.labels.items() if (a := where[labels]) is not None}
        if self.table and not all(op in axes for op, _ in self.kernel.uses[self.table]):
            return None  # Each program would repeat that scatter.
        over = set(self.sums_over(classes))
        if any(isinstance(op, nodes.CallOp) for op in over):
            return None
        pooled = {op for op in over if isinstance(op, nodes.ReduceOp) and op.fn != "add"}
        sums, tainted = frozenset(over - pooled), set()
        if starts := [*local, *(op.result for op in pooled)]:
            # A program's own part of a value is the same in any group, and so is a complete sum.
            totals = value_flows(self.kernel, False).reach(map(total_of, sums)) if sums else ()
            tainted = value_flows(self.kernel, True).reach(starts, barred={*axes, *totals})
        found = batch_sums(self.kernel, sums, axes, tainted)
        return found and Cut(length, axes, found, frozenset(tainted))


@_compat.weakref_lru_cache
def axes_of(function: KernelIR) -> Axes:
    return Axes(dataclasses.replace(function))  # The result must not keep its key alive.
