"""`fuse_all`: every program gets its kernels, and whatever JAX can run still runs."""

import concurrent.futures
import logging

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental import checkify, io_callback

import jaxext as jx
from jaxext.fusion import _lowering
from tests.fusion.helpers import assert_same, normal, swings, total

Y = normal(64, 2)


@pytest.fixture(autouse=True)
def left_off():
    yield
    jx.fuse_all(False)


def has_kernel(jitted, *args):
    return "jaxext_kernel" in jitted.lower(*args).as_text()


def same_both_ways(run):
    expected = run()
    with jx.fuse_all():
        assert_same(run(), expected)


@pytest.fixture
def compiled(monkeypatch):
    """The names of the programs that get regions, as they do."""
    names, follow = [], _lowering.follow
    monkeypatch.setattr(_lowering, "follow", lambda *a: names.append(a[2].args[0]) or follow(*a))
    return names


def test_on_and_off_with_no_stale_cache(compiled):
    f = jax.jit(lambda y: swings(1.0, y))
    expected = f(Y)
    assert not compiled and not has_kernel(f, Y)
    assert repr(jx.fuse_all()) == "<jaxext: fuse_all is on>"
    assert_same(f(Y), expected)
    assert len(compiled) == 1 and has_kernel(f, Y)
    jx.fuse_all(False)
    np.testing.assert_array_equal(f(Y)[1], expected[1])
    assert not has_kernel(f, Y)


def test_a_block_puts_back_what_came_before():
    f = jax.jit(lambda y: swings(1.0, y))
    with pytest.raises(KeyError), jx.fuse_all():
        with jx.fuse_all(False):
            assert not has_kernel(f, Y)
        assert has_kernel(f, Y)
        raise KeyError
    assert not has_kernel(f, Y)


def test_every_thread():
    f = jax.jit(lambda y: swings(1.0, y))
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert not pool.submit(has_kernel, f, Y).result()
        with jx.fuse_all():
            assert pool.submit(has_kernel, f, Y).result()
            found = list(pool.map(f, [Y[:n] for n in (17, 18, 19)]))
        assert not pool.submit(has_kernel, f, Y).result()
    assert_same(found, [f(Y[:n]) for n in (17, 18, 19)])


def test_bare_loops_and_their_gradients(compiled):
    same_both_ways(lambda: (swings(1.0, Y), jax.grad(total(swings))(1.0, Y)))
    same_both_ways(lambda: lax.while_loop(lambda y: y.sum() < 999, lambda y: abs(y) * 1.5, Y))
    assert len(compiled) >= 4


def test_python_numbers_stay_traced(compiled):
    f = jax.jit(swings)
    same_both_ways(lambda: [f(rate, Y) for rate in (1.0, 2.0, 3.0)])
    assert len(compiled) == 1


@pytest.mark.no_region
def test_a_program_with_nothing_to_gain_is_unchanged():
    def operations(f):
        return jax.jit(f).lower(normal(256, 256)).as_text()

    for f in jnp.sin, lambda w: lax.scan(lambda x, _: (x @ w, None), w, length=3)[0] + 1:
        expected = operations(f)
        with jx.fuse_all():
            assert operations(f) == expected


@pytest.mark.no_region
def test_other_platforms_and_exports_are_untouched():
    f = jax.jit(lambda y: swings(1.0, y))
    with jx.fuse_all():
        assert "jaxext" not in f.trace(Y).lower(lowering_platforms=("cuda",)).as_text()
        assert "jaxext_kernel" not in jax.export.export(f)(Y).mlir_module()
        with jx.use_backend("xla"):
            assert not has_kernel(f, Y)


def test_constants_keys_donation_and_unused_arguments():
    table = normal(64, 2, seed=1)

    def f(y, key, unused):
        y = swings(1.0, y + table + np.float32([1, 2]))[0]
        return y + jax.random.normal(key, y.shape), jax.random.key_data(key), table, 3

    def run():
        found = jax.jit(f, donate_argnums=0)(y := Y + 0, jax.random.key(0), Y)
        assert y.is_deleted()
        return found

    same_both_ways(run)


def test_refs():
    @jax.jit
    def f(ref):
        own = jax.new_ref(ref[...])
        lax.fori_loop(0, 9, lambda i, _: own.__setitem__(i, jnp.sin(own[i + 1])), None)
        ref[...] += swings(1.0, own[...])[0]
        counter[...] += 1

    def run():
        counter[...] = 0
        f(ref := jax.new_ref(Y))
        return ref[...], counter[...]

    counter = jax.new_ref(jnp.int32(0))
    same_both_ways(run)


def test_callbacks_keep_their_order():
    def run():
        def step(y, i):
            io_callback(log.append, None, i, ordered=True)
            jax.debug.callback(log.append, y[0], ordered=True)
            return swings(1.0, jax.pure_callback(np.tanh, y, y))[0], None

        log = []
        found = jax.jit(lambda y: lax.scan(step, y, jnp.arange(3))[0])(Y)
        jax.effects_barrier()
        return found, log

    same_both_ways(run)


def test_checkify():
    def f(y):
        def step(y, i):
            checkify.check(i < 5, "step {i}", i=i)
            return jnp.log(y + 3.5)[:, ::-1], y[i * 9]

        return lax.scan(step, y, jnp.arange(9))[0]

    def messages():
        kinds = checkify.user_checks, checkify.index_checks, checkify.nan_checks
        return [jax.jit(checkify.checkify(f, kind))(2 * Y)[0].get() for kind in kinds]

    expected = messages()
    with jx.fuse_all():
        assert messages() == expected and all(expected)


def test_errors_are_those_of_jax():
    unfinished = jax.extend.core.Primitive("unfinished")
    unfinished.def_abstract_eval(lambda x: x)

    def messages():
        with pytest.raises(NotImplementedError) as lowering:
            jax.jit(lambda y: unfinished.bind(swings(1.0, y)[0]))(Y)
        step = lambda _, y: eqx.error_if(y, (y > 9).any(), "too large") * 2
        with pytest.raises(Exception, match="too large") as running:
            jax.block_until_ready(jax.jit(lambda y: lax.fori_loop(0, 9, step, y))(Y))
        return str(lowering.value), lowering.value.__context__, running.type

    expected = messages()
    with jx.fuse_all():
        assert messages() == expected


def test_a_failure_of_ours_falls_back_and_is_named(monkeypatch, caplog):
    f, expected = jax.jit(lambda y: swings(1.0, y)), swings(1.0, Y)
    monkeypatch.setenv("JAXEXT_VERIFY_IR", "0")
    monkeypatch.setattr(_lowering, "follow", lambda *_: 1 / 0)
    with caplog.at_level(logging.WARNING), jx.fuse_all(report=True) as switch:
        assert_same(f(Y), expected)
    (slow,) = switch.report().slow_paths
    assert "ZeroDivisionError" in slow.reason and slow.line.startswith(__file__)
    assert str(slow) in caplog.text


def test_the_report():
    def noisy(y):
        return lax.fori_loop(0, 3, lambda _, y: jax.pure_callback(np.sin, y, y), y)

    with jx.fuse_all(report=True) as switch:
        jax.jit(swings)(1.0, Y[:48]), noisy(Y), jnp.sin(Y)
    jax.jit(swings)(1.0, Y[:9])
    (kernel,), (slow,) = switch.report().kernels, switch.report().slow_paths
    assert (kernel.name, kernel.programs) == ("swing", 48) and kernel.speedup > 1
    assert (slow.operation, slow.line) == (
        "`pure_callback`",
        f"{__file__}:{noisy.__code__.co_firstlineno + 1}",
    )
    with jx.fuse_all():
        assert jx.explain(swings, 1.0, Y).kernels[0].programs == 64


@pytest.mark.slow
def test_a_transformer_trains_with_flax_and_optax():
    from flax import linen as nn

    class Model(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            x, mask = nn.Embed(50, 32)(tokens), nn.make_causal_mask(tokens)
            x += nn.MultiHeadAttention(4, dropout_rate=0.1, deterministic=False)(x, mask=mask)
            x += nn.Dense(32)(nn.gelu(nn.Dense(128)(nn.LayerNorm()(x))))
            return nn.Dense(50)(nn.RNN(nn.GRUCell(8))(x))

    tokens, optimizer = jnp.arange(8 * 64).reshape(8, 64) * 7 % 50, optax.sgd(0.1, 0.9)

    def loss(params):
        logits = Model().apply(params, tokens, rngs={"dropout": jax.random.key(1)})
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens).mean()

    @jax.jit
    def step(params, state):
        value, slope = jax.value_and_grad(loss)(params)
        updates, state = optimizer.update(slope, state)
        return optax.apply_updates(params, updates), state, value

    params = jax.jit(Model().init)(jax.random.key(0), tokens)
    same_both_ways(lambda: step(*step(params, optimizer.init(params))[:2]))


@pytest.mark.no_region
def test_bad_input():
    with pytest.raises(TypeError, match="`on` must be True or False.*use `jx.fuse`"):
        jx.fuse_all(jnp.sin)
    with pytest.raises(ValueError, match="report=True"):
        jx.fuse_all(False).report()
