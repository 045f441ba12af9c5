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
from jaxext._compiler.ir.primitive import MARKERS
from jaxext._compiler.machine import Machine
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
_FACTORISATIONS = {"cholesky", "lu", "triangular_solve"}
_INSTRUCTIONS = INSTRUCTIONS | dict.fromkeys(("erf", "exp2", "logistic"), INSTRUCTIONS["exp"])
#: Threefry has twenty rounds of five instructions.
_INSTRUCTIONS |= dict.fromkeys(("random_bits", "random_fold_in", "random_split"), 100)


def product_sides(eqn: Eqn) -> tuple[int, list[int]]:
    """The matrices in the batch of a `dot_general`, and its three sides from the shortest."""
    (x, y), ((summed, _), (batch, _)) = map(shape_of, eqn.invars), eqn.params["dimension_numbers"]
    k, count = (math.prod(x[a] for a in axes) for axes in (summed, batch))
    return count, sorted([k, *(math.prod(shape) // max(k * count, 1) for shape in (x, y))])


def _is_identity(eqn: Eqn) -> bool:
    """Whether XLA drops an equation, as it only renames a value or works on one element."""
    if eqn.primitive.name in _REDUCTIONS:
        return all(shape_of(eqn.invars[0])[axis] == 1 for axis in eqn.params["axes"])
    if eqn.primitive.name == "sort":
        return shape_of(eqn.invars[0])[eqn.params["dimension"]] <= 1
    return eqn.primitive.name in _RENAMES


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

    def fused(self, name: str, aval: Aval, times: int) -> None:
        shape, nbytes = getattr(aval, "shape", ()), _compat.nbytes(aval)
        part = times / self.threads(nbytes)
        row = next((n for n in reversed(shape) if n > 1), 1)
        elements, instructions = part * math.prod(shape), _INSTRUCTIONS.get(name, 1)
        if name in _SCALAR_FUNCTIONS:
            self.load["scalar function"] += elements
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
        load["library product"] += vectors / threads
        load["library row"] += count * sides[2] / threads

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
            load["indexed element"] += math.prod(shape_of(eqn.invars[2]))
        elif name == "dynamic_update_slice":
            self.store(eqn.invars[1].aval)
        elif name == "sort":
            load["library call"] += 1
            load["comparison"] += size * math.log2(shape[eqn.params["dimension"]])
        elif name in _FACTORISATIONS:
            load["library call"] += 1
            load["library matrix"] += math.prod(shape[:-2])
            load["factorisation term"] += shape[-1] * math.prod(shape_of(eqn.outvars[0]))
        elif name == "custom_linear_solve":
            add_load(load, _jaxpr_load(eqn.params["jaxprs"].solve, self.machine, True))
        elif name == "pure_callback":  # In a region it is a check's, which only runs to raise.
            load.setdefault("library call", 0)  # Yet a loop around it is not compiled whole.
        else:
            load[f"unknown {name}"] += 1

    def equations(self, eqns: Sequence[Eqn], outputs: Iterable[core.Var]) -> None:
        readers = collections.Counter(x for eqn in eqns for x in set(variables(eqn.invars)))
        stored, fused = set(outputs), collections.Counter()
        made: dict[core.Var, bool] = {}  # Whether a fusion that gives it is costly to repeat.
        for eqn in eqns:
            name, operands = eqn.primitive.name, variables(eqn.invars)
            if inner := calls.callee(eqn, _CALLS):
                add_load(self.load, _jaxpr_load(inner, self.machine, False))
            elif _is_identity(eqn):
                pass
            elif name not in _FUSED:
                self.unfused(eqn)
                if name in _REDUCTIONS or name in ("dot_general", "sort", *_FACTORISATIONS):
                    self.store(eqn.outvars[0].aval)
                stored.update(operands)
                continue
            else:
                fused[name, eqn.outvars[0].aval] += len(eqn.outvars)
            is_costly = name in COSTLY or any(map(made.get, operands))
            for x in eqn.outvars:
                made[x] = is_costly and readers[x] <= 1
                if is_costly and readers[x] > 1:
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
