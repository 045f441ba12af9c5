"""Whether this process can run native code. Asking is safe where LLVM is missing."""

import functools

import jax

from jaxext._compiler.backends.cpu.native import runtime
from jaxext._compiler.machine import host


@functools.cache
def _llvm_obstacle() -> str | None:
    try:
        import llvmlite.binding as llvm

        from jaxext._compiler.backends.cpu.native import jit  # noqa: F401  It needs a recent llvmlite.

        llvm.check_jit_execution()
    except Exception as error:  # A broken installation fails in many ways.
        return f"llvmlite does not work here ({error})"
    return None


@functools.cache
def _refusal() -> str | None:
    """XLA serves an old version of its FFI for a year or more. Only it knows when that ends."""
    from jaxext._compiler.backends.cpu.native import jit

    jax.devices("cpu")  # Until a device starts, JAX puts off the registration and its error.
    try:
        jit.start()
    except jax.errors.JaxRuntimeError as error:
        return f"this jaxlib's FFI refuses jaxext's handler ({error})"
    return None


def obstacle(ask_xla: bool = True) -> str | None:
    """Why no kernel can run on `cpu`, or `None` if kernels can. Asking XLA starts its devices."""
    if (version := runtime.api_version()) is None:
        return "this jaxlib's FFI has a version or a layout that jaxext does not know"
    if reason := _llvm_obstacle():
        return reason
    if not (host().is_x86 or host().is_arm):
        return f"it supports x86-64 and 64-bit ARM, and this is {host().triple}"
    return _refusal() if ask_xla and version > runtime.NEWEST_VERSION else None
