"""The native back end: LLVM code that XLA calls through its FFI."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Array

from jaxext import _compat
from jaxext._compiler.backends.cpu import jit, module, report, runtime, target
from jaxext._compiler.backends.protocol import Facts
from jaxext._compiler.ir.nodes import KernelIR


@_compat.weakref_lru_cache
def _write(kernel: KernelIR, cores: int) -> module.LLVMModule:
    return module.write(
        dataclasses.replace(kernel), target.host(), cores
    )  # It must not pin its key.


def run(kernel: KernelIR, arrays: Sequence[Array], on_cpu: bool) -> list[Array]:
    runtime.api_version()
    code = _write(kernel, target.threads())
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
    return _write(kernel, target.threads()).text


def describe(kernel: KernelIR) -> Facts:
    return report.describe(kernel, _write(kernel, target.threads()))
