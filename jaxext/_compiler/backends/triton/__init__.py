"""The GPU back end: Triton source, launched through `jax-triton`.

The passes `registers`, `printing`, `arithmetic`, `reshaping` and `addresses` bring a lowered kernel
down to what Triton has. `module` prints the result, and `launch` runs it. Only `launch`
needs Triton.
"""

from collections.abc import Sequence
from typing import Any

from jaxext._compiler.backends.triton import launch, module
from jaxext._compiler.ir.nodes import Kernel


def run(kernel: Kernel, arrays: Sequence[Any], on_cpu: bool) -> list[Any]:
    return launch.run(kernel, module.write(kernel), arrays)


def source(kernel: Kernel) -> str:
    return module.write(kernel).text
