"""`jx.while_loop` against Python's loop, which JAX differentiates by itself."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies as st
from jax import lax

import jaxext as jx
from tests.loops.helpers import counted

Policy = jx.ScanCheckpointPolicy
W, X = np.float32([[0.9, 0.4], [-0.3, 0.8]]), np.float32([0.5, -1.0])


def step(w, i, x):
    return x + 0.01 * jnp.sin(w @ x + i)


def ours(w, x, n, **options):
    body = lambda c: (c[0] + 1, step(w, *c))
    return (jx.while_loop(lambda c: c[0] < n, body, (0, x), **options)[1] ** 2).sum()


def reference(w, x, n, most=1200):
    body = lambda x, i: (jnp.where(i < n, step(w, i, x), x), None)
    return (lax.scan(body, x, jnp.arange(most))[0] ** 2).sum()


def same(found, expected):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=2e-3, atol=2e-5)


def gradient(f, **options):
    return jax.jit(jax.value_and_grad(lambda w, x, n: f(w, x, n, **options), (0, 1)))


EXPECTED = gradient(reference)
OPTIONS = [
    {},
    {"remat": "full"},
    {"remat": "4KiB"},
    {"remat": Policy(checkpoints=1)},
    {"remat": Policy(checkpoints=4)},
    *({"remat": remat, "max_steps": 1200} for remat in (True, False, "nested", Policy(nested=7))),
]


@pytest.mark.sampled
@pytest.mark.parametrize("options", OPTIONS, ids=repr)
def test_every_policy_at_any_length(options):
    found = gradient(ours, **options)

    @given(st.integers(0, 1200) | st.sampled_from([0, 1, 2, 511, 512, 513, 1024, 1200]))
    def check(n):
        same(found(W, X, n), EXPECTED(W, X, n))

    check()


@pytest.mark.parametrize("most", [0, 1, 7])
def test_max_steps_stops_it(most):
    same(gradient(ours, max_steps=most)(W, X, 99), EXPECTED(W, X, most))


@pytest.mark.slow
@pytest.mark.parametrize("remat", [None, Policy(checkpoints=3)], ids=repr)
def test_a_batch_of_lengths(remat):
    xs, ns = np.outer([1, 2, 3, 4], X).astype(np.float32), np.int32([0, 3, 40, 600])
    batch = lambda f: jax.vmap(f, (None, 0, 0))
    total = lambda f: gradient(lambda *args: batch(f)(*args).sum())(W, xs, ns)
    f = lambda *args: ours(*args, remat=remat)
    same(total(f), total(reference))
    same(batch(gradient(f))(W, xs, ns), batch(EXPECTED)(W, xs, ns))


def test_a_finished_element_gives_no_nan():
    def f(a, x):
        return jx.while_loop(lambda x: x > 0, lambda x: a * jnp.sqrt(x) - 1.5, x)

    xs = jnp.array([1.0, 400.0])
    found = jax.grad(lambda a: jax.vmap(f, (None, 0))(a, xs).sum())(1.0)
    same(found, sum(jax.jacfwd(f)(1.0, x) for x in xs))


@pytest.mark.parametrize(
    "derive",
    [
        jax.jacfwd,
        jax.hessian,
        lambda f: jax.grad(lambda w: (jax.grad(f)(w) ** 2).sum()),
        lambda f: jax.grad(lambda w: jax.jvp(f, (w,), (w,))[1]),
        lambda f: jax.grad(jax.checkpoint(f)),
        lambda f: jax.grad(jx.fuse(f)),
        lambda f: jx.fuse(jax.grad(f)),
        lambda f: jax.grad(lambda w: jx.fold(lambda w: w * f(w), 2, remat="nested")(w).sum()),
    ],
)
@pytest.mark.slow
def test_transformations(derive):
    found, expected = (jax.jit(derive(lambda w, f=f: f(w, X, 9)))(W) for f in (ours, reference))
    same(found, expected)


def test_without_jit():
    expected = EXPECTED(W, X, 5)[1][0]
    same(jax.grad(ours)(W, X, 5), expected)
    with jax.disable_jit():
        same(jax.grad(ours)(W, X, 5), expected)


def test_named_arrays_keys_and_an_inner_loop():
    def f(a, loop):
        def body(c):
            key, use = jax.random.split(c["key"])
            x = lax.while_loop(lambda x: x.sum() > 1, lambda x: x * a, c["x"].array + 1)
            return c | {
                "key": key,
                "x": jx.named(x + jax.random.uniform(use), "i"),
                "n": c["n"] + 1,
            }

        first = {"key": jax.random.key(0), "x": jx.named(jnp.ones(3), "i"), "n": 0, "label": "text"}
        return loop(lambda c: c["n"] < 4, body, first)["x"].array.sum()

    def python(cond, body, c):
        while cond(c):
            c = body(c)
        return c

    same(jax.grad(f)(0.6, jx.while_loop), jax.jacfwd(f)(0.6, python))


@pytest.mark.parametrize("n", [5, 300])
def test_work_follows_the_steps_taken(n):
    runs = []

    def f(a, remat):
        def body(c):
            return c[0] + 1, jnp.sin(a * counted(runs, c[1]))

        return jx.while_loop(lambda c: c[0] < n, body, (0, 1.0), max_steps=10**5, remat=remat)[1]

    for remat, slots in ((None, n), (Policy(checkpoints=9), 8)):
        runs.clear()
        jax.block_until_ready(jax.grad(f)(1.0, remat))
        jax.effects_barrier()
        repeats = next(t for t in range(n) if math.comb(slots + t, t) >= n)
        assert 2 * n <= len(runs) <= (2 if remat is None else 2 + repeats) * n


def temporaries(remat):
    def f(a, x, n):
        body = lambda c: (c[0] + 1, jnp.sin(a * c[1]))
        return jx.while_loop(lambda c: c[0] < n, body, (0, x), remat=remat)[1].sum()

    compiled = jax.jit(jax.grad(f)).lower(1.0, jnp.ones(2**14), 9).compile()
    return compiled.memory_analysis().temp_size_in_bytes


def test_memory():
    assert 2**20 < temporaries("2MiB") <= 2**21
    assert temporaries(Policy(checkpoints=4)) <= 14 * 2**16
    with pytest.raises(ValueError, match="smallest budget") as caught:
        temporaries("1KiB")
    smallest = int(re.search(r"(\d+) bytes", str(caught.value))[1])
    assert temporaries(smallest) <= smallest


def test_it_prints_once(capsys):
    def body(x):
        jx.debug_print("step")
        return x * 2

    jax.grad(lambda x: jx.while_loop(lambda x: x < 9, body, x, remat=Policy(checkpoints=2)))(1.0)
    jax.effects_barrier()
    assert capsys.readouterr().out.count("step") == 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"max_steps": -1}, "`max_steps`"),
        ({"max_steps": 2.5}, "`max_steps`"),
        ({"remat": "nested"}, "`max_steps` must be given"),
        ({"remat": "offload"}, "keeps only carries"),
        ({"cond": lambda x: x}, "`cond` must return"),
        ({"body": 3}, "`body` must be"),
        ({"body": lambda x: jnp.ones(2)}, "goes in as"),
    ],
)
def test_bad_input(change, message):
    arguments = {"cond": lambda x: x < 9, "body": lambda x: x * 2, "init": 1.0}
    with pytest.raises((ValueError, TypeError), match=message):
        jx.while_loop(**arguments | change)


def test_a_ref_from_outside():
    def f(x):
        count = jax.new_ref(0)

        def body(x):
            count[...] += 1
            return x * 2

        return jx.while_loop(lambda x: x < 9, body, x) * count[...]

    assert f(1.0) == 64
    assert jax.value_and_grad(f)(1.0) == (64, 64)
