"""The base of every pass: copy a kernel through a builder, changing what a subclass overrides."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar, assert_never

from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.builder import Builder, LoopBody, Values
from jaxext._compiler.ir.nodes import Block, Buffer, FunctionIR, KernelIR, Op, Place, Value
from jaxext._compiler.ir.types import I32

_Kernel = TypeVar("_Kernel", bound=KernelIR)
_Op = TypeVar("_Op", bound=Op)


class Rewriter:
    """`env` and `buffers` map the old to the new. A buffer that is not there stays."""

    def __init__(self, kernel: KernelIR) -> None:
        self.kernel = kernel
        self.b = Builder(set(kernel.inputs) - set(kernel.outputs))
        self.env: dict[Value, Value] = {}
        self.buffers: dict[Buffer, Buffer] = {}

    def plain(self) -> "Rewriter":
        """A rewriter that continues this one's kernel, and copies operations as they are."""
        other = Rewriter(self.kernel)
        other.b, other.env, other.buffers = self.b, self.env, self.buffers
        return other

    def replace_buffer(self, old: Buffer, new: Buffer) -> None:
        self.buffers[old] = new
        if old in self.b.constant:
            self.b.constant.add(new)

    def run(
        self,
        grid: Sequence[int] | None = None,
        inputs: Iterable[Buffer] | None = None,
        outputs: Iterable[Buffer] | None = None,
        name: str | None = None,
    ) -> KernelIR:
        """The new kernel. What is not given stays, with its buffers replaced."""
        b, old = self.b, self.kernel
        if isinstance(old, FunctionIR):
            with b.function(old.body.params) as body:
                body.results = tuple(self.block(old.body, body.params))
        else:
            with b.program(old.grid if grid is None else grid) as body:
                self.program([x if x.bounds[1] else b.const(0, I32) for x in b.program_ids])
        kernel = dataclasses.replace(
            old,
            name=name or old.name,
            grid=self.b.grid,
            inputs=tuple(map(self.buffer, old.inputs) if inputs is None else inputs),
            outputs=tuple(map(self.buffer, old.outputs) if outputs is None else outputs),
            body=body,
        )
        return finished(kernel, b)

    def program(self, ids: Values) -> None:
        self.block(self.kernel.body, ids)

    def values(self, old: Iterable[Value]) -> list[Value]:
        return [self.env[x] for x in old]

    def buffer(self, old: Buffer) -> Buffer:
        return self.buffers.get(old, old)

    def place(self, old: Place, buffer: Buffer | None = None) -> Place:
        mask = old.mask and self.env[old.mask]
        buffer = buffer or self.buffer(old.buffer)
        return self.b.place(buffer, old.access, self.values(old.indices), mask)

    def block(self, block: Block, params: Values = ()) -> list[Value]:
        self.env.update(zip(block.params, params, strict=True))
        self.ops(block.ops)
        return self.values(block.results)

    def ops(self, ops: Iterable[Op]) -> None:
        b, env = self.b, self.env
        for op in ops:
            b.source = op.source
            results = self.visit(op)
            if len(op.results) == 1:
                (env[op.results[0]],) = results
            elif op.results:
                env.update(zip(op.results, results, strict=True))

    def visit(self, op: Op) -> Values:
        """Build what replaces an operation, and return its results."""
        b, args = self.b, self.values(op.args)
        # Most operations are maps, and the test for one class is quicker than that for a union.
        if isinstance(op, nodes.MapOp) or isinstance(op, nodes.PureOp):
            return rebuild(b, op, args)
        if isinstance(op, nodes.MemoryOp):
            return rebuild_at(b, op, args, self.place(op.place))
        match op:
            case nodes.IfOp() | nodes.LoopOp():
                return self.control(op, args[1:], self.block)
            case nodes.AllocOp(buffer=old):
                self.buffers[old] = b.alloc(old.name, old.shape, old.dtype, op.zeroed)
            case nodes.SnapshotOp():
                self.buffers[op.buffer] = b.snapshot(args[0])
            case nodes.CheckOp():  # Its buffer gives only a name and a shape.
                place = Rewriter.place(self, op.place, op.place.buffer)
                b.append(nodes.CheckOp(place, tuple(args)))
            case nodes.CallOp():
                return b.call(op.function, args, [self.buffer(x) for x in op.buffers])
            case nodes.PrintOp():
                b.append(nodes.PrintOp(op.fmt, tuple(args), op.pairs))
            case _:
                assert_never(op)
        return ()

    def loop(self, op: nodes.LoopOp, carries: Values, body: LoopBody) -> Values:
        """A loop with the trip count of `op`."""
        return self.b.loop(self.env[op.count], carries, body, op.conditional)

    def control(
        self, op: nodes.ControlOp, carries: Values, run: Callable[[Block, Values], Values]
    ) -> Values:
        """A loop or a branch like `op`, each of whose blocks `run(block, params)` builds."""
        if isinstance(op, nodes.LoopOp):
            return self.loop(op, carries, lambda i, state: run(op.body, [i, *state]))
        sides = (functools.partial(run, block, ()) for block in op.blocks)
        return self.b.branch(self.env[op.predicate], *sides)


class _Replace(Rewriter):
    def __init__(self, kernel: KernelIR, chosen: set[Op], build: Callable[..., Values]) -> None:
        super().__init__(kernel)
        self.chosen, self.build = chosen, build

    def visit(self, op: Op) -> Values:
        return self.build(self, op) if op in self.chosen else super().visit(op)


def replace_ops(
    kernel: KernelIR, chosen: Iterable[_Op], build: Callable[[Rewriter, _Op], Values]
) -> KernelIR:
    """The kernel with what `build` makes in place of each chosen operation, if there are any."""
    ops = set[Op](chosen)
    return _Replace(kernel, ops, build).run() if ops else kernel


def finished(kernel: _Kernel, b: Builder) -> _Kernel:
    """A kernel whose body a builder has just completed, without what that left unused."""
    _sweep(kernel.body, set())
    return dataclasses.replace(kernel, settled=frozenset(b.constant))


def build_function(
    name: str, b: Builder, likes: Values, body: Callable[[Values], Values]
) -> FunctionIR:
    """A pure function from a new builder, whose parameters have the types and bounds of `likes`."""
    with b.function(likes) as block:
        block.results = tuple(body(block.params))
    return finished(FunctionIR(name, (), (), (), block), b)


def _sweep(block: Block, used: set[Value | Buffer]) -> None:
    used.update(block.results)
    kept = []
    for op in reversed(block.ops):
        if used.isdisjoint(op.results):
            is_unread = type(op) is nodes.SnapshotOp and op.buffer not in used
            if is_unread or isinstance(op, nodes.PureOp | nodes.LoadOp):
                continue
        kept.append(op)
        used.update(op.operands)
        if type(op) is nodes.LoadOp:
            used.add(op.place.buffer)
        for inner in op.blocks:
            _sweep(inner, used)
    block.ops = kept[::-1]


def rebuild(b: Builder, op: nodes.PureOp, args: Values) -> Values:
    """A pure operation on new arguments."""
    match op:
        case nodes.MapOp(fn=fn) if fn != "convert":
            return [b.map(fn, *args, dtype=op.results[0].dtype)]
        case nodes.MapOp():
            return [b.convert(args[0], op.result.dtype)]
        case nodes.ConstOp():
            return b.pure(nodes.ConstOp(op.value), op.result.type)
        case nodes.IotaOp():
            return b.pure(nodes.IotaOp(), op.result.type)
        case nodes.ViewOp():
            return [b.view(args[0], op.access)]
        case nodes.ReshapeOp():
            return [b.reshape(args[0], op.result.shape)]
        case nodes.ReduceOp():
            return [b.reduce(op.fn, args[0], op.axes)]
        case nodes.DotOp():
            return [b.dot(args[0], args[1], op.result.dtype, op.precision)]
        case nodes.HintOp():
            return b.pure(nodes.HintOp(args[0], op.name, op.values), args[0].type)
        case nodes.PoolOp():
            return [b.pool(op.fn, args[0])]
        case nodes.PrimitiveOp():
            return b.pure(nodes.PrimitiveOp(op.fn, tuple(args)), *(x.type for x in op.results))
        case _:
            assert_never(op)


def rebuild_at(
    b: Builder, op: nodes.MemoryOp, args: Values, place: Place, linear: bool = False
) -> Values:
    """A memory operation on new arguments. If `linear`, a lane out of range reads zero."""
    poison = op.poison and not linear
    match op:
        case nodes.LoadOp():
            return [b.load(place, args[0], poison, op.hints)]
        case nodes.StoreOp():
            b.store(place, args[0], op.hints)
        case nodes.AtomicOp() if op.results:
            return [b.atomic(op.fn, place, args[0], op.reverse, poison)]
        case nodes.AtomicOp():
            b.accumulate(op.fn, place, args[0], op.reverse)
        case nodes.CasOp():
            return [b.cas(place, args[0], args[1])]
        case _:
            assert_never(op)
    return ()
