"""Loops over a named axis, and what they keep for the backward pass."""

from jaxext.loops._policy import ScanCheckpointPolicy, checkpoint_name
from jaxext.loops._report import PlanReport, RematReport, remat_report
from jaxext.loops._scan import fold, map, scan

__all__ = [
    "PlanReport",
    "RematReport",
    "ScanCheckpointPolicy",
    "checkpoint_name",
    "fold",
    "map",
    "remat_report",
    "scan",
]
