"""A first kernel: message passing on a graph. Only the forward pass is written.

    python examples/first_kernel.py

Plain JAX builds an array with one message for each edge, and more of them for the gradient. The
kernel takes a block of edges at a time, so the messages never leave the cache.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from measure import temporary_bytes

import jaxext as jx

BLOCK = 128


@jx.kernel(
    out_shape=lambda x, w, src, dst: x,
    grid=lambda x, w, src, dst: jx.cdiv(len(src), BLOCK),  # One program for each block of edges.
)
def propagate(x, w, src, dst, out):
    """`out[dst] += w * x[src]`. The arguments are refs, and `out` starts as zeros."""
    edge = jx.program_id(0) * BLOCK + jnp.arange(BLOCK)
    live = edge < src.shape[0]  # The last block may hang over the end.
    rows = jx.load(x, jx.load(src, edge, mask=live), mask=live[:, None])
    messages = rows * jx.load(w, edge, mask=live)[:, None]
    # Programs run at once, and edges share nodes, so the sum must be atomic.
    jx.atomic_add(out, jx.load(dst, edge, mask=live), messages, mask=live[:, None])


def plain(x, w, src, dst):
    return jnp.zeros_like(x).at[dst].add(w[:, None] * x[src])


def main(argv=None):
    parser = argparse.ArgumentParser(description=str(__doc__).splitlines()[0])
    parser.add_argument("--nodes", type=int, default=10_000)
    parser.add_argument("--edges", type=int, default=200_000)
    options = parser.parse_args(argv)

    rng = np.random.default_rng(0)
    x = rng.standard_normal((options.nodes, 64), np.float32)
    w = rng.standard_normal(options.edges, np.float32)
    src, dst = rng.integers(options.nodes, size=(2, options.edges), dtype=np.int32)

    results = []
    for function in (propagate, plain):
        loss = lambda *args, f=function: (f(*args) ** 2).sum() / 2
        compiled = jax.jit(jax.grad(loss, (0, 1))).lower(x, w, src, dst).compile()
        results.append(compiled(x, w, src, dst))
        memory = temporary_bytes(compiled)
        print(f"{function.__name__:10} {memory / 2**20:7.2f} MiB of temporaries for the gradient")

    for ours, theirs in zip(*results, strict=False):
        np.testing.assert_allclose(ours, theirs, atol=1e-5 * np.abs(theirs).max())
    print("The gradients for x and w agree.")

    # The slow reference back end raises on an index out of range, and says where.
    with jx.use_backend("debug"):
        try:
            propagate(x, w[:2], src[:2], np.array([0, options.nodes], np.int32))
        except IndexError as error:
            print(f"With a bad edge, the debug back end says:\n{error}")


if __name__ == "__main__":
    main()
