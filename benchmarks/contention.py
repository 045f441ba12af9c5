"""Kernels whose programs fight over a few cells, each checked against NumPy.

A device runs these programs at once, which no interpreter does. Each check takes their number.
The data are small integers, so a sum is exact in any order.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.testing import assert_array_equal

import jaxext as jx

CELLS = 5


def _like(n: int, dtype: type = np.int32) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((n,), dtype)


def _data(n: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(n)
    return rng.integers(-3, 4, n, np.int32), rng.integers(0, CELLS, n, np.int32)


def atomics(dtype: type, programs: int) -> None:
    @jx.kernel(out_shape=lambda x, at: (_like(CELLS, dtype),) * 3, grid=programs)
    def combine(x, at, total, most, least):
        i = jx.program_id(0)
        jx.atomic_add(total, at[i], x[i])
        jx.atomic_max(most, at[i], x[i])
        jx.atomic_min(least, at[i], x[i])

    x, at = _data(programs)
    if np.dtype(dtype).itemsize < 4:  # No partial sum may pass 256.
        x[:: max(programs // 64, 1)] += 100
        x = np.where(x > 50, x - 100, 0)
    found = jax.jit(combine)(x.astype(dtype), at)
    for result, ufunc in zip(found, (np.add, np.maximum, np.minimum), strict=True):
        expected = np.zeros(CELLS, np.int32)
        ufunc.at(expected, at, x)
        assert_array_equal(np.asarray(result, np.int32), expected, ufunc.__name__)


def tickets(programs: int) -> None:
    """Each program gets another old value."""

    @jx.kernel(out_shape=(_like(1), _like(programs)), grid=programs)
    def draw(one, counter, mine):
        mine[jx.program_id(0)] = jx.atomic_add(counter, 0, one[...])

    counter, mine = jax.jit(draw)(np.int32(1))
    assert_array_equal(np.sort(mine), np.arange(programs))
    assert_array_equal(counter, [programs])


def election(programs: int) -> None:
    """One program wins each cell, and the others see that one."""

    @jx.kernel(out_shape=lambda at: (_like(CELLS), _like(programs)), grid=programs)
    def claim(at, winners, seen):
        i = jx.program_id(0)
        seen[i] = jx.atomic_cas(winners.at[at[i]], 0, i + 1)

    _, at = _data(programs)
    winners, seen = map(np.asarray, jax.jit(claim)(at))
    assert_array_equal(seen, np.where(winners[at] == np.arange(programs) + 1, 0, winners[at]))
    assert_array_equal(at[winners - 1], np.arange(CELLS))


def lock(programs: int) -> None:
    """A plain read and write, which only the lock keeps apart."""
    programs = min(programs, 1024)

    @jx.kernel(out_shape=lambda x: (_like(1), _like(1)), grid=programs)
    def add(x, held, total):
        lax.while_loop(lambda old: old == 1, lambda _: jx.atomic_cas(held.at[0], 0, 1), np.int32(1))
        total[0] += x[jx.program_id(0)]
        jx.atomic_xchg(held, 0, 0)

    x = abs(_data(programs)[0])
    assert_array_equal(jax.jit(add)(x)[1], [x.sum()])


def gradient(programs: int) -> None:
    """A gather of a few rows, whose gradient adds into them from every program."""
    (w, src), x = _data(programs), np.arange(CELLS * 48.0, dtype=np.float32).reshape(CELLS, 48) % 3
    dst, w = src[::-1].copy(), w.astype(np.float32)
    total = lambda x, w: (jx.ops.gather_scatter(x, src, dst, w) * lax.stop_gradient(x)).sum()
    dx, dw = jax.jit(jax.grad(total, (0, 1)))(jnp.asarray(x), w)
    expected = np.zeros_like(x)
    np.add.at(expected, src, w[:, None] * x[dst])
    assert_array_equal(dx, expected)
    assert_array_equal(dw, (x[src] * x[dst]).sum(1))


def histogram(programs: int) -> None:
    _, at = _data(64 * programs + 1)
    assert_array_equal(jax.jit(lambda at: jx.ops.histogram(at, CELLS))(at), np.bincount(at))


CHECKS: dict[str, Callable[[int], None]] = {
    **{
        f"add, max and min of {np.dtype(dtype).name}": functools.partial(atomics, dtype)
        for dtype in (np.int32, np.float32, np.float16, jnp.bfloat16)
    },
    "old values of a counter": tickets,
    "compare and swap": election,
    "a spin lock": lock,
    "a scatter's gradient": gradient,
    "a histogram of five bins": histogram,
}
