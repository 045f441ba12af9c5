"""Compile a module with LLVM, and make it known to the FFI handler.

A call carries its module in an attribute, so an executable also runs in a process that never traced
the kernel. Only the machine code stays after compiling. It is never freed: XLA may still be running
an executable that Python has dropped.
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
from llvmlite.binding.newpassmanagers import NewPassManager

from jaxext._compiler.backends.cpu.native import cache, layouts, printing, runtime
from jaxext._compiler.machine import Machine, host

#: The name is all that XLA shows to a process that lacks the handler, so it says what to do.
TARGET = "jaxext_kernel__to_load_it_import_jaxext_after_serialize_executable_or_use_jax_export"

_lock = threading.RLock()
_entries: dict[str, layouts.Entry] = {}


def _target_machine(target: Machine) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    found = llvm.Target.from_triple(target.triple)
    return found.create_target_machine(cpu=target.cpu, features=target.features, opt=2, jit=True)


def optimize(text: str, target: Machine) -> tuple[llvm.ModuleRef, llvm.TargetMachine]:
    machine = _target_machine(target)
    module = llvm.parse_assembly(text, llvm.create_context())  # A context never frees a constant.
    module.data_layout = str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = False  # The code has its vectors.
    options.loop_unrolling = False
    builder = llvm.create_pass_builder(machine, options)
    passes = builder.getModulePassManager()
    passes.run(module, builder)
    NewPassManager._dispose(passes)  # Its own `close` finds another base's method, which is empty.
    passes.detach()
    return module, machine


def _link(engine: llvm.ExecutionEngine, text: str) -> None:
    def compile_() -> bytes:
        module, machine = optimize(text, host())
        with module, machine:
            return machine.emit_object(module)

    engine.add_object_file(llvm.ObjectFileRef.from_data(cache.cached(text, host(), compile_)))
    engine.finalize_object()


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[: layouts.KEY_BYTES]


@functools.cache
def _interface() -> str:
    """What a module takes for granted. On x86, f16 without F16C would call missing functions."""
    return _digest(f"{host().triple} {host().has('f16c')} {runtime.launcher()}")


@functools.cache
def _engine() -> llvm.ExecutionEngine:
    for symbol, callback in ((printing.SYMBOL, printing.callback), (runtime.LOAD, _load_late)):
        llvm.add_symbol(symbol, ctypes.cast(callback, ctypes.c_void_p).value)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine(host()))
    _link(engine, runtime.launcher())
    handler = ctypes.CFUNCTYPE(None)(engine.get_function_address(runtime.DISPATCH))
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(handler), platform="cpu")
    return engine


def start() -> None:
    """Register the handler that runs every kernel."""
    with _lock:
        _engine()


def _load(key: str, text: str) -> None:
    with _lock:
        if key not in _entries:
            engine, symbol = _engine(), f"jaxext_{key}"
            _link(engine, text.replace("define ptr @handler(", f"define ptr @{symbol}("))
            entry = _entries[key] = layouts.Entry(key.encode(), engine.get_function_address(symbol))
            insert = ctypes.CFUNCTYPE(None, ctypes.POINTER(layouts.Entry))
            insert(engine.get_function_address(runtime.INSERT))(entry)


@ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t)
def _load_late(address: int, length: int) -> None:
    """The handler met a module of another process. It reports one that this leaves unloaded."""
    code = ctypes.string_at(address, length).decode()
    key, packed = code[: layouts.KEY_BYTES], code[layouts.KEY_BYTES :]
    interface, text, prints = json.loads(zlib.decompress(base64.b64decode(packed)))
    if interface == _interface():
        for description in prints:
            printing.restore(description)
        _load(key, text)


def register(text: str) -> str:
    """Compile a module, and return the attribute of its calls: a key, then the module itself.

    The key is a hash of the rest, so a cached executable cannot get another kernel's code.
    """
    contents = json.dumps([_interface(), text, printing.descriptions(text)])
    key = _digest(contents)
    _load(key, text)
    return key + base64.b64encode(zlib.compress(contents.encode(), 1)).decode()
