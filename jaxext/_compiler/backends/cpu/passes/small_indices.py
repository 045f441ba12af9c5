"""Index a short axis with selects, where memory would be slow.

A vector that is loaded just after one of its cells was stored has to wait for the cache, and a
gather or a scatter goes lane by lane.
"""

import dataclasses
import math

from jaxext._compiler.analysis import ownership
from jaxext._compiler.analysis.updates import LEAST_IN_PLACE
from jaxext._compiler.analysis.work import MOST_CASES, is_scattered, vector_axis
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import KernelIR, Op
from jaxext._compiler.ir.rewrite import Rewriter, rebuild_at, replace_ops
from jaxext._compiler.ir.types import I32
from jaxext._compiler.passes.mem2reg import mem2reg
from jaxext.primitives._access import Dim, unit

#: A table that the lanes share is looked up by a permute, if it has more cases than a few.
_SMALL_TABLE, _FEW_CASES = 32, 4


def _slice_shape(place: nodes.Place) -> list[int]:
    """That of a place in its buffer, if it takes each dimension whole or at one position."""
    pairs = zip(place.access.dims, place.buffer.shape, strict=True)
    return [n if any(dim.strides) else 1 for dim, n in pairs]


def _is_slice_update(op: Op) -> bool:
    """Whether it writes one cell, or one that the data picks of the rows or the columns."""
    if not isinstance(op, nodes.StoreOp | nodes.AtomicOp) or op.results or not op.place.is_inside:
        return False
    access, operands = op.place.access, op.place.operands
    if access.size == 1:
        return True
    axes, moving = range(len(access.shape)), [dim for dim in access.dims if any(dim.strides)]
    whole = [Dim(0, unit(len(axes), a)) for a in axes if access.shape[a] > 1]
    is_picked = bool(op.place.indices) and all(x.size == 1 for x in operands)
    return is_picked and moving == whole and access.size == math.prod(_slice_shape(op.place))


def _select(rewriter: Rewriter, op: nodes.StoreOp | nodes.AtomicOp) -> Values:
    b, place = rewriter.b, rewriter.place(op.place)
    hit, old = place.mask and b.reshape(place.mask, ()), b.load(b.whole(place.buffer))
    shape = _slice_shape(place)
    for axis, at in enumerate(b.coordinates(place)):
        if shape[axis] == 1:
            at = b.convert(b.reshape(b.shrink(at), ()), I32)
            hit = b.both(hit, b.map("eq", b.iota(I32, old.shape, axis), at))
    x = b.reshape(rewriter.env[op.x], shape)
    new = b.select(hit, x if op.fn == "xchg" else b.map(op.fn, old, x), old)
    b.store(b.whole(place.buffer), new)
    return ()


@compiler_pass
def select_small_updates(kernel: KernelIR) -> KernelIR:
    chosen = []
    for buffer, uses in kernel.uses.items():
        if buffer not in kernel.arguments and 1 < buffer.size < LEAST_IN_PLACE and uses:
            parts = [op for op, _ in uses if not op.place.is_whole]
            is_copy = isinstance(uses[0].op, nodes.StoreOp) and uses[0].op.place.is_whole
            is_picked = any(op.place.operands for op in parts)
            if (is_copy or is_picked) and len(parts) <= 2 and all(map(_is_slice_update, parts)):
                chosen += parts
    return mem2reg(replace_ops(kernel, chosen, _select)) if chosen else kernel


def _short_dimension(op: nodes.MemoryOp) -> int | None:
    """The one dimension along which the data picks a cell for each lane, if that is short."""
    place, axis = op.place, vector_axis(op.place.access.shape)
    if not is_scattered(place) or not place.is_inside or place.access.shape[axis] < 4:
        return None
    indices = place.access.spread(place.indices)
    dims = [d for d, x in enumerate(indices) if x and x.size > 1]
    if len(dims) > 1 or place.access.dims[dims[0]].wraps or not (index := indices[dims[0]]):
        return None
    if index.bounds[1] - index.bounds[0] >= MOST_CASES:
        return None
    is_along = any(dim.strides[axis] for dim in place.access.dims)
    if isinstance(op, nodes.LoadOp):
        is_table = not is_along and place.buffer.size <= _SMALL_TABLE
        return None if is_table and index.bounds[1] - index.bounds[0] >= _FEW_CASES else dims[0]
    is_sum = isinstance(op, nodes.AtomicOp) and op.fn == "add" and op.x.dtype.kind in "iu"
    is_apart = ownership.lanes_differ(place) and not any(place.access.dims[dims[0]].strides)
    is_plain = not op.results and not isinstance(op, nodes.CasOp) and is_along
    return dims[0] if is_plain and (is_apart or is_sum) else None


def _by_cases(rewriter: Rewriter, op: nodes.MemoryOp) -> Values:
    b, old, d, args = rewriter.b, op.place, _short_dimension(op), rewriter.values(op.args)
    indices = old.access.spread(old.indices)
    assert d is not None and (index := indices[d])
    others = rewriter.values(x for k, x in enumerate(indices) if x and k != d)
    found, mask = None, old.mask and rewriter.env[old.mask]
    for case in range(index.bounds[0], index.bounds[1] + 1):
        dims, hit = list(old.access.dims), b.map("eq", rewriter.env[index], case)
        dims[d] = Dim(dims[d].offset + case, dims[d].strides)
        access = dataclasses.replace(old.access, dims=tuple(dims))
        place = b.place(rewriter.buffer(old.buffer), access, others)
        if isinstance(op, nodes.LoadOp):
            found = b.select(hit, b.load(place), found) if found else b.load(place)
        elif op.fn == "add" and op.x.dtype.kind in "iu":
            b.accumulate("add", place, b.select(b.both(hit, mask), args[0], 0))
        else:
            rebuild_at(b, op, args, b.masked(place, b.both(hit, mask)))
    return [b.broadcast(b.select(mask, found, args[0]), op.result.shape)] if found else ()


@compiler_pass
def select_short_axes(kernel: KernelIR) -> KernelIR:
    """Programs may share an output, where a write that adds nothing would still count."""
    ops = (op for op in kernel.ops if isinstance(op, nodes.MemoryOp))
    ops = (op for op in ops if op.place.buffer not in kernel.outputs)
    return replace_ops(kernel, (op for op in ops if _short_dimension(op) is not None), _by_cases)
