"""What a back end is."""

from collections.abc import Sequence
from typing import Protocol

from jaxtyping import Array

from jaxext._compiler.ir.nodes import KernelIR


class Backend(Protocol):
    """A module with these two functions. Either may raise `Unsupported`."""

    def run(self, kernel: KernelIR, arrays: Sequence[Array], on_cpu: bool) -> list[Array]:
        """A JAX function from an array for each of the kernel's inputs to one for each output.

        An output starts as zeros, unless it is an input too. The grid is not empty.
        """
        ...

    def source(self, kernel: KernelIR) -> str:
        """The generated code."""
        ...
