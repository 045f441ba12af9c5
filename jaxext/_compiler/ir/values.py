"""Build pure operations, simplifying as they come.

Equal operations are shared, broadcasts move outwards, what the bounds decide is folded, and what a
loop does not change is placed before it.
"""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxext._compiler.ir import affine
from jaxext._compiler.ir.affine import Form
from jaxext._compiler.ir.nodes import (
    BOOL,
    Block,
    Constant,
    Op,
    Place,
    Type,
    Value,
    canonical,
    is_inexact,
)
from jaxext.primitives.access import Access, Dim, unit
from jaxext.primitives.functional import identity_of

_PREDICATES = (*affine.COMPARISONS, "is_finite")


@dataclasses.dataclass
class _Frame:
    block: Block
    is_loop: bool
    keys: list[Any] = dataclasses.field(default_factory=list)


def scalar_of(x: Value) -> Any:
    """The number that fills `x`, if it is a constant."""
    if view := x.made_by("view"):
        x = view.args[0]
    op = x.made_by("const")
    return op.attrs["value"].array[()] if op and not x.shape else None


class ValueBuilder:
    def __init__(self) -> None:
        self.frames: list[_Frame] = []
        self.known: dict[Any, Any] = {}
        self.source: Any = None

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
                self.known.pop(key, None)

    def append(
        self, kind: str, args: Sequence[Value], types: Sequence[Type], at: Place | None = None,
        blocks: Sequence[Block] = (), level: int = -1, **attrs: Any,
    ) -> tuple[Value, ...]:  # fmt: skip
        """Add an operation as it is."""
        results = tuple(Value(*type_) for type_ in types)
        op = Op(kind, tuple(args), results, attrs, at, tuple(blocks), self.source)
        for result in results:
            result.op, result.level = op, level % len(self.frames)
            affine.annotate(result, kind, args, attrs)
        self.frames[level].block.ops.append(op)
        return results

    def outermost(self, operands: Sequence[Any]) -> int:
        """The level to which an operation can move. It leaves loops, but never a branch."""
        needed, level = max((x.level for x in operands), default=0), len(self.frames) - 1
        while level > needed and (self.frames[level].is_loop or not operands):
            level -= 1
        return level

    def recall(self, key: Any) -> Any:
        return self.known.get(key)

    def remember(self, key: Any, found: Any, level: int) -> None:
        """Let `recall` find something until the block at this level ends."""
        self.known[key] = found
        self.frames[level].keys.append(key)

    def pure(
        self, kind: str, args: Sequence[Value], types: Sequence[Type], at: Place | None = None,
        **attrs: Any,
    ) -> tuple[Value, ...]:  # fmt: skip
        """Add an operation that depends on its operands alone."""
        if kind == "call" and attrs["fn"].is_pinned:
            return self.append(kind, args, types, **attrs)
        key = kind, tuple(args), tuple(types), at, tuple(sorted(attrs.items()))
        if (results := self.recall(key)) is None:
            level = self.outermost([*args, *((at.buffer, *at.operands) if at else ())])
            results = self.append(kind, args, types, at, (), level, **attrs)
            if kind == "map":
                results = (self._settle(results[0]),)
            self.remember(key, results, level)
        return results

    def _settle(self, x: Value) -> Value:
        if not is_inexact(x) and x.bounds[0] == x.bounds[1]:
            return self.const(x.bounds[0], x.dtype, x.shape)
        return x

    def const(self, value: Any, dtype: Any, shape: Sequence[int] | None = None) -> Value:
        array = np.asarray(value, dtype)
        full = tuple(array.shape if shape is None else shape)
        if array.ndim and array.size <= 1:
            array = array.reshape(()) if array.size else np.zeros((), dtype)
        (x,) = self.pure("const", (), [Type(array.shape, array.dtype)], value=Constant(array))
        return self.broadcast(x, full)

    def zeros(self, like: Any) -> Value:
        return self.const(0, like.dtype, like.shape)

    def iota(self, dtype: Any, shape: Sequence[int], axis: int) -> Value:
        if shape[axis] <= 1:
            return self.const(0, dtype, shape)
        (line,) = self.pure("iota", (), [Type((shape[axis],), np.dtype(np.int32))])
        return self.broadcast(self.convert(line, dtype), shape, (axis,))

    def view(self, x: Value, access: Access) -> Value:
        access = canonical(access)
        if not access.size and (x.shape or scalar_of(x) is None):
            return self.const(0, x.dtype, access.shape)
        if inner := x.made_by("view"):
            dims = []
            for dim in inner.attrs["access"].dims:
                form = Form(dim.offset, (), tuple(enumerate(dim.strides))).seen_through(access)
                strides = tuple(dict(form.strides).get(a, 0) for a in range(len(access.shape)))
                dims.append(Dim(form.const, strides))
            x, access = inner.args[0], Access(access.shape, tuple(dims))
        if access == canonical(Access.whole(x.shape)):
            return x
        return self.pure("view", (x,), [Type(access.shape, x.dtype)], access=access)[0]

    def broadcast(self, x: Value, shape: Sequence[int], axes: Sequence[int] | None = None) -> Value:
        """Broadcast as NumPy does, or with the axes of `x` going to `axes`."""
        if axes is None and x.size and x.shape == tuple(shape):
            return x
        rank = len(shape)
        axes = range(rank - len(x.shape), rank) if axes is None else axes
        dims = tuple(Dim(0, unit(rank, a, int(n > 1))) for a, n in zip(axes, x.shape))
        return self.view(x, Access(tuple(shape), dims))

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        axes = [list(order).index(d) for d in range(len(order))]
        return self.broadcast(x, [x.shape[d] for d in order], axes)

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        shape = tuple(shape)
        if not x.size or scalar_of(x) is not None:
            return self.const(scalar_of(x) if x.size else 0, x.dtype, shape)
        if [n for n in x.shape if n > 1] == [n for n in shape if n > 1]:
            axes, rank = iter(a for a, n in enumerate(shape) if n > 1), len(shape)
            dims = tuple(Dim(0, unit(rank, next(axes) if n > 1 else -1)) for n in x.shape)
            return self.view(x, Access(shape, dims))
        if inner := x.made_by("reshape"):
            return self.reshape(inner.args[0], shape)
        if len(x.shape) == 1 and x.form:
            stride = dict(x.form.strides).get(0, 0)
            strides = tuple((a, stride * math.prod(shape[a + 1 :])) for a in range(len(shape)))
            return self.from_form(Form(x.form.const, x.form.symbols, strides), x.dtype, shape)
        return self.pure("reshape", (x,), [Type(shape, x.dtype)])[0]

    def shrink(self, x: Value) -> Value:
        """`x` with length 1 on the axes along which it is a broadcast, or as a scalar."""
        if x.size and (view := x.made_by("view")):
            if not view.args[0].shape:
                return view.args[0]
            dims = view.attrs["access"].dims
            shape = [n if any(d.strides[a] for d in dims) else 1 for a, n in enumerate(x.shape)]
            x = self.view(view.args[0], Access(tuple(shape), dims))
        return self.reshape(x, ()) if x.size == 1 and x.shape else x

    def from_form(self, form: Form, dtype: Any, shape: Sequence[int] = ()) -> Value:
        terms = [(self.convert(value, dtype), c) for value, c in form.symbols]
        terms += [(self.iota(dtype, shape, axis), stride) for axis, stride in form.strides]
        wrapped = lambda number: np.array(number % 2**64, np.uint64).astype(dtype)
        total = self.const(wrapped(form.const), dtype, shape)
        for term, coefficient in terms:
            total = self.map("add", total, self.map("mul", term, wrapped(coefficient)))
        return total

    def convert(self, x: Value, dtype: Any) -> Value:
        dtype, number = np.dtype(dtype), scalar_of(x)
        if x.dtype == dtype:
            return x
        if number is not None and (not is_inexact(x) or x.dtype.kind == dtype.kind == "f"):
            with np.errstate(over="ignore"):
                return self.const(np.asarray(number).astype(dtype), dtype, x.shape)
        return self.map("convert", x, dtype=dtype)

    def map(self, fn: str, *operands: Any, dtype: Any = None) -> Value:
        """An elementwise function. Python numbers take the dtype of the other operands."""
        typed = [x for x in operands[fn == "select" :] if isinstance(x, Value)]
        common = typed[0].dtype if typed else dtype
        args = [x if isinstance(x, Value) else self.const(x, common) for x in operands]
        dtype = np.dtype(dtype or (BOOL if fn in _PREDICATES else common))
        shape = _common_shape(args)
        if 0 in shape:
            return self.const(0, dtype, shape)
        args = [
            self.shrink(x if len(x.shape) in (0, len(shape)) else self.broadcast(x, shape))
            for x in args
        ]
        if fn == "or" and dtype == BOOL and _are_opposite(*args):
            return self.const(True, dtype, shape)
        result = _fold(fn, args)
        if result is None:
            (result,) = self.pure("map", args, [Type(_common_shape(args), dtype)], fn=fn)
        return self.broadcast(result, shape)

    def select(self, predicate: Value | None, a: Any, b: Any) -> Value:
        """`a` where the predicate holds, and everywhere if it is `None`."""
        return a if predicate is None else self.map("select", predicate, a, b)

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
        return self.pure("reduce", (x,), [Type(shape, x.dtype)], fn=fn, axes=tuple(sorted(axes)))[0]

    def dot(self, a: Value, b: Value, dtype: Any, precision: Any = None) -> Value:
        type_ = Type((*a.shape[:-1], b.shape[-1]), np.dtype(dtype))
        if not a.size or not b.size:
            return self.zeros(type_)
        return self.pure("dot", (a, b), [type_], precision=precision)[0]


def _common_shape(args: Sequence[Value]) -> tuple[int, ...]:
    shapes = {x.shape for x in args if x.shape} or {()}
    return shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)


def _holds_somewhere(mask: Value) -> bool:
    """Whether a mask is like `arange(8) < 5`. Positions with no symbol reach their bounds."""
    less = mask.made_by("map", "lt")
    if less is None or (form := less.args[0].form) is None or form.symbols:
        return False
    return less.args[0].bounds[0] < less.args[1].bounds[0]


def _are_opposite(x: Value, y: Value) -> bool:
    return any((op := p.made_by("map", "not")) and op.args[0] is q for p, q in ((x, y), (y, x)))


def _fold(fn: str, args: Sequence[Value]) -> Value | None:
    """The operand that is the result, if one is."""
    numbers = [scalar_of(x) for x in args]
    if fn == "select":
        if numbers[0] is None:
            return args[1] if args[1] is args[2] else None
        return args[1] if numbers[0] else args[2]
    if len(args) != 2:
        return None
    exact = not is_inexact(args[0])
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
