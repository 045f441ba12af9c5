"""Choose the regions of a jaxpr that are worth compiling, and the axis along which each is cut.

A region starts at an anchor: a loop, or else the equation that XLA should take longest for.
`costs/choices.py` says whether it becomes a kernel.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Container, Sequence
from typing import NamedTuple

from jaxext import _compat
from jaxext._compat import Eqn, Jaxpr
from jaxext._compiler.analysis.work import GUESSED_TRIPS, LONG_ROW
from jaxext._compiler.costs import choices, rates
from jaxext._compiler.costs.choices import Choice
from jaxext._compiler.costs.fusions import CUMULATIVE, REDUCTIONS, is_identity
from jaxext._compiler.costs.phases import with_phases
from jaxext._compiler.costs.steps import dominant_lengths
from jaxext._compiler.costs.xla import multiplies_much, xla_load
from jaxext._compiler.ir.manager import paused_collection
from jaxext._compiler.ir.source import NO_ADVICE, SlowPath, source_line
from jaxext._compiler.machine import Machine
from jaxext._jaxprs.calls import LOOP_BODIES, inlined_size
from jaxext._jaxprs.flat import Flat, total_bytes, variables
from jaxext.fusion._copies import best_copy, has_large_temporary
from jaxext.fusion._estimates import copying_seconds, gain_alone, loads
from jaxext.fusion._faults import current_line, fault
from jaxext.fusion._graph import Graph, inlined, is_formula
from jaxext.fusion._pieces import Piece, Pieces, for_libraries, has_loop, is_heavy, notable
from jaxext.fusion._regions import (
    Grower,
    Member,
    Region,
    is_pass,
    is_small,
    member_of,
    size_of,
    updates_in_place,
)
from jaxext.fusion._shards import ONE_DEVICE, Shards

#: XLA keeps longer code. It counts calls, and each copy that inlining would make of their bodies.
MAX_EQUATIONS = 200_000
#: A nest has at least so many equations once inlined, and so many copies of the average one.
_LEAST_NEST, _SHARING = 512, 16
#: How many regions may try to take in one equation, so that planning stays linear.
_MOST_ATTEMPTS = 16
#: How often a region may be copied, so that its values are made again where they are needed.
#: Each copy starts planning again, so short code may have more, up to so many equations in all.
_MOST_COPIES, _REPLANNED = 4, 10_000
#: How many cuts of an anchor are grown to regions and compared.
_MOST_OPTIONS = 3
_SHIFTS = "concatenate", "pad", "slice"
_SHRINKING = {*REDUCTIONS, "argmax", "argmin", "dot_general"}


@dataclasses.dataclass(eq=False)
class RegionPlan:
    """The regions of a jaxpr.

    Attributes:
        refusals: Why code stays with XLA, or in one program, each with its equation.
        blocked: The loops that hold an operation that cannot be compiled.
        whole: The loops that are best left to XLA with all that is in them.
        choices: Each with the equation that it is about.
    """

    graph: Graph
    regions: list[Region]
    refusals: list[tuple[Eqn | None, SlowPath]]
    blocked: Sequence[Eqn] = ()
    whole: Container[Eqn] = ()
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

    @property
    def stored_bytes(self) -> int:
        """Those of the values in memory, other than the results."""
        graph, left = self.graph, [eqn for eqn in self.left if not is_identity(eqn)]
        stored = {x for eqn in left for x in eqn.outvars if x not in graph.fusions.inside}
        stored.update(x for region in self.regions for x in region.outputs)
        return total_bytes(stored - graph.results)


def _is_large_reduction(eqn: Eqn) -> bool:
    return eqn.primitive.name in _SHRINKING and max(map(size_of, eqn.invars)) >= choices.LARGE


@_compat.weakref_lru_cache
def _stays_whole(jaxpr: Jaxpr) -> bool:
    """Whether a function is a nest of shared calls with no anchor. JAX lowers each call once."""
    if (size := inlined_size(jaxpr)) < _LEAST_NEST:
        return False
    eqns = list(_compat.equations(jaxpr))
    return size >= _SHARING * len(eqns) and not any(
        notable(eqn) or is_heavy(eqn) or _is_large_reduction(eqn) for eqn in eqns
    )


def _ends_at_shift(region: Region) -> bool:
    """Whether a cut leaves out a slice or a join along its axis, as those of a stencil."""
    graph = region.graph
    cut = (x for x, axis in region.edges.items() if axis is not None and size_of(x) > choices.SMALL)
    near = (k for x in cut for k in (*graph.users[x], graph.makers.get(x)) if k is not None)
    return any(graph.eqns[k].primitive.name in _SHIFTS and k not in region.members for k in near)


def _is_on_large_arrays(eqn: Eqn) -> bool:
    return max(map(size_of, (*eqn.invars, *eqn.outvars))) >= choices.LARGE


def _leads(eqn: Eqn) -> bool:
    """Whether it is a product that is tried before the code around it, which gains more with it."""
    is_batch = eqn.primitive.name == "dot_general" and bool(eqn.params["dimension_numbers"][1][0])
    return multiplies_much(eqn) or (is_batch and _is_on_large_arrays(eqn))


def _grids(eqn: Eqn, piece: Piece) -> list[Member]:
    """The cuts of a large product along several axes: its batch, and its rows, columns or terms.

    A single cut would leave each program with a part of every matrix, or of every sequence.
    """
    if eqn.primitive.name != "dot_general" or not _is_on_large_arrays(eqn) or len(piece.inputs) < 2:
        return []
    lengths = piece.axes.classes
    x, y, result = ({*labels} & lengths.keys() for labels in piece.axes.boundary)
    batch, *sides = (
        [frozenset([c]) for c in sorted(kind, key=lambda c: (lengths[c], c))]
        for kind in (x & y & result, x - y, y - x, x & y - result)
    )
    grids = [batch + side for side in sides if side] + [batch]
    found = (member_of(piece, grid[-1], outer=grid[:-1]) for grid in grids if len(grid) > 1)
    return [x for x in found if x and x.cut.length >= choices.SHORTEST_CUT]


class _Common(NamedTuple):
    """What all the attempts to plan one jaxpr have. `alone` gives XLA's time for an equation."""

    pieces: Pieces
    machine: Machine
    shards: Shards
    alone: Callable[[Eqn], float]


class _Planner:
    def __init__(self, graph: Graph, common: _Common, may_recompute: bool) -> None:
        self.graph, self.may_recompute = graph, may_recompute
        self.pieces, self.machine, self.shards, self.alone = common
        self.regions: list[Region] = []
        self.refusals: list[tuple[Eqn | None, SlowPath]] = []
        self.blocked: list[Eqn] = []
        self.whole: set[Eqn] = set()
        self.choices: list[tuple[Eqn, Choice]] = []
        self.taken: set[int] = set()
        self.tried: set[int] = set()
        # What may join no more regions.
        self.barred = {k for k, eqn in enumerate(graph.eqns) if self.shards.bar(eqn)}
        self.attempts = [0] * len(graph.eqns)

    def _grown(self, k: int, member: Member, is_wide: bool = False) -> Region | None:
        grower = Grower(self.graph, self.pieces, self.barred, member, is_wide)
        region = grower.grow(k)
        for j in grower.members:
            self.attempts[j] += 1
            if self.attempts[j] == _MOST_ATTEMPTS:
                self.barred.add(j)
        return region

    def _options(self, piece: Piece, lengths: Collection[int]) -> list[Member]:
        """The cuts of an anchor, from the best."""
        found = [x for classes in piece.largest_cuts(lengths) if (x := member_of(piece, classes))]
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

    def _later_gains(self, regions: Sequence[Region]) -> list[float]:
        """For each region, what the loops that only the others hold would save by themselves."""
        eqns = self.graph.eqns
        loops = {k for x in regions for k in x.members if has_loop(eqns[k])}
        left = (sorted(loops - x.members.keys()) for x in regions)
        return [
            sum(gain_alone(eqns[k], self.pieces[eqns[k]], self.machine) for k in x) for x in left
        ]

    def _for_loop(self, region: Region, piece: Piece) -> Choice:
        choice = choices.for_loop(loads(region, self.machine), piece.kernel)
        if choice.taken == choices.KERNEL or region.length >= LONG_ROW:
            return choice
        return with_phases(choice, piece.kernel, self.machine)

    def _loop(self, k: int) -> None:
        eqn = self.graph.eqns[k]
        if isinstance(piece := self.pieces[eqn], SlowPath):
            self.blocked.append(eqn)
            body, steps = _body_and_steps(eqn)
            own = _compat.open_jaxpr(body)[0].eqns if body else ()
            if calls := steps * sum(x.primitive.name.endswith("callback") for x in own):
                if choices.is_lost_in_callbacks(gain_inside(eqn, self.machine, self.shards), calls):
                    self.whole.add(eqn)
            if (found := for_libraries(eqn)) and found[0].primitive.name == "dot_general":
                self.choices.append((eqn, choices.leave_product(found[0], self.machine)))
            return
        line = source_line(eqn.source_info.traceback)
        # A cut must divide most of the work. With none, a team shares the large steps.
        options = self._options(piece, dominant_lengths(piece.steps, piece.axes.classes))
        cuts = [x for x in options if x.cost.own * x.cut.length >= x.cost.repeated]
        members = filter(None, (*cuts[:_MOST_OPTIONS], member_of(piece, frozenset())))
        grown = list(filter(None, (self._grown(k, x) for x in members)))
        if regions := list(filter(self.shards.allow, grown)):
            found = [self._for_loop(x, piece) for x in regions]
            lengths = [x.length for x in regions]
            later = self._later_gains(regions)
            best = choices.best_region(found, lengths, choices.least_seconds(piece.kernel), later)
            region, choice = regions[best], found[best]
            if region.length == 1 and region.members[k].cost.widest > choices.LARGE:
                inside = gain_inside(eqn, self.machine, self.shards, only_cuts=True)
                choice = choices.for_wide_loop(choice, inside, _unrolled_seconds(eqn, self.machine))
            if not self._keep(region, choice):
                self.refusals.append((eqn, SlowPath("the loop", line, choice.reason, NO_ADVICE)))
                inside = gain_inside(eqn, self.machine, self.shards)
                load = xla_load([eqn], (), (), self.machine)
                if choices.is_scalar_loop(piece.kernel) or choices.is_better_whole(load, inside):
                    self.whole.add(eqn)
            elif region.length == 1 and piece.obstacle:
                work = choice.seconds / rates.instruction_seconds(1)
                cores = rates.wanted_threads(work, self.machine.cores, self.machine)
                gain = {"seconds": choice.seconds * (1 - 1 / cores), "speedup": cores}
                self.refusals.append((eqn, piece.obstacle._replace(**gain)))
        elif grown:
            reason = "a kernel would need arrays that lie on several devices, so XLA runs it"
            advice = "Call it inside `jax.shard_map`."
            self.refusals.append((eqn, SlowPath("the loop", line, reason, advice)))
        else:
            choice = choices.leave_wide_loop(eqn, piece.steps, self.machine)
            self.choices.append((eqn, choice))
            wide = SlowPath("the loop", line, choice.reason, NO_ADVICE)
            self.refusals.append((eqn, piece.obstacle or wide))

    def _straight_options(self, eqn: Eqn, piece: Piece) -> list[Member]:
        def cuts(piece: Piece) -> list[Member]:
            lengths = [n for n in piece.axes.classes.values() if n >= choices.SHORTEST_CUT]
            found = self._options(piece, lengths)
            return [x for x in found if not choices.divides_little(x.cost, x.cut.length)] or found

        options = cuts(piece.scattering)[:1] if piece.scattering else []
        if updates_in_place(self.graph, eqn):
            return options
        options += cuts(piece)
        if (is_small(eqn) or not options) and (lone := member_of(piece, frozenset())):
            size = max(map(size_of, (*eqn.invars, *eqn.outvars)))
            is_slow = eqn.primitive.name in CUMULATIVE or choices.suits_team(lone.cost, size)
            options += [lone] if is_small(eqn) or is_slow else []
        return options

    def _straight(self, k: int, total: float) -> bool:
        """XLA takes `total` seconds for all anchors. It returns whether it changed the graph."""
        eqn = self.graph.eqns[k]
        if isinstance(piece := self.pieces[eqn], SlowPath):
            return False
        options = [*self._straight_options(eqn, piece)[:_MOST_OPTIONS], *_grids(eqn, piece)]
        subject, found = f"the code around `{eqn.primitive.name}`", []
        regions = list(filter(None, (self._grown(k, x) for x in options)))
        if regions and all(map(_ends_at_shift, regions)) and is_pass(eqn) and not is_small(eqn):
            if (lone := member_of(piece, frozenset())) and (wide := self._grown(k, lone, True)):
                regions.append(wide)
        # A cut that another outgrows stops at a sum only because it runs along the wrong axis. Yet
        # gathered rows are worth making again for any cut, as they are larger than their source.
        is_gather = eqn.primitive.name == "gather"
        largest = max(regions, key=lambda x: len(self.graph.distinct(x.members)), default=None)
        for region in regions:
            if not self.shards.allow(region):
                continue
            is_inflated = not region.is_wide and has_large_temporary(region, region.outputs)
            is_along_edges = is_gather or region.has_table
            may_copy = (
                self.may_recompute and (is_along_edges or region is largest) and not is_inflated
            )
            if may_copy and (copy := best_copy(region, self.machine)):
                self.graph.recompute(*copy)
                return True
            length = sum(len(x.piece.kernel.ops) for x in region.members.values())
            least = choices.least_gain(length, len(region.members), total)
            both = loads(region, self.machine)
            found.append((region, choices.for_straight_code(subject, both, is_inflated, least)))
        if found:
            allowed, made = zip(*found, strict=True)
            later = choices.gains_after_tables(made, [x.has_table for x in allowed])
            region, choice = found[choices.best_region(made, [x.length for x in allowed], 0, later)]
            if choices.is_notable(choice) or choice.taken == choices.KERNEL:
                if self._keep(region, choice):
                    return False  # What only the other options held may make a region of its own.
        self.tried.update(k for region in regions for k in region.members)
        return False

    def _anchors(self) -> dict[int, float]:
        """The equations outside loops that a region might gain on, with their seconds."""
        eqns, times = self.graph.eqns, dict[int, float]()
        for k, eqn in enumerate(eqns):
            if k not in self.taken and not has_loop(eqn) and not for_libraries(eqn):
                if (
                    not is_formula(eqn)
                    and not eqn.effects
                    and not self.graph.fusions.is_sliced(eqn)
                ):
                    times[k] = self.alone(eqn)
        return times if sum(times.values()) >= rates.LEAST_SECONDS else {}

    def plan(self, only_loops: bool = False) -> RegionPlan | None:
        """`None` if the graph has changed, and must be planned again."""
        for k, eqn in enumerate(self.graph.eqns):
            if k not in self.taken and has_loop(eqn):
                self._loop(k)
        self.barred.update(k for k, eqn in enumerate(self.graph.eqns) if has_loop(eqn))
        times = {} if only_loops else self._anchors()
        # Fused with their neighbours, light equations take far less than they would alone.
        together = xla_load([self.graph.eqns[k] for k in times], (), (), self.machine)
        total = min(sum(times.values()), 2 * rates.seconds(together))

        eqns = self.graph.eqns
        for k in sorted(
            filter(times.get, times), key=lambda k: (not _leads(eqns[k]), -times[k], k)
        ):
            if k not in self.taken and k not in self.tried and self._straight(k, total):
                return None
        return RegionPlan(
            self.graph, self.regions, self.refusals, self.blocked, self.whole, self.choices
        )


def _straight_code_pays(found: RegionPlan, machine: Machine) -> bool:
    kept = [(eqn, x) for eqn, x in found.choices if x.taken == choices.KERNEL]
    if not (straight := [x for eqn, x in kept if not has_loop(eqn)]) or not rates.MARGIN:
        return True
    # A loop that XLA keeps may yet get kernels of its own, so it does not count.
    left = [eqn for eqn in found.left if not has_loop(eqn)]
    rest = rates.seconds(xla_load(left, (), (), machine)) + sum(
        x.rejected_seconds for x in straight
    )
    return choices.is_worth_splitting(sum(x.rejected_seconds - x.seconds for x in straight), rest)


def _body_and_steps(eqn: Eqn) -> tuple[Jaxpr | None, int]:
    body = eqn.params.get(LOOP_BODIES.get(eqn.primitive.name, ""))
    return body, eqn.params.get("length", GUESSED_TRIPS)


def _unrolled_seconds(eqn: Eqn, machine: Machine) -> float:
    body, steps = _body_and_steps(eqn)
    if body is None:
        return 0
    step = _compat.open_jaxpr(body)[0]
    return steps * rates.seconds(xla_load(step.eqns, variables(step.outvars), (), machine))


def gain_inside(
    eqn: Eqn, machine: Machine, shards: Shards = ONE_DEVICE, only_cuts: bool = False
) -> float:
    """The seconds that kernels in the body of a loop should save, if XLA runs the loop."""
    body, steps = _body_and_steps(eqn)
    if body is None:
        return 0
    found = plan(body, machine, shards)
    wide = [x.anchor for x in found.regions if only_cuts and x.is_wide]
    kept = (x for at, x in found.choices if x.taken == choices.KERNEL and at not in wide)
    gain = sum(x.rejected_seconds - x.seconds for x in kept)
    copies = sum(copying_seconds(region, machine) for region in found.regions)
    return steps * max(gain - copies, min(gain, rates.LEAST_SECONDS))  # At 0 it would have none.


def plan(jaxpr: Jaxpr, machine: Machine, shards: Shards = ONE_DEVICE) -> RegionPlan:
    return _plan(jaxpr, machine, shards)


@_compat.weakref_lru_cache
def _plan(jaxpr: Jaxpr, machine: Machine, shards: Shards) -> RegionPlan:
    if (size := inlined_size(jaxpr)) > MAX_EQUATIONS:
        reason = (
            f"it has {size:,} equations once its calls are inlined, and the limit is "
            f"{MAX_EQUATIONS:,}, so XLA runs it"
        )
        line = source_line(_compat.open_jaxpr(jaxpr)[0].eqns[-1].source_info.traceback)
        advice = "Turn Python loops into `lax.scan`, or fuse its parts one by one."
        refusal = SlowPath("the fused code", line, reason, advice)
        return RegionPlan(Graph(Flat([], {}, [], [], [])), [], [(None, refusal)])
    with _compat.internal_tracing(), paused_collection():
        graph, copies = Graph(inlined(jaxpr, _stays_whole)), 0
        alone = functools.cache(functools.partial(choices.avoidable_seconds, machine=machine))
        common = _Common(Pieces(), machine, shards, alone)
        try:
            most = max(_MOST_COPIES, min(_REPLANNED // max(size, 1), size // 8))
            while not (found := _Planner(graph, common, copies < most).plan()):
                copies += 1
            if not _straight_code_pays(found, machine):
                graph = Graph(inlined(jaxpr, _stays_whole))
                found = _Planner(graph, common, False).plan(only_loops=True)
                assert found
        except Exception as error:
            return RegionPlan(graph, [], [(None, fault("the fused code", current_line(), error))])
        return found
