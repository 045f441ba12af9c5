import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies as st

from jaxext.loops._scans import schedule


@functools.cache
def fewest_advances(steps, slots):
    """The optimum, by trying every place for the first checkpoint."""
    if steps == 1:
        return 0
    if slots == 1:
        return steps * (steps - 1) // 2
    return min(
        m + fewest_advances(steps - m, slots - 1) + fewest_advances(m, slots)
        for m in range(1, steps)
    )


def advanced_by_schedule(first, steps, slots):
    if steps == 1:
        return []
    m = schedule.stride(steps, slots)
    later = advanced_by_schedule(first + m, steps - m, slots - 1)
    return [*range(first, first + m), *later, *advanced_by_schedule(first, m, slots)]


@given(st.integers(1, 90), st.integers(1, 9))
def test_schedule_is_optimal(steps, slots):
    advanced = advanced_by_schedule(0, steps, slots)
    assert len(advanced) == schedule.advances(steps, slots) == fewest_advances(steps, slots)
    assert advanced.count(0) == schedule.advances_of_first(steps, slots)


@pytest.mark.parametrize(
    ("steps", "slots"), [(50, 1), (1009, 16), (9, 8), (10**9, 3), (10**5, 5000)]
)
def test_traced_stride_agrees_along_the_schedule(steps, slots):
    rng, cases, left, free = np.random.default_rng(0), [], steps, slots
    while left > 1 and len(cases) < 200:
        m = schedule.stride(left, free)
        cases.append((left, free, m))
        left, free = (m, free) if rng.random() < 0.3 or left - m == 1 else (left - m, free - 1)
    lefts, frees, expected = jnp.asarray(np.array(cases).T, jnp.int32)
    found = jax.jit(jax.vmap(schedule.traced_stride(steps, slots)))(lefts, frees)
    np.testing.assert_array_equal(found, expected)
