"""The life of compiled code: in another process, and after its kernel is gone."""

import gc
import os
import pathlib
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import serialize_executable

import jaxext as jx
from jaxext._compiler.backends.cpu.native import jit

X = np.arange(4, dtype=np.float32)
LOAD = """
import pickle, sys
import jax, numpy as np
{imports}
assert not jax._src.xla_bridge._backends
for saved in pickle.loads(sys.stdin.buffer.read()):
    try:
        loaded = serialize_executable.deserialize_and_load(
            *saved, execution_devices=jax.devices()[:1]
        )
        print([loaded(np.arange(4, dtype=np.float32)).tolist() for _ in range(2)])
    except jax.errors.JaxRuntimeError as error:
        print(error)
"""


def scaled(factor, loud=False):
    @jx.kernel(out_shape=lambda x: x, backend="cpu")
    def scale(x, out):
        if loud:
            jx.debug_print('"{}" {}', x[1], x[2].astype(jnp.bfloat16))
        out[...] = x[...] * factor

    return scale


def save(fn):
    return serialize_executable.serialize(jax.jit(fn).lower(X).compile())


def load_elsewhere(imports, *saved):
    env = os.environ | {"PYTHONPATH": str(pathlib.Path(jx.__file__).parents[1])}
    command = [sys.executable, "-c", LOAD.format(imports=imports)]
    result = subprocess.run(command, input=pickle.dumps(saved), env=env, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout.decode().replace(os.linesep, "\n")


def test_an_executable_runs_in_a_new_process(monkeypatch):
    plain, loud = save(lambda x: scaled(2)(scaled(3)(x) + 1)), save(scaled(5, loud=True))
    features = jit._features()
    monkeypatch.setattr(jit, "_features", lambda: [*features, "+an-instruction-of-its-own"])
    richer = save(scaled(6))
    monkeypatch.setattr(jit, "_features", lambda: features[1:])
    poorer = save(scaled(8))
    monkeypatch.setattr(jit, "_interface", lambda: "another processor".ljust(32))
    imports = "from jax.experimental import serialize_executable; import jaxext"
    printed = load_elsewhere(imports, save(scaled(7)), richer, poorer, plain, loud)
    assert printed.count("Compile the function again here") == 2
    assert str([[0.0, 8.0, 16.0, 24.0]] * 2) in printed
    assert str([[2.0, 8.0, 14.0, 20.0]] * 2) in printed
    assert printed.endswith('"1.0" 2.0\n' * 2 + f"{[[0.0, 5.0, 10.0, 15.0]] * 2}\n")


def test_a_process_without_the_handler_is_told_what_to_do():
    printed = load_elsewhere("from jax.experimental import serialize_executable", save(scaled(2)))
    assert "import_jaxext_after_serialize_executable_or_use_jax_export" in printed


def test_an_executable_outlives_its_kernel_and_every_cache():
    compiled = jax.jit(scaled(11)).lower(X).compile()
    pending = jax.jit(scaled(13))(X)
    jax.clear_caches()
    gc.collect()
    assert compiled(X).tolist() == [0, 11, 22, 33] and pending.tolist() == [0, 13, 26, 39]


def drop_executables():
    jax.clear_caches()
    gc.collect()


def test_code_goes_with_its_last_executable():
    drop_executables()
    before, kernel = set(jit._linked), scaled(17)
    first, second = (jax.jit(lambda x, k=k: kernel(x) + k).lower(X).compile() for k in (1, 2))
    (key,) = set(jit._linked) - before
    del first
    drop_executables()
    assert key in jit._linked and second(X).tolist() == [2, 19, 36, 53]
    del second
    drop_executables()
    assert key not in jit._linked
    assert kernel(X).tolist() == [0, 17, 34, 51]


def test_a_call_in_flight_keeps_its_code():
    @jx.kernel(out_shape=lambda x: x, backend="cpu")
    def slow(x, out):
        out[...] = jax.lax.fori_loop(0, 10**8, lambda _, y: 0.5 * y + 1, x[...])

    pending = jax.jit(lambda x: slow(slow(x)))(np.zeros(2**4, np.float32))
    drop_executables()
    assert scaled(19)(X).tolist() == [0, 19, 38, 57] and pending.tolist() == [2] * 2**4


def footprint_after(factors):
    for factor in factors:
        jax.jit(scaled(factor)).lower(X).compile()
    drop_executables()
    pages = int(pathlib.Path("/proc/self/statm").read_text().split()[1])
    mappings = pathlib.Path("/proc/self/maps").read_text().count("\n")
    return np.array([pages * os.sysconf("SC_PAGE_SIZE"), mappings])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_process_can_compile_without_end():
    """Each kernel has two mappings, and LLVM takes a megabyte to compile it."""
    # In a process of its own: Linux goes on filling the huge pages that earlier tests asked for.
    code = """
import runpy, sys
after = runpy.run_path(sys.argv[1])["footprint_after"]
before = after(range(100, 140))
print(*(after(range(200, 300)) - before))
"""
    command, home = [sys.executable, "-c", code, __file__], pathlib.Path(jx.__file__).parents[1]
    nbytes, mappings = map(int, subprocess.check_output(command, cwd=home).split())
    assert nbytes < 15 * 2**20 and mappings < 50
