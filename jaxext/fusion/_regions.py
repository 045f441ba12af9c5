"""Choose the regions of a jaxpr that are worth compiling, and the axis along which each is cut.

A region starts at an anchor: a loop, a reduction of something large, or a batch of small matrix
problems. It then takes in the neighbours that can be cut along the same axis. Where the gain is in
doubt, XLA keeps the code.
"""

import collections
import dataclasses
import enum
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxext import _compat
from jaxext._compat import Eqn, Jaxpr, core
from jaxext._compiler.cutting.axes import Axis, Cut
from jaxext._compiler.frontend import linalg
from jaxext._compiler.ir.manager import is_strict, paused_collection
from jaxext._compiler.ir.nodes import Buffer
from jaxext._compiler.ir.source import UNKNOWN_LINE, SlowPath, source_line
from jaxext._jaxprs.flat import variables
from jaxext.fusion._graph import FORMULAS, Graph, members
from jaxext.fusion._pieces import Cost, Piece, Pieces, has_loop, inside, is_heavy

#: The most elements in one step of one program. XLA shares a larger step among its threads.
_WIDEST = 2**17
#: Straight-line code gains when it has a value this large, which is this many times its edges.
_LARGE, _INFLATION = 2**17, 4
#: Uncut work is done once for each vector of programs, which holds about this many.
_GROUP = 32
_SMALL = 2**10
#: How often a region may be copied, so that its values are made again where they are needed.
_MOST_COPIES = 4
_UPDATES = ("dynamic_update_slice", "scatter", "scatter-add")
_REDUCTIONS = ("argmax", "argmin", "dot_general", "reduce_max", "reduce_min", "reduce_sum")
_MATRICES = (*linalg.EXPANSIONS, "custom_linear_solve")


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
    """Equations that become one kernel, with a program for each of `length` positions."""

    graph: Graph
    anchor: Eqn
    length: int
    members: dict[int, Member] = dataclasses.field(default_factory=dict)
    held: dict[core.Var, int | Held] = dataclasses.field(default_factory=dict)
    bits: int = 0

    @property
    def inputs(self) -> list[core.Var]:
        used = (x for k in sorted(self.members) for x in variables(self.graph.eqns[k].invars))
        return list(dict.fromkeys(x for x in used if x not in self.held))

    @property
    def outputs(self) -> list[core.Var]:
        graph, results = self.graph, set(variables(self.graph.outputs))
        leaves = lambda x: x in results or any(k not in self.members for k in graph.users[x])
        return [x for k in sorted(self.members) for x in graph.eqns[k].outvars if leaves(x)]


@dataclasses.dataclass(eq=False)
class RegionPlan:
    """`refusals` say why loops stay with XLA or in one program. `is_complete` if XLA has little."""

    graph: Graph
    regions: list[Region]
    refusals: dict[int, SlowPath]
    is_complete: bool


def _size(atom: core.Atom) -> int:
    return math.prod(_compat.shape_of(atom)) if _compat.is_plain_array(atom.aval) else 0


def _is_matrix_batch(eqn: Eqn) -> bool:
    if eqn.primitive.name not in _MATRICES:
        return False
    shapes = [
        _compat.shape_of(x.invars[0]) for x in inside(eqn) if x.primitive.name in linalg.EXPANSIONS
    ]
    return any(math.prod(shape[:-2]) >= 16 for shape in shapes)


class _Grower:
    """Grows one region. No path may leave it and come back, or it could not run as one step."""

    def __init__(self, pieces: Pieces, region: Region, taken: int) -> None:
        self.pieces, self.region, self.graph, self.taken = pieces, region, region.graph, taken
        self.before = self.after = 0
        self.guesses = False  # Whether to cut along an axis only because it has the right length.
        self.wanted: dict[core.Var, set[int | None]] = collections.defaultdict(set)
        self.pending: dict[int, None] = {}

    def add(self, k: int, member: Member) -> None:
        region, eqn, (piece, cut, _) = self.region, self.graph.eqns[k], member
        region.members[k], region.bits = member, region.bits | 1 << k
        self.before, self.after = (
            self.before | self.graph.before[k],
            self.after | self.graph.after[k],
        )
        for x, buffer in zip(variables(eqn.invars), piece.kernel.inputs, strict=True):
            self.wanted[x].add(cut.axes.get(buffer))
        for x, buffer in zip(eqn.outvars, piece.kernel.outputs, strict=False):
            region.held[x] = self._held(cut, buffer)
        neighbours = [
            *self.graph.parents[k],
            *(u for x in eqn.outvars for u in self.graph.users[x]),
        ]
        self.pending.update(dict.fromkeys(neighbours))

    def _held(self, cut: Cut, buffer: Buffer) -> int | Held:
        if buffer in cut.axes:
            return cut.axes[buffer]
        if buffer in cut.sums.partial or buffer in cut.sums.deferred:
            return Held.SUM
        return Held.LOCAL if buffer in cut.local else Held.WHOLE

    def grow(self) -> None:
        blocked: list[int] = []
        count = 0
        while count < len(self.region.members):
            count = len(self.region.members)
            self.pending.update(dict.fromkeys(blocked))
            blocked = []
            while self.pending:
                k = next(iter(self.pending))
                del self.pending[k]
                bits = self.region.bits | 1 << k
                if (self.region.bits | self.taken) >> k & 1:
                    continue
                if (
                    (self.before | self.graph.before[k])
                    & (self.after | self.graph.after[k])
                    & ~bits
                ):
                    blocked.append(k)
                elif (member := self._fit(self.graph.eqns[k])) and not self._overruns(k, member):
                    self.add(k, member)

    def _fit(self, eqn: Eqn) -> Member | None:
        """How an equation can join the region, if it can and should."""
        region, operands = self.region, variables(eqn.invars)
        held = [region.held.get(x) for x in operands]
        is_formula = eqn.primitive.name in FORMULAS
        is_small = all(_size(x) <= _SMALL for x in (*operands, *eqn.outvars))
        if region.length == 1 and not (is_small or (is_formula and not any(held))):
            return None
        if Held.SUM in held or self._would_copy(eqn):
            return None
        if isinstance(piece := self.pieces[eqn], SlowPath):
            return None
        inputs, outputs = (
            piece.kernel.inputs,
            list(zip(piece.kernel.outputs, eqn.outvars, strict=False)),
        )
        axes = [(b, a) for b, a in zip(inputs, held, strict=True) if isinstance(a, int)]
        wishes = [(b, a) for b, x in outputs for a in self.wanted[x] if a is not None]
        if self.guesses and not axes and not wishes and any(held):
            shapes = ((b, a, n) for b, _ in outputs for a, n in enumerate(b.shape))
            wishes = [(b, a) for b, a, n in shapes if n == region.length][:1]
        if not (
            axes
            or wishes
            or is_formula
            or (is_small and (region.length == 1 or Held.LOCAL in held))
        ):
            return None
        local = frozenset(b for b, a in zip(inputs, held, strict=True) if a is Held.LOCAL)
        member = fitted(piece, frozenset(map(piece.axes.find, axes + wishes)), local)
        if member is None:
            return None
        for buffer, x in outputs:
            # Those that are in already took this value as one that is the same everywhere.
            now = self._held(member.cut, buffer)
            if self.wanted[x] and now is not Held.WHOLE and self.wanted[x] != {now}:
                return None
        return member

    def _overruns(self, k: int, member: Member) -> bool:
        """Whether a loop that may not end would follow a check that only some programs fail."""
        region, graph = self.region, self.graph

        def may_not_end(j: int, member: Member) -> bool:
            # A backward pass, which takes the local steps of its forward pass, only retraces them.
            held = map(region.held.get, variables(graph.eqns[j].invars))
            return not member.piece.ends_soon and Held.LOCAL not in held

        def can_fail(member: Member) -> bool:
            return member.piece.has_local_checks(member.cut)

        def among(bits: int) -> Iterator[tuple[int, Member]]:
            return ((j, region.members[j]) for j in members(bits & region.bits))

        if can_fail(member) and any(may_not_end(*x) for x in among(graph.after[k])):
            return True
        return may_not_end(k, member) and any(can_fail(x) for _, x in among(graph.before[k]))

    def _would_copy(self, eqn: Eqn) -> bool:
        """Whether an equation updates an array from outside, which XLA can do in place."""
        if eqn.primitive.name not in _UPDATES or not isinstance(x := eqn.invars[0], core.Var):
            return False
        maker = self.graph.makers.get(x)
        is_new = maker is not None and self.graph.eqns[maker].primitive.name in FORMULAS
        return x not in self.region.held and not is_new and _size(x) > _SMALL


def fitted(piece: Piece, roots: frozenset[Axis], local: frozenset[Buffer]) -> Member | None:
    if (found := piece.cut(roots, local)) is None:
        return None
    cut, cost = found
    is_wasteful = cut.length > 4 * _GROUP and cost.repeated > _GROUP * cost.own + _SMALL
    return None if cost.widest > _WIDEST or is_wasteful else Member(piece, cut, cost)


def _options(piece: Piece) -> list[Member]:
    """The cuts of an anchor, of which the first leaves each program the least work."""
    found: dict[frozenset[Axis], Member] = {}
    for root, length in piece.classes.items():
        if any(root in roots for roots in found):
            continue
        roots = frozenset([root])
        # Parts of a batch that never meet, such as a counter, have classes of their own.
        for other in (x for x, n in piece.classes.items() if n == length):
            roots = roots | {other} if piece.cut(roots | {other}, frozenset()) else roots
        if member := fitted(piece, roots, frozenset()):
            found[roots] = member
    return sorted(found.values(), key=lambda x: x.cost.own + x.cost.repeated / _GROUP)


def _gains(region: Region, outputs: Sequence[core.Var]) -> bool:
    """Whether straight-line code has a large temporary, which a kernel would never write."""
    edges = sum(map(_size, (*region.inputs, *outputs)))
    eqns = (region.graph.eqns[k] for k in region.members)
    sizes = [_size(x) for eqn in eqns if eqn.primitive.name not in FORMULAS for x in eqn.outvars]
    # Each vector of programs adds to all of a sum.
    sums = sum(_size(x) for x in outputs if region.held[x] is Held.SUM) * region.length / _GROUP
    return max(sizes) >= _INFLATION * edges and sum(sizes) >= 2 * sums


def _needed_after_sum(region: Region) -> list[core.Var]:
    """The large outputs that are only used once a sum over all the programs is known."""
    graph, outputs, late = region.graph, region.outputs, 0
    for k in (k for x in outputs if region.held[x] is Held.SUM for k in graph.users[x]):
        late |= graph.after[k] | 1 << k
    waits = lambda x: all(k in region.members or late >> k & 1 for k in graph.users[x])
    results = variables(graph.outputs)
    return [x for x in outputs if _size(x) >= _LARGE and x not in results and waits(x)]


class _Planner:
    def __init__(self, graph: Graph, pieces: Pieces, may_recompute: bool) -> None:
        self.graph, self.pieces, self.may_recompute = graph, pieces, may_recompute
        self.regions: list[Region] = []
        self.refusals: dict[int, SlowPath] = {}
        self.taken = self.tried = 0

    def _grown(self, k: int, member: Member) -> Region | None:
        region = Region(self.graph, self.graph.eqns[k], member.cut.length)
        grower = _Grower(self.pieces, region, self.taken)
        grower.add(k, member)
        grower.grow()
        leaks = lambda: any(region.held[x] is Held.LOCAL for x in region.outputs)
        if leaks():  # Whatever takes such a value must join, and so must all that leads there.
            grower.guesses = True
            grower.pending = {u: None for x in region.outputs for u in self.graph.users[x]}
            grower.grow()
        return None if leaks() else region

    def _keep(self, region: Region) -> None:
        self.regions.append(region)
        self.taken |= region.bits
        self.graph.merge(region.bits)

    def _loop(self, k: int) -> None:
        eqn = self.graph.eqns[k]
        if isinstance(piece := self.pieces[eqn], SlowPath):
            self.refusals[k] = piece
            return
        line = source_line(eqn.source_info.traceback)
        if piece.is_scalar_loop:
            reason = "it is a short loop over scalars, which XLA compiles as well"
            self.refusals[k] = SlowPath("the loop", line, reason, "Run many at once, with `vmap`.")
            return
        # A cut must divide most of the work. With none, one thread does it all.
        cuts = [x for x in _options(piece) if x.cost.own * x.cut.length >= x.cost.repeated]
        for member in filter(None, (*cuts, fitted(piece, frozenset(), frozenset()))):
            if region := self._grown(k, member):
                self._keep(region)
                if region.length == 1 and piece.obstacle:
                    self.refusals[k] = piece.obstacle
                return
        self.refusals[k] = piece.obstacle or SlowPath(
            "the loop",
            line,
            "its steps are large, and mix the positions along every axis",
            "XLA's threads share each step. Independent runs belong in one `vmap`.",
        )

    def _straight(self, k: int) -> bool:
        """It returns whether it has changed the graph."""
        eqn = self.graph.eqns[k]
        if isinstance(piece := self.pieces[eqn], SlowPath):
            return False
        grown = (self._grown(k, member) for member in _options(piece) if member.cut.length >= 4)
        for region in filter(None, grown):
            self.tried |= region.bits
            if _is_matrix_batch(eqn) or _gains(region, region.outputs):
                self._keep(region)
                return False
            late = _needed_after_sum(region) if self.may_recompute else []
            if late and _gains(region, [x for x in region.outputs if x not in late]):
                self.graph.recompute(region.bits, late)
                return True
        return False

    def plan(self) -> RegionPlan | None:
        """`None` if the graph has changed, and must be planned again."""
        eqns = self.graph.eqns
        for k, eqn in enumerate(eqns):
            if not self.taken >> k & 1 and has_loop(eqn):
                self._loop(k)
        for k, eqn in enumerate(eqns):
            is_large = eqn.primitive.name in _REDUCTIONS and max(map(_size, eqn.invars)) >= _LARGE
            is_anchor = _is_matrix_batch(eqn) or (is_large and not self.tried >> k & 1)
            if is_anchor and not self.taken >> k & 1 and self._straight(k):
                return None
        left = (eqn for k, eqn in enumerate(eqns) if not self.taken >> k & 1)
        is_cut = any(region.length > 1 for region in self.regions)
        is_complete = is_cut and not any(has_loop(eqn) or is_heavy(eqn) for eqn in left)
        return RegionPlan(self.graph, self.regions, self.refusals, is_complete)


@_compat.weakref_lru_cache
def plan(jaxpr: Jaxpr) -> RegionPlan:
    with _compat.internal_tracing(), paused_collection():
        graph, pieces, attempts = Graph(jaxpr), Pieces(), 0
        try:
            while not (found := _Planner(graph, pieces, attempts < _MOST_COPIES).plan()):
                attempts += 1
        except Exception as error:  # Whatever JAX can run must still run, so XLA takes it.
            if is_strict():
                raise
            reason = f"planning it failed ({error!r})"
            fault = SlowPath("the fused code", UNKNOWN_LINE, reason, "Please report this.")
            return RegionPlan(graph, [], {0: fault}, False)
        return found
