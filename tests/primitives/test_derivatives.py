import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from numpy.testing import assert_array_equal

import jaxext as jx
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


X = np.array([1, 2, 3, 4], np.float32)


def after(body, array):
    ref = jax.new_ref(array)
    body(ref)
    return ref[...]


def test_only_the_last_store_gets_the_gradient():
    total = lambda x: after(lambda r: jx.store(r, jnp.array([0, 0, 1, 1]), x), 0 * X).sum()
    assert_array_equal(jax.jit(jax.grad(total))(X), [0, 1, 0, 1])


def test_a_tie_shares_the_gradient():
    top = lambda x: after(lambda r: jx.atomic_max(r, jnp.zeros(3, int), x), jnp.zeros(1)).sum()
    assert_array_equal(jax.jit(jax.grad(top))(jnp.array([5.0, 5, 1])), [0.5, 0.5, 0])


def test_old_values_have_gradients():
    olds = lambda x: jx.atomic_add(jax.new_ref(jnp.zeros(1)), jnp.zeros(3, int), x).sum()
    assert_array_equal(jax.jit(jax.grad(olds))(X[:3]), [2, 1, 0])


@pytest.mark.parametrize(
    "op, idx", [(jx.swap, [1, 1]), (jx.atomic_add, np.s_[:2]), (jx.atomic_max, [1, 1])]
)
def test_a_masked_lane_passes_no_nan(op, idx):
    mask, poisoned = np.array([True, False]), np.array([1, np.nan], np.float32)

    def both(x, values):
        ref = jax.new_ref(x)
        loaded = jx.load(ref, idx, mask=mask)
        return loaded, op(ref, idx, values, mask=mask), ref[...]

    @jax.jit
    def derivatives():
        pulled = jax.vjp(both, X, poisoned)[1]((poisoned, poisoned, X))
        return pulled, jax.jvp(both, (X, poisoned), (X, poisoned))

    assert all(np.isfinite(x).all() for x in jax.tree.leaves(derivatives()))


@pytest.mark.parametrize("cmp, wanted", [(2.0, ([1, 10, 1, 1], 1)), (5.0, ([1, 11, 1, 1], 0))])
def test_gradient_of_compare_and_swap_through_a_view(cmp, wanted):
    def total(x, value):
        ref = jax.new_ref(x)
        return 10 * jx.atomic_cas(ref.at[1], cmp, value) + ref[...].sum()

    x_ct, value_ct = jax.jit(jax.grad(total, (0, 1)))(X, 7.0)
    assert (x_ct.tolist(), value_ct) == wanted


def test_per_example_gradients_and_jacobians():
    pick = lambda x, i: jx.load(jax.new_ref(x), i) ** 2
    assert_array_equal(
        jax.jit(jax.vmap(jax.grad(pick), (None, 0)))(X, jnp.arange(4)), np.diag(2 * X)
    )
    assert_array_equal(jax.jit(jax.jacrev(pick))(X, jnp.arange(4)), np.diag(2 * X))
