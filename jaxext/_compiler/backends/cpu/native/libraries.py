"""The call frames with which native code reaches jaxlib's LAPACK routines.

They are XLA FFI handlers, and each gets a frame for one matrix or a small batch. The frame's API
is a stand-in with no threads, as the caller is on a thread of XLA's pool already. A routine is
tried once before any code calls it, so one that a new jaxlib has changed is left to XLA.
"""

import ctypes
import functools
import hashlib
import json
import re
from collections.abc import Sequence
from ctypes import addressof, c_int32, c_int64, c_void_p, sizeof
from typing import Any

import numpy as np

from jaxext import _compat
from jaxext._compiler.backends.cpu.native import layouts
from jaxext._compiler.frontend.lapack import Item, LapackRoutine

_PREFIX = "jaxext_routine_"
_DTYPES = {"bool": 1, "int32": 4, "uint8": 6, "float32": 11, "float64": 12}
_DTYPES |= {"complex64": 15, "complex128": 18}
_BUFFER, _SCALAR, _EXECUTE = 1, 3, 3
_Function = ctypes.CFUNCTYPE(c_void_p, c_void_p)


_routines: dict[str, LapackRoutine] = {}
#: Any pointer but null is an error.
_refuse = _Function(lambda _: 1)


@functools.cache
def _api(function: int) -> layouts.Api:
    """An API that has one function in the place of each."""

    class Padded(layouts.Api):
        _fields_ = [("later", c_void_p * 128)]

    api, first = Padded(struct_size=sizeof(Padded)), layouts.Api.Error_Create.offset
    slots = (c_void_p * ((sizeof(api) - first) // sizeof(c_void_p))).from_buffer(api, first)
    slots[:] = [function] * len(slots)
    return api


class _RoutineFrame:
    """`call` lacks only the addresses of the data. The other attributes keep its parts alive."""

    def __init__(self, routine: LapackRoutine, refusal: int) -> None:
        self._parts: list[object] = []
        items = [*routine.operands, *routine.results]
        self.buffers = (layouts.FfiBuffer * len(items))(*map(self._buffer, items))
        addresses = [addressof(buffer) for buffer in self.buffers]
        count = len(routine.operands)
        frame = layouts.CallFrame(api=addressof(_api(refusal)), stage=_EXECUTE)
        frame.struct_size = layouts.CallFrame.future.offset
        frame.args, frame.results = map(self._buffers, (addresses[:count], addresses[count:]))
        names = (layouts.ByteSpan(self._bytes(k.encode()), len(k)) for k, _ in routine.attributes)
        frame.attributes = layouts.Attributes(
            struct_size=sizeof(layouts.Attributes),
            size=len(routine.attributes),
            types=self._list(c_int32, [_SCALAR] * len(routine.attributes)),
            names=self._list(c_void_p, list(map(self._keep, names))),
            items=self._list(c_void_p, [self._scalar(x) for _, x in routine.attributes]),
        )
        handler = _compat.lapack_handler(routine.target)
        self.call = layouts.LibraryCall(frame, handler, addressof(self.buffers))

    def _keep(self, part: ctypes.Structure | ctypes.Array) -> int:
        self._parts.append(part)
        return addressof(part)

    def _bytes(self, data: bytes) -> int:
        return self._keep(ctypes.create_string_buffer(data))

    def _list(self, kind: type[c_int64 | c_int32 | c_void_p], items: Sequence[int]) -> int:
        return self._keep((kind * len(items))(*items))

    def _buffer(self, item: Item) -> layouts.FfiBuffer:
        shape, size = self._list(c_int64, item[0]), sizeof(layouts.FfiBuffer)
        return layouts.FfiBuffer(size, None, _DTYPES[item[1]], None, len(item[0]), shape)

    def _buffers(self, addresses: Sequence[int]) -> layouts.Buffers:
        kinds, items = (
            self._list(c_int32, [_BUFFER] * len(addresses)),
            self._list(c_void_p, addresses),
        )
        return layouts.Buffers(sizeof(layouts.Buffers), None, len(addresses), kinds, items)

    def _scalar(self, x: bool | str) -> int:
        dtype, data = ("bool", bytes([x])) if isinstance(x, bool) else ("uint8", x.encode())
        return self._keep(layouts.Scalar(_DTYPES[dtype], self._bytes(data)))


@functools.cache
def _works(routine: LapackRoutine) -> bool:
    frame = _RoutineFrame(routine, ctypes.cast(_refuse, c_void_p).value or 0)
    arrays = [np.zeros(shape, dtype) for shape, dtype in (*routine.operands, *routine.results)]
    for buffer, array in zip(frame.buffers, arrays, strict=True):
        buffer.data = array.ctypes.data
    return bool(frame.call.handler) and not _Function(frame.call.handler)(addressof(frame.call))


def is_callable(routine: LapackRoutine) -> bool:
    """Whether a routine takes such a call, on matrices of one cell."""
    return _works(routine.with_shapes(lambda shape: (1,) * len(shape)))


def register(routine: LapackRoutine) -> str:
    """The symbol of a routine's `LibraryCall`, which is the same in every process."""
    symbol = _PREFIX + hashlib.sha256(json.dumps(routine).encode()).hexdigest()[:16]
    _routines[symbol] = routine
    return symbol


def descriptions(module: str) -> dict[str, LapackRoutine]:
    """What another process must `restore` to run the calls of a module."""
    return {x: _routines[x] for x in re.findall(rf"^@({_PREFIX}\w+) =", module, re.MULTILINE)}


@functools.cache
def _frame(routine: LapackRoutine, refusal: int) -> _RoutineFrame | None:
    return _RoutineFrame(routine, refusal) if is_callable(routine) else None


def restore(description: Sequence[object], refusal: int) -> int | None:
    """The address for a symbol, if this process can make its call. `refusal` is a native function
    that returns an error."""

    def frozen(x: Any) -> Any:
        return tuple(map(frozen, x)) if isinstance(x, list) else x

    frame = _frame(LapackRoutine(*frozen(description)), refusal)
    return frame and addressof(frame.call)
