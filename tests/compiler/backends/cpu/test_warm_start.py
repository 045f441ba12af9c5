"""Whole programs with the disk cache on: a warm start skips the compiler, and changes nothing."""

import collections
import json
import os
import pathlib
import subprocess
import sys

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import serialize_executable

import jaxext as jx
from jaxext._compiler.backends import cpu
from jaxext._compiler.backends.cpu.cache import files
from jaxext._compiler.backends.cpu.native import jit
from jaxext.fusion import _lockstep, _lowering
from tests.fusion.helpers import assert_same, normal, swings, text_of, total

X = np.asarray(normal(32, 4, 4))


@pytest.fixture
def work(tmp_path, monkeypatch):
    """It turns jaxext's cache on, and counts the plans, the back end's runs and LLVM's."""
    monkeypatch.setattr(files, "folder", lambda: tmp_path / "jaxext")
    return count_work(monkeypatch.setattr)


def count_work(replace):
    counts = collections.Counter()

    def watch(module, name):
        fn = getattr(module, name)
        replace(module, name, lambda *args: counts.update([name]) or fn(*args))

    for module, name in (_lowering, "plan"), (cpu, "_write"), (jit, "compile_module"):
        watch(module, name)
    return counts


def make_step(
    scale=0.5,
    zero=0.0,
    dtype=jnp.float32,
    axis=0,
    power=2,
    swap=False,
    table=(0, 1, 2, 3),
    mode="clip",
    body=jnp.sin,
    marked=1.0,
    partitionable=True,
):
    """Each option changes the result through one detail of the jaxpr."""
    custom = jax.custom_jvp(lambda x: body(x))
    custom.defjvp(lambda xs, dots: (custom(*xs), dots[0]))
    marker = jax.extend.core.Primitive("nontraceable")  # Its `impl` is all that says what it does.
    marker.def_impl(lambda x: x * marked)
    marker.def_abstract_eval(lambda x: x)
    jax.interpreters.batching.defvectorized(marker)
    jax.interpreters.mlir.register_lowering(
        marker, jax.interpreters.mlir.lower_fun(marker.impl, False)
    )

    def step(x):
        y = custom(x * scale).astype(dtype).astype(x.dtype) + jnp.copysign(0.25, zero)
        y = x - y if swap else y - x
        y += x.sum(axis) / 8 + lax.integer_pow(jnp.tanh(x), power)
        y += jax.jit(lambda x: x.at[np.array(table) + 1].get(mode=mode, fill_value=0))(x) / 4
        key = jax.random.key(jnp.argmax(lax.stop_gradient(x)))
        return jnp.tanh(y + marker.bind(jax.random.uniform(key, (4,))))

    return step


MUTATIONS = [
    {},
    {"scale": 0.501},
    {"zero": -0.0},
    {"dtype": jnp.bfloat16},
    {"axis": 1},
    {"power": 3},
    {"swap": True},
    {"table": (0, 2, 1, 3)},
    {"mode": "fill"},
    {"body": jnp.cos},
    {"marked": 2.0},
    {"partitionable": False},
]


def as_fused(step):
    plain = jax.vmap(lambda x: lax.fori_loop(0, 3, lambda _, x: step(x), x))
    return jx.fuse(plain), plain


def as_kernel(step):
    def body(x, out):
        out[jx.program_id(0)] = step(x[jx.program_id(0)])

    return jx.kernel(body, out_shape=X, grid=len(X), backend="cpu"), jax.vmap(step)


@pytest.mark.slow
@pytest.mark.parametrize("form", [as_fused, as_kernel])
def test_programs_that_differ_in_one_detail_share_a_cache(work, form):
    expected, texts = [], []
    for options in MUTATIONS:
        with jax.threefry_partitionable(options.get("partitionable", True)):
            ours, plain = form(make_step(**options))
            expected.append(jax.jit(plain)(X))
            lowered = jax.jit(ours).lower(X)
        assert not options or np.abs(expected[-1] - expected[0]).max() > 1e-4, options
        assert_same(lowered.compile()(X), expected[-1], 2e-5)
        texts.append(lowered.as_text())
    assert work and all("jaxext_kernel" in text for text in texts)
    work.clear()
    for options, text in zip(MUTATIONS, texts, strict=True):
        with jax.threefry_partitionable(options.get("partitionable", True)):
            assert jax.jit(form(make_step(**options))[0]).lower(X).as_text() == text
        assert not work, options


@pytest.mark.parametrize("form", [as_fused, as_kernel])
def test_another_derivative_rule_gives_another_gradient(work, form):
    def make(rule):
        custom = jax.custom_jvp(jnp.sin)
        custom.defjvp(lambda xs, dots: (custom(*xs), rule * dots[0]))
        return [jax.jit(jax.grad(total(f))) for f in form(custom)]

    for rule, is_warm in (2.0, False), (3.0, False), (2.0, True):
        work.clear()
        ours, plain = make(rule)
        assert_same(ours(X), plain(X))
        assert bool(work) != is_warm


def test_a_warm_check_raises_the_message_of_this_program(work):
    def make(word):
        def step(_, x):
            x = eqx.error_if(x, x > 50, f"{word} is large")
            return eqx.error_if(x, x < -50, f"{word} is small") * 2

        return jx.fuse(jax.vmap(lambda x: lax.fori_loop(0, 3, step, x)))

    for word, is_warm in ("one", False), ("other", True):
        work.clear()
        f, x = make(word), np.ones(64, np.float32)
        assert "jaxext_kernel" in text_of(f, x)
        assert_same(f(x), 8 * x)
        for sign, end in (1, "large"), (-1, "small"):
            with pytest.raises(Exception, match=f"{word} is {end}"):
                jax.block_until_ready(f(40 * sign * x))
        assert bool(work) != is_warm


def test_who_looks_across_the_batch_is_part_of_the_key(work, monkeypatch):
    def make():
        step = lambda _, x: x + eqxi.unvmap_any(x > 1020)
        return jax.vmap(lambda x: lax.fori_loop(0, 3, step, x))

    x = np.arange(1024, dtype=np.float32)
    with monkeypatch.context() as patch:
        patch.setattr(_lockstep, "_caller", lambda eqn: make.__code__)
        patch.setattr(_lockstep, "_is_part_of", lambda *_: True)
        assert jx.fuse(make())(x)[0] == 0  # Vouched for, each group of programs looks for itself.
    assert_same(jx.fuse(make())(x), x + 3)


def test_what_xla_keeps_comes_from_this_program(work):
    def make(log, table):
        def step(y, _):
            y = swings(2.0, y)[0]
            jax.debug.callback(lambda x: log.append(float(x)), y[0, 0], ordered=True)
            return y, None

        shift = jax.jit(lambda y: y + table)
        return lambda y: shift(lax.scan(step, swings(1.0, y)[0], length=2)[0])

    y = normal(64, 2)
    for table, is_warm in (X[0, 0, :2], False), (X[0, 0, :2].copy(), True), (X[0, 1, :2], None):
        work.clear()
        ours, plain = [], []
        f = jx.fuse(make(ours, table))
        assert text_of(f, y).count("@jaxext_kernel") == 2
        assert_same(f(y), jax.jit(make(plain, table))(y))
        jax.effects_barrier()
        assert len(ours) == 2 and ours == pytest.approx(plain, abs=1e-4)
        assert is_warm is None or bool(work) != is_warm


def test_a_constant_that_changes_in_place_spoils_no_entry(work):
    def make(table):
        shift = jax.jit(lambda x: jnp.sin(x) + table)
        return as_fused(shift)

    table = X[0, 0].copy()
    ours, _ = make(table)
    text_of(ours, X)
    table += 1
    text_of(ours, X)
    work.clear()
    ours, plain = make(table.copy())
    assert_same(ours(X), plain(X))
    assert not work


def test_reports_dumps_and_exports_are_the_same_when_warm(work, monkeypatch, tmp_path):
    args, seen = (jnp.float32(2), normal(64, 2)), []
    for name in "cold", "warm":
        make = lambda: jx.fuse(lambda *args: swings(*args))
        compiled = jax.jit(make()).lower(*args).compile()
        saved = serialize_executable.serialize(compiled)
        loaded = serialize_executable.deserialize_and_load(
            *saved, execution_devices=jax.devices()[:1]
        )
        assert_same(loaded(*args), swings(*args))
        assert "jaxext_kernel" not in jax.export.export(jax.jit(make()))(*args).mlir_module()
        with monkeypatch.context() as patch:
            patch.setenv("JAXEXT_DUMP_IR", str(tmp_path / "dump"))
            text_of(make(), *args)
        dumped = (tmp_path / "dump").rename(tmp_path / name).iterdir()
        seen.append((str(jx.explain(make(), *args)), len(list(dumped))))
    assert seen[0] == seen[1] and seen[0][1] > 0


def test_a_fallback_warns_when_warm_too(work, monkeypatch):
    def body(x, out):
        out[...] = jnp.arcsin(1j * x[...]).imag

    for _ in range(2):
        monkeypatch.setattr("jaxext._compiler.backends._warned", set())
        jax.clear_caches()
        with pytest.warns(UserWarning, match="asin.*runs on `xla`"):
            jx.kernel(body, out_shape=X)(X)


def first_calls():
    """Print the work that some programs take, with their StableHLO and their results."""

    @jx.kernel(out_shape=lambda x: x)
    def loud(x, out):
        jx.debug_print("printed {}", x[1])
        out[...] = x[...]

    counts, found = count_work(setattr), []
    jax.monitoring.register_event_listener(
        lambda event, **_: counts.update(["xla"] * event.endswith("cache_misses"))
    )
    rates, y = np.float32([2, 3]), np.ones((8192, 2), np.float32)
    for f, args in (
        (jax.grad(total(jx.fuse(swings)), (0, 1)), (rates[0], y)),
        (jax.vmap(jx.fuse(swings), (0, None)), (rates, y[:1024])),
        (jax.grad(total(lambda x: jx.ops.segment_sum(x, np.array([0, 2]), 3))), (rates,)),
        (loud, (rates,)),
    ):
        lowered = jax.jit(f).lower(*args)
        results = jax.tree.leaves(lowered.compile()(*args))
        found.append([lowered.as_text(), [np.asarray(x).tobytes().hex()[:999] for x in results]])
    print(json.dumps([counts, found]))


@pytest.mark.slow
def test_a_new_process_runs_no_compiler(tmp_path):
    def start():
        env = os.environ | {
            "PYTHONPATH": str(pathlib.Path(jx.__file__).parents[1]),
            "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        code = f"import runpy; runpy.run_path({__file__!r})['first_calls']()"
        command = [sys.executable, "-c", code]
        return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True)

    def finish(process):
        printed, report = process.communicate()[0].splitlines()
        assert printed == "printed 3.0"
        return json.loads(report)

    (first, cold), (second, also_cold) = map(finish, [start(), start()])
    assert set(first | second) == {"plan", "_write", "compile_module", "xla"}
    counts, warm = finish(start())
    assert counts == {} and warm == cold == also_cold
    assert all("jaxext_kernel" in text for text, _ in warm)


def test_llvm_does_not_start_on_a_module_that_is_on_disk(work, monkeypatch):
    text, begun = "define ptr @handler(ptr %disk) {\n  ret ptr %disk\n}\n", []
    monkeypatch.setattr(jit, "begin", lambda text, *_: begun.append(text))
    for _ in range(2):
        monkeypatch.setattr(jit, "_built", {})
        jit.prepare(text)
        jit.build(text)
    assert begun == [text]
    assert work["compile_module"] == 1
