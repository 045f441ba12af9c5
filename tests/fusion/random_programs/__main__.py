from tests.fusion.random_programs import attempt
from tests.fusion.random_programs.writer import numbered
from tests.kernels.random_kernels import runs

raise SystemExit(runs.run(runs.parser(__package__).parse_args(), attempt, numbered))
