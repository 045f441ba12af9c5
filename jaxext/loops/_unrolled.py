"""Policies for a loop that is unrolled in Python, whose steps may all differ."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxext._compat import Jaxpr, makes_refs
from jaxext._jaxprs.effects import may_have_effects, obstacle_to_rerun, without_refs
from jaxext._jaxprs.routine import refuse_reverse_mode
from jaxext._jaxprs.saving import EVERYTHING, NOTHING
from jaxext._jaxprs.tracing import call, lift_constants, trace, trace_with, types
from jaxext._jaxprs.trees import Skeleton
from jaxext.axes._axis import Axis
from jaxext.axes._trees import Sliced, take_arrays
from jaxext.loops._body import split_result, trace_body
from jaxext.loops._policy import ScanCheckpointPolicy
from jaxext.loops._scans.derivatives import run_planned
from jaxext.loops._scans.dispatch import cannot_rerun, check_names, offloads
from jaxext.loops._scans.loop import Loop
from jaxext.loops._scans.plan import fixed_plan
from jaxext.loops._scans.schedule import stride

Step = Callable[[PyTree], tuple[PyTree, PyTree]]


def _trace_step(step: Step, carry: PyTree) -> tuple[Jaxpr, list[Array], list[Array], Skeleton]:
    """The jaxpr of `step`, its constants, the carry's arrays, and the skeleton of its result."""
    arrays, skeleton = take_arrays(carry, scalars=False)
    jaxpr, result = trace_with(
        lambda *xs: take_arrays(step(skeleton.fill(xs)), scalars=False), types(arrays)
    )
    return *lift_constants(jaxpr), arrays, result


def _checkpointed(
    step: Step, carry: PyTree, saves: Callable, policy: ScanCheckpointPolicy, name: str
) -> tuple[PyTree, PyTree]:
    """`step(carry)`, keeping its carry and what `saves` allows, where `policy` wants them."""
    offload = policy.save_carries == "offload"
    if saves is EVERYTHING and not offload:
        return step(carry)
    jaxpr, consts, arrays, result = _trace_step(step, carry)
    own = ScanCheckpointPolicy(
        save_inputs=offload and "offload", save_block_internals=saves, prevent_cse=True
    )
    pure = without_refs(jaxpr)
    jaxpr, n = pure.jaxpr, len(consts)

    def run(*args: Array) -> list[Array]:
        if obstacle := obstacle_to_rerun(jaxpr):
            return refuse_reverse_mode(call(jaxpr, *args), cannot_rerun(name, obstacle))
        if offloads(own, jaxpr) or makes_refs(jaxpr) or may_have_effects(jaxpr):
            # A loop of one step, with the carry as input.
            loop = Loop(jaxpr, n, 0, (0,) * len(arrays), 1, False, 1, own, name)
            found = run_planned(loop, *args[:n], *(jnp.asarray(x)[None] for x in args[n:]))
            return [y[0] for y in found]
        # No loop stands between the two computations, so XLA must be kept from merging them.
        return jax.checkpoint(functools.partial(call, jaxpr), policy=saves, prevent_cse=True)(*args)

    return result.fill(pure.apply(run, [*consts, *arrays]))


def typical_loop(step: Step, init: PyTree, axis: Axis, policy: ScanCheckpointPolicy) -> Loop:
    """The rolled loop that does `step` throughout, with its parameters as scanned inputs."""
    body = trace_body(step, init, Sliced(axis, [], [], take_arrays(((), {}))[1]))
    consts, count = len(body.consts), len(body.init)
    avals = body.step.in_avals
    jaxpr = trace(
        lambda *args: call(body.step, *args[count:], *args[:count]), avals[consts:] + avals[:consts]
    )
    return Loop(jaxpr, 0, count, (0,) * consts, axis.size, False, 1, policy, axis.name)


def run_unrolled(
    steps: Sequence[Step], init: PyTree, axis: Axis, policy: ScanCheckpointPolicy
) -> tuple[PyTree, list[PyTree]]:
    """The last carry and each output of `steps`, under a policy that has no budget."""
    plan = fixed_plan(policy, len(steps))
    steps = [lambda carry, step=step: split_result(step(carry)) for step in steps]
    alone = plan.block == 1 and plan.blocks > 1 and (plan.throughout or plan.saves is NOTHING)
    between = plan.saves if plan.throughout else NOTHING

    def block(number: int, carry: PyTree) -> tuple[PyTree, list[PyTree]]:
        stop, outputs = len(steps) - (plan.blocks - 1 - number) * plan.block, []
        for step in steps[max(stop - plan.block, 0) : stop]:
            if alone or policy.disable:
                carry, output = step(carry)
            else:
                carry, output = _checkpointed(step, carry, plan.saves, policy, axis.name)
            outputs.append(output)
        return carry, outputs

    def sweep(first: int, stop: int, slots: int, carry: PyTree) -> tuple[PyTree, list[PyTree]]:
        outputs = []
        while stop - first > 1:
            middle = first + stride(stop - first, slots)
            part = functools.partial(sweep, first, middle, slots)
            carry, some = _checkpointed(part, carry, between, policy, axis.name)
            first, slots, outputs = middle, slots - 1, outputs + some
        carry, some = block(first, carry)
        return carry, outputs + some

    whole = functools.partial(sweep, 0, plan.blocks, plan.slots)
    if not (policy.offload_block_internals or isinstance(policy.save_block_internals, tuple)):
        return whole(init)
    jaxpr, consts, arrays, skeleton = _trace_step(whole, init)
    check_names(policy, jaxpr)
    return skeleton.fill(call(jaxpr, *consts, *arrays))
