"""What is known of an integer tile at compile time: its bounds, and its affine form."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxext._compiler.ir.nodes import BOOL, Value
from jaxext.primitives.access import Access

Bounds = tuple[int, int]
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


@dataclasses.dataclass(frozen=True)
class Form:
    """`const + sum(coefficient * symbol) + sum(stride * position)`, with no overflow.

    A symbol is a scalar. `strides` pairs an axis of the tile with its stride.
    """

    const: int = 0
    symbols: tuple[tuple[Value, int], ...] = ()
    strides: tuple[tuple[int, int], ...] = ()

    def __add__(self, other: "Form") -> "Form":
        symbols = _merge(self.symbols + other.symbols, lambda value: value.serial)
        return Form(self.const + other.const, symbols, _merge(self.strides + other.strides, int))

    def __mul__(self, factor: int) -> "Form":
        symbols = tuple((value, c * factor) for value, c in self.symbols)
        return Form() + Form(
            self.const * factor, symbols, tuple((a, s * factor) for a, s in self.strides)
        )

    @property
    def is_const(self) -> bool:
        return not self.symbols and not self.strides

    def bounds(self, shape: Sequence[int]) -> Bounds:
        ends = [(c * v.bounds[0], c * v.bounds[1]) for v, c in self.symbols]
        ends += [(0, s * max(shape[a] - 1, 0)) for a, s in self.strides]
        return self.const + sum(map(min, ends)), self.const + sum(map(max, ends))

    def seen_through(self, access: Access) -> "Form":
        """The form of a view of this tile."""
        form = Form(self.const, self.symbols)
        for axis, stride in self.strides:
            dim = access.dims[axis]
            form += Form(dim.offset, (), tuple(enumerate(dim.strides))) * stride
        return form


def _merge(terms: Sequence[tuple[Any, int]], order: Any) -> tuple[tuple[Any, int], ...]:
    total: dict[Any, int] = {}
    for key, coefficient in terms:
        total[key] = total.get(key, 0) + coefficient
    return tuple((key, total[key]) for key in sorted(total, key=order) if total[key])


def is_integer(value: Value) -> bool:
    return value.dtype.kind in "iu"


def symbol(value: Value, bounds: Bounds | None = None) -> Value:
    """Make an integer scalar a symbol of its own."""
    value.bounds = bounds or value.bounds
    if is_integer(value) and not value.shape:
        value.form = Form(0, ((value, 1),))
    return value


def annotate(result: Value, kind: str, args: Sequence[Value], attrs: Mapping[str, Any]) -> None:
    """Set the bounds and the form of an operation's result."""
    if result.dtype.kind not in "iub" or not result.size:
        return
    low, high = result.bounds
    form = _form(kind, args, attrs) if is_integer(result) else None
    if form and low <= form.bounds(result.shape)[0] and form.bounds(result.shape)[1] <= high:
        result.form, result.bounds = form, form.bounds(result.shape)
        return
    bounds = _bounds(result, kind, args, attrs)
    symbol(result, bounds if bounds and low <= bounds[0] and bounds[1] <= high else None)


def _form(kind: str, args: Sequence[Value], attrs: Mapping[str, Any]) -> Form | None:
    if kind == "const":
        array = attrs["value"].array
        if not array.ndim:
            return Form(int(array))
        steps = set(np.diff(array.astype(object)).flat)
        if array.ndim == 1 and len(steps) == 1:
            return Form() + Form(int(array[0]), (), ((0, steps.pop()),))
    if kind == "iota":
        return Form(0, (), ((0, 1),))
    forms = [arg.form for arg in args if arg.form]
    if len(forms) < len(args):
        return None
    if kind == "view":
        return forms[0].seen_through(attrs["access"])
    match attrs["fn"] if kind == "map" else None, forms:
        case "convert", [a]:
            return a
        case "neg", [a]:
            return a * -1
        case "add", [a, b]:
            return a + b
        case "sub", [a, b]:
            return a + b * -1
        case "mul", [a, b] if a.is_const or b.is_const:
            return a * b.const if b.is_const else b * a.const
        case "shift_left", [a, b] if b.is_const and 0 <= b.const < 64:
            return a * 2**b.const
    return None


def _bounds(
    result: Value, kind: str, args: Sequence[Value], attrs: Mapping[str, Any]
) -> Bounds | None:
    if kind == "const":
        return int(attrs["value"].array.min()), int(attrs["value"].array.max())
    if kind in ("view", "reshape", "hint") or (kind == "reduce" and attrs["fn"] in ("max", "min")):
        return args[0].bounds
    if kind != "map" or any(arg.dtype.kind not in "iub" for arg in args):
        return None
    fn = attrs["fn"]
    if fn in COMPARISONS:
        return _compare(fn, *args)
    match fn, [arg.bounds for arg in args]:
        case "convert", [a] if result.dtype != BOOL:
            return a
        case "select", [_, a, b]:
            return min(a[0], b[0]), max(a[1], b[1])
        case "not", [a] if result.dtype == BOOL:
            return 1 - a[1], 1 - a[0]
        case "add", [a, b]:
            return a[0] + b[0], a[1] + b[1]
        case "sub", [a, b]:
            return a[0] - b[1], a[1] - b[0]
        case "mul", [a, b]:
            return min(x * y for x in a for y in b), max(x * y for x in a for y in b)
        case "max", [a, b]:
            return max(a[0], b[0]), max(a[1], b[1])
        case "min", [a, b]:
            return min(a[0], b[0]), min(a[1], b[1])
        case "div", [a, b] if a[0] >= 0 and b[0] > 0:
            return a[0] // b[1], a[1] // b[0]
        case "rem", [a, b] if b[0] > 0:
            return max(min(a[0], 0), 1 - b[1]), min(max(a[1], 0), b[1] - 1)
        case "and", [a, b] if a[0] >= 0 or b[0] >= 0:
            return 0, min(x[1] for x in (a, b) if x[0] >= 0)
        case "shift_right_arithmetic" | "shift_right_logical", [a, b] if min(a[0], b[0]) >= 0:
            signed = fn.endswith("logical") or result.dtype.kind == "i"
            return (0, a[1] >> min(b[0], 64)) if signed else None
    return None


def _compare(fn: str, a: Value, b: Value) -> Bounds:
    low, high = a.bounds[0] - b.bounds[1], a.bounds[1] - b.bounds[0]
    if a.form and b.form and not (a.form.strides or b.form.strides):
        low, high = (a.form + b.form * -1).bounds(())
    signs = {-1} if low < 0 else set()
    signs |= ({0} if low <= 0 <= high else set()) | ({1} if high > 0 else set())
    true = {"eq": {0}, "ne": {-1, 1}, "lt": {-1}, "le": {-1, 0}, "gt": {1}, "ge": {0, 1}}[fn]
    return int(signs <= true), int(bool(signs & true))
