"""Small linear algebra, with LAPACK's conventions, on matrices that lie in the last two axes.

Rows are chosen with masks and never by index, so each matrix of a batch can be a vector's lane.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxext import _compat

#: The longest side of a matrix. Reflections take twice that, and LAPACK is faster beyond it.
#: For complex numbers it is half.
MAX_SIDE = 16
_MOST_CELLS = 4 * MAX_SIDE**2
_REFLECTIONS = ("geqrf", "householder_product", "ormqr")
UNROLLED, _MOST_SWEEPS = 4, 30
#: Four steps with pivoting take a second to compile for a batch, and run no faster than a loop.
_UNROLLED_BATCH_LU = 3

_State = TypeVar("_State")
Index = int | Array


def is_small(name: str, a: Array, *others: Array, **params: object) -> bool:
    """Whether the function in `EXPANSIONS` suits some operands better than LAPACK does."""
    if name in ("lu_pivots_to_permutation", "qr"):  # LAPACK has no routine for these.
        return True
    is_complex = a.dtype.kind == "c" and name in (*_REFLECTIONS, "eigh", "svd")
    if not (is_complex or a.dtype in (np.float32, np.float64)) or not a.size:
        return False
    if name == "tridiagonal_solve":
        rows, columns = others[-1].shape[-2:]
        fits = rows > 1 and 0 < rows * columns <= 4 * _MOST_CELLS
        return fits and not params.get("perturb_singular")
    m, n = a.shape[-2:]
    # The last reflection would flip a sign unless one cell is exactly real, which rounding decides.
    if is_complex and name == "geqrf" and m <= n:
        return False
    if name == "triangular_solve" and math.prod(others[0].shape[-2:]) <= 2 * n <= 8 * MAX_SIDE:
        return True  # Each step reads one column, and changes a vector or two.
    if min(m, n) * (1 + is_complex) > (2 * MAX_SIDE if name in _REFLECTIONS else MAX_SIDE):
        return False
    if params.get("subset_by_index") not in (None, (0, min(m, n))):
        return False
    # Each step passes over all of a matrix, so that must stay in the first cache.
    if any(math.prod(x.shape[a.ndim - 2 :]) > _MOST_CELLS for x in (a, *others)):
        return False
    return name in _REFLECTIONS or max(m, n) <= MAX_SIDE


def _steps(
    count: int, step: Callable[[Index, _State], _State], state: _State, unrolled: int = UNROLLED
) -> _State:
    if count > unrolled:
        return lax.fori_loop(np.int32(0), np.int32(count), step, state)
    for k in range(count):
        state = step(k, state)
    return state


def _pick(a: Array, k: Index, axis: int) -> Array:
    if isinstance(k, int):
        return lax.slice_in_dim(a, k, k + 1, axis=axis % a.ndim)
    return lax.dynamic_slice_in_dim(a, k, 1, axis % a.ndim, allow_negative_indices=False)


def row_of(a: Array, k: Index) -> Array:
    return _pick(a, k, -2)


def column_of(a: Array, k: Index) -> Array:
    return _pick(a, k, -1)


def positions(a: Array) -> tuple[Array, Array]:
    m, n = a.shape[-2:]
    return lax.broadcasted_iota(np.int32, (m, 1), 0), lax.broadcasted_iota(np.int32, (1, n), 1)


def _identity(like: Array, n: int) -> Array:
    return jnp.broadcast_to(jnp.eye(n, dtype=like.dtype), (*like.shape[:-2], n, n))


def _parts(x: Array) -> Sequence[Array]:
    return (x.real, x.imag) if x.dtype.kind == "c" else (x,)


def _partwise(fn: Callable[[Array, Array], Array], x: Array, y: Array) -> Array:
    """Multiply or divide by real numbers, which JAX would first make complex."""
    return lax.complex(fn(x.real, y), fn(x.imag, y)) if x.dtype.kind == "c" else fn(x, y)


_times, _over = (functools.partial(_partwise, fn) for fn in (jnp.multiply, jnp.divide))


def _squares(x: Array) -> Array:
    return functools.reduce(lax.add, (part * part for part in _parts(x)))


def _phase(x: Array) -> Array:
    """`x / abs(x)`, and 1 for a zero."""
    return jnp.where(x == 0, 1, _over(x, abs(x)))


def _scale(a: Array) -> Array:
    """What to divide by so that squares neither overflow nor vanish."""
    largest = functools.reduce(lax.max, map(abs, _parts(a))).max((-2, -1), keepdims=True)
    return jnp.where(largest == 0, 1, largest)


def cholesky(a: Array, **_: object) -> Array:
    """A matrix that is not positive definite gives NaN everywhere."""
    (n, _n), (i, j) = a.shape[-2:], positions(a)

    def step(k: Index, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, is_positive = state
        pivot = row_of(column_of(a, k), k)
        column = column_of(a, k) / jnp.sqrt(pivot)
        rest = jnp.where(j > k, a - column * column.mT, a)
        return jnp.where(j == k, column, rest), is_positive & (pivot > 0)

    a, is_positive = _steps(n, step, (a, jnp.ones((*a.shape[:-2], 1, 1), bool)))
    return jnp.where(is_positive, jnp.where(i >= j, a, 0), np.nan)


def triangular_solve(a: Array, b: Array, *, left_side: bool, lower: bool, **flags: bool) -> Array:
    n, _n = a.shape[-2:]
    if flags["transpose_a"] == left_side:  # `x @ a = b` is `a.T @ x.T = b.T`.
        a, lower = a.mT, not lower
    i, _j = positions(a)

    def step(count: Index, x: Array) -> Array:
        k = count if lower else n - 1 - count
        solved = (
            row_of(x, k) if flags["unit_diagonal"] else row_of(x, k) / row_of(column_of(a, k), k)
        )
        rest = jnp.where(i > k if lower else i < k, x - column_of(a, k) * solved, x)
        return jnp.where(i == k, solved, rest)

    return _steps(n, step, b) if left_side else _steps(n, step, b.mT).mT


def tridiagonal_solve(below: Array, middle: Array, above: Array, b: Array, **_: object) -> Array:
    """Elimination with partial pivoting, which fills one more diagonal. A singular one gives NaN.

    A row is its three cells from the first column that is left, and then its right side.
    """

    def eliminate(last: Sequence[Array], new: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        old = [last[0], last[1], jnp.zeros_like(last[0]), last[2]]
        stays = jnp.abs(old[0]) >= jnp.abs(new[0])
        upper = [jnp.where(stays, x, y) for x, y in zip(old, new, strict=True)]
        lower = [jnp.where(stays, y, x) for x, y in zip(old, new, strict=True)]
        factor = lower[0] / upper[0]
        return [x - factor * y for x, y in zip(lower[1:], upper[1:], strict=True)], upper

    def substitute(later: Sequence[Array], row: Sequence[Array]) -> tuple[list[Array], Array]:
        x = (row[3] - row[1] * later[0] - row[2] * later[1]) / row[0]
        return [x, later[0]], x

    n = b.shape[-2]
    above = jnp.where(lax.broadcasted_iota(np.int32, above.shape, above.ndim - 1) < n - 1, above, 0)
    diagonals = (x[..., None] for x in (below, middle, above))
    rows = [jnp.moveaxis(x, -2, 0) for x in (*diagonals, b)]
    (pivot, _rest, y), uppers = lax.scan(eliminate, [x[0] for x in rows[1:]], [x[1:] for x in rows])
    _first, xs = lax.scan(substitute, [y / pivot, jnp.zeros_like(y)], uppers, reverse=True)
    is_singular = (pivot == 0) | (uppers[0] == 0).any(0)
    x = jnp.concatenate([xs, (y / pivot)[None]])
    return jnp.moveaxis(jnp.where(is_singular, np.nan, x), 0, -2)


def pivot_row(column: Array, k: Index) -> Array:
    """LAPACK takes the size of a complex number to be the sum of those of its parts."""
    sizes = functools.reduce(lax.add, map(abs, _parts(column)))
    sizes = jnp.where(positions(column)[0] >= k, sizes, -1)
    return lax.argmax(sizes, column.ndim - 2, np.int32)[..., None]


def swapped(a: Array, k: Index, p: Array) -> tuple[Array, Array]:
    """A matrix with two rows swapped, and its new row `k`. Each of a batch has its own `p`."""
    i = positions(a)[0]
    chosen = jnp.where(i == p, a, 0).sum(-2, a.dtype, keepdims=True)
    return jnp.where(i == k, chosen, jnp.where(i == p, row_of(a, k), a)), chosen


def lu(a: Array, **_: object) -> Sequence[Array]:
    """Gaussian elimination with partial pivoting: the factors, the swaps and the permutation."""
    (m, n), (i, j), batch = a.shape[-2:], positions(a), a.shape[:-2]

    def step(k: Index, state: Sequence[Array]) -> Sequence[Array]:
        a, pivots, order = state
        p = pivot_row(column_of(a, k), k)
        (a, row), (order, _chosen) = swapped(a, k, p), swapped(order, k, p)
        pivot = column_of(row, k)
        factors = column_of(a, k) / jnp.where(pivot == 0, 1, pivot)
        below = jnp.where(j == k, factors, jnp.where(j > k, a - factors * row, a))
        return jnp.where(i > k, below, a), jnp.where(i == k, p, pivots), order

    rows = jnp.broadcast_to(i, (*batch, m, 1))
    unrolled = _UNROLLED_BATCH_LU if math.prod(batch) > 1 else UNROLLED
    a, pivots, order = _steps(min(m, n), step, (a, rows, rows), unrolled)
    return a, pivots[..., : min(m, n), 0], order[..., 0]


def lu_pivots_to_permutation(pivots: Array, *, permutation_size: int, **_: object) -> Array:
    j = lax.iota(pivots.dtype, permutation_size)

    def step(k: Index, order: Array) -> Array:
        p = column_of(pivots, k)
        chosen = jnp.where(j == p, order, 0).sum(-1, order.dtype, keepdims=True)
        return jnp.where(j == k, chosen, jnp.where(j == p, column_of(order, k), order))

    return _steps(pivots.shape[-1], step, jnp.broadcast_to(j, (*pivots.shape[:-1], len(j))))


def geqrf(a: Array, **_: object) -> Sequence[Array]:
    """Householder reflections. A column that is real on its diagonal and clear below gets none."""
    (m, n), (i, j) = a.shape[-2:], positions(a)

    def step(k: Index, state: Sequence[Array]) -> Sequence[Array]:
        a, taus = state
        column = column_of(a, k)
        x = jnp.where(i >= k, column, 0)
        x = _over(x, scale := _scale(x))
        head, tail = row_of(x, k), jnp.where(i > k, x, 0)
        beta = -jnp.copysign(jnp.sqrt(_squares(x).sum(-2, keepdims=True)), head.real)
        is_clear = (tail == 0).all(-2, keepdims=True)
        is_clear = is_clear & (head.imag == 0) if a.dtype.kind == "c" else is_clear
        gap = jnp.where(is_clear, 1, head - beta)
        if a.dtype.kind == "c":  # After the scaling, the gap is neither tiny nor huge.
            tail, gap = tail * gap.conj(), _squares(gap)
        v = jnp.where(i == k, 1, _over(tail, gap))
        tau = jnp.where(is_clear, 0, _over(beta - head, beta))
        column = jnp.where(i > k, v, jnp.where((i == k) & ~is_clear, beta * scale, column))
        a = jnp.where(j > k, _reflected(a, v, tau.conj(), i >= k), jnp.where(j == k, column, a))
        return a, jnp.where(j == k, tau, taus)

    a, taus = _steps(min(m, n), step, (a, jnp.zeros_like(row_of(a, 0))))
    return a, taus[..., 0, : min(m, n)]


def _reflected(c: Array, v: Array, tau: Array, rows: Array) -> Array:
    """`c - tau * v @ v.conj().T @ c`, for a `v` that is zero outside some rows."""
    shadow = jnp.where(rows, v.conj() * c, 0).sum(-2, keepdims=True)
    return jnp.where(rows & (tau != 0), c - v * (tau * shadow), c)


def ormqr(a: Array, taus: Array, c: Array, *, left: bool, transpose: bool, **_: object) -> Array:
    if not left:
        return ormqr(a, taus, c.mT.conj(), left=True, transpose=not transpose).mT.conj()
    count, (i, _j), taus = taus.shape[-1], positions(a), taus.conj() if transpose else taus

    def step(turn: Index, c: Array) -> Array:
        k = turn if transpose else count - 1 - turn
        v = jnp.where(i == k, 1, column_of(a, k))
        return _reflected(c, v, column_of(taus[..., None, :], k), i >= k)

    return _steps(count, step, c)


def householder_product(a: Array, taus: Array, **_: object) -> Array:
    start = jnp.broadcast_to(jnp.eye(*a.shape[-2:], dtype=a.dtype), a.shape)
    return ormqr(a, taus, start, left=True, transpose=False)


def qr(
    a: Array, *, full_matrices: bool, pivoting: bool = False, any_signs: bool = False, **_: object
) -> Sequence[Array]:
    """From primitives that may each be small or go to LAPACK. With `any_signs`, it is small."""
    (m, n), (i, j), orders = a.shape[-2:], positions(a), []
    if not a.size:
        raise NotImplementedError("it takes no empty matrix")
    if pivoting:
        r, order, taus = _compat.geqp3(a, jnp.zeros((*a.shape[:-2], n), np.int32))
        orders = [order - 1]
    else:
        r, taus = geqrf(a) if any_signs else _compat.geqrf(a)
    kept = m if full_matrices else min(m, n)
    wide = jnp.pad(r, [(0, 0)] * (a.ndim - 1) + [(0, kept - n)]) if kept > n else r[..., :kept]
    q = lax.linalg.householder_product(wide, taus)
    return q, jnp.where(i <= j, r, 0)[..., :kept, :], *orders


def _rotation(p: Array, q: Array, cross: Array) -> tuple[Array, Array]:
    """The cosine and sine of the smaller turn that makes `[[p, cross], [cross, q]]` diagonal.

    For a complex `cross`, whose conjugate lies below the diagonal, the sine has its phase.
    """
    if cross.dtype.kind == "c":
        cosine, sine = _rotation(p, q, abs(cross))
        return cosine, _times(_phase(cross), sine)
    gap = (q - p) / 2
    size = jnp.maximum(jnp.abs(gap), jnp.abs(cross))
    gap, ratio = gap / size, cross / size
    tangent = ratio / (gap + jnp.copysign(jnp.sqrt(gap * gap + ratio * ratio), gap))
    tangent = jnp.where(cross == 0, 0, tangent)
    cosine = 1 / jnp.sqrt(1 + tangent * tangent)
    return cosine, tangent * cosine


def with_line(a: Array, k: Index, line: Array, axis: int) -> Array:
    """A matrix with another row or column."""
    if isinstance(k, int):
        return jnp.where(positions(a)[axis] == k, line, a)
    return lax.dynamic_update_slice_in_dim(a, line, k, axis % a.ndim, allow_negative_indices=False)


def _turned(x: Array, y: Array, cosine: Array, sine: Array) -> tuple[Array, Array]:
    return _times(x, cosine) - sine * y, sine.conj() * x + _times(y, cosine)


def _jacobi(a: Array, two_sided: bool) -> Sequence[Array]:
    """Turn pairs of rows, and of columns if `two_sided`, until no pair is coupled.

    It returns what is left of `a`, and the product of the turns.
    """
    if a.ndim > 2:  # Each matrix has its own test, so that the loop does not tie a batch together.
        return jax.vmap(functools.partial(_jacobi, two_sided=two_sided))(a)
    n, eps = a.shape[-2], float(jnp.finfo(a.dtype).eps)
    pairs = list(itertools.combinations(range(n), 2))

    def step(k: Index, state: Sequence[Array]) -> Sequence[Array]:
        def put(a: Array, lines: Sequence[Array], axis: int) -> Array:
            return with_line(with_line(a, p, lines[0], axis), q, lines[1], axis)

        a, v, moved = state
        p, q = pairs[k] if isinstance(k, int) else jnp.asarray(pairs, np.int32)[k]
        x, y = row_of(a, p), row_of(a, q)
        if two_sided:
            xx, yy, xy = column_of(x, p).real, column_of(y, q).real, column_of(x, q)
        else:
            terms = _squares(x), _squares(y), x * y.conj()
            xx, yy, xy = (z.sum(-1, keepdims=True) for z in terms)
        is_coupled = jnp.abs(xy) > eps * jnp.maximum(jnp.sqrt(jnp.abs(xx * yy)), eps**2)
        turn = _rotation(xx, yy, jnp.where(is_coupled, xy, 0))
        a = put(a, _turned(x, y, *turn), -2)
        if two_sided:
            x, y = _turned(column_of(a, p), column_of(a, q), turn[0], turn[1].conj())
            i = positions(a)[0]
            x, y = (jnp.where((i == at) & is_coupled, 0, z) for at, z in ((q, x), (p, y)))
            a = put(a, (x, y), -1)
        return a, put(v, _turned(row_of(v, p), row_of(v, q), *turn), -2), moved | is_coupled

    def sweep(state: tuple[Array, Sequence[Array]]) -> tuple[Array, Sequence[Array]]:
        count, (a, v, moved) = state
        return count + 1, _steps(len(pairs), step, (a, v, jnp.zeros_like(moved)))

    start = jnp.int32(0), (a, _identity(a, n), jnp.ones((1, 1), bool))
    return lax.while_loop(lambda s: (s[0] < _MOST_SWEEPS) & s[1][2][0, 0], sweep, start)[1][:2]


def _sorted_columns(keys: Array, *matrices: Array) -> list[Array]:
    """The columns in the rising order of `keys`, which is a row."""
    i, j = positions(keys.mT * keys)
    ranks = ((keys < keys.mT) | ((keys == keys.mT) & (j < i))).sum(-1, np.int32, keepdims=True)
    return [jnp.where((ranks == j)[..., None, :, :], x[..., None], 0).sum(-2) for x in matrices]


def _diagonal(a: Array) -> Array:
    i, j = positions(a)
    return jnp.where(i == j, a, 0).sum(-2, keepdims=True)


def _with_real_row(row: Array, *matrices: Array) -> Sequence[Array]:
    """Give each column the phase that makes a row real. LAPACK's then differs at most in sign."""
    return [x * _phase(row).conj() for x in matrices] if row.dtype.kind == "c" else matrices


def eigh(a: Array, *, lower: bool, **params: object) -> Sequence[Array]:
    """The eigenvectors, whose signs are not LAPACK's, and the eigenvalues in rising order."""
    i, j = positions(a)
    a = jnp.where(i >= j if lower else i <= j, a, a.mT.conj())
    a = jnp.where(i == j, a.real, a) if a.dtype.kind == "c" else a
    scale = _scale(a)
    a, v = _jacobi(_over(a, scale), two_sided=True)
    v, w = _sorted_columns(_diagonal(a.real), v.mT.conj(), _diagonal(a.real) * scale)
    (v,) = _with_real_row(row_of(v, 0 if lower else a.shape[-1] - 1), v)
    v, w = (jnp.where(jnp.isfinite(scale), x, np.nan) for x in (v, w))
    return v, w[..., 0, :]


def svd(a: Array, *, full_matrices: bool, compute_uv: bool, **params: object) -> Sequence[Array]:
    """The singular values in falling order, and the vectors, whose signs are not LAPACK's."""
    m, n = a.shape[-2:]
    if m < n:
        s, *vectors = svd(a.mT, full_matrices=full_matrices, compute_uv=compute_uv)
        return [s, *(x.mT for x in reversed(vectors))]
    scale = _scale(a)
    a, v = (x.mT for x in _jacobi(_over(a.mT, scale), two_sided=False))
    norms = jnp.sqrt(_squares(a).sum(-2, keepdims=True))
    a, v, s = _sorted_columns(-norms, a, v, norms * scale)
    a, v = _with_real_row(row_of(v, 0), a, v)
    # The columns are orthogonal. Reflections complete them to a basis even where some are zero.
    u, r = qr(a, full_matrices=full_matrices, any_signs=True)
    flipped = jnp.pad(_diagonal(r.real) < 0, [(0, 0)] * (a.ndim - 1) + [(0, u.shape[-1] - n)])
    s, u, v = (jnp.where(jnp.isfinite(scale), x, np.nan) for x in (s, jnp.where(flipped, -u, u), v))
    return [s[..., 0, :], u, v.mT.conj()] if compute_uv else [s[..., 0, :]]


EXPANSIONS: dict[str, Callable] = {
    fn.__name__: fn
    for fn in (
        *(cholesky, eigh, geqrf, householder_product, lu, lu_pivots_to_permutation),
        *(ormqr, qr, svd, triangular_solve, tridiagonal_solve),
    )
}
