import pytest

from tests.fusion.random_programs import attempt


@pytest.mark.parametrize("number", range(12))
def test_a_random_program(number):
    assert attempt(number)
