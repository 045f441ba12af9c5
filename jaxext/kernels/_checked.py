"""Call a kernel in parallel if a check of its indices allows that, and else in order."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxext import _compat
from jaxext._compiler.analysis import ragged
from jaxext._compiler.ir.nodes import Buffer, KernelIR
from jaxext._compiler.ordering.footprint import TOP, Footprint
from jaxext.kernels._call import Arrays
from jaxext.kernels._explicit_sharding import call_sharded
from jaxext.kernels._order import Order


@jax.custom_batching.custom_vmap
def _anywhere_in_batch(flag: Bool[Array, ""]) -> Bool[Array, ""]:
    """Under `vmap`, a `cond` with a flag for each element would run both of its branches."""
    return flag


@_anywhere_in_batch.def_vmap
def _(size: int, batched: object, flags: Bool[Array, " batch"]) -> tuple[Bool[Array, ""], bool]:
    return _anywhere_in_batch(flags.any()), False


def _programs_meet(evidence: Footprint | Buffer, arrays: Arrays) -> Bool[Array, ""]:
    if isinstance(evidence, Buffer):
        offsets = _compat.replicate(jax.lax.stop_gradient(arrays[evidence]))
        is_beyond = (offsets[0] < 0) | (offsets[-1] > ragged.highest(offsets.dtype))
        return _anywhere_in_batch(is_beyond | jnp.any(offsets[1:] < offsets[:-1]))
    kernel = evidence.kernel
    tables = call_sharded(kernel, {b: jax.lax.stop_gradient(arrays[b]) for b in kernel.inputs})
    found = []
    for _, highest, lowest, written in evidence.visitors:
        several = tables[highest] > TOP - tables[lowest]
        found.append(jnp.any(several & tables[written] if written else several))
    return _anywhere_in_batch(functools.reduce(jnp.logical_or, found))


def call_in_order(order: Order, arrays: Arrays) -> dict[Buffer, Array]:
    """The results of a kernel, as if its programs ran one at a time."""
    if order.check is None:
        return call_sharded(order.kernel, arrays)
    outputs, (evidence, fallback) = order.kernel.outputs, order.check

    def run(kernel: KernelIR, *args: Array) -> list[Array]:
        results = call_sharded(kernel, dict(zip(arrays, args, strict=True)))
        return [results[buffer] for buffer in outputs]

    def run_like_parallel(*args: Array) -> list[Array]:
        like = jax.eval_shape(functools.partial(run, order.kernel), *args)
        return list(map(_compat.shard_like, run(fallback, *args), like))

    results = jax.lax.cond(
        _programs_meet(evidence, arrays),
        run_like_parallel,
        functools.partial(run, order.kernel),
        *arrays.values(),
    )
    return dict(zip(outputs, results, strict=True))
