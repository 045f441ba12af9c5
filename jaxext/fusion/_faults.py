"""What happens when the compiler itself fails on fused code."""

import logging

from jaxext._compat import Traceback
from jaxext._compiler.backends.cpu import cache
from jaxext._compiler.ir.manager import is_strict
from jaxext._compiler.ir.source import SlowPath, source_line


def current_line() -> str:
    """The user's line that is running."""
    return source_line(Traceback.get_traceback())


def fault(operation: str, line: str, error: Exception) -> SlowPath:
    """Whatever JAX can run must still run, so the caller leaves the code to XLA.

    The failure is logged, since a warning may have been turned into an error.
    """
    if is_strict():
        raise error
    cache.spoil()
    reason = f"jaxext failed on it with {error!r}, so XLA runs it"
    found = SlowPath(operation, line, reason, "Please report this.")
    logging.getLogger("jaxext").warning("%s", found)
    return found
