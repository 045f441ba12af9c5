"""NumPyro's NUTS with its progress bar, on a model of disease spread, without and with the switch.

pip install numpyro
python examples/switch_numpyro.py [--draws 1000]
"""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

import jaxext as jx

DAYS, POPULATION = 300, 1e5


def infections(contact, recovery, noise):
    """The new cases of each day in an SEIR model whose contact rate drifts from week to week."""

    def day(state, rate):
        s, e, i = state
        exposed = s * -jnp.expm1(-rate * i / POPULATION)
        return (s - exposed, e + exposed - e / 4, i + e / 4 - recovery * i), e / 4

    rates = contact * jnp.exp(jnp.repeat(0.05 * jnp.cumsum(noise), 7)[:DAYS])
    return jax.lax.scan(day, (POPULATION, 40.0, 10.0), rates)[1]


def model(cases):
    contact = numpyro.sample("contact", dist.LogNormal(np.log(0.25), 0.3))
    recovery = numpyro.sample("recovery", dist.Beta(20.0, 80.0))
    noise = numpyro.sample("noise", dist.Normal().expand([DAYS // 7 + 1]))
    expected = infections(contact, recovery, noise) + 1
    numpyro.sample("cases", dist.LogNormal(jnp.log(expected), 0.3), obs=cases)


def fit(draws):
    rng = np.random.default_rng(0)
    truth = infections(0.27, 0.2, rng.normal(size=DAYS // 7 + 1) / 2) + 1
    mcmc = MCMC(NUTS(model), num_warmup=draws, num_samples=draws)
    mcmc.run(jax.random.key(0), truth * rng.lognormal(0, 0.3, DAYS))
    samples = mcmc.get_samples()
    return float((samples["contact"] / samples["recovery"]).mean())


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--draws", type=int, default=1000)
    draws, results = parser.parse_args(argv).draws, []
    for on in False, True:
        start = time.perf_counter()
        with jx.fuse_all(on):  # The one line.
            results.append(fit(draws))
        seconds, side = time.perf_counter() - start, "with" if on else "without"
        print(f"{seconds:.1f} s {side} the switch. Reproduction number: {results[-1]:.2f}")
    return results


if __name__ == "__main__":
    main()
