"""Split a kernel as its arguments' types say, with `shard_map` and before any derivative."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxext import _compat
from jaxext._compiler.analysis.shards import written
from jaxext._compiler.ir.nodes import Buffer, KernelIR
from jaxext.kernels._call import Arrays, call
from jaxext.kernels._partition import Partition, can_split, on_lists


def _onto_mesh(x: Array) -> Array:
    """`x`, with the current mesh in its type. JAX cannot `vmap` the gradient of a `reshard` of an
    array that has no mesh, so this uses a `where`, which takes the mesh of its condition."""
    if not jax.typeof(x).sharding.mesh.empty:
        return x
    return jnp.where(jax.sharding.reshard(True, jax.P()), x, jnp.zeros_like(x))


def _call_automatically(partition: Partition, arrays: Arrays) -> dict[Buffer, Array]:
    """Leave the split to automatic sharding, which makes it after every transformation."""
    kernel, mesh = partition.kernel, partition.mesh.abstract_mesh
    whole = on_lists(call, kernel)

    @jax.jit  # With no mesh set, only a `jit` can find the devices, from its arguments.
    def run(*args: Array) -> list[Array]:
        specs = list(map(partition.spec, kernel.outputs))
        with jax.sharding.use_abstract_mesh(mesh):
            automatic = jax.sharding.auto_axes(whole, axes=mesh.explicit_axes, out_sharding=specs)
            return jax.tree.leaves(automatic(*map(_onto_mesh, args)))

    return dict(zip(kernel.outputs, run(*map(arrays.get, kernel.inputs)), strict=True))


def _call_whole(kernel: KernelIR, arrays: Arrays) -> dict[Buffer, Array]:
    return call(kernel, {buffer: _compat.replicate(x) for buffer, x in arrays.items()})


def call_sharded(kernel: KernelIR, arrays: Arrays) -> dict[Buffer, Array]:
    """`call`, for arrays that may be sharded over explicit mesh axes."""
    shardings = {buffer: jax.typeof(arrays[buffer]).sharding for buffer in kernel.inputs}
    specs = [(buffer, x.spec) for buffer, x in shardings.items() if any(x.spec)]
    if not specs or not can_split(kernel):
        return _call_whole(kernel, arrays)
    mesh = shardings[specs[0][0]].mesh
    partition = Partition.following(kernel, mesh, specs)
    # JAX cannot differentiate a maximum over devices. And the rule of a sharded `vmap` has a
    # `shard_map` of its own, inside which JAX mis-sizes the residuals of another.
    if partition.axes and (partition.merges_extremes or _compat.in_sharded_vmap()):
        return _call_automatically(partition, arrays)
    partition.warn_of_gathers(specs)
    if not partition.axes or len(written(kernel)) < len(kernel.outputs):
        return _call_whole(kernel, arrays)
    mapped = jax.shard_map(
        functools.partial(partition.run, call),
        mesh=mesh,
        axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
        in_specs=tuple(map(partition.spec, kernel.inputs)),
        out_specs=list(map(partition.spec, kernel.outputs)),
    )

    def place(buffer: Buffer, x: Array) -> Array:
        is_moved = any(partition.spec(buffer)) or any(shardings[buffer].spec)
        return jax.sharding.reshard(x, partition.sharding(buffer)) if is_moved else x

    @jax.jit  # With no mesh set, only a `jit` can find the devices, from its arguments.
    def run(*args: Array) -> list[Array]:
        return mapped(*map(place, kernel.inputs, args))

    return dict(zip(kernel.outputs, run(*map(arrays.get, kernel.inputs)), strict=True))
