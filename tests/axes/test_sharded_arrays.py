"""Named arrays, loops and layers on a mesh, against the same code on one device."""

import contextlib
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxext as jx
from jaxext import axes

P = jax.P
Batch, Embed, Mlp, Layer = map(jx.Axis, ("batch", "embed", "mlp", "layer"), (8, 4, 6, 4))
MAPPING = {"batch": "data", "mlp": "model"}
KEY = jax.random.key(0)
TYPES = {
    "auto": (AxisType.Auto,) * 2,
    "explicit": (AxisType.Explicit,) * 2,
    "mixed": (AxisType.Explicit, AxisType.Auto),
}


def mesh_of(kind="explicit"):
    return jax.make_mesh((4, 2), ("data", "model"), TYPES[kind])


def normal(*shape):
    sizes = [axis.size for axis in shape]
    return jx.named(np.random.default_rng(sizes).normal(size=sizes).astype("f"), shape)


def spec(x):
    return tuple(x.array.sharding.spec) + (None,) * (x.ndim - len(x.array.sharding.spec))


def close(found, wanted):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-5), found, wanted)


ids = lambda x: (x.sum(Mlp) > 0).astype(int)
#: A function of x[batch, mlp] and w[embed, mlp], and the spec of its result.
CASES = {
    "dot": (lambda x, w: axes.dot(x, w, axis=Mlp), ("data", None)),
    "dot of three": (lambda x, w: axes.dot(x, w, w, axis=Embed), ("data", "model")),
    "broadcast": (lambda x, w: axes.where(x > 0, x, w), ("data", "model", None)),
    "two axes on one": (lambda x, w: x * x.rename({Batch: "other"}), ("data", "model", None)),
    "take": (lambda x, w: w.take(Embed, ids(x)), ("data", "model")),
    "take along": (lambda x, w: x[Mlp, ids(x)], ("data",)),
    "index": (lambda x, w: x[Batch, 3], ("model",)),
    "slice": (lambda x, w: x[Batch, 1:4], (None, "model")),
    "update": (lambda x, w: x.at[Mlp, ids(x)].add(x.sum(Mlp)), ("data", "model")),
    "masked mean": (lambda x, w: x.mean(Mlp, where=w[Embed, 0] > 0), ("data",)),
    "softmax": (lambda x, w: axes.softmax(x, Mlp, where=axes.arange(Mlp) > 1), ("data", "model")),
    "cumsum": (lambda x, w: x.cumsum(Batch), ("data", "model")),
    "sort": (lambda x, w: axes.sort(x, Mlp), ("data", "model")),
    "roll": (lambda x, w: axes.roll(x, 3, Batch), ("data", "model")),
    "flatten": (lambda x, w: x.flatten_axes((Mlp, Batch), "flat"), ("model",)),
    "unflatten": (lambda x, w: x.unflatten_axis(Batch, {"a": 4, "b": 2}), ("data", None, "model")),
    "stack": (lambda x, w: axes.stack("s", [x, axes.ones(x.axes)]), (None, "data", "model")),
    "join": (lambda x, w: axes.concatenate("batch", [x, axes.ones(x.axes)]), ("data", "model")),
    "one hot": (lambda x, w: axes.one_hot(ids(x), Mlp) * x, ("data", "model")),
    "random": (
        lambda x, w: axes.random.uniform(KEY, x.axes, minval=x, maxval=9),
        ("data", "model"),
    ),
    "categorical": (lambda x, w: x[Mlp, axes.random.categorical(KEY, x, Mlp)], ("data",)),
    "vmap": (
        lambda x, w: jx.vmap(lambda x, i: x * i, Batch)(x, axes.arange(Batch)),
        ("data", "model"),
    ),
    "fold over shards": (
        lambda x, w: jx.fold(lambda c, x: axes.sin(c + x), Batch, remat=True)(w, x),
        (None, "model"),
    ),
    "a carry that gains shards": (
        lambda x, w: jx.fold(lambda c, w: axes.sin(c + x * w), Embed, remat="nested")(
            axes.zeros(x.axes), w
        ),
        ("data", "model"),
    ),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", CASES)
def test_results_follow_the_names(name):
    (f, wanted), args = CASES[name], (normal(Batch, Mlp), normal(Embed, Mlp))
    loss = lambda *args: (f(*args) ** 2).sum().scalar()
    both = jax.jit(lambda *args: (f(*args), jax.grad(loss, (0, 1))(*args)))
    expected = both(*args)
    with jax.set_mesh(mesh_of()):
        found = both(*axes.shard(args, MAPPING))
    close(found, expected)
    assert spec(found[0]) == wanted


#: A loop is traced on each call, as `lax.scan` is with a new function.
NO_LOOPS = [name for name in CASES if name not in ("fold over shards", "a carry that gains shards")]


@pytest.mark.sampled
@pytest.mark.parametrize("is_set", [False, True], ids=["no mesh set", "mesh set"])
@pytest.mark.parametrize("name", NO_LOOPS)
def test_outside_jit_a_second_call_compiles_nothing(name, is_set, caplog):
    (f, wanted), args = CASES[name], (normal(Batch, Mlp), normal(Embed, Mlp))
    expected, sharded = f(*args), axes.shard(args, MAPPING, mesh_of())
    with jax.set_mesh(mesh_of()) if is_set else contextlib.nullcontext():
        f(*sharded)
        with jax.log_compiles():
            found = f(*sharded)
    assert "Compiling" not in caplog.text
    close(found, expected)
    assert spec(found) == wanted


@pytest.mark.parametrize("name", ["dot", "take", "masked mean", "softmax", "vmap"])
def test_gradients_with_no_mesh_set(name):
    (f, _), args = CASES[name], (normal(Batch, Mlp), normal(Embed, Mlp))
    both = jax.jit(jax.value_and_grad(lambda *args: (f(*args) ** 2).sum().scalar(), (0, 1)))
    close(both(*axes.shard(args, MAPPING, mesh_of())), both(*args))


class Block(eqx.Module):
    up: jx.NamedArray
    down: jx.NamedArray

    @staticmethod
    def init(key):
        return Block(*(axes.random.normal(k, (Embed, Mlp)) / 3 for k in jax.random.split(key)))

    def __call__(self, x):
        hidden = axes.shard(axes.gelu(x.dot(self.up, axis=Embed)))
        return x + hidden.dot(self.down, axis=Mlp)


def layers(cls, seed=0):
    keys = jax.random.split(jax.random.key(seed), Layer.size)
    return cls.init(Layer, Block, gradient_checkpointing=True)(keys)


@pytest.mark.sampled
@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("weights", [MAPPING, {"embed": "data"}], ids=["tensor", "fsdp"])
def test_a_stack_trains_as_on_one_device(kind, weights):
    step = jax.jit(jax.value_and_grad(lambda m, x: (m.fold(x) ** 2).mean().scalar()))
    model, x = layers(jx.nn.Stacked), normal(Batch, Embed)
    expected = step(model, x)
    with jax.set_mesh(mesh_of(kind)), axes.axis_mapping(MAPPING):
        args = axes.shard(model, weights), axes.shard(x)
        compiled = step.lower(*args).compile()
        close(compiled(*args), expected)
    assert weights != MAPPING or not re.search(r" all-(gather|to-all)", compiled.as_text())


@pytest.mark.sampled
@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("cls", [jx.nn.Stacked, jx.nn.BlockSeq])
def test_loading_keeps_the_shardings(kind, cls):
    source, mapping = layers(cls, 1), {"layer": "data", "mlp": "model"}
    state = jax.device_get(source.to_state_dict())
    with jax.set_mesh(mesh_of(kind)):
        model = axes.shard(layers(cls), mapping)
        loaded = model.from_state_dict(state)
        close(loaded.to_state_dict(), state)
        from_shapes = jax.eval_shape(lambda: axes.shard(layers(cls), mapping)).from_state_dict(
            state
        )
    close((loaded, from_shapes), (source, source))
    shardings = lambda tree: [x.sharding for x in jax.tree.leaves(tree)]
    assert shardings(loaded) == shardings(model)
    assert kind == "auto" or shardings(from_shapes) == shardings(model)


@pytest.mark.parametrize("kind", TYPES)
def test_jit_sees_the_mapping_change(kind):
    place, x = jax.jit(lambda x: axes.shard(x * 2)), normal(Batch, Mlp)
    with jax.set_mesh(mesh_of(kind)):
        with axes.axis_mapping({"batch": ("data", "model")}):
            assert kind == "mixed" or spec(place(x)) == (("data", "model"), None)
        with axes.axis_mapping({"batch": "data"}):
            assert spec(place(x)) == ("data", None)
            with axes.axis_mapping({"mlp": "model"}, merge=True):
                assert spec(place(x)) == ("data", "model")


def test_inside_shard_map_and_with_no_mesh():
    x = normal(Batch, Mlp)
    assert axes.shard(x, MAPPING) is x
    with jax.set_mesh(mesh_of()):
        assert axes.shard(x) is x
        inner = lambda x: axes.shard(x, MAPPING).cumsum(Mlp.name)
        mapped = jax.shard_map(inner, in_specs=P("data"), out_specs=P("data"), axis_names={"data"})
        close(
            jax.jit(mapped)(axes.shard(x, {"batch": "data"})),
            jx.named(jnp.cumsum(x.array, 1), x.axes),
        )


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        ({"batch": "dta"}, "'batch' to 'dta', but the mesh has"),
        ({"mlp": "data"}, r"mlp\(6\) of tree\['x'\] does not divide among the 4"),
        ({"batch": "model", "mlp": "model"}, "both map to 'model'"),
        ({Batch: "data"}, "Map the name of an axis"),
        ("data", "must be a dict"),
    ],
)
def test_bad_mappings(mapping, message):
    with pytest.raises((TypeError, ValueError), match=message):
        axes.shard({"x": normal(Batch, Mlp)}, mapping, mesh_of())
