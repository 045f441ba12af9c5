"""Say how a kernel runs on the `cpu` back end, and name what is slow in it."""

from collections.abc import Iterator, Sequence

from jaxext._compiler.analysis import ownership
from jaxext._compiler.analysis.lanes import Lanes, lane_stride, lies_together
from jaxext._compiler.analysis.liveness import waits
from jaxext._compiler.analysis.work import SHORT_ROW, program_work, turns, vector_axis
from jaxext._compiler.backends.cpu.codegen.module import LLVMModule
from jaxext._compiler.backends.cpu.schedule import Schedule
from jaxext._compiler.backends.cpu.stages import Stage
from jaxext._compiler.backends.protocol import Facts
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.nodes import Buffer, KernelIR, Op
from jaxext._compiler.ir.printer import first_line
from jaxext._compiler.ir.source import SlowPath, source_line
from jaxext._compiler.machine import GENERIC

#: With less work than this, nothing in a kernel is worth a remark.
_NOTABLE = 2**19
#: The elements from which a copy or a strided access is.
_COPY = 2**8


def _at(op: Op, what: str, reason: str, advice: str) -> SlowPath:
    return SlowPath(what, source_line(op.source), reason, advice)


def _in_order(kernel: KernelIR) -> Iterator[SlowPath]:
    """What keeps the programs of the kernel, as it was written, from running at once."""
    why = "so the programs run one after another"
    if kernel.programs <= 1:
        return
    for op in kernel.ops:
        if isinstance(op, nodes.PrintOp):
            yield _at(op, "`debug_print`", f"it prints in order, {why}", "Remove it when done.")
    for loop in waits(kernel):
        reason = f"it may wait for a lock, {why}"
        yield _at(loop, "a loop on an atomic", reason, "Use `atomic_add`.")
    for buffer in kernel.outputs:
        if axes := ownership.ordered_axes(kernel, [buffer]):
            yield _at(
                kernel.uses[buffer][0].op,
                f"an atomic on `{buffer.name}`",
                f"its order shows, {why} along the grid axes {sorted(axes)}",
                "Use one kind of atomic on this ref, and neither read it nor use the old values.",
            )


def _in_operations(kernel: KernelIR, lanes: Lanes | None) -> Iterator[SlowPath]:
    for op, count in turns(kernel).items():
        if not isinstance(op, nodes.MemoryOp):
            continue
        place, name = op.place, f"`{op.place.buffer.name}`"
        is_shared = place.buffer in kernel.arguments
        if isinstance(op, nodes.WriteOp) and op.results and place.access.size > 1 and is_shared:
            reason = "its old values are used, so it goes one element at a time"
            yield _at(op, f"an atomic on {name}", reason, "Drop its result if you can.")
        elif isinstance(op, nodes.StoreOp) and count > 1 and _is_copy(kernel, op):
            reason = f"the old array is still needed, so each turn copies {op.x.nbytes:,} bytes"
            advice = "Finish with the old array first, and select the new part and not the whole."
            if kernel.is_backward:
                reason = f"its gradient saves or copies all {op.x.nbytes:,} bytes in each turn"
                advice = "Update a scratch ref, of which only the cells that are read are saved."
            yield _at(op, "an update in a loop", reason, advice)
        elif lanes and not lanes.varying.isdisjoint(place.operands):
            stride = lane_stride(place, kernel.body.params[lanes.axis], lanes.varying)
            is_often = count * place.access.size >= GENERIC.lanes
            if is_often and stride and abs(stride) > SHORT_ROW and not lies_together(place):
                reason = f"neighbouring programs touch cells {abs(stride):,} apart"
                yield _at(op, f"an access of {name}", reason, "Put their axis last in the array.")
        elif (axis := vector_axis(place.access.shape)) >= 0 and place.access.size >= _COPY:
            is_down = any(dim.strides[axis] for dim in place.access.dims[:-1])
            if is_down and place.buffer.shape[-1] > SHORT_ROW:
                reason = "it runs down a column, so each element is fetched alone"
                yield _at(op, f"an access of {name}", reason, "Transpose the array, or take rows.")


def _is_copy(kernel: KernelIR, op: nodes.StoreOp) -> bool:
    """Whether a store fills a buffer of which only a small part then changes."""
    if op.place.buffer in kernel.arguments or not op.place.is_whole or op.x.size < _COPY:
        return False
    uses = kernel.uses[op.place.buffer]
    others = [x for x, _ in uses if isinstance(x, nodes.WriteOp) and x is not op]
    is_copied = op.x.op is None or isinstance(op.x.op, nodes.LoadOp)
    return is_copied and 0 < 8 * sum(x.place.access.size for x in others) <= op.x.size


def _vectors(stage: Stage) -> str:
    kernel, lanes, steps = stage.programs, stage.lanes, f"{stage.steps} steps of a loop at a time"
    if lanes:
        controls = (op for op in kernel.ops if isinstance(op, nodes.ControlOp))
        masks = ", with masks where they diverge" if not lanes.varying.isdisjoint(controls) else ""
        length = kernel.grid[lanes.axis]
        both = f", and {steps}" if stage.steps > 1 else ""
        return f"{lanes.width} programs at a time, along an axis of {length:,}{masks}{both}"
    if stage.steps > 1:
        return steps
    if any(x.size >= 8 for op in kernel.ops for x in (*op.args, *op.results)):
        return "along the tiles of each program"
    if kernel.programs > 1:
        return "none, as its programs are faster one by one"
    return "none, as no axis of the grid has programs that may run at once"


def _writes(schedule: Schedule, buffer: Buffer) -> str:
    split = f"split by destination into {schedule.partitions} row partitions"
    if private := schedule.private.get(buffer):
        added = f"added up from {private.count} private accumulators"
        return f"{added}, each {split}" if schedule.partitions > 1 else added
    if schedule.partitions > 1:
        return split
    is_sum = ownership.accumulation(schedule.kernel, buffer)
    if schedule.threads == 1 and is_sum and not ownership.is_owned(schedule.kernel, buffer):
        return "shared by the programs, in one thread"
    return "each cell by one thread"


def _slow_paths(written: KernelIR, code: LLVMModule) -> list[SlowPath]:
    stage = code.stage
    kernel, schedule = stage.programs, stage.schedule
    if program_work(kernel) * kernel.programs < _NOTABLE:
        return []
    slow, line = [*_in_order(written), *_in_operations(kernel, stage.lanes)], first_line(kernel)
    # If tracing put the programs in order, it has given the reason.
    is_one_program = written.programs == 1 and not written.slow_paths and code.team == 1
    has_vectors = not _vectors(stage).startswith("none")
    if not slow and (kernel.programs == 1 or not has_vectors) and is_one_program:
        advice = "Independent runs belong in a `grid`, or in one `vmap`."
        slow.append(SlowPath("the body", line, "it is one program, so it has one thread", advice))
    elif 2 * schedule.threads <= schedule.wanted:
        reason = (
            "its programs add to the same cells, and private accumulators would cost too much, so "
            f"it has {schedule.threads} of {schedule.wanted} threads"
        )
        advice = "Let each program own the cells it adds to."
        slow.append(SlowPath("the body", line, reason, advice))
    return slow


def describe(written: KernelIR, modules: Sequence[LLVMModule]) -> Facts:
    """The threads and vectors are those of the stage that takes longest."""
    stages = [code.stage for code in modules]
    main = max(stages, key=lambda stage: stage.seconds)
    schedules = {buffer: stage.schedule for stage in stages for buffer in stage.programs.outputs}
    return Facts(
        max(main.schedule.threads, *(code.team for code in modules if code.stage is main)),
        _vectors(main),
        {f"{k}: {b.name}": _writes(schedules[b], b) for k, b in enumerate(main.whole.outputs)},
        max(code.workspace for code in modules),
        tuple(dict.fromkeys(path for code in modules for path in _slow_paths(written, code))),
        tuple(choice for stage in stages for choice in stage.choices),
    )
