"""JAX primitives that the IR lacks, written with those that it has.

Each takes the primitive's operands and parameters, and `out`, the type of its first result.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxext._compat import Params, core
from jaxext._compiler.frontend import (
    borrowed,
    complex_math,
    elimination,
    fourier,
    lapack,
    linalg,
    sorting,
    special,
    windows,
)
from jaxext._compiler.ir.primitive import BoundPrimitive
from jaxext._compiler.ir.types import Shape, Type, is_inexact, is_narrow, widened
from jaxext._jaxprs.masks import T
from jaxext.primitives import atomic_add, atomic_max, atomic_min, ds, load, store

_RUN = 1024  # Of the terms of a long `cumsum` or `cumlogsumexp`. A power of two.
_STRANDS = 16
_WRITTEN_OUT = 8  # So few need no loop, and can stay in registers.


def _special(name: str, x: Array, **_: object) -> Array:
    if x.dtype.kind == "c":
        if name not in special.OF_COMPLEX:
            raise NotImplementedError
        return special.OF_COMPLEX[name](x)
    fn = special.FUNCTIONS[name]
    return fn(x.astype(np.float32)).astype(x.dtype) if is_narrow(x.dtype) else fn(x)


def _binary(fn: Callable[[Array, Array], Array], x: Array, y: Array, **_: object) -> Array:
    return fn(*(z.astype(widened(x.dtype)) for z in jnp.broadcast_arrays(x, y))).astype(x.dtype)


def _integer_pow(x: Array, *, y: int, **_: object) -> Array:
    # A first factor of one would turn an infinite part of a complex number into NaN.
    squares = itertools.accumulate(range(abs(y).bit_length()), lambda z, _: z * z, initial=x)
    factors = [z for bit, z in enumerate(squares) if abs(y) >> bit & 1]
    result = functools.reduce(jnp.multiply, factors) if y else jnp.ones_like(x)
    return 1 / result if y < 0 else result


def _square(x: Array, **_: object) -> Array:
    return lax.complex(*complex_math.square(x.real, x.imag)) if x.dtype.kind == "c" else x * x


def _round_away(x: Array, **_: object) -> Array:
    whole = lax.floor(jnp.abs(x))
    return lax.sign(x) * jnp.where(jnp.abs(x) - whole >= 0.5, whole + 1, whole)


def _total_order(compare: Callable[..., Array], x: Array, y: Array, **_: object) -> Array:
    return compare(sorting.total_order(x), sorting.total_order(y))


def _reduce_precision(x: Array, *, exponent_bits: int, mantissa_bits: int, **_: object) -> Array:
    for dtype in (jnp.bfloat16, np.float16, np.float32, np.float64):
        if (jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant) == (exponent_bits, mantissa_bits):
            y = x.astype(dtype).astype(x.dtype)
            return jnp.where(jnp.abs(y) < float(jnp.finfo(dtype).tiny), 0 * y, y)
    raise NotImplementedError


def _bitcast(x: Array, *, out: Type, **_: object) -> Array:
    """Between sizes, the narrow type has a last axis more, with the low bits first."""
    source, target = (np.dtype(f"u{dtype.itemsize}") for dtype in (x.dtype, out.dtype))
    narrow, wide = sorted((source, target), key=lambda dtype: dtype.itemsize)
    shifts = jnp.arange(0, 8 * wide.itemsize, 8 * narrow.itemsize).astype(wide)
    bits = lax.bitcast_convert_type(x, source)
    if source == wide:
        bits = (bits[..., None] >> shifts).astype(target)
    else:
        bits = lax.reduce_or(bits.astype(wide) << shifts, [x.ndim - 1])
    return lax.bitcast_convert_type(bits, out.dtype)


def _arg_extreme(
    best: Callable, x: Array, *, axes: Sequence[int], index_dtype: np.dtype, **_: object
) -> Array:
    if x.dtype == bool:  # One pass will do. With no hit, all are equal.
        hit = x if best is jnp.max else ~x
    else:
        hit = (x == best(x, axes[0], keepdims=True)) | (x != x)
    position, n = lax.broadcasted_iota(np.int32, x.shape, axes[0]), x.shape[axes[0]]
    first = jnp.min(jnp.where(hit, position, n), axes[0])
    return (jnp.where(first == n, 0, first) if x.dtype == bool else first).astype(index_dtype)


def _cumulative(
    op: Callable[[Array, Array], Array], x: Array, *, axis: int, reverse: bool, **_: object
) -> Array:
    rows = jnp.moveaxis(jnp.flip(x, axis) if reverse else x, axis, 0)
    rows = rows.astype(np.float32) if is_narrow(x.dtype) else rows
    result = jnp.moveaxis(_running(op, rows), 0, axis).astype(x.dtype)
    return jnp.flip(result, axis) if reverse else result


def _in_strands(op: Callable[[Array, Array], Array], x: Array) -> Array:
    """A lone series has no other axis to fill a vector, so each run is cut into strands."""
    ref, size = jax.new_ref(x), min(len(x) + -len(x) % _STRANDS**2, _RUN)

    def run(k: Array, before: Array) -> Array:
        """Past the end it reads anything, which reaches no earlier cell."""
        strands = _running(op, load(ref, ds(k * size, size)).reshape(_STRANDS, -1).T)
        totals = _running(op, strands[-1])
        is_later = lax.iota(np.int32, _STRANDS) > 0
        strands = jnp.where(is_later, op(jnp.roll(totals, 1), strands), strands)
        strands = jnp.where(k > 0, op(before, strands), strands)
        store(ref, ds(k * size, size), strands.T.ravel())
        return strands[-1, -1]

    lax.fori_loop(np.int32(0), np.int32(-(-len(x) // size)), run, x[0])
    return ref[...]


def _running(op: Callable[[Array, Array], Array], rows: Array) -> Array:
    if 0 < len(rows) <= _WRITTEN_OUT:
        return jnp.stack(list(itertools.accumulate(rows, op)))
    if len(rows) >= _STRANDS**2 and math.prod(rows.shape[1:]) == 1:
        return _in_strands(op, rows.ravel()).reshape(rows.shape)
    ref, nothing = jax.new_ref(rows), 0 if op is jnp.add else -np.inf

    def step(i: Array, total: Array) -> Array:
        total = op(total, load(ref, i))
        store(ref, i, total)
        return total

    def step_in_runs(i: Array, totals: tuple[Array, Array]) -> tuple[Array, Array]:
        """Small terms would be lost in a large total, so the latest run has a total of its own."""
        earlier, latest = totals[0], op(totals[1], load(ref, i))
        store(ref, i, total := op(earlier, latest))
        is_last = (i & (_RUN - 1)) == 0
        return jnp.where(is_last, total, earlier), jnp.where(is_last, nothing, latest)

    if op in (jnp.add, jnp.logaddexp) and is_inexact(rows.dtype) and len(rows) > _RUN:
        lax.fori_loop(1, len(rows), step_in_runs, (rows[0], jnp.full_like(rows[0], nothing)))
    else:
        lax.fori_loop(1, len(rows), step, rows[0])
    return ref[...]


def _concatenate(*xs: Array, dimension: int, out: Type, **_: object) -> Array:
    ref, start = jax.new_ref(jnp.zeros(*out)), 0
    for x in xs:
        store(ref, (slice(None),) * dimension + (slice(start, start + x.shape[dimension]),), x)
        start += x.shape[dimension]
    return ref[...]


def _stack(*xs: Array, axis: int, out: Type, **_: object) -> Array:
    return _concatenate(*(jnp.expand_dims(x, axis) for x in xs), dimension=axis, out=out)


def _split(x: Array, *, sizes: Sequence[int], axis: int, **_: object) -> Sequence[Array]:
    edges = itertools.pairwise([0, *itertools.accumulate(map(int, sizes))])
    return [lax.slice_in_dim(x, start, stop, axis=axis) for start, stop in edges]


def _unstack(x: Array, *, axis: int, **_: object) -> Sequence[Array]:
    return [lax.index_in_dim(x, i, axis, keepdims=False) for i in range(x.shape[axis])]


def _tile(x: Array, *, reps: Sequence[int], out: Type, **_: object) -> Array:
    shape = [n for pair in zip(reps, x.shape, strict=True) for n in pair]
    return lax.broadcast_in_dim(x, shape, range(1, 2 * x.ndim, 2)).reshape(out.shape)


def _pad(
    x: Array, fill: Array, *, padding_config: Sequence[tuple[int, int, int]], out: Type, **_: object
) -> Array:
    ref = jax.new_ref(jnp.full(out.shape, fill))
    pairs = zip(padding_config, x.shape, strict=True)
    store(ref, tuple(ds(int(low), n, int(gap) + 1) for (low, _, gap), n in pairs), x)
    return ref[...]


def clamp_index(index: Array, high: int) -> Array:
    return jnp.clip(index, 0, min(high, np.iinfo(index.dtype).max)).astype(np.int32)


def _dynamic_update_slice(x: Array, update: Array, *starts: Array, **_: object) -> Array:
    ref = jax.new_ref(x)
    dims = zip(starts, x.shape, update.shape, strict=True)
    store(ref, tuple(ds(clamp_index(start, n - m), m) for start, n, m in dims), update)
    return ref[...]


def _windows(
    x: Array,
    table: Array,
    shape: tuple[int, ...],
    inner: Sequence[int],
    points: Sequence[int],
    mapped: Sequence[int],
    batches: Mapping[int, int],
) -> tuple[tuple[Array, ...], Array]:
    """The clamped coordinates of a gather or a scatter, and which windows were in range.

    Of the lanes' axes, `inner` run inside a window, and the others along the table. The windows
    have no axis for the dimensions in `points`, and `batches` pairs dimensions with table axes.
    """
    outer = [a for a in range(len(shape)) if a not in inner]
    ones = (1,) * len(shape)

    def along(axis: int) -> Array:
        return lax.broadcasted_iota(np.int32, (*ones[:axis], shape[axis], *ones[axis + 1 :]), axis)

    axes, coordinates, valid = iter(inner), [], jnp.ones(ones, bool)
    for d, size in enumerate(x.shape):
        axis = None if d in points or d in batches else next(axes)
        coordinate = jnp.zeros(ones, np.int32) if axis is None else along(axis)
        if d in batches:
            coordinate = along(outer[batches[d]])
        elif d in mapped:
            start = jnp.expand_dims(table[..., mapped.index(d)], inner)
            clamped = clamp_index(start, size - (1 if axis is None else shape[axis]))
            coordinate, valid = coordinate + clamped, valid & (clamped.astype(start.dtype) == start)
        coordinates.append(coordinate)
    return tuple(coordinates), valid


def gathered_cells(
    x: Array, table: Array, *, out: Type, **params: Any
) -> tuple[tuple[Array, ...], Array]:
    """The clamped coordinates of each cell of a gather, and which were in range."""
    n: lax.GatherDimensionNumbers = params["dimension_numbers"]
    batches = dict(zip(n.operand_batching_dims, n.start_indices_batching_dims, strict=True))
    layout = n.offset_dims, n.collapsed_slice_dims, n.start_index_map, batches
    return _windows(x, table, out.shape, *layout)


def _gather(x: Array, table: Array, *, out: Type, **params: Any) -> Array:
    at, valid = gathered_cells(x, table, out=out, **params)
    values = jnp.broadcast_to(load(jax.new_ref(x), at), out.shape)
    if params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return values
    return jnp.where(valid, values, np.asarray(params["fill_value"]).astype(x.dtype))


def scattered_cells(
    x: Array, table: Array, values: Array, **params: Any
) -> tuple[tuple[Array, ...], Array | None]:
    """The coordinates of each update of a scatter, all in range, and which updates count."""
    n: lax.ScatterDimensionNumbers = params["dimension_numbers"]
    batches = dict(zip(n.operand_batching_dims, n.scatter_indices_batching_dims, strict=True))
    layout = n.update_window_dims, n.inserted_window_dims, n.scatter_dims_to_operand_dims, batches
    at, valid = _windows(x, table, values.shape, *layout)
    mask = None if params["mode"] == lax.GatherScatterMode.CLIP else valid
    return tuple(jnp.broadcast_to(c, values.shape) for c in at), mask


def _scatter(write: Callable, x: Array, table: Array, values: Array, **params: Any) -> Array:
    if write is store and params["update_jaxpr"] is not None:
        raise NotImplementedError
    ref = jax.new_ref(x)
    at, mask = scattered_cells(x, table, values, **params)
    write(ref, at, values, mask=mask)
    return ref[...]


def _multiply_at(ref: jax.Ref, at: Sequence[Array], x: Array, mask: Array | None) -> None:
    def lane(_: None, operands: Sequence[Array]) -> tuple[None, None]:
        factor, live, *cell = operands
        store(ref, tuple(cell), load(ref, tuple(cell)) * factor, mask=live)
        return None, None

    live = jnp.broadcast_to(True if mask is None else mask, x.shape)
    lax.scan(lane, None, [operand.ravel() for operand in (x, live, *at)])


def _threefry(k0: Array, k1: Array, x0: Array, x1: Array, **_: object) -> Sequence[Array]:
    """Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, 2011)."""
    keys = k0, k1, k0 ^ k1 ^ np.uint32(0x1BD11BDA)
    x0, x1 = x0 + k0, x1 + k1
    for group in range(1, 6):
        for bits in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            x0 = x0 + x1
            x1 = (x1 << bits | x1 >> 32 - bits) ^ x0
        x0, x1 = x0 + keys[group % 3], x1 + keys[(group + 1) % 3] + group
    return x0, x1


def _counters(*, shape: Shape, **_: object) -> Sequence[Array]:
    return jnp.zeros(shape, np.uint32), lax.iota(np.uint32, math.prod(shape)).reshape(shape)


def solver_operands(args: Sequence[T], params: Params) -> list[T]:
    """A `custom_linear_solve` takes the constants of four functions, and then the right sides."""
    lengths = params["const_lengths"]
    return [*args[lengths.matvec + lengths.vecmat :][: lengths.solve], *args[sum(lengths) :]]


def _linear_solve(*args: Array, **params: Any) -> Sequence[Array]:
    return core.jaxpr_as_fun(params["jaxprs"].solve)(*solver_operands(args, params))


def _matrices(name: str, *args: Array, in_place: bool, **params: object) -> Array | Sequence[Array]:
    """Small matrices are worked on in the kernel, and LAPACK takes the others."""
    if in_place and elimination.suits(name, *args):
        return elimination.EXPANSIONS[name](*args, **params)
    if name in linalg.EXPANSIONS and linalg.is_small(name, *args, **params):
        return linalg.EXPANSIONS[name](*args, **params)
    return lapack.ROUTINES[name](*args, **params)


def _mulhi(x: Array, y: Array, **_: object) -> Array:
    if x.dtype.itemsize == 8:
        raise NotImplementedError("it takes up to 32 bits")
    with jax.enable_x64():
        wide = np.dtype(f"{x.dtype.kind}{2 * x.dtype.itemsize}")
        return (x.astype(wide) * y.astype(wide) >> 8 * x.dtype.itemsize).astype(x.dtype)


_partial = functools.partial
#: The primitives of linear algebra.
MATRICES = sorted({*linalg.EXPANSIONS, *lapack.ROUTINES})
#: These hold products, whose axes fused code must not merge.
WITH_BATCH_AXES: dict[str, Callable] = {
    "conv_general_dilated": windows.convolution,
    "fft": fourier.fft,
}
EXPANSIONS: dict[str, Callable] = {
    **{name: _partial(_special, name) for name in special.FUNCTIONS},
    **{name: _partial(_matrices, name) for name in MATRICES},
    **WITH_BATCH_AXES,
    "argmax": _partial(_arg_extreme, jnp.max),
    "argmin": _partial(_arg_extreme, jnp.min),
    "atan2pi": _partial(_binary, lambda y, x: jnp.arctan2(y, x) / math.pi),
    "bitcast_convert_type": _bitcast,
    "butterflies": fourier.by_products,
    "clamp": lambda low, x, high, **_: jnp.minimum(jnp.maximum(x, low), high),
    "concatenate": _concatenate,
    "cumlogsumexp": _partial(_cumulative, jnp.logaddexp),
    "cummax": _partial(_cumulative, jnp.maximum),
    "cummin": _partial(_cumulative, jnp.minimum),
    "cumprod": _partial(_cumulative, jnp.multiply),
    "cumsum": _partial(_cumulative, jnp.add),
    "custom_linear_solve": _linear_solve,
    "dynamic_update_slice": _dynamic_update_slice,
    "eq_to": _partial(_total_order, jnp.equal),
    "fmuladd": lambda x, y, z, **_: x * y + z,
    "gather": _gather,
    "integer_pow": _integer_pow,
    "iota_2x32_shape": _counters,
    "le_to": _partial(_total_order, jnp.less_equal),
    "lt_to": _partial(_total_order, jnp.less),
    "mulhi": _mulhi,
    "one_minus_square": lambda x, **_: (1 + x) * (1 - x),
    "pad": _pad,
    "polynomial": lambda x, *cs, out, **_: special.horner(jnp.broadcast_to(x, out.shape), cs),
    "polygamma": _partial(_binary, special.polygamma),
    "pow": lambda x, y, **_: jnp.power(x, y.astype(x.dtype)),
    "reduce": windows.reduce,
    "reduce_precision": _reduce_precision,
    "reduce_window": windows.reduce_window,
    "reduce_window_max": _partial(windows.pool, "max", lax.reduce_max),
    "reduce_window_min": _partial(windows.pool, "min", lax.reduce_min),
    "reduce_window_sum": _partial(windows.pool, "add", lax.reduce_sum),
    "round": _round_away,
    "scatter": _partial(_scatter, store),
    "scatter-add": _partial(_scatter, atomic_add),
    "scatter-max": _partial(_scatter, atomic_max),
    "scatter-min": _partial(_scatter, atomic_min),
    "scatter-mul": _partial(_scatter, _multiply_at),
    "scatter-sub": _partial(_scatter, lambda ref, at, x, mask: atomic_add(ref, at, -x, mask=mask)),
    "select_and_scatter_add": windows.select_and_scatter_add,
    "sort": sorting.sort,
    "split": _split,
    "square": _square,
    "stack": _stack,
    "threefry2x32": _threefry,
    "tile": _tile,
    "top_k": sorting.top_k,
    "unstack": _unstack,
    "zeta": _partial(_binary, special.zeta),
}


def expand(fn: BoundPrimitive, out: Type, in_place: bool, *args: Array) -> Array | Sequence[Array]:
    """A primitive on raw data, by its entry in `EXPANSIONS` or else by JAX's own definition.

    The back end may or may not update a part of a tile `in_place`.
    """
    if fn.name in MATRICES:
        return EXPANSIONS[fn.name](*args, out=out, in_place=in_place, **fn.params)
    if fn.name in EXPANSIONS:
        return EXPANSIONS[fn.name](*args, out=out, **fn.params)
    if (definition := borrowed.definition(fn.primitive)) is None:
        raise NotImplementedError
    return fn.through(definition, *args)
