"""Loops over a named axis, and what they keep for the backward pass."""

from ._policy import ScanCheckpointPolicy, checkpoint_name
from ._scan import fold, scan

__all__ = ["ScanCheckpointPolicy", "checkpoint_name", "fold", "scan"]
