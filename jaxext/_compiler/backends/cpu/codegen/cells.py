"""Load, store and update the cells that the lanes of a vector point at."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jaxext._compiler.analysis.work import PICKED_ROW, SHORT_ROW
from jaxext._compiler.backends.cpu.codegen import permutes
from jaxext._compiler.backends.cpu.codegen.asm import Function, Reg, index, literal, scalar_type
from jaxext.primitives._access import Access

#: The offsets of a scatter that the scalar registers hold at a time.
_AT_ONCE = 8


def memory_type(dtype: np.dtype) -> str:
    return "i8" if dtype == np.bool_ else scalar_type(dtype)


def _scalars(f: Function, offsets: Reg) -> Iterator[Reg]:
    """Each lane, in 64 bits. It is slow to leave a vector, so narrow ones do that in pairs."""
    if offsets.scalar != "i32" or offsets.width % 2 or offsets.width < 4:
        yield from (f.resize(f.pick([offsets], [k]), "i64") for k in range(offsets.width))
        return
    count = offsets.width // 2
    # If LLVM 22 knows some bits of a pair, its x86 code may take all of it for the low half.
    pairs = f.opaque(f.pure(f"bitcast {offsets} to <{count} x i64>", "i64", count))
    for k in range(count):
        pair = f.emit(f"freeze {f.pick([pairs], [k])}", "i64")
        yield f.resize(f.resize(pair, "i32"), "i64")
        yield f.binary("ashr", pair, index(32))


def _shuffled(f: Function, xs: Sequence[Reg], shuffle: Callable[[list[Reg]], Reg]) -> Reg:
    """Bools are shuffled as integers. In a mask register, LLVM would move each bit by itself."""
    if xs[0].scalar != "i1" or all(x.uniform for x in xs):
        return shuffle([f.vector(x) for x in xs])
    found = shuffle([f.opaque(f.cast("sext", f.vector(x), "i32")) for x in xs])
    with f.width(found.width):
        return f.compare("icmp slt", found, index(0, "i32"))


def _spread(f: Function, mask: Reg, lanes: Sequence[int]) -> Reg:
    """Some lanes of a mask, of which one past the last is false."""
    return _shuffled(f, [mask], lambda x: f.shuffle(x[0], lanes, f.vector(index(0, x[0].scalar))))


def _interleaved(f: Function, pitch: int, row: Sequence[Reg]) -> Reg:
    """The first lane of each vector, then the second of each, and so on, `pitch` lanes apart."""
    total = max(2 ** (len(row) - 1).bit_length(), 4)
    vectors = [row[min(k, len(row) - 1)] for k in range(total)]
    while len(vectors) > 2:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [f.shuffle(x, range(2 * x.width), y) for x, y in pairs]
    picks = [k * f.lanes + lane for lane in range(f.lanes) for k in range(pitch)]
    return f.shuffle(vectors[0], picks, vectors[1])


def _column(f: Function, rows: Sequence[Reg], column: int) -> Reg:
    """One cell of each of some short rows, by shuffles that neighbouring columns share."""
    if len(rows) == 2:
        return f.shuffle(rows[0], [column, rows[0].width + column], rows[1])
    rows = [f.shuffle(x, [k if k < x.width else None for k in range(4)]) for x in rows]
    quarter = len(rows) // 4
    # Rows that are four apart share a register, in whose blocks of four cells the rest happens.
    a, b, c, d = (f.pick(rows[k::4], range(4 * quarter)) for k in range(4))

    def in_blocks(x: Reg, y: Reg, picks: Sequence[int]) -> Reg:
        blocks = range(0, x.width, 4)
        return f.shuffle(x, [k + j % 4 + j // 4 * x.width for k in blocks for j in picks], y)

    half, odd = column // 2 * 2, column % 2 * 2
    pairs = [half, half + 4, half + 1, half + 5]
    return in_blocks(
        in_blocks(a, b, pairs), in_blocks(c, d, pairs), [odd, odd + 1, odd + 4, odd + 5]
    )


@dataclasses.dataclass(frozen=True)
class Cells:
    """Lane k points at `base[offset[k] + extra[k]]`, if `mask[k]`. `offset` is never a vector.

    Attributes:
        live: The lanes that may be safely read, if that is known. The mask keeps no others.
        column: If each lane points at the same column of a short row, its number and their count.
        span: If not 0, so many cells from `offset` on exist, and the lanes pick among those.
        is_private: Whether the cells of all lanes exist, and no other thread touches them.
    """

    f: Function
    base: Reg
    dtype: np.dtype
    offset: Reg
    extra: Reg | None = None
    mask: Reg | None = None
    live: range | None = None
    column: tuple[int, int] | None = None
    span: int = 0
    is_private: bool = False

    def pointer(self, shift: int = 0) -> Reg:
        offset = self.f.add(self.offset.stepping(0), index(shift))
        return self.f.pure(f"getelementptr {memory_type(self.dtype)}, {self.base}, {offset}", "ptr")

    @property
    def _is_scalar(self) -> bool:
        return self.f.lanes == 1 or (self.offset.uniform and not self.extra and not self.mask)

    @property
    def _is_run(self) -> bool:
        """Whether the cells lie near enough to one another for one wide access."""
        return not self.extra and 0 < abs(self.offset.step) <= SHORT_ROW

    @property
    def _has_picked_rows(self) -> bool:
        is_short = self.column is not None and self.column[1] <= PICKED_ROW
        return is_short and self.extra is not None and self.f.lanes.bit_count() == 1

    def _offsets(self) -> Reg:
        f, step = self.f, self.offset.step
        scalar = self.extra.scalar if self.extra else "i32"
        if abs(step) * f.lanes >= 2**30:
            scalar = "i64"
        spaced = f.vector(index(0, scalar).stepping(step))
        return f.add(f.resize(self.extra, scalar), spaced) if self.extra else spaced

    def _run(self) -> tuple[Reg, list[int], Reg | None]:
        """The start of a run, each lane's position in it, and the mask of its cells."""
        f, step = self.f, self.offset.step
        first = min(0, step * (f.lanes - 1))
        spots = [k * step - first for k in range(f.lanes)]
        mask = self.mask
        if abs(step) > 1 or (mask and step < 0):
            mask = _spread(f, mask or index(1, "i1"), self._owners(spots))
        return self.pointer(first), spots, mask

    def _owners(self, spots: Sequence[int]) -> list[int]:
        """The lane of each cell of a run. LLVM splits a long mask well only at a power of two."""
        n, gap = self.f.lanes, abs(self.offset.step)
        width = n if gap == 1 else 2 ** (n * gap - 1).bit_length()
        return [spots.index(k) if k in spots else n for k in range(width)]

    def _unmasked_if_possible(self, action: "Callable[[Cells], None]") -> None:
        """Most masks are all true, so test for that where a mask is costly."""
        f, plain = self.f, dataclasses.replace(self, mask=None)
        assert self.mask
        f.branch(f.every(self.mask), lambda: action(plain), lambda: action(self), likely=True)

    def _has_costly_mask(self, writes: bool) -> bool:
        is_dense = self.f.lanes > 1 and self._is_run and (abs(self.offset.step) == 1 or not writes)
        cheap = self.f.target.masks_cheaply(self.dtype.itemsize, writes)
        return is_dense and self.mask is not None and not cheap

    def load(self) -> Reg:
        """Lanes that are masked off get any value."""
        if not self._has_costly_mask(writes=False):
            return self._load()
        if self.live and self.offset.step == 1:
            return self._load_part(self.live)
        result = self.f.variable(self.f.vector(literal(0, self.dtype)))
        self._unmasked_if_possible(lambda cells: result.set(cells._load()))
        return result.get()

    def _load(self) -> Reg:
        f, scalar, align = self.f, memory_type(self.dtype), self.dtype.itemsize
        masks_cheaply = f.target.masks_cheaply(align, writes=False)
        if self._is_scalar:
            x = f.emit(f"load {scalar}, {self.pointer()}, align {align}", scalar)
        elif self._is_run and self.column and self.column[1] == self.offset.step and not self.mask:
            first, width = self.column[0], f.lanes * self.offset.step
            # LLVM loads these rows once for all their columns.
            rows = f"load <{width} x {scalar}>, {self.pointer(-first)}, align {align}"
            x = f.shuffle(f.emit(rows, scalar, width), range(first, width, self.offset.step))
        elif self._is_run and abs(self.offset.step) > 1 and not (self.mask or masks_cheaply):
            x = self._load_spaced()
        elif self._is_run:
            start, spots, mask = self._run()
            # With zeros here, LLVM 22 may blank the unused ones and then abort on AVX2.
            like = Reg("undef", scalar, mask.width if mask and mask.width else f.lanes)
            if mask:
                name = f"llvm.masked.load.{like.suffix}.p0"
                x = f.call(name, like, start, index(align, "i32"), mask, like)
            else:
                x = f.emit(f"load {like.type}, {start}, align {align}", scalar, f.lanes)
            x = x if self.offset.step == 1 else f.shuffle(x, spots)
        elif self.extra and 0 < self.span <= permutes.largest_table(f.target, align):
            x = permutes.look_up(f, self._load_table(self.span), self.extra)
        elif self.column and self._has_picked_rows and f.module.inlines_maths:
            x = self._load_column(*self.column)
        elif f.target.gathers_cheaply:
            like = Reg("zeroinitializer", scalar, f.lanes)
            mask = f.vector(self.mask or index(1, "i1"))
            pointers = f.element(scalar, self.pointer(), self._offsets())
            name = f"llvm.masked.gather.{like.suffix}.{pointers.suffix}"
            x = f.call(name, like, pointers, index(align, "i32"), mask, like)
        else:
            x = self._load_each()
        return f.cast("trunc", x, "i1") if self.dtype == np.bool_ else x

    def _safe_offsets(self) -> tuple[Reg, Reg]:
        """A pointer, and each lane's offset from it. One that is masked off gets that of `base`."""
        f, offsets = self.f, self._offsets()
        if not self.mask:
            return self.pointer(), offsets
        scalar = offsets.scalar if self.extra else "i64"
        offsets = f.add(f.resize(offsets, scalar), f.resize(self.offset.stepping(0), scalar))
        return self.base, f.select(self.mask, offsets, index(0, scalar))

    def _load_table(self, span: int) -> list[Reg]:
        f, scalar, align = self.f, memory_type(self.dtype), self.dtype.itemsize
        count = permutes.register_cells(f.target, align)
        parts = ((self.pointer(k), min(count, span - k)) for k in range(0, span, count))
        return [f.emit(f"load <{n} x {scalar}>, {at}, align {align}", scalar, n) for at, n in parts]

    def _load_column(self, column: int, count: int) -> Reg:
        """Load each lane's row whole, and turn them. LLVM does that once for all their columns."""
        f, scalar = self.f, memory_type(self.dtype)
        firsts = dataclasses.replace(self, offset=f.add(self.offset, index(-column)))
        start, offsets = firsts._safe_offsets()
        load = f"load <{count} x {scalar}>, {{}}, align {self.dtype.itemsize}"
        cells = (f.element(scalar, start, at) for at in _scalars(f, offsets))
        rows = [f.emit(load.format(cell), scalar, count) for cell in cells]
        return _column(f, rows, column)

    def _load_each(self) -> Reg:
        """LLVM's own form would branch for each lane."""
        f, (start, offsets) = self.f, self._safe_offsets()
        like = Reg("poison", memory_type(self.dtype), f.lanes)
        if (name := f"gather.{like.suffix}.{offsets.scalar}") not in f.module.functions:
            base, own = Reg("%start", "ptr"), offsets._replace(text="%offsets")
            inlining = "alwaysinline" if f.module.inlines_maths else "noinline"
            g = f.module.define(name, [str(base), str(own)], inlining)
            g.result = like
            for k, at in enumerate(_scalars(g, own)):
                cell = g.element(like.scalar, base, at)
                x = g.emit(f"load {like.scalar}, {cell}, align {self.dtype.itemsize}", like.scalar)
                g.result = g.emit(f"insertelement {g.result}, {x}, i32 {k}", x.scalar, f.lanes)
        return f.call(name, like, start, offsets)

    def _load_part(self, live: range) -> Reg:
        """Two plain loads, from each end of the live lanes."""
        f, width = self.f, 2 ** (len(live).bit_length() - 1)
        ends = (f.add(self.offset, index(k)) for k in (live.start, live.stop - width))
        with f.width(width):
            first, last = (Cells(f, self.base, self.dtype, k).load() for k in ends)
        if width == 1:
            return f.vector(first)
        spots = (min(max(k - live.start, 0), len(live) - 1) for k in range(f.lanes))
        return f.shuffle(
            first, [k if k < width else k + 2 * width - len(live) for k in spots], last
        )

    def _load_spaced(self) -> Reg:
        """Plain loads that stay within the run: its first cell, and two windows over the rest.

        Each window is a whole number of steps and ends on a cell, so NEON picks as it loads.
        """
        f, gap, scalar = self.f, abs(self.offset.step), memory_type(self.dtype)
        first, half = min(0, self.offset.step * (f.lanes - 1)), f.lanes // 2

        def load(type_: str, shift: int, width: int = 0) -> Reg:
            start = self.pointer(first + shift)
            return f.emit(f"load {type_}, {start}, align {self.dtype.itemsize}", scalar, width)

        def window(lane: int) -> Reg:
            x = load(f"<{half * gap} x {scalar}>", (lane - 1) * gap + 1, half * gap)
            return f.shuffle(x, range(gap - 1, half * gap, gap))

        later = f.lanes - half
        picks = [max(k - 1, 0) if k < later else half + k - later for k in range(f.lanes)]
        x = f.shuffle(window(1), picks, window(later))
        x = f.emit(f"insertelement {x}, {load(scalar, 0)}, i32 0", scalar, f.lanes)
        return x if self.offset.step > 0 else f.shuffle(x, range(f.lanes)[::-1])

    def prefetch(self, writes: bool) -> None:
        """A hint, which never faults: fetch the cache lines of the lanes, if they form a run."""
        flags, step = [index(k, "i32") for k in (writes, 3, 1)], self.offset.step
        if 0 <= step <= SHORT_ROW:
            line = self.f.target.line_bytes // self.dtype.itemsize
            for shift in range(0, max(step * self.f.lanes, 1), line):
                self.f.call("llvm.prefetch.p0", None, self.pointer(shift), *flags)

    def write_rows(
        self, row: Sequence[Reg], stride: int, act: "Callable[[Cells, Reg], None]"
    ) -> None:
        """Write values that lie `stride` apart. Those that leave no gap are written together."""
        f, count, plain = self.f, len(row), dataclasses.replace(self, column=None)
        is_dense = count > 1 and stride == 1 and f.lanes > 1

        def interleaved(pitch: int) -> Reg:
            return _shuffled(f, row, functools.partial(_interleaved, f, pitch))

        if is_dense and self._is_run and self.offset.step == count:
            x, width = interleaved(count), f.lanes * (1 if self.mask else count)
            for start in range(0, x.width, width):
                cells, offset = range(start, start + width), f.add(self.offset, index(start))
                mask = self.mask and _spread(f, self.mask, [k // count for k in cells])
                with f.width(width):
                    part = dataclasses.replace(plain, offset=offset.stepping(1), mask=mask)
                    act(part, f.shuffle(x, cells))
        elif is_dense and self.extra and count <= PICKED_ROW:
            plain._each(interleaved(count + count % 2), act, count)
        else:
            for k, x in enumerate(row):
                with f.width(max(x.width, f.lanes)):
                    act(dataclasses.replace(plain, offset=f.add(self.offset, index(k * stride))), x)

    def store(self, x: Reg) -> None:
        if self._has_costly_mask(writes=True) and self.is_private:
            plain = dataclasses.replace(self, mask=None)
            plain._store(self.f.select(self.mask, x, plain._load()))
        elif self._has_costly_mask(writes=True):
            self._unmasked_if_possible(lambda cells: cells._store(x))
        else:
            self._store(x)

    def _store(self, x: Reg) -> None:
        f, align = self.f, self.dtype.itemsize
        if f.lanes > 1 and not self._is_run:
            self._each(x, lambda cell, x: cell.store(x))
            return
        x = f.vector(f.cast("zext", x, "i8") if self.dtype == np.bool_ else x)
        if f.lanes == 1:
            f.do(f"store {x}, {self.pointer()}, align {align}")
            return
        if abs(step := self.offset.step) > 1 and not (
            self.mask or f.target.masks_cheaply(align, True)
        ):
            for k in range(f.lanes):
                f.do(f"store {f.pick([x], [k])}, {self.pointer(k * step)}, align {align}")
            return
        start, spots, mask = self._run()
        x = x if step == 1 else f.shuffle(x, self._owners(spots), x)
        if x in f.selects and align >= 4 and not f.target.masks_cheaply(align, writes=True):
            x = f.opaque(x)  # Else LLVM makes a masked store of one that may keep the old value.
        if mask:
            f.call(f"llvm.masked.store.{x.suffix}.p0", None, x, start, index(align, "i32"), mask)
        else:
            f.do(f"store {x}, {start}, align {align}")

    def update(self, x: Reg, combine: Callable[[Reg, Reg], Reg]) -> None:
        """Replace each cell by `combine(cell, x)`, in lane order."""
        if self.f.lanes == 1 or self._is_run:
            self.store(combine(self.load(), x))
        else:
            self._each(x, lambda cell, x: cell.update(x, combine))

    def _each(self, x: Reg, action: "Callable[[Cells, Reg], None]", row: int = 1) -> None:
        """Act on one lane at a time, with no test of the mask if it is all true.

        Each may have a `row` of cells, for which `x` has an equal share of its lanes.
        """
        f, count, start = self.f, self.f.lanes, self.pointer()

        def spill(x: Reg, row: int = 1) -> Callable[[Reg], Reg]:
            if x.uniform:
                return lambda k: x
            x = f.vector(x)
            stored = f.cast("zext", x, "i8") if x.scalar == "i1" else x
            slot = f.stack(stored.type)
            # Reloading a lane is faster than extracting it.
            f.do(f"store volatile {stored}, {slot}")

            def pick(k: Reg) -> Reg:
                part = stored._replace(width=x.width // count * (row > 1))
                cell = f.element(stored.scalar, slot, f.scale(k, x.width // count))
                found = f.emit(f"load volatile {part.type}, {cell}", part.scalar, part.width)
                return f.cast("trunc", f.pick([found], range(row)), x.scalar)

            return pick

        offsets, values = self._offsets(), spill(x, row)

        def act(k: Reg, offset: Reg) -> None:
            first = f.resize(offset, "i64").stepping(int(row > 1))
            with f.width(row):
                action(Cells(f, start, self.dtype, first), values(k))

        def together() -> None:
            """A load may wait for the addresses of earlier stores, so the offsets come first."""
            lanes = list(map(index, range(count)))
            found = map(spill(offsets), lanes) if f.target.gathers_cheaply else _scalars(f, offsets)
            pairs = zip(lanes, found, strict=True)
            while batch := list(itertools.islice(pairs, _AT_ONCE)):
                for pair in batch:
                    act(*pair)

        def some(bits: Reg) -> None:
            rest, zero, offset = f.variable(bits), index(0, bits.scalar), spill(offsets)

            def lowest(_: Reg) -> None:
                x = rest.get()
                k = f.cast("zext", f.call(f"llvm.cttz.{x.suffix}", x, x, index(1, "i1")), "i64")
                act(k, offset(k))
                rest.set(f.binary("and", x, f.add(x, index(-1, x.scalar))))

            f.repeat(lambda _: f.compare("icmp ne", rest.get(), zero), lowest, index(0))

        if mask := self.mask:
            f.branch(f.every(mask), together, lambda: some(f.bits(mask)))
        else:
            together()


@dataclasses.dataclass(frozen=True)
class Tile:
    """An array in memory, all of whose cells may be touched."""

    base: Reg
    dtype: np.dtype
    strides: tuple[int, ...]

    def at(self, f: Function, position: Sequence[Reg]) -> Cells:
        return Cells(f, self.base, self.dtype, f.affine(0, self.strides, position))

    def span(self, shape: Sequence[int]) -> int:
        """The cells from its first to its last, or 0 if some lie before the first."""
        pairs = zip(shape, self.strides, strict=True)
        return 1 + sum((n - 1) * k for n, k in pairs) if min(self.strides, default=0) >= 0 else 0

    def window(self, f: Function, access: Access) -> "Tile":
        """The cells that a view picks, where they lie."""
        pairs = list(zip(access.dims, self.strides, strict=True))
        offset = sum(dim.offset * stride for dim, stride in pairs)
        start = Cells(f, self.base, self.dtype, index(offset)).pointer() if offset else self.base
        if origin := f.origins.get(self.base):
            f.origins[start] = origin[0], origin[1] + offset * self.dtype.itemsize
        return Tile(start, self.dtype, self.window_strides(access))

    def window_strides(self, access: Access) -> tuple[int, ...]:
        pairs = list(zip(access.dims, self.strides, strict=True))
        axes = range(len(access.shape))
        return tuple(sum(dim.strides[a] * stride for dim, stride in pairs) for a in axes)


def matrix_parameter(f: Function, name: str, dtype: np.dtype) -> Callable[[Reg, Reg], Cells]:
    """The cells of a matrix that a function takes as `%name`, whose rows are `%name.row` apart."""
    base, pitch = Reg(f"%{name}", "ptr"), Reg(f"%{name}.row", "i64")
    return lambda row, column: Cells(f, base, dtype, f.add(f.binary("mul", row, pitch), column))
