import functools

from tests.kernels.random_kernels import attempt, numbered, runs

parser = runs.parser(__package__)
parser.add_argument("--backends", nargs="+", default=["debug", "xla", "cpu"])
parser.add_argument("--values", action="store_true", help="check no derivatives")
args = parser.parse_args()
one = functools.partial(attempt, backends=args.backends, derivatives=not args.values)
raise SystemExit(runs.run(args, one, numbered))
