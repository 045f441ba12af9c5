"""A large kernel becomes small functions, and the parts that are alike share one."""

import random
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxext as jx
from jaxext._compiler.backends.cpu.codegen import module
from jaxext._compiler.backends.cpu.native import jit
from tests.compiler.limits import small_functions
from tests.fusion import harsh_programs
from tests.fusion.helpers import assert_same, normal
from tests.kernels import harsh_kernels, random_kernels
from tests.kernels.helpers import as_kernel


@pytest.fixture
def functions(monkeypatch):
    """The lines of each function that LLVM is given for a kernel, but for the outermost one."""
    found, build = [], jit.build

    def spy(*texts):
        bodies = re.findall(r"@function\d+\([^\n]*\{\n(.*?)\n\}", "".join(texts), re.DOTALL)
        found.extend(body.count("\n") for body in bodies)
        return build(*texts)

    monkeypatch.setattr(jit, "build", spy)
    monkeypatch.setattr(module, "_MOST_LINES", 0)  # So that these need not be very large.
    return found


def in_python(step, state, steps):
    for _ in range(steps):
        state = step(state)
    return state


def in_a_kernel(step, state, steps=3):
    def one(state):
        return lax.fori_loop(0, steps, lambda _, state: step(state), state)

    return jx.fuse(jax.vmap(one))(state)


@pytest.mark.sampled
@pytest.mark.parametrize("number", range(100, 106))
def test_any_kernel_can_be_split_anywhere(functions, number):
    with small_functions():
        assert harsh_kernels.attempt(number)
    assert functions


@pytest.mark.slow
@pytest.mark.parametrize("number", range(100, 104))
def test_so_can_its_derivatives(functions, number):
    with small_functions():
        assert random_kernels.attempt(number, backends=["cpu"])
    assert functions


@pytest.mark.sampled
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("number", range(100, 106))
def test_so_can_fused_code(functions, number):
    with small_functions():
        assert harsh_programs.attempt(number)
    assert functions


def test_only_a_long_kernel_is_split():
    def source(stages):
        @jx.kernel(out_shape=lambda x: x, backend="cpu")
        def chain(x, out):
            out[...] = in_python(lambda y: 0.5 * jnp.sin(y) + 0.25, x[...], stages)

        x = normal(64)
        assert_same(chain(x), in_python(lambda y: 0.5 * np.sin(y) + 0.25, np.asarray(x), stages))
        return chain.source(x)

    short, long = source(20), source(600)
    assert "@function" not in short and "@function" in long
    assert long.count("\n") < 2 * short.count("\n")


def test_code_that_repeats_is_compiled_once(functions):
    """Each stage has its own numbers, and reads its own row of a table."""

    def lines(stages):
        table, x = np.asarray(normal(stages, 3)), normal(32, 3)

        def step(x, xp=jnp):
            for k in range(stages):
                x = 0.7 * x + xp.tanh(x * table[k] + x[..., ::-1] / (k + 2)) * (0.1 + k / 5000)
            return x

        functions.clear()
        assert_same(in_a_kernel(step, x), in_python(lambda x: step(x, np), np.asarray(x), 3))
        return sum(functions)

    assert 0 < lines(240) < 2 * lines(80)


def test_functions_do_not_grow_with_code_that_never_repeats(functions):
    def longest(count):
        def step(pool, xp=jnp):
            rng, pool = random.Random(0), list(pool)
            for _ in range(count):
                i, j = rng.sample(range(len(pool)), 2)
                fn = rng.choice([xp.add, xp.subtract, xp.maximum, xp.minimum, xp.multiply])
                pool[i] = xp.sin(fn(pool[i], pool[j])) * 0.5 + rng.random()
            return pool

        functions.clear()
        pool = list(np.asarray(normal(6, 32)))
        assert_same(in_a_kernel(step, pool), in_python(lambda x: step(x, np), pool, 3))
        return max(functions)

    assert longest(450) < 1.5 * longest(150)


@pytest.mark.sampled
@pytest.mark.parametrize("form", ["for", "while", "cond"])
def test_many_carries_that_change_places(functions, form):
    state = list(np.asarray(normal(150, 16)))

    def step(xs):
        return [
            xs[1],
            xs[0],
            xs[2],
            *(0.5 * a - 0.25 * b for a, b in zip(xs[3:], xs, strict=False)),
        ]

    def one(xs):
        if form == "for":
            return lax.fori_loop(0, 3, lambda _, xs: step(xs), xs)
        if form == "while":
            return lax.while_loop(lambda s: s[0] < 8, lambda s: (2 * s[0], step(s[1])), (1, xs))[1]
        return lax.fori_loop(0, 6, lambda i, xs: lax.cond(i % 2 == 0, step, list, xs), xs)

    assert_same(jx.fuse(jax.vmap(one))(state), in_python(step, state, 3))
    assert functions


def test_a_large_carry_is_still_updated_in_place(functions):
    def run(rows):
        def step(i, rows):
            for k in range(60):
                row = jnp.sin(rows[(7 * i + k) % 4096]) * 0.5 + rows[i]
                rows = rows.at[(11 * i + 3 * k) % 4096].set(row)
            return rows

        return lax.fori_loop(0, 50, step, rows)

    rows = normal(4096, 8)
    expected = np.array(rows)
    for i, k in np.ndindex(50, 60):
        row = np.sin(expected[(7 * i + k) % 4096]) * 0.5 + expected[i]
        expected[(11 * i + 3 * k) % 4096] = row
    assert_same(jx.fuse(run)(rows), expected)
    (kernel,) = jx.explain(jx.fuse(run), rows).kernels
    assert functions and kernel.scratch_bytes < 2 * rows.nbytes


def test_a_function_may_take_an_index_whose_bounds_came_from_a_formula(functions):
    @jx.kernel(out_shape=lambda x: x[:16], grid=4, backend="cpu")
    def pick(x, out):
        start = 8 * jx.program_id(0)
        at = start + jnp.arange(8)
        y = in_python(jnp.sin, x[at], 12)
        out[start // 2 + jnp.arange(4)] = y[:4] + x[at[:4] % 5] + x[(at - start)[4:] % 6]

    x, at = np.asarray(normal(32)), np.arange(32).reshape(4, 8)[:, :4]
    with small_functions():
        found = pick(x)
    assert_same(found, (in_python(np.sin, x[at], 12) + x[at % 5] + x[[4, 5, 0, 1]]).ravel())
    assert functions


def test_a_function_with_a_loop_stays_in_a_loop_that_may_not_run(functions):
    """Where the outer loop makes no turn, the inner one might never end."""

    @jx.kernel(out_shape=lambda x, turns: x, backend="cpu")
    def grow(x, turns, out):
        start = x[...]

        def turn(_, total):
            y = lax.while_loop(lambda y: y < 100, lambda y: 2 * y, start)
            return in_python(jnp.sin, total + in_python(jnp.cos, y, 30), 30)

        out[...] = lax.fori_loop(0, turns[...], turn, start)

    with small_functions():
        skipped, grown = grow(np.float32(0), np.int32(0)), grow(np.float32(3), np.int32(1))
    assert skipped == 0 and functions
    assert_same(grown, np.float32(in_python(np.sin, 3 + in_python(np.cos, 192.0, 30), 30)))


def test_llvm_starts_on_the_parts_of_a_kernel_that_a_team_runs(monkeypatch, change_host):
    def relax(x):
        for k in range(4):
            x = jnp.tanh(x @ x.T / (300 + k)) + jnp.roll(x, k, 0) * np.arange(len(x)) / 999
        return x

    change_host(cores=2)
    begun, begin, x = [], jit.begin, normal(200, 200)
    monkeypatch.setattr(jit, "begin", lambda text, *rest: begun.append(text) or begin(text, *rest))
    with small_functions():
        assert_same(as_kernel(relax, "cpu")(x), relax(x))
    parts = [text for text in dict.fromkeys(begun) if "@handler" not in text]
    assert len(parts) > 1 and any("call void @team.fork" in text for text in parts)
