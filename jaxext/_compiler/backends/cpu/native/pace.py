"""Let one thread work alone while that is faster, in LLVM IR.

A team passes tiles between cores in every step, and a short call must wake its threads. What those
take depends on where the system has put the threads, and on what else runs there, so no estimate
knows. The first thread therefore times its work in rounds, and now and then tries the other way for
two: one to fill the caches, and one to compare. Both ways give the same bits.

Each kernel keeps its state from call to call. Calls at the same time only spoil each other's times.
"""

from jaxext._compiler.machine import Machine

#: One counts some work, and says whether to do it alone. The other starts or stops the clock.
IS_ALONE, TOGGLE = "jaxext_is_alone", "jaxext_toggle_clock"
#: The global with a kernel's state.
STATE = "@pace"
#: The instructions of a round, and those of a nest or a call that always repays its threads.
ROUND, LONG = 2**21, 2**19
#: The rounds between trials. One that loses makes the next wait longer, in proportion to its loss.
_LEAST_WAIT, _WAIT_PER_LOSS, _GROWTH = 8, 128, 4
#: `clock` is the start of the round while it runs, and else the time so far. `before` is the time
#: for each instruction before a trial. `wait` counts the rounds to its end, from `patience` down.
_STATE: dict[str, int] = dict.fromkeys(("alone", "work", "clock", "before"), 0)
_STATE |= dict.fromkeys(("wait", "patience"), _LEAST_WAIT)


def state() -> str:
    """What a kernel's module needs."""
    words = ", ".join(f"i64 {x}" for x in _STATE.values())
    return f"""\
{STATE} = internal global [{len(_STATE)} x i64] [{words}], align 64
declare i1 @{IS_ALONE}(ptr, i64)
declare void @{TOGGLE}(ptr)"""


def _get(field: str, type_: str = "i64") -> str:
    at = f"%{field}.at = getelementptr i64, ptr %pace, i64 {list(_STATE).index(field)}"
    return f"{at}\n  %{field} = load atomic {type_}, ptr %{field}.at monotonic, align 8"


def _set(field: str, value: str, type_: str = "i64") -> str:
    return f"store atomic {type_} {value}, ptr %{field}.at monotonic, align 8"


def _clock(machine: Machine) -> str:
    """`@ticks` is the time in any unit. Where the counter has no seconds, they stay 0."""
    declaration, call = "clock_gettime(i32, ptr)", "clock_gettime(i32 0, ptr %seconds.at)"
    if machine.is_windows:
        declaration, call = "QueryPerformanceCounter(ptr)", "QueryPerformanceCounter(ptr %rest.at)"
    return f"""\
declare i32 @{declaration}

define internal i64 @ticks() {{
  %seconds.at = alloca [2 x i64]
  %rest.at = getelementptr i64, ptr %seconds.at, i64 1
  store i64 0, ptr %seconds.at
  call i32 @{call}
  %seconds = load i64, ptr %seconds.at
  %rest = load i64, ptr %rest.at
  %whole = mul i64 %seconds, 1000000000
  %ticks = add i64 %whole, %rest
  ret i64 %ticks
}}
"""


def functions(machine: Machine) -> str:
    return f"""\
{_clock(machine)}
declare i64 @llvm.fptosi.sat.i64.f64(double)

define void @{TOGGLE}(ptr %pace) {{
  {_get("clock")}
  %now = call i64 @ticks()
  %other = sub i64 %now, %clock
  {_set("clock", "%other")}
  ret void
}}

define i1 @{IS_ALONE}(ptr %pace, i64 %more) {{
entry:
  {_get("alone")}
  {_get("work")}
  %is_over = icmp sge i64 %work, {ROUND}
  br i1 %is_over, label %judge, label %exit
judge:
  {_get("clock")}
  {_get("before", "double")}
  {_get("wait")}
  {_get("patience")}
  %now = call i64 @ticks()
  {_set("clock", "%now")}
  %elapsed = sub i64 %now, %clock
  %time = uitofp i64 %elapsed to double
  %instructions = sitofp i64 %work to double
  %each = fdiv double %time, %instructions
  %other = xor i64 %alone, 1
  %left = sub i64 %wait, 1
  {_set("wait", "%left")}
  switch i64 %left, label %exit [i64 2, label %try i64 0, label %decide]
try:
  {_set("before", "%each", "double")}
  {_set("alone", "%other")}
  br label %exit
decide:
  %won = fcmp olt double %each, %before
  %chosen = select i1 %won, i64 %alone, i64 %other
  {_set("alone", "%chosen")}
  %ratio = fdiv double %each, %before
  %loss = fsub double %ratio, 1.0
  %scaled = fmul double %loss, {_WAIT_PER_LOSS}.0
  %earned = call i64 @llvm.fptosi.sat.i64.f64(double %scaled)
  %most = mul i64 %patience, {_GROWTH}
  %is_more = icmp sgt i64 %earned, %most
  %capped = select i1 %is_more, i64 %most, i64 %earned
  %is_less = icmp slt i64 %capped, {_LEAST_WAIT}
  %next = select i1 %is_less, i64 {_LEAST_WAIT}, i64 %capped
  {_set("patience", "%next")}
  {_set("wait", "%next")}
  br label %exit
exit:
  %kept = select i1 %is_over, i64 0, i64 %work
  %total = add i64 %kept, %more
  {_set("work", "%total")}
  %mode = load atomic i64, ptr %alone.at monotonic, align 8
  %is_small = icmp slt i64 %more, {LONG}
  %is_set = trunc i64 %mode to i1
  %is_alone = and i1 %is_small, %is_set
  ret i1 %is_alone
}}
"""
