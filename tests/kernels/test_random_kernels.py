import random

import pytest
from hypothesis import given, settings

from tests.kernels import harsh_kernels
from tests.kernels.random_kernels import attempt, cases, check, generate


@settings(max_examples=5)
@given(cases())
@pytest.mark.slow
def test_random_kernels_agree_with_the_model(case):
    check(case)


@pytest.mark.parametrize("number", [75, 90, 406])
def test_kernels_that_once_failed(number):
    assert check(generate(random.Random(number)), ["cpu"], derivatives=False)


@pytest.mark.sampled
@pytest.mark.parametrize("number", [1, 3, 5, 7])
def test_programs_that_depend_on_earlier_ones(number):
    assert attempt(number, backends=["cpu"], derivatives=False)


@pytest.mark.sampled
@pytest.mark.parametrize("number", [*range(20), 700048])
def test_harsh_kernels_agree_with_the_model(number):
    assert harsh_kernels.attempt(number)
