"""What `Stacked` and `BlockSeq` have in common."""

import abc
import dataclasses
import operator
from collections.abc import Callable, Mapping
from typing import Any, Generic, Self, TypeVar

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxext.axes._axis import Axis, as_axes
from jaxext.axes._trees import Selection, Sliced, is_array, slice_arguments
from jaxext.loops.interface import Remat, ScanCheckpointPolicy, as_policy
from jaxext.nn._state_dict import Numbered, from_state_dict, to_state_dict

M = TypeVar("M")
Unroll = int | bool | None


def _call(layer: PyTree, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
    return layer(*args, **kwargs)


class Layers(Numbered, Generic[M]):
    """A sequence of layers along the axis `Block`.

    Extra arguments to `fold`, `scan` and `vmap` follow the rule of `jx.scan`: each layer gets its
    own slice of a named array that has the axis, and of an unnamed array of rank 1 or more.
    `is_scanned`, a bool or a function of a leaf, rejects those that all layers take whole.
    """

    Block: eqx.AbstractVar[Axis]

    @classmethod
    def init(
        cls,
        Block: Axis,
        module: Any,
        *,
        gradient_checkpointing: Remat = False,
        prevent_cse: bool | None = None,
    ) -> Callable[..., Self]:
        """A function that builds one layer for each position along `Block`.

        It passes its arguments to `module.init`, or to `module` if that has no `init`, sliced as
        in `jx.vmap`. So give it one key for each layer: `key=jax.random.split(key, Block.size)`.
        `gradient_checkpointing` takes whatever `remat` of `jx.scan` does.
        """
        (axis,) = as_axes(Block)
        policy = as_policy(gradient_checkpointing)
        if prevent_cse is not None:
            policy = dataclasses.replace(policy, prevent_cse=prevent_cse)
        build: Callable = getattr(module, "init", module)
        if not callable(build):
            raise TypeError(
                f"`module` must be a class or a function that makes one, got {module!r}."
            )

        def make(*args: PyTree, **kwargs: PyTree) -> Self:
            for x in filter(is_array, jax.tree.leaves((args, kwargs))):
                if not x.ndim and jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
                    raise ValueError(
                        "A single PRNG key would make every layer the same. "
                        f"Pass jax.random.split(key, {axis.size})."
                    )
            sliced = slice_arguments(axis, args, kwargs, True, build)
            return cls._build(build, sliced, Block, policy)

        return make

    @classmethod
    @abc.abstractmethod
    def _build(
        cls, build: Callable[..., M], sliced: Sliced, Block: Axis, policy: ScanCheckpointPolicy
    ) -> Self: ...

    @abc.abstractmethod
    def scan_via(
        self, fn: Callable, *, unroll: Unroll = None, is_scanned: Selection = True
    ) -> Callable:
        """`scan`, with `fn(layer, carry, *args, **kwargs)` in place of calling the layer."""

    @abc.abstractmethod
    def vmap_via(self, fn: Callable, *, is_scanned: Selection = True) -> Callable:
        """`vmap`, with `fn(layer, *args, **kwargs)` in place of calling the layer."""

    @abc.abstractmethod
    def _layer(self, index: Array | int) -> M: ...

    @property
    def Layers(self) -> Axis:
        """Another name for `Block`."""
        return self.Block

    def fold_via(
        self, fn: Callable, *, unroll: Unroll = None, is_scanned: Selection = True
    ) -> Callable:
        """`fold`, with `fn(layer, carry, *args, **kwargs)` in place of calling the layer."""
        scan = self.scan_via(
            lambda *args, **kwargs: (fn(*args, **kwargs), None),
            unroll=unroll,
            is_scanned=is_scanned,
        )
        return lambda init, /, *args, **kwargs: scan(init, *args, **kwargs)[0]

    def fold(
        self,
        init: PyTree,
        /,
        *args: PyTree,
        unroll: Unroll = None,
        is_scanned: Selection = True,
        **kwargs: PyTree,
    ) -> PyTree:
        """Pass a carry through the layers in turn: `carry = layer(carry, *args, **kwargs)`."""
        return self.fold_via(_call, unroll=unroll, is_scanned=is_scanned)(init, *args, **kwargs)

    def scan(
        self,
        init: PyTree,
        /,
        *args: PyTree,
        unroll: Unroll = None,
        is_scanned: Selection = True,
        **kwargs: PyTree,
    ) -> tuple[PyTree, PyTree]:
        """Like `fold`, for layers that return `(carry, output)`. The outputs are stacked."""
        return self.scan_via(_call, unroll=unroll, is_scanned=is_scanned)(init, *args, **kwargs)

    def vmap(self, /, *args: PyTree, is_scanned: Selection = True, **kwargs: PyTree) -> PyTree:
        """Call every layer on the arguments, independently, and stack the results."""
        return self.vmap_via(_call, is_scanned=is_scanned)(*args, **kwargs)

    def get_layer(self, index: int) -> M:
        """Layer `index`, as a module of its own. A negative index counts from the end."""
        if not isinstance(index, jax.core.Tracer):
            index = operator.index(index)
            if not -self.Block.size <= index < self.Block.size:
                raise IndexError(f"`index` is {index}, but there are {self.Block.size} layers.")
        return self._layer(index)

    def unstacked(self) -> tuple[M, ...]:
        """Every layer, as a module of its own."""
        return tuple(self._layer(index) for index in range(self.Block.size))

    def to_state_dict(self, prefix: str | None = None) -> dict[str, Array]:
        """The arrays of the layers, under keys such as `"prefix.0.mlp.weight"`."""
        return to_state_dict(self, prefix)

    def from_state_dict(self, state_dict: Mapping[str, object], prefix: str | None = None) -> Self:
        """A copy of this module that holds the arrays of `state_dict`."""
        return from_state_dict(self, state_dict, prefix)
