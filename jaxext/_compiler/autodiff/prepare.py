"""Bring a kernel to the form that both modes take: linear memory operations, in a fixed order."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxext._compiler.analysis import ownership
from jaxext._compiler.analysis.activity import active_set
from jaxext._compiler.autodiff import extremes
from jaxext._compiler.autodiff.localize import localize
from jaxext._compiler.ir.nodes import I32, Buffer, Kernel
from jaxext._compiler.ir.rewrite import sequence
from jaxext._compiler.passes.dce import prune, waits


class Prepared(NamedTuple):
    """How to differentiate a kernel.

    Attributes:
        primal: Computes the outputs, with its programs in the order that `linear` assumes.
        linear: Has the same derivative, but for the outputs in `finals`. There it gives the sum
            of the winners' tangents.
        outputs: The outputs that have a tangent.
        finals: For each output that collects extremes, the input that takes its final values.
        counter: Counts the winners of those outputs into `counts`.
    """

    primal: Kernel
    linear: Kernel
    outputs: tuple[Buffer, ...]
    finals: dict[Buffer, Buffer]
    counter: Kernel | None
    counts: dict[Buffer, Buffer]


def prepare(kernel: Kernel, inputs: Sequence[Buffer]) -> Prepared:
    active = active_set(kernel, inputs)
    outputs = tuple(buffer for buffer in kernel.outputs if buffer in active)
    linear = prune(kernel, outputs, effects=False)
    collecting = [b for b in outputs if extremes.collects_extremes(linear, b)]

    # Where the order of programs shows, the value and its derivative must follow the same one.
    ordered = set(range(len(kernel.grid))) if waits(linear) else ownership.ordered_axes(linear)
    primal, linear = sequence(kernel, sorted(ordered)), sequence(linear, sorted(ordered))

    finals = {b: Buffer(f"final_{b.name}", b.shape, b.dtype) for b in collecting}
    counts = {b: Buffer(f"ties_{b.name}", b.shape, I32) for b in collecting}
    counter = None
    if collecting:
        counter = prune(extremes.among_winners(linear, finals, counts), counts.values())
        linear = extremes.among_winners(linear, finals)
    while True:
        active = active_set(linear, inputs)
        hard = [
            b for b, uses in linear.uses.items() if any(extremes.is_nonlinear(op) for op, _ in uses)
        ]
        if (buffer := next(filter(active.__contains__, hard), None)) is None:
            return Prepared(primal, linear, outputs, finals, counter, counts)
        linear = extremes.lane_by_lane(*localize(linear, buffer))
