"""Write random loops over a batch, of the kinds in which cutting the batch could show.

`x` has a row of two small integers for each element, and the rows of the two halves of the batch
nearly cancel. So JAX takes every sum over the batch exactly, in whatever order.
"""

import random

MOVES = ["x[:, ::-1]", "-x", "-x[:, ::-1]", "jnp.where(first, x, -x)", "jnp.roll(x, 1, 1)"]
SUMS = [
    "x[:, 0].sum()",
    "x.sum()",
    "abs(x).sum() - size",
    "x[:, 0].sum() - x[:, 1].sum() / 2",
    "jnp.ones(len(x)) @ x[:, 1]",
    "x.sum(0)[n % 2]",
    "jnp.zeros(3).at[rows % 3].add(x[:, 0]).sum()",
    "jnp.where(first, 1.0, x.sum())",
    "x.astype(int).sum().astype(x.dtype)",
]
UPDATES = [
    *["acc + s"] * 3,
    "s - acc",
    "acc + 0.1 * s",
    "acc - s / w",
    "acc + (s - 1) * w",
    "0.99 * acc + s",
    "acc + acc + (s - s)",
    "jnp.where(n % 3 == 0, acc, acc + s)",
    "lax.cond(n % 5 == 0, lambda: acc + s, lambda: acc)",
    "lax.fori_loop(0, 2, lambda _, acc: acc + s * w, acc)",
    "jnp.maximum(acc, s)",
    "acc + jnp.sqrt(abs(s))",
]
RECORDS = [
    "h",
    "h.at[n % 40].set(s)",
    "h.at[n % 3].add(s)",
    "jnp.where(s > 0, h.at[n].set(acc), h)",
    "h + (x[:, 1:] * (jnp.arange(len(h)) % 2)).sum(0)",
]
#: Each element's `fuel` falls by one at each step, and a check fails where it is at some level.
CHECKS = [
    "fuel = eqx.error_if(fuel, (fuel == {level}).any(), '<<{name}>>')",
    "fuel = jax.vmap(lambda f: eqx.error_if(f, f == {level}, '<<{name}>>'))(fuel)",
    "fuel = jax.vmap(lambda f: eqx.branched_error_if(f, f == {level}, f // 99, MESSAGES))(fuel)",
    "fuel = eqx.error_if(fuel, (n == 2) & (fuel[0] < 9), '<<{name}>>')",
    "fuel = jax.vmap(lambda f: eqx.error_if(f, f == {level}, '', on_error='nan'))(fuel)",
]
EFFECTS = [
    "jax.debug.callback(say, n, ordered=True)",
    "lax.cond(n % 2 == 0, lambda: jax.debug.callback(say, n, ordered=True), lambda: None)",
]
LOOPS = {
    "scan": "state, ys = lax.scan(lambda c, _: step(c), state, length=steps)",
    "fori": "state, ys = lax.fori_loop(0, steps, turn, state), 0",
    "traced": "state, ys = lax.fori_loop(0, steps + 0 * fuel[0], turn, state), 0",
    "while": "state, ys = lax.while_loop(lambda c: -c[5] > -steps, partial(turn, 0), state), 0",
}
ENDINGS = [
    "(x, acc, h, fuel, ys)",
    "(acc, fuel)",
    "jnp.stack([x.max() + fuel.max(), acc])[0]",
    "jnp.stack([x.max(), acc + fuel[0]])[1]",
]


def _accumulation(rng):
    """Sums over the batch that feed a carry, with checks and effects."""
    kind = rng.choice(["sums", "sums", "checks", "effects"])
    steps = rng.choice([3, 40, 3000, 20_000] if kind == "sums" else [3, 9])
    lines = [f"x = {rng.choice(MOVES)}", f"s = {rng.choice(SUMS)}", f"acc = {rng.choice(UPDATES)}"]
    lines += [f"h = {rng.choice(RECORDS)}", "fuel = fuel - 1"]
    for name in rng.sample("pqr", rng.randint(1, 3)) if kind == "checks" else ():
        lines.insert(
            rng.randint(0, len(lines)),
            rng.choice(CHECKS).format(level=rng.randint(0, 3), name=name),
        )
    if kind == "effects":
        lines.insert(rng.randint(0, len(lines)), rng.choice(EFFECTS))
        lines += ["x = lax.fori_loop(0, 3, lambda _, x: x[:, ::-1], x)"]
    return [
        f"kind, steps = {kind!r}, {steps}",
        "def program(x, w, fuel, reference):",
        "    size, rows = abs(x).sum() - 1, jnp.arange(len(x))",
        "    def step(state):",
        "        x, acc, h, fuel, first, n = state",
        *(f"        {line}" for line in lines),
        f"        return (x, acc, h, fuel, False, n + 1), {rng.choice(['0', 's', 's * w', 'acc'])}",
        "    turn = lambda _, state: step(state)[0]",
        f"    h = jnp.zeros({rng.choice([40, 260])}, x.dtype)",
        f"    state = x, {rng.choice(['0 * w', 'w'])}, h, fuel, True, 0",
        f"    {LOOPS[rng.choice(list(LOOPS))]}",
        "    x, acc, h, fuel, _, _ = state",
        f"    return {rng.choice(ENDINGS)}",
    ]


#: Each makes NaN, in itself or in its derivative, of an element that takes no step.
GROWTHS = ["y + w * jnp.sqrt(y)", "y * jnp.exp(w) + 1 / y", "y + 1 + w * jnp.log(y) ** 2"]
FLAGS = ["False", "False", "True", "~first", "y > 3"]


def _gradient(rng):
    """The gradient of a batched while loop, in which some elements take no step."""
    guard = "y = eqx.error_if(y, fuel < 5, '<<fuel>>')" if rng.random() < 0.2 else "pass"
    loss = "lambda w, y: jax.vmap(run, (None, 0, 0))(w, y, fuel).sum()"
    return [
        "kind = 'gradient'",
        "def program(x, w, fuel, reference):",
        "    def run(w, y, fuel):",
        f"        {guard}",
        "        going = lambda c: (c[0] > 0) & (c[0] < 9)",
        "        def step(c):",
        "            y, first, _ = c",
        f"            y = ({rng.choice(GROWTHS)}) * jnp.where(first, 1.5, 1.25)",
        f"            return y, {rng.choice(FLAGS)}, 2.0",
        "        loop = masked_loop if reference else lax.while_loop",
        "        return loop(going, step, (y, True, 1.0))[0]",
        f"    return jax.value_and_grad({loss}, (0, 1))(w / 4, abs(x[:, 0]) % 7)",
    ]


def numbered(number):
    rng = random.Random(number)
    lines = (_gradient if rng.random() < 0.1 else _accumulation)(rng)
    return "\n".join([*lines, f"batch = {rng.choice([6, 64, 150, 512])}"])
