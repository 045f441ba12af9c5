"""The native back end: LLVM code that XLA calls through its FFI."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
from jaxtyping import Array

from jaxext import _compat
from jaxext._compiler.backends.cpu import report
from jaxext._compiler.backends.cpu.cache import cached, storable
from jaxext._compiler.backends.cpu.codegen import module
from jaxext._compiler.backends.cpu.stages import stages
from jaxext._compiler.backends.protocol import Facts
from jaxext._compiler.ir.nodes import KernelIR
from jaxext._compiler.machine import Machine, host


@storable
@dataclasses.dataclass(eq=False)
class NativeCall:
    """The foreign call of one stage. `results` has a shape and a dtype for each of its outputs,
    and then for its workspace."""

    code: str
    inputs: list[int]
    outputs: list[int]
    results: list[tuple[list[int], str]]
    prints: bool


@storable
@dataclasses.dataclass(eq=False)
class NativeKernel:
    """A compiled kernel. Its buffers have numbers, which start with those of its inputs."""

    calls: list[NativeCall]
    outputs: list[int]


#: What gets each part of a large module as soon as it is written.
_on_part = contextvars.ContextVar[Callable[[str], object]]("on_part", default=lambda text: None)


@_compat.weakref_lru_cache
def _write(kernel: KernelIR, machine: Machine) -> list[module.LLVMModule]:
    unpinned = dataclasses.replace(kernel)  # The result must not keep its key alive.
    return [module.write(stage, machine, _on_part.get()) for stage in stages(unpinned, machine)]


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Start LLVM, and give it the parts of any large kernel that is written meanwhile."""
    from jaxext._compiler.backends.cpu.native import jit  # The package must import without LLVM.

    jit.prepare()
    token = _on_part.set(jit.prepare)
    try:
        yield
    finally:
        _on_part.reset(token)


def prepare(kernel: KernelIR) -> None:
    """Let LLVM work on a kernel while the caller goes on to `compile_kernel`."""
    from jaxext._compiler.backends.cpu.native import jit

    with compiling():
        jit.prepare(*(text for written in _write(kernel, host()) for text in written.texts))


def compile_kernel(kernel: KernelIR) -> NativeKernel:
    """It raises `Unsupported` for what this back end lacks."""
    from jaxext._compiler.backends.cpu.native import jit

    prepare(kernel)
    jit.start()
    modules = _write(kernel, host())
    whole = modules[0].stage.whole
    numbers = {b: k for k, b in enumerate(dict.fromkeys(whole.inputs + whole.outputs))}
    types = {  # Passes keep only the bytes of a buffer.
        b: (list(map(int, given.shape)), given.dtype.name)
        for b, given in zip(whole.outputs, kernel.outputs, strict=True)
    }
    calls = []
    for written in modules:
        part, code = written.stage.programs, jit.build(*written.texts)
        inputs, outputs = [numbers[b] for b in part.inputs], [numbers[b] for b in part.outputs]
        results = [*(types[b] for b in part.outputs), ([int(written.workspace)], "uint8")]
        calls.append(NativeCall(code, inputs, outputs, results, part.prints))
    return NativeKernel(calls, [numbers[b] for b in whole.outputs])


def call(kernel: NativeKernel, arrays: Sequence[Array]) -> list[Array]:
    from jaxext._compiler.backends.cpu.native import jit

    jit.start()
    given = dict(enumerate(arrays))
    for step in kernel.calls:
        outputs = {number: k for k, number in enumerate(step.outputs)}
        foreign = jax.ffi.ffi_call(
            jit.TARGET,
            [jax.ShapeDtypeStruct(shape, np.dtype(dtype)) for shape, dtype in step.results],
            has_side_effect=step.prints,
            input_output_aliases={k: outputs[x] for k, x in enumerate(step.inputs) if x in outputs},
        )
        with jax.enable_x64():  # The buffers have their types, and JAX must not narrow them.
            *found, _workspace = foreign(*(given[x] for x in step.inputs), code=step.code)
        given.update(zip(step.outputs, found, strict=True))
    return [given[x] for x in kernel.outputs]


def run(kernel: KernelIR, arrays: Sequence[Array], on_cpu: bool) -> list[Array]:
    return call(cached(("kernel", kernel), lambda: compile_kernel(kernel)), arrays)


def source(kernel: KernelIR) -> str:
    return "\n".join(text for code in _write(kernel, host()) for text in code.texts)


def describe(kernel: KernelIR) -> Facts:
    return report.describe(kernel, _write(kernel, host()))
