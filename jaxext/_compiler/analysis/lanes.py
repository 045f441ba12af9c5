"""How memory and sums look when neighbouring programs run as the lanes of a vector."""

import math
from typing import NamedTuple

from jaxext._compiler.analysis import ownership
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.nodes import KernelIR, Node, Op, Place, Value

#: A program's part of an argument that is no larger may go through a copy, which stays in cache.
STAGED_BYTES = 2**14
#: The limit on one tile of a group of programs.
GROUP_BYTES = 2**20
_PRODUCT_WIDTHS = 64, 32
#: A product with a shorter side would take longer to transpose its factors than to multiply them.
_POOLED_SIDE = 16
#: Fewer cells are not worth a copy that makes one run of them, and more take too much room.
_BLOCK_CELLS = range(2**7, 2**15 + 1)


class Lanes(NamedTuple):
    """`width` programs along an axis of the grid run together, and differ in what is `varying`."""

    axis: int
    width: int
    varying: set[Node]


def product_width(tile: int, programs: int, cores: int) -> int:
    """The lanes for products with a matrix that they share, if each has a `tile` of so many bytes.

    A group loads each weight once, and adds to its gradient once.
    """
    fitting = (n for n in _PRODUCT_WIDTHS if tile * n <= GROUP_BYTES // 2 and programs >= cores * n)
    return next(fitting, 0)


def lane_axes(kernel: KernelIR) -> list[int]:
    """The axes of a grid whose programs can become lanes. A pool goes along the last."""
    axes = [a for a, n in enumerate(kernel.grid) if 1 < n < 2**31 - 256]
    return [a for a in axes if a == len(kernel.grid) - 1 or not kernel.find(nodes.PoolOp)]


def crowding(stride_bytes: int) -> int:
    """How many times as long it takes to visit rows that fall in a few sets of each cache."""
    return 1 if stride_bytes % 2048 else 4


def cell_stride(place: Place, id_: Value) -> int:
    """How far a place moves in memory when a program id grows by one, as far as that is affine."""
    shape, total = place.buffer.shape, 0
    for d, affine in enumerate(ownership.affines(place)):
        total += dict(affine.symbols if affine else ()).get(id_, 0) * math.prod(shape[d + 1 :])
    return total


def run_axis(place: Place) -> int | None:
    """The axis of the lanes along which a place is a run of memory, long enough to transpose."""
    dims = [dim for dim, n in zip(place.access.dims, place.buffer.shape, strict=True) if n > 1]
    if not dims or 1 not in dims[-1].strides:
        return None
    axis = dims[-1].strides.index(1)
    is_run = not any(x.shape and x.shape[axis] > 1 for x in place.indices)
    return axis if is_run and place.access.shape[axis] >= 8 else None


def is_block(place: Place) -> bool:
    """Whether it is many short rows that lie end to end, as a scan's stack of small states does."""
    access, sizes = place.access, place.buffer.shape
    if place.mask or not place.is_inside or any(x.shape for x in place.indices):
        return False
    axes = [a for a, n in enumerate(access.shape) if n > 1]
    dims = [(dim, n) for dim, n in zip(access.dims, sizes, strict=True) if n > 1][-len(axes) :]
    if len(axes) < 2 or len(dims) < len(axes) or access.size not in _BLOCK_CELLS:
        return False
    return access.shape[axes[-1]] < 8 and all(
        access.shape[a] == n and dim.strides[a] == 1 and not dim.dynamic
        for a, (dim, n) in zip(axes, dims, strict=True)
    )


def lies_together(place: Place) -> bool:
    """Whether each program's part of it can move whole, and be transposed in registers."""
    return run_axis(place) is not None or is_block(place)


def lane_stride(place: Place, id_: Value, varying: set[Node]) -> int | None:
    """The distance between the cells of neighbouring programs, if it is fixed."""
    spread = place.access.spread(place.indices)
    for index, affine in zip(spread, ownership.affines(place), strict=True):
        if index in varying:
            if not affine or any(x in varying and x is not id_ for x, _ in affine.symbols):
                return None
    return cell_stride(place, id_) if place.buffer not in varying else 1


def pooled_product(op: Op) -> nodes.DotOp | None:
    """The product that it sums over the programs, if that becomes one product with more terms."""
    if not isinstance(op, nodes.PoolOp) or op.fn != "add":
        return None
    is_renamed = isinstance(view := op.x.op, nodes.ViewOp) and view.x.size == op.x.size
    if not isinstance(product := (op.x.as_view()[0] if is_renamed else op.x).op, nodes.DotOp):
        return None
    is_outer = product.a.shape[-1] == 1 and not is_renamed
    return product if is_outer or min(product.result.shape[-2:]) >= _POOLED_SIDE else None
