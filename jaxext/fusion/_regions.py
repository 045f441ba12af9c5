"""Choose the regions of a jaxpr that are worth compiling, and the axis along which each is cut.

A region starts at an anchor: a loop, a reduction of something large, or a batch of small matrix
problems. It then takes in the neighbours that can be cut along the same axis. Where the gain is in
doubt, XLA keeps the code.
"""

import collections
import dataclasses
import enum
import math
from typing import NamedTuple

from jaxext import _compat
from jaxext._compat import Eqn, core
from jaxext._compiler.analysis.axes import Axis, Cut
from jaxext._compiler.frontend import linalg
from jaxext._compiler.ir.nodes import Buffer
from jaxext._compiler.ir.source import SlowPath, source_line
from jaxext.fusion._graph import FORMULAS, Graph, variables
from jaxext.fusion._pieces import Cost, Piece, Pieces, inside
from jaxext.loops._jaxprs import Jaxpr

#: The most elements in one step of one program. XLA shares a larger step among its threads.
_WIDEST = 2**17
#: Straight-line code gains when it has a value this large, which is this many times its edges.
_LARGE, _INFLATION = 2**17, 4
#: Uncut work is done once for each vector of programs, which holds about this many.
_GROUP = 32
_SMALL = 2**10
_LOOPS = ("scan", "while")
_UPDATES = ("dynamic_update_slice", "scatter", "scatter-add")
_REDUCTIONS = ("argmax", "argmin", "dot_general", "reduce_max", "reduce_min", "reduce_sum")
_MATRICES = (*linalg.EXPANSIONS, "custom_linear_solve")


class Held(enum.Enum):
    """How the programs of a region hold a value that is not cut along one of its axes."""

    WHOLE = enum.auto()
    SHARE = enum.auto()  # Each has a term of it.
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
class Plan:
    """`refusals` say why loops stay with XLA. `is_complete` if little else does."""

    graph: Graph
    regions: list[Region]
    refusals: dict[int, SlowPath]
    is_complete: bool


def _size(atom: core.Atom) -> int:
    return math.prod(_compat.shape_of(atom)) if _compat.is_plain_array(atom.aval) else 0


def has_loop(eqn: Eqn) -> bool:
    return any(x.primitive.name in _LOOPS for x in inside(eqn))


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
        return (
            Held.SHARE
            if buffer in cut.shares
            else Held.LOCAL
            if buffer in cut.local
            else Held.WHOLE
        )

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
                elif member := self._fit(self.graph.eqns[k]):
                    self.add(k, member)

    def _fit(self, eqn: Eqn) -> Member | None:
        """How an equation can join the region, if it can and should."""
        region, operands = self.region, variables(eqn.invars)
        held = [region.held.get(x) for x in operands]
        is_formula = eqn.primitive.name in FORMULAS
        if Held.SHARE in held or (region.length == 1 and not (is_formula and not any(held))):
            return None
        # XLA updates an array in place, and a kernel would copy it.
        if eqn.primitive.name in _UPDATES and operands and held[0] is None:
            if (
                self.graph.eqns[self.graph.makers.get(operands[0], -1)].primitive.name
                not in FORMULAS
            ):
                return None
        if isinstance(piece := self.pieces[eqn], SlowPath):
            return None
        inputs, outputs = piece.kernel.inputs, piece.kernel.outputs
        axes = [(b, a) for b, a in zip(inputs, held, strict=True) if isinstance(a, int)]
        wishes = [
            (b, a) for b, x in zip(outputs, eqn.outvars, strict=False) for a in self.wanted[x]
        ]
        roots = [piece.axes.find((b, a)) for b, a in axes + wishes if a is not None][:1]
        is_small = all(_size(x) <= _SMALL for x in eqn.outvars)
        if not axes and (
            (is_formula and not roots) or (Held.LOCAL in held and (is_small or is_formula))
        ):
            roots = [None]
        local = frozenset(b for b, a in zip(inputs, held, strict=True) if a is Held.LOCAL)
        member = fitted(piece, roots[0], local) if roots else None
        if member is None or any(member.cut.axes.get(b) != a for b, a in axes):
            return None
        for buffer, x in zip(outputs, eqn.outvars, strict=False):
            # Those that are in already took this value as one that is the same everywhere.
            now = self._held(member.cut, buffer)
            if self.wanted[x] and now is not Held.WHOLE and self.wanted[x] != {now}:
                return None
        return member


def fitted(piece: Piece, root: Axis | None, local: frozenset[Buffer]) -> Member | None:
    found = piece.cut(root, local) if root is None or root in piece.classes else None
    if found is None:
        return None
    cut, cost = found
    is_wasteful = root and cost.repeated > _GROUP * cost.own and cut.length > 4 * _GROUP
    return None if cost.widest > _WIDEST or is_wasteful else Member(piece, cut, cost)


class _Planner:
    def __init__(self, jaxpr: Jaxpr) -> None:
        self.graph, self.pieces = Graph(jaxpr), Pieces()
        self.regions: list[Region] = []
        self.refusals: dict[int, SlowPath] = {}
        self.taken = self.tried = 0

    def _grown(self, k: int, piece: Piece, root: Axis | None) -> Region | None:
        if (member := fitted(piece, root, frozenset())) is None:
            return None
        region = Region(self.graph, self.graph.eqns[k], member.cut.length)
        grower = _Grower(self.pieces, region, self.taken)
        grower.add(k, member)
        grower.grow()
        return None if any(region.held[x] is Held.LOCAL for x in region.outputs) else region

    def _keep(self, region: Region) -> None:
        self.regions.append(region)
        self.taken |= region.bits
        self.graph.merge(region.bits)

    def loop(self, k: int) -> None:
        eqn = self.graph.eqns[k]
        if isinstance(piece := self.pieces[eqn], SlowPath):
            self.refusals[k] = piece
            return
        # The best axis leaves each program the least work. With none, one thread does it all.
        options = [(root, fitted(piece, root, frozenset())) for root in (*piece.classes, None)]
        ranked = sorted(
            ((m.cost.own + m.cost.repeated / _GROUP if root else math.inf), i)
            for i, (root, m) in enumerate(options)
            if m
        )
        whole = piece.cut(None, frozenset())
        assert whole
        for _, i in ranked:
            root, member = options[i]
            assert member
            if root and member.cost.own * member.cut.length < whole[1].repeated / 2:
                continue
            if region := self._grown(k, piece, root):
                self._keep(region)
                return
        self.refusals[k] = SlowPath(
            "the loop",
            source_line(eqn.source_info.traceback),
            "its steps are large, and mix the positions along every axis",
            "XLA's threads share each step. Independent runs belong in one `vmap`.",
        )

    def straight(self, k: int) -> None:
        eqn = self.graph.eqns[k]
        if isinstance(piece := self.pieces[eqn], SlowPath):
            return
        best, most, is_matrices = None, 0.0, _is_matrix_batch(eqn)
        for root, length in piece.classes.items():
            if length >= 4 and (region := self._grown(k, piece, root)):
                self.tried |= region.bits
                outputs = region.outputs
                edges = sum(map(_size, region.inputs + outputs))
                # Each vector of programs adds to all of a sum.
                edges += (
                    sum(_size(x) for x in outputs if region.held[x] is Held.SHARE) * length / _GROUP
                )
                eqns = (self.graph.eqns[j] for j in region.members)
                sizes = [
                    _size(x) for e in eqns if e.primitive.name not in FORMULAS for x in e.outvars
                ]
                gain = sum(sizes) - _INFLATION * edges if max(sizes) >= _INFLATION * edges else 0
                gain = max(gain, length) if is_matrices else gain
                if gain > most:
                    best, most = region, gain
        if best:
            self._keep(best)

    def plan(self) -> Plan:
        eqns = self.graph.eqns
        for k, eqn in enumerate(eqns):
            if not self.taken >> k & 1 and has_loop(eqn):
                self.loop(k)
        for k, eqn in enumerate(eqns):
            is_large = eqn.primitive.name in _REDUCTIONS and max(map(_size, eqn.invars)) >= _LARGE
            if not self.taken >> k & 1 and (
                _is_matrix_batch(eqn) or (is_large and not self.tried >> k & 1)
            ):
                self.straight(k)
        left = [eqn for k, eqn in enumerate(eqns) if not self.taken >> k & 1]
        is_heavy = lambda eqn: (
            has_loop(eqn)
            or (
                eqn.primitive.name not in FORMULAS
                and max(map(_size, (*eqn.invars, *eqn.outvars)), default=0) >= _LARGE
            )
        )
        is_cut = any(region.length > 1 for region in self.regions)
        return Plan(
            self.graph, self.regions, self.refusals, is_cut and not any(map(is_heavy, left))
        )


@_compat.weakref_lru_cache
def plan(jaxpr: Jaxpr) -> Plan:
    with _compat.internal_tracing():
        return _Planner(jaxpr).plan()
