"""Code whose arrays lie awkwardly for vectors, or that would go through needless copies."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxext as jx
from tests.fusion.helpers import check, normal, temporaries


def repeated(step, count=3):
    return lambda x, *rest: lax.fori_loop(0, count, lambda _, x: step(x, *rest), x)


@pytest.mark.parametrize("count", [64, 203])
@pytest.mark.parametrize("width, dtype", [(2, "float32"), (3, "float32"), (4, "int8")])
def test_points_go_in_and_out_as_rows(count, width, dtype):
    def path(x):
        return lax.scan(lambda x, _: (jnp.roll(x, 1, -1) * 2 + x[..., :1],) * 2, x, length=3)[1]

    x = (3 * normal(count, width)).astype(dtype)
    check(path, x)
    check(lambda x: path(x) + x.max(), x)
    check(repeated(lambda x: x.at[1:-1].add(x[2:] - x[:-2])), x)


@pytest.mark.parametrize(
    "count, steps, state, dtype",
    [
        (64, 256, (4,), "float32"),
        (203, 67, (3,), "float32"),
        (70, 2048, (3,), "float32"),
        (37, 50, (2, 3), "int8"),
        (48, 128, (2,), "complex64"),
    ],
)
def test_the_stacks_of_small_states_move_whole(count, steps, state, dtype):
    def path(xs):
        step = lambda y, x: (jnp.roll(x, 1, -1) - jnp.where(abs(y) < 9, y[..., ::-1], 1),) * 2
        return lax.scan(step, xs[0], xs)[1]

    xs = jnp.round(3 * normal(count, steps, *state)).astype(dtype)
    report = check(jax.vmap(path), xs, programs=count, tolerance=0)
    assert dtype == "complex64" or "far apart" not in str(report)
    check(jax.vmap(lambda xs: path(xs[1:])[::-1]), xs, tolerance=0)


def test_the_gradient_of_a_stack_of_small_states():
    path = jax.vmap(lambda xs: lax.scan(lambda y, x: (jnp.sin(y[::-1] * x),) * 2, xs[0], xs)[1])
    check(jax.grad(lambda xs: (path(xs) * xs).sum()), normal(75, 128, 2), programs=75)


@pytest.mark.parametrize("layout", ["NWC", "NCW", "CWN"])
def test_a_batch_of_batched_convolutions_is_cut(layout):
    sizes = {"N": 3, "W": 10, "C": 2}

    def step(x, w):
        numbers = layout, "WIO", layout
        y = lax.conv_general_dilated(x, w, [1], "SAME", dimension_numbers=numbers)
        return jnp.tanh(y - y.max())

    x = normal(37, *map(sizes.get, layout))
    check(jax.vmap(repeated(step), (0, None)), x, normal(3, 2, 2), programs=37)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_a_batched_scan_copies_neither_its_rows_nor_its_results(dtype):
    f = jax.vmap(lambda x: lax.scan(lambda y, row: (0.5 * y - row,) * 2, x[0], x)[1])
    x = normal(2, 500, 128).view(dtype)
    check(f, x)
    assert temporaries(jx.fuse(f), x) < x.nbytes / 16


def test_the_gradient_of_a_shared_table_has_no_copy_for_each_lane():
    def loss(table, x):
        step = lambda x: x + 0.1 * table[(jnp.abs(x) * 900).astype(int) % len(table)]
        return jnp.sin(repeated(step)(x)).sum()

    table, x = normal(4000), normal(1000)
    check(jax.grad(loss), table, x, programs=1000)
    assert temporaries(jx.fuse(jax.grad(loss)), table, x) < 64 * table.nbytes


def test_a_scan_whose_rows_are_one_number():
    def loss(w, x):
        step = lambda h, row: (jnp.tanh(h @ w + row), h.sum())
        return jax.vmap(lambda x: lax.scan(step, x[0], x)[1].sum())(x).sum()

    check(jax.grad(loss), normal(16, 16) / 5, normal(128, 100, 16), tolerance=1e-3)


@pytest.mark.parametrize("mode", ["constant", "edge", "wrap", "reflect"])
def test_a_stencil_on_a_padded_grid(mode):
    def step(u):
        p = jnp.pad(u, 1, mode=mode)
        return 0.2 * (p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2] + u)

    check(repeated(step), normal(9, 70))


def test_slices_of_a_concatenation():
    def step(x):
        joined = jnp.concatenate([2 * x[:, :5], x[::-1, 5:] + 1], 1)
        padded = jnp.pad(x, ((1, 0), (0, 2)), constant_values=3)
        inside = joined[:, 5:].sum() + joined[1:, 4::-2].sum() + padded[1:, :-2]
        return 0.1 * (inside + jnp.roll(x, 2, 1)[:, 1:3].sum())

    check(repeated(step), normal(6, 20))


@pytest.mark.parametrize("window", [(3, 3), (5, 3)])
def test_a_window_with_a_function_of_its_own(window):
    def step(x):
        return lax.reduce_window(x, np.int32(-1), lax.max, window, (1, 1), "SAME") - 2

    check(repeated(step), (9 * normal(20, 30)).astype(np.int32))


def test_lanes_that_have_left_a_loop_keep_their_cells():
    def collect(x):
        def body(state):
            k, found = state
            return k + 1, found.at[k % 2].add(x * k)

        return lax.while_loop(lambda s: s[0] < 4 * jnp.abs(x), body, (0, jnp.ones((2, 20))))[1]

    check(jax.vmap(collect), normal(100), programs=100)


def test_blocks_of_short_rows_are_gathered_and_added_whole():
    def f(x, sources, targets):
        step = lambda y, row: (jnp.roll(row, 1) - y,) * 2
        paths = jax.vmap(lambda xs: lax.scan(step, xs[0], xs)[1])(x[sources])
        return jnp.zeros_like(x).at[targets].add(paths)

    sources, targets = np.random.default_rng(0).integers(-3, 45, (2, 203))
    check(f, jnp.round(3 * normal(40, 64, 3)), sources, targets, tolerance=0)
