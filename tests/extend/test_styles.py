"""Each style of derivative rule."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxext import extend
from jaxext.extend import Primitive
from jaxext.testing import check_rules

X, Y = np.float32([0.5, -1.0, 2.0]), np.float32([1.5, 0.2, 3.0])
BINS = np.array([2, 0, 2])
HAS_LOGS = hasattr(jax.vjp(jnp.sin, 1.0)[1], "with_logs")


def per_argument():
    primitive = Primitive("wave", lambda x, y: jnp.sin(x) * y)
    primitive.defjvp(lambda dx, x, y: jnp.cos(x) * y * dx, lambda dy, x, y: jnp.sin(x) * dy)
    return primitive, (X, Y)


def with_output():
    primitive = Primitive("exp", jnp.exp)
    primitive.defjvp2(lambda dx, out, x: out * dx)
    return primitive, (X,)


def linear():
    primitive = Primitive("take", lambda x, i: x[i])
    primitive.deflinear(lambda ct, x, i: [jnp.zeros(x.aval.shape).at[i].add(ct), None])
    return primitive, (X, BINS)


def bilinear():
    primitive = Primitive("inner", jnp.dot)
    primitive.defbilinear(lambda ct, x, y: ct * y, lambda ct, x, y: ct * x)
    return primitive, (X, Y)


def zero():
    primitive = Primitive("sign", jnp.sign)
    primitive.defjvp_zero()
    return primitive, (X,)


def full():
    primitive = Primitive("sort", lambda x: (jnp.sort(x), jnp.argsort(x)), multiple_results=True)

    @primitive.def_jvp
    def _(primals, tangents):
        values, order = primitive.bind(*primals)
        return (values, order), (tangents[0][order], None)

    return primitive, (X,)


def linearized():
    primitive = Primitive("tanh", jnp.tanh)
    forward = lambda x: (out := primitive.bind(x), {"slope": 1 - out**2})
    primitive.def_linearize(forward, lambda saved, dx: saved["slope"] * dx)
    return primitive, (X,)


@pytest.mark.sampled
@pytest.mark.parametrize(
    "style", [per_argument, with_output, linear, bilinear, zero, full, linearized]
)
def test_each_style_passes_every_check(style):
    assert check_rules(*style()) is None


def test_an_undifferentiated_argument_is_a_symbolic_zero():
    seen = []
    add_p = Primitive("add", jnp.add)

    @add_p.def_jvp
    def _(primals, tangents):
        seen.append([extend.is_zero(t) for t in tangents])
        return add_p.bind(*primals), sum(map(extend.instantiate_zeros, tangents))

    assert jax.grad(add_p.bind, 1)(1.0, 2.0) == 1
    assert seen == [[True, False]]


def test_a_linearization_chooses_the_residuals():
    relu_p = Primitive("relu", lambda x: jnp.maximum(x, 0))
    relu_p.def_linearize(lambda x: (relu_p.bind(x), x > 0), lambda on, dx: on.astype(dx.dtype) * dx)
    _, pullback = jax.vjp(relu_p.bind, jnp.asarray(X))
    assert [leaf.dtype for leaf in jax.tree.leaves(pullback)] == [bool]
    assert_allclose(pullback(Y)[0], (X > 0) * Y)


def accumulating(seen):
    take_p, _ = linear()

    @take_p.def_accumulating_transpose
    def _(ct, x, i):
        seen.append(type(x))
        if isinstance(x, extend.RefAccum):
            jax.ref.addupdate(extend.cotangent_ref(x), i, ct)
        elif extend.wants(x):
            x.accum(jnp.zeros(x.aval.shape).at[i].add(ct))
        return {"norm": jnp.abs(ct).sum()}

    return lambda x: take_p.bind(x, BINS)


def test_value_ref_and_null_accumulators():
    seen, ref = [], jax.new_ref(jnp.ones(3))
    _, pullback = jax.vjp(accumulating(seen), X)
    assert_allclose(pullback(Y)[0], [0.2, 0, 4.5])
    pullback.with_refs(ref)(Y)
    assert_allclose(ref[...], [1.2, 1, 5.5])
    pullback.with_refs(jax.ad.DontWant())(Y)
    assert seen == [extend.ValAccum, extend.RefAccum, extend.NullAccum]


def test_with_refs_works_on_a_transpose_that_returns_cotangents():
    ref = jax.new_ref(jnp.ones(3))
    jax.vjp(bilinear()[0].bind, X, Y)[1].with_refs(ref, jax.ad.DontWant())(np.float32(2))
    assert_allclose(ref[...], 1 + 2 * Y)


@pytest.mark.skipif(not HAS_LOGS, reason="this JAX has no backward-pass logs")
def test_logs():
    (ct,), logs = extend.with_logs(jax.vjp(accumulating([]), X)[1])(Y)
    assert_allclose(ct, [0.2, 0, 4.5])
    assert logs == {"norm": pytest.approx(4.7)}
    _, pullback = jax.vjp(jax.vmap(accumulating([])), np.stack([X, X]))
    assert_allclose(extend.with_logs(pullback)(np.stack([X, Y]))[1]["norm"], [3.5, 4.7])


@pytest.mark.skipif(HAS_LOGS, reason="this JAX has backward-pass logs")
def test_no_logs():
    with pytest.raises(NotImplementedError, match="has no backward-pass logs. Upgrade"):
        extend.with_logs(jax.vjp(accumulating([]), X)[1])
