"""Choose between a kernel and XLA, and among the cuts of a kernel, and record why.

The estimates decide, with margins for their own error. Limits on sizes are in terms of `GENERIC`,
so that a program has the same candidates on every machine.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxext import _compat
from jaxext._compat import Eqn, Jaxpr
from jaxext._compiler.analysis.limits import MAX_TILE
from jaxext._compiler.analysis.work import INSTRUCTIONS, LONG_ROW, is_counted, own_cost
from jaxext._compiler.costs import rates, xla
from jaxext._compiler.costs.steps import Cost, Step, Steps, cost_of, region_load
from jaxext._compiler.frontend.expansions import MATRICES
from jaxext._compiler.ir.nodes import ConstOp, DotOp, KernelIR, MapOp, Op, ViewOp
from jaxext._compiler.ir.source import UNKNOWN_LINE, duration
from jaxext._compiler.machine import GENERIC, Machine

#: A tile of so many floats fills half of the second cache, and eight small ones fill the first.
LARGE, SMALL = GENERIC.l2_bytes // 8, GENERIC.l1_bytes // 32
#: The largest tile of a lone program, whose large steps a team of threads shares.
_LARGEST_SHARED = 2**24 + 2**21
#: That of a cut, in a region that reads such tiles anyway.
_LARGEST_BESIDE = 2**21
#: A matrix that all the programs of a cut multiply by, or whose gradient they add to.
_LARGEST_FACTOR = 2**18
#: Code that reads each element so often may have tiles that leave every cache, up to this size.
_REUSE, _LARGEST_REUSED = 4, 2**24
#: The instructions for each element that make a large operation with no cut worth a kernel.
_TEAM_WORK = 16
#: About so many programs run as one group, which does the work that is not cut just once.
_GROUP = 2 * GENERIC.lanes
#: Straight-line code needs a cut of this length.
SHORTEST_CUT = GENERIC.lanes // 4
#: A temporary is worth a kernel if it is this many times the size of the kernel's arguments.
_INFLATION = 4
#: The part of a program's time that kernels for straight code must save together.
_LEAST_SHARE = 0.2
#: Kernels that save all of a program's time may add so many operations to compile.
_OPERATIONS_IN_ALL, _OPERATIONS_PER_EQUATION = 10_000, 3
#: The operations of a loop that is short.
_SHORT_LOOP = 60
#: How much better a lone program must look than a cut, and a later cut than the one before.
_DOUBT, _TIE = 1.25, 1.03
#: And how much better than kernels inside its loop.
_WIDE_DOUBT = 1.25
#: A loop in which libraries take more than this part of XLA's time has too little to gain.
_MOST_LIBRARY_SHARE = 0.8
#: How many times as long as its stacks' traffic a step may take XLA, and its products, if a kernel
#: is to run it again. That kernel also spares the forward pass its stores and page faults.
_RERUN, _RERUN_OF_PRODUCTS = 12, 0.6
#: What XLA's libraries do for these primitives.
FOREIGN = {
    "conv_general_dilated": "a convolution",
    "dot_general": "a large product",
    "fft": "a long FFT",
    **dict.fromkeys(MATRICES, "a factorisation"),
}
KERNEL, XLA = "a kernel", "XLA"


class Choice(NamedTuple):
    """One decision of the compiler. An estimate is in seconds, or NaN if there is none."""

    subject: str
    taken: str
    seconds: float
    rejected: str
    rejected_seconds: float
    reason: str
    line: str = UNKNOWN_LINE

    @property
    def kernel_and_xla(self) -> tuple[float, float]:
        """The seconds of each, if it is a choice between them."""
        if self.taken == KERNEL:
            return self.seconds, self.rejected_seconds
        return self.rejected_seconds, self.seconds

    def __str__(self) -> str:
        taken = f"{self.taken} ({_duration(self.seconds)})"
        rejected = f"{self.rejected} ({_duration(self.rejected_seconds)})"
        return f"{self.subject} at {self.line}: {taken} and not {rejected}, as {self.reason}."


def _duration(seconds: float) -> str:
    return "no estimate" if math.isnan(seconds) else f"about {duration(seconds)}"


def _choose(subject: str, loads: Sequence[rates.Load], taken: str, reason: str) -> Choice:
    """`loads` are those of the kernel and of XLA."""
    ours, theirs = zip((KERNEL, XLA), map(rates.seconds, loads), strict=True)
    first, second = (ours, theirs) if taken == KERNEL else (theirs, ours)
    return Choice(subject, *first, *second, reason)


def least_seconds(kernel: KernelIR) -> float:
    """The least difference to act on. A loop of unknown length may run far longer than guessed."""
    return rates.LEAST_SECONDS / (1 if is_counted(kernel.body.ops) else 10)


def _only(load: rates.Load, kinds: Sequence[str]) -> rates.Load:
    return rates.Load(float, {kind: load.get(kind, 0) for kind in kinds})


def _share(load: rates.Load, kinds: Sequence[str] = xla.LIBRARY_EVENTS) -> float:
    """The part of its time that some kinds of event take."""
    return rates.seconds(_only(load, kinds)) / max(rates.seconds(load), 1e-12)


def _transposes(theirs: rates.Load) -> float:
    """The seconds that XLA may save by its layouts, in straight code and around LAPACK's calls."""
    return rates.seconds(_only(theirs, ["transposed byte"]))


def _fills_vector(op: Op) -> bool:
    return isinstance(op, MapOp | DotOp) and op.result.size > LONG_ROW


def _doubt(ours: rates.Load, theirs: rates.Load, kernel: KernelIR) -> float:
    """How many times as fast as XLA a loop's kernel must look, for what the estimates leave out."""
    if _is_tiny_arithmetic(kernel):
        return 10  # Each step waits for the last, and as long on both sides.
    if _share(theirs) - _share(theirs, ["large product"]) / 3 > 1 / 3:  # Products are known best.
        return 2  # XLA's libraries are as fast as a kernel, so it must gain on the rest.
    if _share(theirs, xla.CALL_EVENTS) > 1 / 2 > _share(ours, ["called factorisation term"]):
        return 0.5  # A kernel does the same small operations, and has none of the calls.
    if theirs.get("loop step") or _share(theirs, xla.SCALAR_EVENTS) > 1 / 3:
        return 1.25
    if _share(ours, ["lone fold"]) > 1 / 2:
        return 1.5  # XLA takes branches in place of those waits, and may predict them.
    # XLA compiles this loop whole. LLVM then simplifies across all of a step, if that is on a few
    # cells or picks some. That can remove most of a short step, but not a long function.
    ops = [op for op, parents in kernel.sites if parents]
    picks_cells = _share(theirs, ["indexed element"]) >= max(0.05, _share(theirs, ["indexed byte"]))
    if not picks_cells and any(map(_fills_vector, ops)):
        return 1.1
    if any(x.size > LONG_ROW for op in ops if not isinstance(op, ViewOp) for x in op.results):
        return 1.25
    if ours.get("lone fold"):  # The waits for those are counted, and are most of a short step.
        return 1.5
    costs = map(own_cost, kernel.ops)
    return min(1.1 + _SHORT_LOOP / sum(n if n >= INSTRUCTIONS["sin"] else 1 for n in costs), 3)


def for_loop(loads: Sequence[rates.Load], kernel: KernelIR) -> Choice:
    """Choose who runs a loop, from the loads of the kernel and of XLA."""
    ours, theirs = map(rates.seconds, loads)
    if loads[1].get("large factorisation term"):
        theirs -= _transposes(loads[1])
    if is_counted(kernel.body.ops):
        ours += rates.LEAST_SECONDS
    else:  # It may run far longer than guessed, and so repay the start of a kernel.
        ours -= rates.seconds(_only(loads[0], ("kernel call", "wake")))
        theirs -= 0 if loads[1].get("loop step") else rates.seconds(_only(loads[1], ["thunk"]))
    if is_scalar_loop(kernel):
        taken, reason = XLA, "it is a short loop over scalars, which XLA compiles too"
    elif ours * rates.LOOP_MARGIN * _doubt(loads[0], loads[1], kernel) > theirs:
        taken, reason = XLA, "a kernel should gain too little"
    else:
        taken, reason = KERNEL, "a kernel keeps the state of a loop in cache"
    return _choose("the loop", loads, taken, reason)


def is_better_whole(load: rates.Load, gain_inside: float) -> bool:
    """Whether kernels in the body of a loop would gain too little for their calls in each step.

    They also keep XLA from compiling the loop whole, if it could.
    """
    if gain_inside > 0 and not is_worth_splitting(gain_inside, rates.seconds(load)):
        return True
    thunks = rates.Load(float, {"thunk": load.get("inline fusion", 0)})
    return not load.get("loop step") and gain_inside <= rates.MARGIN * rates.seconds(thunks)


def is_lost_in_callbacks(gain_inside: float, calls: int) -> bool:
    """Whether kernels in a loop would save too little beside its calls of Python.

    The threads fall asleep during each, and the next kernel must wake them.
    """
    waiting = calls * rates.CALLBACK_SECONDS * rates.LOOP_MARGIN
    return gain_inside > 0 and not is_worth_splitting(gain_inside, waiting)


def for_wide_loop(choice: Choice, gain_inside: float, unrolled: float) -> Choice:
    """Choose again for a lone program with large tiles, beside kernels in the loop's body.

    Those are cut, so they keep in cache what the lone program would write out. They also keep XLA
    from compiling the loop whole, so their gain is on the seconds that it takes `unrolled`.
    """
    theirs = max(choice.rejected_seconds, unrolled) - gain_inside
    if choice.taken != KERNEL or gain_inside <= 0 or _WIDE_DOUBT * choice.seconds < theirs:
        return choice
    reason = "its steps are large, and kernels inside each step should do better"
    return Choice(choice.subject, XLA, max(theirs, 0), KERNEL, choice.seconds, reason)


def least_gain(operations: int, equations: int, total: float) -> float:
    """The seconds that a kernel must save, of the `total` of the straight code around it.

    XLA would have to compile its equations too, but not what they expand to.
    """
    return total * (operations - _OPERATIONS_PER_EQUATION * equations) / _OPERATIONS_IN_ALL


def for_straight_code(
    subject: str, loads: Sequence[rates.Load], is_inflated: bool, least: float
) -> Choice:
    """Choose for code with no loop. If it `is_inflated`, it `has_large_temporary`."""
    ours, theirs = map(rates.seconds, loads)
    # Slices of concatenations may cancel, and then XLA never moves their cells.
    theirs -= _transposes(loads[1]) + rates.seconds(_only(loads[1], ["rearranged byte"])) / 2
    margin = rates.MARGIN / (2 if is_inflated else 1)
    # Products are known best, and take about as long on both sides.
    margin += (min(rates.MARGIN, 1.1) - margin) * _share(loads[0], ["product"])
    if theirs - ours * margin < rates.LEAST_SECONDS:
        taken, reason = XLA, "a kernel should gain too little"
    elif rates.MARGIN and theirs - ours < least:
        taken, reason = XLA, "a kernel would take long to compile, for a small part of the time"
    elif is_inflated:
        taken, reason = KERNEL, "a kernel never writes its large temporary"
    else:
        taken, reason = KERNEL, "a kernel keeps its values in registers or in cache"
    return _choose(subject, loads, taken, reason)


def is_worth_splitting(gain: float, rest: float) -> bool:
    """Whether kernels for parts of a program save enough of the seconds of all of it.

    Each takes time to compile, and fixes the layouts at its edges, which the estimates do not know.
    """
    return gain >= _LEAST_SHARE * rest


def is_worth_rerunning(step: Jaxpr, length: int, nbytes: int) -> bool:
    """Whether running a step again takes a kernel less time than to write and read some stacks."""
    body, traffic = _compat.open_jaxpr(step)[0], rates.Load(float)
    machine = dataclasses.replace(GENERIC, cores=1)
    work = xla.xla_load(body.eqns, (), (), machine)
    work["scalar function"] /= machine.lanes  # A kernel has vector forms of them all.
    xla.add_pass(traffic, nbytes, machine, 2)
    products = rates.seconds(
        _only(work, (*xla.LIBRARY_EVENTS, *xla.PRODUCT_EVENTS, "transform term"))
    )
    seconds = rates.seconds(work) / _RERUN + products / _RERUN_OF_PRODUCTS
    return length * seconds <= rates.seconds(traffic)


def is_worth_multiplying_again(eqns: Sequence[Eqn], nbytes: int) -> bool:
    """Whether the large products among some equations are as quick as to save so many bytes."""
    products = list(filter(xla.multiplies_much, eqns))
    machine, traffic = dataclasses.replace(GENERIC, cores=1), rates.Load(float)
    xla.add_pass(traffic, nbytes, machine, 2)
    work = _only(xla.xla_load(products, (), (), machine), ["large product", "convolution"])
    return rates.seconds(work) <= rates.seconds(traffic)


def is_notable(choice: Choice) -> bool:
    """Whether the time at stake is worth a line in a report."""
    return choice.seconds > 20 * rates.LEAST_SECONDS


def avoidable_seconds(eqn: Eqn, machine: Machine) -> float:
    """XLA's time for an equation alone."""
    return rates.seconds(xla.xla_load([eqn], eqn.outvars, (), machine))


def _is_tall(product: Eqn) -> bool:
    """Whether groups of programs can take its rows in turn, while one matrix stays in cache."""
    least, middle, most = xla.product_sides(product)[1]
    return least * middle <= _LARGEST_FACTOR and most >= 4 * _GROUP


def _has_few_filters(convolution: Eqn) -> bool:
    """Whether it has no groups, and its filters or their gradient stay in cache."""
    sizes = (math.prod(_compat.shape_of(x)) for x in (convolution.invars[1], *convolution.outvars))
    groups = (convolution.params[f"{x}_group_count"] for x in ("feature", "batch"))
    return max(groups) == 1 and min(sizes) <= _LARGEST_FACTOR


def library_work(eqn: Eqn) -> str | None:
    """What an equation is, if XLA's libraries are at least as fast at it as a kernel."""
    name = eqn.primitive.name
    if name == "dot_general" and (not xla.is_large_product(eqn) or _is_tall(eqn)):
        return None
    if name == "conv_general_dilated" and (xla.is_thin_convolution(eqn) or _has_few_filters(eqn)):
        return None
    if name == "fft" and not xla.is_long_transform(eqn):
        return None
    if name in MATRICES and not xla.is_large_factorisation(eqn):
        return None
    return FOREIGN.get(name)


def is_mostly_libraries(eqn: Eqn) -> bool:
    """Whether they take nearly all of XLA's time for a loop."""
    return _share(xla.xla_load([eqn], (), (), GENERIC)) > _MOST_LIBRARY_SHARE


def _leave(subject: str, eqn: Eqn, cost: Cost, reason: str, machine: Machine) -> Choice:
    loads = region_load([cost], 1, (), machine), xla.xla_load([eqn], (), (), machine)
    return _choose(subject, loads, XLA, reason)


def leave_product(eqn: Eqn, machine: Machine) -> Choice:
    """The record for a large product, with the estimates of one call of it alone."""
    count, (least, middle, most) = xla.product_sides(eqn)
    step = Step("product", (count, least, most, middle), 4)
    reason = "XLA's libraries are made for products of that size"
    return _leave("a large product", eqn, Cost(0, 0, 0, 0, {(step, None): 1}), reason, machine)


def leave_wide_loop(eqn: Eqn, steps: Steps, machine: Machine) -> Choice:
    """The record for a loop with no cut that suits a kernel.

    The regions inside its body may still be compiled, which neither estimate knows.
    """
    reason = "its steps are large, and mix positions along every axis"
    return _leave("the loop", eqn, cost_of(steps, (), 1), reason, machine)


def is_scalar_loop(kernel: KernelIR) -> bool:
    """Whether a kernel is one short loop over scalars, which every XLA compiles whole."""
    ops = [op for op, parents in kernel.sites if parents]
    if len(ops) > GENERIC.registers or any(op.blocks for op in ops) or kernel.functions:
        return False
    return all(x.size <= 1 for op in ops for x in (*op.args, *op.results))


def _is_tiny_arithmetic(kernel: KernelIR) -> bool:
    """Whether a kernel is one short loop of plain arithmetic on a few cells."""
    ops = [op for op, parents in kernel.sites if parents]
    return len(ops) <= GENERIC.registers and all(
        isinstance(op, MapOp | ConstOp | ViewOp)
        and own_cost(op) < INSTRUCTIONS["exp"]
        and all(x.size <= op.result.size <= LONG_ROW for x in op.args)
        for op in ops
    )


def suits_kernel(cost: Cost, length: int, beside: int, is_routine: bool) -> bool:
    """Whether the tiles of a cut stay in cache, and its programs seldom repeat each other.

    In a region that reads tiles of `beside` elements anyway, others may be as large. A routine
    is one operation that has loops of its own, such as a filter that takes its taps in turn.
    """
    is_wasteful = length > 4 * _GROUP and cost.repeated > _GROUP * cost.own + SMALL
    is_busy = is_routine and length > 1 and cost.own >= 2 * _TEAM_WORK * cost.written
    if is_busy or cost.widest >= _REUSE * cost.written:  # Arithmetic bounds it, and not memory.
        return cost.written <= _LARGEST_REUSED and cost.widest <= MAX_TILE and not is_wasteful
    most = max(LARGE, min(beside, _LARGEST_BESIDE), min(cost.shared, _LARGEST_FACTOR))
    fits = cost.written <= most if length > 1 else cost.widest <= _LARGEST_SHARED
    return fits and not is_wasteful


def divides_little(cost: Cost, length: int) -> bool:
    """Whether nearly all of an operation's work lies outside a cut, in tiles that are not lanes."""
    return cost.repeated > GENERIC.lanes * cost.own * length


def suits_team(cost: Cost, size: int) -> bool:
    """Whether an operation on so many elements has enough work on each to be a lone program."""
    return cost.repeated >= _TEAM_WORK * size


def work_left(cost: Cost) -> float:
    """What orders the cuts of a piece before their regions are known, from the best."""
    return cost.own + cost.repeated / _GROUP


def best_region(
    options: Sequence[Choice], lengths: Sequence[int], least: float = 0, later: Sequence[float] = ()
) -> int:
    """The position of the best choice. Each has a region with one of `lengths` of programs.

    The regions may differ, so each is charged XLA's time for what it leaves out, less what
    `later` kernels would save of that. A near tie goes to the first, and a lone program must be
    clearly better than a cut.
    """
    pairs = [x.kernel_and_xla for x in options]
    most = max(theirs for _, theirs in pairs)

    def charge(k: int) -> float:
        total = pairs[k][0] + max(most - pairs[k][1] - (later[k] if later else 0), 0)
        return total * _TIE**k if lengths[k] > 1 else total * _DOUBT + 3 * least

    kept = [k for k, x in enumerate(options) if x.taken == KERNEL]
    return min(kept or range(len(options)), key=charge)


def gains_after_tables(options: Sequence[Choice], has_table: Sequence[bool]) -> list[float]:
    """What `later` kernels would save of the straight code that each region leaves out.

    A region ends where a table is read. The code from there is much like it, as a backward pass is.
    """
    most = max(x.kernel_and_xla[1] for x in options)
    return [
        (most - x.rejected_seconds) * (1 - x.seconds / x.rejected_seconds)
        if ends and x.taken == KERNEL
        else 0
        for x, ends in zip(options, has_table, strict=True)
    ]


def has_large_temporary(sizes: Sequence[int], edges: int, sums: int, length: int) -> bool:
    """Whether straight-line code has a value that a kernel gains by never writing.

    Args:
        sizes: The elements of its values.
        edges: Those of all its inputs and outputs.
        sums: Those of the outputs that are sums over its `length` programs.
    """
    # Each group of programs adds to all of a sum.
    return max(sizes) >= _INFLATION * edges and sum(sizes) >= 2 * sums * length / _GROUP


def record_threads(
    instructions: float, threads: int, wanted: int, speed: float, machine: Machine
) -> Choice:
    """The record for a schedule whose `threads` should be `speed` times as fast as one."""
    alone, waking = map(rates.instruction_seconds, (instructions, rates.THREAD))
    one, every = ("1 thread", alone), f"{machine.cores} threads"
    if threads > 1:
        taken = f"{threads} threads", alone / speed + waking
        return Choice("the programs", *taken, *one, "there is enough work for each")
    if wanted > 1:
        reason = "they add to the same cells, and private accumulators would cost too much"
        return Choice("the programs", *one, every, math.nan, reason)
    rejected = every, alone / machine.cores + waking
    return Choice("the programs", *one, *rejected, "there is too little work to wake another")
