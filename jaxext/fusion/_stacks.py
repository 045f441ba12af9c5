"""Rerun a step in the backward pass of a loop, where its residuals are far larger than its carry.

For a step on all pairs of its carry, JAX stacks every pair of every step. With the carry stacked in
their place, the pairs never leave the cache. Any other loop leaves out the stacks that a little
arithmetic makes from the rest.
"""

import collections
import math
from collections.abc import Collection, Container, Sequence
from typing import NamedTuple

from jaxtyping import Array

from jaxext import _compat
from jaxext._compat import Eqn, Jaxpr, core
from jaxext._compiler.costs.choices import is_worth_rerunning
from jaxext._jaxprs.calls import PLAIN_CALLS, callee_key
from jaxext._jaxprs.flat import Flat, needed_part, total_bytes, variables, with_code
from jaxext._jaxprs.masks import Mask, omit, pick, spread
from jaxext._jaxprs.tracing import body_of, call, is_inexact, prune, takes_refs
from jaxext.fusion._graph import fused_p, laid_open, with_scopes
from jaxext.fusion._invariants import is_wide, opened_step
from jaxext.fusion._regions import size_of
from jaxext.fusion._scans import (
    Step,
    groups,
    has_scans,
    in_place_of,
    is_plain_scan,
    scan_like,
    step_of,
)

#: One residual must have so many times the cells of any carry.
_INFLATION = 4
#: Fewer bytes of stacks stay in cache.
_LEAST_BYTES = 2**21
#: The cells of a large grid, and the length of an axis that is more than its fields.
_LEAST_GRID, _LONG_AXIS = 2**12, 10
#: No estimate knows how long these take.
_UNBOUNDED = ("ffi_call", "kernel_call", "pure_callback", "while")
#: Stacks of fewer bytes are not worth deriving from others, nor cells that take more operations.
_LEAST_DERIVED, _MOST_ARITHMETIC = 2**17, 4
ARITHMETIC = {*"add add_any integer_pow mul neg one_minus_square square sub".split()}
_VIEWS = "broadcast_in_dim", "reshape", "squeeze"
_TIES = ("eq", "ne", "ge", "le")


class Rerun(NamedTuple):
    """`forward` replaces a loop. `step` takes `constants` and a row of each of `stacks`, and gives
    a row of each of some `results` of the loop."""

    forward: Eqn
    step: Jaxpr
    constants: list[core.Atom]
    stacks: list[core.Atom]
    results: list[core.Var]


def _stacks(loop: Eqn) -> Sequence[core.Var]:
    return loop.outvars[_compat.scan_counts(loop)[1] :]


def _scan(
    like: Eqn, step: Step, operands: Sequence[Sequence[core.Atom]], known: list[core.Var]
) -> Eqn:
    """A loop with the steps of another. Its first results are the `known` variables."""
    fixed, carried = len(operands[0]), len(operands[1])

    def run(*args: Array) -> list[Array]:
        return scan_like(like, step, args[:fixed], args[fixed:][:carried], args[fixed + carried :])

    return in_place_of(like, run, [x for group in operands for x in group], known)


def _mixed_axes(eqn: Eqn, carried: int) -> Sequence[int]:
    """Those along which it shifts its first operand, or gathers from one of a carry's size."""
    if eqn.primitive.name in ("pad", "slice"):
        pairs = zip(*map(_compat.shape_of, (eqn.invars[0], eqn.outvars[0])), strict=True)
        return [a for a, (old, new) in enumerate(pairs) if new != old and 2 * new > old]
    if eqn.primitive.name == "gather" and math.prod(_compat.shape_of(eqn.invars[0])) == carried:
        return eqn.params["dimension_numbers"].start_index_map
    return ()


def _is_stencil(step: Jaxpr, carried: int) -> bool:
    """Whether it mixes a large array along all its long axes. No cut then divides its stacks."""
    unshifted: dict[tuple[int, ...], set[int]] = {}
    for eqn in _compat.equations(step):
        if mixed := _mixed_axes(eqn, carried):
            old = _compat.shape_of(eqn.invars[0])
            axes = unshifted.setdefault(old, {a for a, n in enumerate(old) if n >= _LONG_AXIS})
            axes.difference_update(mixed)
    return any(math.prod(shape) >= _LEAST_GRID and not axes for shape, axes in unshifted.items())


def _is_inflated(eqn: Eqn) -> bool:
    """Whether it is a loop that stacks much, and far more than it carries."""
    if not is_plain_scan(eqn):
        return False
    body, carried = body_of(eqn.params["jaxpr"]), _compat.scan_counts(eqn)[1]
    sizes = [math.prod(_compat.shape_of(x)) for x in body.outvars]
    if total_bytes(_stacks(eqn)) < _LEAST_BYTES:
        return False
    carry = max(sizes[:carried], default=0)
    return max(sizes[carried:]) >= _INFLATION * carry or _is_stencil(body, carry)


def with_large_loop(eqn: Eqn) -> Jaxpr | None:
    """The jaxpr that an equation just calls, if a loop there takes or gives a large array."""
    is_own = eqn.primitive is fused_p and eqn.params["backend"] is None
    is_plain = eqn.primitive.name in PLAIN_CALLS and _compat.is_plain_call(eqn)
    inner = eqn.params[callee_key(eqn)] if is_own or is_plain else None
    return inner if inner and _has_large_loop(inner) else None


@_compat.weakref_lru_cache
def _has_large_loop(jaxpr: Jaxpr) -> bool:
    def is_large(eqn: Eqn) -> bool:
        atoms = (*eqn.invars, *eqn.outvars) if is_plain_scan(eqn) else ()
        return total_bytes(atoms) >= _LEAST_BYTES

    return any(is_large(eqn) or with_large_loop(eqn) for eqn in body_of(jaxpr).eqns)


def rerun(eqn: Eqn, wanted: Mask, dropped: Mask) -> Rerun | None:
    """How to compute some stacked results of a loop again, if that pays. It then stacks the
    carries that they need, and not its `dropped` results."""
    if not _is_inflated(eqn) or not any(dropped):
        return None
    body, length = eqn.params["jaxpr"], eqn.params["length"]
    step, used = prune(body, wanted)
    if any(x.primitive.name in _UNBOUNDED for x in _compat.equations(step)):
        return None
    operands, (fixed, carried, stacked) = groups(eqn, eqn.invars), groups(eqn, used)
    kept = length * total_bytes(pick(operands[1], carried))
    freed = total_bytes(pick(eqn.outvars, dropped))
    if freed < _INFLATION * kept or not is_worth_rerunning(step, length, freed - kept):
        return None
    shorter = prune(body, [not x for x in dropped], keep_inputs=True)[0]

    def forward(
        fixed: Sequence[Array], carry: Sequence[Array], rows: Sequence[Array]
    ) -> list[Array]:
        return [*call(shorter, *fixed, *carry, *rows), *pick(carry, carried)]

    known = omit(eqn.outvars, dropped)
    new = _scan(eqn, forward, operands, known)
    stacks = [*new.outvars[len(known) :], *pick(operands[2], stacked)]
    return Rerun(new, step, pick(operands[0], fixed), stacks, pick(eqn.outvars, wanted))


def _arithmetic(step: Flat, given: Collection[core.Var], spare: Container[core.Var]) -> list[Eqn]:
    """The equations that make values from the `given` ones in a few operations on each cell.

    Of those values, only the `spare` ones are made again.
    """
    costs, found = dict.fromkeys(given, 0), list[Eqn]()
    for eqn in step.eqns:
        name, operands = eqn.primitive.name, variables(eqn.invars)
        if (name in ARITHMETIC or name in _VIEWS) and costs.keys() >= {*operands} and is_wide(eqn):
            (y,) = eqn.outvars
            cost = sum(costs[x] for x in operands) + size_of(y) * (name in ARITHMETIC)
            if cost <= _MOST_ARITHMETIC * size_of(y) and (y not in given or y in spare):
                found.append(eqn)
                costs[y] = cost
    return found


def _derived(eqn: Eqn, dropped: Mask) -> Rerun | None:
    """How to compute some of the `dropped` stacks of a loop from its others, with no rerun.

    So it is for the slope of `tanh` beside its value, and for a carry's next value beside its last.
    """
    body, flat, carried = eqn.params["jaxpr"], opened_step(eqn, True), _compat.scan_counts(eqn)[1]
    (constants, _, rows), operands = groups(eqn, flat.inputs), groups(eqn, eqn.invars)
    pairs = zip(flat.outputs[carried:], eqn.outvars[carried:], strict=True)
    saved = {y: x for y, x in pairs if isinstance(y, core.Var) and y not in (*constants, *rows)}
    spare = saved.keys() - variables(omit(flat.outputs[carried:], dropped[carried:]))
    eqns = _arithmetic(flat, {*constants, *rows, *saved}, spare)
    made = {x.outvars[0] for x in eqns}
    is_made = [
        k >= carried and not made.isdisjoint(variables([y])) for k, y in enumerate(flat.outputs)
    ]
    results = pick(eqn.outvars, is_made)
    if total_bytes(results) < _LEAST_DERIVED:
        return None
    kept = {y: x for y, x in saved.items() if y not in made}
    inputs, outputs = [*constants, *rows, *kept], pick(flat.outputs, is_made)
    whole = needed_part(body, flat._replace(inputs=inputs, eqns=eqns, outputs=outputs))
    step, used = prune(whole, [True] * len(results))
    shorter = prune(body, [not x for x in is_made], keep_inputs=True)[0]
    new = _scan(eqn, step_of(shorter), operands, omit(eqn.outvars, is_made))
    stacks = pick([*operands[2], *kept.values()], used[len(constants) :])
    return Rerun(new, step, pick(operands[0], used[: len(constants)]), stacks, results)


def mapped(loop: Eqn, found: Rerun) -> Eqn:
    """A loop that stacks what another no longer does. `restacked` merges it into its reader."""

    def step(fixed: Sequence[Array], _: Sequence[Array], rows: Sequence[Array]) -> list[Array]:
        return call(found.step, *fixed, *rows)

    return _scan(loop, step, (found.constants, (), found.stacks), found.results)


def _reading(loop: Eqn, found: Rerun) -> Eqn:
    """A loop that runs another's step itself, in place of reading the stacks of its results."""
    constants, carries, stacks = groups(loop, loop.invars)
    is_own = [x not in found.results for x in stacks]
    sources = [found.results.index(x) for x in variables(omit(stacks, is_own))]

    def step(fixed: Sequence[Array], carry: Sequence[Array], rows: Sequence[Array]) -> list[Array]:
        remade = call(found.step, *fixed[len(constants) :], *rows[sum(is_own) :])
        given = spread([remade[k] for k in sources], [not x for x in is_own], spread(rows, is_own))
        return call(loop.params["jaxpr"], *fixed[: len(constants)], *carry, *given)

    operands = constants + found.constants, carries, pick(stacks, is_own) + found.stacks
    return _scan(loop, step, operands, list(loop.outvars))


def _may_rerun_in(loop: Eqn) -> bool:
    """A rerun may round in another way, so nothing in the loop may look for a tie with it."""
    if not is_plain_scan(loop):
        return False
    tests = (x for x in _compat.equations(loop.params["jaxpr"]) if x.primitive.name in _TIES)
    return not any(is_inexact(x.invars[0].aval) and len(variables(x.invars)) == 2 for x in tests)


def _restack(flat: Flat) -> list[Eqn]:
    eqns, users = list(flat.eqns), collections.defaultdict[core.Var, list[int]](list)
    for k, eqn in enumerate(eqns):
        for x in variables(eqn.invars):
            users[x].append(k)
    for x in variables(flat.outputs):
        users[x].append(-1)
    loops = dict.fromkeys(k for k, eqn in enumerate(eqns) if is_plain_scan(eqn))
    for k in loops:
        eqn, stacks = eqns[k], _stacks(flat.eqns[k])
        if eqn is not flat.eqns[k] or total_bytes(stacks) < _LEAST_DERIVED:
            continue
        private = (x for x in stacks if len(users[x]) == 1 and users[x][0] in loops)
        largest = max(private, key=lambda x: _compat.nbytes(x.aval), default=None)
        if not largest or not _may_rerun_in(loop := eqns[(readers := users[largest])[0]]):
            continue
        by_rows = set(variables(groups(loop, loop.invars)[2])).intersection(stacks)
        dropped = [x in by_rows and users[x] == readers for x in eqn.outvars]
        wanted = [x in by_rows for x in eqn.outvars]
        if found := rerun(eqn, wanted, dropped) or _derived(eqn, dropped):
            eqns[k], eqns[readers[0]] = found.forward, _reading(loop, found)
    return eqns


@_compat.weakref_lru_cache
def _stacks_much(jaxpr: Jaxpr) -> bool:
    loops = filter(is_plain_scan, _compat.equations(jaxpr))
    return any(total_bytes(_stacks(x)) >= _LEAST_DERIVED for x in loops)


@_compat.weakref_lru_cache
def restacked(jaxpr: Jaxpr) -> Jaxpr | None:
    """The same function with smaller stacks between its loops, if that pays."""
    if not _stacks_much(jaxpr) or takes_refs(jaxpr):
        return None
    flat = laid_open(jaxpr, has_scans)
    with _compat.internal_tracing():
        eqns = _restack(flat._replace(eqns=[with_scopes(x, restacked) for x in flat.eqns]))
    return with_code(jaxpr, flat._replace(eqns=eqns)) if eqns != flat.eqns else None
