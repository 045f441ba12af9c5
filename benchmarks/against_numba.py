"""Time three of the library programs against Numba, and a call of a tiny fused function.

python benchmarks/against_numba.py
"""

import jax
import jax.numpy as jnp
import library_programs
import numba
import numpy as np
from timing import Targets, table

import jaxext as jx
from jaxext.fusion._compare import quickest


@numba.njit
def orbits(mass, x, v):
    x, v, total = x.copy(), v.copy(), 0.0
    for _ in range(5000):
        for i, k in np.ndindex(x.shape):
            x[i, k] += 0.005 * v[i, k]
        for i, j in np.ndindex(len(x), len(x)):
            a, b, c = x[j, 0] - x[i, 0], x[j, 1] - x[i, 1], x[j, 2] - x[i, 2]
            square = a * a + b * b + c * c + (i == j)
            pull = 0.01 * mass[j] / (square * np.sqrt(square))
            v[i, 0] += a * pull
            v[i, 1] += b * pull
            v[i, 2] += c * pull
        for i, k in np.ndindex(x.shape):
            x[i, k] += 0.005 * v[i, k]
        total += x[1, 0] ** 2
    return total / 5000


@numba.njit
def semiseparable(diag, left, right, move):
    pivots, ws = np.empty_like(diag), np.empty_like(left)
    total, moved = np.zeros((3, 3)), np.zeros((3, 3))
    for t in range(len(diag)):
        p, a, rest = left[t], move[t], diag[t]
        for i in range(3):
            for j in range(3):
                rest -= p[i] * total[i, j] * p[j]
                moved[i, j] = total[i, 0] * a[j, 0] + total[i, 1] * a[j, 1] + total[i, 2] * a[j, 2]
        pivots[t] = np.sqrt(rest)
        for j in range(3):
            seen = p[0] * moved[0, j] + p[1] * moved[1, j] + p[2] * moved[2, j]
            ws[t, j] = (right[t, j] - seen) / pivots[t]
        for i in range(3):
            for j in range(3):
                product = a[i, 0] * moved[0, j] + a[i, 1] * moved[1, j] + a[i, 2] * moved[2, j]
                total[i, j] = product + ws[t, i] * ws[t, j]
    return pivots, ws


@numba.njit
def allele_counts(calls):
    counts = np.zeros((*calls.shape[:2], 4), np.uint8)
    for i, j, k in np.ndindex(calls.shape):
        counts[i, j, calls[i, j, k]] += 1
    return counts


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    rows, targets = [], Targets()
    x, add = jnp.ones(8), lambda x: x + 1
    calls = [lambda f=f: [f(x) for _ in range(100)] for f in (jax.jit(add), jx.fuse(add))]
    plain, fused = np.array(quickest(calls, [], rounds=15)) * 1e4
    ratio = targets.at_most("a call", fused / plain, 1.1)
    print(f"`x + 1` from Python: {plain:.2f} µs under `jit`, {fused:.2f} µs fused, {ratio}")
    for peer in allele_counts, semiseparable, orbits:  # The last two turn on float64.
        fn, args = library_programs.PROGRAMS[peer.__name__]()
        arrays, fused = list(map(np.array, args)), jx.fuse(fn)
        for x, y in zip(*map(jax.tree.leaves, (fused(*args), peer(*arrays))), strict=True):
            np.testing.assert_allclose(x, y, 1e-6, 1e-9)
        calls = [lambda f=f, args=args: f(*args) for f in (jax.jit(fn), fused)]
        times = quickest([*calls, lambda peer=peer, arrays=arrays: peer(*arrays)], [], rounds=15)
        ratio = targets.at_most(peer.__name__, times[1] / times[2], 1.25)
        rows.append([f"`{peer.__name__}`", *(f"{1e3 * x:.3g}" for x in times), ratio])
    table(f"jax {jax.__version__}, ms", ["Program", "`jit`", "Fused", "Numba", "Over Numba"], rows)
    targets.report()


if __name__ == "__main__":
    main()
