"""Keep machine code on disk, in a folder of JAX's persistent compilation cache.

A file's name is a hash of all that its code depends on. Its contents start with a hash of the name
and the code, so a damaged or misplaced file is compiled again. It appears by an atomic rename.
"""

import contextlib
import hashlib
import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import jax
import llvmlite

from jaxext._compiler.backends.cpu.target import Processor

_SEAL_BYTES = hashlib.sha256().digest_size


def _folder() -> Path | None:
    """`None` if JAX keeps no cache, or keeps it in a bucket."""
    settings = jax.config.values
    root = os.fspath(settings["jax_compilation_cache_dir"] or "")
    is_on = settings["jax_enable_compilation_cache"] and settings["jax_compilation_cache_max_size"]
    return Path(root, "jaxext") if root and is_on and "://" not in root else None


def _seal(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


def _save(path: Path, code: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(_seal(path, code) + code)
        draft.replace(path)


def cached(text: str, target: Processor, compile_: Callable[[], bytes]) -> bytes:
    """The object code of a module, from the cache or else from `compile_`."""
    if (folder := _folder()) is None:
        return compile_()
    inputs = repr((llvmlite.__version__, target, text))
    path = folder / hashlib.sha256(inputs.encode()).hexdigest()
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:_SEAL_BYTES] == _seal(path, stored[_SEAL_BYTES:]):
            return stored[_SEAL_BYTES:]
    code = compile_()
    try:
        _save(path, code)
    except OSError as error:
        warnings.warn(
            f"jaxext cannot write to {folder} ({error.strerror}), so each process compiles its "
            "kernels again. Make `jax_compilation_cache_dir` a folder that it may write to.",
            stacklevel=1,
        )
    return code
