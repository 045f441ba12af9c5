"""Where Triton's operations mean something else than XLA's, generated code gives XLA's results."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxext as jx
from tests.compiler.backends.programs import matmul, spec
from tests.compiler.backends.triton.kernels import on_tiles

EDGES = [0.0, -0.0, 0.5, -0.5, 1, -1, 2.5, -3, 80, -80, 3e9, -3e9, np.inf, -np.inf, np.nan]
#: Rounded to f32 first, it is a tie between two values of f16.
NEAR_A_TIE = 1 + 2.0**-11 + 2.0**-30


def edge_functions(x, y):
    unary = "abs ceil cos exp expm1 floor log log1p neg rsqrt sign sin sqrt tanh"
    return [
        *(getattr(lax, name)(x) for name in unary.split()),
        *(getattr(lax, name)(x, y) for name in "add sub mul div rem pow atan2".split()),
        *(x.astype(dtype) for dtype in (bool, np.int8, np.uint8, np.int32, np.uint32)),
        *(jnp.round(x), lax.round(x), 1 / -x, -(x * y), jnp.signbit(-x), jnp.copysign(x, -y)),
        *(jnp.maximum(x, y) == y, jnp.minimum(x, y) == y, x % y),
    ]


def run(fn, *args):
    with jx.use_backend("triton"):
        return jax.jit(on_tiles(fn))(*args)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, jnp.bfloat16])
def test_edge_values(gpu, dtype):
    values = np.array(EDGES).astype(dtype)
    args = np.repeat(values, len(values)), np.tile(values, len(values))
    with jax.enable_x64(dtype == np.float64):
        pairs = zip(run(edge_functions, *args), jax.jit(edge_functions)(*args), strict=True)
    for k, pair in enumerate(pairs):
        x, y = (np.asarray(z).astype(float) for z in pair)
        finfo, is_number = jnp.finfo(dtype), ~np.isnan(y)
        # XLA's CPU code flushes subnormal results.
        np.testing.assert_allclose(x, y, 8 * float(finfo.eps), float(finfo.tiny), err_msg=f"{k}")
        np.testing.assert_array_equal(np.signbit(x[is_number]), np.signbit(y[is_number]), f"{k}")


def to_half(x):
    return [x.astype(np.float16)]


def test_a_double_is_rounded_once(gpu, compiler):
    x = np.full(4, NEAR_A_TIE)
    with jax.enable_x64():
        np.testing.assert_array_equal(run(to_half, x)[0], x.astype(np.float16))
        (module,) = compiler.modules(on_tiles(to_half), x)
    assert "cvt.rn.f16.f64" in compiler.build(module, "sm_90")
    compiler.build(module, "gfx942")


def assembly(compiler, fn, target, *args):
    def body(*xs):
        return [fn(*xs)]

    (module,) = compiler.modules(on_tiles(body), *(args or [spec(64)]))
    return compiler.build(module, target)


def test_negation_subtracts_nothing(compiler):
    assert not re.search(r"sub\S*f32", assembly(compiler, lax.neg, "sm_90"))


def test_exp_reduces_its_argument_exactly(compiler):
    assert "fma.rn.f32" in assembly(compiler, lax.exp, "sm_90")
    assert re.search("v_fmac?_f32", assembly(compiler, lax.exp, "gfx942"))


def test_subnormals_are_not_flushed(compiler):
    for fn in lax.floor, lax.ceil, lax.rsqrt, lax.sqrt, lax.sin, lax.log, lambda x: 3 / x:
        assert ".ftz" not in assembly(compiler, fn, "sm_90")
    assert re.search("v_cmp_[lg]t_f32", assembly(compiler, lax.rsqrt, "gfx942"))  # It scales them.


def test_only_nvidia_rounds_a_product_to_tf32(compiler):
    (module,) = compiler.modules(matmul, spec(64, 64), spec(64, 64))
    assert re.search(r"and\.b32.*-8192", compiler.build(module, "sm_90"))
    assert not re.search("0xffffe000|xf32", compiler.build(module, "gfx942"))


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_a_sum_of_products_does_not_become_a_rounded_product(compiler, target):
    def fn(x, y):
        return (x[:, :, None] * y[None]).sum(1)

    assert not re.search("[tx]f32", assembly(compiler, fn, target, spec(32, 32), spec(32, 32)))
