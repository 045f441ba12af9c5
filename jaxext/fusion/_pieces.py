"""For each equation: whether it can be compiled, where it can be cut, and what it costs."""

import functools
import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from jaxext import _compat
from jaxext._compat import Eqn, core
from jaxext._compiler.analysis.costs import is_counted, own_cost, trips, work
from jaxext._compiler.analysis.updates import Updates
from jaxext._compiler.cutting.axes import Axes, Axis, Cut
from jaxext._compiler.frontend import linalg
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.manager import is_strict
from jaxext._compiler.ir.nodes import Buffer
from jaxext._compiler.ir.primitive import BoundPrimitive
from jaxext._compiler.ir.source import UNKNOWN_LINE, SlowPath, TooLarge, Unsupported, source_line
from jaxext._jaxprs.calls import is_library_call
from jaxext.fusion._importer import import_equation
from jaxext.fusion._lockstep import keeps_in_step

#: A longer sort is faster by comparisons than by a network.
_LONGEST_SORT = 128
_SHORT_LOOP = 32
#: The work that other programs may still do after one has failed a check: some seconds' worth.
_OVERRUN = 2**37
#: These go to libraries, so that there is no need to try.
_FOREIGN = {
    "conv_general_dilated": "a convolution",
    "fft": "an FFT",
    "ragged_dot_general": "a ragged product",
}


class Cost(NamedTuple):
    """Of one program: the elements of its largest step, and its work on cut and on uncut values."""

    widest: int
    own: int
    repeated: int


def inside(eqn: Eqn) -> Iterator[Eqn]:
    """An equation and all those inside it."""
    yield eqn
    for jaxpr in _compat.inner_jaxprs(eqn):
        yield from _compat.equations(jaxpr)


def _line(eqn: Eqn, target: Eqn) -> str:
    """The user's line for an equation inside another. JAX's own functions share one trace."""
    inner = (x for jaxpr in _compat.inner_jaxprs(eqn) for x in _compat.open_jaxpr(jaxpr)[0].eqns)
    holder = next((x for x in inner if any(y is target for y in inside(x))), None)
    found = _line(holder, target) if holder and not is_library_call(eqn) else UNKNOWN_LINE
    return source_line(eqn.source_info.traceback) if found == UNKNOWN_LINE else found


def _is_large_product(eqn: Eqn, in_loop: bool) -> bool:
    """XLA's libraries win when all three sides are long, or two are and the third is not tiny.

    In a loop a large matrix is a weight, which they multiply better even by a vector. Elsewhere it
    is likely a temporary, which a kernel never has to write.
    """
    (x, y), ((summed, _), (batch, _)) = (
        map(_compat.shape_of, eqn.invars),
        eqn.params["dimension_numbers"],
    )
    k, count = (math.prod(x[a] for a in axes) for axes in (summed, batch))
    least, middle, _ = sorted([k, *(math.prod(shape) // max(k * count, 1) for shape in (x, y))])
    return least >= 64 or (middle >= 128 and (in_loop or least >= 16))


def has_loop(eqn: Eqn) -> bool:
    return any(x.primitive.name in ("scan", "while") for x in inside(eqn))


def is_heavy(eqn: Eqn) -> bool:
    """Whether an equation does much more work than it takes to read and write its values."""
    return _for_libraries(eqn) is not None or eqn.primitive.name in (
        "kernel_call",
        *linalg.EXPANSIONS,
    )


def _for_libraries(eqn: Eqn) -> SlowPath | None:
    in_loop = has_loop(eqn)
    for x in inside(eqn):
        name, what = x.primitive.name, _FOREIGN.get(x.primitive.name)
        if name == "dot_general" and _is_large_product(x, in_loop):
            what = "a large product"
        elif name in ("sort", "top_k"):
            axis = x.params.get("dimension", x.params.get("axis", -1))
            what = "a long sort" if _compat.shape_of(x.invars[0])[axis] > _LONGEST_SORT else None
        if what:
            line = _line(eqn, x)
            return SlowPath(
                what, line, "XLA's libraries are faster at it", "Nothing needs to change."
            )
    return None


class Piece:
    """An equation as a kernel. Its inputs are the operands that are not literals.

    Attributes:
        obstacle: Why a cut that was tried would not have given JAX's results.
    """

    def __init__(self, eqn: Eqn) -> None:
        self.kernel, self.checks = import_equation(eqn)
        self.axes = Axes(self.kernel)
        self.classes = self.axes.classes
        self.cut = functools.cache(self._cut)
        self.obstacle: SlowPath | None = None

    def _cut(self, roots: frozenset[Axis], local: frozenset[Buffer]) -> tuple[Cut, Cost] | None:
        cut = self.axes.cut(roots, local)
        if cut and self._blurs_checks(cut):
            line = source_line(
                next(x.op.source for c in self.checks for x in self.kernel.uses[c.earliness])
            )
            reason = "only one program for the whole batch is sure to raise the error that JAX does"
            advice = "Carry a flag out of the loop, and check it there."
            self.obstacle = SlowPath("`eqx.error_if`", line, reason, advice)
            return None
        if not cut and len(roots) == 1 and (sums := self.axes.sums_over(roots)):
            reason = "what follows it needs all of it, so the batch runs as one program"
            advice = "If each step only adds it to a total, the batch is shared among the threads."
            line = source_line(sums[0].source)
            self.obstacle = SlowPath("a sum over the batch", line, reason, advice)
        return cut and (cut, self._cost(cut))

    @functools.cached_property
    def ends_soon(self) -> bool:
        """Whether it does so on any values, such as those that have failed a check."""
        return is_counted(self.kernel.body.ops) and work(self.kernel.body) <= _OVERRUN

    def has_local_checks(self, cut: Cut) -> bool:
        """Whether some programs can fail a check while others pass it."""
        return any(check.earliness in cut.local for check in self.checks)

    def _blurs_checks(self, cut: Cut) -> bool:
        """Whether the programs of a cut might miss the error that the whole batch raises."""
        for check in self.checks:
            if check.earliness in cut.sums.deferred or check.message in cut.sums.deferred:
                return True
            for _, (*around, _) in self.kernel.uses[check.earliness]:
                # Under JAX, an element that has left a loop still meets the checks in it.
                if not cut.local.isdisjoint(around):
                    return True
        # A program cannot see that another has failed, and might never end.
        return self.has_local_checks(cut) and not self.ends_soon

    @functools.cached_property
    def _free(self) -> set[nodes.Op]:
        """The copies that go away when values are updated in place, or indexed where they lie."""
        updates = Updates(self.kernel)
        copies = [op for op in updates.copies.values() if updates.dies_at(op.x, op)]
        return {*copies, *(x.op for x in updates.loads if x.op)}

    def _cost(self, cut: Cut) -> Cost:
        widest = own = repeated = 0
        for op, parents in self.kernel.sites:
            if isinstance(op, nodes.MemoryOp):
                is_edge = op.place.is_whole and op.place.buffer in self.kernel.arguments
                if is_edge or op in self._free:
                    continue
                size, is_cut = op.place.access.size, op in cut.axes
            elif isinstance(op, nodes.MapOp | nodes.DotOp):
                size, is_cut = op.result.size, op.result in cut.axes or op in cut.sums.ops
                if op.result in self.axes.formulas and size > 1:
                    continue
            elif isinstance(op, nodes.ReduceOp | nodes.ReshapeOp):
                size, is_cut = op.x.size, (op, 0) in cut.axes
            else:
                continue
            steps = size * (op.a.shape[-1] if isinstance(op, nodes.DotOp) else max(own_cost(op), 1))
            steps *= math.prod(map(trips, nodes.loops_among(parents)))
            shrinks = is_cut and not (isinstance(op, nodes.DotOp) and op in cut.sums.ops)
            widest = max(widest, size // cut.length if shrinks else size)
            own, repeated = (
                (own + steps // cut.length, repeated) if is_cut else (own, repeated + steps)
            )
        return Cost(widest, own, repeated)

    @property
    def is_scalar_loop(self) -> bool:
        """Whether it is one short loop over scalars, which XLA too compiles as a whole."""
        ops = [op for op, parents in self.kernel.sites if parents]
        is_plain = lambda op: not op.blocks and all(x.size <= 1 for x in (*op.args, *op.results))
        return len(ops) <= _SHORT_LOOP and all(map(is_plain, ops))


class Pieces:
    """Equal equations, such as those of a model's layers, share a piece."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Piece | SlowPath] = {}

    def __getitem__(self, eqn: Eqn) -> Piece | SlowPath:
        operands = tuple(
            (x.aval, np.asarray(x.val).tobytes()) if isinstance(x, core.Literal) else x.aval
            for x in eqn.invars
        )
        key = BoundPrimitive(eqn.primitive, eqn.params, ()), operands, keeps_in_step(eqn)
        if key not in self._known:
            self._known[key] = _for_libraries(eqn) or _attempt(eqn)
        return self._known[key]


def _attempt(eqn: Eqn) -> Piece | SlowPath:
    name, line = f"`{eqn.primitive.name}`", source_line(eqn.source_info.traceback)
    move = "Move it out of the loop, or write it with other operations."
    if effect := next((x for x in reversed(list(inside(eqn))) if _compat.has_effects(x)), None):
        line = _line(eqn, effect)
        return SlowPath(
            f"`{effect.primitive.name}`", line, "it has a side effect", "Move it out of the loop."
        )
    if not all(_compat.is_plain_array(x.aval) for x in (*eqn.invars, *eqn.outvars)):
        return SlowPath(name, line, "it takes or gives something other than an array", move)
    try:
        return Piece(eqn)
    except Unsupported as error:
        where = line if (own := source_line(error.source)) == UNKNOWN_LINE else own
        return SlowPath(error.what, where, "the `cpu` back end lacks it", move)
    except (TooLarge, RecursionError):
        return SlowPath(
            name, line, "it is too long to compile", "Turn Python loops into `lax.scan`."
        )
    except Exception as error:  # Whatever JAX can run must still run, so XLA takes it.
        if is_strict():
            raise
        return SlowPath(name, line, f"it could not be imported ({error})", move)
