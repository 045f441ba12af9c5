"""A primitive that carries methods to register its own rules."""

import functools
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
from jaxtyping import Array, PyTree

from jaxext import _compat
from jaxext._compat import AbstractRef, Aval, Eqn, ad, batching, core, dispatch, mlir, pe
from jaxext.extend import _checks, _derivatives, _derived, _lowering, _refs
from jaxext.extend._checks import Arrays, Function, Rule, missing
from jaxext.extend._tangents import is_zero

F = TypeVar("F", bound=Function)


def _is_nothing(tangent: Array | None) -> bool:
    return is_zero(tangent) or jax.typeof(tangent).dtype == jax.dtypes.float0


class Primitive(core.Primitive):
    """A JAX primitive. Call it with `bind(*arrays, **params)`, where the parameters are hashable.

    From `implementation(*args, **params)`, a JAX function, it derives its abstract evaluation,
    lowering and batching. Derivatives are never derived. Each `def_` method that takes one rule
    returns it, and so serves as a decorator.

    ```python
    from jaxext.extend import Primitive

    cube_p = Primitive("cube", lambda x: x**3)
    cube_p.defjvp(lambda dx, x: 3 * x**2 * dx)
    jax.vmap(jax.grad(cube_p.bind))(jnp.arange(3.0))  # [0, 3, 12]
    ```
    """

    def __init__(
        self, name: str, implementation: Function | None = None, *, multiple_results: bool = False
    ) -> None:
        if not isinstance(name, str):
            raise TypeError(f"Primitive: `name` must be a string, but it is {name!r}.")
        super().__init__(name)
        self.multiple_results = multiple_results
        self._refs = _refs.RefUse(self, (), ())
        self._defined: set[str] = set()
        self.def_impl(functools.partial(dispatch.apply_primitive, self))

        derive = "Pass an implementation to `Primitive`, or call `{}`."
        fix = derive.format("def_abstract_eval")
        self.abstract_eval = missing(self, "abstract evaluation", fix)
        mlir.register_lowering(self, self._no_lowering)
        self.def_batching(missing(self, "batching", derive.format("def_batching")))
        ad.primitive_jvps[self] = self._no_jvp
        ad.fancy_transposes[self] = missing(
            self, "transpose", "Its JVP applies it to a tangent, so call `def_transpose`."
        )
        _compat.register_discharge(self, missing(self, "discharge", "Call `def_discharge`."))
        if implementation is not None:
            rule = Rule(self, "implementation", implementation)
            self.def_effectful_abstract_eval(_derived.abstract_eval(rule))
            self.def_lowering(_lowering.lower_fun(implementation))
            self.def_batching(_derived.batching(self, implementation))

    def bind(self, /, *args: object, **params: object) -> Array:
        """Apply the primitive. In `shard_map`, all arrays first come to vary on the same axes."""
        if jax.sharding.get_abstract_mesh().manual_axes:
            types = [jax.typeof(x) for x in args]
            axes = frozenset().union(*map(_compat.varying_axes, types))
            args = tuple(
                x if isinstance(aval, AbstractRef) else _compat.vary(x, axes)
                for x, aval in zip(args, types, strict=True)
            )
        return super().bind(*args, **params)

    def _no_lowering(
        self, ctx: _compat.LoweringContext, /, *args: Array, **params: object
    ) -> PyTree:
        platforms = ", ".join(ctx.platforms or ctx.module_context.platforms)
        fix = "Pass an implementation to `Primitive`, or call `def_lowering`."
        missing(self, f"{platforms} lowering", fix)()

    def _no_jvp(self, primals: Arrays, tangents: Arrays, /, **params: object) -> PyTree:
        if all(map(_is_nothing, tangents)):
            return _derivatives.zero_jvp(self, primals, tangents, **params)
        missing(self, "JVP", "Call `defjvp` or `def_jvp`, or `defjvp_zero` if it is constant.")()

    def def_abstract_eval(self, abstract_eval: F) -> F:
        """`rule(*avals, **params)` returns the output's type: an aval or a `ShapeDtypeStruct`."""
        self._defined.add("abstract evaluation")
        self._def_types(Rule(self, "abstract evaluation", abstract_eval))
        return abstract_eval

    def _def_types(self, types: Function) -> None:
        def rule(*avals: Aval, **params: object) -> Any:
            effects = self._refs.effects(avals)
            return types(*avals, **params), effects

        self.abstract_eval = _checks.abstract_eval(Rule(self, "abstract evaluation", rule))

    def def_effectful_abstract_eval(self, effectful_abstract_eval: F) -> F:
        """`rule(*avals, **params)` returns the output's type and a set of JAX's effects."""
        rule = Rule(self, "abstract evaluation", effectful_abstract_eval)
        self.abstract_eval = _checks.abstract_eval(rule)
        return effectful_abstract_eval

    def def_lowering(self, rule: F, platform: str | None = None) -> F:
        """`rule(ctx, *args, **params)` emits MLIR, for one platform or for all."""
        checked = _lowering.checked(Rule(self, "lowering", rule))
        mlir.register_lowering(self, checked, platform=platform)
        return rule

    def def_batching(self, rule: F, *, always: bool = False) -> F:
        """`rule(size, args, dims, **params)` returns the output and its batch dimension.

        It runs if an argument is batched. With `always` it runs even if none is, for a side effect
        that must happen once for each element.
        """
        checked = _checks.batching(Rule(self, "batching", rule), always)
        batching.fancy_primitive_batchers[self] = checked
        return rule

    def def_jvp(self, rule: F) -> F:
        """`rule(primals, tangents, **params)` returns the output and its tangent.

        A tangent may be a symbolic zero, and the rule may return `None` for one.
        """
        checked = _checks.jvp(Rule(self, "JVP", rule))

        def jvp(primals: Arrays, tangents: Sequence[Any], /, **params: object) -> PyTree:
            if all(map(_is_nothing, tangents)):
                return _derivatives.zero_jvp(self, primals, tangents, **params)
            for i in self._refs.writes:
                _refs.anchor(tangents[i], [t for t in tangents if isinstance(t, jax.Array)])
            return checked(_checks.as_arrays(primals), _checks.as_arrays(tangents), **params)

        self._defined.add("JVP")
        ad.primitive_jvps[self] = jvp
        return rule

    def _def_pure_jvp(self, rule: Function) -> None:
        """Register a JVP of a style that has no way to update the tangent of a ref."""

        @self.def_jvp
        def jvp(primals: Arrays, tangents: Arrays, /, **params: object) -> PyTree:
            if not all(_is_nothing(tangents[i]) for i in self._refs.writes):
                Rule(self, "JVP", rule).fail("must update the tangents of its refs. Use `def_jvp`")
            return rule(primals, tangents, **params)

    def defjvp(self, *rules: Function | None) -> None:
        """For each argument, `rule(tangent, *args, **params)` returns its term of the output's
        tangent. `None` stands for a term that is zero."""
        self._def_pure_jvp(_derivatives.sum_of_terms(self, rules, with_output=False))

    def defjvp2(self, *rules: Function | None) -> None:
        """As `defjvp`, with the output too: `rule(tangent, output, *args, **params)`."""
        self._def_pure_jvp(_derivatives.sum_of_terms(self, rules, with_output=True))

    def defjvp_zero(self) -> None:
        """The derivative is zero."""
        self._def_pure_jvp(functools.partial(_derivatives.zero_jvp, self))

    def deflinear(self, transpose: F) -> F:
        """The primitive is linear in its inexact arguments, taken together. `transpose` is as in
        `def_transpose`."""
        self.def_jvp(_derivatives.linear_jvp(self))
        return self.def_transpose(transpose)

    def defbilinear(self, left: Function, right: Function) -> None:
        """The primitive is linear in each of its two arguments. `left(cotangent, x, y, **params)`
        returns the cotangent of `x`, and `right` that of `y`."""
        rules = Rule(self, "left transpose", left), Rule(self, "right transpose", right)
        self._def_pure_jvp(_derivatives.bilinear_jvp(self))
        self.def_transpose(_derivatives.bilinear_transpose(*rules))

    def def_linearize(self, forward: Function, linear: Function) -> None:
        """`forward(*args, **params)` returns the output and a pytree of residuals, and
        `linear(residuals, *tangents, **params)` the output's tangent.

        The pair is the JVP too, unless the primitive has its own.
        """
        rule = _derivatives.linearization(
            Rule(self, "linearization (forward)", forward),
            Rule(self, "linearization (linear)", linear),
        )
        _compat.register_linearization(self, rule)
        if "JVP" not in self._defined:
            ad.primitive_jvps[self] = _derivatives.linearization_jvp(rule)

    def def_transpose(self, rule: F) -> F:
        """`rule(cotangent, *args, **params)` returns a cotangent or `None` for each argument.
        `is_linear` tells which arguments need one."""
        named = Rule(self, "transpose", rule)
        self.def_accumulating_transpose(_derivatives.accumulate(named, lambda: self._refs.writes))
        return rule

    def def_accumulating_transpose(self, rule: F) -> F:
        """`rule(cotangent, *args, **params)`, where each linear argument is an accumulator and the
        cotangent may be a symbolic zero. It may return a dict of logs for `with_logs`."""
        ad.fancy_transposes[self] = _checks.accumulating_transpose(Rule(self, "transpose", rule))
        return rule

    def def_discharge(self, rule: F, *, reads: Sequence[int] = (), writes: Sequence[int] = ()) -> F:
        """The primitive takes refs at the positions `reads` and `writes`, and `rule` is what it
        does: `rule(*args, **params)` gets arrays for the refs, and returns a list with the new
        value of each argument, or `None`, and the output.

        The effects, abstract evaluation, dead-code elimination and `jax.checkpoint` follow.
        """
        named = Rule(self, "discharge", rule)
        if not reads and not writes:
            named.fail("needs the positions of its refs, as in `def_discharge(rule, writes=[0])`")
        self._refs = use = _refs.RefUse(self, tuple(reads), tuple(writes))
        checked = _checks.discharge(named, use.reads, use.writes)
        _compat.register_discharge(self, _refs.without_constants(self.name, checked))
        if "abstract evaluation" not in self._defined:
            self._def_types(use.abstract_eval(named))
        self.is_effectful = lambda params: True  # pyright: ignore[reportAttributeAccessIssue]
        mlir.register_lowering(self, use.lowering(checked), cacheable=False)
        self.def_dce(use.dce)
        self.def_partial_eval(use.split)
        _compat.register_remat3(self, use.remat3)
        pe.custom_partial_eval_rules[self] = use.stage
        return rule

    def def_run_once(self) -> None:
        """For a side effect: the derivative is zero, and `jax.checkpoint` never repeats it."""
        self.defjvp_zero()
        self.def_partial_eval(_refs.split_once)
        _refs.save_output(self, linear=False)

    def def_partial_eval(self, rule: F) -> F:
        """`rule(saveable, unknown, staged, eqn)` splits an equation for `jax.checkpoint`."""
        named = Rule(self, "partial evaluation", rule)
        what = "both equations, the unknown and the staged outputs, and the residuals"
        pe.partial_eval_jaxpr_custom_rules[self] = lambda *args: tuple(
            named.items(named(*args), 5, what)
        )
        return rule

    def def_dce(self, rule: F) -> F:
        """`rule(used_outputs, live_inputs, eqn)` returns the used inputs and what is left."""
        named = Rule(self, "dead-code", rule)

        def dce(used: list[bool], live: list[bool], eqn: Eqn) -> Any:
            inputs, left = named.items(named(used, live, eqn), 2, "the used inputs and an equation")
            return named.items(inputs, len(eqn.invars), "a bool for each input"), left

        _compat.register_dce(self, dce)
        return rule

    def def_printing(self, rule: F) -> F:
        """`rule(eqn, context, settings)` returns the equation's text in a printed jaxpr."""
        core.pp_eqn_rules[self] = Rule(self, "printing", rule)
        return rule
