"""Replace the calls of functions with derivative rules of their own by their bodies."""

from collections.abc import Sequence

from jaxext._compiler.frontend.importer import Importer
from jaxext._compiler.ir.nodes import Kernel, Op, Value
from jaxext._compiler.ir.rewrite import Rewriter
from jaxext._compiler.passes.dce import prune


def _has_body(op: Op) -> bool:
    fn = op.attrs["fn"] if op.kind == "call" else None
    return fn is not None and ("call_jaxpr" in fn.params or str(fn) == "call_hi_primitive")


class _Inline(Rewriter):
    def visit(self, op: Op) -> Sequence[Value]:
        if not _has_body(op):
            return super().visit(op)
        fn, args = op.attrs["fn"], self.values(op.args)
        if "call_jaxpr" in fn.params:
            return Importer(self.b).run(fn.params["call_jaxpr"], args)
        return Importer(self.b).apply(fn.expand, *args)


def inline(kernel: Kernel) -> Kernel:
    while any(_has_body(op) for op, _ in kernel.body.walk()):
        kernel = prune(_Inline(kernel).run(), kernel.outputs).replace(inputs=kernel.inputs)
    return kernel
