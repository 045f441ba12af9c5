"""Dense layers, attention and graph networks, whose products become part of a kernel."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from jax import lax

import jaxext as jx
from jaxext._compiler.costs import choices, rates
from jaxext._compiler.machine import GENERIC
from jaxext._jaxprs.tracing import call
from jaxext.fusion._factors import with_swapped_factors
from jaxext.fusion._graph import Graph
from jaxext.fusion._planner import plan
from tests.fusion.helpers import assert_same, check, normal, temporaries, text_of


@pytest.fixture
def forced(monkeypatch):
    """Small arrays count as large, and every region becomes a kernel."""
    monkeypatch.setattr(rates, "MARGIN", 0)
    monkeypatch.setattr(rates, "LEAST_SECONDS", 0)
    monkeypatch.setattr(choices, "LARGE", 2**11)


@pytest.fixture
def grids_win(monkeypatch, forced):
    """Of the regions of a product, one of those with several axes is taken."""
    monkeypatch.setattr("jaxext.fusion._planner._Planner._straight_options", lambda *args: [])


def layers_of(*widths):
    pairs = enumerate(itertools.pairwise(widths))
    return [(normal(m, n, seed=k) / m**0.5, normal(n, seed=k)) for k, (m, n) in pairs]


def perceptron(layers, x):
    for w, b in layers:
        x = jnp.tanh(x @ w + b)
    return x


def gradient(f, *positions):
    return jax.value_and_grad(lambda *args: jnp.square(f(*args)).mean(), positions or 0)


def attention(q, k, v):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True)


def plain_attention(q, k, v):
    q, k, v = (np.asarray(x, float) for x in (q, k, v))
    scores = np.einsum("bthd,bshd->bhts", q, k) / q.shape[-1] ** 0.5
    weights = np.tril(np.exp(scores))
    return np.einsum("bhts,bshd->bthd", weights / weights.sum(-1, keepdims=True), v)


@pytest.mark.by_estimates
@pytest.mark.parametrize("batch", [(4096,), (4000,), (16, 256)])
def test_wide_layers_never_store_their_activations(batch):
    args = layers_of(8, 128, 128, 64), normal(*batch, 8)
    fused, plain = gradient(jx.fuse(perceptron)), gradient(perceptron)
    assert_same(jax.jit(fused)(*args), plain(*args))
    assert "dot_general" not in text_of(fused, *args)
    assert temporaries(fused, *args) < temporaries(plain, *args) / 3


@pytest.mark.by_estimates
@pytest.mark.no_region
def test_a_product_whose_matrix_leaves_the_cache_is_left_to_xla():
    check(perceptron, layers_of(1024, 1024, 1024), normal(256, 1024), programs=0)


@pytest.mark.by_estimates
def test_attention_never_stores_its_scores():
    args = [normal(2, 512, 3, 32, seed=k) for k in range(3)]
    report = check(attention, *args)
    assert report.kernels[0].programs == 2 * 3 * 512
    assert_same(jx.fuse(attention)(*args), jnp.float32(plain_attention(*args)))
    fused, plain = (gradient(f, 0, 1, 2) for f in (jx.fuse(attention), attention))
    for found, expected in zip(jax.jit(fused)(*args)[1], plain(*args)[1], strict=True):
        assert_same(1e4 * found, 1e4 * expected)
    assert temporaries(fused, *args) < 2 * 3 * 512 * 512 * 4 / 2


@pytest.mark.parametrize("backend", ["cpu", "debug"])
def test_a_value_that_lacks_an_outer_axis_is_stored_once(grids_win, backend):
    def f(x, y, w):
        scale = jnp.sin(w)  # It has only the axis of the rows.
        scores = jnp.einsum("btd,bsd->bts", x, y) * scale[:, None]
        return scores.sum(2), scores.sum((0, 2)), scores.sum(1), (scores * scores).sum(), scale

    args = normal(3, 35, 8), normal(3, 20, 8, seed=1), normal(35)
    fused = jx.fuse(f, backend=backend)
    assert_same(fused(*args), f(*args))
    assert jx.explain(fused, *args).kernels[0].programs in (3 * 35, 3 * 20)


@settings(max_examples=15, suppress_health_check=["function_scoped_fixture"])
@given(st.data())
def test_cuts_along_several_axes_agree_with_jax(grids_win, data):
    sizes = {k: data.draw(st.sampled_from(n), label=k) for k, n in SIDES.items()}
    batch, rows = data.draw(st.sampled_from([("b", "t"), ("bh", "t"), ("", "bt"), ("h", "bt")]))
    left, right, result = (
        "".join(data.draw(st.permutations(x)))
        for x in (batch + rows + "d", batch + "sd", batch + rows + "s")
    )
    after = data.draw(st.sampled_from(AFTER))
    axis = data.draw(st.integers(0, len(result) - 1))

    def f(x, y):
        return after(jnp.einsum(f"{left},{right}->{result}", jnp.sin(x), y) / 4, axis)

    f = (
        jax.grad(lambda x, y, f=f: jnp.sin(f(x, y)).sum(), (0, 1))
        if data.draw(st.booleans())
        else f
    )
    args = [normal(*map(sizes.get, names)) for names in (left, right)]
    assert_same(jx.fuse(f)(*args), f(*args), 3e-4)


SIDES = {"b": (2, 5), "h": (3, 4), "t": (48, 70), "s": (33, 64), "d": (3, 16)}
AFTER = [
    jax.nn.softmax,
    jnp.cumsum,
    jnp.max,
    lambda z, axis: jnp.tanh(z).sum(axis),
    lambda z, axis: z - z.mean(axis, keepdims=True),
    lambda z, axis: z * lax.broadcasted_iota(z.dtype, z.shape, axis) / 50,
    lambda z, axis: jnp.roll(z, 1, axis) * z,
]


@pytest.mark.by_estimates
def test_a_graph_network_repeats_its_gathers_and_not_its_products(monkeypatch):
    def network(weights, nodes, edges, ends):
        for w in weights:
            edges = jnp.tanh(jnp.concatenate([edges, *nodes[ends]], -1) @ w)
            nodes = nodes + jax.ops.segment_sum(edges, ends[1], len(nodes)) / 8
        return nodes

    copied, recompute = [], Graph.recompute

    def watched(graph, group, eqns, values):
        copied.extend(graph.eqns[k].primitive.name for k in eqns)
        recompute(graph, group, eqns, values)

    monkeypatch.setattr(Graph, "recompute", watched)
    ends = np.random.default_rng(0).integers(0, 1000, (2, 8000), np.int32)
    args = [normal(96, 32, seed=k) / 10 for k in range(2)], normal(1000, 32), normal(8000, 32), ends
    check(gradient(network), *args)
    assert "gather" in copied and "dot_general" not in copied


@pytest.mark.no_region
@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize("rows, columns", [((40,), (50,)), ((5, 8), (50,)), ((40,), (5, 10))])
def test_a_transposed_product_is_the_product_of_swapped_factors(batch, rows, columns):
    first = list(range(len(batch)))
    x, y = normal(*batch, 7, *rows), normal(*batch, *columns, 7)
    rank, edge = len(batch + rows + columns), len(batch + rows)

    def f(x, y):
        product = lax.dot_general(x, y, (([len(batch)], [y.ndim - 1]), (first, first)))
        return product.transpose(*first, *range(edge, rank), *range(len(batch), edge))

    swapped = with_swapped_factors(jax.make_jaxpr(f)(x, y))
    assert "transpose" not in str(swapped)
    assert_same(call(swapped, x, y)[0], f(x, y))


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize("batch", [(), (2,), (3,), (40,)])
@pytest.mark.parametrize("spelling", ["ij,...j->...i", "ji,...j->...i"])
def test_a_loop_of_products_with_one_large_matrix(dtype, batch, spelling):
    def run(a, z):
        return lax.fori_loop(0, 3, lambda _, z: jnp.einsum(spelling, a, z) / 10, z)

    a, z = (normal(*s) + 1j * normal(*s, seed=1) for s in ((101, 101), (*batch, 101)))
    a, z = (x if dtype == "complex64" else x.real for x in (a, z))
    expected = np.asarray(z)
    for _ in range(3):
        expected = np.einsum(spelling, a, expected) / 10
    assert_same(jx.fuse(run)(a, z), expected)


@pytest.mark.parametrize("is_late", [False, True])
def test_a_copy_is_never_compared_with_its_original(forced, is_late):
    def f(x, w, scale):
        y = (x @ w) * scale + scale
        best, others = y.max(1, keepdims=True), [2 * y, 3 * y, 4 * y]
        later = jnp.arcsin(1j * best).imag > -1e30
        ties = y == (jnp.where(later, best, 0) if is_late else best)
        return [jnp.where(later, z, 0) for z in (ties.astype(y.dtype), *others)]

    args = normal(512, 128), normal(128, 128) / 12, normal(128)
    assert_same(jx.fuse(f)(*args), f(*args))
    graph = plan(jax.make_jaxpr(f)(*args), GENERIC).graph
    read = lambda name: {x.invars[0] for x in graph.eqns if x.primitive.name == name}
    assert graph.originals and read("eq") <= read("reduce_max")
