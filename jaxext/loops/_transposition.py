"""A transpose for `lax.while_loop`, which is on only in a context.

JAX's forward mode leaves one loop that carries both the state and its tangent, and has no way to
transpose that. This runs the loop's known part again, and reverses it with `_online`.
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
from jaxext._compat import ad, ad_util, pe
from jaxext.loops._jaxprs import Jaxpr, Mask, as_rerun, call, either, pick, prune, spread
from jaxext.loops._online import Arrays, Chunking, Online, sums_over_devices

_inside = jax.make_user_context(False)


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
    online = Online(holds, step, Chunking.default(nbytes), sums_over_devices(pullback))

    def pull(carries: Arrays, seeds: Arrays) -> tuple[Arrays, Arrays]:
        found = _compat.transpose(pullback, call(known, *consts, *carries)[n:], seeds)
        return found[: sum(shared)], found[sum(shared) :]

    zeros = [ad_util.zeros_like_aval(aval.to_ct_aval()) for aval in pick(body.in_avals, shared)]
    seeds = [jnp.asarray(ad.instantiate_zeros(ct)) for ct in pick(cts, moving)]
    totals, firsts = online.reverse(online.start(inits), pull, zeros, seeds)
    found = [*[None] * n_cond, *spread(totals, shared), *spread(firsts, moving)]
    return spread(pick(found, linear), linear)


@functools.cache
def _register() -> None:
    """JAX's own rule only raises an error, and still does outside the context."""
    refuse = ad.primitive_transposes[lax.while_p]

    def rule(cts: Sequence[Any], *args: Any, **params: Any) -> list[Any]:
        jaxprs = params["cond_jaxpr"], params["body_jaxpr"]
        has_refs = any(isinstance(aval, _compat.AbstractRef) for x in jaxprs for aval in x.in_avals)
        if not _inside.value or has_refs:
            return refuse(cts, *args, **params)
        with _compat.lenient_promotion():
            return _transpose(cts, args, *jaxprs, params["cond_nconsts"], params["body_nconsts"])

    ad.primitive_transposes[lax.while_p] = rule


def reversible() -> contextlib.AbstractContextManager[object]:
    """A context in which `lax.while_loop` has a transpose. JAX's caches keep its traces apart."""
    _register()
    return _inside(True)
