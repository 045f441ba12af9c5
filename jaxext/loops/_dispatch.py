"""Running a `Loop` in the simplest way that honours its policy."""

import dataclasses
import functools
from typing import Any

import jax
from jax import ad_checkpoint

from jaxext._compat import AbstractRef, effects, equations
from jaxext.axes._trees import warn
from jaxext.loops._derivatives import refuse_reverse_mode, run_planned
from jaxext.loops._jaxprs import Jaxpr, makes_refs, marked_names
from jaxext.loops._loop import Loop
from jaxext.loops._plan import fixed_plan
from jaxext.loops._policy import ScanCheckpointPolicy
from jaxext.loops._step import EVERYTHING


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
        isinstance(
            saves(eqn.primitive, *(var.aval for var in eqn.invars), **eqn.params),
            ad_checkpoint.Offloadable,
        )
        for eqn in equations(step)
    )


def obstacle_to_rerun(step: Jaxpr) -> str | None:
    """Why running `step` a second time might not give the same result, if it might not."""
    if any(isinstance(aval, AbstractRef) for aval in step.in_avals):
        return "uses a Ref from outside the loop"
    for effect in effects.remat_allowed_effects.filter_not_in(step.effects):
        return f"has a side effect ({effect})"
    return None


def cannot_rerun(name: str, obstacle: str) -> Exception:
    return NotImplementedError(
        f"The body of the loop over {name!r} {obstacle}, so its steps cannot be run again for the "
        "gradient, as `remat` asks. Pass that state through the carry, or use remat=False."
    )


def run_loop(loop: Loop, *args: Any) -> list[Any]:
    """A plan of one block on the device is a plain `lax.scan`. Any other needs our own sweeps."""
    policy = loop.policy
    if loop.length == 0:
        return dataclasses.replace(loop, progress=False).scan(*args)
    plan = fixed_plan(policy, loop.length)
    native = not (policy.memory_budget or plan.blocks > 1 or offloads(policy, loop.step))
    obstacle = obstacle_to_rerun(loop.step)
    if native and plan.saves is EVERYTHING and (obstacle or not loop.progress):
        return loop.scan(*args)
    if obstacle:  # Here `jax.checkpoint` would write to a Ref twice, and give a wrong gradient.
        return refuse_reverse_mode(loop.scan(*args), cannot_rerun(loop.name, obstacle))
    if native and not loop.progress and not makes_refs(loop.step):
        wrap = functools.partial(jax.checkpoint, policy=plan.saves, prevent_cse=policy.prevent_cse)
        return loop.scan(*args, wrap=wrap)
    return run_planned(loop, *args)
