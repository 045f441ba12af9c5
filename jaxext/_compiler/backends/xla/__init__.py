"""The portable back end: many programs at a time, in lock-step, as plain StableHLO."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxext._compiler.analysis import ownership
from jaxext._compiler.backends.xla.lockstep import LockStep
from jaxext._compiler.ir.interpret import stablehlo
from jaxext._compiler.ir.nodes import Kernel
from jaxext._compiler.ir.rewrite import sequence
from jaxext._compiler.passes.dce import prune, waits
from jaxext._compiler.passes.inline import inline
from jaxext._compiler.passes.padding import pad

#: The bytes of the largest tile, over all the programs that run together. A CPU is fastest on
#: what stays in cache, unless there are products for its threads to share.
_CPU_BYTES, _CPU_PRODUCT_BYTES, _ACCELERATOR_BYTES = 2**16, 2**21, 2**26
_LOCAL_BYTES = 2**26


def _chunk(kernel: Kernel, on_cpu: bool) -> list[int]:
    """The part of the grid that runs at once: whole inner axes, and a piece of the next."""
    ops = [op for op, _ in kernel.body.walk()]
    tile = max((x.nbytes for op in ops for x in (*op.args, *op.results)), default=1)
    local = sum(op.attrs["buffer"].nbytes for op in ops if op.kind == "alloc")
    budget = _CPU_PRODUCT_BYTES if any(op.kind == "dot" for op in ops) else _CPU_BYTES
    budget = budget if on_cpu else _ACCELERATOR_BYTES
    room, chunk = max(min(budget // max(tile, 32), _LOCAL_BYTES // max(local, 1)), 1), []
    for n in reversed(kernel.grid):
        size = min(n, room)
        chunk.append(next((k for k in range(size, size // 2, -1) if n % k == 0), size))
        room = room // n if n <= room else 1
    return chunk[::-1]


def _serial_axes(kernel: Kernel) -> set[int]:
    """The grid axes along which lock-step would not give the results of the serial order.

    One atomic on a buffer meets the programs in their order. Several would interleave them.
    """
    if kernel.prints or waits(kernel):
        return set(range(len(kernel.grid)))
    visits = lambda parents: 1 + any(parent.kind == "loop" for parent in parents)
    revisited = [b for b in kernel.outputs if sum(visits(p) for _, p in kernel.uses[b]) > 1]
    return ownership.ordered_axes(kernel) if ownership.ordered_axes(kernel, revisited) else set()


def run(kernel: Kernel, arrays: Sequence[Any], on_cpu: bool) -> list[Any]:
    given = dict(zip(kernel.inputs, arrays))
    kernel = sequence(kernel, sorted(_serial_axes(kernel)))
    padded, wider = pad(inline(kernel))
    padded = prune(padded)
    for old, new in wider.items():
        if old in given:
            given[new] = jnp.pad(given[old], [(0, n - m) for n, m in zip(new.shape, old.shape)])

    machine = LockStep(padded, [given[buffer] for buffer in padded.inputs])
    chunk = _chunk(padded, on_cpu)
    split = max((a for a, (n, k) in enumerate(zip(padded.grid, chunk)) if k < n), default=None)
    if split is None:
        machine.programs([0] * len(chunk), chunk)
    else:
        _sweep(machine, chunk, split)
    results = dict(zip(padded.outputs, machine.outputs()))
    return [results[wider.get(b, b)][tuple(map(slice, b.shape))] for b in kernel.outputs]


def _sweep(machine: LockStep, chunk: list[int], split: int) -> None:
    """Run the grid in order, a chunk at a time. A smaller chunk ends each row along `split`."""
    grid, body = machine.kernel.grid, machine.kernel.body
    count, rest = divmod(grid[split], chunk[split])
    tail = [0] * (len(grid) - split - 1)

    def row(i: Any, _: None) -> None:
        outer = [i // math.prod(grid[a + 1 : split]) % grid[a] for a in range(split)]
        piece = lambda j, _: machine.programs([*outer, j * chunk[split], *tail], chunk)
        machine.repeat(body, np.int32(count), None, piece, None)
        if rest:
            last = [*chunk[:split], rest, *chunk[split + 1 :]]
            machine.programs([*outer, grid[split] - rest, *tail], last)

    if split:
        machine.repeat(body, np.int32(math.prod(grid[:split])), None, row, None)
    else:
        row(0, None)


def source(kernel: Kernel) -> str:
    return stablehlo(run, kernel)
