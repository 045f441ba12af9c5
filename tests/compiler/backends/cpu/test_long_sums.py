"""Long sums in f32 against NumPy's in f64. Equal terms are the worst, as all round the same way."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, strategies as st

import jaxext as jx
from tests.kernels.helpers import as_kernel

tenths = lambda *shape: np.full(shape, 0.1, np.float32)


@pytest.fixture(params=[1, 2, 16])
def cores(request, change_host):
    change_host(cores=request.param)
    jax.clear_caches()
    yield
    jax.clear_caches()


def in_a_kernel(fn, *args):
    return as_kernel(fn, "cpu")(*args)


@pytest.mark.parametrize(
    "shape, axis",
    [
        ((2**21 + 77,), None),
        ((2**18, 3), None),
        ((3, 200_003), 1),
        ((50_001, 37), 0),
        ((40, 41, 42, 19), (0, 1, 2)),
        ((300, 2, 5_001), (0, 2)),
    ],
)
def test_sums(shape, axis):
    x = tenths(*shape)
    np.testing.assert_allclose(in_a_kernel(lambda x: x.sum(axis), x), x.sum(axis, float), 3e-6)


@given(
    st.lists(st.sampled_from([1, 2, 9, 63, 64, 65, 130]), min_size=1, max_size=2),
    st.sampled_from([1, 5, 64, 65, 2048, 2049, 4203]),
    st.sets(st.integers(0, 2), min_size=1),
)
@example([], 4097 * 64, {0})
def test_each_term_is_taken_once(outer, length, axes):
    shape = (*(n if len(outer) == 1 or length < 100 else n % 11 for n in outer), length)
    axis = tuple({a % len(shape) for a in axes})
    x = np.random.default_rng(0).integers(1, 9, shape).astype(np.float32)
    np.testing.assert_array_equal(in_a_kernel(lambda x: x.sum(axis), x), x.sum(axis, float))


def test_a_deep_product():
    rng = np.random.default_rng(0)
    a, b = (rng.integers(1, 5, shape).astype(np.float32) for shape in [(7, 2500), (2500, 21)])
    np.testing.assert_array_equal(in_a_kernel(jnp.dot, a, b), a @ b)
    a, b = tenths(7, 100_003), tenths(100_003, 21)
    np.testing.assert_allclose(in_a_kernel(jnp.dot, a, b), a.astype(float) @ b, 2e-5)


@pytest.mark.parametrize("reverse", [False, True])
def test_cumsum(reverse):
    x, turn = tenths(2, 200_003), slice(None, None, -1 if reverse else 1)
    x[1, 100_000] = np.inf
    found = in_a_kernel(lambda x: jax.lax.cumsum(x, 1, reverse), x)
    np.testing.assert_allclose(found, x[:, turn].cumsum(1, float)[:, turn], 2e-5)


def test_the_gradient_of_a_loss_over_many_classes():
    logits = np.random.default_rng(0).normal(-100, 3, (4, 200_003)).astype(np.float32)
    logits[:, 5] = -78
    expected = np.exp(logits.astype(float))
    expected /= expected.sum(1, keepdims=True)
    expected[:, 7] -= 1
    with jx.use_backend("cpu"):
        found = jax.grad(lambda x: jx.ops.cross_entropy(x, np.full(4, 7)).sum())(logits)
    np.testing.assert_allclose(found, expected, 0, 3e-6)


@pytest.mark.sampled
@pytest.mark.parametrize("shape", [(2**22 + 5,), (2**17 + 5, 32)])
def test_sums_over_the_programs_of_fused_code(cores, shape):
    @jx.fuse(backend="cpu")
    def total(w, x):
        return jax.lax.fori_loop(0, 4, lambda i, y: w * y + 0.5, x).sum()

    w, x = tenths(*shape[1:]), tenths(*shape)
    assert jx.explain(jax.value_and_grad(total), w, x).kernels
    value, gradient = jax.jit(jax.value_and_grad(total))(w, x)
    each = np.polynomial.Polynomial([0.5, 0.5, 0.5, 0.5, 0.1])
    np.testing.assert_allclose(value, x.size * each(0.1), 2e-5)
    np.testing.assert_allclose(gradient, len(x) * each.deriv()(0.1), 2e-5)
