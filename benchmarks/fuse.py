"""Time plain JAX code with and without `jx.fuse`, and kernels as people first write them.

pip install ".[benchmarks]"
python benchmarks/fuse.py [program ...]
python benchmarks/fuse.py --kernels [kernel ...]
"""

import argparse
import os
import statistics
import sys
from collections.abc import Callable, Sequence

import first_kernels
import jax
import jax.numpy as jnp
import plain_code
from jaxtyping import Array, PyTree
from timing import Contender, Targets, compiled, race, table

import jaxext as jx

#: These must be twice as fast, where the others must only be no slower.
_DEMANDING = ("pendulums", "kalman", "wave", "diffrax")


def with_gradients(fn: Callable, trained: int) -> Callable:
    def loss(*args: PyTree) -> Array:
        return sum((jnp.square(y).mean() for y in jax.tree.leaves(fn(*args))), jnp.zeros(()))

    return jax.value_and_grad(loss, tuple(range(trained)))


def timed(
    functions: dict[str, Callable], args: Sequence[PyTree], rounds: int, tolerance: float
) -> dict[str, Contender]:
    field = {}
    for name, fn in functions.items():
        jax.clear_caches()  # Each pays for its own tracing.
        field[name] = compiled(fn, args)
    race(field, rounds, tolerance)
    return field


def means(ratios: Sequence[list[float]], goals: Sequence[float], targets: Targets) -> None:
    for kind, found, goal in zip(("forward", "both"), ratios, goals, strict=True):
        if found:
            mean = targets.at_least(f"the mean, {kind}", statistics.geometric_mean(found), goal)
            print(f"Geometric mean, {kind}: {mean}")


def programs_table(makers: Sequence[Callable], rounds: int, targets: Targets) -> None:
    rows, ratios = [], ([], [])
    for make in makers:
        name, (fn, args, trained, tolerance) = make.__name__, make()
        print(f"timing {name}", file=sys.stderr)
        fields = [timed({"xla": fn, "fuse": jx.fuse(fn)}, args, rounds, tolerance)]
        if trained:
            both = with_gradients(fn, trained)
            outside = with_gradients(jx.fuse(fn), trained)
            orders = {"xla": both, "fuse": jx.fuse(both), "outside": outside}
            fields.append(timed(orders, args, rounds, tolerance))
        for kind, field, found in zip(("forward", "both"), fields, ratios, strict=False):
            xla, ours, what = field["xla"], field["fuse"], f"{name}, {kind}"
            least = 2 if name.startswith(_DEMANDING) else 0.9
            speeds = [
                targets.at_least(f"{what}, {order}", xla.median / x.median, least)
                for order, x in list(field.items())[1:]
            ]
            if make not in plain_code.DENSE:
                found.append(xla.median / ours.median)
            targets.at_most(f"{what}, temporaries", ours.memory / 1024, xla.memory / 1024, " KiB")
            targets.at_most(f"{what}, first call", ours.first_call, 2 * xla.first_call + 1, " s")
            memory = " / ".join(f"{x.memory / 1024:,.0f}" for x in (xla, ours))
            first = " / ".join(f"{x.first_call:.1f}" for x in (xla, ours))
            rows.append([name, kind, xla, ours, ", ".join(speeds), memory, first])
    header = ["Program", "Pass", "XLA", "`fuse`", "Speed-up", "KiB, XLA / `fuse`", "First call, s"]
    table("Milliseconds. A second speed-up is that of `grad(fuse(f))`.", header, rows)
    means(ratios, (5, 4), targets)


def kernels_table(makers: Sequence[Callable], rounds: int, targets: Targets) -> None:
    rows, ratios = [], ([], [])
    for make in makers:
        name, case = make.__name__, make()
        print(f"timing {name}", file=sys.stderr)
        forward = {"xla": case.plain, "kernel": case.kernel, **case.others}
        both = {key: with_gradients(fn, case.trained) for key, fn in forward.items()}
        for kind, functions, found in zip(
            ("forward", "both"), (forward, both), ratios, strict=True
        ):
            field, what = timed(functions, case.args, rounds, 2e-3), f"{name}, {kind}"
            xla = field.pop("xla")
            found.append(xla.median / field["kernel"].median)
            fastest = min(x.median for x in field.values())
            for key in field.keys() - {"tiled"}:
                targets.at_most(f"{what}, {key} over the best", field[key].median / fastest, 1.3)
            others = ", ".join(f"{key} {field[key]}" for key in case.others)
            rows.append(
                [name, kind, xla, field["kernel"], targets.at_least(what, found[-1], 1), others]
            )
    header = ["Kernel", "Pass", "XLA", "`cpu`", "Speed-up", "Other spellings"]
    table("Milliseconds, with a program for each element:", header, rows)
    means(ratios, (3, 3), targets)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the rows to time")
    parser.add_argument("--kernels", action="store_true", help="time the kernels instead")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    makers = first_kernels.CASES if args.kernels else [*plain_code.LOOPS, *plain_code.DENSE]
    known = {make.__name__: make for make in makers}
    if unknown := set(args.names) - set(known):
        parser.error(f"there is no {sorted(unknown)}. Choose from {list(known)}")
    jax.config.update("jax_platforms", "cpu")
    print(f"jax {jax.__version__}, {os.cpu_count()} cores. Medians ± half the interquartile range.")
    jax.block_until_ready(
        jx.fuse(plain_code.scalars(99).fn)(*plain_code.scalars().args)
    )  # Loads LLVM.
    targets, run = Targets(), kernels_table if args.kernels else programs_table
    run([known[name] for name in args.names or known], args.rounds, targets)
    targets.report()


if __name__ == "__main__":
    main()
