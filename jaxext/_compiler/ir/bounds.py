"""Infer what is known of an integer tile at compile time: its bounds, and its affine formula."""

import numpy as np

from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.nodes import Affine, Op, Value
from jaxext._compiler.ir.types import BOOL, Bounds

COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_MOST_SYMBOLS = 32  # A longer sum becomes a symbol, which keeps a long chain of sums linear.


def symbol(value: Value, bounds: Bounds | None = None) -> Value:
    """Make an integer scalar a symbol of its own."""
    value.bounds = bounds or value.bounds
    if value.dtype.kind in "iu" and not value.shape:
        value.affine = Affine(0, ((value, 1),))
    return value


def annotate(result: Value, op: Op) -> None:
    """Set the bounds and the formula of integers. Neither holds if the operation may wrap."""
    if not result.size:
        return

    def fits(bounds: Bounds) -> bool:
        return result.bounds[0] <= bounds[0] and bounds[1] <= result.bounds[1]

    affine = None if result.dtype == BOOL else affine_of(op)
    if affine and len(affine.symbols) <= _MOST_SYMBOLS and fits(affine.bounds(result.shape)):
        result.affine, result.bounds = affine, affine.bounds(result.shape)
        return
    bounds = _bounds(result, op)
    symbol(result, bounds if bounds and fits(bounds) else None)


def affine_of(op: Op) -> Affine | None:
    match op:
        case nodes.ConstOp() if not op.value.array.ndim:
            return Affine(int(op.value.array))
        case nodes.ConstOp() if op.value.array.ndim == 1:
            steps = set(np.diff(op.value.array.astype(object)).flat)
            return Affine.along(int(op.value.array[0]), [*steps]) if len(steps) == 1 else None
        case nodes.IotaOp():
            return Affine.along(0, [1])
        case nodes.ViewOp():
            return op.x.affine and op.x.affine.seen_through(op.access)
        case nodes.MapOp():
            return _affine_of_map(op)
    return None


def _affine_of_map(op: nodes.MapOp) -> Affine | None:
    match op.fn, [x.affine for x in op.args]:
        case "convert", [a]:
            return a
        case "neg", [Affine() as a]:
            return a * -1
        case "add", [Affine() as a, Affine() as b]:
            return a + b
        case "sub", [Affine() as a, Affine() as b]:
            return a + b * -1
        case "mul", [Affine() as a, Affine() as b] if a.is_const or b.is_const:
            return a * b.const if b.is_const else b * a.const
        case "shift_left", [Affine() as a, Affine() as b] if b.is_const and 0 <= b.const < 64:
            return a * 2**b.const
    return None


def _bounds(result: Value, op: Op) -> Bounds | None:
    match op:
        case nodes.ConstOp():
            return int(op.value.array.min()), int(op.value.array.max())
        case nodes.ViewOp() | nodes.ReshapeOp() | nodes.HintOp() | nodes.ReduceOp(fn="max" | "min"):
            return op.x.bounds
        case nodes.MapOp() if all(x.dtype.kind in "iub" for x in op.args):
            return _compare(op.fn, *op.args) if op.fn in COMPARISONS else _of_map(result, op)
    return None


def _around_zero(test: Value, below: Value, x: Value) -> tuple[Bounds, Bounds] | None:
    """Those of each side of `where(x < 0, x + n, x)`, as in `%` and in indices from the end."""
    less, terms = test.args_of("lt"), below.args_of("add")
    if not (less and terms and less[0] is terms[0] is x and less[1].number == 0):
        return None
    (low, high), (least, most) = x.bounds, terms[1].bounds
    return ((low + least, most - 1), (0, high)) if low < 0 <= high else None


def _of_map(result: Value, op: nodes.MapOp) -> Bounds | None:
    match op.fn, [x.bounds for x in op.args]:
        case "convert", [a] if result.dtype != BOOL:
            return a
        case "select", [_, a, b]:
            a, b = _around_zero(*op.args) or (a, b)
            return min(a[0], b[0]), max(a[1], b[1])
        case "not", [a] if result.dtype == BOOL:
            return 1 - a[1], 1 - a[0]
        case "sign", [a]:
            return (a[0] > 0) - (a[0] < 0), (a[1] > 0) - (a[1] < 0)
        case "abs", [a]:
            return max(a[0], -a[1], 0), max(a[1], -a[0])
        case "add", [a, b]:
            return a[0] + b[0], a[1] + b[1]
        case "sub", _:
            return difference(op.args[0], op.args[1])
        case "mul", [a, b]:
            return min(x * y for x in a for y in b), max(x * y for x in a for y in b)
        case "max", [a, b]:
            return max(a[0], b[0]), max(a[1], b[1])
        case "min", [a, b]:
            return min(a[0], b[0]), min(a[1], b[1])
        case "div", [a, b] if a[0] >= 0 and b[0] > 0:
            return a[0] // b[1], a[1] // b[0]
        case "div", [a, b] if b[0] > 0:
            return -(-a[0] // b[0]), max(a[1], 0) // b[0]
        case "rem", [a, b] if b[0] > 0:
            return max(min(a[0], 0), 1 - b[1]), min(max(a[1], 0), b[1] - 1)
        case "and", [a, b] if a[0] >= 0 or b[0] >= 0:
            return 0, min(x[1] for x in (a, b) if x[0] >= 0)
        case "shift_right_arithmetic" | "shift_right_logical", [a, b] if min(a[0], b[0]) >= 0:
            # An arithmetic shift takes the top bit of an unsigned number for a sign.
            keeps_sign = op.fn.endswith("logical") or result.dtype.kind == "i"
            return (0, a[1] >> min(b[0], 64)) if keeps_sign else None
    return None


def difference(a: Value, b: Value, depth: int = 2) -> Bounds:
    """The bounds of `a - b`, which are tight for the length of `range(i, min(i + 8, n))` too."""
    if a is b:
        return 0, 0
    low, high = a.bounds[0] - b.bounds[1], a.bounds[1] - b.bounds[0]
    if a.affine and b.affine and not (a.affine.strides or b.affine.strides):
        low, high = (a.affine + b.affine * -1).bounds(())
    for fn, pick in ("min", min), ("max", max):
        if depth and not a.shape and (sides := a.args_of(fn)):
            least, most = map(pick, *(difference(x, b, depth - 1) for x in sides))
            low, high = max(low, least), min(high, most)
    return low, high


def _compare(fn: str, a: Value, b: Value) -> Bounds:
    low, high = difference(a, b)
    signs = {-1} if low < 0 else set()
    signs |= ({0} if low <= 0 <= high else set()) | ({1} if high > 0 else set())
    true = {"eq": {0}, "ne": {-1, 1}, "lt": {-1}, "le": {-1, 0}, "gt": {1}, "ge": {0, 1}}[fn]
    return int(signs <= true), int(bool(signs & true))
