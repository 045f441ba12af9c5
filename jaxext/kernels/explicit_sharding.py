"""Split a kernel as its arguments' types say, with `shard_map` and before any derivative."""

import functools

import jax
from jax.sharding import NamedSharding
from jaxtyping import Array

from jaxext import _compat
from jaxext._compiler.analysis.shards import written
from jaxext._compiler.ir.nodes import Buffer, KernelIR
from jaxext.kernels.call import Arrays, call
from jaxext.kernels.partition import Partition, can_split


def call_sharded(kernel: KernelIR, arrays: Arrays) -> dict[Buffer, Array]:
    """`call`, for arrays that may be sharded over explicit mesh axes."""
    shardings = {buffer: jax.typeof(arrays[buffer]).sharding for buffer in kernel.inputs}
    specs = [(buffer, x.spec) for buffer, x in shardings.items() if any(x.spec)]
    whole = lambda: call(kernel, {b: _compat.replicate(x) for b, x in arrays.items()})
    if not specs or not can_split(kernel):
        return whole()
    mesh = shardings[specs[0][0]].mesh
    # JAX cannot differentiate a maximum over devices.
    partition = Partition.following(kernel, mesh, specs, merges=("add",))
    if _compat.in_sharded_vmap():  # Its rule has a `shard_map`, and JAX mis-sizes nested residuals.
        partition = Partition(kernel, mesh, {})
    partition.warn_of_gathers(specs)
    if not partition.axes or len(written(kernel)) < len(kernel.outputs):
        return whole()
    mapped = jax.shard_map(
        functools.partial(partition.run, call),
        mesh=mesh,
        axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
        in_specs=tuple(map(partition.spec, kernel.inputs)),
        out_specs=list(map(partition.spec, kernel.outputs)),
    )

    def place(buffer: Buffer, x: Array) -> Array:
        spec = partition.spec(buffer)
        is_moved = any(spec) or any(shardings[buffer].spec)
        return jax.sharding.reshard(x, NamedSharding(mesh, spec)) if is_moved else x

    @jax.jit  # With no mesh set, only a `jit` can find the devices, from its arguments.
    def run(*args: Array) -> list[Array]:
        return mapped(*map(place, kernel.inputs, args))

    return dict(zip(kernel.outputs, run(*map(arrays.get, kernel.inputs)), strict=True))
