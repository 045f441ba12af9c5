"""Loops whose steps run as the lanes of a vector, apart from their recurrences."""

import importlib
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies as st
from jax import lax
from jax.scipy import stats

import jaxext as jx
from tests.fusion.helpers import assert_same
from tests.kernels.helpers import as_kernel, assert_same_function, f32, i32, normal, run


@pytest.fixture
def plans(monkeypatch):
    """The phases of each loop that is split, with `V` for a vector one and `S` for a serial one."""
    stages = importlib.import_module("jaxext._compiler.backends.cpu.stages")
    found, split = [], stages.split_loops

    def watched(kernel, chosen):
        found.extend("".join("VS"[x.is_serial] for x in plan.phases) for plan in chosen.values())
        return split(kernel, chosen)

    monkeypatch.setattr(stages, "split_loops", watched)
    return found


@pytest.fixture
def at_any_cost(monkeypatch):
    monkeypatch.setattr("jaxext._compiler.costs.rates.PHASES_GAIN", 0)
    monkeypatch.setattr("jaxext._compiler.costs.rates.TAPE_GAIN", -1e9)


def random_loop(seed):
    """A body on integers, whose steps meet in carries, in outputs and in scratch."""

    def body(x, out, other, scratch):
        rng, row = random.Random(seed), jx.program_id(0)
        length = rng.choice([8, 16, 23, 64, 100, 130, 300])
        count = rng.choice([length, length, x[0] % length, length - 9 * row, x[1] % 3 - 1])
        shapes = [
            rng.choice([(), (), (1,), (2,), (3,), (2, 2), (20,)]) for _ in range(rng.randint(0, 3))
        ]

        def step(i, carries):
            rng = random.Random(seed)
            values = [i, x[i], *carries]

            def pick():
                return rng.choice([values[-1], rng.choice(values), x[i + rng.randrange(3)]])

            def scalar():
                return rng.choice([jnp.sum, jnp.max])(pick())

            def cell():
                return row, rng.choice([i, i, i, 2 * i, 299 - i, i + 1, i - 1, 5, scalar() % 9])

            def act(depth):
                kind, a, b, ref = rng.randrange(12), pick(), scalar(), rng.choice([out, other])
                if kind == 0:
                    jx.store(ref, cell(), b, mask=rng.choice([None, b % 3 > 0]))
                elif kind == 1:
                    rng.choice([jx.atomic_add, jx.atomic_max])(ref, cell(), b)
                elif kind == 2 and rng.random() < 0.5:
                    return ref[cell()]
                elif kind == 3 and rng.random() < 0.3:
                    scratch[b % 4] += 1
                    return scratch[i % 4]
                elif kind == 4 and depth:
                    return lax.cond(b % 2 == 0, lambda: jnp.sum(act(0)), lambda: b // 3)
                elif kind == 5 and depth:
                    turns = rng.choice([3, 12, b % 4])
                    return lax.fori_loop(0, turns, lambda k, y: 3 * y + k + jnp.sum(act(0)), a)
                elif kind == 6:
                    return lax.while_loop(lambda y: y > 5, lambda y: y // 2, b % 999)
                elif kind == 7:
                    return jnp.stack([b, scalar(), i]).at[b % 3].add(7)[scalar() % 3]
                elif kind == 8:
                    return x[b % 50] * jnp.arange(3)
                return rng.choice([jnp.add, jnp.multiply, jnp.bitwise_xor])(a, b) + 1

            for _ in range(rng.randint(2, 9)):
                values.append(act(1))
            jx.atomic_add(out, (row, i), jnp.sum(values[-1]))
            ways = [
                jnp.add,
                jnp.maximum,
                lambda c, y: (c[None] + y)[0],
                lambda c, y: 5 * c + y,
                lambda c, y: 0 * c + y,
            ]
            ways += [jnp.minimum, jnp.bitwise_and, jnp.bitwise_or]
            new = [rng.choice([*ways, lambda c, y: c])(c, scalar()) for c in carries]
            return new[::-1] if shapes == shapes[::-1] and rng.random() < 0.3 else new

        for end in lax.fori_loop(0, count, step, [jnp.full(shape, row) for shape in shapes]):
            other[row, 0] += end.sum()

    def kernel(backend):
        rows = [1, 1, 3, 17][seed % 4]
        settings = dict(out_shape=[i32(rows, 300)] * 2, grid=rows, scratch_shapes=i32(4))
        return jx.kernel(body, backend=backend, **settings)

    return kernel


def check_random_loop(seed):
    kernel, x = random_loop(seed), np.random.default_rng(seed).integers(0, 999, 302, np.int32)
    found, expected = (jax.device_get(run(kernel(backend), x)) for backend in ("cpu", "xla"))
    np.testing.assert_equal(found, expected)


@pytest.mark.usefixtures("at_any_cost")
def test_random_loops(plans):
    given(st.integers(0, 2**31))(check_random_loop)()
    assert {"V", "VS"} <= set(plans) and max(map(len, plans)) > 2


def volatility(p, returns):
    def step(state, x):
        variance, total = state
        total += stats.t.logpdf(x, 5, 0, jnp.sqrt(variance))
        return (0.1 + p[0] ** 2 / 9 * x**2 + 0.7 * variance, total), None

    return lax.scan(step, (1.0, 0.0), returns)[0][1]


def walk(p, forces):
    def step(state, force):
        x, key = state
        key, own = jax.random.split(key)
        x += 0.1 * (force - x) + p * jax.random.normal(own, (2,))
        return (x, key), jnp.tanh(x)

    return lax.scan(step, (p, jax.random.key(0)), forces, reverse=True)[1]


def filled(p, x):
    def step(out, i):
        return out.at[i].set(jnp.exp(jnp.sin(p[0] * x[i]))), None

    return lax.scan(step, x, jnp.arange(len(x) - 1))[0]


@pytest.mark.by_estimates
@pytest.mark.parametrize(("fn", "phases"), [(volatility, "VSVS"), (walk, "SVSV"), (filled, "V")])
def test_fused_recursions(fn, phases, plans):
    args = normal(2), normal(3001)
    assert_same(jx.fuse(fn)(*args), jax.jit(fn)(*args))
    assert plans == [phases]
    gradient = lambda f: jax.jit(jax.grad(lambda *xs: f(*xs).sum(), (0, 1)))(*args)
    assert_same(gradient(jx.fuse(fn)), gradient(fn))


def test_a_sum_of_floats_keeps_the_order_that_was_written(plans):
    @jx.kernel(out_shape=f32())
    def running(x, out):
        out[...] = lax.fori_loop(0, 1000, lambda i, total: total + jnp.exp(x[i]), 2.0**25)

    assert running(np.zeros(1000, np.float32)) == 2**25
    assert plans == ["VS"]
    assert "steps of a loop at a time" in jx.explain(running, f32(1000)).kernels[0].vectorised


def test_a_loop_along_gathered_rows_becomes_a_run(plans):
    source, target = np.random.default_rng(0).integers(0, 30, (2, 500))

    @jx.kernel(out_shape=f32(30, 50), grid=500)
    def messages(x, weights, source, target, out):
        def add(k, _):
            edge = jx.program_id(0)
            jx.atomic_add(out, (target[edge], k), weights[edge] * x[source[edge], k])

        lax.fori_loop(0, 50, add, None)

    def plain(x, weights):
        return jnp.zeros_like(x).at[target].add(weights[:, None] * x[source])

    fn = lambda *args: messages(*args, source, target)
    assert_same_function(fn, plain, normal(30, 50), normal(500))
    assert len(plans) >= 3 and set(plans) == {"V"}


def test_a_count_of_64_bits_that_is_data(plans):
    def running(x, count):
        return lax.fori_loop(0, count, lambda i, y: y / 2 + jnp.sin(jnp.exp(x[i])), 1.0)

    with jax.enable_x64():
        kernel, x = jax.jit(as_kernel(running, "cpu")), jnp.linspace(-1, 1, 37)
        for count in np.array([-3, 0, 1, 16, 37], np.int64):
            assert_same(kernel(x, count), running(x, count), 1e-12)
    assert plans == ["VS"]
