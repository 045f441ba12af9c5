import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxext as jx
from jaxext import ops
from tests.kernels.helpers import gradient
from tests.ops.helpers import agree, value_and_gradients

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.normal(size=shape)


def integers(low, high, *shape):
    return rng.integers(low, high, shape).astype(np.int32)


def plain_splat(points, values, shape):
    rows, columns = (
        jnp.maximum(1 - jnp.abs(points[:, a, None] - jnp.arange(n)), 0) for a, n in enumerate(shape)
    )
    return jnp.einsum("ni,nj,n...->ij...", rows, columns, values)


def plain_bag(table, weights, ids, mode):
    real = (ids != 0)[..., None]
    rows, count = table[ids] * weights[..., None], real.sum(-2)
    if mode == "max":
        return jnp.where(count > 0, jnp.where(real, rows, -np.inf).max(-2), 0)
    return (rows * real).sum(-2) / (np.maximum(count, 1) if mode == "mean" else 1)


def plain_scan(x, delta, A, B, C, D):
    h, ys = 0, []
    for t in range(x.shape[-2]):
        dt = delta[..., t, :, None]
        h = jnp.exp(dt * A) * h + dt * x[..., t, :, None] * B[..., t, None, :]
        ys.append((h * C[..., t, None, :]).sum(-1))
    return jnp.stack(ys, -2) + D * x


def plain_attention(q, k, v, causal):
    k, v = (jnp.repeat(x, q.shape[-2] // x.shape[-2], -2) for x in (k, v))
    scores = jnp.einsum("...qhd,...khd->...hqk", q, k) / q.shape[-1] ** 0.5
    visible = np.tri(*scores.shape[-2:], dtype=bool) | (not causal)
    return jnp.einsum("...hqk,...khd->...qhd", jax.nn.softmax(scores, where=visible), v)


def cases():
    """Each op, its reference and its float arguments, at sizes that leave ragged blocks."""
    ids, src, dst = integers(-2, 12, 1100), integers(-9, 9, 300), integers(-9, 9, 300)
    bags, labels = integers(0, 5, 2, 37, 3), integers(0, 300, 3, 7)
    indptr = np.cumsum([0, 3, 0, 1, 9, 2]).astype(np.int32)
    columns, rows = integers(0, 6, 15), np.repeat(np.arange(5), np.diff(indptr))
    yield (
        "histogram",
        lambda w: ops.histogram(ids, 10, w),
        lambda w: w @ (ids[:, None] == np.arange(10)).astype(w.dtype),
        [normal(1100)],
    )
    for name in ("segment_sum", "segment_max"):
        op, plain = (
            functools.partial(getattr(m, name), segment_ids=ids, num_segments=10)
            for m in (ops, jax.ops)
        )
        yield name, op, plain, [normal(1100, 2, 3).round(1)]

    def softmax(x):
        is_in = (ids[:, None] == np.arange(10))[..., None, None]
        return jax.nn.softmax(jnp.broadcast_to(x[:, None], (1100, 10, 2, 3)), 0, is_in).sum(1)

    yield (
        "segment_softmax",
        lambda x: ops.segment_softmax(x, ids, 10),
        softmax,
        [3 * np.sin(np.arange(6600.0)).reshape(1100, 2, 3)],
    )
    yield (
        "gather_scatter",
        lambda x, w: ops.gather_scatter(x, src, dst, w, 7),
        lambda x, w: jax.ops.segment_sum(x[src] * w[:, None], dst, 7),
        [normal(9, 19), normal(300)],
    )
    for mode in ("sum", "mean", "max"):
        yield (
            f"embedding_bag_{mode}",
            lambda t, w, mode=mode: ops.embedding_bag(t, bags, w, mode=mode, padding_idx=0),
            functools.partial(plain_bag, ids=bags, mode=mode),
            [normal(5, 21), normal(*bags.shape)],
        )
    points = integers(-2, 9, 300, 2) + rng.uniform(0.2, 0.8, (300, 2))
    for channels in ((), (3,)):
        yield (
            f"splat{len(channels)}",
            functools.partial(ops.splat, shape=(6, 7)),
            functools.partial(plain_splat, shape=(6, 7)),
            [points, normal(300, *channels)],
        )
    yield (
        "csr_matvec",
        lambda data, x: ops.csr_matvec(data, columns, indptr, x),
        lambda data, x: jax.ops.segment_sum(data * x[columns], rows, 5),
        [normal(15), normal(6)],
    )
    yield (
        "selective_scan",
        ops.selective_scan,
        plain_scan,
        [
            normal(2, 5, 70),
            rng.random((2, 5, 70)),
            -rng.random((70, 3)),
            *normal(2, 2, 5, 3),
            normal(70),
        ],
    )
    yield (
        "layer_norm",
        ops.layer_norm,
        lambda x, scale, bias: jax.nn.standardize(x, epsilon=1e-5) * scale + bias,
        [normal(3, 7, 300), normal(300), normal(300)],
    )
    yield (
        "rms_norm",
        ops.rms_norm,
        lambda x, scale: x / jnp.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * scale,
        [normal(21, 300), normal(300)],
    )
    yield (
        "cross_entropy",
        lambda x: ops.cross_entropy(x, labels),
        lambda x: -jnp.take_along_axis(jax.nn.log_softmax(x), labels[..., None], -1)[..., 0],
        [normal(3, 7, 300)],
    )
    yield (
        "linear_cross_entropy",
        lambda x, w, b: ops.linear_cross_entropy(x, w, labels, b),
        lambda x, w, b: (
            -(jax.nn.log_softmax(x @ w + b) * (labels[..., None] == np.arange(300))).sum(-1)
        ),
        [normal(3, 7, 40) / 4, normal(40, 300), normal(300)],
    )
    sizes = np.array([3, 0, 200, 20], np.int32)
    group = (np.repeat(np.arange(5), [*sizes, 7])[:, None] == np.arange(4)).astype(np.int32)
    yield (
        "grouped_matmul",
        lambda x, w: ops.grouped_matmul(x, w, sizes),
        lambda x, w: jnp.einsum("mk,mg,gkn->mn", x, group.astype(x.dtype), w),
        [normal(230, 40), normal(4, 40, 70)],
    )
    for causal, length in ((True, 150), (False, 9)):
        yield (
            f"attention_{causal}",
            functools.partial(ops.attention, is_causal=causal),
            functools.partial(plain_attention, causal=causal),
            [normal(length, 4, 10), normal(140, 2, 10), normal(140, 2, 10)],
        )


CASES = {name: rest for name, *rest in cases()}


def check(name, backend, dtype, tolerance):
    op, plain, args = CASES[name]
    args = [jnp.asarray(x, dtype) for x in args]
    exact = [x.astype(jnp.promote_types(dtype, np.float32)) for x in args]
    with jx.use_backend(backend):
        found = jax.jit(functools.partial(value_and_gradients, op))(args)
    assert [x.dtype for x in found[1:]] == [np.dtype(dtype)] * len(args)
    for x, y in zip(
        found, jax.jit(functools.partial(value_and_gradients, plain))(exact), strict=True
    ):
        np.testing.assert_allclose(x.astype(y.dtype), y, atol=tolerance * np.abs(y).max(), rtol=0)


@pytest.mark.sampled
@pytest.mark.parametrize("backend", ["cpu", "xla"])
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name, backend):
    check(name, backend, np.float32, 1e-5)


@pytest.mark.sampled
@pytest.mark.parametrize("name", CASES)
def test_the_blocks_of_an_accelerator(name):
    agree(*CASES[name], home="xla")


@pytest.mark.sampled
@pytest.mark.parametrize("name", CASES)
def test_bfloat16(name):
    check(name, "cpu", jnp.bfloat16, 2**-7)


@pytest.mark.sampled
@pytest.mark.parametrize("name", CASES)
def test_float64(name):
    with jax.enable_x64():
        check(name, "cpu", np.float64, 1e-12)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int32, np.uint32])
def test_histogram_counts_and_drops(dtype):
    x = integers(-5, 100, 30, 70).astype(dtype)
    expected = (x.reshape(-1, 1) == np.arange(90)).sum(0)
    np.testing.assert_array_equal(ops.histogram(x, 90), expected)


@pytest.mark.parametrize("backend, dtype", [("cpu", np.int8), ("xla", np.int16), ("debug", int)])
def test_a_dropped_edge_may_hold_anything(backend, dtype):
    x, weights = np.arange(300.0), np.array([2, np.nan, np.inf, 3])
    src, dst = np.array([5, 999, -1, -1]), np.array([127, -1, -128, 127], dtype)
    fn = lambda x, w: ops.gather_scatter(x, src, dst, w, 200)
    with jx.use_backend(backend):
        out, pull = jax.vjp(fn, x, weights)
        x_bar, weights_bar = pull(jnp.ones(200))
    np.testing.assert_array_equal(out, np.bincount([127], [2 * 5 + 3 * 299], 200))
    np.testing.assert_array_equal(x_bar, np.bincount([5, 299], [2, 3]))
    np.testing.assert_array_equal(weights_bar, [5, 0, 0, 299])


def test_segment_conventions():
    data, ids = np.array([3, -7, 5], np.int32), np.array([2, 0, 2])
    for name in ("segment_sum", "segment_max"):
        np.testing.assert_array_equal(
            getattr(ops, name)(data, ids), getattr(jax.ops, name)(data, ids)
        )
    assert ops.segment_max(data * 1.0, ids)[1] == -np.inf


def test_attention_follows_jax_nn():
    q, k, v = (jnp.asarray(normal(2, 20, heads, 8), np.float32) for heads in (4, 2, 2))
    expected = jax.nn.dot_product_attention(q, k, v, scale=0.2, is_causal=True)
    np.testing.assert_allclose(ops.attention(q, k, v, scale=0.2), expected, atol=1e-5)


def test_empty_inputs():
    none, x = np.zeros(0, np.int32), jnp.ones((3, 2))
    for found, shape in [
        (ops.histogram(none, 3), (3,)),
        (ops.gather_scatter(x, none, none), (3, 2)),
        (ops.embedding_bag(x, none.reshape(4, 0), mode="max"), (4, 2)),
        (ops.csr_matvec(jnp.zeros(0), none, np.zeros(3, np.int32), x), (2, 2)),
        (ops.layer_norm(x[:0]), (0, 2)),
        (ops.splat(x[:0], jnp.zeros(0), (2, 2)), (2, 2)),
        (ops.selective_scan(x[:0], x[:0], jnp.ones((2, 2)), x[:0], x[:0]), (0, 2)),
    ]:
        np.testing.assert_array_equal(found, np.zeros(shape, found.dtype), strict=True)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda x: ops.histogram(x, 3), "`indices` must have a dtype of the kind integer"),
        (lambda x: ops.layer_norm(x, x[0, :1]), r"`scale` must have the shape \[2\]"),
        (lambda x: ops.cross_entropy(x, np.zeros(2, int)), r"`labels` must have the shape \[3\]"),
        (lambda x: jax.jit(ops.segment_sum)(x, np.zeros(3, int)), "pass `num_segments`"),
        (lambda x: ops.embedding_bag(x, np.zeros(2, int), mode="avg"), "`mode` is 'avg'"),
        (lambda x: ops.splat(x, x, (4,)), "`shape` must be"),
        (lambda x: ops.attention(x[None], *[x[None, :2]] * 2), "3 heads, which is no multiple"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(jnp.ones((3, 2)))


def test_a_call_outside_jit_is_traced_once():
    x, labels = jnp.ones((3, 5)), np.array([0, 4, -100])
    ops.cross_entropy(x, labels, ignore_index=-100)
    with jax.no_tracing():
        found = ops.cross_entropy(x, labels, ignore_index=-100)
    np.testing.assert_allclose(found, [np.log(5), np.log(5), 0], rtol=1e-6)


def test_the_target_follows_the_back_end_and_the_mesh():
    assert jx.target_of(jnp.ones(2)) == jx.target_of()
    assert (jx.target_of().backend, jx.target_of().platform) == ("cpu", "cpu")
    with jx.use_backend("triton"):
        assert jx.target_of().backend == "triton"
    device = jax.sharding.AbstractDevice("NVIDIA A100", 108, "cuda")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
        assert jx.target_of() == jx.Target("xla", "gpu", 108)


@pytest.mark.parametrize("edges", [1024, 1025])
def test_a_dropped_write_passes_no_gradient(edges):
    at = np.zeros(edges, np.int32)
    at[-1] = 3
    found = gradient(lambda w: jx.ops.gather_scatter(jnp.ones((3, 2)), at, at, w), jnp.ones(edges))
    assert_array_equal(found, [2] * (edges - 1) + [0])


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "uint32", "int32"])
def test_an_option_is_not_cast_to_the_type_of_the_indices(dtype):
    table, top = jnp.arange(256.0)[:, None], min(np.iinfo(dtype).max, 255)
    ids = np.array([[top, 1]], dtype)
    for padding in (-1, 257, 2**32 + 1):
        assert jx.ops.embedding_bag(table, ids, padding_idx=padding) == top + 1


def test_empty_axes_in_ops():
    x, ones, ids = jnp.arange(15.0).reshape(5, 3), jnp.ones, jnp.zeros(0, int)
    assert_allclose(
        jx.ops.selective_scan(x, x, ones((3, 0)), ones((5, 0)), ones((5, 0)), x[0]), x[0] * x
    )
    assert jx.ops.layer_norm(ones((4, 0))).shape == jx.ops.rms_norm(ones((4, 0))).shape == (4, 0)
    assert jnp.isnan(jx.ops.cross_entropy(ones((2, 0)), jnp.zeros(2, int))).all()
    for mode in ("sum", "mean", "max"):
        assert not jx.ops.embedding_bag(x, jnp.zeros((2, 0), int), mode=mode).any()
        assert jx.ops.embedding_bag(ones((5, 0)), jnp.zeros((2, 3), int), mode=mode).shape == (2, 0)
    assert not jx.ops.gather_scatter(x, ids, ids).any()
    assert jx.ops.gather_scatter(ones((5, 0)), jnp.arange(2), jnp.arange(2)).shape == (5, 0)
    assert not jx.ops.csr_matvec(ones(0), ids, jnp.zeros(3, int), x).any()
    assert jx.ops.splat(ones((4, 2)), ones((4, 0)), (3, 3)).shape == (3, 3, 0)
    assert jx.ops.splat(ones((4, 2)), ones(4), (0, 3)).shape == (0, 3)
    assert jx.ops.segment_max(ones((4, 0)), jnp.arange(4), 2).shape == (2, 0)
    assert jx.ops.histogram(jnp.arange(4), 0).shape == (0,)


def test_an_array_as_an_option():
    with pytest.raises(TypeError, match=r"^layer_norm: `epsilon`.*`float\(epsilon\)`"):
        jx.ops.layer_norm(jnp.ones(4), epsilon=jnp.float32(1e-5))
    with pytest.raises(TypeError, match=r"^embedding_bag: `padding_idx`.*`int\(padding_idx\)`"):
        jx.ops.embedding_bag(jnp.ones((4, 2)), jnp.zeros((1, 2), int), padding_idx=jnp.int32(0))


def test_segment_softmax_of_extreme_rows():
    x, ids = (
        jnp.array([1e4, 1e4, -np.inf, -np.inf, 3, np.nan, -np.inf]),
        jnp.array([0, 0, 1, 1, 2, 9, 2]),
    )
    assert ops.segment_softmax(x, ids, 4).tolist() == [0.5, 0.5, 0, 0, 1, 0, 0]
    gradient = jax.grad(lambda x: ops.segment_softmax(x, ids, 4)[0])(x)
    assert gradient.tolist() == [0.25, -0.25, 0, 0, 0, 0, 0]
