"""Buffers that a loop reads and writes one slice at a time, on the device or the host."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core as jex
from jax.interpreters import ad
from jaxtyping import Array

from jaxext._compat import vary, varying_axes
from jaxext._jaxprs.tracing import Aval, is_on_host
from jaxext.loops._storage import host
from jaxext.loops._storage.host import DEVICE, HOST


def on_host(aval: Aval, offload: bool) -> Aval:
    """`aval` in host memory if `offload`. Scalars and PRNG keys are not worth a transfer."""
    small = aval.ndim == 0 or jnp.issubdtype(aval.dtype, jax.dtypes.extended)
    return aval.update(memory_space=HOST) if offload and not small else aval


def move(value: Array, like: Aval) -> Array:
    """`value` in the memory that `like` is in."""
    if is_on_host(jax.typeof(value)) == is_on_host(like):
        return value
    return jax.device_put(value, HOST if is_on_host(like) else DEVICE)


def _zeros(aval: Aval) -> Array:
    if is_on_host(aval):
        return host.zeros_p.bind(aval=aval)
    if not jnp.issubdtype(aval.dtype, jax.dtypes.extended):
        return ad.zeros_like_aval(aval)
    # For PRNG keys `zeros_like_aval` gives a tangent, not a key.
    sharding = None if aval.sharding.mesh.empty else aval.sharding
    keys = jax.lax.broadcast(jnp.zeros((), aval.dtype), aval.shape, out_sharding=sharding)
    return vary(keys, varying_axes(aval))


def allocate(count: int, avals: Sequence[Aval], dims: Sequence[int] | None = None) -> list[Array]:
    """For each of `avals`, zeros with room for `count` values along its dimension in `dims`."""
    buffers = []
    for aval, dim in zip(avals, dims or [0] * len(avals), strict=True):
        whole = jex.unmapped_aval(count, dim, aval).update(memory_space=aval.memory_space)
        buffers.append(_zeros(whole))
    return buffers


def read(
    buffers: Sequence[Any], index: Array | int, dims: Sequence[int] | None = None
) -> list[Array]:
    """Slice `index` of each buffer, in the buffer's own memory."""
    slices = []
    for buffer, dim in zip(buffers, dims or [0] * len(buffers), strict=True):
        take = host.slice_p.bind if is_on_host(jax.typeof(buffer)) else host.lax_slice
        slices.append(take(buffer, index, dim=dim))
    return slices


def write(
    buffers: Sequence[Array],
    index: Array | int,
    values: Sequence[Any],
    dims: Sequence[int] | None = None,
) -> list[Array]:
    """The buffers with `values` at `index`, each moved to its buffer's memory."""
    updated = []
    for buffer, value, dim in zip(buffers, values, dims or [0] * len(buffers), strict=True):
        update = host.update_p.bind if is_on_host(jax.typeof(buffer)) else host.lax_update
        updated.append(update(buffer, index, move(value, jax.typeof(buffer)), dim=dim))
    return updated
