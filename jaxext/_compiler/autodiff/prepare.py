"""Bring a kernel to the form that both modes take: linear memory operations, in a fixed order."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxext._compiler.analysis.activity import active_set
from jaxext._compiler.analysis.residuals import choose_residuals
from jaxext._compiler.autodiff import extremes
from jaxext._compiler.autodiff.localize import localize
from jaxext._compiler.autodiff.saving import save
from jaxext._compiler.ir.nodes import Buffer, KernelIR
from jaxext._compiler.ir.types import I32, widened
from jaxext._compiler.passes.dce import slice_outputs
from jaxext._compiler.passes.picked_cells import compute_picked_cells
from jaxext._compiler.passes.serialize import axes_in_order, serialize


class Extreme(NamedTuple):
    """For an output that collects extremes: the input that takes its final values, the output for
    the sum of the winners, and that for their number."""

    final: Buffer
    total: Buffer
    ties: Buffer


class Prepared(NamedTuple):
    """How to differentiate a kernel.

    Attributes:
        primal: Computes the outputs, with its programs in the order that `linear` assumes.
            Any further outputs are inputs of `linear`.
        linear: Has the same derivative, but for the outputs in `extremes`. For those it gives the
            sum of the winners' tangents.
        outputs: The outputs of `linear` that have a tangent.
        counter: Counts the winners.
    """

    primal: KernelIR
    linear: KernelIR
    outputs: tuple[Buffer, ...]
    extremes: dict[Buffer, Extreme]
    counter: KernelIR | None


def _can_save(kernel: KernelIR) -> bool:
    """Whether each program computes the same values in whichever order they run."""
    return not axes_in_order(kernel) and not any(map(extremes.is_nonlinear, kernel.ops))


def prepare(kernel: KernelIR, inputs: Sequence[Buffer], saves: bool = True) -> Prepared:
    kernel = compute_picked_cells(kernel)
    active = active_set(kernel, inputs)
    outputs = tuple(buffer for buffer in kernel.outputs if buffer in active)
    if saves and outputs and _can_save(kernel) and (chosen := choose_residuals(kernel, active)):
        writer, reader = save(kernel, chosen)
        return Prepared(writer, slice_outputs(reader, outputs, effects=False), outputs, {}, None)
    linear = slice_outputs(kernel, outputs, effects=False)
    collecting = {
        b: Extreme(
            Buffer(f"final_{b.name}", b.shape, b.dtype),
            Buffer(b.name, b.shape, widened(b.dtype)),
            Buffer(f"ties_{b.name}", b.shape, I32),
        )
        for b in outputs
        if extremes.collects_extremes(linear, b)
    }

    # Where results depend on the order of programs, the derivative must follow the value's order.
    ordered = axes_in_order(linear)
    primal, linear, counter = serialize(kernel, ordered), serialize(linear, ordered), None

    if collecting:
        finals, totals, counts = ({b: x[k] for b, x in collecting.items()} for k in range(3))
        counter = extremes.among_winners(linear, finals, counts, count=True)
        counter = slice_outputs(counter, counts.values())
        linear = extremes.among_winners(linear, finals, totals, count=False)
        outputs = tuple(totals.get(buffer, buffer) for buffer in outputs)
    while True:
        active = active_set(linear, inputs)
        writes = ((b, op) for b, uses in linear.uses.items() if b in active for op, _ in uses)
        if (buffer := next((b for b, op in writes if extremes.is_nonlinear(op)), None)) is None:
            return Prepared(primal, linear, outputs, collecting, counter)
        linear = extremes.lane_by_lane(*localize(linear, buffer))
