"""Recover a map of wave speeds through a 20,000-step simulation, in a fraction of the memory.

A source drives waves across a damped 2-D membrane that has a slow and a fast patch. From one
picture of the intensity, averaged over the whole run, gradient descent recovers the patches.
`lax.scan` would keep every step for the gradient. Here the loop gets 1/200 of that.

    python examples/long_rollout.py --out results

This writes fit.png, and plans.png, which shows memory against time for several plans.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
import optax
from matplotlib.figure import Figure
from measure import seconds, temporary_bytes

import jaxext as jx
from jaxext import axes

Policy = jx.ScanCheckpointPolicy
COURANT = 0.25  # Cells that a wave of speed 1 crosses in a step. Stable below 0.7.
DAMPING = 0.01
MIB = 2**20


def bump(grid, x, y, width):
    """A Gaussian at (x, y) on the unit square."""
    xs, ys = (axes.linspace(axis, start=0, stop=1) for axis in grid)
    return axes.exp(-((xs - x) ** 2 + (ys - y) ** 2) / (2 * width**2))


def chirp(steps, size):
    """The source's signal. It sweeps through wavelengths from the whole grid to a fifth of it."""
    frequency = np.linspace(1, 5, steps) * 2 * np.pi * COURANT / size
    return jx.named(np.sin(np.cumsum(frequency)), "time")


def intensity(speed, signal, loop):
    """The mean square of the membrane's velocity. `loop(step, init, signal)` runs the steps."""
    source = bump(speed.axes, 0.15, 0.2, 0.03)
    stiffness = (COURANT * speed) ** 2

    def step(state, drive):
        height, velocity, energy = state
        neighbours = sum(axes.roll(height, shift, axis) for axis in speed.axes for shift in (1, -1))
        velocity = (1 - DAMPING) * velocity + stiffness * (neighbours - 4 * height) + drive * source
        return height + velocity, velocity, energy + velocity**2

    rest = axes.zeros_like(speed)
    return loop(step, (rest, rest, rest), signal)[2] / signal.axis_size("time")


def folding(remat):
    return lambda step, init, signal: jx.fold(step, "time", remat=remat)(init, signal)


def plain_scan(step, init, signal):
    return jax.lax.scan(lambda state, drive: (step(state, drive), None), init, signal.array)[0]


def misfit(loop):
    def loss(speed, signal, observed):
        return (axes.log(intensity(speed, signal, loop) / observed) ** 2).mean().scalar()

    return loss


def compile_gradient(loop, *args):
    """The compiled loss and gradient, and the bytes of temporary memory that they take."""
    compiled = jax.jit(jax.value_and_grad(misfit(loop))).lower(*args).compile()
    return compiled, temporary_bytes(compiled)


def blur(field):
    """Smoothing the updates keeps the fitted map free of fine noise."""
    for axis in field.axes:
        one_pass = lambda f, axis=axis: (axes.roll(f, 1, axis) + 2 * f + axes.roll(f, -1, axis)) / 4
        field = jx.fold(one_pass, jx.Axis("pass", axis.size // 4))(field)
    return field


def fit(gradient, speed, signal, observed, iterations):
    optimiser = optax.adam(optax.cosine_decay_schedule(0.02, iterations, alpha=0.1))

    @jax.jit
    def update(speed, state, slope):
        change, state = optimiser.update(blur(slope), state)
        return axes.clip(speed + blur(change), 0.5, 1.5), state

    state, losses = optimiser.init(speed), []
    for iteration in range(iterations):
        loss, slope = gradient(speed, signal, observed)
        speed, state = update(speed, state, slope)
        losses.append(float(loss))
        if iteration % 10 == 0 or iteration == iterations - 1:
            print(f"iteration {iteration:3}  misfit {losses[-1]:.3g}")
    return speed, losses


def draw_fit(path, truth, speed, observed, losses):
    figure = Figure(figsize=(14, 3.2), layout="constrained")
    *maps, curve = figure.subplots(1, 4)
    scale = dict(cmap="RdBu_r", vmin=0.75, vmax=1.25)
    panels = [
        ("observed intensity (log10)", axes.log10(observed), dict(cmap="magma")),
        ("true speed", truth, scale),
        ("fitted speed", speed, scale),
    ]
    for panel, (title, field, style) in zip(maps, panels, strict=False):
        figure.colorbar(panel.imshow(field.rearrange(("y", "x")).array, origin="lower", **style))
        panel.set(title=title, xticks=[], yticks=[])
    curve.semilogy(losses)
    curve.set(title="misfit", xlabel="iteration")
    figure.savefig(path, dpi=110)


def draw_plans(path, plans, args):
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    panel = figure.subplots()
    for name, (compiled, memory) in plans.items():
        taken = seconds(compiled, *args, rounds=3)
        print(f"{name:16} {memory / MIB:9.2f} MiB {taken:7.3f} s")
        panel.plot(memory / MIB, taken, "o", label=name)
    panel.set(xscale="log", xlabel="temporary memory (MiB)", ylabel="time for a gradient (s)")
    panel.set_ylim(bottom=0)
    panel.legend()
    figure.savefig(path, dpi=110)


def main(argv=None):
    parser = argparse.ArgumentParser(description=str(__doc__).splitlines()[0])
    parser.add_argument("--steps", type=int, default=20_000, help="length of the simulation")
    parser.add_argument("--size", type=int, default=48, help="cells along each side")
    parser.add_argument("--iterations", type=int, default=60, help="steps of gradient descent")
    parser.add_argument("--saving", type=float, default=200, help="lax.scan's memory / the budget")
    parser.add_argument(
        "--compare",
        nargs="*",
        default=["nested", "full", "64"],
        help="other plans to time: presets, or numbers of checkpoints",
    )
    parser.add_argument("--out", type=Path, default=Path("."), help="folder for the pictures")
    options = parser.parse_args(argv)
    options.out.mkdir(parents=True, exist_ok=True)

    grid = jx.Axis("x", options.size), jx.Axis("y", options.size)
    truth = 1 - 0.2 * bump(grid, 0.4, 0.65, 0.1) + 0.2 * bump(grid, 0.7, 0.35, 0.1)
    signal = chirp(options.steps, options.size)
    observed = jax.jit(lambda speed: intensity(speed, signal, folding(False)))(truth)
    args = axes.ones(grid), signal, observed

    plans = {"lax.scan": compile_gradient(plain_scan, *args)}
    needed = plans["lax.scan"][1]
    budgeted = folding(Policy(memory_budget=needed / options.saving))
    print(jx.remat_report(misfit(budgeted), *args))
    gradient, used = plans["memory_budget"] = compile_gradient(budgeted, *args)
    print(f"lax.scan needs {needed / MIB:.1f} MiB, {needed / used:.0f} times as much as this plan.")

    speed, losses = fit(gradient, *args, options.iterations)
    error = float(((speed - truth) ** 2).mean() / ((1 - truth) ** 2).mean()) ** 0.5
    print(f"The error in the speeds is {error:.0%} of what it was.")
    draw_fit(options.out / "fit.png", truth, speed, observed, losses)

    for name in options.compare:
        remat = Policy(checkpoints=int(name)) if name.isdigit() else name
        plans[f"checkpoints={name}" if name.isdigit() else name] = compile_gradient(
            folding(remat), *args
        )
    draw_plans(options.out / "plans.png", plans, args)
    return losses, needed / used


if __name__ == "__main__":
    main()
