"""Under explicit sharding, an axis of a result lies where the operands' axis of that name does."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, cast

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from jaxext._meshes import MeshAxes, on_mesh_of
from jaxext.axes._axis import Axis


class HasNames(Protocol):
    array: Array
    axis_names: tuple[str, ...]


def mesh_axes(x: object) -> list[MeshAxes]:
    """The explicit mesh axes of each dimension. Only a JAX array has any."""
    if not isinstance(x, jax.Array):
        return []
    return [tuple(jax.tree.leaves(entry)) for entry in jax.typeof(x).sharding.spec]


def resharded(x: Array, entries: Sequence[MeshAxes], like: Array | None = None) -> Array:
    """`x` with these mesh axes for its dimensions, on the mesh of `like` or else its own."""
    if list(entries) == mesh_axes(x) or not (any(entries) or any(mesh_axes(x))):
        return x
    like = x if like is None else like
    spec = PartitionSpec(*(entry or None for entry in entries))
    sharding = NamedSharding(jax.typeof(like).sharding.mesh, spec)
    return on_mesh_of(like, lambda x: jax.sharding.reshard(x, sharding), x)


def resharded_along(x: Array, dim: int, entry: MeshAxes, like: Array | None = None) -> Array:
    """`x` with one dimension over these mesh axes, which the others give up."""
    entries = [tuple(name for name in old if name not in entry) for old in mesh_axes(x)]
    return resharded(x, [entry if k == dim else old for k, old in enumerate(entries)], like)


def _sharding(
    mesh: AbstractMesh, axes: Sequence[Axis], wanted: Mapping[str, MeshAxes]
) -> NamedSharding:
    """A mesh axis goes to the first name in `wanted` that has it and whose size it divides."""
    sizes, chosen = {axis.name: axis.size for axis in axes}, {}
    for name, entry in wanted.items():
        is_free = not set(entry) & set(sum(chosen.values(), ()))
        if is_free and sizes.get(name, -1) % math.prod(mesh.shape[a] for a in entry) == 0:
            chosen[name] = entry
    return NamedSharding(mesh, PartitionSpec(*(chosen.get(axis.name) for axis in axes)))


def sharding_by_name(axes: Sequence[Axis], operands: Sequence[HasNames]) -> NamedSharding | None:
    """The sharding of a result with these axes, or None if no operand is sharded."""
    wanted, mesh = {}, None
    for x in operands:
        for name, entry in zip(x.axis_names, mesh_axes(x.array), strict=False):
            if entry:
                wanted.setdefault(name, entry)
                mesh = jax.typeof(x.array).sharding.mesh
    return None if mesh is None else _sharding(mesh, axes, wanted)


def by_name(
    axes: Sequence[Axis], like: Sequence[HasNames], function: Callable[..., Array], *args: PyTree
) -> Array:
    """`function(*args)`, whose result has `axes`, sharded as those of `like` are.

    JAX refuses an operation whose result could be sharded in several ways. The names settle that,
    and XLA finds the collectives.
    """
    leaves, tree = jax.tree.flatten(args)
    arrays = {k: x for k, x in enumerate(leaves) if isinstance(x, jax.Array)}
    sharded = next((x for x in arrays.values() if any(mesh_axes(x))), None)
    if sharded is None:
        return function(*args)
    mesh = jax.typeof(sharded).sharding.mesh
    sharding = sharding_by_name(axes, like) or _sharding(mesh, axes, {})

    def run(arrays: dict[int, Array]) -> Array:
        return function(*tree.unflatten([arrays.get(k, x) for k, x in enumerate(leaves)]))

    automatic = jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=sharding)
    return on_mesh_of(sharded, cast(Callable[..., Array], automatic), arrays)
