"""Replace calls by their bodies: those of the IR's functions, or of JAX's that have own rules."""

from collections.abc import Collection

from jaxext._compiler.frontend.importer import Importer
from jaxext._compiler.frontend.reader import as_values
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import CallOp, KernelIR, PrimitiveOp
from jaxext._compiler.ir.rewrite import Rewriter, replace_ops


def _has_body(op: PrimitiveOp) -> bool:
    return "call_jaxpr" in op.fn.params or op.fn.name == "call_hi_primitive" or op.fn.is_marker


def _import_body(rewriter: Rewriter, op: PrimitiveOp) -> Values:
    importer, args = Importer(rewriter.b), rewriter.values(op.args)
    if "call_jaxpr" in op.fn.params:
        return as_values(importer.run(op.fn.params["call_jaxpr"], args))
    return importer.apply(op.fn.implement if op.fn.is_marker else op.fn.expand, *args)


@compiler_pass
def inline(kernel: KernelIR) -> KernelIR:
    while calls := list(filter(_has_body, kernel.find(PrimitiveOp))):
        kernel = replace_ops(kernel, calls, _import_body)
    return kernel


@compiler_pass
def inline_functions(kernel: KernelIR, chosen: Collection[KernelIR] | None = None) -> KernelIR:
    """Inline the calls of some functions, or of all. A function that stays keeps its own calls."""
    functions = set(kernel.functions if chosen is None else chosen)
    calls = (op for part in (kernel, *functions) for op in part.find(CallOp))
    calls = (op for op in calls if op.function in functions)
    return replace_ops(kernel, calls, lambda r, op: r.block(op.function.body, r.values(op.args)))
