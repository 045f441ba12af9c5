"""Run a kernel on sharded arrays, with each device taking the programs of its own shard.

Under explicit sharding the types say how, and `shard_map` does it before any derivative. Under
automatic sharding XLA says how while it compiles, through `custom_partitioning`.
"""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from jaxext import _compat
from jaxext._compat import Device, LoweringContext, mlir
from jaxext._compiler import backends
from jaxext._compiler.analysis.ownership import accumulation
from jaxext._compiler.analysis.shards import splits, written
from jaxext._compiler.ir.nodes import Buffer, KernelIR
from jaxext._compiler.ir.source import source_line
from jaxext._compiler.passes.shard import shard
from jaxext.kernels.call import Arrays, call, derive, kernel_call_p

MeshAxes = tuple[Hashable, ...]

#: The lines of the kernels that have been warned of. A derivative has the lines of its kernel.
_warned: set[str] = set()


def _mesh_axes(spec: PartitionSpec, dim: int) -> MeshAxes:
    return tuple(jax.tree.leaves(tuple(spec)[dim : dim + 1]))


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
        merges: Sequence[str] = ("add", "max", "min"),
    ) -> "Partition":
        """The partition that leaves the largest arrays where they are."""
        axes: dict[int, MeshAxes] = {}
        for buffer, spec in sorted(specs, key=lambda pair: -pair[0].nbytes):
            for axis, dims in derive(splits, kernel).items():
                names = _mesh_axes(spec, dims[buffer]) if buffer in dims else ()
                is_free = axis not in axes and not set(names) & set(sum(axes.values(), ()))
                merged = (b for b in written(kernel) if b not in dims)
                count = math.prod(mesh.shape[name] for name in names)
                if names and is_free and kernel.grid[axis] % count == 0:
                    if all(accumulation(kernel, b) in merges for b in merged):
                        axes[axis] = names
        return Partition(kernel, mesh, axes)

    def spec(self, buffer: Buffer) -> PartitionSpec:
        entries: list[MeshAxes | None] = [None] * len(buffer.shape)
        for axis, names in self.axes.items():
            if (dim := derive(splits, self.kernel)[axis].get(buffer)) is not None:
                entries[dim] = names
        return PartitionSpec(*entries)

    def _devices(self, names: MeshAxes) -> int:
        return math.prod(self.mesh.shape[name] for name in names)

    def _merged_over(self, buffer: Buffer) -> MeshAxes:
        if buffer not in written(self.kernel):
            return ()
        found = derive(splits, self.kernel)
        return sum((names for axis, names in self.axes.items() if buffer not in found[axis]), ())

    def run(self, *arrays: Array) -> list[Array]:
        """One device's work, on its shards of the inputs."""
        kernel = self.kernel
        parts = tuple((axis, self._devices(names)) for axis, names in self.axes.items())
        local = derive(shard, kernel, parts) if parts else kernel
        given = dict(zip(kernel.inputs, arrays, strict=True))
        for buffer, x in given.items():
            if (names := self._merged_over(buffer)) and accumulation(kernel, buffer) == "add":
                given[buffer] = jnp.where(lax.axis_index(names) == 0, x, jnp.zeros_like(x))
        numbers = [lax.axis_index(names) for names in self.axes.values()]
        results = call(local, dict(zip(local.inputs, [*given.values(), *numbers], strict=True)))
        return list(map(self._merge, kernel.outputs, results.values()))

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
        """A smaller array than those that stay split, such as a weight, is no news."""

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


def _can_split(kernel: KernelIR) -> bool:
    """Callbacks to the host would run on every device."""
    is_empty = not kernel.programs or not all(buffer.size for buffer in kernel.arguments)
    return not (is_empty or kernel.prints or kernel.backend == "debug")


def call_sharded(kernel: KernelIR, arrays: Arrays) -> dict[Buffer, Array]:
    """`call`, for arrays that may be sharded over explicit mesh axes."""
    shardings = {buffer: jax.typeof(arrays[buffer]).sharding for buffer in kernel.inputs}
    specs = [(buffer, x.spec) for buffer, x in shardings.items() if any(x.spec)]
    whole = lambda: call(kernel, {b: _compat.replicate(x) for b, x in arrays.items()})
    if not specs or not _can_split(kernel):
        return whole()
    mesh = shardings[specs[0][0]].mesh
    # JAX cannot differentiate a maximum over devices.
    partition = Partition.following(kernel, mesh, specs, merges=("add",))
    if _compat.in_sharded_vmap():  # Its rule has a `shard_map`, and JAX mis-sizes nested residuals.
        partition = Partition(kernel, mesh, {})
    partition.warn_of_gathers(specs)
    if not partition.axes or len(written(kernel)) < len(kernel.outputs):
        return whole()
    mapped = jax.shard_map(
        partition.run,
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


def _sharding_rule(kernel: KernelIR) -> tuple[str, dict[str, int]]:
    """Shardy's notation for the dimensions that move together, and the sizes of its factors."""
    sizes: dict[str, int] = {}

    def factors(label: str, buffer: Buffer) -> Iterator[str]:
        axes = {dims[buffer]: a for a, dims in derive(splits, kernel).items() if buffer in dims}
        for dim, size in enumerate(buffer.shape):
            own, axis = f"{label}_{dim}", axes.get(dim)
            if axis is None:
                yield own
            elif size == kernel.grid[axis]:
                yield f"grid{axis}"
            else:
                sizes.update({f"grid{axis}": kernel.grid[axis], own: size // kernel.grid[axis]})
                yield f"(grid{axis} {own})"

    inputs, outputs = (
        ", ".join(" ".join(factors(f"{side}{k}", buffer)) for k, buffer in enumerate(buffers))
        for side, buffers in (("in", kernel.inputs), ("out", kernel.outputs))
    )
    alone = set(f"{inputs} {outputs}".replace(",", " ").split())  # Shardy reads their sizes itself.
    return f"{inputs} -> {outputs}", {name: n for name, n in sizes.items() if name not in alone}


def _meshes(devices: Sequence[Device]) -> Iterator[Mesh]:
    """Meshes with axes of prime sizes. A run of such axes stands for an axis of the user's."""
    primes, rest = [], len(devices)
    while rest > 1:
        primes.append(next(n for n in range(2, rest + 1) if rest % n == 0))
        rest //= primes[-1]
    turns = [(*x[k:], *x[:k]) for x in (primes, primes[::-1]) for k in range(len(primes))]
    for shape in dict.fromkeys(turns):
        yield Mesh(np.array(devices).reshape(shape), [f"axis{k}" for k in range(len(shape))])


def _partitioned(kernel: KernelIR, devices: Sequence[Device]) -> Callable[..., Sequence[Array]]:
    def partition(
        _: Mesh, args: Sequence[jax.ShapeDtypeStruct], results: Sequence[jax.ShapeDtypeStruct]
    ) -> tuple[Mesh, Callable[..., list[Array]], list[NamedSharding], tuple[NamedSharding, ...]]:
        types = (*args, *results)
        mesh = min(
            _meshes(devices), key=lambda mesh: sum(_compat.spec_on(mesh, x) is None for x in types)
        )
        # Whatever is chosen here, XLA moves the arrays to suit it. So a wrong guess is only slow.
        specs = [
            (buffer, _compat.spec_on(mesh, x) or PartitionSpec())
            for buffer, x in zip((*kernel.inputs, *kernel.outputs), types, strict=True)
        ]
        found = Partition.following(kernel, mesh, specs)
        found.warn_of_gathers(specs[: len(args)])
        place = lambda buffer: NamedSharding(mesh, found.spec(buffer))

        def run(*arrays: Array) -> list[Array]:
            # XLA is past reading shardings, which an explicit mesh would put on each operation.
            with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
                return found.run(*arrays)

        return mesh, run, list(map(place, kernel.outputs)), tuple(map(place, kernel.inputs))

    run = custom_partitioning(lambda *args: list(kernel_call_p.bind(*args, kernel=kernel)))
    rule, sizes = _sharding_rule(kernel)
    run.def_partition(partition, decode_shardings=False, sharding_rule=rule, **sizes)
    return run


def _lower(on_cpu: bool, ctx: LoweringContext, *args: object, kernel: KernelIR) -> Sequence[object]:
    # One program on `xla` is made of whole-array operations, which XLA partitions by itself.
    is_plain = kernel.programs == 1 and (kernel.backend or ("cpu" if on_cpu else "xla")) == "xla"
    if kernel.inputs and _can_split(kernel) and not is_plain:
        if devices := _compat.partitioned_devices(ctx):
            rule = mlir.lower_fun(_partitioned(kernel, devices), multiple_results=True)
            return rule(_compat.with_devices(ctx, devices), *args)
    return backends.lower(on_cpu, ctx, *args, kernel=kernel)


kernel_call_p.def_lowering(functools.partial(_lower, False))
kernel_call_p.def_lowering(functools.partial(_lower, True), platform="cpu")
