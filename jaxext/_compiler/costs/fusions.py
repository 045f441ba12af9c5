"""Find which values XLA keeps in memory, and how much of the others its fusions compute."""

import collections
import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from jaxext import _compat
from jaxext._compat import Eqn, Jaxpr, core, shape_of
from jaxext._compiler.ir.primitive import MARKERS, SOLVES
from jaxext._compiler.machine import GENERIC
from jaxext._jaxprs import calls
from jaxext._jaxprs.costs import ALIASES, CHEAP, COSTLY
from jaxext._jaxprs.flat import variables

CALLS = calls.TRANSPARENT_CALLS | calls.CUSTOM_CALLS
REARRANGEMENTS = {"concatenate", "pad", "rev", "stack", "transpose"}
REDUCTIONS = {"reduce_max", "reduce_min", "reduce_sum"}
SMALL_REDUCTIONS = {"argmax", "argmin", "reduce_and", "reduce_or", "reduce_prod"}
CUMULATIVE = {"cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"}
_RENAMES = {*ALIASES, *MARKERS, "empty", "empty2", "random_unwrap", "random_wrap"} - SOLVES
_VIEWS = {*_RENAMES, "slice"}
_FUSED = {
    *(*CHEAP, *COSTLY, *REARRANGEMENTS),
    *"bitcast_convert_type dynamic_slice gather is_finite nextafter population_count".split(),
    *"random_bits random_fold_in random_split shift_left shift_right_arithmetic".split(),
    *"shift_right_logical unstack atan2 conj real imag complex".split(),
    *"clz eq_to fma fmuladd le_to lt_to mulhi polynomial threefry2x32".split(),
}
#: A library sums this many elements or more. It computes them too, unless that takes one of these.
LIBRARY_REDUCTION = 2**12
_NOT_IN_LIBRARY = {*"concatenate dynamic_slice gather pad rev select_n slice stack".split()}
_LIBRARY_FLOATS = "bfloat16", "float32", "float64"
#: XLA stores a value if its readers would compute each cell so many times.
_OVERLAP = 1.75


class Fusions(NamedTuple):
    """How XLA runs some equations.

    Attributes:
        parts: The part of each value that is computed, which is little if only a slice is taken.
        stored: The values at the ends of fusions.
        inside: The values inside fusions, under all their names.
        summed: The values that the library of sums computes on its way.
    """

    parts: dict[core.Var, float]
    stored: Collection[core.Var]
    inside: Collection[core.Var]
    summed: Collection[core.Var]

    def part(self, eqn: Eqn) -> float:
        return max((self.parts.get(x, 1) for x in eqn.outvars), default=1)

    def is_sliced(self, eqn: Eqn) -> bool:
        """Whether XLA skips most of an equation."""
        return self.part(eqn) < 1 / 4


def sorted_length(eqn: Eqn) -> int:
    return shape_of(eqn.invars[0])[eqn.params.get("dimension", eqn.params.get("axis", -1))]


def is_identity(eqn: Eqn) -> bool:
    """Whether XLA drops an equation, as it only renames a value or works on one element."""
    if eqn.primitive.name in REDUCTIONS:
        return all(shape_of(eqn.invars[0])[axis] == 1 for axis in eqn.params["axes"])
    if eqn.primitive.name in ("sort", "top_k", *CUMULATIVE):
        return sorted_length(eqn) <= 1
    return eqn.primitive.name in _RENAMES


def is_fused(eqn: Eqn) -> bool:
    if inner := calls.callee(eqn, CALLS):
        return _is_one_fusion(inner)
    if eqn.primitive.name in ("conv_general_dilated", "dot_general"):  # It may only scale.
        sizes = sorted(math.prod(shape_of(x)) for x in (*eqn.invars, *eqn.outvars))
        return sizes[0] == 1 and sizes[1] == sizes[2] == math.prod(shape_of(eqn.outvars[0]))
    return eqn.primitive.name in _FUSED or is_identity(eqn)


@_compat.weakref_lru_cache
def _is_one_fusion(jaxpr: Jaxpr) -> bool:
    return all(map(is_fused, _compat.open_jaxpr(jaxpr)[0].eqns))


def _is_plain_arithmetic(eqn: Eqn) -> bool:
    is_float = all(str(getattr(x.aval, "dtype", "")) in _LIBRARY_FLOATS for x in eqn.outvars)
    return is_float and eqn.primitive.name not in _NOT_IN_LIBRARY and not calls.callee(eqn, CALLS)


def is_library_sum(eqn: Eqn) -> bool:
    if eqn.primitive.name not in REDUCTIONS:
        return False
    is_float = _compat.physical_type(eqn.invars[0].aval)[1].kind not in "biu"
    return is_float and math.prod(shape_of(eqn.invars[0])) >= LIBRARY_REDUCTION


def _computes(eqn: Eqn, is_foreign: bool) -> bool:
    """Whether an equation that ends a fusion computes its operands itself."""
    name = eqn.primitive.name
    if is_library_sum(eqn):
        return not is_foreign
    return name in REDUCTIONS or name in SMALL_REDUCTIONS


def _parts_read(eqns: Sequence[Eqn], outputs: Iterable[core.Var]) -> dict[core.Var, float]:
    parts = dict.fromkeys(outputs, 1.0)
    for eqn in reversed(eqns):
        name, part = eqn.primitive.name, max((parts.get(x, 1) for x in eqn.outvars), default=1)
        if name in ("slice", "dynamic_slice"):
            part *= _compat.nbytes(eqn.outvars[0].aval) / max(_compat.nbytes(eqn.invars[0].aval), 1)
        elif not is_fused(eqn):
            part = 1
        for x in variables(eqn.invars):
            is_index = name == "dynamic_slice" and x is not eqn.invars[0]
            parts[x] = max(parts.get(x, 0), 1 if is_index else part)
    return parts


def _stencil_inputs(eqns: Sequence[Eqn]) -> set[core.Var]:
    """The computed values that are read at several offsets, and their rolled copies."""
    sliced, whole = collections.defaultdict[core.Var, float](float), set[core.Var]()
    sources: dict[core.Var, core.Var] = {}
    for eqn in eqns:
        if eqn.primitive.name == "slice" and isinstance(x := eqn.invars[0], core.Var):
            sliced[x] += _compat.nbytes(eqn.outvars[0].aval) / max(_compat.nbytes(x.aval), 1)
            sources[eqn.outvars[0]] = x
        elif eqn.primitive.name != "concatenate":
            whole.update(variables(eqn.invars))
    made = (
        x for eqn in eqns if eqn.primitive.name not in _VIEWS for x in eqn.outvars if x in sliced
    )
    found = {x for x in made if sliced[x] + (x in whole) > _OVERLAP}
    joins = (eqn for eqn in eqns if eqn.primitive.name == "concatenate")
    rolls = (eqn for eqn in joins if all(sources.get(x) in found for x in variables(eqn.invars)))
    return found.union(eqn.outvars[0] for eqn in rolls)


def _even_row(operand: Sequence[int], result: Sequence[int]) -> int:
    """The cells of the last axes of a result, along all or none of which an operand repeats."""
    pairs = [(m == n, n) for m, n in zip(operand, result, strict=True) if n > 1][::-1]
    return math.prod(n for _, n in itertools.takewhile(lambda x: x[0] == pairs[0][0], pairs))


def short_rows(eqns: Sequence[Eqn], fusions: Fusions) -> float:
    """Those that the library of sums computes one by one, as a broadcast keeps them apart."""
    rows, count = dict[core.Var, int](), 0.0
    for eqn in (x for x in eqns if x.outvars and x.outvars[0] in fusions.summed):
        shape, operands = shape_of(result := eqn.outvars[0]), variables(eqn.invars)
        shapes = [shape_of(x) for x in operands]
        if (kept := eqn.params.get("broadcast_dimensions")) is not None:
            sizes = dict(zip(kept, shape_of(eqn.invars[0]), strict=True))
            shapes = [[sizes.get(a, 1) for a in range(len(shape))]]
        own = (_even_row(x, shape) for x in shapes if len(x) == len(shape))
        inherited = (rows[x] for x in operands if x in rows and shape_of(x) == shape)
        rows[result] = row = min((*own, *inherited), default=math.prod(shape))
        if kept is None and row < min(GENERIC.lanes, math.prod(shape)):
            count += math.prod(shape) / row
    return count


def fusions_of(eqns: Sequence[Eqn], outputs: Collection[core.Var]) -> Fusions:
    """Those of some equations that must store their `outputs`."""
    renamed: dict[core.Var, core.Var] = {}
    readers: list[tuple[Eqn, set[core.Var]]] = []
    for eqn in eqns:
        operands = [renamed.get(x, x) for x in variables(eqn.invars)]
        if is_identity(eqn):
            renamed.update(zip(eqn.outvars, operands, strict=False))
        else:
            readers.append((eqn, set(operands)))
    counts = collections.Counter(x for _, operands in readers for x in operands)
    parts, needed = _parts_read(eqns, outputs), {renamed.get(x, x) for x in outputs}
    needed |= {renamed.get(x, x) for x in _stencil_inputs(eqns)}
    made: dict[core.Var, bool] = {}  # Whether a fusion that gives it is costly to repeat.
    foreign: set[core.Var] = set()  # What a library cannot compute from stored values.
    for eqn, operands in readers:
        if not (is_fused(eqn) or calls.callee(eqn, CALLS)):
            needed |= {x for x in operands if counts[x] > 1 or not _computes(eqn, x in foreign)}
            continue
        size = max((math.prod(shape_of(x)) for x in eqn.outvars), default=0)
        inherits = any(math.prod(shape_of(x)) == size for x in operands & foreign)
        if inherits or size < LIBRARY_REDUCTION or not _is_plain_arithmetic(eqn):
            foreign.update(eqn.outvars)
        is_costly = eqn.primitive.name in COSTLY or any(map(made.get, operands))
        for x in eqn.outvars:
            made[x] = is_costly and counts[x] <= 1
            if is_costly and counts[x] > 1 and parts.get(x, 1) == 1:
                needed.add(x)
    inside = made.keys() - needed
    inside |= {x for x, source in renamed.items() if source in inside}
    summed: set[core.Var] = set()
    for eqn, operands in reversed(readers):
        if is_library_sum(eqn) or not summed.isdisjoint(eqn.outvars):
            summed |= (made.keys() & operands) - foreign
    return Fusions(parts, made.keys() & needed, inside, summed)
