"""The orders of passes that several back ends share. Each back end has its own beside it."""

from collections.abc import Callable

from jaxext._compiler.ir.nodes import KernelIR
from jaxext._compiler.passes.complexes import split_complex
from jaxext._compiler.passes.dce import eliminate_dead_code as dce
from jaxext._compiler.passes.expand_primitives import expand_primitives
from jaxext._compiler.passes.flattened import reduce_unflattened
from jaxext._compiler.passes.inline import inline, inline_functions
from jaxext._compiler.passes.legalize import check_dtypes
from jaxext._compiler.passes.mem2reg import mem2reg
from jaxext._compiler.passes.recalls import resolve_recalls
from jaxext._compiler.passes.selected_updates import mask_selected_updates

Pass = Callable[[KernelIR], KernelIR]


class Pipeline:
    """Passes that keep the order, bytes and meaning of a kernel's inputs and outputs."""

    def __init__(self, *passes: Pass) -> None:
        self.passes = passes

    def __call__(self, kernel: KernelIR) -> KernelIR:
        for step in self.passes:
            if step not in kernel.stable:
                kernel = step(kernel)
                kernel.stable.add(step)
        return kernel


#: After tracing, and after reverse mode.
SIMPLIFY = Pipeline(dce, mem2reg, dce)


def expansion(expand: Pass) -> Pipeline:
    """Down to what a compiled back end must know: no calls, and no complex numbers.

    The complex functions are written with calls, so those are expanded twice.
    """
    return Pipeline(resolve_recalls, check_dtypes, expand, split_complex, expand, *SIMPLIFY.passes)


EXPAND = expansion(expand_primitives)

#: For each equation of fused code, before its axes are followed.
FUSED_EQUATION = Pipeline(
    dce,
    check_dtypes,
    expand_primitives,
    *SIMPLIFY.passes,
    mask_selected_updates,
    reduce_unflattened,
    dce,
)

DEBUG = Pipeline(inline_functions, resolve_recalls, inline, dce)
