"""Tell which source of jaxext this process runs, as a checkout can change under one version."""

import functools
import hashlib
import time
from pathlib import Path

_PACKAGE = Path(__file__).parents[2]
_IMPORTED_NS = time.time_ns()


@functools.cache
def _read() -> tuple[list[Path], str]:
    paths, total = sorted(_PACKAGE.rglob("*.py")), hashlib.sha256()
    for path in paths:
        total.update(hashlib.sha256(path.read_bytes()).digest())
    return paths, total.hexdigest()


def digest() -> str | None:
    """A hash of the package's files, or `None` if they may not be the code that is running.

    After an edit, the process has the old text of some modules and may import the new of others.
    """
    try:
        paths, found = _read()
        is_current = paths and all(path.stat().st_ctime_ns <= _IMPORTED_NS for path in paths)
    except OSError:
        return None
    return found if is_current else None
