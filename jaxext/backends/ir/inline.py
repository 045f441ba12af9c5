"""Replace the calls of functions with custom derivatives by their bodies."""

from collections.abc import Sequence

from jaxext.backends.ir.importer import Importer
from jaxext.backends.ir.nodes import Kernel, Op, Value
from jaxext.backends.ir.prune import prune
from jaxext.backends.ir.rewrite import Rewriter


def body_of(op: Op) -> object | None:
    """The jaxpr of a `custom_jvp` or `custom_vjp` call."""
    return op.attrs["fn"].params.get("call_jaxpr") if op.kind == "call" else None


class _Inline(Rewriter):
    def visit(self, op: Op) -> Sequence[Value]:
        if (body := body_of(op)) is None:
            return super().visit(op)
        return Importer(self.b).run(body, self.values(op.args))


def inline(kernel: Kernel) -> Kernel:
    while any(body_of(op) is not None for op, _ in kernel.body.walk()):
        kernel = prune(_Inline(kernel).run(), kernel.outputs).replace(inputs=kernel.inputs)
    return kernel
