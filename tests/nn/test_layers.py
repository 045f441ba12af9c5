import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxext as jx
from jaxext import axes
from tests.loops.helpers import counted

Policy = jx.ScanCheckpointPolicy
Layer, Embed, Out = jx.Axis("layer", 5), jx.Axis("embed", 3), jx.Axis("out", 3)
RNG = np.random.default_rng(0)
W, B = RNG.normal(size=(5, 3, 3)).astype("f"), RNG.normal(size=(5, 3)).astype("f")
both = pytest.mark.parametrize("kind", [jx.nn.Stacked, jx.nn.BlockSeq])


class Block(eqx.Module):
    weight: jx.NamedArray
    bias: jax.Array
    gain: float
    activation: object

    @staticmethod
    def init(weight, bias, gain=0.5):
        return Block(weight, bias, gain, axes.tanh)

    def __call__(self, x, shift=0.0):
        h = jx.checkpoint_name(axes.dot(x, self.weight, axis=Embed), "h").rename({Out: Embed})
        return self.activation(self.gain * h + jx.named(self.bias, Embed) + shift)


def build(kind, remat=False, scale=1):
    make = kind.init(Layer, Block, gradient_checkpointing=remat)
    return make(jx.named(scale * W, (Layer, Embed, Out)), bias=scale * B)


def by_hand(w=W, b=B, shifts=(0,) * 5, xp=np):
    states = [xp.ones(3)]
    for i in range(5):
        states.append(xp.tanh(0.5 * states[-1] @ w[i] + b[i] + shifts[i]))
    return xp.stack(states[1:])


@both
def test_fold_scan_and_vmap(kind):
    layers, x, shifts = build(kind), axes.ones(Embed), np.linspace(0, 1, 5, dtype="f")
    expected = by_hand(shifts=shifts)
    assert_allclose(layers.fold(x, shifts, unroll=2).array, expected[-1], rtol=1e-5)
    last, states = layers.scan_via(lambda layer, x, s: (layer(x, s),) * 2)(
        x, s=jx.named(shifts, Layer)
    )
    assert states.axes == (Layer, Embed)
    assert_allclose(states.array, expected, rtol=1e-5)
    assert_allclose(last.array, expected[-1], rtol=1e-5)
    assert_allclose(layers.fold_via(lambda m, c: c + m.bias.sum())(0.0), B.sum(), rtol=1e-5)
    assert_allclose(layers.vmap(x).array, np.tanh(0.5 * W.sum(1) + B), rtol=1e-5)
    assert_array_equal(layers.vmap_via(lambda layer: layer.bias)(), B)


@both
def test_scan_calls_the_layer(kind):
    layers = kind.init(Layer, lambda b: jax.tree_util.Partial(lambda b, c: (c + b, c), b))(B)
    last, states = layers.scan(jnp.zeros(3))
    assert_allclose(last, B.sum(0), rtol=1e-5)
    assert_allclose(states, B.cumsum(0) - B, atol=1e-6)


@both
def test_get_layer_and_unstacked(kind):
    layers = build(kind)
    assert layers.get_layer(-1).weight.axes == (Embed, Out) and layers.get_layer(2).gain == 0.5
    assert_array_equal(layers.get_layer(-1).weight.array, W[4])
    assert_array_equal([layer.bias for layer in layers.unstacked()], B)
    with pytest.raises(IndexError, match="5 layers"):
        layers.get_layer(5)


def test_plain_equinox_layers_with_keys():
    keys = jax.random.split(jax.random.key(0), 5)
    stacked = jx.nn.Stacked.init(Layer, eqx.nn.Linear)(3, 3, key=keys)
    assert_allclose(stacked.get_layer(3).weight, eqx.nn.Linear(3, 3, key=keys[3]).weight, rtol=1e-6)
    with pytest.raises(ValueError, match=r"split\(key, 5\)"):
        jx.nn.Stacked.init(Layer, eqx.nn.Linear)(3, 3, key=keys[0])


def loss(layers):
    return layers.fold(axes.ones(Embed)).sum().scalar()


@pytest.fixture(scope="module")
def expected_gradient():
    return jax.jit(jax.grad(lambda w: by_hand(w, xp=jnp)[-1].sum()))(W)


@pytest.mark.sampled
@both
@pytest.mark.parametrize(
    "remat",
    [
        "offload",
        "nested",
        Policy(checkpoints=2, save_block_internals="h"),
        Policy(memory_budget=1800),
    ],
    ids=repr,
)
def test_gradient(kind, remat, expected_gradient):
    gradient = eqx.filter_jit(eqx.filter_grad(loss))(build(kind, remat))
    found = [layer.weight.array for layer in gradient.unstacked()]
    assert_allclose(found, expected_gradient, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("remat", "carries", "runs"),
    [(True, 12, 24), ("nested", 6, 30), (Policy(checkpoints=2), 3, 40)],
)
def test_block_seq_follows_its_policy(remat, carries, runs):
    step = lambda c: jnp.tanh(c)
    layers = jx.nn.BlockSeq([step] * 12, jx.Axis("layer", 12), remat)
    residuals = jax.eval_shape(lambda x: jax.tree.leaves(jax.vjp(layers.fold, x)[1]), jnp.ones(7))
    assert len(residuals) <= carries + 1
    count = []
    apply = lambda layer, c: layer(counted(count, c))
    jax.block_until_ready(jax.jit(jax.value_and_grad(layers.fold_via(apply)))(1.0))
    jax.effects_barrier()
    assert len(count) == runs


@both
def test_budget_that_nothing_fits(kind):
    layers = build(kind, Policy(memory_budget=10))
    assert_allclose(loss(layers), by_hand()[-1].sum(), rtol=1e-5)
    with pytest.raises(ValueError, match="smallest budget"):
        eqx.filter_grad(loss)(layers)
    assert jx.remat_report(layers.fold, axes.ones(Embed)).length == 5


@both
def test_state_dict_format(kind):
    """Saved models depend on these keys and layouts, so they must never change."""
    state = build(kind).to_state_dict("h")
    assert list(state) == [f"h.{i}.{field}" for i in range(5) for field in ("weight", "bias")]
    assert all(isinstance(value, jax.Array) for value in state.values())
    assert_array_equal(state["h.3.weight"], W[3])
    assert_array_equal(state["h.3.bias"], B[3])
    assert list(build(kind).to_state_dict())[:2] == ["0.weight", "0.bias"]


def test_state_dict_format_of_a_whole_model():
    inner = lambda b: {"parts": jx.nn.Stacked.init(jx.Axis("part", 2), lambda b: [b])(b)}
    outer = jx.nn.Stacked.init(jx.Axis("layer", 1), inner)(B[None, :2])
    model = {"norm": eqx.nn.LayerNorm(3), "blocks": outer}
    state = jx.nn.to_state_dict(model)
    assert list(state) == ["blocks.0.parts.0.0", "blocks.0.parts.1.0", "norm.weight", "norm.bias"]
    shapes = eqx.filter_eval_shape(lambda: model)
    assert eqx.tree_equal(jx.nn.from_state_dict(shapes, state), model)


@both
@pytest.mark.parametrize("source", [jx.nn.Stacked, jx.nn.BlockSeq])
def test_either_class_loads_what_the_other_saved(kind, source, tmp_path):
    np.savez(tmp_path / "model.npz", **build(source).to_state_dict("h"))
    with np.load(tmp_path / "model.npz") as state:
        assert eqx.tree_equal(build(kind, scale=0).from_state_dict(state, "h"), build(kind))


@both
def test_bad_state_dicts(kind):
    layers = build(kind)
    state = layers.to_state_dict()
    with pytest.raises(KeyError, match="'2.bias'"):
        layers.from_state_dict({key: value for key, value in state.items() if key != "2.bias"})
    with pytest.raises(ValueError, match=r"'4.weight' has shape \(3,\).*\(3, 3\)"):
        layers.from_state_dict(state | {"4.weight": B[0]})
    with pytest.raises(ValueError, match="'0.bias' has dtype int32"):
        layers.from_state_dict(state | {"0.bias": jnp.arange(3)})
    with pytest.raises(ValueError, match="'5.bias', but there are only 5"):
        layers.from_state_dict(state | {"5.bias": B[0]})


def test_keys_are_those_of_haliax():
    hax = pytest.importorskip("haliax")

    class Scale(eqx.Module):
        scale: hax.NamedArray
        init = staticmethod(lambda scale: Scale(scale))

    layer = hax.Axis("layer", 5)
    scale = hax.named(B, (layer, "embed"))
    theirs = hax.nn.Stacked.init(layer, Scale)(scale).to_state_dict("h")
    ours = jx.nn.Stacked.init(layer, Scale)(0 * scale).from_state_dict(theirs, "h")
    assert list(ours.to_state_dict("h")) == list(theirs)
    assert type(ours.stacked.scale) is hax.NamedArray
    assert_array_equal(ours.stacked.scale.array, B)
