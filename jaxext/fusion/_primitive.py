"""The primitive that marks fused code, and its rules.

Each transformation is JAX's own, applied to the jaxpr inside, and gives fused code again. Regions
are chosen only when the result is lowered, so they see the batch and the backward pass too.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from jaxtyping import Array, PyTree

from jaxext import _compat
from jaxext._compat import AxisData, Eqn, Jaxpr, LoweringContext, ad, ad_util, batching, mlir, pe
from jaxext._compiler import backends
from jaxext._compiler.backends.choice import BackendName
from jaxext._compiler.machine import shared_among
from jaxext._jaxprs import probe
from jaxext._jaxprs.effects import Pure
from jaxext._jaxprs.flat import needed
from jaxext._jaxprs.masks import Mask, omit, pick, spread
from jaxext._jaxprs.routine import Batched, Dims, Duals, split_duals
from jaxext._jaxprs.tracing import (
    Aval,
    call,
    call_type,
    lift_constants,
    trace_tree,
    trace_with,
    types,
)
from jaxext.fusion import _lowering
from jaxext.fusion._advice import warn_of_lost_work
from jaxext.fusion._constants import lift_data
from jaxext.fusion._graph import fused_p
from jaxext.fusion._halves import split
from jaxext.fusion._invariants import with_invariants_first
from jaxext.fusion._joining import join_from_now_on
from jaxext.fusion._pieces import has_loop
from jaxext.fusion._products import with_matrix_products
from jaxext.fusion._reruns import pruned
from jaxext.fusion._shards import Shards
from jaxext.loops.interface import reversible


def _bind(jaxpr: Jaxpr, args: Sequence[object], **params: object) -> list[Array]:
    if any(isinstance(x, _compat.core.Tracer) for x in jaxpr.consts):
        jaxpr, consts = lift_constants(jaxpr)
        args = [*consts, *args]
    return list(fused_p.bind(*args, jaxpr=jaxpr, **params))


def call_fused(fn: Callable, args: PyTree, name: str, backend: BackendName | None) -> PyTree:
    """`fn(*args)` as fused code. The leaves are arrays or refs, but the primitive takes no ref."""

    def fused(inner: Callable) -> Callable:
        return lambda *args: call_fused(inner, args, name, backend)

    with reversible(), probe.inside(fused):
        traced, leaves, result = trace_tree(fn, *args)
    jaxpr, lifted = lift_data(traced)
    pure = Pure.of(jaxpr)
    if not result.num_leaves:
        eqns = _compat.open_jaxpr(jaxpr)[0].eqns
        if any(map(has_loop, omit(eqns, needed(eqns, ())))):
            warn_of_lost_work(name)

    def run(*values: Array) -> list[Array]:
        return _bind(pure.jaxpr, values, name=name, backend=backend, gradient=None)

    return result.unflatten(pure.apply(run, [*pick(traced.consts, lifted), *leaves]))


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Array], *, jaxpr: Jaxpr, **params: Any
) -> Duals:
    moving = [not isinstance(t, ad_util.Zero) for t in tangents]
    if _lowering.is_for_cpu(params["backend"]):
        jaxpr = with_invariants_first(jaxpr) or jaxpr
    with reversible():
        derived, varies = ad.jvp_jaxpr(jaxpr, moving, False)
    return split_duals(_bind(derived, [*primals, *pick(tangents, moving)], **params), varies)


def _partial_eval(
    partial: pe.JaxprTrace, *tracers: pe.JaxprTracer, jaxpr: Jaxpr, **params: Any
) -> list[Any]:
    unknown = tuple(not tracer.is_known() for tracer in tracers)
    known = [tracer.pval.get_known() for tracer in tracers if tracer.is_known()]
    join_from_now_on()
    halves = split(jaxpr, unknown, params["backend"])
    count = len(halves.unknown) - sum(halves.unknown)
    found = _bind(halves.first, known, **params)
    given = map(partial.new_instantiated_const, [*found[count:], *pick(known, halves.needs)])
    operands = [*given, *pick(tracers, unknown)]
    params |= {"jaxpr": halves.second, "gradient": halves.story}
    staged = partial.default_process_primitive(fused_p, operands, params)
    return spread(staged, halves.unknown, spread(found[:count], [not x for x in halves.unknown]))


@_compat.weakref_lru_cache
def _transposed(
    jaxpr: Jaxpr, linear: tuple[bool, ...], given: tuple[bool, ...], avals: tuple[Aval, ...]
) -> tuple[Jaxpr, Mask]:
    count = len(linear) - sum(linear)

    def pull(*args: Array) -> tuple[list[Array], Mask]:
        zeros = [ad_util.Zero(aval.to_ct_aval()) for aval in jaxpr.out_avals]
        known = spread(args[:count], [not x for x in linear])
        found = _compat.transpose(jaxpr, known, spread(args[count:], given, zeros))
        nonzero = [not isinstance(ct, ad_util.Zero) for ct in found]
        return pick(found, nonzero), nonzero

    with reversible():
        return trace_with(pull, avals)


def _transpose(cts: Sequence[Array], *args: object, jaxpr: Jaxpr, **params: object) -> list[Any]:
    linear = tuple(map(ad.is_undefined_primal, args))
    given = tuple(not isinstance(ct, ad_util.Zero) for ct in cts)
    operands = [*omit(args, linear), *pick(cts, given)]
    derived, nonzero = _transposed(jaxpr, linear, given, tuple(types(operands)))
    return spread(spread(_bind(derived, operands, **params), nonzero), linear)


def _batch(
    axis: AxisData, args: Sequence[Array], dims: Dims, *, jaxpr: Jaxpr, **params: object
) -> Batched:
    with reversible():
        batched, out_dims = batching.batch_jaxpr2(jaxpr, axis, tuple(dims))
    return _bind(batched, args, **params), out_dims


def _dce(used: list[bool], live: list[bool], eqn: Eqn) -> tuple[list[bool], Eqn | None]:
    if not any(used) and not eqn.effects:
        return [False] * len(eqn.invars), None
    jaxpr, needed = pruned(eqn.params["jaxpr"], tuple(used))
    return needed, eqn.replace(
        invars=pick(eqn.invars, needed),
        outvars=pick(eqn.outvars, used),
        params=eqn.params | {"jaxpr": jaxpr},
        effects=call_type(jaxpr=jaxpr)[1],
    )


def _lower(
    on_cpu: bool, ctx: LoweringContext, *args: object, jaxpr: Jaxpr, **params: Any
) -> PyTree:
    # An exported artifact must run without jaxext.
    if not _compat.is_exporting(ctx) and _lowering.has_kernels(params["backend"], on_cpu):
        backend, count = params["backend"] or "cpu", _compat.partition_count(ctx)
        can_follow = backend == "cpu" and _compat.partitioned_devices(ctx)
        outside = _compat.sharded_lengths(ctx.module_context.module) if can_follow else None
        shards = Shards.of(jaxpr, count, outside)
        with shared_among(backends.local_devices(_compat.device_count(ctx) if on_cpu else 1)):
            jaxpr = _lowering.with_regions(
                jaxpr, params["name"], backend, shards, params.get("carries", ())
            )
        if backend == "cpu" and count == 1:
            jaxpr = with_matrix_products(jaxpr)
    if jaxpr.is_high or _compat.makes_refs(jaxpr):  # Tracing it again removes both.
        return mlir.lower_fun(functools.partial(call, jaxpr), multiple_results=True)(ctx, *args)
    return _compat.lower_jaxpr(jaxpr, ctx, *args)


fused_p.def_effectful_abstract_eval(call_type)
fused_p.def_impl(functools.partial(_compat.dispatch.apply_primitive, fused_p))
ad.primitive_jvps[fused_p] = _jvp
ad.primitive_transposes[fused_p] = _transpose
pe.custom_partial_eval_rules[fused_p] = _partial_eval
batching.fancy_primitive_batchers[fused_p] = _batch
_compat.register_dce(fused_p, _dce)
_compat.register_call(fused_p, _bind)
mlir.register_lowering(fused_p, functools.partial(_lower, False))
mlir.register_lowering(fused_p, functools.partial(_lower, True), platform="cpu")
