import pytest

from tests.loops import random_loops


@pytest.mark.sampled
@pytest.mark.parametrize("number", range(0, 88, 11))
def test_random_loops_agree_with_lax_scan(number):
    assert random_loops.attempt(number)
