"""The statements of a random body, and the checks that all loops get."""

import re
import textwrap

import jax
import jax.numpy as jnp
import jax.scipy as jsp
import numpy as np
from jax import lax

import jaxext as jx
from tests.kernels.random_kernels.checks import QUICK
from tests.loops.helpers import Log

#: Each maps vectors of 4 to one.
FUNCTIONS = """
    jnp.sin({a}) * {b}; jnp.tanh({a} @ w); jnp.arctan2({a}, 2 + {b}); jnp.hypot({a}, 1 + {b} ** 2)
    jnp.interp({a}, jnp.linspace(-1, 1, 4), {b}); {b}[jnp.searchsorted(jnp.arange(3.0) - 1, {a})]
    jnp.sort({a}); {b}[jnp.argsort({a})]; jnp.cumsum({a}); jnp.cumprod({a}); jnp.roll({a}, k)
    jnp.clip({a}, -0.3, 0.4); jnp.where({a} > 0, {b}, -{a}); jnp.convolve({a}, {b}, 'same')
    jnp.fft.irfft(jnp.fft.rfft({a}) * 0.5j); jnp.polyval({b}, {a}); jnp.gradient({a}); jnp.sinc({a})
    jnp.linalg.solve(w + 5 * jnp.eye(4), {a}); jnp.linalg.det(w) * {a}
    {a} / jnp.linalg.norm({b} + 2)
    jnp.linalg.cholesky(jnp.outer({a}, {a}) + jnp.eye(4))[-1]; jnp.median({a}) + {b}
    jnp.var({a}) * {b}
    jnp.einsum('i,ij,j->j', {a}, w, {b}); jnp.pad({a}, 1, 'reflect')[1:5] + jnp.flip({b})
    {a}.at[k % 4].multiply({b}[0]); jnp.take({a}, jnp.arange(4) + k, mode='wrap')
    jnp.logaddexp({a}, {b})
    lax.top_k({a}, 4)[0]; lax.associative_scan(jnp.add, {a}); jax.nn.softmax({a}); jax.nn.gelu({a})
    jax.nn.relu({a}) + jax.nn.softplus({b}); jsp.special.erf({a}); jsp.special.gammaln(2 + {a})
    jsp.special.logsumexp({a}) * {b}; jsp.special.expit({a}); jsp.special.i0({a})
    jsp.special.ndtr({a})
    jsp.special.xlogy({a}, 2 + {b}); jsp.special.digamma(2 + {a}); jsp.stats.norm.logpdf({a}, {b})
    jsp.linalg.solve_triangular(w + 3 * jnp.eye(4), {a}); jsp.integrate.trapezoid({a}) + {b}
    jsp.ndimage.map_coordinates({a}, [1.5 + {b}], 1); jsp.signal.correlate({a}, {b}, 'same')
    {a} + jax.random.normal(jax.random.fold_in(jax.random.key(0), k), (4,))
    lax.cond(k % 2 == 0, jnp.cos, jnp.exp, {a}); lax.fori_loop(0, 3, lambda i, y: y * {b} + i, {a})
    jax.checkpoint(jnp.cos)({a}); lax.stop_gradient({a}) * {b}
    jax.grad(lambda y: jnp.sin(y @ {b}))({a})
    through_a_ref({a}, {b}, k); through_a_ref({a}, {b}, k); jax.jit(through_a_ref)({a}, {b}, k)
    accumulated({a}, {b}); accumulated({a}, {b})
"""
FORMS = [form.strip() for line in FUNCTIONS.strip().splitlines() for form in line.split(";")]


def _through_a_ref(a, b, k):
    ref = jax.new_ref(jnp.ones(4))
    ref[k % 4] = a[0]
    ref[1:3] += b[2:]
    return ref[...] * a


def _accumulated(a, b):
    ref = jax.new_ref(jnp.zeros(4))
    jx.atomic_add(ref, jnp.array([0, 0, 3, 1]), a)
    return jax.freeze(ref) + b


WITH_REFS = dict(through_a_ref=_through_a_ref, accumulated=_accumulated)
WITH_ARRAYS = dict(
    through_a_ref=lambda a, b, k: jnp.ones(4).at[k % 4].set(a[0]).at[1:3].add(b[2:]) * a,
    accumulated=lambda a, b: jnp.zeros(4).at[jnp.array([0, 0, 3, 1])].add(a) + b,
)


#: Each depends on the carry, since JAX's own gradient may move any other out of a loop.
EFFECTS = [
    "log.callback({a} + k)",
    "log.callback(k, ordered=False)",
    "lax.cond(k % 2 == 0, jax.jit(log.callback), lambda _: None, {a})",
    "lax.fori_loop(0, 2, lambda i, _: log.callback({a} + i + k), None)",
]
#: JAX refuses these in a `while_loop` with a batch.
UNBATCHED_EFFECTS = ["log.io({a} + k)", "log.count[...] += 1"]


def step_source(rng, head, effects, is_long, more=()):
    """A function that takes `carry`, and its last lines' names. It lacks its `return`.

    The carry is two vectors, a counter, and then a bool and a float that may be Python constants.
    """
    names, lines = ["c", "d", "x"], ["c, d, k, is_first, gain = carry"]
    forms = [rng.choice(FORMS) for _ in range(rng.randint(2, 3 if more else 4))]
    for line, form in enumerate([*forms, *more]):
        text = form.format(a=rng.choice(names[-2:]), b=rng.choice(names))
        if line < 2:
            text = f"jx.checkpoint_name({text}, {'ab'[line]!r})"
        lines.append(f"v{line} = jnp.tanh({text})")
        names.append(f"v{line}")
    if rng.random() < 0.35:
        lines.append(rng.choice(effects).format(a=rng.choice(names)))
    new, other = f"jnp.where(is_first, 0.5, gain) * {names[-1]}", rng.choice(names)
    # A long loop contracts, or it would magnify rounding without bound.
    vectors = (
        f"0.99 * c + 0.001 * {new}, 0.01 * {other}" if is_long else f"0.5 * c + {new}, {other}"
    )
    constants = rng.choice(["k < 0, gain"] * 3 + ["False, 0.4", "False, gain", "is_first, 0.25"])
    lines.append(f"carry = {vectors}, k + 1, {constants}")
    return f"def {head}:\n" + textwrap.indent("\n".join(lines), "    "), names


def start(c):
    return c, -c, 0, True, 0.3


def define(source, words):
    """The names that a program defines."""
    log = Log()
    log.count = jax.new_ref(0)
    names = dict(jax=jax, jnp=jnp, jsp=jsp, lax=lax, jx=jx, Policy=jx.ScanCheckpointPolicy)
    exec(source, names := names | words | {"log": log})
    return names


def compiled(fn):
    return jax.jit(fn, compiler_options=QUICK)


def as_loss(loop):
    def loss(*args):
        results = jax.tree.map(jnp.asarray, loop(*args))
        floats = [y for y in jax.tree.leaves(results) if y.dtype.kind == "f"]
        return sum(jnp.cos(y + k).sum() for k, y in enumerate(floats)), results

    return jax.value_and_grad(loss, (0, 1, 2), has_aux=True)


def quoted_budget(gradient, *args):
    """The size in the error of `gradient(budget)` for one byte, as a user would type it back."""
    try:
        jax.eval_shape(gradient(jx.ScanCheckpointPolicy(memory_budget=1)), *args)
    except ValueError as error:
        return re.search(r"would is \d+ bytes \((.*?)\)", str(error))[1]
    return "1KiB"  # Nothing has a gradient.


def assert_same(found, expected):
    def compare(a, b):
        np.testing.assert_allclose(a, b, 1e-7, 1e-9, equal_nan=False, err_msg="values")

    jax.tree.map(compare, found, expected)


def effects_of(names, fn, *args):
    """The result of a call, and what it did to the log of a program."""
    log = names["log"]
    before = log.count[...]
    result, entries = log.of(fn, *args)
    return result, [*entries, int(log.count[...] - before)]


def assert_same_effects(source, found, expected):
    if "ordered=False" in source:
        found, expected = sorted(found), sorted(expected)
    np.testing.assert_allclose(found, expected, 1e-5, 1e-5, err_msg="effects")
