"""The data structures of the tile IR: values, buffers, a class for each operation, and kernels.

A kernel is a block of operations that runs once for each point of a grid. Values are immutable
tiles of static shape, and buffers are the only memory. Consumers `match` on an `Op` and end in
`assert_never`, so the type checker finds each one that a new operation is missing from.
"""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, TypeVar, dataclass_transform

import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxext._compat import Traceback
from jaxext._compiler.ir.primitive import BoundPrimitive
from jaxext._compiler.ir.source import SlowPath
from jaxext._compiler.ir.types import Bounds, Constant, Shape, Type, range_of
from jaxext.primitives._access import Access

_serial = itertools.count()
_Key = TypeVar("_Key")
_Op = TypeVar("_Op", bound="Operation")

#: Advice to a GPU about a load or a store, such as `(("volatile", True),)`.
Hints = tuple[tuple[str, str | bool], ...]

_FEW_TRIPS = 64


class _Shaped:
    """`level` is how many blocks deep it is defined."""

    __slots__ = ("dtype", "level", "shape", "size")
    shape: Shape
    dtype: np.dtype
    size: int
    level: int

    @property
    def type(self) -> Type:
        return Type(self.shape, self.dtype)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


class Value(_Shaped):
    """A tile.

    Attributes:
        op: The operation that defines it, unless it is a block's parameter.
        bounds: For integers and bools, a range that holds every element.
        affine: For integers, a formula for the elements, if one is known.
        number: The number that fills it, if it is a constant.
    """

    __slots__ = ("affine", "bounds", "number", "op", "serial")

    def __init__(self, shape: Shape, dtype: np.dtype) -> None:
        self.shape, self.dtype, self.size, self.level = shape, dtype, math.prod(shape), 0
        self.serial = next(_serial)
        self.op: Op | None = None
        self.affine: Affine | None = None
        self.bounds = range_of(dtype)
        self.number: np.generic | None = None

    def args_of(self, fn: str) -> tuple[Value, ...]:
        """The arguments of this elementwise function if it made the value, and else none."""
        return self.op.args if isinstance(self.op, MapOp) and self.op.fn == fn else ()

    def as_view(self) -> tuple[Value, Access]:
        """The tile that it is a view of, which may be itself, and the cells that it shows."""
        op = self.op
        return (op.x, op.access) if isinstance(op, ViewOp) else (self, Access.whole(self.shape))


class Buffer(_Shaped):
    """A row-major array in memory."""

    def __init__(self, name: str, shape: Sequence[int], dtype: DTypeLike) -> None:
        self.name, self.shape, self.dtype = name, tuple(shape), np.dtype(dtype)
        self.size, self.level = math.prod(shape), 0


@dataclass(frozen=True)
class Affine:
    """`const + sum(coefficient * symbol) + sum(stride * position)`, with no overflow.

    A symbol is a scalar. `strides` pairs an axis of the tile with its stride.
    """

    const: int = 0
    symbols: tuple[tuple[Value, int], ...] = ()
    strides: tuple[tuple[int, int], ...] = ()

    def __add__(self, other: Affine) -> Affine:
        symbols = _merge(self.symbols + other.symbols, lambda value: value.serial)
        return Affine(self.const + other.const, symbols, _merge(self.strides + other.strides, int))

    def __mul__(self, factor: int) -> Affine:
        if not factor:
            return Affine()
        symbols = tuple((value, c * factor) for value, c in self.symbols)
        return Affine(self.const * factor, symbols, tuple((a, s * factor) for a, s in self.strides))

    @staticmethod
    def along(offset: int, strides: Sequence[int]) -> Affine:
        """The formula with a stride for each axis."""
        return Affine(offset, (), tuple((a, s) for a, s in enumerate(strides) if s))

    @property
    def is_const(self) -> bool:
        return not self.symbols and not self.strides

    def stride(self, axis: int) -> int:
        return next((s for a, s in self.strides if a == axis), 0)

    def bounds(self, shape: Sequence[int]) -> Bounds:
        ends = [(c * v.bounds[0], c * v.bounds[1]) for v, c in self.symbols]
        ends += [(0, s * max(shape[a] - 1, 0)) for a, s in self.strides]
        return self.const + sum(map(min, ends)), self.const + sum(map(max, ends))

    def seen_through(self, access: Access) -> Affine:
        """The formula for a view of this tile."""
        total = Affine(self.const, self.symbols)
        for axis, stride in self.strides:
            dim = access.dims[axis]
            total += Affine.along(dim.offset, dim.strides) * stride
        return total


def _merge(
    terms: Sequence[tuple[_Key, int]], order: Callable[[_Key], int]
) -> tuple[tuple[_Key, int], ...]:
    if not terms:
        return ()
    total: dict[_Key, int] = {}
    for key, coefficient in terms:
        total[key] = total.get(key, 0) + coefficient
    return tuple((key, total[key]) for key in sorted(total, key=order) if total[key])


@functools.lru_cache(maxsize=2**14)
def canonical(access: Access) -> Access:
    """The same access, with no stride on an axis of length 1."""
    dims = []
    for dim in access.dims:
        strides = (s if n > 1 else 0 for s, n in zip(dim.strides, access.shape, strict=True))
        dims.append(replace(dim, strides=tuple(strides)))
    return Access(access.shape, tuple(dims))


def moved(access: Access, steps: Sequence[int], shape: Sequence[int]) -> Access:
    """Lanes of another shape, which start some steps along each axis from the first lane."""
    dims = (replace(d, offset=d.offset + int(np.dot(d.strides, steps))) for d in access.dims)
    return Access(tuple(shape), tuple(dims))


@dataclass(frozen=True)
class Place:
    """The cells of a buffer that a memory operation touches."""

    buffer: Buffer
    access: Access
    indices: tuple[Value, ...] = ()
    mask: Value | None = None

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.indices if self.mask is None else (*self.indices, self.mask)

    @property
    def is_inside(self) -> bool:
        """Whether every lane is known to be in range."""
        pairs = zip(self.access.dims, self.buffer.shape, strict=True)
        return all(dim.inside(self.access.shape, n) for dim, n in pairs)

    @property
    def is_whole(self) -> bool:
        """Whether it is every cell of the buffer, in order."""
        return self.mask is None and self.access == canonical(Access.whole(self.buffer.shape))


@dataclass(frozen=True)
class FlatPlace(Place):
    """A place whose one index is an offset into the buffer, and whose mask keeps it in range.

    Attributes:
        ordered: The axes along which lanes may share a cell, if their order shows.
        once: The operation never touches a cell twice.
        shared: Other programs may see or change its cells while it runs, as they do a lock's.
    """

    ordered: tuple[int, ...] = ()
    once: bool = False
    shared: bool = False


class Site(NamedTuple):
    """An operation, with the loops and branches around it, the outermost first."""

    op: Op
    parents: tuple[ControlOp, ...]


@dataclass(eq=False)
class Block:
    params: tuple[Value, ...]
    ops: list[Op]
    results: tuple[Value, ...] = ()


def walk(ops: Iterable[Op]) -> Iterator[Site]:
    """These operations and all those inside them, in the order of the text."""
    pending: list[tuple[Iterator[Op], tuple[ControlOp, ...]]] = [(iter(ops), ())]
    while pending:
        rest, parents = pending[-1]
        for op in rest:
            yield Site(op, parents)
            if isinstance(op, ControlOp):
                pending += [(iter(block.ops), (*parents, op)) for block in reversed(op.blocks)]
                break
        else:
            pending.pop()


@dataclass_transform(eq_default=False, frozen_default=True)
class Operation:
    """Each subclass is a frozen dataclass that compares by identity.

    A builder sets these attributes when it adds an operation to a block.

    Attributes:
        operands: Its `args`, and then the indices and the mask of its place.
        source: Where the user's code made it.
    """

    results: tuple[Value, ...] = ()
    operands: tuple[Value, ...] = ()
    source: Traceback | None = None

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False)(cls)

    @property
    def result(self) -> Value:
        (only,) = self.results
        return only

    @property
    def blocks(self) -> tuple[Block, ...]:
        return ()


class _Nullary(Operation):
    args: ClassVar[tuple[Value, ...]] = ()


class _Unary(Operation):
    x: Value

    @property
    def args(self) -> tuple[Value, ...]:
        return (self.x,)


class ConstOp(_Nullary):
    value: Constant


class IotaOp(_Nullary):
    """`0, 1, ...` as a vector of int32."""


class ViewOp(_Unary):
    """A broadcast, transpose, slice or reversal of `x`."""

    access: Access


class ReshapeOp(_Unary):
    """`x` in row-major order."""


class MapOp(Operation):
    """An elementwise function. Arguments are scalars, or broadcast at the result's rank."""

    fn: str
    args: tuple[Value, ...]


class ReduceOp(_Unary):
    fn: str
    axes: tuple[int, ...]


class DotOp(Operation):
    """`a[..., m, k] @ b[..., k, n]`."""

    a: Value
    b: Value
    precision: lax.PrecisionLike

    @property
    def args(self) -> tuple[Value, ...]:
        return self.a, self.b


class HintOp(_Unary):
    """`x`, with the promise `multiple_of` or `max_contiguous` for Triton."""

    name: str
    values: tuple[int, ...]


class PoolOp(_Unary):
    """`x`, combined over the programs that run as the lanes of one vector. Alone, it is `x`.

    The results of the kernel must not depend on which programs those are. `fn` is `add`, `or`,
    `max`, or `first`, which keeps a true `x` in just one of them. `each` is the `or` that keeps a
    batched loop going, whose finished elements stay as they are.
    """

    fn: str


class PrimitiveOp(Operation):
    """Any other pure primitive of JAX's."""

    fn: BoundPrimitive
    args: tuple[Value, ...]


class CallOp(Operation):
    """A call of a function of the IR, with one of `buffers` for each of its inputs."""

    function: FunctionIR
    args: tuple[Value, ...]
    buffers: tuple[Buffer, ...]


class AllocOp(_Nullary):
    """A program's own buffer. Unless `zeroed`, each cell must be written before it is read."""

    buffer: Buffer
    zeroed: bool


class SnapshotOp(_Unary):
    """A read-only buffer that holds `x`, so that it can be indexed at run time."""

    buffer: Buffer


class LoadOp(Operation):
    """A masked-off lane gives `other`. A live one out of range gives 0, or NaN if `poison`."""

    place: Place
    other: Value
    poison: bool
    hints: Hints

    @property
    def args(self) -> tuple[Value, ...]:
        return (self.other,)


class StoreOp(_Unary):
    """The last live lane on a cell wins, as in an atomic exchange."""

    place: Place
    hints: Hints

    fn: ClassVar[str] = "xchg"
    reverse: ClassVar[bool] = False
    poison: ClassVar[bool] = True


class AtomicOp(_Unary):
    """Each lane in turn, or in `reverse`, combines `x` into its cell with `fn`.

    It has a result only if the old values are used.
    """

    place: Place
    fn: str
    reverse: bool
    poison: bool


class CasOp(Operation):
    """Each lane in turn exchanges its cell for `x`, if that holds `expected`."""

    place: Place
    expected: Value
    x: Value

    fn: ClassVar[str] = "xchg"
    reverse: ClassVar[bool] = False
    poison: ClassVar[bool] = True

    @property
    def args(self) -> tuple[Value, ...]:
        return self.expected, self.x


class CheckOp(Operation):
    """For `debug`: the place's live lanes must be in range. `args` are the ids to report."""

    place: Place
    args: tuple[Value, ...]


class PrintOp(Operation):
    """`debug_print`. Where `pairs` is true, two arguments are the parts of one complex number."""

    fmt: str
    args: tuple[Value, ...]
    pairs: tuple[bool, ...]


class _Nested(Operation):
    @functools.cached_property
    def free_values(self) -> tuple[Value, ...]:
        """The values from outside that its blocks use."""
        used: dict[Value, None] = {}
        bound: set[Value] = set()
        for block in self.blocks:
            bound.update(block.params)
            for op in block.ops:
                bound.update(op.results)
                used.update(dict.fromkeys(values_read_by(op)))
            used.update(dict.fromkeys(block.results))
        return tuple(x for x in used if x not in bound)

    @functools.cached_property
    def touches(self) -> Mapping[Buffer, bool]:
        """The buffers that its blocks read or write, each with whether they write it."""
        found: dict[Buffer, bool] = {}
        for op in (op for block in self.blocks for op in block.ops):
            for buffer, writes in touched_by(op).items():
                found[buffer] = writes or found.get(buffer, False)
        return found


class IfOp(_Nested):
    predicate: Value
    then: Block
    otherwise: Block

    @property
    def args(self) -> tuple[Value, ...]:
        return (self.predicate,)

    @property
    def blocks(self) -> tuple[Block, ...]:
        return self.then, self.otherwise

    @property
    def joined(self) -> tuple[Value, ...]:
        """The values in which its two paths meet."""
        return self.results


class LoopOp(_Nested):
    """The body takes the iteration's number and the carries, and returns the carries.

    It runs `count` times or, if `conditional`, for as long as the first carry is true. `count` is
    then only a promise that it runs no longer.
    """

    count: Value
    carries: tuple[Value, ...]
    body: Block
    conditional: bool

    @property
    def args(self) -> tuple[Value, ...]:
        return self.count, *self.carries

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (self.body,)

    @property
    def counter(self) -> Value:
        return self.body.params[0]

    @property
    def params(self) -> tuple[Value, ...]:
        """The carries, as the body sees them."""
        return self.body.params[1:]

    joined = params

    @property
    def is_fixed(self) -> bool:
        """Whether the number of iterations is known."""
        return not self.conditional and self.count.bounds[0] == self.count.bounds[1]

    @property
    def is_bounded(self) -> bool:
        """Whether that number is known or is at most a small one, as for a row of a triangle."""
        return self.is_fixed or (not self.conditional and self.count.bounds[1] <= _FEW_TRIPS)


PureOp = (
    ConstOp | IotaOp | ViewOp | ReshapeOp | MapOp | ReduceOp | DotOp | HintOp | PoolOp | PrimitiveOp
)
LocalOp = AllocOp | SnapshotOp
WriteOp = StoreOp | AtomicOp | CasOp
MemoryOp = LoadOp | WriteOp
PlacedOp = MemoryOp | CheckOp
ControlOp = IfOp | LoopOp
Op = PureOp | LocalOp | PlacedOp | PrintOp | ControlOp | CallOp
#: What an analysis can say something about.
Node = Op | Value | Buffer


_OPERAND_FIELDS = frozenset(
    "a args b body carries count expected other otherwise place predicate then x".split()
)


def define(op: Op, results: tuple[Value, ...], source: Traceback | None) -> None:
    """Complete a new operation. This is a second step, as it and its results name each other."""
    fields = op.__dict__  # The classes are frozen.
    fields["operands"] = op.args + fields["place"].operands if "place" in fields else op.args
    fields["results"], fields["source"] = results, source


def attributes(op: Op) -> dict[str, Hashable]:
    """The fields of an operation that are not values, places or blocks."""
    return {name: getattr(op, name) for name in op.__match_args__ if name not in _OPERAND_FIELDS}


def values_read_by(op: Op) -> tuple[Value, ...]:
    """The operands of an operation, and what its blocks take from outside."""
    return op.operands + op.free_values if isinstance(op, _Nested) else op.operands


def touched_by(op: Op) -> Mapping[Buffer, bool]:
    """The buffers that an operation reads or writes, each with whether it writes it."""
    if isinstance(op, MemoryOp):
        return {op.place.buffer: not isinstance(op, LoadOp)}
    return op.touches if isinstance(op, ControlOp) else {}


def loops_among(parents: Iterable[ControlOp]) -> list[LoopOp]:
    return [parent for parent in parents if isinstance(parent, LoopOp)]


class Use(NamedTuple):
    """A memory operation, with the loops and branches around it."""

    op: MemoryOp
    parents: tuple[ControlOp, ...]


@dataclass(frozen=True, eq=False)
class KernelIR:
    """A body whose parameters are the program ids.

    An output starts as zeros, unless it is an input too. No other input is written.

    Attributes:
        settled: After a pass, the buffers that it took as constant.
        slow_paths: What tracing found to be slow in it, for `explain`.
        is_backward: Whether reverse mode made it, so that nobody chose the order of its sums.
    """

    name: str
    grid: tuple[int, ...]
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    body: Block
    backend: str | None = None
    options: tuple[tuple[str, Hashable], ...] = ()
    settled: frozenset[Buffer] | None = None
    slow_paths: tuple[SlowPath, ...] = ()
    is_backward: bool = False

    def with_signature(self, inputs: Iterable[Buffer], outputs: Iterable[Buffer]) -> KernelIR:
        inputs, outputs = tuple(inputs), tuple(outputs)
        if (inputs, outputs) == (self.inputs, self.outputs):
            return self
        return replace(self, inputs=inputs, outputs=outputs)

    @functools.cached_property
    def sites(self) -> list[Site]:
        return list(walk(self.body.ops))

    @functools.cached_property
    def ops(self) -> list[Op]:
        """Every operation, in the order of the text."""
        return [site.op for site in self.sites]

    def find(self, kind: type[_Op]) -> list[_Op]:
        return [op for op in self.ops if isinstance(op, kind)]

    @property
    def blocks(self) -> list[Block]:
        return [self.body, *(block for op in self.ops for block in op.blocks)]

    @functools.cached_property
    def arguments(self) -> frozenset[Buffer]:
        """The buffers that all programs share."""
        return frozenset(self.inputs + self.outputs)

    @functools.cached_property
    def uses(self) -> Mapping[Buffer, list[Use]]:
        uses: dict[Buffer, list[Use]] = {buffer: [] for buffer in self.inputs + self.outputs}
        for op, parents in self.sites:
            if isinstance(op, LocalOp):
                uses[op.buffer] = []
            elif isinstance(op, MemoryOp):
                uses[op.place.buffer].append(Use(op, parents))
        return uses

    @functools.cached_property
    def readers(self) -> Mapping[Value, int]:
        """How many times each value is an operand, or the result of a block."""
        counts = collections.Counter(x for op in self.ops for x in op.operands)
        counts.update(x for block in self.blocks for x in block.results)
        return counts

    @functools.cached_property
    def owned(self) -> dict[Buffer, frozenset[int]]:
        """The answers of the analysis of ownership, which passes ask for at each access."""
        return {}

    @functools.cached_property
    def functions(self) -> list[FunctionIR]:
        """Those that it calls, directly or not, each after those that it calls in turn."""
        called = dict.fromkeys(op.function for op in self.find(CallOp))
        return list(dict.fromkeys(x for one in called for x in (*one.functions, one)))

    @functools.cached_property
    def stable(self) -> set[Hashable]:
        """The passes that are known to leave it as it is."""
        return set()

    @functools.cached_property
    def prints(self) -> bool:
        return any(isinstance(op, PrintOp) for op in self.ops)

    @property
    def programs(self) -> int:
        return math.prod(self.grid)


class FunctionIR(KernelIR):
    """Code with no grid, whose body takes values and yields values. Passes take it as a kernel.

    Until the last pass of the `cpu` back end it is pure: it has no inputs and no outputs, and each
    of its loops has a fixed length. That pass makes functions that borrow their callers' buffers as
    inputs. Those that they write are outputs too.
    """

    @functools.cached_property
    def is_pure(self) -> bool:
        """Whether a call has no effect and is sure to end, so that it may leave a loop."""
        ends = all(op.is_bounded for op in self.find(LoopOp))
        return ends and not self.inputs and not self.prints
