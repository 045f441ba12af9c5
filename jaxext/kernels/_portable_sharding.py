"""Let XLA split a kernel without calling Python, as it must in an exported function.

The shardings are not known. So each grid axis that could follow one is split as finely as the
devices could split it, and the parts run on `xla` under `jax.vmap`. XLA partitions such a batch.
"""

import functools
import math
from collections.abc import Callable, Mapping

import jax
from jax.sharding import AbstractMesh
from jaxtyping import Array

from jaxext._compiler import backends
from jaxext._compiler.analysis.shards import splits, written
from jaxext._compiler.ir.nodes import Buffer, KernelIR
from jaxext.kernels._derived import derive
from jaxext.kernels._partition import Partition

#: Each part fills its own copy of a shared output. One device's copies stay within these bytes.
_COPY_BYTES = 2**28


def _parts(kernel: KernelIR, devices: int) -> dict[int, int]:
    """The number of parts along some axes of the grid."""
    parts: dict[int, int] = {}
    copies = dict.fromkeys(written(kernel), 1)
    for axis, dims in derive(splits, kernel).items():
        count = math.gcd(kernel.grid[axis], devices)
        grown = {b: n if b in dims else n * count for b, n in copies.items()}
        fits = all(n <= devices * max(_COPY_BYTES // b.nbytes, 1) for b, n in grown.items())
        if count > 1 and fits:
            parts[axis], copies = count, grown
    return parts


def _over_parts(
    part: Callable[..., list[Array]], kernel: KernelIR, axis: int, count: int
) -> Callable[..., list[Array]]:
    """A function of whole arrays, from one that takes a part of them along a grid axis."""
    dims = derive(splits, kernel)[axis]
    in_dims, out_dims = ([dims.get(b) for b in side] for side in (kernel.inputs, kernel.outputs))

    def split(x: Array, dim: int | None) -> Array:
        return x if dim is None else x.reshape(*x.shape[:dim], count, -1, *x.shape[dim + 1 :])

    def join(x: Array, dim: int | None) -> Array:
        return x if dim is None else jax.lax.collapse(x, dim, dim + 2)

    def whole(*arrays: Array) -> list[Array]:
        mapped = jax.vmap(part, tuple(in_dims), out_dims, axis_name=f"grid{axis}", axis_size=count)
        return list(map(join, mapped(*map(split, arrays, in_dims)), out_dims))

    return whole


def run(kernel: KernelIR, devices: int, on_cpu: bool, *arrays: Array) -> list[Array]:
    """A kernel's outputs, from operations that XLA can spread over this many devices."""

    def call(part: KernelIR, given: Mapping[Buffer, Array]) -> dict[Buffer, Array]:
        results = backends.run("xla", on_cpu, part, *(given[b] for b in part.inputs))
        return dict(zip(part.outputs, results, strict=True))

    parts = _parts(kernel, devices)
    # The axes of `vmap` stand for a mesh: they have the same collectives.
    mesh = AbstractMesh(tuple(parts.values()), tuple(f"grid{axis}" for axis in parts))
    partition = Partition(kernel, mesh, {axis: (f"grid{axis}",) for axis in parts})
    fn = functools.partial(partition.run, call)
    for axis, count in reversed(parts.items()):
        fn = _over_parts(fn, kernel, axis, count)
    return fn(*arrays)
