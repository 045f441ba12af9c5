"""Follow the signs of the vectors of an `eigh`, `svd` or `qr`, to prove that they cancel.

Each vector has a sign that LAPACK happens to pick, or a phase if it is complex. A cell of a later
value is some number that does not depend on those, times a power of each. If all the powers are 0
wherever the values leave the operations that are known here, any signs give the same results.
"""

import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, Shaped

from jaxext._compat import Eqn, core, is_plain_array, shape_of
from jaxext._compiler.frontend.linalg import MAX_SIDE
from jaxext._compiler.ir.types import Shape
from jaxext._jaxprs.flat import Flat, needed, variables
from jaxext._jaxprs.masks import pick

#: The most cells that are told apart in one value, and the highest power.
_MOST_CELLS, _HIGHEST = MAX_SIDE**3, 2**10
_Cells = Int[np.ndarray, "*cells powers"]
_Numbers = Shaped[np.ndarray, "..."]
#: The results that hold vectors, with the axis that numbers those and the power of their signs.
_VECTORS = {
    "eigh": [(0, -1, 1)],
    "qr": [(0, -1, 1), (1, -2, -1)],
    "svd": [(1, -1, 1), (2, -2, -1)],
}
#: Enough to compute an identity matrix, or the indices of a diagonal.
_ON_INTEGERS: dict[str, Callable[..., _Numbers]] = {
    "add": np.add,
    "eq": np.equal,
    "lt": np.less,
    "select_n": lambda which, *cases: np.choose(which, cases, mode="clip"),
}


class _Shows(Exception):
    """The signs may change a result."""


class _Powers(NamedTuple):
    """Those of each cell of a value.

    Attributes:
        cells: It broadcasts to the value, but for a last axis. That has the power of each sign,
            and then a number that is positive if the cell is zero, and so has any powers.
        batch: The axes along which the signs differ, as each matrix has its own. It is `None` if
            all the powers are 0.
    """

    cells: _Cells
    batch: tuple[int, ...] | None = None

    def moved(self, axes: Sequence[int | None], rank: int) -> "_Powers":
        """With each axis in a new place. One of length 1 may have none."""
        shape, kept = [1] * rank, sorted((k, a) for a, k in enumerate(axes) if k is not None)
        for k, a in kept:
            shape[k] = self.cells.shape[a]
        cells = np.moveaxis(self.cells, [a for _, a in kept], range(len(kept)))
        places = {a: k for k, a in kept}
        batch = self.batch and tuple(places[a] for a in self.batch)
        return _Powers(cells.reshape(*shape, -1), batch)

    def apart_from_batch(self, axes: Iterable[int]) -> _Cells:
        if not set(axes).isdisjoint(self.batch or ()):
            raise _Shows
        return self.cells


def _plain(is_zero: _Numbers) -> _Powers:
    return _Powers(is_zero[..., None] * np.eye(MAX_SIDE + 1, dtype=int)[-1])


def _together(xs: Sequence[_Powers]) -> tuple[_Cells, tuple[int, ...] | None]:
    """Their cells along a new first axis, and their batch."""
    batch, *others = {x.batch for x in xs} - {None} or [None]
    if others or math.prod(np.broadcast_shapes(*(x.cells.shape for x in xs))[:-1]) > _MOST_CELLS:
        raise _Shows
    return np.stack(np.broadcast_arrays(*(x.cells for x in xs))), batch


def _product(*xs: _Powers) -> _Powers:
    cells, batch = _together(xs)
    return _Powers(cells.sum(0), batch)


def _raised(x: _Powers, exponent: int) -> _Powers:
    return x._replace(cells=x.cells * [*[exponent] * MAX_SIDE, exponent > 0])


def _padded(x: _Powers, fill: _Powers, config: Sequence[Sequence[int]], shape: Shape) -> _Powers:
    axes = [a for a, sides in enumerate(config) if any(sides)]
    sizes = [n if a in axes else x.cells.shape[a] for a, n in enumerate(shape)]
    if fill.batch is not None or math.prod(sizes) > _MOST_CELLS:
        raise _Shows
    cells, spans = np.tile(fill.cells, (*sizes, 1)), zip(sizes, config, strict=True)
    at = tuple(slice(low, n - high, gap + 1) for n, (low, high, gap) in spans)
    cells[at] = x.apart_from_batch(axes)
    return x._replace(cells=cells)


def _is_on_arrays(eqn: Eqn) -> bool:
    atoms = *eqn.invars, *eqn.outvars
    return len(eqn.outvars) == 1 and all(is_plain_array(x.aval) for x in atoms)


def _constants(flat: Flat) -> dict[core.Var, _Numbers]:
    """The values of small arrays of constants. Each has the rank of its array, and broadcasts."""
    found: dict[core.Var, _Numbers] = {}
    for eqn in flat.eqns:
        name, params, args = eqn.primitive.name, eqn.params, [_known(x, found) for x in eqn.invars]
        xs = [x for x in args if x is not None]
        if len(xs) < len(args) or not _is_on_arrays(eqn):
            continue
        shape, dtype = shape_of(y := eqn.outvars[0]), getattr(y.aval, "dtype", None)
        if name == "broadcast_in_dim":
            sizes = dict(zip(params["broadcast_dimensions"], xs[0].shape, strict=True))
            found[y] = xs[0].reshape([sizes.get(a, 1) for a in range(len(shape))])
        elif math.prod(shape) > _MOST_CELLS:
            continue
        elif name == "iota" and dtype in (np.int32, np.int64):
            found[y] = np.indices(shape, sparse=True)[params["dimension"]]
        elif name == "convert_element_type" and np.isin(xs[0], (0, 1)).all():
            found[y] = (xs[0] != 0).astype(int)
        elif name == "concatenate":
            parts = map(np.broadcast_to, xs, map(shape_of, eqn.invars))
            found[y] = np.concatenate(list(parts), params["dimension"])
        elif name in _ON_INTEGERS and all(_is_small_integer(x) for x in xs):
            found[y] = np.asarray(_ON_INTEGERS[name](*(x.astype(int) for x in xs)))
    return found


def _is_small_integer(x: _Numbers) -> bool:
    """Whether no sum of two such arrays wraps or rounds, in any dtype of a byte or more."""
    return x.dtype.kind in "biu" and bool((abs(x.astype(float)) < 64).all())


def _known(x: core.Atom, constants: dict[core.Var, _Numbers]) -> _Numbers | None:
    if isinstance(x, core.Var):
        return constants.get(x)
    return None if shape_of(x) or (y := np.asarray(x.val)).dtype.kind not in "biufc" else y


class _Follower:
    """`period` is 2 for signs, and 0 for phases."""

    def __init__(self, constants: dict[core.Var, _Numbers], period: int) -> None:
        self.constants, self.period, self.powers = constants, period, dict[core.Var, _Powers]()

    def read(self, x: core.Atom, rank: int) -> _Powers:
        """An operand, which has that `rank` if it is a scalar."""
        if not isinstance(x, core.Var) or (found := self.powers.get(x)) is None:
            known = _known(x, self.constants)
            found = _plain(np.zeros([1] * len(shape_of(x)), bool) if known is None else known == 0)
        return found if shape_of(x) else found.moved((), rank)

    def is_signed(self, atoms: Iterable[core.Atom]) -> bool:
        return any(x in self.powers and self.powers[x].batch is not None for x in variables(atoms))

    def reduced(self, cells: _Cells) -> _Cells:
        powers, is_zero = cells[..., :-1], cells[..., -1:] > 0
        powers = np.where(is_zero, 0, powers % self.period if self.period else powers)
        if abs(powers).max(initial=0) > _HIGHEST:
            raise _Shows
        return np.concatenate([powers, is_zero], -1)

    def common(self, cells: _Cells, axes: tuple[int, ...]) -> _Cells:
        """Those of a sum or a choice along some axes, whose terms must agree."""
        cells = self.reduced(cells)
        is_zero = cells[..., -1:] > 0
        found = np.where(is_zero, -_HIGHEST, cells).max(axes, keepdims=True)
        if (~is_zero & (cells != found)).any():
            raise _Shows
        found[..., -1] = is_zero.all(axes, keepdims=True)[..., 0]
        return self.reduced(found)

    def either(self, *xs: _Powers) -> _Powers:
        cells, batch = _together(xs)
        return _Powers(self.common(cells, (0,))[0], batch)

    def total(self, x: _Powers, axes: Collection[int]) -> _Powers:
        kept = [a for a in range(x.cells.ndim - 1) if a not in axes]
        found = _Powers(self.common(x.apart_from_batch(axes), tuple(axes)), x.batch)
        places = [kept.index(a) if a in kept else None for a in range(x.cells.ndim - 1)]
        return found.moved(places, len(kept))

    def dot(self, eqn: Eqn, rank: int) -> _Powers:
        (summed, batch), factors = eqn.params["dimension_numbers"], []
        free, every = iter(range(len(batch[0]), rank)), rank + len(summed[0])
        for x, own, shared in zip(eqn.invars, summed, batch, strict=True):
            places = {a: k for k, a in (*enumerate(shared), *enumerate(own, rank))}
            axes = [places[a] if a in places else next(free) for a in range(len(shape_of(x)))]
            factors.append(self.read(x, 0).moved(axes, every))
        return self.total(_product(*factors), range(rank, every))

    def scatter(self, eqn: Eqn, x: _Powers, shape: Shape) -> _Powers:
        """For single cells at constant places, which get values that have no powers."""
        numbers, table = eqn.params["dimension_numbers"], _known(eqn.invars[1], self.constants)
        axes = numbers.scatter_dims_to_operand_dims
        if table is None or not axes or not set(axes) <= set(numbers.inserted_window_dims):
            raise _Shows
        sizes = [n if a in axes else 1 for a, n in enumerate(shape)]
        at = np.broadcast_to(table, shape_of(eqn.invars[1])).reshape(-1, len(axes)).astype(int)
        if math.prod(sizes) > _MOST_CELLS or ((at < 0) | (at >= np.take(shape, axes))).any():
            raise _Shows
        is_missed, columns = np.ones(sizes, bool), dict(zip(axes, at.T, strict=True))
        is_missed[tuple(columns.get(a, 0) for a in range(len(shape)))] = False
        return self.either(x, _plain(is_missed))

    def result(self, eqn: Eqn) -> _Powers:
        name, params, shape = eqn.primitive.name, eqn.params, shape_of(eqn.outvars[0])
        xs, old = [self.read(x, len(shape)) for x in eqn.invars], shape_of(eqn.invars[0])
        x, dtype = xs[0], str(getattr(eqn.outvars[0].aval, "dtype", ""))
        if not dtype.startswith(("float32", "float64", "complex")) or not math.prod((*shape, *old)):
            raise _Shows
        is_real = self.period or not self.is_signed(eqn.invars)  # Whether its factor is.
        match name:
            case "copy" | "neg" | "sign" | "stop_gradient":
                return x
            case "convert_element_type" if is_real or dtype.startswith("complex"):
                return x
            case "real" | "imag" if is_real:
                return x
            case "complex" if is_real:
                return self.either(*xs)
            case "conj":
                return x._replace(cells=x.cells * [*[-1] * MAX_SIDE, 1])
            case "abs":
                return _plain(x.cells[..., -1] > 0)
            case "add" | "add_any" | "sub":
                return self.either(*xs)
            case "mul":
                return _product(*xs)
            case "div":
                return _product(x, _raised(xs[1], -1))
            case "square" | "integer_pow" if abs(exponent := params.get("y", 2)) <= _HIGHEST:
                return _raised(x, exponent)
            case "select_n" if (which := _known(eqn.invars[0], self.constants)) is not None:
                cases = (_product(y, _plain(which != k)) for k, y in enumerate(xs[1:]))
                if set(which.flat) <= set(range(len(xs) - 1)):
                    return self.either(*cases)
            case "select_n":
                return self.either(*xs[1:])
            case "reduce_sum":
                return self.total(self.read(eqn.invars[0], 0), params["axes"])
            case "dot_general":
                return self.dot(eqn, len(shape))
            case "transpose":
                return x.moved(np.argsort(params["permutation"]).tolist(), len(shape))
            case "broadcast_in_dim":
                return self.read(eqn.invars[0], 0).moved(params["broadcast_dimensions"], len(shape))
            case "reshape" | "squeeze" if name == "squeeze" or params["dimensions"] is None:
                if [n for n in old if n > 1] == [n for n in shape if n > 1]:
                    axes = iter(a for a, n in enumerate(shape) if n > 1)
                    places = [next(axes) if n > 1 else None for n in old]
                    return self.read(eqn.invars[0], 0).moved(places, len(shape))
            case "triangular_solve" if params["left_side"] and not params["transpose_a"]:
                rows = x._replace(cells=self.common(x.cells, (len(shape) - 1,)))
                quotient = _product(_raised(rows, -1), xs[1])  # The rows may be scaled alike.
                if not (params["unit_diagonal"] or params["conjugate_a"]):
                    if not self.reduced(quotient.cells)[..., :-1].any():
                        return _plain(np.zeros([1] * len(shape), bool))
            case "rev":
                axes = tuple(params["dimensions"])
                return x._replace(cells=np.flip(x.apart_from_batch(axes), axes))
            case "slice":
                cells = x.apart_from_batch(a for a, n in enumerate(old) if n != shape[a])
                ends, steps = (params["start_indices"], params["limit_indices"]), params["strides"]
                cuts = map(slice, *ends, steps or [1] * len(old))
                at = (c if n > 1 else slice(None) for c, n in zip(cuts, cells.shape, strict=False))
                return x._replace(cells=cells[tuple(at)])
            case "pad" if np.min(config := params["padding_config"], initial=0) >= 0:
                return _padded(x, xs[1], config, shape)
            case "scatter-mul" if not self.is_signed(eqn.invars[1:]):
                return x
            case "scatter" | "scatter-add" if not self.is_signed(eqn.invars[1:]):
                if name == "scatter-add" or params["update_jaxpr"] is None:
                    return self.scatter(eqn, x, shape)
        raise _Shows

    def follow(self, eqn: Eqn) -> None:
        try:
            if not _is_on_arrays(eqn) or not eqn.invars:
                raise _Shows
            cells, batch = self.result(eqn)
            cells = self.reduced(cells)
            self.powers[eqn.outvars[0]] = _Powers(cells, batch if cells[..., :-1].any() else None)
        except _Shows:
            if self.is_signed(eqn.invars):
                raise


def _vectors(x: core.Var, axis: int, power: int) -> _Powers:
    """Those of matrices, each of whose vectors lies at one position along an `axis`."""
    *batch, rows, columns = shape_of(x)
    cells = np.eye((rows, columns)[axis], MAX_SIDE + 1, dtype=int) * power
    cells = np.expand_dims(cells, (*range(len(batch)), len(batch) + (axis == -2)))
    return _Powers(cells, tuple(a for a, n in enumerate(batch) if n > 1))


def _rejoined(eqn: Eqn, makers: Mapping[core.Var, Eqn]) -> Eqn:
    """JAX scales a complex number part by part, which hides its phase. This scales it whole."""

    def made(xs: Iterable[core.Atom]) -> list[Eqn]:
        return [makers[x] for x in variables(xs) if x in makers]

    scalings = made(eqn.invars) if eqn.primitive.name == "complex" else []
    if [x.primitive.name for x in scalings] in (["mul", "mul"], ["div", "div"]):
        for k in range(2 if scalings[0].primitive.name == "mul" else 1):
            parts, (f, g) = made(x.invars[k] for x in scalings), (x.invars[1 - k] for x in scalings)
            is_same = f is g or (isinstance(f, core.Literal) and f.val == getattr(g, "val", None))
            if is_same and [x.primitive.name for x in parts] == ["real", "imag"]:
                if parts[0].invars[0] is parts[1].invars[0]:
                    return scalings[0].replace([parts[0].invars[0], f], eqn.outvars)
    return eqn


class Signs:
    """Answers for the equations of some code."""

    def __init__(self, flat: Flat) -> None:
        makers = {x: eqn for eqn in flat.eqns for x in eqn.outvars}
        eqns = [_rejoined(eqn, makers) for eqn in flat.eqns]
        self.flat = flat = flat._replace(eqns=pick(eqns, needed(eqns, flat.outputs)))
        self.positions = {x: k for k, eqn in enumerate(flat.eqns) for x in eqn.outvars}
        self.last_reads = {x: k for k, eqn in enumerate(flat.eqns) for x in variables(eqn.invars)}
        self.last_reads |= dict.fromkeys(variables(flat.outputs), len(flat.eqns))

    @functools.cached_property
    def _zeros(self) -> _Follower:
        """It knows which cells are zero, such as those off a diagonal."""
        follower = _Follower(_constants(self.flat), 0)
        for eqn in self.flat.eqns:
            if any(x in follower.powers or x in follower.constants for x in variables(eqn.invars)):
                follower.follow(eqn)
        return follower

    def are_read(self, eqn: Eqn) -> bool:
        """Whether anything reads the vectors of a decomposition."""
        return any(eqn.outvars[k] in self.last_reads for k, _, _ in _VECTORS[eqn.primitive.name])

    def cancel(self, eqn: Eqn) -> bool:
        """Whether those of a decomposition with at most `MAX_SIDE` vectors are sure to."""
        is_complex = str(getattr(eqn.invars[0].aval, "dtype", "")).startswith("complex")
        name, count = eqn.primitive.name, min(shape_of(eqn.invars[0])[-2:])
        follower = _Follower(self._zeros.constants, 0 if is_complex and name != "qr" else 2)
        every = ((eqn.outvars[k], axis, power) for k, axis, power in _VECTORS[name])
        read = [item for item in every if item[0] in self.last_reads]
        if any(shape_of(x)[axis] > count for x, axis, _ in read):
            return False  # Any basis of the rest will do for the other vectors.
        signed = {item[0]: _vectors(*item) for item in read}
        follower.powers = self._zeros.powers | signed
        k, end = self.positions[eqn.outvars[0]], max(self.last_reads.get(x, 0) for x in signed)
        try:
            while (k := k + 1) <= min(end, len(self.flat.eqns) - 1):
                if follower.is_signed((later := self.flat.eqns[k]).invars):
                    follower.follow(later)
                    if follower.is_signed(later.outvars):
                        end = max(end, self.last_reads.get(later.outvars[0], 0))
        except _Shows:
            return False
        return not follower.is_signed(self.flat.outputs)
