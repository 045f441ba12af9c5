"""Random loops: an even number gives a scan, and an odd one a `while` loop.

The reference has arrays where the body has local refs. Values, gradients and effects must agree.
"""

import jax

from tests.loops.random_loops import scans, whiles


def numbered(number):
    """The source of a loop."""
    return (scans, whiles)[number % 2].numbered(number // 2)


def attempt(number):
    with jax.enable_x64():
        return (scans, whiles)[number % 2].attempt(number // 2)
