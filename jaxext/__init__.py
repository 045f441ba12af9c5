"""Kernels that differentiate themselves, and scans that fit a memory budget, for JAX."""

from . import axes
from .axes import Axis, NamedArray, named, vmap
from .loops import ScanCheckpointPolicy, checkpoint_name, fold, scan

__all__ = [
    "Axis",
    "NamedArray",
    "ScanCheckpointPolicy",
    "axes",
    "checkpoint_name",
    "fold",
    "named",
    "scan",
    "vmap",
]
