"""The order of the passes of the `cpu` back end."""

from jaxext._compiler.backends.cpu.passes.columns import split_columns
from jaxext._compiler.backends.cpu.passes.direction import run_forwards
from jaxext._compiler.backends.cpu.passes.in_place import update_in_place
from jaxext._compiler.backends.cpu.passes.interior import split_interior
from jaxext._compiler.backends.cpu.passes.joins import join_small_tiles
from jaxext._compiler.backends.cpu.passes.matrices import join_matrix_rows
from jaxext._compiler.backends.cpu.passes.narrow_loads import narrow_loads
from jaxext._compiler.backends.cpu.passes.orient import (
    orient_outer_products,
    orient_products,
    orient_thin_products,
)
from jaxext._compiler.backends.cpu.passes.outline import outline
from jaxext._compiler.backends.cpu.passes.parts import forward_parts, map_parts
from jaxext._compiler.backends.cpu.passes.rows import follow_rows
from jaxext._compiler.backends.cpu.passes.shifts import read_shifted
from jaxext._compiler.backends.cpu.passes.sink_updates import sink_updates
from jaxext._compiler.backends.cpu.passes.small_indices import (
    select_short_axes,
    select_small_updates,
)
from jaxext._compiler.backends.cpu.passes.spill import spill_carries
from jaxext._compiler.backends.cpu.passes.states import turn_states
from jaxext._compiler.backends.cpu.passes.stencils import gather_stencils
from jaxext._compiler.backends.cpu.passes.transforms import orient_transforms
from jaxext._compiler.backends.cpu.passes.unchosen import skip_unchosen
from jaxext._compiler.backends.cpu.passes.unflatten import unflatten_grid
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import CallOp, FunctionIR, KernelIR
from jaxext._compiler.ir.rewrite import Rewriter, replace_ops
from jaxext._compiler.passes.dce import eliminate_dead_code as dce
from jaxext._compiler.passes.direct_outputs import write_outputs_directly
from jaxext._compiler.passes.legalize import legalize
from jaxext._compiler.passes.selected_updates import mask_selected_updates
from jaxext._compiler.passes.serialize import serialize_ordered
from jaxext._compiler.passes.sole_adds import store_sole_adds
from jaxext._compiler.pipeline import EXPAND, Pipeline

#: Up to the choice of lanes.
CPU_PROGRAMS = Pipeline(
    *EXPAND.passes,
    unflatten_grid,
    mask_selected_updates,
    map_parts,
    dce,
    forward_parts,
    dce,
    read_shifted,
    narrow_loads,
    dce,
    sink_updates,
    update_in_place,
    dce,
    write_outputs_directly,
    gather_stencils,
    store_sole_adds,
    follow_rows,
    turn_states,
    join_matrix_rows,
    serialize_ordered,
    dce,
)

#: If `vectorize` then makes lanes of the programs, their small tiles are worth updating in place.
CPU_LANES = Pipeline(narrow_loads, dce, sink_updates, update_in_place, follow_rows)

#: From there to the choice of threads.
CPU_VECTORS = Pipeline(
    orient_transforms,
    select_small_updates,
    select_short_axes,
    orient_thin_products,
    legalize,
    dce,
    orient_products,
    orient_outer_products,
    split_columns,
    forward_parts,
    dce,
)

#: Last of all, for a kernel that is too long for one function.
CPU_LARGE = Pipeline(spill_carries, outline)

#: For a function, whose caller has been through the pipelines above.
_CPU_FUNCTION = Pipeline(
    *CPU_LANES.passes, *CPU_VECTORS.passes, join_small_tiles, dce, *CPU_LARGE.passes
)


@compiler_pass
def lower_functions(kernel: KernelIR) -> KernelIR:
    """Run the passes on each function, once however often it is called."""
    lowered: dict[KernelIR, KernelIR] = {}

    def call(rewriter: Rewriter, op: CallOp) -> Values:
        function = lowered[op.function]
        assert isinstance(function, FunctionIR)
        return rewriter.b.call(function, rewriter.values(op.args))

    for function in kernel.functions:  # Each comes after those that it calls.
        lowered[function] = _CPU_FUNCTION(replace_ops(function, function.find(CallOp), call))
    return replace_ops(kernel, kernel.find(CallOp), call)


#: After the choice of threads. These would hide from it which cells a program owns.
CPU_LOOPS = Pipeline(
    dce, run_forwards, split_interior, join_small_tiles, skip_unchosen, dce, lower_functions
)
