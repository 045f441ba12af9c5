"""A kernel that stores the rows between offsets, against a loop in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxext as jx

ROWS, LENGTH = 80, 400
X = np.random.default_rng(0).normal(size=LENGTH).astype(np.float32)
RISING = np.sort(np.random.default_rng(1).integers(0, LENGTH, ROWS + 1)).astype(np.int32)


@jx.kernel(out_shape=lambda x, offsets: x, grid=lambda x, offsets: len(offsets) - 1)
def centred(x, offsets, out):
    start, stop = offsets[jx.program_id(0)], offsets[jx.program_id(0) + 1]
    total = lax.fori_loop(start, stop, lambda k, total: total + x[k], 0.0)

    def put(k, _):
        out[k] = x[k] * total

    lax.fori_loop(start, stop, put, None)


def in_chunks(is_live, shift=0):
    @jx.kernel(out_shape=lambda x, offsets: x, grid=lambda x, offsets: len(offsets) - 1)
    def centred(x, offsets, out):
        start, stop = offsets[jx.program_id(0)], offsets[jx.program_id(0) + 1]
        total = lax.fori_loop(start, stop, lambda k, total: total + x[k], 0.0)

        def put(chunk, _):
            lane = chunk * 8 + jnp.arange(8) + shift
            live = is_live(lane, start, stop)
            jx.store(out, start + lane, jx.load(x, start + lane, mask=live) * total, mask=live)

        lax.fori_loop(0, jx.cdiv(stop - start, 8), put, None)

    return centred


SPELLINGS = {
    "cells": centred,
    "chunks up to the end": in_chunks(lambda lane, start, stop: start + lane < stop),
    "chunks up to the length": in_chunks(lambda lane, start, stop: stop - start > lane),
}
OVERLAPPING = {
    "starts early": in_chunks(lambda lane, start, stop: start + lane < stop, shift=-1),
    "ends late": in_chunks(lambda lane, start, stop: start + lane < stop + 1),
    "has the wrong limit": in_chunks(lambda lane, start, stop: lane < stop),
}


def plain(x, offsets):
    members = np.zeros((LENGTH, LENGTH), np.float32)
    for start, stop in zip(offsets, offsets[1:], strict=False):
        at = np.arange(start, stop) % LENGTH
        members[at] = np.bincount(at, minlength=LENGTH)
    return x * jnp.dot(members, x, precision="highest")


@pytest.mark.sampled
@pytest.mark.parametrize("backend", ["cpu", "xla"])
@pytest.mark.parametrize(
    "offsets",
    [RISING, np.roll(RISING, 30), RISING - np.int32(40)],
    ids=["rising", "falling", "negative"],
)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_the_last_program_wins_where_rows_overlap(backend, offsets, spelling):
    def both(fn):
        found, pull_back = jax.vjp(lambda x: fn(x, offsets), X)
        return found, pull_back(np.cos(np.arange(LENGTH, dtype=np.float32)))[0]

    with jx.use_backend(backend):
        np.testing.assert_allclose(both(SPELLINGS[spelling]), both(plain), 1e-4, 1e-4)


@pytest.mark.parametrize("spelling", OVERLAPPING)
def test_chunks_that_leave_their_rows_keep_their_order(spelling):
    kernel, offsets = OVERLAPPING[spelling], np.arange(5, LENGTH, 5, np.int32)
    with jx.use_backend("debug"):
        expected = kernel(X, offsets)
    with jx.use_backend("xla"):
        np.testing.assert_allclose(kernel(X, offsets), expected, 1e-5)
    assert "checks the indices" not in str(jx.explain(kernel, X, offsets))


def test_a_long_mask_of_a_row():
    def is_live(lane, start, stop):
        live, is_counted = start + lane < stop, lane >= 0
        for k in range(1100):
            live &= is_counted & (start != -1 - k % 2)
        return live

    np.testing.assert_allclose(in_chunks(is_live)(X, RISING), plain(X, RISING), 1e-4, 1e-4)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_the_gradient_runs_on_threads(change_host, spelling):
    change_host(cores=4)
    x, offsets = jnp.ones(2**20), jnp.arange(0, 2**20, 16)
    report = str(jx.explain(jax.grad(lambda x: SPELLINGS[spelling](x, offsets).sum()), x))
    assert "4 threads" in report.partition("centred_vjp")[2].splitlines()[1]
    assert "one after another" not in report and "centred_check" not in report
