"""An `eigh` or `svd` is solved inline exactly where its signs cannot show."""

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxext as jx
from jaxext import _compat
from jaxext.fusion._spectra import with_free_signs
from tests.fusion.helpers import assert_same, is_compiled, text_of

la = jnp.linalg
eigh = lambda fn: lambda a: fn(*la.eigh(a + a.mT.conj()), a)
svd = lambda fn: lambda a: fn(*la.svd(a), a)


def rotation(u, s, vt, a):
    return u @ jnp.diag(jnp.stack([1.0, 1.0, jnp.sign(la.det(u @ vt).real)])) @ vt


CANCELLING = {
    "polar": svd(lambda u, s, vt, a: u @ vt),
    "function": eigh(lambda w, v, a: (v * jnp.sin(w)) @ v.conj().T),
    "through a diagonal": svd(lambda u, s, vt, a: u @ jnp.diag(s.clip(0.5, 2)) @ vt),
    "rotation": svd(rotation),
    "projector": eigh(lambda w, v, a: jnp.outer(v[:, -1], v[:, -1].conj())),
    "evolution": eigh(lambda w, v, a: v @ (jnp.exp(w) * (v.conj().T @ a[0]))),
    "values": lambda a: la.eigvalsh(a + a.conj().T),
    "least squares": lambda a: la.lstsq(a[:, :2], a[:, 2])[0],
    "pseudo-inverse": lambda a: la.pinv(a[:2]),
}
SCALED = "function", "through a diagonal", "evolution"
SHOWING = {
    "vectors": eigh(lambda w, v, a: v),
    "a barrier": svd(lambda u, s, vt, a: lax.optimization_barrier(u) @ vt),
    "two vectors": eigh(lambda w, v, a: v[..., 0] * v[..., 1]),
    "a full matrix between": svd(lambda u, s, vt, a: u @ a @ vt),
    "a shifted diagonal": svd(lambda u, s, vt, a: u @ jnp.eye(3, k=1) @ vt),
    "a cell off the diagonal": svd(lambda u, s, vt, a: u @ jnp.eye(3).at[0, 1].set(2.0) @ vt),
    "the wrong way round": eigh(lambda w, v, a: v @ v),
    "reversed": svd(lambda u, s, vt, a: u[..., ::-1] @ vt),
    "a comparison": eigh(lambda w, v, a: jnp.where(v > 0, 1.0, 0.0)),
    "a sum over the batch": eigh(lambda w, v, a: v.sum(0) ** 2),
    "pairs of the batch": eigh(lambda w, v, a: v[:, None] * v),
    "neighbours in the batch": eigh(lambda w, v, a: v[1:] * v[:-1]),
    "two decompositions": lambda a: la.svd(a)[0] @ la.svd(a * a)[2],
    "the rest of a basis": lambda a: la.svd(a[..., :1])[0] ** 2,
    "phases": lambda a: eigh(lambda w, v, a: v * v)(a + 1j * a * a),
    "a real part": lambda a: eigh(lambda w, v, a: v.real**2)(a + 1j * a * a),
    "a carry": lambda a: lax.scan(lambda v, _: (la.eigh(v + a)[1], None), a, length=2)[0] ** 2,
}


def matrices(is_complex=False):
    a = np.random.default_rng(0).normal(size=(19, 3, 3, 2))
    return a @ [1, 1j] if is_complex else a[..., 0]


def is_marked(f, a):
    found = with_free_signs(_compat.lowered(jax.make_jaxpr(f)(a)))
    return bool(found) and any(eqn.params.get("any_signs") for eqn in _compat.equations(found))


@pytest.mark.sampled
@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("name", CANCELLING)
def test_values_and_gradients_where_the_signs_cancel(name, is_complex):
    def both(f):
        return lambda a: jax.value_and_grad(lambda a: jnp.sin(f(a).real).sum())(a)

    f = jax.vmap(CANCELLING[name])
    with jax.enable_x64():
        a = matrices(is_complex)
        assert is_marked(f, a)
        # The gradient of a complex number times a real one takes the phases apart.
        assert is_marked(both(f), a) or (is_complex and name in SCALED)
        assert is_compiled(jx.fuse(f), a)
        assert_same(jx.fuse(f)(a), f(a), 1e-9)
        assert_same(jax.jit(both(jx.fuse(f)))(a), jax.jit(both(f))(a), 1e-8)


@pytest.mark.parametrize("name", SHOWING)
def test_signs_that_show_are_lapacks(name):
    def f(a):
        """A kernel starts at the loop, and takes in what follows."""
        return SHOWING[name](lax.fori_loop(0, 3, lambda _, a: a + jnp.sin(a) / 9, a))

    a = matrices().astype(np.float32)
    assert not is_marked(f, a)
    assert_same(jx.fuse(f)(a), jax.jit(f)(a), 1e-3)


@pytest.mark.parametrize(("m", "n", "rank"), [(3, 3, 1), (8, 4, 2), (3, 7, 2)])
@pytest.mark.sampled
def test_least_squares_find_the_rank(m, n, rank):
    rng = np.random.default_rng(m)
    a = rng.integers(-4, 5, (99, m, rank)) @ rng.integers(-4, 5, (99, rank, n)).astype(float)
    a[0], b = 0, rng.normal(size=(99, m))
    found = jx.fuse(jax.vmap(lambda a, b: la.lstsq(a, b)[0]))(np.float32(a), np.float32(b))
    expected = [np.linalg.lstsq(x, y, 1e-10)[0] for x, y in zip(a, b, strict=True)]
    np.testing.assert_allclose(found, expected, 1e-3, 1e-4)


def test_a_complex_qr_whose_last_sign_rounding_decides():
    def solve(a):
        q, r = la.qr(a)
        return jax.scipy.linalg.solve_triangular(r, q.conj().T @ a[0])

    with jax.enable_x64():
        a = matrices(True)
        a = a @ a.mT.conj()  # Its determinant is real.
        assert is_marked(jax.vmap(solve), a)
        assert_same(jx.fuse(jax.vmap(solve))(a), la.solve(a, a[:, 0, :, None])[..., 0], 1e-9)
        assert not is_marked(la.qr, a)
        assert not is_marked(lambda a: jax.scipy.linalg.solve_triangular(la.qr(a)[1], a), a)
        assert_same(jx.fuse(la.qr)(a), la.qr(a), 1e-9)


def test_in_the_step_of_a_loop_and_in_its_branches():
    def step(a, k):
        a = lax.cond(k % 2 == 0, CANCELLING["function"], CANCELLING["polar"], a) + a
        return a, a[0]

    f = jax.vmap(lambda a: lax.scan(step, a, jnp.arange(3)))
    with jax.enable_x64():
        assert is_marked(f, a := matrices())
        assert is_compiled(jx.fuse(f), a)
        assert_same(jx.fuse(f)(a), f(a), 1e-9)


@pytest.mark.no_region
def test_a_marked_decomposition_that_xla_keeps():
    with jax.enable_x64():
        f, a = jax.vmap(CANCELLING["polar"]), matrices()
        marked = _compat.core.jaxpr_as_fun(with_free_signs(_compat.lowered(jax.make_jaxpr(f)(a))))
        assert "lapack_dgesdd" in text_of(marked, a)
        np.testing.assert_array_equal(jax.jit(marked)(a)[0], jax.jit(f)(a))


STEPS = [
    lambda x, y: x @ y,
    lambda x, y: x @ y.mT.conj(),
    lambda x, y: x * y,
    lambda x, y: x * y.conj(),
    lambda x, y: x + y,
    lambda x, y: x / y,
    lambda x, y: x.mT,
    lambda x, y: x * abs(y),
    lambda x, y: x.real * 2 + 3j * x.imag,
    lambda x, y: x**2,
    lambda x, y: abs(x) + 0 * y,
    lambda x, y: x.real - y.imag,
    lambda x, y: x[..., ::-1],
    lambda x, y: x[::-1],
    lambda x, y: x.transpose(1, 0, 2),
    lambda x, y: x[..., :1] * y[:, 1:2],
    lambda x, y: x.sum(-1, keepdims=True) * y,
    lambda x, y: x.sum(0) * y,
    lambda x, y: jnp.where(jnp.eye(3, dtype=bool), x, y),
    lambda x, y: jnp.where(abs(y) > 0.5, x, 0),
    lambda x, y: jnp.pad(x[..., 1:], [(0, 0), (0, 0), (1, 0)]),
    lambda x, y: jnp.pad(x[..., 1:], [(0, 0), (0, 0), (0, 1)]),
    lambda x, y: (x * jnp.eye(3)).at[:, jnp.arange(2), jnp.arange(2)].add(1),
    lambda x, y: x.at[:, 1].multiply(2),
]


@pytest.mark.no_region
@hypothesis.settings(max_examples=150)
@hypothesis.given(
    st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 9), st.integers(0, 9)), max_size=4),
    st.booleans(),
)
def test_a_proof_holds_for_any_signs(steps, is_complex):
    """The batch is as long as a side, so that steps can mix them up."""

    def after(u, s, vt, a):
        values = [u, vt, s[:, None] * jnp.eye(3), a]
        for step, i, j in steps:
            values.insert(0, step(values[i % len(values)], values[j % len(values)]))
        return abs(values[0]) if len(steps) % 2 else values[0]

    with jax.enable_x64():
        a = jnp.asarray(matrices(is_complex)[:3])
        u, s, vt = la.svd(a)
        if is_marked(svd(after), a):
            for seed in range(3):
                turns = np.random.default_rng(seed).uniform(size=(3, 1, 3))
                signs = np.exp(7j * turns) if is_complex else np.sign(turns - 0.5)
                found, expected = after(u * signs, s, vt * signs.mT.conj(), a), after(u, s, vt, a)
                is_finite = np.isfinite(expected)
                np.testing.assert_array_equal(np.isfinite(found), is_finite)
                np.testing.assert_allclose(found[is_finite], expected[is_finite], 1e-7, 1e-9)
