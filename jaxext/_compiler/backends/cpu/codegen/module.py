"""Write the LLVM module of a kernel: its programs, and the tasks around them.

A call has three phases: clear the outputs and their private copies, run the programs, and merge the
copies. Its last result is a workspace, which holds each thread's arena and then those copies.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

from jaxext._compiler.analysis import ownership, ragged
from jaxext._compiler.analysis.limits import MAX_LOCAL_BYTES
from jaxext._compiler.backends.cpu import pipeline
from jaxext._compiler.backends.cpu.codegen import arithmetic, team
from jaxext._compiler.backends.cpu.codegen.addresses import TABLE, Arguments, address, shifted
from jaxext._compiler.backends.cpu.codegen.asm import Function, Module, Reg, TooLong, index, literal
from jaxext._compiler.backends.cpu.codegen.cells import Cells
from jaxext._compiler.backends.cpu.codegen.linkage import Linkage
from jaxext._compiler.backends.cpu.codegen.program import Program, clear
from jaxext._compiler.backends.cpu.codegen.vector_math import Math
from jaxext._compiler.backends.cpu.native import pace, runtime
from jaxext._compiler.backends.cpu.schedule import COPY_ALIGNMENT, instructions
from jaxext._compiler.backends.cpu.stages import Stage
from jaxext._compiler.ir.nodes import Buffer, KernelIR, MapOp
from jaxext._compiler.ir.source import Unsupported
from jaxext._compiler.ir.verify import verify
from jaxext._compiler.machine import Machine
from jaxext.primitives.functional import identity_of

_MADV_HUGEPAGE = 14
#: LLVM takes about half a second for a function of this many lines, and ever more for each after.
_MOST_LINES = 5000
#: In a longer kernel, `exp` and its kin are written out only if it has at most so many uses.
_MOST_INLINED = 32


@dataclasses.dataclass(frozen=True)
class LLVMModule:
    """It has several `texts` if it is large, and they are compiled apart."""

    texts: list[str]
    workspace: int
    stage: Stage
    team: int


def _rounded(nbytes: int) -> int:
    return nbytes + -nbytes % COPY_ALIGNMENT


class _ModuleWriter:
    """`final` is the kernel of the stage's schedule after its last passes."""

    def __init__(self, stage: Stage, final: KernelIR, llvm: Module) -> None:
        plan = stage.schedule
        self.plan, self.final, self.llvm, self.target = plan, final, llvm, llvm.target
        self.kernel = kernel = plan.kernel
        verify(final)
        self.slots = {buffer: k for k, buffer in enumerate(kernel.inputs + kernel.outputs)}
        # As parameters, buffers are known not to overlap. Those that only go on to functions need
        # not be, and LLVM is slow with thousands of parameters.
        self.passed = [b for b in self.slots if self.final.uses[b] or b in plan.private]
        self.count = len(kernel.inputs + kernel.outputs)
        self.fresh = [b for b in kernel.outputs if b not in kernel.inputs]
        forms = kernel, stage.programs  # Lanes and phases may hide that stores cover a buffer.
        self.cleared = [
            b for b in self.fresh if not any(ownership.is_overwritten(x, b) for x in forms)
        ]

    def modules(self, linkage: Linkage) -> tuple[list[str], int]:
        """The texts, and the bytes of the workspace."""
        arena = self._programs()
        if arena > MAX_LOCAL_BYTES:
            raise Unsupported(f"a program that needs {arena:,} bytes for its tiles")
        self.arena = _rounded(arena)
        threads = min(self.plan.threads, max(MAX_LOCAL_BYTES // max(arena, 1), 1))
        self.offsets, size = {}, threads * self.arena
        for buffer, copies in self.plan.private.items():
            self.offsets[buffer] = size
            size += (copies.count - 1) * _rounded(buffer.nbytes)
        self.slots_at, members = size, self.llvm.team
        size += members * team.SLOT_BYTES if members > 1 else 0
        ends = [max(threads, members) if self.cleared or self.plan.private else 0]
        ends += [ends[0] + max(self.plan.parts, members)]
        ends += [ends[1] + (threads if self.plan.private else 0)]
        work = int(instructions(self.kernel, self.target)) if threads > 1 else pace.LONG
        is_timed = work < pace.LONG
        self._prepare(size, work if is_timed else None)
        self._task(ends)
        rest = [
            pace.state() if is_timed or members > 1 else "",
            team.functions(members) if members > 1 else "",
            runtime.handler(max(threads, members), ends, is_timed),
        ]
        return linkage.close(self.llvm, rest), size + 64 if size else 0

    def _programs(self) -> int:
        """It returns the bytes of the arena."""
        pointers = {buffer: Reg(f"%buffer{self.slots[buffer]}", "ptr") for buffer in self.passed}
        params = ["ptr noalias align 64 %arena", "ptr %table", "i64 %begin", "i64 %end"]
        params += [str(team.TEAM)] * (self.llvm.team > 1)
        params += [f"ptr noalias {pointer.text}" for pointer in pointers.values()]
        f = self.llvm.define("programs", params, "noinline")
        buffers = Arguments(f, self.slots, pointers)
        program = Program(f, self.final, buffers, self.plan.partitions, {})
        program.run(Reg("%begin", "i64"), Reg("%end", "i64"))
        return program.arena.close()

    def _slots(self, f: Function) -> Reg:
        return shifted(f, _aligned(f, address(f, self.count), 64), index(self.slots_at))

    def _prepare(self, workspace: int, work: int | None) -> None:
        """Check what the schedule takes for granted, and ask Linux for huge pages.

        A fresh result otherwise spends most of its time in faults. A call with little `work` is
        timed, and may do without threads.
        """
        f = self.llvm.define("prepare", ["ptr %table", "ptr %threads"])
        if self.llvm.team > 1:
            team.assemble(f, self._slots(f))
        if work:
            is_alone = f.emit(f"call i1 @{pace.IS_ALONE}(ptr {pace.STATE}, {index(work)})", "i1")
            f.branch(is_alone, lambda: f.do("store i64 1, ptr %threads"))
        for buffer in self.plan.rising:
            self._one_thread_unless_rising(f, buffer)
        if self.target.is_linux:
            sizes = {self.slots[b]: b.nbytes for b in self.fresh}
            self._ask_for_huge_pages(f, sizes | {self.count: workspace})

    def _ask_for_huge_pages(self, f: Function, sizes: dict[int, int]) -> None:
        """XLA lays a loop's stacks end to end. The advice starts at the page that one starts in,
        and so joins that for the one before. A huge page can then span several."""
        page, huge = self.target.page_bytes, self.target.huge_page_bytes
        least = huge // 4 if sum(sizes.values()) >= 8 * huge else 2 * huge
        for slot, nbytes in sizes.items():
            if nbytes >= least:
                start = _aligned(f, shifted(f, address(f, slot), index(1 - page)), page)
                length = index(nbytes + -nbytes % page)
                f.call("madvise", index(0, "i32"), start, length, index(_MADV_HUGEPAGE, "i32"))

    def _one_thread_unless_rising(self, f: Function, buffer: Buffer) -> None:
        start = address(f, self.slots[buffer])

        def offset(i: Reg) -> Reg:
            return Cells(f, start, buffer.dtype, i).load()

        def check(low: Reg, high: Reg) -> None:
            rises = f.every(f.compare("icmp sle", low, high))
            f.branch(rises, lambda: None, lambda: f.do("store i64 1, ptr %threads"), likely=True)

        check(literal(0, buffer.dtype), offset(index(0)))
        last = index(buffer.size - 1)
        check(offset(last), literal(ragged.highest(buffer.dtype), buffer.dtype))
        self._sweep(f, index(0), last, lambda i: check(offset(i), offset(f.add(i, index(1)))))

    def _task(self, ends: list[int]) -> None:
        f = self.llvm.define("task", ["ptr %table", "i64 %ticket", "i64 %thread"])
        pointers = {b: address(f, self.slots[b]) for b in self.passed}
        workspace, ticket = _aligned(f, address(f, self.count), 64), Reg("%ticket", "i64")

        def copy(buffer: Buffer, part: Reg) -> Reg:
            shift = f.scale(f.add(part, index(-1)), _rounded(buffer.nbytes))
            return shifted(f, workspace, f.add(shift, index(self.offsets[buffer])))

        def each_copy(share: Reg, shares: int, merges: bool) -> None:
            for buffer, copies in self.plan.private.items():
                name = self._over_copies(buffer, copies.fn, copies.count, shares, merges)
                f.call(name, None, pointers[buffer], copy(buffer, index(1)), share)

        def clear_outputs() -> None:
            for buffer in self.cleared:
                start = pointers.get(buffer) or address(f, self.slots[buffer])
                f.call(self._clearer(buffer.nbytes, ends[0]), None, start, ticket)
            each_copy(ticket, ends[0], merges=False)

        def run() -> None:
            part, cuts, args = f.add(ticket, index(-ends[0])), self.plan.splits, dict(pointers)
            pieces = f.unravel(part, cuts)
            for buffer, copies in self.plan.private.items():
                number = index(0)
                for axis in copies.axes:
                    number = f.add(f.scale(number, cuts[axis]), pieces[axis])
                is_later = f.compare("icmp sgt", number, index(0))
                args[buffer] = f.select(is_later, copy(buffer, number), pointers[buffer])
            slots = [self._slots(f)] if self.llvm.team > 1 else []
            thread = index(0) if slots else Reg("%thread", "i64")
            arena = shifted(f, workspace, f.scale(thread, self.arena))

            def programs(*span: Reg) -> None:
                f.call("programs", None, arena, TABLE, *span, *slots, *args.values())

            if slots:
                team.work(
                    f, slots[0], part, lambda: programs(index(0), index(self.kernel.programs))
                )
            elif cuts:
                _box(f, list(zip(self.kernel.grid, cuts, pieces, strict=True)), index(0), programs)
            else:
                programs(*f.share(self.kernel.programs, part, self.plan.parts))

        def merge() -> None:
            if self.plan.private:
                each_copy(f.add(ticket, index(-ends[1])), ends[2] - ends[1], merges=True)

        clears, runs = (f.compare("icmp slt", ticket, index(end)) for end in ends[:2])
        f.branch(clears, clear_outputs, lambda: f.branch(runs, run, merge))

    def _clearer(self, nbytes: int, shares: int) -> str:
        """The function that clears one thread's part of any output of some size."""
        if (name := f"clear.{nbytes}") not in self.llvm.functions:
            f = self.llvm.define(name, ["ptr %start", "i64 %share"], "noinline")
            low, high = f.share(nbytes, Reg("%share", "i64"), shares)
            clear(f, shifted(f, Reg("%start", "ptr"), low), f.binary("sub", high, low))
        return name

    def _over_copies(self, like: Buffer, fn: str, count: int, shares: int, merges: bool) -> str:
        """The function that resets one thread's part of some private accumulators, or merges it."""
        dtype, size = like.dtype, like.size
        name = f"{'merge' if merges else 'reset'}.{fn}.{dtype}.{size}.{count}"
        if name in self.llvm.functions:
            return name
        f = self.llvm.define(name, ["ptr %total", "ptr %copies", "i64 %share"], "noinline")
        low, high = f.share(size, Reg("%share", "i64"), shares)

        def update(copy: Reg, i: Reg) -> None:
            own, total = (Cells(f, base, dtype, i) for base in (copy, Reg("%total", "ptr")))
            if merges:
                total.update(own.load(), lambda *xs: arithmetic.apply(f, fn, xs, dtype, dtype))
            else:
                own.store(literal(identity_of(fn, dtype), dtype))

        def sweep(number: Reg) -> None:
            copy = shifted(f, Reg("%copies", "ptr"), f.scale(number, _rounded(like.nbytes)))
            self._sweep(f, low, high, functools.partial(update, copy))

        f.times(count - 1, sweep)
        return name

    def _sweep(self, f: Function, low: Reg, high: Reg, body: Callable[[Reg], None]) -> None:
        lanes = self.target.lanes
        count = f.binary("udiv", f.binary("sub", high, low), index(lanes))
        with f.width(lanes):
            f.between(index(0), count, lambda i: body(f.add(low, f.scale(i, lanes)).stepping(1)))
        f.between(f.add(low, f.scale(count, lanes)), high, body)


def _aligned(f: Function, pointer: Reg, boundary: int) -> Reg:
    gap = f.binary("and", f.scale(f.cast("ptrtoint", pointer, "i64"), -1), index(boundary - 1))
    return shifted(f, pointer, gap)


def _box(
    f: Function, axes: Sequence[tuple[int, int, Reg]], row: Reg, run: Callable[[Reg, Reg], None]
) -> None:
    """Run the ranges of programs in a box. Each axis has a length, a number of pieces, and a piece.

    A piece is a run from each end of its axis, which evens out work that grows along the axis.
    """
    (length, count, piece), *inner = axes
    is_one_range = all(pieces == 1 for _, pieces, _ in inner)

    def half(which: Reg) -> None:
        mirror = f.add(f.scale(piece, -1), index(2 * count - 1))
        number = f.select(f.compare("icmp eq", which, index(0)), piece, mirror)
        low, high = (f.add(f.scale(row, length), x) for x in f.share(length, number, 2 * count))
        if is_one_range:
            run(*(f.scale(x, math.prod(n for n, _, _ in inner)) for x in (low, high)))
        else:
            f.between(low, high, lambda at: _box(f, inner, at, run))

    f.times(2, half)


def write(stage: Stage, target: Machine, on_part: Callable[[str], object]) -> LLVMModule:
    """One function runs fastest, so a kernel is split up only if that would be too long.

    `on_part` gets each text but the last as soon as it is written.
    """
    plan, linkage = stage.schedule, Linkage(on_part)
    whole = pipeline.CPU_LOOPS(plan.kernel)
    split = pipeline.CPU_LARGE(whole)
    ops = [op for part in (split, *split.functions) for op in part.ops]
    lacks_halves = target.is_x86 and not target.has("f16c")
    if lacks_halves and any(x.dtype == "float16" for op in ops for x in op.results):
        raise Unsupported("float16 on a processor without F16C")
    members = team.size_for(whole, target) if plan.parts == 1 else 1
    # Splitting saves less where little repeats.
    most = _MOST_LINES if 2 * len(ops) < len(whole.ops) else 2 * _MOST_LINES
    # Few operations take fewer than two lines, and few loads and stores fewer than six.
    if 2 * len(whole.ops) + 4 * sum(map(len, whole.uses.values())) <= most:
        with contextlib.suppress(TooLong):
            llvm = Module(target, inlines_maths=True, most_lines=most, team=members)
            return LLVMModule(*_ModuleWriter(stage, whole, llvm).modules(linkage), stage, members)
    uses = sum(isinstance(op, MapOp) and op.fn in Math.FUNCTIONS for op in ops)
    llvm = Module(target, inlines_maths=uses <= _MOST_INLINED, team=members, on_written=linkage.add)
    return LLVMModule(*_ModuleWriter(stage, split, llvm).modules(linkage), stage, members)
