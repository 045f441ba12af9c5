"""The keys and the files of the disk cache."""

import concurrent.futures
import dataclasses
import functools
import os
import sys

import jax
import jax.numpy as jnp
import jaxlib
import llvmlite
import numpy as np
import pytest

from jaxext._compiler import machine
from jaxext._compiler.backends import sources
from jaxext._compiler.backends.cpu import cache


@pytest.fixture
def folder(tmp_path, monkeypatch):
    settings = jax.config.values | {"jax_compilation_cache_dir": str(tmp_path)}
    monkeypatch.setattr(type(jax.config), "values", settings)
    return tmp_path / "jaxext"


def fetch(subject, result):
    return cache.cached(subject, lambda: result)


def test_another_subject_machine_or_setting_has_another_entry(folder, monkeypatch):
    for result in "first", "second":
        assert fetch("a", result) == "first"
        assert fetch("b", f"{result} b") == "first b"
        for name, value in ("features", "+sse2"), ("cores", 77), ("l2_bytes", 2**10):
            with machine.substitute(dataclasses.replace(machine.host(), **{name: value})):
                assert fetch("a", f"{result} {name}") == f"first {name}"
        for module in jax, jaxlib, llvmlite:
            with monkeypatch.context() as patch:
                patch.setattr(module, "__version__", "99")
                assert fetch("a", f"{result} {module}") == f"first {module}"
        with monkeypatch.context() as patch:
            patch.setenv("JAXEXT_VERIFY_IR", "another")
            assert fetch("a", f"{result} setting") == "first setting"
    assert len(list(folder.iterdir())) == 9


def test_edited_source_misses_and_a_process_that_predates_the_edit_keeps_out(folder, monkeypatch):
    source = folder.parent / "package" / "inner" / "module.py"
    source.parent.mkdir(parents=True)
    monkeypatch.setattr(sources, "_PACKAGE", source.parents[1])

    def start_with(text):
        source.write_text(text)
        monkeypatch.setattr(sources, "_IMPORTED_NS", source.stat().st_ctime_ns)
        monkeypatch.setattr(sources, "_read", functools.cache(sources._read.__wrapped__))

    for text, result, expected in ("x = 1", 1, 1), ("x = 2", 2, 2), ("x = 1", 3, 1):
        start_with(text)
        assert fetch("a", result) == expected
    while source.stat().st_ctime_ns == sources._IMPORTED_NS:  # The clock of files is coarse.
        source.write_text("x = 2")
    assert [fetch("a", 4), fetch("b", 5)] == [4, 5]
    assert len(list(folder.iterdir())) == 2


@dataclasses.dataclass(frozen=True)
class Foreign:
    number: int


@pytest.mark.parametrize(
    "subject", [lambda: 0, Foreign(1), np.array([None]), fetch, functools.partial(abs)]
)
def test_what_has_no_certain_fingerprint_is_not_cached(folder, subject):
    assert [fetch(("a", subject), 1), fetch(("a", subject), 2)] == [1, 2]
    assert not folder.exists()


def test_values_that_python_takes_for_equal_have_their_own_entries(folder):
    subjects = [0, 0.0, -0.0, False, 0j, "0", b"0", (0,), [0], {0}, {0: 0}, ((0,),), (), None]
    subjects += [np.zeros(shape, t) for shape in ((), (1,)) for t in ("f2", "u2", jnp.bfloat16)]
    subjects += [np.float32(0), np.float32(-0.0), np.dtype("f2"), np.dtype(jnp.bfloat16)]
    subjects += [np.where(np.arange(5000) == k, 1, 0) for k in (2500, 2501)]  # One `repr`.
    subjects += [jax.random.key(0, impl=impl) for impl in ("rbg", "unsafe_rbg")]
    numbers = list(range(len(subjects)))
    assert list(map(fetch, subjects, numbers)) == numbers
    assert [fetch(subject, "again") for subject in subjects] == numbers


def test_a_result_that_is_not_data_is_not_stored(folder):
    assert fetch("a", [fetch]) == [fetch] and not folder.exists()


@pytest.mark.parametrize(
    "damage", [lambda x: b"", lambda x: x[:-1], lambda x: x[:-1] + b"?", lambda x: x + b"\n"]
)
def test_a_damaged_file_is_replaced(folder, damage):
    fetch("a", "old")
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert fetch("a", "new") == fetch("a", "newer") == "new"


def test_a_file_under_another_name_is_not_used(folder):
    fetch("a", "a")
    (first,) = folder.iterdir()
    fetch("", "")
    (second,) = set(folder.iterdir()) - {first}
    first.replace(second)
    assert fetch("", "b again") == "b again"


def test_a_folder_that_cannot_be_written_gives_a_warning(folder):
    folder.write_text("in the way")
    with pytest.warns(UserWarning, match="jax_compilation_cache_dir"):
        assert fetch("a", "code") == "code"


def test_nothing_is_written_if_the_cache_is_off(folder):
    jax.config.values["jax_enable_compilation_cache"] = False
    assert [fetch("a", "first"), fetch("a", "second")] == ["first", "second"]
    assert not folder.exists()


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def test_the_least_recently_used_files_make_room(folder):
    jax.config.values["jax_compilation_cache_max_size"] = 3500
    for text in "abcad":
        fetch(text, "x" * 1000)
        assert size_of(folder) <= 3500
    assert fetch("too large", "x" * 3500) == "x" * 3500
    assert [fetch(text, "new") == "new" for text in "acdb"] == [False, False, False, True]


@pytest.mark.parametrize("limit, files", [(-1, 5), (0, 0), (1, 0)])
def test_no_limit_and_no_room(folder, limit, files):
    jax.config.values["jax_compilation_cache_max_size"] = limit
    assert all(fetch(text, "code") == "code" for text in "abcde")
    assert len(list(folder.glob("*"))) == files


def test_writers_that_evict_at_once_keep_the_bound(folder):
    jax.config.values["jax_compilation_cache_max_size"] = 2500
    texts = [str(k % 23) for k in range(400)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:  # They share nothing but the folder.
        found = list(pool.map(lambda text: fetch(text, text * 500), texts))
    assert found == [text * 500 for text in texts]
    assert size_of(folder) <= 2500


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has other permissions")
@pytest.mark.parametrize("mode", [0o777, 0o2770, 0o700])
def test_it_is_as_writable_as_its_parent(folder, mode, request):
    umask = os.umask(0o022)
    request.addfinalizer(lambda: os.umask(umask))
    folder.parent.chmod(mode)
    fetch("a", "code")
    (path,) = folder.iterdir()
    assert (folder.stat().st_mode & 0o7777, path.stat().st_mode & 0o7777) == (mode, mode & 0o666)
