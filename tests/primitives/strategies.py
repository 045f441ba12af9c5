"""Random memory operations: an array, a chain of views, an index, a mask and values."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

import jaxext as jx
from tests.primitives import model
from tests.primitives.model import Window

NARROW = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32"]
NARROW += ["float16", "bfloat16", "float32", "complex64"]
WIDE = ["int64", "uint64", "float64", "complex128"]
OPS = ["load", "swap", "xchg", "add", "max", "min", "and", "or", "xor"]


def ops_for(dtype):
    if jnp.issubdtype(dtype, np.complexfloating):
        return OPS[:4]
    return OPS[:6] if jnp.issubdtype(dtype, np.floating) else OPS


def generators():
    return st.integers(0, 2**32 - 1).map(np.random.default_rng)


def numbers(rng, shape, dtype, special=False):
    """Small whole numbers, so that sums are exact and ties are common."""
    dtype = jnp.dtype(dtype)
    x = np.asarray(rng.integers(-3, 4, shape))
    if dtype == np.bool_:
        return np.asarray(x > 0)
    if jnp.issubdtype(dtype, np.complexfloating):
        x = x + 1j * rng.integers(-3, 4, shape)
    elif special and jnp.issubdtype(dtype, np.floating):
        x = np.where(rng.random(shape) < 0.1, rng.choice([np.nan, np.inf, -np.inf], shape), x)
    return np.asarray(x).astype(dtype)


def broadcastable(rng, shape):
    """A shape that broadcasts to `shape`."""
    kept = shape[rng.integers(len(shape) + 1) :] if rng.random() < 0.3 else shape
    return tuple(1 if rng.random() < 0.2 else n for n in kept)


def _index_array(rng, n, shape, x64):
    types = [np.int32] * 4 + [np.int8, np.uint8, np.uint32] + [np.int64, np.uint64] * x64
    info = np.iinfo(types[rng.integers(len(types))])
    wild = [info.min, info.min + 1, info.max, info.max - 1, n, -n - 1, 2**32, 2**32 + 1]

    def one():
        i = wild[rng.integers(8)] if rng.random() < 0.15 or not n else int(rng.integers(-n, n))
        return max(info.min, min(i, info.max))

    return np.array([one() for _ in range(math.prod(shape))], info.dtype).reshape(shape)


def _slice(rng, n, view):
    start, stop = (None if rng.random() < 0.7 else int(rng.integers(-n - 1, n + 2)) for _ in "ab")
    item = slice(start, stop, [None, 1, 2, 3, -1, -2][rng.integers(4 if view else 6)])
    return slice(None) if view and item.indices(n)[0] >= n else item


def _item(rng, n, common, x64, view):
    """A view takes only what JAX's own `ref.at` accepts."""
    kind = rng.choice(["slice", "int", "scalar", "array", "array", "window", "traced window"])
    size, stride = int(rng.integers(1, 4)), int(rng.integers(int(view), 3))
    if kind == "int" and view:
        return int(rng.integers(n)) if n else slice(None)
    if kind == "int":
        return int(
            rng.integers(-n - 1, n + 1) if rng.random() < 0.9 else rng.choice([2**32, -1e15])
        )
    if kind in ("scalar", "array"):
        return _index_array(rng, n, broadcastable(rng, common) if kind == "array" else (), x64)
    if kind == "traced window":
        return Window(_index_array(rng, n, (), x64), size, stride)
    if kind == "window" and not view:
        if rng.random() < 0.2:
            return Window(int(rng.choice([0, 2**32, -(2**31)])), 5, 2 ** int(rng.integers(30, 33)))
        return Window(int(rng.integers(-2, n + 1)), size - (rng.random() < 0.1), stride)
    return _slice(rng, n, view)


def _index(rng, shape, x64, view):
    common = tuple(int(n) for n in rng.integers(1, 4, rng.integers(1, 3)))
    items = [_item(rng, n, common, x64, view) for n in shape]
    if rng.random() < 0.3:
        start, stop = sorted(rng.integers(len(shape) + 1, size=2))
        items[start:stop] = [] if view and start == stop else [...]
    elif rng.random() < 0.2:
        items = items[:-1]
    if not view and rng.random() < 0.2:
        items.insert(rng.integers(len(items) + 1), None)
    return tuple(items)


def traced(items):
    """The parts of an index that are passed as arrays."""
    items = [item.start if isinstance(item, Window) else item for item in items]
    return [item for item in items if isinstance(item, np.ndarray)]


@dataclasses.dataclass
class Case:
    op: str
    array: np.ndarray
    views: list
    idx: tuple
    values: np.ndarray
    mask: np.ndarray | None
    rng: np.random.Generator = dataclasses.field(repr=False)

    @property
    def indices(self):
        views = [item for kind, index in self.views if kind == "at" for item in index]
        return traced([*views, *self.idx])

    @property
    def mixes_view_indices(self):
        views = [index for kind, index in self.views if kind == "at"]
        points = [[x for x in index if isinstance(x, int | np.ndarray)] for index in views]
        return any(len({np.shape(x) for x in items}) > 1 for items in points)

    def _walk(self, x, indices, at, window):
        rest = iter(indices)

        def fill(item):
            if isinstance(item, Window):
                return window(fill(item.start), item.size, item.stride)
            return next(rest) if isinstance(item, np.ndarray) else item

        for kind, how in self.views:
            x = at(x, tuple(map(fill, how))) if kind == "at" else getattr(x, kind)(how)
        return x, tuple(map(fill, self.idx))

    def addresses(self, indices=None):
        flat = np.arange(self.array.size).reshape(self.array.shape)
        indices = self.indices if indices is None else indices
        return model.select(*self._walk(flat, indices, model.select, Window))

    def apply(self, ref, values, mask, indices):
        """JAX builds a chain of views only on a ref that `jit` or the like has traced."""
        return (jax.jit(self._apply) if self.views else self._apply)(ref, values, mask, indices)

    def _apply(self, ref, values, mask, indices):
        view, idx = self._walk(ref, indices, lambda x, idx: x.at[idx], jx.ds)
        if self.op == "load":
            return jx.load(view, idx, mask=mask, other=values)
        function = jx.swap if self.op == "swap" else getattr(jx, f"atomic_{self.op}")
        return function(view, idx, values, mask=mask)

    def pure(self, array, values, mask, indices):
        ref = jax.new_ref(array)
        out = self.apply(ref, values, mask, indices)
        return ref[...], out

    @property
    def args(self):
        return self.array, self.values, self.mask, self.indices

    def expected(self):
        return model.run(self.op, self.array, self.addresses(), self.values, self.mask)


@st.composite
def cases(draw, dtypes=NARROW, views=2, x64=False, special=False):
    rng = draw(generators())
    dtype = jnp.dtype(rng.choice(dtypes))
    rank = rng.choice(4, p=[0.05, 0.35, 0.35, 0.25])
    shape = tuple(int(n) for n in rng.choice(6, rank, p=[0.02, 0.1, 0.18, 0.25, 0.25, 0.2]))
    array = numbers(rng, shape, dtype, special)
    addresses, chain = np.arange(array.size).reshape(shape), []
    for _ in range(rng.integers(views + 1)):
        kind = rng.choice(["at", "transpose", "reshape"], p=[0.7, 0.15, 0.15])
        if not addresses.ndim or not addresses.size:
            break
        if kind == "at":
            how = _index(rng, addresses.shape, x64, view=True)
            addresses = model.select(addresses, how)
        else:
            order = tuple(map(int, rng.permutation(addresses.ndim)))
            how = order if kind == "transpose" else (addresses.size,)
            addresses = getattr(addresses, kind)(how)
        chain.append((str(kind), how))
    idx = _index(rng, addresses.shape, x64, view=False)
    lanes = model.select(addresses, idx).shape
    values = numbers(rng, broadcastable(rng, lanes), dtype, special)
    mask = np.asarray(rng.random(broadcastable(rng, lanes)) < 0.7) if rng.random() < 0.6 else None
    return Case(str(rng.choice(ops_for(dtype))), array, chain, idx, values, mask, rng)
