"""Primitives for buffers in host memory.

They lower to what `lax.scan` emits for its offloaded outputs, which is the pattern that XLA turns
into transfers. The `lax` operations cannot serve directly: `device_put` of zeros would first build
the whole buffer on the device, and under `vmap` a slice becomes a gather, which the host lacks.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core as jex
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from jaxext._jaxprs.tracing import Aval

HOST, DEVICE = jax.memory.Space.Host, jax.memory.Space.Device


def lax_slice(buffer: Array, index: Array | int, *, dim: int) -> Array:
    return jax.lax.dynamic_index_in_dim(buffer, index, dim, False, allow_negative_indices=False)


def lax_update(buffer: Array, index: Array | int, value: Array, *, dim: int) -> Array:
    return jax.lax.dynamic_update_index_in_dim(
        buffer, value, index, dim, allow_negative_indices=False
    )


def _zeros(*, aval: Aval) -> Array:
    return ad.zeros_like_aval(aval.update(memory_space=DEVICE))


zeros_p = jex.Primitive("host_zeros")
zeros_p.def_abstract_eval(lambda *, aval: aval)
mlir.register_lowering(zeros_p, mlir.lower_fun(_zeros, multiple_results=False))


def _slice_type(buffer: Aval, index: Aval, *, dim: int) -> Aval:
    return jex.mapped_aval(buffer.shape[dim], dim, buffer).update(memory_space=HOST)


def _slice_jvp(
    primals: Sequence[Array], tangents: Sequence[Array], *, dim: int
) -> tuple[Array, Array]:
    buffer, index = primals
    return slice_p.bind(buffer, index, dim=dim), slice_p.bind(tangents[0], index, dim=dim)


def _slice_batch(
    axis: object, args: Sequence[object], dims: Sequence[int], *, dim: int
) -> tuple[Array, int | None]:
    # The index counts steps, so it is never batched.
    if dims[0] is None:
        return slice_p.bind(*args, dim=dim), None
    dim += dims[0] <= dim
    return slice_p.bind(*args, dim=dim), dims[0] - (dims[0] > dim)


slice_p = jex.Primitive("host_slice")
slice_p.def_abstract_eval(_slice_type)
ad.primitive_jvps[slice_p] = _slice_jvp
batching.fancy_primitive_batchers[slice_p] = _slice_batch
mlir.register_lowering(slice_p, mlir.lower_fun(lax_slice, multiple_results=False))


def _update_jvp(
    primals: Sequence[Array], tangents: Sequence[Array], *, dim: int
) -> tuple[Array, Array]:
    buffer, value = (ad.instantiate_zeros(tangent) for tangent in tangents[::2])
    return update_p.bind(*primals, dim=dim), update_p.bind(buffer, primals[1], value, dim=dim)


def _update_batch(
    axis: Any, args: Sequence[object], dims: Sequence[int], *, dim: int
) -> tuple[Array, int | None]:
    if dims[0] is None and dims[2] is None:
        return update_p.bind(*args, dim=dim), None
    buffer, value = (
        batching.bdim_at_front(arg, own, axis.size, axis.explicit_mesh_axis)
        for arg, own in zip(args[::2], dims[::2], strict=True)
    )
    return update_p.bind(buffer, args[1], value, dim=dim + 1), 0


update_p = jex.Primitive("host_update")
update_p.def_abstract_eval(lambda buffer, index, value, *, dim: buffer)
ad.primitive_jvps[update_p] = _update_jvp
batching.fancy_primitive_batchers[update_p] = _update_batch
mlir.register_lowering(update_p, mlir.lower_fun(lax_update, multiple_results=False))
