"""The structures that the handler shares with XLA, after `xla/ffi/api/c_api.h`, and its own.

Each of XLA's lists its fields up to the last one that the handler uses.
"""

import ctypes
from ctypes import c_int32, c_int64, c_size_t, c_void_p

_CACHE_LINE = 64


class Header(ctypes.Structure):
    """How most of XLA's structures start."""

    _fields_ = [("struct_size", c_size_t), ("extension", c_void_p)]


class Version(Header):
    _fields_ = [("major", c_int32), ("minor", c_int32)]


class Api(Header):
    _fields_ = [
        ("version", Version),
        ("internal", c_void_p),
        ("Error_Create", c_void_p),
        ("Error_GetMessage", c_void_p),
        ("Error_Destroy", c_void_p),
        ("unused", c_void_p * 4),
        ("State_Set", c_void_p),
        ("State_Get", c_void_p),
        ("also_unused", c_void_p * 2),
        ("ThreadPool_Schedule", c_void_p),
    ]


class Buffers(Header):
    """The arguments of a call, or its results."""

    _fields_ = [("size", c_int64), ("types", c_void_p), ("items", c_void_p)]


class Attributes(Header):
    _fields_ = [("size", c_int64), ("types", c_void_p), ("names", c_void_p), ("items", c_void_p)]


class CallFrame(Header):
    _fields_ = [
        ("api", c_void_p),
        ("context", c_void_p),
        ("stage", c_int32),
        ("args", Buffers),
        ("results", Buffers),
        ("attributes", Attributes),
        ("future", c_void_p),
    ]


class FfiBuffer(Header):
    _fields_ = [("dtype", c_int32), ("data", c_void_p), ("rank", c_int64), ("shape", c_void_p)]


class Scalar(ctypes.Structure):
    _fields_ = [("dtype", c_int32), ("value", c_void_p)]


class LibraryCall(ctypes.Structure):
    """A call of another handler. `buffers` lists those of the frame, which have no data yet."""

    _fields_ = [("frame", CallFrame), ("handler", c_void_p), ("buffers", c_void_p)]


class ByteSpan(ctypes.Structure):
    _fields_ = [("data", c_void_p), ("length", c_size_t)]


class MetadataExtension(ctypes.Structure):
    """A frame with this extension asks about the handler, and is no call."""

    _fields_ = [
        ("struct_size", c_size_t),
        ("kind", c_int32),
        ("next", c_void_p),
        ("metadata", c_void_p),
    ]


class Metadata(ctypes.Structure):
    _fields_ = [("struct_size", c_size_t), ("version", Version), ("traits", c_int32)]


class CreateError(Header):
    _fields_ = [("message", c_void_p), ("code", c_int32)]


class DestroyError(Header):
    _fields_ = [("error", c_void_p)]


class ScheduleTask(Header):
    _fields_ = [("context", c_void_p), ("task", c_void_p), ("data", c_void_p)]


class State(Header):
    """The arguments with which a handler sets the state of a call, or gets it."""

    _fields_ = [
        ("context", c_void_p),
        ("stage", c_int32),
        ("type_id", c_void_p),
        ("state", c_void_p),
    ]


class TypeInfo(Header):
    _fields_ = [("deleter", c_void_p)]


class Entry(ctypes.Structure):
    """The state of each call of one kernel. It counts those that XLA has `released`."""

    _fields_ = [("handler", c_void_p), ("released", c_int64)]


class Request(ctypes.Structure):
    """The handler asks Python for the entry of some code, or for the reason why there is none."""

    _fields_ = [
        ("code", ctypes.POINTER(ByteSpan)),
        ("entry", c_void_p),
        ("refusal", ctypes.c_char_p),
    ]


class Job(ctypes.Structure):
    """What the threads of a call share. The two busy counters have a cache line each."""

    _fields_ = [
        ("next_ticket", c_int64),
        ("first_gap", ctypes.c_char * (_CACHE_LINE - 8)),
        ("tickets_done", c_int64),
        ("second_gap", ctypes.c_char * (_CACHE_LINE - 8)),
        ("threads", c_int64),
        ("owners", c_int64),
        ("task", c_void_p),
        ("buffers", c_void_p),
        ("end0", c_int64),
        ("end1", c_int64),
        ("end2", c_int64),
    ]


def offset(structure: type[ctypes.Structure], path: str) -> int:
    """The bytes in front of a field. Dots lead into nested structures."""
    name, _, rest = path.partition(".")
    inner = offset(type(getattr(structure(), name)), rest) if rest else 0
    return getattr(structure, name).offset + inner
