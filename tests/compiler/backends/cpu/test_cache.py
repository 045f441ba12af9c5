"""Machine code on disk, beside JAX's persistent cache."""

import concurrent.futures
import dataclasses
import os
import pathlib
import subprocess
import sys

import jax
import pytest

import jaxext as jx
from jaxext._compiler.backends.cpu.native import cache
from jaxext._compiler.machine import host

PROGRAM = """
import jax.numpy as jnp, jaxext as jx
from jaxext._compiler.backends.cpu.native import llvm
compiled, optimize = [], llvm.optimize
llvm.optimize = lambda *args: compiled.append(1) or optimize(*args)
print(jx.ops.histogram(jnp.array([0, 2, 2]), 3).tolist(), bool(compiled))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    settings = jax.config.values | {"jax_compilation_cache_dir": str(tmp_path)}
    monkeypatch.setattr(type(jax.config), "values", settings)
    return tmp_path / "jaxext"


def fetch(text, code, processor=None):
    return cache.cached(text, processor or host(), lambda: code)


def test_processes_share_it(tmp_path):
    root = str(pathlib.Path(jx.__file__).parents[1])
    env = os.environ | {"PYTHONPATH": root, "JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
    start = lambda: subprocess.Popen(
        [sys.executable, "-c", PROGRAM], env=env, stdout=subprocess.PIPE, text=True
    )
    together = [process.communicate()[0] for process in [start(), start()]]
    assert all(printed.startswith("[1, 0, 2]") for printed in together)
    assert "True" in "".join(together)
    assert start().communicate()[0] == "[1, 0, 2] False\n"


def test_another_module_or_processor_has_another_file(folder):
    other = dataclasses.replace(host(), features="+sse2")
    for code in b"first", b"second":
        assert fetch("a", code) == b"first"
        assert fetch("b", code + b" b") == b"first b"
        assert fetch("a", code + b" other", other) == b"first other"
    assert len(list(folder.iterdir())) == 3


@pytest.mark.parametrize(
    "damage", [lambda x: b"", lambda x: x[:-1], lambda x: x[:-1] + b"?", lambda x: x + b"\n"]
)
def test_a_damaged_file_is_replaced(folder, damage):
    fetch("a", b"old")
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert fetch("a", b"new") == fetch("a", b"newer") == b"new"


def test_a_file_under_another_name_is_not_used(folder):
    fetch("a", b"a")
    (first,) = folder.iterdir()
    fetch("b", b"b")
    (second,) = set(folder.iterdir()) - {first}
    first.replace(second)
    assert fetch("b", b"b again") == b"b again"


def test_a_folder_that_cannot_be_written_gives_a_warning(folder):
    folder.write_text("in the way")
    with pytest.warns(UserWarning, match="jax_compilation_cache_dir"):
        assert fetch("a", b"code") == b"code"


def test_nothing_is_written_if_the_cache_is_off(folder):
    jax.config.values["jax_enable_compilation_cache"] = False
    assert [fetch("a", b"first"), fetch("a", b"second")] == [b"first", b"second"]
    assert not folder.exists()


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def test_the_least_recently_used_files_make_room(folder):
    jax.config.values["jax_compilation_cache_max_size"] = 3500
    for text in "abcad":
        fetch(text, bytes(1000))
        assert size_of(folder) <= 3500
    assert fetch("too large", bytes(3500)) == bytes(3500)
    assert [fetch(text, b"new") == b"new" for text in "acdb"] == [False, False, False, True]


@pytest.mark.parametrize("limit, files", [(-1, 5), (0, 0), (1, 0)])
def test_no_limit_and_no_room(folder, limit, files):
    jax.config.values["jax_compilation_cache_max_size"] = limit
    assert all(fetch(text, b"code") == b"code" for text in "abcde")
    assert len(list(folder.glob("*"))) == files


def test_writers_that_evict_at_once_keep_the_bound(folder):
    jax.config.values["jax_compilation_cache_max_size"] = 2500
    texts = [str(k % 23) for k in range(400)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:  # They share nothing but the folder.
        found = list(pool.map(lambda text: fetch(text, text.encode() * 500), texts))
    assert found == [text.encode() * 500 for text in texts]
    assert size_of(folder) <= 2500


@pytest.mark.parametrize("mode", [0o777, 0o2770, 0o700])
def test_it_is_as_writable_as_its_parent(folder, mode, request):
    umask = os.umask(0o022)
    request.addfinalizer(lambda: os.umask(umask))
    folder.parent.chmod(mode)
    fetch("a", b"code")
    (path,) = folder.iterdir()
    assert (folder.stat().st_mode & 0o7777, path.stat().st_mode & 0o7777) == (mode, mode & 0o666)
