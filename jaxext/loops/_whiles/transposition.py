"""Reverse mode for `lax.while_loop`, which is on only in a context.

JAX's forward mode leaves one loop that carries both the state and its tangent, and has no way to
transpose that. This runs the loop's known part again, and reverses it with `_online`. In the same
context, a step that an element does not take is masked, and no effect runs in both halves.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxext import _compat
from jaxext._compat import AxisData, Jaxpr, Params, ad, ad_util, pe
from jaxext._jaxprs.effects import as_rerun, has_outward_effects, obstacle_to_rerun
from jaxext._jaxprs.masks import Mask, compact, either, fixed_point, omit, pick, spread
from jaxext._jaxprs.routine import Batched, Dims, Duals, split_duals
from jaxext._jaxprs.tracing import body_of, call, prune, trace, trace_with, types
from jaxext.loops._whiles import masking
from jaxext.loops._whiles.online import Arrays, Chunking, Online

_inside = jax.make_user_context(False)


def cannot_rerun_while(obstacle: str) -> Exception:
    return NotImplementedError(
        f"This `while_loop` {obstacle}, so its steps cannot be run again for the gradient. "
        "Pass that state through the carry."
    )


def obstacle_in(params: Params) -> str | None:
    """Why the steps of a `while` cannot be run again, if they cannot."""
    return obstacle_to_rerun(params["cond_jaxpr"]) or obstacle_to_rerun(params["body_jaxpr"])


def _needed(step: Jaxpr, wanted: Mask) -> tuple[Jaxpr, Mask]:
    """The part of a linear step that the wanted carries depend on, and the carries that it gives.

    The rest has cotangents of zero, which an infinite derivative would turn into NaN.
    """
    first = len(step.in_avals) - len(wanted)
    wanted = fixed_point(lambda wanted: prune(step, wanted)[1][first:], wanted)
    return prune(step, wanted, keep_inputs=True)[0], wanted


@_compat.lenient_promotion()
def _transpose(refuse: Callable, cts: Sequence[Array], *args: Array, **params: Any) -> list[Any]:
    """JAX's own rule only raises an error."""
    if obstacle := obstacle_in(params):
        raise cannot_rerun_while(obstacle)
    cond, n_cond = params["cond_jaxpr"], params["cond_nconsts"]
    body, n_body = params["body_jaxpr"], params["body_nconsts"]
    linear = list(map(ad.is_undefined_primal, args))
    tests, consts, inits = args[:n_cond], args[n_cond:][:n_body], args[n_cond + n_body :]
    shared, moving = linear[n_cond:][:n_body], linear[n_cond + n_body :]
    while True:
        known, pullback, found, _ = pe.partial_eval_jaxpr_nounits(body, shared + moving, moving)
        if found == moving:
            break
        moving = either(moving, found)
    test, _, (is_linear,), _ = pe.partial_eval_jaxpr_nounits(cond, linear[:n_cond] + moving, False)
    if is_linear:
        raise TypeError(
            "The test of a `while_loop` reads its linear inputs, so it has no transpose."
        )
    tests = omit(tests, linear[:n_cond])
    consts, inits = omit(consts, shared), omit(inits, moving)
    known, n = as_rerun(known), len(inits)
    advance = prune(known, [k < n for k in range(len(known.out_avals))], keep_inputs=True)[0]
    holds = functools.partial(call, as_rerun(test), *tests)
    step = functools.partial(call, advance, *consts)
    nbytes = sum(_compat.nbytes(jax.typeof(x)) for x in inits)
    pullback, live = _needed(pullback, [not isinstance(x, ad_util.Zero) for x in pick(cts, moving)])
    online = Online(holds, step, Chunking.default(nbytes), masking.sums_over_devices(pullback))

    def pull(carries: Arrays, seeds: Arrays) -> tuple[list[Array | None], Arrays]:
        found = _compat.transpose(pullback, call(known, *consts, *carries)[n:], seeds)
        terms = [None if isinstance(ct, ad_util.Zero) else ct for ct in found[: sum(shared)]]
        return terms, list(map(ad.instantiate_zeros, pick(found[sum(shared) :], live)))

    zeros = [ad_util.zeros_like_aval(aval.to_ct_aval()) for aval in pick(body.in_avals, shared)]
    seeds = [jnp.asarray(ad.instantiate_zeros(ct)) for ct in pick(pick(cts, moving), live)]
    totals, firsts = online.reverse(online.start(inits), pull, zeros, seeds)
    found = [*[None] * n_cond, *spread(totals, shared), *spread(spread(firsts, live), moving)]
    return spread(pick(found, linear), linear)


def _partial_eval(
    jax_rule: Callable, partial: pe.JaxprTrace, *tracers: pe.JaxprTracer, **params: Any
) -> Sequence[Any]:
    """JAX runs the known part of a loop, and keeps all of it for later, with that part's effects.

    This keeps it without them.
    """
    unknown = [not x.is_known() for x in tracers]
    if any(unknown) and any(has_outward_effects(params[k]) for k in ("cond_jaxpr", "body_jaxpr")):
        whole = trace(functools.partial(lax.while_p.bind, **params), [x.aval for x in tracers])
        with _inside(False):
            first, _, later, _ = pe.partial_eval_jaxpr_nounits(whole, unknown, False)
        if has_outward_effects(first):
            known = call(first, *compact(x.pval.get_known() for x in tracers))
            (eqn,) = body_of(as_rerun(whole, unknown)).eqns
            staged: Any = partial.default_process_primitive(lax.while_p, tracers, eqn.params)
            return spread(known, [not x for x in later], staged)
    return jax_rule(partial, *tracers, **params)


def _batch(
    jax_rule: Callable, axis: AxisData, args: Sequence[Array], dims: Dims, **params: Any
) -> Batched:
    """After JAX's rule nothing tells what the body does for one element, so keep a guarded copy."""
    if not masking.gains_a_batch(axis, dims, params):
        return jax_rule(axis, args, dims, **params)
    plain, out_dims = trace_with(lambda *xs: jax_rule(axis, xs, dims, **params), types(args))

    def one(*args: Array) -> list[Array]:
        return call(masking.masked_while(params), *args)

    guarded = masking.vmap_along(axis, one, dims, out_dims)
    return masking.Guarded.of(plain, guarded, False).bind(plain, args), out_dims


def _jvp(
    jax_rule: Callable, primals: Sequence[Array], tangents: Sequence[Array], **params: Any
) -> Duals:
    if not masking.diverges_over_devices(params):
        return jax_rule(primals, tangents, **params)
    moving = [not isinstance(t, ad_util.Zero) for t in tangents]
    derived, varies = ad.jvp_jaxpr(masking.masked_while(params), moving, False)
    return split_duals(call(derived, *primals, *pick(tangents, moving)), varies)


@functools.cache
def _register() -> None:
    rules = {"batch": _batch, "jvp": _jvp, "partial_eval": _partial_eval, "transpose": _transpose}
    _compat.override_rules(lax.while_p, lambda: _inside.value, **rules)


def reversible() -> contextlib.AbstractContextManager[object]:
    """A context in which `lax.while_loop` has a transpose. JAX's caches keep its traces apart."""
    _register()
    return _inside(True)
