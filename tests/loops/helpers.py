import jax
import jax.experimental
import numpy as np


def counted(runs, x):
    """`x`, by a way that adds to `runs` each time. An effect would be left out of reruns."""

    def one(_):
        runs.append(1)
        return np.float32(1)

    return x * jax.pure_callback(one, np.float32(0), jax.lax.stop_gradient(x))


def python_while(cond, body, carry):
    while cond(carry):
        carry = body(carry)
    return carry


class Log:
    """The values that traced code has sent to the host, in order."""

    def __init__(self):
        self.entries = []

    def _append(self, x):
        self.entries.append(np.sum(x).item())

    def callback(self, x, ordered=True):
        jax.debug.callback(self._append, x, ordered=ordered)

    def io(self, x):
        jax.experimental.io_callback(self._append, None, jax.lax.stop_gradient(x), ordered=True)

    def of(self, fn, *args):
        """The result of a call, and the entries that it made."""
        self.entries = []
        result = jax.block_until_ready(fn(*args))
        jax.effects_barrier()
        return result, self.entries
