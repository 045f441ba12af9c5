"""Turn axes of the grid into loops, so that their programs run in order."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from jaxext._compiler.analysis import ownership
from jaxext._compiler.analysis.liveness import waits
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import AllocOp, Block, Buffer, KernelIR, Place, Value, loops_among
from jaxext._compiler.ir.rewrite import Rewriter
from jaxext.primitives._access import Access, Dim


class Scratch(NamedTuple):
    """Allocations at the top of the body, which live on from program to program along `axes`."""

    allocations: Sequence[AllocOp] = ()
    axes: Collection[int] = ()

    def copied_along(self, axes: Collection[int]) -> list[int]:
        """If these axes become loops, those along which several copies are in use at once."""
        return [a for a in sorted(axes) if a not in self.axes and a > min(self.axes, default=a)]


class _Serialize(Rewriter):
    def __init__(
        self, kernel: KernelIR, axes: Iterable[int], scratch: Scratch, lengths: Mapping[int, Buffer]
    ) -> None:
        super().__init__(kernel)
        self.axes, self.scratch, self.lengths = sorted(axes), scratch, lengths
        self.copied = scratch.copied_along(self.axes)
        self.stacked = {op.buffer for op in scratch.allocations} if self.copied else set()

    def program(self, ids: Values) -> None:
        shared = self.scratch.allocations if self.scratch.axes else ()
        body = self.kernel.body
        body = Block(body.params, [op for op in body.ops if op not in shared])

        def nest(ids: list[Value], axes: list[int]) -> Values:
            if not axes:
                return self.block(body, ids)
            at = axes[0]
            if at == min(self.scratch.axes, default=None):
                self._allocate()
            length = self.lengths.get(at)
            count = self.b.load(self.b.whole(length)) if length else self.kernel.grid[at]
            return self.b.loop(count, (), lambda i, _: nest([*ids[:at], i, *ids[at:]], axes[1:]))

        nest(list(ids), self.axes)

    def _allocate(self) -> None:
        copies = [self.kernel.grid[axis] for axis in self.copied]
        for op in self.scratch.allocations:
            old, self.b.source = op.buffer, op.source
            self.buffers[old] = self.b.alloc(old.name, (*copies, *old.shape), old.dtype, op.zeroed)

    def place(self, old: Place, buffer: Buffer | None = None) -> Place:
        if old.buffer not in self.stacked:
            return super().place(old, buffer)
        ids = [self.kernel.body.params[axis] for axis in self.copied]
        points = (Dim(0, (0,) * len(old.access.shape), dynamic=True),) * len(ids)
        access = Access(old.access.shape, points + old.access.dims)
        return super().place(Place(old.buffer, access, (*ids, *old.indices), old.mask), buffer)


@compiler_pass
def serialize(
    kernel: KernelIR,
    axes: Collection[int],
    scratch: Scratch | None = None,
    lengths: Mapping[int, Buffer] | None = None,
) -> KernelIR:
    """The loops nest in the order of the axes. Inputs may hold their `lengths`."""
    grid = [n for axis, n in enumerate(kernel.grid) if axis not in axes]
    if not axes:
        return kernel
    return _Serialize(kernel, axes, scratch or Scratch(), lengths or {}).run(grid)


def axes_in_order(kernel: KernelIR) -> set[int]:
    """The axes along which the order of programs can show."""
    if kernel.prints or waits(kernel):
        return set(range(len(kernel.grid)))
    return ownership.ordered_axes(kernel)


@compiler_pass
def serialize_ordered(kernel: KernelIR) -> KernelIR:
    """Afterwards programs own their cells or only accumulate, so threads need no atomics."""
    return serialize(kernel, axes_in_order(kernel))


@compiler_pass
def serialize_interleaved(kernel: KernelIR) -> KernelIR:
    """Run in order where lock-step would not give the results of the serial order.

    One atomic on a buffer meets the programs in their order. Several would interleave them.
    """
    uses = kernel.uses
    revisited = [
        x for x in kernel.outputs if len(uses[x]) > 1 or any(loops_among(p) for _, p in uses[x])
    ]
    interleaves = kernel.prints or waits(kernel) or ownership.ordered_axes(kernel, revisited)
    return serialize(kernel, axes_in_order(kernel)) if interleaves else kernel
