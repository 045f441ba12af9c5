"""Side effects, which happen in the first run of some code and in no rerun.

An operation that only has an effect, such as a print, is left out of a rerun. A ref from outside
becomes a value that goes in and comes out. What is left is an effect whose result is used: that
code cannot be run again.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax
from jaxtyping import Array, PyTree

from jaxext import _compat
from jaxext._compat import AbstractRef, AxisData, Eqn, Jaxpr, ad, batching, core, effects, pe
from jaxext._jaxprs.calls import CUSTOM_CALLS, TRANSPARENT_CALLS, callee_key, is_users, source_file
from jaxext._jaxprs.flat import variables
from jaxext._jaxprs.masks import Mask, compact, either, pick, present, spread
from jaxext._jaxprs.routine import Batched, Dims, Duals, Routine, Tangents, pull_of, routine_p
from jaxext._jaxprs.tracing import alone, body_of, call, is_inexact, prune, staged, trace, with_body
from jaxext.primitives.debug import WITHOUT_PRINTS
from jaxext.primitives.grid import is_in_kernel

#: The derivatives of these come from rules of their own, and not from the jaxpr that they run.
_CUSTOM = CUSTOM_CALLS | {"call_hi_primitive"}


def _outward(found: Iterable[effects.Effect]) -> set[effects.Effect]:
    """The effects that reach beyond the program: not those on refs, nor the use of a named axis."""
    own = core.NamedAxisEffect, core.InternalMutableArrayEffect, effects.JaxprInputEffect
    return {effect for effect in found if not isinstance(effect, own)}


def has_outward_effects(jaxpr: Jaxpr) -> bool:
    return bool(_outward(jaxpr.effects))


def _takes_refs(eqn: Eqn) -> bool:
    return any(isinstance(x.aval, AbstractRef) for x in eqn.invars)


def _dependents(jaxpr: Jaxpr, inputs: Mask) -> set[core.Var]:
    """The variables that depend on some inputs."""
    body = body_of(jaxpr)
    found = set(pick(body.invars, inputs))
    for eqn in body.eqns:
        if any(operands := _among(eqn.invars, found)):
            found.update(pick(eqn.outvars, _flow(eqn, operands).results))
    return found


def _among(atoms: Sequence[core.Atom], found: set[core.Var]) -> list[bool]:
    return [isinstance(x, core.Var) and x in found for x in atoms]


def _reached(jaxpr: Jaxpr, inputs: Mask) -> list[bool]:
    return _among(body_of(jaxpr).outvars, _dependents(jaxpr, inputs))


class _Flow(NamedTuple):
    """What depends on some operands of an equation.

    `inputs` has the inputs of the jaxprs in each parameter. It is None if everything does, as when
    those operands decide what runs.
    """

    inputs: dict[str, Mask] | None
    results: Mask


def _settle(body: Jaxpr, inputs: Mask, start: int, count: int) -> tuple[Mask, Mask]:
    """The inputs and results of a loop's body that are reached in some step."""
    inputs, carry = list(inputs), slice(start, start + count)
    while True:
        results = _reached(body, inputs)
        results[:count] = either(inputs[carry], results[:count])
        if results[:count] == inputs[carry]:
            return inputs, results
        inputs[carry] = results[:count]


def _flow(eqn: Eqn, operands: Mask) -> _Flow:
    name, params = eqn.primitive.name, eqn.params
    if name == "scan":
        inputs, results = _settle(params["jaxpr"], operands, *_compat.scan_counts(eqn))
        return _Flow({"jaxpr": inputs}, results)
    if name == "while":
        n, count = params["cond_nconsts"], len(eqn.outvars)
        inputs, results = _settle(params["body_jaxpr"], operands[n:], params["body_nconsts"], count)
        tested = [*operands[:n], *results]
        if not any(_reached(params["cond_jaxpr"], tested)):
            return _Flow({"cond_jaxpr": tested, "body_jaxpr": inputs}, results)
    elif name == "cond":
        if not operands[0]:
            branches = (_reached(branch, operands[1:]) for branch in params["branches"])
            return _Flow({"branches": operands[1:]}, functools.reduce(either, branches))
    elif name in TRANSPARENT_CALLS or name == "shard_map":
        # The backward part of a user's own `jax.checkpoint` repeats its effects, as in plain JAX.
        if not params.get("differentiated"):
            key = callee_key(eqn)
            return _Flow({key: operands}, _reached(params[key], operands))
    return _Flow(None, [True] * len(eqn.outvars))


def _as_rerun_equation(eqn: Eqn, new: Mask, is_used: bool) -> Eqn | None:
    inputs = _flow(eqn, new).inputs if any(new) else {}
    if inputs is None:
        return eqn
    has_rules = eqn.primitive is routine_p or eqn.primitive.name in _CUSTOM
    if has_rules and not _takes_refs(eqn):
        jaxpr = eqn.params.get(callee_key(eqn))
        source = alone(eqn)
        return _replaced(eqn, _Quiet.of(source, as_rerun(jaxpr or _compat.lowered(source))))
    if eqn.primitive in WITHOUT_PRINTS:
        run = functools.partial(WITHOUT_PRINTS[eqn.primitive], **eqn.params)
        return _replaced(eqn, _Quiet.of(alone(eqn), trace(run, [x.aval for x in eqn.invars])))
    if not any(_compat.inner_jaxprs(eqn)):
        writes = any(isinstance(effect, effects.JaxprInputEffect) for effect in eqn.effects)
        return eqn if is_used or writes else None

    def visit(value: object, new: Mask) -> object:
        if type(value) is tuple:
            return tuple(visit(x, new) for x in value)
        return as_rerun(value, new) if _compat.is_jaxpr(value) else value

    params = {key: visit(value, inputs.get(key, ())) for key, value in eqn.params.items()}
    changed = eqn.replace(params=params)
    left = {effect for inner in _compat.inner_jaxprs(changed) for effect in inner.effects}
    return changed.replace(effects=set(eqn.effects) - (_outward(eqn.effects) - left))


def _replaced(eqn: Eqn, quiet: "_Quiet") -> Eqn:
    gone = _outward(eqn.effects) - set(quiet.jaxpr.effects)
    params = {"jaxpr": quiet.jaxpr, "routine": quiet}
    return eqn.replace(primitive=routine_p, params=params, effects=set(eqn.effects) - gone)


def as_rerun(jaxpr: Jaxpr, new: Mask = ()) -> Jaxpr:
    """`jaxpr` without the effects that its first run has had, wherever they can be left out.

    `new` marks the inputs that the first run lacked, such as tangents. What depends on them stays.
    """
    if not has_outward_effects(jaxpr):
        return jaxpr
    body, fresh = body_of(jaxpr), _dependents(jaxpr, new)
    used, eqns = set(variables(body.outvars)), []
    for eqn in reversed(body.eqns):
        is_used = not used.isdisjoint(eqn.outvars)
        if _outward(eqn.effects):
            eqn = _as_rerun_equation(eqn, _among(eqn.invars, fresh), is_used)
        if eqn is not None and (is_used or eqn.effects):
            used.update(variables(eqn.invars))
            eqns.append(eqn)
    gone = _outward(body.effects) - {effect for eqn in eqns for effect in eqn.effects}
    rerun = body.replace(eqns=eqns[::-1], effects=set(body.effects) - gone)
    return rerun if body is jaxpr else with_body(jaxpr, rerun)


def quietly(fn: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """`fn(*args)`, without the effects that a second run should not repeat."""
    return staged(fn, lambda jaxpr, leaves: call(as_rerun(jaxpr), *leaves), *args)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Quiet(Routine):
    """A rerun of `source`, whose derivative rules would bring its effects back."""

    source: Jaxpr
    jaxpr: Jaxpr

    @staticmethod
    def of(source: Jaxpr, jaxpr: Jaxpr) -> "_Quiet":
        pull = pull_of(lambda *args: quiet.bind(jaxpr, args))
        run = functools.partial(call, jaxpr)
        quiet = _Quiet("rerun", run, run, pull, source, jaxpr)
        return quiet

    def jvp(self, jaxpr: Jaxpr, primals: Sequence[Array], tangents: Tangents) -> Duals:
        derived, varies = ad.jvp_jaxpr(self.source, present(tangents), False)
        moving = compact(tangents)
        new = [False] * len(primals) + [True] * len(moving)
        found = call(as_rerun(derived, new), *primals, *moving)
        return found[: len(varies)], spread(found[len(varies) :], varies)

    def batch(self, jaxpr: Jaxpr, axis: AxisData, args: Sequence[Array], dims: Dims) -> Batched:
        batched, out_dims = batching.batch_jaxpr2(self.source, axis, tuple(dims))
        return call(for_derivatives(batched), *args), out_dims


class Splittable(Routine):
    """A custom JVP rule may run primals and tangents through it at once, and needs them apart."""

    def again(self, jaxpr: Jaxpr, args: Sequence[Array]) -> list[Array] | None:
        whole = trace(lambda *args: self.bind(jaxpr, args), jaxpr.in_avals)
        return call(for_derivatives(whole), *args)

    def known_outputs(self, jaxpr: Jaxpr, known: Sequence[Array | None]) -> list[Array | None]:
        unknown = [value is None for value in known]
        if all(unknown) or not any(unknown):
            return super().known_outputs(jaxpr, known)
        first, _, later, _ = pe.partial_eval_jaxpr_nounits(jaxpr, unknown, False)
        if all(later):
            return super().known_outputs(jaxpr, known)
        wanted = [i < later.count(False) for i in range(len(first.out_avals))]
        first, used = prune(as_rerun(first), wanted)
        return spread(call(first, *pick(compact(known), used)), [not s for s in later])


def _rule_has_effects(eqn: Eqn) -> bool:
    if eqn.primitive.name not in _CUSTOM or _takes_refs(eqn):
        return False
    if not any(is_users(source_file(inner)) for inner in _compat.inner_jaxprs(eqn)):
        return False
    try:
        moving = [is_inexact(x.aval) for x in eqn.invars]
        return has_outward_effects(ad.jvp_jaxpr(alone(eqn), moving, False)[0])
    except Exception:  # The rule may refuse tangents that the real derivative will not give it.
        return False


def may_have_effects(jaxpr: Jaxpr) -> bool:
    """Whether it has side effects, or a custom derivative rule in it has."""
    return has_outward_effects(jaxpr) or any(map(_rule_has_effects, _compat.equations(jaxpr)))


def for_derivatives(jaxpr: Jaxpr) -> Jaxpr:
    """A rerun of `jaxpr` that is yet to be differentiated. Its rules repeat no effect either."""
    if not may_have_effects(jaxpr):
        return jaxpr
    quiet = _Quiet.of(jaxpr, as_rerun(jaxpr))
    return trace(lambda *args: quiet.bind(quiet.jaxpr, args), jaxpr.in_avals)


class Pure(NamedTuple):
    """`jaxpr` takes a value for each ref. After its results it gives those that are `written`."""

    jaxpr: Jaxpr
    refs: Mask
    written: Mask

    @staticmethod
    def of(jaxpr: Jaxpr) -> "Pure":
        refs = [isinstance(aval, AbstractRef) for aval in jaxpr.in_avals]
        written = _compat.written_inputs(jaxpr)

        def pure(*values: Array) -> list[Array]:
            own = spread(map(jax.new_ref, pick(values, refs)), refs, values)
            return [*call(jaxpr, *own), *(ref[...] for ref in pick(own, written))]

        avals = [getattr(aval, "inner_aval", aval) for aval in jaxpr.in_avals]
        whole = trace(pure, avals) if any(refs) else jaxpr
        return Pure(_compat.without_local_refs(whole), refs, written)

    def apply(self, run: Callable[..., list[Array]], args: Sequence[Array]) -> list[Array]:
        """Read the refs among `args`, apply `run` in place of `jaxpr`, and write them back."""
        found = run(*spread((ref[...] for ref in pick(args, self.refs)), self.refs, args))
        count = len(found) - sum(self.written)
        for ref, value in zip(pick(args, self.written), found[count:], strict=True):
            ref[...] = value
        return found[:count]


def without_refs(jaxpr: Jaxpr) -> Pure:
    """The same function on values, if its refs can be read before it and written after it."""
    refs = [isinstance(aval, AbstractRef) for aval in jaxpr.in_avals]
    # Other programs share a kernel's refs, and a custom rule may write to one in the backward pass.
    if (
        not any(refs)
        or is_in_kernel()
        or any(x.primitive.name in _CUSTOM and _takes_refs(x) for x in _compat.equations(jaxpr))
    ):
        return Pure(jaxpr, [False] * len(refs), [False] * len(refs))
    return Pure.of(jaxpr)


def obstacle_to_rerun(step: Jaxpr) -> str | None:
    """Why running `step` a second time might not give the same result, if it might not."""
    if any(isinstance(aval, AbstractRef) for aval in step.in_avals):
        return "uses a Ref from outside the loop"
    if effects.remat_allowed_effects.filter_not_in(step.effects):
        for effect in effects.remat_allowed_effects.filter_not_in(as_rerun(step).effects):
            return f"uses the result of a side effect ({effect})"
    return None
