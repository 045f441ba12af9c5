"""Compile a module with LLVM, and register its handler with XLA."""

import ctypes
import hashlib
import threading
from typing import Any

import jax
import llvmlite.binding as llvm

from jaxext._compiler.backends.cpu import printing, runtime
from jaxext._compiler.backends.cpu.target import Target, host

_lock = threading.Lock()
_engines: dict[str, Any] = {}  # XLA keeps the addresses of their code for good.


def optimize(text: str, target: Target) -> tuple[llvm.ModuleRef, llvm.TargetMachine]:
    machine = target.machine()
    module = llvm.parse_assembly(text)
    module.data_layout = str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = False  # The code has its vectors.
    options.loop_unrolling = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return module, machine


def _load(name: str, text: str, symbol: str) -> int:
    engine = llvm.create_mcjit_compiler(*optimize(text, host()))
    engine.finalize_object()
    _engines[name] = engine
    return engine.get_function_address(symbol)


def register(text: str) -> str:
    """The FFI target of a module. It is named by its code, so a cached executable cannot get
    another kernel's."""
    name = f"jaxext_{hashlib.sha256(text.encode()).hexdigest()[:32]}"
    with _lock:
        if not _engines:
            llvm.add_symbol(runtime.SYMBOL, _load("runtime", runtime.launcher(), runtime.SYMBOL))
            llvm.add_symbol(printing.SYMBOL, ctypes.cast(printing.callback, ctypes.c_void_p).value)
        if name not in _engines:
            handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(
                _load(name, text, "handler")
            )
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
    return name
