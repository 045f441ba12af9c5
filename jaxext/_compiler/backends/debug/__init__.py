"""The reference back end: one program and one lane at a time, with checks of every access."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxext import _compat
from jaxext._compiler import pipeline
from jaxext._compiler.analysis.limits import MAX_LIVE_BYTES
from jaxext._compiler.backends.debug.machine import Debugger, table_bytes
from jaxext._compiler.backends.debug.report import raise_fault
from jaxext._compiler.backends.protocol import Facts
from jaxext._compiler.ir.interpret import Arrays
from jaxext._compiler.ir.nodes import KernelIR
from jaxext._compiler.ir.printer import first_line, to_text
from jaxext._compiler.ir.source import SlowPath
from jaxext._compiler.ir.verify import verify


def _execute(kernel: KernelIR, arrays: Sequence[Array]) -> tuple[list[Array], Array]:
    if max(kernel.programs, *(buffer.size for buffer in kernel.uses), 0) >= 2**31:
        raise ValueError(f"{kernel.name}: `debug` needs fewer than 2**31 programs and cells.")
    if (nbytes := table_bytes(kernel)) > MAX_LIVE_BYTES:
        raise ValueError(
            f"{kernel.name}: `debug` needs {nbytes:,} bytes to record who touches each cell, but "
            f"may have at most {MAX_LIVE_BYTES:,}. Try it on smaller arrays."
        )
    verify(kernel)
    machine = Debugger(kernel, arrays)

    def program(i: Array, _: Arrays) -> Arrays:
        machine.start(i)
        ids = [i // math.prod(kernel.grid[a + 1 :]) % n for a, n in enumerate(kernel.grid)]
        return machine.block(kernel.body, ids)

    machine.repeat(kernel.body, np.int32(kernel.programs), program)
    return machine.outputs(), machine.memory["fault"]


def run(kernel: KernelIR, arrays: Sequence[Array], on_cpu: bool) -> list[Array]:
    kernel = pipeline.DEBUG(kernel)
    outputs, fault = _execute(kernel, arrays)

    def check(fault: Array) -> np.bool_:
        raise_fault(kernel, fault)
        return np.True_

    fine = jax.pure_callback(check, jax.ShapeDtypeStruct((), bool), fault)
    return [jnp.where(fine, x, jnp.zeros_like(x)) for x in outputs]


def run_now(kernel: KernelIR, arrays: Sequence[Array]) -> list[Array]:
    """Run a kernel outside `jit`, where a fault can be raised as a plain Python error."""
    kernel = pipeline.DEBUG(kernel)
    with _compat.plain_tracing(), _compat.lenient_promotion():
        outputs, fault = jax.jit(lambda *arrays: _execute(kernel, arrays))(*arrays)
    raise_fault(kernel, fault)
    return outputs


def source(kernel: KernelIR) -> str:
    return to_text(kernel)


def describe(kernel: KernelIR) -> Facts:
    line = first_line(kernel)
    slow = SlowPath("`debug`", line, "it checks every access", "Leave `backend` unset when done.")
    writes = {f"{k}: {b.name}": "checked for races" for k, b in enumerate(kernel.outputs)}
    return Facts(1, "along the tiles of each program", writes, table_bytes(kernel), (slow,))
