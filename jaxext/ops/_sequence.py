"""A recurrence along a sequence."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PyTree

from jaxext.kernels import BlockSpec, kernel, target_of
from jaxext.ops._blocks import home_of
from jaxext.ops._common import checked, compiled, wide
from jaxext.primitives import cdiv

#: The channels of one program, from the best for its speed to the fewest that still fill vectors.
_CHANNELS = {"cache": (64, 32, 16), "registers": (32, 16, 8, 4)}


def _block(x: Array) -> int:
    """The most channels that still give every processor a program."""
    batch, width, home = math.prod(x.shape[:-2]), x.shape[-1], home_of(x)
    if home == "arrays":
        return width
    fills = lambda n: batch * cdiv(width, n) >= target_of(x).processors
    return min(width, next(filter(fills, _CHANNELS[home]), _CHANNELS[home][-1]))


def _channels(x: Array, *_: object, block: int) -> BlockSpec:
    return BlockSpec((None, x.shape[1], block), lambda batch, j: (batch, 0, j))


def _scan_specs(
    x: Array, delta: Array, a: Array, b: Array, c: Array, *, block: int
) -> list[BlockSpec]:
    channels, shared = (
        _channels(x, block=block),
        BlockSpec((None, *b.shape[1:]), lambda i, j: (i, 0, 0)),
    )
    return [channels, channels, BlockSpec((len(a), block), lambda i, j: (0, j)), shared, shared]


@kernel(
    out_shape=lambda x, *_, block: x,
    grid=lambda x, *_, block: (len(x), cdiv(x.shape[2], block)),
    in_specs=_scan_specs,
    out_specs=_channels,
)
def _scan(
    x: jax.Ref, delta: jax.Ref, a: jax.Ref, b: jax.Ref, c: jax.Ref, y: jax.Ref, *, block: int
) -> None:
    dtype = wide(y.dtype)
    rate = a[...].astype(dtype)

    def step(t: Array | int, state: PyTree) -> PyTree:
        x_t, dt, b_t, c_t = (ref[t].astype(dtype) for ref in (x, delta, b, c))
        state = jnp.exp(dt[None] * rate) * state + b_t[:, None] * (dt * x_t)[None]
        y[t] = (c_t[:, None] * state).sum(0).astype(y.dtype)
        return state

    lax.fori_loop(0, x.shape[0], step, jnp.zeros_like(rate))


@compiled()
def selective_scan(
    x: Float[ArrayLike, "*batch length width"],
    delta: Float[ArrayLike, "*batch length width"],
    A: Float[ArrayLike, "width state"],
    B: Float[ArrayLike, "*batch length state"],
    C: Float[ArrayLike, "*batch length state"],
    D: Float[ArrayLike, " width"] | None = None,
) -> Float[Array, "*batch length width"]:
    """Mamba's recurrence from a zero state, which never goes to memory.

    For each channel, `h = exp(delta[t] * A) * h + delta[t] * x[t] * B[t]` and
    `y[t] = h @ C[t] + D * x[t]`. The result has the dtype of `x`.
    """
    x = checked("selective_scan", "x", x, np.floating, (..., "length", "width"))
    delta = checked("selective_scan", "delta", delta, np.floating, x.shape)
    A = checked("selective_scan", "A", A, np.floating, (x.shape[-1], "state"))
    B = checked("selective_scan", "B", B, np.floating, (*x.shape[:-1], A.shape[1]))
    C = checked("selective_scan", "C", C, np.floating, B.shape)
    flat = lambda z: z.reshape(math.prod(z.shape[:-2]), *z.shape[-2:])
    if x.size and A.size:
        y = _scan(flat(x), flat(delta), A.T, flat(B), flat(C), block=_block(x)).reshape(x.shape)
    else:
        y = jnp.zeros_like(x)
    if D is None:
        return y
    D = checked("selective_scan", "D", D, np.floating, x.shape[-1:])
    return y + jnp.broadcast_to(D.astype(x.dtype), x.shape) * x
