"""Split a kernel over a mesh: each device takes the programs of its own shard."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from jaxext._compiler.analysis.ownership import accumulation
from jaxext._compiler.analysis.shards import splits, written
from jaxext._compiler.ir.nodes import Buffer, KernelIR
from jaxext._compiler.ir.source import source_line
from jaxext._compiler.passes.shard import shard
from jaxext._meshes import MeshAxes
from jaxext.kernels._derived import derive

#: Runs a kernel whole, on the arrays of its inputs.
Call = Callable[[KernelIR, Mapping[Buffer, Array]], dict[Buffer, Array]]

#: The lines of the kernels that have been warned of. A derivative has the lines of its kernel.
_warned: set[str] = set()


def on_lists(call: Call, kernel: KernelIR) -> Callable[..., list[Array]]:
    """A kernel as a function from its inputs to the list of its outputs."""
    return lambda *args: list(call(kernel, dict(zip(kernel.inputs, args, strict=True))).values())


@dataclasses.dataclass(frozen=True)
class Partition:
    """`axes` gives the mesh axes that some of the grid's axes are spread over."""

    kernel: KernelIR
    mesh: Mesh | AbstractMesh
    axes: Mapping[int, MeshAxes]

    @staticmethod
    def following(
        kernel: KernelIR,
        mesh: Mesh | AbstractMesh,
        specs: Sequence[tuple[Buffer, PartitionSpec]],
    ) -> "Partition":
        """The partition that leaves the largest arrays where they are."""
        axes: dict[int, MeshAxes] = {}
        for buffer, spec in sorted(specs, key=lambda pair: -pair[0].nbytes):
            for axis, dims in derive(splits, kernel).items():
                entry = tuple(spec)[dims[buffer] :][:1] if buffer in dims else ()
                names = tuple(jax.tree.leaves(entry))
                is_free = axis not in axes and not set(names) & set(sum(axes.values(), ()))
                count = math.prod(mesh.shape[name] for name in names)
                if names and is_free and kernel.grid[axis] % count == 0:
                    axes[axis] = names
        return Partition(kernel, mesh, axes)

    def spec(self, buffer: Buffer) -> PartitionSpec:
        entries: list[MeshAxes | None] = [None] * len(buffer.shape)
        for axis, names in self.axes.items():
            if (dim := derive(splits, self.kernel)[axis].get(buffer)) is not None:
                entries[dim] = names
        return PartitionSpec(*entries)

    def sharding(self, buffer: Buffer) -> NamedSharding:
        return NamedSharding(self.mesh, self.spec(buffer))

    def _devices(self, names: MeshAxes) -> int:
        return math.prod(self.mesh.shape[name] for name in names)

    def _merged_over(self, buffer: Buffer) -> MeshAxes:
        """The mesh axes along which each device fills its own copy of an output."""
        if buffer not in written(self.kernel):
            return ()
        found = derive(splits, self.kernel)
        return sum((names for axis, names in self.axes.items() if buffer not in found[axis]), ())

    @property
    def merges_extremes(self) -> bool:
        """Whether an output is a maximum or a minimum over devices."""
        merged = filter(self._merged_over, self.kernel.outputs)
        return any(accumulation(self.kernel, buffer) != "add" for buffer in merged)

    def run(self, call: Call, *arrays: Array) -> list[Array]:
        """One device's work, on its shards of the inputs."""
        kernel = self.kernel
        parts = tuple((axis, self._devices(names)) for axis, names in self.axes.items())
        local = derive(shard, kernel, parts) if parts else kernel
        given = dict(zip(kernel.inputs, arrays, strict=True))
        for buffer, x in given.items():  # The first contents of a sum must count only once.
            if (names := self._merged_over(buffer)) and accumulation(kernel, buffer) == "add":
                given[buffer] = jnp.where(lax.axis_index(names) == 0, x, jnp.zeros_like(x))
        numbers = [lax.axis_index(names) for names in self.axes.values()]
        results = on_lists(call, local)(*given.values(), *numbers)
        return list(map(self._merge, kernel.outputs, results))

    def _merge(self, buffer: Buffer, x: Array) -> Array:
        if not (names := self._merged_over(buffer)):
            return x
        fn = accumulation(self.kernel, buffer)
        if fn == "add":
            return lax.psum(x, names)
        extreme = (lax.pmax if fn == "max" else lax.pmin)(x, names)
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return extreme
        # A collective maximum may drop a NaN.
        return jnp.where(lax.psum(jnp.isnan(x).astype(jnp.int32), names) > 0, jnp.nan, extreme)

    def warn_of_gathers(self, specs: Sequence[tuple[Buffer, PartitionSpec]]) -> None:
        """Warn if a sharded input is gathered, unless it is smaller than one that stays split, as
        a weight usually is."""

        def shards(buffer: Buffer, spec: PartitionSpec) -> int:
            return self._devices(tuple(jax.tree.leaves(tuple(spec))))

        gathered = [b for b, spec in specs if shards(b, spec) > shards(b, self.spec(b))]
        kept = [b for b in self.kernel.arguments - set(gathered) if shards(b, self.spec(b)) > 1]
        largest = max(gathered, key=lambda buffer: buffer.nbytes, default=None)
        if largest is None or any(buffer.nbytes > largest.nbytes for buffer in kept):
            return
        uses = self.kernel.uses[largest]
        lines = {source_line(op.source) for op, _ in uses}
        if uses and _warned.isdisjoint(lines):
            _warned.update(source_line(op.source) for op in self.kernel.ops)
            warnings.warn(
                f"{self.kernel.name}: `{largest.name}` is sharded, but is gathered on each device "
                f"for the access at {source_line(uses[0].op.source)}. A kernel splits itself only "
                "where each program keeps to its own block of the sharded dimension, the blocks "
                "divide the shards, and its other outputs are sums. Otherwise call it on each "
                "shard with `jax.shard_map`, or replicate the array first.",
                stacklevel=2,
            )


def can_split(kernel: KernelIR) -> bool:
    """A kernel that calls back to the host cannot be split, as every device would call."""
    is_empty = not kernel.programs or not all(buffer.size for buffer in kernel.arguments)
    return not (is_empty or kernel.prints or kernel.backend == "debug")
