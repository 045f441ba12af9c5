"""Estimate the time of a region, before its kernel is built.

Each gridless kernel is summed up once in a few kinds of step, so that no cut has to walk it again.
"""

import collections
import math
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from typing import Literal, NamedTuple

from jaxext import _compat
from jaxext._compiler.analysis.updates import Updates
from jaxext._compiler.analysis.work import is_scattered, library_items, own_cost, turns, vectors
from jaxext._compiler.costs import rates
from jaxext._compiler.cutting.axes import Axes, Labels, axes_of, axis_among
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.nodes import KernelIR, Op
from jaxext._compiler.ir.types import Shape
from jaxext._compiler.machine import Machine


class Step(NamedTuple):
    """What the time of an operation depends on.

    Attributes:
        shape: What it runs over. A product's has the summed axis last.
        instructions: For each vector of that shape.
    """

    kind: Literal["instruction", "gather", "reduce", "product", "copy", "library"]
    shape: Shape
    itemsize: int
    instructions: int = 1

    @property
    def work(self) -> int:
        return math.prod(self.shape) * self.instructions


#: How often each step runs, with the classes of its axes.
Steps = Mapping[tuple[Step, Labels], int]


class Cost(NamedTuple):
    """What one program of a cut does.

    Attributes:
        widest: The elements of its largest tile.
        own: Its work on its own part of the values that are cut.
        repeated: Its work on the other values, which the other programs do too.
        steps: How often each step runs, with the axis along which it is cut.
    """

    widest: int
    own: int
    repeated: int
    steps: Mapping[tuple[Step, int | None], int]


def _copies(kernel: KernelIR) -> tuple[Container[Op], Container[Op]]:
    """The copies that surely go away when values are updated in place, and the others."""
    if not any(isinstance(op, nodes.LocalOp) for op in kernel.ops):
        return set(), set()
    updates = Updates(kernel)
    free: set[Op] = {op for op in updates.copies.values() if updates.dies_at(op.x, op)}
    return free | {x.op for x in updates.loads if x.op}, {*updates.copies.values()} - free


def _step(op: Op, axes: Axes) -> tuple[Step, Labels] | None:
    labels = axes.labels
    if items := library_items(op):
        return Step("library", items[0], 4, items[1]), labels[op, 0][: len(items[0])]
    match op:
        case nodes.MapOp() if (x := op.result) not in axes.formulas or x.size <= 1:
            itemsize = op.operands[-1].dtype.itemsize
            return Step("instruction", x.shape, itemsize, max(own_cost(op), 1)), labels.get(x, ())
        case nodes.DotOp():
            shape = *op.result.shape, op.a.shape[-1]
            step = Step("product", shape, op.result.dtype.itemsize)
            return step, (*labels[op.result], labels[op, 0][-1])
        case nodes.ReduceOp():
            return Step("reduce", op.x.shape, op.x.dtype.itemsize), labels.get((op, 0), ())
        case nodes.ReshapeOp():
            return Step("instruction", op.x.shape, op.x.dtype.itemsize), labels.get((op, 0), ())
    if isinstance(op, nodes.MemoryOp):
        place, kind = op.place, "gather" if is_scattered(op.place) else "instruction"
        if not (place.buffer in axes.kernel.arguments and place.is_whole):
            step = Step(kind, place.access.shape, place.buffer.dtype.itemsize, own_cost(op))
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
def steps_of(axes: Axes) -> Steps:
    """The steps of a kernel, without the loads and stores of its whole arguments."""
    found: dict[tuple[Step, Labels], int] = collections.defaultdict(int)
    free, doubtful = _copies(axes.kernel)
    for op, count in turns(axes.kernel).items():
        if isinstance(op, nodes.CallOp):
            for step, inner in _steps_of_call(op, axes):
                found[step] += count * inner
        elif op not in free and (pair := _step(op, axes)):
            step, labels = pair
            found[step._replace(kind="copy") if op in doubtful else step, labels] += count
    return found


def cost_of(steps: Steps, classes: Collection[int], length: int) -> Cost:
    """The cost of a cut along some classes."""
    by_axis: dict[tuple[Step, int | None], int] = collections.defaultdict(int)
    for (step, labels), times in steps.items():
        by_axis[step, axis_among(labels, classes)] += times
    widest = own = repeated = 0
    for (step, axis), times in by_axis.items():
        tile = step.shape[:-1] if step.kind == "product" else step.shape
        shrinks = axis is not None and axis < len(tile)
        widest = max(widest, math.prod(tile) // (length if shrinks else 1))
        if axis is None:
            repeated += step.work * times
        else:
            own += step.work * times // length
    return Cost(widest, own, repeated, by_axis)


def dominant_lengths(steps: Steps, classes: Mapping[int, int]) -> set[int]:
    """The lengths whose classes together run through half of the work. There can be only a few."""
    divided, total = dict.fromkeys(classes.values(), 0), 0
    for (step, labels), times in steps.items():
        total += step.work * times
        for length in {classes[x] for x in labels if x in classes}:
            divided[length] += step.work * times
    return {length for length, work in divided.items() if 2 * work >= total}


def _group_load(
    steps: Mapping[tuple[Step, int | None], int], width: int, machine: Machine
) -> rates.Load:
    """That of a group of programs, which are the lanes of vectors if there are several."""
    load = rates.Load(float)
    for (step, axis), times in steps.items():
        if step.kind == "copy":  # Later passes remove most, and XLA's are not counted either.
            continue
        tile = [1 if a == axis else n for a, n in enumerate(step.shape)]
        depth = tile.pop() if step.kind == "product" else 1
        copies = 1 if axis is None else width
        elements = math.prod(tile) * copies
        if copies > 1:
            count = math.prod(tile) * -(-copies // machine.lanes)
        else:
            count = vectors(tile, machine.lanes)
        if step.kind == "library":
            load["large factorisation term"] += times * elements * step.instructions
        elif step.kind == "gather":
            load["gathered element"] += times * elements
        else:
            registers = machine.lanes * max(step.itemsize, 4) / machine.register_bytes
            load[step.kind] += times * count * registers * depth * step.instructions
            load["latency"] += times * step.instructions
        if (nbytes := elements * step.itemsize) > machine.l1_bytes:
            load["spilled byte"] += times * nbytes
    return load


def region_load(
    costs: Iterable[Cost], length: int, edges: Iterable[int], machine: Machine
) -> rates.Load:
    """That of a kernel with `length` programs. `edges` are the bytes of its arguments."""
    steps: dict[tuple[Step, int | None], int] = collections.defaultdict(int)
    for cost in costs:
        for step, times in cost.steps.items():
            steps[step] += times
    # The back end will run the programs one by one or as lanes, whichever takes less.
    options = []
    for width in 1, min(length, 4 * machine.lanes):
        group, count = _group_load(steps, width, machine), -(-length // width)
        work = count * sum(n for kind, n in group.items() if kind != "spilled byte")
        options.append((work, count, group))
    work, count, group = min(options, key=lambda option: option[0])
    threads = rates.wanted_threads(work, count, machine)
    load = rates.Load(float, {"kernel call": 1})
    rates.add_load(load, group, -(-count // threads))
    for nbytes in edges:
        rates.add_traffic(load, nbytes, machine, threads)
    return load
