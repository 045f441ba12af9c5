"""Random chains of gathers and scatters, with and without `fuse`. The values are whole numbers.

`python -m tests.fusion.random_graphs 0 2000` runs those seeds.
"""

import random
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxext as jx
from jaxext._compiler.costs import rates

ROWS = [(), (), (1,), (2,), (3,), (4,), (5,), (8,), (19,), (32,), (2, 3), (3, 8)]


def draw(seed):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    nodes, edges = rng.choice([5, 32, 64, 700, 5000]), rng.choice([9, 64, 300, 2049, 20_000])
    row, dtype = rng.choice(ROWS), rng.choice(["float32"] * 4 + ["int32", "int8", "complex64"])
    fns = ["add"] * 3 + ["subtract"] + ["max", "min"] * (dtype != "complex64")
    moves = [
        (rng.random(), rng.choice(fns), rng.choice(["clip", "drop"]), *rng.choices(range(9), k=4))
        for _ in range(rng.randint(1, 5))
    ]
    factor, returned = rng.randint(1, 200), rng.sample(range(9), 2)

    def step(x, ends):
        places = [ends[0], ends[1], ends[0] * factor % nodes, jnp.abs(ends[1]) & 31]
        tables, rows = [x, jnp.zeros_like(x)], [x.at[ends[0]].get(mode="clip")]
        for chance, fn, mode, a, b, c, d in moves:
            table, at = tables[-1 - a % len(tables)], places[b % 4]
            y, z = (rows[-1 - k % len(rows)] for k in (c, d))
            if chance < 0.3:
                rows.append(y - table.at[at].get(mode="fill", fill_value=1))
            elif chance < 0.4:
                rows.append(jnp.flip(y, -1 if row else ()) + z)
            elif chance < 0.5:
                tables.append(getattr(table.at[at], fn)(x[0], mode=mode))
            else:
                tables.append(getattr(table.at[at], fn)(y, mode=mode))
        return [tables[-1], *((tables + rows)[k % len(tables + rows)] for k in returned)]

    def looped(x, ends):
        small = lambda x: x % 7 if dtype != "complex64" else jnp.sign(x.real).astype(dtype)
        return lax.fori_loop(0, 2, lambda _, x: small(step(x, ends)[0]), x)

    f, x = rng.choice([step, step, looped]), numbers.integers(-1, 2, (nodes, *row)).astype(dtype)
    ends = numbers.integers(-nodes - 2, nodes + 2, (2, edges), np.int32)
    if rng.random() < 0.3:
        batch = rng.choice([2, 9])
        axes = rng.choice([(0, None), (None, 0), (0, 0)])
        x = np.stack([np.roll(x, k, 0) for k in range(batch)]) if axes[0] == 0 else x
        ends = np.stack([ends + k for k in range(batch)]) if axes[1] == 0 else ends
        f = jax.vmap(f, axes)
    return f, (x, ends), dtype == "float32" and rng.random() < 0.4


def check(seed):
    f, args, has_gradient = draw(seed)

    def run(f):
        loss = lambda *args: sum((y * (jnp.sign(y) + 2)).sum() for y in jax.tree.leaves(f(*args)))
        return jax.tree.leaves(jax.jit(jax.grad(loss) if has_gradient else f)(*args))

    with mock.patch.multiple(rates, MARGIN=0, LOOP_MARGIN=0, LEAST_SECONDS=0):
        for x, y in zip(run(jx.fuse(f)), run(f), strict=True):
            # A long sum may pass 2**24, and a gradient is shared among ties.
            largest = np.abs(np.nan_to_num(y)).max()
            slack = 1e-3 * largest if has_gradient or largest > 2**22 else 0
            np.testing.assert_allclose(x, y, 0, slack * (y.dtype.kind != "i"), err_msg=f"{seed}")


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:])):
        check(seed)
