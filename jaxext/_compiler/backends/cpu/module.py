"""Write the LLVM module of a kernel: its programs, and the tasks around them.

A call has three phases: clear the outputs, run the programs, merge the private accumulators. Its
last result is a workspace, which holds each thread's arena and then each part's accumulators.
"""

import dataclasses
import sys
from collections.abc import Callable

from jaxext._compiler import pipeline
from jaxext._compiler.analysis import ownership
from jaxext._compiler.analysis.lanes import Lanes, choose_lanes
from jaxext._compiler.analysis.limits import MAX_LOCAL_BYTES
from jaxext._compiler.backends.cpu import arithmetic, runtime
from jaxext._compiler.backends.cpu.asm import Function, Reg, index, literal
from jaxext._compiler.backends.cpu.cells import Cells
from jaxext._compiler.backends.cpu.program import Program, clear
from jaxext._compiler.backends.cpu.schedule import Schedule, schedule
from jaxext._compiler.backends.cpu.target import Target
from jaxext._compiler.ir.nodes import Buffer, KernelIR
from jaxext._compiler.ir.source import Unsupported
from jaxext._compiler.ir.verify import verify
from jaxext._compiler.passes.vectorize import vectorize
from jaxext.primitives.functional import identity_of

_PAGE, _HUGE_PAGE, _MADV_HUGEPAGE = 2**12, 2**21, 14


@dataclasses.dataclass(frozen=True)
class LLVMModule:
    """`programs` is the kernel before its programs became lanes."""

    text: str
    workspace: int
    programs: KernelIR
    lanes: Lanes | str
    schedule: Schedule
    cores: int


def _rounded(nbytes: int) -> int:
    return nbytes + -nbytes % 128


class _ModuleWriter:
    def __init__(self, plan: Schedule, target: Target) -> None:
        self.plan, self.kernel, self.target = plan, plan.kernel, target
        self.declarations: dict[str, None] = {}
        self.constants: list[str] = []
        kernel = self.kernel
        self.slots = {buffer: k for k, buffer in enumerate(kernel.inputs + kernel.outputs)}
        self.count = len(kernel.inputs + kernel.outputs)
        self.cleared = [
            b
            for b in kernel.outputs
            if b not in kernel.inputs and not ownership.is_overwritten(kernel, b)
        ]

    def module(self) -> tuple[str, int]:
        """The text, and the bytes of the workspace."""
        programs, arena = self._programs()
        if arena > MAX_LOCAL_BYTES:
            raise Unsupported(f"a program that needs {arena:,} bytes for its tiles")
        self.arena = _rounded(arena)
        threads = min(self.plan.threads, max(MAX_LOCAL_BYTES // max(arena, 1), 1))
        self.offsets, size = {}, threads * self.arena
        for buffer in self.plan.private:
            self.offsets[buffer] = size
            size += (self.plan.parts - 1) * _rounded(buffer.nbytes)
        ends = [threads if self.cleared else 0]
        ends += [ends[0] + self.plan.parts]
        ends += [ends[1] + (threads if self.plan.private else 0)]
        functions = [programs, self._prepare(size), self._task(ends)]
        width = 8 * self.target.register_bytes
        lines = [
            f'target triple = "{self.target.triple}"',
            *(f"@table{k} = {text}" for k, text in enumerate(self.constants)),
            *(f.text() for f in functions),
            runtime.handler(threads, ends),
            *self.declarations,
            f'attributes #0 = {{ nounwind "min-legal-vector-width"="{width}"',
            f'  "prefer-vector-width"="{width}"',
            # XLA's threads take subnormals for zeros. LLVM must not fold tests as if they did not.
            '  "denormal-fp-math"="preserve-sign,preserve-sign" }',
        ]
        return "\n".join(lines) + "\n", size + 64 if size else 0

    def _programs(self) -> tuple[Function, int]:
        pointers = {buffer: Reg(f"%buffer{k}", "ptr") for buffer, k in self.slots.items()}
        params = ["ptr noalias align 64 %arena", "i64 %begin", "i64 %end"]
        params += [f"ptr noalias {pointer.text}" for pointer in pointers.values()]
        f = Function(
            f"internal void @programs({', '.join(params)}) noinline", self.declarations, self.target
        )
        final = pipeline.CPU_LOOPS(self.kernel)
        verify(final)
        program = Program(f, final, pointers, self.constants, self.target)
        program.run(Reg("%begin", "i64"), Reg("%end", "i64"))
        return f, program.arena.size

    def _pointer(self, f: Function, slot: int) -> Reg:
        return f.emit(
            f"load ptr, {f.emit(f'getelementptr ptr, ptr %table, i64 {slot}', 'ptr')}", "ptr"
        )

    def _shifted(self, f: Function, base: Reg, nbytes: Reg) -> Reg:
        return f.emit(f"getelementptr i8, {base}, {nbytes}", "ptr")

    def _aligned(self, f: Function, pointer: Reg, boundary: int) -> Reg:
        address = f.cast("ptrtoint", pointer, "i64")
        return self._shifted(f, pointer, f.binary("and", f.scale(address, -1), index(boundary - 1)))

    def _prepare(self, workspace: int) -> Function:
        """Ask Linux for huge pages. A fresh result otherwise spends most of its time in faults."""
        f = Function("internal void @prepare(ptr %table)", self.declarations, self.target)
        sizes = {
            self.slots[b]: b.nbytes for b in self.kernel.outputs if b not in self.kernel.inputs
        }
        for slot, nbytes in (sizes | {self.count: workspace}).items():
            if nbytes >= 2 * _HUGE_PAGE and sys.platform == "linux":
                start = self._aligned(f, self._pointer(f, slot), _PAGE)
                length = index((nbytes - _PAGE) // _PAGE * _PAGE)
                f.call("madvise", index(0, "i32"), start, length, index(_MADV_HUGEPAGE, "i32"))
        return f

    def _task(self, ends: list[int]) -> Function:
        f = Function(
            "internal void @task(ptr %table, i64 %ticket, i64 %thread)",
            self.declarations,
            self.target,
        )
        pointers = {buffer: self._pointer(f, slot) for buffer, slot in self.slots.items()}
        workspace, ticket = (
            self._aligned(f, self._pointer(f, self.count), 64),
            Reg("%ticket", "i64"),
        )

        def copy(buffer: Buffer, part: Reg) -> Reg:
            shift = f.scale(f.add(part, index(-1)), _rounded(buffer.nbytes))
            return self._shifted(f, workspace, f.add(shift, index(self.offsets[buffer])))

        def clear_outputs() -> None:
            for buffer in self.cleared:
                low, high = _share(f, buffer.nbytes, ticket, ends[0])
                clear(f, self._shifted(f, pointers[buffer], low), f.binary("sub", high, low))

        def run() -> None:
            part = f.add(ticket, index(-ends[0]))
            later, args = f.compare("icmp sgt", part, index(0)), dict(pointers)
            for buffer, fn in self.plan.private.items():
                own, identity = (
                    copy(buffer, part),
                    literal(identity_of(fn, buffer.dtype), buffer.dtype),
                )
                reset = lambda i, own=own, b=buffer, x=identity: Cells(f, own, b.dtype, i).store(x)
                f.branch(
                    later,
                    lambda b=buffer, reset=reset: self._sweep(f, index(0), index(b.size), reset),
                )
                args[buffer] = f.select(later, own, pointers[buffer])
            arena = self._shifted(f, workspace, f.scale(Reg("%thread", "i64"), self.arena))
            operands = [
                arena,
                *_share(f, self.kernel.programs, part, self.plan.parts),
                *args.values(),
            ]
            f.do(f"call void @programs({', '.join(map(str, operands))})")

        def merge() -> None:
            for buffer, fn in self.plan.private.items():
                span = _share(f, buffer.size, f.add(ticket, index(-ends[1])), ends[2] - ends[1])

                def add(
                    part: Reg, b: Buffer = buffer, fn: str = fn, span: list[Reg] = span
                ) -> None:
                    own = copy(b, part)
                    combine = lambda x, y: arithmetic.apply(f, fn, [x, y], b.dtype, b.dtype)
                    step = lambda i: Cells(f, pointers[b], b.dtype, i).update(
                        Cells(f, own, b.dtype, i).load(), combine
                    )
                    self._sweep(f, span[0], span[1], step)

                f.between(index(1), index(self.plan.parts), add)

        before = lambda phase: f.compare("icmp slt", ticket, index(ends[phase]))
        f.branch(before(0), clear_outputs, lambda: f.branch(before(1), run, merge))
        return f

    def _sweep(self, f: Function, low: Reg, high: Reg, body: Callable[[Reg], None]) -> None:
        lanes = self.target.lanes
        count = f.binary("udiv", f.binary("sub", high, low), index(lanes))
        with f.width(lanes):
            f.between(
                index(0), count, lambda i: body(f.add(low, f.scale(i, lanes))._replace(step=1))
            )
        f.between(f.add(low, f.scale(count, lanes)), high, body)


def _share(f: Function, total: int, part: Reg, parts: int) -> list[Reg]:
    """The range of one of some equal parts."""
    size, rest = divmod(total, parts)
    edges = part, f.add(part, index(1))
    return [f.add(f.scale(k, size), f.intrinsic("smin", k, index(rest))) for k in edges]


def write(kernel: KernelIR, target: Target, cores: int) -> LLVMModule:
    programs = pipeline.CPU_PROGRAMS(kernel)
    lanes = choose_lanes(programs)
    kernel = programs if isinstance(lanes, str) else pipeline.CPU_LANES(vectorize(programs, lanes))
    kernel = pipeline.CPU_VECTORS(kernel)
    values = [x for op in kernel.ops for x in op.results]
    if target.is_x86 and not target.has("f16c") and any(x.dtype == "float16" for x in values):
        raise Unsupported("float16 on a processor without F16C")
    plan = schedule(kernel, cores)
    return LLVMModule(*_ModuleWriter(plan, target).module(), programs, lanes, plan, cores)
