"""Every transformation of a loop gives what it gives for `lax.scan`, under every kind of plan."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from jax.experimental import io_callback
from jax.sharding import AxisType

import jaxext as jx

Policy = jx.ScanCheckpointPolicy
N = 7
POLICIES = {
    "none": False,
    "carries": True,
    "names": Policy(save_block_internals="h"),
    "dots": jax.checkpoint_policies.dots_saveable,
    "offload": "offload",
    "offload dots": jax.checkpoint_policies.offload_dot_with_no_batch_dims("device", "pinned_host"),
    "nested": "nested",
    "nested all": Policy(nested=3, save_block_internals=True),
    "nested offload": Policy(nested=3, save_carries="offload", offload_block_internals="h"),
    "full": "full",
    "binomial": Policy(checkpoints=2),
    "binomial names": Policy(checkpoints=2, save_block_internals="h", prevent_cse=True),
    "binomial offload": Policy(
        checkpoints=2, save_carries="offload", save_inputs="offload", offload_block_internals="h"
    ),
    "budget": Policy(memory_budget="1MiB"),
}


def policies(*names):
    return pytest.mark.parametrize("remat", [POLICIES[name] for name in names], ids=names)


def lax_scan(step, init, xs, **options):
    return jax.lax.scan(step, init, xs, **options)


def ours(remat):
    return lambda step, init, xs, **options: jx.scan(step, "t", remat=remat, **options)(init, xs)


def assert_close(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=False):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(a, b, rtol=2e-4, atol=2e-5, equal_nan=False)


def check(build, remat, *args):
    """`build(scan)` must be the same function for our scan and for `lax.scan`."""
    assert_close(jax.jit(build(ours(remat)))(*args), jax.jit(build(lax_scan))(*args))


def arguments(length=N, batch=()):
    rng = np.random.default_rng(0)
    shapes = (3, 3), (*batch, 3), (length, *batch, 3)
    return tuple(jnp.asarray(0.6 * rng.normal(size=shape), jnp.float32) for shape in shapes)


def rnn(scan, w, init, xs, activation=jnp.tanh, **options):
    def step(c, x):
        c = activation(jx.checkpoint_name(c @ w, "h") + x)
        return c, c * x

    last, ys = scan(step, init, xs, **options)
    return (last**2).sum() + jnp.sin(ys).sum()


ALL = (0, 1, 2)


def square_norm(function):
    return lambda *args: sum((leaf**2).sum() for leaf in jax.tree.leaves(function(*args)))


def batched(function):
    return lambda w, c, xs: jax.vmap(function, (None, None, 1))(w, c, jnp.stack([xs, 2 * xs], 1))


TRANSFORMS = {
    "grad": lambda f: jax.value_and_grad(f, ALL),
    "jvp": lambda f: lambda *args: jax.jvp(f, args, args),
    "linearize": lambda f: lambda *args: jax.linearize(f, *args)[1](*args),
    "hessian": lambda f: jax.hessian(f),
    "grad of grad": lambda f: jax.grad(square_norm(jax.grad(f, ALL)), ALL),
    "grad of jvp": lambda f: jax.grad(lambda *args: jax.jvp(f, args, args)[1], ALL),
    "vmap of grad": lambda f: batched(jax.grad(f, ALL)),
    "grad of vmap": lambda f: jax.grad(square_norm(batched(f)), ALL),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(f), ALL),
    "grad of vmap of grad": lambda f: jax.grad(square_norm(batched(jax.grad(f))), ALL),
    "third order": lambda f: jax.grad(square_norm(jax.grad(square_norm(jax.grad(f))))),
}


@functools.cache
def reference(transform):
    return jax.jit(TRANSFORMS[transform](functools.partial(rnn, lax_scan)))(*arguments())


CASES = [("grad", name) for name in POLICIES]
CASES += [(transform, "binomial") for transform in list(TRANSFORMS)[1:]]
CASES += [("hessian", name) for name in ("carries", "offload", "nested all")]
CASES += [("grad of grad", name) for name in ("offload", "offload dots", "nested", "budget")]
CASES += [("vmap of grad", "binomial offload"), ("checkpoint", "nested offload")]


@pytest.mark.sampled
@pytest.mark.parametrize(("transform", "policy"), CASES)
def test_transformation(transform, policy):
    function = TRANSFORMS[transform](functools.partial(rnn, ours(POLICIES[policy])))
    assert_close(jax.jit(function)(*arguments()), reference(transform))


def numpy_gradient(a, init, xs, reverse):
    """The gradient of the sum of the states of `c = sin(a * c + x)`, by hand."""
    xs = xs[::-1] if reverse else xs
    states = [init]
    for x in xs:
        states.append(np.sin(a * states[-1] + x))
    da, dc, dxs = 0.0, 0.0, np.zeros_like(xs)
    for i in reversed(range(len(xs))):
        dxs[i] = (dc + 1) * np.cos(a * states[i] + xs[i])
        da, dc = da + dxs[i] * states[i], dxs[i] * a
    return da, dc, dxs[::-1] if reverse else dxs


@pytest.mark.slow
@settings(max_examples=12)
@given(
    length=st.integers(2, 40),
    schedule=st.sampled_from(["checkpoints", "nested"]),
    count=st.integers(1, 6),
    reverse=st.booleans(),
    unroll=st.sampled_from([1, 2, 3]),
    names=st.sampled_from([False, "h"]),
)
def test_any_schedule_matches_a_gradient_by_hand(length, schedule, count, reverse, unroll, names):
    remat = Policy(**{schedule: count}, save_block_internals=names)
    xs = np.random.default_rng(length).normal(size=length)

    def loss(a, init, xs):
        step = lambda c, x: (jnp.sin(jx.checkpoint_name(a * c + x, "h")),) * 2
        return ours(remat)(step, init, xs, reverse=reverse, unroll=unroll)[1].sum()

    actual = jax.jit(jax.grad(loss, ALL))(0.9, 0.3, xs)
    for found, expected in zip(actual, numpy_gradient(0.9, 0.3, xs, reverse), strict=False):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


def test_product_of_three_in_both_modes():
    cube = lambda a: jx.fold(lambda c: c * a, jx.Axis("t", 3), remat=Policy(checkpoints=2))(1.0)
    assert jax.jvp(cube, (2.0,), (1.0,)) == (8, 12)
    assert jax.grad(cube)(2.0) == 12


@pytest.mark.sampled
@pytest.mark.parametrize("length", [0, 1])
@policies("carries", "offload", "nested", "full", "budget")
def test_shortest_loops(remat, length):
    build = lambda scan: jax.value_and_grad(functools.partial(rnn, scan), ALL)
    check(build, remat, *arguments(length))


@pytest.mark.parametrize(("remat", "length"), [("nested", 1009), (Policy(nested=4), 6)])
def test_nested_at_awkward_lengths(remat, length):
    build = lambda scan: jax.value_and_grad(functools.partial(rnn, scan), (1, 2))
    check(build, remat, *arguments(length))


@policies("binomial offload")
def test_without_jit(remat):
    found = jax.value_and_grad(functools.partial(rnn, ours(remat)), ALL)(*arguments())
    assert_close(found, reference("grad"))


@policies("binomial")
def test_scan_in_a_scan(remat):
    def build(scan):
        def loss(w, init, xs):
            outer = lambda c, x: (jnp.cos(c * rnn(scan, w, c, xs * x)), None)
            return scan(outer, init, xs[:4])[0].sum()

        return jax.grad(loss, ALL)

    check(build, remat, *arguments())


@pytest.mark.slow
@policies("nested offload", "binomial")
def test_keys_integers_and_complex_numbers(remat):
    def build(scan):
        def loss(w, init, xs):
            def step(state, x):
                c, key, count, z = state
                key, noise = jax.random.split(key)
                c = jx.checkpoint_name(c @ w, "h") * jax.random.uniform(noise, (3,))
                c = jnp.tanh(c + x[0] * count[0] + jax.random.normal(x[1]))
                return (c, key, count + 1, z * jnp.exp(1j * c)), count > 2

            keys = jax.random.split(jax.random.key(1), N)
            state = init, jax.random.key(0), jnp.arange(2), init + 1j
            (c, _, count, z), flags = scan(step, state, (xs, keys))
            return c.sum() + z.real.sum(), (count, flags)

        return jax.grad(loss, ALL, has_aux=True)

    check(build, remat, *arguments())


@policies("binomial", "nested all")
def test_unused_outputs_with_infinite_derivatives_stay_out(remat):
    def loss(a):
        step = lambda s, x: ((s[0] * a, jnp.sqrt(0 * s[0])), jnp.sqrt(0 * s[0]))
        return ours(remat)(step, (1.0, 0.0), jnp.zeros(5))[0][0]

    assert jax.jit(jax.grad(loss))(2.0) == 80


@jax.custom_vjp
def clipped(x):
    return jnp.tanh(x)


clipped.defvjp(lambda x: (jnp.tanh(x), x), lambda x, g: (jnp.clip(g * jnp.cos(x), -0.5, 0.5),))


@jax.custom_jvp
def lopsided(x):
    return jnp.tanh(x)


lopsided.defjvp(lambda x, dx: (jnp.tanh(x[0]), jnp.sin(x[0][::-1]) * dx[0]))


@pytest.mark.slow
@pytest.mark.parametrize("activation", [clipped, lopsided])
@policies("binomial")
def test_second_derivatives_of_custom_rules(remat, activation):
    """These rules make the matrix of second derivatives asymmetric."""

    def build(scan):
        gradient = jax.grad(functools.partial(rnn, scan, activation=activation))
        return lambda *args: (
            jax.grad(square_norm(gradient), ALL)(*args),
            jax.jvp(gradient, args, args),
        )

    check(build, remat, *arguments(4))


@policies("binomial")
def test_custom_rule_that_closes_over_a_tracer(remat):
    def power(a, b):
        scale = jax.custom_jvp(lambda x: x * b)
        scale.defjvp(lambda x, dx: (x[0] * b, 2 * b * dx[0]))
        return jx.fold(lambda c: scale(c * a), jx.Axis("t", 3), remat=remat)(1.0)

    assert jax.jit(jax.grad(power))(1.0, 1.0) == 2 + 4 + 8


@policies("binomial")
def test_loop_inside_a_custom_rule(remat):
    square = lambda c: (c[0] ** 2, 2 * c[0] * c[1])
    power = jax.custom_jvp(lambda x: x**8)
    power.defjvp(lambda x, dx: jx.fold(square, jx.Axis("t", 3), remat=remat)((x[0], dx[0])))
    assert jax.jit(jax.value_and_grad(power))(2.0) == (256, 1024)


@policies("binomial")
def test_weak_types_survive_differentiation(remat):
    powers = lambda a: jx.scan(lambda c: (c * a, c), jx.Axis("t", 3), remat=remat)(1.0)[1]
    narrow = lambda a: jax.vjp(powers, a)[0] * jnp.ones(3, jnp.bfloat16)
    assert jax.eval_shape(narrow, 2.0).dtype == jnp.bfloat16


@policies("binomial")
def test_linear_transpose(remat):
    def build(scan):
        def transposed(w, init, xs):
            linear = lambda init, xs: scan(lambda c, x: (c @ w + x, c), init, xs)
            return jax.linear_transpose(linear, init, xs)((init, xs))

        return transposed

    check(build, remat, *arguments())


@policies("binomial", "budget")
def test_forward_mode_needs_no_reverse_mode(remat):
    halve = lambda x: jax.lax.while_loop(lambda x: abs(x).max() > 0.2, lambda x: x / 2, x)
    build = lambda scan: TRANSFORMS["jvp"](functools.partial(rnn, scan, activation=halve))
    check(build, remat, *arguments())
    with pytest.raises(ValueError, match="while_loop"):
        jax.eval_shape(
            jax.grad(functools.partial(rnn, ours(remat), activation=halve)), *arguments()
        )


@policies("binomial")
def test_collective_over_a_vmapped_axis(remat):
    def build(scan):
        mix = lambda x: jnp.tanh(x - 0.5 * jax.lax.pmean(x, "b"))
        loss = functools.partial(rnn, scan, activation=mix)
        each = jax.vmap(jax.grad(loss), (None, 0, 1), axis_name="b")
        return jax.value_and_grad(square_norm(each))

    check(build, remat, *arguments(4, batch=(2,)))


@pytest.mark.slow
@policies("binomial", "budget")
def test_kernel_in_the_body(remat):
    @jx.kernel(out_shape=lambda x: x, grid=3)
    def tanh(x, out):
        out[jx.program_id(0)] = jnp.tanh(x[jx.program_id(0)])

    loss = functools.partial(rnn, ours(remat), activation=tanh)
    for transform in ("grad", "grad of grad"):
        assert_close(jax.jit(TRANSFORMS[transform](loss))(*arguments()), reference(transform))


@pytest.mark.sampled
@policies("binomial", "nested offload", "budget")
def test_shard_map(remat):
    mesh = jax.make_mesh((4,), ("d",), (AxisType.Auto,))

    def build(scan):
        def local(w, init, xs):
            mix = lambda x: jnp.tanh(x + jax.lax.pmean(x, "d"))
            return jax.lax.psum(rnn(scan, w, init, xs, mix), "d")

        specs = jax.P(), jax.P("d"), jax.P(None, "d")
        return jax.grad(jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=jax.P()), ALL)

    check(build, remat, *arguments(batch=(8,)))


@pytest.mark.sampled
@policies("binomial", "nested offload", "budget")
def test_explicit_sharding(remat):
    gradient = lambda scan: jax.jit(jax.grad(functools.partial(rnn, scan), ALL))
    args = arguments(batch=(8,))
    expected = gradient(lax_scan)(*args)
    with jax.set_mesh(jax.make_mesh((4,), ("d",), (AxisType.Explicit,))):
        found = gradient(ours(remat))(
            *jax.device_put(args, (jax.P(), jax.P("d"), jax.P(None, "d")))
        )
    assert jax.typeof(found[2]).sharding.spec == jax.P(None, "d", None)
    assert_close(found, expected)


@policies("carries", "binomial")
def test_refs_made_inside_the_body(remat):
    def through_a_ref(x):
        ref = jax.new_ref(x)
        ref[0] = ref[1] * ref[2]
        return jnp.tanh(ref[...])

    build = lambda scan: jax.grad(functools.partial(rnn, scan, activation=through_a_ref), ALL)
    check(build, remat, *arguments())


def count_into(counter, remat, a):
    def step(c):
        counter[...] += 1
        return c * a * counter[...]

    return jx.fold(step, jx.Axis("t", 6), remat=remat)(1.0)


@policies("none", "carries", "offload", "nested", "binomial", "budget")
def test_outside_ref_is_updated_once(remat):
    counter = jax.new_ref(0.0)
    assert jax.grad(functools.partial(count_into, counter, remat))(1.0) == 6 * 720
    assert counter[...] == 6


@policies("carries", "binomial")
def test_the_result_of_a_side_effect_refuses_reruns(remat):
    draw = lambda: io_callback(lambda: np.float32(2), jax.ShapeDtypeStruct((), jnp.float32))
    power = lambda a: jx.fold(lambda c: c * a * draw(), jx.Axis("t", 3), remat=remat)(1.0)
    assert power(1.0) == 8
    with pytest.raises(NotImplementedError, match="side effect"):
        jax.eval_shape(jax.grad(power), 1.0)


@policies("binomial offload", "budget")
def test_strict_modes(remat):
    with (
        jax.enable_x64(True),
        jax.enable_checks(True),
        jax.checking_leaks(),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
    ):
        found = jax.jit(jax.value_and_grad(functools.partial(rnn, ours(remat)), ALL))(*arguments())
    assert_close(found, reference("grad"))


@policies(*POLICIES)
def test_lowers_for_accelerators_with_no_callback(remat):
    traced = jax.jit(jax.grad(functools.partial(rnn, ours(remat)), ALL)).trace(*arguments())
    for platform in ("cuda", "rocm", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert "stablehlo.while" in text and "callback" not in text
