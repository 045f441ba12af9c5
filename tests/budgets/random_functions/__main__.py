from tests.budgets.random_functions import attempt, numbered
from tests.kernels.random_kernels import runs

raise SystemExit(runs.run(runs.parser(__package__).parse_args(), attempt, numbered))
