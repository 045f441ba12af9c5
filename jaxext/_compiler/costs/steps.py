"""Sum up a gridless kernel in a few kinds of step, so that no cut of it has to walk it again."""

import collections
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Literal, NamedTuple

from jaxext import _compat
from jaxext._compiler.analysis.updates import Updates
from jaxext._compiler.analysis.work import own_cost, trips
from jaxext._compiler.cutting.axes import Axes, Labels, axes_of, axis_among
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.nodes import KernelIR, Op
from jaxext._compiler.ir.types import Shape


class Step(NamedTuple):
    """What the time of an operation depends on.

    Attributes:
        shape: What it runs over. A product's has the summed axis last.
        instructions: For each vector of that shape.
    """

    kind: Literal["map", "access", "reduce", "product"]
    shape: Shape
    instructions: int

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


def _free_copies(kernel: KernelIR) -> set[Op]:
    """The copies that go away when values are updated in place, or indexed where they lie."""
    if not any(isinstance(op, nodes.LocalOp) for op in kernel.ops):
        return set()
    updates = Updates(kernel)
    copies = [op for op in updates.copies.values() if updates.dies_at(op.x, op)]
    return {*copies, *(x.op for x in updates.loads if x.op)}


def _step(op: Op, axes: Axes) -> tuple[Step, Labels] | None:
    labels = axes.labels
    match op:
        case nodes.MapOp() if (x := op.result) not in axes.formulas or x.size <= 1:
            return Step("map", x.shape, max(own_cost(op), 1)), labels.get(x, ())
        case nodes.DotOp():
            shape = *op.result.shape, op.a.shape[-1]
            return Step("product", shape, 1), (*labels[op.result], labels[op, 0][-1])
        case nodes.ReduceOp():
            return Step("reduce", op.x.shape, 1), labels.get((op, 0), ())
        case nodes.ReshapeOp():
            return Step("access", op.x.shape, 1), labels.get((op, 0), ())
    if isinstance(op, nodes.MemoryOp):
        if not (op.place.buffer in axes.kernel.arguments and op.place.is_whole):
            return Step("access", op.place.access.shape, own_cost(op)), labels[op]
    return None


def _steps_of_call(op: nodes.InvokeOp, axes: Axes) -> Iterator[tuple[tuple[Step, Labels], int]]:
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
    free, turns = _free_copies(axes.kernel), dict[tuple[nodes.ControlOp, ...], int]()
    for op, parents in axes.kernel.sites:
        if parents not in turns:
            turns[parents] = math.prod(map(trips, nodes.loops_among(parents)))
        if isinstance(op, nodes.InvokeOp):
            for step, count in _steps_of_call(op, axes):
                found[step] += count * turns[parents]
        elif op not in free and (step := _step(op, axes)):
            found[step] += turns[parents]
    return found


def cost_of(steps: Steps, classes: Collection[int], length: int) -> Cost:
    """The cost of a cut along some classes."""
    by_axis: dict[tuple[Step, int | None], int] = collections.defaultdict(int)
    for (step, labels), turns in steps.items():
        by_axis[step, axis_among(labels, classes)] += turns
    widest = own = repeated = 0
    for (step, axis), turns in by_axis.items():
        tile = step.shape[:-1] if step.kind == "product" else step.shape
        shrinks = axis is not None and axis < len(tile)
        widest = max(widest, math.prod(tile) // (length if shrinks else 1))
        if axis is None:
            repeated += step.work * turns
        else:
            own += step.work * turns // length
    return Cost(widest, own, repeated, by_axis)


def dominant_lengths(steps: Steps, classes: Mapping[int, int]) -> set[int]:
    """The lengths whose classes together run through half of the work. There can be only a few."""
    divided, total = dict.fromkeys(classes.values(), 0), 0
    for (step, labels), turns in steps.items():
        total += step.work * turns
        for length in {classes[x] for x in labels if x in classes}:
            divided[length] += step.work * turns
    return {length for length, work in divided.items() if 2 * work >= total}
