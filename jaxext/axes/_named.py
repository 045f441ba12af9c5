"""The data of a `NamedArray`. The functions that are its methods need no more than this."""

from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Shaped

from jaxext.axes._axis import (
    Axis,
    AxisSelection,
    AxisSelector,
    as_selectors,
    describe,
    name_of,
    position,
)


class Named:
    """An array, and a name for each of its dimensions."""

    __slots__ = ("array", "axis_names")

    array: Shaped[Array, "..."]
    axis_names: tuple[str, ...]
    #: `NamedArray`, which the functions that are its methods cannot import.
    _with_methods: ClassVar[type]

    def __init__(self, array: Shaped[ArrayLike, "..."], axes: AxisSelection) -> None:
        if isinstance(array, Named):
            raise TypeError("`array` already has names. Use rename, or pass its `.array`.")
        value: Any = array if hasattr(array, "shape") else jnp.asarray(array)
        selectors = as_selectors(axes)
        if len(selectors) != len(value.shape) or any(
            isinstance(axis, Axis) and axis.size != size
            for axis, size in zip(selectors, value.shape, strict=True)
        ):
            raise ValueError(
                f"`axes` is {describe(selectors)}, but the array has shape {value.shape}. "
                "Give one axis for each dimension, in order."
            )
        object.__setattr__(self, "array", value)
        object.__setattr__(self, "axis_names", tuple(name_of(axis) for axis in selectors))

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("A NamedArray is immutable. Build a new one with jx.named.")

    @property
    def axes(self) -> tuple[Axis, ...]:
        shape = np.shape(self.array)
        if len(shape) != len(self.axis_names):
            raise ValueError(
                f"A NamedArray with axes {self.axis_names} holds an array of shape {shape}. "
                "jax.vmap and lax.scan add and remove dimensions without their names: "
                "use jx.vmap and jx.scan."
            )
        return tuple(Axis(name, size) for name, size in zip(self.axis_names, shape, strict=True))

    @property
    def shape(self) -> dict[str, int]:
        """The size of each axis, by name."""
        return {axis.name: axis.size for axis in self.axes}

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    @property
    def ndim(self) -> int:
        return len(self.axis_names)

    @property
    def size(self) -> int:
        return self.array.size

    def has_axis(self, axis: AxisSelector) -> bool:
        return name_of(axis) in self.axis_names

    def resolve_axis(self, axis: AxisSelector) -> Axis:
        """The sized axis that `axis` refers to."""
        return self.axes[dimension(self, axis)]

    def axis_size(self, axis: AxisSelector) -> int:
        return self.resolve_axis(axis).size


#: A function's result has the class of its argument.
N = TypeVar("N", bound=Named)
OPERAND_TYPES = (Named, jax.Array, np.ndarray, np.generic, bool, int, float, complex)


def axes_of(value: object) -> tuple[Axis, ...]:
    """The axes of an operand, which is a named array or a scalar."""
    if isinstance(value, Named):
        return value.axes
    if not isinstance(value, OPERAND_TYPES):
        raise TypeError(
            f"Expected a jaxext NamedArray or a scalar, got {type(value).__module__}."
            f"{type(value).__name__}. Convert it with jx.named(array, axes)."
        )
    if shape := getattr(value, "shape", ()):
        raise TypeError(
            f"An unnamed array of shape {shape} cannot be matched by name. "
            "Name its dimensions with jx.named(array, axes)."
        )
    return ()


def as_named(value: N | ArrayLike) -> N:
    """`value` itself, or a scalar as a `NamedArray` with no axes."""
    if isinstance(value, Named):
        return value
    axes_of(value)
    return Named._with_methods(jnp.asarray(value), ())


def dimension(x: Named, axis: AxisSelector) -> int:
    """Where `axis` lies in `x`, which must have it."""
    index = position(axes_of(x), axis)
    if index is None:
        raise ValueError(
            f"The array has no axis {name_of(axis)!r}. Its axes are {describe(axes_of(x))}."
        )
    return index


def aligned(value: Named | ArrayLike, axes: Sequence[Axis]) -> Any:
    """The plain value, laid out so that it broadcasts by position against `axes`."""
    own = axes_of(value)
    if not isinstance(value, Named):
        return value
    targets = []
    for axis in own:
        target = position(axes, axis, describe(axes))
        if target is None:
            raise ValueError(
                f"An array with axes {describe(own)} does not fit {describe(axes)}, "
                f"which lacks {axis.name!r}. Reduce or index that axis first."
            )
        targets.append(target)
    array = jnp.transpose(value.array, sorted(range(len(own)), key=targets.__getitem__))
    return jnp.expand_dims(array, [d for d in range(len(axes)) if d not in targets])
