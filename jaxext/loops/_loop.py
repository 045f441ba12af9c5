"""`Loop`: a scan with its pytrees and names taken away."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxext._compat import ad
from jaxext.loops._jaxprs import Jaxpr, Mask, T, as_rerun, call, either
from jaxext.loops._policy import ScanCheckpointPolicy
from jaxext.loops._progress import Bar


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
        """The loop as it is run for a second time, with no bar and no repeated printing."""
        return dataclasses.replace(self, step=as_rerun(self.step), progress=False)

    def perturbed(self, inputs: Mask) -> tuple[list[bool], list[bool]]:
        """Which inputs and outputs of some step have a tangent, if the loop's `inputs` do."""
        consts, carry, xs = self.inputs(inputs)
        while True:
            _, outputs = ad.jvp_jaxpr(self.step, [*consts, *carry, *xs], False)
            reached, ys = self.outputs(outputs)
            if either(carry, reached) == carry:
                return [*consts, *carry, *xs], [*carry, *ys]
            carry = either(carry, reached)

    def scan(self, *args: Any, wrap: Callable[..., Any] = lambda step: step) -> list[Any]:
        """Run the loop as a `lax.scan` of `wrap(step)`."""
        consts, init, xs = self.inputs(args)
        xs = [jnp.moveaxis(x, dim, 0) if dim else x for x, dim in zip(xs, self.dims, strict=True)]
        step = wrap(lambda carry, x: self.outputs(call(self.step, *consts, *carry, *x)))
        bar = self.bar("forward")

        def body(state: Any, x: object) -> Any:
            carry, done = state
            carry, y = step(carry, x)
            if bar:
                done += 1
                bar.tick(done)
            return (carry, done), y

        state = init, jnp.int32(0) if bar else None
        (carry, _), ys = jax.lax.scan(body, state, xs, self.length, self.reverse, self.unroll)
        return [*carry, *ys]
