"""Time programs from real libraries under `jax.jit` and `jx.fuse`, each in a new process.

    pip install ".[libraries]"
    python benchmarks/libraries.py [--everyday] [--chart FILE] [program ...]

Results are compared first. Times are wall times on all cores, and a gradient is `grad(fuse(f))`.
"""

import argparse
import compileall
import json
import os
import statistics
import subprocess
import sys
import time
import warnings

import everyday_programs
import jax
import library_programs
import numpy as np
from timing import Targets, table

import jaxext as jx
from jaxext.fusion._compare import quickest

#: Of the largest result. Long loops and adaptive solvers amplify rounding.
TOLERANCE = 2e-2
PROGRAMS = library_programs.PROGRAMS | everyday_programs.PROGRAMS


def compare(found: object, expected: object) -> float:
    """Assert that two results agree. It returns the ratio of their `work`, if they count that."""
    ratio = 1.0
    if isinstance(found, dict) and isinstance(expected, dict) and "work" in found:
        ratio = float(found.pop("work") / expected.pop("work"))
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        x, y = (np.asarray(z).astype(complex) for z in (x, y))
        np.testing.assert_allclose(x, y, 0, TOLERANCE * np.abs(y).max(initial=0) + 1e-6)
    return ratio


def measure(name: str) -> dict[str, list[float]]:
    fn, args, *outside = PROGRAMS[name]()
    transform = outside[0] if outside else lambda f: f
    jax.make_jaxpr(fn)(*args)  # Neither side pays for a library's lazy imports.
    calls, first, results = [], [], []
    for f in fn, jx.fuse(fn):
        jax.clear_caches()
        start = time.perf_counter()
        calls.append(jax.jit(transform(f)).lower(*args).compile())
        results.append(jax.block_until_ready(calls[-1](*args)))
        first.append(time.perf_counter() - start)
    work = compare(results[1], results[0])
    plain, fused = np.median([quickest(calls, args) for _ in range(5)], 0)
    memory = [call.memory_analysis().temp_size_in_bytes / 1024 for call in calls]
    return {"seconds": [plain, fused / work], "first": first, "memory": memory}


def chart(gains: dict[str, float], path: str) -> None:
    from matplotlib.figure import Figure

    names, figure = sorted(gains, key=gains.__getitem__), Figure((9, 4), layout="constrained")
    plot = figure.subplots()
    bars = plot.bar(names, [gains[x] - 1 for x in names], bottom=1, color="#3b6fb6", zorder=2)
    plot.bar_label(bars, [f"{gains[x]:.{gains[x] < 10:d}f}" for x in names], padding=2, fontsize=7)
    plot.set(yscale="log", ylabel="times as fast as jax.jit", xlim=(-0.8, len(names) - 0.2))
    plot.set_title(f"jx.fuse on jax {jax.__version__}, with {os.cpu_count()} cores")
    plot.set_yticks([1, 2, 5, 10, 20, 50], ["1", "2", "5", "10", "20", "50"])
    plot.set_xticks(names, names, rotation=55, ha="right", rotation_mode="anchor", fontsize=8)
    plot.grid(axis="y", color="0.9")
    plot.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the programs to time")
    parser.add_argument("--everyday", action="store_true", help="time plain code instead")
    parser.add_argument("--chart", help="a file for a picture of the speed-ups")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.names) - set(PROGRAMS):
        parser.error(f"there is no {sorted(unknown)}. Choose from {list(PROGRAMS)}")
    if options.child:
        warnings.simplefilter("ignore")
        print(json.dumps(measure(options.names[0])))
        return
    compileall.compile_dir(jx.__path__[0], quiet=1)  # As `pip install` does.
    rows, gains, targets = [], [], Targets()
    usual = everyday_programs if options.everyday else library_programs
    for name in options.names or usual.PROGRAMS:
        command, env = [sys.executable, __file__, "--child", name], {"JAX_PLATFORMS": "cpu"}
        child = subprocess.run(command, capture_output=True, text=True, env=os.environ | env)
        if "ModuleNotFoundError" in child.stderr:  # JAX MD does not import on the newest JAX.
            print(f"{name} is left out. {child.stderr.splitlines()[-1]}", file=sys.stderr)
            continue
        if child.returncode:
            targets.missed.append(f"{name} did not run: {child.stderr.strip().splitlines()[-1]}")
            continue
        found = json.loads(child.stdout.splitlines()[-1])
        (plain, fused), first, memory = found["seconds"], found["first"], found["memory"]
        gains.append(plain / fused)
        targets.at_most(f"{name}, first call", first[1], 1.25 * first[0] + 1, " s")
        targets.at_most(f"{name}, temporaries", memory[1], memory[0], " KiB")
        times = f"{1e3 * plain:.3g} → {1e3 * fused:.3g}"
        rows.append([f"`{name}`", times, targets.at_least(name, gains[-1], 0.95)])
        rows[-1] += ["{:.1f} → {:.1f}".format(*first), "{:,.0f} → {:,.0f}".format(*memory)]
        print(*rows[-1], file=sys.stderr)
    header = ["Program", "ms", "Speed-up", "First call, s", "KiB"]
    table(f"jax {jax.__version__} on {os.cpu_count()} cores", header, rows)
    if gains:
        mean = targets.at_least("the geometric mean", statistics.geometric_mean(gains), 3)
        print(f"\nMedian {statistics.median(gains):.2f}×, mean {mean}, worst {min(gains):.2f}×")
    if options.chart:
        chart({row[0].strip("`"): x for row, x in zip(rows, gains, strict=True)}, options.chart)
    targets.report()


if __name__ == "__main__":
    main()
