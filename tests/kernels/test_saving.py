"""What the forward pass saves for the backward pass."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxext as jx
from jaxext import ops
from jaxext._compat import equations
from jaxext._compiler import pipeline
from jaxext._compiler.analysis import residuals
from jaxext._compiler.ir.nodes import DotOp, MapOp
from jaxext.testing import check_rules
from tests.kernels.random_kernels import check, generate

X = np.random.default_rng(0).normal(size=(4, 12, 9)).astype(np.float32)


@pytest.fixture
def eagerly(monkeypatch):
    """Save whatever can be saved."""
    for name, value in dict(SHARE=1e6, WORK_PER_ELEMENT=0, LEAST_GAIN=0).items():
        monkeypatch.setattr(residuals, name, value)


def kernels_of(fn, *args):
    """The kernels of a gradient, as a back end sees them."""
    jaxpr = jax.make_jaxpr(jax.grad(lambda args: fn(*args).sum()))(args)
    calls = (eqn for eqn in equations(jaxpr.jaxpr) if eqn.primitive.name == "kernel_call")
    return [pipeline.EXPAND(eqn.params["kernel"]) for eqn in calls]


def count(kernel, fn):
    return sum(isinstance(op, MapOp) and op.fn == fn for op in kernel.ops)


def saved_bytes(kernel):
    return sum(buffer.nbytes for buffer in kernel.outputs[1:])


def test_the_gradient_of_attention_takes_five_products():
    forward, backward = kernels_of(ops.attention, *[jax.ShapeDtypeStruct((1024, 2, 64), "f")] * 3)
    assert sum(isinstance(op, DotOp) for op in backward.ops) == 5
    assert saved_bytes(forward) <= 0.5 * 4 * 1024 * 2 * 64 * 4


def test_what_is_saved_stays_within_its_share():
    forward, _ = kernels_of(ops.attention, *[jax.ShapeDtypeStruct((2**16, 1, 8), "f")] * 3)
    assert saved_bytes(forward) <= 0.5 * 4 * 2**16 * 8 * 4


def recurrence(rows, mark=lambda x: x):
    step = lambda t, h: mark(jnp.tanh(h * rows[t] + 1))
    h = lax.fori_loop(0, rows.shape[0], step, rows[0])
    return h / (h * h).sum()


def as_kernel(fn, name):
    @jx.kernel(out_shape=lambda x: x[:, 0], grid=len, name=name)
    def rows(x, out):
        out[jx.program_id(0)] = fn(x.at[jx.program_id(0)])

    return rows


def test_a_marked_value_is_not_computed_again():
    @jx.kernel(out_shape=lambda x: x, grid=len)
    def waves(x, out):
        i = jx.program_id(0)
        out[i] = jx.checkpoint_name(jnp.exp(x[i]), "grown") ** 2

    forward, backward = kernels_of(waves, X)
    assert (saved_bytes(forward), count(backward, "exp")) == (X.nbytes, 0)
    gradient = jax.grad(lambda x: waves(x).sum())
    np.testing.assert_allclose(gradient(X), 2 * np.exp(2 * X), rtol=1e-5)
    assert "reads 1,728 bytes that the forward pass saved" in str(jx.explain(gradient, X))


def second_order(fn):
    gradient = jax.grad(lambda x: jnp.sin(fn(x)).sum())
    both = lambda x: (jax.jvp(gradient, (x,), (x,)), jax.grad(lambda x: gradient(x).var())(x))
    return jax.tree.leaves(jax.jit(both)(X))


@pytest.mark.sampled
@pytest.mark.parametrize("backend", ["cpu", "xla"])
@pytest.mark.parametrize("kind", ["carries", "stretches", "marks"])
def test_two_derivatives_through_a_loop(request, monkeypatch, backend, kind):
    mark = lambda x: jx.checkpoint_name(x, "h") if kind == "marks" else x
    if kind != "marks":
        request.getfixturevalue("eagerly")
    if kind == "stretches":
        monkeypatch.setattr(residuals, "SHARE", 0.5)
        monkeypatch.setattr(residuals, "TAPE_BYTES", 0)
    kernel = as_kernel(lambda rows: recurrence(rows, mark), kind)
    sizes = sorted(buffer.size // 4 for buffer in kernels_of(kernel, X)[0].outputs[1:])
    assert sizes == {"carries": [1, 9, 108], "stretches": [1, 9, 36], "marks": [108]}[kind]
    with jx.use_backend(backend):
        found = second_order(kernel)
    for x, y in zip(found, second_order(jax.vmap(recurrence)), strict=True):
        np.testing.assert_allclose(x, y, 0, 1e-4 * np.abs(y).max())


def test_a_mark_in_a_loop_with_no_bound_is_reported():
    @jx.kernel(out_shape=lambda x: x)
    def grow(x, out):
        step = lambda y: jx.checkpoint_name(y * y, "square")
        out[...] = lax.while_loop(lambda y: y < 10, step, x[...])

    assert jax.grad(grow)(2.0) == 32
    (slow,) = jx.explain(jax.grad(grow), 2.0).slow_paths
    assert "checkpoint_name" in slow.operation


@pytest.mark.slow
def test_every_transformation(eagerly):
    check_rules(as_kernel(recurrence, "rules"), [jnp.asarray(X[:2, :3, :2])])


@pytest.mark.slow
@pytest.mark.parametrize("number", range(4))
def test_random_kernels(eagerly, number):
    assert check(generate(random.Random(number)), ["cpu"])
