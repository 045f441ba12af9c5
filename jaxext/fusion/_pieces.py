"""For each equation: whether it can be compiled, where it can be cut, and what it costs."""

import collections
import functools
from collections.abc import Collection, Hashable, Sequence

import numpy as np

from jaxext import _compat
from jaxext._compat import Eqn, Jaxpr, core
from jaxext._compiler.analysis.work import is_counted, program_work
from jaxext._compiler.costs.choices import FOREIGN, is_mostly_libraries, library_work
from jaxext._compiler.costs.steps import Cost, cost_of, steps_of
from jaxext._compiler.costs.xla import multiplies_much
from jaxext._compiler.cutting.axes import Axes, Cut
from jaxext._compiler.cutting.tables import OutputTable, scattering_to_output
from jaxext._compiler.frontend.borrowed import hidden_jaxpr
from jaxext._compiler.frontend.expansions import MATRICES
from jaxext._compiler.ir.nodes import Buffer, LoopOp
from jaxext._compiler.ir.primitive import BoundPrimitive
from jaxext._compiler.ir.source import (
    NO_ADVICE,
    UNKNOWN_LINE,
    SlowPath,
    TooLarge,
    Unsupported,
    source_line,
)
from jaxext._jaxprs.calls import LOOP_BODIES, is_library_call
from jaxext.fusion._divisions import as_product
from jaxext.fusion._faults import fault
from jaxext.fusion._importer import Imported, import_equation
from jaxext.fusion._lockstep import keeps_in_step

#: Proving a cut sound takes a walk of the kernel, so only so many are tried for one piece.
_MOST_CUTS = 48
#: The work that other programs may still do after one has failed a check: some seconds' worth.
_OVERRUN = 2**37
#: These import alike whatever their literals are, and the builder folds those later.
_ARITHMETIC = frozenset(
    "add broadcast_in_dim convert_element_type div eq ge gt le lt max min mul ne sub".split()
)
_PUBLIC_NAMES = {"debug_callback": "jax.debug.callback", "debug_print": "jax.debug.print"}
_RARELY = "Move it out of the loop, or into a `lax.cond` that few steps take."
#: These do nothing with a sum but give it, so each program can add its own terms to an output.
_PLAIN_SUMS = "dot_general", "reduce_sum"
_NOTABLE = {*LOOP_BODIES, *FOREIGN}


def notable(eqn: Eqn) -> list[Eqn]:
    """The loops, library routines and side effects among an equation and those inside it."""
    found = [eqn] if eqn.primitive.name in _NOTABLE or eqn.effects else []
    for jaxpr in [hidden] if (hidden := hidden_jaxpr(eqn)) else _compat.inner_jaxprs(eqn):
        found += _notable_in(jaxpr)
    return found


@_compat.weakref_lru_cache
def _notable_in(jaxpr: Jaxpr) -> list[Eqn]:
    eqns = _compat.open_jaxpr(jaxpr)[0].eqns
    return list({id(x): x for eqn in eqns for x in notable(eqn)}.values())


def _line(eqn: Eqn, target: Eqn) -> str:
    """The user's line for an equation inside another. JAX's own functions share one trace."""
    inner = (x for jaxpr in _compat.inner_jaxprs(eqn) for x in _compat.open_jaxpr(jaxpr)[0].eqns)
    holder = next((x for x in inner if any(y is target for y in notable(x))), None)
    found = _line(holder, target) if holder and not is_library_call(eqn) else UNKNOWN_LINE
    return source_line(eqn.source_info.traceback) if found == UNKNOWN_LINE else found


def has_loop(eqn: Eqn) -> bool:
    return any(x.primitive.name in LOOP_BODIES for x in notable(eqn))


def is_heavy(eqn: Eqn) -> bool:
    """Whether an equation does much more work than it takes to read and write its values."""
    is_routine = eqn.primitive.name in ("kernel_call", "fft", *MATRICES)
    return is_routine or multiplies_much(eqn) or for_libraries(eqn) is not None


def for_libraries(eqn: Eqn) -> tuple[Eqn, str] | None:
    """The first equation in another that is left to XLA's libraries, and what it is."""
    found = next(((x, what) for x in notable(eqn) if (what := library_work(x))), None)
    return None if found and has_loop(eqn) and not is_mostly_libraries(eqn) else found


def _is_open(eqn: Eqn, x: core.Atom) -> bool:
    """Whether an operand is a literal that its piece takes as an input, to serve any other too."""
    is_scalar = isinstance(x, core.Literal) and not _compat.shape_of(x)
    return is_scalar and eqn.primitive.name in _ARITHMETIC


class Piece:
    """An equation as a kernel.

    Attributes:
        inputs: The kernel's input for each operand that is a variable.
        literals: By position, the inputs for literals whose values the kernel leaves open.
        table: Its result, if all programs scatter into that.
        is_routine: Whether it does the work of one of XLA's libraries, in loops of its own.
        obstacle: Why a cut that was tried would not have given JAX's results.
    """

    def __init__(
        self,
        imported: Imported,
        inputs: list[Buffer],
        literals: dict[int, Buffer],
        table: OutputTable | None = None,
    ) -> None:
        self.kernel, self.checks = imported
        self.inputs, self.literals, self.table = inputs, literals, table
        self.axes = Axes(self.kernel, table and table.output)
        self.is_routine = self.kernel.name in FOREIGN and bool(self.kernel.find(LoopOp))
        self.steps = steps_of(self.axes)
        self.obstacle: SlowPath | None = None
        self._cuts: dict[tuple[frozenset[int], frozenset[Buffer]], Cut | None] = {}
        self._costs: dict[tuple[frozenset[int], ...], tuple[int, Cost] | None] = {}

    @functools.cached_property
    def scattering(self) -> "Piece | None":
        """The same piece with its result as a table, if it builds that by scatters."""
        found = scattering_to_output(self.kernel)
        if found is None or found[1].start in self.literals.values():
            return None
        return Piece(Imported(found[0], self.checks), self.inputs, self.literals, found[1])

    def cost(self, classes: frozenset[int], outer: frozenset[int]) -> tuple[int, Cost] | None:
        """The length and the cost of a cut, which are known sooner than whether it is sound."""
        if (key := (classes, outer)) not in self._costs:
            n = self.axes.length(classes)
            self._costs[key] = (n, cost_of(self.steps, classes, n, outer)) if n else None
        return self._costs[key]

    def outer_cut(self, classes: frozenset[int]) -> Cut | None:
        """The cut along some classes, if another can be made inside it."""
        is_plain = not (self.table or self.checks or self.kernel.functions)
        cut = self.cut(classes) if is_plain else None
        if not cut or cut.local or cut.sums.tapes:
            return None
        return cut if not cut.sums.ops or self.kernel.name in _PLAIN_SUMS else None

    def cut(self, classes: frozenset[int], local: frozenset[Buffer] = frozenset()) -> Cut | None:
        """The cut along some classes, if it is known to give JAX's results."""
        key = classes, local
        if key not in self._cuts and (len(self._cuts) < _MOST_CUTS or not classes):
            self._cuts[key] = self._sound_cut(classes, local)
        return self._cuts.get(key)

    def _sound_cut(self, classes: frozenset[int], local: frozenset[Buffer]) -> Cut | None:
        cut = self.axes.cut(classes, local)
        if cut and self._blurs_checks(cut):
            line = source_line(
                next(x.op.source for c in self.checks for x in self.kernel.uses[c.earliness])
            )
            reason = "only one program for the whole batch is sure to raise the error that JAX does"
            advice = "Carry a flag out of the loop, and check it there."
            self.obstacle = SlowPath("`eqx.error_if`", line, reason, advice)
            return None
        if not cut and len(classes) == 1 and (sums := self.axes.sums_over(classes)):
            reason = "what follows it needs all of it, so the batch runs as one program"
            advice = "If each step only adds it to a total, the batch is split among the threads."
            line = source_line(sums[0].source)
            self.obstacle = SlowPath("a sum over the batch", line, reason, advice)
        return cut

    def largest_cuts(self, lengths: Collection[int]) -> list[frozenset[int]]:
        """For the classes of some lengths, the sound cuts that take in as many others as they can.

        Parts of a batch that never meet, such as a counter, have classes of their own.
        """
        peers = collections.defaultdict(list)
        for x, length in self.axes.classes.items():
            peers[length].append(x)
        found, covered = [], set()
        for x, length in self.axes.classes.items():
            if x in covered or length not in lengths:
                continue
            others = sorted(peers[length], key=covered.__contains__)  # So that few cuts cover all.
            alone, classes = frozenset([x]), self.axes.extended([x], others)
            if not self.cut(classes):
                classes = self._widened(alone, others) if self.cut(alone) else frozenset()
            if classes:
                found.append(classes)
                covered |= classes
            elif len(self._cuts) >= _MOST_CUTS:
                break
        return found

    def _widened(self, classes: frozenset[int], others: Sequence[int]) -> frozenset[int]:
        """Add what can be added to a sound cut. Bisection finds the few that cannot."""
        if self.cut(wider := self.axes.extended(classes, others)):
            return wider
        if (half := len(others) // 2) == 0 or len(self._cuts) >= _MOST_CUTS:
            return classes
        return self._widened(self._widened(classes, others[:half]), others[half:])

    @functools.cached_property
    def ends_soon(self) -> bool:
        """Whether it does so on any values, such as those that have failed a check."""
        return is_counted(self.kernel.body.ops) and program_work(self.kernel) <= _OVERRUN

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


def _import(eqn: Eqn) -> Piece:
    opened = [core.Var(x.aval) if _is_open(eqn, x) else x for x in eqn.invars]
    imported = import_equation(eqn.replace(invars=opened))
    positions = [k for k, x in enumerate(opened) if isinstance(x, core.Var)]
    inputs = dict(zip(positions, imported.kernel.inputs, strict=True))
    literals = {k: inputs[k] for k in inputs if opened[k] is not eqn.invars[k]}
    return Piece(imported, [x for k, x in inputs.items() if k not in literals], literals)


class Pieces:
    """Equal equations, such as those of a model's layers, share a piece.

    Unless it `leaves_libraries` their work, it refuses only what cannot be compiled.
    """

    def __init__(self, leaves_libraries: bool = True) -> None:
        self._leaves_libraries = leaves_libraries
        self._known: dict[Hashable, Piece | SlowPath] = {}
        self._asked: dict[Eqn, Piece | SlowPath] = {}

    def __getitem__(self, eqn: Eqn) -> Piece | SlowPath:
        if eqn in self._asked:
            return self._asked[eqn]
        asked, eqn, operands = eqn, as_product(eqn), []
        for x in eqn.invars:
            if isinstance(x, core.Var):
                operands.append(x.aval)
            else:
                operands.append((x.aval, _is_open(eqn, x) or np.asarray(x.val).tobytes()))
        key = BoundPrimitive(eqn), *operands, keeps_in_step(eqn)
        if (found := self._known.get(key)) is None:
            found = self._known[key] = (
                self._leaves_libraries and library_refusal(eqn)
            ) or _attempt(eqn)
        self._asked[asked] = found
        return found


def library_refusal(eqn: Eqn) -> SlowPath | None:
    if found := for_libraries(eqn):
        return SlowPath(
            found[1], _line(eqn, found[0]), "XLA's libraries are as fast at it", NO_ADVICE
        )
    return None


def _attempt(eqn: Eqn) -> Piece | SlowPath:
    def refusal(reason: str, advice: str) -> SlowPath:
        line = source_line(eqn.source_info.traceback)
        return SlowPath(f"`{eqn.primitive.name}`", line, reason, advice)

    move = "Move it out of the loop, or write it with other operations."
    if effects := list(filter(_compat.has_effects, notable(eqn))):
        name, line = effects[-1].primitive.name, _line(eqn, effects[-1])  # The last is innermost.
        if any(isinstance(x.aval, _compat.AbstractRef) for x in effects[-1].invars):
            reason, advice = "it was made outside the loop", "Carry its value through the loop."
            return SlowPath("a `Ref`", line, reason, advice)
        return SlowPath(f"`{_PUBLIC_NAMES.get(name, name)}`", line, "it has a side effect", _RARELY)
    if not all(_compat.is_plain_array(x.aval) for x in (*eqn.invars, *eqn.outvars)):
        return refusal("it takes or gives something other than an array", move)
    try:
        return _import(eqn)
    except Unsupported as error:
        if (line := source_line(error.source)) == UNKNOWN_LINE:
            line = source_line(eqn.source_info.traceback)
        if error.what.endswith("callback`"):
            return SlowPath(error.what, line, "it calls Python", _RARELY)
        return SlowPath(error.what, line, "the `cpu` back end lacks it", move)
    except (TooLarge, RecursionError):
        return refusal("it is too long to compile", "Turn Python loops into `lax.scan`.")
    except Exception as error:
        return fault(f"`{eqn.primitive.name}`", source_line(eqn.source_info.traceback), error)
