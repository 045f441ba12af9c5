"""One short check of each thing that native code asks of the system and of the processor.

`.ci/run` also runs these on Windows under Wine, and on ARM under qemu.
"""

import gc

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import jaxext as jx
from jaxext._compiler.backends.cpu.codegen import linkage, module
from jaxext._compiler.backends.cpu.native import jit
from jaxext._compiler.backends.cpu.passes import outline


def native(fn, *args):
    lowered = jax.jit(fn).lower(*args)
    assert "jaxext_kernel" in lowered.as_text()
    return lowered.compile()(*args)


def test_threads_add_into_one_array(change_host):
    change_host(cores=4)
    ids = np.random.default_rng(0).integers(0, 50, 2**18, np.int32)
    assert_array_equal(native(lambda ids: jx.ops.histogram(ids, 50), ids), np.bincount(ids))


def test_the_maths_library_strides_masks_and_printing(capsys):
    @jx.kernel(out_shape=lambda x, ids: x[::3], backend="cpu")
    def mixed(x, ids, out):
        jx.debug_print("x is {}", x[1] / 2**19)
        picked = jx.load(x, ids[...], mask=ids[...] < 90)
        out[...] = jnp.sin(x[::3]) + jnp.fmod(x[1::3], 0.3) + picked

    x, ids = np.arange(90, dtype=np.float32) * 2**20, np.arange(30, dtype=np.int32) * 10**7
    expected = np.sin(x[::3].astype(float)) + np.fmod(x[1::3], np.float32(0.3))
    assert_allclose(jax.block_until_ready(native(mixed, x, ids)), expected, 0, 1e-6)
    assert capsys.readouterr().out == "x is 2.0\n"


def test_a_frame_of_several_pages():
    @jx.kernel(out_shape=lambda x: x[0], backend="cpu")
    def total(x, out):
        rows = lax.fori_loop(0, 3, lambda i, rows: [x[i] + y for y in rows], [*x[...]])
        out[...] = sum(y[::-1] for y in rows)

    x = np.arange(40 * 64, dtype=np.float32).reshape(40, 64)
    assert_array_equal(native(total, x), (x + x[:3].sum(0)).sum(0)[::-1])


def test_modules_that_call_each_other(monkeypatch, change_host):
    def relax(x, out):
        y = x[...]
        for k in range(3):
            y = jnp.tanh(y @ y.T / (300 + k)) + jnp.cumsum(y[0]) / 99
        out[...] = y

    change_host(cores=2)
    monkeypatch.setattr(module, "_MOST_LINES", 0)
    monkeypatch.setattr(linkage, "_PART_LINES", 0)
    monkeypatch.setattr(outline, "_GRAINS", [(3, 12)])
    x = np.random.default_rng(0).normal(size=(200, 200)).astype(np.float32)
    kernels = [jx.kernel(relax, out_shape=x, backend=name) for name in ("cpu", "xla")]
    assert kernels[0].source(x).count("declare void @team.fork") > 1
    assert_allclose(native(kernels[0], x), kernels[1](x), 0, 1e-4)


def test_fused_code_with_lapack_and_a_gradient():
    def loss(a):
        step = lambda x, _: (jnp.tanh(x + jnp.linalg.eigvalsh(jnp.outer(x, x) + a)), None)
        return jax.vmap(lambda x: lax.scan(step, x, length=4)[0])(a).sum()

    a = np.diag(np.float32([0.1, 0.5, 0.9, 1.4]))
    assert_allclose(native(jax.grad(jx.fuse(loss)), a), jax.jit(jax.grad(loss))(a), 1e-3, 1e-4)


def test_the_disk_cache_and_freeing(tmp_path, monkeypatch):
    def triple(x, out):
        out[...] = 3 * x[...] + 41

    def run():
        x = np.arange(5, dtype=np.int32)
        assert_array_equal(native(jx.kernel(triple, out_shape=x), x), 3 * x + 41)
        linked = set(jit._linked)
        jax.clear_caches()
        gc.collect()
        assert linked - set(jit._linked)

    monkeypatch.setattr("jaxext._compiler.backends.cpu.cache.files.folder", lambda: tmp_path)
    run()
    jit._built.clear()
    monkeypatch.delattr(jit, "compile_module")
    run()
