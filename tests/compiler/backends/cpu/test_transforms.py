"""Fourier transforms against NumPy's: in a lone program, as lanes, and in fused loops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings, strategies as st
from jax import lax

import jaxext as jx
from jaxext._compiler.costs import rates
from tests.compiler.backends.test_linalg import as_kernel
from tests.fusion.helpers import assert_same, check, normal

KINDS = "fft", "ifft", "rfft", "irfft"


def assert_transforms(kind, shape, rank, dtype, programs):
    """The last `rank` axes of `shape` are transformed."""
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, programs, *shape)).astype(dtype)
    z, axes = x if kind == "rfft" else x + 1j * y, range(-rank, 0)

    def transform(library, z):
        return getattr(library, f"{kind}n")(z, shape[-rank:], tuple(axes))

    with jax.enable_x64(dtype == np.float64):
        (found,) = as_kernel(lambda z: transform(jnp.fft, z))(z)
    expected = transform(np.fft, z.astype(np.result_type(z, float)))
    assert found.real.dtype == dtype
    np.testing.assert_allclose(found, expected, 0, 12 * np.finfo(dtype).eps * abs(expected).max())


@pytest.mark.sampled
@pytest.mark.parametrize("length", [12, 26, 77, 128, 131, 262, 360, 1024, 2310, 2**19])
@pytest.mark.parametrize("kind", KINDS)
def test_each_butterfly_and_large_primes(kind, length):
    assert_transforms(kind, (length,), 1, np.float32, 1)


@settings(max_examples=12)
@given(
    st.sampled_from(KINDS),
    st.lists(st.sampled_from([2, 3, 9, 16, 20, 33, 48, 67]), min_size=1, max_size=3),
    st.integers(1, 3),
    st.sampled_from([np.float32, np.float64]),
    st.sampled_from([1, 19]),
)
@example("fft", [1100, 20], 2, np.float64, 1)
def test_any_shape(kind, shape, rank, dtype, programs):
    assert_transforms(kind, tuple(shape), min(rank, len(shape)), dtype, programs)


def flow(u, damping):
    step = lambda _, u: jnp.fft.irfftn(damping * jnp.fft.rfftn(u - 0.1 * u**3))
    return lax.fori_loop(0, 3, step, u)


@pytest.mark.sampled
@pytest.mark.parametrize("backend", ["cpu", "xla", "debug"])
@pytest.mark.parametrize("shape", [(96,), (24, 40)])
def test_a_fused_loop_and_its_gradient(shape, backend):
    us, damping = normal(11, *shape) / 2, jnp.cos(normal(*shape[:-1], shape[-1] // 2 + 1))
    flows = jax.vmap(flow, (0, None))
    loss = lambda us, damping: jnp.sin(flows(us, damping)).sum()
    with jx.use_backend(backend):
        assert_same(jx.fuse(flows)(us, damping), flows(us, damping))
        assert_same(*(jax.grad(f, (0, 1))(us, damping) for f in (jx.fuse(loss), loss)))


def test_threads_share_the_transforms_of_a_large_step(change_host):
    change_host(cores=3)
    check(flow, normal(200, 256) / 2, jnp.cos(normal(200, 129)), programs=1)


def test_straight_code_never_stores_its_spectra(monkeypatch):
    monkeypatch.setattr(rates, "MARGIN", 0)
    convolve = lambda x, y: jnp.fft.irfft(jnp.fft.rfft(x, 400) * jnp.fft.rfft(y, 400))[:, :200]
    assert len(check(convolve, normal(70, 200), normal(70, 200) / 9, programs=70).kernels) == 1


def test_a_reshaped_product_outlives_the_tiles_after_it():
    def f(a):
        def step(_, carry):
            old, total = carry
            new = (jnp.tanh(old.reshape(32, 32)) @ a).reshape(16, 64)
            return new, total + (jnp.sin(old).reshape(32, 32) @ a).reshape(16, 64) * new + old

        first = (a @ a).reshape(8, 128).reshape(16, 64)
        return *lax.fori_loop(0, 3, step, (first, (a.T @ a).reshape(16, 64))), first

    a = normal(1, 32, 32) / 6
    assert_same(as_kernel(f)(a), list(jax.vmap(f)(a)))
