"""Several gathers from one array, as in interpolation, and the scatters of their gradients."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from jax import lax
from jax.scipy.ndimage import map_coordinates

import jaxext as jx
from jaxext import _compat
from jaxext._compiler.costs import rates
from jaxext._jaxprs.tracing import call, trace
from jaxext.fusion._lookups import regrouped
from tests.fusion.helpers import assert_same, check, normal, temporaries, total

ROWS, EDGES = 300, 2000
I, J = np.random.default_rng(0).integers(0, ROWS, (2, EDGES))  # noqa: E741


def interpolation(axis):
    return jax.vmap(lambda grid, at: map_coordinates(grid, at, 1), (axis, None), axis)


def count(name, jaxpr):
    return sum(x.primitive.name == name for x in _compat.equations(jaxpr))


@pytest.mark.sampled
@pytest.mark.parametrize("channels, axis", [(16, -1), (3, -1), (9, 0), (20, 1)])
@pytest.mark.parametrize("points", [(3001,), (40, 50)])
def test_interpolation_and_its_gradients(channels, axis, points):
    grid, at = jnp.moveaxis(normal(30, 40, channels), -1, axis), 12 * normal(2, *points) + 15
    check(interpolation(axis), grid, at)
    grad = lambda f: jax.jit(jax.value_and_grad(total(f), (0, 1)))
    f = interpolation(axis)
    assert_same(grad(jx.fuse(f))(grid, at), grad(f)(grid, at))


@pytest.mark.by_estimates
def test_the_corners_of_a_cell_share_one_table(change_host):
    change_host(cores=1)
    grid, at = normal(32, 32, 32, 8), 8 * normal(3, 20_000) + 16
    assert temporaries(jax.grad(jx.fuse(total(interpolation(-1)))), grid, at) < grid.nbytes


def added(x, index, rows):
    return jnp.zeros_like(x).at[index].add(rows)


#: Each has two scatters, and so many of them must still start from zeros.
SUMS = {
    "two": (lambda x, a, b: a + b, 1),
    "around another term": (lambda x, a, b: x + a + x * x + b, 1),
    "transposed alike": (lambda x, a, b: a.T + b.T, 1),
    "reshaped alike": (
        lambda x, a, b: a.reshape(-1, 20) + x.reshape(-1, 20) + b.reshape(-1, 20),
        1,
    ),
    "one transposed": (lambda x, a, b: a.T + b, 2),
    "one reshaped in another order": (lambda x, a, b: a.T.ravel() + b.ravel(), 2),
    "one twice": (lambda x, a, b: a + b + a, 2),
    "one read": (lambda x, a, b: (a + b, b), 2),
    "a part read": (lambda x, a, b: ((y := a + x) + b, y), 2),
    "a difference": (lambda x, a, b: a - b, 2),
    "one scaled": (lambda x, a, b: 2 * a + b, 2),
    "one broadcast": (lambda x, a, b: a[None] + jnp.stack([x, -x]) + b, 2),
}


@pytest.mark.no_region
@pytest.mark.parametrize("combine, tables", SUMS.values(), ids=SUMS)
def test_only_the_terms_of_one_sum_share_a_table(combine, tables):
    f = lambda x: jax.tree.leaves(combine(x, added(x, I, x[J]), added(x, J, jnp.sin(x[I]))))
    jaxpr = trace(f, [x := normal(ROWS, ROWS)])
    assert_same(call(found := regrouped(jaxpr) or jaxpr, x), f(x))
    scatters = [x for x in _compat.equations(found) if x.primitive.name == "scatter-add"]
    assert (scatters[1].invars[0] is scatters[0].outvars[0]) == (tables == 1)


@pytest.mark.no_region
def test_narrow_sums_stay_apart():
    f = lambda x: [added(x, I, x[J]) + added(x, J, x[I])]
    assert regrouped(trace(f, [normal(ROWS, 8).astype(jnp.bfloat16)])) is None


def test_the_steps_of_a_loop():
    energy = lambda x: jnp.cos(x[I] - x[J]).sum()
    f = lambda x: [lax.fori_loop(0, 3, lambda _, x: x - 0.01 * jax.grad(energy)(x), x)]
    check(f, x := normal(ROWS, 3))
    assert (count("add_any", jaxpr := trace(f, [x])), count("add_any", regrouped(jaxpr))) == (1, 0)


def random_lookups(seed):
    """A weighted sum of gathers from a transposed array, and the arguments for it."""
    rng = np.random.default_rng(seed)
    pick = lambda *options: options[rng.integers(len(options))]
    indexed, rows = (
        pick((50,), (12, 12), (5, 6, 7)),
        pick((8,), (16,), (19,), (8, 8), (2, 16), (3,)),
    )
    points, mode = pick((700,), (33, 20), (16, 16), (3, 200)), pick("fill", "clip", "drop")
    inner, outer = (rng.permutation(len(x) + len(rows)) for x in (indexed, points))
    inner = pick(inner, np.arange(len(inner)))
    terms = [
        (rng.integers(-2, 3, len(indexed)), pick(jnp.sin, jnp.negative), pick(0, 1, 2))
        for _ in range(rng.integers(1, 5))
    ]
    is_mapped, end = pick(False, True), pick(jnp.tanh, lambda y: y.sum(0), lambda y: y[..., ::-1])

    def one(table, at, weights):
        def term(shift, fn, kind):
            index = tuple(at[a] + shift[a] for a in range(len(indexed)))
            y = table.at[index].get(mode=mode, fill_value=0 if mode != "clip" else None)
            w = weights.reshape(points + (1,) * (y.ndim - len(points)))
            return (w * fn(y), jnp.where(w > 0, y, w), y * fn(table[(0,) * len(indexed)]))[kind]

        return sum(itertools.starmap(term, terms))

    def f(array, weights, at):
        table = array.transpose(np.argsort(inner))
        y = (jax.vmap(one, (-1, None, None), -1) if is_mapped else one)(table, at, weights)
        return end(y.transpose(outer))

    at = np.stack([rng.integers(-2, n + 2, points) for n in indexed]).astype(np.int32)
    return f, (normal(*indexed, *rows).transpose(inner), normal(*points), at)


def check_random_lookups(seed):
    f, args = random_lookups(seed)
    grad = lambda f: jax.jit(jax.value_and_grad(total(f), (0, 1)))
    assert_same(jx.fuse(f)(*args), jax.jit(f)(*args))
    assert_same(grad(jx.fuse(f))(*args), grad(f)(*args), 1e-3)


def test_random_lookups(monkeypatch):
    monkeypatch.setattr(rates, "MARGIN", 0)
    settings(max_examples=8)(given(seed=st.integers(0, 2**20))(check_random_lookups))()


TABLES = {
    "one number": lambda v: jnp.full((ROWS, 24), v[0]),
    "one row": lambda v: jnp.broadcast_to(v, (ROWS, 24)),
    "one column": lambda v: jnp.broadcast_to(v[0] * jnp.arange(ROWS)[:, None] / ROWS, (ROWS, 24)),
}


@pytest.mark.parametrize("mode", ["clip", "fill"])
@pytest.mark.parametrize("name", TABLES)
def test_a_gather_from_a_broadcast_never_builds_it(name, mode):
    def f(v, x, at):
        return jnp.tanh(x * TABLES[name](v).at[at].get(mode=mode, fill_value=2.0))

    args = normal(24), normal(EDGES, 24), 2 * I - ROWS // 2  # Some are out of range.
    check(f, *args)
    assert temporaries(jx.fuse(f), *args) < 4 * ROWS * 24
    grad = lambda f: jax.jit(jax.grad(total(f), (0, 1)))
    assert_same(grad(jx.fuse(f))(*args), grad(f)(*args))
