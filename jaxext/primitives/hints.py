"""Promises to a GPU compiler about index values. Each is the identity."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Shaped

from jaxext.extend import Primitive
from jaxext.primitives import indexing


def _define(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.def_impl(lambda x, *, values: x)
    primitive.def_abstract_eval(lambda x, *, values: x)
    primitive.def_lowering(lambda ctx, x, *, values: [x])
    primitive.def_jvp(lambda xs, dots, *, values: (primitive.bind(*xs, values=values), dots[0]))
    primitive.def_transpose(lambda ct, x, *, values: [ct])

    @primitive.def_batching
    def _(
        size: int, args: Sequence[Array], dims: Sequence[int | None], *, values: tuple[int, ...]
    ) -> Any:
        (x,), (dim,) = args, dims
        if x.ndim > 1:
            values = (*values[:dim], 1, *values[dim:])
        elif name == "max_contiguous":
            values = (1,)
        return primitive.bind(x, values=values), dim

    return primitive


multiple_of_p = _define("multiple_of")
max_contiguous_p = _define("max_contiguous")


def _hint(primitive: Primitive, x: ArrayLike, values: int | Sequence[int]) -> Shaped[Array, "..."]:
    indexing.refuse_ref(primitive.name, "x", x)
    x = jnp.asarray(x)
    rank = max(x.ndim, 1)
    given = tuple(values) if isinstance(values, Sequence) else (values,) * rank
    if len(given) != rank or not all(isinstance(v, int | np.integer) and v > 0 for v in given):
        raise ValueError(
            f"{primitive.name}: `values` is {values!r}. "
            f"Pass a positive integer, or one for each of the {x.ndim} axes of `x`."
        )
    return primitive.bind(x, values=tuple(map(int, given)))


def multiple_of(x: ArrayLike, values: int | Sequence[int]) -> Shaped[Array, "..."]:
    """Return `x`, with the promise that each run of consecutive values in it starts at a
    multiple of `values`."""
    return _hint(multiple_of_p, x, values)


def max_contiguous(x: ArrayLike, values: int | Sequence[int]) -> Shaped[Array, "..."]:
    """Return `x`, with the promise that it is made of runs of `values` consecutive integers."""
    return _hint(max_contiguous_p, x, values)
