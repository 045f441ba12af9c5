"""Kernels that differentiate themselves, and scans that fit a memory budget, for JAX.

To a type checker, `import x as x` makes a name public.
"""

import importlib
import re
import sys
from typing import TYPE_CHECKING

# `python -m jaxext` imports this package before the program, which may still set JAX's variables.
_MODULE = "".join(sys.orig_argv[-len(sys.argv) :][:1]) if sys.argv[:1] == ["-m"] else ""

if TYPE_CHECKING or not re.fullmatch(r"(-\w*m)?jaxext", _MODULE):
    from jaxext import axes as axes, extend as extend
    from jaxext.axes import Axis as Axis, NamedArray as NamedArray, named as named, vmap as vmap
    from jaxext.budgets import checkpoint as checkpoint, remat_report as remat_report
    from jaxext.fusion import Fused as Fused, Switch as Switch, fuse as fuse, fuse_all as fuse_all
    from jaxext.kernels import (
        BlockSpec as BlockSpec,
        Kernel as Kernel,
        Target as Target,
        kernel as kernel,
        pallas_call as pallas_call,
        target_of as target_of,
        use_backend as use_backend,
    )
    from jaxext.loops import (
        PartReport as PartReport,
        PlanReport as PlanReport,
        RematReport as RematReport,
        ScanCheckpointPolicy as ScanCheckpointPolicy,
        checkpoint_name as checkpoint_name,
        fold as fold,
        map as map,
        scan as scan,
        while_loop as while_loop,
    )
    from jaxext.primitives import (
        AtomicOpType as AtomicOpType,
        atomic_add as atomic_add,
        atomic_and as atomic_and,
        atomic_cas as atomic_cas,
        atomic_max as atomic_max,
        atomic_min as atomic_min,
        atomic_or as atomic_or,
        atomic_rmw as atomic_rmw,
        atomic_xchg as atomic_xchg,
        atomic_xor as atomic_xor,
        cdiv as cdiv,
        debug_print as debug_print,
        dot as dot,
        ds as ds,
        load as load,
        max_contiguous as max_contiguous,
        multiple_of as multiple_of,
        num_programs as num_programs,
        program_id as program_id,
        store as store,
        swap as swap,
        when as when,
    )

    # Pickles of 0.1.0 look for two functions in modules that are gone, or that may not import them.
    sys.modules["jaxext.backends"] = sys.modules[use_backend.__module__]
    sys.modules["jaxext.backends.choice"] = sys.modules[use_backend.__module__]
    vars(sys.modules["jaxext.loops._report"]).update(remat_report=remat_report)


if TYPE_CHECKING:
    from jaxext import nn as nn, ops as ops, testing as testing
    from jaxext._compiler.ir.source import SlowPath as SlowPath
    from jaxext.fusion._compare import Comparison as Comparison, compare as compare
    from jaxext.fusion._explain import (
        Explanation as Explanation,
        KernelReport as KernelReport,
        explain as explain,
    )
    from jaxext.kernels.autotune import autotune as autotune

__version__ = "0.3.0"


#: Many programs never use these, so each is loaded on first use, to keep the import quick.
_LAZY_PACKAGES = ("nn", "ops", "testing")
_LAZY_NAMES = {
    "autotune": "kernels.autotune",
    **dict.fromkeys(["Comparison", "compare"], "fusion._compare"),
    **dict.fromkeys(["Explanation", "KernelReport", "SlowPath", "explain"], "fusion._explain"),
}


def load_ipython_extension(shell: object) -> None:
    """`%load_ext jaxext` turns `fuse_all` on, and `%unload_ext jaxext` turns it off."""
    fuse_all()


def unload_ipython_extension(shell: object) -> None:
    fuse_all(False)


def _load(name: str) -> object:
    if name in _LAZY_PACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _LAZY_NAMES:
        return getattr(importlib.import_module(f"{__name__}.{_LAZY_NAMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


if not TYPE_CHECKING:  # To a type checker, `__getattr__` would make every misspelt name valid.
    __getattr__ = _load
    __all__ = [name for name, x in globals().items() if callable(x) and not name.startswith("_")]
    __all__ = [name for name in __all__ if "ipython" not in name]
    __all__ += ["axes", "extend", *_LAZY_PACKAGES, *_LAZY_NAMES]

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
