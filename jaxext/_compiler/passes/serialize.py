"""Turn axes of the grid into loops, so that their programs run in order."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from jaxext._compiler.analysis import ownership
from jaxext._compiler.analysis.liveness import waits
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import Block, Buffer, KernelIR, Op, Value, loops_among
from jaxext._compiler.ir.rewrite import Rewriter


class _Serialize(Rewriter):
    def __init__(
        self,
        kernel: KernelIR,
        axes: Iterable[int],
        shared: Sequence[Op],
        lengths: Mapping[int, Buffer],
    ) -> None:
        super().__init__(kernel)
        self.axes, self.shared, self.lengths = sorted(axes), shared, lengths

    def program(self, ids: Values) -> None:
        self.ops(self.shared)
        body = self.kernel.body
        body = Block(body.params, [op for op in body.ops if op not in self.shared])

        def nest(ids: list[Value], axes: list[int]) -> Values:
            if not axes:
                return self.block(body, ids)
            at = axes[0]
            inner = lambda i, _: nest([*ids[:at], i, *ids[at:]], axes[1:])
            length = self.lengths.get(at)
            count = self.b.load(self.b.whole(length)) if length else self.kernel.grid[at]
            return self.b.loop(count, (), inner)

        nest(list(ids), self.axes)


@compiler_pass
def serialize(
    kernel: KernelIR,
    axes: Collection[int],
    shared: Sequence[Op] = (),
    lengths: Mapping[int, Buffer] | None = None,
) -> KernelIR:
    """The `shared` allocations live on along the new loops. Inputs may hold their `lengths`."""
    grid = [n for axis, n in enumerate(kernel.grid) if axis not in axes]
    return _Serialize(kernel, axes, shared, lengths or {}).run(grid) if axes else kernel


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
    visits = lambda buffer: sum(2 if loops_among(p) else 1 for _, p in kernel.uses[buffer])
    revisited = [buffer for buffer in kernel.outputs if visits(buffer) > 1]
    interleaves = kernel.prints or waits(kernel) or ownership.ordered_axes(kernel, revisited)
    return serialize(kernel, axes_in_order(kernel)) if interleaves else kernel
