"""Running a `Loop` in the simplest way that honours its policy."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import ad_checkpoint
from jaxtyping import Array

from jaxext._compat import Jaxpr, equations, makes_refs
from jaxext._jaxprs.effects import Pure, may_have_effects, obstacle_to_rerun, without_refs
from jaxext._jaxprs.masks import in_order, spread
from jaxext._jaxprs.routine import refuse_reverse_mode
from jaxext._jaxprs.saving import EVERYTHING, marked_names, verdict
from jaxext._jaxprs.tracing import body_of, call, prune, trace
from jaxext.axes._trees import warn
from jaxext.loops._policy import ScanCheckpointPolicy
from jaxext.loops._scans.derivatives import run_planned
from jaxext.loops._scans.loop import Loop
from jaxext.loops._scans.plan import fixed_plan


def check_names(policy: ScanCheckpointPolicy, step: Jaxpr) -> None:
    """Warn of names that `policy` lists and `step` never marks."""
    saved = policy.save_block_internals
    wanted = [*(saved if isinstance(saved, tuple) else ()), *policy.offload_block_internals]
    if wanted and not policy.disable:
        marked = marked_names(step)
        if missing := [name for name in wanted if name not in marked]:
            warn(
                f"The policy saves or offloads {missing}, which the body never marks. It marks "
                f"{marked or 'nothing'}. Mark a value with jx.checkpoint_name(value, name)."
            )


def offloads(policy: ScanCheckpointPolicy, step: Jaxpr) -> bool:
    """Whether `policy` puts anything of `step` in host memory."""
    saves = policy.save_block_internals
    if policy.disable:
        return False
    if "offload" in (policy.save_carries, policy.save_inputs) or policy.offload_block_internals:
        return True
    return callable(saves) and any(
        isinstance(verdict(saves, eqn), ad_checkpoint.Offloadable) for eqn in equations(step)
    )


def cannot_rerun(name: str, obstacle: str) -> Exception:
    return NotImplementedError(
        f"The body of the loop over {name!r} {obstacle}, so its steps cannot be run again for the "
        "gradient, as `remat` asks. Pass that state through the carry, or use remat=False."
    )


def run_loop(loop: Loop, *args: Array) -> list[Array]:
    """An output that is just a scanned input is that input, and is not stacked again."""
    body = body_of(loop.step)
    scanned = zip(loop.inputs(body.invars)[2], loop.inputs(args)[2], loop.dims, strict=True)
    inputs = {id(var): (x, dim) for var, x, dim in scanned}
    computed = [k < loop.num_carry or id(var) not in inputs for k, var in enumerate(body.outvars)]
    if all(computed):
        return _run(loop, *args)
    returned = [
        None if is_new else jnp.moveaxis(*inputs[id(var)], 0)[loop.every - 1 :: loop.every]
        for var, is_new in zip(body.outvars, computed, strict=True)
    ]
    step, _ = prune(loop.step, computed, keep_inputs=True)
    return spread(_run(dataclasses.replace(loop, step=step), *args), computed, returned)


def _carrying(loop: Loop, pure: Pure) -> tuple[Loop, list[int]]:
    """A loop with the values of the refs that it writes first in its carry, and the new order of
    its arguments."""
    count, outputs = sum(pure.written), len(loop.step.out_avals)
    consts = range(loop.num_consts)
    order = [*sorted(consts, key=pure.written.__getitem__), *range(len(consts), len(pure.written))]

    def step(*values: Array) -> list[Array]:
        found = call(pure.jaxpr, *in_order(values, order))
        return [*found[outputs:], *found[:outputs]]

    carrying = dataclasses.replace(
        loop,
        step=trace(step, [pure.jaxpr.in_avals[k] for k in order]),
        num_consts=loop.num_consts - count,
        num_carry=loop.num_carry + count,
    )
    return carrying, order


def carrying_refs(loop: Loop) -> Loop:
    """The loop that a policy applies to, which has values in place of refs."""
    pure = without_refs(loop.step)
    return loop if pure.jaxpr is loop.step else _carrying(loop, pure)[0]


def _run_carrying(loop: Loop, pure: Pure, *args: Array) -> list[Array]:
    (carrying, order), count = _carrying(loop, pure), sum(pure.written)
    found = _run(carrying, *(args[k] for k in order))
    return [*found[count:], *found[:count]]


def _run(loop: Loop, *args: Array) -> list[Array]:
    """A plan of one block on the device is a plain `lax.scan`. Any other needs our own sweeps."""
    policy = loop.policy
    if loop.length == 0:
        return dataclasses.replace(loop, progress=False).scan(*args)
    plan = fixed_plan(policy, loop.length)
    native = not (policy.memory_budget or plan.blocks > 1 or offloads(policy, loop.step))
    obstacle = obstacle_to_rerun(loop.step)
    if native and plan.saves is EVERYTHING and (obstacle or not loop.progress):
        return loop.scan(*args)
    pure = without_refs(loop.step)
    if pure.jaxpr is not loop.step:
        return pure.apply(functools.partial(_run_carrying, loop, pure), args)
    if obstacle:
        return refuse_reverse_mode(loop.scan(*args), cannot_rerun(loop.name, obstacle))
    # `jax.checkpoint` would repeat an effect.
    if native and not (loop.progress or makes_refs(loop.step) or may_have_effects(loop.step)):
        wrap = functools.partial(jax.checkpoint, policy=plan.saves, prevent_cse=policy.prevent_cse)
        return loop.scan(*args, wrap=wrap)
    return run_planned(loop, *args)
