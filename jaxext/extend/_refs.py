"""The rules that follow from which refs a primitive reads and writes."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jaxtyping import Array, PyTree

from jaxext import _compat
from jaxext._compat import AbstractRef, Aval, Eqn, LoweringContext, RefLike, core, effects, pe
from jaxext.extend._checks import Rule
from jaxext.extend._lowering import lower_fun


class OutsideWrite(effects.JaxprInputEffect):
    """Marks a write that `jax.checkpoint` must not repeat.

    A ref made inside the checkpoint is made again when it is recomputed, so its writes must be
    repeated. One from outside would get them twice. A rule cannot tell the two apart, but JAX drops
    the effects on a jaxpr's own refs, and refuses to differentiate a checkpoint that still has an
    effect it does not know. The `repr` is the text of that error.
    """

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OutsideWrite) and self.input == other.input

    def __hash__(self) -> int:
        return hash((OutsideWrite, self.input))

    def __repr__(self) -> str:
        return (
            "a write to a ref from outside the checkpoint, which recomputation would repeat. "
            "Make the ref inside, or return the value and write it outside"
        )


effects.control_flow_allowed_effects.add_type(OutsideWrite)
effects.custom_derivatives_allowed_effects.add_type(OutsideWrite)
pe.dceable_effects.add_type(OutsideWrite)


def is_untracked(aval: Any) -> bool:
    """Whether a ref has opted out of derivatives and recomputation."""
    return aval.kind == "no_grad_no_remat" or not getattr(aval.kind, "grad", True)


@dataclasses.dataclass(frozen=True)
class RefUse:
    """The positions of the refs that a primitive only reads, and of those that it writes."""

    primitive: core.Primitive
    reads: tuple[int, ...]
    writes: tuple[int, ...]

    @property
    def positions(self) -> list[int]:
        return sorted({*self.reads, *self.writes})

    def effects(self, avals: Sequence[Aval]) -> set[effects.Effect]:
        found = [i for i, aval in enumerate(avals) if isinstance(aval, AbstractRef)]
        if found != self.positions:
            raise TypeError(
                f"The primitive `{self.primitive.name}` got refs as its arguments {found}, but its "
                f"discharge rule declares {self.positions}. "
                "List each ref in `def_discharge(rule, reads=..., writes=...)`."
            )
        used = {*map(_compat.ReadEffect, self.reads), *map(_compat.WriteEffect, self.writes)}
        return {*used, *map(OutsideWrite, found if self.writes else [])}

    def runs_once(self, *avals: Aval) -> bool:
        """Whether `jax.checkpoint` saves the output. A read does, as the ref may change later."""
        return all(is_untracked(avals[i]) for i in self.writes)

    def abstract_eval(self, discharge: Rule) -> Callable:
        def run(*avals: Aval, **params: object) -> PyTree:
            def outputs(*args: Array) -> Any:
                result = discharge(*args, **params)
                _, out = discharge.items(result, 2, "the new values and the output")
                return discharge.arrays(out)

            with jax.disable_jit(False):
                return discharge.pack(jax.make_jaxpr(outputs)(*_contents(avals)).out_avals)

        return run

    def lowering(self, discharge: Callable) -> Callable:
        """`jit` discharges its refs before it lowers. This serves a lowering rule that passes an
        MLIR value off as a ref: such a value can be read, but never written."""

        def lower(ctx: LoweringContext, /, *args: Array, **params: object) -> PyTree:
            if self.writes:
                raise NotImplementedError(
                    f"The primitive `{self.primitive.name}` writes to a ref that is an MLIR value, "
                    "which cannot change. Make the ref inside the function that is lowered."
                )
            read = lower_fun(lambda *args: discharge(*args, **params)[1])
            return read(ctx.replace(avals_in=_contents(ctx.avals_in)), *args)

        return lower

    def dce(self, used: list[bool], live: list[bool], eqn: Eqn) -> tuple[list[bool], Eqn | None]:
        keep = any(used) or any(live[i] for i in self.writes)
        return [keep] * len(eqn.invars), eqn if keep else None

    def split(self, saveable: Callable, unknown: list[bool], staged: list[bool], eqn: Eqn) -> Any:
        """Place an equation in the forward pass of `jax.checkpoint`, its backward pass or both."""
        if any(unknown) and not all(unknown[i] for i in self.positions):
            raise NotImplementedError(
                f"{self.primitive.name}: under `jax.checkpoint`, a differentiated value goes into "
                "a ref that starts from a constant, and JAX would lose it. " + _FIX
            )
        if any(unknown) or self.runs_once(*[var.aval for var in eqn.invars]):
            return split_once(saveable, unknown, staged, eqn)
        count = len(eqn.outvars)
        return eqn, eqn, [False] * count, [True] * count, _unstaged(staged, eqn)

    def remat3(self, /, *args: Any, **params: object) -> Any:
        """`split` for `jax_remat3`, which differentiates what it recomputes. Where the refs may
        not be touched again, recompute on copies of what they held."""
        bind = functools.partial(self.primitive.bind, **params)
        copied = self.positions if self.runs_once(*map(jax.typeof, args)) else []
        held = [args[i][...] for i in copied]

        def again(held: Sequence[object], *args: Any) -> Any:
            operands = list(args)
            for i, values in zip(copied, held, strict=True):
                aval = jax.typeof(args[i])
                values = values if is_untracked(aval) else with_tangent_of(values, args[i][...])
                operands[i] = jax.new_ref(values, kind=aval.kind)
            return bind(*operands)

        return bind(*args), held, again

    def stage(self, trace: Any, /, *tracers: Any, **params: object) -> Any:
        """Partial evaluation, as when `grad` hoists the constant part of a loop's body.

        JAX takes a ref that starts from a constant to be known for good, and would run later reads
        of it ahead of this equation. So go on with an unknown ref that holds the same values.
        """
        operands = list(tracers)
        if not all(tracer.is_known() for tracer in tracers):
            for i in self.positions:
                if tracers[i].is_known():
                    operands[i] = self._unknown_copy(trace, tracers[i].pval.get_known(), i)
        return trace.default_process_primitive(self.primitive, operands, params)

    def _unknown_copy(self, trace: Any, ref: jax.Ref, position: int) -> Any:
        written = position in self.writes
        if written and isinstance(ref, pe.DynamicJaxprTracer) and ref.parent is None:
            raise NotImplementedError(
                f"{self.primitive.name}: an inner loop, branch or `jit` writes to a ref that "
                "starts from a constant, and JAX would lose the write when it differentiates the "
                "enclosing loop or transposes the function. " + _FIX
            )
        values = trace.new_instantiated_const(ref[...])
        with core.set_current_trace(trace):
            copy = jax.new_ref(values, kind=jax.typeof(ref).kind)
        if written:
            lift = trace.to_jaxpr_tracer
            trace.to_jaxpr_tracer = lambda x: copy if (t := lift(x)).pval.get_known() is ref else t
        return copy


_FIX = "Start the ref from a value that the written one depends on, as in `jax.new_ref(0 * x)`."


@jax.custom_jvp
def with_tangent_of(saved: Array, recomputed: Array) -> Array:
    """The value of `saved`, with the derivatives of `recomputed`."""
    return saved


with_tangent_of.defjvp(lambda primals, tangents: (with_tangent_of(*primals), tangents[1]))


def save_output(primitive: core.Primitive, *, linear: bool) -> None:
    """Have `jax_remat3` keep a primitive's output. Its derivative is zero, or, if it is `linear`,
    does not depend on the values, and so can come from a second run."""

    def rule(*args: Array, **params: object) -> Any:
        def again(out: object, *args: Array) -> Any:
            return with_tangent_of(out, primitive.bind(*args, **params)) if linear else out

        out = primitive.bind(*args, **params)
        return out, out, again

    _compat.register_remat3(primitive, rule)


def split_once(saveable: Callable, unknown: list[bool], staged: list[bool], eqn: Eqn) -> Any:
    """Place an equation in one pass of `jax.checkpoint` only: the forward one, if possible."""
    late = [any(unknown)] * len(eqn.outvars)
    if any(unknown):
        return None, eqn, late, late, _unstaged(staged, eqn)
    return eqn, None, late, late, []


def without_constants(name: str, discharge: Callable) -> Callable:
    """Keep a discharge rule's array constants inside a `jit`. In `checkpoint` and `shard_map`,
    JAX cannot take new ones."""

    @functools.lru_cache(maxsize=256, typed=True)
    def staged(**params: object) -> Callable:
        def run(*args: Array) -> PyTree:
            return discharge(*args, **params)

        run.__name__ = name
        return jax.jit(run)

    return lambda *args, **params: staged(**params)(*args)


def _unstaged(staged: list[bool], eqn: Eqn) -> list[object]:
    return [var for var, ready in zip(eqn.invars, staged, strict=True) if not ready]


def _contents(avals: Sequence[Aval]) -> list[Aval]:
    return [aval.inner_aval if isinstance(aval, AbstractRef) else aval for aval in avals]


def anchor(tangent_ref: RefLike, tangents: Sequence[Array]) -> None:
    """Make a tangent ref that starts from a constant depend on a tangent about to go into it.

    `jax.checkpoint` tells tangents from primals by what they depend on, and it settles that for a
    ref where the ref is made. So move the tracer to a new ref, whose first values are the old
    one's but also depend on the tangent. Only the trace that made the ref can do so. Elsewhere
    nothing changes, and `RefUse.split` refuses if it matters.
    """
    if not isinstance(tangent_ref, pe.DynamicJaxprTracer):
        return
    made, trace = tangent_ref.parent, tangent_ref._trace
    with core.take_current_trace() as current:
        if current is not trace or made is None or made.primitive is not core.ref_p:
            return
    sources = [t for t in tangents if isinstance(t, pe.DynamicJaxprTracer) and t.size]
    if not sources or not _may_be_constant(made.in_tracers[0]):
        return
    values = tangent_ref[...]
    for source in sources:
        cell = jax.lax.slice(source, (0,) * source.ndim, (1,) * source.ndim).reshape(())
        if cell.dtype == values.dtype:
            values = jax.lax.select_n(False, values, jax.lax.broadcast(cell, values.shape))
    moved: Any = core.ref_p.bind(values, **made.params)
    former = trace.var_to_tracer(tangent_ref.val, made.source_info, made)
    for eqn in trace.frame.tracing_eqns:
        if isinstance(eqn, pe.TracingEqn) and eqn.effects:
            eqn.in_tracers = [former if x is tangent_ref else x for x in eqn.in_tracers]
    tangent_ref.val, tangent_ref.parent = moved.val, moved.parent


def _may_be_constant(tracer: Any) -> bool:
    """Whether a traced value follows from a literal by unary steps, or from an earlier `anchor`,
    whose tangent may have been a constant itself."""
    while (made := tracer.parent) is not None and (
        len(made.in_tracers) == 1 or made.primitive is jax.lax.select_n_p
    ):
        tracer = made.in_tracers[0]
    return isinstance(tracer.val, core.Literal)
