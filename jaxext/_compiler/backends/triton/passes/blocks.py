"""Give each block of a GPU's threads a vector of programs, where one has too little for them."""

from jaxext._compiler.analysis.lanes import Lanes, lane_axes, lane_stride
from jaxext._compiler.analysis.uniformity import varying_sets
from jaxext._compiler.backends.triton.passes.shapes import pad, padded_size
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import HintOp, KernelIR, LoadOp, StoreOp
from jaxext._compiler.passes.serialize import axes_in_order
from jaxext._compiler.passes.vectorize import vectorize

#: A program with a tile this large keeps its warps busy alone.
_FULL_TILE = 128
#: The elements of a block's largest tile, the most and the fewest lanes, and the fewest blocks.
_BLOCK_TILE, _MOST_LANES, _WARP, _BLOCKS = 2048, 256, 32, 264


def _is_tuned(kernel: KernelIR) -> bool:
    """Whether the user has written for Triton's own blocks."""
    has_hints = any(op.hints for op in kernel.ops if isinstance(op, LoadOp | StoreOp))
    return bool(kernel.options) or has_hints or any(isinstance(op, HintOp) for op in kernel.ops)


def gpu_lanes(kernel: KernelIR) -> Lanes | None:
    """The axis along which neighbouring threads touch neighbouring cells most often."""
    axes = lane_axes(kernel)
    tile = max((padded_size(x.shape) for op in kernel.ops for x in op.results), default=1)
    if not axes or tile >= _FULL_TILE or _is_tuned(kernel) or axes_in_order(kernel):
        return None
    sets = varying_sets(kernel)
    places = [op.place for buffer in kernel.arguments for op, _ in kernel.uses[buffer]]

    def merit(axis: int) -> tuple[int, int, int]:
        strides = (lane_stride(place, kernel.body.params[axis], sets[axis]) for place in places)
        cost = sum(_WARP if s is None else min(abs(s), _WARP) for s in strides)
        return min(kernel.grid[axis], _WARP), -cost, axis

    axis = max(axes, key=merit)
    width = min(_BLOCK_TILE // tile, _MOST_LANES, pad(kernel.grid[axis]))
    while width > _WARP and kernel.programs < _BLOCKS * width:
        width //= 2
    return Lanes(axis, width, sets[axis])


@compiler_pass
def gather_programs(kernel: KernelIR) -> KernelIR:
    lanes = gpu_lanes(kernel)
    return vectorize(kernel, lanes) if lanes else kernel
