"""Group the lanes that hit the same cell, so that array code can follow their serial order."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree, Shaped

from jaxext.primitives._access import Access, both
from jaxext.primitives._windows import Indices, Mask


class Runs:
    """The lanes sorted by cell. Each cell's live lanes form a run, in their serial order."""

    def __init__(
        self,
        shape: Sequence[int],
        sizes: Sequence[int],
        coordinates: Indices,
        live: Mask,
        reverse: bool,
    ) -> None:
        self.shape, self.live, self.reverse = shape, live, reverse
        keys = list(coordinates)
        if math.prod(sizes) < 2**31:
            flat = jnp.zeros((), np.int32)
            for coordinate, size in zip(coordinates, sizes, strict=True):
                flat = flat * size + coordinate.astype(np.int32)
            keys = [flat]
        if live is not None:
            keys[0] = jnp.where(live, keys[0], -1)
        keys = [self._flatten(key) for key in keys]
        *keys, self.order = lax.sort([*keys, lax.iota(np.int32, len(keys[0]))], num_keys=len(keys))
        same = None
        for key in keys:
            same = both(same, key[1:] == key[:-1])
        self.first = jnp.pad(~jnp.asarray(same), (1, 0), constant_values=True)
        self.last = jnp.roll(self.first, -1)

    @staticmethod
    def of(
        sizes: Sequence[int], access: Access, indices: Indices, mask: Mask, reverse: bool = False
    ) -> "Runs":
        """The runs of an access to an array of these sizes."""
        coordinates, valid = access.coordinates(sizes, indices)
        return Runs(access.shape, sizes, coordinates, both(mask, valid), reverse)

    def _flatten(self, x: Array) -> Shaped[Array, " lanes"]:
        flat = jnp.broadcast_to(x, self.shape).ravel()
        return flat[::-1] if self.reverse else flat

    def sort(self, x: Shaped[Array, "..."]) -> Shaped[Array, " lanes"]:
        return self._flatten(x)[self.order]

    def unsort(self, x: Shaped[Array, " lanes"]) -> Shaped[Array, "..."]:
        flat = x[jnp.argsort(self.order)]
        return (flat[::-1] if self.reverse else flat).reshape(self.shape)

    def previous(self, after: Shaped[Array, " lanes"], start: Shaped[Array, " lanes"]) -> Array:
        """What each lane found in its cell, given what each left there."""
        return jnp.where(self.first, start, jnp.roll(after, 1))

    def accumulate(
        self, op: Callable[[Array, Array], Array], start: Shaped[Array, " lanes"], values: Array
    ) -> Shaped[Array, " lanes"]:
        """What each lane leaves in its cell, for an associative `op`."""

        def join(a: Array, b: Array) -> PyTree:
            return a[0] | b[0], jnp.where(b[0], b[1], op(a[1], b[1]))

        seeded = jnp.where(self.first, op(start, values), values)
        return _scan(join, (self.first, seeded))[1]

    def recur(self, start: Array | np.generic, keep: Array, add: Array) -> Shaped[Array, " lanes"]:
        """What each lane leaves in its cell, if it turns `x` into `keep * x + add`."""

        def scale(weight: Array, x: Array) -> Array:
            return jnp.where(weight == 0, jnp.zeros_like(x), weight * x)

        def join(a: Array, b: Array) -> PyTree:
            return a[0] * b[0], scale(b[0], a[1]) + b[1]

        add = add + scale(jnp.where(self.first, keep, 0), jnp.asarray(start))
        return _scan(join, (jnp.where(self.first, 0, keep), add))[1]


def _scan(join: Callable[[Array, Array], Array], items: PyTree) -> PyTree:
    """An inclusive scan by doubling. It is a rolled loop, so it compiles fast at any length."""
    count = len(items[0])
    position = lax.iota(np.int32, count)

    def double(items: PyTree, distance: Array) -> PyTree:
        earlier = jax.tree.map(lambda x: x[jnp.maximum(position - distance, 0)], items)
        joined = join(earlier, items)
        return jax.tree.map(lambda a, b: jnp.where(position >= distance, a, b), joined, items), None

    return lax.scan(double, items, 1 << lax.iota(np.int32, (count - 1).bit_length()))[0]
