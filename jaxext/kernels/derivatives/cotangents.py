"""The cotangents of a block's values, and the lanes in which they are known to be zero.

A lane that is masked off, or hangs over the array's edge, often holds a zero that turns into NaN or
infinity further on. Its cotangent is zero, but zero times NaN is NaN, and a sum over the lanes would
spread that to a gradient. So a cotangent travels with the mask of its live lanes.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jaxext.backends.ir.builder import Builder
from jaxext.backends.ir.evaluate import Function
from jaxext.backends.ir.nodes import Op, Value
from jaxext.kernels.derivatives.local import pull_back

_SCALES_NOTHING = ("add", "sub", "neg", "select", "convert")
_ELEMENTWISE_CALLS = """
    acos acosh asin asinh atan atanh cbrt cosh digamma erf erf_inv erfc exp2 integer_pow lgamma log2
    logistic pow sinh square tan
""".split()


class Cotangent(NamedTuple):
    value: Value
    live: Value | None = None


def unbroadcast(b: Builder, x: Value, shape: Sequence[int], fn: str = "add") -> Value:
    """Reduce `x` to a shape that broadcasts to its own."""
    full = (1,) * (len(x.shape) - len(shape)) + tuple(shape)
    return b.reshape(b.reduce(fn, x, [a for a, n in enumerate(full) if n != x.shape[a]]), shape)


def plus(b: Builder, x: Cotangent | None, y: Cotangent) -> Cotangent:
    if x is None:
        return y
    return Cotangent(
        b.map("add", x.value, y.value), x.live and y.live and b.map("or", x.live, y.live)
    )


def _reduced(b: Builder, ct: Cotangent, shape: Sequence[int]) -> Cotangent:
    live = ct.live and b.shrink(b.broadcast(ct.live, ct.value.shape))
    if live and live.shape:
        full = (1,) * (len(live.shape) - len(shape)) + tuple(shape)
        live = None if any(m > n for m, n in zip(live.shape, full)) else live
    return Cotangent(unbroadcast(b, ct.value, shape), live)


def through(
    b: Builder,
    op: Op,
    args: Sequence[Value],
    active: Sequence[bool],
    cts: Sequence[Cotangent | None],
) -> list[Cotangent | None]:
    """The cotangents of a pure operation's active arguments."""
    fn, first = Function.of(op), cts[0]
    name = str(op.attrs.get("fn"))
    if first and (op.kind == "map" or (op.kind == "call" and name in _ELEMENTWISE_CALLS)):
        shape, found = first.value.shape, []
        wide = [b.broadcast(x, shape) if on else x for x, on in zip(args, active)]
        for x, ct in zip(args, pull_back(b, fn, wide, active, [first.value])):
            if ct and name not in _SCALES_NOTHING:
                ct = b.select(first.live, ct, 0)
            found.append(ct and _reduced(b, Cotangent(ct, first.live), x.shape))
        return found
    live = first and first.live and b.broadcast(first.live, first.value.shape)
    if live and op.kind == "dot":
        return _through_dot(b, fn, args, active, Cotangent(first.value, live))
    found = pull_back(b, fn, args, active, [ct and ct.value for ct in cts])
    live = live and _live_argument(b, op, live)
    return [ct and Cotangent(ct, live) for ct in found]


def _live_argument(b: Builder, op: Op, live: Value) -> Value | None:
    """The live lanes of the one argument of an operation that moves or reduces data."""
    shape = op.args[0].shape
    if op.kind == "reduce":
        return b.broadcast(live, shape, [a for a in range(len(shape)) if a not in op.attrs["axes"]])
    if op.kind != "view":
        return None
    dims, small = op.attrs["access"].dims, b.shrink(live)
    if not small.shape:
        return small
    axes = [next((a for a, s in enumerate(dim.strides) if s), None) for dim in dims]
    plain = all(n == 1 or (a is not None and (dim.strides[a], live.shape[a]) == (1, n))
                for a, dim, n in zip(axes, dims, shape))  # fmt: skip
    if not plain or any(n > 1 and a not in axes for a, n in enumerate(small.shape)):
        return None
    order = [a for a in axes if a is not None]
    small = b.transpose(small, order + [a for a in range(len(small.shape)) if a not in order])
    return b.reshape(small, [1 if a is None else b.shrink(live).shape[a] for a in axes])


def _through_dot(
    b: Builder, fn: Function, args: Sequence[Value], active: Sequence[bool], ct: Cotangent
) -> list[Cotangent | None]:
    """A dead row of the result is a dead row of `a`, and a dead column one of `b`."""
    assert ct.live
    rank = len(ct.live.shape)
    lives = []
    for axis in (rank - 1, rank - 2):
        small = b.shrink(ct.live)
        if small.shape:
            kept = [1 if a == axis else n for a, n in enumerate(small.shape)]
            small = b.reshape(b.reduce("or", small, [axis]), kept)
        lives.append(small)
    clean = [b.select(live, x, 0) for live, x in zip(lives, args)]
    found = pull_back(b, fn, clean, active, [ct.value])
    return [x and Cotangent(x, live) for x, live in zip(found, lives)]
