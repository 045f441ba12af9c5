"""Find the tiles that are put together from parts, as by `concatenate`, `roll` or `pad`."""

from jaxext._compiler.analysis.updates import final_loads
from jaxext._compiler.analysis.work import vector_axis
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.nodes import Buffer, KernelIR, Op
from jaxext.primitives._access import unit

#: A smaller tile is built in registers. One outside a loop must be large enough to leave the cache.
_LEAST, _LEAST_ONCE = 256, 2**14
#: With more parts, the masks cost more than a copy.
_MOST_PARTS = 3
#: The source may hold so many fields, such as the components of a velocity, if each is so large.
_MOST_FIELDS, _LEAST_FIELD = 32, 2**10


def _is_box(op: Op) -> bool:
    if not isinstance(op, nodes.StoreOp) or op.place.operands:
        return False
    shape, dims = op.place.access.shape, op.place.access.dims
    runs = [unit(len(shape), a, int(n > 1)) for a, n in enumerate(shape)]
    return [dim.strides for dim in dims] == runs


def boxes(
    kernel: KernelIR, buffer: Buffer, writes: list[nodes.Use] | None = None
) -> list[nodes.StoreOp]:
    """Some uses of a buffer, or all but its last, if each fills a box at a fixed place."""
    writes = kernel.uses[buffer][:-1] if writes is None else writes
    if not all(_is_box(op) and len(parents) == buffer.level for op, parents in writes):
        return []
    return [op for op, _ in writes if isinstance(op, nodes.StoreOp)]


def _shifted_parts(kernel: KernelIR, buffer: Buffer) -> list[nodes.StoreOp]:
    """Those `boxes`, if each takes a number or a part of one tile."""
    stores = boxes(kernel, buffer)
    views = [op.x.as_view() for op in stores]
    tiles = {x for x, _ in views if x.shape}
    if len(tiles) != 1 or len(stores) > _MOST_PARTS:
        return []
    (tile,) = tiles
    own, theirs = vector_axis(buffer.shape), vector_axis(tile.shape)
    # A view that turns its vectors would be gathered.
    is_turned = any(
        x.strides[own] for _, view in views for d, x in enumerate(view.dims) if d != theirs
    )
    fields = _MOST_FIELDS if buffer.size >= _LEAST_FIELD else 2
    return (
        stores if not is_turned and buffer.size < 2 * tile.size <= 2 * fields * buffer.size else []
    )


def shifted_tiles(kernel: KernelIR) -> dict[Buffer, list[nodes.StoreOp]]:
    """The rolled and padded tiles that are best read from their sources, with their `boxes`."""
    built = final_loads(kernel).values()
    large = (b for b in built if b.size >= (_LEAST if b.level else _LEAST_ONCE))
    return {buffer: parts for buffer in large if (parts := _shifted_parts(kernel, buffer))}
