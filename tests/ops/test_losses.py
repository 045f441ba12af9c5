import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxext as jx
from jaxext import ops
from tests.ops.helpers import HOMES, agree

rng = np.random.default_rng(0)
CLASSES = 2100
LABELS = np.where(rng.random((2, 35)) < 0.3, -100, rng.integers(0, CLASSES, (2, 35)))


def plain(logits, smoothing):
    target = (1 - smoothing) * (LABELS[..., None] == np.arange(CLASSES))
    losses = -((target + smoothing / CLASSES) * jax.nn.log_softmax(logits)).sum(-1)
    return jnp.where(LABELS == -100, 0, losses)


@pytest.mark.sampled
@pytest.mark.parametrize("home", HOMES)
def test_ignored_labels_and_smoothing(home):
    options = dict(label_smoothing=0.1)
    logits = [3 * rng.normal(size=(2, 35, CLASSES))]
    agree(lambda x: ops.cross_entropy(x, LABELS, **options), lambda x: plain(x, 0.1), logits, home)
    layer = [rng.normal(size=(2, 35, 40)), rng.normal(size=(40, CLASSES)) / 4]
    op = lambda x, w: ops.linear_cross_entropy(x, w, LABELS, **options)
    agree(op, lambda x, w: plain(x @ w, 0.1), layer, home)


@pytest.mark.parametrize("backend", ["cpu", "xla", "debug"])
def test_an_ignored_row_may_hold_anything(backend):
    x = np.array([[0, np.log(3), -np.inf], [np.nan, np.inf, 0]], np.float32)
    total = lambda x: ops.cross_entropy(x, np.array([0, 7]), ignore_index=7).sum()
    with jx.use_backend(backend):
        loss, gradient = jax.value_and_grad(total)(x)
    np.testing.assert_allclose(loss, np.log(4), rtol=1e-6)
    np.testing.assert_allclose(gradient, [[-0.75, 0.75, 0], [0, 0, 0]], atol=1e-6)


@pytest.mark.parametrize(
    "labels, options, expected",
    [
        (np.int32([-100, -1, -200, 200, 100]), {}, "0 nan nan nan loss"),
        (np.int8([-100, -1, -128, 127, 100]), dict(label_smoothing=1.0), "0 nan nan loss loss"),
        (np.uint8([156, 255, 200, 199, 100]), {}, "loss nan nan loss loss"),
        (np.uint32([2**32 - 100, 2**31, 0, 1, 2]), {}, "nan nan loss loss loss"),
        (np.int32([-100, -1, -2, 0, 1]), dict(ignore_index=-1), "nan 0 nan loss loss"),
        (np.int32([-100, -1, -2, 0, 1]), dict(ignore_index=None), "nan nan nan loss loss"),
    ],
)
def test_a_label_that_is_no_class_is_ignored_or_gives_nan(labels, options, expected):
    x, weight = np.ones((5, 2), np.float32), np.ones((2, 200), np.float32)
    expected = [np.log(200) if word == "loss" else float(word) for word in expected.split()]
    plain_logits = ops.cross_entropy(x @ weight, labels, **options)
    for found in plain_logits, ops.linear_cross_entropy(x, weight, labels, **options):
        np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_the_linear_layer_never_holds_all_logits():
    x, w = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((4096, 16), (16, 8192)))
    loss = lambda x, w: ops.linear_cross_entropy(x, w, np.zeros(4096, np.int32)).sum()
    memory = jax.jit(jax.grad(loss, (0, 1))).lower(x, w).compile().memory_analysis()
    per_thread = memory.temp_size_in_bytes / jx.target_of().processors
    assert per_thread < 4096 * 8192 * 4 / 50


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(label_smoothing=1.5), "`label_smoothing` is 1.5. Pass a number from 0 to 1"),
        (dict(ignore_index=0.5), "`ignore_index` is 0.5. Pass an integer"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ops.cross_entropy(np.ones((1, 2)), np.zeros(1, int), **options)
