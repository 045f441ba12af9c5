"""Take out of a `scan` the work that is the same in each step, such as a function of its weights.

Reverse mode goes back through that work in each step, and newer JAX stacks its results too, a copy
for each step. Before a derivative, all of it moves in front of the loop. Where the derivative has
been taken already, such a stack becomes a broadcast, and the loops that read it take its source.
"""

import functools
from collections.abc import Container, Mapping, Sequence

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxext import _compat
from jaxext._compat import Eqn, Jaxpr, core, shape_of
from jaxext._compiler.costs.fusions import CUMULATIVE, REDUCTIONS, SMALL_REDUCTIONS, is_fused
from jaxext._compiler.frontend.expansions import MATRICES
from jaxext._compiler.ir.primitive import MARKERS
from jaxext._jaxprs import calls
from jaxext._jaxprs.flat import (
    Flat,
    flatten,
    needed,
    needed_part,
    total_bytes,
    variables,
    with_code,
)
from jaxext._jaxprs.masks import omit, pick, spread
from jaxext._jaxprs.tracing import Aval, body_of, call, is_inexact, takes_refs
from jaxext.fusion._graph import laid_open, plain_callee, with_scopes
from jaxext.fusion._regions import size_of
from jaxext.fusion._scans import (
    groups,
    has_scans,
    in_place_of,
    is_plain_scan,
    scan_like,
    step_of,
    with_loops,
)

#: A sum of so many terms usually errs by a few roundings.
MOST_STEPS = 2**8
#: The calls in a longer step stay shut, so that those of one function are still compiled once.
MOST_OPENED = 4000
#: A value is inflated if it is so many times as large as its sources. A small one stays in cache.
_INFLATION, _IN_CACHE = 4, 2**21
_WRAPPERS = {*calls.PLAIN_CALLS, "cond", "custom_linear_solve", "scan"}
_UNFUSED = {*CUMULATIVE, *MATRICES, *REDUCTIONS, *SMALL_REDUCTIONS}
_UNFUSED |= {*"conv_general_dilated dot_general fft scatter scatter-add sort".split()}
#: These say where or how often something is computed, or change its derivative.
_PINNED = {*MARKERS, "name", "optimization_barrier", "reduce_precision"}


def _precision(atoms: Sequence[core.Atom]) -> list[int]:
    avals: list[Aval] = [x.aval for x in atoms]
    return [jnp.finfo(x.dtype).bits for x in avals if is_inexact(x)]


def is_wide(eqn: Eqn) -> bool:
    """Whether its floats are at least as precise as those that it takes, and as `float32`."""
    least = max([32, *_precision(eqn.invars)])
    return all(bits >= least for bits in _precision(eqn.outvars))


def _spreads(eqn: Eqn) -> bool:
    """Whether a cell of an operand may reach several of the result, whose cotangents then meet."""
    if (name := eqn.primitive.name) in ("concatenate", "pad") or not eqn.outvars:
        return False
    sizes = (size_of(x) for x in variables(eqn.invars) if is_inexact(x.aval))
    return name in (*_UNFUSED, "gather") or any(n < size_of(eqn.outvars[0]) for n in sizes)


def _may_move(eqn: Eqn, is_final: bool, is_long: bool) -> bool:
    """Before a derivative, the steps' cotangents will be summed first and pulled back once.

    So the rule must be linear, which one of `custom_vjp` that clips is not, and the sum must have
    as many bits. Cells that cancelled in each step then cancel only at the end, after their sums
    have grown. The error grows with the steps too, so a long loop keeps what `_spreads`.
    """
    name, inner = eqn.primitive.name, list(_compat.inner_jaxprs(eqn))
    if eqn.effects or name in _PINNED:
        return False
    if not is_final and (not is_wide(eqn) or (is_long and _spreads(eqn))):
        return False
    if inner:
        is_known = name in (*_WRAPPERS, *_UNFUSED, "custom_jvp_call")
        return is_known and all(_may_all_move(x, is_final, is_long) for x in inner)
    return name in _UNFUSED or is_fused(eqn)


@_compat.weakref_lru_cache
def _may_all_move(jaxpr: Jaxpr, is_final: bool, is_long: bool) -> bool:
    return all(_may_move(eqn, is_final, is_long) for eqn in body_of(jaxpr).eqns)


def fixed_work(loop: Eqn, step: Flat, is_final: bool) -> tuple[list[Eqn], set[core.Var]]:
    """The equations that are the same in each step and may leave it, and the values that are."""
    found, known = list[Eqn](), {*groups(loop, step.inputs)[0], *step.constants}
    is_long = loop.params["length"] > MOST_STEPS
    for eqn in step.eqns:
        if known.issuperset(variables(eqn.invars)) and _may_move(eqn, is_final, is_long):
            found.append(eqn)
            known.update(eqn.outvars)
    return found, known


def opened_step(loop: Eqn, is_final: bool, only: Container[Eqn] | None = None) -> Flat:
    """A loop's step with its calls inlined, or `only` some of them."""
    is_short = calls.inlined_size(loop.params["jaxpr"]) < MOST_OPENED

    def opened(eqn: Eqn) -> Jaxpr | None:
        is_plain = is_final or eqn.primitive.name in calls.PLAIN_CALLS
        is_wanted = is_short and is_plain and (only is None or eqn in only)
        return plain_callee(eqn) if is_wanted else None

    flat = flatten(loop.params["jaxpr"], opened)
    is_needed = needed(flat.eqns, flat.outputs)
    return flat._replace(eqns=pick(flat.eqns, is_needed), callers=pick(flat.callers, is_needed))


def _is_broadcast(eqn: Eqn | None) -> bool:
    """Whether it is one that keeps the order of its axes."""
    if eqn is None or eqn.primitive.name != "broadcast_in_dim":
        return False
    return [*(axes := eqn.params["broadcast_dimensions"])] == sorted(axes)


def _is_exact(eqn: Eqn) -> bool:
    """Whether two copies of it give the same bits, wherever each is compiled."""
    is_copy = eqn.primitive.name in ("convert_element_type", "iota")
    return is_copy or not _precision([*eqn.invars, *eqn.outvars])


class _Division:
    """What is to leave the step of a loop. No value is rounded on both sides, or a tie could break.

    Attributes:
        fixed: The equations that are the same in each step.
        known: The values that are.
        most: The bytes of the largest value that the step may be given. A kernel makes a larger
            one again in cache, as for all pairs of some points.
        moved: The equations that leave the step. Broadcasts and exact formulas stay too.
        repeats: For some stacked results, what they are a broadcast of, and along which axes.
    """

    def __init__(self, loop: Eqn, flat: Flat, is_final: bool) -> None:
        self.flat, self.constants, free = flat, groups(loop, flat.inputs)[0], flat
        self.most = max(_IN_CACHE, _INFLATION * total_bytes(flat.inputs))
        while True:
            self.fixed, self.known = fixed_work(loop, free, is_final)
            self.repeats = self._repeats(_compat.scan_counts(loop)[1]) if is_final else {}
            self.moved = self._moved(is_final)
            if not (stay := self._too_large()):
                return
            free = free._replace(eqns=[eqn for eqn in free.eqns if eqn not in stay])

    def _moved(self, is_final: bool) -> set[Eqn]:
        data = {x for x in self.constants if is_final or is_inexact(x.aval)}
        for eqn in self.fixed:
            data.update(() if data.isdisjoint(variables(eqn.invars)) else eqn.outvars)
        sources = [x for x, _ in self.repeats.values()] if is_final else data
        wanted = (x for x in pick(self.fixed, needed(self.fixed, sources)) if not _is_broadcast(x))
        return {x for x in wanted if not data.isdisjoint(x.outvars) or not _is_exact(x)}

    def _too_large(self) -> set[Eqn]:
        read, found = set(variables(self.flat.outputs)), set[Eqn]()
        for eqn in reversed(self.flat.eqns):
            if eqn in self.moved and total_bytes(eqn.outvars) > self.most:
                found.update([] if read.isdisjoint(eqn.outvars) else [eqn])
            read.update(variables(eqn.invars) if eqn in found or eqn not in self.moved else ())
        return found

    def _repeats(self, carried: int) -> dict[int, tuple[core.Var, Sequence[int]]]:
        makers, found = {x: eqn for eqn in self.flat.eqns for x in eqn.outvars}, {}
        for k, y in enumerate(self.flat.outputs):
            if k < carried or not isinstance(y, core.Var):
                continue
            if y in self.known:
                found[k] = y, range(len(shape_of(y)))
            for x in variables(makers[y].invars) if _is_broadcast(makers.get(y)) else ():
                if x in self.known or _INFLATION * _compat.nbytes(x.aval) <= _compat.nbytes(y.aval):
                    found[k] = x, makers[y].params["broadcast_dimensions"]
        return {k: pair for k, pair in found.items() if total_bytes(pair[:1]) <= self.most}


def _divided(loop: Eqn, is_final: bool) -> _Division | None:
    """It opens only the calls from which something leaves, if anything does."""
    step = _Division(loop, opened_step(loop, is_final), is_final)
    if not step.moved and not step.repeats:
        return None
    stacked = set(variables(step.flat.outputs[k] for k in step.repeats))
    around = zip(step.flat.eqns, step.flat.callers, strict=True)
    leaving = (x for eqn, x in around if eqn in step.moved or not stacked.isdisjoint(eqn.outvars))
    return _Division(
        loop, opened_step(loop, is_final, {x for own in leaving for x in own}), is_final
    )


def _apart(loop: Eqn, is_final: bool) -> Eqn:
    if not is_plain_scan(loop) or loop.params["length"] < 2:
        return loop
    fixed, carried = _compat.scan_counts(loop)
    has_candidates = len(loop.outvars) > carried if is_final else fixed > 0
    if not has_candidates or not (step := _divided(loop, is_final)):
        return loop
    flat, body = step.flat, loop.params["jaxpr"]
    outputs = [step.repeats[k][0] if k in step.repeats else x for k, x in enumerate(flat.outputs)]
    is_early = [k in step.repeats and x in step.known for k, x in enumerate(outputs)]
    late, eqns = omit(outputs, is_early), [x for x in flat.eqns if x not in step.moved]
    read = {x for eqn in pick(eqns, needed(eqns, late)) for x in variables(eqn.invars)}
    read.update(variables(late))
    made = (x for eqn in step.fixed if eqn in step.moved for x in eqn.outvars)
    passed = [x for x in (*step.constants, *made) if x in read]
    early = [*passed, *pick(outputs, is_early)]
    before = needed_part(body, flat._replace(inputs=step.constants, eqns=step.fixed, outputs=early))
    inputs = [*passed, *flat.inputs[fixed:]]
    each = needed_part(body, flat._replace(inputs=inputs, eqns=eqns, outputs=late))

    def run(*args: Array) -> list[Array]:
        constants, start, stacks = groups(loop, args)
        given = call(before, *constants)
        rest = scan_like(loop, step_of(each), given[: len(passed)], start, stacks)
        found = spread(given[len(passed) :], is_early, spread(rest, [not x for x in is_early]))
        for k, (_, axes) in step.repeats.items():
            axes = [0] * (not is_early[k]) + [a + 1 for a in axes]
            found[k] = lax.broadcast_in_dim(found[k], shape_of(loop.outvars[k]), axes)
        return found

    return in_place_of(loop, run, list(loop.invars), list(loop.outvars))


def _taking_sources(loop: Eqn, makers: Mapping[core.Var, Eqn]) -> Eqn | None:
    """A loop that broadcasts in each step, in place of reading stacks that are broadcasts."""
    if not is_plain_scan(loop):
        return None
    constants, start, stacks = groups(loop, loop.invars)
    found = (makers.get(x) if isinstance(x, core.Var) else None for x in stacks)
    repeats = {k: eqn for k, eqn in enumerate(found) if eqn and _is_broadcast(eqn)}
    if not repeats:
        return None
    sources = [repeats[k].invars[0] if k in repeats else x for k, x in enumerate(stacks)]
    axes = {k: eqn.params["broadcast_dimensions"] for k, eqn in repeats.items()}
    has_rows = [
        k not in repeats or (0 in axes[k] and shape_of(x)[0] == loop.params["length"])
        for k, x in enumerate(sources)
    ]

    def run(*args: Array) -> list[Array]:
        fixed, first, given = groups(loop, args)

        def one(same: Sequence[Array], carry: Sequence[Array], xs: Sequence[Array]) -> list[Array]:
            rows = spread(xs, has_rows, given)
            for k, own in axes.items():
                row = rows[k][0] if 0 in own and not has_rows[k] else rows[k]
                shape = shape_of(stacks[k])[1:]
                rows[k] = lax.broadcast_in_dim(row, shape, [a - 1 for a in own if a])
            return call(loop.params["jaxpr"], *same, *carry, *rows)

        return scan_like(loop, one, fixed, first, pick(given, has_rows))

    return in_place_of(loop, run, [*constants, *start, *sources], list(loop.outvars))


@_compat.weakref_lru_cache
def _with_sources(jaxpr: Jaxpr) -> Jaxpr | None:
    if not has_scans(jaxpr) or takes_refs(jaxpr):
        return None
    flat, eqns = laid_open(jaxpr, has_scans), list[Eqn]()
    makers = {x: eqn for eqn in flat.eqns for x in eqn.outvars}
    for eqn in flat.eqns:
        if found := _taking_sources(eqn, makers):
            inner = found.params["call_jaxpr"]
            eqns.append(found.replace(params={"call_jaxpr": _with_sources(inner) or inner}))
        else:
            eqns.append(with_scopes(eqn, _with_sources))
    if eqns == flat.eqns:
        return None
    return with_code(jaxpr, flat._replace(eqns=pick(eqns, needed(eqns, flat.outputs))))


@_compat.weakref_lru_cache
def with_invariants_first(jaxpr: Jaxpr) -> Jaxpr | None:
    """The same function with the same derivatives, if any of its loops has such work."""
    shut = "fused", *calls.CUSTOM_CALLS  # They have rules of their own.
    return with_loops(jaxpr, functools.partial(_apart, is_final=False), shut)


@_compat.weakref_lru_cache
def without_constant_stacks(jaxpr: Jaxpr) -> Jaxpr | None:
    """The same values, if any loop stacks copies. No transformation may be left to come."""
    found = with_loops(jaxpr, functools.partial(_apart, is_final=True))
    with _compat.internal_tracing():
        return found and (_with_sources(found) or found)
