"""The entries on disk, in a folder of JAX's persistent compilation cache.

A file's name is its key. Its contents start with a hash of the name and the entry, so a damaged or
misplaced file counts as missing. It appears by an atomic rename.
The folder stays within `jax_compilation_cache_max_size`.
"""

import contextlib
import hashlib
import os
import sys
import tempfile
import time
import warnings
from pathlib import Path

import jax

_SEAL_BYTES = hashlib.sha256().digest_size


def folder() -> Path | None:
    """`None` if JAX keeps no cache, or keeps it in a bucket."""
    settings = jax.config.values
    root = os.fspath(settings["jax_compilation_cache_dir"] or "")
    is_on = settings["jax_enable_compilation_cache"] and settings["jax_compilation_cache_max_size"]
    return Path(root, "jaxext") if root and is_on and "://" not in root else None


def _seal(path: Path, entry: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + entry).digest()


def _share(path: Path, like: os.stat_result, bits: int) -> None:
    """Give a new file or folder the group and the permissions of the cache, whatever the umask."""
    if sys.platform == "win32":  # It inherits those of its folder.
        return
    with contextlib.suppress(OSError):  # Only a member of the group may give it.
        os.chown(path, -1, like.st_gid)
    with contextlib.suppress(OSError):  # Some file systems have no permissions.
        path.chmod(like.st_mode & bits)


def _mark_used(path: Path) -> None:
    """The time of the last change orders the files, as many systems record no time of access."""
    with contextlib.suppress(OSError):
        try:
            now = time.time_ns()
            os.utime(path, ns=(now, now))
        except PermissionError:  # Other users may set only the file system's coarser "now".
            os.utime(path)


def _save(path: Path, contents: bytes) -> None:
    parent = path.parent
    with contextlib.suppress(FileExistsError):
        parent.mkdir(parents=True)
        _share(parent, parent.parent.stat(), 0o7777)
    descriptor, name = tempfile.mkstemp(dir=parent)
    draft = Path(name)
    try:
        with open(descriptor, "wb") as file:
            file.write(contents)
        _share(draft, parent.stat(), 0o666)
        _mark_used(draft)
        # Another process may have evicted it already or, on Windows, be reading an equal entry.
        with contextlib.suppress(FileNotFoundError, PermissionError):
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _evict(parent: Path, limit: int) -> None:
    """Delete the least recently used files, and drafts that were left, until the rest fit.

    This needs no lock. Each process evicts after it writes, so the last to write sees every file,
    and a reader that loses its file compiles again.
    """
    files = []
    for path in parent.iterdir():
        with contextlib.suppress(OSError):
            found = path.stat()
            files.append((found.st_mtime_ns, found.st_size, path))
    total = sum(size for _, size, _ in files)
    for _, size, path in sorted(files):
        if total <= limit:
            break
        with contextlib.suppress(OSError):  # A sticky folder protects other users' files.
            path.unlink(missing_ok=True)
            total -= size


def read(path: Path) -> bytes | None:
    """`None` if the entry is missing or damaged."""
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:_SEAL_BYTES] == _seal(path, stored[_SEAL_BYTES:]):
            _mark_used(path)
            return stored[_SEAL_BYTES:]
    return None


def write(path: Path, entry: bytes) -> None:
    limit = jax.config.values["jax_compilation_cache_max_size"]  # -1 is no limit.
    contents = _seal(path, entry) + entry
    try:
        if limit < 0 or len(contents) <= limit:
            _save(path, contents)
        if limit >= 0 and path.parent.is_dir():
            _evict(path.parent, limit)
    except OSError as error:
        warnings.warn(
            f"jaxext cannot write to {path.parent} ({error.strerror}), so each process compiles "
            "its kernels again. Make `jax_compilation_cache_dir` a folder that it may write to.",
            stacklevel=1,
        )
