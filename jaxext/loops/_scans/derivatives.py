"""A loop as a `Routine`: its derivatives follow its plan, and its batching rule batches its step.

The JVP of a loop is `forward`, which also saves checkpoints, and a linear routine that transposes
to `backward`. To either of those the checkpoints are only a cache of the loop's arguments.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jaxtyping import Array

from jaxext._compat import Jaxpr, PyTreeDef, ad, ad_util, batching, equations
from jaxext._jaxprs.effects import Splittable, quietly
from jaxext._jaxprs.masks import Mask, compact, either, pick, present, spread
from jaxext._jaxprs.routine import Routine, push, raiser, routine_p, vjp
from jaxext._jaxprs.tracing import call, trace
from jaxext.loops._planned import quiet_pull
from jaxext.loops._scans.loop import Loop
from jaxext.loops._scans.planner import choose_plan
from jaxext.loops._scans.sweeps import Sweeps


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _LoopRoutine(Splittable):
    loop: Loop

    def jvp(
        self, jaxpr: Jaxpr, primals: Sequence[Array], tangents: Sequence[Array | None]
    ) -> tuple[list[Any], list[Any]]:
        loop, count = self.loop, len(primals)
        smooth = lambda *args: self.smooth(*args[:count])
        if not any(loop.perturbed(present(tangents))[1]):
            return routine_p.bind(*primals, jaxpr=jaxpr, routine=self), []
        try:
            plan, step = choose_plan(loop, present(tangents))
        except (ValueError, NotImplementedError) as error:
            # The budget is too small, or the step has no reverse mode. Forward mode needs neither.
            outputs = routine_p.bind(*primals, jaxpr=jaxpr, routine=self)
            return outputs, push(self.name, smooth, raiser(error), primals, tangents)

        passes = _Passes(Sweeps(loop, plan, step), count)
        results = passes.forward(primals)
        outputs, saved = results[: step.num_outputs], results[step.num_outputs :]
        tangents = [*tangents, *[None] * len(saved)]
        return outputs, push(self.name, smooth, passes.backward, [*primals, *saved], tangents)

    def batch(
        self,
        jaxpr: Jaxpr,
        axis: batching.AxisData,
        args: Sequence[Array],
        dims: Sequence[int | None],
    ) -> tuple[list[Array], list[int | None]]:
        loop = self.loop
        consts, init, xs = loop.inputs(args)
        const_dims, init_dims, xs_dims = loop.inputs(dims)
        scanned = [s + (b is not None and b <= s) for s, b in zip(loop.dims, xs_dims, strict=True)]
        x_dims = [None if b is None else b - (b > s) for s, b in zip(scanned, xs_dims, strict=True)]
        free = [batching.zero_if_mapped] * (len(loop.step.out_avals) - loop.num_carry)
        carry = present(init_dims)
        while True:
            step, mapped = batching.batch_jaxpr_axes(
                loop.step,
                axis,
                (*const_dims, *(0 if m else None for m in carry), *x_dims),
                [0 if m else batching.zero_if_mapped for m in carry] + free,
            )
            reached, ys = loop.outputs(mapped)
            if either(carry, reached) == carry:
                break
            carry = either(carry, reached)
        init = [
            batching.bdim_at_front(value, dim, axis.size, axis.explicit_mesh_axis) if m else value
            for value, dim, m in zip(init, init_dims, carry, strict=True)
        ]
        batched = dataclasses.replace(loop, step=step, dims=tuple(scanned))
        out_dims = [0 if m else None for m in carry] + [1 if m else None for m in ys]
        return run_planned(batched, *consts, *init, *xs), out_dims


def run_planned(loop: Loop, *args: Array) -> list[Array]:
    """Run `loop`, so that reverse mode follows its policy."""
    pull = lambda args, wrt, cts: vjp(functools.partial(run_planned, loop), args, wrt, cts)[1]
    smooth = lambda *args: loop.quiet().scan(*args)
    return _LoopRoutine(f"scan({loop.name})", loop.scan, smooth, pull, loop)(*args)


class _Passes:
    """The two sweeps of a loop with `count` arguments, as routines."""

    def __init__(self, sweeps: Sweeps, count: int) -> None:
        self._sweeps, self._count = sweeps, count
        self._loop = dataclasses.replace(sweeps.loop.quiet(), derived=True)
        self._treedef: PyTreeDef = None

    def forward(self, args: Sequence[Array]) -> list[Array]:
        """The loop's outputs, and then the leaves of what is saved."""

        def run(*args: Array) -> list[Array]:
            outputs, saved = self._sweeps.forward(args)
            leaves, self._treedef = jax.tree.flatten(saved)
            return [*outputs, *leaves]

        loop = dataclasses.replace(self._loop, step=self._sweeps.step.advance).quiet()
        pull = lambda args, wrt, cts: vjp(functools.partial(run_planned, loop), args, wrt, cts)[1]
        return Routine(f"forward({loop.name})", run, loop.scan, pull)(*args)

    def backward(self, primals: Sequence[Array], _: Mask, cotangents: Sequence[Array]) -> list[Any]:
        """The cotangents of `primals`, which are the loop's arguments and the saved leaves."""
        sweeps, count, start = self._sweeps, self._count, len(primals)
        given = present(cotangents)
        gives = sweeps.step.pullback(given).gives

        def run(*args: Array) -> list[Array]:
            saved = self._treedef.unflatten(args[count:start])
            return compact(sweeps.backward(args[:count], saved, spread(args[start:], given)))

        def smooth(*args: Array) -> list[Array]:
            quiet = Sweeps(self._loop, sweeps.plan, sweeps.step)

            def both(inputs: Sequence[Array], seeds: Sequence[Array]) -> list[Array]:
                _, saved = quiet.forward(inputs)
                return compact(quiet.backward(inputs, saved, spread(seeds, given)))

            return quietly(both, args[:count], args[start:])

        def pull(
            args: Sequence[Array], wrt: Mask, directions: Sequence[Array]
        ) -> list[Array | None]:
            inputs, seeds = args[:count], spread(args[start:], given)
            directions = spread(directions, gives)
            if _has_custom_vjp(self._loop, sweeps.step.wrt):
                rule = _pull_through_scan(self._loop, sweeps.step.wrt)
                varied = [*wrt[:count], *map(bool, spread(wrt[start:], given))]
                _, results = vjp(rule, [*inputs, *seeds], varied, directions)
                of_inputs, of_seeds = results[:count], results[count:]
            else:
                # <J(p)^T c, v> = <c, J(p) v>, and J(p) v is one more loop with the same policy.
                along = functools.partial(_tangent_loop, self._loop, directions)
                of_seeds, of_inputs = vjp(along, inputs, wrt[:count], seeds)
            return [*of_inputs, *[None] * (start - count), *pick(of_seeds, given)]

        routine = Routine(f"backward({self._loop.name})", run, smooth, quiet_pull(pull))
        results = routine(*primals, *compact(cotangents))
        return [*spread(results, gives), *[None] * (start - count)]


def _tangent_loop(loop: Loop, tangents: Sequence[Array], *args: Array) -> list[Array]:
    """The tangents of the outputs of `loop`, from one loop that carries primals and tangents."""
    perturbed, varies = loop.perturbed(present(tangents))
    carry_varies, ys_vary = loop.outputs(varies)
    jvp, _ = ad.jvp_jaxpr(loop.step, perturbed, varies)
    count, num_carry = len(varies), loop.num_carry + sum(carry_varies)

    # Each tangent joins the group of its primal: the constants, the carry or the scanned inputs.
    own = loop.inputs(range(len(args)))
    added = loop.inputs(spread(range(len(args), len(jvp.in_avals)), perturbed))
    order = [i for first, second in zip(own, added, strict=True) for i in first + compact(second)]

    def step(*values: Array) -> list[Array]:
        results = call(
            jvp,
            *(value for _, value in sorted(zip(order, values, strict=True), key=lambda p: p[0])),
        )
        return [*results[: loop.num_carry], *results[count:]]

    joint = dataclasses.replace(
        loop,
        step=trace(step, [jvp.in_avals[i] for i in order]),
        num_consts=loop.num_consts + len(compact(added[0])),
        num_carry=num_carry,
        dims=(*loop.dims, *pick(loop.dims, present(added[2]))),
    )
    operands = [*args] + [
        ad_util.zeros_like_aval(jax.typeof(arg).to_tangent_aval()) if tangent is None else tangent
        for arg, tangent in pick(zip(args, tangents, strict=True), perturbed)
    ]
    results = run_planned(joint, *(operands[i] for i in order))
    return spread(results[loop.num_carry :], [*carry_varies, *ys_vary])


def _has_custom_vjp(loop: Loop, wrt: Mask) -> bool:
    """Whether the step's backward pass is hand-written, and so perhaps not its JVP's transpose."""
    jvp, _ = ad.jvp_jaxpr(loop.step, list(wrt), False)
    return any(eqn.primitive.name == "custom_lin" for eqn in equations(jvp))


def _pull_through_scan(loop: Loop, wrt: Mask) -> Callable:
    """`(*args, *cotangents) -> cotangents`, by JAX's own rules, keeping each step's carry."""
    scan = functools.partial(loop.scan, wrap=functools.partial(jax.checkpoint, prevent_cse=False))
    return lambda *args: vjp(scan, args[: len(wrt)], wrt, args[len(wrt) :])[1]
