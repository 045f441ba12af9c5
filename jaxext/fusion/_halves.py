"""Split fused code for a gradient, and choose what its backward pass saves or recomputes."""

from typing import NamedTuple

import jax
from jaxtyping import Array

from jaxext import _compat
from jaxext._compat import Eqn, Jaxpr, core, pe
from jaxext._compiler.backends.choice import BackendName, fusing
from jaxext._compiler.frontend.borrowed import hidden_jaxpr
from jaxext._jaxprs.flat import flatten, needed, variables
from jaxext._jaxprs.masks import Mask, pick, spread
from jaxext._jaxprs.tracing import body_of, call, prune, trace
from jaxext.fusion import _lowering
from jaxext.loops.interface import reversible

#: Fewer bytes of residuals than this are not worth a second forward pass.
_CHEAP_RESIDUALS = 2**20


class Halves(NamedTuple):
    """`first` gives the known outputs and then residuals. `second` takes those, the known inputs
    that it `needs`, and the unknown inputs. `story` tells `explain` so."""

    first: Jaxpr
    second: Jaxpr
    needs: Mask
    unknown: Mask
    story: str


def _is_segment_sum(eqn: Eqn) -> bool:
    """Whether it scatters more cells than its result has."""
    if hidden := hidden_jaxpr(eqn):
        return any(map(_is_segment_sum, _compat.equations(hidden)))
    sizes = [_compat.nbytes(x.aval) for x in eqn.invars[::2]]
    return eqn.primitive.name.startswith("scatter") and sizes[1] > sizes[0]


def _around_tables(first: Jaxpr, again: Mask) -> tuple[Jaxpr, Jaxpr]:
    """`first` with some tables as further outputs, and what recomputes the outputs in `again`.

    That takes the tables before the inputs. Each would need a pass of its own to build again.
    """

    def opened(eqn: Eqn) -> Jaxpr | None:
        is_plain = eqn.primitive.name == "jit" and _compat.is_plain_call(eqn)
        inner = eqn.params["jaxpr"] if is_plain else None
        return inner if inner and any(map(_is_segment_sum, _compat.equations(inner))) else None

    flat = flatten(first, opened)
    rest, remade = [x for x in flat.eqns if not _is_segment_sum(x)], pick(flat.outputs, again)
    rest = pick(rest, needed(rest, remade))
    read = set(variables(remade)).union(*(variables(x.invars) for x in rest))
    tables = [x for eqn in filter(_is_segment_sum, flat.eqns) for x in eqn.outvars if x in read]

    def closed(inputs: list[core.Var], eqns: list[Eqn], outputs: list[core.Atom]) -> Jaxpr:
        body = body_of(first)
        names = body.debug_info.with_unknown_names()
        body = body.replace(
            constvars=list(flat.constants),
            invars=inputs,
            eqns=eqns,
            outvars=outputs,
            debug_info=names,
        )
        return _compat.close_jaxpr(body, list(flat.constants.values()))

    longer = closed(flat.inputs, flat.eqns, [*flat.outputs, *tables])
    return longer, closed([*tables, *flat.inputs], rest, remade)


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
    if is_compiled and nbytes >= _CHEAP_RESIDUALS:
        if _lowering.summary(prune(first, [True] * count + [False] * len(saved))[0]).is_complete:
            # Made again beside the backward pass, residuals stay in each program's cache.
            saved = [False] * len(saved)
    again, rerun = [not is_saved for is_saved in saved], None
    if None in pick(sources, again):
        first, rerun = _around_tables(first, [False] * count + again)
        rerun = prune(rerun, [True] * sum(again), keep_inputs=True)[0]
    given = saved + [True] * (len(first.out_avals) - count - len(saved))
    kept = pick(first.out_avals[count:], given)

    def rest(*args: Array) -> list[Array]:
        residuals, tables = args[: sum(saved)], args[sum(saved) : len(kept)]
        known, others = args[len(kept) :][:n], args[len(kept) + n :]
        inputs = [known[k] for k in sources if k is not None]
        remade = call(rerun, *tables, *known) if rerun else inputs
        return call(second, *spread(residuals, saved, spread(remade, again)), *others)

    whole = trace(rest, [*kept, *first.in_avals, *second.in_avals[len(saved) :]])
    always = [True] * len(kept) + [False] * n + [True] * sum(unknown)
    whole, used = prune(whole, [True] * sum(outputs), keep_inputs=always)
    first = prune(first, [True] * count + given, keep_inputs=True)[0]
    story = f"takes {nbytes:,} saved bytes from the forward pass"
    story = "recomputes the forward pass" if rerun else story
    return Halves(first, whole, used[len(kept) :][:n], outputs, story)
