"""Let the forward pass write values to extra outputs, and the derivatives read them back.

The reader has `recall(x, saved)` where the kernel had `x`. That has the derivative of `x`, so
derivatives of every order stay right. Only a back end replaces it by `saved`, and the code that
computed `x` then dies.
"""

from collections.abc import Iterable, Sequence

from jaxext._compiler.analysis.residuals import Residual
from jaxext._compiler.ir.builder import LoopBody, Values
from jaxext._compiler.ir.manager import record
from jaxext._compiler.ir.nodes import Block, Buffer, KernelIR, LoopOp, Op, Place, Value
from jaxext._compiler.ir.rewrite import Rewriter
from jaxext._compiler.ir.types import is_inexact
from jaxext.primitives._access import Access, Dim

SAVED = "saved"
_SMALL_TILE = 8  # Programs with smaller tiles become lanes, so the grid is their last axis.


class _Saving(Rewriter):
    def __init__(self, kernel: KernelIR, saved: dict[Value, tuple[Residual, Buffer]]) -> None:
        super().__init__(kernel)
        self.saved = saved

    def defined(self, x: Value) -> None:
        raise NotImplementedError

    def at(self, x: Value, rows: Values, mask: Value | None = None) -> Place:
        buffer, ids = self.saved[x][1], self.values(self.kernel.body.params)
        point, tile = Dim(0, (0,) * len(x.shape), True), Access.whole(x.shape).dims
        if x.size < _SMALL_TILE:
            dims, indices = (*[point] * len(rows), *tile, *[point] * len(ids)), [*rows, *ids]
        else:
            dims, indices = (*[point] * (len(ids) + len(rows)), *tile), [*ids, *rows]
        return self.b.place(buffer, Access(x.shape, dims), indices, mask)

    def counters(self, x: Value) -> list[Value]:
        return [self.env[loop.counter] for loop in self.saved[x][0].loops]

    def block(self, block: Block, params: Values = ()) -> list[Value]:
        self.env.update(zip(block.params, params, strict=True))
        for x in filter(self.saved.__contains__, block.params):
            self.defined(x)
        self.ops(block.ops)
        return self.values(block.results)

    def ops(self, ops: Iterable[Op]) -> None:
        for op in ops:
            super().ops([op])
            for x in filter(self.saved.__contains__, op.results):
                self.defined(x)


class _Writer(_Saving):
    def defined(self, x: Value) -> None:
        b, value, rows, mask = self.b, self.env[x], self.counters(x), None
        if (period := self.saved[x][0].period) > 1:
            mask = b.map("eq", b.map("rem", rows[0], period), 0)
            rows = [b.map("div", rows[0], period)]
        value = b.map("stop_gradient", value) if is_inexact(x.dtype) else value
        b.store(self.at(x, rows, mask), value)


class _Reader(_Saving):
    def recalled(self, x: Value, value: Value, rows: Values) -> Value:
        value = (value.args_of("keep") or [value])[0]
        return self.b.map("recall", value, self.b.load(self.at(x, rows), poison=False))

    def defined(self, x: Value) -> None:
        if self.saved[x][0].period == 1:
            self.env[x] = self.recalled(x, self.env[x], self.counters(x))

    def loop(self, op: LoopOp, carries: Values, body: LoopBody) -> Values:
        """A loop whose carries are saved now and then becomes a loop over those stretches."""
        b, count = self.b, op.count.bounds[1]
        period = max((self.saved[x][0].period for x in op.params if x in self.saved), default=1)
        if period == 1:
            return super().loop(op, carries, body)

        def stretch(k: Value, state: Values) -> Values:
            state = [
                self.recalled(x, value, [k]) if x in self.saved else value
                for x, value in zip(op.params, state, strict=True)
            ]
            first = b.map("mul", k, period)
            length = b.map("min", b.map("sub", count, first), period)
            return b.loop(length, state, lambda j, state: body(b.map("add", first, j), state))

        return b.loop(b.const(-(-count // period), op.count.dtype), carries, stretch)


def save(kernel: KernelIR, residuals: Sequence[Residual]) -> tuple[KernelIR, KernelIR]:
    """The kernel with more outputs, and the kernel that takes those as inputs."""
    saved = {}
    for residual in residuals:
        x, grid = residual.x, kernel.grid
        own = (*residual.rows, *x.shape)
        shape = (*own, *grid) if x.size < _SMALL_TILE else (*grid, *own)
        saved[x] = residual, Buffer(SAVED, shape, x.dtype)
    buffers = [buffer for _, buffer in saved.values()]
    writer = _Writer(kernel, saved).run(outputs=[*kernel.outputs, *buffers])
    reader = _Reader(kernel, saved)
    reader.b.constant.update(buffers)
    return record("save", writer), record("recall", reader.run(inputs=[*kernel.inputs, *buffers]))
