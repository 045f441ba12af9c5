import pytest

from tests.fusion.random_programs import attempt


@pytest.mark.parametrize(
    "number", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 12))]
)
def test_a_random_program(number):
    assert attempt(number)
