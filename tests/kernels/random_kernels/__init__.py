"""Random kernels, and what they must compute.

`generate` writes a kernel as Python source, `model` runs that source on NumPy, and `check` compares
the back ends and the derivatives with it. For a long run, see `python -m` of this package.
"""

import random

from hypothesis import strategies as st

from tests.kernels.random_kernels.checks import check
from tests.kernels.random_kernels.generate import Case, generate

__all__ = ["Case", "attempt", "cases", "check", "generate", "numbered"]


def cases():
    """A Hypothesis strategy. A failure shrinks, and prints as source."""
    return st.builds(generate, st.randoms(note_method_calls=False), st.booleans())


def numbered(number):
    """In those with odd numbers, programs depend on earlier ones."""
    return generate(random.Random(number), dependent=number % 2 == 1)


def attempt(number, **options):
    return check(numbered(number), **options)
