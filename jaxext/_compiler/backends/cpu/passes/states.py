"""Transpose the matrix that a loop carries, if its steps sum along its rows.

Each such sum ends by folding the lanes of a vector, and a short row fills few of them. Down the
columns it takes plain additions.
"""

import dataclasses
from collections.abc import Sequence
from typing import TypeVar

from jaxext._compiler.analysis import ownership
from jaxext._compiler.analysis.work import LONG_ROW, is_occasional, turns, turns_rows, vectors
from jaxext._compiler.backends.cpu.passes.rows import TURN, reordered
from jaxext._compiler.costs.lanes import cost_alone
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import Buffer, KernelIR, Op, Place, Value
from jaxext._compiler.ir.rewrite import Rewriter
from jaxext._compiler.ir.types import Shape
from jaxext._compiler.machine import GENERIC
from jaxext._compiler.passes.dce import eliminate_dead_code
from jaxext._compiler.passes.legalize import vector_products_as_sums
from jaxext.primitives._access import Access

_T = TypeVar("_T")
#: How much faster the turned kernel must look.
_GAIN = 1.1


def _long(shape: Shape) -> Shape:
    return tuple(n for n in shape if n > 1)


def _summed_matrix(op: Op) -> Shape | None:
    """The shape of the matrices along whose rows an operation sums."""
    if isinstance(op, nodes.DotOp) and op.b.shape[-1] == 1:
        return op.a.shape[-2:]
    is_last = isinstance(op, nodes.ReduceOp) and op.axes == (len(op.x.shape) - 1,)
    return _long(op.args[0].shape)[-2:] if is_last else None


def _state(kernel: KernelIR) -> Shape | None:
    """The shape of the largest such matrix."""
    found = {
        matrix
        for op, parents in kernel.sites
        if len(matrix := _summed_matrix(op) or ()) == 2
        if matrix[0] >= GENERIC.lanes and matrix[1] >= LONG_ROW
        if any(
            _long(x.shape)[-2:] == matrix for up in nodes.loops_among(parents) for x in up.params
        )
    }
    return max(sorted(found), key=lambda shape: shape[0] * shape[1], default=None)


class _Turner(Rewriter):
    """Each operation turns its operands and its result. The builder cancels what meets."""

    def __init__(self, kernel: KernelIR, matrix: Shape) -> None:
        super().__init__(kernel)
        lent = {buffer for op in kernel.find(nodes.CallOp) for buffer in op.buffers}
        local = (op.buffer for op in kernel.find(nodes.AllocOp) if op.buffer not in lent)
        self.matrix, self.tapes = matrix, {x for x in local if x.shape[-2:] == matrix}

    def _order(self, shape: Shape) -> list[int] | None:
        if _long(shape)[-2:] != self.matrix:
            return None
        order, (*_, a, b) = list(range(len(shape))), (a for a, n in enumerate(shape) if n > 1)
        order[a], order[b] = b, a
        return order

    def _turned(self, values: Values, likes: Sequence[Value]) -> list[Value]:
        pairs = zip(values, (self._order(x.shape) for x in likes), strict=True)
        return [self.b.transpose(x, order) if order else x for x, order in pairs]

    def place(self, old: Place, buffer: Buffer | None = None) -> Place:
        if old.buffer not in self.tapes:
            return super().place(old, buffer)
        dims, indices = _swapped(old.access.dims), _swapped(old.access.spread(old.indices))
        place = Place(old.buffer, Access(old.access.shape, dims), (*filter(None, indices),))
        return super().place(dataclasses.replace(place, mask=old.mask))

    def _follows(self, op: Op) -> bool:
        """An argument is better moved row by row, and transposed in registers."""
        if isinstance(op, nodes.LoadOp):
            return op.place.buffer in self.tapes
        if not isinstance(op, nodes.StoreOp | nodes.AtomicOp) or op.results:
            return isinstance(op, nodes.MapOp)
        return op.place.buffer in self.tapes and ownership.lanes_differ(op.place)

    def visit(self, op: Op) -> Values:
        b = self.b
        if isinstance(op, nodes.AllocOp) and (old := op.buffer) in self.tapes:
            self.buffers[old] = b.alloc(old.name, _swapped(old.shape), old.dtype, op.zeroed)
            return ()
        if isinstance(op, nodes.IfOp | nodes.LoopOp):

            def run(block: nodes.Block, params: Values) -> Values:
                return self._turned(
                    self.block(block, self._turned(params, block.params)), op.results
                )

            starts = self._turned(self.values(op.args[1:]), op.args[1:])
            return self._turned(self.control(op, starts, run), op.results)
        if isinstance(op, nodes.ReduceOp) and (order := self._order(op.x.shape)):
            if any(order[a] != a for a in op.axes):
                (x,) = self._turned([self.env[op.x]], [op.x])
                total = b.reduce(op.fn, x, [order[a] for a in op.axes])
                return [b.reshape(total, op.result.shape)]
        if self._follows(op) and (order := self._order((op.results or op.args)[0].shape)):
            return reordered(self, op, order)
        return super().visit(op)


def _swapped(items: Sequence[_T]) -> tuple[_T, ...]:
    return *items[:-2], items[-1], items[-2]


def _cost(kernel: KernelIR) -> float:
    """That of one program, with its transposes."""
    total = 0.0
    saved = {op.x for op in kernel.find(nodes.StoreOp) if is_occasional(op)}
    for op, count in turns(kernel).items():
        if isinstance(op, nodes.ViewOp) and turns_rows(op) and op.result.size <= op.x.size:
            is_rare = op.result in saved and kernel.readers[op.result] == 1
            each = 1 if is_rare else TURN
            total += count * each * vectors(op.result.shape, GENERIC.lanes)
        else:
            total += count * cost_alone(op, GENERIC.lanes)
    return total


@compiler_pass
def turn_states(kernel: KernelIR) -> KernelIR:
    if not (matrix := _state(kernel)):
        return kernel
    plain = vector_products_as_sums(kernel)
    turned = eliminate_dead_code(_Turner(plain, matrix).run())
    return turned if _GAIN * _cost(turned) < _cost(plain) else kernel
