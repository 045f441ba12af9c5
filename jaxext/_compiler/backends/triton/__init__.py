"""The GPU back end: Triton source, launched through `jax-triton`.

`module` prints the kernel, and `launch` runs it. Only `launch` needs Triton.
"""

from collections.abc import Sequence

from jaxtyping import Array

from jaxext._compiler.backends.triton import launch, module
from jaxext._compiler.ir.nodes import KernelIR


def run(kernel: KernelIR, arrays: Sequence[Array], on_cpu: bool) -> list[Array]:
    return launch.run(kernel, module.write(kernel), arrays)


def source(kernel: KernelIR) -> str:
    return module.write(kernel).text
