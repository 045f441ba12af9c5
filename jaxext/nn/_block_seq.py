"""`BlockSeq`: layers held one by one, and run in a Python loop."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxext._jaxprs.fit import loop_seeds
from jaxext.axes._axis import Axis, as_axes
from jaxext.axes._placement import resharded_along
from jaxext.axes._trees import (
    Label,
    Selection,
    Sliced,
    behind,
    check_selection,
    slice_arguments,
    take_arrays,
)
from jaxext.budgets._calls import TracedCall
from jaxext.budgets._planner import Budget
from jaxext.loops.interface import (
    Remat,
    ScanCheckpointPolicy,
    Step,
    as_policy,
    is_observed,
    observe,
    report,
    run_unrolled,
    typical_loop,
)
from jaxext.nn._layers import Layers, M, Unroll


def _call_on_slice(fn: Callable, sliced: Sliced, index: int, *leading: object) -> PyTree:
    pairs = zip(sliced.arrays, sliced.dims, strict=True)
    slices = [jax.lax.index_in_dim(resharded_along(x, d, ()), index, d, False) for x, d in pairs]
    args, kwargs = sliced.skeleton.fill(slices)
    return fn(*leading, *args, **kwargs)


def _stack(axis: Axis, outputs: Sequence[PyTree]) -> PyTree:
    """The outputs of the layers, with `axis` in front and the other axes as the first has them."""
    parts = [take_arrays(output) for output in outputs]
    first = parts[0][1]
    wanted = [leaf for leaf in first.leaves if isinstance(leaf, Label)]
    rows = []
    for number, (arrays, skeleton) in enumerate(parts):
        labels = [leaf for leaf in skeleton.leaves if isinstance(leaf, Label)]
        names = [[sorted(label.names) for label in group] for group in (wanted, labels)]
        if skeleton.treedef != first.treedef or names[0] != names[1]:
            raise TypeError(
                f"Layers 0 and {number} return outputs of different structure or axes, so they "
                f"cannot be stacked: {outputs[0]!r} and {outputs[number]!r}."
            )
        rows.append(list(map(Label.transpose, labels, arrays, wanted)))
    return behind(first, axis.name).fill([jnp.stack(column) for column in zip(*rows, strict=True)])


def _run(
    steps: Sequence[Step], init: PyTree, axis: Axis, policy: ScanCheckpointPolicy, given: PyTree
) -> tuple[PyTree, PyTree]:
    """`given` holds the arrays that the steps read."""
    if is_observed():
        with observe():
            loop = typical_loop(steps[0], init, axis, policy)
        report(loop)

    def run(policy: ScanCheckpointPolicy) -> tuple[PyTree, PyTree]:
        carry, outputs = run_unrolled(steps, init, axis, policy)
        return carry, _stack(axis, outputs)

    with observe():
        if not isinstance(policy.memory_budget, int):
            return run(policy)
        # Each step keeps what the other fields ask for, and the planner decides the rest.
        others = dataclasses.replace(policy, memory_budget=None, simple=False, prevent_cse=False)
        others = as_policy(False) if others == ScanCheckpointPolicy() else others
        name = f"the loop over {axis.name!r}"
        traced = TracedCall.of(lambda: run(others), given, name)
    seeds = loop_seeds(len(take_arrays(init)[0]), len(traced.jaxpr.out_avals))
    budget = Budget(name, policy.memory_budget, seeds).at(traced.arrays)
    return traced.skeleton.fill(traced.apply(budget.bind, budget.setting.pinned(traced.arrays)))


class BlockSeq(Layers[M]):
    """The interface of `Stacked` for a list of layers, which may differ from each other.

    Every layer is traced and compiled, so `unroll` changes nothing.
    """

    blocks: tuple[M, ...]
    Block: Axis = eqx.field(static=True)  # pyright: ignore[reportIncompatibleVariableOverride]
    gradient_checkpointing: ScanCheckpointPolicy = eqx.field(static=True)

    def __init__(
        self, blocks: Sequence[M], Block: Axis, gradient_checkpointing: Remat = False
    ) -> None:
        (axis,) = as_axes(Block)
        if len(blocks) != axis.size or not blocks:
            raise ValueError(
                f"`blocks` has {len(blocks)} layers and `Block` is {axis}. "
                "A BlockSeq needs one layer for each position, and at least one."
            )
        self.blocks = tuple(blocks)
        self.Block = Block
        self.gradient_checkpointing = as_policy(gradient_checkpointing)

    @classmethod
    def _build(
        cls, build: Callable[..., M], sliced: Sliced, Block: Axis, policy: ScanCheckpointPolicy
    ) -> Self:
        return cls([_call_on_slice(build, sliced, i) for i in range(Block.size)], Block, policy)

    def _sliced(
        self, fn: Callable, skip: int, args: PyTree, kwargs: PyTree, is_scanned: Selection
    ) -> Sliced:
        check_selection(is_scanned, "is_scanned")
        return slice_arguments(self.Block, args, kwargs, is_scanned, fn, skip, may_be_empty=True)

    def scan_via(
        self, fn: Callable, *, unroll: Unroll = None, is_scanned: Selection = True
    ) -> Callable:
        def scan(init: PyTree, /, *args: PyTree, **kwargs: PyTree) -> tuple[PyTree, PyTree]:
            sliced = self._sliced(fn, 2, args, kwargs, is_scanned)
            steps = [
                lambda carry, i=i: _call_on_slice(fn, sliced, i, self.blocks[i], carry)
                for i in range(len(self.blocks))
            ]
            given = self, init, args, kwargs
            return _run(steps, init, sliced.axis, self.gradient_checkpointing, given)

        return scan

    def vmap_via(self, fn: Callable, *, is_scanned: Selection = True) -> Callable:
        def vmap(*args: PyTree, **kwargs: PyTree) -> PyTree:
            sliced = self._sliced(fn, 1, args, kwargs, is_scanned)
            outputs = [_call_on_slice(fn, sliced, i, block) for i, block in enumerate(self.blocks)]
            return _stack(sliced.axis, outputs)

        return vmap

    def _layer(self, index: Array | int) -> M:
        return self.blocks[index]

    def _templates(self) -> Sequence[M]:
        return self.blocks

    def _with_layers(self, layers: Sequence[M]) -> Self:
        return eqx.tree_at(lambda module: module.blocks, self, tuple(layers))
