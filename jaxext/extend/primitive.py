"""A primitive that carries methods to register its own rules."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from jaxext import _compat
from jaxext._compat import ad, batching, core, dispatch, mlir, pe

Rule = TypeVar("Rule", bound=Callable[..., Any])


class Primitive(core.Primitive):
    """A JAX primitive. Each `def_` method registers a rule and returns it."""

    def __init__(self, name: str, *, multiple_results: bool = False) -> None:
        super().__init__(name)
        self.multiple_results = multiple_results
        self.def_impl(functools.partial(dispatch.apply_primitive, self))

    def def_effectful_abstract_eval(self, effectful_abstract_eval: Rule) -> Rule:
        """`rule(*avals, **params)` returns the output types and a set of effects."""
        return super().def_effectful_abstract_eval(effectful_abstract_eval)

    def def_jvp(self, rule: Rule) -> Rule:
        """`rule(primals, tangents, **params)`, where a tangent may be a symbolic zero."""
        ad.primitive_jvps[self] = rule
        return rule

    def def_accumulating_transpose(self, rule: Rule) -> Rule:
        """`rule(cotangent, *args, **params)`, where each linear argument is an accumulator."""
        ad.fancy_transposes[self] = rule
        return rule

    def def_batching(self, rule: Rule) -> Rule:
        """`rule(size, args, dims, **params)` returns the outputs and their batch dimensions."""

        def batch(axis: Any, args: Any, dims: Any, **params: Any) -> Any:
            if any(dim is not None for dim in dims):
                return rule(axis.size, args, dims, **params)
            out = self.bind(*args, **params)
            return out, [None] * len(out) if self.multiple_results else None

        batching.fancy_primitive_batchers[self] = batch
        return rule

    def def_lowering(self, rule: Rule, platform: str | None = None) -> Rule:
        """`rule(ctx, *args, **params)` emits MLIR, for one platform or for all."""
        mlir.register_lowering(self, rule, platform=platform)
        return rule

    def def_discharge(self, rule: Rule) -> Rule:
        """`rule(*args, **params)` gets arrays for refs. It returns their new values, with `None`
        for each argument that it leaves alone, and the output."""
        _compat.register_discharge(self, rule)
        return rule

    def def_partial_eval(self, rule: Rule) -> Rule:
        """`rule(saveable, unknown, staged, eqn)` splits an equation for `jax.checkpoint`."""
        pe.partial_eval_jaxpr_custom_rules[self] = rule
        return rule

    def def_dce(self, rule: Rule) -> Rule:
        """`rule(used_outputs, live_inputs, eqn)` returns the used inputs and what is left."""
        _compat.register_dce(self, rule)
        return rule

    def def_printing(self, rule: Rule) -> Rule:
        """`rule(eqn, context, settings)` returns the equation's text in a printed jaxpr."""
        core.pp_eqn_rules[self] = rule
        return rule
