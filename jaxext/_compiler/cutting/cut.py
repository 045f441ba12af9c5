"""Build the part of a gridless kernel that one position along a class of its axes needs.

Each axis in the class gets the length 1, and keeps its place. Several cuts can be made at once.
Only the last pools its sums, so a sum over another must be a result of the kernel.
"""

import functools
from collections.abc import Container, Mapping, Sequence

from jaxext._compiler.cutting.axes import Cut, Shaped, axes_of
from jaxext._compiler.cutting.batch_sums import is_term
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.builder import Builder, Values
from jaxext._compiler.ir.nodes import Block, Buffer, FunctionIR, KernelIR, Op, Place, Value
from jaxext._compiler.ir.rewrite import Rewriter, build_function, rebuild, rebuild_at
from jaxext._compiler.ir.source import Unsupported
from jaxext._compiler.ir.types import BOOL, Shape, Type
from jaxext._compiler.ir.values import is_zeros
from jaxext.primitives._access import Access, Dim

#: The position along each of some axes.
Positions = Mapping[int, Value]
#: Each cut of a kernel with its position, from the outermost.
Cuts = Sequence[tuple[Cut, Value]]


def narrowed(shape: Sequence[int], axes: Container[int | None]) -> Shape:
    return tuple(1 if a in axes else n for a, n in enumerate(shape))


def section(b: Builder, buffer: Buffer, at: Positions, mask: Value | None = None) -> Place:
    """All of an array at some positions."""
    shape, point = buffer.shape, Dim(0, (0,) * len(buffer.shape), dynamic=True)
    dims = (point if a in at else dim for a, dim in enumerate(Access.whole(shape).dims))
    access = Access(narrowed(shape, at), tuple(dims))
    return b.place(buffer, access, [at[a] for a in sorted(at)], mask)


def take(b: Builder, x: Value, at: Positions, known: dict | None = None) -> Value:
    """`x` at some positions. Where it is a formula, just that much is computed."""
    known = {} if known is None else known
    if not (at := {a: i for a, i in at.items() if x.shape and x.shape[a] > 1}):
        return x
    if (key := (x, *at.items())) not in known:
        known[key] = _take(b, x, at, known)
    return known[key]


def _take(b: Builder, x: Value, at: Positions, known: dict) -> Value:
    op, shape = x.op, narrowed(x.shape, at)
    if isinstance(op, nodes.IotaOp):
        return b.reshape(next(iter(at.values())), shape)
    if isinstance(op, nodes.MapOp):
        return b.broadcast(rebuild(b, op, [take(b, y, at, known) for y in op.args])[0], shape)
    if isinstance(op, nodes.ViewOp):
        dims = op.access.dims
        moved = [(d, a) for d, dim in enumerate(dims) for a in at if dim.strides[a]]
        is_plain = all((dims[d].offset, dims[d].strides[a]) == (0, 1) for d, a in moved)
        if is_plain and len(dict(moved)) == len(moved):
            return b.view(take(b, op.x, {d: at[a] for d, a in moved}, known), Access(shape, dims))
    is_input = isinstance(op, nodes.LoadOp) and op.place.is_whole and op.place.buffer in b.constant
    buffer = op.place.buffer if is_input and isinstance(op, nodes.LoadOp) else b.snapshot(x)
    return b.load(section(b, buffer, at))


def leader(b: Builder) -> Value:
    """The mask for adding a partial sum. All programs of a group hold it, so only one adds it."""
    return b.pool("first", b.const(True, BOOL))


class _Cutter(Rewriter):
    def __init__(self, b: Builder, kernel: KernelIR, cuts: Cuts) -> None:
        super().__init__(kernel)
        self.b, self.cuts, (self.cut, self.at) = b, cuts, cuts[-1]
        self.sums = self.cut.sums
        self.inputs: dict[Buffer, Value] = {}
        self.results: dict[Buffer, Value] = {}
        self.functions: dict[tuple[FunctionIR, frozenset[int]], FunctionIR] = {}

    def positions(self, x: Shaped) -> Positions:
        return {cut.axes[x]: at for cut, at in self.cuts if x in cut.axes}

    def narrow(self, x: Value | Buffer) -> Type:
        return Type(narrowed(x.shape, self.positions(x)), x.dtype)

    def _operand(self, holder: Op | Block, k: int, old: Value, is_partial: bool = False) -> Value:
        b, x = self.b, take(self.b, self.env[old], self.positions((holder, k)))
        is_whole = old not in self.sums.partial and holder not in self.sums.ops
        if is_partial and is_whole and not is_zeros(x):  # It must count in one group only.
            return b.select(b.pool("or", b.map("eq", self.at, 0)), x, 0)
        return x

    def _operands(self, op: Op) -> list[Value]:
        memory = (op.place.buffer,) if isinstance(op, nodes.MemoryOp) else op.results
        is_partial = not self.sums.partial.isdisjoint(memory)
        operands = enumerate(op.operands)
        return [self._operand(op, k, x, is_partial and is_term(op, k)) for k, x in operands]

    def _yield(self, op: Op, block: Block, params: Values) -> list[Value]:
        self.block(block, params)
        pairs = enumerate(zip(block.results, op.results, strict=True))
        return [self._operand(block, k, x, y in self.sums.partial) for k, (x, y) in pairs]

    def visit(self, op: Op) -> Values:
        b, args = self.b, self._operands(op)
        match op:
            case nodes.ViewOp():
                return [b.view(args[0], Access(self.narrow(op.result).shape, op.access.dims))]
            case nodes.ReshapeOp():
                return [b.reshape(args[0], self.narrow(op.result).shape)]
            case nodes.PrimitiveOp():
                return b.pure(nodes.PrimitiveOp(op.fn, tuple(args)), *map(self.narrow, op.results))
            case nodes.CallOp():
                return self._call(op, args)
            case nodes.PoolOp() if op.fn == "each" or op.result not in self.cut.local:
                return args
            case nodes.AllocOp(buffer=old):
                self.buffers[old] = b.alloc(old.name, *self.narrow(old), op.zeroed)
                return ()
            case nodes.SnapshotOp():
                self.buffers[op.buffer] = b.snapshot(args[0])
                return ()
            case nodes.IfOp():
                sides = (functools.partial(self._yield, op, block, ()) for block in op.blocks)
                return b.branch(args[0], *sides)
            case nodes.LoopOp():
                return self._loop(op)
        if isinstance(op, nodes.MemoryOp):
            return self._memory(op, args)
        assert isinstance(op, nodes.PureOp)
        found = rebuild(b, op, args)
        return [self._summed(op, found[0])] if op in self.sums.ops else found

    def _call(self, op: nodes.CallOp, args: Values) -> Values:
        """A function that is cut also takes the position, for the formulas inside it."""
        axes, old = axes_of(op.function), op.function.body
        edges = map(self.cut.axes.get, [*((op, k) for k in range(len(args))), *op.results])
        pairs = zip(axes.boundary, edges, strict=True)
        if not (classes := frozenset(labels[axis] for labels, axis in pairs if axis is not None)):
            return self.b.call(op.function, args)
        if (op.function, classes) not in self.functions:
            if (cut := axes.cut(classes)) is None:
                raise Unsupported("a call that mixes the positions of the batch", op.source)
            b = Builder()

            def body(params: Values) -> Values:
                inner = _Cutter(b, op.function, [(cut, params[-1])])
                inner.functions = self.functions
                inner.block(old, params[:-1])
                return [inner._operand(old, k, x) for k, x in enumerate(old.results)]

            likes = [Value(*x.type) for x in (*args, self.at)]
            self.functions[op.function, classes] = build_function(op.function.name, b, likes, body)
        return self.b.call(self.functions[op.function, classes], [*args, self.at])

    def _summed(self, op: Op, own: Value) -> Value:
        """The partial sum of a group. If it goes to a tape, nothing that follows it is kept."""
        b, partial = self.b, self.b.pool("add", own)
        if not (tape := self.sums.tapes.get(op)):
            return partial
        step = self.values(loop.counter for loop in tape.loops)
        b.accumulate("add", b.row(self.buffer(tape.buffer), step, leader(b)), partial)
        return b.zeros(partial)

    def _loop(self, op: nodes.LoopOp) -> Values:
        pairs = enumerate(zip(op.carries, op.params, strict=True), 1)
        start = [self._operand(op, k, x, param in self.sums.partial) for k, (x, param) in pairs]
        flag = op.body.results[0].op if op.conditional else None
        test = flag.x.op if isinstance(flag, nodes.PoolOp) and flag.fn == "each" else None
        # A batched `while` carries its flag, and then the test of each element.
        is_batched = isinstance(test, nodes.ReduceOp) and op.body.results[1:2] == (test.x,)

        def body(i: Value, state: Values) -> Values:
            if is_batched and state[1].size == 1:  # A lone element runs only while its test holds.
                state = [state[0], self.b.const(True, BOOL, state[1].shape), *state[2:]]
            return self._yield(op, op.body, [i, *state])

        return self.loop(op, start, body)

    def _memory(self, op: nodes.MemoryOp, operands: Values) -> Values:
        b, old = self.b, op.place
        args, indices = operands[: len(op.args)], operands[len(op.args) :][: len(old.indices)]
        if old.buffer in self.inputs:
            if old.is_whole:
                return [self.inputs[old.buffer]]
            self.buffers[old.buffer] = b.snapshot(self.inputs[old.buffer])
        elif isinstance(op, nodes.StoreOp) and old.buffer in self.kernel.outputs:
            self.results[old.buffer] = args[0]
            return ()
        access = Access(narrowed(old.access.shape, self.positions(op)), old.access.dims)
        buffer, mask = self.buffer(old.buffer), old.mask and operands[-1]
        if op not in self.sums.ops:
            return rebuild_at(b, op, args, b.place(buffer, access, indices, mask))
        own = b.alloc("terms", buffer.shape, buffer.dtype)
        b.accumulate("add", b.place(own, access, indices, mask), args[0])
        b.accumulate("add", b.whole(buffer), self._summed(op, b.load(b.whole(own))))
        return ()


def build_cut(
    b: Builder,
    kernel: KernelIR,
    cuts: Cuts,
    inputs: Mapping[Buffer, Value],
    names: Mapping[Buffer, Buffer],
) -> dict[Buffer, Value]:
    """Build the part for some positions, and return what the kernel would store.

    Each store to an output must be of all of it. An input is whole, or cut already. `names`
    has the buffer that stands for each tape, and for each output that is accumulated into.
    """
    cutter = _Cutter(b, kernel, cuts)
    cutter.buffers.update(names)
    for buffer, x in inputs.items():
        cutter.inputs[buffer] = take(b, x, cutter.positions(buffer))
    cutter.ops(kernel.body.ops)
    return {y: cutter.results.get(y) or b.zeros(cutter.narrow(y)) for y in kernel.outputs}
