"""Run a loop in a kernel between the rare steps in which it calls back, as a progress bar does.

A quiet loop takes whole steps with the callbacks' branches left out, and stops after one that would
have taken such a branch. XLA then runs that branch and what follows from it, and starts it again.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import cast

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxext import _compat
from jaxext._compat import Eqn, Jaxpr, core
from jaxext._jaxprs.calls import LOOP_BODIES
from jaxext._jaxprs.flat import Flat, flatten, lookup, needed, variables
from jaxext._jaxprs.masks import pick, spread
from jaxext._jaxprs.tracing import Aval, body_of, call, trace
from jaxext.fusion._checks import failure, is_check
from jaxext.fusion._faults import current_line, fault
from jaxext.fusion._graph import callee

#: A scan's results leave the quiet loop in blocks. To copy one takes about as long as a callback.
_BLOCK_BYTES = 2**19
_Env = dict[core.Var, Array]


def _flat(jaxpr: Jaxpr) -> Flat:
    return flatten(
        jaxpr, lambda eqn: inner if (inner := callee(eqn)) and not is_check(inner) else None
    )


def _calls_out(eqn: Eqn) -> bool:
    name = eqn.primitive.name
    if _compat.has_effects(eqn) or name.endswith("callback") or name == "ffi_call":
        return True
    return not failure(eqn) and any(map(_has_call_out, _compat.inner_jaxprs(eqn)))


@_compat.weakref_lru_cache
def _has_call_out(jaxpr: Jaxpr) -> bool:
    return any(map(_calls_out, body_of(jaxpr).eqns))


@_compat.weakref_lru_cache
def _can_be_quiet(jaxpr: Jaxpr) -> bool:
    """Whether some way through its branches has no callback."""
    return all(
        eqn.primitive.name == "cond" and any(map(_can_be_quiet, eqn.params["branches"]))
        for eqn in filter(_calls_out, _flat(jaxpr).eqns)
    )


def zeros_of(avals: Sequence[Aval]) -> list[Array]:
    return [_compat.weak_as(jnp.zeros(x.shape, x.dtype), x) for x in avals]


def _run(eqns: Sequence[Eqn], env: _Env) -> None:
    for eqn in eqns:
        found = _compat.bind_again(eqn, lookup(env, eqn.invars), eqn.params)
        env.update(zip(eqn.outvars, found, strict=True))


def _run_quietly(eqns: Sequence[Eqn], env: _Env) -> Array:
    """It returns whether it has left out a callback, after which some values are wrong."""
    skipped = jnp.bool_(False)
    for eqn in eqns:
        if _calls_out(eqn):
            which, *operands = lookup(env, eqn.invars)
            branches = [functools.partial(_quiet_branch, x) for x in eqn.params["branches"]]
            skips, found = lax.switch(which, branches, *operands)
            env.update(zip(eqn.outvars, found, strict=True))
            skipped |= skips
        else:
            _run([eqn], env)
    return skipped


def _quiet_branch(jaxpr: Jaxpr, *args: Array) -> tuple[Array, list[Array]]:
    if not _can_be_quiet(jaxpr):
        return jnp.bool_(True), zeros_of(jaxpr.out_avals)
    flat = _flat(jaxpr)
    env = flat.constants | dict(zip(flat.inputs, args, strict=True))
    return _run_quietly(flat.eqns, env), lookup(env, flat.outputs)


class _Step:
    """A loop's body, and the `rest` of it that a step with a callback runs afterwards.

    Attributes:
        is_late: Whether each result depends on a branch that may call back.
        handed: The values of the step that the rest takes, apart from the loop's constants.
    """

    def __init__(self, body: Jaxpr, constants: int) -> None:
        self.flat = flat = _flat(body)
        late: set[core.Var] = set()
        follows = []
        for eqn in flat.eqns:
            follows.append(_calls_out(eqn) or not late.isdisjoint(variables(eqn.invars)))
            late.update(eqn.outvars if follows[-1] else ())
        self.is_late = [isinstance(x, core.Var) and x in late for x in flat.outputs]
        self.is_safe = not any(map(_may_fail, pick(flat.eqns, follows)))
        # What only the callbacks need is left to the rest.
        tests = [eqn.invars[0] for eqn in flat.eqns if _calls_out(eqn)]
        givers = [x if x.outvars else x.replace(effects=set()) for x in flat.eqns]
        is_early = needed(givers, [*flat.outputs, *tests])
        self.rest = [x for x, a, b in zip(flat.eqns, follows, is_early, strict=True) if a or not b]
        known = {
            *flat.constants,
            *flat.inputs[:constants],
            *(x for e in self.rest for x in e.outvars),
        }
        used = (x for eqn in self.rest for x in variables(eqn.invars))
        self.handed = list(dict.fromkeys(x for x in used if x not in known))

    def quietly(self, args: Sequence[Array]) -> tuple[Array, list[Array], list[Array]]:
        env = self.flat.constants | dict(zip(self.flat.inputs, args, strict=True))
        skipped = _run_quietly(self.flat.eqns, env)
        return skipped, lookup(env, self.flat.outputs), lookup(env, self.handed)

    def finish(self, constants: Sequence[Array], handed: Sequence[Array]) -> list[Array]:
        """The late results."""
        env = self.flat.constants | dict(zip(self.flat.inputs, constants, strict=False))
        env.update(zip(self.handed, handed, strict=True))
        _run(self.rest, env)
        return lookup(env, pick(self.flat.outputs, self.is_late))


def _may_fail(eqn: Eqn) -> bool:
    """Whether an equation could raise, or never end, on values that a quiet step has wrong."""
    inside = (x for jaxpr in _compat.inner_jaxprs(eqn) for x in _compat.equations(jaxpr))
    return any(x.primitive.name == "while" or failure(x) for x in (eqn, *inside))


@dataclasses.dataclass(frozen=True)
class Paused:
    """`whole(run_quiet, *operands)` is the loop, where `run_quiet` does what `quiet` does."""

    quiet: Jaxpr
    whole: Callable[..., list[Array]]


def _paused_while(
    step: _Step, avals: Sequence[Aval], test: Jaxpr, tested: int, fixed: int
) -> Paused:
    """The operands are the constants of the test, those of the body, and the carries."""

    def quiet(*args: Array) -> list[Array]:
        def goes_on(state: tuple) -> Array:
            return ~state[0] & call(test, *args[:tested], *state[1])[0]

        start = jnp.bool_(False), [*args[fixed:]], zeros_of([x.aval for x in step.handed])
        skipped, carries, handed = lax.while_loop(
            goes_on, lambda state: step.quietly([*args[tested:fixed], *state[1]]), start
        )
        return [skipped, *carries, *handed]

    def whole(run_quiet: Callable, *args: Array) -> list[Array]:
        def stretch(state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
            skipped, *found = run_quiet(*args[:fixed], *state[1])
            carries, handed = found[: len(state[1])], found[len(state[1]) :]
            finish = functools.partial(step.finish, args[tested:fixed], handed)
            late = lax.cond(skipped, finish, lambda: pick(carries, step.is_late))
            return skipped, spread(late, step.is_late, carries)

        return lax.while_loop(lambda state: state[0], stretch, (jnp.bool_(True), [*args[fixed:]]))[
            1
        ]

    return Paused(trace(quiet, avals), whole)


def _paused_scan(
    step: _Step, avals: Sequence[Aval], counts: tuple[int, int], length: int, reverse: bool
) -> Paused:
    fixed, carried = counts
    rows = [cast(core.ShapedArray, x.aval) for x in step.flat.outputs[carried:]]
    size = min(max(_BLOCK_BYTES // max(sum(map(_compat.nbytes, rows)), 1), 1), length)

    def position(i: Array) -> Array:
        return length - 1 - i if reverse else i

    def first_row(i: Array) -> Array:
        """That of the block for the steps from `i` on."""
        return jnp.maximum(length - size - i, 0) if reverse else jnp.minimum(i, length - size)

    def quiet(begin: Array, *args: Array) -> list[Array]:
        xs, blocks = args[fixed + carried : len(avals)], args[len(avals) :]
        end = jnp.minimum(begin, length - size) + size

        def advance(state: tuple) -> tuple:
            _, i, carries, blocks, _ = state
            row = [lax.dynamic_index_in_dim(x, position(i), keepdims=False) for x in xs]
            skipped, found, handed = step.quietly([*args[:fixed], *carries, *row])
            blocks = _with_rows(blocks, found[carried:], position(i) - first_row(begin))
            return skipped, i + 1, found[:carried], blocks, handed

        unknown = zeros_of([x.aval for x in step.handed])
        start = jnp.bool_(False), begin, [*args[fixed:][:carried]], [*blocks], unknown
        skipped, i, *lists = lax.while_loop(lambda s: ~s[0] & (s[1] < end), advance, start)
        return [skipped, i, *(x for found in lists for x in found)]

    def whole(run_quiet: Callable, *args: Array) -> list[Array]:
        def stretch(state: tuple) -> tuple:
            begin, carries, ys = state
            blocks = [lax.dynamic_slice_in_dim(y, first_row(begin), size) for y in ys]
            skipped, i, *found = run_quiet(
                begin, *args[:fixed], *carries, *args[fixed + carried :], *blocks
            )
            results, handed = found[: len(step.is_late)], found[len(step.is_late) :]
            blocks, last = results[carried:], position(i - 1) - first_row(begin)
            results[carried:] = [lax.dynamic_index_in_dim(x, last, keepdims=False) for x in blocks]
            finish = functools.partial(step.finish, args[:fixed], handed)
            late = lax.cond(skipped, finish, lambda: pick(results, step.is_late))
            results = spread(late, step.is_late, results)
            blocks = _with_rows(blocks, results[carried:], last)
            pairs = zip(ys, blocks, strict=True)
            ys = [lax.dynamic_update_slice_in_dim(y, x, first_row(begin), 0) for y, x in pairs]
            return i, results[:carried], ys

        ys = [jnp.zeros((length, *x.shape), x.dtype) for x in rows]
        start = jnp.int32(0), [*args[fixed:][:carried]], ys
        _, carries, ys = lax.while_loop(lambda state: state[0] < length, stretch, start)
        return [*carries, *ys]

    blocks = [core.ShapedArray((size, *x.shape), x.dtype) for x in rows]
    return Paused(trace(quiet, [core.ShapedArray((), np.int32), *avals, *blocks]), whole)


def _with_rows(blocks: Sequence[Array], rows: Sequence[Array], at: Array) -> list[Array]:
    return [lax.dynamic_update_index_in_dim(x, y, at, 0) for x, y in zip(blocks, rows, strict=True)]


@_compat.weakref_lru_cache
def _paused(
    body: Jaxpr, avals: tuple[Aval, ...], test: Jaxpr | None, *layout: int
) -> Paused | None:
    try:
        with _compat.internal_tracing():
            if not (step := _Step(body, layout[0])).is_safe:
                return None
            if test:
                return _paused_while(step, avals, test, layout[1], sum(layout))
            return _paused_scan(step, avals, (layout[0], layout[1]), layout[2], bool(layout[3]))
    except Exception as error:
        fault("a loop with a callback", current_line(), error)
        return None


def paused(eqn: Eqn) -> Paused | None:
    """A loop in that form, if it has callbacks and all of them are in branches."""
    name, params = eqn.primitive.name, eqn.params
    body = params.get(LOOP_BODIES.get(name, ""))
    if body is None or not _has_call_out(body) or not _can_be_quiet(body):
        return None
    avals = tuple(x.aval for x in eqn.invars)
    if not all(map(_compat.is_meshless_array, avals)):
        return None
    if name == "scan":
        layout = *_compat.scan_counts(eqn), params["length"], params["reverse"]
        return _paused(body, avals, None, *layout) if 1 < params["length"] < 2**31 else None
    test = params["cond_jaxpr"]
    if _has_call_out(test) or any(map(_may_fail, body_of(test).eqns)) or test.out_avals[0].shape:
        return None
    return _paused(body, avals, test, params["body_nconsts"], params["cond_nconsts"])
