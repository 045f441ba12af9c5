"""NumPyro's NUTS with its progress bar, on a model of a time series, without and with the switch.

pip install numpyro
python examples/switch_numpyro.py [--draws 300]
"""

# pyright: reportMissingImports=false
import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS, init_to_median

import jaxext as jx

MONTHS, PERIOD = 300, 12


def log_likelihood(series, period, damping, scales):
    """A Kalman filter sums out the state: a level, its slope, and a cycle of two coordinates."""
    cosine, sine = (damping * f(2 * np.pi / period) for f in (jnp.cos, jnp.sin))
    move = jnp.array([[1, 1, 0, 0], [0, 1, 0, 0], [0, 0, cosine, sine], [0, 0, -sine, cosine]])
    noise, seen = jnp.diag(scales[np.array([0, 1, 2, 2])] ** 2), jnp.array([1.0, 0, 1, 0])

    def month(state, y):
        mean, covariance = state
        forecast = dist.Normal(seen @ mean, jnp.sqrt(seen @ covariance @ seen + scales[3] ** 2))
        gain = covariance @ seen / forecast.variance
        mean += gain * (y - forecast.mean)
        covariance -= jnp.outer(gain, gain) * forecast.variance
        return (move @ mean, move @ covariance @ move.T + noise), forecast.log_prob(y)

    return jax.lax.scan(month, (jnp.zeros(4), jnp.eye(4)), series)[1].sum()


def model(series):
    period = numpyro.sample("period", dist.LogNormal(np.log(10), 0.2))
    damping = numpyro.sample("damping", dist.Beta(9.0, 1.0))
    scales = numpyro.sample("scales", dist.HalfNormal(jnp.array([0.2, 0.02, 0.2, 1])))
    numpyro.factor("series", log_likelihood(series, period, damping, scales))


def fit(draws, chains=1):
    rng = np.random.default_rng(0)
    cycle = np.sin(2 * np.pi * np.arange(MONTHS) / PERIOD + rng.normal(0, 0.1, MONTHS).cumsum())
    series = cycle + rng.normal(0, 0.1, MONTHS).cumsum() + rng.normal(0, 0.3, MONTHS)
    kernel = NUTS(model, init_strategy=init_to_median)
    mcmc = MCMC(kernel, num_warmup=draws, num_samples=draws, num_chains=chains)
    mcmc.run(jax.random.key(0), series)
    return float(mcmc.get_samples()["period"].mean())


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=300)
    draws, results = parser.parse_args(argv).draws, []
    for on in False, True:
        start = time.perf_counter()
        with jx.fuse_all(on):  # The one line.
            results.append(fit(draws))
        seconds, side = time.perf_counter() - start, "with" if on else "without"
        print(f"{seconds:.1f} s {side} the switch. Period: {results[-1]:.2f}")
    return results


if __name__ == "__main__":
    main()
