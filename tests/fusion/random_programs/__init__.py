"""Random programs, with and without `fuse`: their values, `jvp` and `grad`, each on many inputs.

`python -m tests.fusion.random_programs 2000` runs that many.
"""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxext as jx
from tests.fusion.random_programs.writer import numbered

QUICK = {"xla_backend_optimization_level": 0}
SHAPES = (), (4, 4), (4,), (6, 4), (), ()


@jax.custom_jvp
def softsign(x):
    return x / (1 + jnp.abs(x))


# These derivatives are wrong on purpose, so that it shows if a rule is passed over.
softsign.defjvp(lambda xs, dots: (softsign(*xs), 0.75 * dots[0]))


@jax.custom_vjp
def clipped(x):
    return jnp.tanh(x)


clipped.defvjp(lambda x: (jnp.tanh(x), x), lambda x, ct: (ct * jnp.cos(x),))


def wide(state):
    return tuple(x.astype(float) if jnp.issubdtype(x.dtype, jnp.floating) else x for x in state)


def same(state, *results):
    return tuple(
        y if y.dtype == x.dtype else y.astype(x.dtype) for x, y in zip(state, results, strict=True)
    )


def real_while(count, test, step, state):
    going = lambda c: (c[0] < count) & test(c[1])
    return lax.while_loop(going, lambda c: (c[0] + 1, step(*c)), (jnp.int32(0), state))[1]


def bounded_while(count, test, step, state):
    """The same loop, in a form that JAX can differentiate in reverse."""
    turn = lambda c, i: (lax.cond((i < count) & test(c), step, lambda _, c: c, i, c), None)
    return lax.scan(turn, state, jnp.arange(6, dtype="int32"))[0]


def define(source, is_fused):
    namespace = dict(globals(), spd=lambda m: jnp.sin(m) @ jnp.sin(m).T + 3 * jnp.eye(4))
    if is_fused:
        counted = lambda step: lambda i, state: step(jnp.int32(i), state)
        fori_loop = lambda count, step, state: lax.fori_loop(
            np.int32(0), count, counted(step), state
        )
        namespace |= {"while_loop": real_while, "fori_loop": fori_loop}
    else:
        fori_loop = lambda count, step, state: bounded_while(count, lambda _: True, step, state)
        namespace |= {"while_loop": bounded_while, "fori_loop": fori_loop}
    exec(source, namespace)
    return namespace


def derivatives(source, is_fused):
    program = define(source, is_fused)
    at = lambda place, f: jx.fuse(f) if is_fused and program["place"] == place else f
    example = at("example", program["example"])

    def batch(*args):
        if not program["batch"]:
            return example(*args)
        y, i = jax.vmap(example, program["axes"])(*args)
        return program["ending"](y), i

    run = at("batch", batch)
    if program["place"] == "checkpoint":
        run = jax.checkpoint(at("checkpoint", batch))

    def everything(floats, dots, others):
        f = lambda *floats: run(*floats, *others)
        loss = lambda *floats: jnp.sin(f(*floats)[0]).sum()
        forward = None if "clipped" in source else jax.jvp(f, floats, dots, has_aux=True)[1]
        return f(*floats), forward, jax.grad(loss, (0, 1, 2, 3))(*floats)

    return program, at("derivatives", everything)


def draw(rng, program):
    shapes = [
        shape
        if axis is None or not program["batch"]
        else (*shape[:axis], program["batch"], *shape[axis:])
        for shape, axis in zip(SHAPES, program["axes"], strict=True)
    ]
    floats = lambda: tuple(jnp.asarray(rng.uniform(-1, 1, shape)) for shape in shapes[:4])
    keys = jax.random.wrap_key_data(rng.integers(0, 2**32, (*shapes[5], 2), np.uint32))
    return floats(), floats(), (jnp.asarray(rng.integers(-8, 9, shapes[4], np.int32)), keys)


@mock.patch("jaxext._compiler.costs.rates.LOOP_MARGIN", 0)  # Most are too small to gain.
def attempt(number):
    source, rng = numbered(number), np.random.default_rng(number)
    with jax.enable_x64():
        (program, fused), (_, plain) = (derivatives(source, x) for x in (True, False))
        found, expected = (jax.jit(f, compiler_options=QUICK) for f in (fused, plain))
        for _ in range(8):
            args = draw(rng, program)
            compare = lambda a, b: np.testing.assert_allclose(a, b, 1e-7, 1e-7, strict=True)
            jax.tree.map(compare, found(*args), expected(*args))
        text = found.lower(*args).as_text()
    return [
        "compiled" if "jaxext_kernel" in text else "left to XLA",
        "loops left" if "stablehlo.while" in text else "no loop left",
    ]
