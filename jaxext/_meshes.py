"""What kernels and named arrays share on a mesh."""

from collections.abc import Callable, Hashable
from typing import TypeVar

import jax
from jaxtyping import Array, PyTree

from jaxext._compat import core

T = TypeVar("T")
#: The axes of a mesh that one dimension lies along.
MeshAxes = tuple[Hashable, ...]


def on_mesh_of(sharded: Array, function: Callable[..., T], *args: PyTree) -> T:
    """`function(*args)` on the devices of `sharded`, whether or not the caller has set a mesh."""
    if not jax.sharding.get_abstract_mesh().empty:
        return function(*args)
    mesh = getattr(sharded.sharding, "mesh", None) if core.trace_state_clean() else None
    if isinstance(mesh, jax.sharding.Mesh):
        with jax.set_mesh(mesh):
            return function(*args)
    # A tracer has no devices. Only a `jit` can find them, from its arguments.
    return jax.jit(lambda _, args: function(*args), keep_unused=True)(sharded, args)
