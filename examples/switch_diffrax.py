"""Fit a predator-prey model to many noisy series with Diffrax, without and with the switch.

pip install diffrax optax
python examples/switch_diffrax.py [--steps 2000]
"""

import argparse
import time

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import trange

import jaxext as jx

SERIES = 2048
TRUTH, TIMES = np.array([1.1, 0.4, 0.4, 0.1]), np.linspace(0, 8, 20)


def field(t, y, rates):
    prey, predators = y
    meetings = prey * predators
    return jnp.stack(
        [rates[0] * prey - rates[1] * meetings, rates[3] * meetings - rates[2] * predators]
    )


def solve(rates, start):
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(field),
        diffrax.Tsit5(),
        0,
        TIMES[-1],
        0.1,
        start,
        rates,
        saveat=diffrax.SaveAt(ts=jnp.asarray(TIMES)),
        stepsize_controller=diffrax.PIDController(1e-5, 1e-5),
    )
    assert solution.ys is not None
    return solution.ys


def fit(steps):
    rng, optimizer = np.random.default_rng(0), optax.adam(0.02)
    starts, solve_all = rng.uniform(2, 6, (SERIES, 2)), jax.vmap(solve, (None, 0))
    data = solve_all(TRUTH, starts) * rng.lognormal(0, 0.05, (SERIES, len(TIMES), 2))

    @eqx.filter_jit
    def step(logs, state):
        slope = jax.grad(lambda x: (jnp.log(solve_all(jnp.exp(x), starts) / data) ** 2).mean())(
            logs
        )
        updates, state = optimizer.update(slope, state)
        return optax.apply_updates(logs, updates), state

    logs = jnp.log(jnp.array([0.8, 0.3, 0.5, 0.15]))
    state = optimizer.init(logs)
    for _ in trange(steps, desc="fitting"):
        logs, state = jax.block_until_ready(step(logs, state))
    return np.exp(logs)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    steps, results = parser.parse_args(argv).steps, []
    for on in False, True:
        start = time.perf_counter()
        with jx.fuse_all(on):  # The one line.
            results.append(fit(steps))
        seconds, side = time.perf_counter() - start, "with" if on else "without"
        print(f"{seconds:.1f} s {side} the switch. Rates: {results[-1].round(3)}")
    return results


if __name__ == "__main__":
    main()
