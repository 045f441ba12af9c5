from tests.fusion.harsh_programs import attempt
from tests.fusion.harsh_programs.writer import numbered
from tests.kernels.random_kernels import runs

raise SystemExit(runs.run(runs.parser(__package__).parse_args(), attempt, numbered))
