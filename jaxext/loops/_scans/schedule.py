"""The binomial checkpoint schedule (Griewank and Walther's Revolve).

With `s` slots, the first of which holds the starting state, and with no step advanced more than
`t` times, at most `reach(s, t) = C(s + t, s)` steps can be reversed. To reverse `n` steps, advance
`m` of them, store the state, reverse the last `n - m` with `s - 1` slots, and then the first `m`
with `s`. If `t` is the least with `reach(s, t) >= n`, the total is least exactly when

    reach(s, t - 2) <= m <= reach(s, t - 1)   and   reach(s - 1, t - 1) <= n - m <= reach(s - 1, t).

`stride` takes the largest such `m`. The loop computes it as it goes, from a small table, so that
neither the program nor its constants grow with `n`.
"""

import bisect
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int


def _reach(slots: int, repeats: int) -> int:
    return math.comb(slots + repeats, slots)


def _repeats(steps: int, slots: int) -> int:
    bound = 1
    while _reach(slots, bound) < steps:
        bound *= 2
    return bisect.bisect_left(range(bound), steps, key=lambda t: _reach(slots, t))


def stride(steps: int, slots: int) -> int:
    """How far to advance before storing a state, when `steps >= 2` are left to reverse."""
    t = _repeats(steps, slots)
    return min(_reach(slots, t - 1), steps - _reach(slots - 1, t - 1))


def traced_stride(steps: int, slots: int) -> Callable[..., Int[Array, ""]]:
    """`stride` on traced integers, for every case that arises on the way from `(steps, slots)`."""
    if slots >= steps - 1:
        return lambda left, free: jnp.ones_like(left)
    if slots == 1:
        return lambda left, free: left - 1
    table = np.ones((slots + 1, _repeats(steps, slots) + 1), np.int64)
    for t in range(1, table.shape[1]):
        table[:, t] = np.minimum(np.cumsum(table[:, t - 1]), steps)

    def lookup(left: Int[Array, ""], free: Int[Array, ""]) -> Int[Array, ""]:
        reach = jnp.asarray(table, left.dtype)
        before = jnp.sum(reach[free] < left, dtype=left.dtype) - 1
        return jnp.minimum(reach[free, before], left - reach[free - 1, before])

    return lookup


def advances(steps: int, slots: int) -> int:
    """How many steps the schedule advances in all, the first sweep included."""
    if steps <= 1:
        return 0
    t = _repeats(steps, slots)
    return t * steps - _reach(slots + 1, t - 1)


def advances_of_first(steps: int, slots: int) -> int:
    """How many of those advances are of the first step."""
    if slots == 1:
        return steps - 1
    count = 0
    while steps > 1:
        steps, count = stride(steps, slots), count + 1
    return count
