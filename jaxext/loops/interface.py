"""All that `fusion`, `budgets` and `nn` may take from this package."""

from jaxext.loops._planned import Planned
from jaxext.loops._policy import Remat, ScanCheckpointPolicy, as_policy
from jaxext.loops._report import (
    PartReport,
    PlanReport,
    RematReport,
    describe,
    is_observed,
    loop_report,
    observe,
    report,
)
from jaxext.loops._scan import Options, scan_sliced
from jaxext.loops._scans.dispatch import carrying_refs
from jaxext.loops._scans.loop import Loop
from jaxext.loops._scans.plan import Plan
from jaxext.loops._scans.planner import Planner
from jaxext.loops._scans.step import SplitStep
from jaxext.loops._scans.sweeps import Sweeps
from jaxext.loops._unrolled import Step, run_unrolled, typical_loop
from jaxext.loops._whiles.masking import Guarded, evaluate_taken, taken_p
from jaxext.loops._whiles.online import any_element_p
from jaxext.loops._whiles.sweeps import (
    While,
    WhileRoutine,
    WhileSweeps,
    while_options,
    with_reverse_mode,
)
from jaxext.loops._whiles.transposition import reversible
