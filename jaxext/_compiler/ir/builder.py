"""Build memory operations and control flow."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from jax.typing import DTypeLike

from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.bounds import symbol
from jaxext._compiler.ir.nodes import Affine, Block, Buffer, FunctionIR, Place, Value
from jaxext._compiler.ir.types import I32, I64, Type, is_inexact
from jaxext._compiler.ir.values import ValueBuilder, is_zeros
from jaxext.primitives._access import Access, Dim, unit
from jaxext.primitives.functional import identity_of, poison_of

Values = Sequence[Value]
LoopBody = Callable[[Value, Values], Values]

#: The count of a conditional loop that makes no promise.
UNBOUNDED = 2**31 - 1


class Builder(ValueBuilder):
    """`constant` are the buffers that nothing writes, whose loads count as pure."""

    def __init__(self, constant: Iterable[Buffer] = ()) -> None:
        super().__init__()
        self.constant = set(constant)
        self.snapshots: dict[Buffer, Value] = {}
        self._copies: dict[Value, tuple[Buffer, Block]] = {}
        self.program_ids: Values = ()
        self.grid: tuple[int, ...] = ()

    def program(self, grid: Sequence[int]) -> contextlib.AbstractContextManager[Block]:
        """The outermost block, whose parameters are the program ids."""
        self.grid = tuple(grid)
        self.program_ids = [symbol(Value((), I32), (0, max(n - 1, 0))) for n in grid]
        return self.block(self.program_ids)

    def function(self, likes: Values) -> contextlib.AbstractContextManager[Block]:
        """The outermost block of a function, with parameters of these types and bounds."""
        return self.block([symbol(Value(*x.type), x.bounds) for x in likes])

    def call(self, function: FunctionIR, args: Values, buffers: Sequence[Buffer] = ()) -> Values:
        op = nodes.CallOp(function, tuple(args), tuple(buffers))
        types = [x.type for x in function.body.results]
        results = self.pure(op, *types) if function.is_pure else self.append(op, types)
        for result, x in zip(results, function.body.results, strict=True):
            result.bounds = x.bounds
        return results

    def place(
        self, buffer: Buffer, access: Access, indices: Values = (), mask: Value | None = None
    ) -> Place:
        """A place in normal form: the affine part of each operand becomes offsets and strides."""
        if not indices and mask is None:
            return Place(buffer, nodes.canonical(access))
        # Many buffers may be indexed alike, as those of a loop's carries are.
        places, key = self.frames[-1].places, (access, buffer.shape, *indices)
        if key not in places:
            dims, operands = [], []
            for dim, x, size in zip(access.dims, access.spread(indices), buffer.shape, strict=True):
                if x is not None:
                    dim, x = self._normalize(dim, self.shrink(x), size, access.shape)
                dims.append(dim)
                operands += [] if x is None else [x]
            places[key] = nodes.canonical(Access(access.shape, tuple(dims))), tuple(operands)
        if mask is not None:
            mask = self.shrink(self.broadcast(mask, access.shape))
            mask = None if mask.number else mask
        return Place(buffer, *places[key], mask)

    def _normalize(
        self, dim: Dim, index: Value, size: int, lanes: Sequence[int]
    ) -> tuple[Dim, Value | None]:
        if size >= 2**31:
            index = self.convert(index, I64)
        elif index.dtype not in (I32, I64):  # Only counters are, and those that index are small.
            index = self.convert(index, I32)
        if dim.wraps and index.bounds[1] < 0:
            index, dim = self.map("add", index, size), dataclasses.replace(dim, wraps=False)
        wraps, affine = dim.wraps and index.bounds[0] < 0, index.affine
        if affine and not wraps:
            rest = Affine(0, affine.symbols)
            strides = tuple(s + affine.stride(a) for a, s in enumerate(dim.strides))
            static = Dim(dim.offset + affine.const, strides)
            low, high = static.span(lanes)
            # Back ends add the parts up in 32 bits, so each part must fit as well as the total.
            if max(map(abs, (*rest.bounds(()), low, high, high - low))) < max(2**31 - 1, 4 * size):
                if not affine.symbols:
                    return static, None
                if max(map(abs, (*rest.bounds(()), low, high))) < np.iinfo(index.dtype).max:
                    dim, index = static, self.from_affine(rest, index.dtype)
        return Dim(dim.offset, dim.strides, True, wraps, index.bounds), index

    def masked(self, place: Place, mask: Value | None) -> Place:
        """The lanes of a place for which a further mask holds."""
        return self.place(place.buffer, place.access, place.indices, self.both(place.mask, mask))

    def whole(self, buffer: Buffer) -> Place:
        return self.place(buffer, Access.whole(buffer.shape))

    def row(self, buffer: Buffer, indices: Values, mask: Value | None = None) -> Place:
        """`buffer[i, j, ...]` for scalars that index the leading dimensions."""
        shape = buffer.shape[len(indices) :]
        points = (Dim(0, (0,) * len(shape), True),) * len(indices)
        return self.place(buffer, Access(shape, points + Access.whole(shape).dims), indices, mask)

    def coordinates(self, place: Place) -> list[Value]:
        """Each lane's coordinate along each dimension, with the lanes' shape."""
        access, result = place.access, []
        indices = access.spread(place.indices)
        for dim, index, size in zip(access.dims, indices, place.buffer.shape, strict=True):
            dtype = I64 if size >= 2**31 or (index and index.dtype == I64) else I32
            total = self.from_affine(Affine.along(dim.offset, dim.strides), dtype, access.shape)
            if index is not None:
                total = self.map("add", total, self.convert(index, dtype))
            if dim.wraps:
                total = self.select(self.map("lt", total, 0), self.map("add", total, size), total)
            result.append(total)
        return result

    def in_range(self, coordinates: Values, sizes: Sequence[int]) -> Value | None:
        valid = None
        for x, size in zip(coordinates, sizes, strict=True):
            valid = self.both(valid, self.both(self.map("ge", x, 0), self.map("lt", x, size)))
        return None if valid is None or valid.number else valid

    def explicit(
        self, buffer: Buffer, shape: Sequence[int], coordinates: Values, mask: Value | None
    ) -> Place:
        """The place with these coordinates, which do not wrap."""
        dims = (Dim(0, (0,) * len(shape), True),) * len(coordinates)
        return self.place(buffer, Access(tuple(shape), dims), coordinates, mask)

    def alloc(
        self,
        name: str,
        shape: Sequence[int],
        dtype: DTypeLike,
        zeroed: bool = True,
        level: int = -1,
    ) -> Buffer:
        """A buffer of the program's own. Unless `zeroed`, it must be written before it is read."""
        buffer = Buffer(name, shape, dtype)
        buffer.level = self.frames[level].level
        self.append(nodes.AllocOp(buffer, zeroed), level=level)
        return buffer

    def copy(self, name: str, x: Value) -> Buffer:
        """A buffer of the program's own that starts as `x`."""
        buffer = self.alloc(name, x.shape, x.dtype, zeroed=is_zeros(x))
        if not is_zeros(x):
            self.store(self.whole(buffer), x)
        return buffer

    def snapshot(self, x: Value) -> Buffer:
        """A read-only buffer that holds `x`, so that it can be indexed at run time."""
        if x in self._copies:
            buffer, home = self._copies[x]
            if buffer.level < len(self.frames) and self.frames[buffer.level].block is home:
                return buffer
        buffer = Buffer("tile", x.shape, x.dtype)
        buffer.level = self.outermost([x])
        self.append(nodes.SnapshotOp(x, buffer), level=buffer.level)
        self._copies[x] = buffer, self.frames[buffer.level].block
        self.constant.add(buffer)
        self.snapshots[buffer] = x
        return buffer

    def _untouched(self, place: Place, other: Value, poison: bool) -> Value | None:
        """The result of an operation that cannot touch memory, or `None` if it can."""
        dead = place.mask is not None and place.mask.number is not None
        if place.access.size and place.buffer.size and not dead:
            return None
        dtype = place.buffer.dtype
        outside = self.const(poison_of(dtype) if poison else 0, dtype, place.access.shape)
        return self.select(place.mask, outside, other)

    def load(
        self, place: Place, other: Value | None = None, poison: bool = True, hints: nodes.Hints = ()
    ) -> Value:
        buffer, shape = place.buffer, place.access.shape
        other = self.const(0, buffer.dtype) if other is None or place.mask is None else other
        if result := self._untouched(place, other, poison):
            return result
        if buffer in self.snapshots and (result := self._forward(place, other)):
            return result
        other = self.shrink(self.broadcast(other, shape)) if other.shape else other
        op, type_ = nodes.LoadOp(place, other, poison, hints), Type(shape, buffer.dtype)
        return (self.pure(op, type_) if buffer in self.constant else self.append(op, [type_]))[0]

    def _forward(self, place: Place, other: Value) -> Value | None:
        """Spare a snapshot's copy: use its formula, or index what it repeats or was loaded from."""
        x = self.snapshots[place.buffer]
        if x.affine and x.affine.strides and place.is_inside:
            total = self.from_affine(Affine(x.affine.const, x.affine.symbols), x.dtype)
            for axis, at in enumerate(self.coordinates(place)):
                step = self.from_affine(Affine(x.affine.stride(axis)), x.dtype)
                total = self.map("add", total, self.map("mul", self.convert(at, x.dtype), step))
            return self.select(place.mask, total, other)
        origin = x.op
        if isinstance(origin, nodes.ViewOp) and origin.x.size < x.size and place.is_inside:
            if origin.x.size == 1:
                same = self.broadcast(self.reshape(origin.x, ()), place.access.shape)
                return self.select(place.mask, same, other)
            direct = self.through(self.place(self.snapshot(origin.x), origin.access), place)
            return direct and self.load(direct, other)
        if not isinstance(origin, nodes.LoadOp) or origin.place.buffer not in self.constant:
            return None
        direct = self.through(origin.place, place)
        return direct and self.load(direct, other, origin.poison, origin.hints)

    def through(self, outer: Place, inner: Place) -> Place | None:
        """The cells that `inner` picks from the tile at `outer`, if that is a plain window."""
        if not inner.is_inside or outer.mask or any(index.shape for index in outer.indices):
            return None
        corner = Access((), tuple(dataclasses.replace(d, strides=()) for d in outer.access.dims))
        starts = self.coordinates(dataclasses.replace(outer, access=corner))
        positions, coordinates = self.coordinates(inner), []
        for dim, total in zip(outer.access.dims, starts, strict=True):
            for stride, position in zip(dim.strides, positions, strict=True):
                if stride:
                    step = self.map("mul", self.convert(position, total.dtype), stride)
                    total = self.map("add", total, step)
            coordinates.append(total)
        return self.explicit(outer.buffer, inner.access.shape, coordinates, inner.mask)

    def store(self, place: Place, x: Value, hints: nodes.Hints = ()) -> None:
        if not self._untouched(place, x, False):
            self.append(nodes.StoreOp(self.broadcast(x, place.access.shape), place, hints))

    def accumulate(self, fn: str, place: Place, x: Value, reverse: bool = False) -> None:
        """An atomic whose old values nobody uses."""
        if self._untouched(place, x, False):
            return
        access, x = place.access, self.broadcast(x, place.access.shape)
        still = access.still_axes(place.indices)
        ties = fn in ("max", "min") and is_inexact(x.dtype)  # Each lane has its own share of a tie.
        if still and fn != "xchg" and not ties:
            shape = tuple(1 if a in still else n for a, n in enumerate(access.shape))
            mask = place.mask
            if mask is not None and mask.shape and any(mask.shape[a] > 1 for a in still):
                x = self.select(mask, x, identity_of(fn, x.dtype))
                small = [1 if a in still else n for a, n in enumerate(mask.shape)]
                mask = self.reshape(self.reduce("or", mask, still), small)
            x = self.reshape(self.reduce(fn, x, still), shape)
            place = self.place(place.buffer, Access(shape, access.dims), place.indices, mask)
        self.append(nodes.AtomicOp(x, place, fn, reverse and fn == "xchg", poison=False))

    def atomic(
        self, fn: str, place: Place, x: Value, reverse: bool = False, poison: bool = True
    ) -> Value:
        x = self.broadcast(x, place.access.shape)
        if result := self._untouched(place, self.zeros(x), poison):
            return result
        return self.append(nodes.AtomicOp(x, place, fn, reverse, poison), [x.type])[0]

    def cas(self, place: Place, expected: Value, x: Value) -> Value:
        if result := self._untouched(place, self.zeros(x), True):
            return result
        return self.append(nodes.CasOp(place, expected, x), [x.type])[0]

    def branch(
        self, predicate: Value, then: Callable[[], Values], otherwise: Callable[[], Values]
    ) -> Values:
        if (known := predicate.number) is not None:
            return then() if known else otherwise()
        source = self.source
        with self.block() as first:
            first.results = tuple(then())
        with self.block() as second:
            second.results = tuple(otherwise())
        self.source = source
        results = self.append(nodes.IfOp(predicate, first, second), [x.type for x in first.results])
        for result, a, b in zip(results, first.results, second.results, strict=True):
            result.bounds = min(a.bounds[0], b.bounds[0]), max(a.bounds[1], b.bounds[1])
        return results

    def loop(
        self, count: Value | int, carries: Values, body: LoopBody, conditional: bool = False
    ) -> Values:
        """Run `body(i, carries)` `count` times or, if `conditional`, while carry 0 holds."""
        source = self.source
        if not isinstance(count, Value):
            count = self.const(count, I32)
        if count.bounds[1] <= 0:
            return carries
        if count.bounds == (1, 1) and not conditional:
            return body(self.const(0, count.dtype), carries)
        index = symbol(Value((), count.dtype), (0, count.bounds[1] - 1))
        params = [symbol(Value(*x.type)) for x in carries]
        with self.block([index, *params], is_loop=True) as block:
            block.results = tuple(body(index, params))
        self.source = source
        op = nodes.LoopOp(count, tuple(carries), block, conditional)
        return self.append(op, [x.type for x in carries])


def window(shape: Sequence[int]) -> Access:
    """A box of this shape, whose corner is given by an operand for each dimension."""
    return Access(tuple(shape), tuple(Dim(0, unit(len(shape), d), True) for d in range(len(shape))))
