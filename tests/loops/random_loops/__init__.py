"""Random bodies for `scan` and `fold`, under every policy, against `lax.scan`.

The reference has arrays where the body has local refs. Each loop runs on several inputs.
"""

import random
import textwrap

import jax
import jax.numpy as jnp
import jax.scipy as jsp
import numpy as np
from jax import lax

import jaxext as jx
from tests.kernels.random_kernels.checks import QUICK

POLICIES = [
    "False", "True", "'save_all'", "'offload'", "'nested'", "'full'", "Policy(nested=2)",
    "Policy(checkpoints=1)", "Policy(checkpoints=3)", "Policy(memory_budget='1MiB')",
    "Policy(memory_budget=smallest)", "Policy(save_block_internals=['a'])",
    "Policy(save_block_internals=['a', 'b'], checkpoints=2)", "Policy(save_inputs='offload')",
    "Policy(save_block_internals=['a'], nested=True)", "Policy(offload_block_internals=['b'])",
    "Policy(save_carries='offload', checkpoints=2)", "jax.checkpoint_policies.dots_saveable",
]  # fmt: skip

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


def numbered(number):
    """The source of a loop."""
    rng, names, lines = random.Random(number), ["c", "d", "x"], []
    for line in range(rng.randint(2, 4)):
        text = rng.choice(FORMS).format(a=rng.choice(names[-2:]), b=rng.choice(names))
        if line < 2:
            text = f"jx.checkpoint_name({text}, {'ab'[line]!r})"
        lines.append(f"v{line} = jnp.tanh({text})")
        names.append(f"v{line}")
    carry = f"(0.5 * c + 0.5 * {names[-1]}, {rng.choice(names)}, k + 1)"
    output = rng.choice(["None", names[-2], "x", f"({names[-1]}.sum(), x, k)", "c"])
    body = textwrap.indent(
        "\n".join(["c, d, k = carry", *lines, f"return {carry}, {output}"]), "    "
    )
    settings = rng.choice([1, 2, 5, 7, 12]), rng.random() < 0.3, rng.choice([1, 1, 1, 2])
    return (
        f"length, reverse, unroll = {', '.join(map(str, settings))}\n"
        f"folds = {output == 'None'}\n"
        f"remat = lambda smallest: {POLICIES[number % len(POLICIES)]}\n"
        f"def step(w, carry, x):\n{body}\n"
    )


def _define(source, words):
    namespace = dict(
        jax=jax, jnp=jnp, jsp=jsp, lax=lax, jx=jx, Policy=jx.ScanCheckpointPolicy, **words
    )
    exec(source, namespace)
    return namespace


def attempt(number):
    source = numbered(number)
    ours, plain = _define(source, WITH_REFS), _define(source, WITH_ARRAYS)
    options = dict(reverse=ours["reverse"], unroll=ours["unroll"])

    def named(remat, w, c, xs):
        step = lambda carry, x: ours["step"](w, carry, x)
        if ours["folds"]:
            fold = jx.fold(lambda *args: step(*args)[0], "time", remat=remat, **options)
            return fold((c, -c, 0), xs), None
        return jx.scan(step, "time", remat=remat, **options)((c, -c, 0), xs)

    def reference(w, c, xs):
        return lax.scan(lambda carry, x: plain["step"](w, carry, x), (c, -c, 0), xs, **options)

    def compiled(loop):
        def loss(*args):
            results = loop(*args)
            floats = [y for y in jax.tree.leaves(results) if y.dtype.kind == "f"]
            return sum(jnp.cos(y + k).sum() for k, y in enumerate(floats)), results

        return jax.jit(jax.value_and_grad(loss, (0, 1, 2), has_aux=True), compiler_options=QUICK)

    rng = np.random.default_rng(number)
    draw = lambda: [rng.uniform(-0.9, 0.9, shape) for shape in ((4, 4), 4, (ours["length"], 4))]
    with jax.enable_x64():
        smallest = 1
        if "=smallest" in source:
            report = jx.remat_report(lambda *args: named(False, *args), *draw())
            smallest = min(plan.budget for plan in report.plans if not plan.host_memory)
        found, expected = (
            compiled(lambda *args: named(ours["remat"](smallest), *args)),
            compiled(reference),
        )
        for _ in range(8):
            args = draw()
            jax.tree.map(
                lambda a, b: np.testing.assert_allclose(a, b, 1e-7, 1e-9),
                found(*args),
                expected(*args),
            )
    return ["loops"]
