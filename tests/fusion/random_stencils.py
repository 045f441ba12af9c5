"""Random programs on large grids, with shifts, fields, edges and totals, in each kind of loop."""

import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

SHAPES = [
    (70001,),
    (2**16,),
    (130, 131),
    (257, 256),
    (9, 8000),
    (3, 70, 90),
    (2, 128, 260),
    (120, 118, 3),
    (40, 41, 42),
    (3, 20, 24, 17),
    (18, 20, 64, 2),
]


def _along(axis, index):
    return (slice(None),) * axis + (index,)


def _operation(rng, shape):
    """A smooth function of two grids, which gives a third of about their size."""
    axis, k = rng.randrange(len(shape)), rng.choice([1, 1, 2])
    n, short = shape[axis], min(range(len(shape)), key=shape.__getitem__)
    k, mode = min(k, n - 1), rng.choice(["constant", "edge", "wrap", "reflect"])
    widths = [(k, k) if a == axis else (0, 0) for a in range(len(shape))]
    inner = tuple(slice(1, -1) if m > 3 else slice(None) for m in shape)

    def padded(x, y):
        wide = jnp.pad(x * y, widths, mode)
        return wide[_along(axis, slice(2 * k, None))] - wide[_along(axis, slice(n))] / 2

    def fields(x, y):
        if shape[short] > 3:
            return jnp.concatenate([x[: shape[0] // 3], -y[shape[0] // 3 :]]) / 2 + y / 3
        count, other = shape[short], axis % (len(shape) - 1)
        parts = [x[_along(short, (j + 1) % count)] for j in range(count)]
        return y / 2 + jnp.stack(
            [jnp.roll(u, j - 1, other) - u / 3 for j, u in enumerate(parts)], short
        )

    return rng.choice(
        [
            lambda x, y: jnp.roll(x, k, axis) - jnp.roll(x, -1, axis) / 2 + y / 4,
            lambda x, y: jnp.roll(x - y, (1, -k), (0, -1)) / 2,
            padded,
            fields,
            lambda x, y: jnp.diff(jnp.pad(jnp.diff(x, axis=axis), widths), axis=axis)[
                _along(axis, slice(n))
            ],
            lambda x, y: jnp.gradient(x, axis=axis) * y,
            lambda x, y: x.at[inner].add(y[inner] / 2),
            lambda x, y: x.at[_along(axis, 0)].set(-y[_along(axis, -1)]),
            lambda x, y: jnp.flip(x, axis) * 0.9,
            lambda x, y: jnp.sin(x + y),
            lambda x, y: y,
            lambda x, y: x * jnp.cos(jnp.vdot(x, y - 1) / x.size),
            lambda x, y: x / (1 + jnp.linalg.norm((x - y).ravel()) / x.size**0.5),
            lambda x, y: x - y.mean(axis, keepdims=True) + jnp.sin(x).mean(),
        ]
    )


def _loops(step, count):
    def until(state):
        turns = count + (state[0].ravel()[0] > 9)
        return lax.fori_loop(0, turns, lambda _, s: step(s), state)

    def calling_back(state):
        def body(_, s):
            one = jax.pure_callback(
                np.ones_like, jnp.zeros((), s[0].dtype), lax.stop_gradient(s[0].ravel()[0])
            )
            return step((s[0] * one, *s[1:]))

        return lax.fori_loop(0, count, body, state)

    def counted(state):
        return lax.scan(lambda s, _: (step(s), s[0].ravel()[:3]), state, length=count)

    def twice(state):
        first = counted(state)[0]
        return first, counted(first[::-1])

    return [step, step, counted, counted, twice, calling_back, until]


def random_stencil(seed, shapes=SHAPES):
    """A function of one argument, that argument, and whether JAX can take its gradient."""
    rng = random.Random(seed)
    shape, size = rng.choice(shapes), rng.randint(1, 3)
    moves = [(_operation(rng, shape), rng.random(), rng.random()) for _ in range(rng.randint(1, 6))]
    kept = [rng.random() ** 3 for _ in range(size - 1)]

    def step(state):
        values = list(state)
        for move, i, j in moves:
            values.append(move(values[-1 - int(i * i * len(values))], values[int(j * len(values))]))
        return values[-1], *(values[-1 - int(i * len(values))] for i in kept)

    loops = _loops(step, rng.choice([0, 1, 2, 3, 4, 5]))
    state = np.random.default_rng(seed).uniform(-1, 1, (size, *shape)).astype(np.float32)
    return (f := rng.choice(loops)), tuple(state), f is not loops[-1]
