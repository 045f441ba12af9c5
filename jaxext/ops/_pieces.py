"""Flatten an op's batch-like axes without mixing the shards of a mesh.

A kernel splits itself among devices along a grid axis. So each axis that is sharded, or that XLA
may choose to shard, keeps a dimension that numbers its pieces, and the op gives that dimension a
grid axis. What is left of all the axes is flattened. With no mesh there is a single piece.
"""

import dataclasses
import math
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh
from jaxtyping import Array

#: For each dimension, the explicit mesh axes that it is sharded over, as in a `PartitionSpec`.
_Spec = tuple[Hashable, ...]

#: An op on fewer elements costs little however finely it is split.
_SMALL = 2**18
#: The fewest elements that are worth a program of their own.
_FEWEST_ELEMENTS = 1024


def _spec(x: Array) -> _Spec:
    spec = tuple(jax.typeof(x).sharding.spec)
    return spec + (None,) * (x.ndim - len(spec))


def _names(spec: _Spec) -> set[Hashable]:
    return set(jax.tree.leaves(spec))


def _reshape(x: Array, shape: Sequence[int], spec: _Spec) -> Array:
    mesh = jax.typeof(x).sharding.mesh
    if mesh.empty or not _names((*spec, *_spec(x))):
        return x.reshape(shape)
    return lax.reshape(x, shape, out_sharding=jax.NamedSharding(mesh, jax.P(*spec)))


def replicated(x: Array) -> Array:
    """A small array, with its last axis whole on each device."""
    return _reshape(x, x.shape, (*_spec(x)[:-1], None))


@dataclasses.dataclass(frozen=True)
class AxisPieces:
    """Neighbouring axes of the sizes `shape`, each split into its number of `counts`."""

    shape: tuple[int, ...]
    counts: tuple[int, ...]
    spec: _Spec
    mesh: AbstractMesh

    @property
    def outer(self) -> tuple[int, ...]:
        """The dimensions that number the pieces."""
        return tuple(count for count in self.counts if count > 1)

    @property
    def length(self) -> int:
        """The elements of one piece."""
        return math.prod(self.shape) // math.prod(self.counts)

    @property
    def split_shape(self) -> tuple[int, ...]:
        return *self.outer, self.length

    def in_place(self, width: int = _FEWEST_ELEMENTS) -> "AxisPieces":
        """Finer pieces that lie whole in memory, so that `split` copies nothing.

        If those would be too small, for rows of this width, the copy is the lesser cost.
        """
        last = max((k for k, count in enumerate(self.counts) if count > 1), default=0)
        finer = dataclasses.replace(self, counts=self.shape[:last] + self.counts[last:])
        return finer if finer.length * width >= _FEWEST_ELEMENTS else self

    def _apart(self, spec: _Spec) -> tuple[list[int], _Spec, list[int]]:
        """The shape and sharding with each split axis in two, and the order with pieces first."""
        sizes, entries, outer, inner = [], [], [], []
        for size, count, entry in zip(self.shape, self.counts, spec, strict=True):
            if count > 1:
                outer.append(len(sizes))
                sizes.append(count)
                entries.append(entry)
            inner.append(len(sizes))
            sizes.append(size // count)
            entries.append(None)
        return sizes, tuple(entries), outer + inner

    def broadcast(self, x: Array, axis: int) -> Array:
        """Give `x` these axes in full, on the devices that will use each part."""
        stop, spec = axis + len(self.shape), _spec(x)
        shape = (*x.shape[:axis], *self.shape, *x.shape[stop:])
        if x.shape == shape or not _names(self.spec):
            return jnp.broadcast_to(x, shape)
        spec = spec[:axis] + self._spec_beside(spec[:axis] + spec[stop:]) + spec[stop:]
        return jnp.broadcast_to(x, shape, out_sharding=jax.NamedSharding(self.mesh, jax.P(*spec)))

    def _spec_beside(self, others: _Spec) -> _Spec:
        """A mesh axis can shard only one dimension of an array."""
        return tuple(None if _names((entry,)) & _names(others) else entry for entry in self.spec)

    def split(self, x: Array, axis: int = 0) -> Array:
        """Replace these axes of `x`, which start at `axis`, by those of `split_shape`."""
        if self.counts == (1,):
            return x
        stop, spec = axis + len(self.shape), _spec(x)
        before, after = x.shape[:axis], x.shape[stop:]
        shared = tuple(
            a if a == b else None for a, b in zip(spec[axis:stop], self.spec, strict=True)
        )
        sizes, entries, order = self._apart(shared)
        if order != sorted(order):
            x = _reshape(x, (*before, *sizes, *after), spec[:axis] + entries + spec[stop:])
            x = _permute(x, axis, order)
        entries = (*(entries[k] for k in order[: len(self.outer)]), None)
        shape = (*before, *self.split_shape, *after)
        return _reshape(x, shape, spec[:axis] + entries + spec[stop:])

    def join(self, x: Array, axis: int = 0) -> Array:
        """Undo `split`, and give these axes their sharding back."""
        stop, spec = axis + len(self.outer) + 1, _spec(x)
        before, after = x.shape[:axis], x.shape[stop:]
        free = self._spec_beside(spec[:axis] + spec[stop:])
        sizes, entries, order = self._apart(free)
        if order != sorted(order):
            shape = (*before, *(sizes[k] for k in order), *after)
            x = _reshape(x, shape, (*spec[:axis], *(entries[k] for k in order), *spec[stop:]))
            x = _permute(x, axis, sorted(range(len(order)), key=order.__getitem__))
        return _reshape(x, (*before, *self.shape, *after), spec[:axis] + free + spec[stop:])


def _permute(x: Array, axis: int, order: Sequence[int]) -> Array:
    return x.transpose(*range(axis), *(axis + k for k in order), *range(axis + len(order), x.ndim))


def pieces_of(
    arrays: Sequence[Array | None], start: int, stop: int, *, least: int = 1, work: int = 0
) -> AxisPieces:
    """The pieces of the axes from `start` to `stop`, which the arrays have in common.

    Under explicit sharding they are the shards. Under automatic sharding XLA decides later, so each
    axis is split as finely as the mesh could split it, but not so as to slow a large op down.

    Args:
        least: The shortest piece on which the op is fast.
        work: The elements that the op touches, if that is more than the first array has.
    """
    given = [x for x in arrays if x is not None]
    shape = given[0].shape[start:stop]
    meshes = [*(jax.typeof(x).sharding.mesh for x in given), jax.sharding.get_abstract_mesh()]
    mesh = next((mesh for mesh in meshes if not mesh.empty), meshes[0])
    spec: list[Hashable] = [None] * len(shape)
    for x in given:
        for k, entry in enumerate(_spec(x)[start:stop]):
            if spec[k] is None and not _names((entry,)) & _names(tuple(spec)):
                spec[k] = entry
    if not math.prod(shape):
        return AxisPieces(shape, (1,) * len(shape), tuple(spec), mesh)

    counts = [math.prod(mesh.shape[name] for name in _names((entry,))) for entry in spec]
    devices = math.prod(mesh.shape[name] for name in mesh.auto_axes)
    length = math.prod(shape) // math.prod(counts)
    if max(work, given[0].size) <= _SMALL:
        least = 1
    elif start == 0:  # Leading axes are the usual ones to shard, so each device gets a piece.
        least = min(least, length // devices)
    for k, size in enumerate(shape):
        most = math.gcd(size // counts[k], devices)
        divisors = (n for n in range(1, most + 1) if most % n == 0)
        guess = max(n for n in divisors if n == 1 or length >= n * least)
        counts[k] *= guess
        length //= guess
    return AxisPieces(shape, tuple(counts), tuple(spec), mesh)
