"""What each pure operation means, as a JAX function."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import assert_never

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.nodes import Value
from jaxext._compiler.ir.types import Type
from jaxext.primitives._access import Access

_SAME_NAME = """
    abs add atan2 ceil clz cos div eq exp expm1 floor ge gt is_finite le log log1p lt max min mul ne
    neg nextafter population_count rem rsqrt shift_left shift_right_arithmetic shift_right_logical
    sign sin sqrt stop_gradient sub tanh
"""
#: The elementwise functions that keep the name and the operands of their JAX primitive.
ELEMENTWISE: dict[str, Callable[..., Array]] = {
    name: getattr(lax, name) for name in _SAME_NAME.split()
}
ELEMENTWISE |= {name: getattr(lax, f"bitwise_{name}") for name in ("and", "or", "xor", "not")}
# It rounds once, so a product and a sum would not do. Older versions of JAX lack it.
ELEMENTWISE |= {name: getattr(lax, name) for name in ["fma"] if hasattr(lax, name)}
#: Every function of a `MapOp`, but for `convert` and `bitcast`, which need the result's type.
MAPS: dict[str, Callable[..., Array]] = ELEMENTWISE | {
    "select": jnp.where,
    "pow": lax.pow,
    "multiply_add": lambda x, y, z: x * y + z,  # It may round once or twice.
    "round": lambda x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN),
    "keep": lambda x: x,  # The user asks reverse mode to save `x`.
    "untransposed": lambda x: x,  # Reverse mode drops its cotangent, and forward mode does not.
    "recall": lambda x, saved: x,  # `saved` equals `x`, but has none of its derivative.
}
REDUCTIONS: dict[str, Callable[[Array, Sequence[int]], Array]] = {
    "add": lax.reduce_sum,
    "mul": lax.reduce_prod,
    "max": lax.reduce_max,
    "min": lax.reduce_min,
    "and": lax.reduce_and,
    "or": lax.reduce_or,
    "xor": lax.reduce_xor,
}


def evaluate(op: nodes.PureOp, out: Type, args: Sequence[Array]) -> list[Array]:
    """The results of an operation on arrays, the first of which has the type `out`."""
    match op:
        case nodes.ConstOp():
            return [jnp.asarray(op.value.array)]
        case nodes.IotaOp():
            return [lax.iota(out.dtype, out.shape[0])]
        case nodes.ViewOp():
            return [_view(args[0], op.access)]
        case nodes.ReshapeOp():
            return [lax.reshape(args[0], out.shape)]
        case nodes.HintOp() | nodes.PoolOp():
            return [args[0]]
        case nodes.ReduceOp():
            fn = "or" if op.fn == "add" and out.dtype == np.bool_ else op.fn
            return [REDUCTIONS[fn](args[0], op.axes)]
        case nodes.DotOp():
            rank = len(out.shape)
            batch = tuple(range(rank - 2))
            numbers = ((rank - 1,), (rank - 2,)), (batch, batch)
            return [lax.dot_general(args[0], args[1], numbers, op.precision, out.dtype)]
        case nodes.MapOp(fn="convert"):
            return [lax.convert_element_type(args[0], out.dtype)]
        case nodes.MapOp(fn="bitcast"):
            return [lax.bitcast_convert_type(args[0], out.dtype)]
        case nodes.MapOp():
            return [MAPS[op.fn](*args)]
        case nodes.PrimitiveOp():
            return op.fn(*args)
        case _:
            assert_never(op)


class PureFunction:
    """A pure operation as a function of arrays. Equal ones share a trace."""

    def __init__(self, op: nodes.PureOp, out: Type | None = None) -> None:
        self._out = out or op.results[0].type
        self._key = type(op), tuple(nodes.attributes(op).values()), self._out
        # A cache holds on to this, and must not hold the kernel by way of the operands.
        blank = {name: Value(*x.type) for name, x in vars(op).items() if isinstance(x, Value)}
        has_args = isinstance(op, nodes.MapOp | nodes.PrimitiveOp)
        self._op = dataclasses.replace(op, **({"args": ()} if has_args else blank))

    def __call__(self, *args: Array) -> list[Array]:
        return evaluate(self._op, self._out, args)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PureFunction) and self._key == other._key


def _view(x: Array, access: Access) -> Array:
    axes = [next((a for a, s in enumerate(dim.strides) if s), None) for dim in access.dims]
    steps = [1 if a is None else dim.strides[a] for a, dim in zip(axes, access.dims, strict=True)]
    spans = [dim.span(access.shape) for dim in access.dims]
    if spans != [(0, n - 1) for n in x.shape] or any(abs(step) > 1 for step in steps):
        x = lax.slice(x, [s[0] for s in spans], [s[1] + 1 for s in spans], list(map(abs, steps)))
    if flipped := [d for d, step in enumerate(steps) if step < 0]:
        x = lax.rev(x, flipped)
    x = lax.squeeze(x, [d for d, a in enumerate(axes) if a is None])
    moving = [a for a in axes if a is not None]
    x = lax.transpose(x, np.argsort(moving).tolist())
    return lax.broadcast_in_dim(x, access.shape, sorted(moving))
