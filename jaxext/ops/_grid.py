"""A grid whose axes have names, so that a kernel reads the same for any number of pieces."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jaxtyping import Array, Bool, Int, PyTree

from jaxext.kernels import BlockSpec, Kernel, kernel
from jaxext.ops._blocks import span
from jaxext.ops._pieces import AxisPieces
from jaxext.primitives import cdiv, program_id

#: A layout says in words what a program sees of an array's leading dimensions:
#: - the name of some grid axes: its own element of one dimension for each of those axes
#: - `block`: its own block of one dimension
#: - `:`: all of one dimension
Layout = str


@dataclasses.dataclass(frozen=True)
class Grid:
    """Several axes may have one name, and a name may have no axis. Along the axis that is named
    `block`, each program takes `block` elements."""

    names: tuple[str, ...]
    shape: tuple[int, ...]
    block: int = 1

    @staticmethod
    def of(**sizes: Sequence[int]) -> "Grid":
        names = tuple(name for name, axes in sizes.items() for _ in axes)
        return Grid(names, tuple(n for axes in sizes.values() for n in axes))

    def in_blocks(self, length: int, block: int) -> "Grid":
        """The grid with a last axis, which has a program for each block of this length."""
        return Grid((*self.names, "block"), (*self.shape, cdiv(length, block)), block)

    def _axes(self, name: str) -> list[int]:
        return [axis for axis, other in enumerate(self.names) if other == name]

    def ids(self, name: str) -> list[Array]:
        """This program's position along the axes of a name."""
        return [program_id(axis) for axis in self._axes(name)]

    def my_rows(self, rows: int) -> tuple[Int[Array, " block"], Bool[Array, " block"]]:
        """This program's rows within its piece, and which of them exist."""
        return span(self.ids("block")[0], self.block, rows)

    def spec(self, x: Array | None, layout: Layout, **shared: int) -> BlockSpec | None:
        """Dimensions after those of the layout are whole, and one of size 1 is broadcast.

        With `heads=4`, four neighbouring programs along `heads` see the same element.
        """
        axes: list[int | None] = []
        for word in layout.split():
            axes += [None] if word == ":" else self._axes(word)
        if x is None or all(axis is None for axis in axes):
            return None
        dims = list(zip(axes + [None] * (x.ndim - len(axes)), x.shape, strict=True))

        def extent(axis: int | None, size: int) -> int | None:
            if axis is None:
                return size
            return min(self.block, size) if self.names[axis] == "block" else None

        def index(ids: Sequence[Array], axis: int | None, size: int) -> Array | int:
            if axis is None or size == 1:
                return 0
            count = shared.get(self.names[axis], 1)
            return ids[axis] // count if count > 1 else ids[axis]

        block = tuple(extent(*dim) for dim in dims)
        return BlockSpec(block, lambda *ids: tuple(index(ids, *dim) for dim in dims))


def row_grid(rows: AxisPieces, block: int, columns: AxisPieces | None = None) -> Grid:
    """One program for each `block` rows of each piece."""
    outer = columns.outer if columns else ()
    return Grid.of(rows=rows.outer, columns=outer).in_blocks(rows.length, block)


def on_grid(
    *inputs: Layout, out: Layout, like_input: int | None = None, **settings: Any
) -> Callable[[Callable[..., None]], Kernel]:
    """`kernel`, with a layout for each input and one for the outputs. `settings` go to `kernel`.

    A call passes the keyword `grid`. It passes the outputs' types as the keyword `like`, unless
    the output has the type of the input at the position `like_input`.
    """

    def out_shape(*arrays: Array, like: PyTree = None, **_: object) -> PyTree:
        return like if like_input is None else arrays[like_input]

    def in_specs(*arrays: Array, grid: Grid, **_: object) -> PyTree:
        return [grid.spec(x, layout) for x, layout in zip(arrays, inputs, strict=True)]

    def out_specs(*arrays: Array, grid: Grid, **static: object) -> PyTree:
        return jax.tree.map(lambda x: grid.spec(x, out), out_shape(*arrays, **static))

    settings = {"in_specs": in_specs, "out_specs": out_specs} | settings
    return kernel(out_shape=out_shape, grid=lambda *_, grid, **__: grid.shape, **settings)
