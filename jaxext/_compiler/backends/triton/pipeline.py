"""The order of the passes of the `triton` back end."""

from jaxext._compiler.backends.triton.passes.addresses import flatten_addresses
from jaxext._compiler.backends.triton.passes.arithmetic import define_arithmetic
from jaxext._compiler.backends.triton.passes.blocks import gather_programs
from jaxext._compiler.backends.triton.passes.logs import log_prints
from jaxext._compiler.backends.triton.passes.registers import hold_in_registers
from jaxext._compiler.backends.triton.passes.reshaping import lower_reshapes
from jaxext._compiler.backends.triton.passes.updates import update_plainly
from jaxext._compiler.ir.nodes import KernelIR
from jaxext._compiler.passes.dce import eliminate_dead_code as dce
from jaxext._compiler.passes.direct_outputs import write_outputs_directly
from jaxext._compiler.passes.expand_primitives import expand_primitives
from jaxext._compiler.passes.inline import inline_functions
from jaxext._compiler.passes.legalize import legalize
from jaxext._compiler.passes.sole_adds import store_sole_adds
from jaxext._compiler.pipeline import Pipeline, expansion


def _expand_whole_tiles(kernel: KernelIR) -> KernelIR:
    return expand_primitives(kernel, in_place=False)


#: Up to the layout of the buffers. It adds tables and logs to them.
TRITON = Pipeline(
    inline_functions,
    *expansion(_expand_whole_tiles).passes,
    write_outputs_directly,
    store_sole_adds,
    dce,
    gather_programs,
    legalize,
    dce,
    store_sole_adds,
    update_plainly,
    dce,
    hold_in_registers,
    log_prints,
    define_arithmetic,
    lower_reshapes,
)

#: After that layout.
TRITON_ADDRESSES = Pipeline(flatten_addresses)
