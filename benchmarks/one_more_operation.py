"""Add one operation at a time to a loop over 512 chains of springs, and time what it costs.

python benchmarks/one_more_operation.py [operation ...]

XLA's time for an operation is what it adds to the loop under `jit`.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import special
from timing import Targets, table

import jaxext as jx
from jaxext.fusion._compare import quickest

CHAINS, LINKS, STEPS = 512, 32, 100
_WEIGHTS = np.random.default_rng(0).normal(size=(LINKS, 64)).astype(np.float32) / 8


def _gram(x, n):
    return x[:, :n, None] * x[:, None, :n] + jnp.diag(jnp.arange(1.0, n + 1))


def _rare_callback(x, i):
    lax.cond(i % 50 == 49, lambda: jax.debug.callback(lambda _: None, i), lambda: None)
    return 0


def _keys(i):
    return jax.random.split(jax.random.key(i), CHAINS)


#: Each takes the positions of all chains and the number of the step, and gives a force.
OPERATIONS = {
    "nothing": lambda x, i: 0,
    "dense layer": lambda x, i: jnp.tanh(x @ _WEIGHTS) @ _WEIGHTS.T,
    "normal": lambda x, i: jax.random.normal(jax.random.key(i), x.shape),
    "gamma": lambda x, i: jax.vmap(jax.random.gamma)(_keys(i), 2 + x[:, :1] ** 2),
    "poisson": lambda x, i: jax.vmap(lambda key: jax.random.poisson(key, 3.0, (1,)))(_keys(i)),
    "FFT": lambda x, i: jnp.fft.irfft(jnp.fft.rfft(x) * np.arange(LINKS // 2 + 1) / 16),
    "convolution": lambda x, i: jax.vmap(lambda y: jnp.convolve(y, _WEIGHTS[0, :5], "same"))(x),
    "pooling": lambda x, i: lax.reduce_window(x, -jnp.inf, lax.max, (1, 3), (1, 1), "SAME"),
    "sort": lambda x, i: jnp.sort(x),
    "Cholesky of 20": lambda x, i: jnp.linalg.cholesky(_gram(x, 20))[:, -1, :1],
    "eigenvectors of 3": lambda x, i: jnp.linalg.eigh(_gram(x, 3))[1][:, 0, :1] ** 2,
    "Bessel": lambda x, i: special.i0e(x),
    "incomplete gamma": lambda x, i: special.gammainc(2.0, 1 + x[:, :1] ** 2),
    "jaxext op": lambda x, i: jx.ops.layer_norm(x, jnp.ones(LINKS), jnp.zeros(LINKS)),
    "rare callback": _rare_callback,
    "callback in each step": lambda x, i: jax.pure_callback(np.float32, jnp.float32(0), i) / 100,
}


def rollout(extra, unrolled=False):
    def step(state, i):
        x, v = state
        stretch = jnp.diff(x, prepend=0.0, append=0.0)
        tension = stretch + 0.1 * jnp.tanh(stretch)
        v = 0.99 * v + 0.05 * (jnp.diff(tension) + 0.01 * extra(x, i))
        return (x + 0.05 * v, v), None

    def run(x):
        state = x, jnp.zeros_like(x)
        if not unrolled:
            return lax.scan(step, state, jnp.arange(STEPS))[0]
        for i in range(STEPS):
            state = step(state, i)[0]
        return state

    return run


def seconds(fn) -> list[float]:
    x = jnp.asarray(np.random.default_rng(1).normal(size=(CHAINS, LINKS)), jnp.float32)
    calls = [jax.jit(f).lower(x).compile() for f in (fn, jx.fuse(fn))]
    np.testing.assert_allclose(*(call(x) for call in calls), atol=1e-3)
    return np.median([quickest(calls, [x]) for _ in range(3)], 0).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {[*OPERATIONS, 'unrolled']}")
    names = parser.parse_args().names or [*OPERATIONS, "unrolled"]
    jax.config.update("jax_platforms", "cpu")
    rows, targets, base = [], Targets(), seconds(rollout(OPERATIONS["nothing"]))
    for name in names:
        extra = OPERATIONS["nothing" if name == "unrolled" else name]
        plain, fused = base if name == "nothing" else seconds(rollout(extra, name == "unrolled"))
        bound = base[1] + max(plain - base[0], 0)
        share = targets.at_most(name, fused / bound, 1.1)
        rows.append(
            [name, f"{1e3 * plain:.3g} → {1e3 * fused:.3g}", f"{plain / fused:.2f}×", share]
        )
    header = ["Operation", "ms", "Speed-up", "Over the fused rest plus XLA's operation"]
    table(f"jax {jax.__version__}", header, rows)
    targets.report()


if __name__ == "__main__":
    main()
