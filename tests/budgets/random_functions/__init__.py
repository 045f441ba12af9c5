"""Random functions for `jx.checkpoint`, and bodies for `jx.fold`, under random budgets.

Each compiled gradient must fit, and equal the one with no budget, with each effect once. If a
budget is refused, the size that the error quotes must do.
"""

import random
import textwrap

import jax
import jax.numpy as jnp
from jax import lax

import jaxext as jx
from tests.budgets.helpers import assert_close, normal, quoted_in, run
from tests.loops.helpers import Log

#: Each maps arrays of 64 × 64 to one.
FUNCTIONS = """
    jnp.sin({a}) * {b}; {a} @ w; jax.nn.gelu({a} @ w) @ w.T; {a} * jax.nn.sigmoid({b} @ w)
    jax.nn.softmax({a} @ {b}.T / 8) @ {a}; jax.nn.standardize({a}) * w[0]; {a}.T + {b}
    jnp.cumsum({a}, 0) / 8; jnp.roll({a}, 1, 0) + jnp.roll({b}, -1, 1) - {a}; jax.nn.relu({a} @ w)
    {a} + 0.1 * w * jax.random.normal(jax.random.fold_in(key, {k}), w.shape)
    jnp.where(jax.random.bernoulli(jax.random.fold_in(key, {k}), 0.9, w.shape), {a}, 0)
    jnp.fft.irfft(jnp.fft.rfft({a}) * w[:, :33])
    jnp.concatenate([{a}, {b}]).T @ jnp.tile(w, (2, 1))
    lax.conv({a}[None, None], w[None, None, :3, :3], (1, 1), 'SAME')[0, 0]
    jnp.sin({a}[:, :, None] * w[0, :8]).mean(2); {a}[jnp.arange(64) * 5 % 64] * {b}
    {a}.at[jnp.arange(64) // 2].add({b}); jax.nn.logsumexp({a}, 0) * {b} / 4
    lax.cond(w[0, 0] > 0, jnp.cos, lambda y: y @ w, {a}); jax.checkpoint(lambda y: y @ w * y)({a})
    jx.ops.layer_norm({a}, w[0], w[1]); softsign({a} @ w); jax.jit(lambda y: jnp.cos(y @ w))({a})
"""
FORMS = [form.strip() for line in FUNCTIONS.strip().splitlines() for form in line.split(";")]


LOG = Log()


def logged_tanh(x):
    LOG.callback(x[0, 0])
    return jnp.tanh(x)


@jax.custom_vjp
def softsign(x):
    return x / (1 + abs(x))


softsign.defvjp(lambda x: (softsign(x), (1 + abs(x)) ** -2), lambda slope, ct: (slope * ct,))


def _lines(rng, names, count, depth):
    """Statements that use `names` and add to them, with loops up to `depth` deep."""
    for _ in range(count):
        new, a, b = f"v{len(names)}", names[-1], rng.choice(names)
        if depth and rng.random() < 0.25:
            yield _function(rng, f"step_{new}(c)", [*names, "c"], rng.randint(1, 3), depth - 1)
            steps = rng.choice([3, 10, 30])
            yield f"{new} = " + rng.choice(
                [
                    f"lax.fori_loop(0, {steps}, lambda _, c: step_{new}(c), {a})",
                    f"lax.scan(lambda c, _: (step_{new}(c), c[0]), {a}, length={steps})[0]",
                    f"lax.scan(lambda c, _: (step_{new}(c), c), {a}, length=4)[1].mean(0)",
                    f"repeat({steps}, step_{new}, {a})",
                    f"step_{new}(step_{new}(step_{new}({a})))",
                ]
            )
        else:
            form = rng.choice(FORMS).format(a=a, b=b, k=len(names))
            yield f"{new} = 0.5 * {a} + 0.5 * jnp.tanh({form})"
        names.append(new)


def _function(rng, head, names, count, depth):
    lines = [*_lines(rng, names, count, depth), f"return {names[-1]}"]
    return f"def {head}:\n" + textwrap.indent("\n".join(lines), "    ")


def numbered(number):
    """The source of a function. An odd number gives the body of a loop of `length` steps."""
    rng, is_loop = random.Random(number), number % 2
    count, depth = (rng.randint(1, 3), 0) if is_loop else (rng.randint(2, 6), 2)
    length, share = rng.choice([8, 50, 200]) * is_loop, rng.choice([0.7, 0.4, 0.2, 0.1])
    function = _function(rng, "function(w, x, key)", ["x"], count, depth)
    if rng.random() < 0.3:
        function = function.replace("jnp.tanh(", "logged_tanh(")
    return f"length, share = {length}, {share}\n{function}"


def _repeat(steps, step, x):
    body = lambda s: (s[0] + 1, step(s[1]), False)
    return lax.while_loop(lambda s: s[2] | (s[0] < steps), body, (0, x, True))[1]


def _loss(source, budget):
    repeat = _repeat if budget else lambda n, step, x: lax.fori_loop(0, n, lambda _, c: step(c), x)
    names = dict(
        jax=jax, jnp=jnp, lax=lax, jx=jx, softsign=softsign, logged_tanh=logged_tanh, repeat=repeat
    )
    exec(source, names)
    function, length = names["function"], names["length"]

    def loss(w, x, key):
        x = x + w
        if not length:
            return (function(w, x, key) ** 2).sum()
        step = lambda x, i: function(w, x, jax.random.fold_in(key, i))
        if budget:
            return (jx.fold(step, "t", remat=budget)(x, jnp.arange(length)) ** 2).sum()
        return (lax.fori_loop(0, length, lambda i, x: step(x, i), x) ** 2).sum()

    return jx.checkpoint(loss, memory_budget=budget) if budget and not length else loss, names


def attempt(number):
    source, wrt = numbered(number), [0, (0, 1)][number // 2 % 2]
    args = normal(64, 64, scale=0.1), normal(64, 64)[::-1], jax.random.key(0)
    reference, names = _loss(source, None)
    expected, plain = LOG.of(run, jax.value_and_grad(reference, wrt), *args)[0]
    budget, outcome = max(int(names["share"] * plain), 1024), "fitted"
    once = LOG.of(run, reference, *args)[1] if "logged" in source else []
    try:
        (found, memory), effects = LOG.of(
            run, jax.value_and_grad(_loss(source, budget)[0], wrt), *args
        )
    except ValueError as error:
        budget = jx.ScanCheckpointPolicy(memory_budget=quoted_in(error)).memory_budget
        outcome = "fitted its smallest budget"
        (found, memory), effects = LOG.of(
            run, jax.value_and_grad(_loss(source, budget)[0], wrt), *args
        )
    assert len(effects) == len(once), f"effects: {len(effects)} for {len(once)}"
    assert_close(found, expected, 1e-3)
    assert memory <= budget, (memory, budget)
    _, alone = LOG.of(run, jax.grad(_loss(source, budget)[0], wrt), *args)[0]
    assert alone <= budget, (alone, budget)
    return [outcome]
