"""Loops over a named axis, and what they keep for the backward pass."""

from jaxext.loops._policy import ScanCheckpointPolicy, checkpoint_name
from jaxext.loops._report import PartReport, PlanReport, RematReport
from jaxext.loops._scan import fold, map, scan
from jaxext.loops._while import while_loop
