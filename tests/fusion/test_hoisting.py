"""Products of a matrix and a vector that leave their loop."""

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxext as jx
from jaxext import _compat
from jaxext._jaxprs.tracing import call, trace
from jaxext.fusion._hoisting import hoisted
from tests.fusion.helpers import assert_same, normal, total

ROWS, SIDE, STEPS = 48, 56, 20
CELLS = {
    "columns": lambda w, u, h, x: jnp.tanh(w @ h + u @ x),
    "rows": lambda w, u, h, x: jnp.tanh(h @ w + x @ u.T),
    "twice": lambda w, u, h, x: jnp.sin(h @ w) + w @ jnp.tanh(w @ h + u @ x),
    "three axes": lambda w, u, h, x: jnp.tanh(
        jnp.einsum("abj,j->ba", w.reshape(6, 8, ROWS), h).ravel() + u @ x
    ),
    "not only in products": lambda w, u, h, x: jnp.tanh(w @ h + u @ x) * w[0],
}


def thin_products(jaxpr):
    """The products with a whole matrix that are left in loops."""
    bodies = [x.params["jaxpr"] for x in _compat.equations(jaxpr) if x.primitive.name == "scan"]
    inside = [x for body in bodies for x in _compat.equations(body)]
    return sum(x.primitive.name == "dot_general" for x in inside)


def recurrence(cell, reverse=False):
    def f(w, u, xs):
        step = lambda h, x: (cell(w / 9, u / 9, h, x),) * 2
        return lax.scan(step, xs[0, :ROWS], xs, reverse=reverse)

    return f


@pytest.mark.parametrize("cell", CELLS.values(), ids=CELLS)
@pytest.mark.parametrize("batch, reverse", [((), False), ((), True), ((3,), False)])
def test_the_gradient_of_a_recurrent_layer(cell, batch, reverse):
    f = recurrence(cell, reverse)
    f = jax.vmap(f, (None, None, 0)) if batch else f
    args = normal(ROWS, ROWS), normal(ROWS, SIDE), normal(*batch, STEPS, SIDE)
    grad = lambda f: jax.jit(jax.value_and_grad(total(f), (0, 1, 2)))
    assert_same(grad(jx.fuse(f))(*args), grad(f)(*args), 1e-3)


@pytest.mark.no_region
def test_only_the_recurrence_stays():
    w, u = normal(ROWS, ROWS) / 9, normal(ROWS, SIDE) / 9

    def loss(w, u, xs):
        step = lambda h, x: (CELLS["columns"](w, u, h, x), None)
        return lax.scan(step, jnp.ones(ROWS), xs)[0].sum()

    args = w, u, normal(STEPS, SIDE)
    jaxpr = trace(jax.grad(loss, (0, 1)), args)
    assert (thin_products(jaxpr), thin_products(hoisted(jaxpr))) == (5, 2)
    assert_same(call(hoisted(jaxpr), *args), call(jaxpr, *args))


UPDATES = {
    "it is read": lambda m, x: (m + jnp.einsum("i,j", x, x), m[0, 0]),
    "it decays": lambda m, x: (0.9 * m + jnp.einsum("i,j", x, x), None),
    "it is transposed": lambda m, x: (m.T + jnp.einsum("i,j", x, x * x), None),
    "it is replaced": lambda m, x: (jnp.einsum("i,j", x, x), None),
    "it is added twice": lambda m, x: (m + jnp.einsum("i,j", x, x) + m, None),
    "the term is read": lambda m, x: (m + (y := jnp.einsum("i,j", x, x)), y[1]),
}


@pytest.mark.no_region
@pytest.mark.parametrize("step", UPDATES.values(), ids=UPDATES)
def test_a_carry_that_is_more_than_a_sum_stays(step):
    f = lambda m, xs: jax.tree.leaves(lax.scan(step, m, xs))
    assert hoisted(trace(f, [normal(ROWS, ROWS), normal(STEPS, ROWS)])) is None


def test_a_library_cell_in_a_training_loop():
    cell, xs = eqx.nn.GRUCell(SIDE, ROWS, key=jax.random.key(0)), normal(STEPS, SIDE)
    loss = lambda cell: lax.scan(lambda h, x: (cell(x, h), None), jnp.ones(ROWS), xs)[0].var()

    def train(cell):
        descend = lambda _, cell: jax.tree.map(jnp.subtract, cell, jax.grad(loss)(cell))
        return lax.fori_loop(0, 3, descend, cell)

    assert_same(jx.fuse(train)(cell), jax.jit(train)(cell))
