from hypothesis import given, settings

from tests.kernels.random_kernels import cases, check


@settings(max_examples=10)
@given(cases())
def test_random_kernels_agree_with_the_model(case):
    check(case)
