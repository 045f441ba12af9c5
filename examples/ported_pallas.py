"""A Pallas kernel for blockwise attention, unchanged, with gradients and native CPU code.

    python examples/ported_pallas.py

The only edit is `jx.pallas_call` for `pl.pallas_call`.
"""

import argparse
import functools
import timeit

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import jaxext as jx

BLOCK = 64


def attention_body(q, k, v, out, top, total, mixed):
    """One block of queries meets one block of keys. The scratch holds a running softmax."""

    @pl.when(pl.program_id(1) == 0)
    def _():
        top[...] = jnp.full_like(top, -1e30)
        total[...] = jnp.zeros_like(total)
        mixed[...] = jnp.zeros_like(mixed)

    scores = q[...] @ k[...].T * q.shape[1] ** -0.5
    new_top = jnp.maximum(top[...], scores.max(1, keepdims=True))
    weights, decay = jnp.exp(scores - new_top), jnp.exp(top[...] - new_top)
    top[...] = new_top
    total[...] = decay * total[...] + weights.sum(1, keepdims=True)
    mixed[...] = decay * mixed[...] + weights @ v[...]

    @pl.when(pl.program_id(1) == pl.num_programs(1) - 1)
    def _():
        out[...] = mixed[...] / total[...]


def attention(pallas_call, q, k, v):
    width = q.shape[1]
    queries = pl.BlockSpec((BLOCK, width), lambda i, j: (i, 0))
    keys = pl.BlockSpec((BLOCK, width), lambda i, j: (j, 0))
    return pallas_call(
        attention_body,
        jax.ShapeDtypeStruct(q.shape, q.dtype),
        grid=(len(q) // BLOCK, len(k) // BLOCK),
        in_specs=[queries, keys, keys],
        out_specs=queries,
        scratch_shapes=[pltpu.VMEM((BLOCK, n), jnp.float32) for n in (1, 1, width)],
        interpret=True,
    )(q, k, v)


def plain(q, k, v):
    return jax.nn.softmax(q @ k.T * q.shape[1] ** -0.5) @ v


def main(argv=None):
    parser = argparse.ArgumentParser(description=str(__doc__).splitlines()[0])
    parser.add_argument("--blocks", type=int, default=32, help=f"the length, in blocks of {BLOCK}")
    shape = (3, parser.parse_args(argv).blocks * BLOCK, 64)
    args = list(jax.random.normal(jax.random.key(0), shape))

    theirs = jax.jit(functools.partial(attention, pl.pallas_call))
    ours = jax.jit(functools.partial(attention, jx.pallas_call))
    with jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(ours(*args), theirs(*args), atol=1e-5)
        print("The values agree with Pallas's interpreter.")
        for name, f in (("pl.pallas_call", theirs), ("jx.pallas_call", ours)):
            seconds = min(timeit.repeat(lambda f=f: f(*args).block_until_ready(), number=1))
            print(f"{name}: {1000 * seconds:.2f} ms")

        gradients = lambda f: jax.jit(jax.grad(lambda *x: (f(*x) ** 2).sum(), (0, 1, 2)))(*args)
        np.testing.assert_allclose(gradients(ours), gradients(plain), atol=1e-4)
        print("The gradients agree with plain JAX's.")


if __name__ == "__main__":
    main()
