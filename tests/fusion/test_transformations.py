"""Transformations on either side of `fuse`, and reverse mode through `while_loop`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify

import jaxext as jx
from tests.fusion.helpers import XLA, assert_same, is_compiled, normal, swing, swings, total

RATE, Y = jnp.float32(2), normal(19, 2)
grad = lambda f: jax.grad(total(f), (0, 1))
TRANSFORMATIONS = {
    "grad": grad,
    "jvp": lambda f: lambda *args: jax.jvp(f, args, args),
    "linearize": lambda f: lambda *args: jax.linearize(f, *args)[1](*args),
    "jacrev": lambda f: jax.jacrev(lambda *args: f(*args)[0]),
    "hessian": lambda f: jax.hessian(total(f)),
    "grad of grad": lambda f: grad(grad(f)),
    "vmap": lambda f: lambda rate, y: jax.vmap(f, (0, None))(rate + jnp.arange(3.0), y),
    "vmap of grad": lambda f: (
        lambda rate, y: jax.vmap(grad(f), (None, 0))(rate, jnp.stack([y, -y]))
    ),
    "checkpoint": lambda f: grad(jax.checkpoint(f)),
    "scan": lambda f: grad(lambda rate, y: lax.scan(lambda y, _: f(rate, y), y, length=2)),
    "fuse": jx.fuse,
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
@pytest.mark.slow
def test_either_order_is_compiled(name):
    transform = TRANSFORMATIONS[name]
    expected = jax.jit(transform(swings))(RATE, Y)
    for f in (transform(jx.fuse(swings)), jx.fuse(transform(swings))):
        assert_same(jax.jit(f)(RATE, Y), expected)
        assert name == "scan" or is_compiled(f, RATE, Y)


def test_a_backward_pass_that_recomputes():
    f, y = jax.vmap(lambda rate, y: swing(rate, y, 300)[0], (None, 0)), normal(2000, 2) / 9
    backward = lambda rate, y: jax.vjp(jx.fuse(f), rate, y)[1](y)
    assert jx.explain(backward, RATE, y).kernels[-1].gradient.startswith("recomputes")
    assert_same(grad(jx.fuse(f))(RATE, y), grad(f)(RATE, y), 1e-3)


def test_linear_transpose():
    f = lambda x: lax.scan(lambda c, x: (0.5 * c + x[::-1], c), x[0], x)[1]
    assert_same(*(jax.linear_transpose(g, Y)(Y) for g in (jx.fuse(f), f)))


def test_named_axes():
    f = lambda y: swing(lax.psum(y[0], "n"), y)
    assert_same(*(jax.vmap(g, axis_name="n")(Y / 9) for g in (jx.fuse(f), f)))


def test_scan_policies_and_kernels_inside():
    def f(rate, y):
        step = lambda y, _: swings(rate, jx.ops.layer_norm(y, y[0], y[1]))
        return jx.scan(step, jx.Axis("time", 4), remat="nested")(y, None)

    assert_same(grad(jx.fuse(f))(RATE, Y), grad(f)(RATE, Y), 1e-3)


@pytest.mark.no_region
def test_checkify():
    def f(y):
        checkify.check(y[0, 0] > 9, "too small")
        return swings(RATE, y)

    error, found = checkify.checkify(jx.fuse(f))(Y)
    assert "too small" in error.get()
    assert_same(found, swings(RATE, Y))


@pytest.mark.parametrize("flag", ["jax_remat3", "jax_custom_vjp3"])
def test_high_level_primitives(flag):
    if flag not in jax.config.values:
        pytest.skip("This JAX has no such setting.")
    before = jax.config.values[flag]
    jax.config.update(flag, True)
    try:
        twice = jax.custom_vjp(lambda y: y)
        twice.defvjp(lambda y: (y, None), lambda _, ct: (2 * ct,))
        f = lambda rate, y: jax.checkpoint(swings)(rate, twice(y))
        for g in (grad(jx.fuse(f)), grad(jax.checkpoint(jx.fuse(f)))):
            assert_same(g(RATE, Y), grad(f)(RATE, Y))
            assert is_compiled(g, RATE, Y)
    finally:
        jax.config.update(flag, before)


def test_inside_a_kernel_and_a_planned_scan():
    @jx.kernel(out_shape=Y, grid=len(Y))
    def kernel(y, out):
        out[jx.program_id(0)] = jx.fuse(swing)(2.0, y[jx.program_id(0)])[0]

    assert_same(kernel(Y), swings(RATE, Y)[0])
    policy = jx.ScanCheckpointPolicy(memory_budget="1MiB")
    loop = lambda f: (
        lambda rate, y: jx.scan(lambda y, _: f(rate, y), jx.Axis("t", 3), remat=policy)(y, None)
    )
    assert_same(grad(loop(jx.fuse(swings)))(RATE, Y), grad(loop(swings))(RATE, Y))


def decay(rate, x, steps):
    return lax.fori_loop(0, steps, lambda i, x: x - rate * jnp.sin(x + i), x)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", XLA])
def test_every_length_of_loop(backend):
    """The lengths lie around the ends of chunks, and go through several levels of slots."""
    slope = jax.jit(jax.grad(lambda *args: jx.fuse(decay, backend=backend)(*args).sum(), (0, 1)))
    with jax.enable_x64():
        for steps in (0, 1, 255, 256, 257, 512, 513, 1793, 4096, 5000):
            rate, x = jnp.float64(0.01), jnp.array([0.3, 0.7])
            expected = jax.grad(lambda *args, n=steps: decay(*args, n).sum(), (0, 1))(rate, x)
            assert_same(slope(rate, x, steps), expected, 1e-10)


def root(a, x):
    """Heron's method. Each element needs another number of steps."""
    return lax.while_loop(
        lambda y: jnp.abs(y * y - a * x) > 1e-4 * a * x, lambda y: (y + a * x / y) / 2, x
    )


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", XLA])
def test_a_batch_of_loops_of_different_lengths(backend):
    fuse, x = jx.fuse(backend=backend), jnp.geomspace(0.01, 900, 37)
    batch = lambda f: jax.vmap(f, (None, 0))
    of_sum = lambda f: jax.grad(lambda a, x: f(a, x).sum(), (0, 1))
    expected = of_sum(lambda a, x: jnp.sqrt(a * x))(RATE, x)
    for f in (of_sum(fuse(batch(root))), of_sum(batch(fuse(root))), fuse(of_sum(batch(root)))):
        assert_same(f(RATE, x), expected, 1e-3)
        assert is_compiled(f, RATE, x) == (backend == "cpu")
    each = batch(jax.grad(fuse(root), (0, 1)))(RATE, x)
    assert_same((each[0].sum(), each[1]), expected, 1e-3)


@pytest.mark.parametrize("kind", ["Auto", "Explicit", "Manual"])
@pytest.mark.no_region
def test_a_while_loop_on_a_mesh(kind):
    axis = getattr(jax.sharding.AxisType, "Auto" if kind == "Manual" else kind)
    f, x = jx.fuse(jax.vmap(root, (None, 0))), jnp.geomspace(0.01, 900, 64)
    of_sum = lambda f: jax.jit(jax.grad(lambda a, x: f(a, x).sum(), (0, 1)))
    expected = of_sum(lambda a, x: jnp.sqrt(a * x))(RATE, x)
    with jax.set_mesh(jax.make_mesh((4,), ("d",), (axis,))):
        if kind == "Manual":
            f = jax.shard_map(f, in_specs=(jax.P(), jax.P("d")), out_specs=jax.P("d"))
        found = of_sum(f)(np.float32(RATE), jax.device_put(x, jax.P("d")))
    assert_same(found, expected, 1e-3)


@pytest.mark.slow
def test_higher_derivatives_of_a_while_loop():
    f, x = lambda x: jx.fuse(decay)(jnp.float32(0.1), x, jnp.int32(9)).sum(), Y[0]
    expected = jax.hessian(lambda x: decay(0.1, x, 9).sum())(x)
    for hessian in (jax.hessian(f), jax.jacrev(jax.jacrev(f)), jax.jacrev(jax.jacfwd(f))):
        assert_same(hessian(x), expected)


def test_a_finished_element_is_not_run_where_it_has_no_derivative():
    shrink = lambda a, x: lax.while_loop(lambda y: y > 0, lambda y: a * jnp.sqrt(y) - 1, x)
    f, args = jax.vmap(shrink, (None, 0)), (jnp.float32(1), jnp.array([0.25, 100.0]))
    expected = jax.jacfwd(lambda *args: f(*args).sum(), (0, 1))(*args)
    assert_same(jax.grad(lambda *args: jx.fuse(f)(*args).sum(), (0, 1))(*args), expected)


def test_code_that_is_not_fused_is_as_jax_has_it():
    inner = jax.jit(root)
    np.testing.assert_allclose(jax.grad(jx.fuse(inner))(RATE, 4 * RATE), 1, 1e-3)
    with pytest.raises(ValueError, match="Reverse-mode differentiation does not work"):
        jax.grad(inner)(RATE, RATE)
