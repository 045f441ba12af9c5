"""The back ends, and the choice among them when a kernel is lowered."""

import functools
import sys
import warnings
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxext import _compat
from jaxext._compat import LoweringContext, dispatch
from jaxext._compiler.analysis.limits import check_limits
from jaxext._compiler.backends import sources  # It notes when jaxext was imported.
from jaxext._compiler.backends.choice import BackendName, check_name, resolve, use_backend
from jaxext._compiler.backends.protocol import Backend, Facts
from jaxext._compiler.ir.manager import within_limits
from jaxext._compiler.ir.nodes import KernelIR
from jaxext._compiler.ir.source import Unsupported
from jaxext._compiler.machine import shared_among
from jaxext.extend import Primitive

_warned: set[str] = set()


def _module(name: str) -> Backend:
    """Each is imported on first use, as LLVM and Triton take long to load."""
    if name == "cpu":
        from jaxext._compiler.backends import cpu as module
    elif name == "xla":
        from jaxext._compiler.backends import xla as module
    elif name == "triton":
        from jaxext._compiler.backends import triton as module
    else:
        from jaxext._compiler.backends import debug as module
    return module


def cpu_obstacle() -> str | None:
    """Why the `cpu` back end can run nothing in this process, or `None` if it can run."""
    from jaxext._compiler.backends.cpu.native import availability

    return availability.obstacle()


def automatic(on_cpu: bool) -> BackendName:
    """The back end of a kernel for which nobody chose one."""
    return "cpu" if on_cpu and not cpu_obstacle() else "xla"


def local_devices(count: int) -> int:
    """How many of the CPU devices that run a program take their cores from this process."""
    return min(count, jax.local_device_count("cpu")) if count > 1 else 1


def source(kernel: KernelIR) -> str:
    """The generated code of a kernel, for its back end or the default platform's."""
    name = kernel.backend or automatic(jax.default_backend() == "cpu")
    try:
        return _module(name).source(kernel)
    except Unsupported as error:
        _step_aside(kernel, name, f"compile {error}")
        return _module("xla").source(kernel)


def describe(kernel: KernelIR, name: str) -> Facts:
    """How a back end would run a kernel. It raises `Unsupported` if that cannot compile it."""
    with within_limits(kernel.name):
        facts = _module(name).describe(kernel)
    return facts._replace(slow_paths=kernel.slow_paths + facts.slow_paths)


def _step_aside(
    kernel: KernelIR, name: str, what: str, fix: str = "Use `backend='xla'`, or rewrite it."
) -> None:
    message = f"{kernel.name}: the `{name}` back end cannot {what}."
    if kernel.backend:
        raise NotImplementedError(f"{message} {fix}") from None
    if what not in _warned:
        _warned.add(what)
        warnings.warn(f"{message} It runs on `xla`, which is slower.", stacklevel=2)


def run(name: str, on_cpu: bool, kernel: KernelIR, *arrays: Array) -> list[Array]:
    """A kernel on one back end, as a JAX function for a lowering rule to trace."""
    if not kernel.programs:
        given = dict(zip(kernel.inputs, arrays, strict=True))
        return [given[b] if b in given else jnp.zeros(b.shape, b.dtype) for b in kernel.outputs]
    # An interpreter's tables outlive the loops that fill them, which looks like a leak to JAX.
    with _compat.plain_tracing(), _compat.lenient_promotion(), jax.check_tracer_leaks(False):
        try:
            with within_limits(kernel.name):
                return _module(name).run(kernel, arrays, on_cpu)
        except Unsupported as error:
            _step_aside(kernel, name, f"compile {error}")
            return _module("xla").run(kernel, arrays, on_cpu)


def lower(on_cpu: bool, ctx: LoweringContext, *args: object, kernel: KernelIR) -> Sequence[object]:
    """The lowering of a kernel that runs whole on each device."""
    check_limits(kernel)
    name = kernel.backend or ("cpu" if on_cpu else "xla")
    if name == "cpu" and _compat.is_exporting(ctx):
        name = "xla"  # The artifact must run where jaxext is not installed.
    elif name == "cpu" and not on_cpu:
        raise ValueError(
            f"{kernel.name}: the `cpu` back end was asked for, but the kernel is being lowered for "
            "an accelerator. Leave `backend` unset, or use `'xla'`."
        )
    elif name == "cpu" and (obstacle := cpu_obstacle()):
        _step_aside(kernel, name, f"run, because {obstacle}", "Use `backend='xla'`.")
        name = "xla"
    elif name == "cpu" and kernel.prints and _compat.is_partitioned(ctx):
        name = "xla"  # XLA cannot partition a foreign call that has a side effect.
    with shared_among(local_devices(_compat.device_count(ctx)) if name == "cpu" else 1):
        return _compat.lower_whole(functools.partial(run, name, on_cpu, kernel), ctx, *args)


def register(primitive: Primitive) -> None:
    """Give the primitive that runs a `kernel` its implementation."""

    @primitive.def_impl
    def _(*arrays: Array, kernel: KernelIR) -> list[Array]:
        if kernel.backend == "debug" and kernel.programs:
            from jaxext._compiler.backends import debug

            with jax.check_tracer_leaks(False):
                return debug.run_now(kernel, arrays)
        return dispatch.apply_primitive(primitive, *arrays, kernel=kernel)


# XLA wants the handler before it loads a saved executable. That takes LLVM, which is slow to
# import, so only a process that can load one gets the handler ahead of its first kernel.
if "jax.experimental.serialize_executable" in sys.modules:
    from jaxext._compiler.backends.cpu.native import availability

    if not availability.obstacle(ask_xla=False):
        from jaxext._compiler.backends.cpu.native import jit

        jit.start()
