"""Memory, work and time of scan's plans, beside lax.scan, Haliax and Equinox.

    python benchmarks/scan.py

W is `c = tanh(c @ w + x_t)` on a f32[64, 256] carry, with the gradient taken for `w`. L is 24
residual GELU layers (256 wide, 1024 hidden, batch 512), with the gradient taken for the weights.
Memory is XLA's `temp_size_in_bytes`. Work is runs of the step divided by N, counted by a callback
in a separate program. Times are medians, taken in turns after the gradients are checked
equal. Prints Markdown tables, and exits with 1 if a target is missed.
"""

import argparse
import importlib.util
import platform
import statistics
import sys
import time

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np

import jaxext as jx

Policy = jx.ScanCheckpointPolicy
CARRY, MIB = 64 * 256 * 4, 2**20
HAS_HALIAX = importlib.util.find_spec("haliax") is not None


def lax_fold(step, init, xs):
    return jax.lax.scan(lambda c, x: (step(c, x), None), init, xs)[0]


def haliax(remat):
    import haliax as hax

    def fold(step, init, xs):
        return hax.fold(step, hax.Axis("t", len(jax.tree.leaves(xs)[0])), remat=remat)(init, xs)

    return fold


def equinox(checkpoints):
    return lambda step, init, xs: eqxi.scan(
        lambda c, x: (step(c, x), None), init, xs, kind="checkpointed", checkpoints=checkpoints
    )[0]


def ours(remat):
    return lambda step, init, xs: jx.fold(step, "t", remat=remat)(init, xs)


def peers(*remats):
    found = {f"Haliax `{r!r}`": haliax(r) for r in remats} if HAS_HALIAX else {}
    return {"`lax.scan`": lax_fold} | found


def recurrent(fold):
    return lambda w, init, xs: fold(lambda c, x: jnp.tanh(c @ w + x), init, xs).sum()


def layers(fold):
    return lambda w, init: fold(lambda c, w: c + jax.nn.gelu(c @ w[0]) @ w[1], init, w).sum()


def normal(seed, shape, scale=1.0):
    return scale * jax.random.normal(jax.random.key(seed), shape)


def recurrent_types(length):
    shapes = (256, 256), (64, 256), (length, 64, 256)
    return [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]


def compile_gradient(loss, args):
    return jax.jit(jax.value_and_grad(loss)).lower(*args).compile()


def memory(compiled):
    return compiled.memory_analysis().temp_size_in_bytes


def work(fold, length, shape):
    runs = []

    def one(_):
        runs.append(1)
        return np.float32(1)

    def loss(w):
        def step(c, x):
            # A rerun leaves out side effects, so the callback's result must be used.
            factor = jax.pure_callback(one, np.float32(0), jax.lax.stop_gradient(c[0, 0]))
            return jnp.tanh(factor * c @ w + x)

        return fold(step, jnp.ones(shape), jnp.ones(length)).sum()

    jax.block_until_ready(jax.jit(jax.value_and_grad(loss))(jnp.eye(shape[1])))
    jax.effects_barrier()
    return len(runs) / length


def median_times(programs, args, repeats):
    """Seconds for each program, after a first call that checks it against the first program."""
    results = (jax.tree.leaves(program(*args)) for program in programs.values())
    expected = next(results)
    for result in results:
        for found, wanted in zip(result, expected, strict=False):
            np.testing.assert_allclose(found, wanted, atol=1e-3 * float(abs(wanted).max()))
    times = {name: [] for name in programs}
    for _ in range(repeats):
        for name, program in programs.items():
            start = time.perf_counter()
            jax.block_until_ready(program(*args))
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def compile_times(lengths, repeats):
    """Median seconds to trace, lower and compile the gradient of W with 16 checkpoints."""
    times = {length: [] for length in lengths}
    for _ in range(repeats):
        for length in lengths:
            jax.clear_caches()
            start = time.perf_counter()
            compile_gradient(recurrent(ours(Policy(checkpoints=16))), recurrent_types(length))
            times[length].append(time.perf_counter() - start)
    return [statistics.median(seconds) for seconds in times.values()]


def table(title, header, rows):
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(row) + " |", flush=True)


def prediction(name, loss, args):
    return jx.remat_report(loss, *args).chosen.memory if name.startswith("jaxext") else None


def recurrent_tables(repeats):
    """Print the table for W, and yield (target, measured, bound) for each upper bound."""
    binomial, nested, rival = (
        "jaxext `checkpoints=16`",
        "jaxext `'nested'`",
        "Equinox, 16 checkpoints",
    )
    folds = peers(True, "nested") | {
        rival: equinox(16),
        "jaxext `True`": ours(True),
        nested: ours("nested"),
        binomial: ours(Policy(checkpoints=16)),
    }
    args = normal(0, (256, 256), 1 / 20), normal(1, (64, 256)), normal(2, (1009, 64, 256))
    programs = {name: compile_gradient(recurrent(fold), args) for name, fold in folds.items()}
    budget = "jaxext `memory_budget`, Equinox's memory"
    folds[budget] = ours(Policy(memory_budget=memory(programs[rival])))
    programs[budget] = compile_gradient(recurrent(folds[budget]), args)
    times = median_times(programs, args, repeats)

    rows, costs, errors = [], {}, []
    for name, fold in folds.items():
        long = compile_gradient(recurrent(fold), recurrent_types(10_000))
        short = memory(programs[name])
        shape = (64, 256) if name == budget else (1, 1)  # Only a budget's work depends on it.
        works = work(fold, 1009, shape), work(fold, 10_000, shape)
        costs[name] = short / CARRY, works[0], memory(long) / CARRY, works[1]
        predicted = prediction(name, recurrent(fold), args)
        errors += [abs(predicted / short - 1)] if predicted else []
        cells = "{:.0f} {:.2f} {:.0f} {:.2f}".format(*costs[name]).split()
        shown = f"{predicted / CARRY:.0f}" if predicted else ""
        rows.append([name, cells[0], shown, cells[1], f"{times[name] * 1e3:.0f}", *cells[2:]])
    header = [
        "Plan",
        "Carries",
        "Predicted",
        "Work",
        "ms",
        "Carries, N = 10,000",
        "Work, N = 10,000",
    ]
    table("W, at N = 1009 unless stated", header, rows)

    # The optimum is t * N - C(16 + t, t - 1) advances and N reversals. Two more runs are allowed.
    optima = (4 * 1009 - 1140 + 1009 + 2) / 1009, (5 * 10_000 - 5985 + 10_000 + 2) / 10_000
    labels = [f"{what} at N = {n}" for n in ("1009", "10,000") for what in ("carries", "work")]
    for name, bounds in [(binomial, (26, optima[0], 26, optima[1])), (nested, (80, 3, 220, 3))]:
        for label, cost, bound in zip(labels, costs[name], bounds, strict=False):
            yield f"W, {name.removeprefix('jaxext ')}: {label}", cost, bound
    yield "W, time over Equinox's, `checkpoints=16`", times[binomial] / times[rival], 1 / 1.15
    yield "W, time over Equinox's, in its memory", times[budget] / times[rival], 1 / 1.15
    yield "W, largest error of the prediction", max(errors), 0.15


def layer_tables(repeats):
    """The same for L."""
    folds = peers(False, True, "nested") | {"Equinox, 5 checkpoints": equinox(5)}
    folds |= {f"jaxext `{remat!r}`": ours(remat) for remat in (False, True, "nested", "full")}
    folds["jaxext `memory_budget='128MiB'`"] = ours(Policy(memory_budget="128MiB"))
    weights = normal(0, (24, 256, 1024), 1 / 16), normal(1, (24, 1024, 256), 1 / 128)
    args = weights, normal(2, (512, 256))
    programs = {name: compile_gradient(layers(fold), args) for name, fold in folds.items()}
    times = median_times(programs, args, repeats)
    rows, errors = [], []
    for name, fold in folds.items():
        predicted, used = prediction(name, layers(fold), args), memory(programs[name])
        errors += [abs(predicted / used - 1)] if predicted else []
        shown = f"{predicted / MIB:.1f}" if predicted else ""
        rows.append([name, f"{used / MIB:.1f}", shown, f"{times[name] * 1e3:.0f}"])
    table("L", ["Plan", "MiB", "Predicted", "ms"], rows)
    for remat, bound in [(False, 262), (True, 22), ("nested", 20)]:
        yield f"L, `{remat!r}`: MiB", round(memory(programs[f"jaxext `{remat!r}`"]) / MIB, 1), bound
    yield "L, largest error of the prediction", max(errors), 0.15


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=3, help="timed calls of each program")
    repeats = parser.parse_args().repeats
    print(f"jax {jax.__version__}, {jax.devices()[0].device_kind}, {platform.machine()}")
    if not HAS_HALIAX:
        print("Haliax (marin-haliax) is not installed, so its rows are left out.")
    targets = [*recurrent_tables(repeats), *layer_tables(repeats)]
    short, long = compile_times((100, 100_000), repeats)
    targets.append(("W, compile time at N = 100,000 over N = 100", long / short, 2))
    rows = [
        [name, f"{value:.4g}", f"{bound:.4g}", "met" if value <= bound else "MISSED"]
        for name, value, bound in targets
    ]
    table("Targets", ["Target", "Measured", "At most", "Result"], rows)
    return int(any(value > bound for _, value, bound in targets))


if __name__ == "__main__":
    sys.exit(main())
