from tests.kernels.random_kernels import runs
from tests.loops.random_loops import attempt, numbered

raise SystemExit(runs.run(runs.parser(__package__).parse_args(), attempt, numbered))
