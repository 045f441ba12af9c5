"""Compile contenders, check that they agree, and time them in turn."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

import jaxext as jx


@dataclasses.dataclass
class Contender:
    """`first_call` includes tracing and compilation. `memory` is XLA's temporaries in bytes, which
    hold the `cpu` back end's own buffers too."""

    run: Callable[[], Any]
    first_call: float = 0.0
    memory: int = 0
    times: list[float] = dataclasses.field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.times)

    def __str__(self) -> str:
        low, _, high = statistics.quantiles(self.times, method="inclusive")
        return f"{1e3 * self.median:.3g} ±{100 * (high - low) / 2 / self.median:.0f}%".replace(
            "e+03", "k"
        )


def compiled(fn: Callable[..., Any], args: Sequence[Any], backend: str | None = None) -> Contender:
    start = time.perf_counter()
    with jx.use_backend(backend):
        executable = jax.jit(lambda *args: fn(*args)).lower(*args).compile()
    contender = Contender(lambda: jax.block_until_ready(executable(*args)))
    contender.run()
    contender.first_call = time.perf_counter() - start
    contender.memory = executable.memory_analysis().temp_size_in_bytes
    return contender


def race(
    contenders: Mapping[str, Contender], rounds: int, tolerance: float = 1e-4, noise: float = 0
) -> None:
    """Each turn is one call that is not timed, so that the caches and the allocator are as they
    would be in a loop, and then one that is. Results may always differ by `noise`."""
    expected = jax.tree.leaves(next(iter(contenders.values())).run())
    for name, contender in contenders.items():
        for x, y in zip(jax.tree.leaves(contender.run()), expected, strict=True):
            x, y = (np.asarray(z, np.promote_types(np.asarray(z).dtype, "f")) for z in (x, y))
            np.testing.assert_allclose(x, y, 0, tolerance * np.abs(y).max() + noise, err_msg=name)
    del expected
    for _ in range(rounds):
        for contender in contenders.values():
            time.sleep(0.02)  # The threads of the one before stop spinning.
            contender.run()
            start = time.perf_counter()
            result = contender.run()
            contender.times.append(time.perf_counter() - start)
            del result


class Targets:
    """Remembers the targets that were missed."""

    def __init__(self) -> None:
        self.missed: list[str] = []

    def at_least(self, what: str, value: float, target: float, unit: str = "×") -> str:
        return self._judge(what, value, target, unit, value >= target)

    def at_most(self, what: str, value: float, target: float, unit: str = "×") -> str:
        return self._judge(what, value, target, unit, value <= target)

    def _judge(self, what: str, value: float, target: float, unit: str, met: bool) -> str:
        if not met:
            self.missed.append(f"{what}: {value:.2f}{unit} against {target:.3g}{unit}")
        return f"{value:.{2 if value < 3 else 1}f}{unit}"

    def report(self) -> None:
        print("\nMissed:" if self.missed else "\nEvery target was met.", *self.missed, sep="\n- ")


def table(title: str, header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)
