"""What the tests of kernels share."""

import jax
import numpy as np
import pytest

import jaxext as jx
from tests.kernels.random_kernels.checks import QUICK

compiled = pytest.mark.parametrize("backend", ["cpu", "xla"])
everywhere = pytest.mark.parametrize("backend", ["cpu", "xla", "debug"])


def run(fn, *args):
    return jax.jit(fn, compiler_options=QUICK)(*args)


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def i32(*shape):
    return jax.ShapeDtypeStruct(shape, np.int32)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def as_kernel(fn, backend):
    """A kernel of one program that applies `fn` to its whole arguments."""

    def body(args, outs):
        results = jax.tree.leaves(fn(*(ref[...] for ref in args)))
        for out, result in zip(outs["all"], results, strict=True):
            out[...] = result

    def call(*args):
        shapes, tree = jax.tree.flatten(jax.eval_shape(fn, *args))
        found = jx.kernel(body, out_shape={"all": shapes}, backend=backend)(args)
        return jax.tree.unflatten(tree, found["all"])

    return call


def assert_close(found, expected, tolerance=1e-5):
    for (path, y), x in zip(
        jax.tree.leaves_with_path(expected), jax.tree.leaves(found), strict=True
    ):
        np.testing.assert_allclose(x, y, tolerance, tolerance, err_msg=jax.tree_util.keystr(path))


def derivatives(fn, *args):
    """A function's value, and its tangent and cotangents in fixed directions."""
    like = lambda xs, seed: jax.tree.map(lambda x: normal(*x.shape, seed=seed).astype(x.dtype), xs)

    def all_(*args):
        value, pull_back = jax.vjp(fn, *args)
        tangent = jax.jvp(fn, args, like(args, 1))[1]
        return {"value": value, "jvp": tangent, "vjp": pull_back(like(value, 2))}

    return run(all_, *args)


def assert_same_function(fn, reference, *args, tolerance=1e-4):
    assert_close(derivatives(fn, *args), derivatives(reference, *args), tolerance)


def gradient(fn, *args):
    return run(jax.grad(lambda *args: fn(*args).astype(np.float32).sum()), *args)


def in_place(body, backend, *out_shape):
    """A kernel whose first output starts as its first argument, which the body does not see."""
    return lambda x, *rest: jx.kernel(
        lambda _, *refs: body(*refs),
        out_shape=(x, *out_shape),
        input_output_aliases={0: 0},
        backend=backend,
    )(x, *rest)
