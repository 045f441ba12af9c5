"""Every order in which passes run.

Some steps take arguments, and so are called directly: `batch` and the derivatives when JAX
transforms a kernel, `slice_outputs` when it drops a result, `vectorize`, and `serialize` for the
axes that the user or a thread schedule picks. `JAXEXT_DUMP_IR=folder` writes the IR after each.
"""

import dataclasses
from collections.abc import Callable, Sequence

from jaxext._compiler.ir.nodes import KernelIR
from jaxext._compiler.passes.columns import split_columns
from jaxext._compiler.passes.complexes import split_complex
from jaxext._compiler.passes.dce import eliminate_dead_code as dce
from jaxext._compiler.passes.direct_outputs import write_outputs_directly
from jaxext._compiler.passes.direction import run_forwards
from jaxext._compiler.passes.expand_calls import expand_calls
from jaxext._compiler.passes.gpu.addresses import flatten_addresses
from jaxext._compiler.passes.gpu.arithmetic import define_arithmetic
from jaxext._compiler.passes.gpu.blocks import gather_programs
from jaxext._compiler.passes.gpu.logs import log_prints
from jaxext._compiler.passes.gpu.registers import hold_in_registers
from jaxext._compiler.passes.gpu.reshaping import lower_reshapes
from jaxext._compiler.passes.gpu.updates import update_plainly
from jaxext._compiler.passes.in_place import update_in_place
from jaxext._compiler.passes.inline import inline
from jaxext._compiler.passes.interior import split_interior
from jaxext._compiler.passes.legalize import check_dtypes, legalize
from jaxext._compiler.passes.mem2reg import mem2reg
from jaxext._compiler.passes.orient import orient_products
from jaxext._compiler.passes.padding import pad_ragged
from jaxext._compiler.passes.poison import poison_sums
from jaxext._compiler.passes.recalls import resolve_recalls
from jaxext._compiler.passes.selected_updates import mask_selected_updates
from jaxext._compiler.passes.serialize import serialize_interleaved, serialize_ordered
from jaxext._compiler.passes.shifts import read_shifted
from jaxext._compiler.passes.sink_updates import sink_updates
from jaxext._compiler.passes.sole_adds import store_sole_adds
from jaxext._compiler.passes.stencils import gather_stencils

Pass = Callable[[KernelIR], KernelIR]


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """Passes that keep the order, bytes and meaning of a kernel's inputs and outputs."""

    name: str
    passes: Sequence[Pass]

    def __call__(self, kernel: KernelIR) -> KernelIR:
        done: set[Pass] = set()  # What has run since the kernel last changed.
        for step in self.passes:
            if step not in done:
                before, kernel = kernel, step(kernel)
                done = done | {step} if kernel is before else {step}
        return kernel


#: After tracing, and after reverse mode.
SIMPLIFY = Pipeline("simplify", [dce, mem2reg, dce])

#: Down to what a compiled back end must know: no calls, and no complex numbers.
EXPAND = Pipeline(
    "expand",
    [
        resolve_recalls,
        check_dtypes,
        expand_calls,
        split_complex,
        expand_calls,  # The complex functions are written with calls.
        *SIMPLIFY.passes,
    ],
)

#: For each equation of fused code, before its axes are followed.
FUSED_EQUATION = Pipeline(
    "fused_equation",
    [dce, check_dtypes, expand_calls, *SIMPLIFY.passes, mask_selected_updates, dce],
)

#: The `cpu` back end, up to the choice of lanes.
CPU_PROGRAMS = Pipeline(
    "cpu_programs",
    [
        *EXPAND.passes,
        mask_selected_updates,
        read_shifted,
        dce,
        sink_updates,
        update_in_place,
        dce,
        write_outputs_directly,
        gather_stencils,
        store_sole_adds,
        serialize_ordered,
        dce,
    ],
)

#: If `vectorize` then makes lanes of the programs, their small tiles are worth updating in place.
CPU_LANES = Pipeline("cpu_lanes", [dce, sink_updates, update_in_place])

#: From there to the choice of threads.
CPU_VECTORS = Pipeline("cpu_vectors", [legalize, dce, orient_products, split_columns, dce])

#: After that choice. These would hide from it which cells a program owns.
CPU_LOOPS = Pipeline("cpu_loops", [dce, run_forwards, split_interior, dce])

XLA = Pipeline(
    "xla", [resolve_recalls, inline, dce, serialize_interleaved, pad_ragged, poison_sums, dce]
)

DEBUG = Pipeline("debug", [resolve_recalls, inline, dce])

#: The `triton` back end, up to the layout of its buffers. It adds tables and logs to them.
TRITON = Pipeline(
    "triton",
    [
        *EXPAND.passes,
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
    ],
)

#: After that layout.
TRITON_ADDRESSES = Pipeline("triton_addresses", [flatten_addresses])
