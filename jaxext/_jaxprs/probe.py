"""Have XLA compile a function as the program around it would, and count its temporaries."""

import contextlib
import contextvars
import dataclasses
import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Self

import jax
import numpy as np
from jax.sharding import AxisType, Mesh
from jaxtyping import Array

from jaxext import _compat
from jaxext._jaxprs.tracing import Aval, call, result_types, trace

Flat = Callable[..., Sequence[Array]]
Decorator = Callable[[Flat], Flat]

_REMEMBERED = 4096
_measured: dict[bytes, int] = {}
_around = contextvars.ContextVar[Decorator | None]("around", default=None)


@contextlib.contextmanager
def inside(decorator: Decorator) -> Iterator[None]:
    """Note that the code traced now will be compiled under a decorator, as fused code is."""
    token = _around.set(decorator)
    try:
        yield
    finally:
        _around.reset(token)


@dataclasses.dataclass(frozen=True)
class Setting:
    """What sways XLA's count, and does not show in the types of a function's arguments.

    Attributes:
        placed: For each argument on automatic axes of a mesh, its shape and its sharding.
        around: The decorator that the function is inside.
    """

    placed: Sequence[tuple[tuple[int, ...], jax.NamedSharding] | None] = ()
    around: Decorator | None = None

    @classmethod
    def of(cls, arrays: Sequence[Array]) -> Self:
        pairs = zip(arrays, _compat.argument_shardings(arrays), strict=True)
        placed = [(x.shape, at) if at and at.mesh.auto_axes else None for x, at in pairs]
        return cls(placed, _around.get())

    def shardings(self, avals: Sequence[Aval]) -> list[jax.NamedSharding | None]:
        """Those of the arguments that a transformation has not changed since."""
        known = [*self.placed, *[None] * len(avals)]
        return [x[1] if x and x[0] == a.shape else None for a, x in zip(avals, known, strict=False)]

    @property
    def devices(self) -> int:
        """The most devices that divide one argument."""
        known = filter(None, self.placed)
        parts = (math.prod(n) // max(math.prod(at.shard_shape(n)), 1) for n, at in known)
        return max(parts, default=1) or 1

    def pinned(self, arrays: Sequence[Array]) -> list[Array]:
        """`jit` reuses a trace for other automatic shardings, and a plan holds only for these."""

        def pin(x: Array, at: jax.NamedSharding | None) -> Array:
            if at is None or at.is_fully_replicated or not at.mesh.are_all_axes_auto:
                return x
            on_any_devices = jax.NamedSharding(at.mesh.abstract_mesh, at.spec)
            return jax.lax.with_sharding_constraint(x, on_any_devices)

        return list(map(pin, arrays, self.shardings(list(map(jax.typeof, arrays)))))


ALONE = Setting()


def _mesh_for(avals: Sequence[Aval], setting: Setting) -> Mesh | None:
    """The mesh of the whole program. Any devices will do, where its own are not known."""
    current = jax.sharding.get_abstract_mesh()
    meshes = [current, *(aval.sharding.mesh for aval in avals)]
    known = [at.mesh for at in setting.shardings(avals) if at] + [_compat.concrete_mesh()]
    abstract = next((x for x in meshes if not x.empty), None)
    for mesh in known:
        if isinstance(mesh, Mesh) and not mesh.empty:
            if abstract is None or mesh.shape_tuple == abstract.shape_tuple:
                return mesh
    if abstract is None:
        return None
    before = AxisType.Explicit if abstract.explicit_axes else AxisType.Auto
    kinds = tuple(before if x == AxisType.Manual else x for x in abstract.axis_types)
    devices = np.array(jax.devices()[: abstract.size]).reshape(abstract.axis_sizes)
    return Mesh(devices, abstract.axis_names, kinds)


def _lower(
    fn: Flat, avals: Sequence[Aval], setting: Setting, donated: Sequence[int]
) -> jax.stages.Lowered:
    mesh, manual = _mesh_for(avals, setting), jax.sharding.get_abstract_mesh().manual_axes
    fn = setting.around(fn) if setting.around else fn

    def argument(aval: Aval, at: jax.NamedSharding | None) -> jax.ShapeDtypeStruct:
        sharding = mesh and jax.NamedSharding(mesh, (at or aval.sharding).spec)
        return jax.ShapeDtypeStruct(
            aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type
        )

    def placed(*args: Array) -> Sequence[Array]:
        return fn(*setting.pinned(args))

    if not manual or mesh is None:
        shapes = map(argument, avals, setting.shardings(avals))
        return jax.jit(placed, donate_argnums=donated).lower(*shapes)

    # Inside `shard_map`, each array gets a first axis along which the devices' shards lie.
    def varying(aval: Aval) -> tuple[str, ...]:
        return tuple(axis for axis in manual if axis in _compat.varying_axes(aval))

    def stacked(aval: Aval) -> jax.ShapeDtypeStruct:
        count, spec = math.prod(mesh.shape[axis] for axis in varying(aval)), aval.sharding.spec
        sharding = jax.NamedSharding(mesh, jax.P(varying(aval), *spec))
        return jax.ShapeDtypeStruct(
            (count, *aval.shape), aval.dtype, sharding=sharding, weak_type=aval.weak_type
        )

    def shard(*args: Array) -> list[Array]:
        return [x[None] for x in call(jaxpr, *(x[0] for x in args))]

    jaxpr = trace(fn, avals)
    mapped = jax.shard_map(
        shard,
        mesh=mesh,
        axis_names=frozenset(manual),
        in_specs=tuple(jax.P(varying(aval)) for aval in avals),
        out_specs=[jax.P(varying(aval)) for aval in result_types(jaxpr)],
        check_vma=_compat.checks_varying_axes(),
    )
    with _compat.outside_shard_map(mesh):
        return jax.jit(mapped, donate_argnums=donated).lower(*map(stacked, avals))


def temporaries(
    fn: Flat, avals: Sequence[Aval], setting: Setting = ALONE, donated: Sequence[int] = ()
) -> int | None:
    """The temporary bytes on one device, or None if the function cannot be compiled by itself."""
    # The plan cannot be told what is wrong here. If that is an error, the real program raises it.
    try:
        with _compat.separate_tracing():
            lowered, platform = _lower(fn, avals, setting, donated), jax.default_backend()
            key = hashlib.sha256(f"{platform}{lowered.as_text()}".encode()).digest()
            if (found := _measured.get(key)) is None:
                # Buffers are assigned before LLVM runs, so it need not optimise.
                options = {"xla_backend_optimization_level": 0} if platform == "cpu" else None
                analysis = lowered.compile(options).memory_analysis()
                if analysis is None:
                    return None
                if len(_measured) >= _REMEMBERED:
                    _measured.clear()
                found = _measured[key] = analysis.temp_size_in_bytes
            return found
    except Exception:
        return None
