"""Learn to balance a pole by policy gradients in gymnax, without and with the switch.

pip install gymnax optax six
python examples/switch_gymnax.py [--updates 3000]
"""

# pyright: reportMissingImports=false
import argparse
import time

import equinox as eqx
import gymnax
import jax
import jax.numpy as jnp
import optax
from tqdm import trange

import jaxext as jx

EPISODES, STEPS = 256, 200


def episode(policy, key):
    """The log-probability of the actions up to the first fall, and the steps until then."""
    env, settings = gymnax.make("CartPole-v1")

    def step(carry, key):
        seen, state, is_up = carry
        logits, keys = policy(jax.lax.stop_gradient(seen)), jax.random.split(key)
        action = jax.random.categorical(keys[0], logits)
        seen, state, _, done, *_ = env.step(keys[1], state, action, settings)
        return (seen, state, is_up & ~done), (is_up * jax.nn.log_softmax(logits)[action], is_up)

    start = *env.reset(key, settings), True
    logs, ups = jax.lax.scan(step, start, jax.random.split(key, STEPS))[1]
    return logs.sum(), ups.sum()


def train(updates):
    policy = eqx.nn.MLP(4, 2, 32, 1, jnp.tanh, key=jax.random.key(0))
    optimizer = optax.adam(0.01)

    def loss(policy, key):
        logs, lengths = jax.vmap(lambda key: episode(policy, key))(jax.random.split(key, EPISODES))
        return -(logs * (lengths - lengths.mean())).mean(), lengths.mean()

    @eqx.filter_jit
    def update(policy, state, key):
        slope, length = eqx.filter_grad(loss, has_aux=True)(policy, key)
        changes, state = optimizer.update(slope, state)
        return eqx.apply_updates(policy, changes), state, length

    state, length = optimizer.init(eqx.filter(policy, eqx.is_array)), 0
    for k in trange(updates, desc="training"):
        policy, state, length = jax.block_until_ready(update(policy, state, jax.random.key(k)))
    return float(length)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=3000)
    updates, results = parser.parse_args(argv).updates, []
    for on in False, True:
        start = time.perf_counter()
        with jx.fuse_all(on):  # The one line.
            results.append(train(updates))
        seconds, side = time.perf_counter() - start, "with" if on else "without"
        print(f"{seconds:.1f} s {side} the switch. Steps upright: {results[-1]:.0f} of {STEPS}")
    return results


if __name__ == "__main__":
    main()
