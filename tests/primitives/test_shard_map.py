import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxext as jx

X = np.arange(1, 13, dtype=np.float32)
BINS = np.arange(12) ** 2 % 3
EVERY, SPLIT = jax.P(), jax.P("i")


def sharded(body, *specs, **options):
    mesh = jax.make_mesh((4,), ("i",), axis_types=(jax.sharding.AxisType.Auto,))
    return jax.shard_map(body, mesh=mesh, in_specs=specs, out_specs=SPLIT, **options)


@pytest.mark.slow
@pytest.mark.parametrize("op, check_vma", [(jx.swap, False), (jx.atomic_max, True)])
def test_values_and_gradients_match_vmap(op, check_vma):
    def body(x, bins, weights):
        ref = jax.new_ref(x)
        old = op(ref, bins, 4 * weights, mask=np.array([True, True, True]))
        jx.store(ref, 2, weights[0])
        return old * jx.load(ref, np.array([2, 0, 0]), mask=bins < 1, other=weights) + ref[...]

    split = sharded(body, SPLIT, SPLIT, EVERY, check_vma=check_vma)
    mapped = lambda x, b, w: jax.vmap(body, (0, 0, None))(x.reshape(4, 3), b.reshape(4, 3), w)
    total = lambda f: jax.value_and_grad(lambda x, w: (f(x, BINS, w) ** 2).sum(), (0, 1))
    found, wanted = (jax.tree.leaves(jax.jit(total(f))(X, X[:3])) for f in (split, mapped))
    for x, y in zip(found, wanted, strict=False):
        assert_allclose(x, y, rtol=1e-6)


def test_each_device_loads_its_own_cells_of_a_shared_table():
    lookup = sharded(lambda table, bins: jx.load(jax.new_ref(table), bins), EVERY, SPLIT)
    assert_allclose(jax.jit(lookup)(X[:3], BINS), X[BINS])
    gradient = jax.jit(jax.grad(lambda table: lookup(table, BINS) @ X))(X[:3])
    assert_allclose(gradient, np.bincount(BINS, X, 3))


def test_a_ref_that_does_not_vary_takes_no_write_that_does():
    def histogram(prepare):
        def body(x, bins):
            ref = jax.new_ref(prepare(jnp.zeros(3)))
            jx.atomic_add(ref, bins, x)
            return ref[...]

        return jax.jit(sharded(body, SPLIT, SPLIT))(X, BINS).reshape(4, 3).sum(0)

    with pytest.raises(TypeError, match=r"varies along the mesh axes \['i'\].*pcast"):
        histogram(lambda x: x)
    varying = lambda x: jax.lax.pcast(x, ("i",), to="varying")
    assert_allclose(histogram(varying), np.bincount(BINS, X, 3))


def test_explicit_sharding():
    def total(x, bins):
        ref = jax.new_ref(x)
        old = jx.atomic_add(ref, bins, x * x, mask=x > 2)
        return (old * jx.load(ref, bins)).sum(), ref[...]

    run = jax.jit(jax.grad(total, has_aux=True))
    wanted = run(X, BINS)
    with jax.set_mesh(jax.make_mesh((4,), ("i",), axis_types=(jax.sharding.AxisType.Explicit,))):
        found = run(*jax.device_put((X, BINS), SPLIT))
    for x, y in zip(found, wanted, strict=False):
        assert x.sharding.spec == SPLIT
        assert_allclose(x, y)
