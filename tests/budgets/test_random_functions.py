import pytest

from tests.budgets import random_functions


@pytest.mark.sampled
@pytest.mark.parametrize("number", [*range(4), 154])
def test_random_gradients_fit_their_budgets(number):
    assert random_functions.attempt(number)
