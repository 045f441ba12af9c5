"""Which back end runs, and what happens when it cannot."""

import os
import re
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxext as jx
from jaxext._compiler import backends
from jaxext._compiler.backends import cpu, debug, xla

X = np.arange(4.0, dtype=np.float32)


def double(x, out):
    out[...] = 2 * x[...]


@pytest.fixture
def marked(monkeypatch):
    """Each back end adds its own number to the results, so that a result shows which one ran."""
    for module, mark in ((cpu, 10), (xla, 20), (debug, 30)):
        run = lambda *args, run=module.run, mark=mark: [x + mark for x in run(*args)]
        monkeypatch.setattr(module, "run", run)
    monkeypatch.delenv("JAXEXT_BACKEND", raising=False)
    jax.clear_caches()
    yield lambda f: {10: "cpu", 20: "xla", 30: "debug"}[int(f(0 * X)[0])]
    jax.clear_caches()


def callers(kernel):
    step = lambda x, _: (kernel(x), None)
    in_scan = lambda x: jax.lax.scan(step, x, length=1)[0]
    return kernel, jax.jit(kernel), jax.jit(jax.jit(in_scan)), jax.checkpoint(kernel)


def test_no_cache_hides_use_backend(marked):
    for f in callers(jx.kernel(double, out_shape=X)):
        assert [marked(f), marked(f)] == ["cpu", "cpu"]
        with jx.use_backend("xla"):
            assert marked(f) == "xla"
        assert marked(f) == "cpu"


def test_no_cache_hides_a_value_of_the_variable_that_has_been_read(marked, monkeypatch):
    kernel = jx.kernel(double, out_shape=X)
    traced = callers(kernel)
    for value, expected in [("", "cpu"), ("xla", "xla"), ("", "cpu")]:
        monkeypatch.setenv("JAXEXT_BACKEND", value)
        assert [marked(f) for f in traced] == [expected] * 4


def test_a_trace_in_which_the_variable_changes_is_not_reused(marked, monkeypatch):
    kernel = jx.kernel(double, out_shape=X)
    outer = jax.jit(lambda x: kernel(x))
    assert marked(kernel) == "cpu"
    with mock.patch.dict(os.environ, JAXEXT_BACKEND="xla"):
        assert marked(outer) == "xla"
    assert [marked(kernel), marked(outer)] == ["cpu", "cpu"]


def test_a_fused_function_reads_the_variable_at_each_call(monkeypatch):
    fused = jx.fuse(jnp.sin)
    fused(X)
    monkeypatch.setenv("JAXEXT_BACKEND", "fast")
    with pytest.raises(ValueError, match="JAXEXT_BACKEND is 'fast'"):
        fused(X)


def test_the_order_of_the_settings(marked, monkeypatch):
    free, named = (jax.jit(jx.kernel(double, out_shape=X, backend=b)) for b in (None, "cpu"))
    monkeypatch.setenv("JAXEXT_BACKEND", "xla")
    with jx.use_backend("debug"):
        assert [marked(free), marked(named)] == ["debug", "cpu"]
        with jx.use_backend(None):
            assert marked(free) == "xla"


def test_a_derivative_uses_its_kernels_back_end(marked):
    with jx.use_backend("xla"):
        _, pull = jax.vjp(jx.kernel(double, out_shape=X), X)
    assert marked(lambda ct: pull(ct)[0]) == "xla"


def test_bad_names(monkeypatch):
    with pytest.raises(ValueError, match="`backend` is 'cuda'. Use one of 'cpu'"):
        jx.use_backend("cuda")
    monkeypatch.setenv("JAXEXT_BACKEND", "fast")
    with pytest.raises(ValueError, match="JAXEXT_BACKEND is 'fast'"):
        jx.kernel(double, out_shape=X)(X)


def test_the_platform_that_is_lowered_for_decides():
    lower = lambda backend: (
        jax.jit(jx.kernel(double, out_shape=X, backend=backend))
        .trace(X)
        .lower(lowering_platforms=("tpu",))
    )
    assert "custom_call" not in lower(None).as_text()
    with pytest.raises(ValueError, match="`cpu` back end.*accelerator"):
        lower("cpu")


def rapidity(x, out):
    out[...] = jnp.arcsin(1j * x[...]).imag


@pytest.fixture
def unwarned(monkeypatch):
    monkeypatch.setattr(backends, "_warned", set())
    jax.clear_caches()


def test_the_automatic_choice_falls_back_with_one_warning(unwarned):
    kernel = jx.kernel(rapidity, out_shape=lambda x: x)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert_allclose(kernel(X), np.arcsinh(X), atol=1e-5)
        assert_allclose(kernel(X[:2]), np.arcsinh(X[:2]), atol=1e-5)
        assert_allclose(jax.grad(lambda x: kernel(x).sum())(X), (1 + X**2) ** -0.5, atol=1e-5)
    line = rapidity.__code__.co_firstlineno + 1
    (message,) = [str(warning.message) for warning in caught]
    assert re.search(f"rapidity.*`asin` .*at .*test_choice.py:{line}.*runs on `xla`", message)


def test_a_named_back_end_raises():
    with pytest.raises(NotImplementedError, match="`cpu` back end cannot compile `asin`"):
        jx.kernel(rapidity, out_shape=X, backend="cpu")(X)
    with jx.use_backend("cpu"), pytest.raises(NotImplementedError, match="backend='xla'"):
        jx.kernel(rapidity, out_shape=X)(X)


def test_the_environment_is_left_alone():
    jx.kernel(double, out_shape=X)(X)
    assert type(os.environ) is os._Environ and type(os.environ._data) is dict
