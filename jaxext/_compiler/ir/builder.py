"""Build memory operations and control flow."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from jaxext._compiler.ir import affine
from jaxext._compiler.ir.affine import Form
from jaxext._compiler.ir.nodes import I32, I64, Buffer, Place, Type, Value, canonical, is_inexact
from jaxext._compiler.ir.values import ValueBuilder, scalar_of
from jaxext.primitives.access import Access, Dim, unit
from jaxext.primitives.functional import identity_of, poison_of

Values = Sequence[Value]


class Builder(ValueBuilder):
    """`constant` are the buffers that nothing writes, whose loads count as pure."""

    def __init__(self, constant: Iterable[Buffer] = ()) -> None:
        super().__init__()
        self.constant = set(constant)
        self.snapshots: dict[Buffer, Value] = {}
        self.program_ids: Values = ()
        self.grid: tuple[int, ...] = ()

    def program(self, grid: Sequence[int]) -> Any:
        """The outermost block, whose parameters are the program ids."""
        self.grid = tuple(grid)
        self.program_ids = [affine.symbol(Value((), I32), (0, max(n - 1, 0))) for n in grid]
        return self.block(self.program_ids)

    def place(
        self, buffer: Buffer, access: Access, indices: Values = (), mask: Value | None = None
    ) -> Place:
        """A place in normal form: the affine part of each operand becomes offsets and strides."""
        dims, operands = [], []
        for dim, index, size in zip(access.dims, access.spread(indices), buffer.shape):
            if index is not None:
                dim, index = self._normalize(dim, self.shrink(index), size)
            dims.append(dim)
            operands += [] if index is None else [index]
        if mask is not None:
            mask = None if scalar_of(mask) else self.shrink(self.broadcast(mask, access.shape))
        return Place(buffer, canonical(Access(access.shape, tuple(dims))), tuple(operands), mask)

    def _normalize(self, dim: Dim, index: Value, size: int) -> tuple[Dim, Value | None]:
        if size >= 2**31:
            index = self.convert(index, I64)
        if dim.wraps and index.bounds[1] < 0:
            index, dim = self.map("add", index, size), dataclasses.replace(dim, wraps=False)
        wraps, form = dim.wraps and index.bounds[0] < 0, index.form
        offset, strides = dim.offset, dim.strides
        if form and not wraps:
            rest = Form(0, form.symbols)
            if max(map(abs, (*rest.bounds(()), offset + form.const))) < np.iinfo(index.dtype).max:
                offset += form.const
                strides = tuple(s + dict(form.strides).get(a, 0) for a, s in enumerate(strides))
                if not form.symbols:
                    return Dim(offset, strides), None
                index = self.from_form(rest, index.dtype)
        return Dim(offset, strides, True, wraps, index.bounds), index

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
        for dim, index, size in zip(access.dims, access.spread(place.indices), place.buffer.shape):
            dtype = I64 if size >= 2**31 or (index and index.dtype == I64) else I32
            form = Form(dim.offset, (), tuple(enumerate(dim.strides))) + Form()
            total = self.from_form(form, dtype, access.shape)
            if index is not None:
                total = self.map("add", total, self.convert(index, dtype))
            if dim.wraps:
                total = self.select(self.map("lt", total, 0), self.map("add", total, size), total)
            result.append(total)
        return result

    def in_range(self, coordinates: Values, sizes: Sequence[int]) -> Value | None:
        valid = None
        for x, size in zip(coordinates, sizes):
            valid = self.both(valid, self.both(self.map("ge", x, 0), self.map("lt", x, size)))
        return None if valid is None or scalar_of(valid) else valid

    def explicit(
        self, buffer: Buffer, shape: Sequence[int], coordinates: Values, mask: Any
    ) -> Place:
        """The place with these coordinates, which do not wrap."""
        dims = (Dim(0, (0,) * len(shape), True),) * len(coordinates)
        return self.place(buffer, Access(tuple(shape), dims), coordinates, mask)

    def alloc(self, name: str, shape: Sequence[int], dtype: Any, zeroed: bool = True) -> Buffer:
        """A buffer of the program's own. Unless `zeroed`, it must be written before it is read."""
        buffer = Buffer(name, tuple(shape), dtype)
        buffer.level = len(self.frames) - 1
        self.append("alloc", (), (), buffer=buffer, zeroed=zeroed)
        return buffer

    def snapshot(self, x: Value) -> Buffer:
        """A read-only buffer that holds `x`, so that it can be indexed at run time."""
        if (buffer := self.recall(("snapshot", x))) is None:
            buffer = Buffer("tile", x.shape, x.dtype)
            buffer.level = self.outermost([x])
            self.append("alloc", (x,), (), level=buffer.level, buffer=buffer, zeroed=False)
            self.remember(("snapshot", x), buffer, buffer.level)
            self.constant.add(buffer)
            self.snapshots[buffer] = x
        return buffer

    def _untouched(self, place: Place, other: Value, poison: bool) -> Value | None:
        """The result of an operation that cannot touch memory, or `None` if it can."""
        dead = place.mask is not None and scalar_of(place.mask) is not None
        if place.access.size and place.buffer.size and not dead:
            return None
        dtype = place.buffer.dtype
        outside = self.const(poison_of(dtype) if poison else 0, dtype, place.access.shape)
        return self.select(place.mask, outside, other)

    def load(
        self, place: Place, other: Value | None = None, poison: bool = True, hints: Any = ()
    ) -> Value:
        buffer, shape = place.buffer, place.access.shape
        other = self.const(0, buffer.dtype) if other is None or place.mask is None else other
        if result := self._untouched(place, other, poison):
            return result
        if buffer in self.snapshots and (result := self._forward(place, other)):
            return result
        other, types = self.shrink(self.broadcast(other, shape)), [Type(shape, buffer.dtype)]
        if buffer in self.constant:
            return self.pure("load", (other,), types, place, poison=poison, hints=hints)[0]
        return self.append("load", (other,), types, place, poison=poison, hints=hints)[0]

    def _forward(self, place: Place, other: Value) -> Value | None:
        """Index the memory that a snapshot was loaded from, and spare the copy."""
        origin, lanes = self.snapshots[place.buffer].made_by("load"), place.access.shape
        if not (place.is_inside and origin and origin.place.buffer in self.constant) or place.mask:
            return None
        outer = origin.place
        if outer.mask is not None or any(index.shape for index in outer.indices):
            return None
        corner = Access((), tuple(dataclasses.replace(d, strides=()) for d in outer.access.dims))
        starts = self.coordinates(dataclasses.replace(outer, access=corner))
        inner, coordinates = self.coordinates(place), []
        for dim, total in zip(outer.access.dims, starts):
            for stride, position in zip(dim.strides, inner):
                step = self.map("mul", self.convert(position, total.dtype), stride)
                total = self.map("add", total, step)
            coordinates.append(total)
        return self.load(
            self.explicit(outer.buffer, lanes, coordinates, None), other, **origin.attrs
        )

    def store(self, place: Place, x: Value, hints: Any = ()) -> None:
        if not self._untouched(place, x, False):
            self.append("store", (self.broadcast(x, place.access.shape),), (), place, hints=hints)

    def accumulate(self, fn: str, place: Place, x: Value, reverse: bool = False) -> None:
        """An atomic whose old values nobody uses."""
        if self._untouched(place, x, False):
            return
        access, x = place.access, self.broadcast(x, place.access.shape)
        still = access.still_axes(place.indices)
        ties = fn in ("max", "min") and is_inexact(x)  # Each lane has its own share of a tie.
        if still and fn != "xchg" and not ties:
            shape = tuple(1 if a in still else n for a, n in enumerate(access.shape))
            mask = place.mask
            if mask is not None and mask.shape and any(mask.shape[a] > 1 for a in still):
                x = self.select(mask, x, identity_of(fn, x.dtype))
                small = [1 if a in still else n for a, n in enumerate(mask.shape)]
                mask = self.shrink(self.reshape(self.reduce("or", mask, still), small))
            x = self.reshape(self.reduce(fn, x, still), shape)
            place = Place(place.buffer, Access(shape, access.dims), place.indices, mask)
        self.append(
            "atomic", (x,), (), place, fn=fn, reverse=reverse and fn == "xchg", poison=False
        )

    def atomic(
        self, fn: str, place: Place, x: Value, reverse: bool = False, poison: bool = True
    ) -> Value:
        x = self.broadcast(x, place.access.shape)
        if result := self._untouched(place, self.zeros(x), poison):
            return result
        return self.append("atomic", (x,), [x.type], place, fn=fn, reverse=reverse, poison=poison)[
            0
        ]

    def cas(self, place: Place, expected: Value, x: Value) -> Value:
        if result := self._untouched(place, self.zeros(x), True):
            return result
        return self.append("cas", (expected, x), [x.type], place)[0]

    def branch(
        self, predicate: Value, then: Callable[[], Values], otherwise: Callable[[], Values]
    ) -> Values:
        if (known := scalar_of(predicate)) is not None:
            return then() if known else otherwise()
        blocks, source = [], self.source
        for build in (then, otherwise):
            with self.block() as block:
                block.results = tuple(build())
            blocks.append(block)
        self.source = source
        results = self.append("if", (predicate,), [x.type for x in blocks[0].results], None, blocks)
        for result, a, b in zip(results, blocks[0].results, blocks[1].results):
            result.bounds = min(a.bounds[0], b.bounds[0]), max(a.bounds[1], b.bounds[1])
        return results

    def loop(
        self, count: Value | int | None, carries: Values, body: Callable[[Value, Values], Values]
    ) -> Values:
        """Run `body(i, carries)` `count` times or, with `None`, while the first carry holds."""
        conditional, source = count is None, self.source
        if not isinstance(count, Value):
            count = self.const(2**31 - 1 if count is None else count, I32)
        if count.bounds[1] <= 0:
            return carries
        if count.bounds == (1, 1):
            return body(self.const(0, count.dtype), carries)
        index = affine.symbol(Value((), count.dtype), (0, count.bounds[1] - 1))
        params = [affine.symbol(Value(*x.type)) for x in carries]
        with self.block([index, *params], is_loop=True) as block:
            block.results = tuple(body(index, params))
        self.source, types = source, [x.type for x in carries]
        return self.append("loop", (count, *carries), types, None, [block], conditional=conditional)


def window(shape: Sequence[int]) -> Access:
    """A box of this shape, whose corner is given by an operand for each dimension."""
    return Access(tuple(shape), tuple(Dim(0, unit(len(shape), d), True) for d in range(len(shape))))
