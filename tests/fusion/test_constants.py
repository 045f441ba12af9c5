"""Small constant indices are compiled into kernels, and change no result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from jax import lax

import jaxext as jx
from tests.fusion.helpers import assert_same, check, normal, total

runs = st.builds(lambda a, s, n: a + s * np.arange(n), *map(st.integers, (-9, -2, 1), (9, 2, 8)))
tables = runs | st.lists(st.integers(-9, 9), min_size=1, max_size=8).map(np.array)


def stepping(at, mask=True):
    def step(x, k):
        y = jnp.where(mask, jnp.sin(x.at[at].get(mode="fill", fill_value=1)), 0)
        return 0.5 * x.at[at].add(y) + jnp.asarray(at)[k % len(at)] / 8, y

    return lambda x: lax.scan(step, x, jnp.arange(6))


@settings(max_examples=12)
@given(tables, st.sampled_from([np.asarray, jnp.asarray]), st.booleans())
def test_any_table(at, kind, is_batched):
    f = stepping(kind(at.astype(np.int32)), kind(at % 2 == 0))
    f, x = (jax.vmap(f), normal(20, 7)) if is_batched else (f, normal(7))
    check(f, x)
    assert_same(jax.grad(total(jx.fuse(f)))(x), jax.grad(total(f))(x))


@pytest.mark.parametrize("is_switch", [False, True])
def test_an_index_that_counts_up_is_no_gather(is_switch, tmp_path, monkeypatch):
    monkeypatch.setenv("JAXEXT_DUMP_IR", str(tmp_path))
    at, x = np.arange(3, 19 + is_switch), normal(24)

    def f(x):
        return lax.fori_loop(0, 50, lambda _, x: x.at[at].set(jnp.tan(x[at] / 2)), x)

    with jx.fuse_all(is_switch):
        found = jax.jit(f if is_switch else jx.fuse(f))(x)
    assert_same(found, f(x))
    assert any(f"[3:{at[-1] + 1}]" in path.read_text() for path in tmp_path.rglob("*assemble*"))


def test_a_table_that_is_changed_in_place():
    at, x = np.array([4, 0, 2], np.int32), normal(7)
    fused, plain = jx.fuse(stepping(at)), jax.jit(stepping(at))
    for first in 4, 5:
        at[0] = first
        assert_same(jax.jit(lambda x: fused(x))(x), jax.jit(lambda x: plain(x))(x))
