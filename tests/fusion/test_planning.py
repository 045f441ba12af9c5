"""Planning takes work in proportion to the program, and stops at a limit."""

import random
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxext as jx
from jaxext._compiler.machine import GENERIC
from jaxext.fusion import _graph, _planner
from tests.fusion.helpers import check, normal

PLANNER = re.compile(r"fusion/_(graph|pieces|regions)|/cutting/|/costs/|/analysis/")


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def repeat(step, state):
    return lax.scan(lambda state, _: (step(state), None), state, length=4)[0]


def chain(x, n):
    for _ in range(n):
        x = lax.sin(x * x)
    return x


def long_body(n):
    return lambda x: repeat(lambda x: chain(x, 4 * n), x), floats(64)


def long_tail(n):
    return lambda x: chain(repeat(lax.cos, x), 4 * n), floats(64)


def carries(n):
    return lambda xs: repeat(lambda xs: list(map(lax.sin, xs)), xs), [floats(64, 64)] * n


def coupled_carries(n):
    def step(xs):
        return [x * y for x, y in zip(xs, [*xs[1:], xs[0]], strict=True)]

    return lambda xs: repeat(step, xs), [floats(64)] * n


def unequal_carries(n):
    return carries(n)[0], [floats(8 + k) for k in range(n)]


def normalised_carries(n):
    return lambda xs: repeat(lambda xs: [x / x.sum() for x in xs], xs), [floats(64)] * n


def running_totals(n):
    def step(pairs):
        return [(x[:, ::-1], total + x.sum(0)) for x, total in pairs]

    return lambda pairs: repeat(step, pairs), [(floats(64, 300), floats(300))] * n


def separate_loops(n):
    """Each takes a parameter from the very start, and gives a result to the very end."""

    def f(x):
        results = []
        for rate in [x + 1 for _ in range(n)]:
            x = repeat(lambda x, rate=rate: x * rate, x)
            results.append(x)
            x = x[::-1]
        return sum(results[::-1])

    return f, floats(64)


def reductions(n):
    def f(x):
        for _ in range(n):
            x = x / lax.atan(x[:, None] * x).sum(1)[::-1]
        return x

    return f, floats(512)


def planning_lines(f, args):
    """The lines of the planner that run."""
    jaxpr, count = jax.make_jaxpr(f)(args), 0

    def trace(frame, event, _):
        nonlocal count
        count += 1
        return trace if event != "call" or PLANNER.search(frame.f_code.co_filename) else None

    outer = sys.gettrace()
    sys.settrace(trace)
    try:
        assert _planner.plan(jaxpr, GENERIC).regions
    finally:
        sys.settrace(outer)
    return count


@pytest.mark.sampled
@pytest.mark.parametrize(
    "family",
    [
        *(long_body, long_tail, separate_loops, reductions),
        *(carries, coupled_carries, unequal_carries, normalised_carries, running_totals),
    ],
)
@pytest.mark.no_region
def test_work_is_linear(family, monkeypatch):
    monkeypatch.setattr("jaxext._compiler.costs.rates.LOOP_MARGIN", 0)
    # Else the smaller program may be too quick for its straight code to be planned at all.
    monkeypatch.setattr("jaxext._compiler.costs.rates.LEAST_SECONDS", 1e-9)
    small, large = (planning_lines(*family(n)) for n in (30, 120))
    assert large < 4.5 * small


def test_equations_that_differ_in_a_literal_share_a_piece():
    def f(x):
        x = repeat(lax.cos, x)
        for k in range(6):
            x = jnp.where(x > 0.1 * k, x / (k + 1), k - x)
        return x

    check(f, normal(64), programs=64)
    (region,) = _planner.plan(jax.make_jaxpr(f)(floats(64)), GENERIC).regions
    assert len({member.piece for member in region.members.values()}) < 8 < len(region.members)


def test_the_carries_that_mix_are_found_among_many():
    def step(xs):
        return [x / x.sum() if k in (0, 7) else chain(x, 3) for k, x in enumerate(xs)]

    check(lambda xs: repeat(step, xs), [normal(16, seed=k) ** 2 for k in range(12)], programs=16)


def test_a_search_with_no_budget_keeps_results_right(monkeypatch):
    monkeypatch.setattr(_graph, "_ALLOWANCE", 0)
    monkeypatch.setattr(_graph, "_RESERVE", 0)
    check(separate_loops(6)[0], jnp.linspace(-0.5, 0, 64), programs=64)


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.no_region
def test_searches_and_order_stay_right_as_groups_merge(seed):
    rng, n = random.Random(seed), 30

    def f(*values):
        for _ in range(n):
            values += (lax.add(rng.choice(values[-8:]), rng.choice(values)),)
        return values

    graph = _graph.Graph(_graph.inlined(jax.make_jaxpr(f)(*[floats()] * 8), lambda _: False))
    edges = [(j, k) for k in range(n) for j in graph.parents[k]]
    leads, free = np.eye(n, dtype=bool), set(range(n))
    leads[tuple(np.transpose(edges))] = True
    while len(free) > 2:
        leads = np.linalg.matrix_power(leads, n)
        ends = rng.sample(sorted(free), 2)
        after, before = leads[ends].any(0), leads[:, ends].any(1)
        for forwards, expected in (True, after), (False, before):
            reach = _graph.Reach(graph, forwards)
            for k in ends:
                reach.add(k)
            assert all((k in reach) == expected[k] for k in rng.sample(range(n), n))
        if (group := set(np.flatnonzero(after & before).tolist())) <= free:
            graph.merge(group)
            leads[np.ix_(list(group), list(group))] = True
        free -= group
    place = {node: k for k, node in enumerate(graph.order())}
    assert all(place[graph.nodes[j]] <= place[graph.nodes[k]] for j, k in edges)


@pytest.mark.no_region
def test_xla_keeps_an_exponential_nest_of_calls():
    step = jax.jit(lax.sin)
    for _ in range(40):
        step = jax.jit(lambda x, inner=step: inner(inner(x)))
    (refusal,) = jx.explain(jx.fuse(lambda x: repeat(step, x)), floats(64)).slow_paths
    assert f"the limit is {_planner.MAX_EQUATIONS:,}" in refusal.reason


@pytest.mark.parametrize("joins", [True, False])
def test_a_nest_of_calls_with_no_anchor_stays_whole(joins):
    nest = jax.jit(lax.sin)
    for _ in range(9):
        nest = jax.jit(lambda x, inner=nest: inner(inner(x)))

    def f(x, y):
        x = repeat(lax.cos, x)
        return x, nest(x if joins else y)

    assert len(_planner.plan(jax.make_jaxpr(f)(floats(64), floats(3)), GENERIC).graph.eqns) == 2
    check(f, normal(64), normal(3), programs=64)


@pytest.mark.parametrize("in_loop", [True, False])
def test_random_bits_follow_the_flag_that_they_were_traced_under(in_loop):
    def draw(keys):
        found = []
        for flag in True, False:
            with jax.threefry_partitionable(flag):
                found.append(jax.vmap(lambda key: jax.random.uniform(key, (4,)))(keys))
        return found

    def step(keys, _):
        with jax.threefry_partitionable(False):
            keys = jax.vmap(lambda key: jax.random.split(key)[1])(keys)
        return keys, draw(keys) if in_loop else None

    def f(keys):
        keys, drawn = lax.scan(step, keys, length=2)
        return drawn or draw(keys)

    check(f, jax.random.split(jax.random.key(0), 16))
