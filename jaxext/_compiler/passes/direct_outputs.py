"""Write straight to an output what would be collected in a local buffer and then copied there."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from jaxext._compiler.analysis import ownership
from jaxext._compiler.analysis.lanes import STAGED_BYTES, crowding, is_block, run_axis
from jaxext._compiler.analysis.updates import final_loads
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import Buffer, KernelIR, Op, Place, Value
from jaxext._compiler.ir.rewrite import Rewriter
from jaxext._compiler.ir.types import Shape
from jaxext._compiler.machine import GENERIC
from jaxext.primitives._access import Access, Dim


class _Copy(NamedTuple):
    """For each dimension of the output, `dims` has the local buffer's that fills it, if any."""

    store: nodes.StoreOp
    dims: list[int | None]


def _axes(access: Access, sizes: Shape) -> Iterator[int | None]:
    """For each dimension, the axis of the lanes that runs over all of it in order, if one does."""
    for dim, size in zip(access.dims, sizes, strict=True):
        moving = [a for a, stride in enumerate(dim.strides) if stride]
        is_plain = len(moving) == 1 and not dim.dynamic and not dim.offset and 1 in dim.strides
        yield moving[0] if is_plain and access.shape[moving[0]] == size else None


def _matched(place: Place, local: Buffer, view: Access) -> list[int | None] | None:
    sources = {a: d for d, a in enumerate(_axes(view, local.shape)) if a is not None}
    dims = [None if a is None else sources.get(a) for a in _axes(place.access, place.buffer.shape)]
    if any(d is None and any(x.strides) for x, d in zip(place.access.dims, dims, strict=True)):
        return None
    filled = sorted(d for d in dims if d is not None)
    return dims if filled == [d for d, n in enumerate(local.shape) if n > 1] else None


def _is_staged(kernel: KernelIR, local: Buffer, store: nodes.StoreOp) -> bool:
    """Whether a buffer is better filled a cell at a time in cache, and then moved in long runs."""
    sizes = [op.place.access.size for op, _ in kernel.uses[local] if isinstance(op, nodes.WriteOp)]
    is_piecemeal = min(sizes) < 8 and 2 * max(sizes) < local.size
    is_small = kernel.programs > 1 and local.nbytes <= STAGED_BYTES
    if kernel.backend == "triton" or not is_block(store.place):
        return is_piecemeal and is_small and run_axis(store.place) is not None
    # Written directly, the cells of neighbouring programs would evict each other from the cache.
    is_crowded = kernel.programs >= 4 * GENERIC.lanes and crowding(local.nbytes) > 1
    return is_piecemeal and (is_small or is_crowded)


def _sole_stores(kernel: KernelIR) -> Iterator[nodes.StoreOp]:
    """The stores that are all that happens to an output, or to one part of its complex numbers."""
    for output in kernel.outputs:
        uses = kernel.uses[output]
        stores = [op for op, parents in uses if isinstance(op, nodes.StoreOp) and not parents]
        is_pair = len(uses) == 2 and ownership.apart(uses[0].op.place, uses[1].op.place)
        if len(stores) == len(uses) and (len(uses) == 1 or is_pair) and output not in kernel.inputs:
            yield from (op for op in stores if not op.place.mask and op.place.is_inside)


def _copies(kernel: KernelIR) -> dict[Buffer, _Copy]:
    loads, found = final_loads(kernel), {}
    for store in _sole_stores(kernel):
        output = store.place.buffer
        x, view = store.x.as_view()
        local = loads.get(x)
        if not local or local in found or kernel.readers[x] > 1 or kernel.readers[store.x] > 1:
            continue
        # Across a vector of programs, a buffer of their own is faster to read back.
        reads = sum(bool(use.op.results) for use in kernel.uses[local])
        is_alone = kernel.programs == len(kernel.uses[output]) == 1
        is_own = ownership.is_owned(kernel, output) and (reads == 1 or is_alone)
        by_ids = all(index in kernel.body.params for index in store.place.indices)
        is_written = any(isinstance(use.op, nodes.WriteOp) for use in kernel.uses[local])
        dims = _matched(store.place, local, view)
        if is_own and by_ids and is_written and dims and not _is_staged(kernel, local, store):
            found[local] = _Copy(store, dims)
    return found


class _Direct(Rewriter):
    def __init__(self, kernel: KernelIR, copies: dict[Buffer, _Copy]) -> None:
        super().__init__(kernel)
        self.copies = copies
        self.dropped = {copy.store for copy in copies.values()}

    def visit(self, op: Op) -> Values:
        # An output starts as zeros, as a local buffer may have to.
        if op in self.dropped or (isinstance(op, nodes.AllocOp) and op.buffer in self.copies):
            return ()
        return super().visit(op)

    def place(self, old: Place, buffer: Buffer | None = None) -> Place:
        if old.buffer not in self.copies:
            return super().place(old, buffer)
        b, (store, sources) = self.b, self.copies[old.buffer]
        inner, outer = super().place(old), super().place(store.place)
        own, theirs = inner.access.spread(inner.indices), outer.access.spread(outer.indices)
        still = (0,) * len(old.access.shape)
        dims: list[Dim] = []
        indices: list[Value | None] = []
        for e, d in enumerate(sources):
            fixed = dataclasses.replace(outer.access.dims[e], strides=still)
            dims.append(fixed if d is None else inner.access.dims[d])
            indices.append(theirs[e] if d is None else own[d])
        access = Access(old.access.shape, tuple(dims))
        return b.place(outer.buffer, access, [*filter(None, indices)], inner.mask)


def _keeps_to_units(kernel: KernelIR, buffer: Buffer) -> bool:
    """Whether no access can miss a dimension of length 1, which the output may not have."""
    return all(
        n > 1 or dim.inside(op.place.access.shape, n)
        for op, _ in kernel.uses[buffer]
        for dim, n in zip(op.place.access.dims, buffer.shape, strict=True)
    )


@compiler_pass
def write_outputs_directly(kernel: KernelIR) -> KernelIR:
    copies = {b: copy for b, copy in _copies(kernel).items() if _keeps_to_units(kernel, b)}
    return _Direct(kernel, copies).run() if copies else kernel
