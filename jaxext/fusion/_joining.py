"""Join the two halves of fused code again, where a program takes its gradient.

JAX splits `value_and_grad(fuse(f))` into a forward and a backward call. Lowered apart, they store
all that passes between them, and the backward one may run the forward pass again. So before a whole
program is lowered, each pair becomes one call, with the light code between them, such as a loss.
"""

import collections
import functools
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxext import _compat
from jaxext._compat import Eqn, Jaxpr, core
from jaxext._compiler.costs.fusions import CALLS, REDUCTIONS, is_fused
from jaxext._jaxprs.calls import PLAIN_CALLS, callee, inlined_size
from jaxext._jaxprs.flat import (
    Flat,
    as_jaxpr,
    flatten,
    total_bytes,
    variables,
    with_code,
    with_shared_constants,
)
from jaxext._jaxprs.masks import pick
from jaxext._jaxprs.tracing import body_of, prune, takes_refs
from jaxext.fusion import _lowering
from jaxext.fusion._graph import fused_p, has_fused, is_formula
from jaxext.fusion._halves import CHEAP_RESIDUALS
from jaxext.fusion._planner import MAX_EQUATIONS
from jaxext.fusion._reruns import without_rerun

#: Halves with more equations between them stay apart, so that the search stays linear.
_FARTHEST = 512
#: The halves may lie in the jaxprs of these.
_SCOPES = {*PLAIN_CALLS, "cond", "fused", "remat2", "scan", "shard_map", "while"}
_lock = threading.Lock()


class _Between(NamedTuple):
    """The equations between two calls, by where they go once those are one."""

    before: list[Eqn]
    inside: list[Eqn]
    after: list[Eqn]


def _is_compiled(eqn: Eqn) -> bool:
    is_own = eqn.primitive is fused_p and eqn.params["backend"] in (None, "cpu")
    return is_own and not eqn.params["jaxpr"].effects


def _is_backward(eqn: Eqn) -> bool:
    return _is_compiled(eqn) and eqn.params["gradient"] is not None


def _is_light(eqn: Eqn) -> bool:
    """Whether it is arithmetic that XLA would fuse or sum. A barrier must stay where it is."""
    if eqn.effects or eqn.primitive.name in ("fused", "optimization_barrier", "remat2"):
        return False
    if inner := callee(eqn, CALLS):
        return all(map(_is_light, body_of(inner).eqns))
    return eqn.primitive.name in (*REDUCTIONS, "scatter-add") or is_fused(eqn)


def _opened(eqn: Eqn) -> Jaxpr | None:
    inner = callee(eqn, PLAIN_CALLS)
    is_plain = inner and _compat.is_plain_call(eqn) and not inner.effects
    return inner if inner and is_plain and has_fused(inner) else None


def _between(forward: Eqn, eqns: Sequence[Eqn], backward: Eqn) -> _Between | None:
    follows, leads = set(forward.outvars), set(variables(backward.invars))
    found, late = _Between([], [], []), set[core.Var]()
    for eqn in reversed(eqns):
        if not leads.isdisjoint(eqn.outvars):
            leads.update(variables(eqn.invars))
    for eqn in eqns:
        if follows.isdisjoint(variables(eqn.invars)) and not (eqn.effects and found.after):
            found.before.append(eqn)
            continue
        follows.update(eqn.outvars)
        if _is_light(eqn) and late.isdisjoint(variables(eqn.invars)):
            found.inside.append(eqn)
        elif leads.isdisjoint(eqn.outvars):
            found.after.append(eqn)
            late.update(eqn.outvars)
        else:
            return None
    return found


def _with_formulas(eqns: Sequence[Eqn], makers: Mapping[core.Var, Eqn]) -> list[Eqn]:
    """Some equations after the broadcasts that they take, which would otherwise be stored."""
    found, made = list[Eqn](), set[core.Var]()

    def visit(eqn: Eqn) -> None:
        for x in variables(eqn.invars):
            if x not in made and x in makers and is_formula(makers[x]):
                visit(makers[x])
        found.append(eqn)
        made.update(eqn.outvars)

    for eqn in eqns:
        visit(eqn)
    return found


def _as_call(like: Eqn, eqns: Sequence[Eqn], outputs: list[core.Var], story: str) -> Eqn:
    made = {x for eqn in eqns for x in eqn.outvars}
    inputs = list(dict.fromkeys(x for e in eqns for x in variables(e.invars) if x not in made))
    whole = as_jaxpr(like.params["jaxpr"], Flat(inputs, {}, [*eqns], [], [*outputs]))
    if inlined_size(whole) <= MAX_EQUATIONS:
        # If XLA is best for the whole, no half may get kernels for residuals that XLA never stores.
        opened = flatten(whole, lambda eqn: eqn.params["jaxpr"] if _is_compiled(eqn) else None)
        whole = as_jaxpr(whole, opened)
    jaxpr, used = prune(whole, [True] * len(outputs))
    params = like.params | {"jaxpr": jaxpr, "gradient": story}
    return like.replace(invars=pick(inputs, used), outvars=outputs, params=params)


def _stores_no_more(whole: Eqn, forward: Eqn, backward: Eqn) -> bool:
    """Whether the residuals stay in cache, as they do in a rerun. A sum over the batch between the
    halves would make two kernels of them, with all the residuals in memory. So does a rerun whose
    backward pass is left to XLA."""
    passed = [x for x in backward.invars if x not in forward.invars]
    room = CHEAP_RESIDUALS + total_bytes((*forward.outvars, *passed))
    if (stored := _lowering.on_host(whole.params["jaxpr"]).stored_bytes) <= room:
        return True
    first, second = (_lowering.on_host(x.params["jaxpr"]) for x in (forward, backward))
    return not second.is_complete or stored <= room + first.stored_bytes + second.stored_bytes


class _Joiner:
    """Goes through flat code. `done` stands for the equations so far."""

    def __init__(self, flat: Flat) -> None:
        self.done: list[Eqn] = []
        self.makers = {x: eqn for eqn in flat.eqns for x in eqn.outvars}
        self.reads = collections.Counter(variables(flat.outputs))
        self.reads.update(x for eqn in flat.eqns for x in variables(eqn.invars))

    def add(self, eqn: Eqn) -> None:
        if not (_is_backward(eqn) and self._join(eqn)):
            self.done.append(eqn)

    def _forward_half(self, backward: Eqn) -> int | None:
        """The position of the last fused call that it needs or reruns."""
        needs = set(variables(backward.invars))
        for k in reversed(range(len(self.done))[-_FARTHEST:]):
            eqn = self.done[k]
            is_needed = not needs.isdisjoint(eqn.outvars)
            if _is_compiled(eqn) and (is_needed or without_rerun(eqn, backward)):
                return None if _is_backward(eqn) else k
            needs.update(variables(eqn.invars) if is_needed else ())
        return None

    def _join(self, backward: Eqn) -> bool:
        if (k := self._forward_half(backward)) is None:
            return False
        forward = self.done[k]
        if not (between := _between(forward, self.done[k + 1 :], backward)):
            return False
        group = [forward, *between.inside, backward]
        own = collections.Counter(x for eqn in group for x in variables(eqn.invars))
        outputs = [x for eqn in group for x in eqn.outvars if self.reads[x] > own[x]]
        shared = without_rerun(forward, backward)
        first, second = shared or (forward, backward)
        eqns = _with_formulas([first, *between.inside, second], self.makers)
        story = "is compiled with the forward pass" if shared else backward.params["gradient"]
        whole = _as_call(backward, eqns, outputs, story)
        if shared and not _stores_no_more(whole, forward, backward):
            return False
        self.reads.update(variables(whole.invars))
        self.done[k:] = [*between.before, whole, *between.after]
        return True


def _in_parameter(x: Any) -> Any:
    if type(x) is not tuple:
        return joined(x) if _compat.is_jaxpr(x) else x
    found = tuple(map(_in_parameter, x))
    return x if all(a is b for a, b in zip(x, found, strict=True)) else found


def _in_bodies(eqn: Eqn) -> Eqn:
    params = eqn.params if eqn.primitive.name in _SCOPES else {}
    changed = {k: new for k, x in params.items() if (new := _in_parameter(x)) is not x}
    return eqn.replace(params=eqn.params | changed) if changed else eqn


@_compat.weakref_lru_cache
def _joined(jaxpr: Jaxpr) -> Jaxpr | None:
    if takes_refs(jaxpr) or not any(map(_is_backward, _compat.equations(jaxpr))):
        return None
    joiner = _Joiner(flat := with_shared_constants(flatten(jaxpr, _opened)))
    for eqn in flat.eqns:
        joiner.add(_in_bodies(eqn))
    if joiner.done == flat.eqns:
        return None
    return with_code(jaxpr, flat._replace(eqns=joiner.done))


def joined(jaxpr: Jaxpr) -> Jaxpr:
    """The same function, with the halves joined wherever that is of use."""
    return (_lowering.has_kernels("cpu", True) and _joined(jaxpr)) or jaxpr


@functools.cache
def _install() -> None:
    _compat.intercept_cpu_programs(lambda lower, jaxpr: lower(joined(jaxpr)))


def join_from_now_on() -> None:
    with _lock:
        _install()
