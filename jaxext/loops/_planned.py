"""A function whose reverse mode is two given passes, with all its other derivatives."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
from jaxtyping import Array

from jaxext._compat import AxisData, Jaxpr, PyTreeDef, batching
from jaxext._jaxprs.effects import Splittable, for_derivatives, quietly
from jaxext._jaxprs.fit import Passes
from jaxext._jaxprs.masks import Mask, compact, pick, present, spread
from jaxext._jaxprs.routine import (
    Batched,
    Cotangents,
    Dims,
    Duals,
    Pull,
    Routine,
    Tangents,
    pull_of,
    push,
    raiser,
    routine_p,
    vjp,
)
from jaxext._jaxprs.tracing import call
from jaxext.loops._whiles.transposition import reversible

Choice = Callable[[tuple[bool, ...]], Passes | None]
Rebind = Callable[[Jaxpr, Sequence[Array]], list[Array]]


def _pull_of(fn: Callable) -> Pull:
    """Reverse mode by JAX's own rules, and through any `lax.while_loop`."""

    def pull(args: Sequence[Array], wrt: Mask, cotangents: Sequence[Array]) -> Cotangents:
        with reversible():
            return vjp(fn, args, wrt, cotangents)[1]

    return pull


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Planned(Splittable):
    """`choose` gives the passes for the arguments in a mask, or None if no output depends on them.

    `rebind` applies a batched form of the jaxpr as a routine like this one.
    """

    choose: Choice
    rebind: Rebind

    @classmethod
    def of(cls, name: str, jaxpr: Jaxpr, choose: Choice, rebind: Rebind, **fields: object) -> Self:
        def smooth(*args: Array) -> list[Array]:
            return call(for_derivatives(jaxpr), *args)

        run, pull = functools.partial(call, jaxpr), pull_of(lambda *args: routine.bind(jaxpr, args))
        routine = cls(name, run, smooth, pull, functools.cache(choose), rebind, **fields)
        return routine

    def batch(self, jaxpr: Jaxpr, axis: AxisData, args: Sequence[Array], dims: Dims) -> Batched:
        with reversible():
            batched, out_dims = batching.batch_jaxpr2(jaxpr, axis, tuple(dims))
        return self.rebind(batched, args), out_dims

    def jvp(self, jaxpr: Jaxpr, primals: Sequence[Array], tangents: Tangents) -> Duals:
        return Derivative.jvp(self, self.choose, jaxpr, primals, tangents)


class Derivative:
    """The JVP of a routine: a forward pass, and a linear map that transposes to a backward one.

    Both passes are routines in turn, to which what is saved is only a cache of the arguments.
    """

    def __init__(self, routine: Routine, passes: Passes, wrt: Mask) -> None:
        self.routine, self.passes, self.wrt = routine, passes, wrt
        self._tree: PyTreeDef = jax.tree.structure(None)

    @classmethod
    def jvp(
        cls, routine: Routine, choose: Choice, jaxpr: Jaxpr, args: Sequence[Array], dots: Tangents
    ) -> Duals:
        def smooth(*cached: Array) -> Sequence[Array]:
            return routine.smooth(*cached[: len(args)])

        try:
            passes = choose(tuple(present(dots)))
        except (ValueError, NotImplementedError) as error:
            # The budget is too small, or there is no reverse mode. Forward mode needs neither.
            outputs = routine_p.bind(*args, jaxpr=jaxpr, routine=routine)
            return outputs, push(routine.name, smooth, raiser(error), args, dots)
        if passes is None:
            return routine_p.bind(*args, jaxpr=jaxpr, routine=routine), []
        self, count = cls(routine, passes, present(dots)), len(jaxpr.out_avals)
        results = Routine(f"forward({routine})", self._forward, *self.forward_rules())(*args)
        cached, dots = [*args, *results[count:]], [*dots, *[None] * (len(results) - count)]
        return results[:count], push(routine.name, smooth, self._backward, cached, dots)

    def forward_rules(self) -> tuple[Callable, Pull]:
        """The `smooth` and the `pull` of the forward pass."""

        def smooth(*args: Array) -> list[Array]:
            return quietly(self.passes.advance, args)

        return smooth, _pull_of(smooth)

    def pull_backward(self, args: Sequence[Any], wrt: Mask, directions: Cotangents) -> Cotangents:
        """The `pull` of the backward pass, whose `args` are the routine's and then cotangents."""
        count, pull = len(self.wrt), _pull_of(self.routine.smooth)
        return _pull_of(lambda *xs: pull(xs[:count], self.wrt, xs[count:]))(args, wrt, directions)

    def _forward(self, *args: Array) -> list[Array]:
        outputs, saved = self.passes.forward(args)
        leaves, self._tree = jax.tree.flatten(saved)
        return [*outputs, *leaves]

    def _backward(self, primals: Sequence[Array], _: Mask, cotangents: Cotangents) -> Cotangents:
        """`primals` are the routine's arguments, and then the leaves of what is saved."""
        passes, count, start = self.passes, len(self.wrt), len(primals)
        given, gives, unused = present(cotangents), [], [None] * (start - count)

        def run(*args: Array) -> list[Array]:
            saved = self._tree.unflatten(args[count:start])
            found = passes.backward(args[:count], saved, spread(args[start:], given))
            gives[:] = present(found)
            return compact(found)

        def smooth(*args: Array) -> list[Array]:
            _, saved = quietly(passes.forward, args[:count])
            seeds = spread(args[start:], given)
            return compact(quietly(passes.backward, args[:count], saved, seeds))

        def pull(args: Sequence[Array], wrt: Mask, directions: Cotangents) -> Cotangents:
            varied = [*wrt[:count], *map(bool, spread(wrt[start:], given))]
            # It runs both passes again, and must repeat no effect.
            found = quietly(
                lambda args, directions: self.pull_backward(args, varied, directions),
                [*args[:count], *spread(args[start:], given)],
                spread(directions, gives),
            )
            return [*found[:count], *unused, *pick(found[count:], given)]

        routine = Routine(f"backward({self.routine})", run, smooth, pull)
        results = routine(*primals, *compact(cotangents))
        return [*spread(results, gives), *unused]
