import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxext as jx

X = np.array([1, 2, 3], np.float32)


@pytest.fixture
def lines(capsys):
    def read():
        jax.effects_barrier()
        return capsys.readouterr().out.splitlines()

    return read


@pytest.mark.parametrize(
    "fmt, args, line",
    [
        ("{{a}} {}", [3], "{a} 3"),
        ("x", [X, True], "x [1. 2. 3.] True"),
        ("{{}}", [], "{}"),
        ("{1} {0} {1}", [1, 2], "2 1 2"),
        ("{:.1f} {:03d}", [X, 7], "[1.0 2.0 3.0] 007"),
        ("{!r} {!s}", [X, 2], "[1. 2. 3.] 2"),
        ("{:.2f}", [np.array(1.5, jnp.bfloat16)], "1.50"),
    ],
)
def test_formats(lines, fmt, args, line):
    jx.debug_print(fmt, *args)
    jax.jit(lambda *args: jx.debug_print(fmt, *args))(*args)
    assert lines() == [line, line]


def noisy(x):
    jx.debug_print("{}", x)
    return jnp.sin(x)


def summed(xs):
    return jax.lax.map(noisy, xs).sum()


ONCE = {
    "grad": jax.grad(noisy),
    "jit of grad": jax.jit(jax.grad(noisy)),
    "grad of jit": jax.grad(jax.jit(noisy)),
    "grad of grad": jax.grad(jax.grad(noisy)),
    "jvp": lambda x: jax.jvp(noisy, (x,), (x,)),
    "linearize": lambda x: [jax.linearize(noisy, x)[1](x)],
    "unused": jax.jit(lambda x: (noisy(x), x)[1]),
    "cond": jax.grad(lambda x: jax.lax.cond(x > 0, noisy, lambda x: noisy(-x), x)),
}
EACH = {
    "vmap": jax.vmap(noisy),
    "vmap of grad": jax.jit(jax.vmap(jax.grad(noisy))),
    "grad of vmap": jax.grad(lambda x: jax.vmap(noisy)(x).sum()),
    "grad of checkpoint of vmap": jax.grad(jax.checkpoint(lambda x: jax.vmap(noisy)(x).sum())),
    "vmap of vmap": lambda x: jax.vmap(jax.vmap(noisy), 1)(x[None]),
    "grad of scan": jax.grad(summed),
    "grad of checkpoint of scan": jax.grad(jax.checkpoint(summed)),
}


@pytest.mark.parametrize("function", ONCE.values(), ids=ONCE)
def test_prints_once(lines, function):
    function(2.0)
    assert lines() == ["2.0"]


@pytest.mark.parametrize("function", EACH.values(), ids=EACH)
def test_prints_once_for_each_element(lines, function):
    function(X)
    assert sorted(lines()) == ["1.0", "2.0", "3.0"]


@pytest.mark.parametrize("size", [0, 3])
def test_a_constant_message_prints_for_each_element(lines, size):
    jax.vmap(lambda x: jx.debug_print("here"))(X[:size])
    assert lines() == ["here"] * size
