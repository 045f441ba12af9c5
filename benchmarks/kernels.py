"""Time the kernels on a CPU beside XLA, other libraries and C, and judge the targets.

pip install ".[benchmarks]"
python benchmarks/kernels.py [workload ...] [--chart FILE]
python benchmarks/kernels.py --small         # Pallas's interpreter, growth, and the cost of a call
python benchmarks/kernels.py --variants      # odd sizes, other spellings and block sizes
"""

import argparse
import functools
import importlib
import inspect
import os
import sys
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from spellings import SPELLINGS
from timing import Contender, Targets, compiled, race, table
from workloads import WORKLOADS, Workload, parse_arguments, with_gradients

import jaxext as jx

Field = dict[str, Contender]
PEERS = "PyTorch", "torch.compile", "Warp", "Numba", "C"


def cotangent_of(w: Workload) -> jax.Array:
    out = jax.eval_shape(next(iter(w.baselines.values())), *w.args)
    return jax.random.normal(jax.random.key(0), out.shape).astype(out.dtype)


def passes(w: Workload, kernels: dict[str, tuple[Any, str]]) -> list[Field]:
    """The baselines and the kernels: forward, and then with gradients if there are any."""
    entries = {name: (fn, None) for name, fn in w.baselines.items()} | kernels
    fields = []
    if w.floats:  # These come first, so that their first call has compiled nothing before.
        args = cotangent_of(w), *w.args
        fields.append({k: compiled(with_gradients(f, w), args, b) for k, (f, b) in entries.items()})
    return [{k: compiled(f, w.args, b) for k, (f, b) in entries.items()}, *fields]


def best(w: Workload, field: Field) -> Contender:
    return min((field[name] for name in w.baselines), key=lambda contender: contender.median)


def installed_peers() -> list[ModuleType]:
    found = []
    for name in "torch", "warp", "numba", "c":
        try:
            found.append(importlib.import_module(f"{name}_peers"))
        except ImportError as error:
            print(f"{name} is left out: {error}")
    return found


def speed_row(w: Workload, field: Field, both: bool, targets: Targets) -> list[object]:
    kind, base, cpu = "both" if both else "forward", best(w, field), field["cpu"]
    what, libraries = f"{w.name}, {kind}", [base, *(field[k] for k in PEERS[:-1] if k in field)]
    lead = min(peer.median for peer in libraries) / cpu.median
    if c := field.get("C"):
        targets.at_most(f"{what}, over C's time", cpu.median / c.median, w.c_target)
    return [
        w.name,
        kind,
        cpu,
        base,
        *(field.get(name, "") for name in PEERS),
        targets.at_least(what, base.median / cpu.median, w.targets[both] or 0),
        targets.at_least(
            f"{what}, over the fastest library",
            lead,
            w.peer_target if both else min(w.peer_target, 1),
        ),
    ]


def main_table(names: list[str], rounds: int, targets: Targets) -> dict[str, list[list[float]]]:
    """Returns the speed-ups over XLA and over PyTorch, for each workload and pass."""
    speed, cost, ratios, modules = [], [], {}, installed_peers()
    for name in names:
        print(f"timing {name}", file=sys.stderr)
        w = WORKLOADS[name][0]()
        fields = passes(w, {"cpu": (w.kernel, "cpu")})
        given = name, list(map(np.array, w.args)), len(w.floats), np.array(cotangent_of(w))
        for both, field in zip((False, True), fields, strict=False):
            for module in modules:
                field |= {k: Contender(run) for k, run in module.peers(*given, both).items()}
            race(field, rounds)
            speed.append(speed_row(w, field, both, targets))
            torch = min((field[k].median for k in PEERS[:2] if k in field), default=np.nan)
            times = best(w, field).median, torch
            ratios.setdefault(name, []).append([time / field["cpu"].median for time in times])
        cpu, least = fields[-1]["cpu"], min(fields[-1][k].memory for k in w.baselines)
        if w.memory_target:
            targets.at_most(f"{name}, memory", cpu.memory / least, w.memory_target)
        memories = (f"{n / 2**20:.1f}" for n in (least, cpu.memory))
        cost.append(
            [
                name,
                w.size,
                *memories,
                targets.at_most(f"{name}, first call", cpu.first_call, 2, " s"),
            ]
        )
    header = ["Workload", "Pass", "jaxext", "XLA", *PEERS, "Over XLA", "Over the fastest library"]
    table("Milliseconds, and speed-ups:", header, speed)
    header = ["Workload", "Size", "XLA", "jaxext", "First call"]
    table("Temporaries in MiB and the first call, with gradients:", header, cost)
    return ratios


def small_table(names: list[str], rounds: int, targets: Targets) -> None:
    """Pallas's interpreter at a size that it can finish, and the growth over tenfold input."""
    import pallas_peers

    rows = []
    for name in filter(vars(pallas_peers).__contains__, names):
        make, _, small = WORKLOADS[name]
        w = make(*small)
        pallas = functools.partial(
            getattr(pallas_peers, name), like=jax.eval_shape(w.kernel, *w.args)
        )
        field = {"cpu": compiled(w.kernel, w.args, "cpu"), "pallas": compiled(pallas, w.args)}
        race(field, rounds)
        parameter = (
            "heads" if name == "attention" else next(iter(inspect.signature(make).parameters))
        )
        tenth = -(-inspect.signature(make).parameters[parameter].default // 10)
        growth = [passes_on_cpu(make(**{parameter: n}), rounds) for n in (tenth, 10 * tenth)]
        time = targets.at_most(f"{name}, growth in time", growth[1].median / growth[0].median, 13)
        memory = targets.at_most(
            f"{name}, growth in memory", (growth[1].memory + 1) / (growth[0].memory + 1), 11
        )
        rows.append([name, w.size, field["pallas"], field["cpu"], time, memory])
    header = ["Workload", "Small size", "Pallas", "`cpu`", "Time for 10× the input", "Temporaries"]
    table("Milliseconds forward at a small size, and growth with gradients:", header, rows)


def passes_on_cpu(w: Workload, rounds: int) -> Contender:
    fn, args = w.kernel, w.args
    if w.floats:
        fn, args = with_gradients(fn, w), (w.kernel(*args), *args)
    contender = compiled(fn, args, "cpu")
    race({"cpu": contender}, rounds)
    return contender


def overheads(rounds: int, targets: Targets) -> None:
    @jx.kernel(out_shape=lambda x: x)
    def tiny(x, out):
        out[...] = x[...] * 0.5 + 1

    @jx.kernel(out_shape=lambda x: x, grid=len)
    def scalars(x, out):
        out[jx.program_id(0)] = x[jx.program_id(0)] * 0.5 + 1

    steps, plain = 20_000, lambda x: x * 0.5 + 1
    loop = lambda fn: lambda x: jax.lax.scan(lambda x, _: (fn(x), None), x, length=steps)[0]
    scans = {
        name: compiled(loop(fn), [jnp.ones(8)]) for name, fn in (("plain", plain), ("cpu", tiny))
    }
    grids = {
        name: compiled(fn, [jnp.ones(10**6)]) for name, fn in (("plain", plain), ("cpu", scalars))
    }
    race(scans, rounds)
    race(grids, rounds)
    added = 1e6 * (scans["cpu"].median - scans["plain"].median) / steps
    verdict = targets.at_most("a tiny kernel", added, 5, " µs")
    print(f"\nA tiny kernel in `lax.scan` adds {verdict} a step.")
    print(f"A million scalar programs take {grids['cpu']} ms, and XLA's loop {grids['plain']} ms.")

    x, jitted = jnp.ones((4, 64)), jax.jit(jx.ops.layer_norm)
    repeat = lambda fn: Contender(lambda: [fn(x).block_until_ready() for _ in range(1000)][-1])
    calls = {"jit": repeat(jitted), "eager": repeat(jx.ops.layer_norm)}
    race(calls, rounds)
    verdict = targets.at_most("an op outside `jit`", 1e3 * calls["eager"].median, 50, " µs")
    print(f"A tiny op takes {verdict} outside `jit`, and {calls['jit']} µs under it.")


def variants_table(names: list[str], rounds: int, targets: Targets) -> None:
    rows: dict[tuple[str, str], list[str]] = {}
    for name in names:
        print(f"timing {name}", file=sys.stderr)
        make, odd, _ = WORKLOADS[name]
        for size in ((), odd):
            w = make(*size)
            kernels = {"the op": w.kernel} | (SPELLINGS[name](w) if name in SPELLINGS else {})
            fields = passes(w, {spelling: (fn, "cpu") for spelling, fn in kernels.items()})
            for field in fields:
                race(field, rounds)
            for spelling in kernels:
                what = f"{name}, {spelling}, {w.size}"
                cells = [
                    targets.at_least(
                        f"{what}, {kind}", best(w, field).median / field[spelling].median, target
                    )
                    for kind, field, target in zip(
                        ("forward", "both"), fields, w.targets, strict=False
                    )
                ]
                rows.setdefault((name, spelling), []).append(" / ".join(cells))
    header = ["Workload", "Spelling", "Usual size", "Odd size"]
    table(
        "Speed-up over XLA, forward / both:",
        header,
        [[*key, *cells] for key, cells in rows.items()],
    )


def chart(ratios: dict[str, list[list[float]]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 5), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for peer, (axes, title) in enumerate(zip(panels, ("XLA", "PyTorch"), strict=True)):
        for k, (label, color) in enumerate((("forward", "#4477aa"), ("with gradients", "#ee7733"))):
            bars = [(i, r[k][peer]) for i, r in enumerate(ratios.values()) if len(r) > k]
            places, values = np.array(bars).reshape(-1, 2).T
            drawn = axes.barh(places + 0.4 * k - 0.2, values, 0.38, label=label, color=color)
            axes.bar_label(drawn, fmt="%.1f×", padding=2, fontsize=8)
        axes.axvline(1, color="gray", linewidth=1)
        axes.set_xlabel(f"speed over {title}")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(ratios)), [name.replace("_", " ") for name in ratios])
    panels[0].invert_yaxis()
    panels[1].legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=110)


def main() -> None:
    # Else OpenMP's threads would spin for 200 ms, and take a core from the next contender.
    os.environ.setdefault("KMP_BLOCKTIME", "10")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--variants", action="store_true", help="time other sizes and spellings instead"
    )
    parser.add_argument("--small", action="store_true", help="time small sizes instead")
    parser.add_argument("--chart", metavar="FILE", help="save a chart of the speed-ups")
    args = parse_arguments(parser, rounds=9)
    jax.config.update("jax_platforms", "cpu")
    names, targets = args.workloads, Targets()
    print(f"jax {jax.__version__}, {os.cpu_count()} cores. Medians ± half the interquartile range.")
    if args.variants:
        variants_table(names, args.rounds, targets)
    elif args.small:
        small_table(names, args.rounds, targets)
        overheads(args.rounds, targets)
    else:
        ratios = main_table(names, args.rounds, targets)
        if args.chart:
            chart(ratios, args.chart)
    targets.report()


if __name__ == "__main__":
    main()
