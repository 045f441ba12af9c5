"""Random `while` loops, alone and in batches, against a `lax.scan` for each element.

One element takes no step, and the body may have no finite derivative on a step that is not taken.
"""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxext as jx
from tests.loops.random_loops import bodies

POLICIES = ["None", "None", "'full'", "True", "'nested'", "Policy(checkpoints=3)", "quoted"]
WAYS = ["while_loop"] * 3 + ["fuse outside", "fuse inside", "checkpoint"]
BATCHES = ["none", "grad of vmap", "grad of vmap", "vmap of grad", "two vmaps"]
#: Neither these nor their derivatives are finite once the counter `k` has reached `n`.
POLES = [
    "{a} + w[0] / (n - k)",
    "w @ jnp.log((n - k) * (2 + {a}))",
    "{a} * jnp.sqrt(n * (2 + x * w[1]))",
    "{a} + {b}",
]


def numbered(number):
    rng = random.Random(f"while {number}")
    way, batch, most = rng.choice(WAYS), rng.choice(BATCHES), rng.choice([3, 3, 9, 40, 600])
    effects = bodies.EFFECTS + bodies.UNBATCHED_EFFECTS * (batch == "none")
    head = "step(w, x, n, carry)"
    step, _ = bodies.step_source(rng, head, effects, most > 9, [rng.choice(POLES)])
    return (
        f"way, batch, most = {way!r}, {batch!r}, {most}\n"
        f"remat = lambda quoted: {rng.choice(POLICIES) if way == 'while_loop' else None}\n"
        f"{step}\n    return carry\n"
    )


def _mapped(batch, one):
    """A function of four elements, which share `w`."""
    if batch == "none":
        return lambda w, c, x, n: one(w, c[0], x[0], n[0])
    vmap = functools.partial(jax.vmap, in_axes=(None, 0, 0, 0))
    if batch != "two vmaps":
        return vmap(one)
    return lambda w, *own: vmap(vmap(one))(w, *(y.reshape(2, 2, *y.shape[1:]) for y in own))


def attempt(number):
    source = numbered(number)
    ours = bodies.define(source, bodies.WITH_REFS)
    plain = bodies.define(source, bodies.WITH_ARRAYS)
    way, batch, most = ours["way"], ours["batch"], ours["most"]

    def solve(names, loop, w, c, x, n):
        step = functools.partial(names["step"], w, x, n)
        return loop(lambda carry: carry[2] < n, step, bodies.start(c))

    def gradient(remat):
        one = functools.partial(solve, ours, lax.while_loop)
        if way == "while_loop":
            loop = functools.partial(jx.while_loop, remat=remat, max_steps=most)
            one = functools.partial(solve, ours, loop)
        elif way == "fuse inside":
            one = jx.fuse(one)
        wrap = {
            "fuse outside": jx.fuse,
            "checkpoint": jx.checkpoint(memory_budget="1GiB"),
        }.get(way, lambda f: f)
        if batch != "vmap of grad":
            return bodies.as_loss(wrap(_mapped(batch, one)))

        def summed(*args):
            (loss, results), (of_w, *others) = _mapped(batch, bodies.as_loss(wrap(one)))(*args)
            return (loss.sum(), results), (of_w.sum(0), *others)

        return summed

    def bounded(cond, step, carry):
        carry = jax.tree.map(jnp.asarray, carry)
        maybe = lambda carry, _: (lax.cond(cond(carry), step, lambda x: x, carry), None)
        return lax.scan(maybe, carry, length=most)[0]

    def reference(w, *own):
        one = functools.partial(solve, plain, bounded, w)
        if batch == "none":
            return one(*(y[0] for y in own))
        results = lax.map(lambda element: one(*element), own)
        shape = (2, 2) if batch == "two vmaps" else (4,)
        return jax.tree.map(lambda y: y.reshape(*shape, *y.shape[1:]), results)

    rng = np.random.default_rng(number)
    args = [rng.uniform(-0.9, 0.9, (4, 4)) for _ in range(3)]
    args.append(np.array([most, 0, 1, rng.integers(most)]))
    quoted = bodies.quoted_budget(gradient, *args) if ": quoted" in source else None
    found = bodies.compiled(gradient(ours["remat"](quoted)))
    result, effects = bodies.effects_of(ours, found, *args)
    bodies.assert_same(
        result, plain["log"].of(bodies.compiled(bodies.as_loss(reference)), *args)[0]
    )
    if "log." in source:
        forward = _mapped(batch, functools.partial(solve, plain, lax.while_loop))
        once = bodies.effects_of(plain, bodies.compiled(forward), *args)[1]
        bodies.assert_same_effects(source, effects, once)
    return ["while loops"]
