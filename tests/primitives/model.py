"""The meaning of each memory operation, one lane at a time, in NumPy.

An access is an array of flat addresses, with -1 for a lane that is out of range.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass
class Window:
    start: object
    size: int
    stride: int


def select(addresses, idx):
    """`addresses[idx]`, with windows, and with -1 wherever an index is out of range."""
    rank = addresses.ndim
    count = sum(item is not None and item is not ... for item in idx)
    axis, plain = 0, []
    for item in idx:
        if item is None or item is ...:
            axis += rank - count if item is ... else 0
            plain.append(item)
            continue
        n = addresses.shape[axis]
        if not isinstance(item, slice):
            widths = [(0, int(a == axis)) for a in range(rank)]
            addresses = np.pad(addresses, widths, constant_values=-1)
        if isinstance(item, Window):
            lanes = [int(item.start) + i * item.stride for i in range(item.size)]
            lanes = np.array([i if 0 <= i < n else n for i in lanes], int)
            addresses, item = addresses.take(lanes, axis), slice(None)
        elif not isinstance(item, slice):
            flat = [i % n if -n <= i < n else n for i in map(int, np.ravel(item))]
            item = np.array(flat, int).reshape(np.shape(item))
        plain.append(item)
        axis += 1
    return np.asarray(addresses[tuple(plain)])


def poison(dtype):
    if jnp.issubdtype(dtype, np.inexact):
        return np.nan
    return False if dtype == np.bool_ else jnp.iinfo(dtype).min


COMBINE = {
    "swap": lambda old, new: new,
    "xchg": lambda old, new: new,
    "add": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def _lanes(addresses, mask, reverse=False):
    live = np.broadcast_to(True if mask is None else mask, addresses.shape)
    lanes = [(p, addresses[p]) for p in np.ndindex(addresses.shape) if live[p]]
    return lanes[::-1] if reverse else lanes


def run(op, array, addresses, values, mask, reverse=False, cmp=None, fill=None):
    """The array afterwards, and what each lane returns. For a load, `values` is `other`."""
    before, cells = array.ravel(), array.ravel().copy()
    values = np.broadcast_to(values, addresses.shape)
    out = values.copy() if op == "load" else np.zeros(addresses.shape, array.dtype)
    for p, address in _lanes(addresses, mask, reverse):
        if address < 0:
            out[p] = poison(array.dtype) if fill is None else fill
            continue
        out[p] = before[address] if op == "swap" else cells[address]
        if op == "cas":
            if out[p] == cmp[p] or (out[p] != out[p] and cmp[p] != cmp[p]):
                cells[address] = values[p]
        elif op != "load":
            with np.errstate(all="ignore"):
                cells[address] = COMBINE[op](cells[address], values[p])
    return cells.reshape(array.shape), out


def tangents(op, array, addresses, values, mask, array_dot, values_dot):
    """The tangents of what `run` returns. An extreme has the mean tangent of all that tie."""
    if op not in ("max", "min"):
        return run(op, array_dot, addresses, values_dot, mask, fill=0)
    values, values_dot = (np.broadcast_to(x, addresses.shape) for x in (values, values_dot))
    cells, ties = array.ravel().copy(), [[dot] for dot in array_dot.ravel()]
    out = np.zeros(addresses.shape, array.dtype)
    for p, address in _lanes(addresses, mask):
        if address < 0:
            continue
        out[p] = np.mean(ties[address])
        if values[p] == cells[address]:
            ties[address].append(values_dot[p])
        elif COMBINE[op](cells[address], values[p]) == values[p]:
            cells[address], ties[address] = values[p], [values_dot[p]]
    return np.array([np.mean(t) for t in ties], array.dtype).reshape(array.shape), out


def assert_same(found, wanted):
    for x, y in zip(found, wanted, strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        wide = np.complex128 if jnp.issubdtype(x.dtype, np.inexact) else x.dtype
        x, y = np.asarray(x).astype(wide), np.asarray(y).astype(wide)
        np.testing.assert_array_equal(x, y)
