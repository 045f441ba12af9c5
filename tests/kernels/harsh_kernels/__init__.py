"""Random kernels on hostile values, each compiled once and run on many inputs.

Where `random_kernels` varies the structure of a kernel, these vary what goes through it: indices
that wrap, every width of integer and float, weak scalars, signed zeros, subnormals, infinities and
NaN, dropped and masked writes, ties, empty axes, and long shared expressions.
"""

from tests.kernels.harsh_kernels.checks import check
from tests.kernels.harsh_kernels.generate import numbered

__all__ = ["attempt", "check", "numbered"]


def attempt(number, backends=None):
    """Every kernel runs on `cpu`, one in five on `xla` too, and one in ten on `debug`."""
    chosen = ["cpu", *(["xla"] if number % 5 == 1 else ["debug"] if number % 10 == 2 else [])]
    return check(numbered(number), backends or chosen)
