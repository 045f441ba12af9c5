"""How a buffer lies in GPU memory.

Triton's atomics need cells of 32 or 64 bits. A narrower buffer with an atomic is widened: a float
to f32, a bool to 0 or 1, and an integer to the *high* bits of a word, where it wraps and compares
as it does in its own type.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array

from jaxext._compiler.backends.triton.tiles import atom, type_name
from jaxext._compiler.ir.nodes import Buffer, KernelIR, LoadOp, StoreOp
from jaxext._compiler.ir.types import F32, I32, U32, is_narrow


class Storage(NamedTuple):
    dtype: np.dtype
    cell: np.dtype

    @staticmethod
    def of(kernel: KernelIR, buffer: Buffer) -> "Storage":
        dtype = buffer.dtype
        has_atomics = any(not isinstance(op, LoadOp | StoreOp) for op, _ in kernel.uses[buffer])
        if dtype.itemsize >= 4 or not has_atomics:
            return Storage(dtype, dtype)
        if is_narrow(dtype):
            return Storage(dtype, F32)
        return Storage(dtype, U32 if dtype.kind == "u" else I32)

    @property
    def shift(self) -> int:
        return 8 * (self.cell.itemsize - self.dtype.itemsize) if self.dtype.kind in "iu" else 0

    def encode(self, text: str) -> str:
        if self.cell == self.dtype:
            return text
        return f"{atom(text)}.to({type_name(self.cell)})" + f" << {self.shift}" * bool(self.shift)

    def decode(self, text: str) -> str:
        if self.cell == self.dtype:
            return text
        text = f"{atom(text)} >> {self.shift}" if self.shift else text
        return f"{atom(text)}.to({type_name(self.dtype)})"

    def pack(self, array: Array) -> Array:
        return array.astype(self.cell) << self.shift if self.shift else array.astype(self.cell)

    def unpack(self, array: Array) -> Array:
        return (array >> self.shift if self.shift else array).astype(self.dtype)
