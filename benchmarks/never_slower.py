"""Time generated programs under `jax.jit` and `jx.fuse`, and list any that slow or differ.

python benchmarks/never_slower.py [--count 500] [--first SEED] [--networks|--recursions|--arrays]
"""

import argparse
import statistics
from collections.abc import Callable

import generated_arrays
import generated_networks
import generated_programs
import generated_recursions
import jax
import jax.numpy as jnp
import numpy as np
from timing import Targets

import jaxext as jx
from jaxext.fusion._compare import quickest


def agree(expected: object, found: object) -> bool:
    """Whether nearly all cells are close. Rounding can tip a comparison, and so move a few."""
    for a, b in zip(jax.tree.leaves(expected), jax.tree.leaves(found), strict=True):
        tolerance = 0 if a.dtype.kind in "biu" else 1e-2 if a.dtype.itemsize > 2 else 1e-1
        a, b = (np.asarray(x).astype(complex) for x in (a, b))
        if not np.isfinite(a).all():  # Rounding also decides which cells overflow.
            a, b = (x[np.isfinite(a) & np.isfinite(b)] for x in (a, b))
        if np.sum(~np.isclose(a, b, 0, tolerance * np.abs(a).max(initial=1e-3))) > a.size / 50:
            return False
    return True


def is_chaotic(call: Callable, args: list[jax.Array]) -> bool:
    """Whether a rounding of its arguments gives other results."""
    is_inexact = lambda x: jnp.issubdtype(x.dtype, jnp.inexact)
    near = jax.tree.map(lambda x: x + x * jnp.finfo(x.dtype).eps if is_inexact(x) else x, args)
    return not agree(call(*args), call(*near))


def slowdown(program: generated_programs.Generated, seed: int, targets: Targets) -> float:
    """The time of fused code over `jit`'s. It is 1 where both are the same XLA program."""
    with jax.enable_x64(program.needs_x64):
        args = jax.device_put(program.args)
        lowered = [
            jax.jit(program.transform(f)).lower(*args) for f in (program.fn, jx.fuse(program.fn))
        ]
        if "jaxext_kernel" not in lowered[1].as_text():
            return 1
        calls = [x.compile() for x in lowered]
        if not agree(calls[0](*args), found := calls[1](*args)):
            with jax.disable_jit():  # XLA's fusions skip some roundings.
                is_other = not agree(program.transform(program.fn)(*args), found)
            if is_other and not is_chaotic(calls[0], args):
                targets.missed.append(f"{seed} gives other results: {program.description}")
        plain, fused = quickest(calls, args)
        if fused > 1.1 * plain:  # Look again, as another process may have had the cores.
            plain, fused = quickest(calls, args, rounds=9)
    if fused > 1.1 * plain:
        print(
            f"{seed}: {1e3 * plain:.3g} → {1e3 * fused:.3g} ms, {program.description}", flush=True
        )
    return fused / plain


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument(
        "--first", type=int, default=generated_programs.FIRST_HELD_OUT, help="the first seed"
    )
    parser.set_defaults(family=generated_programs)
    for family in generated_networks, generated_recursions, generated_arrays:
        name = family.__name__.removeprefix("generated_")
        given = {"dest": "family", "const": family, "help": f"generate {name}"}
        parser.add_argument(f"--{name}", action="store_const", **given)
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    targets = Targets()
    generate = options.family.generate
    seeds = range(options.first, options.first + options.count)
    ratios = np.array([slowdown(generate(seed), seed, targets) for seed in seeds])
    within = targets.at_least("within 1.1 times", 100 * np.mean(ratios <= 1.1), 99, "%")
    worst = targets.at_most("the worst", ratios.max(), 1.5)
    print(
        f"{len(ratios)} programs, {np.sum(ratios != 1)} with kernels. Within 1.1 times: {within}."
    )
    print(f"Worst: {worst}. Mean speed-up: {1 / statistics.geometric_mean(ratios):.2f}×.")
    targets.report()


if __name__ == "__main__":
    main()
