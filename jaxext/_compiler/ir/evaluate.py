"""What each pure operation means, as a JAX function."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxext._compiler.ir.nodes import Op, Type
from jaxext.primitives.access import Access

_SAME_NAME = """
    abs add atan2 ceil clz cos div eq exp expm1 floor ge gt is_finite le log log1p lt max min mul ne
    neg population_count rem rsqrt shift_left shift_right_arithmetic shift_right_logical sign sin
    sqrt stop_gradient sub tanh
"""
#: The elementwise functions that keep the name and the operands of their JAX primitive.
ELEMENTWISE: dict[str, Callable[..., Any]] = {
    name: getattr(lax, name) for name in _SAME_NAME.split()
}
ELEMENTWISE |= {name: getattr(lax, f"bitwise_{name}") for name in ("and", "or", "xor", "not")}
_OTHERS = {
    "select": jnp.where,
    "pow": lax.pow,
    "round": lambda x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN),
}
_REDUCTIONS = {
    "add": lax.reduce_sum,
    "mul": lax.reduce_prod,
    "max": lax.reduce_max,
    "min": lax.reduce_min,
    "and": lax.reduce_and,
    "or": lax.reduce_or,
    "xor": lax.reduce_xor,
}


class Bound:
    """A JAX primitive with its parameters. PRNG keys go in and out as their raw data."""

    def __init__(self, primitive: Any, params: Mapping[str, Any], keys: Sequence[Any]) -> None:
        self.primitive, self.params, self.keys = primitive, params, tuple(keys)
        self._key: Any = primitive, tuple(sorted(params.items())), self.keys
        try:
            self._hash = hash(self._key)
        except TypeError:
            self._key = self._hash = id(self)

    def __call__(self, *args: Any) -> list[Array]:
        return self._apply(self.primitive.bind, args, self.primitive.get_bind_params(self.params))

    @property
    def is_pinned(self) -> bool:
        """Whether its backward rule may be nonlinear, so that calls must not merge or move."""
        name = self.primitive.name + type(self.params.get("_prim")).__name__
        return "custom_vjp" in name or "CustomVJP" in name

    def expand(self, *args: Any) -> list[Array]:
        """What a high-level primitive of JAX stands for."""
        return self._apply(self.primitive.to_lojax, args, self.params)

    def _apply(self, fn: Callable[..., Any], args: Sequence[Any], params: Any) -> list[Array]:
        wrapped = [jax.random.wrap_key_data(x, impl=k) if k else x for x, k in zip(args, self.keys)]
        out = fn(*wrapped, **params)
        return [raw(x) for x in (out if self.primitive.multiple_results else [out])]

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Bound) and self._key == other._key

    def __str__(self) -> str:
        return self.primitive.name


def is_key(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jax.dtypes.prng_key))


def raw(x: Any) -> Array:
    return jax.random.key_data(x) if is_key(jax.typeof(x).dtype) else x


@dataclasses.dataclass(frozen=True)
class Function:
    """A pure operation without its operands. Call it on arrays to get its results."""

    kind: str
    attrs: tuple[tuple[str, Any], ...]
    types: tuple[Type, ...]

    @staticmethod
    def of(op: Op) -> "Function":
        return Function(op.kind, tuple(op.attrs.items()), tuple(x.type for x in op.results))

    def __call__(self, *args: Any) -> list[Array]:
        attrs = dict(self.attrs)
        if self.kind == "call":
            return attrs["fn"](*args)
        return [_evaluate(self.kind, attrs, *self.types[0], *args)]


def _evaluate(kind: str, attrs: Any, shape: tuple[int, ...], dtype: np.dtype, *args: Any) -> Array:
    match kind, attrs.get("fn"):
        case "const", _:
            return jnp.asarray(attrs["value"].array)
        case "iota", _:
            return lax.iota(dtype, shape[0])
        case "view", _:
            return _view(args[0], attrs["access"])
        case "reshape", _:
            return lax.reshape(args[0], shape)
        case "hint", _:
            return args[0]
        case "reduce", "add" if dtype == np.bool_:
            return lax.reduce_or(args[0], attrs["axes"])
        case "reduce", fn:
            return _REDUCTIONS[fn](args[0], attrs["axes"])
        case "dot", _:
            batch = tuple(range(len(shape) - 2))
            numbers = ((len(shape) - 1,), (len(shape) - 2,)), (batch, batch)
            return lax.dot_general(args[0], args[1], numbers, attrs["precision"], dtype)
        case "map", "convert":
            return lax.convert_element_type(args[0], dtype)
        case "map", "bitcast":
            return lax.bitcast_convert_type(args[0], dtype)
        case _, fn:
            return (ELEMENTWISE.get(fn) or _OTHERS[fn])(*args)


def _view(x: Array, access: Access) -> Array:
    axes = [next((a for a, s in enumerate(dim.strides) if s), None) for dim in access.dims]
    steps = [1 if a is None else dim.strides[a] for a, dim in zip(axes, access.dims)]
    spans = [dim.span(access.shape) for dim in access.dims]
    if any(span != (0, n - 1) or abs(s) > 1 for span, n, s in zip(spans, x.shape, steps)):
        x = lax.slice(x, [s[0] for s in spans], [s[1] + 1 for s in spans], list(map(abs, steps)))
    if flipped := [d for d, step in enumerate(steps) if step < 0]:
        x = lax.rev(x, flipped)
    x = lax.squeeze(x, [d for d, a in enumerate(axes) if a is None])
    moving = [a for a in axes if a is not None]
    x = lax.transpose(x, np.argsort(moving).tolist())
    return lax.broadcast_in_dim(x, access.shape, sorted(moving))
