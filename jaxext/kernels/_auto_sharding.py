"""Split a kernel as XLA says while it compiles, through `custom_partitioning`."""

import functools
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from jaxext import _compat
from jaxext._compat import Device, LoweringContext, mlir
from jaxext._compiler import backends
from jaxext._compiler.analysis.limits import check_limits
from jaxext._compiler.analysis.shards import splits
from jaxext._compiler.ir.nodes import Buffer, KernelIR, LoopOp
from jaxext.kernels import _portable_sharding
from jaxext.kernels._derived import derive
from jaxext.kernels._partition import Call, Partition, can_split, on_lists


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


def _partitioned(
    call: Call, kernel: KernelIR, devices: Sequence[Device]
) -> Callable[..., Sequence[Array]]:
    def follow(
        buffers: Sequence[Buffer], types: Sequence[jax.ShapeDtypeStruct]
    ) -> tuple[Partition, list[tuple[Buffer, PartitionSpec]]]:
        mesh = min(
            _meshes(devices), key=lambda mesh: sum(_compat.spec_on(mesh, x) is None for x in types)
        )
        # Whatever is chosen here, XLA moves the arrays to suit it. So a wrong guess is only slow.
        specs = [
            (buffer, _compat.spec_on(mesh, x) or PartitionSpec())
            for buffer, x in zip(buffers, types, strict=True)
        ]
        return Partition.following(kernel, mesh, specs), specs

    def infer(_: Mesh, args: Sequence[jax.ShapeDtypeStruct], __: object) -> list[NamedSharding]:
        """With Shardy off, XLA asks this for the results' shardings, and does not read the rule."""
        return list(map(follow(kernel.inputs, args)[0].sharding, kernel.outputs))

    def partition(
        _: Mesh, args: Sequence[jax.ShapeDtypeStruct], results: Sequence[jax.ShapeDtypeStruct]
    ) -> tuple[object, Callable[..., list[Array]], list[NamedSharding], tuple[NamedSharding, ...]]:
        found, specs = follow((*kernel.inputs, *kernel.outputs), (*args, *results))
        found.warn_of_gathers(specs[: len(args)])

        def run(*arrays: Array) -> list[Array]:
            # An explicit mesh would mark each operation with a sharding, too late for XLA to use.
            with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
                return found.run(call, *arrays)

        inputs = tuple(map(found.sharding, kernel.inputs))
        return found.mesh, run, list(map(found.sharding, kernel.outputs)), inputs

    run = custom_partitioning(on_lists(call, kernel))
    rule, sizes = _sharding_rule(kernel)
    run.def_partition(
        partition,
        infer_sharding_from_operands=infer,
        decode_shardings=False,
        sharding_rule=rule,
        **sizes,
    )
    return run


def _is_plain(kernel: KernelIR, name: str) -> bool:
    """Whether to leave a kernel to `xla` whole, where XLA partitions it as it does other code.

    A single program cannot be split, but is made of whole-array operations. Unless it has a
    loop, XLA runs those about as fast as `cpu` would.
    """
    if kernel.programs > 1:
        return False
    has_loop = any(isinstance(op, LoopOp) for op in kernel.ops)
    return name == "xla" or not (kernel.backend or has_loop)


def lower(
    call: Call, on_cpu: bool, ctx: LoweringContext, *args: object, kernel: KernelIR
) -> Sequence[object]:
    if not (kernel.inputs and can_split(kernel) and _compat.is_partitioned(ctx)):
        return backends.lower(on_cpu, ctx, *args, kernel=kernel)
    check_limits(kernel)
    name = kernel.backend or backends.automatic(on_cpu)
    if name == "cpu" and _compat.is_exporting(ctx):
        name = "xla"
    if _is_plain(kernel, name):
        whole = functools.partial(backends.run, "xla", on_cpu, kernel)
        return _compat.lower_whole(whole, ctx, *args)
    if devices := _compat.partitioned_devices(ctx):
        rule, ctx = _partitioned(call, kernel, devices), _compat.with_devices(ctx, devices)
    elif name == "xla" or (not kernel.backend and derive(splits, kernel)):
        count = _compat.partition_count(ctx)
        rule = functools.partial(_portable_sharding.run, kernel, count, on_cpu)
    else:
        return backends.lower(on_cpu, ctx, *args, kernel=kernel)
    return mlir.lower_fun(rule, multiple_results=True)(ctx, *args)
