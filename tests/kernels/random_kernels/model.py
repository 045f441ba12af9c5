"""The kernel language on NumPy, one program and one lane at a time. It uses nothing of jaxext."""

import functools
import itertools
import types
from typing import NamedTuple

import numpy as np

#: Addresses past the array's edge, outside the ref, and one in each of two dimensions.
OVERHANG, OUTSIDE, BOTH = -1, -2, -3
COMBINE = {
    "add": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "xchg": lambda old, new: new,
}


class Window(NamedTuple):
    start: int
    size: int
    stride: int = 1


class Ref:
    """A view of `cells`: the address of each element. `strays` collects lanes out of range."""

    def __init__(self, cells, addresses, strays):
        self.cells, self.addresses, self.strays = cells, np.asarray(addresses), strays
        self.shape, self.dtype = self.addresses.shape, cells.dtype

    @property
    def at(self):
        return _At(self)

    def view(self, idx):
        items = () if idx is ... else idx if type(idx) is tuple else (idx,)
        table, rest = self.addresses, []
        for axis, (item, n) in enumerate(zip(items, self.shape, strict=False)):
            hangs = np.isin(table, (OVERHANG, BOTH)).all(axis, keepdims=True)
            table = np.concatenate([table, np.where(hangs, BOTH, OUTSIDE)], axis)
            if isinstance(item, slice):
                at = np.arange(n)[item]
            elif isinstance(item, Window):
                at = int(item.start) + item.stride * np.arange(item.size)
            else:
                at = np.asarray(item, np.int64)
                at = np.where(at < 0, at + n, at)
            at = np.where((at >= 0) & (at < n), at, n)
            if isinstance(item, slice | Window):
                table, at = np.take(table, at, axis), slice(None)
            rest.append(at)
        return Ref(self.cells, table[tuple(rest)], self.strays)

    def __getitem__(self, idx):
        return load(self, idx)

    def __setitem__(self, idx, value):
        swap(self, idx, value)


class _At(NamedTuple):
    ref: Ref

    def __getitem__(self, idx):
        return self.ref.view(idx)


def _poison(dtype):
    return np.iinfo(dtype).min if dtype.kind in "iu" else False if dtype.kind == "b" else np.nan


def _lanes(ref, idx, mask):
    at = ref.view(idx).addresses
    live = np.broadcast_to(True if mask is None else mask, at.shape)
    if (live & (at <= OUTSIDE)).any():
        ref.strays.append(idx)
    return at, live


def load(ref, idx, mask=None, other=0):
    at, live = _lanes(ref, idx, mask)
    found = np.array(ref.cells[np.maximum(at, 0)])
    found[at < 0], found[at == OUTSIDE] = 0, _poison(ref.dtype)
    return np.where(live, found, np.asarray(other, ref.dtype))


def atomic(op, ref, idx, value, mask=None):
    at, live = _lanes(ref, idx, mask)
    old = load(ref, idx, mask)
    value = np.broadcast_to(np.asarray(value, ref.dtype), at.shape)
    for lane in map(tuple, np.argwhere(live & (at >= 0))):
        old[lane] = ref.cells[at[lane]]
        ref.cells[at[lane]] = COMBINE[op](old[lane], value[lane])
    return old


def swap(ref, idx, value, mask=None):
    old = load(ref, idx, mask)
    atomic("xchg", ref, idx, value, mask)
    return old


def atomic_cas(ref, expected, value):
    old = ref[...]
    swap(ref, ..., value, old == expected)
    return old


def _fori_loop(low, high, body, carry):
    for i in range(int(low), int(high)):
        carry = body(np.int32(i), carry)
    return carry


def _while_loop(condition, body, carry):
    while condition(carry):
        carry = body(carry)
    return carry


def _scan(body, carry, xs, reverse=False):
    ys = [None] * len(xs)
    for i in range(len(xs))[:: -1 if reverse else 1]:
        carry, ys[i] = body(carry, xs[i])
    return carry, np.stack(ys)


LAX = types.SimpleNamespace(
    fori_loop=_fori_loop,
    while_loop=_while_loop,
    scan=_scan,
    cond=lambda predicate, then, otherwise: then() if predicate else otherwise(),
    switch=lambda k, branches: branches[min(max(int(k), 0), len(branches) - 1)](),
)


def _block(ref, spec, ids):
    if spec is None:
        return ref
    windows = [
        Window(k * (n or 1), n or 1) for k, n in zip(spec.indices(ids), spec.block, strict=False)
    ]
    at = ref.view(tuple(windows)).addresses.reshape([n for n in spec.block if n])
    return Ref(ref.cells, np.where(at == OUTSIDE, OVERHANG, at), ref.strays)


def run(case, arrays, real=None):
    """The outputs, and whether a live lane was out of range. `real` replaces the float type."""
    strays, ids, scratch = [], [], {}
    real = np.dtype(real or case.real)

    def new_ref(x):
        x = np.array(x)
        return Ref(x.reshape(-1), np.arange(x.size).reshape(x.shape), strays)

    def filled(array):
        return np.full(
            array.shape, array.fill or 0, real if array.dtype == case.real else array.dtype
        )

    jx = types.SimpleNamespace(
        load=load,
        store=swap,
        swap=swap,
        atomic_cas=atomic_cas,
        ds=Window,
        dot=np.matmul,
        program_id=lambda axis: np.int32(ids[axis]),
        when=lambda predicate: lambda body: body() if predicate else None,
        **{f"atomic_{op}": functools.partial(atomic, op) for op in COMBINE},
    )
    body = case.body(jnp=np, jx=jx, lax=LAX, new_ref=new_ref, F=real)
    arrays = [x.astype(real) if x.dtype == case.real else x for x in arrays]
    inputs = [new_ref(x) for x in arrays]
    outputs = [new_ref(filled(x) if x.alias is None else arrays[x.alias]) for x in case.outputs]
    for ids[:] in itertools.product(*map(range, case.grid)):
        key = tuple(i for axis, i in enumerate(ids) if axis not in case.sequential)
        own = scratch.setdefault(key, [new_ref(filled(x)) for x in case.scratch])
        refs = zip(inputs + outputs, case.inputs + case.outputs, strict=False)
        with np.errstate(all="ignore"):
            body(*(_block(ref, x.spec, ids) for ref, x in refs), *own)
    return [ref.cells.reshape(ref.shape) for ref in outputs], bool(strays)
