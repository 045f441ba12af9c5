"""The portable back end: many programs at a time, in lock-step, as plain StableHLO."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxext._compiler.backends.protocol import Facts
from jaxext._compiler.backends.xla.lockstep import LockStep
from jaxext._compiler.backends.xla.padding import pad_ragged
from jaxext._compiler.backends.xla.poison import poison_sums
from jaxext._compiler.ir.interpret import Arrays
from jaxext._compiler.ir.nodes import Buffer, DotOp, KernelIR, LocalOp
from jaxext._compiler.ir.verify import verify
from jaxext._compiler.machine import GENERIC
from jaxext._compiler.passes.dce import eliminate_dead_code as dce
from jaxext._compiler.passes.inline import inline
from jaxext._compiler.passes.recalls import resolve_recalls
from jaxext._compiler.passes.serialize import serialize_interleaved
from jaxext._compiler.pipeline import Pipeline

#: The bytes of the largest tile, over all the programs that run together. A CPU is fastest on
#: what stays in cache, unless there are products for its threads to share. On an accelerator each
#: turn of a loop costs launches, and XLA fuses most tiles away.
_CPU_BYTES, _CPU_PRODUCT_BYTES = 2 * GENERIC.l1_bytes, 2 * GENERIC.l2_bytes
_ACCELERATOR_BYTES = 2**31
#: The same for the programs' own buffers, which are certain to take memory.
_CPU_LOCAL_BYTES, _ACCELERATOR_LOCAL_BYTES = 2**26, 2**28

XLA = Pipeline(resolve_recalls, inline, dce, serialize_interleaved, pad_ragged, poison_sums, dce)


def _chunk(kernel: KernelIR, on_cpu: bool) -> list[int]:
    """The part of the grid that runs at once: whole inner axes, and a piece of the next."""
    ops = kernel.ops
    tile = max((x.nbytes for op in ops for x in (*op.args, *op.results)), default=1)
    local = sum(op.buffer.nbytes for op in ops if isinstance(op, LocalOp))
    if on_cpu:
        budget = _CPU_PRODUCT_BYTES if any(isinstance(op, DotOp) for op in ops) else _CPU_BYTES
        tile, local_budget = max(tile, 32), _CPU_LOCAL_BYTES
    else:
        given = sum(buffer.nbytes for buffer in kernel.arguments)
        budget, local_budget = max(_ACCELERATOR_BYTES, given), max(_ACCELERATOR_LOCAL_BYTES, given)
    room, chunk = max(min(budget // max(tile, 1), local_budget // max(local, 1), 2**30), 1), []
    for n in reversed(kernel.grid):
        size = min(n, room)
        chunk.append(next((k for k in range(size, size // 2, -1) if n % k == 0), size))
        room = room // n if n <= room else 1
    return chunk[::-1]


def _pad_to(buffer: Buffer, x: Array) -> Array:
    widths = [(0, n - m) for n, m in zip(buffer.shape, x.shape, strict=True)]
    return x if x.shape == buffer.shape else jnp.pad(x, widths)


def run(kernel: KernelIR, arrays: Sequence[Array], on_cpu: bool) -> list[Array]:
    padded = XLA(kernel)
    verify(padded)
    machine = LockStep(padded, list(map(_pad_to, padded.inputs, arrays)), on_cpu)
    chunk = _chunk(padded, on_cpu)
    split = max((a for a, n in enumerate(padded.grid) if chunk[a] < n), default=None)
    if split is None:
        machine.programs([0] * len(chunk), chunk)
    else:
        _sweep(machine, chunk, split)
    results = zip(machine.outputs(), kernel.outputs, strict=True)
    return [x[tuple(map(slice, b.shape))] for x, b in results]


def _sweep(machine: LockStep, chunk: list[int], split: int) -> None:
    """Run the grid in order, a chunk at a time. A smaller chunk ends each row along `split`."""
    grid, body = machine.kernel.grid, machine.kernel.body
    count, rest = divmod(grid[split], chunk[split])
    tail = [0] * (len(grid) - split - 1)

    def row(i: Array | int, _: Arrays = ()) -> Arrays:
        outer = [i // math.prod(grid[a + 1 : split]) % grid[a] for a in range(split)]

        def piece(j: Array, _: Arrays) -> Arrays:
            return machine.programs([*outer, j * chunk[split], *tail], chunk)

        machine.repeat(body, np.int32(count), piece)
        if rest:
            last = [*chunk[:split], rest, *chunk[split + 1 :]]
            machine.programs([*outer, grid[split] - rest, *tail], last)
        return ()

    if split:
        machine.repeat(body, np.int32(math.prod(grid[:split])), row)
    else:
        row(0)


def source(kernel: KernelIR) -> str:
    shapes = [jax.ShapeDtypeStruct(buffer.shape, buffer.dtype) for buffer in kernel.inputs]
    on_cpu = jax.default_backend() == "cpu"
    return jax.jit(lambda *arrays: run(kernel, arrays, on_cpu)).lower(*shapes).as_text()


def describe(kernel: KernelIR) -> Facts:
    padded = XLA(kernel)
    count = math.prod(_chunk(padded, jax.default_backend() == "cpu"))
    writes = {f"{k}: {b.name}": "by XLA's scatters" for k, b in enumerate(kernel.outputs)}
    return Facts(None, f"{count:,} programs at a time, as whole arrays", writes, None)
