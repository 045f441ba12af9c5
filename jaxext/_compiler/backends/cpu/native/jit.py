"""Link machine code into the process, and make it known to the FFI handler.

A call carries its machine code in an attribute, so an executable also runs in a process that never
traced the kernel. Linked code is never freed: XLA may still be running an executable that Python
has dropped.
"""

import base64
import ctypes
import functools
import hashlib
import json
import threading
import zlib

import jax
import llvmlite.binding as llvm

from jaxext._compiler.backends.cpu.cache import cached
from jaxext._compiler.backends.cpu.native import layouts, libraries, printing, runtime
from jaxext._compiler.backends.cpu.native.layouts import KEY_BYTES
from jaxext._compiler.backends.cpu.native.llvm import compile_module, target_machine
from jaxext._compiler.machine import host

#: The name is all that XLA shows to a process that lacks the handler, so it says what to do.
TARGET = "jaxext_kernel__to_load_it_import_jaxext_after_serialize_executable_or_use_jax_export"

_lock = threading.RLock()
_built: dict[str, str] = {}
_entries: dict[str, layouts.Entry] = {}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:KEY_BYTES]


@functools.cache
def _interface() -> str:
    """What machine code takes for granted, apart from the features that LLVM lists.

    Only on x86 is that list complete. Elsewhere the processor's name implies more.
    """
    return _digest(f"{host().triple} {host().is_x86 or host().cpu} {runtime.launcher()}")


def _features() -> list[str]:
    return [flag for flag in host().features.split(",") if flag.startswith("+")]


def build(text: str) -> str:
    """Compile a module to the attribute of its calls: a key, the interface, and the packed code.

    The key is a hash of the module, so a cached executable cannot get another kernel's code.
    """
    key = _digest(f"{_interface()} {host()} {text}")

    def pack() -> str:
        header = (
            json.dumps([_features(), printing.descriptions(text), libraries.descriptions(text)])
            + "\n"
        )
        packed = zlib.compress(header.encode() + compile_module(text, f"jaxext_{key}", host()), 1)
        return key + _interface() + base64.b64encode(packed).decode()

    if key not in _built:
        _built[key] = cached(("module", key), pack)  # It serves inputs that have no fingerprint.
    return _built[key]


def _link(engine: llvm.ExecutionEngine, code: str) -> bool:
    """Add what `build` made to the engine, if this process can run it."""
    if not code.startswith(_interface(), KEY_BYTES):
        return False
    header, _, binary = zlib.decompress(base64.b64decode(code[2 * KEY_BYTES :])).partition(b"\n")
    features, prints, routines = json.loads(header)
    if not set(features) <= set(_features()):
        return False
    for description in prints:
        printing.restore(description)
    for symbol, routine in routines.items():
        if not (call := libraries.restore(routine, engine.get_function_address(runtime.REFUSE))):
            return False
        llvm.add_symbol(symbol, call)
    engine.add_object_file(llvm.ObjectFileRef.from_data(binary))
    engine.finalize_object()
    return True


@functools.cache
def _engine() -> llvm.ExecutionEngine:
    for symbol, callback in ((printing.SYMBOL, printing.callback), (runtime.LOAD, _load_late)):
        llvm.add_symbol(symbol, ctypes.cast(callback, ctypes.c_void_p).value)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(host()))
    _link(engine, build(runtime.launcher()))
    handler = ctypes.CFUNCTYPE(None)(engine.get_function_address(runtime.DISPATCH))
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(handler), platform="cpu")
    return engine


def start() -> None:
    """Register the handler that runs every kernel."""
    with _lock:
        _engine()


def load(code: str) -> None:
    """Let the handler run what `build` made, unless that was for another kind of process."""
    key = code[:KEY_BYTES]
    with _lock:
        engine = _engine()
        if key not in _entries and _link(engine, code):
            address = engine.get_function_address(f"jaxext_{key}")
            entry = _entries[key] = layouts.Entry(key.encode(), address)
            insert = ctypes.CFUNCTYPE(None, ctypes.POINTER(layouts.Entry))
            insert(engine.get_function_address(runtime.INSERT))(entry)


@ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t)
def _load_late(address: int, length: int) -> None:
    """The handler met the code of another process. It reports one that this leaves unloaded."""
    load(ctypes.string_at(address, length).decode())
