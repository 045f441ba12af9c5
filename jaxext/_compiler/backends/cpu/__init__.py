"""The native back end: LLVM code that XLA calls through its FFI."""

from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Array

from jaxext._compiler.backends.cpu import jit, module, runtime, target
from jaxext._compiler.ir.nodes import KernelIR


def run(kernel: KernelIR, arrays: Sequence[Array], on_cpu: bool) -> list[Array]:
    runtime.api_version()
    code = module.write(kernel, target.host(), target.threads())
    results = [jax.ShapeDtypeStruct(buffer.shape, buffer.dtype) for buffer in kernel.outputs]
    call = jax.ffi.ffi_call(
        jit.TARGET,
        [*results, jax.ShapeDtypeStruct((code.workspace,), np.uint8)],
        has_side_effect=kernel.prints,
        input_output_aliases={
            kernel.inputs.index(b): k for k, b in enumerate(kernel.outputs) if b in kernel.inputs
        },
    )
    return list(call(*arrays, code=jit.register(code.text))[:-1])


def source(kernel: KernelIR) -> str:
    return module.write(kernel, target.host(), target.threads()).text
