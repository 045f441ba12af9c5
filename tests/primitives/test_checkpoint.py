import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxext as jx

X = np.array([1, 2, 3], np.float32)
BINS = np.array([0, 1, 1])
SAVE_ALL = jax.checkpoint_policies.everything_saveable


@pytest.fixture(params=[False, True], ids=["remat2", "remat3"], autouse=True)
def remat3(request):
    if request.param and jax.__version_info__ < (0, 12):
        pytest.skip("jax_remat3 is unfinished in this JAX")
    before = jax.config.jax_remat3
    jax.config.update("jax_remat3", request.param)
    yield request.param
    jax.config.update("jax_remat3", before)


def assert_same_gradient(function, **options):
    both = lambda x: [jax.value_and_grad(f)(x) for f in (function, saved)]
    saved = jax.checkpoint(function, **options)
    (value, gradient), found = jax.jit(both)(X)
    assert np.any(gradient)
    assert_allclose(found[0], value)
    assert_allclose(found[1], gradient, rtol=1e-6)


@pytest.mark.parametrize("op, policy", [(jx.atomic_add, None), (jx.swap, SAVE_ALL)])
def test_a_ref_that_starts_from_a_constant(op, policy):
    def function(x):
        ref = jax.new_ref(jnp.zeros(2))
        jx.store(ref, 0, 0.5)
        before = ref[...]
        old = op(ref, BINS, x * x)
        jx.atomic_add(ref, 0, x[1] * jx.load(ref, 1))
        return (ref[...] ** 2).sum() + (old * x).sum() + before @ x[:2]

    assert_same_gradient(function, policy=policy)


def test_second_derivative_and_nesting():
    def cubes(x):
        ref = jax.new_ref(jnp.zeros(2))
        jx.atomic_add(ref, BINS, x)
        return (jax.ref.freeze(ref) ** 3).sum()

    slope = lambda f: jax.jit(jax.grad(lambda x: jax.grad(f)(x).sum()))
    assert_allclose(slope(jax.checkpoint(jax.checkpoint(cubes)))(X), [6, 60, 60])


def in_scan(ref, x):
    def step(_, lane):
        return None, jx.atomic_add(ref, lane[0], lane[1] * (1 + jx.load(ref, 0)))

    jax.lax.scan(step, None, (BINS, x))


def in_cond(ref, x):
    jx.when(x[0] > 0)(lambda: jx.store(ref, BINS, x * x))


def in_jit(ref, x):
    jax.jit(jx.atomic_add)(ref, BINS, x * x)


@pytest.mark.sampled
@pytest.mark.parametrize("write", [in_scan, in_cond, in_jit])
def test_a_write_in_control_flow(write, remat3):
    def starting(start):
        def function(x):
            ref = jax.new_ref(start(x))
            write(ref, x)
            return (ref[...] ** 2).sum()

        return function

    if write is in_cond and not remat3:
        with pytest.raises(NotImplementedError, match="State effect not supported in cond"):
            jax.grad(jax.checkpoint(starting(lambda x: 0 * x[:2])))(X)
    else:
        assert_same_gradient(starting(lambda x: 0 * x[:2]))
    constant = starting(lambda x: jnp.zeros(2))
    if remat3:
        assert_same_gradient(constant)
    else:
        with pytest.raises(NotImplementedError, match=r"starts from a constant.*0 \* x"):
            jax.grad(jax.checkpoint(constant))(X)


@pytest.mark.parametrize("write", [in_scan, in_cond, in_jit, lambda r, x: jx.store(r, 0, x[0])])
@pytest.mark.parametrize("passed", [False, True])
def test_a_write_to_an_outside_ref_is_refused(write, passed):
    def function(x):
        ref = jax.new_ref(x[:2])
        inner = lambda x, target=None: (write(ref if target is None else target, x), x * x)[1]
        return jax.checkpoint(inner)(x, *[ref] * passed).sum() + ref[...].sum()

    with pytest.raises(NotImplementedError, match="a write to a ref from outside the checkpoint"):
        jax.grad(function)(X)


def test_an_outside_counter_is_refused_before_it_counts():
    counter = jax.new_ref(jnp.int32(0))
    body = jax.checkpoint(lambda x: (x**2).sum() * jx.atomic_add(counter, (), 1))
    with pytest.raises(NotImplementedError, match="return the value and write it outside"):
        jax.grad(body)(X)
    assert counter[...] == 0


def test_a_ref_that_opts_out_of_derivatives():
    def function(x):
        ref = jax.new_ref(jnp.ones(3), kind="no_grad_no_remat")
        old = jx.atomic_add(ref, BINS, x)
        return (x * (old + jx.load(ref, ...))).sum()

    for f in function, jax.checkpoint(function):
        assert_allclose(jax.jit(jax.grad(f))(X), [3, 7, 4])


def refuses_outside_refs(remat3):
    """JAX itself does, for its own reads too, unless the ref opts out of derivatives."""
    return jax.__version_info__ >= (0, 12, 2) and not remat3


def test_a_load_from_an_outside_ref_that_changes_later(remat3):
    def function(x, **kind):
        ref = jax.new_ref(jnp.full(3, 10), **kind)
        out = jax.checkpoint(lambda x: x * x * jx.load(ref, ...))(x)
        jx.atomic_add(ref, ..., 100)
        return out.sum()

    if refuses_outside_refs(remat3):
        with pytest.raises(Exception, match="requires `jax_remat3"):
            jax.grad(function)(X)
        assert_allclose(jax.grad(function)(X, grad=False), 20 * X)
    else:
        assert_allclose(jax.grad(function)(X), 20 * X)


def test_a_load_from_a_differentiated_outside_ref(remat3):
    def function(x):
        ref = jax.new_ref(x)
        out = jax.checkpoint(lambda: jx.load(ref, BINS) ** 2)()
        jx.store(ref, ..., 0.0)
        return out.sum()

    if jax.__version_info__ < (0, 12):
        with pytest.raises(NotImplementedError, match="Load the values outside"):
            jax.grad(function)(X)
    elif refuses_outside_refs(remat3):
        with pytest.raises(Exception, match="requires `jax_remat3"):
            jax.grad(function)(X)
    else:
        assert_allclose(jax.grad(function)(X), [2, 8, 0])


def test_debug_print_is_not_recomputed(capsys):
    def function(x):
        jx.debug_print("{}", x.sum())
        return jnp.sin(x).sum()

    jax.jit(jax.grad(jax.checkpoint(function)))(X)
    jax.effects_barrier()
    assert capsys.readouterr().out == "6.0\n"
