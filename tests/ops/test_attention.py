import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_array_equal

import jaxext as jx
from jaxext import ops
from tests.kernels.helpers import gradient
from tests.ops.helpers import HOMES, agree

rng = np.random.default_rng(0)


def visible_by_loops(batch, length, keys, options):
    """Each rule as the manual states it, for one query and one key at a time."""
    each = lambda name, default: np.broadcast_to(options.get(name, default), (batch,))
    offsets, key_counts = each("query_offset", 0), each("key_value_seq_lengths", keys)
    query_counts, ids = each("query_seq_lengths", length), options.get("segment_ids")
    before, after = np.broadcast_to(options.get("local_window_size", 10**6), (2,))
    visible, j = np.zeros((batch, 1, length, keys), bool), np.arange(keys)
    for n, i in np.ndindex(batch, length):
        at = offsets[n] + i
        row = (j < key_counts[n]) & (i < query_counts[n]) & (j >= at - before) & (j <= at + after)
        if options.get("is_causal", True):
            row &= j <= at
        if isinstance(ids, tuple):
            row &= ids[1][n] == ids[0][n, i]
        elif ids is not None:
            row &= ids[n] == ids[n, np.clip(at, 0, keys - 1)]
        visible[n, 0, i] = row
    return visible & options.get("mask", True)


def check(options, length, keys, bias_shape=None, home="cpu"):
    visible = visible_by_loops(2, length, keys, options)

    def plain(q, k, v, bias=0):
        scores = jnp.einsum("nqhd,nkd->nhqk", q, k[:, :, 0]) / 8**0.5 + bias
        weights = jax.nn.softmax(jnp.where(visible, scores, -1e30)) * visible
        return jnp.einsum("nhqk,nkd->nqhd", weights, v[:, :, 0])

    args = [rng.normal(size=(2, length, 2, 8)), *rng.normal(size=(2, 2, keys, 1, 8))]
    args += [] if bias_shape is None else [rng.normal(size=bias_shape)]
    op = lambda q, k, v, bias=None: ops.attention(q, k, v, bias=bias, **options)
    agree(op, plain, args, home)


def segments(length):
    return np.sort(rng.integers(0, 3, (2, length)))


@pytest.mark.sampled
@pytest.mark.parametrize("home", HOMES)
def test_every_option_at_once(home):
    options = dict(
        mask=rng.random((2, 1, 150, 300)) < 0.8,
        segment_ids=segments(300),
        query_offset=np.array([150, 20]),
        query_seq_lengths=np.array([150, 100]),
        key_value_seq_lengths=np.array([280, 90]),
        local_window_size=140,
    )
    check(options, 150, 300, (2, 150, 300), home)


@st.composite
def problems(draw):
    length, keys = draw(st.sampled_from([1, 5, 130, 256])), draw(st.sampled_from([1, 7, 256, 300]))
    pair = lambda low, high: st.tuples(*[st.integers(low, high)] * 2)
    shapes = st.tuples(*(st.sampled_from([1, n]) for n in (2, 2, length, keys)))
    packed = [(segments(length), segments(keys))] + [segments(keys)] * (length <= keys)
    choices = dict(
        is_causal=st.booleans(),
        mask=shapes.map(lambda shape: rng.random(shape) < 0.6),
        segment_ids=st.sampled_from(packed),
        query_offset=st.integers(-3, keys) | pair(-140, keys).map(np.array),
        query_seq_lengths=pair(0, length + 1).map(np.array),
        key_value_seq_lengths=pair(-1, keys + 1).map(np.array),
        local_window_size=st.integers(0, 200) | pair(0, 200),
    )
    options = draw(st.fixed_dictionaries({}, optional=choices))
    return options, length, keys, draw(st.none() | shapes), draw(st.sampled_from(sorted(HOMES)))


@pytest.mark.slow
@settings(max_examples=4)
@given(problems())
def test_some_options(problem):
    check(*problem)


@pytest.mark.slow
@given(problems())
def test_many_options(problem):
    check(*problem)


def test_the_options_that_jax_has_mean_the_same():
    q, k, v = rng.normal(size=(3, 2, 140, 2, 8)).astype(np.float32)
    options = dict(
        bias=rng.normal(size=(1, 2, 140, 140)).astype(np.float32),
        mask=np.eye(140, dtype=bool) | (rng.random((2, 1, 140, 140)) < 0.5),
        query_seq_lengths=np.array([140, 30], np.int32),
        key_value_seq_lengths=np.array([140, 35], np.int32),
        local_window_size=(9, 4),
        is_causal=False,
    )
    expected = jax.nn.dot_product_attention(q, k, v, **options)
    np.testing.assert_allclose(ops.attention(q, k, v, **options), expected, atol=1e-5)


@pytest.mark.sampled
@pytest.mark.parametrize("backend", ["cpu", "xla", "debug"])
def test_decoding_ignores_what_the_cache_holds_beyond_its_length(backend):
    q, k, v = rng.normal(size=(3, 140, 1, 4)).astype(np.float32)
    whole = jax.nn.dot_product_attention(q, k, v, is_causal=True)
    for t in (0, 127, 130):
        k_t, v_t = (np.where(np.arange(140)[:, None, None] <= t, x, np.nan) for x in (k, v))
        with jx.use_backend(backend):
            found = ops.attention(
                q[t : t + 1], k_t, v_t, query_offset=t, key_value_seq_lengths=t + 1
            )
        np.testing.assert_allclose(found[0], whole[t], atol=1e-5)


def test_a_bias_of_minus_infinity_hides_keys():
    q, bias = rng.normal(size=(3, 1, 4)).astype(np.float32), np.zeros((3, 3), np.float32)
    bias[1] = -np.inf
    out, pull_back = jax.vjp(lambda q, bias: ops.attention(q, q, q, bias=bias), q, bias)
    assert not out[1].any()
    assert all(np.isfinite(x).all() for x in pull_back(jnp.ones_like(out)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(mask=np.ones((3, 3))), "`mask` must have a dtype of the kind bool"),
        (dict(bias=np.ones((2, 3))), r"`bias` has the shape \(2, 3\), which does not broadcast"),
        (dict(query_offset=1.0), "`query_offset` must have a dtype of the kind integer"),
        (dict(key_value_seq_lengths=np.ones(2, int)), "`key_value_seq_lengths` has the shape"),
        (dict(local_window_size=-1), "`local_window_size` must be a non-negative"),
        (dict(segment_ids=(np.ones(3, int),)), "Pass one array, or a pair"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ops.attention(*np.ones((3, 3, 1, 4)), **options)


def test_attention_with_a_block_of_no_live_key():
    keys = jnp.where(jnp.arange(256) < 128, -np.inf, 0).reshape(256, 1, 1)
    attend = lambda v: jx.ops.attention(jnp.ones((1, 1, 1)), keys, v, is_causal=False)
    v = jnp.arange(256.0).reshape(256, 1, 1)
    assert attend(v).item() == 191.5
    assert_array_equal(gradient(attend, v).ravel(), [0] * 128 + [1 / 128] * 128)
