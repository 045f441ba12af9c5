"""Updates of a carry under a select, which must not copy it."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxext as jx
from tests.fusion.helpers import check, normal, temporaries, total

where = jnp.where


def read_back(h, i, p):
    new = h.at[i].set(2 * h[i - 1])
    return where(p, new.at[i + 1].add(new[i] + new[3]), h)


def nested(h, i, p):
    inner = where(i % 3 > 0, h.at[i].set(h[i - 1] + 1), h)
    return where(p, inner.at[i - 1].max(inner[i]), h)


STEPS = [
    lambda h, i, p: where(p, h.at[i].set(0.999 * h[i - 1]), h),
    lambda h, i, p: where(p, h, lax.dynamic_update_slice(h, jnp.sin(h[:2]), (i, 0))),
    lambda h, i, p: where(p, h.at[i].add(h[0]), h.at[i * 7 - 90].set(-0.0)),
    lambda h, i, p: where(p, h.at[jnp.array([i, 5, i, 99])].add(h[1]), h),
    lambda h, i, p: where(p & (jnp.arange(3) > 0), h.at[i].set(h[i - 1]), h),
    read_back,
    nested,
]


def run(step):
    return lambda h, stop: lax.fori_loop(1, 30, lambda i, h: step(h, i, jnp.sin(i) < stop), h)


def is_in_place(report):
    return not [x for x in report.slow_paths if "update" in x.operation]


@pytest.mark.parametrize("step", STEPS)
def test_an_update_under_a_select(step):
    assert is_in_place(check(run(step), normal(2000, 3), jnp.float32(0.2)))


def branches(h, i, p):
    return lax.cond(p, lambda h: h.at[i].set(h[i - 1]), lambda h: h.at[0].add(1), h)


@pytest.mark.sampled
@pytest.mark.parametrize("step", [STEPS[0], nested, branches])
def test_each_element_of_a_batch_has_its_own_select(step):
    assert is_in_place(check(jax.vmap(run(step)), normal(19, 2000, 3), normal(19), programs=19))

    def mixed(h, stop):  # The batch is one program, so the predicate is an array.
        steps = jax.vmap(step, (0, None, 0))
        return lax.fori_loop(1, 30, lambda i, h: steps(h, i, h[::-1, i, 0] < stop.max()), h)

    assert is_in_place(check(mixed, normal(5, 2000, 3), normal(5) / 9))


def test_a_batched_while_loop_and_the_gradient():
    def fill(h, stop):
        step = lambda c: (c[0] + 1, c[1].at[c[0]].set(jnp.sin(c[1][c[0] - 1])))
        return lax.while_loop(lambda c: c[0] < 9 * stop, step, (1, h))[1]

    assert is_in_place(check(jax.vmap(fill), normal(19, 2000, 3), normal(19), programs=19))
    check(jax.grad(total(run(read_back))), normal(60, 3), jnp.float32(0.2))


@pytest.mark.by_estimates
def test_a_matrix_that_is_built_cell_by_cell_stays_in_the_kernel():
    def joint(angle):
        m = jnp.eye(3).at[0, 0].set(jnp.cos(angle)).at[0, 1].set(-jnp.sin(angle))
        return m.at[1, 0].set(jnp.sin(angle)).at[1, 1].set(jnp.cos(angle)).at[:2, 2].set(angle)

    f = jax.vmap(lambda q: (joint(q[0]) @ joint(q[1]) @ joint(q[2]))[:2, 2])
    assert len(check(f, q := normal(20_000, 3)).kernels) == 1
    assert temporaries(jx.fuse(f), q) < q.nbytes


@pytest.mark.by_estimates
def test_columns_that_are_edited_in_turn():
    def f(u):
        u = u.at[:, 1].add(jnp.sin(u[:, 0]))
        u = u.at[:, 2].set(u[:, 1] * u[:, 3])
        return jnp.tanh(u.at[:, 0].max(u[:, 2])).sum(1)

    before = jax.device_get(u := normal(50_000, 4)).copy()
    check(f, u)
    assert (u == before).all()


@pytest.mark.sampled
@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize(
    "step",
    [
        lambda h, i: h.at[i].set(jnp.sin(h[0])),
        lambda h, i: h.at[:, i].add(jnp.sin(h[:, 0])),
        lambda h, i: h.at[i, 1:].set(jnp.sin(h[0, :3])),
        lambda h, i: h.at[i].max(jnp.cos(h[1])).at[:, i - 1].mul(0.5),
        lambda h, i: h.at[i, ::-1].set(jnp.sin(h[0])),
    ],
)
def test_a_row_or_a_column_of_a_small_matrix(step, batch):
    def f(h, rows):
        run = lambda h: lax.scan(lambda h, i: (step(h, i), h), h, rows)
        return (jax.vmap(run) if batch else run)(h)

    check(f, normal(*batch, 3, 4), (jnp.arange(40) * 5) % 11 - 5)
