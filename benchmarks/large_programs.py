"""Families of programs that grow with a size, as library code does. Each gives `(fn, args)`."""

import random
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

BATCH, STEPS = 256, 50


def _uniform(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).uniform(0.1, 0.9, shape).astype(np.float32)


def _rollout(step: Callable, steps: int = STEPS) -> Callable:
    """`step(state, *weights)` in a loop, for a batch of states that share the weights."""

    def one(state, weights):
        return lax.scan(lambda state, _: (step(state, *weights), None), state, length=steps)[0]

    return lambda states, *weights: jax.vmap(one, (0, None))(states, weights)


def unrolled(stages: int):
    """A Python loop over the stages of a step, each with its own coefficients."""

    def step(state):
        x, v = state
        for k in range(stages):
            pull = -jnp.sin(x) - (0.1 + 1e-4 * k) * v + 0.05 * jnp.tanh(x * v)
            v = jnp.where(jnp.abs(v) < 2, v + pull / stages, 0.5 * v)
            x = x + v / stages
        return x, v

    return _rollout(step), ((_uniform(BATCH), _uniform(BATCH)[::-1]),)


def formulas(count: int):
    """Generated code in which nothing repeats, as a computer algebra system writes it."""
    forms = [
        lambda a, b, c: a * b + c,
        lambda a, b, c: (a - b) * c,
        lambda a, b, c: a / (1 + b * b),
        lambda a, b, c: jnp.maximum(a, b) * c,
        lambda a, b, c: c * a + (1 - c) * b,
        lambda a, b, c: jnp.sqrt(a * a + c),
        lambda a, b, c: jnp.exp(-a * a) * b,
        lambda a, b, c: jnp.sin(a) * c - b * 0.5,
    ]

    def step(state):
        rng, pool = random.Random(0), list(state)
        for _ in range(count):
            i, j = rng.sample(range(len(pool)), 2)
            term = rng.choice(forms)(pool[i], pool[j], rng.uniform(0.1, 0.5))
            pool[i] = 0.8 * pool[i] + 0.1 * term
        return pool

    return _rollout(step), (list(_uniform(16, BATCH)),)


def layers(count: int):
    """Narrow dense layers with a normalisation, each with weights of its own."""

    def step(x, *weights):
        for w, b in weights:
            y = jnp.tanh(x @ w + b)
            x = 0.5 * x + (y - y.mean()) * lax.rsqrt((y * y).mean() + 1)
        return x

    weights = zip(_uniform(count, 4, 4) - 0.5, _uniform(count, 4), strict=True)
    return _rollout(step), (_uniform(BATCH, 4), *weights)


def joints(count: int):
    """Rigid-body code: small vectors that are sliced, stacked and updated."""

    def step(state):
        angles, point = state
        for k in range(count):
            c, s = jnp.cos(angles[k % 8]), jnp.sin(angles[k % 8])
            turned = jnp.stack([c * point[0] - s * point[1], s * point[0] + c * point[1], point[2]])
            point = 0.9 * turned + 0.05 * jnp.cross(turned, _uniform(count, 3)[k]) + 0.02
            angles = angles.at[(3 * k) % 8].add(0.1 / count * point[k % 3])
        return angles, point

    return _rollout(step), ((_uniform(BATCH, 8), _uniform(BATCH, 3)),)


def nested(depth: int):
    """Small jitted functions, each of which calls the next twice."""

    def twice(inner: Callable) -> Callable:
        return jax.jit(lambda x: inner(0.99 * inner(x)) + 0.01 * x)

    step = jax.jit(lambda x: 0.9 * jnp.sin(x) + 0.1)
    for _ in range(depth):
        step = twice(step)
    return _rollout(step, 10), (_uniform(BATCH),)


def carries(count: int):
    """Many arrays of state that never meet, as in a pytree of particles or of optimiser moments."""

    def step(state):
        return [x - 0.01 * (1 + k / count) * jnp.sin(x) for k, x in enumerate(state)]

    return _rollout(step), (list(_uniform(count, BATCH)),)


def whiles(count: int):
    """Many carries that are all treated alike, in a batched `while_loop`."""

    def step(state):
        return [state[0] + 0.3, *map(jnp.sin, state[1:])]

    def one(state):
        return lax.while_loop(lambda state: state[0] < 5, step, state)

    return jax.vmap(one), (list(_uniform(count, 64)),)


def noise(draws: int):
    """A stochastic step that splits its key for each draw."""

    def step(state):
        x, key = state
        for _ in range(draws):
            key, drawn = jax.random.split(key)
            x = 0.9 * x + 0.1 * jax.random.normal(drawn)
        return x, key

    def fn(x):
        return _rollout(step, 5)((x, jax.random.split(jax.random.key(0), BATCH)))[0]

    return fn, (_uniform(BATCH),)


def loops(count: int):
    """Many small loops, one after another."""

    def fn(x):
        for k in range(count):
            x = _rollout(lambda x, k=k: x - 0.01 * jnp.sin(x + k))(x)
        return x

    return fn, (_uniform(BATCH),)


def gradient(stages: int):
    """Reverse mode through `unrolled`."""
    return unrolled(stages)


def trajectory(stages: int):
    """One small system, with no batch."""

    def step(x, _):
        for k in range(stages):
            x = x + (jnp.roll(x, 1) * jnp.cos(x) - (1 + k / stages) * x + 1) / stages
        return x, None

    return lambda x: lax.scan(step, x, length=500)[0], (_uniform(12),)


def straight(count: int):
    """No loop, and nothing to gain."""

    def fn(x, w):
        for k in range(count):
            x = x + jnp.tanh(x @ w + k) / count
        return x

    return fn, (_uniform(64, 64), _uniform(64, 64) - 0.5)


class Family(NamedTuple):
    """`sizes` are a usual one, one of about ten times the equations, and perhaps a larger one."""

    make: Callable
    sizes: tuple[int, ...]
    is_differentiated: bool = False


FAMILIES = {
    family.make.__name__: family
    for family in (
        Family(unrolled, (30, 300, 3000)),
        Family(formulas, (100, 1000, 9000)),
        Family(layers, (25, 250)),
        Family(joints, (10, 100, 600)),
        Family(nested, (8, 11, 13)),
        Family(carries, (100, 1000)),
        Family(whiles, (100, 1000)),
        Family(noise, (10, 100)),
        Family(loops, (20, 200)),
        Family(gradient, (10, 100), is_differentiated=True),
        Family(trajectory, (40, 400)),
        Family(straight, (100, 1000)),
    )
}
