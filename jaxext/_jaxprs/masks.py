"""Lists with masks, such as the arguments of a jaxpr that have a derivative."""

from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import Any, TypeAlias, TypeVar

Mask: TypeAlias = Sequence[bool]
T = TypeVar("T")


def pick(values: Iterable[T], mask: Iterable[bool]) -> list[T]:
    return list(compress(values, mask))


def omit(values: Iterable[T], mask: Mask) -> list[T]:
    return pick(values, [not m for m in mask])


def spread(values: Iterable[Any], mask: Mask, others: Sequence[Any] | None = None) -> list[Any]:
    """The inverse of `pick`. Where `mask` is false the result has `others`, or None."""
    remaining = iter(values)
    return [next(remaining) if m else others and others[i] for i, m in enumerate(mask)]


def in_order(values: Sequence[T], places: Sequence[int]) -> list[T]:
    """The values, each moved to its place."""
    return [values[k] for k in sorted(range(len(places)), key=places.__getitem__)]


def present(values: Iterable[object]) -> list[bool]:
    return [value is not None for value in values]


def compact(values: Iterable[T | None]) -> list[T]:
    return [value for value in values if value is not None]


def either(first: Mask, second: Mask) -> list[bool]:
    return [a or b for a, b in zip(first, second, strict=True)]


def fixed_point(reach: Callable[[list[bool]], Mask], start: Mask) -> list[bool]:
    """The least mask that holds `start`, and all that `reach` gives for the mask itself."""
    mask = list(start)
    while (more := either(mask, reach(mask))) != mask:
        mask = more
    return mask
