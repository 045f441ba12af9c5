"""Grow a region from an anchor, by taking in the neighbours that can be cut along the same axis."""

import collections
import dataclasses
import enum
import itertools
import math
from collections.abc import Container, Sequence
from typing import NamedTuple

from jaxext import _compat
from jaxext._compat import Eqn, core
from jaxext._compiler.costs import choices
from jaxext._compiler.costs.fusions import REDUCTIONS, is_fused, is_identity
from jaxext._compiler.costs.steps import Cost
from jaxext._compiler.cutting.axes import Cut
from jaxext._compiler.ir.nodes import Buffer
from jaxext._compiler.ir.source import SlowPath
from jaxext.fusion._graph import Graph, Reach, is_formula
from jaxext.fusion._pieces import Piece, Pieces

_UPDATES = ("dynamic_update_slice", "scatter", "scatter-add")
#: An array that is built by updates has at most so many parts.
_MOST_PARTS = 64
#: To update one of so few columns takes about as long as to copy them all.
_FEW_PARTS = 16
#: The buffers of a piece, each with the variable that it stands for.
_Edges = Sequence[tuple[Buffer, core.Var]]


class Held(enum.Enum):
    """How the programs of a region hold a value that is not cut along one of its axes."""

    WHOLE = enum.auto()
    SUM = enum.auto()  # It follows a sum over them all, and so is known only after the kernel.
    TABLE = enum.auto()  # They all scatter into it, so it too is known only after the kernel.
    LOCAL = enum.auto()  # It depends on which programs run together, and so cannot leave.


class Member(NamedTuple):
    """`outer` has its cut for each outer level of its region."""

    piece: Piece
    cut: Cut
    cost: Cost
    outer: tuple[Cut, ...] = ()


@dataclasses.dataclass(eq=False)
class Level:
    """One axis of a region's grid: how it holds its values, and how its members take theirs."""

    length: int
    held: dict[core.Var, int | Held] = dataclasses.field(default_factory=dict)
    wanted: dict[core.Var, set[int | None]] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(set)
    )

    def axis(self, x: core.Var) -> int | None:
        """That along which an input or an output is cut."""
        ways = [self.held[x]] if x in self.held else self.wanted[x]
        return min((a for a in ways if isinstance(a, int)), default=None)

    def axes(self, operands: _Edges, results: _Edges) -> list[tuple[Buffer, int]]:
        """Those of a piece's buffers that its neighbours are cut along."""
        found = [(b, a) for b, x in operands if isinstance(a := self.held.get(x), int)]
        return found + [(b, a) for b, x in results for a in self.wanted.get(x, ()) if a is not None]

    def agrees(self, piece: Piece, cut: Cut, results: _Edges) -> bool:
        """Whether the members took these results as the cut gives them, or it gives them whole."""
        ways = ((self.wanted.get(x), _held(piece, cut, buffer)) for buffer, x in results)
        return all(not wanted or now is Held.WHOLE or wanted == {now} for wanted, now in ways)

    def add(self, piece: Piece, cut: Cut, operands: _Edges, results: _Edges) -> None:
        for buffer, x in operands:
            self.wanted[x].add(cut.axes.get(buffer))
        self.held.update((x, _held(piece, cut, buffer)) for buffer, x in results)


@dataclasses.dataclass(eq=False)
class Region:
    """Equations that become one kernel, with a program for each of `length` positions.

    Each of its `inputs` has the axis along which it is cut. One that `is_wide` is a lone program of
    large operations with no loop. It has such programs for each position along its `outer` levels.
    """

    graph: Graph
    anchor: Eqn
    length: int
    members: dict[int, Member]
    held: dict[core.Var, int | Held]
    inputs: dict[core.Var, int | None]
    outputs: list[core.Var]
    is_wide: bool
    outer: Sequence[Level]

    @property
    def repeats(self) -> int:
        return math.prod(level.length for level in self.outer)

    @property
    def has_table(self) -> bool:
        return any(self.held[x] is Held.TABLE for x in self.outputs)

    def is_sum(self, x: core.Var) -> bool:
        return any(held[x] is Held.SUM for held in (self.held, *(x.held for x in self.outer)))

    @property
    def edges(self) -> dict[core.Var, int | None]:
        """Its inputs and outputs, each with the axis along which it is cut."""
        held = ((x, self.held[x]) for x in self.outputs)
        return self.inputs | {x: axis if isinstance(axis, int) else None for x, axis in held}


def size_of(atom: core.Atom) -> int:
    return math.prod(_compat.shape_of(atom)) if _compat.is_plain_array(atom.aval) else 0


def is_small(eqn: Eqn) -> bool:
    return all(size_of(x) <= choices.SMALL for x in (*eqn.invars, *eqn.outvars))


def _held(piece: Piece, cut: Cut, buffer: Buffer) -> int | Held:
    if piece.table:
        return Held.TABLE
    if (axis := cut.axes.get(buffer)) is not None:
        return axis
    if buffer in cut.sums.partial or buffer in cut.sums.deferred:
        return Held.SUM
    return Held.LOCAL if buffer in cut.local else Held.WHOLE


def member_of(
    piece: Piece,
    classes: frozenset[int],
    local: frozenset[Buffer] = frozenset(),
    beside: int = 0,
    outer: Sequence[frozenset[int]] = (),
) -> Member | None:
    """A piece cut along some classes, inside cuts along others, if that suits and is sound."""
    around = frozenset[int]().union(*outer)
    is_apart = sum(map(len, (*outer, classes))) == len(around | classes)
    if not is_apart or (found := piece.cost(classes, around)) is None:
        return None
    length, cost = found
    suits = choices.suits_kernel(cost, length, beside, piece.is_routine)
    if not suits or not (cut := piece.cut(classes, local)):
        return None
    cuts = tuple(filter(None, map(piece.outer_cut, outer)))
    is_plain = not (cut.local or cut.sums.tapes or cut.sums.compensated)
    if outer and not (is_plain and len(cuts) == len(outer)):
        return None
    return Member(piece, cut, cost, cuts)


def start_of(graph: Graph, k: int, piece: Piece) -> core.Var | None:
    """The operand that an equation's table starts as."""
    start = piece.table and piece.table.start
    return start and graph.operands[k][piece.inputs.index(start)]


def _parts(update: Eqn) -> float:
    """How many updates of this size would fill their array."""
    part = update.invars[1 if update.primitive.name == "dynamic_update_slice" else 2]
    return size_of(update.invars[0]) / max(size_of(part), 1)


def _is_being_built(graph: Graph, x: core.Atom) -> bool:
    """Whether an array is a formula, or a few updates that each fill a good part of one."""
    for _ in range(_MOST_PARTS):
        if not isinstance(x, core.Var) or x not in graph.makers:
            break
        eqn = graph.eqns[graph.makers[x]]
        if eqn.primitive.name not in _UPDATES or _parts(eqn) > _MOST_PARTS:
            return is_formula(eqn)
        x = eqn.invars[0]
    return False


def updates_in_place(graph: Graph, eqn: Eqn) -> bool:
    """Whether an equation updates a large array, which a kernel would copy unless it is a table."""
    if eqn.primitive.name not in _UPDATES or not isinstance(x := eqn.invars[0], core.Var):
        return False
    is_column = eqn.primitive.name != "dynamic_update_slice" and size_of(eqn.invars[1]) <= 2
    if size_of(x) <= choices.SMALL or (is_column and _parts(eqn) <= _FEW_PARTS):
        return False
    return not _is_being_built(graph, x)


def is_pass(eqn: Eqn) -> bool:
    """Whether an equation goes once over its arrays, as the steps of a stencil do."""
    return is_fused(eqn) or eqn.primitive.name in REDUCTIONS


class Grower:
    """Grows one region. No path may leave it and come back, or it could not run as one step.

    A lone program takes in only small equations, unless it `is_wide`.
    """

    def __init__(
        self, graph: Graph, pieces: Pieces, barred: Container[int], first: Member, is_wide: bool
    ) -> None:
        self.first, self.is_wide = first, is_wide
        self.graph, self.pieces, self.barred, self.length = graph, pieces, barred, first.cut.length
        self.members: dict[int, Member] = {}
        self.levels = [Level(cut.length) for cut in (*first.outer, first.cut)]
        *self.outer, self.own = self.levels
        self.held = self.own.held
        self.tables: dict[core.Var, str] = {}  # Those that are given or taken, with their `fn`.
        self.pending: collections.OrderedDict[int, None] = collections.OrderedDict()
        self.guesses = False  # Whether to cut along an axis only because it has the right length.
        self.after, self.before = Reach(graph, forwards=True), Reach(graph, forwards=False)
        self.after_checks = Reach(graph, forwards=True)
        self.before_endless = Reach(graph, forwards=False)

    def grow(self, anchor: int) -> Region | None:
        graph, eqns = self.graph, self.graph.eqns
        self._add(anchor, self.first)
        outputs = self._take_in_neighbours()
        if self._leaks(outputs):  # Whatever takes such a value must join, and all that leads there.
            self.guesses = True
            self.pending.update((k, None) for x in outputs for k in graph.users[x])
            if self._leaks(outputs := self._take_in_neighbours()):
                return None
        self._shed(anchor)
        outputs = self._outputs()
        used = (x for k in sorted(self.members) for x in graph.operands[k] if x not in self.held)
        parts = self.members, self.held, {x: self.own.axis(x) for x in used}, outputs
        return Region(graph, eqns[anchor], self.length, *parts, self.is_wide, self.outer)

    def _leaks(self, outputs: Sequence[core.Var]) -> bool:
        return any(self.held[x] is Held.LOCAL for x in outputs)

    def _take_in_neighbours(self) -> list[core.Var]:
        """It returns the outputs. An equation that fails is tried again when a neighbour joins."""
        members = self.members
        while self.pending:
            k, _ = self.pending.popitem(last=False)
            if k not in members and k not in self.barred and not self._makes_cycle(k):
                if (member := self._fit(k)) and not self._overruns(k, member):
                    self._add(k, member)
        return self._outputs()

    def _shed(self, anchor: int) -> None:
        """Give back the last equations whose results a kernel would store for nothing.

        XLA would skip them, or they are copies, which were made for a later region.
        """
        graph, members = self.graph, self.members
        for k in sorted(members.keys() - {anchor}, reverse=True):
            eqn, held = graph.eqns[k], list(map(self.held.get, graph.operands[k]))
            is_skipped = is_identity(eqn) or is_formula(eqn) or graph.fusions.is_sliced(eqn)
            is_spare = (is_skipped and not is_small(eqn)) or graph.is_copy(k)
            if is_spare and members.keys().isdisjoint(graph.children[k]):
                if all(x is None or isinstance(x, int) for x in held):
                    del members[k]
                    for level, x in itertools.product(self.levels, eqn.outvars):
                        level.held.pop(x, None)

    def _outputs(self) -> list[core.Var]:
        graph, members = self.graph, self.members
        made = (x for k in sorted(members) for x in graph.eqns[k].outvars)
        return [x for x in made if x in graph.results or not members.keys() >= {*graph.users[x]}]

    def _edges(self, k: int, piece: Piece) -> tuple[_Edges, _Edges]:
        operands = zip(piece.inputs, self.graph.operands[k], strict=True)
        return [*operands], [*zip(piece.kernel.outputs, self.graph.eqns[k].outvars, strict=False)]

    def _add(self, k: int, member: Member) -> None:
        graph, (piece, cut, _, outer) = self.graph, member
        self.members[k] = member
        self.after.add(k)
        self.before.add(k)
        if piece.has_local_checks(cut):
            self.after_checks.add(k)
        if self._may_not_end(k, piece):
            self.before_endless.add(k)
        for level, each in zip(self.levels, (*outer, cut), strict=True):
            level.add(piece, each, *self._edges(k, piece))
        self.pending.update(dict.fromkeys(graph.parents[k]))
        for x in graph.eqns[k].outvars:
            self.pending.update(dict.fromkeys(graph.users[x]))
        if piece.table:
            for x in filter(None, (start_of(graph, k, piece), *graph.eqns[k].outvars)):
                self.tables[x] = piece.table.fn

    def _makes_cycle(self, k: int) -> bool:
        """Whether a path between an equation and the region runs outside both."""
        parents, children, members = self.graph.parents[k], self.graph.children[k], self.members
        if any(j not in members and j in self.after for j in parents):
            return True
        return any(j not in members and j in self.before for j in children)

    def _fit(self, k: int) -> Member | None:
        """How an equation can join the region, if it can and should."""
        eqn, held = self.graph.eqns[k], list(map(self.held.get, self.graph.operands[k]))
        updates_own = (
            eqn.primitive.name in _UPDATES and isinstance(eqn.invars[0], core.Var) and held[0]
        )
        if self.is_wide and (is_pass(eqn) or updates_own):
            piece = self.pieces[eqn]
            return None if isinstance(piece, SlowPath) else member_of(piece, frozenset())
        if self.length == 1 and not (is_small(eqn) or (is_formula(eqn) and not any(held))):
            return None
        is_late = any(Held.SUM in map(x.held.get, self.graph.operands[k]) for x in self.levels)
        if is_late or isinstance(piece := self.pieces[eqn], SlowPath):
            return None
        if self.length > 1 and piece.scattering and self._may_scatter(k, piece.scattering):
            if member := self._fit_piece(k, piece.scattering):
                return member
        if Held.TABLE in held or not self.tables.keys().isdisjoint(eqn.outvars):
            return None
        if updates_in_place(self.graph, eqn) and eqn.invars[0] not in self.held:
            return None
        return self._fit_piece(k, piece)

    def _may_scatter(self, k: int, piece: Piece) -> bool:
        """A table starts outside the region, or as another that nothing else needs."""
        graph, (result,) = self.graph, self.graph.eqns[k].outvars
        start = start_of(graph, k, piece)

        def passes_on(x: core.Var) -> bool:
            is_same = piece.table is not None and self.tables.get(x) == piece.table.fn
            return is_same and len(graph.users[x]) == 1 and x not in graph.results

        if any(self.held.get(x) is Held.TABLE and x is not start for x in graph.operands[k]):
            return False
        if start in self.held and not (start and passes_on(start)):
            return False
        return not self.own.wanted.get(result) or passes_on(result)

    def _fit_piece(self, k: int, piece: Piece) -> Member | None:
        eqn, held = self.graph.eqns[k], list(map(self.held.get, self.graph.operands[k]))
        inputs, outputs = self._edges(k, piece)
        *around, axes = (level.axes(inputs, outputs) for level in self.levels)
        if self.guesses and not axes and any(held):
            shapes = ((b, a, n) for b, _ in outputs for a, n in enumerate(b.shape))
            axes = [(b, a) for b, a, n in shapes if n == self.length][:1]
        local = frozenset([b for b, x in inputs if self.held.get(x) is Held.LOCAL])
        is_free = is_formula(eqn) or k in self.graph.foldable
        if not (axes or is_free or ((self.length == 1 or local) and is_small(eqn))):
            return None
        *outer, classes = (
            frozenset([piece.axes.labels[b][a] for b, a in x]) for x in (*around, axes)
        )
        member = member_of(piece, classes, local, self.first.cost.widest, outer)
        if member is None or piece.table:
            return member
        cuts = zip(self.levels, (*member.outer, member.cut), strict=True)
        return member if all(level.agrees(piece, cut, outputs) for level, cut in cuts) else None

    def _may_not_end(self, k: int, piece: Piece) -> bool:
        # A backward pass, which takes the local steps of its forward pass, only retraces them.
        return not piece.ends_soon and Held.LOCAL not in map(self.held.get, self.graph.operands[k])

    def _overruns(self, k: int, member: Member) -> bool:
        """Whether a loop that may not end would follow a check that only some programs fail."""
        if member.piece.has_local_checks(member.cut) and k in self.before_endless:
            return True
        return self._may_not_end(k, member.piece) and k in self.after_checks
