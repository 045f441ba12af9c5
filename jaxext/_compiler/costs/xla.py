"""Estimate the time that XLA takes for some equations on a CPU.

XLA fuses elementwise chains, and stores only the values that something else needs. Its runtime
calls each fusion, unless it has compiled the loop around it whole. Libraries run the products and
reductions that are not tiny, and threads split a step that is large.
"""

import collections
import math
from collections.abc import Collection, Iterable, Sequence

import jax

from jaxext import _compat
from jaxext._compat import Aval, Eqn, Jaxpr, core, shape_of
from jaxext._compiler.analysis.work import GUESSED_TRIPS, INSTRUCTIONS
from jaxext._compiler.costs.rates import Load, add_load, add_traffic
from jaxext._compiler.frontend import borrowed, lapack, linalg
from jaxext._compiler.frontend.expansions import MATRICES
from jaxext._compiler.ir.primitive import MARKERS
from jaxext._compiler.machine import GENERIC, Machine
from jaxext._jaxprs import calls
from jaxext._jaxprs.costs import ALIASES, CHEAP, COSTLY
from jaxext._jaxprs.flat import variables

# These are XLA's own thresholds, as its compiled programs show them.
_BYTES_PER_THREAD, _LIBRARY_REDUCTION, _LIBRARY_SIDE = 2**18, 2**12, 8
#: The bytes that a step may touch if its loop is to be compiled whole.
_WHOLE_BYTES = math.inf if jax.__version_info__ >= (0, 12) else 2**10

_CALLS = calls.TRANSPARENT_CALLS | calls.CUSTOM_CALLS
_RENAMES = {*ALIASES, *MARKERS, "empty", "empty2", "random_unwrap", "random_wrap"}
_SCALAR_FUNCTIONS = {"atan2", "cbrt", "cos", "pow", "sin", "tan"}
_REARRANGEMENTS = {"concatenate", "pad", "rev", "stack", "transpose"}
_FUSED = {
    *(*CHEAP, *COSTLY, *_SCALAR_FUNCTIONS, *_REARRANGEMENTS),
    *"bitcast_convert_type dynamic_slice gather is_finite nextafter population_count".split(),
    *"random_bits random_fold_in random_split shift_left shift_right_arithmetic".split(),
    *"shift_right_logical unstack".split(),
}
_REDUCTIONS = {"reduce_max", "reduce_min", "reduce_sum"}
_SMALL_REDUCTIONS = {"argmax", "argmin", "reduce_and", "reduce_or", "reduce_prod"}
_CUMULATIVE = {"cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"}
_POOLS = {"reduce_window", "reduce_window_max", "reduce_window_min", "reduce_window_sum"}
#: About the scalar functions that each element of these takes.
_ITERATIVE = dict.fromkeys(borrowed.NAMES, 40) | {
    "random_gamma": 200,
    "random_gamma_grad": 200,
    "digamma": 3,
    "lgamma": 3,
    "polygamma": 20,
    "zeta": 20,
}
_STORING = {"conv_general_dilated", "dot_general", "fft", "sort", *_CUMULATIVE, *_POOLS, *MATRICES}
#: The events in which a kernel is no faster than XLA.
LIBRARY_EVENTS = "large product", "large factorisation term", "transform term", "convolution"
#: The columns of the block of a product that stays in registers.
_BLOCK = 4 * GENERIC.lanes
_INSTRUCTIONS = INSTRUCTIONS | dict.fromkeys(("erf", "exp2", "logistic"), INSTRUCTIONS["exp"])
#: Threefry has twenty rounds of five instructions.
_INSTRUCTIONS |= dict.fromkeys(("random_bits", "random_fold_in", "random_split"), 100)


def product_sides(eqn: Eqn) -> tuple[int, list[int]]:
    """The matrices in the batch of a `dot_general`, and its three sides from the shortest."""
    (x, y), ((summed, _), (batch, _)) = map(shape_of, eqn.invars), eqn.params["dimension_numbers"]
    k, count = (math.prod(x[a] for a in axes) for axes in (summed, batch))
    return count, sorted([k, *(math.prod(shape) // max(k * count, 1) for shape in (x, y))])


def is_large_product(eqn: Eqn) -> bool:
    """Whether all three sides are long, or two are and the third is not tiny."""
    least, middle, _ = product_sides(eqn)[1]
    return least >= _BLOCK or (middle >= 2 * _BLOCK and least >= GENERIC.lanes)


def is_large_factorisation(eqn: Eqn) -> bool:
    """Whether a kernel would call LAPACK for a primitive of linear algebra, as XLA does."""
    name, avals = eqn.primitive.name, [x.aval for x in eqn.invars]
    if name == "qr":
        name, avals = "geqrf", avals[:1]
    if name not in linalg.EXPANSIONS or name == "eigh" or eqn.params.get("compute_uv"):
        return True
    return not linalg.is_small(name, *avals, **eqn.params)  # pyright: ignore[reportArgumentType]


def _sorted_length(eqn: Eqn) -> int:
    return shape_of(eqn.invars[0])[eqn.params.get("dimension", eqn.params.get("axis", -1))]


def _is_identity(eqn: Eqn) -> bool:
    """Whether XLA drops an equation, as it only renames a value or works on one element."""
    if eqn.primitive.name in _REDUCTIONS:
        return all(shape_of(eqn.invars[0])[axis] == 1 for axis in eqn.params["axes"])
    if eqn.primitive.name in ("sort", "top_k"):
        return _sorted_length(eqn) <= 1
    return eqn.primitive.name in _RENAMES


def _is_fused(eqn: Eqn) -> bool:
    if inner := calls.callee(eqn, _CALLS):
        return _is_one_fusion(inner)
    return eqn.primitive.name in _FUSED or eqn.primitive.name in _RENAMES


@_compat.weakref_lru_cache
def _is_one_fusion(jaxpr: Jaxpr) -> bool:
    return all(map(_is_fused, _compat.open_jaxpr(jaxpr)[0].eqns))


def parts_read(eqns: Sequence[Eqn], outputs: Iterable[core.Var]) -> dict[core.Var, float]:
    """The part of each value that a fusion computes, which is little if only a slice is taken."""
    parts = dict.fromkeys(outputs, 1.0)
    for eqn in reversed(eqns):
        name, part = eqn.primitive.name, max((parts.get(x, 1) for x in eqn.outvars), default=1)
        if name in ("slice", "dynamic_slice"):
            part *= _compat.nbytes(eqn.outvars[0].aval) / max(_compat.nbytes(eqn.invars[0].aval), 1)
        elif not _is_fused(eqn):
            part = 1
        for x in variables(eqn.invars):
            parts[x] = max(parts.get(x, 0), part)
    return parts


class _Estimator:
    def __init__(self, machine: Machine) -> None:
        self.machine, self.load = machine, Load(float)

    def threads(self, nbytes: float) -> int:
        return max(min(int(nbytes) // _BYTES_PER_THREAD, self.machine.cores), 1)

    def store(self, aval: Aval, times: int = 1) -> None:
        """A fusion writes a value, and a later one reads it."""
        nbytes = _compat.nbytes(aval)
        self.load["thunk"] += times
        add_traffic(self.load, nbytes, self.machine, self.threads(nbytes), 2 * times)

    def fused(self, name: str, aval: Aval, times: float) -> None:
        shape, nbytes = getattr(aval, "shape", ()), _compat.nbytes(aval)
        part = times / self.threads(nbytes)
        row = next((n for n in reversed(shape) if n > 1), 1)
        elements, instructions = part * math.prod(shape), _INSTRUCTIONS.get(name, 1)
        is_complex = getattr(getattr(aval, "dtype", None), "kind", None) == "c"
        if name in _SCALAR_FUNCTIONS or (is_complex and instructions > 1):
            self.load["scalar function"] += elements
        elif is_complex:
            self.load["complex element"] += elements
        elif name in _REARRANGEMENTS:
            self.load["rearranged element"] += elements
        elif name == "gather":
            self.load["indexed element"] += elements
        elif row < self.machine.lanes:
            self.load["short row instruction"] += elements * instructions
        else:
            vectors = part * nbytes / self.machine.register_bytes
            self.load["xla instruction"] += vectors * instructions

    def loop(self, eqn: Eqn) -> None:
        step = Load(float)
        for jaxpr in _compat.inner_jaxprs(eqn):
            add_load(step, _jaxpr_load(jaxpr, self.machine, True))
        step["thunk"] += 1  # Its counter or its test.
        if (test := eqn.params.get("cond_jaxpr")) and test.out_avals[0].shape:
            # Under `vmap`, each step selects between all of the old carries and the new.
            for x in eqn.outvars:
                nbytes = _compat.nbytes(x.aval)
                add_traffic(step, nbytes, self.machine, self.threads(nbytes), 4)
                step["thunk"] += 1
        nbytes = sum(step.get(kind, 0) for kind in ("l2 byte", "l3 byte", "memory byte"))
        if "library call" not in step and nbytes < _WHOLE_BYTES:
            step["inline fusion"] += step.pop("thunk")
        else:
            step["loop step"] += 1
        add_load(self.load, step, eqn.params.get("length", GUESSED_TRIPS))

    def product(self, eqn: Eqn) -> None:
        load, (count, sides) = self.load, product_sides(eqn)
        terms, dtype = count * math.prod(sides), _compat.physical_type(eqn.outvars[0].aval)[1]
        if sides[0] <= 2 or sides[2] < _LIBRARY_SIDE:
            load["small product term"] += terms
            return
        vectors = terms * dtype.itemsize / self.machine.register_bytes
        threads = self.threads(vectors)  # A byte of a fusion takes about as long as one of these.
        load["library call"] += 1
        load["library matrix"] += count / threads
        load["large product" if is_large_product(eqn) else "library product"] += vectors / threads
        load["library row"] += count * sides[2] / threads

    def convolution(self, eqn: Eqn) -> None:
        weights, result = shape_of(eqn.invars[1]), math.prod(shape_of(eqn.outvars[0]))
        out, into = (weights[a] for a in eqn.params["dimension_numbers"].rhs_spec[:2])
        terms = result * math.prod(weights) / max(out, 1)
        self.load["library call"] += 4
        if min(out, into) >= _LIBRARY_SIDE:
            vectors = terms / self.machine.lanes
            self.load["convolution"] += vectors / self.threads(vectors)
        else:
            self.load["thin convolution term"] += terms / self.threads(terms)

    def factorisation(self, eqn: Eqn) -> None:
        name, shapes = eqn.primitive.name, [shape_of(x) for x in eqn.invars]
        rank = len(shapes[0]) - (
            1 if name in ("tridiagonal_solve", "lu_pivots_to_permutation") else 2
        )
        count, items = math.prod(shapes[0][:rank]), [shape[rank:] for shape in shapes]
        self.load["library call"] += 1
        self.load["library matrix"] += count
        if is_large_factorisation(eqn) or min(items[0], default=0) > linalg.MAX_SIDE:
            is_complex = _compat.physical_type(eqn.invars[0].aval)[1].kind == "c"
            terms = lapack.terms(lapack.USUAL_ROUTINES.get(name, name), items, is_complex)
            self.load["large factorisation term"] += count * terms
        else:
            self.load["factorisation term"] += count * max(map(math.prod, items))

    def unfused(self, eqn: Eqn) -> None:
        load, name = self.load, eqn.primitive.name
        shape: Sequence[int] = getattr(eqn.invars[0].aval, "shape", []) if eqn.invars else []
        size = math.prod(shape)
        if name in ("scan", "while"):
            self.loop(eqn)
        elif name == "cond":  # As for a kernel, every branch counts.
            for jaxpr in eqn.params["branches"]:
                add_load(load, _jaxpr_load(jaxpr, self.machine, True))
        elif name == "dot_general":
            self.product(eqn)
        elif name in _REDUCTIONS and size >= _LIBRARY_REDUCTION:
            threads = self.threads(_compat.nbytes(eqn.invars[0].aval))
            load["library call"] += 1
            load["library reduced element"] += size / threads
            load["library row"] += math.prod(shape_of(eqn.outvars[0])) / threads
        elif name in _REDUCTIONS or name in _SMALL_REDUCTIONS:
            load["reduced element"] += size / self.threads(_compat.nbytes(eqn.invars[0].aval))
        elif name.startswith("scatter"):
            *rows, depth = shape_of(eqn.invars[1])
            depth += len(eqn.params["dimension_numbers"].operand_batching_dims)
            load["scatter index"] += math.prod(rows) * depth
            load["indexed element"] += math.prod(shape_of(eqn.invars[2]))
        elif name == "dynamic_update_slice":
            self.store(eqn.invars[1].aval)
        elif name in ("sort", "top_k"):
            load["library call"] += 1
            is_radix = name == "sort" and [x.aval.dtype.kind for x in eqn.invars] in (["i"], ["u"])  # pyright: ignore[reportAttributeAccessIssue]
            load["integer comparison" if is_radix else "comparison"] += size * math.log2(
                max(eqn.params.get("k", _sorted_length(eqn)), 2)
            )
        elif name in _CUMULATIVE:
            load["thunk"] += 3
            load["running element"] += size * (1 + 10 * (name == "cumlogsumexp"))
        elif name in _POOLS or name == "select_and_scatter_add":
            places = eqn.invars[0] if name == "select_and_scatter_add" else eqn.outvars[0]
            cells = math.prod((*shape_of(places), *eqn.params["window_dimensions"]))
            load["window cell"] += cells / self.threads(_compat.nbytes(places.aval))
        elif name == "conv_general_dilated":
            self.convolution(eqn)
        elif name == "fft":
            lengths, largest = (
                eqn.params["fft_lengths"],
                max(size, math.prod(shape_of(eqn.outvars[0]))),
            )
            load["library call"] += 4
            load["transform term"] += largest * (math.log2(max(math.prod(lengths), 1)) + 2)
        elif name in MATRICES:
            self.factorisation(eqn)
        elif name in _ITERATIVE:
            load["library call"] += 1
            load["scalar function"] += _ITERATIVE[name] * math.prod(shape_of(eqn.outvars[0]))
        elif name == "custom_linear_solve":
            add_load(load, _jaxpr_load(eqn.params["jaxprs"].solve, self.machine, True))
        elif name == "pure_callback":  # In a region it is a check's, which only runs to raise.
            load.setdefault("library call", 0)  # Yet a loop around it is not compiled whole.
        elif inner := list(_compat.inner_jaxprs(eqn)):
            for jaxpr in inner:
                add_load(load, _jaxpr_load(jaxpr, self.machine, True))
        else:  # It is taken for one pass over its results.
            for x in eqn.outvars:
                if _compat.is_plain_array(x.aval):
                    self.fused(name, x.aval, 1)

    def equations(self, eqns: Sequence[Eqn], outputs: Iterable[core.Var]) -> None:
        readers = collections.Counter(x for eqn in eqns for x in set(variables(eqn.invars)))
        stored, fused = set(outputs), collections.defaultdict[tuple[str, Aval], float](float)
        parts = parts_read(eqns, stored)
        made: dict[core.Var, bool] = {}  # Whether a fusion that gives it is costly to repeat.
        for eqn in eqns:
            name, operands = eqn.primitive.name, variables(eqn.invars)
            part = max((parts.get(x, 1) for x in eqn.outvars), default=1)
            if inner := calls.callee(eqn, _CALLS):
                add_load(
                    self.load,
                    _jaxpr_load(inner, self.machine, False),
                    part if _is_fused(eqn) else 1,
                )
            elif _is_identity(eqn):
                pass
            elif name not in _FUSED or name in _ITERATIVE:
                self.unfused(eqn)
                if name in _REDUCTIONS or name in _STORING:
                    self.store(eqn.outvars[0].aval)
                stored.update(operands)
                continue
            else:
                fused[name, eqn.outvars[0].aval] += part * len(eqn.outvars)
            is_costly = name in COSTLY or any(map(made.get, operands))
            for x in eqn.outvars:
                made[x] = is_costly and readers[x] <= 1
                if is_costly and readers[x] > 1 and part == 1:
                    stored.add(x)
        for (name, aval), times in fused.items():
            self.fused(name, aval, times)
        for aval, times in collections.Counter(x.aval for x in made if x in stored).items():
            self.store(aval, times)


@_compat.weakref_lru_cache
def _jaxpr_load(jaxpr: Jaxpr, machine: Machine, stores_outputs: bool) -> Load:
    body = _compat.open_jaxpr(jaxpr)[0]
    return xla_load(body.eqns, variables(body.outvars) if stores_outputs else (), (), machine)


def xla_load(
    eqns: Sequence[Eqn], outputs: Collection[core.Var], inputs: Iterable[int], machine: Machine
) -> Load:
    """That of some equations, which read `inputs` of so many bytes and store their `outputs`."""
    estimator = _Estimator(machine)
    estimator.equations(eqns, outputs)
    for nbytes in inputs:
        add_traffic(estimator.load, nbytes, machine, estimator.threads(nbytes))
    return estimator.load
