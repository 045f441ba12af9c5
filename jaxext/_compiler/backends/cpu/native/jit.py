"""Link machine code into the process, and make it known to the FFI handler.

A call carries its machine code in an attribute, so an executable also runs in a process that never
traced the kernel. Each kernel is linked by an engine of its own, which goes when XLA has dropped
the last executable that calls it.
"""

import base64
import ctypes
import dataclasses
import functools
import gc
import hashlib
import json
import sys
import threading
import zlib
from collections.abc import Callable, Sequence

import jax
import llvmlite.binding as llvm

from jaxext._compiler.backends.cpu.cache import cached, is_cached
from jaxext._compiler.backends.cpu.native import layouts, libraries, printing, runtime
from jaxext._compiler.backends.cpu.native.llvm import emit, target_machine
from jaxext._compiler.backends.cpu.native.worker import begin, compile_module, wake
from jaxext._compiler.machine import Machine, host

#: The name is all that XLA shows to a process that lacks the handler, so it says what to do.
TARGET = "jaxext_kernel__to_load_it_import_jaxext_after_serialize_executable_or_use_jax_export"

_FOREIGN = (
    b"This executable holds a jaxext kernel for another kind of processor, or another version of "
    b"jaxext or jaxlib. Compile the function again here, or ship it with jax.export."
)
_KEY_BYTES = 32
#: The version of the way in which the attribute is packed.
_FORMAT = 2
#: The modules whose machine code is remembered, in case they are built again.
_MOST_BUILT = 256


@dataclasses.dataclass
class _Linked:
    """The entry was `given` to so many calls. Only Python counts those, and only XLA the others."""

    engine: llvm.ExecutionEngine
    entry: layouts.Entry
    given: int = 0


_STATE_INFO = layouts.TypeInfo(ctypes.sizeof(layouts.TypeInfo))
_lock = threading.Lock()
_built: dict[str, str] = {}
_linked: dict[str, _Linked] = {}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:_KEY_BYTES]


@functools.cache
def _interface() -> str:
    """What machine code takes for granted, apart from the features that LLVM lists.

    Only on x86 is that list complete. Elsewhere the processor's name implies more.
    """
    machine = f"{host().triple} {host().is_x86 or host().cpu}"
    return _digest(f"{_FORMAT} {machine} {runtime.launcher(host())}")


def _features() -> list[str]:
    return [flag for flag in host().features.split(",") if flag.startswith("+")]


def _key(*texts: str) -> str:
    return _digest(" ".join([_interface(), str(host()), *texts]))


def _pack(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data, 1)).decode()


def prepare(*texts: str) -> None:
    """Let LLVM work on modules that `build` will get."""
    wake()
    for text in texts:
        if (key := _key(text)) not in _built and not is_cached(("module", key)):
            begin(text, host())


def _object(text: str, compile: Callable[[str, Machine], bytes]) -> str:
    key = _key(text)
    # The disk cache here serves inputs that have no fingerprint.
    code = _built.pop(key, None) or cached(("module", key), lambda: _pack(compile(text, host())))
    _built[key] = code
    for old in list(_built)[:-_MOST_BUILT]:
        _built.pop(old, None)
    return code


def _attribute(texts: Sequence[str], compile: Callable[[str, Machine], bytes]) -> str:
    whole = "\n".join(texts)
    header = json.dumps([_features(), printing.descriptions(whole), libraries.descriptions(whole)])
    packed = [_pack(header.encode()), *(_object(text, compile) for text in texts)]
    return _key(*texts) + _interface() + " ".join(packed)


def build(*texts: str) -> str:
    """Compile a kernel's modules to the attribute of its calls: a key, the interface, and the code.

    The key is a hash of the modules, so a cached executable cannot get another kernel's code.
    """
    return _attribute(texts, compile_module)


def _link(code: str) -> llvm.ExecutionEngine | None:
    """An engine with what `build` made, if this process can run it."""
    if not code.startswith(_interface(), _KEY_BYTES):
        return None
    packed = code[2 * _KEY_BYTES :].split()
    header, *binaries = (zlib.decompress(base64.b64decode(x)) for x in packed)
    features, prints, routines = json.loads(header)
    if not set(features) <= set(_features()):
        return None
    for description in prints:
        printing.restore(description)
    for symbol, routine in routines.items():
        refusal = _runtime().get_function_address(runtime.REFUSE)
        if not (call := libraries.restore(routine, refusal)):
            return None
        llvm.add_symbol(symbol, call)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(host()))
    for binary in binaries:
        engine.add_object_file(llvm.ObjectFileRef.from_data(binary))
    engine.finalize_object()
    return engine


def _free_unused() -> None:
    """The caller holds the lock, so no entry is given out meanwhile."""
    for key in [key for key, x in _linked.items() if x.entry.released == x.given]:
        _linked.pop(key).engine.close()


def _after_collection(phase: str, info: dict[str, int]) -> None:
    """XLA drops a state in any thread, even as Python exits, so it cannot call Python to say so."""
    if phase == "stop" and info["generation"] == 2 and _lock.acquire(blocking=False):
        try:
            _free_unused()
        finally:
            _lock.release()


@ctypes.CFUNCTYPE(None, ctypes.c_void_p)
def _load(address: int) -> None:
    request = layouts.Request.from_address(address)
    code = ctypes.string_at(request.code.contents.data, request.code.contents.length).decode()
    key = code[:_KEY_BYTES]
    with _lock:
        if key not in _linked:
            _free_unused()
            if (engine := _link(code)) is None:
                request.refusal = _FOREIGN
                return
            handler = engine.get_function_address("handler")
            _linked[key] = _Linked(engine, layouts.Entry(handler))
        _linked[key].given += 1
        request.entry = ctypes.addressof(_linked[key].entry)


def _address(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # pyright: ignore[reportArgumentType]


def _capsule(address: int) -> object:
    return jax.ffi.pycapsule(ctypes.c_void_p(address))


@functools.cache
def _runtime() -> llvm.ExecutionEngine:
    llvm.add_symbol(printing.SYMBOL, _address(printing.callback))
    llvm.add_symbol(runtime.LOAD, _address(_load))
    if sys.platform == "win32":  # A function with a large frame calls it, to touch each page.
        llvm.add_symbol("__chkstk", _address(ctypes.WinDLL("ntdll")["__chkstk"]))
    # It is known to compile, so it can do so here while a worker starts.
    engine = _link(_attribute([runtime.launcher(host())], emit))
    assert engine
    find = engine.get_function_address
    for symbol in runtime.EXPORTS:
        llvm.add_symbol(symbol, find(symbol))
    _STATE_INFO.deleter = find(runtime.RELEASE)
    type_id, info = (
        engine.get_global_value_address(runtime.STATE_TYPE),
        ctypes.addressof(_STATE_INFO),
    )
    jax.ffi.register_ffi_type(
        runtime.STATE_TYPE, {"type_id": _capsule(type_id), "type_info": _capsule(info)}, "cpu"
    )
    stages = {"instantiate": runtime.INSTANTIATE, "execute": runtime.EXECUTE}
    handlers = {stage: _capsule(find(symbol)) for stage, symbol in stages.items()}
    jax.ffi.register_ffi_target(TARGET, handlers, platform="cpu")
    # XLA may drop a state after Python has cleared this module, so these must never be freed.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((engine, _linked, _STATE_INFO, _load)))
    gc.callbacks.append(_after_collection)
    return engine


def start() -> None:
    """Register the handler that runs every kernel."""
    with _lock:
        _runtime()
