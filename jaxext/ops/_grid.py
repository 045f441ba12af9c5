"""A grid whose axes have names, so that a kernel reads the same for any number of pieces."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
from jaxtyping import Array, Bool, Int

from jaxext.kernels import BlockSpec
from jaxext.ops._blocks import span
from jaxext.ops._pieces import AxisPieces
from jaxext.primitives import cdiv, program_id

#: What a program sees of an array's dimensions:
#: - a name: its own element of a dimension for each grid axis of that name
#: - a name and a size: its own block of one dimension
#: - a name and a function: the element that the function gives for its id
#: - `None`: all of one dimension
Seen = str | tuple[str, int] | tuple[str, Callable[[Array], Array]] | None


@dataclasses.dataclass(frozen=True)
class Grid:
    """Several axes may have one name, and a name may have no axis."""

    names: tuple[str, ...]
    shape: tuple[int, ...]

    @staticmethod
    def of(**sizes: Sequence[int]) -> "Grid":
        names = tuple(name for name, axes in sizes.items() for _ in axes)
        return Grid(names, tuple(n for axes in sizes.values() for n in axes))

    def _axes(self, name: str) -> list[int]:
        return [axis for axis, other in enumerate(self.names) if other == name]

    def ids(self, name: str) -> list[Array]:
        """This program's place along the axes of a name."""
        return [program_id(axis) for axis in self._axes(name)]

    def spec(self, x: Array | jax.ShapeDtypeStruct | None, *seen: Seen) -> BlockSpec | None:
        """Dimensions after those of `seen` are whole, and one of size 1 is broadcast."""
        if x is None:
            return None
        dims: list[tuple[int | None, int | Callable[[Array], Array] | None]] = []
        for item in seen:
            if item is None:
                dims.append((None, x.shape[len(dims)]))
            elif isinstance(item, str):
                dims += [(axis, None) for axis in self._axes(item)]
            else:
                dims += [(axis, item[1]) for axis in self._axes(item[0])]
        dims += [(None, size) for size in x.shape[len(dims) :]]
        if all(axis is None for axis, _ in dims):
            return None

        def index(*ids: Array) -> tuple[Array | int, ...]:
            found: list[Array | int] = []
            for (axis, how), size in zip(dims, x.shape, strict=True):
                if axis is None or size == 1:
                    found.append(0)
                else:
                    found.append(how(ids[axis]) if callable(how) else ids[axis])
            return tuple(found)

        pairs = zip(dims, x.shape, strict=True)
        block = [min(how, size) if isinstance(how, int) else None for (_, how), size in pairs]
        return BlockSpec(tuple(block), index)


def shape_of_grid(*_: object, grid: Grid, **__: object) -> tuple[int, ...]:
    """The `grid` of a kernel that is called with one."""
    return grid.shape


def row_grid(rows: AxisPieces, block: int, columns: AxisPieces | None = None) -> Grid:
    """One program for each `block` rows of each piece."""
    outer = columns.outer if columns else ()
    return Grid.of(rows=rows.outer, columns=outer, block=[cdiv(rows.length, block)])


def my_rows(
    grid: Grid, block: int, rows: int
) -> tuple[Int[Array, " block"], Bool[Array, " block"]]:
    """This program's rows within its piece, and which of them exist."""
    return span(grid.ids("block")[0], block, rows)
