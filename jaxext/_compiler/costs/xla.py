"""Estimate the time that XLA takes for some equations on a CPU.

XLA fuses elementwise chains, and stores only the values that something else needs. Its runtime
calls each fusion, unless it has compiled the loop around it whole. Libraries run the products and
reductions that are not tiny, and threads split a step that is large.
"""

import collections
import math
from collections.abc import Collection, Iterable, Iterator, Sequence

import jax

from jaxext import _compat
from jaxext._compat import Aval, Eqn, Jaxpr, core, shape_of
from jaxext._compiler.analysis.work import GUESSED_TRIPS, INSTRUCTIONS, LONG_ROW, ROUNDING
from jaxext._compiler.costs.fusions import (
    CALLS,
    CUMULATIVE,
    REARRANGEMENTS,
    REDUCTIONS,
    SMALL_REDUCTIONS,
    Fusions,
    fusions_of,
    is_fused,
    is_identity,
    is_library_sum,
    short_rows,
    sorted_length,
)
from jaxext._compiler.costs.rates import Load, add_load, add_traffic
from jaxext._compiler.frontend import borrowed, elimination, fourier, lapack, linalg, windows
from jaxext._compiler.frontend.expansions import MATRICES
from jaxext._compiler.ir.types import is_narrow
from jaxext._compiler.machine import GENERIC, Machine
from jaxext._jaxprs import calls
from jaxext._jaxprs.flat import variables

# These are XLA's own thresholds, as its compiled programs show them.
_BYTES_PER_THREAD, LIBRARY_SIDE = 2**18, 8
#: A longer cumulative sum is done in blocks, and then among them.
_SHORT_RUN = 16
_UNROLLED_TERMS = 24
#: To pass over so many short rows takes the library of sums as long as to finish one.
_ROWS_AT_ONCE = 4
#: Its fusions use no wider vectors, even with AVX-512.
_VECTOR_BYTES = 32
#: On fewer elements, it computes `exp` and its kin one at a time.
_FEW_FOR_FUNCTIONS = 16
#: The bytes that a step may touch if its loop is to be compiled whole, and the fusions in its text.
_WHOLE_BYTES, _WHOLE_FUSIONS = math.inf if jax.__version_info__ >= (0, 12) else 2**10, 64
#: It may have only so many fusions, if two that touch arrays of so many bytes could run at once.
_SERIAL_FUSIONS, _HEAVY_BYTES = 8, 2**18
#: A product of matrices needs two sides of this length, the summed one among them, to be a call.
_CALLED_SIDE = 4

_POOLS = {"reduce_window", "reduce_window_max", "reduce_window_min", "reduce_window_sum"}
#: For floats of each size, the functions that have no vector form, with their relative times.
_SCALAR_FUNCTIONS = {
    4: {"atan2": 2, "cbrt": 3, "pow": 1, "tan": 1.5},
    8: {"atan2": 6, "cbrt": 5, "erf": 1.5, "pow": 3.5, "tan": 3},
}
_SCALAR_FUNCTIONS[8] |= dict.fromkeys(("cos", "expm1", "log1p", "sin"), 0.75)
_SCALAR_FUNCTIONS[8] |= dict.fromkeys(("acos", "acospi", "asin", "asinpi", "atan2pi"), 3)
if jax.__version_info__ < (0, 12):
    _SCALAR_FUNCTIONS[4] |= dict.fromkeys(("cos", "sin"), 1)
#: The library of sums has its own code for these, which is as fast as a kernel's.
_LIBRARY_FUNCTIONS = {*"cos div exp expm1 log log1p logistic rsqrt sin sqrt tanh".split()}
#: After these, the cells of a fusion no longer lie in one run.
_IRREGULAR = {*REARRANGEMENTS, *"broadcast_in_dim dynamic_slice gather slice split unstack".split()}
#: About the scalar functions that each element of these takes.
_ITERATIVE = dict.fromkeys(borrowed.NAMES, 40) | {
    "random_gamma": 200,
    "random_gamma_grad": 200,
    "digamma": 3,
    "lgamma": 3,
    "polygamma": 20,
    "zeta": 20,
}
_STORING = {"conv_general_dilated", "fft", "sort", *CUMULATIVE, *_POOLS, *MATRICES}
#: The events in which a kernel is no faster than XLA.
LIBRARY_EVENTS = (
    "large product",
    "large factorisation term",
    "long transform term",
    "convolution",
    "integer comparison",
)
PRODUCT_EVENTS = "small product term", "library product"
#: Those that only start some work.
CALL_EVENTS = "thunk", "loop step", "library call", "library matrix"
#: Those that XLA runs an element at a time, or through memory.
SCALAR_EVENTS = "scalar function", "complex division", "complex function", "ragged product"
#: The columns of the block of a product that stays in registers.
_BLOCK = 4 * GENERIC.lanes
#: The terms of a batch of factorisations that keep another thread busy.
_TERMS_PER_THREAD = 2**24
#: The elements from which threads share a Fourier transform.
_THREADED_TRANSFORM = 2**15
_LONGEST_TRANSFORM = 2**17
#: Those of each vector, for the functions that take XLA more than one.
_INSTRUCTIONS = INSTRUCTIONS | {
    name: count
    for count, names in {
        16: "atan atanpi erf exp2 exp2m1 log2 log2p1 logistic",
        24: "acos acospi asin asinpi cos cosh erfc sin sinh",
        40: "acosh asinh atan2pi atanh cospi erf_inv sinpi tanpi",
        64: "bessel_i0e bessel_i1e",
    }.items()
    for name in names.split()
}
#: Threefry has twenty rounds of five instructions, which wait for each other.
_INSTRUCTIONS |= dict.fromkeys(("random_bits", "random_fold_in", "random_split"), 150)
_INSTRUCTIONS["threefry2x32"] = 75  # For each of its two results.


def product_sides(eqn: Eqn) -> tuple[int, list[int]]:
    """The matrices in the batch of a `dot_general`, and its three sides from the shortest."""
    (x, y), ((summed, _), (batch, _)) = map(shape_of, eqn.invars), eqn.params["dimension_numbers"]
    k, count = (math.prod(x[a] for a in axes) for axes in (summed, batch))
    return count, sorted([k, *(math.prod(shape) // max(k * count, 1) for shape in (x, y))])


def is_large_product(eqn: Eqn) -> bool:
    """Whether all three sides are long, or two are and the third is not tiny."""
    least, middle, _ = product_sides(eqn)[1]
    return least >= _BLOCK or (middle >= 2 * _BLOCK and least >= GENERIC.lanes)


def _is_called(eqn: Eqn) -> bool:
    """Whether a library does a product. XLA's code for small ones takes no transposed factor."""
    (x, y), ((left, right), (batch, _)) = map(shape_of, eqn.invars), eqn.params["dimension_numbers"]
    depth, sides = math.prod(x[a] for a in left), product_sides(eqn)[1]
    is_turned = (*left, *right) != (len(x) - 1, len(batch)) and len(x) == len(y) == len(batch) + 2
    is_turned &= jax.__version_info__ >= (0, 12)
    is_thick = sides[0] > 1 and min(depth, sides[1]) >= _CALLED_SIDE
    return is_thick and (is_turned or sides[2] >= LIBRARY_SIDE)


def _has_heavy_fusions(loop: Eqn) -> bool:
    """Whether a step fills two large stacks, or visits three. XLA counts each stack whole."""
    if loop.primitive.name != "scan":
        return False
    fixed, carried = _compat.scan_counts(loop)
    read = sum(_compat.nbytes(x.aval) >= _HEAVY_BYTES for x in loop.invars[fixed + carried :])
    written = sum(2 * _compat.nbytes(x.aval) >= _HEAVY_BYTES for x in loop.outvars[carried:])
    return written >= 2 or read + written >= 3


def _channels(eqn: Eqn) -> tuple[int, int]:
    """Those that go into and come out of each group of a convolution."""
    weights, params = shape_of(eqn.invars[1]), eqn.params
    out, into = (weights[a] for a in params["dimension_numbers"].rhs_spec[:2])
    return into, max(out // (params["feature_group_count"] * params["batch_group_count"]), 1)


def is_thin_convolution(eqn: Eqn) -> bool:
    """XLA copies out each window. That takes most of its time, unless many channels read it."""
    return _channels(eqn)[1] <= windows.THIN


def _is_direct(eqn: Eqn) -> bool:
    """Whether a convolution gets XLA's best code. The gradient of its filters does not."""
    numbers = eqn.params["dimension_numbers"]
    weights, result = shape_of(eqn.invars[1]), shape_of(eqn.outvars[0])
    window = math.prod(weights[a] for a in numbers.rhs_spec[2:])
    places = math.prod(result[a] for a in numbers.out_spec[2:])
    return window <= places and len(weights) <= 4 and not is_thin_convolution(eqn)


def multiplies_much(eqn: Eqn) -> bool:
    """Whether it is a large product or a wide convolution."""
    if eqn.primitive.name == "conv_general_dilated":
        return not is_thin_convolution(eqn)
    return eqn.primitive.name == "dot_general" and is_large_product(eqn)


def is_long_transform(eqn: Eqn) -> bool:
    """Whether it leaves the caches. A kernel would also take long to compile its roots of unity."""
    return math.prod(eqn.params["fft_lengths"]) > _LONGEST_TRANSFORM


def is_large_factorisation(eqn: Eqn) -> bool:
    """Whether a kernel is sure to call LAPACK for a primitive of linear algebra, as XLA does."""
    name, avals = eqn.primitive.name, [x.aval for x in eqn.invars]
    if name == "qr" and not eqn.params.get("any_signs"):
        name, avals = "geqrf", avals[:1]
    if name not in linalg.EXPANSIONS or (name == "svd" and lapack.gives_signs(name, eqn.params)):
        return True
    return not (elimination.suits(name, *avals) or linalg.is_small(name, *avals, **eqn.params))  # pyright: ignore[reportArgumentType]


def _threads(nbytes: float, machine: Machine) -> int:
    return max(min(int(nbytes) // _BYTES_PER_THREAD, machine.cores), 1)


def _divides_by_scalar(eqn: Eqn) -> bool:
    """Most such divisors are constants, and a product or a shift takes their place."""
    return eqn.primitive.name in ("div", "rem") and not shape_of(eqn.invars[1])


def _is_quick_in_library(eqn: Eqn) -> bool:
    """That of sums also computes narrow floats in single precision, and never rounds them."""
    if eqn.primitive.name in _LIBRARY_FUNCTIONS:
        return True
    dtypes = [getattr(x.aval, "dtype", None) for x in eqn.outvars]
    return dtypes == [jax.numpy.bfloat16] and eqn.primitive.name not in _IRREGULAR


def _moves_rows(eqn: Eqn) -> bool:
    """Whether it is a transpose that leaves long rows whole."""
    if eqn.primitive.name != "transpose":
        return False
    shape = shape_of(eqn.invars[0])
    axes = [a for a in eqn.params["permutation"] if shape[a] > 1]
    return axes == sorted(axes) or (axes[-1] == max(axes) and shape[axes[-1]] >= LONG_ROW)


def _reduces_rows(eqn: Eqn) -> bool:
    long = [a for a, n in enumerate(shape_of(eqn.invars[0])) if n > 1]
    return not long or long[-1] in eqn.params["axes"]


def _indexed_row(eqn: Eqn) -> int:
    """How many cells of a gather or a scatter lie together, and move as vectors."""
    numbers, is_gather = eqn.params["dimension_numbers"], eqn.primitive.name == "gather"
    shape = shape_of(eqn.outvars[0] if is_gather else eqn.invars[2])
    inner = numbers.offset_dims if is_gather else numbers.update_window_dims
    row = math.prod(shape[a] for a in inner if all(b in inner for b in range(a, len(shape))))
    return max(row // 2 if row < LONG_ROW and row.bit_count() > 1 else row, 1)


def _steps(eqn: Eqn) -> Iterator[tuple[Jaxpr, int]]:
    """The jaxprs of a loop, each with the number of its inputs that never change."""
    if eqn.primitive.name == "scan":
        yield eqn.params["jaxpr"], _compat.scan_counts(eqn)[0]
    else:
        yield from (
            (eqn.params[f"{x}_jaxpr"], eqn.params[f"{x}_nconsts"]) for x in ("cond", "body")
        )


class _Estimator:
    """If it `is_inline`, it is for a loop that is compiled whole, where no convolution is a call.

    Attributes:
        nested: The fusions in the text of the loops that are compiled whole.
        hoisted: The load of what XLA moves out of the loop whose step this is.
    """

    def __init__(self, machine: Machine, is_inline: bool = False) -> None:
        self.machine, self.is_inline = machine, is_inline
        self.load, self.hoisted, self.nested = Load(float), Load(float), 0.0

    def include(
        self, jaxpr: Jaxpr, stores_outputs: bool = True, times: float = 1, fixed: int | None = None
    ) -> None:
        inner = _estimate(jaxpr, self.machine, self.is_inline, stores_outputs, fixed)
        add_load(self.load, inner.load, times)
        add_load(self.hoisted, inner.hoisted)
        self.nested += inner.nested

    def threads(self, nbytes: float) -> int:
        return _threads(nbytes, self.machine)

    def store(self, aval: Aval, times: int = 1, passes: int = 2) -> None:
        """A fusion writes a value, and a later one reads it."""
        self.load["thunk"] += times
        add_pass(self.load, _compat.nbytes(aval), self.machine, passes * times)

    def fused(self, name: str, aval: Aval, times: float, is_flat: bool = True) -> None:
        shape, nbytes = getattr(aval, "shape", ()), _compat.nbytes(aval)
        part = times / self.threads(nbytes)
        row = next((n for n in reversed(shape) if n > 1), 1)
        elements, instructions = part * math.prod(shape), _INSTRUCTIONS.get(name, 1)
        dtype = _compat.physical_type(aval)[1] if _compat.is_plain_array(aval) else None
        is_complex = dtype is not None and dtype.kind == "c"
        is_float = dtype is not None and dtype.kind in "fV"
        if dtype is not None and is_narrow(dtype):  # It takes two vectors of single precision.
            instructions = 2 * instructions + ROUNDING
        size, is_long = 8 if dtype == "float64" else 4, instructions >= INSTRUCTIONS["exp"]
        is_few = math.prod(shape) < (_FEW_FOR_FUNCTIONS if is_long else self.machine.lanes)
        is_short = row < self.machine.lanes and not is_flat
        if is_float and (is_few or is_short) and name in ("cos", "sin"):
            self.load["scalar function"] += (1 + is_few if size == 4 else 2.5) * elements
        elif is_float and (is_few or is_short) and name == "pow":
            self.load["scalar function"] += size * elements
        elif is_float and (weight := _SCALAR_FUNCTIONS[size].get(name)):
            self.load["scalar function"] += weight * elements
        elif is_complex and instructions > 1:
            self.load["complex division" if name == "div" else "complex function"] += elements
        elif is_complex:
            self.load["complex element"] += elements
        elif name in REARRANGEMENTS:
            self.load["transposed byte" if name == "transpose" else "rearranged byte"] += (
                part * nbytes
            )
        elif name in _IRREGULAR:  # It only changes where the next operation reads.
            pass
        elif is_few:
            self.load["scalar instruction"] += elements * instructions
        elif is_short:
            self.load["short row instruction"] += elements * instructions
        else:
            vectors = part * nbytes / min(self.machine.register_bytes, _VECTOR_BYTES)
            self.load["xla instruction"] += vectors * instructions

    def indexed(self, eqn: Eqn, lanes: Aval, part: float) -> None:
        row, nbytes = _indexed_row(eqn), _compat.nbytes(lanes)
        self.load["indexed element"] += part * math.prod(getattr(lanes, "shape", ())) / row
        self.load["indexed byte"] += part * nbytes * (1 - 1 / row)

    def step(self, eqn: Eqn, is_inline: bool) -> "_Estimator":
        step = _Estimator(self.machine, is_inline)
        for jaxpr, fixed in _steps(eqn):
            step.include(jaxpr, fixed=fixed)
        step.load["thunk"] += 2 if eqn.primitive.name == "scan" else 0  # Its counter and its test.
        if (test := eqn.params.get("cond_jaxpr")) and test.out_avals[0].shape:
            # Under `vmap`, the fusion that ends a step also reads the old carry, to select it.
            for x in eqn.outvars:
                step.store(x.aval, 1, passes=1)
        return step

    def loop(self, eqn: Eqn) -> None:
        step, stacked = self.step(eqn, is_inline=True), []
        if eqn.primitive.name == "scan":
            stacked = eqn.outvars[_compat.scan_counts(eqn)[1] :]
        for x in stacked:  # It is cleared, and then written a row at a time.
            self.store(x.aval, 1)
        fusions = step.load["thunk"] + step.nested + len(stacked)
        nbytes = sum(
            step.load.get(kind, 0) for kind in ("l1 byte", "l2 byte", "l3 byte", "memory byte")
        )
        most = _SERIAL_FUSIONS if _has_heavy_fusions(eqn) else _WHOLE_FUSIONS
        if "library call" not in step.load and nbytes < _WHOLE_BYTES and fusions <= most:
            step.load["inline fusion"] += step.load.pop("thunk")
        else:
            if "inline convolution term" in step.load:
                step = self.step(eqn, is_inline=False)
            step.load["loop step"] += 1
            step.load["thunk"] += len(stacked)
            self.load.setdefault("library call", 0)  # No loop around it is compiled whole.
        self.nested += fusions
        add_load(self.load, step.hoisted)
        add_load(self.load, step.load, eqn.params.get("length", GUESSED_TRIPS))

    def product(self, eqn: Eqn, is_fed: bool) -> None:
        """If it `is_fed` by a fusion, that may run again for each row of a matrix."""
        load, (count, sides) = self.load, product_sides(eqn)
        terms, dtype = count * math.prod(sides), _compat.physical_type(eqn.outvars[0].aval)[1]
        is_called, is_short = _is_called(eqn), sides[2] < LIBRARY_SIDE
        if is_called:
            load.setdefault("library call", 0)  # No loop around it is compiled whole.
        if dtype.kind in "iu" and dtype.itemsize < 4 and is_large_product(eqn):
            load["small product term"] += terms  # No library has vectors of these.
            return
        if (not is_called) if is_short else sides[0] <= 2:
            is_wide = sides[1] >= 2 * _BLOCK  # Then a matrix and a vector fill its vectors.
            load["small product term"] += terms / (3 if is_wide and not is_fed else 1)
            load["ragged product"] += any(n < LIBRARY_SIDE and n.bit_count() > 1 for n in sides)
            return
        vectors = terms * dtype.itemsize / self.machine.register_bytes
        threads = self.threads(vectors)  # A byte of a fusion takes about as long as one of these.
        load["library call"] += 1
        load["library matrix"] += count / threads
        load["large product" if is_large_product(eqn) else "library product"] += vectors / threads
        load["library row"] += count * sides[2] / threads

    def library_sum(self, eqn: Eqn) -> None:
        shape, results = shape_of(eqn.invars[0]), math.prod(shape_of(eqn.outvars[0]))
        threads, size = self.threads(_compat.nbytes(eqn.invars[0].aval)), math.prod(shape)
        self.load["library call"] += 1
        row = math.prod(shape[max(a for a in eqn.params["axes"] if shape[a] > 1) + 1 :])
        if 1 < row < GENERIC.lanes:  # It adds short rows one by one, on one thread.
            self.load["library row"] += (size / _ROWS_AT_ONCE + results) / row
        else:
            self.load["library reduced element"] += size / threads
            self.load["library row"] += results / threads / min(row, self.machine.lanes)

    def reduction(self, eqn: Eqn) -> None:
        """LLVM unrolls a few terms, and then its vectors run along the results."""
        x, is_search = eqn.invars[0], eqn.primitive.name in ("argmax", "argmin")
        terms = math.prod(shape_of(x)[a] for a in eqn.params["axes"])
        elements = math.prod(shape_of(x)) / self.threads(_compat.nbytes(x.aval))
        is_unrolled = terms <= _UNROLLED_TERMS and (
            terms <= LONG_ROW or terms.bit_count() == 1 or not _reduces_rows(eqn)
        )
        if is_unrolled and math.prod(shape_of(eqn.outvars[0])) >= LONG_ROW // 2:
            self.load["xla instruction"] += elements / LONG_ROW * (1 + is_search)
        else:
            is_search &= _compat.physical_type(x.aval)[1].kind not in "biu"
            self.load["searched element" if is_search else "reduced element"] += elements

    def convolution(self, eqn: Eqn) -> None:
        weights, result = shape_of(eqn.invars[1]), math.prod(shape_of(eqn.outvars[0]))
        out, into = (weights[a] for a in eqn.params["dimension_numbers"].rhs_spec[:2])
        terms = result * math.prod(weights) / max(out, 1)
        if self.is_inline:  # With one feature, its vectors run along the signal.
            self.load["inline convolution term"] += terms / (4 if into == out == 1 else 1)
            return
        self.load["library call"] += 4
        vectors, runs = terms / self.machine.lanes, terms / max(math.prod(_channels(eqn)), 1)
        kind = "convolution"
        if _is_direct(eqn):
            vectors /= math.prod(eqn.params["lhs_dilation"])  # It skips those zeros.
            kind = "large product" if min(_channels(eqn)) >= _BLOCK else kind
        self.load[kind] += vectors / self.threads(vectors)
        if min(_channels(eqn)) < LIBRARY_SIDE:
            self.load["thin convolution term"] += runs / self.threads(terms)

    def transform(self, eqn: Eqn) -> None:
        """The lines along an axis are the lanes of its vectors, and the work of its threads."""
        lengths, ends = eqn.params["fft_lengths"], (*eqn.invars, *eqn.outvars)
        size = max(math.prod(shape_of(x)) for x in ends)
        terms = size * (math.log2(max(math.prod(lengths), 1)) + 2)
        terms *= min(_compat.physical_type(x.aval)[1].itemsize for x in ends) / 8
        terms *= 1 if all(map(fourier.radices, lengths)) else 3
        if size <= max(lengths):
            terms *= 1.5
        elif size >= _THREADED_TRANSFORM:
            terms *= 0.7 / min(self.machine.cores, size // max(lengths))  # Traffic hides the rest.
        self.load["library call"] += 12  # It sets up a plan each time.
        self.load["long transform term" if is_long_transform(eqn) else "transform term"] += terms

    def factorisation(self, eqn: Eqn) -> None:
        name, shapes = eqn.primitive.name, [shape_of(x) for x in eqn.invars]
        rank = len(shapes[0]) - (
            1 if name in ("tridiagonal_solve", "lu_pivots_to_permutation") else 2
        )
        count, items = math.prod(shapes[0][:rank]), [shape[rank:] for shape in shapes]
        self.load["library call"] += 1
        self.load["library matrix"] += count
        side = min(items[0], default=0)
        is_wide = side > linalg.MAX_SIDE or math.prod(items[-1]) > (2 * linalg.MAX_SIDE) ** 2
        is_long = name in ("eigh", "svd") or (name == "triangular_solve" and is_wide)
        if is_long or is_large_factorisation(eqn):
            is_complex = _compat.physical_type(eqn.invars[0].aval)[1].kind == "c"
            terms = lapack.terms(lapack.USUAL_ROUTINES.get(name, name), items, is_complex, count)
            threads = max(min(count, self.machine.cores, terms // _TERMS_PER_THREAD), 1)
            kind = "large" if is_large_factorisation(eqn) else "small"
            self.load[f"{kind} factorisation term"] += terms / threads
        else:
            # LAPACK gets faster beyond that side, and threads share a batch.
            share = linalg.MAX_SIDE / max(side, linalg.MAX_SIDE) * (1 if count > 1 else 2)
            self.load["factorisation term"] += count * max(map(math.prod, items)) * share

    def unfused(self, eqn: Eqn) -> None:
        load, name = self.load, eqn.primitive.name
        shape: Sequence[int] = getattr(eqn.invars[0].aval, "shape", []) if eqn.invars else []
        size = math.prod(shape)
        if name in ("scan", "while"):
            self.loop(eqn)
        elif name == "cond":  # As for a kernel, every branch counts.
            for jaxpr in eqn.params["branches"]:
                self.include(jaxpr)
        elif is_library_sum(eqn):
            self.library_sum(eqn)
        elif name in REDUCTIONS or name in SMALL_REDUCTIONS:
            self.reduction(eqn)
        elif name.startswith("scatter"):
            *rows, depth = shape_of(eqn.invars[1])
            depth += len(eqn.params["dimension_numbers"].operand_batching_dims)
            load["thunk"] += 1
            load["scatter index"] += math.prod(rows) * depth
            self.indexed(eqn, eqn.invars[2].aval, 1)
        elif name == "dynamic_update_slice":
            self.store(eqn.invars[1].aval)
        elif name in ("sort", "top_k"):
            load["library call"] += 1
            is_radix = name == "sort" and [x.aval.dtype.kind for x in eqn.invars] in (["i"], ["u"])  # pyright: ignore[reportAttributeAccessIssue]
            length = max(eqn.params.get("k", sorted_length(eqn)), 2)
            if is_radix:  # It takes no longer for each element of a long axis.
                load["integer comparison"] += size * math.log2(min(length, 32))
            else:
                load["comparison"] += size * math.log2(length)
        elif name in CUMULATIVE:
            load["thunk"] += 3
            kind = (
                "running element"
                if shape[eqn.params["axis"]] > _SHORT_RUN
                else "short running element"
            )
            load[kind] += size * (1 + 10 * (name == "cumlogsumexp"))
        elif name in _POOLS or name == "select_and_scatter_add":
            is_gradient = name == "select_and_scatter_add"
            places, source = eqn.invars[:2] if is_gradient else (eqn.outvars[0], eqn.invars[0])
            window = math.prod(map(min, eqn.params["window_dimensions"], shape_of(source)))
            cells = math.prod(shape_of(places)) * (window if window > 1 else 0)
            if is_gradient:  # It writes each cell's coordinates, pools them too, and scatters.
                rank = len(shape_of(source))
                self.store(source.aval, rank)
                load["scatter index"] += rank * math.prod(shape_of(places))
                cells *= 1 + rank
            load["window cell"] += cells / self.threads(_compat.nbytes(places.aval))
        elif name == "conv_general_dilated":
            self.convolution(eqn)
        elif name == "fft":
            self.transform(eqn)
        elif name in MATRICES:
            self.factorisation(eqn)
        elif name in _ITERATIVE:
            load["library call"] += 1
            load["scalar function"] += _ITERATIVE[name] * math.prod(shape_of(eqn.outvars[0]))
        elif name == "custom_linear_solve":
            self.include(eqn.params["jaxprs"].solve)
        elif name == "pure_callback":  # In a region it is a check's, which only runs to raise.
            load.setdefault("library call", 0)  # Yet a loop around it is not compiled whole.
        elif hidden := borrowed.hidden_jaxpr(eqn):
            self.include(hidden)
        elif inner := list(_compat.inner_jaxprs(eqn)):
            for jaxpr in inner:
                self.include(jaxpr)
        else:  # It is taken for one pass over its results.
            for x in eqn.outvars:
                if _compat.is_plain_array(x.aval):
                    self.fused(name, x.aval, 1)

    def equations(self, eqns: Sequence[Eqn], fusions: Fusions) -> None:
        fused = collections.defaultdict[tuple[str, Aval, bool], float](float)
        irregular: set[core.Var] = set()
        # These choose the layouts of their arrays, which takes the place of a transpose.
        choosers = (x for x in eqns if x.primitive.name in ("dot_general", *MATRICES))
        laid_out = {x for eqn in choosers for x in (*variables(eqn.invars), *eqn.outvars)}
        for eqn in eqns:
            name, operands = eqn.primitive.name, variables(eqn.invars)
            is_flat = irregular.isdisjoint(operands)
            if not is_flat or (name in _IRREGULAR and any(map(shape_of, operands))):
                irregular.update(x for x in eqn.outvars if x in fusions.inside)
            if inner := calls.callee(eqn, CALLS):
                self.include(inner, False, fusions.part(eqn) if is_fused(eqn) else 1)
            elif is_identity(eqn) or (
                name == "transpose" and not laid_out.isdisjoint((*operands, *eqn.outvars))
            ):
                pass
            elif name == "gather":
                lanes = eqn.outvars[0].aval
                self.indexed(eqn, lanes, fusions.part(eqn) / self.threads(_compat.nbytes(lanes)))
            elif _is_quick_in_library(eqn) and (y := eqn.outvars[0]) in fusions.summed:
                nbytes = max(_compat.nbytes(y.aval), 4 * math.prod(shape_of(y)))
                vectors = fusions.part(eqn) * nbytes / self.machine.register_bytes
                instructions = min(_INSTRUCTIONS.get(name, 1), INSTRUCTIONS["exp"])
                self.load["library instruction"] += vectors * instructions / self.threads(nbytes)
            elif is_fused(eqn) and name not in _ITERATIVE:
                name = "mul" if _divides_by_scalar(eqn) else "rev" if _moves_rows(eqn) else name
                fused[name, eqn.outvars[0].aval, is_flat] += fusions.part(eqn) * len(eqn.outvars)
            elif name == "dot_general":
                vector = min(eqn.invars, key=lambda x: _compat.nbytes(x.aval))
                self.product(eqn, isinstance(vector, core.Var) and vector in fusions.stored)
                self.store(eqn.outvars[0].aval)
            else:
                self.unfused(eqn)
                if name in REDUCTIONS or name in _STORING:
                    self.store(eqn.outvars[0].aval)
        if rows := short_rows(eqns, fusions):
            self.load["library row"] += rows / _ROWS_AT_ONCE
        for (name, aval, is_flat), times in fused.items():
            self.fused(name, aval, times, is_flat)
        stored = (x.aval for eqn in eqns for x in eqn.outvars if x in fusions.stored)
        for aval, times in collections.Counter(stored).items():
            self.store(aval, times)


@_compat.weakref_lru_cache
def _estimate(
    jaxpr: Jaxpr, machine: Machine, is_inline: bool, stores_outputs: bool, fixed: int | None
) -> _Estimator:
    """The first inputs of a loop's step are `fixed`."""
    body, estimator = _compat.open_jaxpr(jaxpr)[0], _Estimator(machine, is_inline)
    eqns = body.eqns
    if fixed is not None:
        changing, eqns, hoisted = set(body.invars[fixed:]), [], []
        for eqn in body.eqns:
            if eqn.effects or not changing.isdisjoint(variables(eqn.invars)):
                changing.update(eqn.outvars)
                eqns.append(eqn)
            else:
                hoisted.append(eqn)
        estimator.hoisted = xla_load(hoisted, (), (), machine)
    estimator.equations(eqns, fusions_of(eqns, variables(body.outvars) if stores_outputs else ()))
    return estimator


def load_among(eqns: Sequence[Eqn], fusions: Fusions, machine: Machine) -> Load:
    """That of some of the equations that have these `fusions`."""
    estimator = _Estimator(machine)
    estimator.equations(eqns, fusions)
    return estimator.load


def add_pass(load: Load, nbytes: int, machine: Machine, times: int = 1) -> None:
    """XLA reads or writes an array."""
    add_traffic(load, nbytes, machine, _threads(nbytes, machine), times)


def xla_load(
    eqns: Sequence[Eqn], outputs: Collection[core.Var], inputs: Iterable[int], machine: Machine
) -> Load:
    """That of some equations, which read `inputs` of so many bytes and store their `outputs`."""
    load = load_among(eqns, fusions_of(eqns, outputs), machine)
    for nbytes in inputs:
        add_pass(load, nbytes, machine)
    return load
