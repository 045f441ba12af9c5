"""`Loop`: a scan with its pytrees and names taken away."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core as jex
from jaxtyping import Array, PyTree

from jaxext._compat import Jaxpr, ad
from jaxext._jaxprs.costs import size_in_bytes
from jaxext._jaxprs.effects import for_derivatives
from jaxext._jaxprs.masks import Mask, T, fixed_point
from jaxext._jaxprs.tracing import Aval, call
from jaxext.loops._policy import ScanCheckpointPolicy
from jaxext.loops._scans.progress import Bar
from jaxext.loops._storage.buffers import allocate, read, write


@dataclasses.dataclass(frozen=True, eq=False)
class Loop:
    """`length` runs of `step`, which maps `(*consts, *carry, *x)` to `(*carry, *y)`."""

    step: Jaxpr
    num_consts: int
    num_carry: int
    dims: tuple[int, ...]  # The scanned dimension of each input.
    length: int
    reverse: bool
    unroll: int
    policy: ScanCheckpointPolicy
    name: str
    progress: bool = False
    # A loop made for a higher derivative may exceed a budget that none of its plans meets.
    derived: bool = False
    every: int = 1  # Only the outputs at the indices `every - 1`, `2 * every - 1`, ... are kept.

    @functools.cached_property
    def plans(self) -> dict[tuple[bool, ...], Any]:
        """What was chosen under a budget, for each set of differentiated inputs."""
        return {}

    @property
    def in_avals(self) -> list[Aval]:
        consts, carry, xs = self.inputs(self.step.in_avals)
        pairs = zip(self.dims, xs, strict=True)
        return [*consts, *carry, *(jex.unmapped_aval(self.length, *pair) for pair in pairs)]

    @property
    def out_avals(self) -> list[Aval]:
        carry, ys = self.outputs(self.step.out_avals)
        return [*carry, *(jex.unmapped_aval(self.length // self.every, 0, y) for y in ys)]

    @property
    def carry_bytes(self) -> int:
        return sum(map(size_in_bytes, self.inputs(self.step.in_avals)[1]))

    def allocate_outputs(self) -> list[Array]:
        return allocate(self.length // self.every, self.outputs(self.step.out_avals)[1])

    def _row(self, index: Array) -> tuple[Array, Array]:
        """A row of the outputs near a step's, and whether it is that step's own."""
        row = jnp.minimum(index // self.every, self.length // self.every - 1)
        return row, index % self.every == self.every - 1

    def write_outputs(self, ys: list[Array], index: Array, y: Sequence[Array]) -> list[Array]:
        if self.every == 1:
            return write(ys, index, y)
        if self.every > self.length:
            return ys
        row, is_kept = self._row(index)
        rows = [jnp.where(is_kept, *pair) for pair in zip(y, read(ys, row), strict=True)]
        return write(ys, row, rows)

    def read_cotangents(self, stacked: Sequence[Array], index: Array) -> list[Array]:
        """Those of one step's outputs."""
        if self.every == 1:
            return read(stacked, index)
        if self.every > self.length:
            return [ct.sum(0) for ct in stacked]
        row, is_kept = self._row(index)
        return [jnp.where(is_kept, ct, jnp.zeros_like(ct)) for ct in read(stacked, row)]

    def inputs(self, values: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """Split what corresponds to the inputs into constants, carry and scanned inputs."""
        first, second = self.num_consts, self.num_consts + self.num_carry
        return list(values[:first]), list(values[first:second]), list(values[second:])

    def outputs(self, values: Sequence[T]) -> tuple[list[T], list[T]]:
        """Split what corresponds to the outputs into carry and stacked outputs."""
        return list(values[: self.num_carry]), list(values[self.num_carry :])

    def bar(self, direction: str, after: Bar | None = None) -> Bar | None:
        return Bar(f"{self.name} {direction}", self.length, after) if self.progress else None

    def quiet(self) -> "Loop":
        """The loop as it is run for a second time, with no bar and no repeated effect."""
        return dataclasses.replace(self, step=for_derivatives(self.step), progress=False)

    def perturbed(self, inputs: Mask) -> tuple[list[bool], list[bool]]:
        """Which inputs and outputs of some step have a tangent, if the loop's `inputs` do."""
        consts, carry, xs = self.inputs(inputs)

        def reach(carry: Mask) -> tuple[list[bool], list[bool]]:
            return self.outputs(ad.jvp_jaxpr(self.step, [*consts, *carry, *xs], False)[1])

        carry = fixed_point(lambda carry: reach(carry)[0], carry)
        return [*consts, *carry, *xs], [*carry, *reach(carry)[1]]

    def scan(
        self, *args: Array, wrap: Callable[[Callable], Callable] = lambda step: step
    ) -> list[Array]:
        """Run the loop as a `lax.scan` of `wrap(step)`."""
        consts, init, xs = self.inputs(args)
        xs = [jnp.moveaxis(x, dim, 0) if dim else x for x, dim in zip(xs, self.dims, strict=True)]
        step = wrap(lambda carry, x: self.outputs(call(self.step, *consts, *carry, *x)))
        bar, is_sparse = self.bar("forward"), self.every > 1

        def body(state: PyTree, x: Sequence[Array]) -> tuple[PyTree, PyTree]:
            carry, done, kept = state
            carry, y = step(carry, x)
            if is_sparse:
                kept = self.write_outputs(kept, self.length - 1 - done if self.reverse else done, y)
            if bar:
                bar.tick(done + 1)
            return (carry, None if done is None else done + 1, kept), [] if is_sparse else y

        done = jnp.int32(0) if bar or is_sparse else None
        state = init, done, self.allocate_outputs() if is_sparse else []
        (carry, _, kept), ys = jax.lax.scan(body, state, xs, self.length, self.reverse, self.unroll)
        return [*carry, *kept, *ys]
