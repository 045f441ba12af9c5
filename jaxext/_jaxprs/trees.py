"""A pytree without its arrays, which pass through a jaxpr as a flat list."""

import dataclasses
from collections.abc import Hashable, Sequence

import jax
from jaxtyping import Array, PyTree

from jaxext._compat import PyTreeDef


class Slot:
    """The place of an array that was taken out."""

    def wrap(self, array: Array) -> PyTree:
        return array


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Skeleton:
    """Each leaf is a `Slot`, or is kept as it is. To `jit`, `identity` stands for the leaves."""

    treedef: PyTreeDef
    leaves: Sequence[object] = dataclasses.field(compare=False)
    identity: Hashable = dataclasses.field(default_factory=object)

    def fill(self, arrays: Sequence[Array]) -> PyTree:
        rest = iter(arrays)
        leaves = [x.wrap(next(rest)) if isinstance(x, Slot) else x for x in self.leaves]
        return self.treedef.unflatten(leaves)
