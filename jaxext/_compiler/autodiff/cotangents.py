"""The cotangents of a block's values, and the lanes in which they are known to be zero.

A lane that is masked off, hangs over the array's edge or loses a `where` often holds a NaN or an
infinity. Its cotangent is zero, but zero times NaN is NaN, and a sum over the lanes would spread
that to a gradient. So a cotangent travels with the mask of its live lanes. Testing the cotangent
for zero would not do: at second order, a zero can have a derivative.

A cotangent has at least 32 bits whatever its value has, as most of them end in a sum.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jaxext._compiler.ir.builder import Builder
from jaxext._compiler.ir.nodes import Value
from jaxext._compiler.ir.types import BOOL, widened

_MOST_FACTORS = 16


class Cotangent(NamedTuple):
    """It is zero outside `live`. If it is `dirty`, `raw` may hold anything there."""

    raw: Value
    live: Value | None = None
    dirty: bool = False

    def value(self, b: Builder) -> Value:
        return b.select(self.live, self.raw, 0) if self.dirty else self.raw

    def mask(self, b: Builder) -> Value:
        return b.broadcast(self.live or b.const(True, BOOL), self.raw.shape)


def nothing(b: Builder, x: Value) -> Cotangent:
    """The cotangent of a value that nothing uses."""
    return Cotangent(b.const(0, widened(x.dtype), x.shape), b.const(False, BOOL))


def within(b: Builder, x: Value, live: Value | None, dirty: bool = False) -> Cotangent:
    """A cotangent whose mask is as small a tile as it can be."""
    x = b.convert(x, widened(x.dtype))
    live = live and b.shrink(b.broadcast(live, x.shape))
    return Cotangent(x) if live is None or live.number else Cotangent(x, live, dirty)


def plus(b: Builder, x: Cotangent | None, y: Cotangent) -> Cotangent:
    if x is None:
        return y
    if x.live is y.live:
        return Cotangent(b.map("add", x.raw, y.raw), x.live, x.dirty or y.dirty)
    either = x.live and y.live and b.map("or", x.live, y.live)
    return within(b, b.map("add", x.value(b), y.value(b)), either)


def anywhere(b: Builder, live: Value | None, axes: Sequence[int]) -> Value | None:
    """Whether a mask holds anywhere along these axes, which keep a length of 1."""

    def varies(x: Value) -> bool:
        return bool(x.shape) and any(x.shape[a] > 1 for a in axes)

    live = live and b.shrink(live)
    if live is None or not varies(live):
        return live
    steady = None
    for _ in range(_MOST_FACTORS):  # A factor that is the same along the axes need not be reduced.
        factors = sorted(live.args_of("and"), key=varies)
        if not factors or varies(factors[0]):
            break
        steady, live = b.both(steady, factors[0]), factors[1]
    shape = [1 if a in axes else n for a, n in enumerate(live.shape)]
    return b.shrink(b.both(steady, b.reshape(b.reduce("or", live, axes), shape)))


def unbroadcast(b: Builder, ct: Cotangent, shape: Sequence[int]) -> Cotangent:
    """Sum a cotangent to a shape that broadcasts to its own."""
    full = (1,) * (len(ct.raw.shape) - len(shape)) + tuple(shape)
    axes = [a for a, n in enumerate(full) if n != ct.raw.shape[a]]
    if (live := anywhere(b, ct.live, axes)) is not ct.live:
        ct = Cotangent(ct.value(b))
    live = live and b.reshape(b.broadcast(live, full), shape)
    return within(b, b.reshape(b.reduce("add", ct.raw, axes), shape), live, ct.dirty)
