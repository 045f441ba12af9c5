"""`scan`, `fold` and `map` over a named axis."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ..axes._axis import AxisSelector
from ..axes._trees import argument_names, is_named_or_shaped, slice_arguments, take_arrays
from ._policy import Remat, as_policy


def scan(
    f: Callable[..., Any],
    axis: AxisSelector,
    *,
    remat: Remat = False,
    reverse: bool = False,
    unroll: int = 1,
    is_scanned: Any = is_named_or_shaped,
) -> Callable[..., Any]:
    """Scan `f(carry, *args, **kwargs) -> (carry, output)` over `axis`."""
    policy = as_policy(remat)

    def scanned(init: Any, /, *args: Any, **kwargs: Any) -> Any:
        sliced = slice_arguments(
            axis, args, kwargs, is_scanned, lambda: argument_names(f, len(args), 1)
        )
        skeletons = []

        def step(carry: Any, x: Any) -> Any:
            args, kwargs = sliced.skeleton.fill(x)
            carry, y = f(carry, *args, **kwargs)
            y, skeleton = take_arrays(y)
            skeletons.append(skeleton)
            return carry, y

        xs = [jnp.moveaxis(x, dim, 0) for x, dim in zip(sliced.arrays, sliced.dims)]
        body = step if policy.disable else jax.checkpoint(step, prevent_cse=False)
        carry, ys = jax.lax.scan(body, init, xs, sliced.axis.size, reverse, unroll)
        return carry, skeletons[-1].behind(sliced.axis.name).fill(ys)

    return scanned


def fold(f: Callable[..., Any], axis: AxisSelector, **options: Any) -> Callable[..., Any]:
    """Like `scan`, where `f` returns only the carry."""
    scanned = scan(lambda *args, **kwargs: (f(*args, **kwargs), None), axis, **options)
    return lambda init, /, *args, **kwargs: scanned(init, *args, **kwargs)[0]
