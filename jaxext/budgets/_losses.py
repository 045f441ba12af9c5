"""Find the losses inside a step: the functions that it marks, and those that it gives to `grad`.

What happens to one depends on the code around it, so the mode is part of the key of JAX's caches.
"""

import contextlib
import contextvars
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Literal

import jax
from jaxtyping import PyTree

from jaxext import _compat
from jaxext.budgets._calls import Bind, TracedCall
from jaxext.budgets._remat import in_blocks

#: Which losses get JAX's `checkpoint` on each block: none, the marked ones, or all.
Blocks = Literal["none", "marked", "all"]

#: A `Blocks`, or the number of an attempt to plan a step.
_mode = jax.make_user_context("marked")
_attempts = itertools.count()
#: For that attempt, what plans a loss, and what happens to the losses inside one.
_planning = contextvars.ContextVar[tuple[Bind, Blocks]]("planning")


def with_blocks(which: Blocks) -> contextlib.AbstractContextManager[object]:
    if which == "all":
        _watch_gradients()
    return _mode(which)


def call_loss(fn: Callable, is_marked: bool, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
    mode: Blocks | int = _mode.value
    if mode == "none" or (mode == "marked" and not is_marked):
        return fn(*args, **kwargs)
    bind, inner = _planning.get() if isinstance(mode, int) else (in_blocks, mode)
    with with_blocks(inner):
        traced = TracedCall.of_call(fn, args, kwargs)
        return traced.finish(traced.apply(bind, traced.arrays, insists=False))


@functools.cache
def _watch_gradients() -> None:
    def wrap(fn: Callable) -> Callable:
        return fn if _mode.value in ("none", "marked") else functools.partial(call_loss, fn, False)

    _compat.intercept_gradients(wrap)


@contextlib.contextmanager
def planning(bind: Bind, inner: Blocks) -> Iterator[None]:
    """Apply each outermost loss with `bind`."""
    _watch_gradients()
    token = _planning.set((bind, inner))
    try:
        with _mode(next(_attempts)):
            yield
    finally:
        _planning.reset(token)
