import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxext as jx
from jaxext.fusion import _compare
from tests.fusion.helpers import normal, swings, total

Y = normal(64, 2)


@pytest.mark.parametrize("on", [False, True])
@pytest.mark.parametrize("f", [swings, jx.fuse(swings), jax.grad(total(jx.fuse(swings)), 1)])
def test_one_side_has_kernels_and_the_other_none(f, on, monkeypatch):
    def quickest(calls, args, rounds):
        assert ["jaxext_kernel" in call.as_text() for call in calls] == [False, True]
        return [3e-3, 1.5e-3]

    monkeypatch.setattr(_compare, "quickest", quickest)
    with jx.fuse_all(on):
        found = jx.compare(f, 1.0, Y)
    assert found.speedup == 2 and found.difference < 1e-4
    assert "2.00×" in str(found) and "<td" in found._repr_html_()


def test_any_arguments_and_results():
    def f(y, *, label, key):
        return {label: swings(1.0, y), "key": key, "nan": jnp.log(-(y[0] ** 2)), "text": "a"}

    found = jx.compare(f, np.asarray(Y), label="angles", key=jax.random.key(0))
    assert min(found.jit_first_call, found.fuse_first_call, found.speedup) > 0
    assert found.difference < 1e-4


@pytest.mark.parametrize(
    ("x", "y", "expected"),
    [
        ([1.0, np.inf, np.nan], [1.5, np.inf, np.nan], 0.5),
        ([1.0], [np.nan], math.inf),
        ([3j], [4 + 0j], 5),
        (np.uint32([1, 2**32 - 1]), np.uint32([3, 2**32 - 2]), 2),
        ([True], [False], 1),
        ([], [], 0),
    ],
)
@pytest.mark.no_region
def test_the_difference(x, y, expected):
    assert _compare._difference(jnp.asarray(x), jnp.asarray(y)) == expected


@pytest.mark.no_region
def test_bad_input():
    with pytest.raises(TypeError, match="`f` must be a function"):
        jx.compare(Y)
    with pytest.raises(TypeError, match="outside `jit`"):
        jax.jit(lambda y: jx.compare(jnp.sin, y))(Y)
    with pytest.raises(TypeError, match="is a `Ref`"):
        jx.compare(lambda ref: ref[...], jax.new_ref(Y))
