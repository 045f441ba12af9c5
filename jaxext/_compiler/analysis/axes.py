"""Find the axes of a gridless kernel along which positions never mix, so that it can be cut there.

Axes that must move together are joined into classes. A class can be cut unless something reads
across it. A sum over it is allowed: each program then holds a share of the sum, which stays right
under linear operations alone.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Collection, Hashable, Iterator, Sequence

from jaxext._compiler.analysis.flows import Flows, joins
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.nodes import Block, Buffer, KernelIR, Node, Op, Value
from jaxext._compiler.ir.types import BOOL, Shape, is_inexact, is_narrow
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
        sums: The operations that sum over it.
        shares: What holds a share of a sum.
        local: What depends on which programs run together, by way of a pool.
    """

    length: int = 1
    axes: dict[Shaped, int] = dataclasses.field(default_factory=dict)
    sums: frozenset[Op] = frozenset()
    shares: frozenset[Node] = frozenset()
    local: frozenset[Node] = frozenset()


def takes_shares(op: Op | Block, k: int) -> bool:
    """Whether an operand of something that holds shares must be a share too."""
    if isinstance(op, nodes.MapOp):
        return op.fn in ("add", "sub") or (op.fn == "select" and k > 0)
    return isinstance(op, nodes.MemoryOp) and k == 0


def _is_linear(op: Op, shares: Sequence[bool]) -> bool:
    """Whether an operation is linear in the operands that are shares."""
    match op:
        case nodes.MapOp(fn="add" | "sub" | "neg") | nodes.ReduceOp(fn="add"):
            return True
        case nodes.MapOp(fn="select") | nodes.LoopOp():
            return not shares[0]
        case nodes.MapOp(fn="mul") | nodes.DotOp():
            return not all(shares)
        case nodes.MapOp(fn="div" | "convert"):
            return (
                not any(shares[1:]) and is_inexact(op.result.dtype) and is_inexact(op.args[0].dtype)
            )
        case nodes.LoadOp():
            return not any(shares[1:]) and (op.place.is_inside or not op.poison)
        case nodes.StoreOp() | nodes.AtomicOp(fn="add"):
            return not any(shares[1:])
    return isinstance(op, nodes.ViewOp | nodes.ReshapeOp | nodes.SnapshotOp)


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

    def cut(self, roots: Collection[Axis], local: Collection[Buffer] = ()) -> Cut | None:
        """The cut along some classes at once, if it is sound. Some inputs may be `local`."""
        lengths = {self.classes.get(root, 0) for root in roots} or {1}
        members = [axis for root in roots for axis in self._members.get(root) or [root]]
        axes = dict(members)
        if len(lengths) > 1 or 0 in lengths or len(axes) < len(members):
            return None
        over = {op for axis, op in self._summed if self.find(axis) in roots}
        pooled = {op for op in over if isinstance(op, nodes.ReduceOp) and op.fn != "add"}
        sums = frozenset(over - pooled)
        starts = [op.place.buffer if isinstance(op, nodes.WriteOp) else op.result for op in sums]
        shares = self._flows((), control=False).reach(starts) if sums else set()
        blocked = shares.union(axes)
        starts = [*local, *(op.result for op in pooled)]
        tainted = self._flows(blocked, control=True).reach(starts) if starts else set()
        cut = Cut(lengths.pop(), axes, sums, frozenset(shares), frozenset(tainted))
        return cut if not sums or self._shares_hold(cut) else None

    def _flows(self, blocked: Collection[Hashable], control: bool) -> Flows:
        """How values reach others and, with `control`, those that they decide about."""
        flows = Flows()

        def add(sources: Sequence[Node], *targets: Node) -> None:
            flows.add(sources, *(x for x in targets if x not in blocked))

        for op, parents in self.kernel.sites:
            if isinstance(op, nodes.ControlOp):
                flags = op.params[:1] if isinstance(op, nodes.LoopOp) and op.conditional else ()
                if control:
                    add([op.args[0], *flags], op)
                for sources, targets in joins(op):
                    add([op, *sources], *targets)
            elif isinstance(op, nodes.LocalOp):
                add(op.args, op.buffer)
            elif isinstance(op, nodes.MemoryOp):
                buffer = op.place.buffer
                add([buffer, *op.operands], *op.results)
                if isinstance(op, nodes.WriteOp):
                    add([*op.operands, *parents[buffer.level :]], buffer)
            else:
                add(op.operands, *op.results)
        return flows

    def _shares_hold(self, cut: Cut) -> bool:
        shares = cut.shares
        for x in shares:
            if not isinstance(x, Value | Buffer) or x in cut.axes:
                return False
            if x.dtype == BOOL or is_narrow(x.dtype):  # A narrow type would round each share.
                return False
        for op in self.kernel.ops:
            held = [x in shares for x in op.operands]
            in_memory = isinstance(op, nodes.MemoryOp) and op.place.buffer in shares
            if any(is_share and (op, k) in cut.axes for k, is_share in enumerate(held)):
                return False
            if (any(held) or in_memory) and not _is_linear(op, held):
                return False
            # One group of programs brings in a whole term, so all must agree on what that is.
            terms = [x for k, x in enumerate(op.operands) if takes_shares(op, k)]
            terms = terms if in_memory or not shares.isdisjoint(op.results) else []
            terms += [x for sources, (y, *_) in joins(op) if y in shares for x in sources]
            if not cut.local.isdisjoint(terms):
                return False
        return True
