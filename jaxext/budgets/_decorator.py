"""The `checkpoint` decorator."""

import functools
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar, overload

import jax
from jaxtyping import Array, PyTree

from jaxext import _compat
from jaxext._compat import Jaxpr, makes_refs
from jaxext._jaxprs.calls import function_name
from jaxext._jaxprs.effects import obstacle_to_rerun, without_refs
from jaxext._jaxprs.fit import budget_in_bytes
from jaxext._jaxprs.routine import refuse_reverse_mode
from jaxext._jaxprs.tracing import body_of, call, lift_constants, trace_with, with_body
from jaxext._jaxprs.trees import Skeleton
from jaxext.axes._trees import take_arrays
from jaxext.budgets._planner import Budget
from jaxext.budgets._state import purify
from jaxext.fusion._decorator import stays_outside
from jaxext.loops.interface import observe, report, reversible, with_reverse_mode

_P = ParamSpec("_P")
_R = TypeVar("_R")


def trace_call(run: Callable[[], PyTree], given: PyTree) -> tuple[Jaxpr, list[Array], Skeleton]:
    """A jaxpr of all the arrays that `run` reads, those arrays, and the form of its result.

    They keep their order in `given`, as their gradients will. XLA's schedule depends on it.
    """
    with reversible():
        traced, skeleton = trace_with(lambda: take_arrays(run(), scalars=False), [])
    jaxpr, arrays = lift_constants(traced)
    places = {id(x): k for k, x in enumerate(jax.tree.leaves(given))}
    order = sorted(range(len(arrays)), key=lambda k: places.get(id(arrays[k]), -1))
    body, arrays = body_of(jaxpr), [arrays[k] for k in order]
    jaxpr = with_body(jaxpr, body.replace(invars=[body.invars[k] for k in order]))
    if makes_refs(jaxpr) and not obstacle_to_rerun(jaxpr):
        jaxpr = _compat.without_local_refs(jaxpr)
    return with_reverse_mode(jaxpr), arrays, skeleton


def apply(budget: Budget, jaxpr: Jaxpr, arrays: Sequence[Array]) -> list[Array]:
    pure = without_refs(jaxpr)
    if pure.jaxpr is not jaxpr:
        inner = with_reverse_mode(pure.jaxpr)
        return pure.apply(lambda *values: apply(budget, inner, values), arrays)
    if obstacle := obstacle_to_rerun(jaxpr):
        error = NotImplementedError(
            f"{budget.name} {obstacle.replace('the loop', 'it')}, so it cannot be run again for "
            "its gradient. Pass that state as an argument and a result, or do that part outside."
        )
        return refuse_reverse_mode(call(jaxpr, *arrays), error)
    if not any(isinstance(x, _compat.core.Tracer) for x in arrays):
        return call(jaxpr, *arrays)
    return budget.bind(jaxpr, arrays)


def _call(fn: Callable[..., _R], nbytes: int, /, *args: PyTree, **kwargs: PyTree) -> _R:
    run, write_back = purify(fn, args, kwargs)
    budget = Budget(f"`{function_name(fn)}`", nbytes)
    with observe(), jax.disable_jit(False):
        jaxpr, arrays, skeleton = trace_call(run, (fn, args, kwargs))
    report((budget, jaxpr, arrays))
    result, changed = skeleton.fill(apply(budget, jaxpr, arrays))
    write_back(changed)
    return result


@overload
def checkpoint(fn: Callable[_P, _R], /, *, memory_budget: int | str) -> Callable[_P, _R]: ...
@overload
def checkpoint(
    fn: None = None, /, *, memory_budget: int | str
) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]: ...


def checkpoint(
    fn: Callable[_P, _R] | None = None, /, *, memory_budget: int | str
) -> Callable[_P, _R] | Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Fit the gradient of any function into a memory budget. It is a decorator or a plain call.

    It plans straight-line code and loops together, recomputes as little as fits, and has XLA
    confirm the plan. No value or derivative changes. `jx.remat_report` shows the plan.

    ```python
    @jx.checkpoint(memory_budget="1MiB")
    def loss(rate):
        step = lambda _, x: x + 1e-3 * jnp.sin(rate * x)
        return jax.lax.fori_loop(0, 1000, step, jnp.ones(4096)).sum()

    jax.jit(jax.grad(loss))(1.0)
    ```

    Args:
        fn: A function, a method or a module. Flax NNX objects that it takes may change their state.
        memory_budget: The most temporary memory that the gradient may take on one device: a
            number of bytes, or a string such as `"2GiB"`. If nothing fits, the gradient raises a
            `ValueError` that gives the smallest budget that would.
    """
    nbytes = budget_in_bytes(memory_budget)
    if fn is None:
        return lambda fn: checkpoint(fn, memory_budget=nbytes)
    if not callable(fn):
        raise TypeError(
            f"checkpoint: `fn` must be a function, but it is {fn!r}. Write "
            "`@jx.checkpoint(memory_budget='2GiB')`."
        )

    @functools.wraps(fn, updated=())
    def within_budget(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        return _call(fn, nbytes, *args, **kwargs)

    # XLA must count the kernels' scratch, so `jx.fuse` goes inside in whichever order they stand.
    stays_outside[within_budget] = checkpoint(memory_budget=nbytes), fn
    return within_budget
