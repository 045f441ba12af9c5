"""Turn the first fault of a run into an error."""

import numpy as np
from jaxtyping import Array

from jaxext._compiler.ir.nodes import CheckOp, KernelIR, LoadOp, Op, PlacedOp, StoreOp, Value
from jaxext._compiler.ir.source import source_line


def _verb(op: Op) -> str:
    if isinstance(op, LoadOp):
        return "read"
    return "wrote" if isinstance(op, StoreOp) else "atomically updated"


def accesses(kernel: KernelIR) -> list[PlacedOp]:
    return [op for op in kernel.ops if isinstance(op, PlacedOp)]


def program_ids(kernel: KernelIR) -> dict[Op, tuple[Value, ...]]:
    """The ids to report for each access. The check before it has them as the user's body sees
    them: with the sequential axes, which are loops here, and without the axes of `vmap`."""
    found = {}
    for block in kernel.blocks:
        ids = kernel.body.params
        for op in block.ops:
            ids = op.args if isinstance(op, CheckOp) else ids
            if isinstance(op, PlacedOp):
                found[op] = ids
    return found


def raise_fault(kernel: KernelIR, fault: Array) -> None:
    """`fault` has three rows, padded with -1: a flag and the cell's index, then for this access and
    for the one that it races with, its position in `accesses` and its program's ids."""
    (flag, *index), (number, *ids), (other_number, *other_ids) = np.asarray(fault).tolist()
    if flag < 0:
        return
    op = accesses(kernel)[number]
    buffer, line = op.place.buffer, source_line(op.source)
    cell = f"{buffer.name}[{', '.join(map(str, index[: len(buffer.shape)]))}]"
    first, second = (tuple(i for i in xs if i >= 0) for xs in (other_ids, ids))
    if isinstance(op, CheckOp):
        raise IndexOutOfRange(
            f"{kernel.name}: `{cell}` is out of range for the shape {buffer.shape}, in program "
            f"{second} at {line}. Correct the index, or mask the lane off."
        )
    other = accesses(kernel)[other_number]
    kind = "read-write" if LoadOp in (type(op), type(other)) else "write-write"
    raise RuntimeError(
        f"{kernel.name}: a {kind} race on `{cell}`. Program {first} {_verb(other)} it at "
        f"{source_line(other.source)}, and program {second} {_verb(op)} it at {line}. "
        "Give each program its own cells, use atomics, or leave out `independent=True`."
    )


class IndexOutOfRange(IndexError, RuntimeError):
    """It is a `RuntimeError` too, as that is what it becomes under `jit`."""
