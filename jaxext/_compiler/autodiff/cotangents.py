"""The cotangents of a block's values, and the lanes in which they are known to be zero.

A lane that is masked off, hangs over the array's edge or loses a `where` often holds a NaN or an
infinity. Its cotangent is zero, but zero times NaN is NaN, and a sum over the lanes would spread
that to a gradient. So a cotangent travels with the mask of its live lanes.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jaxext._compiler.autodiff.local import is_lanewise, pull_back
from jaxext._compiler.ir.builder import Builder
from jaxext._compiler.ir.evaluate import Function
from jaxext._compiler.ir.nodes import Op, Value
from jaxext._compiler.ir.values import scalar_of

#: The calls whose lanes mix along one axis alone, and the parameter that names it.
_ONE_AXIS: dict[str, str] = dict.fromkeys(
    ("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum", "split"), "axis"
)
_ONE_AXIS |= {"concatenate": "dimension", "sort": "dimension", "top_k": "axis"}


class Cotangent(NamedTuple):
    """It is zero outside `live`. If it is `dirty`, `raw` may hold anything there."""

    raw: Value
    live: Value | None = None
    dirty: bool = False

    def value(self, b: Builder) -> Value:
        return b.select(self.live, self.raw, 0) if self.dirty else self.raw


def within(b: Builder, x: Value, live: Value | None, dirty: bool = False) -> Cotangent:
    """A cotangent whose mask is as small a tile as it can be."""
    if live is None or scalar_of(live):
        return Cotangent(x)
    return Cotangent(x, b.shrink(b.broadcast(live, x.shape)), dirty)


def either(b: Builder, x: Value | None, y: Value | None) -> Value | None:
    return x and y and b.map("or", x, y)


def plus(b: Builder, x: Cotangent | None, y: Cotangent) -> Cotangent:
    if x is None:
        return y
    if x.live is y.live:
        return Cotangent(b.map("add", x.raw, y.raw), x.live, x.dirty or y.dirty)
    return within(b, b.map("add", x.value(b), y.value(b)), either(b, x.live, y.live))


def _anywhere(b: Builder, live: Value | None, axes: Sequence[int]) -> Value | None:
    """A mask that is constant along these axes, and holds at least where `live` does."""
    live = live and b.shrink(live)
    if live is None or not (axes := [a for a in axes if live.shape and live.shape[a] > 1]):
        return live
    if both := live.made_by("map", "and"):
        return b.both(*(_anywhere(b, x, axes) for x in both.args))
    shape = [1 if a in axes else n for a, n in enumerate(live.shape)]
    return b.shrink(b.reshape(b.reduce("or", live, axes), shape))


def unbroadcast(b: Builder, ct: Cotangent, shape: Sequence[int]) -> Cotangent:
    """Sum a cotangent to a shape that broadcasts to its own."""
    full = (1,) * (len(ct.raw.shape) - len(shape)) + tuple(shape)
    axes = [a for a, n in enumerate(full) if n != ct.raw.shape[a]]
    if (live := _anywhere(b, ct.live, axes)) is not ct.live:
        ct = Cotangent(ct.value(b))
    live = live and b.reshape(b.broadcast(live, full), shape)
    return within(b, b.reshape(b.reduce("add", ct.raw, axes), shape), live, ct.dirty)


def through(
    b: Builder,
    op: Op,
    args: Sequence[Value],
    active: Sequence[bool],
    cts: Sequence[Cotangent | None],
) -> list[Cotangent | None]:
    """The cotangents of a pure operation's active arguments."""
    fn, first = Function.of(op), cts[0]
    if first and is_lanewise(b, op, args, active):
        found = zip(args, active, _through_lanes(b, op, args, active, first))
        return [unbroadcast(b, ct, x.shape) if ct and on else None for x, on, ct in found]
    if first and op.kind == "dot":  # A dead row is one of `a`, and a dead column one of `b`.
        rank = len(first.raw.shape)
        lives = [_anywhere(b, first.live, [axis]) for axis in (rank - 1, rank - 2)]
        args = [b.select(live, x, 0) for live, x in zip(lives, args)]
    else:
        lives = [_live_arguments(b, op, cts)] * len(args)
    dirty = op.kind in ("dot", "call") or op.attrs.get("fn") in ("mul", "max", "min")
    found = pull_back(b, fn, args, active, [ct and ct.value(b) for ct in cts])
    return [x and within(b, x, live, dirty) for x, live in zip(found, lives)]


def _through_lanes(
    b: Builder, op: Op, args: Sequence[Value], active: Sequence[bool], ct: Cotangent
) -> Sequence[Cotangent | None]:
    """The cotangents through an elementwise function, with the shape of its result."""
    match op.attrs["fn"]:
        case "add":
            return ct, ct
        case "sub" | "neg":
            return (ct, ct._replace(raw=b.map("neg", ct.raw)))[-len(args) :]
        case "mul":
            return [within(b, b.map("mul", ct.raw, x), ct.live, True) for x in args[::-1]]
        case "select":
            sides = args[0], b.map("not", args[0])
            return None, *(within(b, ct.raw, b.both(ct.live, side), True) for side in sides)
    wide = [b.broadcast(x, ct.raw.shape) if on else x for x, on in zip(args, active)]
    dirty = ct.dirty or op.attrs["fn"] != "convert"
    found = pull_back(b, Function.of(op), wide, active, [ct.raw])
    return [x and within(b, x, ct.live, dirty) for x in found]


def _live_arguments(b: Builder, op: Op, cts: Sequence[Cotangent | None]) -> Value | None:
    """The lanes of an operation's arguments that reach a live lane of a result."""
    lives = [ct.live for ct in cts if ct]
    live, shape, result = lives[0], op.args[0].shape, op.results[0].shape
    if live is None or any(other is not live for other in lives):
        return None
    if not live.shape:
        return live
    if op.kind == "reduce":
        axes = [a for a in range(len(shape)) if a not in op.attrs["axes"]]
        return b.broadcast(live, shape, axes)
    if op.kind == "reshape":
        return b.reshape(b.broadcast(live, result), shape)
    if op.kind == "view":
        return _live_in_view(b, op, live)
    if op.kind == "call" and (name := _ONE_AXIS.get(str(op.attrs["fn"]))):
        return _anywhere(b, live, [op.attrs["fn"].params.get(name, -1) % len(result)])
    return None


def _live_in_view(b: Builder, op: Op, live: Value) -> Value | None:
    access, axes = op.attrs["access"], []
    for dim, n in zip(access.dims, op.args[0].shape):
        whole = (a for a, step in enumerate(dim.strides) if (step, access.shape[a]) == (1, n))
        axes.append(next(whole, None))
    mixed = [a for a in range(len(access.shape)) if a not in axes]
    small = _anywhere(b, live, mixed)
    if small is None or not small.shape:
        return small
    shape = [1 if a is None else small.shape[a] for a in axes]
    return b.reshape(b.transpose(small, [a for a in axes if a is not None] + mixed), shape)
