"""`while_loop`: `lax.while_loop` with reverse mode."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike

from jaxext import _compat
from jaxext._compat import Eqn, Jaxpr, ad_util
from jaxext._jaxprs.barriers import late
from jaxext._jaxprs.calls import TRANSPARENT_CALLS, is_library_call
from jaxext._jaxprs.costs import device_bytes
from jaxext._jaxprs.effects import (
    as_rerun,
    obstacle_to_rerun,
    without_refs,
)
from jaxext._jaxprs.masks import Mask, compact, pick, present, spread
from jaxext._jaxprs.routine import routine_p
from jaxext._jaxprs.tracing import call, is_inexact, lift_constants, result_types, trace, types
from jaxext.axes._array import NamedArray
from jaxext.axes._axis import Axis
from jaxext.axes._trees import Sliced, take_arrays
from jaxext.loops import _schedule
from jaxext.loops._body import Body, trace_body
from jaxext.loops._budget import Planner, counts
from jaxext.loops._derivatives import refuse_reverse_mode
from jaxext.loops._fit import Seed, fit, margin, measure, nothing_fits
from jaxext.loops._loop import Loop
from jaxext.loops._masking import (
    Guarded,
    diverges_over_devices,
    masked_while,
    sums_over_devices,
)
from jaxext.loops._online import Arrays, Chunking, Online, OnlineSaved
from jaxext.loops._passes import Cotangents, Planned
from jaxext.loops._policy import Remat, as_policy
from jaxext.loops._step import NOTHING
from jaxext.loops._transposition import cannot_rerun_while, reversible

_Carry = TypeVar("_Carry")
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
        test = lambda carries: call(cond, *args[: self.n], *carries)[0]
        step = lambda carries: call(body, *consts, *carries)
        return Online(test, step, self.schedule, sums_over_devices(self.loop.step)), init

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


def options(source: While, planner: Planner) -> Iterator[WhileOption]:
    """Schedules from the least memory to the most, or the one that was asked for."""
    loop = source.loop
    state, length = device_bytes(loop.step.out_avals) + 1, loop.length
    working = planner.costs(NOTHING).working + 2 * state
    # The number of steps is a guess, so the stack is always deep enough for many more.
    pairs = [(1, slots) for slots in range(1, 8)] + [(n, 8) for n in counts(8, 2)]
    pairs += [(n, 16) for n in (*counts(length, 4), length)]
    for chunk, slots in [source.rule] if isinstance(source.rule, Chunking) else pairs:
        stored, chunks = (chunk + slots + 1) * state, -(-length // chunk)
        work = 2 + _schedule.advances(chunks, slots + 1) / chunks
        yield WhileOption(Chunking(chunk, slots), stored + working, stored, work)


def _plan(source: While, wrt: Mask) -> WhileSweeps | None:
    loop, rule = source.loop, source.rule
    planner = Planner(loop, wrt[source.eqn.params["cond_nconsts"] :])
    if not any(loop.perturbed(planner.wrt)[1]):
        return None
    if not isinstance(rule, int):
        chunk, slots = rule or Chunking.default(device_bytes(loop.step.out_avals))
        return WhileSweeps(source, planner, Chunking(min(chunk, source.max_steps or chunk), slots))
    found, avals = list(options(source, planner)), [x.aval for x in source.eqn.invars]

    def memory_of(option: WhileOption) -> int:
        sweeps, outputs = WhileSweeps(source, planner, option.schedule), loop.step.out_avals
        measured = measure(sweeps, wrt, avals, outputs, [Seed.LOSS] * len(outputs))
        return margin(outputs) + (measured or option.memory + planner.costs(NOTHING).headroom)

    within = lambda allowance: (x for x in found if x.memory <= allowance)
    propose = lambda allowance: min(within(allowance), key=lambda x: x.work, default=None)
    best = fit(rule, propose, lambda: found[:1], memory_of)
    if best.memory > rule:
        raise nothing_fits("the `while_loop`", rule, best)
    return WhileSweeps(source, planner, best.plan.schedule)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class WhileRoutine(Planned):
    source: While


def _obstacle(eqn: Eqn) -> str | None:
    found = (obstacle_to_rerun(eqn.params[key]) for key in ("cond_jaxpr", "body_jaxpr"))
    return next(filter(None, found), None)


def _as_routine(eqn: Eqn, rule: Chunking | int | None, max_steps: int | None) -> Eqn:
    def rebind(other: Jaxpr, args: Sequence[Array]) -> Arrays:
        return call(with_reverse_mode(other, rule, max_steps), *args)

    def with_twin(jaxpr: Jaxpr, guarded: Callable[[], Jaxpr], is_step: bool) -> Eqn:
        def smooth(*args: Array) -> Arrays:
            with reversible():
                return rebind(guarded(), args)

        params = {"jaxpr": jaxpr, "routine": Guarded.of(jaxpr, smooth, is_step)}
        return eqn.replace(primitive=routine_p, params=params)

    if isinstance(old := eqn.params.get("routine"), Guarded):
        inner = eqn.params["jaxpr"]
        converted = with_reverse_mode(inner, rule, max_steps)
        if converted is inner:
            return eqn
        return with_twin(converted, functools.partial(old.guarded, inner), old.is_step)
    if eqn.primitive is not lax.while_p or _obstacle(eqn):
        return eqn
    run = lambda *args: _compat.bind_again(eqn, args, eqn.params)
    jaxpr = trace(run, [x.aval for x in eqn.invars])
    if diverges_over_devices(eqn.params):
        return with_twin(jaxpr, functools.partial(masked_while, eqn.params), False)
    source = While(eqn, rule, max_steps)
    routine = WhileRoutine.of(
        "while_loop", jaxpr, functools.partial(_plan, source), rebind, source=source
    )
    return eqn.replace(primitive=routine_p, params={"jaxpr": jaxpr, "routine": routine})


def with_reverse_mode(
    jaxpr: Jaxpr, rule: Chunking | int | None = None, max_steps: int | None = None
) -> Jaxpr:
    """The jaxpr, with a `while_loop` of ours for each of JAX's."""
    enters = lambda eqn: eqn.primitive.name in _TRANSPARENT and not is_library_call(eqn)
    convert = functools.partial(_as_routine, rule=rule, max_steps=max_steps)
    return _compat.map_equations(jaxpr, convert, enters)


def _rule(remat: Remat, max_steps: int | None) -> Chunking | int | None:
    if remat is None:
        return None
    policy = as_policy(remat)
    saves = policy.save_block_internals
    offloads = (
        "offload" in (policy.save_carries, policy.save_inputs) or policy.offload_block_internals
    )
    if offloads or not isinstance(saves, bool):
        raise ValueError(
            f"`remat` is {remat!r}, but a `while_loop` keeps only carries, on the device. Use a "
            "size such as '1MiB', 'full', or ScanCheckpointPolicy(checkpoints=k)."
        )
    if isinstance(policy.memory_budget, int):
        return policy.memory_budget
    if policy.checkpoints:
        return Chunking(1, max(policy.checkpoints - 1, 1))
    if not policy.save_carries:
        return Chunking(1, max((max_steps or 2**24).bit_length(), 1))
    if max_steps is None:
        raise ValueError(
            f"With `remat={remat!r}` the memory depends on the number of steps, so `max_steps` "
            "must be given. Or leave `remat` out, which needs no bound."
        )
    most = max(max_steps, 1)
    blocks = math.isqrt(most) if policy.nested is True else min(policy.nested or 1, most)
    return Chunking(-(-most // blocks), blocks)


def while_loop(
    cond: Callable[[_Carry], ArrayLike | NamedArray],
    body: Callable[[_Carry], _Carry],
    init: _Carry,
    *,
    max_steps: int | None = None,
    remat: Remat = None,
) -> _Carry:
    """`lax.while_loop`, with forward and reverse mode in bounded memory.

    It takes time for the steps that it makes, not for `max_steps`, under `vmap` too.

    ```python
    def root(a):
        return jx.while_loop(lambda r: abs(r * r - a) > 1e-5, lambda r: (r + a / r) / 2, a)

    jax.grad(root)(4.0)  # 0.25
    ```

    Args:
        cond: Whether to go on from a carry, as a bool scalar.
        body: The next carry.
        init: The first carry, which may hold named arrays and leaves that are not arrays.
        max_steps: Stop after this many steps, whatever `cond` says.
        remat: What the gradient keeps. By default that is up to 512 recent carries within 16 MiB,
            and 17 earlier ones. It may be a memory budget such as "1MiB", "full" or
            `ScanCheckpointPolicy(checkpoints=k)`, and with `max_steps` a bool or "nested".
    """
    for name, fn in (("cond", cond), ("body", body)):
        if not callable(fn):
            raise TypeError(f"`{name}` must be a function of the carry, got {fn!r}.")
    is_number = isinstance(max_steps, int | np.integer) and not isinstance(max_steps, bool)
    if max_steps is not None and not (is_number and 0 <= max_steps < 2**31):
        raise ValueError(
            f"`max_steps` must be None or a Python integer from 0 to 2**31 - 1, got {max_steps!r}. "
            "A bound that is traced belongs in `cond`."
        )
    max_steps = None if max_steps is None else int(max_steps)
    rule = _rule(remat, max_steps)
    nothing = Sliced(Axis("step", 1), [], [], take_arrays(((), {}))[1])

    def trace_from(init: _Carry) -> Body:
        with reversible():
            return trace_body(lambda carry: (body(carry), None), init, nothing)

    traced = trace_from(init)

    def test(state: tuple[Arrays, Array | None]) -> Array:
        found = take_arrays(cond(traced.carry.fill(state[0])))[0]
        if len(found) != 1 or jnp.shape(found[0]) or jnp.result_type(found[0]) != jnp.bool_:
            raise TypeError(f"`cond` must return one bool scalar, but returned {types(found)}.")
        return (
            found[0] if state[1] is None or max_steps is None else found[0] & (state[1] < max_steps)
        )

    def advance(state: tuple[Arrays, Array | None]) -> tuple[Arrays, Array | None]:
        return call(step, *traced.consts, *state[0]), None if state[1] is None else state[1] + 1

    if jax.sharding.get_abstract_mesh().manual_axes:
        # Devices that stop at different steps end with different floats, and different cotangents.
        (go,) = trace(lambda *first: [test((list(first), None))], types(traced.init)).out_avals
        axes = _compat.varying_axes(go)
        own = [_compat.vary(x, axes) if is_inexact(jax.typeof(x)) else x for x in traced.init]
        if types(own) != types(traced.init):
            traced = trace_from(traced.carry.fill(own))
    step = with_reverse_mode(traced.step)
    count = None if max_steps is None else jnp.int32(0)
    jaxpr, consts = lift_constants(
        trace(
            lambda *first: lax.while_loop(test, advance, (list(first), count))[0],
            types(traced.init),
        )
    )
    pure = without_refs(jaxpr)
    loops = (eqn for eqn in pure.jaxpr.eqns if eqn.primitive is lax.while_p)
    obstacle = next(filter(None, map(_obstacle, loops)), None)
    run = functools.partial(call, with_reverse_mode(pure.jaxpr, rule, max_steps))
    results = pure.apply(run, [*consts, *traced.init])
    if obstacle:
        results = refuse_reverse_mode(results, cannot_rerun_while(obstacle))
    return traced.carry.fill(results)
