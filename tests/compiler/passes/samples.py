"""A small kernel for each pass. `python -m tests.compiler.passes.samples` rewrites `expected/`."""

import dataclasses
import functools
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxext as jx
from jaxext._compat import equations
from jaxext._compiler import pipeline as p
from jaxext._compiler.autodiff.extremes import among_winners, lane_by_lane
from jaxext._compiler.autodiff.localize import as_value
from jaxext._compiler.autodiff.speculate import speculate
from jaxext._compiler.backends.cpu.passes.columns import split_columns
from jaxext._compiler.backends.cpu.passes.destinations import split_destinations
from jaxext._compiler.backends.cpu.passes.direction import run_forwards
from jaxext._compiler.backends.cpu.passes.fission import split_loops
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
from jaxext._compiler.backends.cpu.pipeline import CPU_PROGRAMS, lower_functions
from jaxext._compiler.backends.triton.passes.addresses import flatten_addresses
from jaxext._compiler.backends.triton.passes.arithmetic import define_arithmetic
from jaxext._compiler.backends.triton.passes.blocks import gather_programs
from jaxext._compiler.backends.triton.passes.logs import log_prints
from jaxext._compiler.backends.triton.passes.registers import hold_in_registers
from jaxext._compiler.backends.triton.passes.reshaping import lower_reshapes
from jaxext._compiler.backends.triton.passes.updates import update_plainly
from jaxext._compiler.backends.xla.padding import pad_ragged
from jaxext._compiler.backends.xla.poison import poison_sums
from jaxext._compiler.costs.lanes import choose_lanes
from jaxext._compiler.costs.phases import choose_phases
from jaxext._compiler.cutting.compensate import compensate_sums
from jaxext._compiler.cutting.halt import halt_on_failure
from jaxext._compiler.ir.builder import Builder
from jaxext._compiler.ir.nodes import AllocOp, Buffer, DotOp, LoadOp
from jaxext._compiler.ir.printer import to_text
from jaxext._compiler.ir.rewrite import Rewriter, build_function
from jaxext._compiler.ir.types import I32
from jaxext._compiler.machine import GENERIC
from jaxext._compiler.ordering.atomic_updates import make_updates_atomic
from jaxext._compiler.ordering.dynamic_grid import cycle_programs
from jaxext._compiler.passes.batch import batch
from jaxext._compiler.passes.complexes import split_complex
from jaxext._compiler.passes.dce import eliminate_dead_code, slice_outputs
from jaxext._compiler.passes.direct_outputs import write_outputs_directly
from jaxext._compiler.passes.expand_primitives import expand_primitives
from jaxext._compiler.passes.flattened import reduce_unflattened
from jaxext._compiler.passes.inline import inline, inline_functions
from jaxext._compiler.passes.legalize import legalize
from jaxext._compiler.passes.mem2reg import mem2reg
from jaxext._compiler.passes.picked_cells import compute_picked_cells
from jaxext._compiler.passes.quotients import simplify_quotients
from jaxext._compiler.passes.recalls import resolve_recalls
from jaxext._compiler.passes.selected_updates import mask_selected_updates
from jaxext._compiler.passes.serialize import serialize, serialize_interleaved, serialize_ordered
from jaxext._compiler.passes.shard import shard
from jaxext._compiler.passes.sole_adds import store_sole_adds
from jaxext._compiler.passes.sparse_sums import add_sparse_sums
from jaxext._compiler.passes.vectorize import vectorize
from jaxext.kernels import _order
from tests.compiler.limits import small_functions

EXPECTED = Path(__file__).with_name("expected")
SAMPLES = {}
pid = jx.program_id


class Sample(NamedTuple):
    before: object
    apply: object

    def text(self):
        return f"{to_text(self.before)}\n\n// becomes\n\n{to_text(self.apply(self.before))}\n"


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def import_kernel(body, x, out=None, **settings):
    """The IR of a body, as its first pass gets it."""
    out = x if out is None else out
    kernel = jx.kernel(body, out_shape=out, name="sample", backend="xla", **settings)
    same = lambda kernel, *_: kernel
    skipped = dict.fromkeys(("slice_outputs", "compute_picked_cells", "add_sparse_sums"), same)
    with mock.patch.object(p, "SIMPLIFY", same), mock.patch.multiple(_order, **skipped):
        (eqn,) = (e for e in equations(jax.make_jaxpr(kernel)(x)) if "kernel" in e.params)
    return eqn.params["kernel"]


def sample(step, x, out=None, first=p.SIMPLIFY.passes, arguments=lambda kernel: (), **settings):
    def register(body):
        def make():
            kernel = p.Pipeline(*first)(import_kernel(body, x, out, **settings))
            return Sample(kernel, lambda kernel: step(kernel, *arguments(kernel)))

        SAMPLES[step.__name__] = make
        return body

    return register


def local(kernel):
    return next(op.buffer for op in kernel.ops if isinstance(op, AllocOp))


@sample(eliminate_dead_code, floats(4), first=(), scratch_shapes=floats(4))
def _(x, out, unread):
    unread[...] = jnp.sin(x[...])
    out[...] = -x[...]


@sample(mem2reg, floats(4), first=[eliminate_dead_code], scratch_shapes=floats(4))
def _(x, out, total):
    lax.fori_loop(0, 9, lambda i, _: jx.store(total, ..., total[...] + x[...]), None)
    out[...] = total[...]


@sample(slice_outputs, floats(4), (floats(4), floats(4)), arguments=lambda k: [k.outputs[1:]])
def _(x, sines, cosines):
    sines[...], cosines[...] = jnp.sin(x[...]), jnp.cos(x[...])


@sample(inline, floats(4))
def _(x, out):
    double = jax.custom_jvp(lambda x: x + x)
    double.defjvp(lambda x, t: (x[0] + x[0], t[0]))
    out[...] = double(x[...])


@sample(expand_primitives, floats(4))
def _(x, out):
    out[...] = lax.clamp(0.0, x[...], 1.0)


@sample(split_complex, jax.ShapeDtypeStruct((4,), np.complex64))
def _(x, out):
    out[...] = x[...] * x[...]


@sample(legalize, floats(2, 4), floats(2))
def _(x, out):
    out[...] = lax.stop_gradient(x[...] @ x[0])


@sample(read_shifted, floats(256), first=p.EXPAND.passes)
def _(x, out):
    out[...] = lax.fori_loop(0, 9, lambda i, u: u + jnp.roll(u, 1), x[...])


@sample(map_parts, floats(2, 8192), first=p.EXPAND.passes)
def _(x, out):
    out[...] = x[...] + 2 * jnp.stack([x[1], -x[0]])


@sample(orient_outer_products, floats(16, 16), first=p.EXPAND.passes)
def _(x, out):
    out[...] = x[...] + (x[0][:, None] * x[1]).T


@sample(follow_rows, floats(16, 16), first=p.EXPAND.passes)
def _(x, out):
    rows = x[0].astype(jnp.int32)
    out[...] = (x[1] * x[rows].T + x[2] * x[rows + 1].T).T


@sample(orient_transforms, floats(16, 8), first=p.EXPAND.passes)
def _(x, out):
    out[...] = jnp.fft.fft(x[...].T).real.T


@sample(turn_states, floats(16, 8), first=p.EXPAND.passes)
def _(x, out):
    step = lambda i, h: jnp.exp(h * x[i]) + h.sum(1, keepdims=True)
    out[...] = lax.fori_loop(0, 16, step, x[...])


@sample(reduce_unflattened, floats(64, 64), first=p.EXPAND.passes)
def _(x, out):
    out[...] = x[...] * jnp.vdot(x[...], x[...] + 1) / jnp.linalg.norm(x[...].ravel() - 2)


@sample(sink_updates, floats(32), first=p.EXPAND.passes)
def _(x, out):
    step = lambda i, u: u + jnp.zeros(32).at[i].set(x[i], mode="promise_in_bounds")
    out[...] = lax.fori_loop(0, 9, step, x[...])


@sample(update_in_place, floats(32), first=p.EXPAND.passes)
def _(x, out):
    out[...] = lax.fori_loop(0, 9, lambda i, u: u.at[i].set(1.0), x[...])


@sample(write_outputs_directly, floats(32), scratch_shapes=floats(32))
def _(x, out, rows):
    lax.fori_loop(0, 32, lambda i, _: jx.store(rows, i, -x[i]), None)
    out[...] = rows[...]


@sample(gather_stencils, floats(64), floats(65), grid=64)
def _(x, out):
    jx.atomic_add(out, pid(0), x[pid(0)])
    jx.atomic_add(out, pid(0) + 1, -x[pid(0)])


@sample(store_sole_adds, floats(4), grid=4)
def _(x, out):
    jx.atomic_add(out, pid(0), x[pid(0)])


@sample(serialize_ordered, floats(4), floats(), grid=4)
def _(x, out):
    jx.atomic_xchg(out, ..., x[pid(0)])


@sample(serialize_interleaved, floats(4), floats(), grid=4)
def _(x, out):
    jx.atomic_xchg(out, ..., jx.atomic_xchg(out, ..., x[pid(0)]) + 1)


@sample(serialize, floats(4), grid=4, arguments=lambda k: [{0}])
@sample(batch, floats(4), grid=4, arguments=lambda k: [3, dict.fromkeys(k.arguments, 0)])
@sample(flatten_addresses, floats(4), grid=4)
def _(x, out):
    out[pid(0)] = x[3 - pid(0)]


@sample(shard, floats(8), grid=4, arguments=lambda k: [((0, 2),)])
def _(x, out):
    out[jx.ds(2 * pid(0), 2)] = x[jx.ds(2 * pid(0), 2)] + pid(0)


def with_length(kernel):
    return dataclasses.replace(kernel, inputs=(*kernel.inputs, Buffer("length", (), I32)))


@sample(
    cycle_programs, floats(4), first=[with_length], grid=4, arguments=lambda k: [{0: k.inputs[1]}]
)
def _(x, out):
    out[pid(0)] = x[pid(0)]


@sample(vectorize, floats(64), grid=64, arguments=lambda k: choose_lanes(k, GENERIC)[:1])
def _(x, out):
    out[pid(0)] = lax.while_loop(lambda y: y > 1, lambda y: y * 0.5, x[pid(0)])


@sample(split_columns, floats(32, 2), floats(32))
def _(x, out):
    out[...] = jnp.floor(x[...])[:, 1]


@sample(orient_products, floats(16, 80), floats(48, 32))
def _(x, out):
    out[...] = (x[:, :32].T @ x[:, 32:]).T


@sample(orient_thin_products, floats(64, 32), floats(32))
def _(x, out):
    out[...] = x[...].T @ x[:, 0]


@sample(select_small_updates, floats(4), first=p.EXPAND.passes)
def _(x, out):
    out[...] = x[...].at[x[0].astype(int) & 3].set(1.0)


@sample(select_short_axes, floats(2, 16), floats(16))
def _(x, out):
    out[...] = x[(x[0] > 0).astype(int), jnp.arange(16)]


@sample(
    split_loops,
    floats(200),
    first=CPU_PROGRAMS.passes,
    arguments=lambda k: [choose_phases(k, GENERIC)],
)
def _(x, out):
    def step(i, level):
        level = 0.5 * level + jnp.exp(x[i])
        out[i] = jnp.log(level)
        return level

    lax.fori_loop(0, 200, step, 0.0)


@sample(unflatten_grid, floats(4, 8), grid=2)
def _(x, out):
    row, column = divmod(16 * pid(0) + jnp.arange(16), 8)
    out[row, column] = x[3 - row, column]


@sample(join_matrix_rows, floats(5, 2, 3), grid=5)
def _(x, out):
    out[pid(0)] = x[pid(0)][::-1]


def as_backward(kernel):
    return dataclasses.replace(kernel, is_backward=True)


@sample(run_forwards, floats(9), floats(), first=[*p.EXPAND.passes, as_backward])
def _(x, out):
    def add(i, _):
        jx.atomic_add(out, ..., x[8 - i])

    lax.fori_loop(0, 9, add, None)


BLOCKS = dict.fromkeys(["in_specs", "out_specs"], jx.BlockSpec((16,), lambda i: i))


@sample(split_interior, floats(1000), grid=63, **BLOCKS)
@sample(pad_ragged, floats(1000), grid=63, **BLOCKS)
def _(x, out):
    out[...] = -x[...]


@sample(skip_unchosen, floats(8))
def _(x, out):
    out[...] = lax.select(x[...] < 0, jnp.sin(jnp.exp(x[...])), x[...])


@sample(forward_parts, floats(8), first=[p.EXPAND])
def _(x, out):
    both = jnp.concatenate([x[...], 2 * x[...]])
    out[...] = both[:8] * both[:7:-1]


@sample(compute_picked_cells, floats(32, 64), floats(2), grid=2)
def _(x, out):
    out[pid(0)] = (2 * x[...]).T.ravel()[pid(0) * 100]


@sample(add_sparse_sums, floats(4), floats(32, 64))
def _(x, out):
    jx.atomic_add(out, ..., jnp.zeros(2048).at[x[...].astype(int)].add(x[...]).reshape(32, 64))


@sample(narrow_loads, floats(32, 8), floats(8))
def _(x, out):
    out[...] = x[...][3] + x[...][5]


@sample(join_small_tiles, floats(5), first=[p.EXPAND])
def _(x, out):
    out[...] = jnp.pad(x[:3], 1)


@sample(hold_in_registers, floats(9, 4), floats(4))
def _(x, out):
    lax.fori_loop(0, 9, lambda i, _: jx.store(out, ..., out[...] + x[i]), None)


@sample(gather_programs, floats(64), grid=64)
def _(x, out):
    out[pid(0)] = -x[pid(0)]


@sample(update_plainly, floats(4), grid=4)
def _(x, out):
    jx.atomic_max(out, pid(0), x[pid(0)])


@sample(poison_sums, floats(8), floats())
def _(x, out):
    out[...] = jx.load(x, x[:4].astype(np.int32)).sum()


@sample(resolve_recalls, floats(4))
def _(x, out):
    out[...] = jnp.sin(jx.checkpoint_name(jnp.exp(x[...]), "kept"))


@sample(split_destinations, floats(8), floats(4096), grid=8, arguments=lambda k: [2])
def _(x, out):
    jx.atomic_add(out, (1000 * x[pid(0)]).astype(np.int32), 1.0)


@sample(log_prints, floats(), ())
def _(x):
    jx.debug_print("x is {}", x[...])


@sample(define_arithmetic, floats(4), first=p.EXPAND.passes)
def _(x, out):
    out[...] = jnp.sign(x[...])


@sample(lower_reshapes, floats(3, 5), floats(5, 3), first=p.EXPAND.passes)
def _(x, out):
    out[...] = x[...].reshape(5, 3)


@sample(as_value, floats(4), scratch_shapes=floats(4), arguments=lambda k: [local(k)])
def _(x, out, cells):
    lax.fori_loop(0, 4, lambda i, _: jx.store(cells, i, x[i]), None)
    out[...] = cells[...]


@sample(lane_by_lane, floats(4), floats(), scratch_shapes=floats(1), arguments=lambda k: [local(k)])
def _(x, out, top):
    jx.atomic_max(top, jnp.zeros(4, np.int32), x[...])
    out[...] = top[0]


def winners(kernel):
    (out,) = kernel.outputs
    return [{out: Buffer(name, out.shape, out.dtype)} for name in ("final", "total")] + [False]


@sample(among_winners, floats(4), floats(), grid=4, arguments=winners)
def _(x, out):
    jx.atomic_max(out, ..., x[pid(0)])


@sample(speculate, floats(8), arguments=lambda k: [k.outputs])
def _(x, out):
    lax.fori_loop(0, x[0].astype(np.int32), lambda i, _: jx.store(out, i, out[i] * x[i]), None)


@sample(make_updates_atomic, floats(4), arguments=lambda k: [k.outputs])
def _(x, out):
    out[x[0].astype(np.int32)] -= x[1]


@sample(simplify_quotients, floats(8), grid=8)
def _(x, out):
    out[pid(0)] = x[pid(0) // 2]


@sample(mask_selected_updates, floats(40), first=p.EXPAND.passes)
def _(x, out):
    def step(i, y):
        return jnp.where(y[0] > -1, lax.dynamic_update_slice(y, x[:1], [i]), y)

    out[...] = lax.fori_loop(0, 9, step, x[...])


@sample(halt_on_failure, floats(), [floats(), floats()], arguments=lambda k: [k.outputs[:1]])
def _(x, failed, out):
    jx.when(x[...] <= 0)(lambda: jx.store(failed, ..., 1.0))
    out[...] = lax.while_loop(lambda y: y < 1, lambda y: 2 * y, x[...])


class Pooled(Rewriter):
    def visit(self, op):
        found = super().visit(op)
        return [self.b.pool("add", *found)] if isinstance(op, LoadOp) else found


@sample(
    compensate_sums, floats(9), floats(), first=[eliminate_dead_code, lambda k: Pooled(k).run()]
)
def _(x, out):
    out[...] = lax.fori_loop(0, 9, lambda i, total: total + x[i], 0.0)


def as_if_large(step):
    @functools.wraps(step)
    def run(kernel):
        with small_functions(segment=(6, 6)):
            return step(kernel)

    return run


@sample(as_if_large(outline), floats(4))
def _(x, out):
    y = x[...]
    for k in range(4):
        y = jnp.sin(y) * (k + 2.0) + 0.5
    out[...] = y


@sample(as_if_large(spill_carries), floats(4))
def _(x, out):
    a, b = lax.fori_loop(0, 9, lambda _, s: (s[1], s[0] * s[1]), (x[...], -x[...]))
    out[...] = a + b


class Called(Rewriter):
    """Each product becomes a call of one function."""

    function = None

    def visit(self, op):
        if not isinstance(op, DotOp):
            return super().visit(op)
        b, args = Builder(), self.values(op.args)
        self.function = self.function or build_function(
            "product", b, args, lambda xs: [b.dot(*xs, op.result.dtype)]
        )
        return self.b.call(self.function, args)


def two_products(x, out):
    out[...] = x[...] @ x[...] @ x[...]


for step in (inline_functions, lower_functions):
    sample(step, floats(2, 2), first=[lambda kernel: Called(kernel).run()])(two_products)


if __name__ == "__main__":
    EXPECTED.mkdir(exist_ok=True)
    for name, make in SAMPLES.items():
        (EXPECTED / f"{name}.ir").write_text(make().text())
