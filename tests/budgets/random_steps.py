"""Seeded training steps: a model, an optimiser, and the ways in which people put them together."""

import dataclasses
import random
import sys
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import jaxext as jx
from tests.budgets.helpers import smallest_in

LAYERS = {
    "mlp": lambda w, x: x + jax.nn.gelu(x @ w[0]) @ w[1].T,
    "gated": lambda w, x: x + (jax.nn.silu(x @ w[0]) * (x @ w[1])) @ w[0].T,
    "normed": lambda w, x: x + jnp.tanh(jax.nn.standardize(x) @ w[0]) @ w[1].T,
    "attention": lambda w, x: x + jax.nn.softmax((x @ w[0]) @ (x @ w[1]).T) @ x,
}
OPTIMISERS = {
    "sgd": optax.sgd(0.1),
    "momentum": optax.sgd(0.1, 0.9),
    "adamw": optax.adamw(1e-3, eps=1e-2),
    "clipped": optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-3, eps=1e-2)),
}


@dataclasses.dataclass
class Example:
    """`make(block, mark)` gives the step, with those around each block and around its loss."""

    make: Callable
    args: tuple
    donated: tuple
    tolerance: float
    description: str


def same(fn):
    return fn


def example(seed):
    rng = random.Random(seed)
    kind, name = rng.choice(list(LAYERS)), rng.choice(list(OPTIMISERS))
    form = rng.choice(
        ["plain"] * 3 + ["scanned accumulation", "unrolled accumulation", "maml", "two"]
    )
    is_scanned, is_mixed, is_marked = (rng.random() < p for p in (0.35, 0.25, 0.6))
    width, depth = rng.choice([16, 32, 64]), rng.randint(2, 3 if form == "maml" else 6)
    rows, optimiser = rng.choice([16, 128, 256]), OPTIMISERS[name]

    def make(block, mark):
        layer, mark = block(LAYERS[kind]), mark if is_marked else same

        def loss(params, x):
            if is_mixed:
                params, x = jax.tree.map(lambda y: y.astype(jnp.bfloat16), (params, x))
            if is_scanned:
                x = lax.scan(lambda x, w: (layer(w, x), None), x, params)[0]
            for w in () if is_scanned else params:
                x = layer(w, x)
            return (x.astype(jnp.float32) ** 2).mean(), lax.stop_gradient(x.mean(0))

        gradient = jax.grad(mark(loss), has_aux=True)

        def adapted(params, batch):
            inner = gradient(params, batch[0])[0]
            return loss(jax.tree.map(lambda w, g: w - 0.01 * g, params, inner), batch[1])

        def accumulate(total, x, params):
            found, statistics = gradient(params, x)
            return jax.tree.map(jnp.add, total, found), statistics

        def step(params, state, running, batch):
            zeros = jax.tree.map(jnp.zeros_like, params)
            if form == "maml":
                grads, seen = jax.grad(mark(adapted), has_aux=True)(params, batch)
            elif form == "scanned accumulation":
                grads, seen = lax.scan(lambda g, x: accumulate(g, x, params), zeros, batch)
            else:
                grads, seen = gradient(params, batch[0])
            if form == "unrolled accumulation":
                grads, seen = accumulate(grads, batch[1], params)
            if form == "two":  # As a critic is trained after an actor.
                params = jax.tree.map(lambda w, g: w - 0.01 * g, params, grads)
                grads, seen = gradient(params, batch[1])
            updates, state = optimiser.update(grads, state, params)
            running = 0.9 * running + 0.1 * seen.reshape(-1, width).mean(0)
            return optax.apply_updates(params, updates), state, running

        return step

    def normal(*shape, scale=1.0):
        return jnp.asarray(np.random.default_rng([seed, *shape]).normal(0, scale, shape), "float32")

    stacked = [normal(depth, width, 2 * width + k, scale=0.05)[..., : 2 * width] for k in range(2)]
    params = stacked if is_scanned else [[w[k] for w in stacked] for k in range(depth)]
    args = params, optimiser.init(params), jnp.zeros(width), normal(2, rows, width)
    donated = rng.choice([(), (0, 1), (0, 1, 2)])
    words = [kind, name, form, f"{depth} × {rows} × {width}", f"donates {donated}"]
    words += ["scanned"] * is_scanned + ["mixed"] * is_mixed + ["marked"] * is_marked
    return Example(make, args, donated, 5e-2 if is_mixed else 1e-4, ", ".join(words))


def check(seed):
    """A budget that plain JAX or a hand placement meets is met. A smaller one may be refused."""
    case, rng = example(seed), random.Random(-seed)

    def run(step):
        compiled = jax.jit(step, donate_argnums=case.donated).lower(*case.args).compile()
        found = compiled(*jax.tree.map(jnp.copy, case.args))
        return found, compiled.memory_analysis().temp_size_in_bytes

    def within(budget):
        step = case.make(same, jx.checkpoint)
        return run(jx.checkpoint(step, memory_budget=budget, donate_argnums=case.donated))

    expected, plain = run(case.make(same, same))
    known = min(plain, run(case.make(jax.checkpoint, same))[1])
    budget = rng.choice([known, known, (known + plain) // 2, plain, known // 2, known // 8])
    try:
        found, memory = within(budget)
    except ValueError as error:
        assert budget < known, f"{case.description}: {known} bytes would do. {error}"
        found, memory = within(budget := smallest_in(error))
    assert memory <= budget, case.description
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(x, y, 0, case.tolerance * max(np.abs(y).max(), 1e-3))


if __name__ == "__main__":
    count, first = map(int, [*sys.argv[1:], 0][:2])
    for seed in range(first, first + count):
        try:
            check(seed)
        except AssertionError as error:
            print(f"Seed {seed} failed. {error}", flush=True)
        jax.clear_caches()
