"""Time the first call of large programs under `jax.jit` and `jx.fuse`, each in a new process.

    python benchmarks/compile_time.py [family[:size] ...] [--no-warm]

A first call includes tracing, and importing jaxext's compiler. It is timed with no disk cache, and
then in a process that finds the cache filled.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import jax.extend
import numpy as np
from large_programs import FAMILIES
from timing import Targets, table

import jaxext as jx


def equations(jaxpr: jax.extend.core.Jaxpr, known: dict[int, int]) -> int:
    """How many there are once all calls are inlined."""
    if id(jaxpr) not in known:
        inner = (jax.extend.core.jaxprs_in_params(eqn.params) for eqn in jaxpr.eqns)
        known[id(jaxpr)] = sum(sum(equations(x, known) for x in found) or 1 for found in inner)
    return known[id(jaxpr)]


def measure(name: str, size: int, mode: str, folder: Path, cached: bool) -> dict[str, float]:
    if cached:
        jax.config.update("jax_compilation_cache_dir", str(folder / "cache"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    family = FAMILIES[name]
    fn, args = family.make(size)
    args = jax.block_until_ready(jax.device_put(args))
    fn = jx.fuse(fn) if mode == "fuse" else fn

    def loss(*args):
        return sum((y * y).sum() for y in jax.tree.leaves(fn(*args)))

    call = jax.jit(jax.grad(loss) if family.is_differentiated else fn)
    start, processor = time.perf_counter(), time.process_time()
    results = jax.block_until_ready(call(*args))
    found = {"first": time.perf_counter() - start, "processor": time.process_time() - processor}
    unit = 1 if sys.platform == "darwin" else 1024
    found["memory"] = unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    times = []
    while len(times) < 3 or (len(times) < 50 and sum(times) < 0.3):
        start = time.perf_counter()
        jax.block_until_ready(call(*args))
        times.append(time.perf_counter() - start)
    np.save(folder / mode, np.concatenate([np.ravel(x) for x in jax.tree.leaves(results)]))
    jaxpr = call.trace(*args).jaxpr
    count = equations(getattr(jaxpr, "jaxpr", jaxpr), {})
    return found | {"run": float(np.median(times)), "equations": count}


def in_new_process(*args: object) -> dict[str, float]:
    command = [sys.executable, __file__, "--child", json.dumps(args)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def row(name: str, size: int, warm: bool, targets: Targets) -> list[str]:
    label = f"{name} {size}"
    print(f"timing {label}", file=sys.stderr)

    def both(folder: str, cached: bool) -> list[dict[str, float]]:
        found = [in_new_process(name, size, mode, folder, cached) for mode in ("jit", "fuse")]
        expected, actual = (np.load(Path(folder, f"{mode}.npy")) for mode in ("jit", "fuse"))
        np.testing.assert_allclose(actual, expected, 0, 1e-3 * np.abs(expected).max())
        return found

    with tempfile.TemporaryDirectory() as folder:
        jit, fuse = both(folder, False)
        targets.at_most(f"{label}, first call", fuse["first"], 1.25 * jit["first"] + 1, " s")
        targets.at_most(f"{label}, memory", fuse["memory"] / 2**30, 2, " GiB")
        cells = [
            f"`{name}`",
            f"{jit['equations']:,}",
            f"{jit['first']:.1f} → {fuse['first']:.1f}",
            f"{jit['processor']:.1f} → {fuse['processor']:.1f}",
            f"{jit['memory'] / 2**20:,.0f} → {fuse['memory'] / 2**20:,.0f}",
            targets.at_least(f"{label}, speed-up", jit["run"] / fuse["run"], 0.95),
        ]
        if warm:
            both(folder, True)
            jit, fuse = both(folder, True)
            targets.at_most(f"{label}, warm", fuse["first"], jit["first"] + 0.5, " s")
            cells.append(f"{jit['first']:.1f} → {fuse['first']:.1f}")
    print(*cells, file=sys.stderr, sep=" | ")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", help=f"of {', '.join(FAMILIES)}, as in nested:11")
    parser.add_argument("--warm", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        name, size, mode, folder, cached = json.loads(options.child)
        print(json.dumps(measure(name, size, mode, Path(folder), cached)))
        return
    rows, targets = [], Targets()
    for program in options.programs or FAMILIES:
        name, _, size = program.partition(":")
        if name not in FAMILIES:
            parser.error(f"there is no family {name!r}. Choose from {', '.join(FAMILIES)}.")
        sizes = [int(size)] if size else FAMILIES[name].sizes
        rows += [row(name, n, options.warm, targets) for n in sizes]
    header = ["Program", "Equations", "First call, s", "Processor, s", "Peak MiB", "Speed-up"]
    title = f"`jit` → `fuse`, on jax {jax.__version__}"
    table(title, [*header, "Warm, s"] if options.warm else header, rows)
    targets.report()


if __name__ == "__main__":
    main()
