"""Prove from affine indices which programs and lanes can touch the same cell.

The proofs ask whether a cell's coordinates determine a variable, such as a program's id. If they
do, two programs that differ in that id cannot touch the same cell.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.nodes import Affine, Buffer, KernelIR, Place, Use, Value
from jaxext.primitives._access import Access

_MOST_STORES = 64
_MOST_CONJUNCTS = 64

#: A symbol, or an axis of the lanes.
Variable = Value | int


class Term(NamedTuple):
    """A multiple of a variable that lies between `low` and `high`."""

    coefficient: int
    low: int
    high: int


class Coordinate(NamedTuple):
    const: int
    terms: dict[Variable, Term]


class Limit(NamedTuple):
    """The test `affine < bound`."""

    affine: Affine
    bound: int


def mask_limits(mask: Value | None) -> Iterator[Limit | None]:
    """A mask as a conjunction of limits, with `None` for each part of another kind."""
    pending: list[tuple[Value, tuple[Access, ...]]] = [(mask, ())] if mask else []
    for _ in range(_MOST_CONJUNCTS):  # What is left of a longer mask counts as unknown.
        if not pending:
            return
        x, through = pending.pop()
        if isinstance(x.op, nodes.ViewOp):
            pending.append((x.op.x, (x.op.access, *through)))
        elif both := x.args_of("and"):
            pending += [(arg, through) for arg in both]
        elif (less := x.args_of("lt")) and (affine := less[0].affine):
            for access in through:
                affine = affine.seen_through(access)
            bound = less[1].number
            yield None if bound is None else Limit(affine, bound.item())
        else:
            yield None
    if pending:
        yield None


def _lane_limit(limit: Limit | None) -> tuple[int, int] | None:
    """The axis and the count of live lanes, if a limit cuts off the end of one axis."""
    if limit and not limit.affine.symbols and len(limit.affine.strides) == 1:
        ((axis, stride),) = limit.affine.strides
        if stride > 0:
            return axis, -((limit.affine.const - limit.bound) // stride)
    return None


def _extents(place: Place) -> list[int]:
    extents = list(place.access.shape)
    for axis, count in filter(None, map(_lane_limit, mask_limits(place.mask))):
        extents[axis] = max(min(extents[axis], count), 1)
    return extents


def affines(place: Place) -> list[Affine | None]:
    """The coordinate along each dimension, where it is affine."""
    result = []
    for dim, index in zip(place.access.dims, place.access.spread(place.indices), strict=True):
        affine = Affine()
        if index is not None:
            affine = None if dim.wraps else index.affine
        result.append(affine and affine + Affine.along(dim.offset, dim.strides))
    return result


def _coordinates(place: Place) -> list[Coordinate | None]:
    extents, result = _extents(place), []
    for affine in affines(place):
        terms: dict[Variable, Term] = {}
        if affine:
            terms.update((value, Term(c, *value.bounds)) for value, c in affine.symbols)
            terms.update((a, Term(stride, 0, extents[a] - 1)) for a, stride in affine.strides)
        result.append(affine and Coordinate(affine.const, terms))
    return result


def _tells(key: Variable, coordinates: Sequence[Coordinate | None]) -> bool:
    """Whether a coordinate that is any of these sums determines the value of `key`.

    The smaller terms must span less than one step of `key`, and the greater terms must be
    multiples of a modulus that holds its whole range.
    """
    known = [s for s in coordinates if s and key in s.terms]
    if len(known) < len(coordinates) or len({s.terms[key] for s in known}) != 1:
        return False
    coefficient, first, last = known[0].terms[key]
    step, modulus, lows, highs = abs(coefficient), 0, [], []
    for const, terms in known:
        others = [term for k, term in terms.items() if k != key]
        modulus = math.gcd(modulus, *(c for c, _, _ in others if abs(c) > step))
        ends = [(c * low, c * high) for c, low, high in others if abs(c) <= step]
        lows.append(const + sum(map(min, ends)))
        highs.append(const + sum(map(max, ends)))
    span = max(highs) - min(lows)
    return span < step and (not modulus or step * (last - first) + span < modulus)


def told(keys: Sequence[Value], places: Sequence[Place]) -> list[bool]:
    """For each key, whether a cell that any of these places touches determines its value."""
    dimensions = list(zip(*map(_coordinates, places), strict=True)) if keys else []
    return [any(_tells(key, coordinates) for coordinates in dimensions) for key in keys]


def owned_axes(kernel: KernelIR, buffer: Buffer) -> set[int]:
    """The grid axes along which different programs never touch the same cell of a buffer."""
    if buffer not in kernel.owned:
        places = [op.place for op, _ in kernel.uses[buffer]]
        shown = told(kernel.body.params, places)
        axes = (a for a, n in enumerate(kernel.grid) if n <= 1 or not places or shown[a])
        kernel.owned[buffer] = frozenset(axes)
    return set(kernel.owned[buffer])


def dimension_in_blocks(kernel: KernelIR, buffer: Buffer, axis: int) -> int | None:
    """A dimension of equal blocks, of which program `i` along an axis touches only block `i`."""
    key, places = kernel.body.params[axis], [op.place for op, _ in kernel.uses[buffer]]

    def stays(coordinate: Coordinate | None, block: int) -> bool:
        if not coordinate or key not in coordinate.terms:
            return False
        ends = [(c * low, c * high) for k, (c, low, high) in coordinate.terms.items() if k != key]
        low, high = (coordinate.const + sum(map(end, ends)) for end in (min, max))
        return coordinate.terms[key].coefficient == block and low >= 0 and high < block

    for dim, coordinates in enumerate(zip(*map(_coordinates, places), strict=True)):
        block, rest = divmod(buffer.shape[dim], kernel.grid[axis])
        if not rest and all(stays(coordinate, block) for coordinate in coordinates):
            return dim
    return None


def shared_axes(kernel: KernelIR, buffer: Buffer) -> set[int]:
    return set(range(len(kernel.grid))) - owned_axes(kernel, buffer)


def is_owned(kernel: KernelIR, buffer: Buffer) -> bool:
    return buffer not in kernel.outputs or not shared_axes(kernel, buffer)


def along_lanes(x: Value, depth: int = 4) -> Affine | None:
    """How an index changes from lane to lane. That is known of `start + arange(n)` too."""
    if x.affine or x.size == 1:
        return Affine(0, (), x.affine.strides if x.affine else ())
    if depth and isinstance(x.op, nodes.ViewOp) and (source := along_lanes(x.op.x, depth - 1)):
        return source.seen_through(x.op.access)
    terms = [along_lanes(y, depth - 1) for y in x.args_of("add")] if depth else []
    return terms[0] + terms[1] if terms and terms[0] and terms[1] else None


def lanes_differ(place: Place) -> bool:
    """Whether no two live lanes share a cell."""
    access = place.access
    if access.size <= 1:
        return True
    extents, coordinates = _extents(place), []
    indices = access.spread(place.indices)
    for dim, index, size in zip(access.dims, indices, place.buffer.shape, strict=True):
        if own := along_lanes(index) if index else Affine():
            strides = (own + Affine.along(0, dim.strides)).strides
            span = sum(abs(stride) * (extents[a] - 1) for a, stride in strides)
            # Lanes meet again if some count from the end, or if they overflow.
            if span < size or not index or (index.affine and not dim.wraps):
                terms: dict[Variable, Term] = {a: Term(c, 0, extents[a] - 1) for a, c in strides}
                coordinates.append(Coordinate(0, terms))
    axes = (axis for axis, n in enumerate(extents) if n > 1)
    return all(any(_tells(axis, [x]) for x in coordinates) for axis in axes)


def is_exclusive(kernel: KernelIR, place: Place) -> bool:
    """Whether each cell of a place is touched by one lane of one program, and by no other."""
    return lanes_differ(place) and is_owned(kernel, place.buffer)


def _counters(kernel: KernelIR, buffer: Buffer, parents: Sequence[nodes.ControlOp]) -> list[Value]:
    """The ids and iteration numbers that tell apart the runs of an operation on one buffer."""
    ids = list(kernel.body.params) if buffer in kernel.arguments else []
    loops = [loop.counter for loop in nodes.loops_among(parents[buffer.level :])]
    return [x for x in ids + loops if x.bounds[1] > 0]


def touches_once(kernel: KernelIR, use: Use) -> bool:
    """Whether an operation, over all programs and iterations, touches no cell twice."""
    place = use.op.place
    return lanes_differ(place) and all(told(_counters(kernel, place.buffer, use.parents), [place]))


def apart(a: Place, b: Place) -> bool:
    """Whether two places of one buffer share no cell, whichever programs they belong to."""
    for x, y in zip(a.access.dims, b.access.dims, strict=True):
        first, second = x.reach(a.access.shape), y.reach(b.access.shape)
        if first and second and not (x.wraps or y.wraps):
            if first[1] < second[0] or second[1] < first[0]:
                return True
    return False


def _covered(kernel: KernelIR, use: Use) -> list[range] | None:
    """The box in which an operation, over all programs and iterations, touches every cell."""
    place, parents = use.op.place, use.parents
    if not all(isinstance(p, nodes.LoopOp) and p.is_fixed for p in parents[place.buffer.level :]):
        return None
    edges = list(zip(affines(place), place.buffer.shape, strict=True))
    for limit in mask_limits(place.mask):
        if lanes := _lane_limit(limit):
            harmless = lanes[1] > 0
        else:
            harmless = limit and any(x == limit.affine and n <= limit.bound for x, n in edges)
        if not harmless:
            return None
    free = {*_counters(kernel, place.buffer, parents), *range(len(place.access.shape))}
    box = []
    for coordinate, size in zip(_coordinates(place), place.buffer.shape, strict=True):
        if not coordinate or not free.issuperset(coordinate.terms):
            return None
        free -= set(coordinate.terms)
        start, length = coordinate.const, 1
        for c, low, high in sorted(coordinate.terms.values(), key=lambda t: abs(t.coefficient)):
            if abs(c) > length:
                return None
            start, length = start + min(c * low, c * high), length + abs(c) * (high - low)
        box.append(range(max(start, 0), max(min(start + length, size), start, 0)))
    return box


def _disjoint(a: Sequence[range], b: Sequence[range]) -> bool:
    return any(x.stop <= y.start or y.stop <= x.start for x, y in zip(a, b, strict=True))


def is_overwritten(kernel: KernelIR, buffer: Buffer) -> bool:
    """Whether nothing can read a buffer's first contents, as stores come first and cover it."""
    uses = kernel.uses[buffer]
    stores = list(itertools.takewhile(lambda use: isinstance(use.op, nodes.StoreOp), uses))
    if rest := uses[len(stores) :]:
        # Another program, or a loop around both, could run a later access before the last store.
        around_stores = {parent for _, up in stores for parent in up[buffer.level :][:1]}
        around_rest = {parent for _, up in rest for parent in up[buffer.level :][:1]}
        if not is_owned(kernel, buffer) or around_stores & around_rest:
            return False
    boxes: list[list[range]] = []
    for box in (_covered(kernel, use) for use in stores[:_MOST_STORES]):
        if box is not None and all(_disjoint(box, other) for other in boxes):
            boxes.append(box)
    return sum(math.prod(map(len, box)) for box in boxes) == buffer.size


def accumulation(kernel: KernelIR, buffer: Buffer) -> str | None:
    """The one commutative atomic that is all that happens to a buffer, if there is one."""
    ops = [op for op, _ in kernel.uses[buffer]]
    fns = {op.fn if isinstance(op, nodes.AtomicOp) and not op.results else "xchg" for op in ops}
    return fns.pop() if len(fns) == 1 and "xchg" not in fns else None


def ordered_axes(kernel: KernelIR, buffers: Sequence[Buffer] | None = None) -> set[int]:
    """The grid axes along which atomics make the result depend on the order of programs."""
    axes: set[int] = set()
    for buffer in kernel.outputs if buffers is None else buffers:
        atomics = any(isinstance(op, nodes.AtomicOp | nodes.CasOp) for op, _ in kernel.uses[buffer])
        if atomics and not accumulation(kernel, buffer):
            axes |= shared_axes(kernel, buffer)
    return axes
