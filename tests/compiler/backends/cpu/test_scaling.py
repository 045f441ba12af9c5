"""The scheduler's decisions and results on machines with more cores than this one."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxext as jx
from jaxext import ops
from jaxext._compiler.costs import rates
from tests.kernels import harsh_kernels, random_kernels

rng = np.random.default_rng(0)
floats = lambda *shape: jax.ShapeDtypeStruct(shape, np.float32)
ints = lambda *shape: jax.ShapeDtypeStruct(shape, np.int32)
normal = lambda *shape: rng.normal(size=shape).astype(np.float32)


@pytest.fixture(params=[16, 64])
def cores(request, change_host):
    change_host(cores=request.param)
    jax.clear_caches()
    yield request.param
    jax.clear_caches()


@pytest.fixture
def eager_threads(monkeypatch):
    """Share out even the least work, so that small kernels get the schedules of large ones."""
    monkeypatch.setattr(rates, "THREAD", 1 / 16)
    monkeypatch.setattr(rates, "LINE", 0)


def with_gradients(fn, count):
    def both(*args):
        out, pull_back = jax.vjp(lambda *xs: fn(*xs, *args[count:]), *args[:count])
        return out, *pull_back(jnp.arange(out.size).reshape(out.shape) % 3 - 1.0)

    return both


def same_bits_and_close(fn, reference, args):
    """Whole numbers add up to the same in any order. Others show the order."""
    fn, whole = jax.jit(fn), [x.round() for x in args]
    for found, expected in zip(fn(*whole), jax.jit(reference)(*whole), strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-5)
    first = fn(*args)
    for _ in range(3):
        assert [x.tobytes() for x in fn(*args)] == [x.tobytes() for x in first]


def writes(fn, *args):
    return " ".join(x for kernel in jx.explain(fn, *args).kernels for x in kernel.writes.values())


@jx.kernel(
    out_shape=lambda a, b: floats(len(a), b.shape[1]),
    grid=lambda a, b: (jx.cdiv(len(a), 64), jx.cdiv(b.shape[1], 64)),
    in_specs=lambda a, b: [
        jx.BlockSpec((64, len(b)), lambda i, j: (i, 0)),
        jx.BlockSpec((len(b), 64), lambda i, j: (0, j)),
    ],
    out_specs=jx.BlockSpec((64, 64), lambda i, j: (i, j)),
)
def product(a, b, out):
    out[...] = a[...] @ b[...]


messages = lambda x, w, src, dst: ops.gather_scatter(x, src, dst, w)
csr = lambda data, x, indices, indptr: ops.csr_matvec(data, indices, indptr, x)
E20, E25 = 2**20, 2**25
LARGE = {
    "messages": (messages, 2, [floats(50_000, 64), floats(E20), ints(E20), ints(E20)]),
    "many nodes": (messages, 2, [floats(2_400_000, 64), floats(E25), ints(E25), ints(E25)]),
    "product": (product, 2, [floats(4096, 4096)] * 2),
    "embedding bag": (ops.embedding_bag, 1, [floats(E20, 64), ints(2**16, 32)]),
    "layer norm": (ops.layer_norm, 3, [floats(2**15, 1024), floats(1024), floats(1024)]),
}


@pytest.mark.parametrize("name", LARGE)
def test_most_cores_work_in_bounded_memory(cores, name):
    fn, count, args = LARGE[name]
    out = jax.eval_shape(fn, *args)
    forward, backward = jx.explain(with_gradients(fn, count), *args).kernels
    for kernel, outputs in (forward, [out]), (backward, args[:count]):
        assert kernel.threads >= 0.75 * cores
        tiles = cores * 2**23 * (name == "product")
        assert kernel.scratch_bytes <= 2 * sum(4 * x.size for x in outputs) + cores * 2**20 + tiles


def test_scatters_split_by_destination(cores):
    nodes, edges = 6000, 2**17 + 3
    src, dst = rng.integers(-nodes, nodes, (2, edges), np.int32)
    dst[::7], dst[5::1001] = 17, nodes + 3  # One popular cell, and one that does not exist.
    args = normal(nodes, 64), normal(edges), src, dst

    def plain(x, w, src, dst):  # A negative `dst` is dropped.
        return jax.ops.segment_sum(w[:, None] * jnp.asarray(x)[src], dst, nodes)

    assert "split by destination" in writes(messages, *args)
    same_bits_and_close(with_gradients(messages, 2), with_gradients(plain, 2), args)


def test_a_product_has_a_stage_for_each_gradient(cores):
    args, both = (normal(1000, 400), normal(400, 1030)), with_gradients(product, 2)
    assert jax.jit(both).lower(*args).as_text().count("custom_call @jaxext") == 3
    same_bits_and_close(both, with_gradients(jnp.matmul, 2), args)


@pytest.mark.sampled
@pytest.mark.parametrize("order", ["rising", "shuffled", "negative"])
def test_runs_are_owned_only_while_the_offsets_rise(cores, order):
    rows = 40_000
    indptr = np.concatenate([[0], rng.integers(0, 12, rows).cumsum()]).astype(np.int32)
    size = int(indptr[-1])
    if order == "shuffled":  # Every second run is empty, and the others overlap.
        indptr[::2], indptr[1::2] = 0, 9
    if order == "negative":  # The first run counts from the end, as the last one does.
        indptr[0] = -40
    lengths = np.maximum(np.diff(indptr), 0)
    row = np.repeat(np.arange(rows), lengths)
    entry = np.concatenate([np.arange(a, b) for a, b in zip(indptr, indptr[1:], strict=False)])
    args = normal(size), normal(rows), rng.integers(0, rows, size, np.int32), indptr

    def plain(data, x, indices, _):
        terms = jnp.asarray(data)[entry] * jnp.asarray(x)[indices[entry]]
        return jnp.zeros(rows).at[row].add(terms)

    both = with_gradients(csr, 2)
    assert "each cell by one thread" in jx.explain(both, *args).kernels[-1].writes.values()
    same_bits_and_close(both, with_gradients(plain, 2), args)


@pytest.mark.slow
def test_attention_shares_out_its_gradient(cores):
    args = tuple(normal(3, 400, 3, 32))
    plain = lambda *args: jax.nn.dot_product_attention(*args, is_causal=True)
    assert jx.explain(with_gradients(ops.attention, 3), *args).kernels[-1].threads > 3
    same_bits_and_close(with_gradients(ops.attention, 3), with_gradients(plain, 3), args)


@pytest.mark.sampled
@pytest.mark.parametrize("number", range(3))
def test_random_kernels_on_many_threads(cores, eager_threads, number):
    random_kernels.check(random_kernels.generate(random.Random(cores + number)), ["cpu"], False)
    assert harsh_kernels.attempt(cores + number, ["cpu"])
