"""Programs that read or add to a whole ref, and use few of its cells."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies as st
from jax import lax

import jaxext as jx
from tests.kernels.helpers import everywhere, f32, normal, run

PROGRAMS, BLOCK, SHAPE = 5, 4, (12, 10, 16)
PLACES = np.random.default_rng(0).integers(-9, 9, (PROGRAMS * BLOCK, 3)).astype(np.int32)
BLOCKS = [None, jx.BlockSpec((BLOCK, 3), lambda i: (i, 0))]
STEPS = [
    lambda t: t.T,
    lambda t: t.reshape(len(t), -1),
    lambda t: t.reshape(-1, 1, t.shape[-1]),
    lambda t: t.reshape(t.shape[::-1]),
    lambda t: t[::-1, ..., 1:],
    lambda t: jnp.sin(t) * jnp.arange(t.shape[-1]),
    lambda t: jnp.where(t > 0, t, t[0] / 2),
    lambda t: jnp.pad(t, 1, constant_values=3),
    lambda t: lax.pad(t, t[(0,) * t.ndim], [(-1, 2, 0)] * t.ndim),
    lambda t: jnp.roll(t, 3, -1),
    lambda t: jnp.stack([t, -t], 1).reshape(-1, t.shape[-1]),
    lambda t: t[jnp.arange(len(t)) // 2],
    lambda t: t.cumsum(0) / len(t),
]
PICKS = [
    lambda t, at: t[tuple(at.T[: t.ndim])].reshape(BLOCK, -1).sum(1),
    lambda t, at: t.ravel()[at[:, 0] * 200],
    lambda t, at: jnp.take(t.ravel(), at[:, 0] * 400, fill_value=0.5),
    lambda t, at: lax.dynamic_slice(t.ravel(), [at[0, 0] * 99], [BLOCK]),
    lambda t, at: t.ravel()[5:9] * t[(-1,) * t.ndim] * at[:, 0],
    lambda t, at: lax.map(lambda i: t.ravel()[i * 50], at[:, 1]),
]


def with_gradient(f):
    return jax.value_and_grad(lambda t, at: jnp.sin(f(t, at)).sum())


def picking(f, backend):
    out = jx.BlockSpec((BLOCK,), lambda i: i)

    @jx.kernel(
        out_shape=f32(len(PLACES)), grid=PROGRAMS, in_specs=BLOCKS, out_specs=out, backend=backend
    )
    def body(t, at, out):
        out[...] = f(t[...], at[...])

    return body


def check(steps, pick, backend):
    def f(t, at):
        for k in steps:
            t = STEPS[k](t)
        return PICKS[pick](t, at)

    def plain(t, at):
        return jax.vmap(f, (None, 0))(t, at.reshape(PROGRAMS, BLOCK, 3)).ravel()

    found, expected = (
        run(with_gradient(g), normal(*SHAPE), PLACES) for g in (picking(f, backend), plain)
    )
    for x, y in zip(found, expected, strict=True):
        np.testing.assert_allclose(x, y, 1e-3, 1e-3)


@pytest.mark.slow
@given(
    st.lists(st.sampled_from(range(len(STEPS))), max_size=3),
    st.sampled_from(range(len(PICKS))),
    st.sampled_from(["cpu", "xla"]),
)
def test_picked_cells_and_their_gradient(steps, pick, backend):
    check(steps, pick, backend)


@pytest.mark.sampled
@everywhere
def test_picks_through_every_kind_of_step(backend):
    check([3, 7, 5, 9, 0], 2, backend)


@pytest.mark.parametrize("mode", ["promise_in_bounds", "clip", "fill"])
def test_an_index_out_of_range_has_the_derivatives_that_jax_gives_it(mode):
    def f(t, at):
        return t.ravel().at[at[:, 0] * 400].get(mode=mode, fill_value=2.0)

    def derivatives(f):
        pulled = jax.grad(lambda t: f(t, PLACES).sum())(t)
        return pulled, jax.jvp(lambda t: f(t, PLACES), (t,), (t,))

    t = jnp.asarray(normal(*SHAPE))
    jax.tree.map(np.testing.assert_array_equal, *map(derivatives, (picking(f, "cpu"), f)))


def test_a_gradient_holds_no_tile_of_the_ref():
    kernel = picking(lambda t, at: jnp.exp(jnp.pad(t, 1)).T.ravel()[at[:, 0]], "cpu")
    t = normal(*SHAPE)
    found = jx.explain(with_gradient(kernel), t, PLACES).kernels
    assert len(found) == 2 and all(x.scratch_bytes < t.nbytes for x in found)


def scattered(x, at):
    first = jax.ops.segment_sum(x, at[:, 0] * 300, np.prod(SHAPE)).reshape(SHAPE[::-1])
    return first.at[at[:, 1], at[:, 2]].add(x[:, None] ** 2).reshape(SHAPE)


@pytest.mark.sampled
@everywhere
def test_a_sparse_sum_goes_straight_to_its_window(backend):
    specs = [jx.BlockSpec((BLOCK,), lambda i: i), BLOCKS[1]]
    rows = np.arange(SHAPE[0])[:, None, None] % 5 > 0

    @jx.kernel(out_shape=f32(2, *SHAPE), grid=PROGRAMS, in_specs=specs, backend=backend)
    def body(x, at, out):
        live = jnp.arange(SHAPE[0])[:, None, None] % 5 > 0
        jx.atomic_add(out, -1, scattered(x[...], at[...]), mask=live)

    def plain(x, at):
        return jnp.stack([jnp.zeros(SHAPE), scattered(x, at) * rows])

    x = normal(len(PLACES))
    assert "scatter-add" not in str(jax.make_jaxpr(body)(x, PLACES))
    np.testing.assert_allclose(run(body, x, PLACES), plain(x, PLACES), 1e-5, 1e-5)
    found, expected = (run(with_gradient(f), x, PLACES)[1] for f in (body, plain))
    np.testing.assert_allclose(found, expected, 1e-4, 1e-4)


def remarks(body, *args, grid):
    kernel = jx.kernel(body, out_shape=args[-1], grid=grid, backend="cpu")
    loss = jax.grad(lambda *args: (kernel(*args) ** 2).sum(), tuple(range(len(args))))
    return [x.reason for x in jx.explain(loss, *args).slow_paths]


@pytest.mark.parametrize("shared", [jnp.cumsum, jnp.flip])
def test_explain_names_shared_work_that_the_gradient_repeats(shared):
    def body(table, x, out):
        out[jx.program_id(0)] = shared(table[...])[jx.program_id(0)] * x[jx.program_id(0)]

    found = remarks(body, f32(4096), f32(4096), grid=4096)
    assert any("same in all programs" in x for x in found) == (shared is jnp.cumsum)


@pytest.mark.parametrize("reads", [False, True])
def test_the_gradient_of_a_loop_copies_an_array_only_if_it_needs_its_cells(reads):
    def body(x, out):
        def step(t, y):
            return y.at[t].set(jnp.sin(x[jx.program_id(0), t] + (y[t - 1] if reads else 0)))

        out[jx.program_id(0)] = lax.fori_loop(0, 512, step, jnp.zeros(512))

    assert any("each turn" in x for x in remarks(body, f32(4, 512), grid=4)) == reads
