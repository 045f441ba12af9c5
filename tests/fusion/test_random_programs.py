import pytest

from tests.fusion import harsh_programs, random_programs


def numbers(quick, count):
    return [*range(quick), *(pytest.param(n, marks=pytest.mark.slow) for n in range(quick, count))]


@pytest.mark.sampled
@pytest.mark.parametrize("number", numbers(4, 12))
def test_a_random_program(number):
    assert "compiled" in random_programs.attempt(number)


@pytest.mark.sampled
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("number", numbers(8, 40))
def test_a_harsh_program(number):
    assert harsh_programs.attempt(number)
