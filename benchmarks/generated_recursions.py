"""Seeded recursions on a few numbers, as in filters, samplers and models of time series.

A step makes a term from its input, mixes that into the state, and reads a result from the state.
"""

import dataclasses
import random

import jax
import jax.numpy as jnp
import numpy as np
from generated_programs import Generated
from jax import lax
from jax.scipy import special


def _newton(x, w):
    return lax.fori_loop(0, 4, lambda _, y: y - (y**3 + y - x) / (3 * y**2 + 1), x)


def _halved(x, w):
    """The number of turns depends on the data."""
    large = lax.stop_gradient(jnp.abs(x).sum() * 9)
    count = lax.while_loop(lambda s: s[0] > 1, lambda s: (s[0] / 2, s[1] + 1), (large, 0))[1]
    return x + 0.01 * count.astype(x.dtype)


#: Each takes some numbers and a vector of eight weights.
FUNCTIONS = {
    "scale": lambda x, w: w[0] * x + w[1],
    "square": lambda x, w: w[2] * x * x,
    "ratio": lambda x, w: x / (1 + x * x),
    "root": lambda x, w: jnp.sqrt(1 + x * x) - 1,
    "tanh": lambda x, w: jnp.tanh(w[3] * x),
    "wave": lambda x, w: jnp.cos(x) * jnp.exp(-x * x),
    "density": lambda x, w: jnp.log1p(x * x / (2 + w[4])),
    "log gamma": lambda x, w: special.gammaln(2 + jnp.abs(x)),
    "softmax": lambda x, w: jax.nn.softmax(x.ravel()).reshape(x.shape) - x / 2,
    "reverse": lambda x, w: jnp.flip(x) * w[5],
    "product": lambda x, w: jnp.tanh(jnp.dot(x, x.T) * x),
    "lookup": lambda x, w: x * jnp.interp(x, jnp.linspace(-2, 2, 8, dtype=x.dtype), w),
    "branch": lambda x, w: lax.cond(x.sum() > 0.5, lambda: jnp.sin(x), lambda: x * w[6]),
    "Newton": _newton,
    "halving": _halved,
}
#: Each takes the state and a term. They forget the past, so that rounding errors do not grow.
MIXTURES = {
    "average": lambda s, x: 0.8 * s + 0.2 * x,
    "gate": lambda s, x: s + jax.nn.sigmoid(x) * (x - s),
    "gain": lambda s, x: s + (x - s) / (2 + s * s),
    "peak": lambda s, x: jnp.maximum(0.9 * s, x),
    "neuron": lambda s, x: jnp.tanh(0.5 * jnp.flip(s) + x),
    "delay": lambda s, x: x,
    "none": None,
}
_NOISES = "none", "none", "none", "split keys", "folded key", "carried key"
_RESULTS = "stack", "total", "largest", "written", "histogram"


def generate(seed: int, longest: int = 30_000) -> Generated:
    rng = random.Random(seed)
    dtype = rng.choice([np.float32, np.float32, np.float64])
    shape = rng.choice([(), (), (), (2,), (3,), (4,), (7,), (2, 2), (3, 3), (12,)])
    steps, batch = int(8 * (longest / 8) ** rng.random() ** 0.5), rng.choice([0, 0, 0, 2, 3, 6])
    noise, result, reverse = rng.choice(_NOISES), rng.choice(_RESULTS), rng.random() < 0.2
    is_differentiated = rng.random() < 0.3
    is_traced = not is_differentiated and rng.random() < 0.2  # The number of steps is data.
    mixtures = rng.choices(list(MIXTURES), k=rng.choice([1, 1, 2, 3]))
    names = [rng.choices(list(FUNCTIONS), k=rng.randint(0, 2)) for _ in range(len(mixtures) + 1)]

    def through(names, x, w):
        for name in names:
            x = FUNCTIONS[name](x, w)
        return x

    def run(xs, w, count):
        first = jax.random.key(seed)
        keys = jax.random.split(first, steps)

        def step(carry, inputs):
            (states, key, kept), (i, x, own_key) = carry, inputs
            if noise == "carried key":
                key, own_key = jax.random.split(key)
            elif noise == "folded key":
                own_key = jax.random.fold_in(key, i)
            if noise != "none":
                x += 0.3 * jax.random.normal(own_key, shape, dtype)
            new = []
            for state, mixture, before in zip(states, mixtures, names, strict=False):
                x = through(before, x, w)
                new.append(x := MIXTURES[mixture](state, x) if MIXTURES[mixture] else x)
                x = (x + state) / 2 if MIXTURES[mixture] else x
            y = through(names[-1], x, w)
            if result == "total":
                kept += y.sum()
            elif result == "largest":
                kept = jnp.maximum(kept, y.max())
            elif result == "written":
                kept = kept.at[i].set(y.sum())
            elif result == "histogram":
                kept = kept.at[i * 7 % 10].add(y.sum())
            return (new, key, kept), y if result == "stack" else None

        kept = jnp.zeros({"written": steps, "histogram": 10}.get(result, ()), dtype)
        start = [xs[0]] * len(mixtures), first, kept
        if is_traced:
            end = lax.fori_loop(0, count, lambda i, c: step(c, (i, xs[i], keys[i]))[0], start)
            return end[::2]
        end, ys = lax.scan(step, start, (jnp.arange(steps), xs, keys), reverse=reverse)
        return end[::2], ys

    def program(xs, w, count):
        return jax.vmap(run, (0, None, None))(xs, w, count) if batch else run(xs, w, count)

    def gradient(fn):
        return jax.grad(lambda *args: sum(x.sum() for x in jax.tree.leaves(fn(*args))), (0, 1))

    numbers = np.random.default_rng(seed)
    xs, w = (numbers.uniform(-1, 1, x).astype(dtype) for x in ((batch or 1, steps, *shape), 8))
    words = [f"{steps} steps of {np.dtype(dtype)}{list(shape)}", f"batch {batch}", result, noise]
    words += [
        x for pair in zip(names, [*mixtures, "end"], strict=True) for x in (*pair[0], pair[1])
    ]
    words += ["gradient"] * is_differentiated + ["traced"] * is_traced
    args = [xs if batch else xs[0], w, np.int32(steps - seed % 3)]
    made = Generated(program, args, dtype == np.float64, not is_traced, ", ".join(words))
    return dataclasses.replace(made, transform=gradient) if is_differentiated else made
