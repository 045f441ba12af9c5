"""The estimates, the choices that follow from them, and what `explain` says of both."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxext as jx
from jaxext._compiler.costs import choices, rates
from jaxext._compiler.costs.xla import xla_load
from jaxext._compiler.machine import GENERIC, Machine, substitute
from jaxext.fusion import _lowering
from tests.fusion.helpers import check, normal, swings, text_of, total

MACHINES = {
    "server": dataclasses.replace(GENERIC, cores=64, l1_bytes=48 * 2**10, l2_bytes=2**21),
    "laptop": Machine(GENERIC.triple, "haswell", "+avx,+avx2,+fma,+f16c", 4, l2_bytes=2**18),
    "arm": Machine("aarch64-unknown-linux-gnu", "generic", "+neon", 16, 2**17, line_bytes=128),
}


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def repeat(step, count=100):
    return lambda x: lax.scan(lambda x, _: (step(x), None), x, length=count)[0]


def normalised(times):
    return lambda x: functools.reduce(lambda x, _: x / x.sum(), range(times), x)


def load(f, x, machine=GENERIC):
    jaxpr = jax.make_jaxpr(f)(x).jaxpr
    return xla_load(jaxpr.eqns, jaxpr.outvars, (), machine)


@pytest.mark.parametrize(
    ("step", "shape"),
    [
        (jnp.tanh, (4,)),
        (jnp.tanh, (4096,)),
        (lambda x: x @ x, (3, 3)),
        (lambda x: x @ x, (32, 32)),
        *((lambda x: jnp.einsum("ij,kj", x, x), (n, n)) for n in (3, 4)),
        (lambda x: x / x.sum(1, keepdims=True), (256, 32)),
        (jnp.sort, (64,)),
        (lambda x: jnp.convolve(x, jnp.arange(3.0), "same"), (8,)),
        (normalised(20), (20,)),
        (normalised(40), (20,)),
    ],
)
@pytest.mark.no_region
def test_it_knows_which_loops_xla_compiles_whole(step, shape):
    compiled = jax.jit(repeat(step)).lower(floats(*shape)).compile().as_text()
    assert ("loop step" not in load(repeat(step), floats(*shape))) == ("small_call" in compiled)


@pytest.mark.parametrize(
    "f", [lambda x: jnp.tanh(2 * x + 1) * x, lambda x: (y := jnp.exp(x), y * y[0], y * y[1])[1:]]
)
@pytest.mark.no_region
def test_it_knows_what_xla_fuses(f):
    entry = jax.jit(f).lower(floats(256, 64)).compile().as_text().split("ENTRY")[1]
    assert load(f, floats(256, 64))["thunk"] == entry.count(" fusion(")


@pytest.mark.no_region
def test_threads_and_caches_matter_only_to_large_arrays():
    def seconds(n, **fields):
        return rates.seconds(load(jnp.tanh, floats(n), dataclasses.replace(GENERIC, **fields)))

    assert seconds(2**10, cores=1, l3_bytes=2**21) == seconds(2**10, cores=16)
    assert seconds(2**21, cores=16) < seconds(2**21, cores=1)
    assert seconds(2**21, cores=1) < seconds(2**21, cores=1, l3_bytes=2**21)


@pytest.mark.parametrize("name", MACHINES)
@pytest.mark.by_estimates
def test_a_batch_of_loops_on_other_machines(name, monkeypatch):
    monkeypatch.setattr(_lowering, "machine_for", lambda backend: MACHINES[name])
    f = jx.fuse(jax.grad(total(lambda y: swings(1.0, y))))
    with substitute(machine := MACHINES[name]):
        report = jx.explain(f, floats(2**16, 2))
    (kernel,), (region, vectors, threads) = report.kernels, report.choices
    assert (kernel.programs, kernel.threads) == (2**16, machine.cores)
    assert (region.taken, region.rejected, vectors.taken) == ("a kernel", "XLA", "across programs")
    for choice in region, vectors, threads:
        assert 0 < choice.seconds < choice.rejected_seconds
        assert choice.reason in str(choice) and "tests" in choice.line


@pytest.mark.by_estimates
def test_the_estimates_decide(monkeypatch):
    def shrink():  # A new function, so that it is planned again.
        return lambda x: 2 * x + 1

    x = normal(512, 512)
    check(shrink(), x, programs=0)
    monkeypatch.setitem(rates.NANOSECONDS, "xla instruction", 1e3)
    choice = check(shrink(), x).choices[0]
    assert choice.taken == "a kernel" and choice.seconds < choice.rejected_seconds


@pytest.mark.no_region
def test_a_refusal_has_both_estimates():
    (choice,) = jx.explain(jx.fuse(repeat(lambda x: x @ x)), floats(600, 600)).choices
    assert (choice.subject, choice.taken) == ("a large product", "XLA")
    assert choice.seconds > 0 and choice.rejected_seconds > 0


@pytest.mark.no_region
def test_portable_code_does_not_depend_on_the_host():
    def texts(machine):
        def loss(y):
            return jx.ops.layer_norm(jx.fuse(swings)(1.0, y)[1], jnp.ones(20), jnp.ones(20)).sum()

        jax.clear_caches()
        with substitute(machine):
            text = jax.export.export(jax.jit(jax.grad(loss)))(floats(2**14, 2)).mlir_module()
        return re.findall(r"stablehlo\.\w+|tensor<\w+>", text)

    assert texts(MACHINES["server"]) == texts(MACHINES["laptop"])


def test_an_anchor_in_a_function_of_jax_has_the_line_of_the_call():
    def f(x):
        return jax.nn.softmax(x[:, None] * x).sum(1)

    report = check(f, normal(512))
    line = f"{__file__}:{f.__code__.co_firstlineno + 1}"
    assert report.choices[0].line == report.kernels[0].source == line


@pytest.mark.no_region
def test_work_that_no_step_changes_counts_once():
    def steps(count):
        return lambda x: repeat(lambda y: y * jnp.tan(x), count)(x)

    once, often = (load(steps(count), floats(64))["scalar function"] for count in (1, 100))
    assert 0 < once == often


@pytest.mark.by_estimates
def test_the_gradient_of_a_long_history_gets_a_kernel():
    def history(x):
        def step(i, state):
            return (y := jnp.sin(state[0][::-1])), state[1].at[i].set(y)

        return (lax.fori_loop(0, 20_000, step, (x, jnp.zeros((20_000, 4))))[1] ** 2).sum()

    report = check(jax.grad(history), normal(4), tolerance=1e-3)
    assert report.choices[0].taken == "a kernel"


@pytest.mark.by_estimates
def test_a_short_step_with_a_long_function_gets_a_kernel():
    check(repeat(lambda x: x - 0.01 * jnp.sin(x)), normal(1024))


@pytest.mark.parametrize(
    ("step", "shape", "dtype"),
    [
        (lambda x: x + jnp.sin(x - x[:, None]).mean(1) / 99, (5,), "float64"),
        (lambda x: (x * x / 4 + 0.1) ** 0.7, (3, 3), "float32"),
        (lambda x: jnp.take_along_axis(x, (9 * abs(x)).astype(int) % 32, -1), (3, 32), "float32"),
        (lambda x: x[:, ::-1] / 2 + jnp.linalg.eigvalsh(x)[:, None] / 99, (64, 12, 12), "float32"),
    ],
    ids=["sines", "powers", "lookups", "eigenvalues"],
)
@pytest.mark.by_estimates
def test_work_that_xla_does_an_item_at_a_time_gets_a_kernel(step, shape, dtype, monkeypatch):
    monkeypatch.setattr(_lowering, "machine_for", lambda backend: MACHINES["laptop"])
    with jax.enable_x64(dtype == "float64"):
        report = jx.explain(jx.fuse(repeat(step, 999)), jax.ShapeDtypeStruct(shape, dtype))
    assert (report.choices[0].subject, report.choices[0].taken) == ("the loop", "a kernel")


def test_a_kernel_stores_nothing_that_xla_would_skip():
    def f(x):
        y = jax.vmap(repeat(jnp.tan))(x)
        return lax.stop_gradient(y).ravel()[::-1], y.ravel()[1:], jnp.abs(y).ravel()[0]

    check(f, x := normal(2, 2048) / 1000)
    (call,) = (line for line in text_of(jx.fuse(f), x).splitlines() if "jaxext_kernel" in line)
    assert call.split("->")[-1].count("2x2048xf32") == 1


@pytest.mark.no_region
def test_kernels_in_each_step_must_save_a_good_part_of_a_loop():
    load = rates.Load(float, {"loop step": 1000, "xla instruction": 10**7})
    assert choices.is_better_whole(load, rates.seconds(load) / 10)
    assert not choices.is_better_whole(load, rates.seconds(load) / 2)


@pytest.mark.no_region
def test_small_kernels_are_not_put_between_callbacks():
    def step(x, i):
        return jnp.exp(jnp.tanh(x)) + jax.pure_callback(np.float32, jnp.float32(0), i), None

    f = jx.fuse(lambda x: lax.scan(step, x, jnp.arange(9))[0])
    assert "jaxext_kernel" not in text_of(f, normal(3000))
    assert "jaxext_kernel" in text_of(f, normal(2**20))


@pytest.mark.by_estimates
def test_a_loop_that_fills_several_large_stacks_gets_a_kernel():
    def likelihood(moves, seen):
        def step(belief, row):
            belief = (belief @ moves) * jnp.exp(row)
            return belief / belief.sum(), jnp.log(belief.sum())

        return lax.scan(step, jnp.ones(2), seen)[1].sum()

    text = text_of(jax.grad(jx.fuse(likelihood)), floats(2, 2), floats(20_000, 2))
    assert text.count("stablehlo.while") < 2  # The backward loop fills none.


@pytest.mark.by_estimates
@pytest.mark.parametrize("fn", [jnp.arcsinh, jnp.log2, lax.erf_inv, lax.erfc, lax.bessel_i0e])
def test_a_function_that_xla_expands_gets_a_kernel(fn):
    x = jnp.linspace(0.1, 0.6, 1024).reshape(256, 4)
    check(repeat(lambda y: 0.3 + 0.1 * jnp.abs(fn(y))), x)


@pytest.mark.by_estimates
@pytest.mark.parametrize("node", [(32,), (8, 4), (4, 4, 3)])
def test_both_passes_of_a_graph_layer_get_kernels(node):
    def loss(x, senders, receivers):
        return (
            jax.ops.segment_sum(jnp.tanh(x[senders] - x[receivers]), receivers, 4096) ** 2
        ).sum()

    ends = jax.ShapeDtypeStruct((2**16,), jnp.int32)
    with substitute(dataclasses.replace(GENERIC, cores=2)):
        text = text_of(jx.fuse(jax.grad(loss)), floats(4096, *node), ends, ends)
    assert "stablehlo.gather" not in text
    assert "stablehlo.scatter" not in text


@pytest.mark.by_estimates
def test_a_weighted_sum_of_short_rows_gets_a_kernel():
    check(lambda w, x: (w[..., None] * x).sum(1), normal(8000, 9), normal(8000, 9, 2))


@pytest.mark.no_region
def test_narrow_types_are_no_quicker_on_xla():
    def seconds(f, dtype):
        return rates.seconds(load(f, jax.ShapeDtypeStruct((128, 128), dtype)))

    assert seconds(lambda x: x @ x, jnp.uint8) > 2 * seconds(lambda x: x @ x, jnp.int32)
    assert seconds(lambda x: x * x + x, jnp.bfloat16) > seconds(lambda x: x * x + x, jnp.float32)
