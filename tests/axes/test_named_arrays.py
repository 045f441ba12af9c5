"""Named operations against NumPy, whatever the order of the axes."""

import operator
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxext as jx
from jaxext import axes

A, B, C = jx.Axis("a", 2), jx.Axis("b", 3), jx.Axis("c", 4)
SIZES = {"a": 2, "b": 3, "c": 4}
X = np.random.default_rng(0).normal(size=(2, 3, 4)).astype("f")
few = settings(max_examples=10)
orders = st.permutations("abc").map(tuple)
subsets = st.lists(st.sampled_from("abc"), unique=True).map("".join)


def abc(order=("a", "b", "c")):
    return jx.named(X.transpose(["abc".index(name) for name in order]), order)


def sample(names):
    values = np.random.default_rng(len(names)).uniform(1, 2, [SIZES[name] for name in names])
    return jx.named(values, tuple(names))


def plain(x, names):
    return np.asarray(x.rearrange(tuple(names)).array)


@few
@given(subsets, subsets, st.sampled_from([operator.sub, operator.truediv, operator.lt]))
def test_operators_broadcast_by_name(left, right, op):
    x, y = sample(left), sample(right)
    result = op(x, y)
    assert set(result.axis_names) == set(left + right)
    for position in np.ndindex(result.array.shape):
        at = dict(zip(result.axis_names, position, strict=False))
        element = lambda z, at=at: np.asarray(z.array)[tuple(at[name] for name in z.axis_names)]
        assert_allclose(element(result), op(element(x), element(y)), rtol=1e-6)


def test_scalars_on_either_side():
    x = abc()
    for scalar in (2, np.float32(2), jnp.float32(2)):
        assert_allclose((scalar - x).array, 2 - X)
        assert_allclose((x / scalar).array, X / 2)
    assert (x.astype(jnp.bfloat16) * 2.0).dtype == jnp.bfloat16
    assert_array_equal((~(x > 0) | (x == 1)).array, X <= 0)
    assert (x["a", 0] + x).axes == x.axes


@few
@given(subsets, subsets, st.data())
def test_dot(left, right, data):
    every = "".join(dict.fromkeys(left + right))
    summed = [name for name in every if data.draw(st.booleans())]
    kept = "".join(name for name in every if name not in summed)
    x, y = sample(left), sample(right)
    result = axes.dot(x, y, axis=summed)
    assert result.axis_names == tuple(kept)
    assert_allclose(result.array, np.einsum(f"{left},{right}->{kept}", x.array, y.array), rtol=1e-5)


def test_spellings_of_dot():
    x, y = abc(), sample("cb")
    for result in (axes.dot(C, x, y), x.dot(C, y), x.dot(y, axis="c", out_axes=("b", ...))):
        assert_allclose(plain(result, "ab"), np.einsum("abc,cb->ab", X, y.array), rtol=1e-5)
    assert_allclose(axes.dot(x, x, axis=None).scalar(), (X**2).sum(), rtol=1e-5)


@settings(max_examples=6)
@given(orders)
def test_indexing(order):
    x, picks = abc(order), np.array([[3, 0, 1], [2, 2, -1]])
    assert_array_equal(plain(x["b", -1], "ac"), X[:, -1])
    assert_array_equal(plain(x[{"a": 1, C: slice(1, None, 2)}], "bc"), X[1, :, 1::2])
    assert_array_equal(plain(x["c", [2, 0]], "abc"), X[:, :, [2, 0]])
    new = jx.named(picks, ("i", "j"))
    assert_array_equal(plain(x.take("c", new), "abij"), X[:, :, picks])
    assert_array_equal(plain(x["a", 1, "c", new], "bij"), X[1][:, picks])
    along = np.take_along_axis(X, picks[..., None], 2)[..., 0]
    assert_array_equal(plain(x["c", jx.named(picks, (A, B))], "ab"), along)
    pairs = x["a", jx.named([1, 0], "i"), "c", jx.named([3, 1], "i")]
    assert_array_equal(plain(pairs, "ib"), X[[1, 0], :, [3, 1]])

    expected = X.copy()
    np.add.at(expected, (1, slice(None), [0, 0]), np.arange(3))
    updated = x.at["a", 1, "c", jx.named([0, 0], "i")].add(axes.arange(B, dtype=float))
    assert_allclose(plain(updated, "abc"), expected, rtol=1e-6)


def test_take_puts_the_new_axes_in_place_and_accepts_a_tracer():
    assert abc().take(B, jx.named([[0]], ("i", "j"))).axis_names == ("a", "i", "j", "c")
    assert_array_equal(jax.jit(lambda x, i: x["b", i])(abc(), 2).array, X[:, 2])


@pytest.mark.parametrize("name", ["sum", "mean", "max", "min", "prod", "std", "var"])
def test_reductions(name):
    x, mask = abc(("c", "a", "b")), np.array([True, False, True, True])
    reduce, reference = getattr(axes, name), getattr(np, name)
    assert_allclose(getattr(x, name)((C, "a")).array, reference(X, (0, 2)), rtol=1e-5)
    assert_allclose(reduce(x).scalar(), reference(X), rtol=1e-5)
    masked = reduce(x, C, where=jx.named(mask, C))
    assert_allclose(masked.array, reference(X[..., mask], 2), rtol=1e-5)


def test_operations_along_an_axis():
    x, e = abc(), np.exp(X)
    assert_allclose(axes.softmax(x, B).array, e / e.sum(1, keepdims=True), rtol=1e-5)
    assert_allclose(axes.log_softmax(x, B).array, X - np.log(e.sum(1, keepdims=True)), atol=1e-5)
    assert_allclose(axes.logsumexp(x, B).array, np.log(e.sum(1)), rtol=1e-5)
    assert_array_equal(x.argmax(B).array, X.argmax(1))
    assert_allclose(x.cumsum(C).array, X.cumsum(2), atol=1e-6)
    assert_array_equal(axes.sort(x, A).array, np.sort(X, 0))
    assert_array_equal(axes.roll(x, 1, B).array, np.roll(X, 1, 1))
    assert_array_equal((x > 0).any(C).array, (X > 0).any(2))


def test_elementwise():
    x, y = abc(), sample("b")
    column = np.asarray(y.array)[:, None]
    assert_allclose(axes.where(x > 0, y, 0.0).array, np.where(X > 0, column, 0))
    assert_allclose(axes.clip(x, -0.5, y).array, np.clip(X, -0.5, column))
    assert_allclose(axes.maximum(y, axes.exp(x)).array, np.maximum(column, np.exp(X)), rtol=1e-6)
    assert_array_equal(axes.relu(x).array, np.maximum(X, 0))


def test_shapes():
    x, shuffled = abc(), abc(("c", "a", "b"))
    assert x.rearrange((C, ...)).axes == (C, A, B)
    assert x.rename({"a": "b", B: "a"}).shape == {"b": 2, "a": 3, "c": 4}
    assert_array_equal(axes.stack("s", [x, -shuffled]).array, np.stack([X, -X]))
    assert_array_equal(axes.concatenate("b", [x, shuffled]).array, np.concatenate([X, X], 1))
    flat = x.flatten_axes((C, A), "ca")
    assert_array_equal(plain(flat, ("ca", "b")), X.transpose(2, 0, 1).reshape(8, 3))
    assert_array_equal(plain(flat.unflatten_axis("ca", (C, A)), "abc"), X)
    _, tail = x.split(C, [jx.Axis("head", 1), jx.Axis("tail", 3)])
    assert_array_equal(plain(tail, ("a", "b", "tail")), X[..., 1:])
    assert_array_equal(x.unbind(B)[2].array, X[:, 2])
    assert sample("b").broadcast_axis((A, B)).axes == (A, B)


def test_creation():
    assert_array_equal(axes.full({"a": 2, "b": 3}, axes.arange(A)).array, [[0] * 3, [1] * 3])
    assert_array_equal(axes.arange(B, start=1, step=0.5).array, [1, 1.5, 2])
    assert_array_equal(axes.linspace(B, start=0, stop=1).array, [0, 0.5, 1])
    assert_array_equal(axes.one_hot(jx.named([2, 0], A), B).array, np.eye(3)[[2, 0]])
    assert_array_equal(axes.tril(axes.ones((C, B)), B, C).array.T, np.tril(np.ones((3, 4))))
    assert_array_equal(axes.triu(abc(), B, C, 1).array, np.triu(X, 1))
    assert axes.zeros_like(abc(), int).dtype == jnp.int32 and axes.zeros(A).dtype == jnp.float32


def test_random():
    key, Draw = jax.random.key(0), jx.Axis("draw", 4000)
    assert_array_equal(axes.random.normal(key, (A, B)).array, jax.random.normal(key, (2, 3)))
    low = jx.named([0.0, 10.0], A)
    uniform = axes.random.uniform(key, (A, Draw), minval=low, maxval=low + 1)
    assert_allclose(uniform.mean(Draw).array, [0.5, 10.5], atol=0.03)
    coins = axes.random.bernoulli(key, (A, Draw), low / 20)
    assert_allclose(coins.mean(Draw).array, [0, 0.5], atol=0.03)
    logits = jx.named([[0.0, 99.0], [99.0, 0.0], [0.0, 0.0]], (B, A))
    assert_array_equal(axes.random.categorical(key, logits, B).array, [1, 0])


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("truncated_normal", (-1, 1)),
        ("randint", (0, 3)),
        ("gamma", (2.0,)),
        ("poisson", (2.0,)),
        ("exponential", ()),
        ("gumbel", ()),
        ("laplace", ()),
    ],
)
def test_samplers_have_the_axes_asked_for(name, parameters):
    draw = lambda key: getattr(axes.random, name)(key, (B, A), *parameters)
    assert jax.eval_shape(draw, jax.random.key(0)).axes == (B, A)


def test_pytree():
    x = abc()
    assert repr(x) == "NamedArray(float32[a(2), b(3), c(4)])" and str(x).startswith(repr(x))
    gradient = jax.jit(jax.grad(lambda x: (x * x).sum().scalar()))(x)
    assert gradient.axes == x.axes
    assert_allclose(gradient.array, 2 * X)
    arrays, rest = eqx.partition({"x": x, "f": abs}, eqx.is_array)
    assert repr(rest["x"]) == "NamedArray([a, b, c], None)"
    assert eqx.tree_equal(eqx.combine(arrays, rest)["x"], pickle.loads(pickle.dumps(x)))


def test_vmap():
    f = lambda x, y, i, *, scale: {"sum": (x * y).sum("c") * scale + i, "text": "kept"}
    y = sample("c")
    result = jx.vmap(f, "b")(abc(), y, np.arange(3.0), scale=2)
    assert result["sum"].axes == (B, A) and result["text"] == "kept"
    assert_allclose(result["sum"].array.T, 2 * X @ y.array + np.arange(3), rtol=1e-5)
    assert_allclose(jx.vmap(axes.sum, (C, A))(abc()).array, X.sum(1).T, rtol=1e-5)


def test_attention_needs_no_positional_axis():
    Pos, Key, Head = jx.Axis("pos", 3), jx.Axis("key", 3), jx.Axis("head", 2)
    q = jx.named(X, (Head, Pos, "size"))
    k = q.rename({Pos: Key})
    scores = axes.where(axes.arange(Pos) >= axes.arange(Key), axes.dot(q, k, axis="size"), -jnp.inf)
    found = axes.dot(axes.softmax(scores, Key), k, axis=Key)
    weights = np.tril(np.exp(X @ X.transpose(0, 2, 1)))
    assert_allclose(found.array, weights / weights.sum(-1, keepdims=True) @ X, rtol=1e-4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: jx.Axis("a", -1), ValueError, "0 or more"),
        (lambda x: jx.Axis(3, "a"), TypeError, "name must be a string"),
        (lambda x: jx.named(X, (A, C, B)), ValueError, r"shape \(2, 3, 4\)"),
        (lambda x: jx.named(X, ("a", "a", "c")), ValueError, "twice"),
        (lambda x: x + axes.ones(B.resize(1)), ValueError, "size 3 in one array and 1"),
        (lambda x: x + jnp.ones(4), TypeError, "unnamed array"),
        (lambda x: x.sum("d"), ValueError, r"no axis 'd'.*a\(2\)"),
        (lambda x: x.sum(B.resize(5)), ValueError, "size 5.*size 3"),
        (lambda x: x[0], TypeError, "by name"),
        (lambda x: x["b", 3], IndexError, "axis 'b' of size 3"),
        (lambda x: x["b", x > 0], TypeError, "integers"),
        (lambda x: x.scalar(), ValueError, "no axes"),
        (lambda x: x.rearrange((A, B)), ValueError, r"leaves out \[c\(4\)\]"),
        (lambda x: axes.dot(x, x), TypeError, "axes to sum over"),
        (lambda x: axes.dot(x, x, axis="d"), ValueError, "'d'"),
        (lambda x: axes.zeros("a"), TypeError, "size of axis 'a'"),
        (lambda x: axes.stack("s", [x, x["a", 0]]), ValueError, r"arrays\[1\]"),
        (lambda x: np.asarray(x), TypeError, "drop its names"),
        (lambda x: jax.vmap(axes.sum)(x), ValueError, "jx.vmap"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call(abc())
