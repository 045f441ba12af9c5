"""LLVM runs in a process of its own, and its crashes leave the user's program running."""

import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import jaxext as jx
from jaxext._compiler.backends.cpu.cache import files
from jaxext._compiler.backends.cpu.native import jit, worker
from jaxext._compiler.machine import host

MODULE = "define ptr @handler(ptr %x) {\n  ret ptr %x\n}\n"
#: No CPU has this instruction, and LLVM aborts when it finds that out.
FATAL = """
declare void @llvm.amdgcn.s.barrier()
define void @fatal() {
  call void @llvm.amdgcn.s.barrier()
  ret void
}
"""


def compiled(text=MODULE):
    return worker.compile_module(text, host())


@pytest.fixture
def crashing(monkeypatch):
    jit.start()
    build = jit.build
    monkeypatch.setattr(jit, "build", lambda text: build(text + FATAL))
    monkeypatch.setenv("JAXEXT_VERIFY_IR", "0")


def test_a_kernel_that_crashes_llvm_runs_on_xla(crashing, monkeypatch):
    def double(x, out):
        out[...] = 2 * x[...]

    x = jnp.arange(7.0)
    monkeypatch.setattr("jaxext._compiler.backends._warned", set())
    with pytest.warns(UserWarning, match="LLVM crashed"):
        assert_array_equal(jx.kernel(double, out_shape=x)(x), 2 * x)
    with pytest.raises(NotImplementedError, match="LLVM crashed"):
        jx.kernel(double, out_shape=x, backend="cpu")(x)


def test_xla_runs_fused_code_that_crashes_llvm_and_no_cache_hides_that(
    crashing, caplog, monkeypatch, tmp_path
):
    def swing(x):
        return lax.scan(lambda x, _: (jnp.sin(x) + jnp.tanh(x), None), x, length=500)[0]

    x = jnp.linspace(0, 1, 512)
    monkeypatch.setattr(files, "folder", lambda: tmp_path)
    for _ in range(2):
        jax.clear_caches()
        caplog.clear()
        assert_allclose(jx.fuse(swing)(x), swing(x), rtol=1e-6)
        assert "LLVM crashed" in caplog.text


def test_shuffles_that_llvm_22_cannot_select_for_avx512(monkeypatch):
    monkeypatch.setenv("JAXEXT_VERIFY_IR", "0")
    x = np.random.default_rng(0).integers(0, 9, (3, 40_000)).astype(np.float32)
    totals = jx.fuse(lambda x: lax.associative_scan(jnp.add, x, axis=-1))(x)
    assert_array_equal(totals, x.cumsum(-1))


def test_a_worker_that_has_ended_is_replaced():
    expected = compiled()
    with pytest.raises(NotImplementedError, match="LLVM crashed"):
        compiled(MODULE + FATAL)
    assert compiled() == expected
    worker._pool.workers[0].process.kill()
    worker._pool.workers[0].process.wait()
    assert compiled() == expected


def test_an_error_of_llvm_reaches_the_caller():
    with pytest.raises(RuntimeError, match="parsing"):
        compiled("no module")


def test_an_interrupted_request_does_not_answer_the_next():
    expected = compiled()
    interrupted = mock.patch.object(worker.pickle, "load", side_effect=KeyboardInterrupt)
    with interrupted, pytest.raises(KeyboardInterrupt):
        worker._pool.workers[0].ask(MODULE, None)
    assert compiled() == expected


@pytest.mark.parametrize(
    ("where", "name", "value"),
    [
        (sys, "executable", None),
        (sys, "executable", "/missing/python"),
        (sys, "executable", "/opt/application"),
        (sys, "frozen", True),
        (worker, "_START", "raise ImportError"),
    ],
)
def test_without_a_worker_llvm_runs_here(monkeypatch, where, name, value):
    expected = compiled()
    monkeypatch.setattr(worker, "_pool", worker._Pool())
    monkeypatch.setattr(where, name, value, raising=False)
    assert compiled() == expected
    assert worker._pool.workers[0].process is None


@pytest.mark.skipif(sys.platform != "linux", reason="It forks, and reads /proc.")
def test_a_forked_child_has_a_worker_of_its_own_and_none_outlives_its_parent():
    script = f"""
import os
from jaxext._compiler.backends.cpu.native import worker
from jaxext._compiler.machine import host
first = worker.compile_module({MODULE!r}, host())
if child := os.fork():
    os.waitpid(child, 0)
assert worker.compile_module({MODULE!r}, host()) == first
print(worker._pool.workers[0].process.pid)
"""
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    pids = set(re.findall(r"\d+", ran.stdout))
    assert len(pids) == 2
    assert not any(Path("/proc", pid).exists() for pid in pids)


def test_more_workers_start_for_large_modules_and_end_after_them(monkeypatch, change_host):
    change_host(cores=3)
    monkeypatch.setattr(worker, "_pool", pool := worker._Pool())
    with pool.worker(True) as first, pool.worker(True) as second:
        assert first is not second and second.is_ready()
        process = second.process
        first.start()
    assert len(pool.workers) == 1
    assert (process.poll() is None) == (pool.workers == [second])
    pool.stop()
