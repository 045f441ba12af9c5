"""`NamedArray`, and broadcasting by name."""

import importlib
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, PyTree, Shaped

from jaxext.axes._axis import (
    Axis,
    AxisSelection,
    AxisSelector,
    as_selectors,
    describe,
    name_of,
    position,
    union,
)
from jaxext.axes._placement import mesh_axes, sharding_by_name, spread


def _operator(op: Callable, *, reflected: bool = False) -> Callable[..., "NamedArray"]:
    def method(self: "NamedArray", *other: PyTree) -> "NamedArray":
        if other and not isinstance(other[0], _OPERAND_TYPES):
            return NotImplemented
        return apply(op, *other, self) if reflected else apply(op, self, *other)

    return method


def _method(module: str, name: str) -> Callable:
    """The function `name` as a method. Its module imports this one, so it is found late."""

    def method(self: "NamedArray", *args: PyTree, **kwargs: PyTree) -> PyTree:
        function = getattr(importlib.import_module(module, __package__), name)
        return function(self, *args, **kwargs)

    method.__name__ = name
    method.__doc__ = f"`jaxext.axes.{name}` of this array."
    return method


class NamedArray:
    """An array whose dimensions have names. Operations match dimensions by name, not position.

    It is a pytree with one leaf. Only the names are static, so the sizes follow the leaf through
    `shard_map` and the like.

    ```python
    x = jx.named(jnp.ones((2, 3)), ("batch", "embed"))
    (x * x["batch", 0]).sum("embed").axes    # (Axis("batch", 2),)
    ```
    """

    __slots__ = ("array", "axis_names")
    __array_ufunc__ = None  # NumPy scalars then defer to the reflected operators.

    array: Shaped[Array, "..."]
    axis_names: tuple[str, ...]

    def __init__(self, array: Shaped[ArrayLike, "..."], axes: AxisSelection) -> None:
        if isinstance(array, NamedArray):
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

    def __reduce__(self) -> tuple[object, ...]:
        return _unflatten, (self.axis_names, (self.array,))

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

    @property
    def at(self) -> Any:
        """Functional updates by name, such as `x.at["pos", 0].set(1.0)`."""
        return importlib.import_module("._indexing", __package__).Updater(self)

    def has_axis(self, axis: AxisSelector) -> bool:
        return name_of(axis) in self.axis_names

    def resolve_axis(self, axis: AxisSelector) -> Axis:
        """The sized axis that `axis` refers to."""
        return self.axes[dimension(self, axis)]

    def axis_size(self, axis: AxisSelector) -> int:
        return self.resolve_axis(axis).size

    def scalar(self) -> Shaped[Array, ""]:
        """The plain 0-d array, as `jax.grad` wants for a loss."""
        if self.axis_names:
            raise ValueError(
                f"scalar() needs an array with no axes, but this one has {describe(self.axes)}. "
                "Reduce them first, with sum or mean."
            )
        return self.array

    def item(self) -> Any:
        return self.array.item()

    def astype(self, dtype: DTypeLike) -> "NamedArray":
        return NamedArray(self.array.astype(dtype), self.axis_names)

    def dot(self, *args: PyTree, **kwargs: PyTree) -> "NamedArray":
        """`x.dot(y, axis=...)` or `x.dot(axis, y)`: see `jaxext.axes.dot`."""
        dot = importlib.import_module("._dot", __package__).dot
        if args and not isinstance(args[0], NamedArray):
            return dot(args[0], self, *args[1:], **kwargs)
        return dot(self, *args, **kwargs)

    def __repr__(self) -> str:
        shape = getattr(self.array, "shape", None)
        if shape is None or len(shape) != self.ndim:  # A filter or a spec has taken the leaf.
            return f"NamedArray({describe(self.axis_names)}, {self.array!r})"
        return f"NamedArray({self.dtype}{describe(self.axes)})"

    def __str__(self) -> str:
        if isinstance(self.array, jax.core.Tracer) or not hasattr(self.array, "dtype"):
            return repr(self)
        return f"{self!r}\n{self.array}"

    def __bool__(self) -> bool:
        return bool(self.array)

    def __float__(self) -> float:
        return float(self.scalar())

    def __int__(self) -> int:
        return int(self.scalar())

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        if self.axis_names:
            raise TypeError(
                "Converting a NamedArray would drop its names. "
                "Fix the order with rearrange, and take `.array`."
            )
        return np.array(self.array, dtype=dtype, copy=copy)

    def __iter__(self) -> NoReturn:
        raise TypeError("A NamedArray has no first axis to iterate over. Use unbind(axis).")

    __getitem__ = _method("._indexing", "index")
    take = _method("._indexing", "take")

    rearrange = _method("._shapes", "rearrange")
    rename = _method("._shapes", "rename")
    broadcast_axis = _method("._shapes", "broadcast_axis")
    broadcast_to = _method("._shapes", "broadcast_to")
    flatten_axes = _method("._shapes", "flatten_axes")
    unflatten_axis = _method("._shapes", "unflatten_axis")
    split = _method("._shapes", "split")
    unbind = _method("._shapes", "unbind")

    all = _method("._reductions", "all")
    any = _method("._reductions", "any")
    argmax = _method("._reductions", "argmax")
    argmin = _method("._reductions", "argmin")
    cumsum = _method("._reductions", "cumsum")
    max = _method("._reductions", "max")
    mean = _method("._reductions", "mean")
    min = _method("._reductions", "min")
    prod = _method("._reductions", "prod")
    std = _method("._reductions", "std")
    sum = _method("._reductions", "sum")
    var = _method("._reductions", "var")

    __add__ = _operator(operator.add)
    __radd__ = _operator(operator.add, reflected=True)
    __sub__ = _operator(operator.sub)
    __rsub__ = _operator(operator.sub, reflected=True)
    __mul__ = _operator(operator.mul)
    __rmul__ = _operator(operator.mul, reflected=True)
    __truediv__ = _operator(operator.truediv)
    __rtruediv__ = _operator(operator.truediv, reflected=True)
    __floordiv__ = _operator(operator.floordiv)
    __rfloordiv__ = _operator(operator.floordiv, reflected=True)
    __mod__ = _operator(operator.mod)
    __rmod__ = _operator(operator.mod, reflected=True)
    __pow__ = _operator(operator.pow)
    __rpow__ = _operator(operator.pow, reflected=True)
    __and__ = _operator(operator.and_)
    __rand__ = _operator(operator.and_, reflected=True)
    __or__ = _operator(operator.or_)
    __ror__ = _operator(operator.or_, reflected=True)
    __xor__ = _operator(operator.xor)
    __rxor__ = _operator(operator.xor, reflected=True)
    __lshift__ = _operator(operator.lshift)
    __rlshift__ = _operator(operator.lshift, reflected=True)
    __rshift__ = _operator(operator.rshift)
    __rrshift__ = _operator(operator.rshift, reflected=True)
    __neg__ = _operator(operator.neg)
    __pos__ = _operator(operator.pos)
    __abs__ = _operator(operator.abs)
    __invert__ = _operator(operator.invert)
    __lt__ = _operator(operator.lt)
    __le__ = _operator(operator.le)
    __gt__ = _operator(operator.gt)
    __ge__ = _operator(operator.ge)
    __eq__: Callable[..., "NamedArray"] = _operator(operator.eq)  # pyright: ignore[reportIncompatibleMethodOverride]
    __ne__: Callable[..., "NamedArray"] = _operator(operator.ne)  # pyright: ignore[reportIncompatibleMethodOverride]


NamedOrScalar: TypeAlias = NamedArray | ArrayLike
_OPERAND_TYPES = (NamedArray, jax.Array, np.ndarray, np.generic, bool, int, float, complex)


def _unflatten(names: tuple[str, ...], leaves: Sequence[Array]) -> NamedArray:
    # JAX and Equinox put None, specs and sentinels in place of leaves, so nothing is checked.
    result = object.__new__(NamedArray)
    object.__setattr__(result, "array", leaves[0])
    object.__setattr__(result, "axis_names", names)
    return result


jax.tree_util.register_pytree_with_keys(
    NamedArray,
    lambda x: (((jax.tree_util.GetAttrKey("array"), x.array),), x.axis_names),
    _unflatten,  # pyright: ignore[reportArgumentType]
    lambda x: ((x.array,), x.axis_names),
)


def named(array: object, axes: AxisSelection) -> NamedArray:
    """Name the dimensions of `array`, with an `Axis` or a bare name for each."""
    value: Any = array if isinstance(array, NamedArray) else jnp.asarray(array)
    return NamedArray(value, axes)


def as_named(value: NamedOrScalar) -> NamedArray:
    """`value` itself, or a scalar as an array with no axes."""
    if isinstance(value, NamedArray):
        return value
    axes_of(value)
    return named(value, ())


def axes_of(value: object) -> tuple[Axis, ...]:
    """The axes of an operand, which is a named array or a scalar."""
    if isinstance(value, NamedArray):
        return value.axes
    if not isinstance(value, _OPERAND_TYPES):
        raise TypeError(
            f"Expected a jaxext NamedArray or a scalar, got {type(value).__module__}."
            f"{type(value).__name__}. Convert it with jx.named(array, axes)."
        )
    if np.ndim(value):
        raise TypeError(
            f"An unnamed array of shape {np.shape(value)} cannot be matched by name. "
            "Name its dimensions with jx.named(array, axes)."
        )
    return ()


def dimension(x: NamedArray, axis: AxisSelector) -> int:
    """Where `axis` lies in `x`, which must have it."""
    index = position(axes_of(x), axis)
    if index is None:
        raise ValueError(
            f"The array has no axis {name_of(axis)!r}. Its axes are {describe(axes_of(x))}."
        )
    return index


def aligned(value: NamedOrScalar, axes: Sequence[Axis]) -> Any:
    """The plain value, laid out so that it broadcasts by position against `axes`."""
    own = axes_of(value)
    if not isinstance(value, NamedArray):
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


def apply(function: Callable, *operands: PyTree, **kwargs: PyTree) -> NamedArray:
    """Call an elementwise `function` on operands that are broadcast by name."""
    axes = union(*(axes_of(operand) for operand in operands))
    plain = [aligned(operand, axes) for operand in operands]
    if sharding := sharding_by_name(axes, [x for x in operands if isinstance(x, NamedArray)]):
        wanted = [tuple(jax.tree.leaves(entry)) for entry in sharding.spec]
        for k, x in enumerate(plain):
            pairs = list(zip(mesh_axes(x), wanted, strict=False))
            plain[k] = spread(x, [new if old == new else () for old, new in pairs])
    return NamedArray(function(*plain, **kwargs), axes)
