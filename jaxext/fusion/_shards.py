"""Which regions suit code that XLA splits among several devices.

A region's kernel splits itself along its cut, as any kernel does. It must need no other part of a
sharded array, or XLA would gather that. Only XLA knows the sharding of a value inside a program, so
an axis is taken to be sharded if it is as long as one that is known to be.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

from jax.sharding import NamedSharding, Sharding

from jaxext import _compat
from jaxext._compat import Eqn, Jaxpr
from jaxext._compiler.analysis.shards import splits
from jaxext._compiler.costs.choices import SMALL
from jaxext._compiler.ir.nodes import KernelIR
from jaxext.fusion._regions import Region
from jaxext.kernels._partition import can_split


def sharded_lengths(shape: tuple[int, ...], sharding: object) -> Iterator[int]:
    if isinstance(sharding, NamedSharding):
        for n, names in zip(shape, sharding.spec, strict=False):
            names = names if isinstance(names, tuple) else (names,)
            if math.prod(sharding.mesh.shape.get(name, 1) for name in names) > 1:
                yield n
    elif isinstance(sharding, Sharding) and not sharding.is_fully_replicated:
        yield from (n for n, own in zip(shape, sharding.shard_shape(shape), strict=True) if own < n)


def _marked_lengths(jaxpr: Jaxpr) -> Iterator[int]:
    """Those that the types or the constraints in a jaxpr say are sharded."""
    for eqn in _compat.equations(jaxpr):
        params = eqn.params
        given = params.get("out_shardings") or params.get("devices") or [params.get("sharding")]
        if eqn.primitive.name == "shard_map":
            given = [NamedSharding(params["mesh"], spec) for spec in params["out_specs"]]
        for k, x in enumerate(eqn.outvars):
            if _compat.is_plain_array(x.aval):
                own = getattr(x.aval, "sharding", None)
                for sharding in own, *(given[k : k + 1] if isinstance(given, tuple | list) else ()):
                    yield from sharded_lengths(_compat.shape_of(x), sharding)


def _places(eqn: Eqn) -> bool:
    if eqn.primitive.name == "jit":
        return not _compat.is_plain_call(eqn)
    if eqn.primitive.name == "reshard":  # JAX adds some that only give a constant its mesh.
        old, new = (_compat.spec_of(x[0]) for x in (eqn.invars, eqn.outvars))
        return (any(old) or any(new)) and old != new
    return eqn.primitive.name in ("device_put", "sharding_constraint")


class Shards(NamedTuple):
    """How some code lies on the devices.

    Attributes:
        devices: Those among which XLA splits it.
        lengths: Those of the axes that are sharded. With `None`, no kernel can split itself.
    """

    devices: int = 1
    lengths: frozenset[int] | None = frozenset()

    @classmethod
    def of(cls, jaxpr: Jaxpr, count: int, outside: Iterable[int] | None) -> Self:
        """`outside` has the sharded lengths of the whole program's arguments."""
        if count == 1:
            return cls()
        return cls(
            count, None if outside is None else frozenset([*outside, *_marked_lengths(jaxpr)])
        )

    def bar(self, eqn: Eqn) -> bool:
        """Whether an equation says where a value is to lie, which a kernel would lose."""
        inside = (x for jaxpr in _compat.inner_jaxprs(eqn) for x in _compat.equations(jaxpr))
        return self.devices > 1 and (_places(eqn) or any(map(_places, inside)))

    def allow(self, region: Region) -> bool:
        if self.devices == 1:
            return True
        if self.lengths is None or region.outer or self.bar(region.anchor):
            return False
        if any(x.piece.checks for x in region.members.values()):
            return False  # To raise an error, one device would take all the results.
        for x, axis in region.edges.items():
            shape = _compat.shape_of(x)
            if not self.lengths and region.length == 1 and math.prod(shape) > SMALL:
                return False  # Code outside may have sharded it.
            # Beside a cut, an axis of the same length is the same batch or a coincidence.
            whole = {n for n in shape if n != region.length or axis is None}
            if not self.lengths.isdisjoint(whole):
                return False
        return True

    def can_run(self, kernel: KernelIR) -> bool:
        """Whether a region's kernel splits itself, or has nothing that is sharded."""
        if kernel.programs > 1:
            return can_split(kernel) and bool(splits(kernel))
        lengths = (n for x in kernel.inputs if x.name != "tape" for n in x.shape)
        return not self.lengths or self.lengths.isdisjoint(lengths)


ONE_DEVICE = Shards()
