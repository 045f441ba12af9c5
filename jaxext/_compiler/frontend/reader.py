"""Walk a jaxpr, with a value or a ref of the IR for each of its variables."""

import abc
import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jaxtyping import Array

from jaxext import _compat
from jaxext._compat import AbstractRef, Aval, Eqn, Jaxpr, core
from jaxext._compiler.frontend import keys
from jaxext._compiler.frontend.blocks import BlockRef, Ref
from jaxext._compiler.ir.builder import Builder
from jaxext._compiler.ir.nodes import Buffer, Value
from jaxext._compiler.ir.primitive import raw
from jaxext._compiler.ir.source import source_line
from jaxext.primitives import grid

Item = Value | Ref


def as_values(items: Sequence[Item]) -> list[Value]:
    """Items that JAX's own types show to be no refs."""
    values = [x for x in items if isinstance(x, Value)]
    assert len(values) == len(items)
    return values


@functools.lru_cache(maxsize=4096)
def _trace(fn: Callable, types: tuple[Aval, ...], x64: bool) -> Jaxpr:
    # With the widest grid, a custom rule that asks for its position gets the importer's error.
    with _compat.internal_tracing(), grid.tracing_grid((1,) * 64):
        return jax.make_jaxpr(fn)(*types)


#: `functools.partial`, but equal arguments give the same function, so that its trace is reused.
specialize: Callable[..., Callable] = functools.lru_cache(maxsize=4096)(functools.partial)


def trace(fn: Callable, *args: Item) -> Jaxpr:
    """The jaxpr of a function of tiles and refs."""
    types = []
    for x in args:
        aval = core.ShapedArray(x.shape, (x.buffer if isinstance(x, BlockRef) else x).dtype)
        types.append(aval if isinstance(x, Value) else AbstractRef(aval))
    return _trace(fn, tuple(types), jax.dtypes.canonicalize_dtype(np.int64) == np.int64)


class Reader(abc.ABC):
    """What the rule for a primitive may use.

    Attributes:
        backend: `debug` gets range checks, and `triton` gets hints.
        located: Whether equations are the user's, so that their lines count.
        read_only: The buffers that no program writes.
        lengths: For each axis of the grid whose size is traced, the input that holds it.
    """

    def __init__(self, b: Builder, backend: str | None = None) -> None:
        self.b, self.backend = b, backend
        self.located = self.in_library = False
        self.read_only: set[Buffer] = set()
        self.lengths: dict[int, Buffer] = {}

    @abc.abstractmethod
    def equation(self, eqn: Eqn, args: list[Item]) -> Sequence[Item]: ...

    def test(self, go: Value) -> tuple[Value, Value]:
        """Whether a `while` loop goes on, and for which elements. Under `vmap` each has a test."""
        return self.b.reduce("or", go, range(len(go.shape))), go

    def apply(self, fn: Callable, *args: Item) -> list[Value]:
        """Build what a JAX function does. Its results come back as a flat list."""
        located, self.located = self.located, False
        results = self.run(trace(fn, *args), args)
        self.located = located
        return as_values(results)

    def run(
        self, jaxpr: Jaxpr, args: Sequence[Item], consts: Sequence[Item] | None = None
    ) -> list[Item]:
        jaxpr, own = _compat.open_jaxpr(jaxpr)
        consts = [self.constant(x) for x in own] if consts is None else consts
        env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

        def read(atom: core.Atom) -> Item:
            if isinstance(atom, core.Literal):
                return self.b.const(np.asarray(atom.val), keys.raw_type(atom.aval).dtype)
            return env[atom]

        for eqn in jaxpr.eqns:
            self.b.step()
            if self.located and not self.in_library:
                self.b.source = eqn.source_info.traceback
            results = self.equation(eqn, [read(x) for x in eqn.invars])
            if eqn.outvars:
                env.update(zip(eqn.outvars, results, strict=True))
        return [read(x) for x in jaxpr.outvars]

    def constant(self, x: Array) -> Value:
        if isinstance(x, core.Tracer):
            raise TypeError(
                f"The derivative rule of the function at {source_line(self.b.source)} closes over "
                "a traced value. Pass that value to the function as an argument."
            )
        x = raw(x)
        return self.b.const(np.asarray(x), jax.typeof(x).dtype)


#: How to import one primitive.
ImportRule = Callable[[Reader, Eqn, list[Item]], Sequence[Item]]
