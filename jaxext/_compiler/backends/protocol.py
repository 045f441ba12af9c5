"""What a back end is."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from jaxtyping import Array

from jaxext._compiler.ir.nodes import KernelIR
from jaxext._compiler.ir.source import SlowPath

if TYPE_CHECKING:  # `import jaxext` does not load the planner.
    from jaxext._compiler.costs.choices import Choice


class Facts(NamedTuple):
    """How a kernel runs. `None` stands for what XLA or the GPU decides."""

    threads: int | None
    vectors: str
    writes: Mapping[str, str]
    scratch_bytes: int | None
    slow_paths: tuple[SlowPath, ...] = ()
    choices: tuple["Choice", ...] = ()


class Backend(Protocol):
    """A module with these functions. Each may raise `Unsupported`."""

    def run(self, kernel: KernelIR, arrays: Sequence[Array], on_cpu: bool) -> list[Array]:
        """A JAX function from an array for each of the kernel's inputs to one for each output.

        An output starts as zeros, unless it is an input too. The grid is not empty.
        """
        ...

    def source(self, kernel: KernelIR) -> str:
        """The generated code."""
        ...

    def describe(self, kernel: KernelIR) -> Facts:
        """What `jx.explain` says about it."""
        ...
