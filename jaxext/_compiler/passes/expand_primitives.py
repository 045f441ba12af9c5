"""Write the primitives that have no operation in the IR with those that do."""

import functools

from jaxext._compiler.analysis.work import transform_axis
from jaxext._compiler.frontend import borrowed
from jaxext._compiler.frontend.expansions import EXPANSIONS, expand
from jaxext._compiler.frontend.fourier import butterflies_p
from jaxext._compiler.frontend.importer import apply
from jaxext._compiler.frontend.reader import specialize
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.evaluate import ELEMENTWISE
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import KernelIR, PrimitiveOp
from jaxext._compiler.ir.rewrite import Rewriter, replace_ops
from jaxext._compiler.ir.source import Unsupported
from jaxext._compiler.passes import complexes
from jaxext._compiler.passes.inline import inline

_DIRECT = """
    broadcast_in_dim cond convert_element_type custom_jvp_call custom_vjp_call dot_general
    dynamic_slice fma iota random_bits random_fold_in random_seed random_split reduce_and reduce_max
    reduce_min reduce_or reduce_prod reduce_sum reduce_xor reshape rev scan select_n slice squeeze
    transpose while
"""
#: The JAX primitives that need no expansion.
DIRECT = {*ELEMENTWISE, *complexes.PRIMITIVES, *_DIRECT.split()}
#: The JAX primitives that the compiled back ends take.
SUPPORTED = sorted({*DIRECT, *EXPANSIONS, *borrowed.NAMES} - {butterflies_p.name})


def _expand(in_place: bool, rewriter: Rewriter, op: PrimitiveOp) -> Values:
    b, args = rewriter.b, rewriter.values(op.args)
    if not any(x.size for x in op.results):
        return [b.zeros(x) for x in op.results]
    try:
        found = apply(b, specialize(expand, op.fn, op.results[0].type, in_place), *args)
    except NotImplementedError as error:
        why = f" ({error})" if str(error) else ""
        raise Unsupported(f"`{op.fn}`{why}", op.source) from None
    return [b.broadcast(x, like.shape) for x, like in zip(found, op.results, strict=True)]


def _stays(op: PrimitiveOp, in_place: bool) -> bool:
    is_native = op.fn.is_library_call or (in_place and transform_axis(op) is not None)
    return op.fn.name in complexes.PRIMITIVES or is_native


@compiler_pass
def expand_primitives(kernel: KernelIR, in_place: bool = True) -> KernelIR:
    """Only calls of LAPACK, butterflies and the primitives that take complex numbers apart remain.

    What cannot be expanded raises `Unsupported`. Without `in_place`, an update of a row would copy
    its tile, so butterflies go too.
    """
    kernel = inline(kernel)
    while left := [op for op in kernel.find(PrimitiveOp) if not _stays(op, in_place)]:
        kernel = inline(replace_ops(kernel, left, functools.partial(_expand, in_place)))
    return kernel
