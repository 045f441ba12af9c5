"""A recurrence along a sequence."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Ref, lax
from jaxtyping import Array, ArrayLike, Float, PyTree

from jaxext.kernels import target_of
from jaxext.ops import _names
from jaxext.ops._attention import attention  # noqa: F401  Pickles of 0.1.0 look for it here.
from jaxext.ops._blocks import NARROWEST, home_of
from jaxext.ops._common import checked, compiled, wide
from jaxext.ops._dispatch import with_names
from jaxext.ops._grid import Grid, on_grid
from jaxext.ops._pieces import pieces_of
from jaxext.primitives import cdiv

#: The channels of one program, from the best for its speed to the fewest that still fill vectors.
_CHANNELS = {"cache": (64, 32, 16), "registers": (32, 16, 8, 4)}


def _block(x: Array, width: int) -> int:
    """The most channels that still give every processor a program. A piece has `width` of them."""
    batch, home = math.prod(x.shape[:-2]) * (x.shape[-1] // width), home_of(x)
    if home == "arrays":
        return width
    enough = (n for n in _CHANNELS[home] if batch * cdiv(width, n) >= target_of(x).processors)
    return min(width, next(enough, _CHANNELS[home][-1]))


_SEQUENCE = "batch : channels block"


@on_grid(_SEQUENCE, _SEQUENCE, ": channels block", "batch", "batch", out=_SEQUENCE, like_input=0)
def _scan(x: Ref, delta: Ref, a: Ref, b: Ref, c: Ref, y: Ref, **_: object) -> None:
    dtype = wide(y.dtype)
    rate = a[...].astype(dtype)

    def step(t: Array | int, state: PyTree) -> PyTree:
        x_t, dt, b_t, c_t = (ref[t].astype(dtype) for ref in (x, delta, b, c))
        state = jnp.exp(dt[None] * rate) * state + b_t[:, None] * (dt * x_t)[None]
        y[t] = (c_t[:, None] * state).sum(0).astype(y.dtype)
        return state

    lax.fori_loop(0, x.shape[0], step, jnp.zeros_like(rate))


@with_names(_names.selective_scan)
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
    if x.size and A.size:
        batch, last = pieces_of([x, delta, B, C], 0, x.ndim - 2).in_place(), x.ndim - 1
        channels = pieces_of([x, delta], last, x.ndim, least=NARROWEST)
        grid = Grid.of(batch=batch.split_shape, channels=channels.outer)
        grid = grid.in_blocks(channels.length, _block(x, channels.length))
        inputs = (batch.split(channels.split(z, last)) for z in (x, delta))
        arrays = *inputs, channels.split(A.T, 1), batch.split(B), batch.split(C)
        y = channels.join(batch.join(_scan(*arrays, grid=grid)), last)
    else:
        y = jnp.zeros_like(x)
    if D is None:
        return y
    D = checked("selective_scan", "D", D, np.floating, x.shape[-1:])
    return y + lax.broadcast_to_rank(D.astype(x.dtype), x.ndim) * x
