"""A function whose reverse mode is two given passes, with all its other derivatives."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Self

import jax
from jaxtyping import Array

from jaxext._compat import Jaxpr, PyTreeDef, batching
from jaxext._jaxprs.effects import Splittable, for_derivatives, quietly
from jaxext._jaxprs.fit import Passes
from jaxext._jaxprs.masks import Mask, compact, pick, present, spread
from jaxext._jaxprs.routine import Cotangents, Pull, Routine, push, raiser, routine_p, vjp
from jaxext._jaxprs.tracing import call
from jaxext.loops._whiles.transposition import reversible


def quiet_pull(pull: Pull) -> Pull:
    """A derivative of a backward pass runs both passes again, and must repeat no effect."""

    def quiet(args: Sequence[Array], wrt: Mask, cotangents: Sequence[Array]) -> Cotangents:
        return quietly(lambda args, cts: list(pull(args, wrt, cts)), list(args), list(cotangents))

    return quiet


def pull_of(fn: Callable[..., Sequence[Array | None]]) -> Pull:
    """Reverse mode by JAX's own rules, and through any `lax.while_loop`."""

    def pull(args: Sequence[Array], wrt: Mask, cotangents: Sequence[Array]) -> Cotangents:
        with reversible():
            return vjp(fn, args, wrt, cotangents)[1]

    return pull


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Planned(Splittable):
    """`plan` gives the passes for the arguments that a mask chooses, or None if no output depends
    on them. `rebind` applies a batched form of the jaxpr as a routine like this one."""

    plan: Callable[[tuple[bool, ...]], Passes | None]
    rebind: Callable[[Jaxpr, Sequence[Array]], list[Array]]

    @classmethod
    def of(
        cls,
        name: str,
        jaxpr: Jaxpr,
        plan: Callable[[tuple[bool, ...]], Passes | None],
        rebind: Callable[[Jaxpr, Sequence[Array]], list[Array]],
        **fields: object,
    ) -> Self:
        smooth = lambda *args: call(for_derivatives(jaxpr), *args)
        pull = lambda *args: vjp(lambda *xs: routine.bind(jaxpr, xs), *args)[1]
        run = functools.partial(call, jaxpr)
        routine = cls(name, run, smooth, pull, functools.cache(plan), rebind, **fields)
        return routine

    def batch(
        self,
        jaxpr: Jaxpr,
        axis: batching.AxisData,
        args: Sequence[Array],
        dims: Sequence[int | None],
    ) -> tuple[list[Array], list[int | None]]:
        with reversible():
            batched, out_dims = batching.batch_jaxpr2(jaxpr, axis, tuple(dims))
        return self.rebind(batched, args), list(out_dims)

    def jvp(
        self, jaxpr: Jaxpr, primals: Sequence[Array], tangents: Cotangents
    ) -> tuple[Cotangents, Cotangents]:
        count, wrt = len(primals), present(tangents)
        smooth = lambda *args: self.smooth(*args[:count])
        plainly = lambda: routine_p.bind(*primals, jaxpr=jaxpr, routine=self)
        try:
            passes = self.plan(tuple(wrt))
        except (ValueError, NotImplementedError) as error:
            # The budget is too small, or there is no reverse mode. Forward mode needs neither.
            return plainly(), push(self.name, smooth, raiser(error), primals, tangents)
        if passes is None:
            return plainly(), []
        bound = _Bound(self, passes, wrt)
        results = bound.forward(primals)
        outputs, saved = results[: len(jaxpr.out_avals)], results[len(jaxpr.out_avals) :]
        tangents = [*tangents, *[None] * len(saved)]
        return outputs, push(self.name, smooth, bound.backward, [*primals, *saved], tangents)


class _Bound:
    """Both passes as routines. To those, what is saved is only a cache of the arguments."""

    def __init__(self, routine: Routine, passes: Passes, wrt: Mask) -> None:
        self.routine, self.passes, self.wrt = routine, passes, wrt
        self.tree: PyTreeDef = jax.tree.structure(None)

    def forward(self, args: Sequence[Array]) -> list[Array]:
        def run(*args: Array) -> list[Array]:
            outputs, saved = self.passes.forward(args)
            leaves, self.tree = jax.tree.flatten(saved)
            return [*outputs, *leaves]

        smooth = lambda *args: quietly(self.passes.advance, args)
        return Routine(f"forward({self.routine})", run, smooth, pull_of(smooth))(*args)

    def backward(self, primals: Sequence[Array], _: Mask, cotangents: Cotangents) -> Cotangents:
        passes, count, start = self.passes, len(self.wrt), len(primals)
        given, gives = present(cotangents), []

        def run(*args: Array) -> list[Array]:
            saved = self.tree.unflatten(args[count:start])
            found = passes.backward(args[:count], saved, spread(args[start:], given))
            gives[:] = present(found)
            return compact(found)

        def smooth(*args: Array) -> list[Array]:
            _, saved = quietly(passes.forward, args[:count])
            seeds = spread(args[start:], given)
            return compact(quietly(passes.backward, args[:count], saved, seeds))

        def plain(*args: Array) -> Cotangents:
            seeds = spread(args[start:], given)
            return pick(pull_of(self.routine.smooth)(args[:count], self.wrt, seeds), gives)

        routine = Routine(f"backward({self.routine})", run, smooth, quiet_pull(pull_of(plain)))
        results = routine(*primals, *compact(cotangents))
        return [*spread(results, gives), *[None] * (start - count)]
