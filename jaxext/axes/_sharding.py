"""Shard named arrays by a mapping from the names of axes to those of a mesh."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import TypeAlias, TypeVar

import jax
import jax.core
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from jaxext.axes._axis import Axis
from jaxext.axes._trees import Label, is_array, is_named

T = TypeVar("T")
AxisMapping: TypeAlias = Mapping[str, str | Sequence[str] | None]

_mapping = jax.make_user_context(None)  # `jit` has it in its cache key.


def _checked(owner: str, mapping: AxisMapping) -> dict[str, tuple[str, ...]]:
    if not isinstance(mapping, Mapping):
        raise TypeError(
            f"{owner}: `mapping` must be a dict such as {{'batch': 'data'}}, got {mapping!r}."
        )
    found = {name: tuple(jax.tree.leaves(entry)) for name, entry in mapping.items()}
    for name, entry in found.items():
        if not all(isinstance(x, str) for x in (name, *entry)):
            raise TypeError(
                f"{owner}: `mapping` takes {name!r} to {mapping[name]!r}. Map the name of an axis "
                "to the name of a mesh axis, to a tuple of them, or to None."
            )
    return found


def axis_mapping(
    mapping: AxisMapping, *, merge: bool = False, **more: str | Sequence[str] | None
) -> contextlib.AbstractContextManager[object]:
    """Set the mapping that `shard` uses, in a `with` block and in this thread.

    Keywords add to it. With `merge`, the mapping around it stays in force, and comes first.
    """
    around = dict(_mapping.value or ()) if merge else {}
    found = _checked("axis_mapping", mapping) | around | _checked("axis_mapping", more)
    return _mapping(tuple(found.items()))


def _spec(
    where: str,
    axes: Sequence[Axis],
    mapping: Mapping[str, tuple[str, ...]],
    mesh: Mesh | AbstractMesh,
) -> list[tuple[str, ...]]:
    owners: dict[str, Axis] = {}
    entries = []
    for axis in axes:
        for name in mapping.get(axis.name, ()):
            if name not in mesh.axis_names:
                raise ValueError(
                    f"shard: the mapping takes {axis.name!r} to {name!r}, but the mesh has the "
                    f"axes {mesh.axis_names}. Use one of those."
                )
            if name in owners:
                raise ValueError(
                    f"shard: the axes {owners[name].name!r} and {axis.name!r} of {where} both map "
                    f"to {name!r}. Use one mapping for the parameters and another for the data."
                )
            owners[name] = axis
        # Inside `shard_map`, the array is a shard along the manual axes already.
        entries.append(tuple(a for a in mapping.get(axis.name, ()) if a not in mesh.manual_axes))
        if axis.size % (count := math.prod(mesh.shape[name] for name in entries[-1])):
            raise ValueError(
                f"shard: the axis {axis} of {where} does not divide among the {count} devices of "
                f"{entries[-1]}. Pad it, or leave it out of the mapping."
            )
    return entries


def _place(x: Array, entries: Sequence[tuple[str, ...]], mesh: Mesh | AbstractMesh) -> Array:
    def sharding(among: Sequence[object]) -> NamedSharding:
        kept = (tuple(name for name in entry if name in among) or None for entry in entries)
        return NamedSharding(mesh, PartitionSpec(*kept))

    if not isinstance(x, jax.core.Tracer) and not mesh.manual_axes:
        whole = sharding(mesh.axis_names)
        return jax.device_put(x, whole if isinstance(mesh, Mesh) else whole.spec)
    if mesh.explicit_axes:
        x = jax.sharding.reshard(x, sharding(mesh.explicit_axes))
    return jax.lax.with_sharding_constraint(x, sharding(mesh.auto_axes)) if mesh.auto_axes else x


def shard(tree: T, mapping: AxisMapping | None = None, mesh: Mesh | None = None) -> T:
    """Shard each named array of `tree` along the axes that are mapped, inside `jit` or outside.

    `mapping` is that of `axis_mapping` by default, and `mesh` that of `jax.set_mesh`. If either is
    absent nothing changes, so the same model runs on one device. Other leaves are left alone.
    """
    found = _mapping.value if mapping is None else _checked("shard", mapping)
    on = jax.sharding.get_abstract_mesh() if mesh is None else mesh
    if not isinstance(on, Mesh | AbstractMesh):
        raise TypeError(f"shard: `mesh` must be a jax.sharding.Mesh, got {mesh!r}.")
    if found is None or on.empty:
        return tree

    def one(path: jax.tree_util.KeyPath, leaf: PyTree) -> PyTree:
        if not is_named(leaf) or not is_array(leaf.array):
            return leaf
        axes = [Axis(axis.name, axis.size) for axis in leaf.axes]
        entries = _spec(f"tree{jax.tree_util.keystr(path)}", axes, dict(found), on)
        return Label.of(leaf).wrap(_place(leaf.array, entries, on))

    return jax.tree.map_with_path(one, tree, is_leaf=is_named)
