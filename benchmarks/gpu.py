"""On a machine with a GPU, run the back ends' tests, then time them beside `jax.numpy`.

pip install "jax[cuda13]" ".[triton,test]"
python benchmarks/gpu.py [workload ...]

Without a GPU it says so and does nothing.
"""

import argparse
import importlib.util
import os
import pathlib
import subprocess
import sys

# The tests run in another process, which must find room on the GPU too.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
from timing import Contender, compiled, race, table
from workloads import WORKLOADS, Workload, parse_arguments, with_gradients

ROOT = pathlib.Path(__file__).parents[1]


def run_tests(backends: list[str]) -> bool:
    """The suite compares each back end with `debug`, with NumPy and with `jax.numpy`."""
    runs = [["tests/compiler/backends/test_portable.py"], ["tests/ops", "-k", "xla"]]
    runs += [["tests/compiler/backends/triton"]] * ("triton" in backends)
    commands = [[sys.executable, "-m", "pytest", "-q", *run] for run in runs]
    commands += [
        [sys.executable, "-m", "tests.kernels.random_kernels", "30", "--backends", *backends]
    ]
    environment = {"XLA_FLAGS": ""} | dict(os.environ) | {"JAX_DEFAULT_MATMUL_PRECISION": "highest"}
    return not any([subprocess.call(command, cwd=ROOT, env=environment) for command in commands])


def measure(w: Workload, backends: list[str], rounds: int) -> tuple[list[list[str]], bool]:
    """The rows of a workload, and whether every back end ran and agreed with the baseline."""
    passes, rows, fine = {"forward": (lambda fn: fn, w.args)}, [], True
    if w.floats:
        out = jax.eval_shape(w.kernel, *w.args)
        cotangent = jax.random.normal(jax.random.key(0), out.shape)
        passes["both"] = lambda fn: with_gradients(fn, w), (cotangent, *w.args)
    for kind, (wrap, args) in passes.items():
        plain = {name: compiled(wrap(fn), args) for name, fn in w.baselines.items()}
        race(plain, rounds)
        best: Contender = min(plain.values(), key=lambda contender: contender.median)
        row = [w.name, kind, str(best)]
        for backend in backends:
            try:
                pair = {
                    "jax.numpy": Contender(best.run),
                    backend: compiled(wrap(w.kernel), args, backend),
                }
                race(pair, rounds)
                row += [
                    str(pair[backend]),
                    f"{pair['jax.numpy'].median / pair[backend].median:.2f}×",
                ]
            except (AssertionError, RuntimeError, ValueError) as error:
                print(f"{w.name}, {kind}, on `{backend}`: {error}", file=sys.stderr)
                row, fine = [*row, "failed", ""], False
        rows.append(row)
    return rows, fine


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-tests", action="store_true", help="only time the workloads")
    args = parse_arguments(parser, rounds=25)
    if jax.default_backend() != "gpu":
        print("Skipped: JAX sees no GPU. With one, install its support: pip install 'jax[cuda13]'.")
        return 0

    backends = ["xla", *["triton"] * bool(importlib.util.find_spec("jax_triton"))]
    if "triton" not in backends:
        print("`triton` is left out. To include it: pip install '.[triton]'.")
    fine, rows = args.no_tests or run_tests(backends), []
    with jax.default_matmul_precision("highest"):  # So that the results can be checked equal.
        for name in args.workloads:
            print(f"timing {name}", file=sys.stderr)
            found, agreed = measure(WORKLOADS[name][0](), backends, args.rounds)
            rows, fine = rows + found, fine and agreed
    columns = [title for backend in backends for title in (f"`{backend}`", "Speed-up")]
    title = f"Milliseconds on {jax.devices()[0].device_kind}, with jax {jax.__version__}:"
    table(title, ["Workload", "Pass", "`jax.numpy`", *columns], rows)
    print("\nEvery check passed." if fine else "\nSome checks failed: see above.")
    return int(not fine)


if __name__ == "__main__":
    sys.exit(main())
