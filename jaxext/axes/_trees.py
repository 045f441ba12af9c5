"""Taking an axis off the leaves of a pytree, and putting it on. Shared by `vmap` and `scan`.

Haliax's named arrays count as named here, and are rebuilt as Haliax's. Haliax is never imported:
if one of its arrays exists, it is already loaded.
"""

import dataclasses
import inspect
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxext._jaxprs.calls import PACKAGE
from jaxext._jaxprs.trees import Skeleton, Slot
from jaxext.axes._array import NamedArray
from jaxext.axes._axis import Axis, AxisSelector, as_selector, describe, name_of, position

#: Which leaves to slice: a function of a leaf, or one answer for all.
Selection: TypeAlias = bool | Callable[[PyTree], bool]


def check_selection(selection: Selection, name: str) -> None:
    if not callable(selection) and not isinstance(selection, bool):
        raise TypeError(f"`{name}` must be a bool or a function of one leaf, got {selection!r}.")


def is_named(leaf: object) -> bool:
    return isinstance(leaf, (NamedArray, getattr(sys.modules.get("haliax"), "NamedArray", ())))


def is_array(leaf: object) -> bool:
    """Whether `leaf` is a plain array. A `Ref` is not one."""
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSU"
    return isinstance(leaf, jax.Array) and not isinstance(leaf, jax.Ref)


def is_named_or_shaped(leaf: Any) -> bool:
    """The default choice of what to scan or map: named arrays, and arrays of rank 1 or more."""
    return is_named(leaf) or (is_array(leaf) and leaf.ndim > 0)


def warn(message: str) -> None:
    """Warn, and blame the first frame outside this package."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


@dataclasses.dataclass(frozen=True)
class Label(Slot):
    """What makes a leaf of a plain array: its class and its names, or nothing."""

    kind: type | None = None
    names: tuple[str, ...] = ()

    @staticmethod
    def of(leaf: Any) -> "Label":
        return Label(type(leaf), tuple(a.name for a in leaf.axes)) if is_named(leaf) else Label()

    def wrap(self, array: Array) -> Any:
        if self.kind is None:
            return array
        axis_type = Axis if issubclass(self.kind, NamedArray) else sys.modules["haliax"].Axis
        return self.kind(array, tuple(map(axis_type, self.names, array.shape)))

    def transpose(self, array: Array, other: "Label") -> Array:
        """An array with these names, in the order of the other's."""
        order = [self.names.index(name) for name in other.names]
        return array if self.names == other.names else jnp.transpose(array, order)

    def without(self, name: str) -> "Label":
        return Label(self.kind, tuple(n for n in self.names if n != name))

    def behind(self, name: str) -> "Label":
        if name in self.names:
            raise ValueError(
                f"An output already has an axis {name!r}, so the outputs cannot be stacked along "
                "another of that name. Rename it before returning it."
            )
        return self if self.kind is None else Label(self.kind, (name, *self.names))


def behind(skeleton: Skeleton, name: str) -> Skeleton:
    """The skeleton for arrays that have gained a leading axis."""
    leaves = [leaf.behind(name) if isinstance(leaf, Label) else leaf for leaf in skeleton.leaves]
    return Skeleton(skeleton.treedef, leaves)


def take_arrays(tree: PyTree, *, scalars: bool = True) -> tuple[list[Any], Skeleton]:
    """Split `tree` into its plain arrays, with Python numbers if `scalars`, and the rest."""
    leaves, treedef = jax.tree.flatten(tree, is_leaf=is_named)
    arrays, rest = [], []
    for leaf in leaves:
        value = leaf.array if is_named(leaf) else leaf
        if is_array(value) or (scalars and isinstance(value, bool | int | float | complex)):
            arrays.append(value)
            leaf = Label.of(leaf)
        rest.append(leaf)
    return arrays, Skeleton(treedef, rest)


def _argument_names(function: Callable, count: int, skip: int) -> list[str]:
    """What `function` calls the `count` positional arguments that follow its first `skip`."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # Many builtins have no signature.
        parameters = []
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD][skip:]
    star = next((p.name for p in parameters if p.kind == p.VAR_POSITIONAL), "args")
    return (names + [f"{star}[{i}]" for i in range(count)])[:count]


@dataclasses.dataclass(frozen=True)
class Sliced:
    """The arguments of a call, split into the arrays that have an axis and everything else."""

    axis: Axis
    arrays: list[Array]
    dims: list[int]  # Where the axis lies in each array.
    skeleton: Skeleton  # `(args, kwargs)`, to be filled with one slice of each array.


def slice_arguments(
    axis: AxisSelector,
    args: tuple[PyTree, ...],
    kwargs: dict[str, PyTree],
    selected: Selection,
    function: Callable,
    skip: int = 0,
    *,
    may_be_empty: bool = False,
    always: Sequence[str] = (),
) -> Sliced:
    """Find what has `axis` among the arguments, and check the sizes.

    `always` names some first arguments, which `selected` is not asked about. Errors call the rest
    as `function` does, after its first `skip`.
    """
    axis = as_selector(axis)
    name = name_of(axis)
    size = axis.size if isinstance(axis, Axis) else None
    source = None
    entries, treedef = jax.tree.flatten_with_path((args, kwargs), is_leaf=is_named)

    def where(path: jax.tree_util.KeyPath) -> str:
        names = [*always, *_argument_names(function, len(args) - len(always), skip)]
        head = names[path[1].idx] if path[0].idx == 0 else path[1].key
        return f"{head}{jax.tree_util.keystr(path[2:])}"

    arrays, dims, rest, others = [], [], [], {}
    for path, leaf in entries:
        dim, array = None, leaf.array if is_named(leaf) else leaf
        is_exempt = path[0].idx == 0 and path[1].idx < len(always)
        if is_array(array) and (is_exempt or (selected(leaf) if callable(selected) else selected)):
            if is_named(leaf):
                dim = position(leaf.axes, name)
                others.update(dict.fromkeys(str(a) for a in leaf.axes))
            elif array.ndim > 0:
                dim = 0
        if dim is None:
            rest.append(leaf)
            continue
        length = array.shape[dim]
        if size is None:
            size, source = length, path
        if length != size:
            found = f"axis {name!r} of size" if is_named(leaf) else "leading dimension"
            origin = "" if source is None else f", taken from {where(source)}"
            raise ValueError(
                f"{where(path)} has {found} {length}, but the axis {name!r} has size {size}"
                f"{origin}. Make the sizes agree. To pass the array whole, close over it, or "
                "reject it with `is_scanned` or `is_mapped`."
            )
        arrays.append(jnp.asarray(array))
        dims.append(dim)
        rest.append(Label.of(leaf).without(name))

    hint = f" The arguments have the axes {describe(list(others))}." if others else ""
    if size is None:
        raise ValueError(
            f"No argument has the axis {name!r}, so its size is unknown. "
            f"Pass Axis({name!r}, size) in place of the bare name.{hint}"
        )
    if others and not arrays and not may_be_empty:
        warn(
            f"No argument has the axis {name!r}, so all are passed whole.{hint} Check the "
            "spelling. If this is meant, close over those arrays instead of passing them."
        )
    return Sliced(Axis(name, size), arrays, dims, Skeleton(treedef, rest))
