"""`debug_print` from native code. The code holds only a number, never the user's text."""

import ctypes
import hashlib
from typing import Any

import numpy as np

from jaxext._compiler.ir.nodes import Op
from jaxext.primitives import debug

SYMBOL = "jaxext_print"

_formats: dict[int, Any] = {}


def register(op: Op) -> int:
    """The number of a print, which is the same in every process."""
    entry = (
        op.attrs["fmt"],
        [x.type for x in op.args],
        op.attrs.get("pairs", (False,) * len(op.args)),
    )
    number = int.from_bytes(hashlib.sha256(ascii(entry).encode()).digest()[:7])
    _formats[number] = entry
    return number


@ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.POINTER(ctypes.c_void_p))
def callback(number: int, pointers: Any) -> None:
    fmt, types, pairs = _formats[number]
    parts = (
        np.frombuffer(
            ctypes.string_at(pointers[k], int(np.prod(shape)) * dtype.itemsize), dtype
        ).reshape(shape)
        for k, (shape, dtype) in enumerate(types)
    )
    debug.emit(fmt, *(next(parts) + 1j * next(parts) if pair else next(parts) for pair in pairs))
