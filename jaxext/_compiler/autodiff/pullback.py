"""Take cotangents, with their live lanes, back through one pure operation."""

from collections.abc import Sequence

from jax import lax

from jaxext._compat import core
from jaxext._compiler.autodiff import local
from jaxext._compiler.autodiff.cotangents import Cotangent, anywhere, nothing, unbroadcast, within
from jaxext._compiler.autodiff.local import Maybe
from jaxext._compiler.frontend.importer import apply
from jaxext._compiler.frontend.reader import specialize
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.builder import Builder, Values
from jaxext._compiler.ir.evaluate import PureFunction
from jaxext._compiler.ir.nodes import Value
from jaxext._compiler.ir.types import BOOL, F32, I32, Type, is_inexact, is_narrow, widened

Cotangents = Sequence[Cotangent | None]

#: Calls that move, add up or pick among their lanes. Their transposes show which lanes they use.
_DROP = """
    cummax cummin cumsum dynamic_update_slice gather pad scatter scatter-add scatter-max scatter-min
    scatter-sub top_k
""".split()
_KEEP = "concatenate sort split stack tile unstack".split()
#: Their transposes only move and clear lanes, so a dead one is zero already.
_UPDATES = "dynamic_update_slice", "scatter", "scatter-add"
_CUMULATIVE = ("cumprod", "cumlogsumexp")
_FOLLOWED = (*_DROP, *_KEEP, *_CUMULATIVE)
_SHORT_AXIS = 16


def through(
    b: Builder, op: nodes.PureOp, args: Values, active: Sequence[bool], cts: Cotangents
) -> Cotangents:
    """The cotangents of a pure operation's active arguments."""
    first = cts[0]
    if first and local.is_lanewise(op, args, active):
        found = zip(args, active, _through_lanes(b, op, args, active, first), strict=True)
        return [unbroadcast(b, ct, x.shape) if ct and on else None for x, on, ct in found]
    if first and isinstance(op, nodes.DotOp):
        return _through_dot(b, op, args, active, first)
    if isinstance(op, nodes.PrimitiveOp) and op.fn.name not in _FOLLOWED and not _is_uniform(cts):
        return _through_rule(b, op, args, active, cts)
    lives = _live_arguments(b, op, args, active, cts)
    if isinstance(op, nodes.PrimitiveOp) and op.fn.name in _CUMULATIVE:
        args = [b.select(lives[0], args[0], 1)]  # Its rule would mix a dead lane into live ones.
    dirty = isinstance(op, nodes.ReduceOp) and op.fn != "add"
    dirty |= isinstance(op, nodes.PrimitiveOp) and op.fn.name not in _UPDATES
    found = _pull(b, op, args, active, [ct and ct.value(b) for ct in cts])
    return [x and within(b, x, live, dirty) for x, live in zip(found, lives, strict=True)]


def _is_uniform(cts: Cotangents) -> bool:
    """Whether all lanes of the cotangents are live or dead together."""
    live, *others = (ct.live for ct in cts if ct)
    return all(other is live for other in others) and (live is None or not live.shape)


def _through_rule(
    b: Builder, op: nodes.PrimitiveOp, args: Values, active: Sequence[bool], cts: Cotangents
) -> Cotangents:
    """The cotangents through a call that may mix any lanes. Its backward rule shows which."""
    if op.fn.is_pinned:  # JAX gives such a rule zeros for the unused results, which are dead too.
        pairs = zip(cts, op.results, strict=True)
        cts = [ct or (nothing(b, x) if is_inexact(x.dtype) else None) for ct, x in pairs]
    values = [ct and b.convert(ct.value(b), x.dtype) for ct, x in zip(cts, op.results, strict=True)]
    masks = [ct and ct.mask(b) for ct in cts]
    found, lives = local.pull_back_masked(b, op, args, active, values, masks)
    return [x and within(b, x, live) for x, live in zip(found, lives, strict=True)]


def _takes_any_float(op: nodes.PureOp) -> bool:
    """Whether an operation's parameters leave the width of its floats open."""
    if not isinstance(op, nodes.PrimitiveOp):
        return True
    is_known = op.fn.name in local.LANEWISE or op.fn.name in _FOLLOWED
    return is_known and not any(core.jaxprs_in_params(op.fn.params))


def _pull(b: Builder, op: nodes.PureOp, args: Values, active: Sequence[bool], cts: Maybe) -> Maybe:
    """JAX's own rule, in 32 bits or more where the operation allows that."""
    out = op.results[0].type
    if _takes_any_float(op):
        args = [b.convert(x, widened(x.dtype)) for x in args]
        out = Type(out.shape, widened(out.dtype))
    else:
        cts = [ct and b.convert(ct, x.dtype) for ct, x in zip(cts, op.results, strict=True)]
    return local.pull_back(b, PureFunction(op, out), args, active, cts)


def _through_lanes(
    b: Builder, op: nodes.PureOp, args: Values, active: Sequence[bool], ct: Cotangent
) -> Cotangents:
    """The cotangents through an elementwise function, with the shape of its result."""
    fn = op.fn if isinstance(op, nodes.MapOp) else None
    match fn:
        case "add":
            return ct, ct
        case "keep" | "recall":
            return (ct, None)[: len(args)]
        case "untransposed":
            return (None,)
        case "sub" | "neg":
            return (ct, ct._replace(raw=b.map("neg", ct.raw)))[-len(args) :]
        case "mul":
            factors = [b.convert(x, ct.raw.dtype) for x in args[::-1]]
            return [within(b, b.map("mul", ct.raw, x), ct.live, True) for x in factors]
        case "select":
            sides = args[0], b.map("not", args[0])
            return None, *(within(b, ct.raw, b.both(ct.live, side), True) for side in sides)
    full = [b.broadcast(x, ct.raw.shape) if on else x for x, on in zip(args, active, strict=True)]
    dirty = ct.dirty or fn != "convert"
    return [x and within(b, x, ct.live, dirty) for x in _pull(b, op, full, active, [ct.raw])]


def _through_dot(
    b: Builder, op: nodes.DotOp, args: Values, active: Sequence[bool], ct: Cotangent
) -> Cotangents:
    """A dead row of the product is one of `a`, and a dead column one of `b`."""
    rank, dtype = len(ct.raw.shape), op.result.dtype
    lives = [anywhere(b, ct.live, [axis]) for axis in (rank - 1, rank - 2)]
    x, y = (b.select(live, z, 0) for live, z in zip(lives, args, strict=True))
    if is_narrow(x.dtype):  # The operands keep their type, for tensor cores. The sums are wide.
        given, flip = b.convert(ct.value(b), dtype), [*range(rank - 2), rank - 1, rank - 2]
        y_t, x_t = (b.transpose(b.convert(z, dtype), flip) for z in (y, x))
        found = [b.dot(given, y_t, F32, op.precision), b.dot(x_t, given, F32, op.precision)]
    else:
        found = _pull(b, op, [x, y], active, [ct.value(b)])
    return [z and within(b, z, live, True) for z, live in zip(found, lives, strict=True)]


def _live_arguments(
    b: Builder, op: nodes.PureOp, args: Values, active: Sequence[bool], cts: Cotangents
) -> Maybe:
    """For each argument, the lanes that reach a live lane of a result."""
    live, is_uniform = next(ct.live for ct in cts if ct), _is_uniform(cts)
    name = op.fn.name if isinstance(op, nodes.PrimitiveOp) else None
    if isinstance(op, nodes.ViewOp) and is_uniform:
        return [b.both(live, _shown(b, op))]
    if is_uniform and name not in _DROP and (name not in _KEEP or all(cts)):
        return [live] * len(args)
    if live and isinstance(op, nodes.ReduceOp):
        kept = [a for a in range(len(op.x.shape)) if a not in op.axes]
        return [b.broadcast(live, op.x.shape, kept)]
    if live and isinstance(op, nodes.ReshapeOp):
        return [b.reshape(b.broadcast(live, op.result.shape), op.x.shape)]
    if live and isinstance(op, nodes.ViewOp) and (found := _live_in_view(b, op, live)):
        return [found]
    marks = [ct and b.convert(ct.mask(b), ct.raw.dtype) for ct in cts]
    if isinstance(op, nodes.PrimitiveOp) and name in _CUMULATIVE and marks[0]:
        params = op.fn.params  # A lane is live if a live one comes after it.
        counts = specialize(lax.cumsum, axis=params["axis"], reverse=not params["reverse"])
        return [b.map("ne", apply(b, counts, marks[0])[0], 0)]
    if isinstance(op, nodes.ViewOp) or name in _DROP or name in _KEEP:
        return [x and b.map("ne", x, 0) for x in _pull(b, op, args, active, marks)]
    return [None] * len(args)


def _shown(b: Builder, op: nodes.ViewOp) -> Value | None:
    """The lanes that a view does not slice away."""
    shown, shape = None, op.x.shape
    for d, (dim, n) in enumerate(zip(op.access.dims, shape, strict=True)):
        (low, high), step = dim.span(op.access.shape), max(map(abs, dim.strides), default=0) or 1
        if (low, high) == (0, n - 1) and step == 1:
            continue
        if n <= _SHORT_AXIS:  # As a constant it folds away once every part has been used.
            line = b.const([k in range(low, high + 1, step) for k in range(n)], BOOL)
        else:
            at = b.iota(I32, [n], 0)
            line = b.both(b.map("ge", at, low), b.map("le", at, high))
            line = b.both(line, b.map("eq", b.map("rem", at, step), low % step))
        shown = b.both(shown, b.broadcast(line, shape, [d]))
    return shown


def _live_in_view(b: Builder, op: nodes.ViewOp, live: Value) -> Value | None:
    """The mask for a view's argument, unless it varies along an axis that is sliced or flipped."""
    access, axes = op.access, []
    for dim, n in zip(access.dims, op.x.shape, strict=True):
        axis = next((a for a, step in enumerate(dim.strides) if step), None)
        is_whole = axis is not None and (dim.strides[axis], access.shape[axis]) == (1, n)
        if axis is not None and not is_whole and live.shape[axis] > 1:
            return None
        axes.append(axis if is_whole else None)
    mixed = [a for a in range(len(access.shape)) if a not in axes]
    small = anywhere(b, live, mixed)
    assert small
    if small.shape:
        shape = [1 if a is None else small.shape[a] for a in axes]
        small = b.reshape(b.transpose(small, [a for a in axes if a is not None] + mixed), shape)
    return b.both(small, _shown(b, op))
