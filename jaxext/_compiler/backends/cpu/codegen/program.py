"""Write the function that runs a range of a kernel's programs."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TypeGuard, assert_never

from jaxext._compiler.analysis import ownership
from jaxext._compiler.analysis.work import is_scattered, keeps_vectors, transform_axis, vector_axis
from jaxext._compiler.backends.cpu.codegen import (
    addresses,
    arithmetic,
    butterflies,
    loop_fusion,
    products,
    reductions,
    small_tiles,
    team,
)
from jaxext._compiler.backends.cpu.codegen.arena import SMALL_BYTES, Arena, layout, spaced
from jaxext._compiler.backends.cpu.codegen.asm import Function, Reg, Variable, index, literal
from jaxext._compiler.backends.cpu.codegen.cells import Cells, Tile
from jaxext._compiler.backends.cpu.codegen.evaluator import Position
from jaxext._compiler.backends.cpu.codegen.nests import Nests, Sweep, replaced
from jaxext._compiler.backends.cpu.codegen.prefetch import PrefetchingEvaluator
from jaxext._compiler.backends.cpu.codegen.sharing import Sharing
from jaxext._compiler.backends.cpu.codegen.tile_plan import FusibleOp, TilePlan
from jaxext._compiler.backends.cpu.native import libraries, printing, runtime
from jaxext._compiler.backends.cpu.passes.joins import join_p
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.nodes import Block, Buffer, FunctionIR, KernelIR, Op, Value
from jaxext._compiler.ir.printer import mnemonic
from jaxext._compiler.ir.source import Unsupported
from jaxext._compiler.ir.types import BOOL, I64, U8, Shape, Type, row_major

Home = Variable | Tile
#: Calls with more operands than this in all pass their addresses in lists. That compiles sooner,
#: but a function then cannot know that its tiles are apart.
_MOST_OPERANDS = 3000
#: A batch of no more terms is one call, as the routine then makes its workspace once.
_LAPACK_BATCH = 2**22
_NULL = Reg("null", "ptr")
#: The name of each function that has been written, and the bytes of its arena. The key has the
#: function of the IR, and the strides of all that it takes and gives.
Written = dict[Hashable, tuple[str, int]]


class Program:
    """`f` takes an arena, and the `buffers` of a kernel or a function.

    With several `partitions`, the masks of the writes to the outputs leave one row in so many.
    """

    def __init__(
        self,
        f: Function,
        kernel: KernelIR,
        buffers: dict[Buffer, Tile],
        partitions: int,
        written: Written,
    ) -> None:
        self.f, self.kernel, self.plan, self.partitions = f, kernel, TilePlan(kernel), partitions
        self.buffers, self.written, self.sharing = buffers, written, Sharing(kernel, self.plan)
        self.evaluator = PrefetchingEvaluator(f, buffers, kernel)
        self.homes = self.evaluator.homes
        self.nests = Nests(self.evaluator, self.plan)
        self.small = small_tiles.SmallTiles(self.evaluator, self.plan)
        calls = kernel.find(nodes.CallOp)
        self.lists = sum(len(op.buffers + op.args + op.results) for op in calls) > _MOST_OPERANDS
        self.arena = Arena(f, uses_stack=not self.lists)
        self.destinations = {x: buffers[op.place.buffer] for x, op in self.sharing.lodgers.items()}
        self.sites: dict[Buffer, Tile] = {}  # The destinations of buffers.
        self._team = [team.TEAM] if f.module.team > 1 else []

    def run(self, begin: Reg, end: Reg) -> None:
        """Loop over the rows of the grid, so that the last axis is a tight loop."""
        f, body = self.f, self.kernel.body
        grid = self.kernel.grid
        *outer, width = [n for n in grid if n != 1] or (1,)

        def row(r: Reg) -> None:
            ids, shift = f.unravel(r, outer), f.scale(r, -width)
            low = f.intrinsic("smax", f.add(begin, shift), index(0))
            high = f.intrinsic("smin", f.add(end, shift), index(width))
            f.between(low, high, lambda i: program([*ids, i]))

        def program(ids: Sequence[Reg]) -> None:
            own = iter(ids)
            self.block(body, [f.resize(index(0) if n == 1 else next(own), "i32") for n in grid], [])

        last = f.binary("udiv", f.add(end, index(width - 1)), index(width))
        f.between(f.binary("udiv", begin, index(width)), last, row)

    def block(self, block: Block, params: Sequence[Reg | Tile], results: Sequence[Home]) -> None:
        self._settle(block.params, params)
        for x, k in self.sharing.direct[block].items():
            if isinstance(home := results[k], Tile):
                self.destinations[x] = home
        built = self.sharing.built.get(block, {})
        for k, buffer in built.items():
            if isinstance(home := results[k], Tile):
                self.sites[buffer] = home
        for op in self.sharing.steps[block]:
            if isinstance(op, loop_fusion.Group):
                self._group(op)
            else:
                self.arena.now = self.plan.start[op]
                self._emit(op)
        for k in self.sharing.order(block):
            if k not in built:
                self._assign(results[k], block.results[k])

    def _settle(self, values: Sequence[Value], homes: Iterable[Reg | Tile]) -> None:
        for x, home in zip(values, homes, strict=True):
            self.homes[x] = home
            if isinstance(home, Tile) and self.plan.in_registers(x.shape):
                self.small.hold(x, home)

    def _emit(self, op: Op) -> None:
        if isinstance(op, FusibleOp):
            return self._compute(op.result)
        if isinstance(op, nodes.ReshapeOp | nodes.ReduceOp | nodes.DotOp) and self.small.takes(op):
            return self._in_registers(op)
        match op:
            case nodes.ReshapeOp(x=x, result=y):
                self._reshape(x, y)
            case nodes.ReduceOp():
                with self._result(op.result) as write:
                    reductions.reduce(self.nests, op, write)
            case nodes.DotOp():
                self._product(op)
            case nodes.AllocOp() | nodes.SnapshotOp():
                self._alloc(op)
            case nodes.StoreOp() | nodes.AtomicOp() | nodes.CasOp():
                self._atomic(op)
            case nodes.IfOp():
                self._if(op)
            case nodes.LoopOp():
                self._loop(op)
            case nodes.CallOp():
                self._call(op)
            case nodes.PrintOp():
                self._print(op)
            case nodes.PrimitiveOp() if op.fn.primitive is join_p:
                self._in_registers(op)
            case nodes.PrimitiveOp() if op.fn.is_library_call:
                self._call_library(op)
            case nodes.PrimitiveOp() if (axis := transform_axis(op)) is not None:
                self._transform(op, axis)
            case nodes.PrimitiveOp() | nodes.CheckOp() | nodes.PoolOp():
                raise Unsupported(f"`{mnemonic(op)}`", op.source)  # The pipeline removes these.
            case _:
                assert_never(op)

    def _reshape(self, x: Value, y: Value) -> None:
        strides = layout if keeps_vectors(x.shape, y.shape) else row_major
        home = self.homes.get(x) if x in self.plan.reshaped and x not in self.destinations else None
        if isinstance(home, Tile) and home.strides == strides(x.shape) and not self._destination(y):
            self.homes[y] = dataclasses.replace(home, strides=strides(y.shape))
        else:
            tile = self.homes[y] = self._tile(y, strides(y.shape))
            self.nests.fill(dataclasses.replace(tile, strides=strides(x.shape)), x)

    def _product(self, op: nodes.DotOp) -> None:
        x, place = op.result, self.sharing.addends.get(op)
        if place:
            tile = self.evaluator.window(place)
            strides = (k for k, n in zip(tile.strides, place.access.shape, strict=True) if n != 1)
            own = tuple(0 if n == 1 else next(strides) for n in x.shape)
            tile = dataclasses.replace(tile, strides=own)
        else:
            tile = self.homes[x] = self._tile(x, row_major(x.shape))
        scratch = functools.partial(self.arena.tile, until=self.plan.end[op])
        products.dot(self.nests, op, tile, bool(place), scratch)

    def _assign(self, home: Home, x: Value) -> None:
        if isinstance(home, Variable):
            home.set(self._scalar(x))
        elif self.homes.get(x) != home:
            self._fill(home, x)

    def _fill(self, tile: Tile, x: Value) -> None:
        if self.plan.in_registers(x.shape):
            self.small.fill(tile, x.shape, self.small.whole(x))
        else:
            self.nests.fill(tile, x)

    def _in_registers(self, op: Op) -> None:
        """The result goes to the stack too, for loops that read it. LLVM drops it if none does."""
        if isinstance(op, nodes.StoreOp):
            return self.small.write(op, Cells.store)
        if isinstance(op, nodes.AtomicOp):
            combine = functools.partial(self._combine, op)
            return self.small.write(op, lambda cells, x: cells.update(x, combine))
        x, held = op.result, self.small.result(op)
        if x.size == 1:
            self.homes[x] = held[0]
            return
        tile = self._destination(x)
        tile = tile or Tile(self.f.stack(f"[{x.nbytes} x i8]"), x.dtype, layout(x.shape))
        self.small.fill(tile, x.shape, held)
        self.homes[x], self.evaluator.registers[x] = tile, held

    def _scalar(self, x: Value) -> Reg:
        return self.evaluator.value(x, [index(0)] * len(x.shape))

    def _destination(self, x: Value) -> Tile | None:
        """Where a block must leave a value, or where a later loop will want it."""
        if x not in self.destinations and (heir := self.sharing.heirs.get(x)):
            self.destinations[x] = self.destinations[heir] = self._tile(heir, layout(x.shape))
        return self.destinations.get(x)

    def _tile(self, x: Value, strides: Shape | None = None) -> Tile:
        """The memory of a stored value: its destination, if the layout is right."""
        home = self._destination(x)
        if home and home.strides == (strides or home.strides):
            return home
        if strides is None and self.plan.is_factor(x):
            strides = spaced(x.shape, x.dtype.itemsize, self.f.target.line_bytes)
        return self.arena.tile(x.type, self.plan.expires[x], strides)

    def _home(self, x: Value) -> Home:
        if x.size == 1:
            return self.f.variable(literal(0, x.dtype))
        return self._tile(x, layout(x.shape))

    def _read(self, home: Home) -> Reg | Tile:
        return home.get() if isinstance(home, Variable) else home

    def _compute(self, x: Value) -> None:
        if x.size == 1:
            with self.f.scope():
                self.homes[x] = self.evaluator.compute(x, [index(0)] * len(x.shape))
        else:
            tile = self._tile(x)
            self.nests.fill(tile, x, defining=True)
            self.homes[x] = tile

    @contextlib.contextmanager
    def _result(self, x: Value) -> Iterator[Callable[[Position, Reg], None]]:
        """The function that writes a result at a position. Afterwards the result has its home."""
        if x.size == 1:
            variable = self.f.variable(literal(0, x.dtype))
            yield lambda position, y: variable.set(y)
            self.homes[x] = variable.get()
        else:
            tile = self.homes[x] = self._tile(x)
            yield lambda position, y: tile.at(self.f, position).store(y)

    def _alloc(self, op: nodes.LocalOp) -> None:
        buffer, lent = op.buffer, self.plan.lent
        # Without an index that picks rows, a buffer is best laid out as a tile of its shape is.
        uses = [*(use.op for use in self.kernel.uses[buffer]), *lent.get(buffer, ())]
        is_tile = not any(use.place.indices for use in uses)
        strides = (layout if is_tile else row_major)(buffer.shape)
        # A function may be called often, so it reads an argument where it lies, in any layout.
        if isinstance(op, nodes.SnapshotOp) and isinstance(home := self.homes.get(op.x), Tile):
            if home.strides == strides or op.x in self.kernel.body.params:
                self.buffers[buffer] = home
                return
        until = self.plan.expires[buffer]
        tile = self.sites.get(buffer) or self.arena.tile(buffer.type, until, strides)
        self.buffers[buffer] = tile
        if isinstance(op, nodes.SnapshotOp):
            self._fill(tile, op.x)
        elif op.zeroed and (buffer in lent or not ownership.is_overwritten(self.kernel, buffer)):
            clear(self.f, tile.base, index(buffer.nbytes))

    def _group(self, group: loop_fusion.Group) -> None:
        first, last = group.ops[0], self.plan.start[group.ops[-1]]
        self.arena.now = self.plan.start[first]
        if self.small.takes_group(group):
            for op in group.ops:
                self._in_registers(op)
            return
        kept = [x for op in group.ops for x in op.results if self.plan.expires[x] > last]
        tiles = {x: self._tile(x) for x in kept}
        if self.partitions > 1 and len(group.ops) == 1 and self._is_row_scatter(first):
            self._live_rows(first, group.cost, functools.partial(self._vector, group, tiles, None))
        else:
            self._nest(group, tiles)
        self.homes.update(tiles)

    def _nest(self, group: loop_fusion.Group, tiles: Mapping[Value, Tile]) -> None:
        """The loops of a group, which leaves some of its values in `tiles`."""
        first, writes, values = group.ops[0], group.writes, group.values
        row = lanes = loop_fusion.lanes_of(first)
        if self.partitions == 1:
            targets = [*tiles.values(), *(op.place for op in writes)]
            row = self.nests.as_one_row(lanes, values, targets)
        shape = tuple(k for k, n in zip(row, lanes, strict=True) if n != 1)
        axis = len(shape) - 1 if loop_fusion.in_lane_order(first) else None
        interior = self.nests.interiors.of((x for x in values if x.op in group.fused), shape)
        wide = 1 if any(map(is_scattered, group.places)) else self.plan.widening(values)
        short, count = loop_fusion.short_axis(group) if row == lanes else None, 1
        if short is not None:
            count, axis, wide = shape[short], vector_axis(shape), 1
            shape = tuple(replaced(shape, short, 1))
            interior.pop(short, None)
        is_free = bool(self._team) and all(ownership.lanes_differ(op.place) for op in writes)
        work = (is_free and not loop_fusion.writes_meet(group)) * count * (group.cost + 2)
        body = functools.partial(self._vector, group, tiles, short)
        self.nests.nest(shape, body, count * group.cost, axis, wide, work, interior)

    def _vector(
        self, group: loop_fusion.Group, tiles: Mapping[Value, Tile], short: int | None, at: Position
    ) -> None:
        """Run a group at one vector of positions, and at all those along a `short` axis."""
        count = 1 if short is None else group.shape[short]
        every = [replaced(at, short, index(k)) for k in range(count)]
        places = {op: [loop_fusion.unsqueezed(op, p) for p in every] for op in group.ops}
        together, found = loop_fusion.interleaved(group.writes), dict[Op, list[Reg]]()
        # These overwrite what the others may read, so their stores go last.
        replacing = [x.op for x in tiles if x.op and x in self.sharing.occupants]

        def keep(op: Op) -> None:
            for position, y in zip(places[op], found[op], strict=True):
                tiles[op.result].at(self.f, position).store(y)

        for op, x in zip(group.ops, group.values, strict=True):
            found[op] = [self.evaluator.value(x, position) for position in places[op]]
            if not isinstance(op, nodes.WriteOp):
                if op.result in tiles and op not in replacing:
                    keep(op)
            elif short is not None and loop_fusion.row_axis(op.place) == short:
                self._write(op, places[op][0], found[op])
            elif row := together.get(op, [op]):
                for k, position in enumerate(places[op]):
                    self._write(row[0], position, [found[y][k] for y in row])
        for op in replacing:
            keep(op)

    def _write(self, op: nodes.WriteOp, position: Position, row: Sequence[Reg]) -> None:
        """Write a value to the cells of an operation, and any more to the cells after those."""
        combine, tile = functools.partial(self._combine, op), self.buffers[op.place.buffer]

        def act(cells: Cells, x: Reg) -> None:
            cells.store(x) if isinstance(op, nodes.StoreOp) else cells.update(x, combine)

        stride = tile.strides[-1] if tile.strides else 1
        self.evaluator.access(op, position, lambda first: first.write_rows(row, stride, act))

    def _is_row_scatter(self, op: Op) -> TypeGuard[nodes.AtomicOp]:
        if not isinstance(op, nodes.AtomicOp) or op.place.buffer not in self.kernel.outputs:
            return False
        return op.place.mask is not None and loop_fusion.is_by_rows(op.place)

    def _live_rows(self, op: nodes.AtomicOp, cost: int, body: Callable[[Position], None]) -> None:
        """Skip the rows that are masked off, and prefetch only those that will not be."""
        f, evaluator, mask = self.f, self.evaluator, op.place.mask
        assert mask is not None

        def hints(position: Position) -> None:
            at = loop_fusion.unsqueezed(op, position)
            evaluator.value(op.x, at)  # LLVM keeps the hints of its loads, and drops the rest.
            evaluator.access(op, at, lambda cells: None)

        def row(position: Position, sweep: Sweep) -> None:
            at, usual = loop_fusion.unsqueezed(op, position), evaluator.ahead
            evaluator.ahead = usual * self.partitions
            if later := evaluator.upcoming(mask, at):
                f.branch(later, lambda: sweep(hints))
            evaluator.ahead = 0
            f.branch(evaluator.value(mask, at), lambda: sweep(body))
            evaluator.ahead = usual

        self.nests.rows(loop_fusion.squeezed(op.place.access.shape), row, cost)

    def _combine(self, op: nodes.WriteOp, old: Reg, *args: Reg) -> Reg:
        """What an atomic leaves in a cell."""
        f, dtype = self.f, op.place.buffer.dtype
        if not isinstance(op, nodes.CasOp):
            return arithmetic.apply(f, op.fn, [old, *args], dtype, dtype)
        equal = functools.partial(arithmetic.apply, f, "eq", dtype=dtype, result=BOOL)
        expected, new = args
        is_number = f.binary("or", equal([old, old]), equal([expected, expected]))
        return f.select(f.select(is_number, equal([old, expected]), index(1, "i1")), new, old)

    def _atomic(self, op: nodes.WriteOp) -> None:
        """One lane at a time, as their order shows."""
        f, shape = self.f, op.place.access.shape

        def lane(position: Position) -> None:
            if op.reverse:
                pairs = zip(position, shape, strict=True)
                position = [f.add(f.scale(p, -1), index(n - 1)) for p, n in pairs]
            args = [self.evaluator.value(x, position) for x in op.args]

            def exchange(cells: Cells) -> Reg:
                old = cells.load()
                cells.store(self._combine(op, old, *args))
                return old

            old = self.evaluator.access(op, position, exchange)
            if write:
                write(position, old)

        with self._result(op.result) if op.results else contextlib.nullcontext() as write:
            self.nests.nest(shape, lane, axis=-1)

    def _if(self, op: nodes.IfOp) -> None:
        homes = [self._home(x) for x in op.results]
        then, otherwise = (functools.partial(self.block, inner, (), homes) for inner in op.blocks)
        self.f.branch(self._scalar(op.args[0]), then, otherwise)
        self._settle(op.results, map(self._read, homes))

    def _carry_homes(self, op: nodes.LoopOp, x: Value) -> list[Home]:
        """Where a carry starts, and where the first step leaves it."""
        home = self._home(x)
        if x in self.sharing.single:
            return [home, home]
        if x not in self.sharing.lodgers:
            return [home, self._home(x)]
        other = self.arena.tile(x.type, self.plan.end[op])
        return [other, home] if _fixed_turns(op) % 2 else [home, other]

    def _loop(self, op: nodes.LoopOp) -> None:
        """A large carry has one tile, or two that swap roles. A small one is copied."""
        f, pairs = self.f, list[list[Home]]()
        swapped: dict[int, list[Variable]] = {}
        for k, (x, start) in enumerate(zip(op.results, op.carries, strict=True)):
            pairs.append(pair := self._carry_homes(op, x))
            self._assign(pair[0], start)
            is_single = x in self.sharing.single
            if x.nbytes > SMALL_BYTES and not is_single:
                swapped[k] = [f.variable(tile.base) for tile in pair if isinstance(tile, Tile)]

        def side(which: int) -> list[Home]:
            homes = [pair[which] for pair in pairs]
            for k, bases in swapped.items():
                shape, dtype = op.results[k].type
                homes[k] = Tile(bases[which].get(), dtype, layout(shape))
            return homes

        def copy(x: Value, old: Tile, new: Tile) -> None:
            if self.plan.in_registers(x.shape):
                self.small.fill(old, x.shape, self.small.load(x, new))
            else:
                self.nests.nest(x.shape, lambda p: old.at(f, p).store(new.at(f, p).load()))

        def step(i: Reg) -> None:
            now, later = side(0), side(1)
            self.block(op.body, [f.resize(i, count.scalar), *map(self._read, now)], later)
            for k, pair in enumerate(zip(now, later, strict=True)):
                match pair:
                    case Variable() as old, Variable() as new:
                        old.set(new.get())
                    case Tile() as old, Tile() as new if k in swapped:
                        swapped[k][0].set(new.base)
                        swapped[k][1].set(old.base)
                    case Tile() as old, Tile() as new if old != new:
                        copy(op.results[k], old, new)

        count = self._scalar(op.count)
        if op.conditional and isinstance(flag := pairs[0][0], Variable):
            f.repeat(lambda i: flag.get(), step, index(0))
        else:
            f.between(index(0), arithmetic.convert(f, count, op.count.dtype, I64), step)
        self._settle(op.results, map(self._read, side(0)))
        for x in (op.results[k] for k in swapped if op.results[k] in self.sharing.lodgers):
            if not _fixed_turns(op):  # It may have ended in either tile.
                self._fill(self.destinations[x], x)
            self.homes[x] = self.destinations[x]

    def _copy(self, x: Value, strides: Shape | None = None) -> Tile:
        tile = self.arena.tile(x.type, self.arena.now, strides)
        self._fill(tile, x)
        return tile

    def _call(self, op: nodes.CallOp) -> None:
        buffers = [self.buffers[x] for x in op.buffers]
        args = [self.homes.get(x) or self.evaluator.in_memory(x) or self._copy(x) for x in op.args]
        results = [self._tile(x) for x in op.results]
        given = [*buffers, *args, *results]
        key = op.function, self.lists, *(x.strides if isinstance(x, Tile) else None for x in given)
        if key not in self.written:
            self.written[key] = self._define(op.function, given)
        name, nbytes = self.written[key]
        arena = self.arena.tile(Type((nbytes,), U8), self.arena.now).base if nbytes else _NULL
        pointers = [x.base for x in given if isinstance(x, Tile)]
        if self.lists and pointers:
            pointers = [self.arena.listed(pointers)]
        self.f.call(
            name, None, arena, *self._team, *pointers, *(x for x in given if isinstance(x, Reg))
        )
        self.homes.update(zip(op.results, results, strict=True))

    def _define(self, function: FunctionIR, given: Sequence[Reg | Tile]) -> tuple[str, int]:
        """Write a function for tiles with these strides. What it writes overlaps nothing else."""
        name, body = f"function{len(self.f.module.functions)}", function.body
        own = [Reg(f"%x{k}", x.scalar) for k, x in enumerate(given) if isinstance(x, Reg)]
        count = len(given) - len(own)
        pointers = [Reg(f"%p{k}", "ptr") for k in range(min(count, 1) if self.lists else count)]
        params = [
            "ptr noalias align 64 %arena",
            *map(str, self._team),
            *(f"ptr noalias {x.text}" for x in pointers),
        ]
        f = self.f.module.define(name, [*params, *map(str, own)], "noinline")
        if self.lists:
            pointers = [addresses.entry(f, pointers[0], index(k)) for k in range(count)]
        scalars, bases = iter(own), iter(pointers)
        own = [
            dataclasses.replace(x, base=next(bases)) if isinstance(x, Tile) else next(scalars)
            for x in given
        ]
        tiles = [x for x in own if isinstance(x, Tile)]
        buffers = dict(zip(function.inputs, tiles, strict=False))
        callee = Program(f, function, buffers, 1, self.written)
        args = own[len(function.inputs) :][: len(body.params)]
        callee.block(body, args, tiles[len(tiles) - len(body.results) :])
        nbytes = callee.arena.close()
        f.module.on_written(f)
        return name, nbytes

    def _transform(self, op: nodes.PrimitiveOp, axis: int) -> None:
        shape = op.args[0].shape
        along, strides = vector_axis(shape), layout(shape)
        found = ((x, self.evaluator.in_memory(x)) for x in op.args)
        args = [y if y and y.strides[along] == 1 else self._copy(x) for x, y in found]
        results = [self._tile(x, strides) for x in op.results]
        butterflies.transform(self.nests, shape, axis, [*args, *results])
        self._settle(op.results, results)

    def _call_library(self, op: nodes.PrimitiveOp) -> None:
        f, routine, rank = self.f, op.fn.params["routine"], op.fn.params["batch"]
        if not libraries.is_callable(routine):
            raise Unsupported(f"`{op.fn}` of this jaxlib", op.source)
        count = math.prod(op.args[0].shape[:rank])
        if count * routine.terms <= _LAPACK_BATCH:
            batch = (count,) if count > 1 else ()
            routine, rank = routine.with_shapes(lambda shape: (*batch, *shape)), 0
        operands = []
        for x in op.args:
            home, strides = self.homes.get(x), row_major(x.shape)
            is_ready = isinstance(home, Tile) and home.strides == strides and routine.only_reads
            operands.append(home if is_ready else self._copy(x, strides))
        results = [self._tile(x, row_major(x.shape)) for x in op.results]
        call, tiles = Reg(f"@{libraries.register(routine)}", "ptr"), [*operands, *results]
        f.module.declarations[f"{call.text} = external global i8"] = None
        table = f.stack(f"[{len(tiles)} x ptr]")

        def item(position: Position) -> None:
            starts = [tile.at(f, position).pointer() for tile in tiles]
            for k, start in enumerate(starts):
                f.do(f"store {start}, {f.element('ptr', table, index(k))}")
            error = f.call(runtime.CALL_LIBRARY, call, call, table, index(len(tiles)))

            def spoil() -> None:
                """It ran out of memory. Bytes of all ones are NaN, and a failure's `info`."""
                for start, x in zip(starts[len(operands) :], op.results, strict=True):
                    clear(f, start, index(math.prod(x.shape[rank:]) * x.dtype.itemsize), 255)

            f.branch(f.compare("icmp eq", error, _NULL), lambda: None, spoil, likely=True)

        self.nests.nest(op.args[0].shape[:rank], item, axis=-1)
        self.homes.update(zip(op.results, results, strict=True))

    def _print(self, op: nodes.PrintOp) -> None:
        f = self.f
        table = f.stack(f"[{len(op.args) + 1} x ptr]")
        for k, x in enumerate(op.args):
            tile = self._copy(x, row_major(x.shape))
            f.do(f"store {tile.base}, {f.element('ptr', table, index(k))}")
        f.call(printing.SYMBOL, None, index(printing.register(op)), table)


def _fixed_turns(loop: nodes.LoopOp) -> int:
    """It is 0 if they are not known."""
    return 0 if loop.conditional else max(int(loop.count.number or 0), 0)


def clear(f: Function, start: Reg, nbytes: Reg, byte: int = 0) -> None:
    f.call("llvm.memset.p0.i64", None, start, index(byte, "i8"), nbytes, index(0, "i1"))
