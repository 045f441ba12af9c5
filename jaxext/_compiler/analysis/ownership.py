"""Prove from affine indices which programs and lanes can touch the same cell."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jaxext._compiler.ir.affine import Form
from jaxext._compiler.ir.nodes import Buffer, Kernel, Op, Place, Value
from jaxext._compiler.ir.values import scalar_of
from jaxext.primitives.access import Access

_MOST_STORES = 64


class Sum(NamedTuple):
    """A coordinate. Its terms map a symbol or a lanes' axis to a coefficient and a range."""

    const: int
    terms: dict[Any, tuple[int, int, int]]


def mask_limits(
    mask: Value | None, through: Sequence[Access] = ()
) -> Iterator[tuple[Form, int] | None]:
    """A mask as a conjunction of `form < limit`, with `None` for each part of another kind."""
    if mask is None:
        return
    if view := mask.made_by("view"):
        yield from mask_limits(view.args[0], [view.attrs["access"], *through])
    elif both := mask.made_by("map", "and"):
        for arg in both.args:
            yield from mask_limits(arg, through)
    elif (less := mask.made_by("map", "lt")) and (form := less.args[0].form):
        for access in through:
            form = form.seen_through(access)
        limit = scalar_of(less.args[1])
        yield None if limit is None else (form, int(limit))
    else:
        yield None


def _lane_limit(limit: tuple[Form, int] | None) -> tuple[int, int] | None:
    """The axis and the count of live lanes, if a limit cuts off the end of one axis."""
    if limit and not limit[0].symbols and len(limit[0].strides) == 1:
        ((axis, stride),) = limit[0].strides
        if stride > 0:
            return axis, -((limit[0].const - limit[1]) // stride)
    return None


def _extents(place: Place) -> list[int]:
    extents = list(place.access.shape)
    for axis, count in filter(None, map(_lane_limit, mask_limits(place.mask))):
        extents[axis] = max(min(extents[axis], count), 1)
    return extents


def forms(place: Place) -> list[Form | None]:
    """The coordinate along each dimension, where it is affine."""
    result = []
    for dim, index in zip(place.access.dims, place.access.spread(place.indices)):
        form = Form() if index is None else None if dim.wraps else index.form
        result.append(form and form + Form(dim.offset, (), tuple(enumerate(dim.strides))))
    return result


def sums(place: Place) -> list[Sum | None]:
    extents, result = _extents(place), []
    for form in forms(place):
        terms: dict[Any, Any] = {}
        if form:
            terms = {value: (c, *value.bounds) for value, c in form.symbols}
            terms |= {axis: (stride, 0, extents[axis] - 1) for axis, stride in form.strides}
        result.append(form and Sum(form.const, terms))
    return result


def _tells(key: Any, coordinates: Sequence[Sum | None]) -> bool:
    """Whether a coordinate that is any of these sums shows the value of `key`.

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


def _told(key: Any, places: Sequence[Place]) -> bool:
    return any(_tells(key, coordinates) for coordinates in zip(*map(sums, places)))


def owned_axes(kernel: Kernel, buffer: Buffer) -> set[int]:
    """The grid axes along which different programs never touch the same cell of a buffer."""
    places = [op.place for op, _ in kernel.uses[buffer]]
    return {
        axis
        for axis, (n, id_) in enumerate(zip(kernel.grid, kernel.body.params))
        if n <= 1 or not places or _told(id_, places)
    }


def shared_axes(kernel: Kernel, buffer: Buffer) -> set[int]:
    return set(range(len(kernel.grid))) - owned_axes(kernel, buffer)


def is_owned(kernel: Kernel, buffer: Buffer) -> bool:
    return buffer not in kernel.outputs or len(owned_axes(kernel, buffer)) == len(kernel.grid)


def lanes_differ(place: Place) -> bool:
    """Whether no two live lanes share a cell."""
    coordinates = [
        s and Sum(s.const, {k: term for k, term in s.terms.items() if isinstance(k, int)})
        for s in sums(place)
    ]
    return all(
        n <= 1 or any(_tells(axis, [s]) for s in coordinates)
        for axis, n in enumerate(_extents(place))
    )


def _counters(kernel: Kernel, buffer: Buffer, parents: Sequence[Op]) -> list[Value]:
    """The ids and iteration numbers that tell apart the runs of an operation on one buffer."""
    ids = [] if buffer not in kernel.inputs + kernel.outputs else list(kernel.body.params)
    loops = [op.blocks[0].params[0] for op in parents[buffer.level :] if op.kind == "loop"]
    return [x for x in ids + loops if x.bounds[1] > 0]


def touches_once(kernel: Kernel, op: Op, parents: Sequence[Op]) -> bool:
    """Whether an operation, over all programs and iterations, touches no cell twice."""
    counters = _counters(kernel, op.place.buffer, parents)
    return lanes_differ(op.place) and all(_told(x, [op.place]) for x in counters)


def apart(a: Place, b: Place) -> bool:
    """Whether two places of one buffer share no cell, whichever programs they belong to."""
    for x, y in zip(a.access.dims, b.access.dims):
        first, second = x.reach(a.access.shape), y.reach(b.access.shape)
        if first and second and not (x.wraps or y.wraps):
            if first[1] < second[0] or second[1] < first[0]:
                return True
    return False


def _covered(kernel: Kernel, op: Op, parents: Sequence[Op]) -> list[tuple[int, int]] | None:
    """The box in which an operation, over all programs and iterations, touches every cell."""
    place = op.place
    fixed = lambda parent: parent.kind == "loop" and scalar_of(parent.args[0]) is not None
    if not all(fixed(p) and not p.attrs["conditional"] for p in parents[place.buffer.level :]):
        return None
    edges = list(zip(forms(place), place.buffer.shape))
    for limit in mask_limits(place.mask):
        if cut := _lane_limit(limit):
            harmless = cut[1] > 0
        else:
            harmless = limit and any(form == limit[0] and n <= limit[1] for form, n in edges)
        if not harmless:
            return None
    free: set[Any] = {*_counters(kernel, place.buffer, parents), *range(len(place.access.shape))}
    box = []
    for coordinate, size in zip(sums(place), place.buffer.shape):
        if not coordinate or not free.issuperset(coordinate.terms):
            return None
        free -= set(coordinate.terms)
        start, length = coordinate.const, 1
        for c, low, high in sorted(coordinate.terms.values(), key=lambda term: abs(term[0])):
            if abs(c) > length:
                return None
            start, length = start + min(c * low, c * high), length + abs(c) * (high - low)
        box.append((max(start, 0), max(min(start + length, size), start, 0)))
    return box


def is_overwritten(kernel: Kernel, buffer: Buffer) -> bool:
    """Whether a buffer's first contents never show, as stores come first and cover it."""
    uses = kernel.uses[buffer]
    stores = list(itertools.takewhile(lambda use: use[0].kind == "store", uses))
    rest, loop_of = uses[len(stores) :], lambda parents: parents[buffer.level :][:1]
    shared = {loop_of(parents) for _, parents in stores} - {()}
    if rest and (buffer in kernel.outputs or any(loop_of(p) in shared for _, p in rest)):
        return False
    boxes: list[list[tuple[int, int]]] = []
    for box in (_covered(kernel, *use) for use in stores[:_MOST_STORES]):
        disjoint = lambda a, b: any(x[1] <= y[0] or y[1] <= x[0] for x, y in zip(a, b))
        if box is not None and all(disjoint(box, other) for other in boxes):
            boxes.append(box)
    return sum(math.prod(high - low for low, high in box) for box in boxes) == buffer.size


def accumulation(kernel: Kernel, buffer: Buffer) -> str | None:
    """The one commutative atomic that is all that happens to a buffer, if there is one."""
    ops = [op for op, _ in kernel.uses[buffer]]
    fns = {op.attrs["fn"] if op.kind == "atomic" and not op.results else "xchg" for op in ops}
    return fns.pop() if len(fns) == 1 and "xchg" not in fns else None


def ordered_axes(kernel: Kernel, buffers: Sequence[Buffer] | None = None) -> set[int]:
    """The grid axes along which the order of programs can show, by way of atomics."""
    axes: set[int] = set()
    for buffer in kernel.outputs if buffers is None else buffers:
        atomics = any(op.kind in ("atomic", "cas") for op, _ in kernel.uses[buffer])
        if atomics and not accumulation(kernel, buffer):
            axes |= shared_axes(kernel, buffer)
    return axes
