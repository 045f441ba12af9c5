"""Let the gathers from one array read its rows where they lie, and their gradients share a table.

JAX gives each gather's gradient an array of zeros, and then adds those up. Under `vmap` it also
transposes the array for each gather, which scatters the cells of a row.
"""

import collections
import math
from collections.abc import Hashable, Mapping, Sequence

from jax import lax

from jaxext import _compat
from jaxext._compat import Eqn, Jaxpr, core, shape_of
from jaxext._compiler.costs.choices import SMALL
from jaxext._jaxprs.calls import LOOP_BODIES
from jaxext._jaxprs.flat import Flat, makers_and_reads, needed, variables, with_code
from jaxext._jaxprs.masks import pick
from jaxext._jaxprs.tracing import takes_refs
from jaxext.fusion._graph import laid_open

_ADDS, _LAYOUTS = ("add", "add_any"), ("reshape", "squeeze", "transpose")
_Makers = Mapping[core.Var, Eqn]


def _is_large_lookup(eqn: Eqn) -> bool:
    if eqn.primitive.name not in ("gather", "scatter-add"):
        return False
    return max(math.prod(shape_of(x)) for x in (*eqn.invars, *eqn.outvars)) > SMALL


@_compat.weakref_lru_cache
def _has_lookups(jaxpr: Jaxpr) -> bool:
    return any(map(_is_large_lookup, _compat.equations(jaxpr)))


def _maker(x: core.Atom, makers: _Makers, name: str) -> Eqn | None:
    eqn = makers.get(x) if isinstance(x, core.Var) else None
    return eqn if eqn and eqn.primitive.name == name else None


def _zeros(eqn: Eqn, makers: _Makers) -> Eqn | None:
    """The equation that makes the zeros to which a large scatter adds."""
    if eqn.primitive.name != "scatter-add" or not _is_large_lookup(eqn):
        return None
    start = _maker(eqn.invars[0], makers, "broadcast_in_dim")
    is_literal = start and isinstance(x := start.invars[0], core.Literal) and not shape_of(x)
    return start if start and is_literal and start.invars[0].val == 0 else None  # pyright: ignore[reportAttributeAccessIssue]


def _joins_rows(indexed: Sequence[int], moves: Sequence[int]) -> bool:
    """Whether the axes that are not `indexed` come last once each has moved, in the same order."""
    rows = [a for a in range(len(moves)) if a not in indexed]
    return rows != [moves[a] for a in rows] == list(range(len(indexed), len(moves)))


def _gather_in_place(eqn: Eqn, makers: _Makers) -> list[Eqn]:
    turn = _maker(eqn.invars[0], makers, "transpose") if eqn.primitive.name == "gather" else None
    if not turn or (old := eqn.params["dimension_numbers"]).operand_batching_dims:
        return [eqn]
    if not _joins_rows(old.collapsed_slice_dims, moves := turn.params["permutation"]):
        return [eqn]
    numbers = lax.GatherDimensionNumbers(
        old.offset_dims,
        tuple(range(len(old.collapsed_slice_dims))),
        tuple(moves[a] for a in old.start_index_map),
    )
    sizes = tuple(n for _, n in sorted(zip(moves, eqn.params["slice_sizes"], strict=True)))
    params = {"dimension_numbers": numbers, "slice_sizes": sizes, "indices_are_sorted": False}
    return [eqn.replace([turn.invars[0], eqn.invars[1]], params=eqn.params | params)]


def _scatter_in_place(turn: Eqn, makers: _Makers, reads: Mapping[core.Var, int]) -> list[Eqn]:
    eqn = _maker(turn.invars[0], makers, "scatter-add")
    if not eqn or reads[eqn.outvars[0]] > 1 or not (zeros := _zeros(eqn, makers)):
        return [turn]
    old, order = eqn.params["dimension_numbers"], turn.params["permutation"]
    moves = [order.index(a) for a in range(len(order))]
    is_sharded = zeros.params.get("sharding") or eqn.params.get("out_sharding")
    if is_sharded or old.operand_batching_dims or not _joins_rows(old.inserted_window_dims, moves):
        return [turn]
    numbers = lax.ScatterDimensionNumbers(
        old.update_window_dims,
        tuple(range(len(old.inserted_window_dims))),
        tuple(moves[a] for a in old.scatter_dims_to_operand_dims),
    )
    shape, params = shape_of(turn.outvars[0]), {"dimension_numbers": numbers}
    start = core.Var(turn.outvars[0].aval)
    return [
        zeros.replace(outvars=[start], params=zeros.params | {"shape": shape}),
        eqn.replace(
            [start, *eqn.invars[1:]],
            turn.outvars,
            params=eqn.params | params | {"indices_are_sorted": False},
        ),
    ]


def _without_transposes(flat: Flat) -> Flat:
    (makers, reads), eqns = makers_and_reads(flat.eqns, flat.outputs), list[Eqn]()
    for eqn in flat.eqns:
        is_turn = eqn.primitive.name == "transpose"
        eqns += _scatter_in_place(eqn, makers, reads) if is_turn else _gather_in_place(eqn, makers)
    return flat._replace(eqns=pick(eqns, needed(eqns, flat.outputs)))


def _sums(flat: Flat, reads: Mapping[core.Var, int]) -> dict[core.Var, Hashable]:
    """The values that are only terms of a sum. Equal keys add to the same cells of the same one."""
    found: dict[core.Var, Hashable] = {}
    for eqn in reversed(flat.eqns):
        name, terms = eqn.primitive.name, [x for x in variables(eqn.invars) if reads[x] == 1]
        if name in _ADDS and all(x.aval == eqn.outvars[0].aval for x in eqn.invars):
            found.update(dict.fromkeys(terms, found.get(eqn.outvars[0], eqn.outvars[0])))
        elif name in _LAYOUTS and eqn.outvars[0] in found:
            order = eqn.params.get("permutation") or eqn.params.get("dimensions")
            found.update((x, (found[eqn.outvars[0]], x.aval, name, order)) for x in terms)
    return found


def _with_shared_tables(flat: Flat) -> Flat:
    """Each scatter of a sum starts from the one before, which then drops out of the sum."""
    makers, reads = makers_and_reads(flat.eqns, flat.outputs)
    sums, chains = _sums(flat, reads), collections.defaultdict[Hashable, list[core.Var]](list)
    for eqn in flat.eqns:
        # In a narrow type, a longer sum would lose more of its terms.
        if _zeros(eqn, makers) and (x := eqn.outvars[0]) in sums and x.aval.dtype.itemsize >= 4:  # pyright: ignore[reportAttributeAccessIssue]
            chains[sums[x]].append(x)
    starts = {y: x for chain in chains.values() for x, y in zip(chain, chain[1:], strict=False)}
    dropped, renamed, eqns = set(starts.values()), dict[core.Var, core.Atom](), list[Eqn]()

    def current(x: core.Atom) -> core.Atom:
        return renamed.get(x, x) if isinstance(x, core.Var) else x

    for eqn in flat.eqns:
        kept = [current(x) for x in eqn.invars if not (isinstance(x, core.Var) and x in dropped)]
        if len(kept) == len(eqn.invars):
            kept[:1] = [starts[x] for x in eqn.outvars if x in starts] or kept[:1]
            eqns.append(eqn if kept == eqn.invars else eqn.replace(kept))
        elif kept:
            renamed[eqn.outvars[0]] = kept[0]
        else:
            dropped.update(eqn.outvars)
    return flat._replace(eqns=eqns, outputs=list(map(current, flat.outputs)))


def _in_step(eqn: Eqn) -> Eqn:
    key = LOOP_BODIES.get(eqn.primitive.name)
    step = key and regrouped(eqn.params[key])
    return eqn.replace(params=eqn.params | {key: step}) if key and step else eqn


@_compat.weakref_lru_cache
def regrouped(jaxpr: Jaxpr) -> Jaxpr | None:
    """The same function with fewer tables and transposes, if it has any to spare."""
    if not _has_lookups(jaxpr) or takes_refs(jaxpr):
        return None
    flat = laid_open(jaxpr, _has_lookups)
    found = _with_shared_tables(_without_transposes(flat))
    eqns = list(map(_in_step, found.eqns))
    return None if eqns == flat.eqns else with_code(jaxpr, found._replace(eqns=eqns))
