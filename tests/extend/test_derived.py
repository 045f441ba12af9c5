"""What follows from an implementation alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.mlir.dialects import stablehlo
from numpy.testing import assert_allclose

from jaxext import extend
from jaxext.extend import Primitive

X = np.arange(1, 7, dtype=np.float32).reshape(2, 3)


def test_values_types_and_parameters():
    top_p = Primitive("top", lambda x, *, k: jax.lax.top_k(x, k), multiple_results=True)
    for call in top_p.bind, jax.jit(top_p.bind, static_argnames="k"):
        assert [out.tolist() for out in call(X, k=1)] == [[[3], [6]], [[2], [2]]]
    traced = jax.make_jaxpr(lambda x: top_p.bind(x, k=2))(X)
    assert "b:f32[2,2] c:i32[2,2] = top[k=2] a" in str(traced)


def test_equal_parameters_of_different_types_and_weak_types():
    scale_p = Primitive("scale", lambda x, *, by: x * by)
    assert jax.make_jaxpr(lambda x: scale_p.bind(x, by=2))(1.0).out_avals[0].weak_type
    with jax.disable_jit():
        assert scale_p.bind(jnp.int8(3), by=2).dtype == jnp.int8


def test_an_implementation_may_print_and_use_refs(capsys):
    def implementation(x):
        jax.debug.print("ran")
        ref = jax.new_ref(x)
        ref[0] = jnp.zeros(3)
        return ref[...]

    clear_p = Primitive("clear", implementation)
    assert_allclose(clear_p.bind(X), [[0, 0, 0], X[1]])
    jax.jit(lambda x: (clear_p.bind(x), None)[1])(X)
    jax.effects_barrier()
    assert capsys.readouterr().out == "ran\nran\n"


def test_vmap_keeps_the_derivative_rule():
    round_p = Primitive("round", jnp.round)
    round_p.defjvp(lambda dx, x: dx)
    twice = jax.vmap(jax.vmap(round_p.bind), 1)
    assert_allclose(jax.grad(lambda x: twice(x + 0.2).sum())(X), np.ones((2, 3)))
    assert "vmap_vmap_round" in str(jax.make_jaxpr(twice)(X))


@pytest.mark.parametrize("axes", [(0, None), (None, 1), (1, 0)])
def test_vmap_keeps_the_transpose(axes):
    outer_p = Primitive("outer", jnp.outer)
    outer_p.defbilinear(lambda ct, x, y: ct @ y, lambda ct, x, y: x @ ct)
    args = [X[0] if axis is None else np.moveaxis(X, 0, axis) for axis in axes]
    gradient = lambda f: jax.grad(lambda *xs: jnp.sin(jax.vmap(f, axes)(*xs)).sum(), (0, 1))(*args)
    for found, wanted in zip(gradient(outer_p.bind), gradient(jnp.outer), strict=False):
        assert_allclose(found, wanted, rtol=1e-5)


def test_an_explicit_batching_rule_replaces_the_derived_one():
    sine_p = Primitive("sine", jnp.sin)
    sine_p.def_batching(lambda size, args, dims: (sine_p.bind(*args), dims[0]))
    assert "f32[2,3] = sine a" in str(jax.make_jaxpr(jax.vmap(sine_p.bind, 1))(X))


def test_a_lowering_for_each_platform():
    sine_p = Primitive("sine", jnp.sin)
    sine_p.def_lowering(lambda ctx, x: [stablehlo.tanh(x)], platform="cpu")
    sine_p.def_lowering(extend.lower_fun(jnp.cos), platform="cuda")
    assert_allclose(sine_p.bind(X), np.tanh(X), rtol=1e-6)
    for platform, op in ("cpu", "tanh"), ("cuda", "cosine"), ("tpu", "sine"):
        lowered = jax.jit(sine_p.bind).trace(X).lower(lowering_platforms=(platform,))
        assert f"stablehlo.{op}" in lowered.as_text()


@pytest.mark.parametrize("derived", [True, False])
def test_shard_map_sums_the_cotangent_of_a_shared_argument(derived):
    times_p = Primitive("times", jnp.multiply)
    times_p.defbilinear(lambda ct, x, y: ct * y, lambda ct, x, y: ct * x)
    if not derived:
        times_p.def_abstract_eval(lambda x, y: jax.ShapeDtypeStruct(x.shape, x.dtype))
    mesh = jax.make_mesh((2,), ("i",), axis_types=(jax.sharding.AxisType.Auto,))
    split = jax.shard_map(
        times_p.bind, mesh=mesh, in_specs=(jax.P("i"), jax.P()), out_specs=jax.P("i")
    )
    assert_allclose(jax.grad(lambda w: split(X, w).sum())(X[:1]), X.sum(0, keepdims=True))
