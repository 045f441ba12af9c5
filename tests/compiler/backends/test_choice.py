"""Which back end runs, and what happens when it cannot."""

import copy
import os
import pickle
import re
import subprocess
import sys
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
from tests.kernels.helpers import f32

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


def test_no_cache_hides_a_change(marked, monkeypatch):
    kernel = jx.kernel(double, out_shape=X)
    in_scan = lambda x: jax.lax.scan(step, x, length=1)[0]
    step = lambda x, _: (kernel(x), None)
    for f in (kernel, jax.jit(kernel), jax.jit(jax.jit(in_scan)), jax.checkpoint(kernel)):
        assert [marked(f), marked(f)] == ["cpu", "cpu"]
        with jx.use_backend("xla"):
            assert marked(f) == "xla"
        assert marked(f) == "cpu"
        monkeypatch.setenv("JAXEXT_BACKEND", "xla")
        assert marked(f) == "xla"
        with jx.use_backend("cpu"):
            assert marked(f) == "cpu"
        monkeypatch.delenv("JAXEXT_BACKEND")
        assert marked(f) == "cpu"
        with mock.patch.dict(os.environ, JAXEXT_BACKEND="xla"):
            assert marked(f) == "xla"
        assert marked(f) == "cpu"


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


def spectrum(x, out):
    out[...] = jnp.fft.fft(x[...]).real


@pytest.fixture
def unwarned(monkeypatch):
    monkeypatch.setattr(backends, "_warned", set())
    jax.clear_caches()


def test_the_automatic_choice_falls_back_with_one_warning(unwarned):
    kernel = jx.kernel(spectrum, out_shape=lambda x: x)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert_allclose(kernel(X), np.fft.fft(X).real, atol=1e-5)
        assert_allclose(kernel(X[:2]), [1, -1])
        assert_allclose(jax.grad(lambda x: kernel(x)[0])(X), np.ones(4))
    line = spectrum.__code__.co_firstlineno + 1
    (message,) = [str(warning.message) for warning in caught]
    assert re.search(f"spectrum.*`fft` at .*test_choice.py:{line}.*runs on `xla`", message)


def test_a_named_back_end_raises():
    with pytest.raises(NotImplementedError, match="`cpu` back end cannot compile `fft`"):
        jx.kernel(spectrum, out_shape=X, backend="cpu")(X)
    with jx.use_backend("cpu"), pytest.raises(NotImplementedError, match="backend='xla'"):
        jx.kernel(spectrum, out_shape=X)(X)


def test_importing_leaves_the_environment_alone():
    code = "import os; a = type(os.environ), os.environ._data; import jaxext; "
    code += "assert a[0] is type(os.environ) and a[1] is os.environ._data"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_copy_of_the_environment_is_plain(monkeypatch):
    kernel = lambda: jx.kernel(lambda out: None, out_shape=f32())
    kernel()()
    monkeypatch.setattr(os, "putenv", lambda *_: None)
    duplicate = copy.deepcopy(os.environ)
    duplicate["JAXEXT_BACKEND"] = "no such"
    assert kernel()() == 0 and type(duplicate) is os._Environ
    assert b"_Variables" not in pickle.dumps(os.environ._data)
