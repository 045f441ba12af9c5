"""`check_rules` on kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxext as jx
from jaxext._compiler.backends import xla
from jaxext.testing import check_rules

X = np.float32([0.5, -1.0, 2.0, 1.5])
OTHERS = ["jit", "jvp", "transpose", "linearize", "second order", "checkpoint", "vmap"]


def cube(x):
    @jx.kernel(out_shape=lambda x: x, grid=2)
    def body(x, out):
        lanes = jx.ds(2 * jx.program_id(0), 2)
        jx.store(out, lanes, jx.load(x, lanes) ** 3)

    return body(x)


def test_a_sound_kernel_passes():
    assert check_rules(cube, (X,), reference=lambda x: x**3) is None


def test_a_fault_in_one_back_end(monkeypatch):
    run = xla.run
    monkeypatch.setattr(xla, "run", lambda *args: [x.at[2].mul(1.02) for x in run(*args)])
    jax.clear_caches()
    try:
        with pytest.raises(AssertionError, match=r"on `xla`, output is 8.16 at \[2\], but `debug`"):
            check_rules(cube, (X,), skip=OTHERS)
    finally:
        jax.clear_caches()


def test_a_race_is_reported():
    @jx.kernel(out_shape=jax.ShapeDtypeStruct((1,), jnp.int32), grid=2, independent=True)
    def last(out):
        jx.store(out, 0, jx.program_id(0))

    with pytest.raises(AssertionError, match="backends: `debug` raised"):
        check_rules(last, (), skip=OTHERS)
