"""`Plan`: the one form that every policy is turned into."""

import dataclasses
import math
from collections.abc import Callable

from jax import ad_checkpoint
from jaxtyping import PyTree

from jaxext._jaxprs.saving import EVERYTHING, NOTHING, saving
from jaxext.loops._policy import ScanCheckpointPolicy


@dataclasses.dataclass(frozen=True)
class Plan:
    """How a loop of `length` steps is reversed.

    The steps form blocks of `block`, of which the first may be short. The carries that start the
    blocks share `slots` checkpoints, on the binomial schedule. To reverse a block, it is rerun
    while a *tape* records, for each step, the carry and the internals that `saves` allows. The
    last block is taped by the forward pass, so a plan with one block reruns nothing.
    """

    length: int
    block: int
    slots: int
    saves: Callable = NOTHING
    # Keep the internals of all the steps from the forward pass, not of one block on the tape.
    throughout: bool = False

    @property
    def blocks(self) -> int:
        return -(-self.length // self.block)

    @staticmethod
    def of(
        length: int, block: int, slots: int, saves: Callable, throughout: bool = False
    ) -> "Plan":
        """The plan with `block` and `slots` cut down to what `length` steps can use."""
        block = max(1, min(block, length))
        slots = max(0, min(slots, -(-length // block) - 1))
        return Plan(length, block, slots, saves, throughout and saves is not NOTHING)


def internals_saved_by(policy: ScanCheckpointPolicy) -> Callable:
    """The JAX policy for the values inside one step."""
    saved, offloaded = policy.save_block_internals, policy.offload_block_internals
    if policy.disable or saved is True:
        return EVERYTHING
    if not callable(saved):
        return saving(saved or (), offloaded)
    if not offloaded:
        return saved
    by_name = saving((), offloaded)

    def combined(*args: PyTree, **params: object) -> object:
        verdict = by_name(*args, **params)
        return saved(*args, **params) if verdict is ad_checkpoint.Recompute else verdict

    return combined


def fixed_plan(policy: ScanCheckpointPolicy, length: int) -> Plan:
    """The plan for a policy that has no memory budget."""
    saves = internals_saved_by(policy)
    if policy.checkpoints:
        return Plan.of(length, 1, policy.checkpoints, saves, throughout=True)
    if policy.nested is True:
        return Plan.of(length, math.isqrt(max(length, 1) - 1) + 1, length, saves)
    if policy.nested:
        return Plan.of(length, -(-length // policy.nested), length, saves)
    if policy.save_carries is False and saves is NOTHING:
        return Plan.of(length, 1, (length - 1).bit_length(), saves)
    return Plan.of(length, length, 0, saves)
