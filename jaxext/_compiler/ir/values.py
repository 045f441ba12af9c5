"""Build pure operations, simplifying as they come.

Equal operations are shared, broadcasts move outwards, what the bounds decide is folded, and what a
loop does not change is placed before it.
"""

import contextlib
import dataclasses
import functools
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
    IotaOp,
    LoadOp,
    MapOp,
    Op,
    PoolOp,
    PrimitiveOp,
    PureOp,
    ReduceOp,
    ReshapeOp,
    Value,
    ViewOp,
    canonical,
    define,
    moved,
)
from jaxext._compiler.ir.source import TooLarge
from jaxext._compiler.ir.types import BOOL, I32, Constant, Shape, Type, is_inexact, row_major
from jaxext.primitives._access import Access, Dim, unit
from jaxext.primitives.functional import identity_of

#: The most steps in building one kernel, its derivatives and expansions included.
MAX_STEPS = 1_000_000
PREDICATES = (*bounds.COMPARISONS, "is_finite")

#: A value, or a number that takes the dtype of the values beside it.
Operand = Value | float | np.generic | np.ndarray
# Large programs have few shapes, and the same accesses come up again and again.
_remembered = functools.lru_cache(maxsize=2**12)


@dataclasses.dataclass
class _Frame:
    """An open block.

    Attributes:
        floor: The level of the innermost block that is no loop, of this one and those around it.
        keys: Those of the builder's memo that end with it.
        places: The normal form of each access with its indices that has been built in it.
    """

    block: Block
    level: int
    floor: int
    keys: list[Hashable] = dataclasses.field(default_factory=list)
    places: dict[Hashable, tuple[Access, tuple[Value, ...]]] = dataclasses.field(
        default_factory=dict
    )

    @property
    def is_loop(self) -> bool:
        return self.floor < self.level


def is_zeros(x: Value) -> bool:
    """Whether every bit of `x` is known to be clear, which those of `-0.0` are not."""
    return x.number is not None and not any(x.number.tobytes())


class ValueBuilder:
    def __init__(self) -> None:
        self.frames: list[_Frame] = []
        self.source: Traceback | None = None
        self.steps = 0
        self._known: dict[Hashable, tuple[Value, ...]] = {}

    @contextlib.contextmanager
    def block(self, params: Sequence[Value] = (), is_loop: bool = False) -> Iterator[Block]:
        """Collect the operations that are built meanwhile."""
        level = len(self.frames)
        for param in params:
            param.level = level
        floor = self.frames[-1].floor if is_loop else level
        self.frames.append(_Frame(Block(tuple(params), []), level, floor))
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
        results = tuple([Value(shape, dtype) for shape, dtype in types])
        define(op, results, self.source)
        frame = self.frames[level]
        for result in results:
            result.op, result.level = op, frame.level
            if result.dtype.kind in "iub":
                bounds.annotate(result, op)
        frame.block.ops.append(op)
        return results

    def outermost(self, operands: Sequence[Value | Buffer]) -> int:
        """The level to which an operation can move. It leaves loops, but never a branch."""
        if not operands:
            return 0
        frame = self.frames[-1]
        for x in operands:
            if x.level == frame.level:
                return frame.level
        return max(frame.floor, *[x.level for x in operands])

    def pure(self, op: PureOp | LoadOp | CallOp, *types: Type) -> tuple[Value, ...]:
        """Add a new operation that depends on its operands alone, unless an equal one is there."""
        if type(op) is PrimitiveOp and op.fn.is_pinned:
            return self.append(op, types)
        key = type(op), *op.__dict__.values(), types
        if (results := self._known.get(key)) is None:
            place = (op.place.buffer, *op.place.operands) if type(op) is LoadOp else ()
            level = self.outermost(op.args + place)
            if type(op) is ViewOp and any(x.is_loop for x in self.frames[op.x.level + 1 : level]):
                level = op.x.level  # It leaves a branch too, so a transpose is made only once.
            results = self.append(op, types, level)
            if type(op) is MapOp:
                if (x := results[0]).bounds[0] == x.bounds[1]:
                    results = (self.const(x.bounds[0], x.dtype, x.shape),)
            elif type(op) is ViewOp:
                results[0].number = op.x.number
            elif type(op) is ConstOp and not op.value.array.ndim:
                results[0].number = op.value.array.flat[0]
            self._known[key] = results
            self.frames[level].keys.append(key)
        return results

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
        if not access.size and (x.shape or x.number is None):
            return self.const(0, x.dtype, access.shape)
        if isinstance(inner := x.op, ViewOp):
            x, access = inner.x, _composed(inner.access, access)
        if access.shape == x.shape and access == canonical(Access.whole(x.shape)):
            return x
        if isinstance(op := x.op, ReshapeOp) and (
            direct := _before_reshape(op.x.shape, x.shape, access)
        ):
            return self.view(op.x, direct)
        if not access.shape and isinstance(x.op, ConstOp):
            return self.const(x.op.value.array[tuple(dim.offset for dim in access.dims)], x.dtype)
        return self.pure(ViewOp(x, access), Type(access.shape, x.dtype))[0]

    def broadcast(self, x: Value, shape: Sequence[int], axes: Sequence[int] | None = None) -> Value:
        """Broadcast as NumPy does, or with the axes of `x` going to `axes`."""
        if axes is None and x.size and x.shape == tuple(shape):
            return x
        axes = range(len(shape) - len(x.shape), len(shape)) if axes is None else axes
        return self.view(x, _stretched(x.shape, tuple(shape), tuple(axes)))

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        axes = [list(order).index(d) for d in range(len(order))]
        return self.broadcast(x, [x.shape[d] for d in order], axes)

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        shape, number = tuple(shape), x.number
        if not x.size:
            return self.const(0, x.dtype, shape)
        if number is not None:
            return self.const(number, x.dtype, shape)
        if access := _reshaped(x.shape, shape):
            return self.view(x, access)
        if isinstance(x.op, ReshapeOp):
            return self.reshape(x.op.x, shape)
        if len(x.shape) == 1 and x.affine:
            strides = [x.affine.stride(0) * stride for stride in row_major(shape)]
            affine = Affine(0, x.affine.symbols) + Affine.along(x.affine.const, strides)
            return self.from_affine(affine, x.dtype, shape)
        return self.pure(ReshapeOp(x), Type(shape, x.dtype))[0]

    def shrink(self, x: Value) -> Value:
        """`x` with length 1 on the axes along which it is a broadcast, or as a scalar."""
        if x.size and isinstance(view := x.op, ViewOp):
            if not view.x.shape:
                return view.x
            if (access := _shrunk(view.access)).shape != x.shape:
                x = self.view(view.x, access)
        return self.reshape(x, ()) if x.size == 1 and x.shape else x

    def from_affine(self, affine: Affine, dtype: DTypeLike, shape: Sequence[int] = ()) -> Value:
        terms = [(self.convert(value, dtype), c) for value, c in affine.symbols]
        terms += [(self.iota(dtype, shape, axis), stride) for axis, stride in affine.strides]
        # The terms may wrap, but sums and products modulo the type's range still give the total.
        total = self.const(_wrapped(affine.const, dtype), dtype, shape)
        for term, coefficient in terms:
            total = self.map("add", total, self.map("mul", term, _wrapped(coefficient, dtype)))
        return total

    def convert(self, x: Value, dtype: DTypeLike) -> Value:
        dtype = np.dtype(dtype)
        if x.dtype == dtype:
            return x
        number = x.number
        # Where a float is concerned, NumPy keeps the subnormals that XLA takes for zero.
        if number is not None and (not is_inexact(x.dtype) or _converts_plainly(number, dtype)):
            with np.errstate(over="ignore"):
                return self.const(np.asarray(number).astype(dtype), dtype, x.shape)
        return self.map("convert", x, dtype=dtype)

    def map(self, fn: str, *operands: Operand, dtype: DTypeLike | None = None) -> Value:
        """An elementwise function. Python numbers take the dtype of the other operands."""
        common = dtype
        for x in operands[fn == "select" :]:
            if isinstance(x, Value):
                common = x.dtype
                break
        assert common is not None, "Some operand, or `dtype`, must give the type."
        args = [x if isinstance(x, Value) else self.const(x, common) for x in operands]
        dtype = np.dtype(dtype or (BOOL if fn in PREDICATES else common))
        shape = own_shape = _common_shape(args)
        if 0 in shape:
            return self.const(0, dtype, shape)
        for k, x in enumerate(args):
            if x.shape and (x.size == 1 or len(x.shape) < len(shape) or type(x.op) is ViewOp):
                args[k] = self.shrink(x if len(x.shape) == len(shape) else self.broadcast(x, shape))
                own_shape = None
        if dtype.kind == "b" and (known := _fold_mask(fn, args)) is not None:
            return self.const(known, dtype, shape)
        if (result := _fold(fn, args)) is None:
            type_ = Type(own_shape or _common_shape(args), dtype)
            (result,) = self.pure(MapOp(fn, tuple(args)), type_)
        return result if result.shape == shape else self.broadcast(result, shape)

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
        """The conjunction of two masks, where `None` is all true."""
        return self.map("and", a, b) if a and b else a or b

    def reduce(self, fn: str, x: Value, axes: Sequence[int]) -> Value:
        shape = tuple(n for a, n in enumerate(x.shape) if a not in axes)
        if not x.size:
            return self.const(identity_of(fn, x.dtype), x.dtype, shape)
        if all(x.shape[a] == 1 for a in axes):
            return self.reshape(x, shape)
        if fn == "or" and math.prod(shape) == 1 and _holds_somewhere(x):
            return self.const(True, BOOL, shape)
        if fn == "or" and (found := self._compared_at_corner(x, axes)):
            return self.reshape(found, shape)
        return self.pure(ReduceOp(x, fn, tuple(sorted(map(int, axes)))), Type(shape, x.dtype))[0]

    def _compared_at_corner(self, x: Value, axes: Sequence[int]) -> Value | None:
        """An inequality of affine sides holds somewhere in a box if it holds at the best corner."""
        if not isinstance(op := x.op, MapOp) or op.fn not in ("lt", "le", "gt", "ge"):
            return None
        sides = [self.broadcast(side, x.shape) for side in op.args]
        if not (left := sides[0].affine) or not (right := sides[1].affine):
            return None
        slack = (right + left * -1) * (1 if op.fn in ("lt", "le") else -1)
        corner = [(n - 1) * (a in axes and slack.stride(a) > 0) for a, n in enumerate(x.shape)]
        face = [1 if a in axes else n for a, n in enumerate(x.shape)]
        access = moved(Access.whole(x.shape), corner, face)
        return self.broadcast(self.map(op.fn, *(self.view(side, access) for side in sides)), face)

    def pool(self, fn: str, x: Value) -> Value:
        return self.pure(PoolOp(x, fn), x.type)[0]

    def dot(
        self, a: Value, b: Value, dtype: DTypeLike, precision: lax.PrecisionLike = None
    ) -> Value:
        type_ = Type((*a.shape[:-1], b.shape[-1]), np.dtype(dtype))
        if not a.size or not b.size:
            return self.zeros(type_)
        return self.pure(DotOp(a, b, precision), type_)[0]


@_remembered
def _composed(inner: Access, outer: Access) -> Access:
    dims, axes = [], range(len(outer.shape))
    for dim in inner.dims:
        affine = Affine.along(dim.offset, dim.strides).seen_through(outer)
        dims.append(Dim(affine.const, tuple(map(affine.stride, axes))))
    return Access(outer.shape, tuple(dims))


@_remembered
def _stretched(old: Shape, new: Shape, axes: tuple[int, ...]) -> Access:
    dims = (Dim(0, unit(len(new), a, int(n > 1))) for a, n in zip(axes, old, strict=True))
    return Access(new, tuple(dims))


@_remembered
def _reshaped(old: Shape, new: Shape) -> Access | None:
    """The view that does a reshape, if that only adds and drops axes of length 1."""
    if [n for n in old if n > 1] != [n for n in new if n > 1]:
        return None
    axes = iter(a for a, n in enumerate(new) if n > 1)
    return Access(new, tuple(Dim(0, unit(len(new), next(axes) if n > 1 else -1)) for n in old))


@_remembered
def _before_reshape(old: Shape, new: Shape, access: Access) -> Access | None:
    """A view of a reshaped tile as one of the tile, if each of its axes runs along one of those."""
    flat = _composed(Access(new, (Dim(0, row_major(new)),)), access).dims[0]
    moves = [s if n > 1 else 0 for s, n in zip(flat.strides, access.shape, strict=True)]
    dims = []
    for size, stride in zip(old, row_major(old), strict=True):
        steps = (s // stride if s % stride == 0 and abs(s) < size * stride else 0 for s in moves)
        dims.append(Dim(flat.offset // stride % size, tuple(steps)))
    is_exact = all(any(dim.strides[a] for dim in dims) for a, s in enumerate(moves) if s)
    is_exact &= all(sum(map(bool, dim.strides)) <= 1 for dim in dims)
    is_inside = all(dim.inside(access.shape, n) for dim, n in zip(dims, old, strict=True))
    return Access(access.shape, tuple(dims)) if is_exact and is_inside else None


@_remembered
def _shrunk(access: Access) -> Access:
    moves = [any(dim.strides[a] for dim in access.dims) for a in range(len(access.shape))]
    return Access(tuple(n if moves[a] else 1 for a, n in enumerate(access.shape)), access.dims)


def _wrapped(number: int, dtype: DTypeLike) -> np.ndarray:
    return np.array(number % 2**64, np.uint64).astype(dtype)


def _converts_plainly(number: np.generic, dtype: np.dtype) -> bool:
    if number.dtype.kind != "f" or dtype.kind != "f":
        return False
    return not 0 < abs(float(number.item())) < float(np.finfo(np.float32).tiny)


def _common_shape(args: Sequence[Value]) -> Shape:
    shape = ()
    for x in args:
        if x.shape and x.shape != shape:
            shape = _broadcast_shapes(shape, x.shape) if shape else x.shape
    return shape


_broadcast_shapes = _remembered(np.broadcast_shapes)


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
    if fn == "select":
        if args[0].number is None:
            return args[1] if args[1] is args[2] else None
        return args[1] if args[0].number else args[2]
    if len(args) != 2:
        return next(iter(args[0].args_of("neg")), None) if fn == "neg" else None
    first, second = args
    if is_inexact(first.dtype):  # Adding a zero is no identity, as `-0.0 + 0.0` is not `-0.0`.
        if (fn in ("mul", "div") and second.number == 1) or (fn == "sub" and is_zeros(second)):
            return first
        return second if fn == "mul" and first.number == 1 else None
    for x, y in (args, args[::-1]):
        if (fn == "mul" and y.number == 1) or (fn in ("add", "or", "xor") and y.number == 0):
            return x
        if x.dtype == BOOL and y.number is not None and fn in ("and", "or"):
            return x if bool(y.number) == (fn == "and") else y
        if x.dtype == BOOL and fn == "ne" and y.number == 0:
            return x
        if fn == "and" and (less := x.args_of("lt")) and less == y.args_of("ne"):
            return x
        if fn in ("max", "min") and bounds.difference(x, y)[0] >= 0:
            return x if fn == "max" else y
    if (fn == "sub" and second.number == 0) or (fn == "div" and second.number == 1):
        return first
    return first if fn in ("and", "or") and first is second else None
