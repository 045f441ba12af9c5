"""Make a kernel give the result of running its programs one at a time, in the grid's order.

For each output that programs may share, the first of these that works is taken:

1. A proof that they do not, from the form of the indices or from a list of the cells.
2. Atomics in place of updates such as `out[i] += x`.
3. A check of the indices before each call, where that costs less than it may save.
4. Loops in place of the axes of the grid along which they may meet.

What comes out has independent programs, so no transformation or back end needs to know of this.
"""

import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from jaxext._compiler import pipeline
from jaxext._compiler.analysis import ownership, ragged
from jaxext._compiler.analysis.work import work
from jaxext._compiler.ir.nodes import Block, Buffer, ConstOp, KernelIR, LoadOp, ReshapeOp, ViewOp
from jaxext._compiler.ir.source import SlowPath, source_line
from jaxext._compiler.ir.types import is_inexact
from jaxext._compiler.ordering import dependence, races
from jaxext._compiler.ordering.atomic_updates import make_updates_atomic, only_accumulates
from jaxext._compiler.ordering.dynamic_grid import cycle_programs
from jaxext._compiler.ordering.footprint import Footprint, footprint
from jaxext._compiler.passes.dce import slice_outputs
from jaxext._compiler.passes.picked_cells import compute_picked_cells
from jaxext._compiler.passes.quotients import simplify_quotients
from jaxext._compiler.passes.serialize import Scratch, axes_in_order, serialize
from jaxext._compiler.passes.sparse_sums import add_sparse_sums
from jaxext.kernels.target import target_of

#: The instructions for a cell that take less time than to load it by an index.
_CHEAP_CELL = 8
#: For some buffers, a set of the grid's axes.
Axes = Mapping[Buffer, set[int]]

#: On `cpu`, a check must be this many times cheaper than the kernel, which must be worth threads.
_CPU_RATIO, _CPU_WORK = 4, 2**20
#: Elsewhere each turn of a loop costs launches, in which time this many cells could be checked.
_CELLS_PER_TURN, _FEWEST_TURNS = 2**14, 64
_GUESSED_LENGTH = 2**12


class IndexCheck(NamedTuple):
    """If the `evidence` shows that two programs may meet, `fallback` runs in place of the kernel.

    It is the cells that each touches, or a list of offsets between which each keeps.
    """

    evidence: Footprint | Buffer
    fallback: KernelIR


class Order(NamedTuple):
    kernel: KernelIR
    check: IndexCheck | None = None


def _without_scratch(kernel: KernelIR, scratch: Scratch) -> KernelIR:
    """The kernel with its scratch as more outputs, which passes keep and do not make anew.

    That also tells an analysis that the scratch may hold what an earlier program left there.
    """
    allocations, body = scratch.allocations, kernel.body
    return dataclasses.replace(
        kernel,
        outputs=(*kernel.outputs, *(op.buffer for op in allocations)),
        body=Block(body.params, [op for op in body.ops if op not in allocations]),
    )


def _with_body(kernel: KernelIR, scratch: Scratch, body: Block) -> KernelIR:
    """The kernel with a body that came from `_without_scratch`."""
    return dataclasses.replace(kernel, body=Block(body.params, [*scratch.allocations, *body.ops]))


def _listed_axes(kernel: KernelIR, buffer: Buffer, axes: set[int]) -> set[int] | None:
    """Those of the axes along which programs meet in a buffer, if its cells can be listed."""
    found = footprint(kernel, {buffer: [min(axes)]})
    ((_, touched, _, written),) = found.visitors
    written = written or touched
    if (cells := races.list_touches(found.kernel, {touched, written})) is None:
        return None
    return {a for a in axes if races.meet(kernel, cells[written], cells[touched], a)}


def _is_reproducible(found: Footprint) -> bool:
    """Whether a footprint is sure to be that of the kernel itself.

    It must not depend on what programs write, or on floats that another compilation could round
    in another way.
    """
    moves = ConstOp | LoadOp | ReshapeOp | ViewOp
    computed = (x for op in found.kernel.ops if not isinstance(op, moves) for x in op.results)
    reads_outputs = set(found.kernel.outputs) != set(found.tables)
    return not reads_outputs and not any(is_inexact(x.dtype) for x in computed)


class _Grid:
    """What is known of a kernel's grid. Inputs hold the `lengths` of the axes that are traced."""

    def __init__(self, kernel: KernelIR, scratch: Scratch, lengths: Mapping[int, Buffer]) -> None:
        self.scratch, self.lengths = scratch, lengths
        self.sizes = [_GUESSED_LENGTH if a in lengths else n for a, n in enumerate(kernel.grid)]

    def shared_axes(self, kernel: KernelIR, candidates: Axes) -> dict[Buffer, set[int]]:
        """Of the candidates, what the form of the indices does not rule out."""
        found = {
            buffer: dependence.dependent_axes(kernel, buffer, axes, self.lengths)
            for buffer, axes in candidates.items()
        }
        return {buffer: axes for buffer, axes in found.items() if axes}

    def is_worth_checking(self, kernel: KernelIR, found: Footprint, axes: Collection[int]) -> bool:
        cells = sum(table.size for table in found.tables)
        is_cpu = kernel.backend == "cpu" or (not kernel.backend and target_of().backend == "cpu")
        if not is_cpu:
            turns = math.prod(self.sizes[axis] for axis in axes)
            # On `triton` a loop would leave all but one of the GPU's processors idle.
            is_long = turns >= _FEWEST_TURNS or kernel.backend == "triton"
            return is_long and cells <= _CELLS_PER_TURN * turns
        programs = math.prod(self.sizes)
        cost = work(found.kernel.body) * programs + cells
        return work(kernel.body) * programs >= max(_CPU_RATIO * cost, _CPU_WORK)

    def finish(self, kernel: KernelIR, ordered: Collection[int] = ()) -> KernelIR:
        """Turn the sequential and the `ordered` axes into loops, and fix the size of the rest."""
        lengths, axes = self.lengths, {*self.scratch.axes, *ordered}
        # Once programs share a loop, it no longer shows which of them must keep order.
        if lengths or ordered:
            axes |= axes_in_order(kernel)
        kernel = serialize(kernel, axes, self._lasting(kernel, axes), lengths)
        parallel = [axis for axis in range(len(self.sizes)) if axis not in axes]
        cycled = {k: lengths[axis] for k, axis in enumerate(parallel) if axis in lengths}
        kernel = pipeline.SIMPLIFY(cycle_programs(kernel, cycled))
        kernel = compute_picked_cells(add_sparse_sums(kernel), _CHEAP_CELL)
        return slice_outputs(kernel, kernel.outputs)

    def finish_footprint(self, found: Footprint) -> Footprint:
        """Tables can be filled in any order, so even the sequential axes stay in the grid."""
        inputs = dict.fromkeys([*found.kernel.inputs, *self.lengths.values()])
        kernel = cycle_programs(found.kernel.with_signature(inputs, found.tables), self.lengths)
        return found._replace(kernel=slice_outputs(pipeline.SIMPLIFY(kernel), found.tables))

    def _lasting(self, kernel: KernelIR, axes: Collection[int]) -> Scratch:
        """The scratch that must outlive a program, if these axes become loops."""
        allocations = self.scratch.allocations
        if copied := self.scratch.copied_along(axes):
            allocations = [
                op
                for op in allocations
                if kernel.uses[op.buffer] and not ownership.is_overwritten(kernel, op.buffer)
            ]
        if allocations and (traced := [axis for axis in copied if axis in self.lengths]):
            raise ValueError(
                f"{kernel.name}: programs may depend on each other along the grid axis "
                f"{traced[0]}, whose size is traced, and each would have to keep its own "
                f"`{allocations[0].buffer.name}` while the sequential axis before it runs. Put the "
                "traced axis first, give it a fixed size, or promise `independent=True`."
            )
        return self.scratch._replace(allocations=allocations)


def _explained(kernel: KernelIR, shared: Axes, outcome: str) -> KernelIR:
    """The kernel, with what `explain` says of each buffer that its programs may share."""
    advice = (
        "Accumulate with `+=` or an atomic, or give each program its own cells. If no two programs "
        "share a cell, use `jx.kernel(independent=True)`."
    )
    paths = []
    for buffer, axes in shared.items():
        ops = [op for op, _ in kernel.uses[buffer]]
        load = next((op for op in ops if isinstance(op, LoadOp)), None)
        what, verb = ("a load from", "read") if load else ("a store to", "overwrite")
        reason = (
            f"a program may {verb} a cell that another writes along the grid axes {sorted(axes)}, "
            f"so {outcome}"
        )
        line = source_line((load or ops[0]).source)
        paths.append(SlowPath(f"{what} `{buffer.name}`", line, reason, advice))
    return dataclasses.replace(kernel, slow_paths=tuple(paths))


def _is_harmless(kernel: KernelIR, scratch: Scratch, buffer: Buffer, axes: set[int]) -> bool:
    """Whether the kernel's back end may run programs at once, though they share a buffer."""
    if kernel.backend == "debug":  # It reports even a race that does no harm.
        return False
    if dependence.stores_one_constant(kernel, buffer):
        return True
    is_claimed = axes <= dependence.claimed_axes(kernel, buffer)
    if kernel.backend == "triton":  # A lock or a counter is written for any order.
        return is_claimed or dependence.is_locked(kernel, buffer)
    # `cpu` and the derivatives already keep the grid's order where an atomic's old values are used,
    # and a single scatter on `xla` does too. Sequential axes would change the order that they keep.
    return is_claimed and not scratch.axes and dependence.stores_in_one_step(kernel, buffer)


def _offsets(kernel: KernelIR, shared: Axes) -> Buffer | None:
    """The list that keeps programs apart if it rises, where they have enough work for threads."""
    runs = [(ragged.runs(kernel, buffer), axes) for buffer, axes in shared.items()]
    lists = {run.offsets if run and axes <= run.axes else None for run, axes in runs}
    is_long = kernel.programs >= _FEWEST_TURNS
    return lists.pop() if len(lists) == 1 and is_long else None


def choose_order(
    kernel: KernelIR,
    scratch: Scratch,
    lengths: Mapping[int, Buffer],
    owned: Axes,
    independent: bool,
) -> Order:
    """Finish an imported kernel.

    Args:
        scratch: Its axes run in order in any case.
        lengths: For each axis whose size is traced, the input that holds it.
        owned: The axes along which programs are already known not to share a buffer's cells.
        independent: The author's promise that they share none.
    """
    grid = _Grid(kernel, scratch, lengths)
    free = set(range(len(kernel.grid))) - set(scratch.axes)
    shared = grid.shared_axes(kernel, {b: free - owned.get(b, set()) for b in kernel.outputs})
    # `debug` checks a promise against the accesses as they were written.
    if not shared or not kernel.programs or (independent and kernel.backend == "debug"):
        return Order(grid.finish(kernel))

    bare = slice_outputs(simplify_quotients(_without_scratch(kernel, scratch)), kernel.outputs)
    shared = grid.shared_axes(bare, shared)
    sums = [buffer for buffer in shared if only_accumulates(bare, buffer)]
    shared = {
        buffer: axes
        for buffer, axes in shared.items()
        if (buffer in sums or not independent) and not _is_harmless(bare, scratch, buffer, axes)
    }
    listed = {buffer: _listed_axes(bare, buffer, axes) for buffer, axes in shared.items()}
    shared |= {buffer: axes for buffer, axes in listed.items() if axes is not None}
    if sums := [buffer for buffer in sums if shared.get(buffer)]:
        bare = make_updates_atomic(bare, sums)
        kernel = _with_body(kernel, scratch, bare.body)
    if not (shared := {b: axes for b, axes in shared.items() if axes and b not in sums}):
        return Order(grid.finish(kernel))

    kernel, axes = _with_body(kernel, scratch, bare.body), set().union(*shared.values())
    in_order = grid.finish(_explained(kernel, shared, "they run in order"), axes)
    if kernel.backend == "debug" or axes & axes_in_order(kernel):
        return Order(in_order)
    if (evidence := None if lengths else _offsets(bare, shared)) is None:
        found = footprint(bare, shared)
        is_certain = not found.kernel.inputs and any(listed[buffer] for buffer in shared)
        is_checked = _is_reproducible(found) and grid.is_worth_checking(kernel, found, axes)
        if is_certain or not is_checked:
            return Order(in_order)
        evidence = grid.finish_footprint(found)
    outcome = "each call checks the indices, and runs them in order if two do meet"
    fallback = dataclasses.replace(in_order, name=f"{kernel.name}_in_order", slow_paths=())
    return Order(grid.finish(_explained(kernel, shared, outcome)), IndexCheck(evidence, fallback))
