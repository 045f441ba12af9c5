"""Both passes of a `while` equation, and the routine that takes its place."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxext import _compat
from jaxext._compat import Eqn, Jaxpr, ad_util
from jaxext._jaxprs.barriers import late
from jaxext._jaxprs.calls import TRANSPARENT_CALLS, is_library_call
from jaxext._jaxprs.costs import device_bytes
from jaxext._jaxprs.effects import as_rerun
from jaxext._jaxprs.fit import Seed, fit, margin, measure, nothing_fits
from jaxext._jaxprs.masks import Mask, compact, pick, present, spread
from jaxext._jaxprs.routine import Cotangents, routine_p
from jaxext._jaxprs.saving import NOTHING
from jaxext._jaxprs.tracing import alone, call, result_types
from jaxext.loops._planned import Planned
from jaxext.loops._policy import as_policy
from jaxext.loops._scans.loop import Loop
from jaxext.loops._scans.planner import Planner, counts
from jaxext.loops._scans.schedule import advances
from jaxext.loops._whiles import masking
from jaxext.loops._whiles.online import Arrays, Chunking, Online, OnlineSaved
from jaxext.loops._whiles.transposition import obstacle_in, reversible

#: A plan for a loop of unknown length is chosen for this many steps. No tape is longer.
GUESSED_STEPS = 512
#: Reverse mode goes into the jaxprs of these.
_TRANSPARENT = TRANSPARENT_CALLS | {"cond", "scan", "shard_map", "while"}


class WhileOption(NamedTuple):
    schedule: Chunking
    memory: int
    stored: int
    work: float


@dataclasses.dataclass(frozen=True, eq=False)
class While:
    """An equation of `lax.while_loop`. `rule` is a schedule, a budget, or None for the default."""

    eqn: Eqn
    rule: Chunking | int | None
    max_steps: int | None

    @functools.cached_property
    def loop(self) -> Loop:
        """Its body, as that of a scan."""
        body, n = self.eqn.params["body_jaxpr"], self.eqn.params["body_nconsts"]
        length = max(min(GUESSED_STEPS, self.max_steps or GUESSED_STEPS), 1)
        return Loop(body, n, len(body.out_avals), (), length, False, 1, as_policy(True), "while")


class WhileSweeps:
    """Both passes of a `While`. `planner` is for its body, and `is_part` as in `Sweeps`."""

    def __init__(
        self, source: While, planner: Planner, schedule: Chunking, is_part: bool = False
    ) -> None:
        self.late = late if is_part else lambda zeros, _: zeros
        self.loop, self.step, self.schedule = source.loop, planner.costs(NOTHING).step, schedule
        self.cond, self.n = source.eqn.params["cond_jaxpr"], source.eqn.params["cond_nconsts"]

    def _online(self, args: Sequence[Array], cond: Jaxpr, body: Jaxpr) -> tuple[Online, Arrays]:
        consts, init, _ = self.loop.inputs(args[self.n :])
        test = functools.partial(call, cond, *args[: self.n])
        step = functools.partial(call, body, *consts)
        return Online(test, step, self.schedule, masking.sums_over_devices(self.loop.step)), init

    def advance(self, args: Sequence[Array]) -> Arrays:
        counts = {"cond_nconsts": self.n, "body_nconsts": self.loop.num_consts}
        return lax.while_p.bind(*args, cond_jaxpr=self.cond, body_jaxpr=self.step.advance, **counts)

    def forward(self, args: Sequence[Array]) -> tuple[Arrays, OnlineSaved]:
        online, init = self._online(args, self.cond, self.step.advance)
        empty = online.start(init, lambda zeros: self.late(zeros, args))
        saved, final = online.advance(empty)
        return list(map(_compat.weak_as, final, result_types(self.loop.step))), saved

    def backward(
        self, args: Sequence[Array], saved: OnlineSaved, cotangents: Cotangents
    ) -> Cotangents:
        loop, pullback = self.loop, self.step.pullback(present(cotangents))
        online, _ = self._online(args, as_rerun(self.cond), self.step.rerun)
        consts, count = loop.inputs(args[self.n :])[0], sum(loop.inputs(pullback.gives)[0])

        def pull(carries: Arrays, seeds: Arrays) -> tuple[Arrays, Arrays]:
            found = call(pullback.jaxpr, *pick([*consts, *carries], self.step.reads), *seeds)
            return found[:count], found[count:]

        zeros = self.late(list(map(ad_util.zeros_like_aval, pullback.jaxpr.out_avals)), cotangents)
        given = pick(cotangents, pullback.takes)
        seeds = spread(compact(given), present(given), zeros[count:])
        totals, firsts = online.reverse(saved, pull, zeros[:count], list(map(jnp.asarray, seeds)))
        return [*[None] * self.n, *spread([*totals, *firsts], pullback.gives)]


def while_options(source: While, planner: Planner) -> Iterator[WhileOption]:
    """Schedules from the least memory to the most, or the one that was asked for."""
    loop = source.loop
    state, length = device_bytes(loop.step.out_avals) + 1, loop.length
    working = planner.costs(NOTHING).working + 2 * state
    # The number of steps is a guess, so the stack is always deep enough for many more.
    pairs = [(1, slots) for slots in range(1, 8)] + [(n, 8) for n in counts(8, 2)]
    pairs += [(n, 16) for n in (*counts(length, 4), length)]
    for chunk, slots in [source.rule] if isinstance(source.rule, Chunking) else pairs:
        stored, chunks = (chunk + slots + 1) * state, -(-length // chunk)
        work = 2 + advances(chunks, slots + 1) / chunks
        yield WhileOption(Chunking(chunk, slots), stored + working, stored, work)


def _choose_sweeps(source: While, wrt: Mask) -> WhileSweeps | None:
    loop, rule = source.loop, source.rule
    planner = Planner(loop, wrt[source.eqn.params["cond_nconsts"] :])
    if not any(loop.perturbed(planner.wrt)[1]):
        return None
    if not isinstance(rule, int):
        chunk, slots = rule or Chunking.default(device_bytes(loop.step.out_avals))
        return WhileSweeps(source, planner, Chunking(min(chunk, source.max_steps or chunk), slots))
    found, avals = list(while_options(source, planner)), [x.aval for x in source.eqn.invars]

    def memory_of(option: WhileOption) -> int:
        sweeps, outputs = WhileSweeps(source, planner, option.schedule), loop.step.out_avals
        measured = measure(sweeps, wrt, avals, outputs, [Seed.LOSS] * len(outputs))
        return margin(outputs) + (measured or option.memory + planner.costs(NOTHING).headroom)

    def propose(allowance: int) -> WhileOption | None:
        return min((x for x in found if x.memory <= allowance), key=lambda x: x.work, default=None)

    best = fit(rule, propose, lambda: found[:1], memory_of)
    if best.memory > rule:
        raise nothing_fits("the `while_loop`", rule, best)
    return WhileSweeps(source, planner, best.plan.schedule)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class WhileRoutine(Planned):
    source: While


def _as_routine(eqn: Eqn, rule: Chunking | int | None, max_steps: int | None) -> Eqn:
    def rebind(other: Jaxpr, args: Sequence[Array]) -> Arrays:
        return call(with_reverse_mode(other, rule, max_steps), *args)

    def with_twin(jaxpr: Jaxpr, guarded: Callable[[], Jaxpr], is_step: bool) -> Eqn:
        def smooth(*args: Array) -> Arrays:
            with reversible():
                return rebind(guarded(), args)

        params = {"jaxpr": jaxpr, "routine": masking.Guarded.of(jaxpr, smooth, is_step)}
        return eqn.replace(primitive=routine_p, params=params)

    if isinstance(old := eqn.params.get("routine"), masking.Guarded):
        inner = eqn.params["jaxpr"]
        converted = with_reverse_mode(inner, rule, max_steps)
        if converted is inner:
            return eqn
        return with_twin(converted, functools.partial(old.guarded, inner), old.is_step)
    if eqn.primitive is not lax.while_p or obstacle_in(eqn.params):
        return eqn
    jaxpr = alone(eqn)
    if masking.diverges_over_devices(eqn.params):
        return with_twin(jaxpr, functools.partial(masking.masked_while, eqn.params), False)
    source = While(eqn, rule, max_steps)
    routine = WhileRoutine.of(
        "while_loop", jaxpr, functools.partial(_choose_sweeps, source), rebind, source=source
    )
    return eqn.replace(primitive=routine_p, params={"jaxpr": jaxpr, "routine": routine})


def with_reverse_mode(
    jaxpr: Jaxpr, rule: Chunking | int | None = None, max_steps: int | None = None
) -> Jaxpr:
    """The jaxpr, with a `while_loop` of ours for each of JAX's."""
    convert = functools.partial(_as_routine, rule=rule, max_steps=max_steps)
    return _compat.map_equations(
        jaxpr, convert, lambda eqn: eqn.primitive.name in _TRANSPARENT and not is_library_call(eqn)
    )
