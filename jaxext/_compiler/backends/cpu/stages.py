"""Take a kernel to its schedule, in several stages if its outputs want different ones.

The gradient of a product adds into one matrix along one axis of the grid, and into the other along
the second. Together they leave no axis to divide among threads. A stage for each of them does.
"""

from typing import NamedTuple

from jaxext._compiler.analysis import ownership
from jaxext._compiler.analysis.lanes import Lanes
from jaxext._compiler.backends.cpu import pipeline
from jaxext._compiler.backends.cpu.passes.fission import split_loops
from jaxext._compiler.backends.cpu.schedule import Schedule, instructions, schedule
from jaxext._compiler.costs import rates
from jaxext._compiler.costs.choices import Choice, record_threads
from jaxext._compiler.costs.lanes import choose_lanes
from jaxext._compiler.costs.phases import along_steps, choose_phases
from jaxext._compiler.ir.nodes import Buffer, KernelIR
from jaxext._compiler.machine import GENERIC, Machine
from jaxext._compiler.passes.dce import slice_outputs
from jaxext._compiler.passes.vectorize import vectorize


class Stage(NamedTuple):
    """`programs` is the stage's slice of `whole`, before its programs or its steps became lanes.

    At most so many `steps` of a loop run at once.
    """

    whole: KernelIR
    programs: KernelIR
    lanes: Lanes | None
    steps: int
    schedule: Schedule
    seconds: float
    choices: list[Choice]


def _stage(whole: KernelIR, programs: KernelIR, machine: Machine) -> Stage:
    lanes, choice = choose_lanes(programs, machine)
    if lanes and choice and (better := along_steps(programs, choice, machine)):
        lanes, choice = None, better
    kernel = pipeline.CPU_LANES(vectorize(programs, lanes)) if lanes else programs
    phases = {} if lanes and lanes.width >= GENERIC.lanes else choose_phases(kernel, machine)
    kernel = pipeline.CPU_LANES(split_loops(kernel, phases)) if phases else kernel
    steps = max((plan.width for plan in phases.values()), default=1)
    kernel = pipeline.CPU_VECTORS(kernel)
    found = schedule(kernel, machine, sum(b.nbytes for b in whole.outputs))
    # It is counted before the lanes, so that stages with and without them can be compared.
    alone = rates.instruction_seconds(instructions(programs, machine))
    choices = [choice] if choice else []
    if min(machine.cores, kernel.programs) > 1:
        work = instructions(kernel, machine)
        choices.append(record_threads(work, found.threads, found.wanted, found.speed, machine))
    return Stage(whole, programs, lanes, steps, found, alone / found.speed, choices)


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


def stages(kernel: KernelIR, machine: Machine) -> list[Stage]:
    programs = pipeline.CPU_PROGRAMS(kernel)
    whole = _stage(programs, programs, machine)
    if whole.schedule.speed * rates.SCHEDULE_GAIN >= whole.schedule.wanted:
        return [whole]
    parts = [_stage(programs, part, machine) for part in _slices(programs)]
    if not parts:
        return [whole]

    one = "one pass", whole.seconds
    several = f"{len(parts)} passes", sum(part.seconds for part in parts)
    if rates.SCHEDULE_GAIN * several[1] < one[1]:
        parts[0].choices.append(Choice("the outputs", *several, *one, "more threads can work"))
        return parts
    whole.choices.append(Choice("the outputs", *one, *several, "each pass would repeat work"))
    return [whole]
