"""Kernels that are large enough to be shared among threads."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxext as jx
from jaxext._compiler.backends.cpu import schedule
from jaxext._compiler.backends.cpu.native import pace

N, BLOCK = 2**19 + 77, 256
rng = np.random.default_rng(0)
VALUES, IDS = rng.normal(size=N).astype(np.float32), rng.integers(0, 1000, N).astype(np.int32)


@pytest.fixture(params=[2, 7])
def cores(request, change_host):
    change_host(cores=request.param)


def scatter(atomic, dtype=np.float32, cells=1000):
    @jx.kernel(
        out_shape=jax.ShapeDtypeStruct((cells,), dtype), grid=jx.cdiv(N, BLOCK), backend="cpu"
    )
    def body(values, ids, out):
        lane = jx.program_id(0) * BLOCK + jnp.arange(BLOCK)
        atomic(out, jx.load(ids, lane), jx.load(values, lane), mask=lane < N)

    return body


def temporaries(fn, *args):
    return jax.jit(fn).lower(*args).compile().memory_analysis().temp_size_in_bytes


def test_sums_have_the_same_bits_on_every_run(cores):
    add = scatter(jx.atomic_add)
    assert temporaries(add, VALUES, IDS) >= 4000  # There is a private copy, so threads share it.
    first = np.asarray(add(VALUES, IDS))
    np.testing.assert_allclose(first, np.bincount(IDS, VALUES), atol=1e-3)
    assert all(np.asarray(add(VALUES, IDS)).tobytes() == first.tobytes() for _ in range(20))


@pytest.mark.parametrize(
    "atomic, reference",
    [
        (jx.atomic_max, np.maximum),
        (jx.atomic_min, np.minimum),
        (jx.atomic_xor, np.bitwise_xor),
        (jx.atomic_and, np.bitwise_and),
    ],
)
def test_private_copies_start_from_the_identity(cores, atomic, reference):
    values, expected = (VALUES * 100 - 300).astype(np.int32), np.zeros(1000, np.int32)
    reference.at(expected, IDS, values)
    np.testing.assert_array_equal(scatter(atomic, np.int32)(values, IDS), expected)


def test_private_copies_stay_under_the_cap(monkeypatch, change_host):
    change_host(cores=256)
    monkeypatch.setattr(schedule, "PRIVATE_BYTES", 2**16)
    add = scatter(jx.atomic_add, cells=2**12)
    assert 2**14 <= temporaries(add, VALUES, IDS) <= 2**16 + 2**12
    np.testing.assert_allclose(add(VALUES, IDS)[:1000], np.bincount(IDS, VALUES), atol=1e-3)


def test_counters_follow_the_order_of_programs(cores):
    @jx.kernel(out_shape=lambda ids: (ids, ids[:1000]), grid=jx.cdiv(N, BLOCK), backend="cpu")
    def rank(ids, out, counts):
        lane = jx.program_id(0) * BLOCK + jnp.arange(BLOCK)
        jx.store(out, lane, jx.atomic_add(counts, jx.load(ids, lane), 1, mask=lane < N))

    order, counts = np.argsort(IDS, kind="stable"), np.bincount(IDS)
    expected = np.arange(N) - np.repeat(np.cumsum(counts) - counts, counts)
    np.testing.assert_array_equal(np.asarray(rank(IDS)[0])[order], expected)


def test_gradients_with_owned_and_shared_outputs(cores):
    x, scale = rng.normal(size=(3, 701, 300)).astype(np.float32), VALUES[:300]
    plain = lambda x, scale: jax.nn.standardize(x) * scale
    gradient = lambda fn: jax.jit(
        jax.grad(lambda *args: jnp.sin(jax.vmap(fn, (0, None))(*args)).sum(), (0, 1))
    )
    jax.clear_caches()
    for found, expected in zip(
        gradient(jx.ops.layer_norm)(x, scale), gradient(plain)(x, scale), strict=False
    ):
        np.testing.assert_allclose(found, expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("inner", [(1,), (3,), (2, 5)])
def test_each_program_runs_once_when_only_the_first_axis_is_split(cores, inner):
    count = 20_011

    @jx.kernel(out_shape=jax.ShapeDtypeStruct((1000, 32), np.int32), grid=(count, *inner))
    def add(ids, out):
        number = 1 + sum(jx.program_id(1 + a) for a in range(len(inner)))
        jx.atomic_add(out, ids[jx.program_id(0)], number * jnp.arange(32))

    total = (1 + np.indices(inner).sum(0)).sum()
    counts = np.bincount(IDS[:count], minlength=1000)
    np.testing.assert_array_equal(add(IDS), np.outer(counts, total * np.arange(32)))


def test_a_short_call_has_the_same_bits_when_it_tries_one_thread(cores):
    count = N // 8

    @jx.kernel(out_shape=jax.ShapeDtypeStruct((8,), np.float32), grid=count // BLOCK, backend="cpu")
    def total(values, out):
        terms = jnp.sin(values[jx.ds(jx.program_id(0) * BLOCK, BLOCK)])
        jx.atomic_add(out, ..., terms.reshape(-1, 8).sum(0))

    values = jnp.asarray(VALUES[: count // BLOCK * BLOCK])
    assert pace.IS_ALONE in total.source(values)
    # The first trial comes after six rounds, and a call with threads has over a fortieth of one.
    found = {np.asarray(total(values)).tobytes() for _ in range(400)}
    assert len(found) == 1
    np.testing.assert_allclose(total(values), np.sin(values).reshape(-1, 8).sum(0), atol=1e-3)
