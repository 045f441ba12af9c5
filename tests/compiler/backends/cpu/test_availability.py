"""What runs where `cpu` cannot, and on the jaxlibs to come."""

import os
import pathlib
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import llvmlite.binding as llvm
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxext as jx
from jaxext._compiler import backends
from jaxext._compiler.backends.cpu.native import availability, jit, runtime
from jaxext._compiler.machine import host
from tests.fusion.helpers import assert_same, normal, swings, text_of, total

X = np.arange(4.0, dtype=np.float32)
HEADER = "xla/ffi/api/c_api.h"


def double(x, out):
    out[...] = 2 * x[...]


def with_version(major, minor):
    def edit(header):
        header = re.sub(r"(#define XLA_FFI_API_MAJOR) \d+", rf"\1 {major}", header)
        return re.sub(r"(#define XLA_FFI_API_MINOR) \d+", rf"\1 {minor}", header)

    return edit


def forget():
    for cached in runtime.api_version, availability._llvm_obstacle, availability._refusal:
        cached.cache_clear()
    jax.clear_caches()


@pytest.fixture
def edit_header(monkeypatch, tmp_path):
    """It makes jaxext look at the system again, before the test and after it."""

    def install(edit):
        if header := edit((pathlib.Path(jax.ffi.include_dir()) / HEADER).read_text()):
            (tmp_path / HEADER).parent.mkdir(parents=True)
            (tmp_path / HEADER).write_text(header)
        monkeypatch.setattr(jax.ffi, "include_dir", lambda: str(tmp_path))
        runtime.api_version.cache_clear()

    jit.start()  # For the FFI that is really there.
    monkeypatch.setattr(backends, "_warned", set())
    forget()
    yield install
    forget()


def raising(error):
    def fail():
        raise error

    return fail


@pytest.fixture(params=["major", "old", "fields", "no header", "refused", "processor", "memory"])
def reason(request, edit_header, monkeypatch, change_host):
    """A word of the reason why `cpu` cannot run."""
    match request.param:
        case "processor":
            change_host(triple="riscv64-unknown-linux-gnu")
            return "riscv64"
        case "memory":
            monkeypatch.setattr(llvm, "check_jit_execution", raising(OSError("no such memory")))
            return "no such memory"
        case "major":
            edit_header(with_version(1, 0))
        case "old":
            edit_header(with_version(0, 1))
        case "fields":
            edit_header(lambda x: x.replace("_XLA_FFI_API_STRUCT_FIELD(XLA_FFI_Error_Create);", ""))
        case "no header":
            edit_header(lambda _: None)
        case "refused":
            edit_header(with_version(0, 99))
            monkeypatch.setattr(jit, "start", raising(jax.errors.JaxRuntimeError("too old")))
    return "FFI"


@pytest.mark.sampled
def test_xla_runs_what_cpu_cannot(reason):
    kernel = jx.kernel(double, out_shape=lambda x: x)
    with pytest.warns(UserWarning, match=f"{reason}.*runs on `xla`") as caught:
        assert_array_equal(kernel(X), 2 * X)
        assert_array_equal(kernel(X[:2]), 2 * X[:2])
    assert len(caught) == 1
    with pytest.raises(NotImplementedError, match=f"{reason}.*backend='xla'"):
        jx.kernel(double, out_shape=X, backend="cpu")(X)
    assert jx.target_of(X).backend == "xla"
    report = jx.explain(kernel, X)
    assert report.kernels[0].backend == "xla" and reason in report.slow_paths[0].reason

    args = np.float32(2), np.ones((256, 2), np.float32)
    assert "jaxext_kernel" not in text_of(jx.fuse(swings, backend="cpu"), *args)
    report = jx.explain(jx.fuse(swings), *args)
    assert not report.kernels and reason in report.slow_paths[0].reason


def test_fused_code_and_its_gradient_give_xlas_results(edit_header):
    args = jnp.float32(2), normal(256, 2)
    assert "jaxext_kernel" in text_of(jx.fuse(swings), *args)
    edit_header(with_version(1, 0))
    jax.clear_caches()
    found, expected = (jax.value_and_grad(total(f), (0, 1)) for f in (jx.fuse(swings), swings))
    assert_same(jax.jit(found)(*args), jax.jit(expected)(*args))


def test_a_later_minor_version_gets_native_code(edit_header):
    edit_header(lambda x: with_version(0, 7)(x).replace("XLA_FFI_Error_Destroy", "XLA_FFI_Free"))
    kernel = jx.kernel(double, out_shape=X)
    assert jx.target_of().backend == "cpu" and "jaxext_kernel" in text_of(kernel, X)
    assert_array_equal(kernel(X), 2 * X)
    assert "store i32 6, ptr %metadata.Metadata.version.minor" in runtime.launcher(host())


def test_everything_runs_without_llvmlite():
    code = """
import sys
sys.modules["llvmlite"] = None
import jax.experimental.serialize_executable
import jax, numpy as np, jaxext as jx
f = jx.fuse(lambda x: jax.lax.fori_loop(0, 100, lambda _, x: x + 1, x))
x = np.zeros(4096, np.float32)
print(jx.target_of().backend, f(x)[0], jx.ops.histogram(np.array([0, 2, 2]), 3))
print(jx.explain(f, x))
"""
    env = os.environ | {"PYTHONPATH": str(pathlib.Path(jx.__file__).parents[1])}
    result = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert result.stdout.startswith("xla 100.0 [1 0 2]"), result.stderr
    assert "llvmlite does not work" in result.stdout
