"""Elimination a row at a time, for a back end that updates a matrix in place.

A step in `linalg.py` passes over all of a matrix. Here it visits only the rows that it must, so
it stays ahead of LAPACK on larger ones. Each matrix of a batch can still be a vector's lane.
"""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxext._compiler.frontend.linalg import (
    UNROLLED,
    column_of,
    pivot_row,
    positions,
    row_of,
    swapped,
    with_line,
)

#: The longest side for which each is faster than LAPACK, alone and in a batch, in 32 and 64 bits.
#: For complex numbers it is half.
_MAX_SIDES = {"cholesky": 64, "lu": 32, "triangular_solve": 40}
#: A solve for more cells than this is inline only up to a shorter side.
_MANY_CELLS, _WIDE_SIDE = 2048, 24
_DTYPES = ("float32", "float64", "complex64", "complex128")

_State = TypeVar("_State")


def suits(name: str, a: Array, *others: Array) -> bool:
    if name not in _MAX_SIDES or a.dtype.name not in _DTYPES or not a.size:
        return False
    side, is_complex = max(a.shape[-2:]), a.dtype.kind == "c"
    cells = math.prod(others[0].shape[-2:]) if others else side**2
    most = _WIDE_SIDE if others and cells > _MANY_CELLS else _MAX_SIDES[name]
    if is_complex:  # For these, `linalg.py` takes only real ones.
        return cells > 0 and side <= most // 2
    if others and math.prod(a.shape[:-2]) == 1 and cells <= 2 * side:
        return False  # A row of one or two cells fills no register, unless it is one of a batch.
    return cells > 0 and side <= most and (side > UNROLLED or cells > _MANY_CELLS // 2)


def _for(
    start: Array | int, stop: Array | int, step: Callable[[Array, _State], _State], state: _State
) -> _State:
    return lax.fori_loop(jnp.int32(start), jnp.int32(stop), step, state)


def _cell(a: Array, i: Array, j: Array) -> Array:
    starts = [*[np.int32(0)] * (a.ndim - 2), i, j]
    return lax.dynamic_slice(a, starts, (*a.shape[:-2], 1, 1), allow_negative_indices=False)


def _divided(line: Array, by: Array) -> Array:
    """A complex division is costly, so LAPACK also takes one reciprocal for a whole line."""
    return line * (1 / by) if by.dtype.kind == "c" else line / by


def cholesky(a: Array, **_: object) -> Array:
    """Each row of the transposed factor comes from those above it."""
    j = positions(a)[1]

    def step(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        u, is_positive = state
        row = _for(0, k, lambda p, x: x - _cell(u, p, k).conj() * row_of(u, p), row_of(u, k))
        pivot = column_of(row, k).real
        row = jnp.where(j == k, jnp.sqrt(pivot), row * (1 / jnp.sqrt(pivot)))
        return with_line(u, k, jnp.where(j >= k, row, 0), -2), is_positive & (pivot > 0)

    u, is_positive = _for(0, a.shape[-1], step, (a.mT, jnp.ones((*a.shape[:-2], 1, 1), bool)))
    return jnp.where(is_positive, u.mT, complex(np.nan, np.nan) if a.dtype.kind == "c" else np.nan)


def triangular_solve(a: Array, b: Array, *, left_side: bool, lower: bool, **flags: bool) -> Array:
    n, a = a.shape[-1], a.conj() if flags["conjugate_a"] else a
    if flags["transpose_a"] == left_side:  # `x @ a = b` is `a.T @ x.T = b.T`.
        a, lower = a.mT, not lower

    def place(turn: Array) -> Array:
        return turn if lower else n - 1 - turn

    def step(turn: Array, x: Array) -> Array:
        def subtract(earlier: Array, row: Array) -> Array:
            return row - _cell(a, k, place(earlier)) * row_of(x, place(earlier))

        k = place(turn)
        row = _for(0, turn, subtract, row_of(x, k))
        return with_line(x, k, row if flags["unit_diagonal"] else _divided(row, _cell(a, k, k)), -2)

    return _for(0, n, step, b) if left_side else _for(0, n, step, b.mT).mT


def lu(a: Array, **_: object) -> Sequence[Array]:
    """With partial pivoting: the factors, the swaps and the permutation."""
    (m, n), (i, j) = a.shape[-2:], positions(a)

    def step(k: Array, state: Sequence[Array]) -> Sequence[Array]:
        a, pivots, order = state
        column, old = column_of(a, k), row_of(a, k)
        p = pivot_row(column, k)
        column, pivot = swapped(column, k, p)
        factors = _divided(column, jnp.where(pivot == 0, 1, pivot))
        chosen = _for(k + 1, m, lambda r, x: jnp.where(p == r, row_of(a, r), x), old)

        def eliminate(r: Array, a: Array) -> Array:
            own, factor = jnp.where(p == r, old, row_of(a, r)), row_of(factors, r)
            rest = jnp.where(j > k, own - factor * chosen, own)
            return with_line(a, r, jnp.where(j == k, factor, rest), -2)

        a = _for(k + 1, m, eliminate, with_line(a, k, chosen, -2))
        return a, jnp.where(i == k, p, pivots), swapped(order, k, p)[0]

    rows = jnp.broadcast_to(i, (*a.shape[:-2], m, 1))
    a, pivots, order = _for(0, min(m, n), step, (a, rows, rows))
    return a, pivots[..., : min(m, n), 0], order[..., 0]


EXPANSIONS: dict[str, Callable] = {fn.__name__: fn for fn in (cholesky, lu, triangular_solve)}
