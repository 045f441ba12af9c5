"""`jx.checkpoint` beside `jax.checkpoint` on each block, and `jx.while_loop` beside Equinox's loop.

python benchmarks/budgets.py [transformer unet while_loop planning ...]
"""

import argparse
import contextlib
import re
import time

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import optax
from budget_models import MODELS, normal, same, transformer
from timing import Targets, compiled, race, table

import jaxext as jx

MIB = 2**20


def budgeted(loss, args, budget):
    """The compiled gradient, or the smallest budget if this one is refused."""
    try:
        return compiled(jax.value_and_grad(jx.checkpoint(loss, memory_budget=budget)), args)
    except ValueError as error:
        return int(re.findall(r"would is (\d+) bytes", str(error))[0])


def models(chosen, targets, rounds):
    rows = []
    for model in chosen:
        (loss, args), name = model(), model.__name__
        plain = compiled(jax.value_and_grad(loss), args)
        hand = compiled(jax.value_and_grad(model(jax.checkpoint)[0]), args)
        budgets = {f"1/{n}": plain.memory // n for n in (2, 4, 8)}
        budgets |= {"hand's": hand.memory, "twice hand's": 2 * hand.memory}
        found = {label: budgeted(loss, args, budget) for label, budget in budgets.items()}
        fitting = {label: x for label, x in found.items() if not isinstance(x, int)}
        # The gradient of attention's key bias is zero, so what is computed is all rounding.
        race({"plain": plain, "hand": hand, **fitting}, rounds, 1e-3, noise=1e-8)
        for label, budget in budgets.items():
            if label in fitting:
                targets.at_most(f"{name}, memory over {label}", found[label].memory / budget, 1)
            else:
                targets.at_most(f"{name}, refused at {label}", budget / hand.memory, 0.999)
        if "hand's" in fitting:
            targets.at_most(f"{name}, time over hand's", found["hand's"].median / hand.median, 1)
        cell = lambda x: (
            f"needs {x / MIB:.3g}" if isinstance(x, int) else f"{x.memory / MIB:.3g}, {x}"
        )
        slowest = max(x.first_call for x in fitting.values())
        targets.at_most(f"{name}, first call", slowest, 2 * plain.first_call + 1, " s")
        rows.append(
            [name, *map(cell, [plain, hand, *found.values()])]
            + [f"{plain.first_call:.1f}, {slowest:.1f}"]
        )
    header = ["Model", "Plain", "By hand", "1/2", "1/4", "1/8", "Hand's", "Twice hand's"]
    table("Temporaries in MiB, and ms", [*header, "First call in s: plain, ours"], rows)


def while_loops(targets, rounds):
    w, start = normal(64, 64, scale=0.1), normal(16, 64)

    def gradient(loop):
        def loss(w, end):
            step = lambda state: (state[0] + 1, jnp.tanh(state[1] @ w + start))
            return loop(lambda state: state[0] < end, step, (0, start))[1].sum()

        return jax.value_and_grad(loss)

    loops = {
        "Equinox": lambda *args: eqxi.while_loop(*args, max_steps=100_000, kind="checkpointed"),
        "jaxext": lambda *args: jx.while_loop(*args, max_steps=100_000),
    }
    cases = {
        "300 steps": (lambda fn: fn, jnp.array(300)),
        "100 to 400 steps, under `vmap`": (
            lambda fn: jax.vmap(fn, (None, 0)),
            jnp.linspace(100, 400, 8).astype(int),
        ),
    }
    rows = []
    for name, (wrap, end) in cases.items():
        found = {label: compiled(wrap(gradient(loop)), (w, end)) for label, loop in loops.items()}
        race(found, rounds)
        ratio = found["jaxext"].median / found["Equinox"].median
        targets.at_most(f"{name}, time over Equinox's", ratio, 1)
        rows.append([name, *(f"{x.memory / MIB:.3g}, {x}" for x in found.values())])
    table("A loop of at most 100,000 steps: MiB, and ms", ["Loop", *loops], rows)


def planning(targets):
    """A whole step with AdamW and donation, in the memory of `jax.checkpoint` on each layer."""
    optimiser, rows = optax.adamw(1e-3), []

    def first_call(layers, block=same, budget=None):
        loss, (params, *data) = transformer(block, layers)

        def step(params, state, *data):
            updates, state = optimiser.update(jax.grad(loss)(params, *data), state, params)
            return optax.apply_updates(params, updates), state

        args = params, optimiser.init(params), *data
        fn = jx.checkpoint(step, memory_budget=budget, donate_argnums=(0, 1)) if budget else step
        jax.clear_caches()
        start, memory = time.perf_counter(), 0
        with contextlib.suppress(*[ValueError] * (budget == 1)):
            found = jax.jit(fn, donate_argnums=(0, 1)).lower(*args).compile()
            memory = found.memory_analysis().temp_size_in_bytes
        return time.perf_counter() - start, memory

    for layers in 12, 48:
        plain, hand = first_call(layers), first_call(layers, jax.checkpoint)
        ours, refusal = first_call(layers, budget=hand[1]), first_call(layers, budget=1)[0]
        for what, seconds in ("a budget", ours[0]), ("a refusal", refusal):
            targets.at_most(f"{what} on {layers} layers", seconds, 2 * plain[0] + 1, " s")
        cells = [f"{memory / MIB:.3g} / {seconds:.1f}" for seconds, memory in (plain, hand, ours)]
        rows.append([layers, *cells, f"{refusal:.1f}"])
    header = ["Layers", "Plain", "By hand", "The hand's memory", "A refusal"]
    table("A step's temporaries in MiB, and the seconds to compile it", header, rows)


def main():
    names = [*(model.__name__ for model in MODELS), "while_loop", "planning"]
    parser = argparse.ArgumentParser(description=str(__doc__).splitlines()[0])
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(names)} (default: all)")
    parser.add_argument("--rounds", type=int, default=7)
    options, targets = parser.parse_args(), Targets()
    if unknown := set(options.names) - set(names):
        parser.error(f"there is no benchmark named {unknown.pop()}")
    wanted = options.names or names
    if chosen := [model for model in MODELS if model.__name__ in wanted]:
        models(chosen, targets, options.rounds)
    if "while_loop" in wanted:
        while_loops(targets, options.rounds)
    if "planning" in wanted:
        planning(targets)
    targets.report()


if __name__ == "__main__":
    main()
