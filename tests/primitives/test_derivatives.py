import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings

from tests.primitives import model
from tests.primitives.strategies import cases, numbers

EXAMPLES = settings().max_examples
INEXACT = ["float32", "float32", "float32", "complex64"]


def assert_close(found, wanted):
    for x, y in zip(found, wanted, strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-5, atol=1e-4, equal_nan=False)


def setup(case):
    """The operation as a function of the array and the values, and tangents for both."""
    function = lambda array, values: case.pure(array, values, case.mask, case.indices)
    primals = case.array, case.values
    return function, primals, random_like(case, primals)


def random_like(case, xs):
    return tuple(numbers(case.rng, x.shape, x.dtype) for x in xs)


def model_jvp(case, dots):
    return model.tangents(case.op, case.array, case.addresses(), case.values, case.mask, *dots)


def assert_adjoint(case, dots, cotangents, pulled):
    inner = lambda xs, ys: sum(np.sum(np.asarray(x) * y) for x, y in zip(xs, ys, strict=True))
    assert_close([inner(pulled, dots)], [inner(model_jvp(case, dots), cotangents)])


@settings(max_examples=EXAMPLES // 3)
@given(cases(INEXACT))
def test_jvp_and_linearize_match_the_model(case):
    function, primals, dots = setup(case)

    @jax.jit
    def both(primals, dots):
        return jax.jvp(function, primals, dots)[1], jax.linearize(function, *primals)[1](*dots)

    for found in both(primals, dots):
        assert_close(found, model_jvp(case, dots))


@settings(max_examples=EXAMPLES // 3)
@given(cases(INEXACT))
def test_transpose_is_the_adjoint_of_the_model(case):
    function, primals, dots = setup(case)
    cotangents = random_like(case, case.expected())
    pulled = jax.jit(lambda xs, cts: jax.vjp(function, *xs)[1](cts))(primals, cotangents)
    assert_adjoint(case, dots, cotangents, pulled)


@settings(max_examples=EXAMPLES // 6)
@given(cases(INEXACT))
def test_transpose_under_checkpoint(case):
    function, primals, dots = setup(case)
    cotangents = random_like(case, case.expected())
    pull = lambda xs, cts: jax.vjp(jax.checkpoint(function), *xs)[1](cts)
    assert_adjoint(case, dots, cotangents, jax.jit(pull)(primals, cotangents))


@settings(max_examples=EXAMPLES // 6)
@given(cases(INEXACT))
def test_with_refs_updates_the_cotangent_ref_in_place(case):
    _, primals, dots = setup(case)
    cotangents = random_like(case, case.expected())

    @jax.jit
    def pull(array, values, array_ct, out_ct):
        body = lambda ref, values: case.apply(ref, values, case.mask, case.indices)
        refs = jax.new_ref(array_ct), jax.new_ref(jnp.zeros_like(values))
        jax.vjp(body, jax.new_ref(array), values)[1].with_refs(*refs)(out_ct)
        return [ref[...] for ref in refs]

    assert_adjoint(case, dots, cotangents, pull(*primals, *cotangents))


@settings(max_examples=EXAMPLES // 8)
@given(cases(["float32"]))
def test_grad_of_grad_of_a_square(case):
    """The operations are piecewise linear, so the Hessian of half the square is JᵀJ."""
    function, primals, dots = setup(case)
    clean = lambda x: jnp.where(jnp.isnan(x), 0, x)
    loss = lambda xs: sum(jnp.sum(clean(x) ** 2) for x in function(*xs)) / 2
    slope = lambda xs: sum(
        jnp.vdot(g, dot) for g, dot in zip(jax.grad(loss)(xs), dots, strict=False)
    )
    curvature = jax.jit(jax.grad(slope))(primals)
    assert_adjoint(case, random_like(case, primals), model_jvp(case, dots), curvature)
