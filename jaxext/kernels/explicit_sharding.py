"""Split a kernel as its arguments' types say, with `shard_map` and before any derivative."""

import functools

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jaxtyping import Array

from jaxext import _compat
from jaxext._compiler.analysis.shards import written
from jaxext._compiler.ir.nodes import Buffer, KernelIR
from jaxext.kernels.call import Arrays, call
from jaxext.kernels.partition import Partition, can_split


def _onto_mesh(x: Array) -> Array:
    """`x`, with the current mesh in its type. JAX cannot `vmap` the gradient of a `reshard` of an
    array that has none, but a choice takes the mesh of its condition."""
    if not jax.typeof(x).sharding.mesh.empty:
        return x
    return jnp.where(jax.sharding.reshard(True, jax.P()), x, jnp.zeros_like(x))


def _call_automatically(partition: Partition, arrays: Arrays) -> dict[Buffer, Array]:
    """Leave the split to automatic sharding, which makes it after every transformation."""
    kernel, mesh = partition.kernel, partition.mesh.abstract_mesh

    def whole(*args: Array) -> list[Array]:
        return list(call(kernel, dict(zip(kernel.inputs, args, strict=True))).values())

    @jax.jit  # With no mesh set, only a `jit` can find the devices, from its arguments.
    def run(*args: Array) -> list[Array]:
        specs = list(map(partition.spec, kernel.outputs))
        with jax.sharding.use_abstract_mesh(mesh):
            automatic = jax.sharding.auto_axes(whole, axes=mesh.explicit_axes, out_sharding=specs)
            return jax.tree.leaves(automatic(*map(_onto_mesh, args)))

    return dict(zip(kernel.outputs, run(*map(arrays.get, kernel.inputs)), strict=True))


def call_sharded(kernel: KernelIR, arrays: Arrays) -> dict[Buffer, Array]:
    """`call`, for arrays that may be sharded over explicit mesh axes."""
    shardings = {buffer: jax.typeof(arrays[buffer]).sharding for buffer in kernel.inputs}
    specs = [(buffer, x.spec) for buffer, x in shardings.items() if any(x.spec)]
    whole = lambda: call(kernel, {b: _compat.replicate(x) for b, x in arrays.items()})
    if not specs or not can_split(kernel):
        return whole()
    mesh = shardings[specs[0][0]].mesh
    partition = Partition.following(kernel, mesh, specs)
    # JAX cannot differentiate a maximum over devices. And the rule of a sharded `vmap` has a
    # `shard_map` of its own, inside which JAX mis-sizes the residuals of another.
    if partition.axes and (partition.merges_extremes or _compat.in_sharded_vmap()):
        return _call_automatically(partition, arrays)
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
