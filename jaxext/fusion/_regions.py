"""Choose the regions of a jaxpr that are worth compiling, and the axis along which each is cut.

A region starts at an anchor: a loop, or else the equation that XLA should take longest for. It then
takes in the neighbours that can be cut along the same axis. `costs/choices.py` says whether it
becomes a kernel.
"""

import collections
import dataclasses
import enum
import math
from collections.abc import Collection, Container, Sequence
from typing import NamedTuple

from jaxext import _compat
from jaxext._compat import Eqn, Jaxpr, core
from jaxext._compiler.costs import choices, rates
from jaxext._compiler.costs.choices import Choice
from jaxext._compiler.costs.steps import Cost, Edge, dominant_lengths, region_load
from jaxext._compiler.costs.xla import xla_load
from jaxext._compiler.cutting.axes import Cut
from jaxext._compiler.frontend import keys
from jaxext._compiler.ir.manager import is_strict, paused_collection
from jaxext._compiler.ir.nodes import Buffer
from jaxext._compiler.ir.source import UNKNOWN_LINE, SlowPath, source_line
from jaxext._compiler.machine import Machine
from jaxext._jaxprs.calls import inlined_size
from jaxext._jaxprs.flat import Flat
from jaxext.fusion._graph import Graph, Reach, inlined, is_formula
from jaxext.fusion._pieces import Piece, Pieces, for_libraries, has_loop, is_heavy, notable

#: XLA keeps longer code. It counts calls, and each copy that inlining would make of their bodies.
MAX_EQUATIONS = 200_000
#: A nest has at least so many equations once inlined, and so many copies of the average one.
_LEAST_NEST, _SHARING = 512, 16
#: How many regions may try to take in one equation, so that planning stays linear.
_MOST_ATTEMPTS = 16
#: How often a region may be copied, so that its values are made again where they are needed.
_MOST_COPIES = 4
#: How many cuts of an anchor are grown to regions and compared.
_MOST_OPTIONS = 3
_BATCH_ADVICE = "Independent runs belong in one `vmap`."
_UPDATES = ("dynamic_update_slice", "scatter", "scatter-add")
_REDUCTIONS = ("argmax", "argmin", "dot_general", "reduce_max", "reduce_min", "reduce_sum")


class Held(enum.Enum):
    """How the programs of a region hold a value that is not cut along one of its axes."""

    WHOLE = enum.auto()
    SUM = enum.auto()  # It follows a sum over them all, and so is known only after the kernel.
    LOCAL = enum.auto()  # It depends on which programs run together, and so cannot leave.


class Member(NamedTuple):
    piece: Piece
    cut: Cut
    cost: Cost


@dataclasses.dataclass(eq=False)
class Region:
    """Equations that become one kernel, with a program for each of `length` positions.

    Each of its `inputs` has the axis along which it is cut.
    """

    graph: Graph
    anchor: Eqn
    length: int
    members: dict[int, Member]
    held: dict[core.Var, int | Held]
    inputs: dict[core.Var, int | None]
    outputs: list[core.Var]


@dataclasses.dataclass(eq=False)
class RegionPlan:
    """The regions of a jaxpr.

    Attributes:
        refusals: Why loops stay with XLA, or in one program.
        choices: Each with the equation that it is about.
    """

    graph: Graph
    regions: list[Region]
    refusals: list[SlowPath]
    choices: Sequence[tuple[Eqn, Choice]] = ()

    @property
    def left(self) -> list[Eqn]:
        """The equations that are in no region."""
        taken = {k for region in self.regions for k in region.members}
        return [eqn for k, eqn in enumerate(self.graph.eqns) if k not in taken]

    @property
    def is_complete(self) -> bool:
        """Whether little is left for XLA."""
        is_cut = any(region.length > 1 for region in self.regions)
        return is_cut and not any(has_loop(eqn) or is_heavy(eqn) for eqn in self.left)


def _size(atom: core.Atom) -> int:
    return math.prod(_compat.shape_of(atom)) if _compat.is_plain_array(atom.aval) else 0


def _is_large_reduction(eqn: Eqn) -> bool:
    return eqn.primitive.name in _REDUCTIONS and max(map(_size, eqn.invars)) >= choices.LARGE


@_compat.weakref_lru_cache
def _stays_whole(jaxpr: Jaxpr) -> bool:
    """Whether a function is a nest of shared calls with no anchor. JAX lowers each call once."""
    if (size := inlined_size(jaxpr)) < _LEAST_NEST:
        return False
    eqns = list(_compat.equations(jaxpr))
    return size >= _SHARING * len(eqns) and not any(
        notable(eqn) or is_heavy(eqn) or _is_large_reduction(eqn) for eqn in eqns
    )


def _is_small(eqn: Eqn) -> bool:
    return all(_size(x) <= choices.SMALL for x in (*eqn.invars, *eqn.outvars))


def _held(cut: Cut, buffer: Buffer) -> int | Held:
    if (axis := cut.axes.get(buffer)) is not None:
        return axis
    if buffer in cut.sums.partial or buffer in cut.sums.deferred:
        return Held.SUM
    return Held.LOCAL if buffer in cut.local else Held.WHOLE


def _member(
    piece: Piece, classes: frozenset[int], local: frozenset[Buffer] = frozenset()
) -> Member | None:
    """A piece cut along some classes, if that suits a kernel and is sound."""
    if (found := piece.cost(classes)) is None:
        return None
    length, cost = found
    if not choices.suits_kernel(cost, length) or not (cut := piece.cut(classes, local)):
        return None
    return Member(piece, cut, cost)


class _Grower:
    """Grows one region. No path may leave it and come back, or it could not run as one step."""

    def __init__(self, graph: Graph, pieces: Pieces, barred: Container[int], length: int) -> None:
        self.graph, self.pieces, self.barred, self.length = graph, pieces, barred, length
        self.members: dict[int, Member] = {}
        self.held: dict[core.Var, int | Held] = {}
        self.wanted: dict[core.Var, set[int | None]] = collections.defaultdict(set)
        self.pending: collections.OrderedDict[int, None] = collections.OrderedDict()
        self.guesses = False  # Whether to cut along an axis only because it has the right length.
        self.after, self.before = Reach(graph, forwards=True), Reach(graph, forwards=False)
        self.after_checks = Reach(graph, forwards=True)
        self.before_endless = Reach(graph, forwards=False)

    def grow(self, anchor: int, member: Member) -> Region | None:
        graph, eqns = self.graph, self.graph.eqns
        self._add(anchor, member)
        outputs = self._take_in_neighbours()
        if self._leaks(outputs):  # Whatever takes such a value must join, and all that leads there.
            self.guesses = True
            self.pending.update((k, None) for x in outputs for k in graph.users[x])
            if self._leaks(outputs := self._take_in_neighbours()):
                return None
        used = (x for k in sorted(self.members) for x in graph.operands[k] if x not in self.held)
        inputs = {x: min((a for a in self.wanted[x] if a is not None), default=None) for x in used}
        return Region(graph, eqns[anchor], self.length, self.members, self.held, inputs, outputs)

    def _leaks(self, outputs: Sequence[core.Var]) -> bool:
        return any(self.held[x] is Held.LOCAL for x in outputs)

    def _take_in_neighbours(self) -> list[core.Var]:
        """It returns the outputs. An equation that fails is tried again when a neighbour joins."""
        graph, members = self.graph, self.members
        while self.pending:
            k, _ = self.pending.popitem(last=False)
            if k not in members and k not in self.barred and not self._makes_cycle(k):
                if (member := self._fit(k)) and not self._overruns(k, member):
                    self._add(k, member)
        made = (x for k in sorted(members) for x in graph.eqns[k].outvars)
        return [x for x in made if x in graph.results or not members.keys() >= {*graph.users[x]}]

    def _add(self, k: int, member: Member) -> None:
        graph, (piece, cut, _) = self.graph, member
        self.members[k] = member
        self.after.add(k)
        self.before.add(k)
        if piece.has_local_checks(cut):
            self.after_checks.add(k)
        if self._may_not_end(k, piece):
            self.before_endless.add(k)
        for x, buffer in zip(graph.operands[k], piece.inputs, strict=True):
            self.wanted[x].add(cut.axes.get(buffer))
        self.pending.update(dict.fromkeys(graph.parents[k]))
        for x, buffer in zip(graph.eqns[k].outvars, piece.kernel.outputs, strict=False):
            self.held[x] = _held(cut, buffer)
            self.pending.update(dict.fromkeys(graph.users[x]))

    def _makes_cycle(self, k: int) -> bool:
        """Whether a path between an equation and the region runs outside both."""
        parents, children, members = self.graph.parents[k], self.graph.children[k], self.members
        if any(j not in members and j in self.after for j in parents):
            return True
        return any(j not in members and j in self.before for j in children)

    def _fit(self, k: int) -> Member | None:
        """How an equation can join the region, if it can and should."""
        eqn, held = self.graph.eqns[k], list(map(self.held.get, self.graph.operands[k]))
        if self.length == 1 and not (_is_small(eqn) or (is_formula(eqn) and not any(held))):
            return None
        if Held.SUM in held or self.would_copy(eqn):
            return None
        if isinstance(piece := self.pieces[eqn], SlowPath):
            return None
        inputs = list(zip(piece.inputs, held, strict=True))
        outputs = list(zip(piece.kernel.outputs, eqn.outvars, strict=False))
        axes = [(b, a) for b, a in inputs if isinstance(a, int)]
        axes += [(b, a) for b, x in outputs for a in self.wanted.get(x, ()) if a is not None]
        if self.guesses and not axes and any(held):
            shapes = ((b, a, n) for b, _ in outputs for a, n in enumerate(b.shape))
            axes = [(b, a) for b, a, n in shapes if n == self.length][:1]
        local = frozenset([b for b, a in inputs if a is Held.LOCAL])
        if not (axes or is_formula(eqn) or ((self.length == 1 or local) and _is_small(eqn))):
            return None
        member = _member(piece, frozenset([piece.axes.labels[b][a] for b, a in axes]), local)
        if member is None:
            return None
        for buffer, x in outputs:
            # Those that are in already took this value as one that is the same everywhere.
            if (wanted := self.wanted.get(x)) and (now := _held(member.cut, buffer)) != Held.WHOLE:
                if wanted != {now}:
                    return None
        return member

    def _may_not_end(self, k: int, piece: Piece) -> bool:
        # A backward pass, which takes the local steps of its forward pass, only retraces them.
        return not piece.ends_soon and Held.LOCAL not in map(self.held.get, self.graph.operands[k])

    def _overruns(self, k: int, member: Member) -> bool:
        """Whether a loop that may not end would follow a check that only some programs fail."""
        if member.piece.has_local_checks(member.cut) and k in self.before_endless:
            return True
        return self._may_not_end(k, member.piece) and k in self.after_checks

    def would_copy(self, eqn: Eqn) -> bool:
        """Whether an equation updates an array from outside, which XLA can do in place."""
        if eqn.primitive.name not in _UPDATES or not isinstance(x := eqn.invars[0], core.Var):
            return False
        maker = self.graph.makers.get(x)
        is_new = maker is not None and is_formula(self.graph.eqns[maker])
        return x not in self.held and not is_new and _size(x) > choices.SMALL


def _has_large_temporary(region: Region, outputs: Sequence[core.Var]) -> bool:
    edges = sum(map(_size, (*region.inputs, *outputs)))
    eqns = (region.graph.eqns[k] for k in region.members)
    sizes = [_size(x) for eqn in eqns if not is_formula(eqn) for x in eqn.outvars]
    sums = sum(_size(x) for x in outputs if region.held[x] is Held.SUM)
    return choices.has_large_temporary(sizes, edges, sums, region.length)


def loads(region: Region, machine: Machine) -> tuple[rates.Load, rates.Load]:
    """What a region would take as a kernel, and on XLA."""
    read, edges = [_compat.nbytes(x.aval) for x in region.inputs], []
    for x, axis in (region.inputs | {x: region.held[x] for x in region.outputs}).items():
        shape, dtype = keys.raw_type(x.aval)
        edges.append(Edge(shape, dtype.itemsize, axis if isinstance(axis, int) else None))
    ours = region_load((x.cost for x in region.members.values()), region.length, edges, machine)
    eqns = [region.graph.eqns[k] for k in sorted(region.members)]
    return ours, xla_load(eqns, region.outputs, read, machine)


def _needed_after_sum(region: Region) -> set[core.Var]:
    """The large outputs that are only used once a sum over all the programs is known."""
    graph, late = region.graph, Reach(region.graph, forwards=True)
    for k in (k for x in region.outputs if region.held[x] is Held.SUM for k in graph.users[x]):
        late.add(k)
    large = (x for x in region.outputs if _size(x) >= choices.LARGE and x not in graph.results)
    return {x for x in large if all(k in region.members or k in late for k in graph.users[x])}


class _Planner:
    def __init__(self, graph: Graph, pieces: Pieces, machine: Machine, may_recompute: bool) -> None:
        self.graph, self.machine, self.may_recompute = graph, machine, may_recompute
        self.pieces = pieces
        self.regions: list[Region] = []
        self.refusals: list[SlowPath] = []
        self.choices: list[tuple[Eqn, Choice]] = []
        self.taken: set[int] = set()
        self.tried: set[int] = set()
        self.barred: set[int] = set()  # What may join no more regions.
        self.attempts = [0] * len(graph.eqns)

    def _grown(self, k: int, member: Member) -> Region | None:
        grower = _Grower(self.graph, self.pieces, self.barred, member.cut.length)
        region = grower.grow(k, member)
        for j in grower.members:
            self.attempts[j] += 1
            if self.attempts[j] == _MOST_ATTEMPTS:
                self.barred.add(j)
        return region

    def _options(self, piece: Piece, lengths: Collection[int]) -> list[Member]:
        """The cuts of an anchor, from the best."""
        found = [x for classes in piece.largest_cuts(lengths) if (x := _member(piece, classes))]
        return sorted(found, key=lambda x: choices.work_left(x.cost))

    def _keep(self, region: Region, choice: Choice) -> bool:
        """Record a choice, and keep the region unless XLA is to run it."""
        self.choices.append((region.anchor, choice))
        if choice.taken == choices.KERNEL:
            self.regions.append(region)
            self.taken.update(region.members)
            self.barred.update(region.members)
            self.graph.merge(region.members)
        return choice.taken == choices.KERNEL

    def _loop(self, k: int) -> None:
        eqn = self.graph.eqns[k]
        if isinstance(piece := self.pieces[eqn], SlowPath):
            self.refusals.append(piece)
            if (found := for_libraries(eqn)) and found[0].primitive.name == "dot_general":
                self.choices.append((eqn, choices.leave_product(found[0], self.machine)))
            return
        line = source_line(eqn.source_info.traceback)
        # A cut must divide most of the work. With none, a team shares the large steps.
        options = self._options(piece, dominant_lengths(piece.steps, piece.axes.classes))
        cuts = [x for x in options if x.cost.own * x.cut.length >= x.cost.repeated]
        members = filter(None, (*cuts[:_MOST_OPTIONS], _member(piece, frozenset())))
        if regions := list(filter(None, (self._grown(k, x) for x in members))):
            found = [choices.for_loop(loads(x, self.machine), piece.kernel) for x in regions]
            best = choices.best_region(found, max(choices.least_seconds(piece.kernel), 0))
            region, choice = regions[best], found[best]
            if not self._keep(region, choice):
                self.refusals.append(SlowPath("the loop", line, choice.reason, _BATCH_ADVICE))
            elif region.length == 1 and piece.obstacle:
                self.refusals.append(piece.obstacle)
            return
        choice = choices.leave_wide_loop(eqn, piece.steps, self.machine)
        self.choices.append((eqn, choice))
        advice = f"XLA's threads split each step. {_BATCH_ADVICE}"
        self.refusals.append(piece.obstacle or SlowPath("the loop", line, choice.reason, advice))

    def _straight(self, k: int) -> bool:
        """It returns whether it has changed the graph."""
        eqn = self.graph.eqns[k]
        if isinstance(piece := self.pieces[eqn], SlowPath) or self._is_update_in_place(eqn):
            return False
        lengths = [n for n in piece.axes.classes.values() if n >= choices.SHORTEST_CUT]
        options = self._options(piece, lengths)
        options += filter(None, [_member(piece, frozenset())] if _is_small(eqn) else [])
        subject, found = f"the code around `{eqn.primitive.name}`", []
        for region in filter(None, (self._grown(k, x) for x in options[:_MOST_OPTIONS])):
            self.tried.update(region.members)
            is_inflated = _has_large_temporary(region, region.outputs)
            if not is_inflated and self.may_recompute and (late := _needed_after_sum(region)):
                if _has_large_temporary(region, [x for x in region.outputs if x not in late]):
                    self.graph.recompute(region.members, late)
                    return True
            choice = choices.for_straight_code(subject, loads(region, self.machine), is_inflated)
            found.append((region, choice))
        if found:
            region, choice = found[choices.best_region([choice for _, choice in found])]
            if choice.taken == choices.KERNEL or choices.is_notable(choice):
                self._keep(region, choice)
        return False

    def _is_update_in_place(self, eqn: Eqn) -> bool:
        return _Grower(self.graph, self.pieces, (), 1).would_copy(eqn)

    def _anchors(self) -> list[int]:
        """The equations outside loops that a region might gain on, from the costliest."""
        eqns, times = self.graph.eqns, dict[int, float]()
        for k, eqn in enumerate(eqns):
            if k not in self.taken and not has_loop(eqn) and not for_libraries(eqn):
                if not is_formula(eqn) and not eqn.effects:
                    times[k] = choices.avoidable_seconds(eqn, self.machine)
        if sum(times.values()) < rates.LEAST_SECONDS:
            return []
        return sorted((k for k in times if times[k]), key=lambda k: (-times[k], k))

    def plan(self) -> RegionPlan | None:
        """`None` if the graph has changed, and must be planned again."""
        for k, eqn in enumerate(self.graph.eqns):
            if k not in self.taken and has_loop(eqn):
                self._loop(k)
        for k in self._anchors():
            if k not in self.taken and k not in self.tried and self._straight(k):
                return None
        return RegionPlan(self.graph, self.regions, self.refusals, self.choices)


@_compat.weakref_lru_cache
def plan(jaxpr: Jaxpr, machine: Machine) -> RegionPlan:
    if (size := inlined_size(jaxpr)) > MAX_EQUATIONS:
        reason = (
            f"it has {size:,} equations once its calls are inlined, and the limit is "
            f"{MAX_EQUATIONS:,}, so XLA runs it"
        )
        line = source_line(_compat.open_jaxpr(jaxpr)[0].eqns[-1].source_info.traceback)
        advice = "Turn Python loops into `lax.scan`, or fuse its parts one by one."
        refusal = SlowPath("the fused code", line, reason, advice)
        return RegionPlan(Graph(Flat([], {}, [], [], [])), [], [refusal])
    with _compat.internal_tracing(), paused_collection():
        graph, pieces, copies = Graph(inlined(jaxpr, _stays_whole)), Pieces(), 0
        try:
            while not (found := _Planner(graph, pieces, machine, copies < _MOST_COPIES).plan()):
                copies += 1
        except Exception as error:  # Whatever JAX can run must still run, so XLA takes it.
            if is_strict():
                raise
            reason = f"planning it failed ({error!r})"
            fault = SlowPath("the fused code", UNKNOWN_LINE, reason, "Please report this.")
            return RegionPlan(graph, [], [fault])
        return found
