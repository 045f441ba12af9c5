"""Other libraries' code, unchanged."""

from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxext as jx
from tests.fusion.helpers import check, normal, total

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.mark.slow
def test_diffrax():
    import diffrax

    def solve(rate, y, max_steps=256):
        term = diffrax.ODETerm(lambda t, y, _: jnp.stack([y[1], -rate * jnp.sin(y[0])]))
        options = dict(saveat=diffrax.SaveAt(ts=jnp.linspace(0, 3, 4)), max_steps=max_steps)
        control = diffrax.PIDController(1e-5, 1e-5)
        return diffrax.diffeqsolve(
            term, diffrax.Bosh3(), 0, 3, 0.1, y, stepsize_controller=control, **options
        ).ys

    f, args = (
        jax.value_and_grad(total(jax.vmap(solve, (None, 0))), (0, 1)),
        (jnp.float32(2), normal(21, 2)),
    )
    check(f, *args, programs=21, tolerance=1e-3)
    with pytest.raises(Exception, match="maximum number of solver steps"):
        jax.block_until_ready(jx.fuse(solve)(args[0], args[1][0], 3))


@pytest.mark.slow
def test_optimistix():
    import optimistix

    def root(a, target):
        solver = optimistix.Newton(1e-4, 1e-4)
        return optimistix.root_find(
            lambda x, _: a @ x + jnp.tanh(x) - target, solver, jnp.zeros(3)
        ).value

    f, args = jax.vmap(root, (None, 0)), (3 * jnp.eye(3) + normal(3, 3) / 4, normal(40, 3))
    check(jax.value_and_grad(total(f), (0, 1)), *args, programs=40, tolerance=1e-3)


def test_blackjax():
    import blackjax

    def sample(key):
        nuts = blackjax.nuts(lambda x: -(x**2).sum() / 2, 0.4, jnp.ones(3), max_num_doublings=4)
        step = lambda state, key: (nuts.step(key, state)[0], state.position)
        return lax.scan(step, nuts.init(jnp.ones(3)), jax.random.split(key, 10))[1]

    check(sample, jax.random.key(0), programs=1)


def test_optax():
    import optax

    def fit(x, y):
        optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.1))

        def step(state, _):
            loss, slope = jax.value_and_grad(lambda w: optax.l2_loss(x @ w, y).mean())(state[0])
            updates, moments = optimizer.update(slope, state[1])
            return (optax.apply_updates(state[0], updates), moments), loss

        return lax.scan(step, (jnp.zeros(3), optimizer.init(jnp.zeros(3))), length=30)[1]

    check(jax.vmap(fit), normal(20, 9, 3), normal(20, 9), programs=20)


@pytest.mark.slow
@pytest.mark.no_region  # It asks `explain`.
@pytest.mark.parametrize(
    ("name", "library"),
    [
        ("nuts_logistic", "numpyro"),
        ("svi_gamma", "numpyro"),
        ("gym_rollout", "gymnax"),
        ("pixel_fits", "optimistix"),
    ],
)
def test_a_benchmark_has_its_results_and_its_kernels(name, library, monkeypatch, request):
    pytest.importorskip(library)
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import libraries

    request.addfinalizer(lambda: jax.config.update("jax_enable_x64", False))  # Some turn it on.
    f, args = libraries.PROGRAMS[name]()
    libraries.compare(jx.fuse(f)(*args), jax.jit(f)(*args))
    report = jx.explain(jx.fuse(f), *args)
    assert report.kernels and report.speedup > 1.2, report


@pytest.mark.by_estimates
@pytest.mark.parametrize("batch", [0, 40])
def test_an_iterative_solver_of_lineax_is_a_loop(batch):
    import lineax

    def solve(b):
        apply = lambda u: 4.1 * u - sum(jnp.roll(u, k, axis) for k in (1, -1) for axis in (0, 1))
        like, tag = jax.eval_shape(lambda: b), lineax.positive_semidefinite_tag
        operator = lineax.FunctionLinearOperator(apply, like, tag)
        return lineax.linear_solve(operator, b, lineax.CG(1e-5, 1e-5)).value

    f, b = (jax.vmap(solve), normal(batch, 16, 16)) if batch else (solve, normal(64, 64))
    check(f, b, tolerance=1e-3)
