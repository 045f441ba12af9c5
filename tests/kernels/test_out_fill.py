"""`out_fill` sets what an output starts as."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxext as jx
from tests.kernels.helpers import assert_close, assert_same_function, everywhere, f32, i32, run

X, IDS = -1 - np.arange(8, dtype=np.float32), np.array([0, 1, 0, 1, 3, 3, 1, 0], np.int32)


def segment_max(**settings):
    def body(x, ids, out):
        jx.atomic_max(out, ids[jx.program_id(0)], x[jx.program_id(0)])

    return jx.kernel(body, out_shape=f32(4), grid=8, **{"out_fill": -np.inf} | settings)


@everywhere
def test_a_maximum_of_negative_numbers(backend):
    assert run(segment_max(backend=backend), X, IDS).tolist() == [-1, -2, -np.inf, -5]


def test_a_traced_fill_under_vmap_has_a_gradient():
    def ours(x):
        return segment_max(out_fill=lambda x, ids: x.mean())(x, IDS)

    def plain(x):
        return jnp.full(4, x.mean()).at[IDS].max(x)

    assert_same_function(jax.vmap(ours), jax.vmap(plain), np.stack([X, X[::-1]]))


def test_a_fill_stands_for_a_part_of_the_outputs():
    shapes = {"a": [f32(2), i32(2)], "b": f32(1), "c": jax.ShapeDtypeStruct((1,), bool)}

    @jx.kernel(out_shape=shapes, out_fill=lambda *, last: {"a": 7, "b": None, "c": last})
    def kernel(out, *, last):
        out["a"][0][0] = 1.0

    found = jax.tree.map(lambda x: x.tolist(), kernel(last=True))
    assert found == {"a": [[1, 7], [7, 7]], "b": [0], "c": [True]}


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_sum_over_devices_counts_the_fill_once(kind):
    @jx.kernel(out_shape=f32(), out_fill=100, grid=8)
    def total(x, out):
        out[...] += x[jx.program_id(0)]

    mesh = jax.make_mesh((2,), ("data",), (getattr(jax.sharding.AxisType, kind),))
    x = jax.device_put(X, jax.NamedSharding(mesh, jax.P("data")))
    assert_close(jax.jit(total)(x), 100 + X.sum())


@pytest.mark.parametrize(
    "settings, error, message",
    [
        (dict(out_fill=-np.inf, out_shape=i32(8)), ValueError, "int32 cannot hold.*iinfo"),
        (dict(out_fill=0.5, out_shape=i32(8)), ValueError, "int32 cannot hold"),
        (dict(out_fill=2**31, out_shape=i32(8)), ValueError, "int32 cannot hold"),
        (dict(out_fill=1e300), ValueError, "float32 cannot hold"),
        (dict(out_fill=1j), ValueError, "float32 cannot hold"),
        (dict(out_fill="min"), TypeError, "Give a number"),
        (dict(out_fill=X), ValueError, "must be a scalar.*input_output_aliases"),
        (dict(out_fill=(1, 2)), ValueError, "has the structure"),
        (dict(out_fill=1, input_output_aliases={0: 0}), ValueError, "starts as an input"),
        (dict(out_fill=lambda x: x[0], out_shape=i32(8)), TypeError, "Cast it"),
        (dict(out_fill=lambda: 1), TypeError, "must take the call's 1 arguments"),
    ],
)
def test_bad_fills(settings, error, message):
    with pytest.raises(error, match=f"`out_fill`.*{message}"):
        jax.eval_shape(jx.kernel(lambda x, out: None, **{"out_shape": X} | settings), X)
