"""Compute a product as `(b.T @ a.T).T` where that leaves fewer tiles to transpose in memory.

A CPU reads the left side one element at a time, so its transpose is free. The right side and the
result lie in rows. Reverse mode and attention write many products the other way round.
"""

import collections
from collections.abc import Sequence

from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import DotOp, KernelIR, Op, Value, ViewOp
from jaxext._compiler.ir.rewrite import Rewriter, replace_ops
from jaxext._compiler.machine import GENERIC

#: The multiplications that a product does in the time that it takes to transpose one element.
_TRANSPOSING = 8
#: A product works on at least so many columns at once, in several registers if they are narrow.
_COLUMNS = GENERIC.lanes


def _is_transpose(op: Op | None) -> bool:
    if not isinstance(op, ViewOp) or op.x.shape[-2:] != op.result.shape[:-3:-1]:
        return False
    return op.x.size == op.result.size and op.access.dims[-1].strides[-2] == 1


def _time(rows: int, depth: int, columns: int, transposed: int) -> int:
    return rows * depth * (columns + -columns % _COLUMNS) + _TRANSPOSING * transposed


def _gains(op: DotOp, users: Sequence[Op | None]) -> bool:
    (m, k), n, turned = op.a.shape[-2:], op.b.shape[-1], list(map(_is_transpose, users))
    if min(m, n) < _COLUMNS:
        return False
    # What is made outside the product's loop is transposed there too.
    right = k * n * (_is_transpose(op.b.op) and op.b.level == op.result.level)
    left = m * k * (not _is_transpose(op.a.op) and op.a.level == op.result.level)
    as_it_is = _time(m, k, n, right + m * n * any(turned))
    return _time(n, k, m, left + m * n * (not all(turned))) < as_it_is


def _turn(rewriter: Rewriter, op: DotOp) -> Values:
    b, rank = rewriter.b, len(op.result.shape)
    order = [*range(rank - 2), rank - 1, rank - 2]
    x, y = (b.transpose(z, order) for z in rewriter.values(op.args))
    return [b.transpose(b.dot(y, x, op.result.dtype, op.precision), order)]


@compiler_pass
def orient_products(kernel: KernelIR) -> KernelIR:
    users: dict[Value, list[Op | None]] = collections.defaultdict(list)
    for op in kernel.ops:
        for x in op.operands:
            users[x].append(op)
    for x in (x for block in kernel.blocks for x in block.results):
        users[x].append(None)
    turned = (op for op in kernel.find(DotOp) if _gains(op, users[op.result]))
    return replace_ops(kernel, turned, _turn)
