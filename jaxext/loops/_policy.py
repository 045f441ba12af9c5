"""`ScanCheckpointPolicy`: what a loop keeps for its backward pass."""

import dataclasses
import numbers
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, TypeAlias, TypeVar

import jax
from jax import ad_checkpoint

from jaxext._jaxprs.fit import budget_in_bytes
from jaxext.axes._trees import is_array

T = TypeVar("T")


def checkpoint_name(tree: T, name: str) -> T:
    """Mark every array in `tree`, so that a policy can save or offload it by `name`."""
    if not isinstance(name, str):
        raise TypeError(f"`name` must be a string, got {name!r}. Write checkpoint_name(x, 'attn').")
    return jax.tree.map(
        lambda x: ad_checkpoint.checkpoint_name(x, name) if is_array(x) else x, tree
    )


def is_count(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 1


def _names(field: str, value: Any) -> tuple[str, ...]:
    names = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(name, str) for name in names):
        raise ValueError(
            f"`{field}` must be a name or a list of names given to checkpoint_name, got {value!r}."
        )
    return tuple(sorted(set(names)))


@dataclasses.dataclass(frozen=True, repr=False)
class ScanCheckpointPolicy:
    """What a loop keeps for its backward pass. It changes memory and time, never a result.

    Args:
        save_carries: Keep each step's carry, on the device or, with `"offload"`, on the host.
            With False and nothing else saved, keep O(log N) carries. With False beside saved
            internals, keep a carry only where the backward pass needs it.
        save_inputs: With `"offload"`, keep each step's inputs on the host. Otherwise the backward
            pass reads them from the scanned arrays, which needs no copy.
        save_block_internals: Keep everything that a step computes (True), or the values that
            `checkpoint_name` marks with these names. A `jax.checkpoint_policies` policy also works.
        offload_block_internals: Keep the values marked with these names on the host.
        prevent_cse: Stop XLA from merging a recomputation with the first computation.
        disable: Do not checkpoint. The other fields are ignored.
        simple: Keep each step's carry and nothing else.
        nested: Split the loop into this many blocks, or about √N if True, keep each block's first
            carry, and rerun one block at a time.
        checkpoints: Keep this many carries, on the binomial schedule, which recomputes least.
        memory_budget: Use the plan that recomputes least within this many bytes, given as a
            number or as a string such as `"2GiB"`.
    """

    save_carries: bool | Literal["offload"] = True
    save_inputs: bool | Literal["offload"] = False
    save_block_internals: bool | Sequence[str] | Callable = False
    offload_block_internals: Sequence[str] = ()
    prevent_cse: bool = False
    disable: bool = False
    simple: bool = False
    nested: bool | int = False
    checkpoints: int | None = None
    memory_budget: int | str | None = None

    def __post_init__(self) -> None:
        self._check_fields()
        self._check_combination()

    def _check_fields(self) -> None:
        def require(field: str, valid: bool, expected: str) -> None:
            if not valid:
                raise ValueError(f"`{field}` must be {expected}, got {getattr(self, field)!r}.")

        for field in ("save_carries", "save_inputs"):
            value = getattr(self, field)
            is_valid = isinstance(value, bool) or value == "offload"
            require(field, is_valid, "True, False or 'offload'")
        for field in ("prevent_cse", "disable", "simple"):
            require(field, isinstance(getattr(self, field), bool), "True or False")
        is_valid = isinstance(self.nested, bool) or is_count(self.nested)
        require("nested", is_valid, "True, False or a number of blocks, 1 or more")
        is_valid = self.checkpoints is None or is_count(self.checkpoints)
        require("checkpoints", is_valid, "None or a number of carries, 1 or more")

        saved = self.save_block_internals
        if not isinstance(saved, bool) and not callable(saved):
            saved = _names("save_block_internals", saved) or False
        offloaded = _names("offload_block_internals", self.offload_block_internals)
        object.__setattr__(self, "save_block_internals", saved)
        object.__setattr__(self, "offload_block_internals", offloaded)
        if self.memory_budget is not None:
            object.__setattr__(self, "memory_budget", budget_in_bytes(self.memory_budget))

    def _check_combination(self) -> None:
        schedules = [f for f in ("nested", "checkpoints", "memory_budget") if getattr(self, f)]
        if len(schedules) > 1:
            raise ValueError(
                f"`{schedules[0]}` and `{schedules[1]}` each decide which carries are kept. "
                "Give only one of them."
            )
        if schedules and self.disable:
            raise ValueError(
                f"`disable=True` keeps everything, so `{schedules[0]}` would have no effect. "
                "Remove one of them."
            )
        if schedules and self.save_carries is False:
            raise ValueError(
                f"`{schedules[0]}` keeps some carries, but `save_carries` is False. "
                "Leave `save_carries` as True, or make it 'offload'."
            )
        if self.simple and (
            self.save_carries is not True
            or self.save_inputs == "offload"
            or self.save_block_internals
            or self.offload_block_internals
        ):
            raise ValueError(
                "`simple=True` keeps each step's carry on the device and nothing else. "
                "Remove it to save or offload anything more, or less."
            )
        saved = self.save_block_internals
        if saved is True and (self.checkpoints or self.memory_budget):
            raise ValueError(
                "`save_block_internals=True` keeps everything of every step, which leaves nothing "
                f"for `{schedules[0]}` to decide. List the names to save instead of True."
            )
        if saved is True and self.offload_block_internals:
            raise ValueError(
                "`save_block_internals=True` keeps every value on the device, so none is left for "
                "`offload_block_internals`. List the names to save instead of True."
            )
        both = isinstance(saved, tuple) and sorted(set(saved) & set(self.offload_block_internals))
        if both:
            raise ValueError(
                f"{both} are in both `save_block_internals` and `offload_block_internals`. "
                "List each name in one of them."
            )

    @staticmethod
    def from_bool_or_str(remat_policy: bool | str | None) -> "ScanCheckpointPolicy":
        """A preset: a bool, "save_all", "offload", "nested", "full" or "recompute"."""
        if remat_policy is None or remat_policy is False:
            return ScanCheckpointPolicy(save_inputs=True, save_block_internals=True, disable=True)
        if remat_policy is True:
            return ScanCheckpointPolicy(simple=True)
        if not isinstance(remat_policy, str) or remat_policy not in _PRESETS:
            raise ValueError(
                f"`remat` must be a bool, one of {list(_PRESETS)}, a size such as '512MiB', a "
                "ScanCheckpointPolicy or a policy from jax.checkpoint_policies, got "
                f"{remat_policy!r}. For a number of carries, pass "
                "ScanCheckpointPolicy(checkpoints=k)."
            )
        return ScanCheckpointPolicy(**_PRESETS[remat_policy])

    def _key(self) -> tuple[object, ...]:
        # `nested=True` and `nested=1` are different policies, though `True == 1`.
        return (self.nested is True, *(getattr(self, f.name) for f in dataclasses.fields(self)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ScanCheckpointPolicy) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        given = [
            f"{field.name}={getattr(self, field.name)!r}"
            for field in dataclasses.fields(self)
            if getattr(self, field.name) != field.default
        ]
        return f"ScanCheckpointPolicy({', '.join(given)})"


_PRESETS: dict[str, dict[str, Any]] = {
    "save_all": {"save_inputs": True, "save_block_internals": True},
    "offload": {"save_carries": "offload", "save_inputs": "offload"},
    "nested": {"nested": True},
    "full": {"save_carries": False},
    "recompute": {"save_carries": False},
}

Preset: TypeAlias = Literal["save_all", "offload", "nested", "full", "recompute"]
#: Any other string is a size, such as "512MiB".
Remat: TypeAlias = ScanCheckpointPolicy | int | Preset | str | Callable[..., object] | None


def as_policy(remat: Any) -> ScanCheckpointPolicy:
    """The policy that a `remat` argument stands for."""
    if isinstance(remat, ScanCheckpointPolicy):
        return remat
    if type(remat).__name__ == "ScanCheckpointPolicy":  # Haliax's, whose fields we share.
        return ScanCheckpointPolicy(**vars(remat))
    if callable(remat):
        return ScanCheckpointPolicy(save_block_internals=remat)
    is_size = isinstance(remat, str) and re.match(r"\s*[\d.]", remat)
    # A small number is more likely meant as a number of checkpoints, and so is refused.
    if is_size or (is_count(remat) and int(remat) >= 1024):
        return ScanCheckpointPolicy(memory_budget=remat)
    return ScanCheckpointPolicy.from_bool_or_str(remat)
