"""Estimate the time of a region, before its kernel is built.

Each gridless kernel is summed up once in a few kinds of step, so that no cut has to walk it again.
"""

import collections
import math
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from jaxext import _compat
from jaxext._compiler.analysis import ownership
from jaxext._compiler.analysis.lanes import GROUP_BYTES, crowding, product_width
from jaxext._compiler.analysis.parts import shifted_tiles
from jaxext._compiler.analysis.updates import Updates
from jaxext._compiler.analysis.work import (
    INSTRUCTIONS,
    LONG_ROW,
    MOST_CASES,
    ON_SIGN_BIT,
    PICKED_ROW,
    ROUNDING,
    SHORT_ROW,
    is_small_tile,
    keeps_vectors,
    library_items,
    own_cost,
    transform_axis,
    turns,
    turns_rows,
    vector_axis,
    vectors,
)
from jaxext._compiler.costs import rates
from jaxext._compiler.cutting.axes import Axes, Labels, axes_of, axis_among
from jaxext._compiler.cutting.cut import narrowed
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.nodes import KernelIR, Op, Value
from jaxext._compiler.ir.types import Shape, is_narrow
from jaxext._compiler.machine import GENERIC, Machine

#: The instructions for each part of a complex number.
_ON_COMPLEX = {"mul": 3, "abs": 10, "div": 30}
#: With one vector of lanes, a product loads a weight for each term. That shows unless they are few.
_NARROW_PRODUCT, _FEW_WEIGHTS = 1.8, 2**12
#: The operations whose loops compute their operands.
_NESTS = nodes.MapOp | nodes.ReduceOp | nodes.StoreOp


class Step(NamedTuple):
    """What the time of an operation depends on.

    Attributes:
        shape: What it runs over. A product's has the summed axis last.
        instructions: For each vector of that shape.
        is_fused: Whether it runs in the loops of its reader, and writes no tile of that shape.
        picked: For a gather or a scatter, the axes along which its indices differ.
    """

    kind: Literal[
        "instruction",
        "gather",
        "scatter",
        "turn",
        "reduce",
        "product",
        "copy",
        "library",
        "stall",
        "transform",
        "folded transform",
    ]
    shape: Shape
    itemsize: int
    instructions: int = 1
    is_fused: bool = False
    picked: tuple[int, ...] = ()

    @property
    def work(self) -> int:
        return math.prod(self.shape) * self.instructions

    def cells(self, axis: int) -> int:
        """Those of its largest tile that has some axis. A product's terms are in none."""
        size = math.prod(self.shape)
        if self.kind != "product":
            return size
        lacking = (a for a in range(len(self.shape))[-3:] if a != axis)
        return size // max(min(self.shape[a] for a in lacking), 1)


#: How often each step runs, with the classes of its axes.
Steps = Mapping[tuple[Step, Labels], int]


class Cost(NamedTuple):
    """What one program of a cut does.

    Attributes:
        widest: The elements of its largest tile.
        written: Those of the largest that goes to memory. The windows of a filter do not.
        own: Its work on its own part of the values that are cut.
        repeated: Its work on the other values, which the other programs do too.
        steps: How often each step runs, with the axis along which it is cut.
    """

    widest: int
    written: int
    own: int
    repeated: int
    steps: Mapping[tuple[Step, int | None], int]

    @property
    def shared(self) -> int:
        """The elements of the largest matrix of its products that has no axis of the cut."""
        products = (
            (x.shape[-3:], axis - len(x.shape))
            for x, axis in self.steps
            if x.kind == "product" and axis is not None
        )
        return max((math.prod(sides) // sides[a] for sides, a in products if a >= -3), default=0)

    def fused(self) -> "Cost":
        """If it runs in the loops of its reader."""
        steps = collections.Counter[tuple[Step, int | None]]()
        for (step, axis), times in self.steps.items():
            steps[step._replace(is_fused=True), axis] += times
        return self._replace(written=0, steps=steps)


class Edge(NamedTuple):
    """An input or an output of a region, the axis along which it is cut, and any outer ones.

    If it `is_stack`, loops take it a row at a time.
    """

    shape: Shape
    itemsize: int
    axis: int | None
    is_table: bool = False
    outer: Collection[int | None] = ()
    is_stack: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize


def _copies(kernel: KernelIR) -> tuple[Container[Op], Container[Op]]:
    """The copies that surely go away when values are updated in place, and the others."""
    if not any(isinstance(op, nodes.LocalOp) for op in kernel.ops):
        return set(), set()
    updates = Updates(kernel)
    free: set[Op] = {op for op in updates.copies.values() if updates.dies_at(op.x, op)}
    return free | {x.op for x in updates.loads if x.op}, {*updates.copies.values()} - free


def _moves_argument(op: Op, kernel: KernelIR) -> bool:
    return (
        isinstance(op, nodes.MemoryOp) and op.place.is_whole and op.place.buffer in kernel.arguments
    )


def _fused(kernel: KernelIR, is_region: bool) -> Container[Op]:
    """The operations that run inside one loop nest of others, perhaps through a view.

    The parts of a shifted tile are never stored, and its readers load them from their source.
    """
    fused: set[Op] = {use.op for buffer in shifted_tiles(kernel) for use in kernel.uses[buffer]}
    nests = collections.defaultdict[Value, set[tuple[object, Op | None]]](set)
    for block in kernel.blocks:
        for x in block.results:
            nests[x].add((None, None))
    for op in reversed(kernel.ops):
        is_nest = isinstance(op, _NESTS) and (is_region or not _moves_argument(op, kernel))
        own = {(op if is_nest and op not in fused else None, None)}
        if isinstance(op, nodes.ViewOp):
            own = {(nest, op) for nest, _ in nests[op.result]}
        elif isinstance(op, nodes.MapOp | nodes.LoadOp):
            uses = nests[op.result]
            if op in fused or (len(uses) == 1 and all(nest for nest, _ in uses)):
                own = uses
                fused.add(op)
        for x in op.args:
            nests[x] |= own
    return fused


def _lies_by_columns(shape: Shape) -> bool:
    return not is_small_tile(shape) and math.prod(shape[vector_axis(shape) + 1 :]) > 1


def _instructions(op: nodes.MapOp) -> int:
    """With those that complex numbers and narrow floats will add."""
    count, dtype = max(own_cost(op), 1), op.args[-1].dtype
    if dtype.kind == "c" and op.fn != "convert":
        return _ON_COMPLEX.get(op.fn, 3 * count if count > 1 else 1)
    return count + ROUNDING * (is_narrow(op.result.dtype) and op.fn not in ("select", *ON_SIGN_BIT))


def _step(op: Op, axes: Axes, fresh: Container[nodes.Buffer]) -> tuple[Step, Labels] | None:
    labels = axes.labels
    if items := library_items(op):
        return Step("library", items[0], 4, items[1]), labels[op, 0][: len(items[0])]
    if (axis := transform_axis(op)) is not None:
        x = op.results[0]
        kind = "folded transform" if vector_axis(x.shape) == axis else "transform"
        return Step(kind, x.shape, x.dtype.itemsize, own_cost(op)), labels[x]
    match op:
        case nodes.MapOp() if (x := op.result) not in axes.formulas or x.size <= 1:
            itemsize = op.operands[-1].dtype.itemsize
            return Step("instruction", x.shape, itemsize, _instructions(op)), labels.get(x, ())
        case nodes.DotOp():
            shape = *op.result.shape, op.a.shape[-1]
            step = Step("product", shape, op.result.dtype.itemsize)
            return step, (*labels[op.result], labels[op, 0][-1])
        case nodes.ReduceOp():
            kind = "reduce" if vector_axis(op.x.shape) in op.axes else "instruction"
            return Step(kind, op.x.shape, op.x.dtype.itemsize, is_fused=True), labels.get(
                (op, 0), ()
            )
        case nodes.ViewOp() if op.result not in axes.formulas and turns_rows(op):
            return Step("turn", op.result.shape, op.x.dtype.itemsize), labels[op.result]
        case nodes.IfOp() if op.results:  # Each branch copies what it gives.
            x = max(op.results, key=lambda x: x.nbytes)
            return Step("instruction", x.shape, x.dtype.itemsize, 2), labels.get(x, ())
        case nodes.ReshapeOp():
            shapes = op.x.shape, op.result.shape
            is_turned = any(map(_lies_by_columns, shapes)) and not keeps_vectors(*shapes)
            kind = "turn" if is_turned else "instruction"
            return Step(kind, op.x.shape, op.x.dtype.itemsize), labels.get((op, 0), ())
    if isinstance(op, nodes.MemoryOp):
        place, kind = op.place, "instruction"
        picked = sorted({a for x in place.indices for a, n in enumerate(x.shape) if n > 1})
        cases = math.prod(x.bounds[1] - x.bounds[0] + 1 for x in place.indices if x.size > 1)
        if picked and cases <= MOST_CASES and ownership.lanes_differ(place):  # Selects pick these.
            return Step(kind, place.access.shape, place.buffer.dtype.itemsize, cases), labels[op]
        if picked:
            kind = "gather" if isinstance(op, nodes.LoadOp) else "scatter"
        elif isinstance(op, nodes.LoadOp) and place.indices and place.buffer in fresh:
            kind = "stall"
        if not _moves_argument(op, axes.kernel):
            shape, itemsize = place.access.shape, place.buffer.dtype.itemsize
            step = Step(kind, shape, itemsize, own_cost(op), picked=tuple(picked))
            return step, labels[op]
    return None


def _steps_of_call(op: nodes.CallOp, axes: Axes) -> Iterator[tuple[tuple[Step, Labels], int]]:
    """The steps of a function, with the classes that its caller has for them."""
    inner, edges = axes_of(op.function), [*((op, k) for k in range(len(op.args))), *op.results]
    outer: dict[int, int] = {}
    for labels, edge in zip(inner.boundary, edges, strict=True):
        outer.update(zip(labels, axes.labels.get(edge, ()), strict=True))
    for (step, labels), count in steps_of(inner).items():
        yield (step, tuple(outer.get(x, 0) for x in labels)), count


@_compat.weakref_lru_cache
def steps_of(axes: Axes, is_region: bool = False) -> Steps:
    """The steps of a kernel, without the loads and stores of its whole arguments.

    Unless it `is_region`, it is a piece of one, and writes its results as tiles for the others.
    """
    found: dict[tuple[Step, Labels], int] = collections.defaultdict(int)
    free, doubtful = _copies(axes.kernel)
    counts, fused = turns(axes.kernel), _fused(axes.kernel, is_region)
    # These are written in each turn of a loop, so a load from one waits for the store to finish.
    fresh = {op.buffer for op, n in counts.items() if isinstance(op, nodes.LocalOp) and n > 1}
    for op, count in counts.items():
        if isinstance(op, nodes.CallOp):
            for step, inner in _steps_of_call(op, axes):
                found[step] += count * inner
        elif op not in free and (pair := _step(op, axes, fresh)):
            step, labels = pair
            step = step._replace(kind="copy") if op in doubtful else step
            found[step._replace(is_fused=True) if op in fused else step, labels] += count
    return found


def cost_of(
    steps: Steps, classes: Collection[int], length: int, outer: Collection[int] = ()
) -> Cost:
    """The cost of a cut along some classes, at one position along the `outer` ones."""
    by_axis: dict[tuple[Step, int | None], int] = collections.defaultdict(int)
    for (step, labels), times in steps.items():
        if outer:
            axes = [a for a, x in enumerate(labels) if x in outer]
            step = step._replace(shape=narrowed(step.shape, axes))
        by_axis[step, axis_among(labels, classes)] += times
    widest = written = own = repeated = 0
    for (step, axis), times in by_axis.items():
        tile = step.shape[:-1] if step.kind == "product" else step.shape
        shrinks = axis is not None and axis < len(tile)
        size = math.prod(tile) // (length if shrinks else 1)
        widest, written = max(widest, size), max(written, 0 if step.is_fused else size)
        if axis is None:
            repeated += step.work * times
        else:
            own += step.work * times // length
    return Cost(widest, written, own, repeated, by_axis)


def dominant_lengths(steps: Steps, classes: Mapping[int, int]) -> set[int]:
    """The lengths whose classes together run through half of the work. There can be only a few."""
    divided, total = dict.fromkeys(classes.values(), 0), 0
    for (step, labels), times in steps.items():
        total += step.work * times
        for length in {classes[x] for x in labels if x in classes}:
            divided[length] += step.work * times
    return {length for length, work in divided.items() if 2 * work >= total}


def _group_load(
    steps: Mapping[tuple[Step, int | None], int], width: int, helpers: int, machine: Machine
) -> rates.Load:
    """That of a group of programs, which are the lanes of vectors if there are several.

    So many `helpers` share its large steps.
    """
    load = rates.Load(float)
    for (step, axis), times in steps.items():
        if step.kind == "copy":  # Later passes remove most, and XLA's are not counted either.
            continue
        tile = [1 if a == axis else n for a, n in enumerate(step.shape)]
        copies = 1 if axis is None else width
        sides = [copies if a == axis else n for a, n in enumerate(tile)][-3:]
        if step.kind == "product" and min(sides) == 1 and not is_small_tile(tuple(tile[:-1])):
            step = Step("reduce", step.shape, step.itemsize, 2, True)  # It is a plain sum.
        tiles = 1
        if step.kind.endswith("transform"):  # It reads two parts, and writes two.
            folding = rates.FOLDING * (step.kind == "folded transform" and copies == 1)
            step = step._replace(kind="instruction", instructions=step.instructions + folding)
            tiles = 4
        if step.picked and (axis if copies > 1 else vector_axis(tile)) not in step.picked:
            load["picked row"] += times * math.prod(tile[a] for a in step.picked)
            load["l1 byte"] += times * math.prod(tile) * copies * step.itemsize
            step = step._replace(kind="instruction", instructions=1, picked=())
        depth = tile.pop() if step.kind == "product" else 1
        elements = math.prod(tile) * copies
        if axis == len(tile):  # The programs are the terms, and each group adds to all the result.
            load["instruction"] += times * 3 * math.prod(tile) / machine.lanes
            step = step._replace(is_fused=True)
        registers = machine.lanes * max(step.itemsize, 4) / machine.register_bytes
        if copies > 1:
            count = math.prod(tile) * -(-copies // machine.lanes) * registers
        elif is_small_tile(tuple(tile)):
            count = elements / machine.lanes * registers + 0.5
        else:
            count = vectors(tile, machine.lanes) * (registers if elements > 1 else 1)
        if step.kind == "library":
            load["called factorisation term"] += times * elements * step.instructions
            continue
        # A short row is gathered or scattered whole, and long ones are turned in registers.
        row = math.prod(tile[max(step.picked) + 1 :]) if step.picked else 1
        row = tile[-1] if PICKED_ROW < row < LONG_ROW else row
        picks = elements * (1.3 / row if 1 < row <= PICKED_ROW else 1)
        if step.picked and row >= LONG_ROW:
            step, picks = step._replace(kind="gather"), picks / 2
        if step.kind == "scatter":
            load["scattered element"] += times * picks
            continue
        work = count * depth * step.instructions
        if step.kind == "product" and 1 < copies <= machine.lanes:
            work *= _NARROW_PRODUCT if math.prod(sides) > copies * _FEW_WEIGHTS else 1
        nest = work * (1 if step.kind == "product" else rates.NEST)
        part = times / min(helpers, rates.team_for(nest, machine))
        if step.kind == "gather":
            load["gathered element"] += part * picks
        elif step.kind == "stall":
            load["instruction"] += part * work
            load["stall"] += times * (copies == 1)
        elif step.kind == "turn":
            # Lanes stay the last axis, and a product reads the matrix that they share either way.
            load["turned element"] += part * elements * (width == 1)
        else:
            is_small = copies == 1 and is_small_tile(tuple(tile)) and max(tile) < LONG_ROW
            kind = "function instruction" if step.instructions >= INSTRUCTIONS["exp"] else step.kind
            if step.kind == "reduce" and not is_small:  # Each row's lanes are folded at its end.
                rows = elements / tile[vector_axis(tile)] if copies == 1 and elements > 1 else 0
                load["lone fold" if rows == 1 and axis is None else "reduce"] += part * rows
                kind = "instruction"
            kind = "lone instruction" if elements == 1 and step.kind == "instruction" else kind
            load[f"small {step.kind}" if is_small else kind] += part * work
            if not is_small and kind != "lone instruction":
                load["short row"] += (
                    part * count * depth * (copies == 1 and max(tile, default=1) < LONG_ROW)
                )
                load["latency"] += times * step.instructions * (1 + 3 * (step.kind == "reduce"))
        nbytes = tiles * elements * step.itemsize * (not step.is_fused)
        if 2 * nbytes > machine.l3_bytes:
            rates.add_traffic(load, nbytes, machine, helpers, 2 * times)
        elif nbytes > machine.l2_bytes * helpers:
            load["evicted byte"] += part * nbytes
        elif 2 * nbytes > machine.l1_bytes:
            load["spilled byte" if 4 * nbytes < machine.l2_bytes else "far byte"] += part * nbytes
    return load


def _access_load(edge: Edge, width: int, is_lone: bool, machine: Machine) -> rates.Load:
    """What it takes a group to reach its part of an argument, beyond the traffic."""
    load, itemsize, axis = rates.Load(float), edge.itemsize, edge.axis
    shape = narrowed(edge.shape, edge.outer)
    if axis is None:
        is_turned = is_lone and edge.nbytes > machine.l1_bytes and _lies_by_columns(shape)
        load["turned element"] = 2 * math.prod(shape) * (is_turned and not edge.is_stack)
        return load
    rows, run = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    if width > 1 and run > 1:
        load["turned element"] = rows * run * width / (2 if run >= machine.lanes else 1)
    elif width == 1 and (along := vector_axis([*shape[:axis], 1, *shape[axis + 1 :]])) >= 0:
        if (stride := math.prod(shape[along + 1 :])) > 1:
            load["turned element" if stride <= SHORT_ROW else "scattered element"] = rows * run
    if rows > 1 and run * width * itemsize < 16 * machine.line_bytes:  # Too short to prefetch.
        # Groups that divide a cache line each fetch all of it, perhaps from another core.
        is_far = 2 * edge.nbytes > machine.l2_bytes or (
            run * width * itemsize < machine.line_bytes and edge.nbytes > machine.l1_bytes
        )
        load["far row" if is_far else "near row"] = rows * crowding(edge.nbytes // rows)
        unused = min(machine.line_bytes, edge.nbytes // rows) - run * width * itemsize
        load["l3 byte"] = rows * max(unused, 0) * (edge.nbytes > machine.l2_bytes)
    return load


def _maps_matrices(steps: Iterable[tuple[Step, int | None]], edges: Sequence[Edge]) -> bool:
    """Whether each program maps matrices of one shape cell by cell, and so takes them as rows."""
    tiles = {(x.axis, x.shape[1:]) for x in edges if x.axis is not None}
    for step, axis in steps:
        if axis is not None:
            is_map = step.kind in ("instruction", "gather", "scatter") and step.picked in ((), (0,))
            tiles.add((axis if is_map else -1, step.shape[1:]))
    tiles = [x for x in tiles if math.prod(x[1]) > 1]
    return len(tiles) == 1 and tiles[0][0] == 0 and not any(x.outer for x in edges)


def _as_rows(shape: Shape, axis: int | None) -> Shape:
    return (shape[0], math.prod(shape[1:])) if axis == 0 else shape


def region_load(
    costs: Iterable[Cost], length: int, edges: Sequence[Edge], machine: Machine, repeats: int = 1
) -> rates.Load:
    """That of a kernel with `length` programs for each of `repeats` outer positions."""
    steps: dict[tuple[Step, int | None], int] = collections.defaultdict(int)
    for cost in costs:
        for step, times in cost.steps.items():
            steps[step] += times
    if _maps_matrices(steps, edges):
        pairs, steps = steps.items(), collections.defaultdict(int)
        for (step, axis), times in pairs:
            steps[step._replace(shape=_as_rows(step.shape, axis)), axis] += times
        edges = [x._replace(shape=_as_rows(x.shape, x.axis)) for x in edges]
    # The back end will run the programs one by one or as lanes, whichever takes less.
    moved = max((math.prod(x.shape) for x in edges if not x.is_stack), default=0)
    widest = max((step.cells(axis) for step, axis in steps if axis is not None), default=moved)
    lanes = 4 * machine.lanes if widest <= 16 * length and length >= 512 else machine.lanes
    itemsize = max((step.itemsize for step, axis in steps if axis is not None), default=0)
    if any(step.kind == "product" for step, _ in steps):
        tile = itemsize * widest // length
        lanes = max(lanes, product_width(tile, repeats * length, machine.cores))
    options, fits = [], max(itemsize, 4) * GENERIC.lanes * widest <= GROUP_BYTES * length
    for width in dict.fromkeys([1, min(length, lanes) if fits else 1]):
        count = repeats * -(-length // width)
        group = _group_load(steps, width, machine.cores if count == 1 else 1, machine)
        for edge in edges:
            rates.add_load(group, _access_load(edge, width, length == 1, machine))
        options.append((count * rates.instructions(group), count, group))
    work, count, group = min(options, key=lambda option: option[0])

    def on(threads: int) -> rates.Load:
        load = rates.Load(float, {"kernel call": 1, "wake": threads > 1})
        rates.add_load(load, group, -(-count // threads))
        for edge in edges:
            # Each thread but the first clears a copy of a table, which is then merged.
            passes = 1 + 2 * (threads - 1) * edge.is_table
            rates.add_traffic(load, edge.nbytes, machine, threads, passes)
        return load

    load = on(rates.wanted_threads(work, count, machine))
    if any(edge.is_table for edge in edges):  # The back end makes no copies that do not pay.
        return min(load, on(1), key=rates.seconds)
    return load
