"""On a GPU, check the kernels' values under contention, then time them beside plain JAX.

pip install "jax[cuda13]" ".[triton]"
python benchmarks/gpu.py [workload ...] [--out FILE]

It needs no network, and writes each row to the file as soon as it has it. It starts nothing new
after `--minutes`. Without a GPU it says so and does nothing, unless you pass `--rehearse`.
"""

import argparse
import functools
import importlib.util
import pathlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, TextIO

import jax
import jax.numpy as jnp
import numpy as np
from contention import CHECKS
from timing import Contender, compiled, race
from workloads import WORKLOADS, Workload, parse_arguments, with_gradients

import jaxext as jx
from jaxext import ops

#: TF32 and bf16 products keep three and two decimal digits, and plain JAX's are no better.
TOLERANCES = {"float32": 1e-2, "bfloat16": 5e-2}


class Report:
    """Prints each line and writes it to a file. It remembers whether anything failed."""

    def __init__(self, file: TextIO, minutes: float) -> None:
        self.file, self.end = file, time.monotonic() + 60 * minutes
        self.failures: list[str] = []
        self.skipped: list[str] = []

    def line(self, text: str) -> None:
        for stream in self.file, sys.stdout:
            print(text, file=stream, flush=True)

    def row(self, *cells: object) -> None:
        self.line(f"| {' | '.join(map(str, cells))} |")

    def header(self, title: str, *cells: str) -> None:
        self.line(f"\n{title}\n")
        self.row(*cells)
        self.row(*["---"] * len(cells))

    def attempt(self, what: str, work: Callable[[], str]) -> str:
        """The cell that `work` gives. One that fails must not cost the others."""
        if time.monotonic() > self.end:
            self.skipped.append(what)
            return "out of time"
        try:
            return work()
        except Exception as error:
            self.failures.append(f"{what}: {type(error).__name__}: {str(error).strip()[:600]}")
            print(self.failures[-1], file=sys.stderr)
            return "FAILED"


def check(report: Report, backends: list[str], programs: int) -> None:
    def passes(run: Callable[[int], None], backend: str) -> str:
        with jx.use_backend(backend):
            run(programs)
        return "right"

    report.header(f"Values, with up to {programs:,} programs at once:", "Check", *backends)
    for name, run in CHECKS.items():
        cell = lambda b, n=name, run=run: report.attempt(f"{n} on {b}", lambda: passes(run, b))
        report.row(name, *map(cell, backends))


def cudnn_attention(batch: int = 4, length: int = 2048, on_gpu: bool = True) -> Workload:
    floats = jax.random.normal(jax.random.key(0), (3, batch, length, 16, 64), jnp.bfloat16)
    name = "cudnn" if on_gpu else "xla"
    plain = functools.partial(jax.nn.dot_product_attention, is_causal=True, implementation=name)
    title, size = f"attention in bf16, beside `{name}`", f"{batch} × 16 × {length} × 64"
    return Workload(title, size, tuple(floats), (), ops.attention, {name: plain}, (0.8, 0.8))


def measure(report: Report, w: Workload, backends: list[str], rounds: int, both: bool) -> None:
    wrap, args, kind = lambda fn: fn, w.args, "both" if both else "forward"
    if both:
        out = jax.eval_shape(w.kernel, *w.args)
        wrap = functools.partial(with_gradients, workload=w)
        args = jax.random.normal(jax.random.key(0), out.shape, out.dtype), *args
    tolerance = TOLERANCES[w.floats[0].dtype.name] if w.floats else 0
    plain: dict[str, Contender] = {}
    best = lambda: min(plain.values(), key=lambda contender: contender.median)

    def baseline() -> str:
        found = {name: compiled(wrap(fn), args) for name, fn in w.baselines.items()}
        race(found, rounds, tolerance)
        plain.update(found)
        return str(best())

    def ours(backend: str) -> str:
        pair = {"plain": Contender(best().run), backend: compiled(wrap(w.kernel), args, backend)}
        race(pair, rounds, tolerance)
        return f"{pair[backend]}, {pair['plain'].median / pair[backend].median:.2f}×"

    cells = [report.attempt(f"{w.name}, {kind}, in plain JAX", baseline)]
    for backend in backends:
        work = functools.partial(ours, backend)
        cells.append(report.attempt(f"{w.name}, {kind}, on {backend}", work) if plain else "")
    report.row(w.name, w.size, kind, *cells)


def workloads(names: list[str], small: bool) -> Iterator[Workload]:
    if "attention" in names:
        yield cudnn_attention(1, 64, on_gpu=False) if small else cudnn_attention()
    for name in names:
        make, _, few = WORKLOADS[name]
        yield make(*few) if small else make()


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add: Callable[..., Any] = parser.add_argument
    add("--out", type=pathlib.Path, default="gpu-results.md", help="the file for the tables")
    add("--minutes", type=float, default=7, help="when to stop starting new work")
    add("--no-tests", action="store_true", help="only time the workloads")
    add("--rehearse", action="store_true", help="run `xla` at small sizes, on any device")
    args = parse_arguments(parser, rounds=15, argv=argv)
    if jax.default_backend() != "gpu" and not args.rehearse:
        print("Skipped: JAX sees no GPU. With one, install its support: pip install 'jax[cuda13]'.")
        return 0

    backends = ["xla"]
    if not importlib.util.find_spec("jax_triton"):
        print("`triton` is left out. To include it: pip install '.[triton]'.")
    elif not args.rehearse:
        backends.append("triton")
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with args.out.open("w", encoding="utf-8") as file:
        report = Report(file, args.minutes)
        report.line(
            f"{jax.devices()[0].device_kind}, jax {jax.__version__}, NumPy {np.__version__}"
        )
        if not args.no_tests:
            check(report, backends, 2**8 if args.rehearse else 2**16)
        titles = "Workload", "Size", "Pass", "Plain JAX", *backends
        report.header("Milliseconds, and the speed over plain JAX:", *titles)
        for w in workloads(args.workloads, args.rehearse):
            for both in (False, True) if w.floats else (False,):
                measure(report, w, backends, args.rounds, both)
        report.line(f"\n{len(report.failures)} failed, and {len(report.skipped)} ran out of time.")
        for failure in report.failures:
            report.line(f"\n{failure}")
    return int(bool(report.failures))


if __name__ == "__main__":
    sys.exit(main())
