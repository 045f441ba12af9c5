"""Code on large grids that shifts them along every axis, so that no cut divides it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from jax import lax

import jaxext as jx
from jaxext._compiler.costs import rates
from tests.fusion.helpers import assert_same, check, normal, temporaries, text_of, total
from tests.fusion.random_stencils import SHAPES, random_stencil


def laplacian(u):
    return sum(jnp.roll(u, 1, a) + jnp.roll(u, -1, a) - 2 * u for a in range(u.ndim))


def midpoint(u):
    slope = lambda u: 0.1 * laplacian(u) - 0.01 * u**3
    return u + slope(u + slope(u) / 2)


def repeated(step, count):
    return lambda u: lax.fori_loop(0, count, lambda _, u: step(u), u)


@pytest.mark.by_estimates
@pytest.mark.parametrize("shape", [(2**20,), (1024, 1024), (96, 96, 96)])
@pytest.mark.parametrize("f", [midpoint, repeated(midpoint, 3)], ids=["a step", "a loop"])
def test_a_large_grid_is_one_program_for_a_team(f, shape):
    assert len(check(f, normal(*shape), programs=1).kernels) == 1


@pytest.mark.parametrize("count", [2, 5])
def test_a_loop_works_in_its_output(count):
    u = normal(300, 300)
    for step, copies in (lambda u: jnp.sin(u - u.mean()), 0), (lambda u: u + laplacian(u) / 9, 1):
        check(repeated(step, count), u)
        assert temporaries(jx.fuse(repeated(step, count)), u) < (copies + 0.1) * u.nbytes


def test_stacked_fields_are_built_where_the_next_step_reads_them():
    def step(u):
        return u + 0.1 * jnp.stack([jnp.roll(u[1], 1, 0), jnp.roll(u[2], -1, 1), -u[0]])

    u = normal(3, 200, 200)
    check(repeated(step, 7), u)
    assert temporaries(jx.fuse(repeated(step, 7)), u) < 1.1 * u.nbytes


@pytest.mark.parametrize(("shift", "turn", "copies"), [(0, 0, 0), (1, 0, 1), (0, 1, 1)])
def test_stacked_fields_that_read_their_own_cells_are_updated_in_place(shift, turn, copies):
    def step(state):
        u, v = state
        own = [
            jnp.roll(u[(k + turn) % 3], shift, 0) if shift else u[(k + turn) % 3] for k in range(3)
        ]
        u = jnp.stack([x + 0.1 * jnp.roll(v[k - 1], 1, k % 2) for k, x in enumerate(own)])
        return u, v - 0.1 * jnp.stack([jnp.roll(u[k - 2], -1, k % 2) for k in range(3)])

    state = normal(3, 200, 200), normal(3, 200, 200, seed=1)
    check(repeated(step, 7), state)
    assert temporaries(jx.fuse(repeated(step, 7)), state) < (copies + 0.1) * state[0].nbytes


@pytest.mark.no_region
@pytest.mark.parametrize("shape", [(70001,), (9, 8000), (2, 35000), (300, 301), (150, 150, 3)])
def test_a_total_has_the_same_bits_for_any_team(shape, change_host):
    u, found = np.abs(normal(*shape)), []
    for cores in 1, 2, 5:
        change_host(cores=cores)

        @jx.kernel(out_shape=jax.ShapeDtypeStruct((3,), jnp.float32))
        def totals(u, out):
            x = u[...]
            out[...] = jnp.stack([jnp.sqrt(x).sum(), x.max(), (x > 1).sum()])

        found.append(np.asarray(totals(u)))
    np.testing.assert_allclose(
        found[0], [np.sqrt(u).sum(dtype=float), u.max(), (u > 1).sum()], 1e-6
    )
    assert len({x.tobytes() for x in found}) == 1


def test_the_gradient_of_a_loop_stacks_only_its_carries():
    def step(u):
        flux = jnp.tanh(laplacian(u)) * jnp.sin(u) / (1 + u * u)
        return u + 0.1 * jnp.sin(laplacian(flux)) * jnp.cos(flux)

    u, steps = normal(128, 128), 40
    grad = lambda f: jax.value_and_grad(total(f))
    fused = grad(jx.fuse(repeated(step, steps)))
    assert_same(jax.jit(fused)(u / 9), jax.jit(grad(repeated(step, steps)))(u / 9), 1e-2)
    assert temporaries(fused, u) < 2 * steps * u.nbytes


@pytest.mark.no_region
def test_a_kernel_in_a_loop_of_xla_overwrites_its_carry(monkeypatch):
    monkeypatch.setattr(rates, "MARGIN", 0)
    monkeypatch.setattr(rates, "LOOP_MARGIN", 0)

    def step(u):
        shift = jax.pure_callback(np.cos, jnp.float32(0), u[0, 0])
        return jnp.tanh(jnp.sin(u + shift) * u)

    u = normal(512, 512)
    kept = np.array(u)
    check(repeated(step, 3), u)
    assert "output_operand_aliases" in text_of(jx.fuse(repeated(step, 3)), u)
    np.testing.assert_array_equal(u, kept)


def compare_with_jit(seed, shapes):
    f, state, is_differentiable = random_stencil(seed, shapes)
    assert_same(jx.fuse(f)(state), jax.jit(f)(state), 2e-4)
    if is_differentiable and seed % 2:
        grad = lambda f: jax.jit(jax.value_and_grad(lambda x: total(f)(x) / 9))
        (a, found), (b, expected) = grad(jx.fuse(f))(state), grad(f)(state)
        assert_same(found, expected, 2e-3)
        np.testing.assert_allclose(a, b, 0, 1e-5 * state[0].size)


@pytest.mark.parametrize("count", [8, pytest.param(60, marks=pytest.mark.slow)])
def test_random_stencils(count, monkeypatch):
    monkeypatch.setattr(rates, "MARGIN", 0)
    settings(max_examples=count)(given(st.integers(0, 2**30), st.just(SHAPES))(compare_with_jit))()


@pytest.mark.parametrize("count", [12, pytest.param(100, marks=pytest.mark.slow)])
def test_short_rows_that_are_shifted_in_registers(count, monkeypatch):
    monkeypatch.setattr(rates, "MARGIN", 0)
    shapes = st.just([(16,), (24,), (33,), (40,), (62,), (64,), (2, 48), (50, 32)])
    settings(max_examples=count)(given(st.integers(0, 2**30), shapes)(compare_with_jit))()
