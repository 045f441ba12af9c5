"""Small linear algebra in a kernel, against LAPACK by way of JAX, with its derivatives."""

import jax
import jax.numpy as jnp
import jax.scipy.linalg as sl
import numpy as np
import pytest

import jaxext as jx
from jaxext import _compat
from tests.kernels import helpers

la = jnp.linalg
spd = lambda a: a @ a.T + jnp.eye(len(a))


def recomposed(a, full_matrices=False):
    u, s, vt = la.svd(a, full_matrices=full_matrices)
    return s, u[:, : len(s)] @ vt[: len(s)], u.T @ u, vt @ vt.T


def spectral(a):
    w, v = la.eigh(a + a.T)
    return w, (v * jnp.sin(w)) @ v.T


SQUARE = {
    "det": la.det,
    "slogdet": lambda a: tuple(la.slogdet(a)),
    "inv": la.inv,
    "solve": lambda a: la.solve(a, a[0] ** 2),
    "factored": lambda a: sl.lu_solve(sl.lu_factor(a), a[0] ** 2),
    "cholesky": lambda a: sl.cho_solve((la.cholesky(spd(a)), True), a),
    "triangular": lambda a: [
        jax.lax.linalg.triangular_solve(
            spd(a), a, left_side=s, lower=t, transpose_a=u, unit_diagonal=s and u
        )
        for s, t, u in np.array(list(np.ndindex(2, 2, 2)), bool).tolist()
    ],
    "eigh": spectral,
}
ANY = {"lu": sl.lu, "qr": lambda a: tuple(la.qr(a)), "svd": recomposed}
CASES = [(name, (n, n)) for name in SQUARE for n in (4, 7)]
CASES += [(name, shape) for name in ANY for shape in ((3, 3), (6, 2))]


def as_kernel(fn):
    def body(a, *outs):
        for out, x in zip(outs, jax.tree.leaves(fn(a[jx.program_id(0)])), strict=True):
            out[jx.program_id(0)] = x

    shapes = lambda a: jax.tree.leaves(jax.eval_shape(jax.vmap(fn), a))
    return jx.kernel(body, out_shape=shapes, grid=len, backend="cpu")


def compare(found, expected):
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(x, y, 1e-7, 1e-8)


@pytest.mark.parametrize(("name", "shape"), CASES)
@pytest.mark.slow
def test_values_and_gradients(name, shape):
    fn = (SQUARE | ANY)[name]

    def both(f):
        loss = lambda a: sum(jnp.tanh(x).sum() for x in jax.tree.leaves(f(a)))
        return jax.jit(lambda a: (f(a), jax.grad(loss)(a)))

    with jax.enable_x64():
        a = np.random.default_rng(0).normal(size=(19, *shape))
        compare(both(as_kernel(fn))(a), both(jax.vmap(fn))(a))


@pytest.mark.sampled
@pytest.mark.parametrize("n", [1, 3, 16])
def test_degenerate_matrices(n):
    def fn(a):
        u, s, vt = la.svd(a[:, : n // 2 + 1].T)
        w, v = la.eigh(a)
        q, r = la.qr(a)
        rebuilt = (u * s) @ vt[: len(s)], (v * w) @ v.T, q @ r
        return rebuilt, s, w, vt @ vt.T, q @ q.T, la.det(a), la.cholesky(a - 2 * jnp.eye(n))

    with jax.enable_x64():
        a = np.stack(
            [np.zeros((n, n)), np.eye(n), np.ones((n, n)), -np.eye(n)[::-1], 3 * np.eye(n)]
        )
        compare(as_kernel(fn)(a), jax.vmap(fn)(a))


@pytest.mark.parametrize(("n", "columns"), [(2, 1), (3, 2), (17, 9)])
def test_tridiagonal_systems_that_need_pivots_or_are_singular(n, columns):
    rng = np.random.default_rng(n)
    (below, middle, above), b = rng.normal(size=(3, 11, n)), rng.normal(size=(11, n, columns))
    middle[0, 0] = middle[1, 0] = below[1, 1] = 0  # The first needs a swap. None helps the second.
    dense = [
        np.diag(x[1:], -1) + np.diag(y) + np.diag(z[:-1], 1)
        for x, y, z in zip(below, middle, above, strict=True)
    ]
    below[:, 0] = above[:, -1] = np.nan  # These lie outside the matrix.
    with jax.enable_x64():
        solve = helpers.as_kernel(lambda *args: [jax.lax.linalg.tridiagonal_solve(*args)], "cpu")
        found = np.asarray(jax.jit(solve)(below, middle, above, b)[0])
    assert np.isnan(found[1]).all()
    for k in 0, *range(2, 11):
        np.testing.assert_allclose(found[k], np.linalg.solve(dense[k], b[k]), 1e-8, 1e-8)


def eliminations(a):
    """Its upper triangle makes the triangular and the symmetric matrices."""
    n, upper = len(a), jnp.triu(a) / len(a) + jnp.eye(len(a))
    solve = jax.lax.linalg.triangular_solve
    return (
        jax.lax.linalg.lu(a),
        jax.lax.linalg.lu(a[:, : n - 2]),
        jax.lax.linalg.lu(a[: n - 2]),
        la.cholesky(upper + upper.conj().T),
        solve(upper, a[:, :3], left_side=True),
        solve(upper, a[:1], transpose_a=True, unit_diagonal=True),
        solve(upper.T, a, lower=True, conjugate_a=True),
        solve(upper, a[:, :1], left_side=True, transpose_a=True, conjugate_a=True),
        solve(upper, jnp.tile(a, (1, 1 + 2048 // n**2)), left_side=True),
        la.qr(upper, mode="r"),
    )


@pytest.mark.sampled
@pytest.mark.parametrize(("count", "n"), [(11, 7), (1, 19), (11, 32), (3, 45), (2, 65)])
def test_elimination_on_each_side_of_where_lapack_takes_over(count, n):
    with jax.enable_x64():
        a = np.random.default_rng(n).normal(size=(count, n, n))
        compare(as_kernel(eliminations)(a), jax.vmap(eliminations)(a))


@pytest.mark.sampled
@pytest.mark.parametrize(("count", "n"), [(11, 3), (1, 6), (9, 16)])
def test_complex_elimination(count, n):
    with jax.enable_x64():
        a = np.random.default_rng(n).normal(size=(count, n, n, 2)) @ [1, 1j]
        compare(as_kernel(eliminations)(a), jax.vmap(eliminations)(a))


def complex_matrices(*shape):
    """The first few are zero, real, of rank one, diagonal, tiny and huge."""
    a = np.random.default_rng(shape).normal(size=(11, *shape, 2)) @ [1, 1j]
    a[0], a[1], a[2], a[3] = 0, a[1].real, a[2, :, :1] * a[2, :1], a[3] * np.eye(*shape)
    return a * np.array([1, 1, 1, 1, 1e-200, 1e200, *[1] * 5])[:, None, None]


@pytest.mark.sampled
@pytest.mark.parametrize("shape", [(3, 2), (3, 3), (6, 2), (2, 5), (8, 7)])
def test_complex_reflections(shape):
    def fn(a):
        packed, taus = _compat.geqrf(a)
        c, products = jnp.exp(1j * jnp.arange(len(a) ** 2.0)).reshape(len(a), -1), []
        if hasattr(jax.lax.linalg, "ormqr"):
            ways = [{"left": s, "transpose": t} for s in (True, False) for t in (True, False)]
            products = [jax.lax.linalg.ormqr(packed, taus, c, **way) for way in ways]
        q, r = la.qr(a, mode="complete")
        return q, r / (abs(a).max() + 1e-300), taus, products

    with jax.enable_x64():
        a = np.delete(complex_matrices(*shape), 2, 0)  # Rounding would decide its second column.
        calls_lapack = "jaxext_routine" in as_kernel(fn).source(a, backend="cpu")
        assert calls_lapack == (shape[0] <= shape[1])
        compare(as_kernel(fn)(a), jax.vmap(fn)(a))


@pytest.mark.sampled
@pytest.mark.parametrize("shape", [(1, 1), (3, 3), (6, 2), (2, 5), (7, 7)])
def test_complex_spectra_differ_from_lapacks_only_in_sign(shape):
    def fn(a):
        square, size = a[: min(shape), : min(shape)], abs(a).max() + 1e-300
        u, s, vt = la.svd(a, full_matrices=False)
        fixed, vectors = [s / size, (u * s) @ vt / size, u.conj().T @ u, vt @ vt.conj().T], [u, vt]
        for lower in True, False:
            v, w = jax.lax.linalg.eigh(square, lower=lower, symmetrize_input=False)
            fixed += [w / size, (v * w) @ v.conj().T / size, v.conj().T @ v]
            vectors.append(v)
        return fixed, [x * x for x in vectors]

    with jax.enable_x64():
        a = complex_matrices(*shape)
        found, (fixed, squares) = as_kernel(fn)(a), jax.vmap(fn)(a)
    compare(found[: len(fixed)], fixed)
    compare([x[4:] for x in found[len(fixed) :]], [x[4:] for x in squares])


def test_a_bad_matrix_spoils_no_other_lane():
    def fn(a):
        return jax.lax.linalg.lu(a), la.cholesky(a + a.T + 20 * jnp.eye(9))

    with jax.enable_x64():
        a = np.random.default_rng(0).normal(size=(10, 9, 9))
        a[1, :, 3], a[2, 5, 5], a[3, 4], a[4] = 0, -30, 0, np.nan
        found, expected = as_kernel(fn)(a), jax.vmap(fn)(a)
    assert np.isnan(found[-1][[2, 4], -1, -1]).all()
    compare(*jax.tree.map(lambda x: np.delete(x, 4, 0), (found, expected)))


@pytest.mark.sampled
@pytest.mark.parametrize("n", [2, 1, 3])
def test_a_group_of_tiny_matrices_in_one_call_of_lapack(n):
    a = np.random.default_rng(n).normal(size=(300, n, n, 2)) @ [1, 1j]
    with jax.enable_x64():
        assert "jaxext_routine" in as_kernel(la.qr).source(a, backend="cpu")
        compare(as_kernel(la.qr)(a), jax.vmap(la.qr)(a))
