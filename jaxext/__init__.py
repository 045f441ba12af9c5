"""Kernels that differentiate themselves, and scans that fit a memory budget, for JAX."""

import importlib
import sys
from typing import TYPE_CHECKING

from jaxext import axes, extend
from jaxext.axes import Axis, NamedArray, named, vmap
from jaxext.budgets import checkpoint, remat_report
from jaxext.fusion import Fused, fuse
from jaxext.kernels import BlockSpec, Kernel, Target, kernel, pallas_call, target_of, use_backend
from jaxext.loops import (
    PartReport,
    PlanReport,
    RematReport,
    ScanCheckpointPolicy,
    checkpoint_name,
    fold,
    map,
    scan,
    while_loop,
)
from jaxext.primitives import (
    AtomicOpType,
    atomic_add,
    atomic_and,
    atomic_cas,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_rmw,
    atomic_xchg,
    atomic_xor,
    cdiv,
    debug_print,
    dot,
    ds,
    load,
    max_contiguous,
    multiple_of,
    num_programs,
    program_id,
    store,
    swap,
    when,
)

if TYPE_CHECKING:
    from jaxext import nn, ops, testing
    from jaxext._compiler.ir.source import SlowPath
    from jaxext.fusion._explain import Explanation, KernelReport, explain
    from jaxext.kernels.autotune import autotune

__version__ = "0.2.0"

__all__ = [
    "AtomicOpType",
    "Axis",
    "BlockSpec",
    "Explanation",
    "Fused",
    "Kernel",
    "KernelReport",
    "NamedArray",
    "PartReport",
    "PlanReport",
    "RematReport",
    "ScanCheckpointPolicy",
    "SlowPath",
    "Target",
    "atomic_add",
    "atomic_and",
    "atomic_cas",
    "atomic_max",
    "atomic_min",
    "atomic_or",
    "atomic_rmw",
    "atomic_xchg",
    "atomic_xor",
    "autotune",
    "axes",
    "cdiv",
    "checkpoint",
    "checkpoint_name",
    "debug_print",
    "dot",
    "ds",
    "explain",
    "extend",
    "fold",
    "fuse",
    "kernel",
    "load",
    "map",
    "max_contiguous",
    "multiple_of",
    "named",
    "nn",
    "num_programs",
    "ops",
    "pallas_call",
    "program_id",
    "remat_report",
    "scan",
    "store",
    "swap",
    "target_of",
    "testing",
    "use_backend",
    "vmap",
    "when",
    "while_loop",
]

# Pickles of 0.1.0 look for two functions in modules that are gone, or that may not import them.
sys.modules["jaxext.backends"] = sys.modules[use_backend.__module__]
sys.modules["jaxext.backends.choice"] = sys.modules[use_backend.__module__]
vars(sys.modules["jaxext.loops._report"]).update(remat_report=remat_report)


def _load(name: str) -> object:
    """Load the parts that many programs never use on first use, to keep the import quick."""
    if name in ("nn", "ops", "testing"):
        return importlib.import_module(f"{__name__}.{name}")
    if name in ("Explanation", "KernelReport", "SlowPath", "explain"):
        return getattr(importlib.import_module(f"{__name__}.fusion._explain"), name)
    if name == "autotune":
        return importlib.import_module(f"{__name__}.kernels.autotune").autotune
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


if not TYPE_CHECKING:  # To a type checker, it would make every misspelt name valid.
    __getattr__ = _load


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
