"""Kernels and ops on sharded arrays: the values of one device, with nothing gathered."""

import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxext as jx
from jaxext import ops
from tests.kernels.helpers import assert_close, normal

P = jax.P
DATA = P("data")
KINDS = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda x: x.name)


def ids(count, *shape):
    return np.random.default_rng(count).integers(count, size=shape).astype(np.int32)


def mesh_of(kind, shape=(8,)):
    return jax.make_mesh(shape, ("data", "model")[: len(shape)], (kind,) * len(shape))


def collectives(compiled):
    pattern = r" (all-gather|all-reduce|all-to-all|collective-permute)(?:-start)?\("
    return set(re.findall(pattern, compiled.as_text()))


def with_derivatives(fn, args):
    floats = [k for k, x in enumerate(args) if x.dtype.kind == "f"]

    def everything(*args):
        f = lambda *xs: fn(*(xs[floats.index(k)] if k in floats else x for k, x in enumerate(args)))
        point = tuple(args[k] for k in floats)
        out, pull = jax.vjp(f, *point)
        return out, pull(jnp.cos(out)), jax.jvp(f, point, tuple(map(jnp.sin, point)))[1]

    return everything if floats else fn


def check(fn, pairs, mesh):
    """Compare with one device, and return the compiled function."""
    args, specs = zip(*pairs, strict=True)
    everything = with_derivatives(fn, args)
    expected = jax.jit(everything)(*args)
    with jax.set_mesh(mesh):
        placed = jax.device_put(args, specs)
        compiled = jax.jit(everything).lower(*placed).compile()
        assert_close(compiled(*placed), expected, 1e-4)
    return compiled


rows = lambda *shape: (normal(*shape), DATA)
whole = lambda *shape: (normal(*shape), P())
CASES = {
    "layer_norm": (ops.layer_norm, rows(8, 3, 20), whole(20), whole(20)),
    "cross_entropy": (ops.cross_entropy, rows(8, 5, 30), (ids(30, 8, 5), DATA)),
    "attention": (ops.attention, rows(8, 6, 2, 4), rows(8, 6, 1, 4), rows(8, 6, 1, 4)),
    "selective_scan": (
        lambda x, dt, A, B, C: ops.selective_scan(x, dt**2, -(A**2), B, C),
        *(rows(8, 5, 6), rows(8, 5, 6), whole(6, 2), rows(8, 5, 2), rows(8, 5, 2)),
    ),
    "embedding_bag": (ops.embedding_bag, whole(9, 4), (ids(9, 24, 3), DATA), rows(24, 3)),
    "gather_scatter": (
        ops.gather_scatter,
        *(whole(9, 4), (ids(9, 40), DATA), (ids(8, 40), DATA), rows(40)),
    ),
    "segment_sum": (lambda x, i: ops.segment_sum(x, i, 5), rows(40, 3), (ids(6, 40), DATA)),
    "histogram": (lambda i: ops.histogram(i, 5), (ids(6, 8, 7), DATA)),
    "splat": (lambda at, x: ops.splat(at + 2, x, (5, 5)), rows(24, 2), rows(24)),
}


@pytest.mark.sampled
@KINDS
@pytest.mark.parametrize("name", CASES)
def test_ops_gather_nothing(name, kind):
    fn, *pairs = CASES[name]
    assert collectives(check(fn, pairs, mesh_of(kind))) <= {"all-reduce"}


@pytest.mark.sampled
@KINDS
@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_ids_are_those_of_the_whole_grid_on_two_mesh_axes(kind, backend):
    tile = jx.BlockSpec((2, 3), lambda i, j: (i, j))

    @jx.kernel(
        out_shape=lambda x, start: (x, start),
        grid=(4, 4),
        in_specs=(tile, None),
        out_specs=(tile, None),
        input_output_aliases={1: 1},
        backend=backend,
    )
    def ramp(x, start, out, total):
        i, j = jx.program_id(0), jx.program_id(1)
        out[...] = jnp.sin(x[...]) * (i + 10 * j + jx.num_programs(0))
        jx.atomic_add(total, (i + j) % 3, x[...].sum())

    fn = lambda x, start: (lambda out, total: out * total[0] + total.sum())(*ramp(x, start))
    pairs = (normal(8, 12), P("data", "model")), whole(3)
    assert collectives(check(fn, pairs, mesh_of(kind, (4, 2)))) == {"all-reduce"}


@KINDS
def test_heads_on_one_mesh_axis_and_the_batch_on_another(kind):
    pairs = [(normal(4, 6, 2, 4) * scale, P("data", None, "model")) for scale in (1, -1, 0.5)]
    assert not collectives(check(ops.attention, pairs, mesh_of(kind, (4, 2))))


@pytest.mark.parametrize("shape", [(2, 3), (3, 2)])
def test_shardings_that_only_jit_is_told_of(shape):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:6], shape), ("data", "model"))
    sharding, x = jax.NamedSharding(mesh, P("model", None, "data")), normal(6, 4, 6, 4)
    fn = lambda x: ops.attention(x, x, x)
    compiled = jax.jit(fn, in_shardings=sharding).lower(x).compile()
    assert not collectives(compiled)
    assert_close(compiled(x), jax.nn.dot_product_attention(x, x, x, is_causal=True), 1e-4)


def test_a_maximum_keeps_its_ties_and_its_nan():
    data, segments = np.round(normal(40, 3)), ids(4, 40)
    fn = lambda x, i: ops.segment_max(x, i, 4)
    mesh = mesh_of(AxisType.Auto)
    assert collectives(check(fn, [(data, DATA), (segments, DATA)], mesh)) == {"all-reduce"}
    data[17, 1] = np.nan
    with jax.set_mesh(mesh):
        found = jax.jit(fn)(*jax.device_put((data, segments), DATA))
    np.testing.assert_array_equal(found, jax.ops.segment_max(data, segments, 4))


@KINDS
def test_each_device_holds_only_its_share(kind):
    with jax.set_mesh(mesh_of(kind)):
        logits = jax.ShapeDtypeStruct((8, 256, 4096), "float32", sharding=DATA)
        labels = jax.ShapeDtypeStruct((8, 256), "int32", sharding=DATA)
        gradient = jax.jit(jax.value_and_grad(lambda *args: ops.cross_entropy(*args).mean()))
        memory = gradient.lower(logits, labels).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2**20 and memory.output_size_in_bytes < 2**22 + 2**10


@KINDS
def test_a_kernel_that_reads_across_shards_warns_once(kind):
    # The warning is once for each line, so each case gets a file name of its own.
    source = "def flip(x, out): out[jx.program_id(0)] = x[7 - jx.program_id(0)] ** 2"
    exec(compile(source, f"{kind.name}.py", "exec"), names := {"jx": jx})
    flip = jx.kernel(names["flip"], out_shape=lambda x: x, grid=8)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check(flip, [rows(8, 3)], mesh_of(kind))
    (message,) = (str(warning.message) for warning in caught)
    assert re.search(rf"flip.*`x` is sharded.*{kind.name}.py:1.*shard_map", message)


@KINDS
def test_fused_code_gathers_nothing(kind):
    swing = lambda w, x: jax.lax.fori_loop(0, 50, lambda _, x: x - 0.1 * jnp.sin(w * x), x)
    fn = jx.fuse(jax.vmap(swing, (None, 0)))
    assert collectives(check(fn, [whole(3), rows(64, 3)], mesh_of(kind))) == {"all-reduce"}


def test_an_abstract_mesh_still_exports():
    mesh = jax.sharding.AbstractMesh((8,), ("data",))
    x = jax.ShapeDtypeStruct((8, 4), "float32", sharding=jax.NamedSharding(mesh, DATA))
    assert jax.export.export(jax.jit(ops.rms_norm), platforms=["cpu"])(x).nr_devices == 8
