"""Differences between JAX versions in how rules are registered."""

from collections.abc import Callable
from typing import Any

from jaxext._compat import ad, core, dispatch


def register_linearization(primitive: core.Primitive, rule: Callable[..., Any]) -> None:
    """Register `rule(*primals, **params)`, which returns the output, which of its tangents may be
    nonzero, the residuals, and `linear(residuals, *tangents)`."""
    structured = "structured_residuals" in ad.LinearizeTrace.__annotations__

    def linearize(is_vjp: bool, nonzeros: Any, *primals: Any, **params: Any) -> Any:
        out, moving, residuals, linear = rule(*primals, **params)
        if not structured:
            return out, moving, residuals, linear
        return out, moving, residuals, None, lambda saved, _, *tangents: linear(saved, *tangents)

    ad.primitive_linearizations[primitive] = linearize


def register_remat3(primitive: core.Primitive, rule: Callable[..., Any]) -> None:
    """Register `rule(*args, **params)` for `jax_remat3`. It returns the output, what to save, and
    `again(saved, *args)`, which stands for the primitive when the backward pass recomputes."""

    def remat(context: Any, /, *args: Any, **params: Any) -> Any:
        out, saved, again = rule(*args, **params)
        if isinstance(context, core.Trace):
            return out, saved, again
        return out, lambda *args: again(saved, *args)

    vars(dispatch)["pjit"].remat.rules[primitive] = remat
