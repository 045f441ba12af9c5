"""A loop as a `Routine`: its derivatives follow its plan, and `vmap` batches its step."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jaxtyping import Array

from jaxext._compat import AxisData, Jaxpr, ad, ad_util, batching, equations
from jaxext._jaxprs.effects import Splittable
from jaxext._jaxprs.masks import Mask, compact, either, in_order, pick, present, spread
from jaxext._jaxprs.routine import (
    Batched,
    Cotangents,
    Dims,
    Duals,
    Pull,
    Routine,
    Tangents,
    pull_of,
    vjp,
)
from jaxext._jaxprs.tracing import call, trace
from jaxext.loops._planned import Derivative
from jaxext.loops._scans.loop import Loop
from jaxext.loops._scans.planner import choose_sweeps
from jaxext.loops._scans.sweeps import Sweeps


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _LoopRoutine(Splittable):
    loop: Loop

    def jvp(self, jaxpr: Jaxpr, primals: Sequence[Array], tangents: Tangents) -> Duals:
        choose = functools.partial(choose_sweeps, self.loop)
        return _LoopDerivative.jvp(self, choose, jaxpr, primals, tangents)

    def batch(self, jaxpr: Jaxpr, axis: AxisData, args: Sequence[Array], dims: Dims) -> Batched:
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
    name, pull = f"scan({loop.name})", pull_of(functools.partial(run_planned, loop))
    return _LoopRoutine(name, loop.scan, lambda *xs: loop.quiet().scan(*xs), pull, loop)(*args)


class _LoopDerivative(Derivative):
    """The derivatives of each sweep are loops with the same policy, so their memory is bounded."""

    def __init__(self, routine: Routine, sweeps: Sweeps, wrt: Mask) -> None:
        super().__init__(routine, sweeps, wrt)
        self.loop, self.step = dataclasses.replace(sweeps.loop.quiet(), derived=True), sweeps.step

    def forward_rules(self) -> tuple[Callable, Pull]:
        loop = dataclasses.replace(self.loop, step=self.step.advance).quiet()
        return loop.scan, pull_of(functools.partial(run_planned, loop))

    def pull_backward(self, args: Sequence[Any], wrt: Mask, directions: Cotangents) -> Cotangents:
        if _has_custom_vjp(self.loop, self.step.wrt):
            return vjp(_pull_through_scan(self.loop, self.step.wrt), args, wrt, directions)[1]
        # <J(p)^T c, v> = <c, J(p) v>, and J(p) v is one more loop with the same policy.
        count, along = len(self.wrt), functools.partial(_tangent_loop, self.loop, directions)
        of_seeds, of_inputs = vjp(along, args[:count], wrt[:count], args[count:])
        return [*of_inputs, *of_seeds]


def _tangent_loop(loop: Loop, tangents: Tangents, *args: Array) -> list[Array]:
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
        results = call(jvp, *in_order(values, order))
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
