"""Progress bars for compiled loops."""

import sys
import threading
import time

import jax
from jaxtyping import Array, Int

_WIDTH = 30
_UPDATES = 100


class Bar:
    """A bar on standard error, which a traced loop updates about 100 times at most.

    Updates may come late, or once from each device. Those that bring no news are dropped, and a
    bar that comes `after` another completes that one before it is first drawn.
    """

    def __init__(self, label: str, total: int, after: "Bar | None" = None) -> None:
        self._label, self._total, self._after = label, total, after
        self._done = total
        self._started = time.monotonic()
        self._lock = threading.Lock()

    def tick(self, done: Int[Array, ""]) -> None:
        """Report, from traced code, that `done` steps are finished."""
        every = -(-self._total // _UPDATES)
        due = (done == 1) | (done % every == 0) | (done == self._total)
        jax.lax.cond(due, lambda: jax.debug.callback(self._update, done), lambda: None)

    def _update(self, count: Int[Array, ""]) -> None:
        if self._after:
            self._after._draw(self._total)
        done = int(count)
        if done == 1:
            self._done, self._started = 0, time.monotonic()
        self._draw(done)

    def _draw(self, done: int) -> None:
        with self._lock:
            if done <= self._done:
                return
            self._done = done
            bar = "#" * (_WIDTH * done // self._total)
            sys.stderr.write(
                f"\r{self._label} [{bar:<{_WIDTH}}] {done}/{self._total} "
                f"{time.monotonic() - self._started:.1f}s" + "\n" * (done == self._total)
            )
            sys.stderr.flush()
