"""Split fused code for a gradient, and choose what its backward pass saves or recomputes."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxtyping import Array

from jaxext import _compat
from jaxext._compat import Eqn, Jaxpr, core, pe
from jaxext._compiler.backends.choice import BackendName
from jaxext._compiler.costs.choices import is_worth_multiplying_again
from jaxext._compiler.frontend.borrowed import hidden_jaxpr
from jaxext._compiler.ir.bounds import COMPARISONS
from jaxext._compiler.ir.manager import paused_collection
from jaxext._jaxprs.calls import PLAIN_CALLS, callee
from jaxext._jaxprs.costs import CHEAP
from jaxext._jaxprs.flat import Flat, as_jaxpr, flatten, needed, total_bytes, variables
from jaxext._jaxprs.masks import Mask, omit, pick, spread
from jaxext._jaxprs.tracing import body_of, call, is_inexact, prune, trace
from jaxext.fusion import _lowering, _reruns
from jaxext.fusion._graph import fused_p
from jaxext.fusion._stacks import ARITHMETIC, mapped, rerun, with_large_loop
from jaxext.loops.interface import reversible

#: Fewer bytes of residuals than this are not worth a second forward pass.
CHEAP_RESIDUALS = 2**20
#: Code that runs again may round in another way, so it must not look for a tie with a saved value.
_CHEAP = {*CHEAP, "concatenate", "gather", "reshape", "squeeze"}.difference(COMPARISONS)
_SCALINGS = "conv_general_dilated", "div", "dot_general", "mul"
#: The sources of a value may take so many times its room, as a product and its bias do.
_MORE_ROOM = 1.25


class Halves(NamedTuple):
    """`first` gives the known outputs and then residuals. `second` takes those, the known inputs
    that it `needs`, and the unknown inputs. `story` tells `explain` so."""

    first: Jaxpr
    second: Jaxpr
    needs: Mask
    unknown: Mask
    story: str


def _is_segment_sum(eqn: Eqn) -> bool:
    """Whether it adds up more cells than its result has. A maximum is recomputed with its ties."""
    if hidden := hidden_jaxpr(eqn):
        return any(map(_is_segment_sum, _compat.equations(hidden)))
    return eqn.primitive.name == "scatter-add" and total_bytes(eqn.invars[2:]) > total_bytes(
        eqn.outvars
    )


def _opened(eqn: Eqn) -> Jaxpr | None:
    """The body of a jitted function with a large gather or scatter, outside any loop."""
    is_plain = eqn.primitive.name == "jit" and _compat.is_plain_call(eqn)
    return eqn.params["jaxpr"] if is_plain and _has_edges(eqn.params["jaxpr"]) else None


@_compat.weakref_lru_cache
def _has_edges(jaxpr: Jaxpr) -> bool:
    def is_large(eqn: Eqn) -> bool:
        is_indexed = eqn.primitive.name == "gather" or _is_segment_sum(eqn)
        return is_indexed and total_bytes((*eqn.invars, *eqn.outvars)) >= CHEAP_RESIDUALS // 4

    return any(is_large(eqn) or _opened(eqn) for eqn in body_of(jaxpr).eqns)


def _inflating(eqns: Sequence[Eqn]) -> list[Eqn]:
    """The cheap equations that make large arrays from far smaller ones, as a gather can."""
    found, large = [], set[core.Var]()
    for eqn in eqns:
        small = (x for x in variables(eqn.invars) if x not in large)
        if eqn.primitive.name in _CHEAP and 2 * total_bytes(small) <= total_bytes(eqn.outvars):
            found.append(eqn)
            large.update(eqn.outvars)
    return found


def _factors(second: Jaxpr) -> Mask:
    """The inputs of a backward pass that only scale tangents. A rule may compare the others."""
    flat = flatten(second, lambda eqn: callee(eqn, PLAIN_CALLS))
    others = (eqn for eqn in flat.eqns if eqn.primitive.name not in _SCALINGS)
    read = {x for eqn in others for x in variables(eqn.invars)}
    return [x not in read for x in flat.inputs]


def _cheap(flat: Flat, count: int, factors: Mask) -> list[Eqn]:
    """The equations that inflate, and the arithmetic whose sources take no more room than it.

    XLA would fuse that into the backward pass, where a forward kernel would store each result.
    """
    residuals, saved, found = set(variables(flat.outputs[count:])), {*flat.inputs}, list[Eqn]()
    exact = set(variables(omit(flat.outputs[count:], factors[: len(flat.outputs) - count])))
    inflating, rounded = set(_inflating(flat.eqns)), set[core.Var]()
    sources: dict[core.Var, set[core.Var]] = {}
    for eqn in flat.eqns:
        is_arithmetic, operands = eqn.primitive.name in ARITHMETIC, variables(eqn.invars)
        if is_arithmetic or eqn in inflating:
            new = {y for x in operands for y in sources.get(x, [x])} - saved
            may_round = is_arithmetic or not rounded.isdisjoint(operands)
            results = [x for x in eqn.outvars if may_round and is_inexact(x.aval)]
            fits = eqn in inflating or total_bytes(new) < _MORE_ROOM * total_bytes(eqn.outvars)
            if fits and exact.isdisjoint(results):
                found.append(eqn)
                rounded.update(results)
                sources.update(dict.fromkeys(eqn.outvars, new))
        for x in residuals.intersection(eqn.outvars):
            saved.update(sources.get(x, [x]))
    return found


def _with_rerun(first: Jaxpr, flat: Flat, remade: list[Eqn], count: int) -> tuple[Jaxpr, Jaxpr]:
    """What gives the first `count` outputs and some values, and what gives the other outputs.

    That takes those values, and then the inputs.
    """
    wanted = flat.outputs[count:]
    remade = pick(remade, needed(remade, wanted))
    read = set(variables(wanted)).union(*(variables(x.invars) for x in remade))
    read.difference_update(*(x.outvars for x in remade))
    taken = [x for eqn in flat.eqns for x in eqn.outvars if x in read]
    before = flat._replace(outputs=[*flat.outputs[:count], *taken])
    after = flat._replace(inputs=[*taken, *flat.inputs], eqns=remade, outputs=wanted)
    whole = (as_jaxpr(first, x) for x in (before, after))
    a, b = (prune(x, [True] * len(x.out_avals), keep_inputs=True)[0] for x in whole)
    return a, b


def _largest(flat: Flat, count: int, factors: Mask) -> tuple[Flat, list[Eqn]]:
    """The code with smaller stacks, and the equations that remake its largest residuals."""
    read = set(variables(flat.outputs[:count])).union(*(variables(x.invars) for x in flat.eqns))
    eqns, remade = list(flat.eqns), _cheap(flat, count, factors)
    for k, eqn in enumerate(eqns):
        if eqn.primitive.name == "scan":
            carried = _compat.scan_counts(eqn)[1]
            dropped = [j >= carried and x not in read for j, x in enumerate(eqn.outvars)]
            if found := rerun(eqn, dropped, dropped):
                eqns[k] = found.forward
                remade.append(mapped(eqn, found))
    return flat._replace(eqns=eqns), remade


def _recomputing(first: Jaxpr, second: Jaxpr, count: int) -> tuple[Jaxpr, Jaxpr, str] | None:
    """What `_with_rerun` gives, if any residuals are best recomputed, and which those are.

    Made again beside the backward pass, they stay in each program's cache. A segment sum would need
    a pass of its own.
    """
    primal = prune(first, [k < count for k in range(len(first.out_avals))])[0]
    eqns = flatten(primal, lambda eqn: callee(eqn, PLAIN_CALLS)).eqns
    is_cheap = is_worth_multiplying_again(eqns, total_bytes(body_of(first).outvars[count:]))
    if is_cheap and _lowering.summary(primal).is_complete:
        flat = flatten(first, _opened)
        remade = [x for x in flat.eqns if not _is_segment_sum(x)]
        shorter, again = _with_rerun(first, flat, remade, count)
        _reruns.record(flat, shorter, again)
        return shorter, again, "the forward pass"
    flat = flatten(first, lambda x: _opened(x) or with_large_loop(x))
    flat, remade = _largest(flat, count, _factors(second))
    freed = set(variables(flat.outputs[count:])).intersection(
        x for eqn in remade for x in eqn.outvars
    )
    if total_bytes(freed) < CHEAP_RESIDUALS or not _lowering.finds_kernels(primal):
        return None
    return *_with_rerun(first, flat, remade, count), "its largest residuals"


@_compat.weakref_lru_cache
@paused_collection()
def split(jaxpr: Jaxpr, unknown: tuple[bool, ...], backend: BackendName | None) -> Halves:
    with reversible():
        first, second, outputs, _ = pe.partial_eval_jaxpr_nounits(jaxpr, unknown, False)
    count, n = len(outputs) - sum(outputs), len(first.in_avals)
    body = _compat.open_jaxpr(first)[0]
    positions = {id(var): k for k, var in enumerate(body.invars)}
    sources = [positions.get(id(var)) for var in body.outvars[count:]]
    saved = [k is None for k in sources]
    nbytes = sum(_compat.nbytes(aval) for aval in pick(first.out_avals[count:], saved))
    is_compiled = _lowering.is_for_cpu(backend) and not first.effects
    story, remake = f"takes {nbytes:,} saved bytes from the forward pass", None
    if is_compiled and nbytes >= CHEAP_RESIDUALS and (found := _recomputing(first, second, count)):
        first, remake, story = found[0], found[1], f"recomputes {found[2]}"
    else:
        first = prune(first, [True] * count + saved, keep_inputs=True)[0]
    kept = first.out_avals[count:]

    def rest(*args: Array) -> list[Array]:
        taken, known, others = args[: len(kept)], args[len(kept) :][:n], args[len(kept) + n :]
        if remake and _reruns.is_recorded(remake):  # As one equation, `without_rerun` can find it.
            params = {"name": "rerun", "backend": backend, "gradient": None}
            return call(second, *fused_p.bind(*taken, *known, jaxpr=remake, **params), *others)
        if remake:
            return call(second, *call(remake, *taken, *known), *others)
        inputs = [None if k is None else known[k] for k in sources]
        return call(second, *spread(taken, saved, inputs), *others)

    whole = trace(rest, [*kept, *first.in_avals, *second.in_avals[len(saved) :]])
    always = [True] * len(kept) + [False] * n + [True] * sum(unknown)
    whole, used = prune(whole, [True] * sum(outputs), keep_inputs=always)
    return Halves(first, whole, used[len(kept) :][:n], outputs, story)
