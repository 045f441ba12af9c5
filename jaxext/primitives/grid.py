"""A program's place in the grid, and conditional execution."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Int32

from jaxext import _compat
from jaxext.extend import Primitive
from jaxext.primitives import indexing

_GRID: contextvars.ContextVar[tuple[int, ...] | None] = contextvars.ContextVar("grid", default=None)


@contextlib.contextmanager
def tracing_grid(grid: tuple[int, ...]) -> Iterator[None]:
    """Mark that a kernel's body is being traced for this grid."""
    token = _GRID.set(grid)
    try:
        yield
    finally:
        _GRID.reset(token)


def is_in_kernel() -> bool:
    """Whether the body of a kernel, ours or Pallas's, is being traced."""
    return _GRID.get() is not None or _compat.is_in_pallas_kernel()


def check_axis(name: str, axis: object, grid: tuple[int, ...] | None) -> int:
    if grid is None:
        raise RuntimeError(f"{name} was called outside a kernel. Call it in a `jx.kernel` body.")
    if not isinstance(axis, int | np.integer) or not 0 <= axis < len(grid):
        raise ValueError(
            f"{name}: `axis` is {axis!r}, but the grid {grid} has {len(grid)} axes. "
            "Pass a Python integer below that, or give the kernel a `grid` with more axes."
        )
    return int(axis)


def _define(name: str) -> Primitive:
    """A primitive that only a kernel's importer can evaluate. With no inputs, it needs no rules
    for transformations."""
    primitive = Primitive(name)
    primitive.def_abstract_eval(lambda *, axis: _compat.array_type((), np.int32))
    primitive.def_impl(lambda *, axis: check_axis(name, axis, None))
    primitive.def_lowering(lambda ctx, *, axis: check_axis(name, axis, None))
    return primitive


program_id_p = _define("program_id")
num_programs_p = _define("num_programs")


def program_id(axis: int) -> Int32[Array, ""]:
    """The running program's position along an axis of the grid."""
    return program_id_p.bind(axis=check_axis("program_id", axis, _GRID.get()))


def num_programs(axis: int) -> Int32[Array, ""]:
    """The length of an axis of the grid."""
    return num_programs_p.bind(axis=check_axis("num_programs", axis, _GRID.get()))


def when(cond: ArrayLike) -> Callable[[Callable[[], None]], None]:
    """A decorator that runs a function at once, if `cond` holds.

    ```python
    ref = jax.new_ref(jnp.zeros(()))

    @jx.when(ref[...] == 0)
    def _():
        ref[...] = 1.0
    ```
    """
    indexing.refuse_ref("when", "cond", cond)
    if np.shape(cond):
        raise ValueError(
            f"when: `cond` must be a scalar, but it has shape {np.shape(cond)}. "
            "Reduce it with `.any()`, or pass it as the `mask` of a store."
        )

    def run(body: Callable[[], None]) -> None:
        def effects() -> None:
            if body() is not None:
                raise TypeError("when: the function returned a value. Use `jax.lax.cond` for that.")

        if not isinstance(cond, bool | np.bool_):
            lax.cond(jnp.asarray(cond, bool), effects, lambda: None)
        elif cond:
            effects()

    return run
