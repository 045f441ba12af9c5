"""The `checkpoint` decorator."""

import functools
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar, cast, overload

import jax
from jaxtyping import PyTree

from jaxext import _compat
from jaxext._compiler.ir.manager import paused_collection
from jaxext._jaxprs.fit import budget_in_bytes
from jaxext.budgets._calls import TracedCall
from jaxext.budgets._gradients import backward_passes
from jaxext.budgets._losses import Blocks, call_loss, with_blocks
from jaxext.budgets._planner import Budget
from jaxext.budgets._step import BudgetedStep, fit_step
from jaxext.fusion._decorator import stays_outside
from jaxext.loops.interface import is_observed, observe, report

_P = ParamSpec("_P")
_R = TypeVar("_R")


def _donated(name: str, args: Sequence[PyTree], positions: Sequence[int]) -> set[int]:
    """The ids of the arrays in some arguments."""
    if missing := [k for k in positions if not -len(args) <= k < len(args)]:
        raise ValueError(
            f"checkpoint: `donate_argnums` has {missing[0]}, but {name} got {len(args)} "
            "arguments by position. Pass those that are donated by position."
        )
    return {id(x) for k in positions for x in jax.tree.leaves(args[k])}


def _call(
    fn: Callable[..., _R], nbytes: int, donates: Sequence[int], /, *args: PyTree, **kwargs: PyTree
) -> _R:
    def trace() -> TracedCall:
        with observe():
            return TracedCall.of_call(fn, args, kwargs)

    def trace_with(blocks: Blocks) -> TracedCall:
        with with_blocks(blocks):
            return trace()

    traced = trace_with("none")
    budget = Budget(traced.name, nbytes).at(traced.arrays)
    donated, is_step = _donated(traced.name, args, donates), bool(backward_passes(traced.jaxpr))
    if _compat.is_differentiating() or is_observed():
        traced = trace_with("marked") if is_step else traced
    elif is_step or donates:
        if not any(isinstance(x, _compat.core.Tracer) for x in traced.arrays):
            return _run_now(BudgetedStep(budget, trace, set()), traced)
        traced = fit_step(BudgetedStep(budget, trace, donated), traced)[0]
    budget = budget.at(traced.arrays)
    report((budget, traced.jaxpr, traced.arrays))
    return traced.finish(traced.apply(budget.bind, budget.setting.pinned(traced.arrays)))


def _run_now(step: BudgetedStep, written: TracedCall) -> PyTree:
    """Outside `jit` nothing is donated, and only a compiled step keeps to its budget."""
    traced = fit_step(step, written)[0]
    run = jax.jit(lambda *args: traced.apply(step.budget.bind, args))
    return traced.finish(run(*traced.arrays))


def _positions(argnums: object) -> tuple[int, ...]:
    found = tuple(argnums) if isinstance(argnums, list | tuple | range) else (argnums,)
    if not all(type(k) is int for k in found):
        raise TypeError(
            f"checkpoint: `donate_argnums` is {argnums!r}. Give the position of an argument, or a "
            "tuple of positions, as for `jax.jit`."
        )
    return cast(tuple[int, ...], found)


@overload
def checkpoint(
    fn: Callable[_P, _R],
    /,
    *,
    memory_budget: int | str | None = None,
    donate_argnums: int | Sequence[int] = (),
) -> Callable[_P, _R]: ...
@overload
def checkpoint(
    fn: None = None,
    /,
    *,
    memory_budget: int | str | None = None,
    donate_argnums: int | Sequence[int] = (),
) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]: ...


def checkpoint(
    fn: Callable[_P, _R] | None = None,
    /,
    *,
    memory_budget: int | str | None = None,
    donate_argnums: int | Sequence[int] = (),
) -> Callable[_P, _R] | Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Fit a training step, or the gradient of a loss, into a memory budget.

    It plans straight-line code and loops together, recomputes as little as fits, and has XLA
    confirm the plan. No value or derivative changes. It is a decorator or a plain call.

    ```python
    def loss(rate):
        step = lambda _, x: x + 1e-3 * jnp.sin(rate * x)
        return jax.lax.fori_loop(0, 1000, step, jnp.ones(4096)).sum()

    @jx.checkpoint(memory_budget="1MiB", donate_argnums=0)
    def train(rate):
        return rate - 1e-6 * jax.grad(loss)(rate)

    jax.jit(train, donate_argnums=0)(jnp.float32(1))
    ```

    Args:
        fn: A function, a method or a module. If it takes gradients inside, it is a step, and the
            budget is for all of it. Otherwise the budget is for its gradient. Flax NNX objects
            that it takes may change their state.
        memory_budget: The most temporary memory on one device: a number of bytes, or a string
            such as `"2GiB"`. If nothing fits, a `ValueError` gives the smallest budget that would.
            With `None`, `fn` is a loss that takes what the step around it leaves. Outside any
            step, each of its blocks is recomputed.
        donate_argnums: The arguments of a step that the caller's `jit` donates.
    """
    nbytes = None if memory_budget is None else budget_in_bytes(memory_budget)
    donates = _positions(donate_argnums)
    if donates and nbytes is None:
        raise ValueError("checkpoint: `donate_argnums` is for a step. Give it a `memory_budget`.")
    if fn is None:
        return lambda fn: checkpoint(fn, memory_budget=nbytes, donate_argnums=donates)
    if not callable(fn):
        raise TypeError(
            f"checkpoint: `fn` must be a function, but it is {fn!r}. Write "
            "`@jx.checkpoint(memory_budget='2GiB')`."
        )

    @functools.wraps(fn, updated=())
    def within_budget(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if nbytes is None:
            return call_loss(fn, True, *args, **kwargs)
        with paused_collection():
            return _call(fn, nbytes, donates, *args, **kwargs)

    # XLA must count the kernels' scratch, so `jx.fuse` goes inside in whichever order they stand.
    stays_outside[within_budget] = checkpoint(memory_budget=nbytes, donate_argnums=donates), fn
    return within_budget
