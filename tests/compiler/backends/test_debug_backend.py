"""What `backend="debug"` reports, and what it accepts."""

import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxext as jx
from tests.kernels.helpers import f32, i32


def line(fn, text):
    """The place of the line of `fn` that holds `text`, as a pattern."""
    lines, first = inspect.getsourcelines(fn)
    (offset,) = (k for k, line in enumerate(lines) if text in line)
    return re.escape(f"{__file__}:{first + offset}")


def debug(body, grid=3, **settings):
    settings |= dict(grid=grid, independent=True, backend="debug")
    return jx.kernel(body, out_shape=(f32(2, 4), i32(2)), **settings)


def test_write_write_race():
    def body(out, _):
        out[1, jx.program_id(0) + jx.program_id(1)] = 1.0

    at = line(body, "= 1.0")
    expected = (
        rf"write-write race on `out\[1, 1\]`.*\(0, 1\) wrote it at {at}.*\(1, 0\) wrote.*{at}"
    )
    with pytest.raises(RuntimeError, match=expected):
        debug(body, (2, 2))()


@pytest.mark.parametrize("step, verbs", [(-1, ("wrote", "read")), (1, ("read", "wrote"))])
def test_read_write_race(step, verbs):
    def body(out, _):
        seen = out[0, (jx.program_id(0) + step) % 4]
        out[0, jx.program_id(0)] = seen + 1

    at = {"read": line(body, "seen ="), "wrote": line(body, "seen + 1")}
    first, second = (rf"\({k},\) {verb} it at {at[verb]}" for k, verb in enumerate(verbs))
    with pytest.raises(RuntimeError, match=f"read-write race.*{first}.*{second}"):
        debug(body)()


def test_a_store_races_with_an_atomic():
    def body(out, _):
        jx.store(out, (0, 0), 0.0, mask=jx.program_id(0) == 0)
        jx.atomic_add(out, (0, 0), 1.0)

    with pytest.raises(RuntimeError, match=r"\(0,\) wrote it.*\(1,\) atomically updated"):
        debug(body)()


def test_a_counter_is_no_lock():
    def body(out, counter):
        out[0, 0] = jx.atomic_add(counter, 0, 1).astype(float)
        jx.atomic_add(out, (1, 0), 1.0)

    with pytest.raises(RuntimeError, match=r"race on `out\[0, 0\]`"):
        debug(body)()


@pytest.mark.parametrize("inside", [True, False])
def test_a_lock_guards_its_own_section_alone(inside):
    def body(out, lock):
        lax.while_loop(lambda old: old != 0, lambda _: jx.atomic_cas(lock.at[0], 0, 1), 1)
        out[0, 0] += 1
        jx.atomic_xchg(lock, 0, 0)
        if not inside:
            out[0, 1] += 1

    if inside:
        assert debug(body)()[0][0, 0] == 3
    else:
        with pytest.raises(RuntimeError, match=r"race on `out\[0, 1\]`"):
            debug(body)()


def test_masked_off_lanes_and_sequential_axes_do_not_race():
    def masked(out, _):
        first = jx.program_id(0) == 0
        jx.store(out, (0, 0), 5.0, mask=first)
        jx.atomic_add(out, (0, jnp.zeros(4, int)), 1.0, mask=first & (jnp.arange(4) < 2))

    def running(out, _):
        out[0, 0] += 1

    assert debug(masked)()[0][0, 0] == 7
    assert debug(running, sequential=0)()[0][0, 0] == 3


@pytest.mark.parametrize("batched", [False, True])
def test_a_race_names_the_programs_as_the_body_sees_them(batched):
    def body(x, out, _):
        out[0, jx.program_id(0) + 2 * jx.program_id(1)] = x[0]

    kernel = debug(body, (3, 2), sequential=0)
    with pytest.raises(RuntimeError, match=r"Program \(2, 0\) wrote.*program \(0, 1\) wrote"):
        jax.vmap(kernel)(np.ones((2, 1))) if batched else kernel(np.ones(1))


def test_a_lane_out_of_range():
    def body(table, out, _):
        lanes = jx.program_id(0) * 2 + jnp.arange(2)
        jx.atomic_add(out, (0, 0), table[lanes].sum())

    expected = rf"`table\[5\]` is out of range.*\(5,\).*program \(2,\) at {line(body, 'sum()')}"
    with pytest.raises(IndexError, match=expected):
        debug(body)(np.ones(5))
    with pytest.raises(RuntimeError, match=expected):
        jax.block_until_ready(jax.jit(debug(body))(np.ones(5)))
    with pytest.raises(IndexError, match=expected):
        jax.grad(lambda x: debug(body)(x)[0].sum())(jnp.ones(5))


def test_a_block_may_overhang_but_an_index_may_not_leave_it():
    def body(x, at, out, _):
        jx.atomic_add(out, (0, 0), x[at[...]])

    kernel = debug(body, 2, in_specs=[jx.BlockSpec((4,), lambda i: i), None])
    assert kernel(np.ones(5), 3)[0][0, 0] == 1
    with pytest.raises(IndexError, match=r"`x\[4\]` is out of range for the shape \(4,\)"):
        kernel(np.ones(5), 4)
