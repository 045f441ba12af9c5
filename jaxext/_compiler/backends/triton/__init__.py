"""The GPU back end: Triton source, launched through `jax-triton`.

`module` prints the kernel, and `launch` runs it. Only `launch` needs Triton.
"""

from collections.abc import Sequence

from jaxtyping import Array

from jaxext._compiler.analysis import ownership
from jaxext._compiler.backends.protocol import Facts
from jaxext._compiler.backends.triton import launch, module
from jaxext._compiler.backends.triton.passes.blocks import gpu_lanes
from jaxext._compiler.ir.nodes import KernelIR
from jaxext._compiler.pipeline import EXPAND


def run(kernel: KernelIR, arrays: Sequence[Array], on_cpu: bool) -> list[Array]:
    return launch.run(kernel, module.write(kernel), arrays)


def source(kernel: KernelIR) -> str:
    return module.write(kernel).text


def describe(kernel: KernelIR) -> Facts:
    module.write(kernel)
    writes = {}
    for k, buffer in enumerate(kernel.outputs):
        is_owned = ownership.is_owned(kernel, buffer)
        writes[f"{k}: {buffer.name}"] = "each cell by one program" if is_owned else "by atomics"
    vectors = "along the tiles of each program"
    if lanes := gpu_lanes(EXPAND(kernel)):
        vectors = f"{lanes.width} programs along grid axis {lanes.axis} in each block of threads"
    return Facts(None, vectors, writes, None)
