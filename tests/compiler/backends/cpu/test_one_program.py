"""A kernel of one program: tiles too small for a loop, and steps large enough for a team."""

import ctypes
import dataclasses
import re

import jax
import jax.numpy as jnp
import llvmlite.binding as llvm
import numpy as np
import pytest
from hypothesis import given, strategies as st
from jax import lax

import jaxext as jx
from jaxext._compiler.backends.cpu.native import pace
from jaxext._compiler.backends.cpu.native.llvm import target_machine
from jaxext._compiler.machine import host
from tests.kernels.helpers import as_kernel, run

STEPS = [
    lambda a: a @ a.T @ a / 4,
    lambda a: a.T.reshape(a.shape) + a[::-1],
    lambda a: a - a.sum(0) / 3 + a.max(1, keepdims=True),
    lambda a: a.at[-1].set(a[0]) * a[0, -1],
    lambda a: jnp.outer(a @ a[0], a[:, 0] @ a) / 9,
    lambda a: jnp.roll(a, 1, 1) + jnp.cumsum(a, 0),
    lambda a: a.at[jnp.argmax(a[:, 0].real)].add(a[jnp.argmin(a[:, -1].real)]),
]


@pytest.mark.slow
@given(
    st.tuples(st.integers(1, 8), st.integers(1, 8))
    | st.tuples(st.integers(1, 2), st.integers(9, 31)),
    st.sampled_from(["float64", "complex128"]),
    st.lists(st.sampled_from(range(len(STEPS))), min_size=1, max_size=3),
)
def test_small_matrices_in_a_loop(shape, dtype, picks):
    def step(_, a):
        for k in picks:
            a = STEPS[k](a.real if k == 2 else a).astype(dtype)
        return a / (1 + abs(a))

    f = lambda a: [lax.fori_loop(0, 3, step, a)]
    rng = np.random.default_rng(shape)
    a = rng.normal(size=shape) + (dtype == "complex128" and 1j * rng.normal(size=shape))
    with jax.enable_x64():
        np.testing.assert_allclose(run(as_kernel(f, "cpu"), a)[0], f(a)[0], 0, 1e-11)


def relax(x, w):
    def step(_, x):
        return jnp.tanh(x @ w / 30 + x.T + x.sum(0) / 300) - x.mean()

    return [lax.fori_loop(0, 20, step, x)]


@pytest.mark.parametrize("cores", [2, 7])
def test_a_team_gives_the_bits_of_one_thread(cores, change_host):
    x, w = np.random.default_rng(0).normal(size=(2, 203, 203)).astype(np.float32)
    change_host(cores=1)
    alone = np.asarray(as_kernel(relax, "cpu")(x, w)[0])
    np.testing.assert_allclose(alone, relax(x, w)[0], 0, 2e-2)
    change_host(cores=cores)
    kernel = as_kernel(relax, "cpu")
    assert jx.explain(kernel, x, w).kernels[0].threads > 1
    for _ in range(5):
        np.testing.assert_array_equal(kernel(x, w)[0], alone)


@pytest.mark.parametrize(("terms", "threads"), [(1, 1), (30, 2)])
def test_a_team_shares_few_cells_if_each_has_much_work(terms, threads, change_host):
    def step(_, x):
        y = x[::-1]
        for k in range(terms):
            y = x - y * y / (k + 2)
        return y

    f = lambda x: [lax.fori_loop(0, 1000, step, x)]
    change_host(cores=2)
    x = np.random.default_rng(0).uniform(0, 0.5, 400 * host().lanes).astype(np.float32)
    kernel = as_kernel(f, "cpu")
    assert jx.explain(kernel, x).kernels[0].threads == threads
    np.testing.assert_allclose(kernel(x)[0], f(x)[0], 0, 1e-5)


@pytest.mark.parametrize("slowdown", [0.25, 4])
def test_a_leader_works_alone_only_while_that_is_faster(slowdown):
    """The clock is the test's own, on which a round alone takes `slowdown` times as long."""
    machine = dataclasses.replace(host(), triple="x86_64-unknown-linux-gnu")
    text = pace.functions(machine).replace("clock_gettime", "test_clock") + pace.state()
    text = "\n".join(x for x in text.splitlines() if not re.match("declare.*jaxext", x))
    now = 0

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.POINTER(ctypes.c_int64))
    def clock(kind, time):
        time[0], time[1] = divmod(int(now), 10**9)
        return 0

    llvm.add_symbol("test_clock", ctypes.cast(clock, ctypes.c_void_p).value)
    module = llvm.parse_assembly(text.replace("internal global", "global"))
    with llvm.create_mcjit_compiler(module, target_machine(host())) as engine:
        engine.finalize_object()
        signature = ctypes.CFUNCTYPE(ctypes.c_uint8, ctypes.c_void_p, ctypes.c_int64)
        is_alone = signature(engine.get_function_address(pace.IS_ALONE))
        state = engine.get_global_value_address("pace")
        for factor in slowdown, 1 / slowdown:  # The system moves the threads.
            start = now
            for _ in range(steps := 80_000):
                now += 1e4 * (factor if is_alone(state, pace.ROUND // 8) & 1 else 1)
            assert now - start < 1.2 * steps * 1e4 * min(factor, 1)
            assert not is_alone(state, pace.ROUND) & 1
