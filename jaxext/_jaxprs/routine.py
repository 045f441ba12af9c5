"""A primitive for a function that brings its own reverse mode and keeps every other transformation.

`jax.custom_vjp` would give up forward mode. A `Routine` has instead three faces:

- `run`, which is what executes;
- `smooth`, the same function in a form that forward mode can go through;
- `pull`, its vector-Jacobian product, which may itself be transformed.

Its JVP is another routine, linear in the tangents, that runs the JVP of `smooth` and transposes to
`pull`. That routine has a `pull` too, so derivatives of any order and in any mix of modes work.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core as jex
from jaxtyping import Array

from jaxext import _compat
from jaxext._compat import AxisData, Eqn, Jaxpr, ad, ad_util, batching, core, mlir, pe
from jaxext._jaxprs.masks import Mask, compact, pick, present, spread
from jaxext._jaxprs.tracing import call, call_type, is_inexact, lift_constants, prune, trace, types

#: None stands for zero.
Tangents = Cotangents = Sequence[Array | None]
#: Outputs, and the tangents or cotangents that were found with them.
Duals = tuple[Sequence[Array | None], Tangents]
#: The dimension along which `vmap` maps each value, if it does.
Dims = Sequence[int | None]
Batched = tuple[Sequence[Array], Dims]
# `pull(args, wrt, cotangents)` gives a cotangent for each argument. None stands for zero.
Pull = Callable[[Sequence[Any], Mask, Sequence[Any]], Sequence[Any]]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Routine:
    """`smooth` may return fewer outputs than `run`. The rest have no derivative.

    Such outputs serve as caches. A routine that takes one must not use it in `smooth` or give it a
    cotangent, but must derive all that it stands for from the other arguments.
    """

    name: str
    run: Callable[..., Sequence[Any]]
    smooth: Callable[..., Sequence[Array]]
    pull: Pull

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *args: Array) -> list[Array]:
        return self.bind(trace(self.run, types(args)), args)

    def bind(self, jaxpr: Jaxpr, args: Sequence[object]) -> list[Array]:
        """Apply the routine, whose `run` has been traced to `jaxpr`."""
        if not any(isinstance(const, core.Tracer) for const in jaxpr.consts):
            return routine_p.bind(*args, jaxpr=jaxpr, routine=self)
        # A custom derivative rule has closed over a traced value, which must be an operand.
        lifted, consts = lift_constants(jaxpr)
        n = len(consts)
        routine = Routine(
            self.name,
            functools.partial(call, lifted),
            lambda *args: self.smooth(*args[n:]),
            lambda args, wrt, cts: [*[None] * n, *self.pull(args[n:], wrt[n:], cts)],
        )
        return routine_p.bind(*consts, *args, jaxpr=lifted, routine=routine)

    def known_outputs(self, jaxpr: Jaxpr, known: Sequence[Array | None]) -> list[Array | None]:
        """Outputs that follow from the `known` arguments alone. None stands for unknown."""
        return [None] * len(jaxpr.out_avals)

    def again(self, jaxpr: Jaxpr, args: Sequence[Array]) -> list[Array] | None:
        """A rerun with this routine's derivatives, unless those of its jaxpr will do."""
        return None

    def pruned(self, jaxpr: Jaxpr, used: Mask) -> "tuple[Jaxpr, Routine] | None":
        """The routine for some of its outputs, with the same arguments, if it can leave any out."""
        return None

    def jvp(self, jaxpr: Jaxpr, primals: Sequence[Array], tangents: Tangents) -> Duals:
        outputs = routine_p.bind(*primals, jaxpr=jaxpr, routine=self)
        return outputs, push(self.name, self.smooth, self.pull, primals, tangents)

    def batch(self, jaxpr: Jaxpr, axis: AxisData, args: Sequence[Array], dims: Dims) -> Batched:
        wanted = [batching.zero_if_mapped] * len(jaxpr.out_avals)
        batched, mapped = batching.batch_jaxpr_axes(jaxpr, axis, tuple(dims), wanted)
        out_dims = [0 if is_mapped else None for is_mapped in mapped]
        name = object() if axis.name is core.no_axis_name else axis.name
        vmap = functools.partial(
            jax.vmap, axis_name=name, axis_size=axis.size, spmd_axis_name=axis.spmd_name
        )

        def smooth(*args: Array) -> list[Array]:
            padded = vmap(lambda *xs: _pad(self.smooth(*xs), len(out_dims)), tuple(dims), out_dims)
            return compact(padded(*args))

        def once(ct: Array) -> Array:
            """The cotangent of an output that the elements share must be counted once."""
            return jnp.where(jax.lax.axis_index(name) == 0, ct, jnp.zeros_like(ct))

        def pull(args: Sequence[Array], wrt: Mask, cotangents: Sequence[Array]) -> list[Array]:
            def one(args: list[Array], cotangents: list[Array]) -> list[Array]:
                pairs = zip(cotangents, mapped, strict=False)
                own = [ct if ct is None or m else once(ct) for ct, m in pairs]
                return list(self.pull(args, wrt, own))

            in_dims = list(dims), out_dims[: len(cotangents)]
            results = vmap(one, in_dims, [dim or 0 for dim in dims])(list(args), list(cotangents))
            pairs = zip(results, dims, strict=True)
            return [ct.sum(0) if ct is not None and dim is None else ct for ct, dim in pairs]

        routine = Routine(self.name, functools.partial(call, batched), smooth, pull)
        return routine_p.bind(*args, jaxpr=batched, routine=routine), out_dims


def _pad(values: Sequence[Any], length: int) -> list[Array | None]:
    return [*values, *[None] * (length - len(values))]


def split_duals(results: Sequence[Array], varies: Mask) -> Duals:
    """The results of a JVP's jaxpr as a JVP rule returns them, with symbolic zeros."""
    outputs = results[: len(varies)]
    zeros = [ad_util.Zero(jax.typeof(x).to_tangent_aval()) for x in outputs]
    return outputs, spread(results[len(varies) :], varies, zeros)


def vjp(function: Callable, args: Sequence[Any], wrt: Mask, cotangents: Cotangents) -> Duals:
    """The outputs of `function` and the cotangents of the arguments `wrt`. None stands for zero."""
    seeds: list[Array | None] = []

    def chosen(*varied: Array) -> tuple[list[Array | None], list[Array | None]]:
        outputs = list(function(*spread(varied, wrt, args)))
        live = [a is not None and b is not None for a, b in zip(outputs, cotangents, strict=False)]
        seeds.extend(pick(cotangents, live))
        return pick(outputs, live), outputs

    if not any(wrt):
        return list(function(*args)), [None] * len(args)
    _, pullback, outputs = jax.vjp(chosen, *pick(args, wrt), has_aux=True)
    return outputs, spread(pullback(seeds), wrt)


def push(
    name: str, smooth: Callable, pull: Pull, primals: Sequence[Array], tangents: Tangents
) -> Tangents:
    """The JVP of `smooth`, as a routine that transposes to `pull`. None stands for zero."""
    count, perturbed = len(primals), present(tangents)
    jaxpr, varies = ad.jvp_jaxpr(trace(smooth, types(primals)), perturbed, False)
    if not any(varies):
        return [None] * len(varies)
    jaxpr, _ = prune(jaxpr, [False] * len(varies) + [True] * sum(varies), keep_inputs=True)

    def pull_tangent(args: Sequence[Array], wrt: Mask, cotangents: Cotangents) -> Cotangents:
        # <c, J(p) v> = <J(p)^T c, v>, so both gradients come from `pull`.
        def transposed(*primals: Array) -> Cotangents:
            return pick(pull(primals, perturbed, spread(cotangents, varies)), perturbed)

        of_tangents, of_primals = vjp(transposed, args[:count], wrt[:count], args[count:])
        return [*of_primals, *of_tangents]

    run = functools.partial(call, jaxpr)
    routine = Routine(f"jvp({name})", run, run, pull_tangent)
    return spread(routine.bind(jaxpr, [*primals, *compact(tangents)]), varies)


def pull_of(function: Callable) -> Pull:
    """Reverse mode by JAX's own rules."""
    return lambda args, wrt, cotangents: vjp(function, args, wrt, cotangents)[1]


def raiser(error: Exception) -> Pull:
    def pull(*_: object) -> Cotangents:
        raise error

    return pull


def refuse_reverse_mode(values: Sequence[Array], error: Exception) -> list[Array]:
    """`values`, unchanged. Reverse mode through them raises `error`."""
    return Routine("no_reverse_mode", lambda *xs: xs, lambda *xs: xs, raiser(error))(*values)


routine_p = jex.Primitive("checkpointed_loop")
routine_p.multiple_results = True


def _impl(*args: Array, jaxpr: Jaxpr, routine: Routine) -> list[Array]:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(call, jaxpr))(*args)


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Array], *, jaxpr: Jaxpr, routine: Routine
) -> tuple[Any, Any]:
    given = [
        None if isinstance(t, ad_util.Zero) or jax.typeof(t).dtype == jax.dtypes.float0 else t
        for t in tangents
    ]
    outputs, results = routine.jvp(jaxpr, primals, given)
    return split_duals(compact([*outputs, *results]), present(_pad(results, len(outputs))))


def _partial_eval(partial: Any, *tracers: Any, jaxpr: Jaxpr, routine: Routine) -> list[Any]:
    known = routine.known_outputs(jaxpr, [tracer.pval.get_known() for tracer in tracers])
    params = {"jaxpr": jaxpr, "routine": routine}
    results = partial.default_process_primitive(routine_p, tracers, params)
    return spread(compact(known), present(known), results)


def _transpose(
    cotangents: Sequence[Array], *args: Array, jaxpr: Jaxpr, routine: Routine
) -> list[Any]:
    # A linear function's transpose is its vector-Jacobian product at any point, such as zero.
    linear = [ad.is_undefined_primal(arg) for arg in args]
    wrt = [m and is_inexact(arg.aval) for arg, m in zip(args, linear, strict=True)]
    given = [None if isinstance(ct, ad_util.Zero) else ct for ct in cotangents]
    if not any(present(given)):
        return [None] * len(args)
    point = [
        ad_util.zeros_like_aval(arg.aval) if m else arg for arg, m in zip(args, linear, strict=True)
    ]
    return spread(pick(routine.pull(point, wrt, given), wrt), wrt)


def _batch(
    axis: AxisData, args: Sequence[Array], dims: Dims, *, jaxpr: Jaxpr, routine: Routine
) -> Batched:
    names = {e.name for e in jaxpr.effects if isinstance(e, core.NamedAxisEffect)}
    if not any(present(dims)) and axis.name not in names:
        return routine_p.bind(*args, jaxpr=jaxpr, routine=routine), [None] * len(jaxpr.out_avals)
    return routine.batch(jaxpr, axis, args, dims)


def _dce(used: list[bool], live: list[bool], eqn: Eqn) -> tuple[list[bool], Eqn | None]:
    if not any(used) and not _compat.has_effects(eqn):
        return [False] * len(eqn.invars), None
    if not all(used) and (found := eqn.params["routine"].pruned(eqn.params["jaxpr"], used)):
        params = {"jaxpr": found[0], "routine": found[1]}
        eqn = eqn.replace(outvars=pick(eqn.outvars, used), params=params)
    return [True] * len(eqn.invars), eqn


_compat.register_dce(routine_p, _dce)
_compat.register_checks(routine_p, lambda *args, jaxpr, routine: routine.again(jaxpr, args))
_compat.register_expansion(routine_p, lambda *, jaxpr, routine: jaxpr)
routine_p.def_impl(_impl)
routine_p.def_effectful_abstract_eval(call_type)
ad.primitive_jvps[routine_p] = _jvp
pe.custom_partial_eval_rules[routine_p] = _partial_eval
ad.primitive_transposes[routine_p] = _transpose
batching.fancy_primitive_batchers[routine_p] = _batch
mlir.register_lowering(routine_p, mlir.lower_fun(lambda *args, jaxpr, **_: call(jaxpr, *args)))
