"""A new primitive: a tridiagonal solve that is differentiated without unrolling the solver.

Run it with `python examples/new_primitive.py`.
"""

import jax
import jax.numpy as jnp

from jaxext import extend
from jaxext.testing import check_rules


def thomas(diagonal, b):
    """Solve `A x = b`, where `A` has this diagonal and -1 on either side of it."""

    def eliminate(above, row):
        pivot = row[0] - above[0]
        reduced = 1 / pivot, (row[1] + above[1]) / pivot
        return reduced, reduced

    zero = jnp.zeros((), b.dtype)
    _, rows = jax.lax.scan(eliminate, (zero, zero), (diagonal, b))
    substitute = lambda below, row: (row[1] + row[0] * below,) * 2
    return jax.lax.scan(substitute, zero, rows, reverse=True)[1]


# The types, the lowering and batching all follow from the implementation.
solve_p = extend.Primitive("solve", thomas)

# Differentiate A x = b to get A dx = db - dA x: one more solve.
solve_p.defjvp2(
    lambda d_diagonal, x, diagonal, b: solve_p.bind(diagonal, -d_diagonal * x),
    lambda db, x, diagonal, b: solve_p.bind(diagonal, db),
)

# The solve is linear in b, and A is symmetric, so it is its own transpose.
solve_p.def_transpose(lambda ct, diagonal, b: (None, solve_p.bind(diagonal, ct)))


def dense(diagonal, b):
    n = len(b)
    return jnp.linalg.solve(jnp.diag(diagonal) - jnp.eye(n, k=1) - jnp.eye(n, k=-1), b)


def main():
    diagonal, b = jnp.linspace(2.5, 4.0, 5), jnp.ones(5)
    gradient = jax.grad(lambda diagonal: solve_p.bind(diagonal, b).sum())
    print(jax.make_jaxpr(gradient)(diagonal))
    print("gradient", gradient(diagonal))
    check_rules(solve_p, (diagonal, b), reference=dense)
    print("every rule holds")


if __name__ == "__main__":
    main()
