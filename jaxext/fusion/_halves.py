"""Split fused code for a gradient, and choose what its backward pass saves or recomputes."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
from jaxtyping import Array

from jaxext import _compat
from jaxext._compat import Eqn, Jaxpr, core, pe
from jaxext._compiler.backends.choice import BackendName, fusing
from jaxext._compiler.frontend.borrowed import hidden_jaxpr
from jaxext._jaxprs.costs import CHEAP
from jaxext._jaxprs.flat import Flat, flatten, needed, variables
from jaxext._jaxprs.masks import Mask, pick, spread
from jaxext._jaxprs.tracing import body_of, call, prune, trace
from jaxext.fusion import _lowering
from jaxext.loops.interface import reversible

#: Fewer bytes of residuals than this are not worth a second forward pass.
_CHEAP_RESIDUALS = 2**20
_CHEAP = {*CHEAP, "concatenate", "gather", "reshape", "squeeze"}


class Halves(NamedTuple):
    """`first` gives the known outputs and then residuals. `second` takes those, the known inputs
    that it `needs`, and the unknown inputs. `story` tells `explain` so."""

    first: Jaxpr
    second: Jaxpr
    needs: Mask
    unknown: Mask
    story: str


def _nbytes(atoms: Iterable[core.Atom]) -> int:
    return sum(_compat.nbytes(x.aval) for x in atoms)


def _is_segment_sum(eqn: Eqn) -> bool:
    """Whether it scatters more cells than its result has."""
    if hidden := hidden_jaxpr(eqn):
        return any(map(_is_segment_sum, _compat.equations(hidden)))
    is_scatter = eqn.primitive.name.startswith("scatter")
    return is_scatter and _nbytes(eqn.invars[2:]) > _nbytes(eqn.outvars)


def _opened(eqn: Eqn) -> Jaxpr | None:
    """The body of a jitted function with a large gather or scatter, outside any loop."""
    is_plain = eqn.primitive.name == "jit" and _compat.is_plain_call(eqn)
    return eqn.params["jaxpr"] if is_plain and _has_edges(eqn.params["jaxpr"]) else None


@_compat.weakref_lru_cache
def _has_edges(jaxpr: Jaxpr) -> bool:
    def is_large(eqn: Eqn) -> bool:
        is_indexed = eqn.primitive.name == "gather" or _is_segment_sum(eqn)
        return is_indexed and _nbytes((*eqn.invars, *eqn.outvars)) >= _CHEAP_RESIDUALS // 4

    return any(is_large(eqn) or _opened(eqn) for eqn in body_of(jaxpr).eqns)


def _inflating(eqns: Sequence[Eqn]) -> list[Eqn]:
    """The cheap equations that make large arrays from far smaller ones, as a gather can."""
    found, large = [], set[core.Var]()
    for eqn in eqns:
        small = (x for x in variables(eqn.invars) if x not in large)
        if eqn.primitive.name in _CHEAP and 2 * _nbytes(small) <= _nbytes(eqn.outvars):
            found.append(eqn)
            large.update(eqn.outvars)
    return found


def _with_rerun(
    first: Jaxpr, flat: Flat, remade: list[Eqn], wanted: list[core.Atom]
) -> tuple[Jaxpr, Jaxpr]:
    """`first` with more outputs, and what takes those and its inputs to compute some values."""
    remade = pick(remade, needed(remade, wanted))
    read = set(variables(wanted)).union(*(variables(x.invars) for x in remade))
    read.difference_update(*(x.outvars for x in remade))
    taken = [x for eqn in flat.eqns for x in eqn.outvars if x in read]
    body = body_of(first)
    body = body.replace(debug_info=body.debug_info.with_unknown_names())

    def closed(inputs: list[core.Var], eqns: list[Eqn], outputs: list[core.Atom]) -> Jaxpr:
        own = body.replace(constvars=[*flat.constants], invars=inputs, eqns=eqns, outvars=outputs)
        return _compat.close_jaxpr(own, [*flat.constants.values()])

    rerun = prune(
        closed([*taken, *flat.inputs], remade, wanted), [True] * len(wanted), keep_inputs=True
    )[0]
    return closed(flat.inputs, flat.eqns, [*flat.outputs, *taken]), rerun


def _recomputing(first: Jaxpr, count: int) -> tuple[Jaxpr, Jaxpr, bool] | None:
    """What `_with_rerun` gives for the outputs after `count`, and whether it reruns everything.

    Made again beside the backward pass, residuals stay in each program's cache. A segment sum would
    need a pass of its own.
    """
    plan = _lowering.summary(prune(first, [k < count for k in range(len(first.out_avals))])[0])
    if not plan.has_regions:
        return None
    flat = flatten(first, _opened)
    wanted = flat.outputs[count:]
    if plan.is_complete:
        remade = [x for x in flat.eqns if not _is_segment_sum(x)]
    else:
        remade = _inflating(flat.eqns)
        if (
            _nbytes({x for eqn in remade for x in eqn.outvars} & {*variables(wanted)})
            < _CHEAP_RESIDUALS
        ):
            return None
    return *_with_rerun(first, flat, remade, wanted), plan.is_complete


@_compat.weakref_lru_cache
def split(jaxpr: Jaxpr, unknown: tuple[bool, ...], backend: BackendName | None) -> Halves:
    with reversible():
        first, second, outputs, _ = pe.partial_eval_jaxpr_nounits(jaxpr, unknown, False)
    count, n = len(outputs) - sum(outputs), len(first.in_avals)
    body = _compat.open_jaxpr(first)[0]
    positions = {id(var): k for k, var in enumerate(body.invars)}
    sources = [positions.get(id(var)) for var in body.outvars[count:]]
    saved = [k is None for k in sources]
    nbytes = sum(_compat.nbytes(aval) for aval in pick(first.out_avals[count:], saved))
    is_compiled = jax.default_backend() == "cpu" and backend in (None, "cpu") and not first.effects
    is_compiled &= fusing.value != "none"
    story, rerun = f"takes {nbytes:,} saved bytes from the forward pass", None
    if is_compiled and nbytes >= _CHEAP_RESIDUALS and (found := _recomputing(first, count)):
        (first, rerun, is_whole), saved = found, [False] * len(saved)
        story = "recomputes the forward pass" if is_whole else "recomputes its largest residuals"
    again = [not is_saved for is_saved in saved]
    given = saved + [True] * (len(first.out_avals) - count - len(saved))
    kept = pick(first.out_avals[count:], given)

    def rest(*args: Array) -> list[Array]:
        residuals, taken = args[: sum(saved)], args[sum(saved) : len(kept)]
        known, others = args[len(kept) :][:n], args[len(kept) + n :]
        inputs = [known[k] for k in sources if k is not None]
        remade = call(rerun, *taken, *known) if rerun else inputs
        return call(second, *spread(residuals, saved, spread(remade, again)), *others)

    whole = trace(rest, [*kept, *first.in_avals, *second.in_avals[len(saved) :]])
    always = [True] * len(kept) + [False] * n + [True] * sum(unknown)
    whole, used = prune(whole, [True] * sum(outputs), keep_inputs=always)
    first = prune(first, [True] * count + given, keep_inputs=True)[0]
    return Halves(first, whole, used[len(kept) :][:n], outputs, story)
