"""`debug_print` from native code. The code holds only a number, never the user's text."""

import ctypes
import hashlib
import json
import re
from collections.abc import Sequence

import numpy as np

from jaxext._compiler.ir.nodes import PrintOp
from jaxext.primitives import debug

SYMBOL = "jaxext_print"

_descriptions: dict[int, str] = {}


def register(op: PrintOp) -> int:
    """The number of a print, which is the same in every process."""
    types = [([int(n) for n in x.shape], x.dtype.name) for x in op.args]
    return restore(json.dumps([op.fmt, types, op.pairs]))


def restore(description: str) -> int:
    number = int.from_bytes(hashlib.sha256(description.encode()).digest()[:7])
    _descriptions[number] = description
    return number


def descriptions(module: str) -> list[str]:
    """What another process must `restore` to run the prints of a module."""
    return [_descriptions[int(number)] for number in re.findall(rf"@{SYMBOL}\(i64 (\d+)", module)]


@ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.POINTER(ctypes.c_void_p))
def callback(number: int, pointers: Sequence[int]) -> None:
    fmt, types, pairs = json.loads(_descriptions[number])
    parts = (
        np.frombuffer(
            ctypes.string_at(pointers[k], int(np.prod(shape)) * np.dtype(dtype).itemsize), dtype
        ).reshape(shape)
        for k, (shape, dtype) in enumerate(types)
    )
    debug.emit(fmt, *(next(parts) + 1j * next(parts) if pair else next(parts) for pair in pairs))
