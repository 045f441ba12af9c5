"""Time the kernels on a CPU beside XLA, Numba and Pallas's interpreter, and judge the targets.

pip install ".[benchmarks]"
python benchmarks/kernels.py [workload ...] [--chart FILE]
python benchmarks/kernels.py --variants      # odd sizes, other spellings and block sizes
"""

import argparse
import functools
import inspect
import os
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from spellings import SPELLINGS
from timing import Contender, Targets, compiled, race, table
from workloads import WORKLOADS, Workload, parse_arguments, with_gradients

import jaxext as jx

Field = dict[str, Contender]


def passes(w: Workload, kernels: dict[str, tuple[Any, str]]) -> list[Field]:
    """The baselines and the kernels: forward, and then with gradients if there are any."""
    entries = {name: (fn, None) for name, fn in w.baselines.items()} | kernels
    fields = []
    if w.floats:  # These come first, so that their first call has compiled nothing before.
        out = jax.eval_shape(next(iter(w.baselines.values())), *w.args)
        args = jax.random.normal(jax.random.key(0), out.shape), *w.args
        fields.append({k: compiled(with_gradients(f, w), args, b) for k, (f, b) in entries.items()})
    return [{k: compiled(f, w.args, b) for k, (f, b) in entries.items()}, *fields]


def best(w: Workload, field: Field) -> Contender:
    return min((field[name] for name in w.baselines), key=lambda contender: contender.median)


def main_table(names: list[str], rounds: int, targets: Targets) -> dict[str, list[float]]:
    import numba_peers

    speed, cost, ratios = [], [], {}
    for name in names:
        print(f"timing {name}", file=sys.stderr)
        w = WORKLOADS[name][0]()
        fields = passes(w, {"cpu": (w.kernel, "cpu"), "xla": (w.kernel, "xla")})
        arrays = [np.array(x) for x in (*w.args, fields[0]["cpu"].run())]
        fields[0]["numba"] = Contender(functools.partial(getattr(numba_peers, name), *arrays))
        for kind, field, target in zip(("forward", "both"), fields, w.targets, strict=False):
            race(field, rounds)
            base, cpu, xla, what = best(w, field), field["cpu"], field["xla"], f"{name}, {kind}"
            ratios.setdefault(name, []).append(base.median / cpu.median)
            row = [
                name,
                kind,
                base,
                cpu,
                targets.at_least(what, ratios[name][-1], target),
            ]
            row += [xla, targets.at_most(f"{what}, xla's time", xla.median / base.median, 2)]
            if numba := field.get("numba"):
                row += [
                    numba,
                    targets.at_least(f"{what}, over Numba", numba.median / cpu.median, 1),
                ]
            speed.append(row + [""] * (9 - len(row)))
        cpu, least = fields[-1]["cpu"], min(fields[-1][k].memory for k in w.baselines)
        if w.memory_target:
            targets.at_most(f"{name}, memory", cpu.memory / least, w.memory_target)
        memories = (f"{n / 2**20:.1f}" for n in (least, cpu.memory, fields[-1]["xla"].memory))
        cost.append(
            [
                name,
                w.size,
                *memories,
                targets.at_most(f"{name}, first call", cpu.first_call, 2, " s"),
            ]
        )
    header = [
        "Workload",
        "Pass",
        "XLA",
        "`cpu`",
        "Speed-up",
        "`xla`",
        "Its time over XLA's",
    ]
    table("Milliseconds:", [*header, "Numba", "Speed-up over it"], speed)
    header = ["Workload", "Size", "XLA", "`cpu`", "`xla`", "First call on `cpu`"]
    table("Temporaries in MiB and the first call, with gradients:", header, cost)
    return ratios


def small_table(names: list[str], rounds: int, targets: Targets) -> None:
    """Pallas's interpreter at a size that it can finish, and the growth over tenfold input."""
    import pallas_peers

    rows = []
    for name in names:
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


def variants_table(names: list[str], rounds: int, targets: Targets) -> None:
    rows: dict[tuple[str, str], list[str]] = {}
    for name in names:
        print(f"timing {name}", file=sys.stderr)
        make, odd, _ = WORKLOADS[name]
        for size in ((), odd):
            w = make(*size)
            kernels = {"the op": w.kernel} | SPELLINGS[name](w)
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


def chart(ratios: dict[str, list[float]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for k, (label, color) in enumerate((("forward", "#4477aa"), ("with gradients", "#ee7733"))):
        places, values = zip(
            *((i + 0.4 * k - 0.2, r[k]) for i, r in enumerate(ratios.values()) if len(r) > k),
            strict=False,
        )
        axes.bar_label(
            axes.barh(places, values, 0.38, label=label, color=color), fmt="%.1f×", padding=2
        )
    axes.axvline(1, color="gray", linewidth=1)
    axes.set_yticks(range(len(ratios)), [name.replace("_", " ") for name in ratios])
    axes.invert_yaxis()
    axes.set_xlabel("speed of the cpu back end over the best jax.numpy form")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--variants", action="store_true", help="time other sizes and spellings instead"
    )
    parser.add_argument("--chart", metavar="FILE", help="save a chart of the speed-ups")
    args = parse_arguments(parser, rounds=9)
    jax.config.update("jax_platforms", "cpu")
    names, targets = args.workloads, Targets()
    print(f"jax {jax.__version__}, {os.cpu_count()} cores. Medians ± half the interquartile range.")
    if args.variants:
        variants_table(names, args.rounds, targets)
    else:
        ratios = main_table(names, args.rounds, targets)
        small_table(names, args.rounds, targets)
        overheads(args.rounds, targets)
        if args.chart:
            chart(ratios, args.chart)
    targets.report()


if __name__ == "__main__":
    main()
