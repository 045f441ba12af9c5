"""Put a small tile together in registers, where `concatenate`, `roll` or `pad` would use a buffer.

A vector that is loaded just after its parts were stored has to wait until they reach the cache.
"""

import functools

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxext._compat import core, mlir
from jaxext._compiler.analysis import ownership
from jaxext._compiler.analysis.updates import final_loads
from jaxext._compiler.analysis.work import LONG_ROW, SMALL_CELLS, is_small_tile
from jaxext._compiler.frontend.importer import apply
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import Buffer, KernelIR
from jaxext._compiler.ir.rewrite import Rewriter, replace_ops
from jaxext._compiler.ir.types import Shape

#: A tile of some `shape`. Its `cells` count through those of all the operands, end to end.
join_p = core.Primitive("join")
join_p.def_abstract_eval(lambda *xs, cells, shape: core.ShapedArray(shape, xs[0].dtype))


@join_p.def_impl
def _join(*xs: Array, cells: tuple[int, ...], shape: Shape) -> Array:
    return jnp.concatenate([jnp.ravel(x) for x in xs])[np.array(cells)].reshape(shape)


mlir.register_lowering(join_p, mlir.lower_fun(_join, multiple_results=False))


def _is_joined(kernel: KernelIR, buffer: Buffer) -> bool:
    """Whether it is filled at fixed places and then loaded once, with parts that split vectors."""
    *writes, _ = kernel.uses[buffer]
    for op, parents in writes:
        if not isinstance(op, nodes.StoreOp) or len(parents) != buffer.level:
            return False
        if op.place.operands or not op.place.is_inside or not ownership.lanes_differ(op.place):
            return False
    ends = [n for op, _ in writes for n in (op.place.access.size, op.place.access.dims[-1].offset)]
    is_split = buffer.shape[-1] >= LONG_ROW and any(n % LONG_ROW for n in ends)
    return is_split or is_small_tile(buffer.shape)


def _rewrite(rewriter: Rewriter, op: nodes.MemoryOp) -> Values:
    """The stores are dropped, and the load takes their values."""
    if not op.results:
        return ()
    b, buffer = rewriter.b, op.place.buffer
    parts, cells, count = [b.const(0, buffer.dtype)], np.zeros(buffer.shape, int), 1
    for store, _ in rewriter.kernel.uses[buffer][:-1]:
        access = store.place.access
        lanes = np.indices(access.shape).reshape(len(access.shape), access.size)
        at = tuple(dim.offset + np.array(dim.strides, int) @ lanes for dim in access.dims)
        cells[at] = range(count, count := count + access.size)
        parts.append(rewriter.env[store.args[0]])
    join = functools.partial(join_p.bind, cells=tuple(cells.ravel().tolist()), shape=buffer.shape)
    return apply(b, join, *parts)


@compiler_pass
def join_small_tiles(kernel: KernelIR) -> KernelIR:
    small = (b for b in dict.fromkeys(final_loads(kernel).values()) if 1 < b.size <= SMALL_CELLS)
    uses = (op for buffer in small if _is_joined(kernel, buffer) for op, _ in kernel.uses[buffer])
    return replace_ops(kernel, uses, _rewrite)
