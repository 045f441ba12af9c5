"""Find the edges of a tile, where a mask that depends only on the position changes.

A rolled or padded tile is read under such masks. Between its edges they are constant, so a nest
that treats the edges apart needs no mask for the rest.
"""

import functools
import itertools
import operator
from collections.abc import Container, Iterable

import numpy as np
from jaxtyping import Bool

from jaxext._compiler.analysis.work import vector_axis
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.nodes import Value
from jaxext._compiler.ir.types import Shape

#: Each is an axis, and the first position after a change along it.
Edges = frozenset[tuple[int, int]]
_COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"
#: The edges of a smaller tile are most of it, and those of a shorter row are much of its time.
_LEAST_CELLS, _LEAST_ROW = 128, 64


def _changes(axis: int, flags: Bool[np.ndarray, " positions"]) -> Edges:
    return frozenset((axis, int(k) + 1) for k in np.flatnonzero(np.diff(flags)))


def _compared(op: nodes.MapOp) -> Edges | None:
    """The edges of a comparison of positions along one axis with a number."""
    affines = [x.affine for x in op.args if x.affine and not x.affine.symbols]
    if op.fn not in _COMPARISONS or len(affines) != 2:
        return None
    gap = affines[0] + affines[1] * -1
    if len(gap.strides) != 1:
        return None
    ((axis, stride),) = gap.strides
    gaps = gap.const + stride * np.arange(op.result.shape[axis])
    return _changes(axis, getattr(operator, op.fn)(gaps, 0))


def is_box(x: Value, depth: int = 4) -> bool:
    """Whether a mask is made of a few such comparisons."""
    if x.dtype != np.bool_ or not depth or not isinstance(x.op, nodes.MapOp | nodes.ViewOp):
        return False
    if isinstance(x.op, nodes.MapOp) and _compared(x.op) is not None:
        return True
    return all(is_box(y, depth - 1) for y in x.op.args)


def is_padded(x: Value) -> bool:
    """Whether a tile has long rows, and is a plain load everywhere but at its edges."""
    if not isinstance(op := x.op, nodes.LoadOp) or not op.place.mask or op.place.indices:
        return False
    is_long = x.shape[vector_axis(x.shape)] >= _LEAST_ROW
    return is_long and is_box(op.place.mask) and (op.other.size == 1 or is_padded(op.other))


def _moving(strides: Iterable[int]) -> tuple[int, int] | None:
    """The axis along which a dimension moves and its stride, if there is just one."""
    found = [(a, stride) for a, stride in enumerate(strides) if stride]
    return found[0] if len(found) == 1 else None


class Interiors:
    """It looks into all values but the `stored` ones."""

    def __init__(self, stored: Container[Value]) -> None:
        self._stored, self._edges = stored, functools.cache(self._find)

    def _find(self, x: Value) -> Edges:
        op = x.op
        if isinstance(op, nodes.MapOp) and (compared := _compared(op)) is not None:
            return compared
        if not isinstance(op, nodes.MapOp | nodes.LoadOp | nodes.ViewOp):
            return frozenset()
        found = frozenset().union(*(self._edges(y) for y in op.operands if y not in self._stored))
        if isinstance(op, nodes.ViewOp):
            dims = op.access.dims
            moves = ((_moving(dims[d].strides), k - dims[d].offset) for d, k in found)
            found = frozenset(
                (m[0], -(-k // m[1]) if m[1] > 0 else k // m[1] + 1) for m, k in moves if m
            )
        elif isinstance(op, nodes.LoadOp) and not op.place.is_inside:
            for dim, size in zip(op.place.access.dims, op.place.buffer.shape, strict=True):
                if not dim.dynamic and (move := _moving(dim.strides)):
                    cells = dim.offset + move[1] * np.arange(x.shape[move[0]])
                    found |= _changes(move[0], (cells >= 0) & (cells < size))
        return found

    def of(self, values: Iterable[Value], shape: Shape) -> dict[int, range]:
        """For a nest that computes some values, the longest stretch with no edge along each axis
        that has any. The nest may lack their axes of length 1, or have more."""
        if np.prod(shape) < _LEAST_CELLS:
            return {}
        axes, ends = [a for a, n in enumerate(shape) if n > 1], dict[int, set[int]]()
        for x in values:
            own = [a for a, n in enumerate(x.shape) if n > 1]
            if [x.shape[a] for a in own] == [shape[a] for a in axes]:
                for a, k in self._edges(x):
                    if 0 < k < x.shape[a]:
                        ends.setdefault(axes[own.index(a)], {0, x.shape[a]}).add(k)
        stretches = {
            a: itertools.starmap(range, itertools.pairwise(sorted(x))) for a, x in ends.items()
        }
        found = {a: max(x, key=len) for a, x in stretches.items()}
        return {a: x for a, x in found.items() if 2 * len(x) > shape[a]}
