"""Run neighbouring programs as the lanes of one larger program, so that they fill the vectors.

Whatever differs between those programs gets a last axis, local buffers too. The rest is computed
once. Where programs disagree about a branch or about the length of a loop, all of them go through
it, and a mask keeps the idle ones from changing anything.
"""

import copy
import dataclasses
import functools
from collections.abc import Set

from jaxext._compiler.analysis.lanes import (
    Lanes,
    cell_stride,
    is_block,
    lane_stride,
    lies_together,
    pooled_product,
)
from jaxext._compiler.analysis.uniformity import pooled_tables
from jaxext._compiler.analysis.work import SHORT_ROW, transform_axis
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.builder import Builder, Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import Block, Buffer, FunctionIR, KernelIR, Node, Op, Place, Value
from jaxext._compiler.ir.rewrite import Rewriter, build_function, rebuild, rebuild_at
from jaxext._compiler.ir.types import BOOL, I32, Shape, Type, widened
from jaxext.primitives._access import Access, Dim, unit
from jaxext.primitives.functional import identity_of

#: A shorter branch is run even when no lane takes it, which costs less than finding that out.
_SHORT = 12


def _for_lanes(access: Access, lanes: int, first: bool = False) -> Access:
    """The same cells for each of some lanes, which lie along a new axis."""

    def pad(items: tuple[int, ...], new: int) -> tuple[int, ...]:
        return (new, *items) if first else (*items, new)

    dims = (dataclasses.replace(dim, strides=pad(dim.strides, 0)) for dim in access.dims)
    return Access(pad(access.shape, lanes), tuple(dims))


def _own_lanes(access: Access, lanes: int) -> Access:
    """An access of something that has a last dimension for the lanes."""
    wide, rank = _for_lanes(access, lanes), len(access.shape)
    return Access(wide.shape, (*wide.dims, Dim(0, unit(rank + 1, rank))))


class InLanes(Rewriter):
    """Rewrites code for neighbouring values of `id_`, which is a program's or a loop's counter.

    Attributes:
        shared: The buffers of which all lanes have one copy.
        mask, exists: The lanes that are running, and those that there are. `None` is all.
    """

    def __init__(
        self, kernel: KernelIR, id_: Value, lanes: int, varying: set[Node], shared: Set[Buffer]
    ) -> None:
        super().__init__(kernel)
        self.id, self.lanes, self.varying, self.shared = id_, lanes, varying, shared
        self.mask: Value | None = None
        self.exists: Value | None = None
        self.functions: dict[FunctionIR, FunctionIR] = {}
        self.born: dict[Buffer, Value | None] = {}  # The mask under which a buffer was made.

    def _spread(self, x: Value, rank: int) -> Value:
        """A vector of lanes, reshaped to broadcast against tiles that had some rank."""
        return self.b.reshape(x, (1,) * rank + (self.lanes,))

    def _operand(self, old: Value, rank: int) -> Value:
        """What replaces an operand that broadcasts against tiles of some rank."""
        x = self.env[old]
        if old in self.varying:
            return x if old.shape else self._spread(x, rank)
        return self.b.reshape(x, (*x.shape, 1)) if old.shape else x

    def full(self, old: Value) -> Value:
        return self.b.broadcast(self._operand(old, len(old.shape)), (*old.shape, self.lanes))

    def _like(self, values: Values, targets: Values) -> list[Value]:
        """Old values, with lanes where their targets have them."""
        pairs = zip(values, targets, strict=True)
        return [self.full(x) if target in self.varying else self.env[x] for x, target in pairs]

    def _where(self, mask: Value | None, x: Value, other: Value) -> Value:
        return self.b.select(mask and self._spread(mask, len(x.shape) - 1), x, other)

    def active(self, fn: str, x: Value) -> Value:
        """`x`, with the identity of a reduction in the lanes that are idle."""
        return self._where(self.mask, x, self.b.const(identity_of(fn, x.dtype), x.dtype))

    def _run(self, block: Block, params: Values, targets: Values, mask: Value | None) -> Values:
        outer, self.mask = self.mask, mask
        self.block(block, params)
        self.mask = outer
        return self._like(block.results, targets)

    def visit(self, op: Op) -> Values:
        b = self.b
        if isinstance(op, nodes.MemoryOp):
            return self._memory(op)
        if isinstance(op, nodes.IfOp):
            return self._branch(op)
        if isinstance(op, nodes.LoopOp):
            return self._loop(op)
        if isinstance(op, nodes.CallOp):
            return self._call(op)
        if isinstance(op, nodes.AllocOp) and (old := op.buffer) in self.varying:
            # Idle lanes read what nobody wrote. In a register, that would be undefined.
            zeroed = op.zeroed or old.size * self.lanes <= 256
            self.buffers[old] = b.alloc(old.name, (*old.shape, self.lanes), old.dtype, zeroed)
            self.born[old] = self.mask
            return ()
        if self.varying.isdisjoint(op.results):
            return super().visit(op)
        x = self.env[op.args[0]]
        match op:
            case nodes.MapOp():
                return rebuild(b, op, [self._operand(y, len(op.result.shape)) for y in op.args])
            case nodes.ViewOp():
                return [b.view(x, _own_lanes(op.access, self.lanes))]
            case nodes.ReshapeOp():
                return [b.reshape(x, (*op.result.shape, self.lanes))]
            case nodes.DotOp():
                return [self._dot(op)]
            case nodes.HintOp():
                return [x]
            case nodes.PrimitiveOp() if transform_axis(op) is not None:
                args = tuple(map(self.full, op.args))
                return b.pure(nodes.PrimitiveOp(op.fn, args), *(y.type for y in args))
            case nodes.PrimitiveOp():
                return self._call_library(op)
        assert isinstance(op, nodes.ReduceOp), "Calls are expanded, and prints keep their order."
        return [b.reduce(op.fn, x, op.axes)]

    def _call(self, op: nodes.CallOp) -> Values:
        """A function is pure and always ends, so idle lanes may run it too."""
        old = op.function.body
        args = self._like(op.args, old.params)
        if op.function not in self.functions:
            inner = copy.copy(self)
            inner.b, inner.env, inner.mask, inner.exists = Builder(), {}, None, None
            run = functools.partial(inner._run, old, targets=old.results, mask=None)
            likes = [Value(*x.type) for x in args]
            self.functions[op.function] = build_function(op.function.name, inner.b, likes, run)
        return self.b.call(self.functions[op.function], args)

    def _call_library(self, op: nodes.PrimitiveOp) -> Values:
        """The lanes become the first axis of its batch. Idle ones pass zeros."""
        b, fn = self.b, op.fn.with_params(batch=op.fn.params["batch"] + 1)
        args = [self._where(self.mask, self.full(x), b.const(0, x.dtype)) for x in op.args]
        args = [b.transpose(x, [len(x.shape) - 1, *range(len(x.shape) - 1)]) for x in args]
        types = (Type((self.lanes, *x.shape), x.dtype) for x in op.results)
        found = b.pure(nodes.PrimitiveOp(fn, tuple(args)), *types)
        return [b.transpose(x, [*range(1, len(x.shape)), 0]) for x in found]

    def _dot(self, op: nodes.DotOp) -> Value:
        """A side that all lanes share goes on the left, and the lanes are the columns."""
        b, x, y, dtype = self.b, self.env[op.a], self.env[op.b], op.result.dtype
        (*batch, m, k), n = op.a.shape, op.b.shape[-1]
        r, lead = len(batch), list(range(len(batch)))
        if op.b not in self.varying:
            left = b.broadcast(y, (*batch, m, n, k), [*lead, r + 2, r + 1])
            return b.dot(left, x, dtype, op.precision)
        y = b.transpose(y, [*lead, r + 1, r, r + 2])
        if op.a not in self.varying:
            left = b.broadcast(x, (*batch, n, m, k), [*lead, r + 1, r + 2])
            return b.transpose(b.dot(left, y, dtype, op.precision), [*lead, r + 1, r, r + 2])
        x, y = (b.convert(z, widened(dtype)) for z in (x, y))
        x = b.reshape(x, (*batch, m, 1, k, self.lanes))
        y = b.reshape(y, (*batch, 1, n, k, self.lanes))
        terms = b.map("and" if dtype == BOOL else "mul", x, y)
        return b.convert(b.reduce("add", terms, [r + 2]), dtype)

    def _memory(self, op: nodes.MemoryOp) -> Values:
        b, old, buffer = self.b, op.place, self.buffer(op.place.buffer)
        is_shared, rank = old.buffer in self.shared, len(old.access.shape)
        if old.buffer not in self.varying and self.varying.isdisjoint(op.results):
            if not is_shared or isinstance(op, nodes.LoadOp):
                return super().visit(op)
            leader = old.mask and old.mask.op
            if isinstance(leader, nodes.PoolOp) and self.mask is self.exists:
                if leader.fn == "first" and self.varying.isdisjoint((*op.args, *old.indices)):
                    place = self.place(dataclasses.replace(old, mask=leader.x))
                    return rebuild_at(b, op, self.values(op.args), place)
        # A load is safe in any lane. Those past the grid's end get zeros, which compute quickly.
        if isinstance(op, nodes.LoadOp):
            running = self.exists if is_shared and op.result in self.varying else None
        else:
            running = self.mask if is_shared or self.mask is not self.born[old.buffer] else None
        args, indices = ([self._operand(x, rank) for x in xs] for xs in (op.args, old.indices))
        mask = old.mask and self._operand(old.mask, rank)
        mask = b.both(mask, running and self._spread(running, rank))
        if isinstance(op, nodes.CasOp):
            args = [self.full(x) for x in op.args]
        if old.buffer in self.varying:
            place = b.place(buffer, _own_lanes(old.access, self.lanes), indices, mask)
            return rebuild_at(b, op, args, place)
        if not self._goes_by_rows(old):
            place = b.place(buffer, _for_lanes(old.access, self.lanes), indices, mask)
            return rebuild_at(b, op, args, place)

        def turn(x: Value) -> Value:
            return b.transpose(x, [rank, *range(rank)]) if x.shape else x

        def turn_flat(x: Value, sides: tuple[int, int], shape: Shape) -> Value:
            return b.reshape(b.transpose(b.reshape(x, sides), [1, 0]), shape)

        access = _for_lanes(old.access, self.lanes, first=True)
        place = b.place(buffer, access, [*map(turn, indices)], mask and turn(mask))
        size, shape = old.access.size, (*old.access.shape, self.lanes)
        if not is_block(old):
            found = rebuild_at(b, op, [*map(turn, args)], place)
            return [b.transpose(x, [*range(1, rank + 1), 0]) for x in found]
        args = [
            turn_flat(x, (size, self.lanes), access.shape) if x.shape == shape else turn(x)
            for x in args
        ]
        return [turn_flat(x, (self.lanes, size), shape) for x in rebuild_at(b, op, args, place)]

    def _goes_by_rows(self, place: Place) -> bool:
        """Whether to move each program's run of memory whole, and transpose in registers."""
        stride = lane_stride(place, self.id, self.varying)
        return lies_together(place) and (stride is None or abs(stride) > SHORT_ROW)

    def _branch(self, op: nodes.IfOp) -> Values:
        b, predicate = self.b, self.env[op.predicate]
        if op not in self.varying:
            run = functools.partial(self._run, targets=op.results, mask=self.mask)
            return self.control(op, (), run)

        def side(block: Block, taken: Value) -> Values:
            mask = b.both(self.mask, taken)
            run = functools.partial(self._run, block, (), op.results, mask)
            is_cheap = all(not x.blocks and not isinstance(x, nodes.WriteOp) for x in block.ops)
            if is_cheap and len(block.ops) <= _SHORT:
                return run()
            types = [Type((*x.shape, self.lanes), x.dtype) for x in op.results]
            return b.branch(b.reduce("or", mask, [0]), run, lambda: list(map(b.zeros, types)))

        sides = side(op.then, predicate), side(op.otherwise, b.map("not", predicate))
        return [self._where(predicate, x, y) for x, y in zip(*sides, strict=True)]

    def _loop(self, op: nodes.LoopOp) -> Values:
        b, count, start = self.b, self.env[op.count], self._like(op.carries, op.params)
        longest = count
        if op.count in self.varying:
            longest = b.reduce("max", self._where(self.mask, count, b.const(0, count.dtype)), [0])

        def step(i: Value, state: Values) -> Values:
            if op not in self.varying:
                return self._run(op.body, [i, *state], op.params, self.mask)
            active = b.both(self.mask, state[0] if op.conditional else b.map("lt", i, count))
            new = self._run(op.body, [i, *state], op.params, active)
            return [self._where(active, x, old) for x, old in zip(new, state, strict=True)]

        def flagged(state: Values) -> Values:
            return [b.reduce("or", b.both(self.mask, state[0]), [0]), *state]

        if op not in self.varying or not op.conditional:
            return b.loop(longest, start, step, op.conditional)
        return b.loop(longest, flagged(start), lambda i, xs: flagged(step(i, xs[1:])), True)[1:]


class _Vectorize(InLanes):
    def __init__(self, kernel: KernelIR, lanes: Lanes) -> None:
        self.axis, width, varying = lanes
        self.tables = {op: x for op, x in pooled_tables(kernel).items() if x not in varying}
        shared = kernel.arguments.union(self.tables.values())
        super().__init__(kernel, kernel.body.params[self.axis], width, varying, shared)
        # Programs may run in any order, so the axes that move furthest in memory go outermost.
        places = [op.place for buffer in kernel.arguments for op, _ in kernel.uses[buffer]]

        def reach(axis: int) -> int:
            return max((abs(cell_stride(p, kernel.body.params[axis])) for p in places), default=0)

        others = (a for a in range(len(kernel.grid)) if a != self.axis)
        self.order = sorted(others, key=lambda a: -reach(a))

    def program(self, ids: Values) -> None:
        b, (*outer, group) = self.b, ids
        id_ = b.map("add", b.map("mul", group, self.lanes), b.iota(I32, [self.lanes], 0))
        if self.kernel.grid[self.axis] % self.lanes:
            self.mask = b.map("lt", id_, self.kernel.grid[self.axis])
        self.exists = self.mask
        by_axis = dict(zip(self.order, outer, strict=True)) | {self.axis: id_}
        self.block(self.kernel.body, [by_axis[a] for a in range(len(ids))])

    def visit(self, op: Op) -> Values:
        return [self._pool(op)] if isinstance(op, nodes.PoolOp) else super().visit(op)

    def _pool(self, op: nodes.PoolOp) -> Value:
        b = self.b
        if op in self.tables:
            return self.env[op.x]
        if op.fn == "first":
            return b.both(self.full(op.x), b.map("eq", b.iota(I32, [self.lanes], 0), 0))
        if product := pooled_product(op):
            x, y = (self.active("add", self.full(z)) for z in product.args)
            (*batch, m, n), terms = product.result.shape, product.a.shape[-1] * self.lanes
            y = b.transpose(y, [*range(len(batch) + 1), len(batch) + 2, len(batch) + 1])
            x, y = b.reshape(x, (*batch, m, terms)), b.reshape(y, (*batch, terms, n))
            total = b.dot(x, y, op.x.dtype, product.precision)
            return total if op.x is product.result else b.view(total, op.x.as_view()[1])
        return b.reduce(op.fn, self.active(op.fn, self.full(op.x)), [len(op.x.shape)])


@compiler_pass
def vectorize(kernel: KernelIR, lanes: Lanes) -> KernelIR:
    """The order of programs must not show."""
    rewriter = _Vectorize(kernel, lanes)
    groups = -(-kernel.grid[lanes.axis] // lanes.width)
    return rewriter.run([*(kernel.grid[a] for a in rewriter.order), groups])
