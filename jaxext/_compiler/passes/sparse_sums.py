"""Add a few cells straight to their target, where a program writes `out[...] += segment_sum(...)`.

As written, each program clears a tile as large as the target, and then adds all of it.
"""

import jax.numpy as jnp
from jaxtyping import Array

from jaxext._compiler.frontend.expansions import scattered_cells
from jaxext._compiler.frontend.importer import apply
from jaxext._compiler.frontend.reader import specialize
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import AtomicOp, KernelIR, PrimitiveOp, Value
from jaxext._compiler.ir.primitive import BoundPrimitive
from jaxext._compiler.ir.rewrite import Rewriter, replace_ops
from jaxext._compiler.ir.types import is_narrow
from jaxext._compiler.ir.values import is_zeros
from jaxext._compiler.passes.picked_cells import Picker, is_moving_block, is_sparse


def _source(x: Value) -> Value:
    return x.op.x if isinstance(x.op, nodes.ReshapeOp) else x


def _scatters(op: AtomicOp) -> list[PrimitiveOp]:
    """Those that make all that it adds, if their updates are few.

    Narrow floats keep their tile, as each addition to a large total would lose more.
    """
    is_plain_sum = op.fn == "add" and not op.results and not is_narrow(op.x.dtype)
    if not is_plain_sum or is_moving_block(op.place) or op.place.buffer.size >= 2**31:
        return []
    found, x = list[PrimitiveOp](), _source(op.x)
    while isinstance(x.op, PrimitiveOp) and x.op.fn.name == "scatter-add":
        found.insert(0, x.op)
        x = _source(x.op.args[0])
    is_few = is_sparse(x, sum(y.args[2].size for y in found))
    return found if is_zeros(x) and is_few and all(y.args[2].size for y in found) else []


def _cells(fn: BoundPrimitive, *args: Array) -> list[Array]:
    at, mask = scattered_cells(*args, **fn.params)
    return [*at, jnp.bool_(True) if mask is None else mask]


def _add_directly(rewriter: Rewriter, op: AtomicOp) -> Values:
    b = rewriter.b
    for scatter in _scatters(op):
        x, table, updates = rewriter.values(scatter.args)
        *at, mask = apply(b, specialize(_cells, scatter.fn), b.zeros(x), table, updates)
        picker = Picker(rewriter, updates.shape)
        cells = picker.place(op.place, picker.reshaped(at, x.shape, op.x.shape))
        b.accumulate("add", b.masked(cells, mask), updates)
    return ()


@compiler_pass
def add_sparse_sums(kernel: KernelIR) -> KernelIR:
    return replace_ops(kernel, filter(_scatters, kernel.find(AtomicOp)), _add_directly)
