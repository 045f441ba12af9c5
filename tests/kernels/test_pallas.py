"""`jx.pallas_call` against Pallas's own interpreter."""

import ast
import collections
import functools
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.pallas import primitives as pallas_primitives
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import jaxext as jx
from tests.kernels.helpers import f32, i32

try:
    from jax.experimental.pallas import triton as plt
except ImportError:
    plt = None
needs_triton = pytest.mark.skipif(plt is None, reason="jax 0.12.2 removed `pallas.triton`")

Type = jax.ShapeDtypeStruct
F32, I32 = jnp.float32, jnp.int32
with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
    GridSpec = pl.GridSpec


def normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32)


def close(found, wanted):
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-5), found, wanted)


def agree(body, out_shape, args, **settings):
    """Check both back ends against Pallas, and return the grid that is left to run in parallel."""
    wanted = pl.pallas_call(body, out_shape, interpret=True, **settings)(*args)
    ours = jx.pallas_call(body, out_shape, interpret=True, **settings)
    for backend in ("cpu", "xla"):
        with jx.use_backend(backend):
            close(ours(*args), wanted)
    return ast.literal_eval(re.search(r"in grid (.*)", ours.source(*args, backend="debug"))[1])


def matmul(a, b, out, total):
    @pl.when(pl.program_id(2) == 0)
    def _():
        total[...] = jnp.zeros_like(total)

    total[...] += (plt or jnp).dot(a[...], b[...])

    @pl.when(pl.program_id(2) == pl.num_programs(2) - 1)
    def _():
        out[...] = jnp.tanh(total[...])


MATMUL = dict(
    grid=(2, 3, 2),
    in_specs=[
        pl.BlockSpec((4, 4), lambda i, j, k: (i, k)),
        pl.BlockSpec((4, 2), lambda i, j, k: (k, j)),
    ],
    out_specs=pl.BlockSpec((4, 2), lambda i, j, k: (i, j)),
    scratch_shapes=[pltpu.VMEM((4, 2), F32)],
)


def test_matmul_runs_only_its_inner_axis_in_order():
    assert agree(matmul, Type((8, 6), F32), (normal(8, 8), normal(8, 6)), **MATMUL) == (2, 3)


def test_grid_spec_and_gradients():
    ours = jx.pallas_call(
        matmul,
        Type((8, 6), F32),
        grid_spec=GridSpec(**MATMUL),
        compiler_params=plt.CompilerParams(num_warps=4) if plt else pltpu.CompilerParams(),
        cost_estimate=pl.CostEstimate(flops=1, transcendentals=1, bytes_accessed=1),
    )
    grad = lambda f: jax.jit(jax.grad(lambda a, b: (f(a, b) ** 2).sum(), (0, 1)))
    args = normal(8, 8), normal(8, 6)
    close(grad(ours)(*args), grad(lambda a, b: jnp.tanh(a @ b))(*args))


@pytest.mark.parametrize(
    ("starts", "parallel"),
    [
        (lambda i, j: True, (3, 4)),
        (lambda i, j: j == 0, (3,)),
        (lambda i, j: (i == 0) & (j == 0), ()),
        (lambda i, j: i == 0, ()),
        (lambda i, j: (4 * i + j) % 3 == 0, ()),
    ],
)
def test_scratch_lives_on(starts, parallel):
    def body(x, out, total):
        @pl.when(starts(pl.program_id(0), pl.program_id(1)))
        def _():
            total[...] = jnp.ones(2)

        total[...] = 0.5 * total[...] + x[...]
        out[...] = total[...]

    x, spec = normal(3, 8), pl.BlockSpec((None, 2), lambda i, j: (i, j))
    settings = dict(in_specs=[spec], out_specs=spec, scratch_shapes=[pltpu.VMEM((2,), F32)])
    assert agree(body, x, (x,), grid=(3, 4), **settings) == parallel


def test_scratch_that_is_partly_overwritten_lives_on():
    def body(x, out, recent):
        i = pl.program_id(0)
        recent[i % 2] = x[i]
        out[i] = jnp.where(i > 0, recent[0] - recent[1], 0)

    x = normal(5)
    assert agree(body, x, (x,), grid=5, scratch_shapes=[pltpu.SMEM((2,), F32)]) == ()


def test_a_program_sees_what_earlier_ones_wrote():
    def body(x, out):
        i, j = pl.program_id(0), pl.program_id(1)
        out[i, j] = x[i, j] + jnp.where(i > 0, out[jnp.maximum(i - 1, 0), j], 0)

    x = normal(4, 3)
    assert agree(body, x, (x,), grid=(4, 3)) == (3,)
    grad = jax.grad(lambda x: jx.pallas_call(body, x, grid=(4, 3))(x).sum())(x)
    close(grad, np.repeat([[4], [3], [2], [1]], 3, 1))


def test_a_revisited_block_keeps_its_values():
    def body(x, out):
        out[...] = jnp.where(pl.program_id(0) % 2 == 0, 0, out[...]) * 2 + x[...]

    specs = dict(in_specs=[pl.BlockSpec((2,), lambda i: (i,))])
    specs["out_specs"] = pl.BlockSpec((2,), lambda i: (i // 2,))
    assert agree(body, Type((4,), F32), (normal(8),), grid=4, **specs) == ()


@needs_triton
def test_masked_loads_and_stores():
    def body(x, out):
        start = pl.multiple_of(pl.program_id(0) * 4, 4)
        lane = plt.max_contiguous(start + jnp.arange(4), 4)
        values = plt.load(x.at[lane], mask=lane < 9, other=7, eviction_policy="evict_last")
        plt.store(out.at[pl.ds(start, 4)], values * 2, mask=lane < 11)

    assert agree(body, Type((11,), F32), (normal(9),), grid=3) == (3,)


@pytest.mark.parametrize("op", ["add", "max", "min", "and", "or", "xor", "xchg"])
@needs_triton
def test_atomics_and_their_old_values(op):
    def body(x, _, cell, old):
        i = pl.program_id(0)
        old[i] = getattr(plt, f"atomic_{op}")(cell, (i % 2,), x[i])

    x, cell = jnp.array([5, 3, 12, 6, 1]), jnp.array([7, 4])
    settings = dict(grid=5, input_output_aliases={1: 0})
    if op in ("add", "max", "min"):
        agree(body, [cell, x], (x, cell), **settings)
    else:  # Pallas's interpreter lacks the others.
        combine = getattr(np, f"bitwise_{op}", lambda old, new: new)
        cells, old = cell.tolist(), []
        for i, value in enumerate(x.tolist()):
            old.append(cells[i % 2])
            cells[i % 2] = combine(cells[i % 2], value)
        found = jx.pallas_call(body, [cell, x], **settings)(x, cell)
        assert [part.tolist() for part in found] == [cells, old]


@needs_triton
def test_accumulation_stays_parallel_and_has_a_gradient():
    def body(x, bins, _, out):
        plt.atomic_add(out, (bins[pl.program_id(0)],), x[pl.program_id(0)] ** 2)

    x, bins, zeros = normal(4), jnp.array([0, 2, 2, 1]), jnp.zeros(3)
    settings = dict(grid=4, input_output_aliases={2: 0})
    assert agree(body, zeros, (x, bins, zeros), **settings) == (4,)
    ours = jx.pallas_call(body, zeros, **settings)
    close(jax.grad(lambda x: ours(x, bins, zeros) @ jnp.arange(3.0))(x), 2 * x * bins)


@needs_triton
def test_compare_and_swap():
    def body(_, lock, old):
        old[pl.program_id(0)] = plt.atomic_cas(lock, pl.program_id(0) % 2, pl.program_id(0) + 1)

    lock = jnp.int32(0)
    agree(body, (lock, Type((4,), I32)), (lock,), grid=4, input_output_aliases={0: 0})


def test_loop_and_scoped_refs():
    def body(x, out):
        def scoped(total):
            total[...] = jnp.zeros(3)

            @pl.loop(0, 4)
            def _(i):
                total[...] += x[i] * i

            return total[...]

        def double(ref):
            ref[...] *= 2

        out[...] = pl.run_state(double)(pl.run_scoped(scoped, pltpu.VMEM((3,), F32)))

    agree(body, Type((3,), F32), (normal(4, 3),))
    grad = jax.grad(lambda x: jx.pallas_call(body, Type((3,), F32))(x).sum())(normal(4, 3))
    close(grad, np.repeat([[0], [2], [4], [6]], 3, 1))


def test_operations_of_one_chip_that_have_a_plain_meaning():
    def body(x, out):
        reciprocal = getattr(pltpu, "reciprocal", None) or pl.reciprocal
        if plt:
            plt.debug_barrier()
        out[0] = (plt.approx_tanh if plt else jnp.tanh)(x[...]) + reciprocal(x[...], approx=True)
        out[1] = pltpu.roll(x[...], 1, 1) + pltpu.roll(x[...], 2, 1, stride=1, stride_axis=0)

    x = normal(2, 4)
    rolled = np.roll(x, 1, 1) + np.stack([np.roll(row, 2 + i) for i, row in enumerate(x)])
    close(jx.pallas_call(body, Type((2, 2, 4), F32))(x), np.stack([np.tanh(x) + 1 / x, rolled]))


def test_scalar_prefetch():
    def body(table, x, out):
        out[...] = x[...] * table[pl.program_id(0)]

    spec = pltpu.PrefetchScalarGridSpec(
        1,
        grid=(3,),
        in_specs=[pl.BlockSpec((2,), lambda i, table: (table[i],))],
        out_specs=pl.BlockSpec((2,), lambda i, table: (i,)),
    )
    agree(body, Type((6,), F32), (jnp.array([3, 1, 3]), normal(8)), grid_spec=spec)


def test_named_grid_axes():
    def body(out):
        i, j = jax.lax.axis_index("i"), jax.lax.axis_index("j")
        out[i, j] = 10 * i + j + jax.lax.axis_size("j")

    found = jx.pallas_call(body, Type((2, 3), I32), grid=(("i", 2), ("j", 3)))()
    close(found, np.array([[3, 4, 5], [13, 14, 15]]))


def test_trees_of_refs():
    Pair = collections.namedtuple("Pair", "first second")

    def body(x, first, second, *, spare):
        spare[...] = x["a"][...] + x["b"][...]
        first[...], second[...] = spare[...], -spare[...]

    x, scratch = normal(3), {"spare": pltpu.VMEM((3,), F32)}
    agree(body, Pair(x, x), ({"a": x, "b": 2 * x},), scratch_shapes=scratch)


def test_pallas_block_specs_in_a_jaxext_kernel():
    def body(x, out):
        out[...] = x[...].sum(keepdims=True)

    x, out = normal(2, 6), Type((2, 6), F32)
    window = (pl.Squeezed(), pl.Element(3, padding=(1, 1)))
    settings = dict(grid=(2, 6), in_specs=[pl.BlockSpec(window, lambda i, j: (i, j))])
    settings["out_specs"] = pl.BlockSpec((None, pl.Blocked(1)), lambda i, j: (i, j))
    padded = np.pad(x, ((0, 0), (1, 1)))
    wanted = padded[:, :-2] + padded[:, 1:-1] + padded[:, 2:]
    close(jx.kernel(body, out_shape=out, **settings)(x), wanted)
    close(jx.pallas_call(body, out, **settings)(x), wanted)


def test_where_pallas_leaves_it_undefined():
    def body(x, out, aliased, spare):
        aliased[...] = jnp.full(3, 9.0)
        spare[0] += x[...].sum()
        out[...] += spare[0] + (plt.load(x.at[0], mask=False) if plt else 0)

    spec, x = pl.BlockSpec((3,), lambda: (0,)), jnp.array([1.0, 2.0])
    settings = dict(in_specs=[spec], out_specs=spec, input_output_aliases={0: 1})
    found = jx.pallas_call(body, [x, x], scratch_shapes=[pltpu.VMEM((1,), F32)], **settings)(x)
    assert [part.tolist() for part in found] == [[3, 3], [9, 9]]


def test_debug_print(capfd):
    def body(x, out):
        i = pl.program_id(0)
        pl.debug_print("{} is {:.1f}", i, x[i])
        pl.debug_print("plain", i)
        jax.debug.print("{word} {i} {{", word="{text}", i=i)
        out[i] = x[i]

    x = jnp.array([0.25, 1.5])
    jax.block_until_ready(jax.grad(lambda x: jx.pallas_call(body, x, grid=2)(x).sum())(x))
    jax.effects_barrier()
    wanted = ["0 is 0.2", "plain 0", "{text} 0 {", "1 is 1.5", "plain 1", "{text} 1 {"]
    assert capfd.readouterr().out.splitlines() == wanted


def test_what_is_specific_to_one_chip_is_refused_by_name():
    x = jnp.ones(4)
    with pytest.raises(NotImplementedError, match="`scratch_shapes` holds a semaphore"):
        jx.pallas_call(lambda x, out, sem: None, x, scratch_shapes=[pltpu.SemaphoreType.DMA])
    with pytest.raises(NotImplementedError, match="`scratch_shapes` holds a semaphore"):
        scratch = [pltpu.SemaphoreType.REGULAR((2,))]
        jx.pallas_call(lambda x, out, sem: None, x, scratch_shapes=scratch)
    with pytest.raises(NotImplementedError, match="`run_scoped` at .*test_pallas.*semaphore"):
        jx.pallas_call(lambda x, out: pltpu.sync_copy(x, out), x)(x)
    with pytest.raises(NotImplementedError, match="`get_barrier_semaphore` at .*test_pallas"):
        jx.pallas_call(lambda x, out: pl.semaphore_wait(pltpu.get_barrier_semaphore()), x)(x)
    with pytest.raises(NotImplementedError, match="`prng_seed`"):
        jx.pallas_call(lambda x, out: pltpu.prng_seed(0), x)(x)
    with pytest.raises(ValueError, match="BoundedSlice"):
        spec = pl.BlockSpec((pl.BoundedSlice(2),), lambda: (pl.ds(0, 2),))
        jx.pallas_call(lambda x, out: None, x, in_specs=[spec])(x)
    with pytest.raises(ValueError, match="leave out `grid`"):
        jx.pallas_call(lambda x, out: None, x, grid=2, grid_spec=GridSpec(2))


def test_a_masked_swap_of_pallas():
    def body(x, out, old):
        out[...] = x[...]
        mask = jnp.array([True, False])
        old[...] = pallas_primitives.swap(out, (slice(None),), jnp.array([10, 11]), mask=mask)

    out, old = jx.pallas_call(body, (i32(2), i32(2)))(jnp.array([1, 2]))
    assert (out.tolist(), old.tolist()) == ([10, 2], [1, 11])


def test_printing_a_ref_in_pallas(capsys):
    jx.pallas_call(lambda x, out: pl.debug_print("{}", x), f32(2))(jnp.arange(2.0))
    jax.effects_barrier()
    assert capsys.readouterr().out == "[0. 1.]\n"
