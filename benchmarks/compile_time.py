"""Time the first call of large programs under `jax.jit` and `jx.fuse`, each in a new process.

    python benchmarks/compile_time.py [family[:size] ...] [--patience seconds]

A first call includes tracing, and importing jaxext's compiler. It is timed with an empty disk
cache, and again with the cache that this leaves. Where `jit` runs out of time or memory, the
results are compared only at the smaller sizes.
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
from jaxext._compiler.backends.cpu.native import worker

MOST_BYTES = 3900 * 2**20


def equations(jaxpr: jax.extend.core.Jaxpr, known: dict[int, int]) -> int:
    """How many there are once all calls are inlined."""
    if id(jaxpr) not in known:
        inner = (jax.extend.core.jaxprs_in_params(eqn.params) for eqn in jaxpr.eqns)
        known[id(jaxpr)] = sum(sum(equations(x, known) for x in found) or 1 for found in inner)
    return known[id(jaxpr)]


def measure(name: str, size: int, mode: str, folder: Path) -> dict[str, float]:
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    jax.config.update("jax_compilation_cache_dir", str(folder / f"{mode}_cache"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    worker._pool.is_possible = False  # So that the memory of LLVM counts too.
    family = FAMILIES[name]
    fn, args = family.make(size)
    args = jax.block_until_ready(jax.device_put(args))
    fn = jx.fuse(fn) if mode == "fuse" else fn

    def loss(*args):
        return sum((y * y).sum() for y in jax.tree.leaves(fn(*args)))

    call = jax.jit(jax.grad(loss) if family.is_differentiated else fn)
    start = time.perf_counter()
    results = jax.block_until_ready(call(*args))
    found = {"first": time.perf_counter() - start}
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


def cold_and_warm(patience: float, *args: object) -> list[dict[str, float]]:
    command = [sys.executable, __file__, "--child", json.dumps(args)]
    runs = (subprocess.check_output(command, timeout=patience) for _ in range(2))
    return list(map(json.loads, runs))


def row(name: str, size: int, patience: float, targets: Targets) -> list[str]:
    label = f"{name} {size}"
    with tempfile.TemporaryDirectory() as folder:
        cold, warm = cold_and_warm(10 * patience, name, size, "fuse", folder)
        targets.at_most(f"{label}, memory", cold["memory"] / 2**30, 2, " GiB")
        try:
            jit, warm_jit = cold_and_warm(patience, name, size, "jit", folder)
        except subprocess.SubprocessError as error:
            is_slow = isinstance(error, subprocess.TimeoutExpired)
            first = f"over {patience:g}" if is_slow else "fails"
            cells = [f"{first} → {cold['first']:.1f}", f"{warm['first']:.1f}", ""]
        else:
            expected, found = (np.load(Path(folder, f"{mode}.npy")) for mode in ("jit", "fuse"))
            np.testing.assert_allclose(found, expected, 0, 1e-3 * np.abs(expected).max())
            targets.at_most(f"{label}, first call", cold["first"], 1.25 * jit["first"] + 1, " s")
            targets.at_most(f"{label}, warm", warm["first"], warm_jit["first"] + 0.5, " s")
            cells = [
                f"{jit['first']:.1f} → {cold['first']:.1f}",
                f"{warm_jit['first']:.1f} → {warm['first']:.1f}",
                targets.at_least(f"{label}, speed-up", jit["run"] / cold["run"], 0.95),
            ]
    cells = [f"`{name}`", f"{cold['equations']:,}", *cells, f"{cold['memory'] / 2**20:,.0f}"]
    print(*cells, file=sys.stderr, sep=" | ")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", help=f"of {', '.join(FAMILIES)}, as in nested:11")
    parser.add_argument("--patience", type=float, default=60, help="the seconds to wait for `jit`")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        name, size, mode, folder = json.loads(options.child)
        print(json.dumps(measure(name, size, mode, Path(folder))))
        return
    rows, targets = [], Targets()
    for program in options.programs or FAMILIES:
        name, _, size = program.partition(":")
        if name not in FAMILIES:
            parser.error(f"there is no family {name!r}. Choose from {', '.join(FAMILIES)}.")
        sizes = [int(size)] if size else FAMILIES[name].sizes
        rows += [row(name, n, options.patience, targets) for n in sizes]
    header = ["Program", "Equations", "First call, s", "Warm, s", "Speed-up", "Peak MiB"]
    title = f"`jit` → `fuse`, on jax {jax.__version__}"
    table(title, header, rows)
    targets.report()


if __name__ == "__main__":
    main()
