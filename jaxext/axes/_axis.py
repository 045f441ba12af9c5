"""`Axis`, and the ways to refer to one."""

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias


@dataclasses.dataclass(frozen=True)
class Axis:
    """A named dimension with a size, such as `Axis("embed", 256)`."""

    name: str
    size: int

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise TypeError(
                f"An Axis's name must be a string, got {self.name!r}. Write Axis('embed', 256)."
            )
        try:
            size = operator.index(self.size)
        except TypeError:
            raise TypeError(
                f"The size of axis {self.name!r} must be a static integer, got {self.size!r}."
            ) from None
        if size < 0:
            raise ValueError(f"The size of axis {self.name!r} must be 0 or more, got {size}.")
        object.__setattr__(self, "size", size)

    def alias(self, new_name: str) -> "Axis":
        """The axis of the same size with another name."""
        return Axis(new_name, self.size)

    def resize(self, size: int) -> "Axis":
        """The axis of the same name with another size."""
        return Axis(self.name, size)

    def __str__(self) -> str:
        return f"{self.name}({self.size})"


AxisSelector: TypeAlias = Axis | str
AxisSelection: TypeAlias = AxisSelector | Sequence[AxisSelector] | Mapping[str, int]
AxisSpec: TypeAlias = Axis | Sequence[Axis] | Mapping[str, int]


def is_axis(value: object) -> bool:
    """Whether `value` is an `Axis`, or another library's equivalent."""
    return isinstance(value, Axis) or (
        type(value).__name__ == "Axis" and hasattr(value, "name") and hasattr(value, "size")
    )


def as_selector(axis: Any) -> AxisSelector:
    """Check that `axis` refers to one axis, and convert another library's `Axis` to ours."""
    if isinstance(axis, Axis | str):
        return axis
    if is_axis(axis):
        return Axis(axis.name, axis.size)
    raise TypeError(f"`axis` must be an Axis or the name of one, got {axis!r}.")


def name_of(axis: AxisSelector) -> str:
    axis = as_selector(axis)
    return axis if isinstance(axis, str) else axis.name


def as_selectors(axes: object) -> tuple[AxisSelector, ...]:
    """One axis, a sequence of axes or a `{name: size}` mapping, as a tuple with no repeats."""
    if isinstance(axes, Mapping):
        selectors = tuple(Axis(name, size) for name, size in axes.items())
    elif isinstance(axes, Sequence) and not isinstance(axes, str):
        selectors = tuple(as_selector(axis) for axis in axes)
    else:
        selectors = (as_selector(axes),)
    names = [name_of(axis) for axis in selectors]
    for name in names:
        if names.count(name) > 1:
            raise ValueError(
                f"Axis {name!r} appears twice in {describe(selectors)}. "
                "Give one of them another name, with Axis.alias or rename."
            )
    return selectors


def as_axes(axes: object) -> tuple[Axis, ...]:
    """Like `as_selectors`, where every axis needs its size."""
    sized = []
    for axis in as_selectors(axes):
        if isinstance(axis, str):
            raise TypeError(f"The size of axis {axis!r} is needed here. Pass Axis({axis!r}, size).")
        sized.append(axis)
    return tuple(sized)


def position(axes: Sequence[Axis], axis: AxisSelector, owner: str = "the array") -> int | None:
    """Where `axis` lies in `axes`, or None. The right name with a wrong size is an error."""
    axis = as_selector(axis)
    for index, candidate in enumerate(axes):
        if candidate.name == name_of(axis):
            if isinstance(axis, Axis) and axis.size != candidate.size:
                raise ValueError(
                    f"Axis {axis.name!r} was given with size {axis.size}, but it has size "
                    f"{candidate.size} in {owner}. Make the sizes agree, or pass the bare name."
                )
            return index
    return None


def union(*groups: Sequence[Axis]) -> tuple[Axis, ...]:
    """Every axis of the groups: in the order of one that has them all, else as they appear."""
    merged: dict[str, Axis] = {}
    for group in groups:
        for axis in group:
            seen = merged.setdefault(axis.name, axis)
            if seen.size != axis.size:
                raise ValueError(
                    f"Axis {axis.name!r} has size {seen.size} in one array and {axis.size} in "
                    "another. Rename one of them if they are different axes."
                )
    for group in groups:
        if len(group) == len(merged):
            return tuple(group)
    return tuple(merged.values())


def describe(axes: Sequence[object]) -> str:
    return "[" + ", ".join(str(axis) for axis in axes) + "]"
