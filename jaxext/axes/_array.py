"""`NamedArray`, and broadcasting by name."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self, TypeAlias

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, PyTree, Shaped

from jaxext.axes import _dot, _indexing, _reductions, _shapes
from jaxext.axes._axis import AxisSelection, describe, union
from jaxext.axes._named import OPERAND_TYPES, Named, aligned, axes_of
from jaxext.axes._placement import mesh_axes, resharded, sharding_by_name


def _operator(op: Callable, *, reflected: bool = False) -> Callable[..., "NamedArray"]:
    def method(self: "NamedArray", *other: PyTree) -> "NamedArray":
        if other and not isinstance(other[0], OPERAND_TYPES):
            return NotImplemented
        return apply(op, *other, self) if reflected else apply(op, self, *other)

    return method


def _binary(op: Callable) -> tuple[Callable[..., "NamedArray"], Callable[..., "NamedArray"]]:
    return _operator(op), _operator(op, reflected=True)


class NamedArray(Named):
    """An array whose dimensions have names. Operations match dimensions by name, not position.

    It is a pytree with one leaf. Only the names are static, so the sizes follow the leaf through
    `shard_map` and the like.

    ```python
    x = jx.named(jnp.ones((2, 3)), ("batch", "embed"))
    (x * x["batch", 0]).sum("embed").axes    # (Axis("batch", 2),)
    ```
    """

    __slots__ = ()
    __array_ufunc__ = None  # NumPy scalars then defer to the reflected operators.

    def __reduce__(self) -> tuple[object, ...]:
        return _unflatten, (self.axis_names, (self.array,))

    @property
    def at(self) -> _indexing.Updater[Self]:
        """Functional updates by name, such as `x.at["pos", 0].set(1.0)`."""
        return _indexing.Updater(self)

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
        if args and not isinstance(args[0], NamedArray):
            return _dot.dot(args[0], self, *args[1:], **kwargs)
        return _dot.dot(self, *args, **kwargs)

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

    __getitem__ = _indexing.getitem
    take = _indexing.take
    updated_slice = _indexing.updated_slice

    rearrange = _shapes.rearrange
    rename = _shapes.rename
    broadcast_axis = _shapes.broadcast_axis
    broadcast_to = _shapes.broadcast_to
    flatten_axes = _shapes.flatten_axes
    unflatten_axis = _shapes.unflatten_axis
    split = _shapes.split
    unbind = _shapes.unbind

    all = _reductions.all
    any = _reductions.any
    argmax = _reductions.argmax
    argmin = _reductions.argmin
    cumsum = _reductions.cumsum
    max = _reductions.max
    mean = _reductions.mean
    min = _reductions.min
    prod = _reductions.prod
    std = _reductions.std
    sum = _reductions.sum
    var = _reductions.var

    __add__, __radd__ = _binary(operator.add)
    __sub__, __rsub__ = _binary(operator.sub)
    __mul__, __rmul__ = _binary(operator.mul)
    __truediv__, __rtruediv__ = _binary(operator.truediv)
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv)
    __mod__, __rmod__ = _binary(operator.mod)
    __pow__, __rpow__ = _binary(operator.pow)
    __and__, __rand__ = _binary(operator.and_)
    __or__, __ror__ = _binary(operator.or_)
    __xor__, __rxor__ = _binary(operator.xor)
    __lshift__, __rlshift__ = _binary(operator.lshift)
    __rshift__, __rrshift__ = _binary(operator.rshift)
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
Named._with_methods = NamedArray


def named(array: object, axes: AxisSelection) -> NamedArray:
    """Name the dimensions of `array`, with an `Axis` or a bare name for each."""
    value: Any = array if isinstance(array, NamedArray) else jnp.asarray(array)
    return NamedArray(value, axes)


def apply(function: Callable, *operands: PyTree, **kwargs: PyTree) -> NamedArray:
    """Call an elementwise `function` on operands that are broadcast by name."""
    axes = union(*(axes_of(operand) for operand in operands))
    plain = [aligned(operand, axes) for operand in operands]
    if sharding := sharding_by_name(axes, [x for x in operands if isinstance(x, NamedArray)]):
        wanted = [tuple(jax.tree.leaves(entry)) for entry in sharding.spec]
        for k, x in enumerate(plain):
            pairs = list(zip(mesh_axes(x), wanted, strict=False))
            plain[k] = resharded(x, [new if old == new else () for old, new in pairs])
    return NamedArray(function(*plain, **kwargs), axes)
