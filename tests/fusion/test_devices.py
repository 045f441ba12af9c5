"""On several CPU devices, each runs kernels on its own shard."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding

import jaxext as jx
from jaxext._compiler.backends import cpu
from tests.fusion.helpers import assert_same, normal, swing, swings, total

RATE, Y = jnp.float32(1), normal(4096, 2)
MOVES = "all-gather", "all-to-all", "collective-permute"


def mesh_of(kind=AxisType.Auto, shape=(4,)):
    return jax.make_mesh(shape, ("d", "e")[: len(shape)], (kind,) * len(shape))


def sharded(x, *spec, **options):
    return jax.device_put(x, NamedSharding(mesh_of(**options), jax.P(*spec)))


@pytest.fixture(params=["fuse", "fuse_all"])
def compare(request):
    """It checks a function against `jit`, and gives its compiled text."""

    def compare(f, *args):
        expected = jax.jit(f)(*args)
        with jx.fuse_all(request.param == "fuse_all"):
            run = jax.jit(jx.fuse(f) if request.param == "fuse" else f).lower(*args).compile()
        assert_same(found := run(*args), expected)
        for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
            assert x.sharding.is_equivalent_to(y.sharding, x.ndim)
        return run.as_text()

    return compare


@pytest.fixture
def cores(monkeypatch, change_host):
    """Those that each kernel is compiled for, on a host with eight."""
    change_host(cores=8)
    seen, write = set(), cpu._write
    monkeypatch.setattr(cpu, "_write", lambda *args: seen.add(args[1].cores) or write(*args))
    return seen


def runs_kernels_in_place(text):
    return "jaxext_kernel" in text and " while(" not in text and not any(x in text for x in MOVES)


@pytest.mark.sampled
@pytest.mark.parametrize("f", [swings, jax.value_and_grad(total(swings), (0, 1))])
def test_automatic_sharding(f, compare, cores):
    text = compare(f, RATE, sharded(Y, "d"))
    assert runs_kernels_in_place(text) and "f32[4096," not in text and cores == {2}


def test_without_shardy(compare):
    if "jax_use_shardy_partitioner" not in jax.config.values:
        pytest.skip("This JAX has only Shardy.")
    with jax._src.config.use_shardy_partitioner(False):
        assert runs_kernels_in_place(compare(swings, RATE, sharded(Y[:512], "d")))


def test_a_mesh_of_two_axes(compare):
    for spec, shape in ("e", (3, 2)), (("d", "e"), (2, 4)):
        assert runs_kernels_in_place(compare(swings, RATE, sharded(Y, spec, shape=shape)))


@pytest.mark.slow
def test_explicit_sharding(compare):
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        y = sharded(Y, "d", kind=AxisType.Explicit)
        for f in swings, jax.grad(total(swings), (0, 1)):
            assert runs_kernels_in_place(compare(f, RATE, y))


def test_a_constraint_inside(compare):
    def f(y):
        return swings(RATE, lax.with_sharding_constraint(y, NamedSharding(mesh_of(), jax.P("d"))))

    assert runs_kernels_in_place(compare(f, sharded(Y)))


def test_the_cut_follows_the_sharded_axis(compare):
    def f(x):
        return lax.fori_loop(0, 9, lambda _, x: jnp.sin(x) + x, x)

    for spec in ("d",), (None, "d"):
        assert runs_kernels_in_place(compare(f, sharded(normal(48, 256), *spec)))


@pytest.mark.no_region
def test_a_loop_that_mixes_the_shards_stays_with_xla(compare):
    def f(y):
        return lax.fori_loop(0, 9, lambda _, y: jnp.sin(y) - y.mean(0), y)

    assert "all-gather" not in compare(f, y := sharded(Y, "d"))
    (slow,) = jx.explain(jx.fuse(f), y).slow_paths
    assert "several devices" in slow.reason


def test_shard_map_with_a_collective(compare, cores):
    def own(y):
        y = jax.vmap(lambda y: swing(RATE, y, 200)[0])(y)  # Two threads' work for any vectors.
        return y - lax.pmean(y.mean(0), "d")

    f = jax.shard_map(own, mesh=mesh_of(), in_specs=jax.P("d"), out_specs=jax.P("d"))
    assert runs_kernels_in_place(compare(f, y := sharded(Y, "d"))) and cores == {2}
    assert [(x.programs, x.threads) for x in jx.explain(jx.fuse(f), y).kernels] == [(1024, 2)]


def test_pmap(cores):
    f, y = jax.pmap(lambda y: swings(RATE, y)), Y.reshape(8, -1, 2)
    expected = f(y)
    with jx.fuse_all():
        assert_same(f(y), expected)
        assert runs_kernels_in_place(f.lower(y).compile().as_text()) and cores == {1}


def test_a_compensated_sum_over_the_devices(compare):
    def loss(w, x):
        return lax.scan(lambda x, _: (jnp.tanh(x @ w), None), x, length=300)[0].sum()

    w, x = normal(24, 24) / 6 + jnp.eye(24) / 9, sharded(normal(512, 24), "d")
    assert runs_kernels_in_place(compare(jax.grad(loss), w, x))


@pytest.mark.sampled
@pytest.mark.parametrize("fn", ["add", "max"])
@pytest.mark.parametrize("by_hand", [False, True])
def test_a_scatter_from_sharded_edges_counts_its_table_once(fn, by_hand, compare, monkeypatch):
    monkeypatch.setattr("jaxext._compiler.costs.rates.MARGIN", 0)

    def f(table, ends):
        return getattr(table.at[ends], fn)(jnp.sin(table[::-1][ends]))

    def on_each(table, ends):
        return f(lax.pcast(table, "d", to="varying"), ends)

    mapped = jax.shard_map(
        on_each, mesh=mesh_of(), in_specs=(jax.P(), jax.P("d")), out_specs=jax.P("d")
    )
    ends = (300 * jnp.abs(normal(40_000))).astype(jnp.int32)
    text = compare(mapped if by_hand else f, sharded(normal(900, 16)), sharded(ends, "d"))
    assert "jaxext_kernel" in text
