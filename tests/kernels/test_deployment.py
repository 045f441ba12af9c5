"""Kernels in other processes, in many threads, and over many calls."""

import gc
import os
import socket
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxext as jx
from jaxext._compiler.ir.nodes import KernelIR

linux = pytest.mark.skipif(sys.platform != "linux", reason="It needs Linux's view of a process.")

#: `tally(x, w)[k]` is the sum of `w * x ** power` over the positions that leave `k` modulo 7.
TALLY = """
import sys
import jax, jax.numpy as jnp, numpy as np
import jaxext as jx

@jx.kernel(out_shape=jax.ShapeDtypeStruct((7,), jnp.float32), grid=lambda x, w, **_: len(x) // 4)
def tally(x, w, out, *, power=2):
    lane = jx.program_id(0) * 4 + jnp.arange(4)
    jx.atomic_add(out, lane % 7, w[...] * x[lane] ** power)

def expected(x, w, power=2):
    return np.bincount(np.arange(len(x)) % 7, w * x**power, 7)
"""


def defined(source, *names):
    """What some source defines, which other processes run too."""
    namespace = dict(globals())
    exec(source, namespace)
    return [namespace[name] for name in names]


tally, expected = defined(TALLY, "tally", "expected")
X = np.arange(16, dtype=np.float32)


def start(code, *args, prelude=TALLY):
    env = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    env |= {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(Path(jx.__file__).parents[1])}
    command = [sys.executable, "-c", prelude + textwrap.dedent(code), *map(str, args)]
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    return subprocess.Popen(command, env=env, **pipes)


def finish(*processes):
    """The last line that each process prints."""
    try:
        outputs = [process.communicate(timeout=600) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(process.returncode for process in processes), outputs
    return [out.splitlines()[-1] for out, _ in outputs]


def test_an_exported_artifact_runs_without_jaxext(tmp_path):
    f = jax.jit(lambda x, w: tally(x, w) @ jnp.arange(7.0))
    f(X, np.float32(3))  # What it lowered to here must not be reused.
    exported = jax.export.export(f, platforms=("cpu", "cuda", "tpu"))(X, np.float32(3))
    (tmp_path / "f.bin").write_bytes(exported.serialize(vjp_order=1))
    code = """
        import pathlib, sys
        sys.modules["jaxext"] = sys.modules["llvmlite"] = None
        import jax, numpy as np

        f = jax.export.deserialize(bytearray(pathlib.Path(sys.argv[1]).read_bytes())).call
        value, (dx, dw) = jax.value_and_grad(f, (0, 1))(np.arange(16, dtype="f"), np.float32(3))
        print(value, dw, *dx)
    """
    (line,) = finish(start(code, tmp_path / "f.bin", prelude=""))
    value = expected(X, 3) @ np.arange(7)
    assert_allclose(np.float32(line.split()), [value, value / 3, *(6 * X * (X % 7))])


def test_export_of_a_kernel_that_names_cpu():
    with jx.use_backend("cpu"):
        exported = jax.export.export(jax.jit(tally))(X, 1.0)
    assert "jaxext_" not in exported.mlir_module()
    assert_array_equal(exported.call(X, 1.0), expected(X, 1))


@pytest.mark.slow
def test_the_persistent_cache_across_processes_and_after_an_edit(tmp_path):
    code = """
        jax.config.update("jax_compilation_cache_dir", sys.argv[1])
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        events, x = [], np.arange(16, dtype="f")
        jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
        for power in map(int, sys.argv[2:]):
            jax.clear_caches()
            step = jax.value_and_grad(lambda x: tally(x, np.float32(1), power=power).sum())
            value, grad = jax.device_get(jax.jit(step)(x))
            assert value == (x**power).sum() and np.array_equal(grad, power * x ** (power - 1))
        print(*(e.split("_")[-1] for e in events if e.endswith(("cache_hits", "cache_misses"))))
    """
    assert finish(start(code, tmp_path, 2)) == ["misses"]
    assert finish(start(code, tmp_path, 3, 2)) == ["misses hits"]


@linux
def test_fuse_works_in_a_process_that_defines_no_kernel():
    code = """
        import jax, jaxext as jx

        step = lambda _, x: jax.numpy.floor(jax.numpy.cos(x) / 4 + x + 1.5)
        count, x = jx.fuse(lambda x: jax.lax.fori_loop(0, 500, step, x)), jax.numpy.zeros(999)
        print("jaxext_" in jax.jit(count).lower(x).as_text(), count(x)[7])
    """
    assert finish(start(code, prelude="")) == ["True 500.0"]


@pytest.mark.slow
def test_two_processes_over_loopback():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    code = """
        import functools
        from jaxlib import _jax

        # Gloo would listen on the address of the host's name.
        gloo = _jax.make_gloo_tcp_collectives
        _jax.make_gloo_tcp_collectives = functools.partial(gloo, hostname="127.0.0.1")
        jax.config.update("jax_num_cpu_devices", 2)
        jax.distributed.initialize(
            sys.argv[1], 2, int(sys.argv[2]),
            coordinator_bind_address=sys.argv[1], cluster_detection_method="deactivate",
        )
        mesh, x = jax.sharding.Mesh(jax.devices(), "a"), np.arange(16, dtype="f")
        sharding = jax.NamedSharding(mesh, jax.P("a"))
        split = jax.make_array_from_callback(x.shape, sharding, x.__getitem__)

        @jax.shard_map(mesh=mesh, in_specs=(jax.P("a"), jax.P()), out_specs=jax.P())
        def total(x, w):
            return jax.lax.psum(tally(x, w).sum(), "a")

        def step(x, w):
            return *jax.value_and_grad(total, 1)(x, w), tally(x, w)[1]

        step = jax.jit(step, out_shardings=jax.NamedSharding(mesh, jax.P()))
        assert "jaxext_" in step.lower(split, 3.0).as_text()
        results = jax.device_get(step(split, 3.0))

        rows = np.sin(np.arange(2**15, dtype="f")).reshape(512, 64)
        shards = jax.make_array_from_callback(rows.shape, sharding, rows.__getitem__)
        gradient = lambda norm: jax.jit(jax.grad(lambda x: (norm(x) ** 3).sum()))
        compiled = gradient(jx.ops.rms_norm).lower(shards).compile()
        assert "jaxext_" in compiled.as_text() and "all-gather" not in compiled.as_text()
        plain = gradient(lambda x: x / jnp.sqrt((x * x).mean(1, keepdims=True) + 1e-5))(rows)
        for shard in compiled(shards).addressable_shards:
            np.testing.assert_allclose(shard.data, plain[shard.index], atol=1e-4)
        jax.distributed.shutdown()
        print(mesh.size, *results)
    """
    for line in finish(*(start(code, address, rank) for rank in range(2))):
        wanted = [4, 3 * X @ X, X @ X, expected(X, 3)[1]]
        assert_array_equal(np.float32(line.split()), wanted)


#: Threads that meet at the first call, and so trace, compile and run at once.
HAMMER = """
def hammer(threads=6):
    from concurrent.futures import ThreadPoolExecutor
    from threading import Barrier

    barrier, x = Barrier(threads), np.arange(2**19, dtype="f") % 3

    def work(k):
        barrier.wait()
        with jx.use_backend("xla" if k == 0 else None):
            for w in np.float32([1, 2, 3] * 3):
                assert np.array_equal(tally(x, w, power=1 + k % 2), expected(x, w, 1 + k % 2))
            grad = jax.grad(lambda x: tally(x, np.float32(k)).sum())(x)
        return np.array_equal(grad, 2 * k * x)

    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(work, range(threads)))
"""
(hammer,) = defined(HAMMER, "hammer")


def test_many_threads():
    assert hammer() == 6


@linux
def test_many_threads_on_one_core():
    """The code is made for four cores, so it asks for helpers that XLA's pool cannot spare."""
    code = """
        from jaxext._compiler import machine

        machine.hardware.usable_cores = lambda: 4
        print(hammer())
    """
    pin = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\n"
    assert finish(start(code, prelude=pin + TALLY + HAMMER)) == ["6"]


def test_use_backend_belongs_to_its_thread():
    entered, checked = threading.Event(), threading.Event()

    def hold():
        with jx.use_backend("xla"):
            entered.set()
            checked.wait(60)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(hold)
        entered.wait(60)
        text = jax.jit(tally).lower(X, 1.0).as_text()
        checked.set()
    assert "jaxext_" in text


def test_accumulation_gives_the_same_bits_on_every_run():
    x = jnp.asarray(np.random.default_rng(0).normal(size=2**19), jnp.float32)
    assert len({np.asarray(tally(x, np.float32(0.1), power=1)).tobytes() for _ in range(20)}) == 1


@pytest.mark.slow
@linux
def test_thousands_of_calls_leak_nothing():
    # In a process of its own: Linux goes on filling the huge pages that earlier tests asked for.
    code = """
        import gc, os, pathlib

        @jx.kernel(out_shape=lambda x: x, grid=64, in_specs=(None,))
        def wave(x, out):
            out[jx.program_id(0)] = jnp.sin(x[jx.program_id(0)])

        x = jnp.ones((64, 1024))

        def footprint_after(count):
            for _ in range(count):
                wave(x).block_until_ready()
            gc.collect()
            pages = int(pathlib.Path("/proc/self/statm").read_text().split()[1])
            held = gc.get_objects(), jax.live_arrays(), os.listdir("/proc/self/task")
            return np.array([pages * os.sysconf("SC_PAGE_SIZE"), *map(len, held)])

        before = footprint_after(200)
        print(*(footprint_after(5000) - before))
    """
    nbytes, objects, arrays, threads = map(int, finish(start(code))[0].split())
    assert nbytes < 16 * 2**20 and objects < 500 and arrays <= 0 and threads <= 0


@pytest.mark.slow
def test_kernels_made_for_each_call_leak_nothing():
    def body(x, out):
        out[...] = jax.nn.relu(x[...])

    def calls(count):
        for _ in range(count):
            jx.kernel(body, out_shape=X)(X)
        gc.collect()
        return sum(type(x) is KernelIR for x in gc.get_objects()), len(gc.get_objects())

    before = calls(5)
    kernels, objects = np.subtract(calls(100), before)
    assert kernels <= 0 and objects < 500
