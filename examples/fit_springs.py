"""Fit the physics of 4,096 swinging springs to noisy films of them, with and without `jx.fuse`.

Each spring hangs from the origin, and carries a mass through the air. The simulation is plain
`jax.numpy`. Gradient descent recovers gravity, stiffness, rest length and drag.

    python examples/fit_springs.py --out results

This writes springs.png.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
from jax import lax
from matplotlib.figure import Figure
from measure import seconds
from tqdm import trange

import jaxext as jx

TRUTH = dict(gravity=9.81, stiffness=30.0, length=1.0, drag=0.2)
GUESS = dict(gravity=6.0, stiffness=18.0, length=1.3, drag=0.6)
DT, STEPS_PER_FRAME, FRAMES = 0.005, 10, 20


def film(physics, start):
    """The position of one mass in each frame, from its first position and velocity."""

    def slope(state):
        position, velocity = state
        stretch = 1 - physics["length"] / jnp.linalg.norm(position)
        drag = physics["drag"] * jnp.sqrt(velocity @ velocity + 1e-6)
        weight = jnp.array([0.0, -1.0]) * physics["gravity"]
        return jnp.stack(
            [velocity, weight - physics["stiffness"] * stretch * position - drag * velocity]
        )

    def step(_, state):
        return state + DT * slope(state + DT / 2 * slope(state))

    def frame(state, _):
        state = lax.fori_loop(0, STEPS_PER_FRAME, step, state)
        return state, state[0]

    return lax.scan(frame, start, length=FRAMES)[1]


films = jax.vmap(film, (None, 0))


def misfit(logs, starts, observed):
    return ((films(jax.tree.map(jnp.exp, logs), starts) - observed) ** 2).mean()


def fit(gradient, logs, data, iterations):
    optimiser = optax.adam(optax.cosine_decay_schedule(0.05, iterations), b2=0.9)

    @jax.jit
    def update(logs, state, slope):
        change, state = optimiser.update(slope, state)
        return optax.apply_updates(logs, change), state

    state, losses = optimiser.init(logs), []
    for _ in (bar := trange(iterations, desc="fitting")):
        loss, slope = gradient(logs, *data)
        logs, state = update(logs, state, slope)
        losses.append(float(loss))
        bar.set_postfix(misfit=f"{losses[-1]:.2g}", refresh=False)
    return jax.tree.map(jnp.exp, logs), losses


def draw(path, physics, starts, observed, losses):
    figure = Figure(figsize=(10, 4), layout="constrained")
    paths, curve = figure.subplots(1, 2)
    shown = starts[:5]
    for k, (first, last) in enumerate(zip(films(GUESS, shown), films(physics, shown), strict=True)):
        paths.plot(*first.T, ":", color=f"C{k}")
        paths.plot(*last.T, color=f"C{k}")
        paths.plot(*observed[k].T, ".", color=f"C{k}")
    paths.legend(["first guess", "fitted", "observed"])
    paths.set(title="five of the masses", aspect="equal")
    curve.semilogy(losses)
    curve.set(title="misfit", xlabel="iteration")
    figure.savefig(path, dpi=110)


def main(argv=None):
    parser = argparse.ArgumentParser(description=str(__doc__).splitlines()[0])
    parser.add_argument("--springs", type=int, default=4096, help="the size of the batch")
    parser.add_argument("--iterations", type=int, default=300, help="steps of gradient descent")
    parser.add_argument("--out", type=Path, default=Path("."), help="folder for the picture")
    options = parser.parse_args(argv)
    if min(options.springs, options.iterations) < 1:
        parser.error("--springs and --iterations must be at least 1")
    options.out.mkdir(parents=True, exist_ok=True)

    spread, noise = jax.random.split(jax.random.key(0))
    starts = 0.3 * jax.random.normal(spread, (options.springs, 2, 2))
    starts += jnp.array([[0.0, -1.3], [0.0, 0.0]])
    clean = films(TRUTH, starts)
    data = starts, clean + 0.01 * jax.random.normal(noise, clean.shape)
    logs = jax.tree.map(lambda x: jnp.log(jnp.float32(x)), GUESS)

    plain = jax.jit(jax.value_and_grad(misfit))
    fused = jx.fuse(jax.value_and_grad(misfit))
    before, after = (seconds(gradient, logs, *data) for gradient in (plain, fused))
    print(
        f"A gradient takes {1e3 * before:.1f} ms under jax.jit, and {1e3 * after:.1f} ms ", end=""
    )
    print(f"under jx.fuse: {before / after:.1f} times as fast.")

    physics, losses = fit(fused, logs, data, options.iterations)
    for name, value in TRUTH.items():
        print(
            f"{name:10} true {value:6.3f}  guessed {GUESS[name]:6.3f}  fitted {physics[name]:6.3f}"
        )
    draw(options.out / "springs.png", physics, *data, losses)
    return physics


if __name__ == "__main__":
    main()
