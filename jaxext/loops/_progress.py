"""Progress bars for compiled loops."""

import sys
import threading
import time

import jax
from jaxtyping import Array, Int

_WIDTH = 30
_UPDATES = 100


class Bar:
    """A bar on standard error, which a traced loop updates at most about 100 times."""

    def __init__(self, label: str, total: int) -> None:
        self._label = label
        self._total = total
        self._started = time.monotonic()
        self._lock = threading.Lock()

    def tick(self, done: Int[Array, ""]) -> None:
        """Report, from traced code, that `done` steps are finished."""
        every = -(-self._total // _UPDATES)
        due = (done == 1) | (done % every == 0) | (done == self._total)
        jax.lax.cond(due, lambda: jax.debug.callback(self._draw, done), lambda: None)

    def _draw(self, count: Int[Array, ""]) -> None:
        done = int(count)
        with self._lock:
            if done == 1:
                self._started = time.monotonic()
            bar = "#" * (_WIDTH * done // self._total)
            sys.stderr.write(
                f"\r{self._label} [{bar:<{_WIDTH}}] {done}/{self._total} "
                f"{time.monotonic() - self._started:.1f}s" + "\n" * (done == self._total)
            )
            sys.stderr.flush()
