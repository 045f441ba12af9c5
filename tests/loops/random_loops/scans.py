"""Random bodies for `scan` and `fold`, under every policy, against `lax.scan`."""

import random

import jax
import numpy as np
from jax import lax

import jaxext as jx
from tests.loops.random_loops import bodies

POLICIES = [
    "False", "True", "'save_all'", "'offload'", "'nested'", "'full'", "Policy(nested=2)",
    "Policy(checkpoints=1)", "Policy(checkpoints=3)", "Policy(memory_budget='1MiB')",
    "Policy(memory_budget=offered)", "quoted", "quoted",
    "Policy(save_block_internals=['a'])",
    "Policy(save_block_internals=['a', 'b'], checkpoints=2)", "Policy(save_inputs='offload')",
    "Policy(save_block_internals=['a'], nested=True)", "Policy(offload_block_internals=['b'])",
    "Policy(save_carries='offload', checkpoints=2)", "jax.checkpoint_policies.dots_saveable",
]  # fmt: skip


def numbered(number):
    rng = random.Random(number)
    length = rng.choice([1, 2, 5, 7, 12, 64, 150])
    policy, effects = POLICIES[number % len(POLICIES)], bodies.EFFECTS + bodies.UNBATCHED_EFFECTS
    if "offload" in policy:  # JAX lowers no program with an ordered effect and host memory.
        effects = [x for x in effects if "ordered=False" in x or "log.count" in x]
    step, names = bodies.step_source(rng, "step(w, carry, x)", effects, length > 12)
    output = rng.choice(["None", names[-2], "x", f"({names[-1]}.sum(), x, k, 1.5)", "c"])
    return (
        f"length, reverse, unroll = {length}, {rng.random() < 0.3}, {rng.choice([1, 1, 1, 2])}\n"
        f"folds = {output == 'None'}\n"
        f"remat = lambda offered, quoted: {policy}\n"
        f"{step}\n    return carry, {output}\n"
    )


def attempt(number):
    source = numbered(number)
    ours = bodies.define(source, bodies.WITH_REFS)
    plain = bodies.define(source, bodies.WITH_ARRAYS)
    options = dict(reverse=ours["reverse"], unroll=ours["unroll"])

    def named(remat, w, c, xs):
        step = lambda carry, x: ours["step"](w, carry, x)
        if ours["folds"]:
            fold = jx.fold(lambda *args: step(*args)[0], "time", remat=remat, **options)
            return fold(bodies.start(c), xs), None
        return jx.scan(step, "time", remat=remat, **options)(bodies.start(c), xs)

    def reference(w, c, xs):
        return lax.scan(lambda carry, x: plain["step"](w, carry, x), bodies.start(c), xs, **options)

    def gradient(remat):
        return bodies.as_loss(lambda *args: named(remat, *args))

    rng = np.random.default_rng(number)
    draw = lambda: [rng.uniform(-0.9, 0.9, shape) for shape in ((4, 4), 4, (ours["length"], 4))]
    offered = quoted = None
    if "=offered" in source:
        report = jx.remat_report(lambda *args: named(True, *args), *draw())
        offered = min(plan.budget for plan in report.plans if not plan.host_memory)
    if ": quoted" in source:
        quoted = bodies.quoted_budget(gradient, *draw())
    remat = ours["remat"](offered, quoted)
    found, expected = bodies.compiled(gradient(remat)), bodies.compiled(bodies.as_loss(reference))
    for _ in range(8 if ours["length"] <= 12 and "log." not in source else 1):
        args = draw()
        result, effects = bodies.effects_of(ours, found, *args)
        bodies.assert_same(result, jax.block_until_ready(expected(*args)))
    jax.effects_barrier()
    # A loop that recomputes nothing is `lax.scan`, whose gradient drops `io_callback` on jax 0.10.
    if "log." in source and not (remat in (False, "save_all") and "log.io" in source):
        once = bodies.effects_of(plain, bodies.compiled(reference), *args)[1]
        bodies.assert_same_effects(source, effects, once)
    return ["scans"]
