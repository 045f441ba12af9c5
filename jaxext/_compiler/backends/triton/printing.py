"""Print on the host what a GPU's programs have logged."""

import sys
from collections.abc import Mapping, Sequence

import jax
import numpy as np
from jaxtyping import Array

from jaxext._compiler.backends.triton.passes.logs import Log
from jaxext._compiler.ir.nodes import Buffer
from jaxext.primitives import debug


def show(logs: Sequence[Log], arrays: Mapping[Buffer, Array]) -> None:
    """Print the lines on the host, in the order of the programs."""

    def callback(*records: Sequence[Array]) -> None:
        lines, lost = [], 0
        for log, record in zip(logs, records, strict=True):
            count, order, *values = map(np.asarray, record)
            lost += max(int(count) - len(order), 0)
            for row, key in enumerate(order[: int(count)].tolist()):
                parts = (x[row] for x in values)
                shown = [next(parts) + 1j * next(parts) if p else next(parts) for p in log.pairs]
                lines.append((key, log.fmt, shown))
        for _, fmt, shown in sorted(lines, key=lambda line: line[0]):
            debug.emit(fmt, *shown)
        if lost:
            sys.stdout.write(f"debug_print: {lost:,} more lines did not fit in the GPU's log.\n")

    jax.debug.callback(callback, *([arrays[buffer] for buffer in log.buffers] for log in logs))
