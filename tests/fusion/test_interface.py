"""What `fuse` takes, and what it gives."""

import dataclasses
import functools
import gc
import pickle
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxext as jx
from tests.fusion.helpers import (
    XLA,
    assert_same,
    check,
    is_compiled,
    normal,
    swing,
    swings,
    text_of,
)

RATE, Y = jnp.float32(2), normal(19, 2)


class Cell(eqx.Module):
    weight: jax.Array
    activation: object = jnp.tanh

    def __call__(self, xs):
        return lax.scan(lambda h, x: (self.activation(self.weight @ h + x), h), xs[0], xs)[1]

    @jx.fuse
    def run(self, xs, *, scale=1):
        return scale * self(xs)


@jx.fuse
def named(y):
    """Its own text."""
    return swing(1.0, y)


def test_pytrees_keywords_and_static_arguments():
    def f(state, *, steps, how, extra=None):
        return {"y": swing(state["rate"], state["y"], steps)[0], "how": how, "steps": steps}

    state = {"rate": np.float32(2), "y": np.ones(2, np.float32)}
    found = jx.fuse(f)(state, steps=7, how="euler")
    assert (found["how"], found["steps"]) == ("euler", 7)
    assert_same(found["y"], swing(RATE, jnp.ones(2), 7)[0])


@pytest.mark.no_region
def test_equal_static_arguments_of_other_types_are_told_apart():
    f = jx.fuse(lambda x, c: 1 / (x * c))
    x = jnp.ones((), jnp.int32)
    assert [float(f(x, c)) for c in (0.0, -0.0)] == [np.inf, -np.inf]
    assert [jx.fuse(jnp.add)(x, c).dtype for c in (1, 1.0)] == [jnp.int32, jnp.float32]


def test_modules_and_methods():
    cell, xs = Cell(normal(4, 4) / 3), normal(9, 4)
    assert_same(jx.fuse(cell)(xs), cell(xs))
    assert_same(cell.run(xs, scale=2), 2 * cell(xs))
    assert_same(jx.fuse(cell.__call__)(xs), cell(xs))
    expected = eqx.filter_grad(lambda m: m(xs).sum())(cell).weight
    assert_same(eqx.filter_grad(lambda m: m.run(xs).sum())(cell).weight, expected)
    assert_same(eqx.filter_grad(lambda m: m(xs).sum())(jx.fuse(cell)).__wrapped__.weight, expected)
    assert is_compiled(cell.run, xs)


def test_partials_and_methods_of_plain_classes():
    class Plain:
        @jx.fuse
        def run(self, y):
            return swings(RATE, y)

    assert_same(Plain().run(Y), swings(RATE, Y))
    assert_same(jx.fuse(functools.partial(swings, RATE))(Y), swings(RATE, Y))


def test_closures_over_traced_values():
    f = lambda wrap: jax.grad(lambda rate: wrap(lambda y: swings(rate, y)[1])(Y).sum())(RATE)
    assert_same(f(jx.fuse), f(lambda g: g))


def test_weak_types_keys_and_empty_arrays():
    def f(key, empty):
        step = lambda c, _: (
            (jax.random.split(c[0])[0], c[1] + 1.0, c[2] * 2),
            jax.random.bits(c[0], (3,)),
        )
        return lax.scan(step, (key, 0.0, empty), length=5)

    args = jax.random.key(1), jnp.zeros((0, 3))
    found, expected = jx.fuse(f)(*args), jax.jit(f)(*args)
    assert jax.tree.map(jax.typeof, found) == jax.tree.map(jax.typeof, expected)
    assert found[0][0] == expected[0][0] and (found[1] == expected[1]).all()
    assert is_compiled(jx.fuse(f), *args)


def test_refs():
    def f(ref, y):
        lax.fori_loop(0, 5, lambda i, _: ref.__setitem__(i, swing(RATE, y + ref[i - 1])[0]), None)
        return ref[0]

    ours, theirs = (jax.new_ref(normal(6, 2)) for _ in range(2))
    assert_same(jx.fuse(f)(ours, Y[0]), jax.jit(f)(theirs, Y[0]))
    assert_same(ours[...], theirs[...])


def test_side_effects_keep_their_order(capsys):
    def f(y):
        jax.debug.print("before", ordered=True)
        y = swings(RATE, y)[0]
        lax.fori_loop(0, 2, lambda i, _: jax.debug.print("turn {}", i, ordered=True), None)
        return y

    assert_same(jx.fuse(f)(Y), swings(RATE, Y)[0])
    jax.effects_barrier()
    assert capsys.readouterr().out.split("\n") == ["before", "turn 0", "turn 1", ""]


def test_it_traces_once_and_holds_on_to_nothing():
    calls = []

    def f(y):
        calls.append(1)
        return swing(RATE, y)

    for _ in range(3):
        jx.fuse(f)(Y[0])
    assert len(calls) == 1
    held = weakref.ref(f)
    del f
    gc.collect()
    assert held() is None


def test_names_and_pickles():
    assert (named.__name__, named.__doc__) == ("named", "Its own text.")
    assert pickle.loads(pickle.dumps(jx.fuse(Cell(Y[:2], abs))))(Y).shape == Y.shape


@pytest.mark.parametrize("backend", ["cpu", "debug", XLA])
def test_back_ends(backend):
    f = jx.fuse(backend=backend)(swings)
    assert_same(f(RATE, Y), swings(RATE, Y))
    assert ("jaxext_kernel" in text_of(f, RATE, Y)) == (backend == "cpu")


def test_triton_is_refused_on_a_cpu_as_it_is_for_a_kernel():
    with pytest.raises(Exception, match="`triton` back end"):
        jx.fuse(backend="triton")(swings)(RATE, Y)


@pytest.mark.no_region
def test_without_jit_it_is_plain_python():
    with jax.disable_jit():
        assert jx.fuse(lambda x: 1 if x > 0 else 2)(RATE) == 1


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
@pytest.mark.no_region
def test_an_export_is_that_of_the_plain_function(platform):
    def operations(f):
        text = jax.export.export(jax.jit(f), platforms=[platform])(RATE, Y).mlir_module()
        return sorted(x for x in text.split() if x.startswith("stablehlo.") and "constant" not in x)

    assert operations(jx.fuse(swings)) == operations(swings)


@pytest.mark.no_region
def test_symbolic_shapes():
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 2"), jnp.float32)
    slope = lambda f: jax.grad(lambda rate, y: f(rate, y)[1].sum())
    exported = jax.export.export(jax.jit(slope(jx.fuse(swings))))(RATE, spec)
    assert_same(exported.call(RATE, Y), slope(swings)(RATE, Y))


def test_meshes():
    mesh, y = jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Auto,)), normal(64, 2)
    sharded = jax.device_put(y, jax.NamedSharding(mesh, jax.P("d")))
    assert_same(jx.fuse(swings)(RATE, sharded), swings(RATE, y))
    assert "all-gather" not in jax.jit(jx.fuse(swings)).lower(RATE, sharded).compile().as_text()
    mapped = lambda f: jax.shard_map(
        f, mesh=mesh, in_specs=(jax.P(), jax.P("d")), out_specs=jax.P("d")
    )
    slope = lambda f: jax.jit(jax.grad(lambda *args: mapped(f)(*args)[1].sum(), (0, 1)))
    assert_same(slope(jx.fuse(swings))(RATE, sharded), slope(swings)(RATE, sharded))
    assert is_compiled(mapped(jx.fuse(swings)), RATE, sharded)


def test_what_xla_has_alone_is_no_error_and_no_warning():
    def f(x):
        step = lambda x, _: (jax.pure_callback(abs, x, x) + swing(1.0, x[:2])[1][:8], None)
        return lax.scan(step, x, length=3)[0]

    report = check(f, normal(8), programs=1)
    assert report.slow_paths[0].operation == "`pure_callback`"


@pytest.mark.no_region
def test_bad_input():
    @dataclasses.dataclass
    class Options:
        steps: int

    with pytest.raises(TypeError, match=r"`kwargs\['options'\]` is a Options.*hashable"):
        jx.fuse(lambda options: 0)(options=Options(1))
    with pytest.raises(TypeError, match="`fn` must be a function"):
        jx.fuse("cpu")
    with pytest.raises(ValueError, match="`backend` is 'gpu'"):
        jx.fuse(backend="gpu")


class Amplifier:
    gain = 1.0

    def run(self, x):
        return lax.fori_loop(0, 3, lambda _, x: x[::-1] * self.gain, x)


@pytest.mark.parametrize(
    "wrap",
    [lambda f: f, functools.partial, jax.tree_util.Partial, lambda f: jax.jit(lambda x: f(x))],
)
def test_a_new_callable_sees_the_state_of_its_object(wrap):
    model, x = Amplifier(), jnp.ones(4)
    old = jx.fuse(wrap(model.run))
    assert is_compiled(old, x)
    assert_same(old(x), x)
    model.gain = 2.0
    assert_same(jx.fuse(wrap(model.run))(x), 8 * x)


def test_the_traces_of_a_method_do_not_keep_its_object_alive():
    model = Amplifier()
    weak = weakref.ref(model)
    jx.fuse(model.run)(jnp.ones(4))
    del model
    gc.collect()
    assert weak() is None


def test_a_callable_that_is_a_value_is_traced_once_for_each_value():
    traces = []

    @dataclasses.dataclass(unsafe_hash=True)
    class Stage:
        gain: float

        def __call__(self, x):
            traces.append(self.gain)
            return Amplifier.run(self, x)

    class Model(eqx.Module):
        func: Stage
        offset: jax.Array

        def __call__(self, x):
            return self.func(x) + self.offset

    stage, x = Stage(1.0), jnp.ones(4)
    assert_same(jx.fuse(stage)(x), x)
    stage.gain = 2.0
    assert_same(jx.fuse(stage)(x), 8 * x)
    for offset in (x, 2 * x):
        assert_same(jx.fuse(Model(stage, offset))(x), 8 * x + offset)
    assert traces == [1.0, 2.0, 2.0]
