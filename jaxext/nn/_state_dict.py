"""State dicts: flat mappings from dotted paths to plain arrays.

This is a stored format. A key joins, with dots, the prefix and the field names, list positions and
dict keys that lead to an array. A `Stacked` or a `BlockSeq` adds the layer's number and nothing
else. A named array is stored as its plain array, with its axes in the order that it has them.
"""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeVar

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxext.axes._trees import Label, is_array, is_named

T = TypeVar("T")


class Numbered(eqx.Module):
    """A module whose state is that of its layers, each under its number."""

    @abc.abstractmethod
    def unstacked(self) -> Sequence[PyTree]: ...

    @abc.abstractmethod
    def _templates(self) -> Sequence[PyTree]:
        """The layers, or stand-ins with their shapes and dtypes."""

    @abc.abstractmethod
    def _with_layers(self, layers: Sequence[PyTree]) -> Self: ...


def _is_unit(node: PyTree) -> bool:
    return is_named(node) or isinstance(node, Numbered)


def _key(prefix: str | None, path: jax.tree_util.KeyPath) -> str:
    inner = jax.tree_util.keystr(path, simple=True, separator=".")
    return f"{prefix}.{inner}" if prefix and inner else prefix or inner


def to_state_dict(tree: PyTree, prefix: str | None = None) -> dict[str, Array]:
    """Every array of `tree`, under keys such as `"blocks.0.mlp.weight"`."""
    state: dict[str, Array] = {}
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=_is_unit):
        key = _key(prefix, path)
        if isinstance(node, Numbered):
            entries = to_state_dict(node.unstacked(), key)
        else:
            array = node.array if is_named(node) else node
            entries = {key: array} if is_array(array) else {}
        for repeated in state.keys() & entries.keys():
            raise ValueError(f"Two arrays have the key {repeated!r}. Rename a field or dict key.")
        state |= entries
    return state


def from_state_dict(tree: T, state_dict: Mapping[str, object], prefix: str | None = None) -> T:
    """A copy of `tree` with the arrays of `state_dict`, in the dtypes and shardings of `tree`.

    `tree` may hold `jax.ShapeDtypeStruct`s, as from `eqx.filter_eval_shape`.
    """

    def load(path: jax.tree_util.KeyPath, node: PyTree) -> PyTree:
        key = _key(prefix, path)
        if isinstance(node, Numbered):
            layers = tuple(node._templates())
            beyond = f"{key}.{len(layers)}." if key else f"{len(layers)}."
            for extra in (name for name in state_dict if name.startswith(beyond)):
                raise ValueError(
                    f"The state dict has the key {extra!r}, but there are only {len(layers)} "
                    "layers. Build more layers, or remove the keys of those to leave out."
                )
            return node._with_layers(from_state_dict(layers, state_dict, key))
        old = node.array if is_named(node) else node
        if not is_array(old) and not isinstance(old, jax.ShapeDtypeStruct):
            return node
        return Label.of(node).wrap(_checked(state_dict, key, old))

    return jax.tree.map_with_path(load, tree, is_leaf=_is_unit)


def _checked(state_dict: Mapping[str, Any], key: str, like: Any) -> Array:
    if key not in state_dict:
        raise KeyError(
            f"The state dict has no key {key!r}. Check `prefix`: its keys start with "
            f"{list(state_dict)[:3]}."
        )
    value = state_dict[key]
    value = value if is_array(value) else np.asarray(value)
    if value.shape != like.shape:
        raise ValueError(
            f"The key {key!r} has shape {value.shape} in the state dict, but the module needs "
            f"{like.shape}."
        )
    kinds = jnp.floating, jnp.complexfloating, jnp.integer, jnp.bool_, jax.dtypes.prng_key
    if any(jnp.issubdtype(value.dtype, kind) != jnp.issubdtype(like.dtype, kind) for kind in kinds):
        raise ValueError(
            f"The key {key!r} has dtype {value.dtype} in the state dict, but the module needs "
            f"{like.dtype}. Convert it first."
        )
    return placed_like(value if value.dtype == like.dtype else value.astype(like.dtype), like)


def mesh_sharding(x: object) -> jax.NamedSharding | None:
    """How an array, or what stands for one, lies on a mesh."""
    found = getattr(jax.typeof(x) if isinstance(x, jax.core.Tracer) else x, "sharding", None)
    return found if isinstance(found, jax.NamedSharding) and not found.mesh.empty else None


def placed_like(x: Array | np.ndarray, like: object) -> Array:
    """`x` on the mesh of `like`. From the host, each device is sent only its shard."""
    sharding = mesh_sharding(like)
    if sharding and isinstance(sharding.mesh, jax.sharding.Mesh):
        return jax.device_put(x, sharding)
    if sharding and sharding.mesh.explicit_axes:
        return jax.sharding.reshard(x, sharding)
    return jnp.asarray(x)
