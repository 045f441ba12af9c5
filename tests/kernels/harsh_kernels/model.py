"""The same words on NumPy, with a tangent beside each float. It uses nothing of jaxext or JAX."""

import ml_dtypes
import numpy as np


class Dual:
    """Values in f64, their tangents, and a bound on the terms that were added up for each."""

    def __init__(self, model, x, dx=0.0, size=None):
        self.model, self.x = model, np.asarray(x, np.float64)
        self.dx = np.broadcast_to(dx, self.x.shape).astype(np.float64)
        self.size = np.broadcast_to(np.abs(self.dx) if size is None else size, self.x.shape) + 0.0
        model.check(self.x)

    @property
    def parts(self):
        return self.x, self.dx, self.size

    def moved(self, fn, *others):
        """The result of a linear function that only moves and adds lanes."""
        groups = zip(*(y.parts for y in (self, *others)), strict=True)
        return Dual(self.model, *(fn(*group) for group in groups))

    def __neg__(self):
        return Dual(self.model, -self.x, -self.dx, self.size)

    def __add__(self, other):
        return self.moved(np.add, other)

    def __sub__(self, other):
        return self + -other

    def __mul__(self, y):
        size = np.abs(self.x) * y.size + self.size * np.abs(y.x)
        return Dual(self.model, self.x * y.x, self.x * y.dx + self.dx * y.x, size)


class Ref:
    """`ties` counts the values that share a cell's maximum."""

    def __init__(self, model, x, dx=0.0):
        self.model, self.is_real = model, x.dtype.kind not in "iu"
        self.x = x.astype(np.float64) if self.is_real else x
        self.dx = np.broadcast_to(dx, x.shape).astype(np.float64)
        self.size, self.ties = np.abs(self.dx), np.ones(x.shape)

    def __getitem__(self, index):
        return self.model.load(self, index, None)


class Model:
    """`is_exact` falls once a value needs rounding, and `strays` rises at a lane out of range."""

    int32 = np.int32

    def __init__(self, case):
        self.dtype = np.dtype(getattr(ml_dtypes, case.real, case.real))
        self.is_exact, self.strays, self.program = True, False, 0

    def check(self, x, dtype=None):
        finite = x[np.isfinite(x)]
        self.is_exact &= bool((finite.astype(dtype or self.dtype).astype(float) == finite).all())

    def program_id(self):
        return np.int32(self.program)

    lanes = staticmethod(lambda n: np.arange(n, dtype=np.int32))
    index = staticmethod(lambda x: x.astype(np.int32))
    shared_and = long_and = staticmethod(lambda alive, a, b: alive & a & b)
    take = staticmethod(lambda y, index: y.moved(lambda x: x[index]))
    shift = staticmethod(lambda y, n: y.moved(lambda x: np.pad(x, (n, 0))[: len(x)]))
    where = staticmethod(lambda mask, a, b: a.moved(lambda x, y: np.where(mask, x, y), b))

    def real(self, x):
        return Dual(self, x)

    def through(self, y, dtype):
        self.check(y.x, np.dtype(getattr(ml_dtypes, dtype, dtype)))
        return y

    def divide(self, a, b):
        size = (a.size + np.abs(a.x / b.x) * b.size) / np.abs(b.x)
        return Dual(self, a.x / b.x, (a.dx - a.x / b.x * b.dx) / b.x, size)

    def maximum(self, a, b):
        share = np.where(a.x == b.x, 0.5, a.x > b.x)
        x = np.where(a.x == b.x, np.where(np.signbit(a.x), b.x, a.x), np.maximum(a.x, b.x))
        return Dual(self, x, share * a.dx + (1 - share) * b.dx, a.size + b.size)

    def minimum(self, a, b):
        return -self.maximum(-a, -b)

    def interleave(self, a, b):
        return a.moved(lambda x, y: np.stack([x, y], 1).ravel()[: len(x)], b)

    def put(self, a, index, b):
        def add(x, y):
            x = np.append(x, 0)
            np.add.at(x, index, y)
            return x[:-1]

        self.check(add(np.abs(a.x), np.abs(b.x)))  # The partial sums must be exact in any order.
        return a.moved(add, b)

    def window(self, a, b, start):
        start = min(start & 63, len(a.x))
        return a.moved(lambda x, y: np.concatenate([x, y])[start : start + len(x)], b)

    def _cells(self, ref, index, mask):
        index, n = np.asarray(index, np.int64), len(ref.x)
        cell = np.where(index < 0, index + n, index)
        live = np.broadcast_to(True if mask is None else mask, cell.shape)
        inside = (cell >= 0) & (cell < n)
        self.strays |= bool((live & ~inside).any())
        return np.where(inside, cell, n), live

    def load(self, ref, index, mask):
        if index is ...:
            return Dual(self, ref.x, ref.dx)
        cell, live = self._cells(ref, index, mask)
        read = lambda x, outside: np.where(live, np.append(x, np.array(outside, x.dtype))[cell], 0)
        if not ref.is_real:
            return read(ref.x, np.iinfo(ref.x.dtype).min).astype(ref.x.dtype)[()]
        return Dual(self, read(ref.x, np.nan), read(ref.dx, 0), read(ref.size, 0))

    def _lanes(self, ref, index, y, mask):
        cell, live = self._cells(ref, index, mask)
        parts = [np.broadcast_to(part, cell.shape) for part in y.parts]
        for k in np.flatnonzero(live & (cell < len(ref.x))):
            yield cell[k], *(part[k] for part in parts)

    def store(self, ref, index, y, mask):
        for cell, x, dx, size in self._lanes(ref, index, y, mask):
            ref.x[cell], ref.dx[cell], ref.size[cell], ref.ties[cell] = x, dx, size, 1

    def add(self, ref, index, y, mask):
        for cell, x, dx, size in self._lanes(ref, index, y, mask):
            ref.x[cell] += x
            ref.dx[cell] += dx
            ref.size[cell] += size
            ref.ties[cell] = 1
            self.check(ref.x[cell : cell + 1])

    def max(self, ref, index, y, mask):
        for cell, x, dx, size in self._lanes(ref, index, y, mask):
            ref.size[cell] += size  # A loser's infinite slope may give NaN, as it does in JAX.
            if x > ref.x[cell] or np.isnan(x):
                ref.x[cell], ref.dx[cell], ref.ties[cell] = x, dx, 1
            elif x == ref.x[cell]:
                ref.ties[cell] += 1
                ref.dx[cell] += (dx - ref.dx[cell]) / ref.ties[cell]

    def largest(self, values):
        cell = Ref(self, np.full(1, -np.inf))
        for y in values:
            self.max(cell, [0], y, None)
        return Dual(self, cell.x[0], cell.dx[0], cell.size[0])

    def long_sum(self, w, x, count):
        terms = np.resize(x.x >= 0, count).sum() if len(x.x) else count
        return w[...].moved(lambda weight: weight * terms / 256 if terms else weight * 0)


def run(case, arrays, tangents):
    """The outputs as refs, and the model with its flags. `tangents` are those of `x` and `w`."""
    m = Model(case)
    body, zeros = case.body(m), lambda n: Ref(m, np.zeros(n))
    inputs = [Ref(m, np.asarray(x), dx) for x, dx in zip(arrays, [*tangents, 0, 0, 0], strict=True)]
    rows, plains, total, top = [], [], zeros(case.cells), zeros(case.cells)
    with np.errstate(all="ignore"):
        for m.program in range(case.programs):
            rows.append(zeros(case.cells))
            plains.append(zeros(case.lanes))
            body(*inputs, rows[-1], total, top, plains[-1], zeros(case.cells))
    parts = lambda refs, name: np.stack([getattr(ref, name) for ref in refs])
    groups = rows, [total], [top], plains
    return [[parts(refs, name) for refs in groups] for name in ("x", "dx", "size")], m
