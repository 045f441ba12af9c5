"""Seeded programs on one whole array, whose stages mix positions along any axis.

They gather, scatter, normalise, shift and regroup, as code on graphs, meshes and tables does.
"""

import math
import random

import jax
import jax.numpy as jnp
import numpy as np
from generated_programs import Generated
from jax import lax


def _along(v, x, axis):
    """A vector, shaped to broadcast along one axis of `x`."""
    return v.reshape([-1 if a == axis else 1 for a in range(x.ndim)])


def _groups(x):
    return max(len(x) // 8, 1)


def _segment_softmax(x, axis, picks):
    group = picks[0] % _groups(x)
    top = lax.stop_gradient(jax.ops.segment_max(x, group, _groups(x)))
    weights = jnp.exp(x - top[group])
    return weights / jax.ops.segment_sum(weights, group, _groups(x))[group]


def _pooled(reduce):
    def stage(x, axis, picks):
        group = picks[0] % _groups(x)
        return x - 0.1 * reduce(x, group, _groups(x))[group]

    return stage


def _padded(x, axis, picks):
    wide = jnp.pad(x, [(int(a == axis),) * 2 for a in range(x.ndim)], "edge")
    return lax.slice_in_dim(wide, 2, None, axis=axis) - lax.slice_in_dim(wide, 0, -2, axis=axis)


def _halves(x, axis, picks):
    first, second = jnp.split(x, [x.shape[axis] // 2], axis)
    return jnp.concatenate([jnp.tanh(second), 0.5 * first], axis)


def _coarse(x, axis, picks):
    fine = jnp.repeat(lax.slice_in_dim(x, 0, None, 2, axis), 2, axis)
    return x - 0.5 * lax.slice_in_dim(fine, 0, x.shape[axis], axis=axis)


def _window(x, axis, picks):
    part = lax.dynamic_slice_in_dim(x, picks[axis][0], (x.shape[axis] + 1) // 2, axis)
    return lax.dynamic_update_slice_in_dim(x, jnp.sin(part), picks[axis][-1], axis)


def _mixed(x, axis, picks):
    n = x.shape[-1]
    matrix = jnp.cos(jnp.outer(picks[-1][:64], jnp.arange(min(n, 64)))) / 8
    return x.at[..., :64].add(x[..., :64] @ matrix)


def _harmonics(x, axis, picks):
    return jnp.sin(x[..., None] * jnp.arange(1.0, 4)).mean(-1) / 2


#: Each takes the array, an axis, and random positions along each axis.
STAGES = {
    "tanh": lambda x, axis, picks: jnp.tanh(x),
    "silu": lambda x, axis, picks: jax.nn.silu(x),
    "select": lambda x, axis, picks: jnp.where(x > 0, x, 0.1 * x * x),
    "scale": lambda x, axis, picks: x * _along(jnp.cos(picks[axis]), x, axis),
    "mask": lambda x, axis, picks: jnp.where(_along(picks[axis] % 3 > 0, x, axis), x, 0.1),
    "standardise": lambda x, axis, picks: jax.nn.standardize(x, axis, epsilon=0.1),
    "softmax": lambda x, axis, picks: x * jax.nn.softmax(x, axis) + 0.5 * x,
    "length": lambda x, axis, picks: x / jnp.sqrt(1 + (x * x).mean(axis, keepdims=True)),
    "peak": lambda x, axis, picks: x - 0.5 * x.max(axis, keepdims=True),
    "whole mean": lambda x, axis, picks: x - x.mean(),
    "running mean": lambda x, axis, picks: x + jnp.cumsum(x, axis) / x.shape[axis],
    "roll": lambda x, axis, picks: 0.5 * (x + jnp.roll(x, 1, axis)),
    "flip": lambda x, axis, picks: x * jnp.tanh(jnp.flip(x, axis)),
    "pad": _padded,
    "halves": _halves,
    "coarse": _coarse,
    "window": _window,
    "regroup": lambda x, axis, picks: jnp.moveaxis(x, axis, -1).reshape(x.shape),
    "take": lambda x, axis, picks: 0.5 * (x + jnp.take(x, picks[axis], axis)),
    "messages": lambda x, axis, picks: x.at[picks[0]].add(0.1 * jnp.tanh(x - x[picks[0][::-1]])),
    "segment sum": _pooled(jax.ops.segment_sum),
    "segment max": _pooled(jax.ops.segment_max),
    "segment softmax": _segment_softmax,
    "table": lambda x, axis, picks: x + jnp.full(x.shape, 0.1)[picks[0]],
    "interpolate": lambda x, axis, picks: jnp.interp(
        x, jnp.arange(-4.0, 5), jnp.sin(jnp.arange(9))
    ),
    "one hot": lambda x, axis, picks: x + (_along(picks[axis], x, axis) == picks[axis][0]),
    "product": _mixed,
    "harmonics": _harmonics,
}


def generate(seed: int) -> Generated:
    rng = random.Random(seed)
    sides = [2, 3, 3, 4, 5, 8, 10, 16, 24, 32, 64, 100]
    item = rng.choices(sides, k=rng.choice([0, 1, 1, 1, 2, 2, 3]))
    steps = rng.choice([0, 0, 4, 20])
    size = 2 ** rng.uniform(16, 21) / max(steps, 1)
    shape = [max(int(size / math.prod(item)), 2), *item]
    stages = [(rng.choice([*STAGES]), rng.randrange(len(shape))) for _ in range(rng.randint(2, 4))]
    is_differentiated = rng.random() < 0.5

    def step(x, picks):
        for name, axis in stages:
            x = STAGES[name](x, axis, picks)
        return x

    def run(x, picks):
        return lax.fori_loop(0, steps, lambda _, x: step(x, picks), x) if steps else step(x, picks)

    def gradient(fn):
        return jax.grad(lambda *args: (fn(*args) ** 2).sum())

    numbers = np.random.default_rng(seed)
    picks = [numbers.integers(0, n, n, np.int32) for n in shape]
    args = [numbers.uniform(-1, 1, shape).astype(np.float32), picks]
    words = [f"{shape} × {steps}", *(f"{name} {axis}" for name, axis in stages)]
    words += ["gradient"] * is_differentiated
    transform = gradient if is_differentiated else lambda fn: fn
    return Generated(run, args, False, True, ", ".join(words), transform)
