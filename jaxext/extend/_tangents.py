"""What derivative rules need to handle symbolic zeros, linear arguments and accumulators."""

from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array, PyTree

from jaxext._compat import ad, ad_util


def is_zero(tangent: object) -> bool:
    """Whether a tangent or cotangent is a symbolic zero, which has an `aval` but no values."""
    return type(tangent) is ad_util.Zero


def zero_tangent(primal: Array) -> Any:
    """The symbolic zero that stands for the tangent of `primal`."""
    return ad_util.Zero(jax.typeof(primal).to_tangent_aval())


def instantiate_zeros(tangent: Array | None) -> Array:
    """An array of zeros for a symbolic zero, and any other tangent as it is."""
    return ad.instantiate_zeros(tangent)


def is_linear(x: object) -> bool:
    """Whether an argument of a transpose rule is linear. If so it has an `aval` but no values."""
    return isinstance(x, ad.GradAccum | ad.UndefinedPrimal)


def wants(x: object) -> bool:
    """Whether an argument of an accumulating transpose is linear, and its cotangent is wanted."""
    return isinstance(x, ad.GradAccum) and not isinstance(x, ad.NullAccum)


def cotangent_ref(accumulator: object) -> Any:
    """The ref behind a `RefAccum`, for a transpose rule to update in place."""
    if not isinstance(accumulator, ad.RefAccum):
        raise TypeError(
            "The backward pass needs a cotangent ref for a ref that is written, but it has a "
            f"{type(accumulator).__name__}. Pass one, as in "
            "`jax.vjp(f, ref)[1].with_refs(jax.new_ref(zeros))`."
        )
    return accumulator.inst().ref


def with_logs(pullback: Any) -> Callable[..., tuple[PyTree, dict[str, PyTree]]]:
    """`pullback.with_logs`, for the function that `jax.vjp` returns. A call to it gives the
    cotangents and a dict of all that the transpose rules returned."""
    if hasattr(pullback, "with_logs"):
        return pullback.with_logs
    if not hasattr(pullback, "with_refs"):
        raise TypeError(
            f"with_logs: `pullback` is a {type(pullback).__name__}. Pass `jax.vjp(f, *args)[1]`."
        )
    raise NotImplementedError(
        f"with_logs: jax {jax.__version__} has no backward-pass logs. "
        "Upgrade to jax 0.12.1, or call `jx.debug_print` in the transpose rule."
    )
