"""Trace a call of the user's function, and apply the jaxpr with some way to take its gradient."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Self

import jax
from jaxtyping import Array, PyTree

from jaxext import _compat
from jaxext._compat import Jaxpr, makes_refs
from jaxext._jaxprs.calls import function_name
from jaxext._jaxprs.effects import obstacle_to_rerun, without_refs
from jaxext._jaxprs.routine import refuse_reverse_mode
from jaxext._jaxprs.tracing import body_of, call, lift_constants, trace_with, with_body
from jaxext._jaxprs.trees import Skeleton
from jaxext.axes._trees import take_arrays
from jaxext.budgets._state import purify
from jaxext.loops.interface import reversible, with_reverse_mode

Bind = Callable[[Jaxpr, Sequence[Array]], list[Array]]


@dataclasses.dataclass(frozen=True)
class TracedCall:
    """A jaxpr of all the arrays that a call reads, those arrays, and the form of its result."""

    name: str
    jaxpr: Jaxpr
    arrays: list[Array]
    skeleton: Skeleton
    write_back: Callable[[PyTree], None] | None = None

    @classmethod
    def of(cls, run: Callable[[], PyTree], given: PyTree, name: str) -> Self:
        """The arrays keep their order in `given`, as their gradients will. XLA's schedule depends
        on it."""
        with reversible(), jax.disable_jit(False):
            traced, skeleton = trace_with(lambda: take_arrays(run(), scalars=False), [])
        jaxpr, arrays = lift_constants(traced)
        places = {id(x): k for k, x in enumerate(jax.tree.leaves(given))}
        order = sorted(range(len(arrays)), key=lambda k: places.get(id(arrays[k]), -1))
        body, arrays = body_of(jaxpr), [arrays[k] for k in order]
        jaxpr = with_body(jaxpr, body.replace(invars=[body.invars[k] for k in order]))
        if makes_refs(jaxpr) and not obstacle_to_rerun(jaxpr):
            jaxpr = _compat.without_local_refs(jaxpr)
        return cls(name, with_reverse_mode(jaxpr), arrays, skeleton)

    @classmethod
    def of_call(cls, fn: Callable, args: tuple[PyTree, ...], kwargs: dict[str, PyTree]) -> Self:
        """One that may change Flax NNX objects. `finish` gives its result, and changes them."""
        run, write_back = purify(fn, args, kwargs)
        traced = cls.of(run, (fn, args, kwargs), f"`{function_name(fn)}`")
        return dataclasses.replace(traced, write_back=write_back)

    def finish(self, outputs: Sequence[Array]) -> PyTree:
        assert self.write_back
        result, changed = self.skeleton.fill(outputs)
        self.write_back(changed)
        return result

    def apply(self, bind: Bind, arrays: Sequence[Array], insists: bool = True) -> list[Array]:
        """If the function cannot run again, its gradient is an error where the caller `insists`."""

        def go(jaxpr: Jaxpr, arrays: Sequence[Array]) -> list[Array]:
            pure = without_refs(jaxpr)
            if pure.jaxpr is not jaxpr:
                inner = with_reverse_mode(pure.jaxpr)
                return pure.apply(lambda *values: go(inner, values), arrays)
            if obstacle := obstacle_to_rerun(jaxpr):
                error = NotImplementedError(
                    f"{self.name} {obstacle.replace('the loop', 'it')}, so it cannot be run again "
                    "for its gradient. Pass that state as an argument and a result, or do that "
                    "part outside."
                )
                found = call(jaxpr, *arrays)
                return refuse_reverse_mode(found, error) if insists else found
            if not any(isinstance(x, _compat.core.Tracer) for x in arrays):
                return call(jaxpr, *arrays)
            return bind(jaxpr, arrays)

        return go(self.jaxpr, arrays)
