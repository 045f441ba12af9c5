"""Each op under every transformation. `test_ops.py` compares the values with plain JAX."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

from jaxext import ops
from jaxext.testing import check_rules


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


IDS = np.array([2, 0, 2, 1, 0], np.int32)
POINTS = np.array([[0.3, 1.6], [1.7, -0.4], [0.6, 1.2]], np.float32)
CASES = {
    "histogram": (lambda ids, w: ops.histogram(ids, 3, w), IDS, normal(5)),
    "segment_sum": (functools.partial(ops.segment_sum, num_segments=3), normal(5), IDS),
    "segment_softmax": (functools.partial(ops.segment_softmax, num_segments=3), normal(5), IDS),
    "segment_max": (functools.partial(ops.segment_max, num_segments=3), normal(5), IDS),
    "splat": (functools.partial(ops.splat, shape=(2, 3)), POINTS, normal(3)),
    "gather_scatter": (ops.gather_scatter, normal(3), IDS, IDS[::-1], normal(5)),
    "embedding_bag": (ops.embedding_bag, normal(3, 2), IDS, normal(5)),
    "csr_matvec": (
        lambda data, x: ops.csr_matvec(data, IDS, np.array([0, 2, 2, 5]), x),
        normal(5),
        normal(3),
    ),
    "layer_norm": (ops.layer_norm, normal(2, 5), normal(5), -normal(5)),
    "rms_norm": (ops.rms_norm, normal(2, 5), normal(5)),
    "cross_entropy": (ops.cross_entropy, normal(5, 3), IDS),
    "linear_cross_entropy": (ops.linear_cross_entropy, normal(5, 2), normal(2, 3), IDS),
    "grouped_matmul": (
        lambda x, w: ops.grouped_matmul(x, w, np.array([2, 0, 2])),
        normal(5, 2),
        normal(3, 2, 2),
    ),
    "attention": (lambda qkv: ops.attention(*qkv[:, :, None]), normal(3, 4, 2)),
    "selective_scan": (
        lambda x, A: ops.selective_scan(x[0], jnp.abs(x[1]), A, x[2], x[3]),
        normal(4, 3, 2),
        -np.abs(normal(2, 2)),
    ),
}
ALWAYS = "segment_max", "gather_scatter", "cross_entropy"


def test_every_op_has_a_case():
    assert sorted(CASES) == sorted(ops.__all__)


@pytest.mark.sampled
@pytest.mark.parametrize(
    "name",
    [name if name in ALWAYS else pytest.param(name, marks=pytest.mark.slow) for name in CASES],
)
def test_rules(name):
    op, *args = CASES[name]
    check_rules(op, [jnp.asarray(x) for x in args])
