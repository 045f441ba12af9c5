"""Time whole scripts under `python` and under `python -m jaxext`, from start to end.

    pip install ".[libraries]"
    python benchmarks/switch.py [script ...]

Each script is a function here, which runs in a new process and knows nothing of the switch.
"""

import argparse
import os
import runpy
import subprocess
import sys
import time
from pathlib import Path


def example(name: str) -> dict:
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"switch_{name}.py"))


def parallel_chains() -> None:
    os.environ["JAX_NUM_CPU_DEVICES"] = "2"
    example("numpyro")["fit"](300, chains=2)


def eager_operations() -> None:
    import jax
    import jax.numpy as jnp

    for n in range(100, 1100, 100):
        x = jax.random.normal(jax.random.key(n), (n, 300))
        ranks = jnp.searchsorted(jnp.sort(x[0]), x[1])
        print(jax.nn.softmax(x).std(), jnp.linalg.norm(x @ x.T), ranks.sum())


def transformer() -> None:
    import budget_models
    import jax

    loss, args = budget_models.transformer()
    step = jax.jit(jax.grad(loss))
    for _ in range(20):
        jax.block_until_ready(step(*args))


#: Each with the most that its time under the switch may be, for its plain time.
SCRIPTS = {
    "NumPyro": (lambda: example("numpyro")["fit"](300), lambda t: t / 2),
    "Diffrax": (lambda: example("diffrax")["fit"](3000), lambda t: t / 2),
    "gymnax": (lambda: example("gymnax")["train"](3000), lambda t: t / 2),
    "NumPyro, parallel chains": (parallel_chains, lambda t: t / 2),
    "NumPyro, short": (lambda: example("numpyro")["fit"](5), lambda t: 1.25 * t + 1),
    "Diffrax, short": (lambda: example("diffrax")["fit"](1), lambda t: 1.25 * t + 1),
    "gymnax, short": (lambda: example("gymnax")["train"](1), lambda t: 1.25 * t + 1),
    "Eager operations": (eager_operations, lambda t: 1.25 * t + 1),
    "A transformer": (transformer, lambda t: 1.05 * t),
}


def seconds(name: str, *switch: str) -> float:
    start, env = time.perf_counter(), os.environ | {"JAX_PLATFORMS": "cpu"}
    command = [sys.executable, *switch, __file__, "--child", name]
    if (child := subprocess.run(command, capture_output=True, text=True, env=env)).returncode:
        sys.exit(child.stderr)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {list(SCRIPTS)}")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        return SCRIPTS[options.names[0]][0]()
    from timing import Targets, table  # It imports JAX, which a script must do for itself.

    rows, targets = [], Targets()
    for name in options.names or SCRIPTS:
        plain, fused = seconds(name), seconds(name, "-m", "jaxext")
        targets.at_most(name, fused, SCRIPTS[name][1](plain), " s")
        rows.append([name, f"{plain:.1f} → {fused:.1f}", f"{plain / fused:.2f}×"])
        print(*rows[-1], file=sys.stderr)
    table("From start to end", ["Script", "Seconds", "Speed-up"], rows)
    targets.report()


if __name__ == "__main__":
    main()
