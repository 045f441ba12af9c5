"""Work that is the same in each step of a loop, and its derivative."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from jax import lax

import jaxext as jx
from jaxext import _compat
from jaxext._jaxprs.tracing import call, trace
from jaxext.fusion._accumulators import with_sums_first
from jaxext.fusion._invariants import with_invariants_first, without_constant_stacks
from tests.fusion.helpers import assert_same, normal, temporaries, total

SIDE, STEPS = 16, 5
MASK = np.tri(SIDE, dtype=bool)


@jax.custom_vjp
def clipped(x):
    return x


clipped.defvjp(lambda x: (x, None), lambda _, g: (g.clip(-0.01, 0.01),))

OF_WEIGHTS = {
    "exp": lambda w: jnp.exp(w) / 9,
    "transposed": lambda w: 0.5 * w.T,
    "masked": lambda w: jnp.where(MASK, w, 0),
    "shifted": lambda w: jnp.where(MASK, w, 0.2) + jnp.eye(SIDE),
    "normalised": lambda w: w / jnp.linalg.norm(w, axis=0),
    "softmax": jax.nn.softmax,
    "softplus": jax.jit(lambda w: jax.nn.softplus(w) - 0.5),
    "joined": lambda w: jnp.concatenate([w[8:], -w[:8]]) * w[0],
    "padded": lambda w: jnp.pad(w[1:] * w[1:], ((1, 0), (0, 0)), constant_values=0.1),
    "square": lambda w: w @ w.T / SIDE,
    "factor": lambda w: jnp.linalg.cholesky(w @ w.T / SIDE + jnp.eye(SIDE)),
    "row": lambda w: jnp.broadcast_to(jnp.sin(w[0]), w.shape),
    "dropped": lambda w: w * jax.random.bernoulli(jax.random.key(0), 0.5, w.shape),
    "clipped": clipped,
    "stopped": lambda w: w * lax.stop_gradient(w),
}
CELLS = {
    "product": lambda w, h, x: jnp.tanh(h @ w / 4 + x),
    "both ways": lambda w, h, x: jnp.sin(w @ h / 4) * jnp.cos(x @ w),
    "cells": lambda w, h, x: jnp.tanh((w * h[:, None]).mean(0) + x + w[1]),
    "solve": lambda w, h, x: jnp.linalg.solve(jnp.tanh(w) + 20 * jnp.eye(SIDE), h + x),
    "branch": lambda w, h, x: lax.cond(x[0] > 0, lambda: jnp.tanh(h @ w / 4), lambda: h * x),
}


def recurrence(fixed, cell, reverse=False, stacks=lambda w, h: h):
    def f(w, xs):
        def step(h, x):
            own = fixed(w)
            return cell(own, h, x), stacks(own, h)

        return lax.scan(step, xs[0], xs, reverse=reverse)

    return f


def in_layers(f):
    def layers(w, xs):
        step = lambda xs, scale: (xs + f(w * scale, xs)[0], None)
        return lax.scan(step, xs, jnp.array([1, 0.5]))[0]

    return layers


def twice(f):
    return lambda w, xs: lax.scan(lambda xs, _: (xs + f(w, xs)[0], None), xs, length=2)[0]


def gradient(f):
    return jax.grad(total(f), (0, 1))


def passed(f, args, *passes):
    jaxpr = trace(lambda *args: jax.tree.leaves(f(*args)), list(map(jax.typeof, args)))
    for rewrite in passes:
        jaxpr = rewrite(jaxpr) or jaxpr
    return jaxpr


def in_loops(jaxpr, name):
    bodies = [x.params["jaxpr"] for x in _compat.equations(jaxpr) if x.primitive.name == "scan"]
    return [x for body in bodies for x in _compat.equations(body) if x.primitive.name == name]


@pytest.mark.no_region
@settings(max_examples=6)
@given(
    st.lists(st.sampled_from(list(OF_WEIGHTS)), min_size=1, max_size=3),
    st.sampled_from(list(CELLS)),
    st.booleans(),
    st.sampled_from([lambda w, h: h, lambda w, h: w, lambda w, h: jnp.broadcast_to(h, w.shape)]),
    st.sampled_from([lambda f: f, in_layers, twice, jax.checkpoint, jax.jit]),
)
def test_the_rewritten_loops_have_the_same_gradients(names, cell, reverse, stacks, around):
    def fixed(w):
        for name in names:
            w = OF_WEIGHTS[name](w)
        return w

    f = around(recurrence(fixed, CELLS[cell], reverse, stacks))
    args = normal(SIDE, SIDE) / 2, normal(STEPS, SIDE)
    expected = list(jax.jit(gradient(f))(*args))
    before = passed(f, args, with_invariants_first)
    assert_same(list(jax.jit(gradient(lambda *args: call(before, *args)))(*args)), expected, 1e-3)
    after = passed(gradient(f), args, without_constant_stacks, with_sums_first)
    assert_same(jax.jit(lambda *args: call(after, *args))(*args), expected, 1e-3)


FORMS = {"outside": lambda f: gradient(jx.fuse(f)), "inside": lambda f: jx.fuse(gradient(f))}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("around", [lambda f: f, pytest.param(in_layers, marks=pytest.mark.slow)])
def test_no_step_keeps_a_copy_of_the_weights(form, around):
    f = around(recurrence(lambda w: jnp.exp(w) / 99, CELLS["product"]))
    args = normal(64, 64), normal(200, 64)
    assert_same(jax.jit(form(f))(*args), jax.jit(gradient(f))(*args), 1e-3)
    assert temporaries(form(f), *args) < 200 * args[0].nbytes / 4


@pytest.mark.no_region
def test_the_sum_is_scaled_once():
    f = gradient(recurrence(OF_WEIGHTS["exp"], CELLS["product"]))
    args = normal(SIDE, SIDE), normal(STEPS, SIDE)
    assert in_loops(passed(f, args), "div")
    products = in_loops(passed(f, args, without_constant_stacks, with_sums_first), "mul")
    assert products and all(x.outvars[0].aval.ndim == 1 for x in products)


@pytest.mark.no_region
def test_a_sum_that_the_user_scales_keeps_its_roundings():
    def mean(w, xs):
        return lax.scan(lambda total, x: (total + x / w, None), jnp.zeros_like(w), xs)[0]

    args = jnp.full((SIDE, SIDE), 4.0), jnp.full((4, SIDE, SIDE), 3e38)
    np.testing.assert_allclose(jx.fuse(mean)(*args), 3e38, 1e-6)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_rule_that_clips_still_clips_each_step(form):
    f = recurrence(lambda w: clipped(jnp.sin(w)) * 2, CELLS["product"])
    args = normal(SIDE, SIDE), normal(200, SIDE)
    expected = jax.jit(gradient(f))(*args)
    assert abs(expected[0]).max() > 0.05
    assert_same(jax.jit(form(f))(*args), expected, 1e-3)


@pytest.mark.no_region
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_the_gradient_of_weights_that_are_cast_down_is_summed_in_full(form):
    def f(w, xs):
        step = lambda _, x: (None, (w.astype(x.dtype) * x).astype(w.dtype).sum() * 2**-10)
        return lax.scan(step, None, xs)[1]

    # A sum in `bfloat16` would stop growing at 256 terms.
    found = jax.jit(form(f))(jnp.zeros((SIDE, SIDE)), jnp.ones((1024, SIDE), jnp.bfloat16))
    np.testing.assert_allclose(found[0], 1, 1e-6)


@pytest.mark.no_region
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_loop_of_no_steps_has_no_gradient_where_the_work_has_a_pole(form):
    def f(w, xs):
        return lax.scan(lambda h, x: (h @ jnp.sqrt(w) + x, None), jnp.ones(SIDE), xs)[0]

    found = jax.jit(form(f))(jnp.zeros((SIDE, SIDE)), jnp.ones((0, SIDE)))
    np.testing.assert_array_equal(found[0], 0)


def test_second_derivatives_and_batches():
    f = total(recurrence(OF_WEIGHTS["exp"], CELLS["product"]))
    ws, xs = normal(3, SIDE, SIDE), normal(40, SIDE)

    def curvature(f):
        along = lambda w: jax.jvp(lambda w: jax.grad(f)(w, xs), (w,), (w,))
        return jax.jit(jax.vmap(along))(ws)

    assert_same(curvature(jx.fuse(f)), curvature(f), 1e-3)


@pytest.mark.no_region
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_cells_that_cancel_in_each_step_of_a_long_loop_still_do(form):
    def f(weights, xs):
        scales = jnp.tile(jnp.float32([1001.25, -1001]), (SIDE, SIDE // 2))
        step = lambda h, x: (h + (weights[0] * scales * x).sum() + (weights[1] * x).sum(), None)
        return lax.scan(step, 0.0, xs)[0]

    weights = jnp.zeros((SIDE, 1)), jnp.zeros((SIDE, SIDE))
    found = jax.jit(form(f))(weights, jnp.ones((20_001, SIDE, SIDE)))[0]
    np.testing.assert_array_equal(found[0], 20_001 * 0.25 * SIDE / 2)


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_the_pairs_of_fixed_points_are_not_stored(form):
    def f(x, h):
        near = lambda: jnp.exp(-((x[:, None] - x) ** 2).sum(-1))
        step = lambda h, _: (jnp.tanh(near() @ h / 500), None)
        return lax.scan(step, h, length=3)[0]

    args = normal(3000, 3), normal(3000) + 1
    assert_same(jax.jit(form(f))(*args), jax.jit(gradient(f))(*args), 1e-3)
    assert temporaries(form(f), *args) < 3000 * 3000


@pytest.mark.no_region
def test_both_sides_of_a_tie_stay_together():
    def nearest(x, h):
        def step(h, _):
            grid = jnp.sin(jnp.arange(1000.0))
            gaps = jnp.exp(x[:, None] - x)
            is_last = grid == (grid * x).max()
            return jnp.where(gaps + h[0] == gaps.min(0), h, 0).sum(1) + is_last, None

        return lax.scan(step, h, length=3)[0]

    jaxpr = passed(nearest, (normal(1000), normal(1000)), with_invariants_first)
    names = [x.primitive.name for x in _compat.equations(jaxpr)]
    assert names.count("exp") == len(in_loops(jaxpr, "reduce_min")) == 1
    assert names.count("sin") == 1 and not in_loops(jaxpr, "sin")


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_checkpointed_step_tapes_no_gradient_of_the_weights(form):
    def f(w, xs):
        step = lambda h, x: (jnp.tanh(h @ OF_WEIGHTS["normalised"](w) / 2 + x), None)
        return lax.scan(jax.checkpoint(step), xs[0], xs)[0]

    args = normal(64, 64), normal(200, 8, 64)
    assert_same(jax.jit(form(f))(*args), jax.jit(gradient(f))(*args), 1e-3)
    assert temporaries(form(f), *args) < 200 * args[0].nbytes / 2
