"""Kernels that differentiate themselves, and scans that fit a memory budget, for JAX."""

from . import axes, nn
from .axes import Axis, NamedArray, named, vmap
from .loops import ScanCheckpointPolicy, checkpoint_name, fold, map, remat_report, scan

__all__ = [
    "Axis",
    "NamedArray",
    "ScanCheckpointPolicy",
    "axes",
    "checkpoint_name",
    "fold",
    "map",
    "named",
    "nn",
    "remat_report",
    "scan",
    "vmap",
]
