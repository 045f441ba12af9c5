"""Share the large loop nests of one program among threads.

One thread runs the program, and the others wait at a slot each. For a large nest it posts a part to
each slot, runs the first part, and then takes back any that is still unclaimed. So it never waits
for a thread that has not come. Each cell is computed by one thread, in the same way as alone.
"""

import math
import re
from collections.abc import Callable

from jaxext._compiler.analysis.work import own_work, program_work, turns
from jaxext._compiler.backends.cpu.codegen import loop_fusion
from jaxext._compiler.backends.cpu.codegen.asm import Function, Reg, index
from jaxext._compiler.backends.cpu.codegen.tile_plan import TilePlan
from jaxext._compiler.backends.cpu.native import pace, runtime
from jaxext._compiler.costs import rates
from jaxext._compiler.ir.nodes import DotOp, KernelIR, Op
from jaxext._compiler.machine import Machine

#: The slots, which every function of a kernel takes.
TEAM = Reg("%team", "ptr")
#: Two cache lines, as processors fetch them in pairs. A slot holds a state and a job.
SLOT_BYTES = 128
_IDLE, _POSTED, _CLAIMED, _DISMISSED = range(4)
#: For a module that does not have the `functions`.
DECLARATION = "declare void @team.fork(ptr, ptr, i64, i64)"
_NAME = re.compile(r"%[\w.]+")


def _nest_work(kernel: KernelIR, machine: Machine) -> dict[Op, int]:
    """For each elementwise operation, the work of the whole nest that evaluates it."""
    widest = max((x.size for op in kernel.ops for x in op.results), default=0)
    if rates.team_for(widest * loop_fusion.MOST_COST / machine.lanes, machine) == 1:
        return {}
    plan, found = TilePlan(kernel), dict[Op, int]()
    for block in kernel.blocks:
        for step in loop_fusion.steps(block.ops, plan):
            if isinstance(step, loop_fusion.Group):
                found |= dict.fromkeys(step.fused, step.cost * math.prod(step.shape))
        for x in block.results:
            if x.op and x not in plan.stored:
                found |= dict.fromkeys(loop_fusion.sources(x.op, plan)[1], plan.cost[x] * x.size)
    return found


def size_for(kernel: KernelIR, machine: Machine) -> int:
    """The threads that a kernel's large loop nests keep busy, if those are most of its work."""
    shared, total = 0, program_work(kernel)
    if total < rates.THREAD * machine.lanes * 4:
        return 1
    by_threads, nests = dict.fromkeys(range(1, machine.cores + 1), 0), _nest_work(kernel, machine)
    for op, count in turns(kernel).items():
        if not op.blocks:
            usual = own_work(op) * (1 if isinstance(op, DotOp) else rates.NEST)
            threads = rates.team_for(max(usual, nests.get(op, 0)) / machine.lanes, machine)
            by_threads[threads] += own_work(op) * count
    for threads in range(machine.cores, 1, -1):
        shared += by_threads[threads]
        if 3 * shared >= total:
            return threads
    return 1


def share(f: Function, parts: int, instructions: float, write: Callable[[Reg], object]) -> None:
    """Run the code of `write(part)` for each part, at once. It becomes a function."""
    name = f"nest{len(f.module.functions)}"
    inner = f.module.define(name, ["ptr %closure", "i64 %part"], "noinline")
    outer = f.lines, f.entry, f.memo
    f.lines, f.entry, f.memo = inner.lines, inner.entry, {}
    write(Reg("%part", "i64"))
    f.lines, f.entry, f.memo = outer
    lines = [*inner.entry, *inner.lines]
    own = {line.split(" = ")[0] if line[0] == "%" else f"%{line[:-1]}" for line in lines}
    used = dict.fromkeys(_NAME.findall("\n".join(lines)))
    taken = [f.named(x) for x in used if x not in own and x != "%part"]
    layout = f"{{{', '.join(['ptr', *(x.type for x in taken)])}}}"
    closure = f.stack(layout)
    f.do(f"store ptr @{name}, {closure}")
    for k, x in enumerate(taken, 1):
        field = f.emit(f"getelementptr {layout}, {closure}, i32 0, i32 {k}", "ptr")
        f.do(f"store {x}, {field}")
        inner.entry.append(f"%field{k} = getelementptr {layout}, ptr %closure, i32 0, i32 {k}")
        inner.entry.append(f"{x.text} = load {x.type}, ptr %field{k}")
    f.do(f"call void @team.fork({TEAM}, {closure}, {index(parts)}, {index(int(instructions))})")


def functions(size: int) -> str:
    """`@team.fork` runs a job, `@serve` is a helper's whole task, and `@tell` sets every slot."""
    return f"""\
declare void @{runtime.IDLE}(i64)

define internal i1 @claim(ptr %slot, i64 %part) {{
entry:
  %tried = cmpxchg ptr %slot, i64 {_POSTED}, i64 {_CLAIMED} acquire monotonic
  %won = extractvalue {{i64, i1}} %tried, 1
  br i1 %won, label %run, label %exit
run:
  %job.at = getelementptr i8, ptr %slot, i64 8
  %job = load ptr, ptr %job.at
  %nest = load ptr, ptr %job
  call void %nest(ptr %job, i64 %part)
  store atomic i64 {_IDLE}, ptr %slot release, align 8
  br label %exit
exit:
  ret i1 %won
}}

define void @team.fork(ptr %team, ptr %job, i64 %parts, i64 %work) noinline {{
entry:
  %nest = load ptr, ptr %job
  %is_alone = call i1 @{pace.IS_ALONE}(ptr {pace.STATE}, i64 %work)
  br i1 %is_alone, label %alone, label %post
alone:
  %part = phi i64 [0, %entry], [%following, %alone]
  call void %nest(ptr %job, i64 %part)
  %following = add i64 %part, 1
  %remains = icmp slt i64 %following, %parts
  br i1 %remains, label %alone, label %exit
post:
  %i = phi i64 [1, %entry], [%next, %post]
  %slot = getelementptr [{SLOT_BYTES} x i8], ptr %team, i64 %i
  %job.at = getelementptr i8, ptr %slot, i64 8
  store ptr %job, ptr %job.at
  store atomic i64 {_POSTED}, ptr %slot release, align 8
  %next = add i64 %i, 1
  %more = icmp slt i64 %next, %parts
  br i1 %more, label %post, label %own
own:
  call void %nest(ptr %job, i64 0)
  br label %join
join:
  %k = phi i64 [1, %own], [%k, %take], [%k, %wait], [%later, %done]
  %tries = phi i64 [0, %own], [%tries, %take], [%again, %wait], [0, %done]
  %other = getelementptr [{SLOT_BYTES} x i8], ptr %team, i64 %k
  %state = load atomic i64, ptr %other acquire, align 8
  switch i64 %state, label %done [i64 {_POSTED}, label %take i64 {_CLAIMED}, label %wait]
take:
  call i1 @claim(ptr %other, i64 %k)
  br label %join
wait:
  call void @{runtime.IDLE}(i64 %tries)
  %again = add i64 %tries, 1
  br label %join
done:
  %later = add i64 %k, 1
  %left = icmp slt i64 %later, %parts
  br i1 %left, label %join, label %exit
exit:
  ret void
}}

define internal void @serve(ptr %team, i64 %part) {{
entry:
  %slot = getelementptr [{SLOT_BYTES} x i8], ptr %team, i64 %part
  br label %look
look:
  %tries = phi i64 [0, %entry], [0, %take], [%again, %wait]
  %state = load atomic i64, ptr %slot monotonic, align 8
  switch i64 %state, label %wait [i64 {_POSTED}, label %take i64 {_DISMISSED}, label %exit]
take:
  call i1 @claim(ptr %slot, i64 %part)
  br label %look
wait:
  call void @{runtime.IDLE}(i64 %tries)
  %again = add i64 %tries, 1
  br label %look
exit:
  ret void
}}

define internal void @tell(ptr %team, i64 %state) {{
entry:
  br label %set
set:
  %i = phi i64 [1, %entry], [%next, %set]
  %slot = getelementptr [{SLOT_BYTES} x i8], ptr %team, i64 %i
  store atomic i64 %state, ptr %slot release, align 8
  %next = add i64 %i, 1
  %more = icmp slt i64 %next, {size}
  br i1 %more, label %set, label %exit
exit:
  ret void
}}"""


def assemble(f: Function, slots: Reg) -> None:
    f.do(f"call void @tell({slots}, {index(_IDLE)})")


def work(f: Function, slots: Reg, member: Reg, lead: Callable[[], object]) -> None:
    """The first member leads, and the others serve until it is done."""

    def first() -> None:
        f.do(f"call void @{pace.TOGGLE}(ptr {pace.STATE})")
        lead()
        f.do(f"call void @{pace.TOGGLE}(ptr {pace.STATE})")
        f.do(f"call void @tell({slots}, {index(_DISMISSED)})")

    is_first = f.compare("icmp eq", member, index(0))
    f.branch(is_first, first, lambda: f.do(f"call void @serve({slots}, {member})"))
