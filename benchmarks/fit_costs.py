"""Fit the constants of `jaxext/_compiler/costs/rates.py` on generated programs.

    python benchmarks/fit_costs.py [--fit 200] [--held-out 60] [--times FILE] [--write]

Each program is timed under `jax.jit` and `jx.fuse`, in processor time on one core. The constants
are fitted on the first seeds, and the errors are reported for seeds that the fit never saw.
"""

import argparse
import json
import math
import os
import random
import re
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

if __name__ == "__main__":  # Before XLA counts the cores.
    os.environ["PJRT_NPROC"] = "1"
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from timing import table

import jaxext as jx
from jaxext import _compat
from jaxext._compiler.costs import rates
from jaxext._compiler.costs.xla import xla_load
from jaxext._compiler.machine import host
from jaxext.fusion import _regions

FIRST_HELD_OUT = 10**6


def _solve(x, w):
    n = min(len(x), 4)
    a = jnp.outer(x[:n], x[:n]) + jnp.eye(n, dtype=x.dtype)
    return x.at[:n].set(jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(a), x[:n]))


def _index(x):
    return (jnp.abs(x) * 7).astype(jnp.int32) % len(x)


#: Each takes one state and a square matrix that the batch shares, and keeps the state bounded.
STAGES = [
    lambda x, w: 0.5 * x + 0.1 * w[0],
    lambda x, w: jnp.where(x > 0.2, 0.7 * x, 0.3 - x),
    lambda x, w: x / (1 + x * x) + 0.1,
    lambda x, w: jnp.sqrt(0.5 * x * x + 0.1),
    lambda x, w: jnp.tanh(x + 0.1),
    lambda x, w: jnp.exp(-x * x),
    lambda x, w: jnp.sin(x) + 0.1,
    lambda x, w: 0.5 * (x + jnp.roll(x, 1)),
    lambda x, w: jnp.concatenate([x[1:] * 0.9, x[:1] + 0.1]),
    lambda x, w: x * lax.rsqrt((x * x).mean() + 0.1),
    lambda x, w: x - 0.5 * x.max(),
    lambda x, w: 0.5 * x + x @ w / len(x),
    lambda x, w: jnp.tanh(x @ w),
    lambda x, w: 0.5 * (x + x[_index(x)]),
    lambda x, w: x.at[_index(x)[0]].add(0.01) * 0.9,
    lambda x, w: 0.9 * jnp.sort(x) + 0.1 * w[0] if len(x) <= 16 else x,
    _solve,
]


def generate(seed: int) -> tuple[Callable, list[np.ndarray]]:
    """A loop, or a sum over all pairs of states, or the gradient of either."""
    rng = random.Random(seed)
    is_loop, is_differentiated = rng.random() < 0.75, rng.random() < 0.25
    stages = rng.choices(STAGES, k=rng.randint(1, 2 if is_differentiated else 5))
    width = rng.choice([1, 2, 3, 4, 8, 12, 16, 32, 48, 100] if is_loop else [1, 2, 3, 4, 8, 16])
    elements = 2 ** rng.uniform(16, 22 if is_loop else 23)
    batch = rng.choice([1, 1, 1, 4, 16, 64, 250, 1024, 4096, 20_000])
    steps, stacks = min(max(int(elements / batch / width), 3), 20_000), rng.random() < 0.3
    if not is_loop:
        batch = math.isqrt(int(max(elements, 2**18) / width))

    def step(x, w):
        for stage in stages:
            x = stage(x, w)
        return x

    def rollout(x, w):
        return lax.scan(lambda x, _: (step(x, w), x if stacks else None), x, length=steps)

    def program(xs, w):
        if not is_loop:
            return jax.vmap(lambda x: jax.vmap(step, (0, None))(xs - x, w).sum(0))(xs)
        return rollout(xs[0], w) if batch == 1 else jax.vmap(rollout, (0, None))(xs, w)

    def loss(xs, w):
        return sum((y * y).sum() for y in jax.tree.leaves(program(xs, w)))

    dtype, values = rng.choice(["float32"] * 4 + ["float64"]), np.random.default_rng(seed)
    args = [values.uniform(-1, 1, (n, width)).astype(dtype) for n in (batch, width)]
    return jax.grad(loss) if is_differentiated else program, args


def processor_seconds(fn: Callable, args: Sequence[np.ndarray]) -> float:
    """The least of a few calls, as other processes can only add to it."""
    arrays, call, times = jax.device_put(args), jax.jit(fn).lower(*args).compile(), []
    while len(times) < 2 or (len(times) < 9 and sum(times) < 0.05):
        start = time.process_time()
        jax.block_until_ready(call(*arrays))
        times.append(time.process_time() - start)
    return min(times)


def loads(fn: Callable, args: Sequence[np.ndarray]) -> tuple[rates.Load, rates.Load | None]:
    """Those of `jit` and of `fuse`. The second is `None` unless kernels do all that matters."""
    found = _regions.plan(_compat.lowered(jax.make_jaxpr(fn)(*args)), host())
    graph, left = found.graph, found.left
    theirs = xla_load(graph.eqns, graph.results, [x.nbytes for x in args], host())
    needed = graph.results.union(*(region.inputs for region in found.regions))
    ours = xla_load(left, needed, (), host())
    for region in found.regions:
        rates.add_load(ours, _regions.loads(region, host())[0])
    ours["call"] = theirs["call"] = 1
    return theirs, ours if found.regions and not any(map(_regions.has_loop, left)) else None


def samples(seeds: range, times: dict[str, float]) -> tuple[np.ndarray, np.ndarray]:
    """For each program and side, the count of each kind of event, and the nanoseconds or NaN."""
    counts = np.zeros((len(seeds), 2, len(rates.NANOSECONDS)))
    measured = np.full((len(seeds), 2), np.nan)
    for row, seed in enumerate(seeds):
        fn, args = generate(seed)
        with jax.enable_x64(args[0].dtype == "float64"):
            for side, load in enumerate(loads(fn, args)):
                if load is None or math.isnan(rates.seconds(load)):
                    continue
                if (key := f"{seed} {side}") not in times:
                    times[key] = processor_seconds(jx.fuse(fn) if side else fn, args)
                counts[row, side] = [load.get(kind, 0) for kind in rates.NANOSECONDS]
                measured[row, side] = 1e9 * times[key]
        print(f"seed {seed}", end="\r", file=sys.stderr)
    return counts, measured


def fit(counts: np.ndarray, measured: np.ndarray) -> np.ndarray:
    """The positive constants with the least squared error in the logarithms of the times.

    Each step scales a constant by the mean error of the programs, weighted by its part in them. A
    weak pull to where it started keeps the constant of a rare event from drifting to zero.
    """
    counts, measured = counts[~np.isnan(measured)], measured[~np.isnan(measured)]
    # Each starts as a tenth of the time of a typical program that has its event.
    start = np.log(
        [0.1 * np.median(measured[x > 0] / x[x > 0]) if x.any() else 1 for x in counts.T]
    )
    logs, pull = start.copy(), 0.05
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
    rates.MARGIN = math.inf  # The old constants must not pick the programs that get kernels.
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
    margin = np.quantile(errors(constants, *seen)[2], 0.95)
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
        path.write_text(re.sub(r"(?m)^MARGIN = .*", f"MARGIN = {margin:.1f}", text))


if __name__ == "__main__":
    main()
