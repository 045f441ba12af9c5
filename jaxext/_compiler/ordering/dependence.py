"""Find the grid axes along which a program may depend on another, from the form of the indices.

Two accesses of a buffer conflict if one of them writes, and they are not both atomic. An axis is
safe if the coordinates of each cell that they can share determine the program's id along it.
"""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterator, Sequence

from jaxext._compiler.analysis import ownership
from jaxext._compiler.analysis.liveness import live_set, waits
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.bounds import affine_of
from jaxext._compiler.ir.nodes import Buffer, KernelIR, Place, Value
from jaxext._compiler.ir.types import I32, I64
from jaxext._compiler.passes.quotients import divisor
from jaxext.primitives._access import Access

_MOST_PAIRED = 64


def is_atomic(op: nodes.MemoryOp) -> bool:
    if isinstance(op, nodes.LoadOp):
        return bool(dict(op.hints).get("volatile"))
    return isinstance(op, nodes.AtomicOp | nodes.CasOp)


def conflict(a: nodes.MemoryOp, b: nodes.MemoryOp) -> bool:
    """Whether two programs that make these accesses of one cell must keep the grid's order."""
    both_read = isinstance(a, nodes.LoadOp) and isinstance(b, nodes.LoadOp)
    return not both_read and not (is_atomic(a) and is_atomic(b))


class _Ids:
    """Decides which program ids the coordinates of a cell determine."""

    def __init__(self, kernel: KernelIR, traced: Collection[int]) -> None:
        self.ids = kernel.body.params
        self.traced = {self.ids[axis] for axis in traced}
        divisions = (
            op for op in kernel.ops if isinstance(op, nodes.MapOp) and op.fn in ("div", "rem")
        )
        self.scalars = [op.result for op in divisions if op.result.affine]
        self._digits = functools.cache(self._find_digits)
        self._stand_ins: dict[Value, Value] = {}
        for op in kernel.ops if traced else ():
            if isinstance(op, nodes.MapOp | nodes.ViewOp) and op.result.dtype in (I32, I64):
                self._follow(op)

    def _follow(self, op: nodes.MapOp | nodes.ViewOp) -> None:
        """Give a formula to an index such as `128 * id`, where the grid's size is traced.

        Such an id has no useful bound, so the product might overflow. But the index grows with the
        id, and would do so only in a grid that goes on far past the end of any array.
        """
        args = tuple(self._stand_ins.get(x, x) for x in op.args)
        if isinstance(op, nodes.MapOp):
            affine = affine_of(dataclasses.replace(op, args=args))
        else:
            affine = affine_of(dataclasses.replace(op, x=args[0]))
        if affine is None or self.traced.isdisjoint(x for x, _ in affine.symbols):
            return
        others = tuple(term for term in affine.symbols if term[0] not in self.traced)
        first_program = dataclasses.replace(affine, symbols=others).bounds(op.result.shape)
        grows = all(0 < c <= 2**20 for x, c in affine.symbols if x in self.traced)
        if grows and first_program[0] >= 0 and first_program[1] < 2**30:
            self._stand_ins[op.result] = stand_in = Value(*op.result.type)
            stand_in.affine = affine

    def place(self, place: Place) -> Place:
        indices = place.access.spread(place.indices)
        dims = tuple(
            dataclasses.replace(dim, wraps=False) if index in self._stand_ins else dim
            for dim, index in zip(place.access.dims, indices, strict=True)
        )
        indices = tuple(self._stand_ins.get(x, x) for x in place.indices)
        return Place(place.buffer, Access(place.access.shape, dims), indices, place.mask)

    def _find_digits(self, x: Value) -> list[tuple[Value, Value]]:
        """The pairs `x // n` and `x % n` that the kernel computes."""
        rests = [(n, rest) for rest in self.scalars if (n := divisor(rest, "rem", x))]
        return [(q, rest) for n, rest in rests for q in self.scalars if divisor(q, "div", x) == n]

    def _determine(self, places: Sequence[Place], x: Value) -> bool:
        return ownership.told([x], places)[0] or any(
            self._determine(places, quotient) and self._determine(places, rest)
            for quotient, rest in self._digits(x)
        )

    def hidden(self, axes: Collection[int], places: Sequence[Place]) -> set[int]:
        """Those of the axes whose id a cell of these places does not determine."""
        return {axis for axis in axes if not self._determine(places, self.ids[axis])}


def dependent_axes(
    kernel: KernelIR, buffer: Buffer, axes: Collection[int], traced: Collection[int] = ()
) -> set[int]:
    """Those of `axes` along which accesses of a buffer may conflict.

    `traced` are the axes whose size is known only at run time.
    """
    ops = [op for op, _ in kernel.uses[buffer]]
    if all(map(is_atomic, ops)) or all(isinstance(op, nodes.LoadOp) for op in ops):
        return set()
    if not (axes := ownership.shared_axes(kernel, buffer).intersection(axes)):
        return set()
    ids = _Ids(kernel, traced)
    places = {op: ids.place(op.place) for op in ops}
    axes = ids.hidden(axes, list(places.values()))
    if len(ops) > _MOST_PAIRED:
        return axes
    found: set[int] = set()
    for a, b in itertools.combinations_with_replacement(ops, 2):
        if found != axes and conflict(a, b) and not ownership.apart(a.place, b.place):
            found |= ids.hidden(axes - found, [places[a], places[b]])
    return found


def stores_one_constant(kernel: KernelIR, buffer: Buffer) -> bool:
    """Whether programs only mark cells of a buffer with one number, which any order does alike."""
    ops = (op for op, _ in kernel.uses[buffer])
    numbers = [op.x.number if isinstance(op, nodes.StoreOp) else None for op in ops]
    patterns = {None if number is None else number.tobytes() for number in numbers}
    return len(patterns) == 1 and None not in patterns


def claimed_axes(kernel: KernelIR, buffer: Buffer) -> set[int]:
    """If programs only store to cells that atomics hand out, the axes that those atomics span.

    That is how a counter gives each program a slot, and how `atomic_cas` elects one writer.
    """
    axes, claims = set(range(len(kernel.grid))), ("add", "xchg")
    for op, parents in kernel.uses[buffer]:
        if not isinstance(op, nodes.StoreOp):
            return set()
        sources = live_set(kernel, [*op.place.operands, *parents], effects=False)
        atomics = (
            x for x in sources if isinstance(x, nodes.AtomicOp | nodes.CasOp) and x.fn in claims
        )
        counters = [x.place.buffer for x in atomics if not sources.isdisjoint(x.results)]
        axes &= ownership.ordered_axes(kernel, [b for b in counters if b in kernel.outputs])
    return axes


def stores_in_one_step(kernel: KernelIR, buffer: Buffer) -> bool:
    """Whether one operation, run once, makes all of a program's stores to any cell."""
    uses = kernel.uses[buffer]
    pairs = itertools.combinations((op.place for op, _ in uses), 2)
    in_loop = any(nodes.loops_among(parents) for _, parents in uses)
    return len(uses) <= _MOST_PAIRED and not in_loop and all(ownership.apart(*x) for x in pairs)


def _critical_sections(kernel: KernelIR) -> Iterator[range]:
    """The positions in the text between a wait on a buffer and the next write to it."""
    position = {op: k for k, op in enumerate(kernel.ops)}
    for loop in waits(kernel):
        for lock in loop.touches:
            writes = (use for use in kernel.uses[lock] if not isinstance(use.op, nodes.LoadOp))
            later = (op for op, up in writes if position[op] > position[loop] and loop not in up)
            if (release := next(later, None)) and is_atomic(release):
                yield range(position[loop], position[release])


def is_locked(kernel: KernelIR, buffer: Buffer) -> bool:
    """Whether a program takes a lock before each access of a buffer, and releases it after."""
    sections, ops = list(_critical_sections(kernel)), {op for op, _ in kernel.uses[buffer]}
    positions = (k for k, op in enumerate(kernel.ops) if op in ops)
    return all(any(k in section for section in sections) for k in positions)
