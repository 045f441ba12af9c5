"""Take a kernel to its schedule, in several stages if its outputs want different ones.

The gradient of a product adds into one matrix along one axis of the grid, and into the other along
the second. Together they leave no axis to share out. A stage for each of them does.
"""

from typing import NamedTuple

from jaxext._compiler.analysis import ownership
from jaxext._compiler.analysis.lanes import Lanes, choose_lanes
from jaxext._compiler.backends.cpu import pipeline
from jaxext._compiler.backends.cpu.schedule import Schedule, schedule, total_work
from jaxext._compiler.ir.nodes import Buffer, KernelIR
from jaxext._compiler.passes.dce import slice_outputs
from jaxext._compiler.passes.vectorize import vectorize

_GAIN = 1.2


class Stage(NamedTuple):
    """`programs` is the stage's slice of `whole`, before its programs became lanes."""

    whole: KernelIR
    programs: KernelIR
    lanes: Lanes | str
    schedule: Schedule

    @property
    def time(self) -> float:
        return total_work(self.programs) / self.schedule.speed


def _stage(whole: KernelIR, programs: KernelIR, cores: int) -> Stage:
    lanes, output_bytes = choose_lanes(programs), sum(b.nbytes for b in whole.outputs)
    kernel = programs if isinstance(lanes, str) else pipeline.CPU_LANES(vectorize(programs, lanes))
    return Stage(
        whole, programs, lanes, schedule(pipeline.CPU_VECTORS(kernel), cores, output_bytes)
    )


def _slices(kernel: KernelIR) -> list[KernelIR]:
    """A kernel for each set of outputs that the same programs share, if none reads another's."""
    groups: dict[frozenset[int], list[Buffer]] = {}
    for buffer in kernel.outputs:
        axes = ownership.accumulation(kernel, buffer) and ownership.shared_axes(kernel, buffer)
        groups.setdefault(frozenset(axes or ()), []).append(buffer)
    if len(groups) < 2 or kernel.prints:
        return []
    slices = [slice_outputs(kernel, group) for group in groups.values()]
    written = [buffer for part in slices for buffer in part.outputs]
    is_exact = len(written) == len(kernel.outputs) and set(written) == set(kernel.outputs)
    return slices if is_exact else []


def stages(kernel: KernelIR, cores: int) -> list[Stage]:
    programs = pipeline.CPU_PROGRAMS(kernel)
    whole = _stage(programs, programs, cores)
    if whole.schedule.speed * _GAIN >= whole.schedule.wanted:
        return [whole]
    parts = [_stage(programs, part, cores) for part in _slices(programs)]
    return parts if parts and _GAIN * sum(part.time for part in parts) < whole.time else [whole]
