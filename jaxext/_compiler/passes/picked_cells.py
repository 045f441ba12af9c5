"""Compute only the cells that a program picks from a large tile, as in `ref[...].T[i, j]`.

As written, each program makes the whole tile. Its derivative fills another, and adds all of that to
the gradient.
"""

import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np
from jax import lax
from jaxtyping import Array

from jaxext._compiler.analysis.work import own_cost, turns
from jaxext._compiler.frontend.expansions import gathered_cells
from jaxext._compiler.frontend.importer import apply
from jaxext._compiler.frontend.reader import specialize
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.builder import Builder, Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import Affine, KernelIR, Op, Value
from jaxext._compiler.ir.primitive import BoundPrimitive
from jaxext._compiler.ir.rewrite import Rewriter, rebuild, replace_ops
from jaxext._compiler.ir.types import I32, Shape, Type, is_inexact, row_major
from jaxext.primitives._access import Access, Dim, unit

#: A tile is large from so many cells, and its picks are few if it has so many times as many.
_LARGE, _SPARSE = 1024, 4
#: The most operations that are repeated for each pick.
_MOST_OPS = 32
#: The coordinates of each lane.
Position = tuple[Value, ...]


def _groups(old: Shape, new: Shape) -> Iterator[tuple[range, range]]:
    """The runs of axes that a reshape turns into each other."""
    a = b = 0
    for end in range(1, len(old) + 1):
        size = math.prod(old[:end])
        stops = [k for k in range(b, len(new) + 1) if math.prod(new[:k]) == size]
        if stops:
            yield range(a, end), range(b, stops[-1])
            a, b = end, stops[-1]


def _weighted(b: Builder, start: Value, weights: Shape, at: Values) -> Value:
    for weight, x in zip(weights, at, strict=True):
        if weight:
            start = b.map("add", start, b.map("mul", x, weight))
    return start


def _parts(op: Op | None) -> list[tuple[Value, Shape]]:
    """The tiles that a concatenation or a padding with no gaps lays out, and where each starts."""
    if isinstance(op, nodes.PrimitiveOp) and op.fn.name == "concatenate":
        axis, rank = op.fn.params["dimension"], len(op.result.shape)
        starts = itertools.accumulate((x.shape[axis] for x in op.args), initial=0)
        return [(x, unit(rank, axis, k)) for x, k in zip(op.args, starts, strict=False) if x.size]
    if isinstance(op, nodes.PrimitiveOp) and op.fn.name == "pad" and op.args[0].size:
        lows, _, gaps = zip(*op.fn.params["padding_config"], strict=True)
        return [] if any(gaps) else [(op.args[0], tuple(map(int, lows)))]
    return []


def _is_cellwise(kernel: KernelIR, op: Op | None) -> bool:
    """Whether a cell of its result can be made alone, at any later time."""
    if isinstance(op, nodes.LoadOp):
        buffer = op.place.buffer
        return buffer in kernel.inputs and buffer not in kernel.outputs and buffer.size < 2**31
    return isinstance(op, nodes.MapOp | nodes.ViewOp | nodes.ReshapeOp) or bool(_parts(op))


class Picker:
    """It computes tiles at some lanes, each of which has a position inside the tile."""

    def __init__(self, rewriter: Rewriter, lanes: Shape) -> None:
        self.rewriter, self.b, self.lanes = rewriter, rewriter.b, lanes
        self.pick = functools.cache(self._pick)

    def _number(self, n: int) -> Value:
        return self.b.const(n, I32, self.lanes)

    def _operand(self, x: Value, at: Position) -> Value:
        """One that broadcasts."""
        own = (i if n > 1 else self._number(0) for i, n in zip(at, x.shape, strict=False))
        return self.pick(x, tuple(own))

    def seen(self, access: Access, at: Values) -> Position:
        """The position in the source of a view."""
        return tuple(_weighted(self.b, self._number(x.offset), x.strides, at) for x in access.dims)

    def reshaped(self, at: Values, old: Shape, new: Shape) -> Position:
        """The position in the `new` shape of the cells at one in the `old`."""
        b, found = self.b, []
        for inner, outer in _groups(new, old):
            steps = row_major([old[a] for a in outer])
            flat = _weighted(b, self._number(0), steps, [at[a] for a in outer])
            for a, step in zip(inner, row_major([new[a] for a in inner]), strict=True):
                part = b.map("div", flat, step)
                found.append(part if a == inner[0] else b.map("rem", part, new[a]))
        return tuple(found)

    def place(self, old: nodes.Place, at: Position) -> nodes.Place:
        """The cells of some of its lanes."""
        b, dims, indices = self.b, [], []
        starts, given = self.seen(old.access, at), old.access.spread(old.indices)
        for dim, start, index in zip(old.access.dims, starts, given, strict=True):
            own = index and self._operand(index, at)
            dims.append(Dim(0, (0,) * len(self.lanes), True, dim.wraps))
            indices.append(b.map("add", b.convert(start, own.dtype), own) if own else start)
        buffer, mask = self.rewriter.buffer(old.buffer), old.mask and self._operand(old.mask, at)
        return b.place(buffer, Access(self.lanes, tuple(dims)), indices, mask)

    def _joined(self, op: nodes.PrimitiveOp, at: Position) -> Value:
        b, found = self.b, self.pick(op.args[1], ()) if op.fn.name == "pad" else None
        for x, starts in _parts(op):
            own, is_inside = [], None
            for i, start, n in zip(at, starts, x.shape, strict=True):
                i = b.map("sub", i, start)
                is_whole = 0 <= i.bounds[0] and i.bounds[1] < n
                own.append(i if is_whole else b.map("min", b.map("max", i, 0), n - 1))
                is_inside = is_inside if is_whole else b.both(is_inside, b.map("eq", own[-1], i))
            part = self.pick(x, tuple(own))
            found = b.select(is_inside, part, found) if found else part
        assert found
        return found

    def _pick(self, x: Value, at: Position) -> Value:
        b, op, whole = self.b, x.op, self.rewriter.env[x]
        if x.size == 1:
            return b.broadcast(b.reshape(whole, ()), self.lanes)
        if isinstance(op, nodes.ViewOp):
            return self.pick(op.x, self.seen(op.access, at))
        if x.size >= _LARGE and _is_cellwise(self.rewriter.kernel, op):
            match op:
                case nodes.ReshapeOp():
                    return self.pick(op.x, self.reshaped(at, x.shape, op.x.shape))
                case nodes.MapOp():
                    return rebuild(b, op, [self._operand(y, at) for y in op.args])[0]
                case nodes.LoadOp():
                    other = self._operand(op.other, at)
                    return b.load(self.place(op.place, at), other, op.poison, op.hints)
                case nodes.PrimitiveOp():
                    return self._joined(op, at)
        return b.load(b.explicit(b.snapshot(whole), self.lanes, at, None))


def is_sparse(x: Value, cells: int) -> bool:
    """Whether a tile is large, and so many of its cells are few."""
    return max(_LARGE, _SPARSE * cells) <= x.size < 2**31


def is_moving_block(place: nodes.Place) -> bool:
    """Whether it is a block that starts where an index says, as that of a `BlockSpec` does.

    Such a place stays whole. It shows which part a program owns, and so how devices can split it.
    """
    return any(dim.dynamic and any(dim.strides) for dim in place.access.dims)


def _shows_block(x: Value) -> bool:
    return isinstance(op := x.as_view()[0].op, nodes.LoadOp) and is_moving_block(op.place)


def _is_formula(kernel: KernelIR, x: Value, most_cost: float) -> bool:
    """Whether each cell follows from a few of the inputs and of small tiles, at some cost."""
    pending, count, cost = [x], 0, 0
    while pending:
        if (y := pending.pop()).size > 1 and _shows_block(y):
            return False
        if y.size < _LARGE or isinstance(op := y.op, nodes.IotaOp):
            continue
        if not op or not _is_cellwise(kernel, op):
            return False
        count, cost = count + 1, cost + own_cost(op) * isinstance(op, nodes.MapOp)
        if count > _MOST_OPS or cost > most_cost or y.size >= 2**31:
            return False
        pending += op.operands
    return True


def _sparse_reads(kernel: KernelIR) -> Iterator[tuple[Value, list[Op]]]:
    """Each large tile that is only read in parts, of which a program takes little."""
    counts, parts = turns(kernel), dict[Value, list[Op]]()
    for op in kernel.ops:
        if isinstance(op, nodes.ViewOp | nodes.SnapshotOp) and op.x.size >= _LARGE:
            parts.setdefault(op.x, []).append(op)
    for x, ops in parts.items():
        reads: list[Op] = [op for op in ops if isinstance(op, nodes.ViewOp)]
        loads = [
            use.op
            for op in ops
            if isinstance(op, nodes.SnapshotOp)
            for use in kernel.uses[op.buffer]
        ]
        if all(isinstance(op, nodes.LoadOp) and op.place.is_inside for op in loads):
            few = [op for op in reads if _SPARSE * op.result.size <= x.size] + loads
            if _SPARSE * sum(op.result.size * counts[op] for op in few) <= x.size:
                yield x, few


def _pick(tiles: dict[Op, Value], rewriter: Rewriter, op: Op) -> Values:
    b, lanes = rewriter.b, op.result.shape
    if isinstance(op, nodes.ViewOp):
        formulas = (Affine.along(dim.offset, dim.strides) for dim in op.access.dims)
        at = [b.from_affine(x, I32, lanes) for x in formulas]
        return [b.broadcast(Picker(rewriter, lanes).pick(op.x, tuple(at)), lanes)]
    assert isinstance(op, nodes.LoadOp)
    place = rewriter.place(op.place)
    at = [b.broadcast(b.convert(x, I32), lanes) for x in b.coordinates(place)]
    found = b.broadcast(Picker(rewriter, lanes).pick(tiles[op], tuple(at)), lanes)
    return [b.select(place.mask, found, rewriter.env[op.other])]


def _is_sparse_gather(op: nodes.PrimitiveOp) -> bool:
    is_plain = op.fn.name == "gather" and not any(op.fn.keys) and op.result.size > 0
    return is_plain and is_sparse(op.args[0], op.result.size) and not _shows_block(op.args[0])


def _cells(fn: BoundPrimitive, out: Type, *args: Array) -> list[Array]:
    at, valid = gathered_cells(*args, out=out, **fn.params)
    return [*at, valid]


def _as_load(rewriter: Rewriter, op: nodes.PrimitiveOp) -> Values:
    """Unless it is asked to clip, JAX's gradient leaves out the indices that it has clamped."""
    b, (x, table), mode = rewriter.b, rewriter.values(op.args), op.fn.params["mode"]
    *at, valid = apply(b, specialize(_cells, op.fn, op.result.type), b.zeros(x), table)
    found = b.load(b.explicit(b.snapshot(x), op.result.shape, at, None))
    if mode == lax.GatherScatterMode.FILL_OR_DROP:
        return [b.select(valid, found, np.asarray(op.fn.params["fill_value"]).astype(x.dtype))]
    if mode == lax.GatherScatterMode.CLIP or not is_inexact(x.dtype):
        return [found]
    return [b.select(valid, found, b.map("untransposed", found))]


@compiler_pass
def compute_picked_cells(kernel: KernelIR, most_cost: float = math.inf) -> KernelIR:
    """A back end makes a tile only once for many programs if it can, so `most_cost` limits the
    instructions for a cell. A derivative has no such way out."""
    if kernel.programs == 1 and not kernel.find(nodes.LoopOp):
        return kernel
    kernel = replace_ops(
        kernel, filter(_is_sparse_gather, kernel.find(nodes.PrimitiveOp)), _as_load
    )
    found = ((x, ops) for x, ops in _sparse_reads(kernel) if _is_formula(kernel, x, most_cost))
    tiles = {op: x for x, ops in found for op in ops}
    return replace_ops(kernel, tiles, functools.partial(_pick, tiles))
