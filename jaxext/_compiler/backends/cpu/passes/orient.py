"""Compute a product as `(b.T @ a.T).T` where that leaves fewer tiles to transpose in memory.

A CPU reads the left side one element at a time, so its transpose is free. The right side and the
result lie in rows. Reverse mode and attention write many products the other way round.
"""

import collections
from collections.abc import Sequence

import numpy as np

from jaxext._compiler.analysis.work import turns_rows
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import DotOp, KernelIR, MapOp, Op, Value, ViewOp
from jaxext._compiler.ir.rewrite import Rewriter, rebuild, replace_ops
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
    if m < _COLUMNS:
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


def _is_thin(op: DotOp) -> bool:
    """Whether it is a product of a matrix that is not tiny with a vector."""
    (m, k), n = op.a.shape[-2:], op.b.shape[-1]
    is_plain = op.a.dtype == op.result.dtype and op.a.dtype in (np.float32, np.float64)
    return is_plain and min(m, n) == 1 and min(k, m * n) >= _COLUMNS // 2


def _sum_along_best_axis(rewriter: Rewriter, op: DotOp) -> Values:
    """The vectors run along the sum or along the results. A matrix that a loop does not change is
    transposed before the loop, if the other way is faster."""
    b, rank = rewriter.b, len(op.result.shape)
    order = [*range(rank - 2), rank - 1, rank - 2]
    x, y = rewriter.values(op.args)
    matrix, vector = (x, b.transpose(y, order)) if y.shape[-1] == 1 else (b.transpose(y, order), x)
    results, terms = matrix.shape[-2:]
    within, across = results * (-(-terms // _COLUMNS) + 3), terms * -(-results // _COLUMNS)
    if matrix.level >= op.result.level or matrix.nbytes > GENERIC.l2_bytes:
        is_across = _is_transpose(matrix.op)
    else:
        is_across = across < within
    if is_across:
        matrix, vector = b.transpose(matrix, order), b.transpose(vector, order)
    total = b.reduce("add", b.map("mul", matrix, vector), [rank - 1 - is_across])
    return [b.reshape(total, op.result.shape)]


def _has_few_columns(op: DotOp) -> bool:
    """Whether they are too few for a block, beside a large matrix that a loop does not change."""
    is_large = op.a.nbytes > GENERIC.l1_bytes and min(op.a.shape[-2:]) >= _COLUMNS
    return 1 < op.b.shape[-1] <= 3 and is_large and op.a.level < op.result.level


@compiler_pass
def orient_thin_products(kernel: KernelIR) -> KernelIR:
    kernel = replace_ops(kernel, filter(_has_few_columns, kernel.find(DotOp)), _turn)
    return replace_ops(kernel, filter(_is_thin, kernel.find(DotOp)), _sum_along_best_axis)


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


def _turn_factors(rewriter: Rewriter, view: ViewOp) -> Values:
    b, op = rewriter.b, view.x.op
    assert isinstance(op, MapOp)
    whole = (b.broadcast(x, view.x.shape) for x in rewriter.values(op.args))
    return [
        b.broadcast(rebuild(b, op, [b.view(x, view.access) for x in whole])[0], view.result.shape)
    ]


@compiler_pass
def orient_outer_products(kernel: KernelIR) -> KernelIR:
    """In place of the transpose of a row times a column, take the column times the row."""

    def is_outer(x: Value) -> bool:
        if not isinstance(x.op, MapOp) or kernel.readers[x] > 1 or x.size < _COLUMNS**2:
            return False
        return all(_COLUMNS // 2 * y.size <= x.size for y in x.op.args)

    views = (op for op in kernel.find(ViewOp) if is_outer(op.x) and turns_rows(op))
    return replace_ops(kernel, (op for op in views if op.result.size == op.x.size), _turn_factors)
