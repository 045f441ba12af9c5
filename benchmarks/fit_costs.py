"""Fit the constants of `jaxext/_compiler/costs/rates.py` on generated programs.

    python benchmarks/fit_costs.py [--fit 200] [--held-out 60] [--times FILE] [--write]

Each program is timed under `jax.jit` and `jx.fuse`, in wall time on all cores. The constants
are fitted on the first seeds, and the errors are reported for seeds that the fit never saw.
"""

import argparse
import json
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import numpy as np
from generated_programs import FIRST_HELD_OUT, generate
from timing import table

import jaxext as jx
from jaxext import _compat
from jaxext._compiler.costs import rates
from jaxext._compiler.costs.xla import xla_load
from jaxext._compiler.machine import host
from jaxext.fusion import _estimates, _planner
from jaxext.fusion._compare import quickest


def loads(fn: Callable, args: Sequence[np.ndarray]) -> tuple[rates.Load, rates.Load | None]:
    """Those of `jit` and of `fuse`. The second is `None` unless kernels have all the loops."""
    found = _planner.plan(_compat.lowered(jax.make_jaxpr(fn)(*args)), host())
    graph, left = found.graph, found.left
    theirs = xla_load(graph.eqns, graph.results, [x.nbytes for x in args], host())
    needed = graph.results.union(*(region.inputs for region in found.regions))
    ours = xla_load(left, needed, (), host())
    for region in found.regions:
        rates.add_load(ours, _estimates.kernel_load(region, host()))
    ours["call"] = theirs["call"] = 1
    return theirs, ours if found.regions and not any(map(_planner.has_loop, left)) else None


def samples(seeds: range, times: dict[str, list[float]]) -> tuple[np.ndarray, np.ndarray]:
    """For each program and side, the count of each kind of event, and the nanoseconds or NaN."""
    counts = np.zeros((len(seeds), 2, len(rates.NANOSECONDS)))
    measured = np.full((len(seeds), 2), np.nan)
    for row, seed in enumerate(seeds):
        if not (program := generate(seed)).is_counted:
            continue
        with jax.enable_x64(program.needs_x64):
            if str(seed) not in times:
                args = jax.device_put(program.args)
                calls = [
                    jax.jit(f).lower(*args).compile() for f in (program.fn, jx.fuse(program.fn))
                ]
                times[str(seed)] = quickest(calls, args)
            for side, load in enumerate(loads(program.fn, program.args)):
                if load is not None:
                    counts[row, side] = [load.get(kind, 0) for kind in rates.NANOSECONDS]
                    measured[row, side] = 1e9 * times[str(seed)][side]
        print(f"seed {seed}", end="\r", file=sys.stderr)
    return counts, measured


def fit(counts: np.ndarray, measured: np.ndarray) -> np.ndarray:
    """The positive constants with the least squared error in the logarithms of the times.

    Each step scales a constant by the mean error of the programs, weighted by its part in them. A
    weak pull to where it started keeps the constant of a rare event from drifting.
    """
    counts, measured = counts[~np.isnan(measured)], measured[~np.isnan(measured)]
    start = np.log(list(rates.NANOSECONDS.values()))
    logs, pull = start.copy(), 0.3
    for _ in range(5000):
        terms = counts * np.exp(logs)
        parts, errors = terms / terms.sum(1, keepdims=True), np.log(measured / terms.sum(1))
        logs += (errors @ parts - pull * (logs - start)) / (parts.sum(0) + 1)
    return np.exp(logs)


def errors(constants: np.ndarray, counts: np.ndarray, measured: np.ndarray) -> list[np.ndarray]:
    """The factors by which XLA's time, jaxext's time and their ratio are wrong."""
    theirs, ours = np.log(counts @ constants / measured).T
    return [np.exp(np.abs(x[~np.isnan(x)])) for x in (theirs, ours, ours - theirs)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fit", type=int, default=200, help="programs to fit on")
    parser.add_argument("--held-out", type=int, default=60, help="programs to judge on")
    parser.add_argument("--times", type=Path, help="a file that keeps the times for later runs")
    parser.add_argument("--write", action="store_true", help="put the constants in rates.py")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    # The old constants must not pick what gets a kernel.
    rates.MARGIN = rates.LOOP_MARGIN = rates.LEAST_SECONDS = 0
    times = (
        json.loads(options.times.read_text()) if options.times and options.times.exists() else {}
    )
    try:
        seen = samples(range(options.fit), times)
        unseen = samples(range(FIRST_HELD_OUT, FIRST_HELD_OUT + options.held_out), times)
    finally:
        if options.times:
            options.times.write_text(json.dumps(times))
    constants = fit(*seen)
    found = {
        kind: f"{float(f'{x:.2g}'):g}" for kind, x in zip(rates.NANOSECONDS, constants, strict=True)
    }
    table(f"jax {jax.__version__} on {host().cpu}", ["Event", "ns"], list(found.items()))
    rows = [
        [f"{name}, {what}", len(x), *(f"{q:.2f}" for q in np.quantile(x, [0.5, 0.9, 0.95, 1]))]
        for name, data in (("fitted", seen), ("held out", unseen))
        for what, x in zip(("XLA", "jaxext", "their ratio"), errors(constants, *data), strict=True)
    ]
    header = ["Estimate", "Programs", "Median", "90%", "95%", "Worst"]
    table("The factor by which an estimate is wrong", header, rows)
    if options.write:
        text = (path := Path(rates.__file__)).read_text()
        for kind, value in found.items():
            text = re.sub(rf'(?m)^(    "{kind}": )[^,]+', rf"\g<1>{value}", text)
        path.write_text(text)


if __name__ == "__main__":
    main()
