"""Replace calls by their bodies: those of the IR's functions, or of JAX's that have own rules."""

from collections.abc import Collection

from jaxext._compiler.frontend.importer import Importer
from jaxext._compiler.frontend.reader import as_values
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import CallOp, InvokeOp, KernelIR, Op
from jaxext._compiler.ir.rewrite import Rewriter


def _has_body(op: Op) -> bool:
    return isinstance(op, CallOp) and (
        "call_jaxpr" in op.fn.params or op.fn.name == "call_hi_primitive" or op.fn.is_marker
    )


class _Inline(Rewriter):
    def visit(self, op: Op) -> Values:
        if not (isinstance(op, CallOp) and _has_body(op)):
            return super().visit(op)
        importer, args = Importer(self.b), self.values(op.args)
        if "call_jaxpr" in op.fn.params:
            return as_values(importer.run(op.fn.params["call_jaxpr"], args))
        return importer.apply(op.fn.implement if op.fn.is_marker else op.fn.expand, *args)


@compiler_pass
def inline(kernel: KernelIR) -> KernelIR:
    while any(map(_has_body, kernel.ops)):
        kernel = _Inline(kernel).run()
    return kernel


class _InlineFunctions(Rewriter):
    def __init__(self, kernel: KernelIR, chosen: Collection[KernelIR]) -> None:
        super().__init__(kernel)
        self.chosen = set(chosen)

    def visit(self, op: Op) -> Values:
        if isinstance(op, InvokeOp) and op.function in self.chosen:
            return self.block(op.function.body, self.values(op.args))
        return super().visit(op)


@compiler_pass
def inline_functions(kernel: KernelIR, chosen: Collection[KernelIR] | None = None) -> KernelIR:
    """Inline the calls of some functions, or of all. A function that stays keeps its own calls."""
    chosen = kernel.functions if chosen is None else chosen
    return _InlineFunctions(kernel, chosen).run() if chosen else kernel
