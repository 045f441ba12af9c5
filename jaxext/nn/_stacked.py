"""`Stacked`: layers of one shape, held as one module and run as one compiled loop."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxext.axes._axis import Axis, position
from jaxext.axes._placement import resharded_along
from jaxext.axes._trees import (
    Label,
    Selection,
    Sliced,
    check_selection,
    is_array,
    is_named,
    slice_arguments,
)
from jaxext.axes._vmap import map_sliced
from jaxext.loops.interface import Options, Remat, ScanCheckpointPolicy, as_policy, scan_sliced
from jaxext.nn._layers import Layers, M, Unroll
from jaxext.nn._state_dict import mesh_sharding, placed_like


class Stacked(Layers[M]):
    """Layers whose arrays are stacked along `Block`. Compile time does not grow with their number.

    ```python
    import equinox as eqx

    Layer = jx.Axis("layer", 12)
    make = jx.nn.Stacked.init(Layer, eqx.nn.Linear, gradient_checkpointing="nested")
    layers = make(4, 4, key=jax.random.split(jax.random.key(0), Layer.size))
    y = layers.fold(jnp.ones(4))
    ```
    """

    stacked: M
    Block: Axis = eqx.field(static=True)  # pyright: ignore[reportIncompatibleVariableOverride]
    gradient_checkpointing: ScanCheckpointPolicy = eqx.field(static=True)

    def __init__(self, stacked: M, Block: Axis, gradient_checkpointing: Remat = False) -> None:
        self.stacked = stacked
        self.Block = Block
        self.gradient_checkpointing = as_policy(gradient_checkpointing)

    @classmethod
    def _build(
        cls, build: Callable[..., M], sliced: Sliced, Block: Axis, policy: ScanCheckpointPolicy
    ) -> Self:
        return cls(map_sliced(build, sliced), Block, policy)

    def _sliced(
        self, fn: Callable, skip: int, args: PyTree, kwargs: PyTree, is_scanned: Selection
    ) -> Sliced:
        check_selection(is_scanned, "is_scanned")
        args = (self.stacked, *args)
        return slice_arguments(self.Block, args, kwargs, is_scanned, fn, skip, always=["stacked"])

    def scan_via(
        self, fn: Callable, *, unroll: Unroll = None, is_scanned: Selection = True
    ) -> Callable:
        options = Options(self.gradient_checkpointing, unroll=1 if unroll is None else unroll)

        def body(carry: PyTree, layer: M, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
            return fn(layer, carry, *args, **kwargs)

        return lambda init, /, *args, **kwargs: scan_sliced(
            body, init, self._sliced(fn, 2, args, kwargs, is_scanned), options
        )

    def vmap_via(self, fn: Callable, *, is_scanned: Selection = True) -> Callable:
        return lambda *args, **kwargs: map_sliced(fn, self._sliced(fn, 1, args, kwargs, is_scanned))

    def _dimension(self, leaf: Any) -> int | None:
        """Where `leaf` has the layer axis, or None if the layers share it."""
        array = leaf.array if is_named(leaf) else leaf
        if not is_array(array) and not isinstance(array, jax.ShapeDtypeStruct):
            return None
        if is_named(leaf):
            return position(leaf.axes, self.Block, "a stacked array")
        return 0 if array.shape else None

    def _without_axis(self, remove: Callable[[Any, int], Any]) -> M:
        def one(leaf: Any) -> PyTree:
            dim = self._dimension(leaf)
            if dim is None:
                return leaf
            label = Label.of(leaf).without(self.Block.name)
            return label.wrap(remove(leaf.array if is_named(leaf) else leaf, dim))

        return jax.tree.map(one, self.stacked, is_leaf=is_named)

    def _layer(self, index: Array | int) -> M:
        def take(x: Array, dim: int) -> Array:
            return resharded_along(jnp.asarray(x), dim, ())[(*[slice(None)] * dim, index)]

        return self._without_axis(take)

    def _templates(self) -> Sequence[M]:
        def template(x: jax.ShapeDtypeStruct, dim: int) -> jax.ShapeDtypeStruct:
            if sharding := mesh_sharding(x):
                spec = tuple(sharding.spec)
                sharding = sharding.update(spec=jax.P(*spec[:dim], *spec[dim + 1 :]))
            shape = x.shape[:dim] + x.shape[dim + 1 :]
            return jax.ShapeDtypeStruct(shape, x.dtype, sharding=sharding)

        return [self._without_axis(template)] * self.Block.size

    def _with_layers(self, layers: Sequence[M]) -> Self:
        def join(path: jax.tree_util.KeyPath, old: PyTree, *parts: Any) -> PyTree:
            dim = self._dimension(old)
            arrays = [part.array if is_named(part) else part for part in parts]
            if dim is not None:
                like = old.array if is_named(old) else old
                return Label.of(old).wrap(placed_like(jnp.stack(arrays, dim), like))
            if is_array(arrays[0]) and not all(jnp.array_equal(arrays[0], a) for a in arrays):
                raise ValueError(
                    f"The layers share stacked{jax.tree_util.keystr(path)}, which lacks the axis "
                    f"{self.Block.name!r}, but the state dict has different values for it."
                )
            return parts[0]

        if not layers:
            return self
        stacked = jax.tree.map_with_path(join, self.stacked, *layers, is_leaf=is_named)
        return eqx.tree_at(lambda module: module.stacked, self, stacked)
