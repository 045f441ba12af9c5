"""Turn the first fault of a run into an error."""

from typing import Any, NamedTuple

import numpy as np

from jaxext.backends.ir.nodes import Kernel, Op
from jaxext.backends.ir.source import source_line

_VERBS = {
    "load": "read",
    "store": "wrote",
    "atomic": "atomically updated",
    "cas": "atomically updated",
}


class Fault(NamedTuple):
    """`op` and `other_op` are positions in `accesses`, or -1. The lists are padded."""

    op: Any
    index: Any
    ids: Any
    other_op: Any
    other_program: Any


def accesses(kernel: Kernel) -> list[Op]:
    return [op for op, _ in kernel.body.walk() if op.at]


def raise_fault(kernel: Kernel, fault: Fault) -> None:
    fault = Fault(*(np.asarray(x).tolist() for x in fault))
    if fault.op < 0:
        return
    op = accesses(kernel)[fault.op]
    buffer, line = op.place.buffer, source_line(op.source)
    cell = f"{buffer.name}[{', '.join(map(str, fault.index[: len(buffer.shape)]))}]"
    if op.kind == "check":
        raise IndexOutOfRange(
            f"{kernel.name}: `{cell}` is out of range for the shape {buffer.shape}, in program "
            f"{tuple(fault.ids[: len(op.args)])} at {line}. "
            "Correct the index, or mask the lane off."
        )
    other = accesses(kernel)[fault.other_op]
    first, second = (
        tuple(map(int, np.unravel_index(n, kernel.grid)))
        for n in (fault.other_program, fault.ids[0])
    )
    kind = "read-write" if "load" in (op.kind, other.kind) else "write-write"
    raise RuntimeError(
        f"{kernel.name}: a {kind} race on `{cell}`. Program {first} {_VERBS[other.kind]} it at "
        f"{source_line(other.source)}, and program {second} {_VERBS[op.kind]} it at {line}. "
        "Give each program its own cells, use atomics, or list the grid axis in `sequential`."
    )


class IndexOutOfRange(IndexError, RuntimeError):
    """It is a `RuntimeError` too, as that is what it becomes under `jit`."""
