"""The products that XLA keeps in fused code, and dense models as a whole."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies as st
from jax import lax

import jaxext as jx
from jaxext._jaxprs.tracing import call
from jaxext.fusion._graph import Graph
from jaxext.fusion._products import with_matrix_products
from tests.fusion.helpers import assert_same, normal, swings, temporaries, text_of

pytestmark = [pytest.mark.by_estimates, pytest.mark.no_region]
newest = pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="it gains only from jax 0.12")
SIDES = dict(zip("bcijklmnop", (2, 3, 8, 5, 9, 10, 4, 12, 6, 7), strict=True))


@given(st.data())
def test_a_product_in_any_layout_agrees_with_numpy(data):
    def some(letters, least=1):
        return letters[: data.draw(st.integers(least, len(letters)))]

    def arranged(batch, summed, free):
        usual = st.sampled_from([batch + summed + free, batch + free + summed])
        return "".join(data.draw(usual | st.permutations(batch + summed + free)))

    batch, summed, rows, columns = some("bc", 0), some("ijk"), some("lm"), some("nop")
    a, b = arranged(batch, summed, rows), arranged(batch, summed, columns)
    summed = data.draw(st.permutations(summed))
    numbers = [[[x.index(k) for k in axes] for x in (a, b)] for axes in (summed, batch)]
    x, y = (normal(*map(SIDES.get, names)) for names in (a, b))
    jaxpr = jax.make_jaxpr(lambda x, y: lax.dot_general(x, y, numbers))(x, y)
    result = batch + "".join(k for k in a + b if k in rows + columns)
    expected = np.einsum(f"{a},{b}->{result}", x, y)
    assert_same(call(with_matrix_products(jaxpr), x, y)[0], expected)


def weight_gradient(x, g):
    return jnp.einsum("btd,bth->dh", x, g)


def in_scan(f):
    return lambda x, g: lax.scan(lambda x, _: (x + f(x, g)[0], None), x, length=2)[0]


def in_branch(f):
    return lambda x, g: lax.cond(x[0, 0, 0] > 0, f, lambda x, g: -f(g, x), x, g)


@newest
@pytest.mark.parametrize("around", [lambda f: f, jax.jit, jax.checkpoint, in_scan, in_branch])
def test_a_factor_is_not_copied_to_be_transposed(around):
    f, args = around(weight_gradient), (normal(8, 128, 128) / 30, normal(8, 128, 128, seed=1) / 30)
    assert_same(jx.fuse(f)(*args), jax.jit(f)(*args))
    assert temporaries(jx.fuse(f), *args) < temporaries(f, *args) - args[0].nbytes / 2


def test_an_exported_product_stays_as_it_is():
    x = normal(8, 128, 128)
    assert "reshape" not in jax.export.export(jax.jit(jx.fuse(weight_gradient)))(x, x).mlir_module()


def weights_of(depth, width, hidden):
    shapes = (width, hidden), (hidden, width)
    return [tuple(normal(*shape, seed=k) / 20 for shape in shapes) for k in range(depth)]


@pytest.mark.parametrize("activation", [jax.nn.gelu, jnp.tanh])
def test_the_forward_half_of_a_dense_model_stores_no_more_than_xla(activation):
    def model(weights, x):
        return functools.reduce(lambda x, w: x + activation(x @ w[0]) @ w[1], weights, x)

    def gradient(f):
        return jax.value_and_grad(lambda weights, x: jnp.square(f(weights, x)).mean())

    args, fused = (weights_of(2, 64, 256), normal(4096, 64)), gradient(jx.fuse(model))
    assert_same(jax.jit(fused)(*args), gradient(model)(*args))
    whole = jx.fuse(gradient(model))
    ours, theirs = (text_of(f, *args).count("jaxext_kernel") for f in (fused, whole))
    assert ours == theirs
    assert temporaries(fused, *args) <= temporaries(whole, *args)


def layers(weights, x):
    for up, down in weights:
        x = jax.nn.standardize(x + jax.nn.gelu(x @ up + 0.1) @ down)
    return x


def test_an_activation_saves_only_what_xla_would_store():
    weights, x = weights_of(2, 16, 256), normal(8, 256, 16)
    (found, pull), (expected, plain) = (jax.vjp(f, weights, x) for f in (jx.fuse(layers), layers))
    assert_same((found, pull(x)), (expected, plain(x)))
    wide = [r for r in jax.tree.leaves(pull) if r.shape == (8, 256, 256)]
    assert len(wide) <= 2 * len(weights)  # The product and its `tanh`.


def test_a_norm_along_rows_is_planned_once(monkeypatch):
    copies, recompute = [], Graph.recompute
    monkeypatch.setattr(Graph, "recompute", lambda *args: copies.append(recompute(*args)))
    gradient = jax.grad(lambda *args: jnp.sin(layers(*args)).sum())
    args = weights_of(3, 128, 64), normal(8, 128, 128)
    assert_same(jx.fuse(gradient)(*args), gradient(*args))
    assert not copies


@pytest.mark.parametrize("shape", [(2048, 256), (2048, 1)])
def test_a_residual_that_a_rule_compares_is_saved(shape):
    @jax.custom_vjp
    def peak(y):
        return y.max(-1)

    peak.defvjp(
        lambda y: (y.max(-1), (y, y.max(-1))),
        lambda saved, ct: ((saved[0] == saved[1][..., None]) * ct[..., None],),
    )

    def f(x, w):
        angles = swings(0.5, x[:, :1] * jnp.ones(2))[0]
        return peak(1.7 * x * w[0] + 0.3 * w[1]) + (jnp.tile(angles, 512) @ wide).sum(-1)

    x, w, ct, wide = normal(*shape), normal(2, 256), normal(2048), normal(1024, 512) / 4
    pull, plain = (jax.vjp(g, x, w)[1] for g in (jx.fuse(f), f))
    assert_same(pull(ct), plain(ct), 1e-3)
    saved = (r for r in jax.tree.leaves(pull) if r.shape == (2048, 256))
    assert any(np.allclose(r, 1.7 * x * w[0] + 0.3 * w[1], atol=1e-5) for r in saved)
