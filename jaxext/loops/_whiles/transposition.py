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
from jaxext._compat import Jaxpr, Params, ad, ad_util, batching, pe
from jaxext._jaxprs.effects import as_rerun, has_outward_effects, obstacle_to_rerun
from jaxext._jaxprs.masks import Mask, compact, either, pick, spread
from jaxext._jaxprs.tracing import body_of, call, prune, trace, types
from jaxext.loops._whiles.masking import (
    Guarded,
    diverges_over_devices,
    gains_a_batch,
    masked_while,
    sums_over_devices,
    vmap_along,
)
from jaxext.loops._whiles.online import Arrays, Chunking, Online

_inside = jax.make_user_context(False)


def cannot_rerun_while(obstacle: str) -> Exception:
    return NotImplementedError(
        f"This `while_loop` {obstacle}, so its steps cannot be run again for the gradient. "
        "Pass that state through the carry."
    )


def _needed(step: Jaxpr, wanted: Mask) -> tuple[Jaxpr, Mask]:
    """The part of a linear step that the wanted carries depend on, and the carries that it gives.

    The rest has cotangents of zero, which an infinite derivative would turn into NaN.
    """
    while True:
        used = prune(step, wanted)[1]
        more = either(wanted, used[len(used) - len(wanted) :])
        if more == list(wanted):
            return prune(step, wanted, keep_inputs=True)[0], wanted
        wanted = more


def _transpose(
    cts: Sequence[Array], args: Sequence[Array], cond: Jaxpr, body: Jaxpr, n_cond: int, n_body: int
) -> list[Any]:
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
    fixed: Callable[[Sequence[Any], Mask], list[Any]] = lambda xs, mask: pick(
        xs, [not m for m in mask]
    )
    tests, consts, inits = (
        fixed(tests, linear[:n_cond]),
        fixed(consts, shared),
        fixed(inits, moving),
    )
    known, n = as_rerun(known), len(inits)
    saving = [k >= n for k in range(len(known.out_avals))]
    advance = prune(known, [not x for x in saving], keep_inputs=True)[0]
    holds = lambda carries: call(as_rerun(test), *tests, *carries)[0]

    nbytes = sum(_compat.nbytes(jax.typeof(x)) for x in inits)
    step = lambda carries: call(advance, *consts, *carries)
    pullback, live = _needed(pullback, [not isinstance(x, ad_util.Zero) for x in pick(cts, moving)])
    online = Online(holds, step, Chunking.default(nbytes), sums_over_devices(pullback))

    def pull(carries: Arrays, seeds: Arrays) -> tuple[list[Array | None], Arrays]:
        found = _compat.transpose(pullback, call(known, *consts, *carries)[n:], seeds)
        terms = [None if isinstance(ct, ad_util.Zero) else ct for ct in found[: sum(shared)]]
        return terms, list(map(ad.instantiate_zeros, pick(found[sum(shared) :], live)))

    zeros = [ad_util.zeros_like_aval(aval.to_ct_aval()) for aval in pick(body.in_avals, shared)]
    seeds = [jnp.asarray(ad.instantiate_zeros(ct)) for ct in pick(pick(cts, moving), live)]
    totals, firsts = online.reverse(online.start(inits), pull, zeros, seeds)
    found = [*[None] * n_cond, *spread(totals, shared), *spread(spread(firsts, live), moving)]
    return spread(pick(found, linear), linear)


def _split_once(
    partial: pe.JaxprTrace, tracers: Sequence[pe.JaxprTracer], params: Params
) -> list[Any] | None:
    """JAX runs the known part of a loop, and keeps all of it for later, with that part's effects.

    This keeps it without them. It returns None if the known part has none.
    """
    unknown = [not x.is_known() for x in tracers]
    whole = trace(functools.partial(lax.while_p.bind, **params), [x.aval for x in tracers])
    with _inside(False):
        first, _, later, _ = pe.partial_eval_jaxpr_nounits(whole, unknown, False)
    if not any(unknown) or not has_outward_effects(first):
        return None
    known = call(first, *compact(x.pval.get_known() for x in tracers))
    (eqn,) = body_of(as_rerun(whole, unknown)).eqns
    staged: Any = partial.default_process_primitive(lax.while_p, tracers, eqn.params)
    return spread(known, [not x for x in later], staged)


@functools.cache
def _register() -> None:
    """Outside the context JAX's own rules apply, and its transpose only raises an error."""
    refuse = ad.primitive_transposes[lax.while_p]
    plain_split = pe.custom_partial_eval_rules[lax.while_p]
    plain_jvp = ad.primitive_jvps[lax.while_p]
    plain_batch = batching.fancy_primitive_batchers[lax.while_p]

    def batch(
        axis: batching.AxisData, args: Sequence[Array], dims: Sequence[int | None], **params: Any
    ) -> object:
        if not (_inside.value and gains_a_batch(axis, dims, params)):
            return plain_batch(axis, args, dims, **params)
        # After JAX's rule, nothing tells what the body does for one element.
        out_dims = []

        def run(*args: Array) -> Sequence[Array]:
            found, out_dims[:] = plain_batch(axis, args, dims, **params)
            return found

        plain = trace(run, types(args))
        guarded = vmap_along(axis, lambda *xs: call(masked_while(params), *xs), dims, out_dims)
        return Guarded.of(plain, guarded, False).bind(plain, args), out_dims

    def jvp(primals: Sequence[Array], tangents: Sequence[Array], **params: Any) -> object:
        if not (_inside.value and diverges_over_devices(params)):
            return plain_jvp(primals, tangents, **params)
        moving = [not isinstance(t, ad_util.Zero) for t in tangents]
        derived, varies = ad.jvp_jaxpr(masked_while(params), moving, False)
        found, count = call(derived, *primals, *pick(tangents, moving)), len(varies)
        zeros = [ad_util.Zero(aval.to_tangent_aval()) for aval in derived.out_avals[:count]]
        return found[:count], spread(found[count:], varies, zeros)

    def split(partial: pe.JaxprTrace, *tracers: pe.JaxprTracer, **params: Any) -> Sequence[Any]:
        is_plain = not _inside.value or not any(
            has_outward_effects(params[key]) for key in ("cond_jaxpr", "body_jaxpr")
        )
        found = None if is_plain else _split_once(partial, tracers, params)
        return plain_split(partial, *tracers, **params) if found is None else found

    def rule(cts: Sequence[Any], *args: Any, **params: Any) -> list[Any]:
        if not _inside.value:
            return refuse(cts, *args, **params)
        for key in ("cond_jaxpr", "body_jaxpr"):
            if obstacle := obstacle_to_rerun(params[key]):
                raise cannot_rerun_while(obstacle)
        jaxprs = params["cond_jaxpr"], params["body_jaxpr"]
        with _compat.lenient_promotion():
            return _transpose(cts, args, *jaxprs, params["cond_nconsts"], params["body_nconsts"])

    ad.primitive_jvps[lax.while_p] = jvp
    pe.custom_partial_eval_rules[lax.while_p] = split
    ad.primitive_transposes[lax.while_p] = rule
    batching.fancy_primitive_batchers[lax.while_p] = batch


def reversible() -> contextlib.AbstractContextManager[object]:
    """A context in which `lax.while_loop` has a transpose. JAX's caches keep its traces apart."""
    _register()
    return _inside(True)
