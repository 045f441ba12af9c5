"""`python -m jaxext` runs a program as `python` does, with the switch on."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import jaxext

ROOT = Path(jaxext.__file__).parents[1]
STATE = """
import atexit, pickle, sys
class Own: pass
print(sys.argv, sys.path, __name__, __file__, __package__, __spec__ and __spec__.name)
print(sorted(globals()), type(__loader__), "jax" in sys.modules, "é")
atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Own()))), sys.argv))
"""
LOOP = """
import os
os.environ.update(JAX_ENABLE_X64="1", XLA_FLAGS="--xla_force_host_platform_device_count=3")
{first}
import jax, jax.numpy as jnp
f = jax.jit(lambda x: jax.lax.fori_loop(0, 1000, lambda _, x: x - 1e-3 * jnp.sin(x), x))
x = jnp.ones(4096)
print(f(x).dtype, jax.device_count(), "jaxext_kernel" in f.lower(x).as_text())
"""


@pytest.fixture
def python(tmp_path):
    def run(*words, cwd=tmp_path, path=ROOT):
        env = os.environ | {"PYTHONPATH": str(path), "PYTHONUTF8": "1"}
        done = subprocess.run([sys.executable, *words], cwd=cwd, env=env, capture_output=True)
        return done.returncode, done.stdout.decode(), done.stderr.decode()

    (tmp_path / "a folder").mkdir()
    return run


@pytest.mark.parametrize(
    "words",
    [["a folder/job.py"], ["-m", "job"], ["a folder"], ["link.py"], ["-P", "a folder/job.py"]],
    ids=str,
)
def test_a_program_sees_what_it_does_under_python(words, python, tmp_path):
    for name in "job.py", "a folder/job.py", "a folder/__main__.py":
        (tmp_path / name).write_text(STATE, "utf-8")
    if words == ["link.py"]:
        if sys.platform == "win32":
            pytest.skip("Windows needs a privilege to make a link.")
        (tmp_path / "link.py").symlink_to("a folder/job.py")
    flags = words[: words[0] == "-P"]
    words = [*words[len(flags) :], "--report", "-m", "--", "-h", "two words", ""]
    expected = python(*flags, *words)
    assert expected[0] == 0 and python(*flags, "-m", "jaxext", *words) == expected


@pytest.mark.parametrize("words", [["job.py"], ["-m", "job"]], ids=str)
@pytest.mark.parametrize(
    "text",
    [
        "def f():\n    1 / 0\ntry:\n    f()\nfinally:\n    {}[0]\n",
        "raise SystemExit(7)",
        "raise SystemExit('why')",
        "raise KeyboardInterrupt",
        "def f(:\n",
        "import sys\nsys.excepthook = lambda *e: print(e[0], e[2].tb_next is None)\nassert 0",
    ],
)
def test_exit_codes_and_tracebacks(text, words, python, tmp_path):
    (tmp_path / "job.py").write_text(text)
    expected = python(*words)
    assert expected[0] and python("-m", "jaxext", *words) == expected


@pytest.mark.parametrize(
    "data",
    [
        "print('é')\r\nprint(2)\r\n".encode("utf-8-sig"),
        "# coding: cp1252\nprint('é')\nprint(2)".encode("cp1252"),
    ],
)
def test_a_script_as_an_editor_saves_it(data, python, tmp_path):
    (tmp_path / "job.py").write_bytes(data)
    code, out, _ = python("-m", "jaxext", "job.py")
    assert (code, out.split()) == (0, ["é", "2"])


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_script_that_python_cannot_read(encoding, python, tmp_path):
    (tmp_path / "job.py").write_text("print('é')\n", encoding)
    code, _, error = python("-m", "jaxext", "job.py")
    assert code == 1 and "job.py" in error and "Save it as UTF-8" in error


@pytest.mark.parametrize(
    "first",
    [
        "import importlib.util; importlib.util.find_spec('jax')",
        pytest.param("import equinox", marks=pytest.mark.slow),
        pytest.param("import jaxext as jx; jx.ops, jx.kernel", marks=pytest.mark.slow),
    ],
)
def test_the_script_may_still_set_the_flags_of_jax(first, python, tmp_path):
    (script := tmp_path / "job.py").write_text(LOOP.format(first=first))
    code, out, error = python("-m", "jaxext", "--report", str(script), cwd=ROOT, path="")
    assert (code, out.split()) == (0, ["float64", "3", "True"]), error
    assert f"<lambda> at {script}:6" in error and "× as fast" in error


def test_bad_commands(python):
    code, _, error = python("-m", "jaxext", "missing.py")
    assert code == 2 and "can't open 'missing.py': No such file" in error
    assert "Traceback" not in error
    assert python("-m", "jaxext", "-m", "missing") == python("-m", "missing")
    for words in [], ["--fast", "job.py"]:
        code, _, error = python("-m", "jaxext", *words)
        assert code == 2 and error.startswith("usage: python -m jaxext")


def test_a_notebook_loads_it_as_an_extension():
    with jaxext.fuse_all(False) as switch:
        jaxext.load_ipython_extension(None)
        assert "is on" in repr(switch)
        jaxext.unload_ipython_extension(None)
        assert "is off" in repr(switch)
