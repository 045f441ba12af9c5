"""What decoding with a cache needs, against NumPy."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxext as jx
from jaxext import axes

A = np.random.default_rng(0).normal(size=(2, 6, 3)).astype(np.float32)
X = jx.named(A, ("batch", "pos", "embed"))


def plain(x, names=X.axis_names):
    return x.rearrange(names).array


@given(st.integers(-4, 8), st.integers(0, 7), st.sampled_from([axes.ds, jx.ds]))
def test_a_window_reads_zeros_and_drops_writes_outside_its_axis(start, size, ds):
    @jax.jit
    def both(at):
        return X["pos", ds(at, size)], X.at["pos", ds(at, size)].add(1)

    (read, written), padded = both(start), np.pad(A, [(0, 0), (4, 9), (0, 0)])
    assert read.axis_names == X.axis_names
    assert_array_equal(read.array, padded[:, start + 4 : start + 4 + size])
    padded[:, start + 4 : start + 4 + size] += 1
    assert_array_equal(written.array, padded[:, 4:10])


def test_windows_on_two_axes_and_with_a_start_for_each_sequence():
    found = X["batch", axes.dblock(1, 1), "embed", axes.ds(1, jx.Axis("two", 2))]
    assert_array_equal(found.array, A[1:, :, 1:])
    found = X["pos", axes.ds(jx.named([1, 4], "batch"), 2)]
    assert_array_equal(found.array, [A[0, 1:3], A[1, 4:6]])


def test_modes():
    at = X.at["pos", jx.named([1, 9], "pos")]
    assert_array_equal(at.get(mode="clip").array, A[:, [1, 5]])
    assert_array_equal(at.get(mode="fill", fill_value=7).array[:, 1], np.full((2, 3), 7))
    assert_array_equal(at.set(0, mode="drop").array[:, 5], A[:, 5])
    assert not at.set(0, mode="clip").array[:, 5].any()
    assert_array_equal(X.at["pos", 9].get(mode="clip").array, A[:, 5])


@given(st.integers(-6, 7), st.integers(-6, 7))
def test_updated_slice(first, second):
    update, expected = jx.named(np.float32([10, 20]), "pos"), A.copy()
    for row, at in zip(expected, (first, second), strict=True):
        row[min(at + 6 * (at < 0), 4) :][:2] = [[10], [20]]
    write = jax.jit(lambda at: X.updated_slice({"pos": at}, update))
    assert_array_equal(write(jx.named([first, second], "batch")).array, expected)
    assert_array_equal(write(first).array[0], expected[0])


W = jx.named(A[0, :4].T, ("embed", "out"))


@pytest.mark.parametrize(
    "equation, aliases, names, expected",
    [
        ("b p e, e o -> o b", {}, ("out", "batch"), "bpe,eo->ob"),
        ("... e, e o -> ... o", {}, ("batch", "pos", "out"), "bpe,eo->bpo"),
        ("b p e, f o -> e o", {}, ("embed", "out"), "bpe,fo->eo"),
        ("{embed} ->", {}, ("batch", "pos", "out"), "bpe,eo->bpo"),
        ("{k pos} -> pos ...", {"k": "embed"}, ("pos", "batch", "out"), "bpe,eo->pbo"),
        ("-> out pos", {}, ("out", "pos"), "bpe,eo->op"),
    ],
)
def test_einsum(equation, aliases, names, expected):
    found = axes.einsum(equation, X, W, **aliases)
    assert found.axis_names == names
    assert_allclose(found.array, np.einsum(expected, A, W.array), 1e-4, 1e-5)


def test_top_k_pad_repeat_and_argmax():
    values, positions = axes.top_k(X, "pos", 2, "best")
    assert values.axis_names == ("batch", "best", "embed")
    assert_array_equal(positions.array, np.argsort(-A, 1)[:, :2])
    assert_array_equal(values.array, -np.sort(-A, 1)[:, :2])
    for options in {"constant_values": 2}, {"mode": "edge"}:
        expected = np.pad(A, [(0, 0), (1, 2), (0, 0)], **options)
        assert_array_equal(axes.pad(X, {"pos": (1, 2)}, **options).array, expected)
    assert_array_equal(axes.repeat(X, 2, "embed").array, A.repeat(2, 2))
    repeat = jax.jit(lambda counts: axes.repeat(X, counts, "embed", 4))
    assert_array_equal(repeat(jx.named([1, 0, 3], "embed")).array, A.repeat([1, 0, 3], 2))
    assert (X.argmax().item(), axes.argmin(X, None).item()) == (A.argmax(), A.argmin())


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: axes.einsum("bpe,eo->bo", X, W), "spaces between"),
        (lambda: axes.einsum("b p e", X), "`equation` is"),
        (lambda: axes.einsum("{time} ->", X), "no array has the axis 'time'"),
        (lambda: axes.top_k(X, "pos", 7), "`k` is 7"),
        (lambda: X.updated_slice({"pos": 1}, X["pos", 0]), "lacks the axis 'pos'"),
        (lambda: X.updated_slice({"pos": 5}, X["pos", :2]), "does not fit"),
        (lambda: X["pos", axes.ds(0, jnp.array(2))], "Only its start"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_decoding_in_a_scan_is_causal_attention():
    def step(cache, t, x):
        cache = cache.updated_slice({"pos": t}, x.broadcast_axis(jx.Axis("pos", 1)))
        scores = axes.einsum("{embed} ->", x, cache)
        weights = axes.softmax(scores, "pos", where=axes.arange(jx.Axis("pos", 6)) <= t)
        return cache, axes.einsum("{pos} ->", weights, cache)

    found = jx.scan(step, "pos")(axes.zeros_like(X), jnp.arange(6), X)[1]
    expected = jax.nn.dot_product_attention(*[A[:, :, None]] * 3, scale=1.0, is_causal=True)
    assert_allclose(plain(found), expected[:, :, 0], 1e-4, 1e-5)


def test_haliaxs_layers_run_in_a_stack_and_a_scan():
    hax = pytest.importorskip("haliax")
    embed, wide, layers = hax.Axis("embed", 3), hax.Axis("wide", 8), hax.Axis("layer", 4)

    class Block(eqx.Module):
        norm: hax.nn.LayerNorm
        up: hax.nn.Linear
        down: hax.nn.Linear

        @staticmethod
        def init(key):
            up, down = (
                hax.nn.Linear.init(*pair, key=key) for pair in ((embed, wide), (wide, embed))
            )
            return Block(hax.nn.LayerNorm.init(embed), up, down)

        def __call__(self, x):
            return x + self.down(hax.nn.gelu(self.up(self.norm(x))))

    def gradient(library, fold):
        keys = jax.random.split(jax.random.key(0), 4)
        stack = library.Stacked.init(layers, Block, gradient_checkpointing=True)(keys)
        xs = hax.named(jnp.asarray(A), X.axis_names)

        def loss(stack):
            run = fold(lambda h, x: hax.tanh(stack.fold(h + x)), xs.resolve_axis("pos"))
            return run(xs["pos", 0], xs).sum().scalar()

        return jax.tree.leaves(jax.jit(jax.grad(loss))(stack))

    for x, y in zip(gradient(jx.nn, jx.fold), gradient(hax.nn, hax.fold), strict=True):
        assert_allclose(x, y, 1e-3, 1e-4)
