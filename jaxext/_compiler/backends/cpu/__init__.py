"""The native back end: LLVM code that XLA calls through its FFI."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Array

from jaxext import _compat
from jaxext._compiler.backends.cpu import report
from jaxext._compiler.backends.cpu.codegen import module
from jaxext._compiler.backends.cpu.stages import stages
from jaxext._compiler.backends.protocol import Facts
from jaxext._compiler.ir.nodes import Buffer, KernelIR
from jaxext._compiler.machine import Machine, host


@_compat.weakref_lru_cache
def _write(kernel: KernelIR, machine: Machine) -> list[module.LLVMModule]:
    unpinned = dataclasses.replace(kernel)  # The result must not keep its key alive.
    return [module.write(stage, machine) for stage in stages(unpinned, machine.cores)]


def _call(
    code: module.LLVMModule, arrays: Sequence[Array], types: Sequence[Buffer]
) -> Sequence[Array]:
    from jaxext._compiler.backends.cpu.native import jit  # The package must import without LLVM.

    kernel = code.stage.programs
    results = [jax.ShapeDtypeStruct(buffer.shape, buffer.dtype) for buffer in types]
    call = jax.ffi.ffi_call(
        jit.TARGET,
        [*results, jax.ShapeDtypeStruct((code.workspace,), np.uint8)],
        has_side_effect=kernel.prints,
        input_output_aliases={
            kernel.inputs.index(b): k for k, b in enumerate(kernel.outputs) if b in kernel.inputs
        },
    )
    jit.load(built := jit.build(code.text))
    with jax.enable_x64():  # The buffers have their types already, and JAX must not narrow them.
        return call(*arrays, code=built)[:-1]


def run(kernel: KernelIR, arrays: Sequence[Array], on_cpu: bool) -> list[Array]:
    modules = _write(kernel, host())
    whole = modules[0].stage.whole
    given = dict(zip(whole.inputs, arrays, strict=True))
    types = dict(zip(whole.outputs, kernel.outputs, strict=True))  # Passes keep only the bytes.
    for code in modules:
        part = code.stage.programs
        found = _call(code, [given[b] for b in part.inputs], [types[b] for b in part.outputs])
        given.update(zip(part.outputs, found, strict=True))
    return [given[buffer] for buffer in whole.outputs]


def source(kernel: KernelIR) -> str:
    return "\n".join(code.text for code in _write(kernel, host()))


def describe(kernel: KernelIR) -> Facts:
    return report.describe(kernel, _write(kernel, host()))
