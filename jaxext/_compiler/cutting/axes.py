"""Find the axes of a gridless kernel along which positions never mix, so that it can be cut there.

Axes that must move together are joined into classes. A class can be cut unless something reads
across it. A sum over it is allowed if `batch_sums.py` finds a sound way to take it.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Collection, Iterator

from jaxext._compiler.analysis.flows import value_flows
from jaxext._compiler.cutting.batch_sums import BatchSums, batch_sums, total_of
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.nodes import Block, Buffer, KernelIR, Node, Op, Value
from jaxext._compiler.ir.types import Shape
from jaxext.primitives.access import Dim

#: An operand of an operation, or a result of a block, by its position.
Operand = tuple[Op | Block, int]
#: Something with a shape. That of a memory operation is its lanes'.
Shaped = Node | Operand
Axis = tuple[Shaped, int]

_DEEPEST_FORMULA = 12
#: The most cells of a table that programs may scatter into. Each has a copy.
_SMALL_TABLE = 2**12


@dataclasses.dataclass(frozen=True)
class Cut:
    """Some classes of axes, with a program for each of their `length` positions.

    Attributes:
        axes: The axis of everything that has one in the class.
        sums: The sums over it.
        local: What depends on which programs run together, by way of a pool.
    """

    length: int = 1
    axes: dict[Shaped, int] = dataclasses.field(default_factory=dict)
    sums: BatchSums = BatchSums()
    local: frozenset[Node] = frozenset()


class Axes:
    """The classes of a kernel's axes.

    Attributes:
        formulas: The values that are cheap functions of position, such as a broadcast. Each use
            may cut one along another axis.
    """

    def __init__(self, kernel: KernelIR) -> None:
        self.kernel = kernel
        self.formulas: dict[Value, int] = {}
        self._parents: dict[Axis, Axis] = {}
        self._mixed: list[Axis] = []
        self._summed: list[tuple[Axis, Op]] = []
        self._users: dict[Value, list[Op | Block]] = collections.defaultdict(list)
        for holder, _, x in self._operands():
            self._users[x].append(holder)
        for op in kernel.ops:
            self._visit(op)
        for holder, k, x in self._operands():
            if x not in self.formulas:
                self._join_all((holder, k), x, x.shape)
        self._members: dict[Axis, list[Axis]] = collections.defaultdict(list)
        for axis in list(self._parents):
            self._members[self.find(axis)].append(axis)
        self._bad = set(map(self.find, self._mixed))

    def _operands(self) -> Iterator[tuple[Op | Block, int, Value]]:
        for op in self.kernel.ops:
            yield from ((op, k, x) for k, x in enumerate(op.operands))
            yield from ((b, k, x) for b in op.blocks for k, x in enumerate(b.results))

    def find(self, axis: Axis) -> Axis:
        """The axis that stands for the class of another."""
        root = axis
        while (parent := self._parents.setdefault(root, root)) != root:
            root = parent
        while axis != root:
            self._parents[axis], axis = root, self._parents[axis]
        return root

    def _join(self, a: Axis, b: Axis) -> None:
        self._parents[self.find(a)] = self.find(b)

    def _join_all(self, a: Shaped, b: Shaped, shape: Shape) -> None:
        for axis, n in enumerate(shape):
            if n > 1:
                self._join((a, axis), (b, axis))

    def _follow(self, source: Axis, size: int, dim: Dim, target: Shaped, shape: Shape) -> None:
        """A dimension and the axes that index it move together only if they are the same run."""
        moving = [a for a, stride in enumerate(dim.strides) if stride]
        is_plain = len(moving) == 1 and 1 in dim.strides and not (dim.offset or dim.dynamic)
        if is_plain and shape[moving[0]] == size:
            self._join(source, (target, moving[0]))
        else:
            self._mixed += [source, *((target, a) for a in moving)]

    def _visit(self, op: Op) -> None:
        if isinstance(op, nodes.ConstOp | nodes.IotaOp | nodes.ViewOp | nodes.MapOp):
            depths = [self.formulas.get(x, math.inf) for x in op.args if x.size > 1]
            if (depth := max(depths, default=0)) < _DEEPEST_FORMULA:
                self.formulas[op.result] = int(depth) + 1
                return
        match op:
            case nodes.MapOp() | nodes.CallOp() | nodes.HintOp() | nodes.PoolOp():
                for k, x in enumerate(op.args):
                    self._join_all((op, k), op.result, x.shape)
            case nodes.ViewOp():
                for d, (dim, n) in enumerate(zip(op.access.dims, op.x.shape, strict=True)):
                    self._follow(((op, 0), d), n, dim, op.result, op.result.shape)
            case nodes.ReshapeOp():
                self._reshape(op)
            case nodes.ReduceOp():
                self._reduce(op)
            case nodes.DotOp():
                r = len(op.result.shape) - 2
                self._join_all((op, 0), op.result, op.a.shape[:-1])
                self._join_all((op, 1), op.result, (*op.b.shape[:-2], 1, op.b.shape[-1]))
                self._join(((op, 0), r + 1), ((op, 1), r))
                self._summed.append((((op, 1), r), op))
            case nodes.SnapshotOp():
                self._join_all((op, 0), op.buffer, op.x.shape)
            case nodes.LoadOp() | nodes.StoreOp() | nodes.AtomicOp() | nodes.CasOp():
                self._memory(op)
            case nodes.IfOp() | nodes.LoopOp():
                for k, x in enumerate(op.results):
                    loop = [(op, k + 1), op.params[k]] if isinstance(op, nodes.LoopOp) else []
                    for other in (*loop, *((block, k) for block in op.blocks)):
                        self._join_all(other, x, x.shape)

    def _reshape(self, op: nodes.ReshapeOp) -> None:
        spans = lambda shape: {(math.prod(shape[:a]), n): a for a, n in enumerate(shape) if n > 1}
        old, new = spans(op.x.shape), spans(op.result.shape)
        for span in old.keys() & new.keys():
            self._join(((op, 0), old.pop(span)), (op.result, new.pop(span)))
        self._mixed += [((op, 0), a) for a in old.values()] + [(op.result, a) for a in new.values()]

    def _reduce(self, op: nodes.ReduceOp) -> None:
        kept = [a for a in range(len(op.x.shape)) if a not in op.axes]
        for new, old in enumerate(kept):
            self._join(((op, 0), old), (op.result, new))
        is_pooled = all(isinstance(user, nodes.PoolOp) for user in self._users[op.result])
        for axis in op.axes:
            if op.fn == "add" or is_pooled:
                self._summed.append((((op, 0), axis), op))
            else:
                self._mixed.append(((op, 0), axis))

    def _memory(self, op: nodes.MemoryOp) -> None:
        buffer, access = op.place.buffer, op.place.access
        for k, x in enumerate(op.operands):
            self._join_all((op, k), op, x.shape)
        for x in op.results:
            self._join_all(x, op, x.shape)
        for d, (dim, n) in enumerate(zip(access.dims, buffer.shape, strict=True)):
            self._follow((buffer, d), n, dim, op, access.shape)
        if isinstance(op, nodes.WriteOp):
            is_sum = op.fn == "add" and not op.results and buffer.size <= _SMALL_TABLE
            for a in range(len(access.shape)):
                if not any(dim.strides[a] for dim in access.dims):
                    self._summed += [((op, a), op)] if is_sum else []
                    self._mixed += [] if is_sum else [(op, a)]

    @functools.cached_property
    def classes(self) -> dict[Axis, int]:
        """The classes that reach an argument and may be cut, with their lengths."""
        buffers = self.kernel.inputs + self.kernel.outputs
        found = {self.find((b, d)): n for b in buffers for d, n in enumerate(b.shape) if n > 1}
        return {root: n for root, n in found.items() if root not in self._bad}

    def sums_over(self, roots: Collection[Axis]) -> list[Op]:
        """The operations that reduce some classes."""
        return [op for axis, op in self._summed if self.find(axis) in roots]

    def cut(self, roots: Collection[Axis], local: Collection[Buffer] = ()) -> Cut | None:
        """The cut along some classes at once, if it is sound. Some inputs may be `local`."""
        lengths = {self.classes.get(root, 0) for root in roots} or {1}
        members = [axis for root in roots for axis in self._members.get(root) or [root]]
        axes = dict(members)
        if len(lengths) > 1 or 0 in lengths or len(axes) < len(members):
            return None
        over = set(self.sums_over(roots))
        pooled = {op for op in over if isinstance(op, nodes.ReduceOp) and op.fn != "add"}
        sums = frozenset(over - pooled)
        starts = [*local, *(op.result for op in pooled)]
        # What each program has its own part of is the same in any group, and so is a complete sum.
        totals = value_flows(self.kernel, control=False).reach(map(total_of, sums)) if sums else ()
        blocked = {*axes, *totals}
        tainted = value_flows(self.kernel, True, blocked).reach(starts) if starts else set()
        found = batch_sums(self.kernel, sums, axes, tainted)
        return found and Cut(lengths.pop(), axes, found, frozenset(tainted))
