"""Build pure operations, simplifying as they come.

Equal operations are shared, broadcasts move outwards, what the bounds decide is folded, and what a
loop does not change is placed before it.
"""

import contextlib
import dataclasses
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import overload

import numpy as np
from jax import lax
from jax.typing import DTypeLike
from numpy.typing import ArrayLike

from jaxext._compat import Traceback
from jaxext._compiler.ir import bounds
from jaxext._compiler.ir.nodes import (
    Affine,
    Block,
    Buffer,
    CallOp,
    ConstOp,
    DotOp,
    InvokeOp,
    IotaOp,
    LoadOp,
    MapOp,
    Op,
    PoolOp,
    PureOp,
    ReduceOp,
    ReshapeOp,
    Value,
    ViewOp,
    canonical,
    define,
)
from jaxext._compiler.ir.source import TooLarge
from jaxext._compiler.ir.types import BOOL, I32, Constant, Shape, Type, is_inexact
from jaxext.primitives.access import Access, Dim, unit
from jaxext.primitives.functional import identity_of

#: The most steps in building one kernel, its derivatives and expansions included.
MAX_STEPS = 1_000_000
PREDICATES = (*bounds.COMPARISONS, "is_finite")

#: A value, or a number that takes the dtype of the values beside it.
Operand = Value | float | np.generic | np.ndarray


@dataclasses.dataclass
class _Frame:
    """An open block. `keys` are those of the builder's memo that end with it."""

    block: Block
    is_loop: bool
    keys: list[Hashable] = dataclasses.field(default_factory=list)


def scalar_of(x: Value) -> np.generic | None:
    """The number that fills `x`, if it is a constant."""
    if isinstance(x.op, ViewOp):
        x = x.op.x
    return x.op.value.array.flat[0] if isinstance(x.op, ConstOp) and not x.shape else None


def is_zeros(x: Value) -> bool:
    """Whether every bit of `x` is known to be clear, which those of `-0.0` are not."""
    number = scalar_of(x)
    return number is not None and not any(number.tobytes())


class ValueBuilder:
    def __init__(self) -> None:
        self.frames: list[_Frame] = []
        self.source: Traceback | None = None
        self.steps = 0
        self._known: dict[Hashable, tuple[Value, ...]] = {}

    @contextlib.contextmanager
    def block(self, params: Sequence[Value] = (), is_loop: bool = False) -> Iterator[Block]:
        """Collect the operations that are built meanwhile."""
        for param in params:
            param.level = len(self.frames)
        self.frames.append(_Frame(Block(tuple(params), []), is_loop))
        try:
            yield self.frames[-1].block
        finally:
            for key in self.frames.pop().keys:
                del self._known[key]

    def step(self) -> None:
        """Count some work, so that a body that explodes as it is inlined or derived is refused."""
        self.steps += 1
        if self.steps > MAX_STEPS:
            raise TooLarge(
                f"compiling it takes more than {MAX_STEPS:,} operations. Turn its Python loops "
                "and repeated calls into `jax.lax.fori_loop`, or into the grid."
            )

    def append(self, op: Op, types: Sequence[Type] = (), level: int = -1) -> tuple[Value, ...]:
        """Add an operation as it is."""
        self.step()
        results = tuple(Value(*type_) for type_ in types)
        define(op, results, self.source)
        for result in results:
            result.op, result.level = op, level % len(self.frames)
            bounds.annotate(result, op)
        self.frames[level].block.ops.append(op)
        return results

    def outermost(self, operands: Sequence[Value | Buffer]) -> int:
        """The level to which an operation can move. It leaves loops, but never a branch."""
        if not operands:
            return 0
        needed, level = max(x.level for x in operands), len(self.frames) - 1
        while level > needed and self.frames[level].is_loop:
            level -= 1
        return level

    def pure(self, op: PureOp | LoadOp | InvokeOp, *types: Type) -> tuple[Value, ...]:
        """Add a new operation that depends on its operands alone, unless an equal one is there."""
        if isinstance(op, CallOp) and op.fn.is_pinned:
            return self.append(op, types)
        key = type(op), *vars(op).values(), types
        if (results := self._known.get(key)) is None:
            place = (op.place.buffer, *op.place.operands) if isinstance(op, LoadOp) else ()
            level = self.outermost(op.args + place)
            results = self.append(op, types, level)
            if isinstance(op, MapOp):
                results = (self._settle(results[0]),)
            self._known[key] = results
            self.frames[level].keys.append(key)
        return results

    def _settle(self, x: Value) -> Value:
        if x.bounds[0] == x.bounds[1]:
            return self.const(x.bounds[0], x.dtype, x.shape)
        return x

    def const(
        self, value: ArrayLike, dtype: DTypeLike, shape: Sequence[int] | None = None
    ) -> Value:
        array = np.asarray(value, dtype)
        full = tuple(array.shape if shape is None else shape)
        if array.ndim and array.size <= 1:
            array = array.reshape(()) if array.size else np.zeros((), dtype)
        elif array.dtype == BOOL and array.ndim and array.all() == array.any():
            array = np.asarray(array.any())
        (x,) = self.pure(ConstOp(Constant(array)), Type(array.shape, array.dtype))
        return self.broadcast(x, full)

    def zeros(self, like: Value | Buffer | Type) -> Value:
        return self.const(0, like.dtype, like.shape)

    def iota(self, dtype: DTypeLike, shape: Sequence[int], axis: int) -> Value:
        if shape[axis] <= 1:
            return self.const(0, dtype, shape)
        (line,) = self.pure(IotaOp(), Type((shape[axis],), I32))
        return self.broadcast(self.convert(line, dtype), shape, (axis,))

    def view(self, x: Value, access: Access) -> Value:
        access = canonical(access)
        if not access.size and (x.shape or scalar_of(x) is None):
            return self.const(0, x.dtype, access.shape)
        if isinstance(inner := x.op, ViewOp):
            dims, axes = [], range(len(access.shape))
            for dim in inner.access.dims:
                affine = Affine.along(dim.offset, dim.strides).seen_through(access)
                dims.append(Dim(affine.const, tuple(map(affine.stride, axes))))
            x, access = inner.x, Access(access.shape, tuple(dims))
        if access.shape == x.shape and access == canonical(Access.whole(x.shape)):
            return x
        if not access.shape and isinstance(x.op, ConstOp):
            return self.const(x.op.value.array[tuple(dim.offset for dim in access.dims)], x.dtype)
        return self.pure(ViewOp(x, access), Type(access.shape, x.dtype))[0]

    def broadcast(self, x: Value, shape: Sequence[int], axes: Sequence[int] | None = None) -> Value:
        """Broadcast as NumPy does, or with the axes of `x` going to `axes`."""
        if axes is None and x.size and x.shape == tuple(shape):
            return x
        rank = len(shape)
        axes = range(rank - len(x.shape), rank) if axes is None else axes
        dims = (Dim(0, unit(rank, a, int(n > 1))) for a, n in zip(axes, x.shape, strict=True))
        return self.view(x, Access(tuple(shape), tuple(dims)))

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        axes = [list(order).index(d) for d in range(len(order))]
        return self.broadcast(x, [x.shape[d] for d in order], axes)

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        shape, number = tuple(shape), scalar_of(x)
        if not x.size:
            return self.const(0, x.dtype, shape)
        if number is not None:
            return self.const(number, x.dtype, shape)
        if [n for n in x.shape if n > 1] == [n for n in shape if n > 1]:
            axes, rank = iter(a for a, n in enumerate(shape) if n > 1), len(shape)
            dims = tuple(Dim(0, unit(rank, next(axes) if n > 1 else -1)) for n in x.shape)
            return self.view(x, Access(shape, dims))
        if isinstance(x.op, ReshapeOp):
            return self.reshape(x.op.x, shape)
        if len(x.shape) == 1 and x.affine:
            strides = [x.affine.stride(0) * math.prod(shape[a + 1 :]) for a in range(len(shape))]
            affine = Affine(0, x.affine.symbols) + Affine.along(x.affine.const, strides)
            return self.from_affine(affine, x.dtype, shape)
        return self.pure(ReshapeOp(x), Type(shape, x.dtype))[0]

    def shrink(self, x: Value) -> Value:
        """`x` with length 1 on the axes along which it is a broadcast, or as a scalar."""
        if x.size and isinstance(view := x.op, ViewOp):
            if not view.x.shape:
                return view.x
            dims = view.access.dims
            shape = tuple(
                n if any(d.strides[a] for d in dims) else 1 for a, n in enumerate(x.shape)
            )
            if shape != x.shape:
                x = self.view(view.x, Access(shape, dims))
        return self.reshape(x, ()) if x.size == 1 and x.shape else x

    def from_affine(self, affine: Affine, dtype: DTypeLike, shape: Sequence[int] = ()) -> Value:
        terms = [(self.convert(value, dtype), c) for value, c in affine.symbols]
        terms += [(self.iota(dtype, shape, axis), stride) for axis, stride in affine.strides]
        # The terms may wrap, but sums and products modulo the type's range still give the total.
        wrapped = lambda number: np.array(number % 2**64, np.uint64).astype(dtype)
        total = self.const(wrapped(affine.const), dtype, shape)
        for term, coefficient in terms:
            total = self.map("add", total, self.map("mul", term, wrapped(coefficient)))
        return total

    def convert(self, x: Value, dtype: DTypeLike) -> Value:
        dtype = np.dtype(dtype)
        if x.dtype == dtype:
            return x
        number = scalar_of(x)
        # Where a float is concerned, NumPy keeps the subnormals that XLA takes for zero.
        if number is not None and (not is_inexact(x.dtype) or _converts_plainly(number, dtype)):
            with np.errstate(over="ignore"):
                return self.const(np.asarray(number).astype(dtype), dtype, x.shape)
        return self.map("convert", x, dtype=dtype)

    def map(self, fn: str, *operands: Operand, dtype: DTypeLike | None = None) -> Value:
        """An elementwise function. Python numbers take the dtype of the other operands."""
        data = operands[1:] if fn == "select" else operands
        common = next((x.dtype for x in data if isinstance(x, Value)), dtype)
        assert common is not None, "Some operand, or `dtype`, must give the type."
        args = [x if isinstance(x, Value) else self.const(x, common) for x in operands]
        dtype = np.dtype(dtype or (BOOL if fn in PREDICATES else common))
        shape = _common_shape(args)
        if 0 in shape:
            return self.const(0, dtype, shape)
        args = [
            self.shrink(x if len(x.shape) in (0, len(shape)) else self.broadcast(x, shape))
            for x in args
        ]
        if dtype == BOOL and (known := _fold_mask(fn, args)) is not None:
            return self.const(known, dtype, shape)
        result = _fold(fn, args)
        if result is None:
            (result,) = self.pure(MapOp(fn, tuple(args)), Type(_common_shape(args), dtype))
        return self.broadcast(result, shape)

    @overload
    def select(self, predicate: Value | None, a: Value, b: Operand) -> Value: ...
    @overload
    def select(self, predicate: Value | None, a: Operand, b: Value) -> Value: ...

    def select(self, predicate: Value | None, a: Operand, b: Operand) -> Value:
        """`a` where the predicate holds, and everywhere if it is `None`."""
        return self.map("select", predicate or self.const(True, BOOL), a, b)

    @overload
    def both(self, a: Value, b: Value | None) -> Value: ...
    @overload
    def both(self, a: Value | None, b: Value) -> Value: ...
    @overload
    def both(self, a: Value | None, b: Value | None) -> Value | None: ...

    def both(self, a: Value | None, b: Value | None) -> Value | None:
        return b if a is None else a if b is None else self.map("and", a, b)

    def reduce(self, fn: str, x: Value, axes: Sequence[int]) -> Value:
        shape = tuple(n for a, n in enumerate(x.shape) if a not in axes)
        if not x.size:
            return self.const(identity_of(fn, x.dtype), x.dtype, shape)
        if all(x.shape[a] == 1 for a in axes):
            return self.reshape(x, shape)
        if fn == "or" and math.prod(shape) == 1 and _holds_somewhere(x):
            return self.const(True, BOOL, shape)
        return self.pure(ReduceOp(x, fn, tuple(sorted(map(int, axes)))), Type(shape, x.dtype))[0]

    def pool(self, fn: str, x: Value) -> Value:
        return self.pure(PoolOp(x, fn), x.type)[0]

    def dot(
        self, a: Value, b: Value, dtype: DTypeLike, precision: lax.PrecisionLike = None
    ) -> Value:
        type_ = Type((*a.shape[:-1], b.shape[-1]), np.dtype(dtype))
        if not a.size or not b.size:
            return self.zeros(type_)
        return self.pure(DotOp(a, b, precision), type_)[0]


def _converts_plainly(number: np.generic, dtype: np.dtype) -> bool:
    if number.dtype.kind != "f" or dtype.kind != "f":
        return False
    return not 0 < abs(float(number.item())) < float(np.finfo(np.float32).tiny)


def _common_shape(args: Sequence[Value]) -> Shape:
    shapes = {x.shape for x in args if x.shape} or {()}
    return shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)


def _holds_somewhere(mask: Value) -> bool:
    """Whether a mask is like `arange(8) < 5`. Positions with no symbol reach their bounds."""
    if isinstance(mask.op, ConstOp):
        return mask.dtype == BOOL and bool(mask.op.value.array.any())
    if not (less := mask.args_of("lt")) or less[0].affine is None or less[0].affine.symbols:
        return False
    return less[0].bounds[0] < less[1].bounds[0]


def _fold_mask(fn: str, args: Sequence[Value]) -> np.ndarray | None:
    """The result of a logical function, if it is known."""
    if fn == "or" and any(p.args_of("not") == (q,) for p, q in (args, args[::-1])):
        return np.array(True)
    tables = [x.op.value.array for x in args if isinstance(x.op, ConstOp)]
    if fn in ("and", "or", "not") and len(tables) == len(args):
        return getattr(np, f"logical_{fn}")(*tables)
    return None


def _fold(fn: str, args: Sequence[Value]) -> Value | None:
    """The operand that is the result, if one is."""
    numbers = [scalar_of(x) for x in args]
    if fn == "select":
        if numbers[0] is None:
            return args[1] if args[1] is args[2] else None
        return args[1] if numbers[0] else args[2]
    if len(args) != 2:
        return None
    exact = not is_inexact(args[0].dtype)  # For floats, `-0.0 + 0.0` is not the first operand.
    for (x, y), number in ((args, numbers[1]), (args[::-1], numbers[0])):
        if (fn == "mul" and number == 1) or (exact and fn in ("add", "or", "xor") and number == 0):
            return x
        if x.dtype == BOOL and number is not None and fn in ("and", "or"):
            return x if bool(number) == (fn == "and") else y
        if exact and fn in ("max", "min") and x.bounds[0] >= y.bounds[1]:
            return x if fn == "max" else y
    if (fn == "sub" and exact and numbers[1] == 0) or (fn == "div" and numbers[1] == 1):
        return args[0]
    return args[0] if fn in ("and", "or") and args[0] is args[1] else None
