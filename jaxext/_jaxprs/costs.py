"""Estimates of the memory and arithmetic of a jaxpr, from its types alone."""

import collections
import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from jaxext._compat import Eqn, Jaxpr, core, inner_jaxprs, marked_name, shape_of
from jaxext._jaxprs.calls import CUSTOM_CALLS, PLAIN_CALLS
from jaxext._jaxprs.flat import Flat, flatten
from jaxext._jaxprs.masks import pick
from jaxext._jaxprs.tracing import Aval, is_on_host

#: XLA inlines these. Fused code may become kernels, and so counts as one operation.
_CALLS = PLAIN_CALLS | CUSTOM_CALLS | {"remat2"}
ALIASES = {"name", "reshape", "squeeze", "stop_gradient", "pvary", "copy", "optimization_barrier"}
# XLA fuses these into their consumers, and repeats the cheap ones for each consumer.
CHEAP = set(
    "abs add add_any and broadcast_in_dim clamp convert_element_type eq ge gt integer_pow iota le "
    "lt max min mul ne neg not one_minus_square or reduce_precision select_n sign square sub xor "
    "slice pad rev split".split()
)
COSTLY = set(
    "cbrt ceil cos div erf erf_inv erfc exp exp2 expm1 floor log log1p logistic pow rem round "
    "rsqrt sin sqrt tan tanh acos acosh acospi asin asinh asinpi atan atan2pi atanh atanpi cosh "
    "cospi bessel_i0e bessel_i1e exp2m1 log2 log2p1 sinh sinpi tanpi".split()
)
_FUSED = CHEAP | COSTLY
#: Operations for each element, where that is far from one. A kernel's is a guess.
_WEIGHTS = {"random_bits": 64, "threefry2x32": 64, "sort": 64, "fft": 32, "kernel_call": 32}
_PRODUCTS = {"dot_general", "conv_general_dilated"}


def size_in_bytes(aval: Aval) -> int:
    """The bytes of `aval` on one device, so far as its type tells how it is sharded."""
    if not hasattr(aval, "dtype") or not hasattr(aval, "sharding"):
        return 0
    is_split = any(entry is not None for entry in aval.sharding.spec.partitions)
    shape = aval.sharding.shard_shape(aval.shape) if is_split else aval.shape
    return math.prod(shape) * aval.dtype.itemsize


def device_bytes(avals: Iterable[Aval]) -> int:
    return sum(size_in_bytes(aval) for aval in avals if not is_on_host(aval))


def host_bytes(avals: Iterable[Aval]) -> int:
    return sum(size_in_bytes(aval) for aval in avals if is_on_host(aval))


def _kind(eqn: Eqn) -> str:
    """The name of an equation's primitive, or of the plain one that a high-level one acts as."""
    if eqn.primitive.name != "call_hi_primitive":
        return eqn.primitive.name
    if marked_name(eqn) is not None:
        return "name"
    return "jit" if any(inner_jaxprs(eqn)) else eqn.primitive.name


def arithmetic(jaxpr: Jaxpr) -> float:
    """About how many operations `jaxpr` does. A loop of unknown length counts once."""
    return work_of(jaxpr.eqns)


def work_of(eqns: Iterable[Eqn]) -> float:
    total = 0.0
    for eqn in eqns:
        name = _kind(eqn)
        sizes = [math.prod(getattr(v.aval, "shape", ())) for v in (*eqn.invars, *eqn.outvars)]
        inner = [arithmetic(part) for part in inner_jaxprs(eqn)]
        if name == "dot_general":
            (summed, _), _ = eqn.params["dimension_numbers"]
            total += 2 * sizes[-1] * math.prod(shape_of(eqn.invars[0])[d] for d in summed)
        elif name == "conv_general_dilated":
            features = shape_of(eqn.invars[1])[eqn.params["dimension_numbers"].rhs_spec[0]]
            total += 2 * sizes[-1] * sizes[1] / max(features, 1)
        elif name in _WEIGHTS:
            total += _WEIGHTS[name] * max(sizes)
        elif name == "cond":
            total += max(inner)
        elif name in _CALLS or name == "scan":
            total += sum(inner) * eqn.params.get("length", 1)
        elif name not in ALIASES and name not in ("reduce_precision", "device_put"):
            total += max([sum(inner), *sizes])
    return total


@dataclasses.dataclass(eq=False)
class _Value:
    size: int


@dataclasses.dataclass
class _Operation:
    name: str
    reads: list[_Value]
    writes: list[_Value]
    scratch: int = 0


def _callee(eqn: Eqn) -> Jaxpr | None:
    inner = list(inner_jaxprs(eqn)) if _kind(eqn) in _CALLS else []
    # The jaxpr of a high-level primitive need not have the primitive's own signature.
    arities = [(len(x.invars), len(x.outvars)) for x in inner]
    return inner[0] if arities == [(len(eqn.invars), len(eqn.outvars))] else None


def as_compiled(jaxpr: Jaxpr) -> Flat:
    """With the calls inlined that XLA would inline."""
    return flatten(jaxpr, _callee)


def _operations(jaxpr: Jaxpr, sliced: Sequence[bool]) -> list[_Operation]:
    """The operations of a jaxpr that make a value, and last one that reads its results."""
    flat = as_compiled(jaxpr)
    values = {var: _Value(size_in_bytes(var.aval)) for var in pick(flat.inputs, sliced)}
    operations = [_Operation("slice", [], [value]) for value in values.values()]

    def read(atoms: Sequence[core.Atom]) -> list[_Value]:
        return [isinstance(x, core.Var) and values.get(x) or _Value(0) for x in atoms]

    for eqn in flat.eqns:
        name, reads = _kind(eqn), read(eqn.invars)
        if name in ALIASES or (name == "transpose" and len(shape_of(eqn.outvars[0])) <= 2):
            writes = reads
        else:
            writes = [_Value(device_bytes([var.aval])) for var in eqn.outvars]
            scratch = max((peak_bytes(part).worst for part in inner_jaxprs(eqn)), default=0)
            if name in _PRODUCTS:  # Beyond matrices, the operands are copied into another layout.
                operands = (*eqn.invars, *eqn.outvars)
                scratch = device_bytes(var.aval for var in operands if len(shape_of(var)) > 2)
            operations.append(_Operation(name, reads, writes, scratch))
        values.update(zip(eqn.outvars, writes, strict=False))
    return [*operations, _Operation("return", read(flat.outputs), [])]


class Peak(NamedTuple):
    """Bytes, in a good and in a bad order of the operations that are ready at the same time.

    XLA takes either, depending on its version and on details of the program.
    """

    best: int
    worst: int


def peak_bytes(jaxpr: Jaxpr, sliced: Sequence[bool] = ()) -> Peak:
    """The most memory that `jaxpr` holds at once, with its results but not its arguments.

    An argument marked in `sliced` is cut from a larger array, which may take a copy.
    """
    operations = _fuse(_operations(jaxpr, sliced))
    levels = _levels(operations)
    eager = _high_water([operation for level in levels for operation in level])
    thrifty = _high_water(_freeing_first(levels))
    return Peak(min(thrifty, eager), max(_high_water(operations), eager))


def _fuse(operations: list[_Operation]) -> list[_Operation]:
    """Merge elementwise operations into their consumers, where that leaves no buffer."""
    consumers: dict[_Value, list[Any]] = collections.defaultdict(list)
    for operation in operations:
        for value in set(operation.reads):
            consumers[value].append(operation.name)
    sources: dict[_Value, list[_Value]] = {}
    kept = []
    for operation in operations:
        reads = list(
            {source for value in operation.reads for source in sources.get(value, [value])}
        )
        users = [name for value in operation.writes for name in consumers[value]]
        if (
            operation.name in _FUSED
            and all(user in _FUSED for user in users)
            and (operation.name in CHEAP or len(users) <= 1)
        ):
            sources.update(dict.fromkeys(operation.writes, reads))
        else:
            kept.append(dataclasses.replace(operation, reads=reads))
    return kept


def _levels(operations: list[_Operation]) -> list[list[_Operation]]:
    """Group operations by the earliest that they can run. XLA does so to keep many cores busy."""
    ready: dict[_Value, int] = {}
    levels: list[list[_Operation]] = [[] for _ in operations]
    for operation in operations:
        level = max((ready.get(value, 0) for value in operation.reads), default=0)
        levels[level].append(operation)
        ready |= {value: level + 1 for value in operation.writes}
    return levels


def _freeing_first(levels: list[list[_Operation]]) -> list[_Operation]:
    """The order that starts each level with the operations that add the least live memory."""
    readers = collections.Counter(v for level in levels for op in level for v in op.reads)

    def growth(operation: _Operation) -> int:
        freed = sum(value.size for value in operation.reads if readers[value] == 1)
        return sum(value.size for value in operation.writes) - freed

    order: list[_Operation] = []
    for level in levels:
        order += sorted(level, key=growth)
        readers.subtract(value for operation in level for value in operation.reads)
    return order


def _high_water(operations: list[_Operation]) -> int:
    last = {v: i for i, op in enumerate(operations) for v in (*op.writes, *op.reads)}
    live = peak = 0
    for i, operation in enumerate(operations):
        written = sum(value.size for value in operation.writes)
        live += written
        in_place = operation.name in _FUSED and any(
            last[value] == i and value.size == written for value in operation.reads
        )
        peak = max(peak, live + operation.scratch - written * in_place)
        live -= sum(v.size for v in {*operation.reads, *operation.writes} if last[v] == i)
    return peak
