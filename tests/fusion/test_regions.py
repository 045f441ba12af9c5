"""Which code becomes a kernel, and along which axis it is cut."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxext as jx
from tests.fusion.helpers import check, normal, swings, temporaries, text_of, total


def repeat(step, count=5):
    return lambda *args: lax.fori_loop(0, count, lambda _, x: step(x, *args[1:]), args[0])


def forces(x):
    d = x[None] - x[:, None]
    return (d / (1 + (d * d).sum(-1, keepdims=True))).sum(1)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("step", "programs"),
    [
        (lambda x: jnp.sin(x) + x[:, ::-1], 40),
        (lambda x: jnp.sin(x) + x[::-1], 6),
        (lambda x: jnp.sin(x) + x[::-1, ::-1], 1),
        (lambda x: x - x.mean(), 1),
        (lambda x: x / jnp.abs(x).max(), 1),
        (lambda x: jnp.tanh(x @ (x.T @ x) / 40), 1),
        (lambda x: jnp.cumsum(x, 1) / 3 + jnp.arange(40.0)[:, None], 40),
        (lambda x: x.reshape(40, 2, 3).mT.reshape(40, 6), 40),
        (lambda x: x.reshape(6, 40).T, 1),
        (lambda x: jnp.roll(x, 1, 1) + jnp.where((x > 2).any(), 1, 0), 1),
    ],
)
def test_a_loop_is_cut_only_where_positions_never_mix(step, programs):
    check(repeat(step), normal(40, 6), programs=programs)


def test_sums_over_the_batch_in_a_carry_and_in_a_stack():
    def f(x, start):
        step = lambda c, _: ((jnp.sin(c[0][:, ::-1]), 0.5 * c[1] + c[0].sum(0) + 1), c[0].sum())
        return lax.scan(step, (x, start), length=5)

    check(f, normal(70, 3), normal(3), programs=70)


def test_a_sum_over_the_batch_that_is_used_other_than_linearly():
    def f(x):
        return lax.scan(lambda x, _: (jnp.sin(x[:, ::-1]), x.sum() ** 2), x, length=5)

    check(f, normal(70, 3), programs=70)


def test_the_gradient_of_a_gathered_table():
    def f(table, rows):
        run = lambda row: lax.scan(lambda c, i: (jnp.sin(c) * table[i], None), table[0], row)[0]
        return jax.vmap(run)(rows)

    rows = jnp.arange(-40, 200).reshape(40, 6) % 9 - 2
    check(jax.grad(total(f)), normal(5, 3), rows, programs=40)


def test_a_large_temporary_is_never_written():
    x = normal(400, 3)
    for f in (forces, jax.grad(lambda x: forces(x * 2).sum() + jnp.sqrt((forces(x) ** 2).mean()))):
        check(f, x, programs=400, tolerance=1e-3)
        assert "400x400" not in text_of(jx.fuse(f), x)


@pytest.mark.by_estimates
@pytest.mark.parametrize(("count", "k", "d"), [(100_000, 32, 8), (8000, 64, 4)])
def test_a_gradient_that_waits_for_a_mean_is_cut_along_the_points(count, k, d):
    def loss(means, scales, x):
        z = (x[:, None] - means) * jnp.exp(scales)
        return jax.nn.logsumexp(-(z * z).sum(-1) + scales.sum(-1), 1).mean() ** 2

    f, args = jax.value_and_grad(loss, (0, 1)), (normal(k, d), normal(k, d) / 9, normal(count, d))
    check(f, *args, programs=count, tolerance=1e-3)
    assert temporaries(jx.fuse(f), *args) < 4 * count * k


@pytest.mark.by_estimates
def test_regions_inside_a_loop_that_xla_keeps():
    check(repeat(lambda x: x + 1e-3 * forces(x), 3), normal(400, 3), programs=400)


def test_a_region_does_not_swallow_what_lies_between_its_parts():
    def f(y):
        first = swings(1.0, y)[0]
        return swings(1.0, first + jnp.cumsum(first, axis=0) / 9)[0] + first

    assert len(check(f, normal(19, 2), programs=19).kernels) == 2


@pytest.mark.parametrize(
    ("f", "shapes"),
    [
        (repeat(lambda x, w: x @ w / 16), [(256, 256), (256, 256)]),
        (repeat(lambda x: abs(jnp.fft.fft(x)) / 300), [(2**18,)]),
        (repeat(lambda x: x * 0.9 + 1), [()]),
        (lambda x: 2 * x + 1, [(512, 512)]),
    ],
)
@pytest.mark.no_region
def test_what_xla_does_well_stays_as_it_is(f, shapes):
    args = [normal(*shape) for shape in shapes]
    assert check(f, *args, programs=0).slow_paths
    operations = lambda f: [x for x in text_of(f, *args).split() if x.startswith("stablehlo.")]
    assert sorted(operations(jx.fuse(f))) == sorted(operations(f))


def test_a_history_is_updated_in_place_in_both_directions():
    def f(x):
        def step(i, h):
            row = jnp.sin(h[i - 1] + x)
            return lax.cond(i % 3 > 0, lambda: h.at[i].set(row), lambda: h)

        return lax.fori_loop(1, 2000, step, jnp.zeros((2000, 3)).at[0].set(x[::-1]))

    for g in (f, jax.grad(total(f))):
        assert not [x for x in check(g, normal(3)).slow_paths if "update" in x.operation]


def test_batches_of_small_matrices():
    a = normal(50, 5, 5) + 5 * jnp.eye(5)
    check(lambda a: (jnp.linalg.inv(a), jnp.linalg.det(a) / 1e3), a, programs=50)
    check(lambda a: jnp.linalg.eigh(a @ a.mT), a, programs=50)
    check(lambda a: jnp.linalg.eigh(a @ a.mT), normal(50, 20, 20), programs=0)


@pytest.mark.sampled
@pytest.mark.parametrize(
    "values",
    [lambda a: jnp.linalg.eigvalsh(a + a.mT), lambda a: jnp.linalg.svd(a, compute_uv=False)],
)
@pytest.mark.parametrize("n", [3, 6])
def test_each_matrix_of_a_batch_finds_its_spectrum_by_itself(values, n):
    a = normal(50, n, n)
    for f in values, repeat(lambda a: jnp.sin(a + 0.1 * values(a)[:, None]), 2):
        check(f, a, programs=50)


def test_eigenvectors_keep_their_signs_beside_a_call_that_drops_them():
    def step(a):
        w, v = jnp.linalg.eigh(a + a.mT)
        return v + 0.1 * (jnp.linalg.eigvalsh(a + a.mT) - w)[:, None]

    check(repeat(step, 1), normal(50, 3, 3))


@pytest.mark.no_region
def test_a_loop_that_does_nothing_gets_no_kernel_inside():
    check(repeat(lambda x: x[:, ::-1][:, ::-1]), normal(1024, 32), programs=0)


def test_the_windows_of_a_long_filter_do_not_count_as_a_tile():
    step = jax.vmap(lambda x, w: jnp.tanh(jnp.convolve(x, w, "same")), (0, None))
    check(repeat(step, 2), normal(6, 3000), normal(81) / 9, programs=6)
