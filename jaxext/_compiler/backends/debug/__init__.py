"""The reference back end: one program and one lane at a time, with checks of every access."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxext import _compat
from jaxext._compiler.backends.debug.machine import Machine
from jaxext._compiler.backends.debug.report import raise_fault
from jaxext._compiler.ir.nodes import Kernel
from jaxext._compiler.ir.printer import to_text
from jaxext._compiler.passes.inline import inline


def _execute(kernel: Kernel, arrays: Sequence[Any]) -> tuple[list[Any], Any]:
    if max(kernel.programs, *(buffer.size for buffer in kernel.uses), 0) >= 2**31:
        raise ValueError(f"{kernel.name}: `debug` needs fewer than 2**31 programs and cells.")
    machine = Machine(kernel, arrays)

    def program(i: Any, _: None) -> None:
        machine.start(i)
        ids = [i // math.prod(kernel.grid[a + 1 :]) % n for a, n in enumerate(kernel.grid)]
        machine.block(kernel.body, ids)

    machine.repeat(kernel.body, np.int32(kernel.programs), None, program, None)
    return machine.outputs(), machine.memory["fault"]


def run(kernel: Kernel, arrays: Sequence[Any], on_cpu: bool) -> list[Any]:
    kernel = inline(kernel)
    outputs, fault = _execute(kernel, arrays)

    def check(fault: Any) -> Any:
        raise_fault(kernel, fault)
        return np.True_

    fine = jax.pure_callback(check, jax.ShapeDtypeStruct((), bool), fault)
    return [jnp.where(fine, x, jnp.zeros_like(x)) for x in outputs]


def run_now(kernel: Kernel, arrays: Sequence[Any]) -> list[Any]:
    """Outside `jit`, raise at once and from Python."""
    kernel = inline(kernel)
    with _compat.plain_tracing(), _compat.lenient_promotion():
        outputs, fault = jax.jit(lambda *arrays: _execute(kernel, arrays))(*arrays)
    raise_fault(kernel, fault)
    return outputs


def source(kernel: Kernel) -> str:
    return to_text(kernel)
