"""Keep what the compiler makes on disk, under a key that is known before it starts.

An entry is JSON. What is not data, such as an equation that XLA keeps or a callback that raises an
error, is stored as its position in the compiler's input. A process that finds the entry has an
input with the same fingerprint, and takes its own object from that position.
"""

import contextlib
import contextvars
import dataclasses
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax
import jaxlib
import numpy as np

from jaxext import _compat
from jaxext._compiler.backends import sources
from jaxext._compiler.backends.cpu.cache import files
from jaxext._compiler.backends.cpu.cache.fingerprint import Fingerprint, Note
from jaxext._compiler.ir.manager import paused_collection
from jaxext._compiler.machine import host

_T = TypeVar("_T")
_classes: dict[str, type] = {}
_faults = contextvars.ContextVar("faults", default=0)


def storable(cls: type[_T]) -> type[_T]:
    """Let entries hold this dataclass. Reading an entry makes objects of no other class."""
    _classes[cls.__name__] = cls
    return cls


def _environment() -> object:
    """All that the compiler depends on, apart from its input."""
    machine = host()  # It imports llvmlite, if that works.
    libraries = jax, jaxlib, np, sys.modules.get("llvmlite")
    versions = [getattr(module, "__version__", None) for module in libraries]
    settings = sorted(item for item in os.environ.items() if item[0].startswith("JAXEXT_"))
    python = sys.version, sys.getrecursionlimit()  # Code that is nested too deeply stays with XLA.
    return machine, versions, settings, python, _compat.tracing_flags()


def _encode(result: object, key: Fingerprint) -> bytes:
    def plain(x: Any) -> object:
        if _classes.get(name := type(x).__name__) is type(x):
            return {name: [getattr(x, field.name) for field in dataclasses.fields(x)]}
        return {"part": key.position(x)}

    return json.dumps(result, default=plain, separators=(",", ":")).encode()


def _decode(entry: bytes, key: Fingerprint) -> Any:
    def restore(stored: dict[str, Any]) -> object:
        ((name, contents),) = stored.items()
        return key.parts[contents] if name == "part" else _classes[name](*contents)

    return json.loads(entry, object_hook=restore)


def _locate(subject: object, note: Note | None) -> tuple[Path, Fingerprint] | None:
    """`None` if nothing is stored about this subject."""
    folder = files.folder()
    if not folder or os.environ.get("JAXEXT_DUMP_IR") or not (source := sources.digest()):
        return None
    # It runs other libraries' code, which may fail too.
    with paused_collection(), contextlib.suppress(Exception):
        key = Fingerprint((source, _environment(), subject), note)
        return folder / key.digest, key
    return None


def is_cached(subject: object) -> bool:
    found = _locate(subject, None)
    return found is not None and files.read(found[0]) is not None


def spoil() -> None:
    """Store none of the results that this thread is computing, as they make up for a fault.

    The next process then tries again, and reports the fault if it recurs.
    """
    _faults.set(_faults.get() + 1)


def cached(subject: object, compute: Callable[[], _T], note: Note | None = None) -> _T:
    """The result of `compute`, from the disk if some process has left it there.

    Args:
        subject: All the input of `compute`, and a word for what it does with that.
        compute: It gives lists, strings, numbers, `storable` objects and parts of `subject`. Any
            other result is not stored, and neither is an error.
        note: What `compute` reads from an equation that a fingerprint cannot see.
    """
    if not (found := _locate(subject, note)):
        return compute()
    path, key = found
    with paused_collection():
        if (entry := files.read(path)) is None:
            faults, result = _faults.get(), compute()
            if _faults.get() > faults:
                return result
            try:
                entry = _encode(result, key)
            except KeyError:
                return result
            files.write(path, entry)
        # The process that wrote the entry reads it too, so that it lowers just as the next will.
        return _decode(entry, key)
