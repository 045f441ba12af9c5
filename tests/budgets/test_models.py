"""Flax and Equinox models, with dropout and batch statistics."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import jaxext as jx
from jaxext._compat import keeps_barriers
from tests.budgets.helpers import assert_close, check, normal, run

X, KEY = normal(256, 16), jax.random.key(0)


class LinenLayer(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        y = nn.BatchNorm(use_running_average=False)(nn.Dense(64)(x))
        return x + nn.Dense(16)(nn.Dropout(0.2, deterministic=False)(nn.gelu(y))), None


@pytest.mark.slow
def test_linen():
    axes, rngs = {"params": 0, "batch_stats": 0}, {"params": True, "dropout": True}
    model = nn.scan(LinenLayer, variable_axes=axes, split_rngs=rngs, length=8)()
    variables = jax.jit(model.init)(KEY, X, None)

    def loss(params, statistics, key):
        variables = {"params": params, "batch_stats": statistics}
        (y, _), new = model.apply(variables, X, None, rngs={"dropout": key}, mutable="batch_stats")
        return (y**2).mean(), new

    check(loss, (variables["params"], variables["batch_stats"], KEY), 0.4, has_aux=True)


@pytest.mark.slow
def test_equinox():
    keys = jax.random.split(KEY, 4)
    make = lambda key: [eqx.nn.MLP(16, 16, 64, 1, jax.nn.gelu, key=key), eqx.nn.Dropout(0.2)]
    model = eqx.nn.Sequential([layer for key in keys for layer in make(key)])
    loss = lambda model, x: (jax.vmap(lambda x: model(x, key=KEY))(x) ** 2).mean()
    expected, plain = run(lambda x: eqx.filter_grad(loss)(model, x), X)
    budgeted = jx.checkpoint(loss, memory_budget=int(0.6 * plain))
    found, memory = run(lambda x: eqx.filter_grad(budgeted)(model, x), X)
    assert_close(found, expected)
    assert memory <= 0.6 * plain


@pytest.mark.slow
@pytest.mark.xfail(
    not keeps_barriers(),
    reason="What stands in for barriers takes a few hundred bytes more than hand placement.",
    raises=ValueError,
)
def test_a_tied_embedding_has_one_gradient():
    def loss(params, tokens, wrap=lambda step: step):
        table, layers = params
        step = wrap(lambda x, w: (x + jax.nn.gelu(x @ w) @ w.T, None))
        x = jax.lax.scan(step, table[tokens], layers)[0]
        return jax.nn.logsumexp(x @ table.T, -1).mean()

    args = (normal(4096, 128, scale=0.1), normal(8, 128, 512, scale=0.02)), jnp.arange(32)
    expected, by_hand = run(jax.grad(lambda *args: loss(*args, jax.checkpoint)), *args)
    found, memory = run(jax.grad(jx.checkpoint(loss, memory_budget=by_hand)), *args)
    assert_close(found, expected)
    assert memory <= by_hand


@pytest.mark.slow
def test_a_block_seq_of_unequal_layers():
    widths = [8, 8, 128, 8, 128, 128, 64, 128]
    blocks = [eqx.nn.MLP(16, 16, width, 1, jax.nn.gelu, key=KEY) for width in widths]

    def loss(remat, x):
        layers = jx.nn.BlockSeq(blocks, jx.Axis("layer", len(blocks)), remat)
        return (layers.fold_via(lambda layer, x: x + jax.vmap(layer)(x))(x) ** 2).sum()

    expected, plain = run(jax.grad(lambda x: loss(False, x)), X)
    found, memory = run(jax.grad(lambda x: loss(int(0.6 * plain), x)), X)
    assert_close(found, expected)
    assert memory <= 0.6 * plain


@pytest.mark.parametrize("kind", [jx.nn.Stacked, jx.nn.BlockSeq])
def test_layers_may_share_a_plain_array(kind):
    layers = kind.init(jx.Axis("layer", 4), eqx.nn.Linear)(4, 4, key=jax.random.split(KEY, 4))
    x, mask, scales = normal(4), jnp.array([True, False, True, True]), normal(4, 1)
    apply = lambda layer, x, mask, scale: jnp.where(mask, layer(x), 0) * scale
    expected = x
    for layer, scale in zip(layers.unstacked(), scales, strict=True):
        expected = apply(layer, expected, mask, scale)
    is_scanned = lambda leaf: leaf.dtype != bool
    assert_close(layers.fold_via(apply, is_scanned=is_scanned)(x, mask, scales), expected)
    each = jnp.stack([layer(x) for layer in layers.unstacked()])
    assert_close(layers.vmap(x, is_scanned=False), each)
    with pytest.raises(TypeError, match="`is_scanned` must be a bool"):
        layers.fold(x, is_scanned="mask")
