import functools

from tests.kernels.harsh_kernels import attempt, numbered
from tests.kernels.random_kernels import runs

parser = runs.parser(__package__)
parser.add_argument("--backends", nargs="+", help="run every kernel on these")
args = parser.parse_args()
raise SystemExit(runs.run(args, functools.partial(attempt, backends=args.backends), numbered))
