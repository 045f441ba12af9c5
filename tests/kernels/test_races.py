"""A race that the indices show gets one warning, and a correct kernel gets none."""

import re
import warnings

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxext as jx
from tests.kernels.helpers import f32

pid = jx.program_id


def modulo(x, out):
    out[pid(0) % 4] += x[pid(0)]


def whole(x, out):
    out[...] = x[...]


def halves(x, out):
    out[pid(0) // 2] = 1.0


def overlapping(x, out):
    jx.store(out, jx.ds(pid(0) * 8, 9), 1.0)


def in_a_loop(x, out):
    lax.fori_loop(0, pid(0) % 4, lambda i, _: jx.store(out, pid(0) + i, 1.0), None)


def in_a_branch(x, out):
    jx.when(pid(0) > 253)(lambda: jx.store(out, 0, 1.0))


def beside_an_atomic(x, out):
    jx.when(pid(0) == 0)(lambda: jx.store(out, 0, 0.0))
    jx.atomic_add(out, 0, 1.0)


def reading_a_neighbour(x, out):
    out[pid(0) + 1] = out[pid(0)]


def by_a_table(x, out):
    out[jnp.asarray([*range(255), 7])[pid(0)]] = 1.0


RACES = [
    modulo, whole, halves, overlapping, in_a_loop, in_a_branch, beside_an_atomic,
    reading_a_neighbour, by_a_table,
]  # fmt: skip


def caught(kernel):
    with warnings.catch_warnings(record=True, action="always") as found:
        jax.eval_shape(kernel, jnp.ones(4096))
        jax.eval_shape(jax.grad(lambda x: kernel(x).sum()), jnp.ones(4096))
        jax.eval_shape(jax.vmap(kernel), jnp.ones((2, 4096)))
    return found


@pytest.mark.parametrize("body", RACES)
def test_a_race_is_reported_once(body):
    (warning,) = caught(jx.kernel(body, out_shape=f32(4096), grid=256))
    assert warning.filename == __file__
    pattern = r"race on `out\[\d+\]`. Program \((\d+),\) .*test_races.py:\d+.* "
    pattern += r"program \((\d+),\) .*atomic_add"
    first, second = re.search(pattern, str(warning.message)).groups()
    assert first != second


def test_a_race_in_a_large_grid_names_its_cell():
    def body(x, out):
        out[pid(0), (pid(1) * 7) % 5000] = 1.0

    (warning,) = caught(jx.kernel(body, out_shape=f32(3, 5000), grid=(3, 2**30)))
    assert "`out[0, 0]`. Program (0, 0)" in str(warning.message)


def one_writer(x, out):
    jx.when(pid(0) == 3)(lambda: jx.store(out, 0, 1.0))
    jx.store(out, 1, 1.0, mask=pid(0) == 7)


def permuted(x, out):
    out[(pid(0) * 77) % 256] += 1.0


def by_data(x, out):
    out[x[pid(0)].astype(int)] = 1.0


def guarded_by_data(x, out):
    jx.when(x[pid(0)] > 0)(lambda: jx.store(out, 0, 1.0))


def triangle(x, out):
    row = pid(0) * (pid(0) - 1) // 2
    lax.fori_loop(0, pid(0), lambda i, _: jx.store(out, row + i, 1.0), None)


def dropped(x, out):
    out[jnp.where(pid(0) < 5, pid(0), 5000)] = 1.0


def accumulating(x, out):
    jx.atomic_add(out, pid(0) % 4, 1.0)
    out[4 + pid(0)] = 1.0


@pytest.mark.parametrize(
    "body", [one_writer, permuted, by_data, guarded_by_data, triangle, dropped, accumulating]
)
def test_a_correct_kernel_gets_no_warning(body):
    assert not caught(jx.kernel(body, out_shape=f32(4096), grid=256))


def test_only_programs_in_no_fixed_order_race():
    assert not caught(jx.kernel(modulo, out_shape=f32(4), grid=(256, 1), sequential=0))
    assert not caught(jx.pallas_call(modulo, f32(4), grid=256))
    assert caught(jx.kernel(modulo, out_shape=f32(4), grid=(4, 2), sequential=0))
