"""Turn `ref[i] += x` into an atomic add, which programs can do in any order."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from jaxext._compiler.analysis import ownership
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import Affine, Buffer, KernelIR, Op, Place, Value
from jaxext._compiler.ir.rewrite import Rewriter
from jaxext._compiler.ir.types import BOOL, is_inexact
from jaxext._compiler.ordering.dependence import is_atomic
from jaxext.primitives._access import Access, Dim

#: Not for floats: a chain of `maximum`s shares a tie's gradient unevenly, unlike `atomic_max`.
_FOR_INTEGERS = ("max", "min", "and", "or", "xor")


class _Accumulation(NamedTuple):
    """A store of `fn(old, term)`, where `old` is what its cells held."""

    fn: str
    term: Value

    @property
    def atomic(self) -> str:
        return "add" if self.fn == "sub" else self.fn


def _sole_source(x: Value, readers: Mapping[Value, int]) -> Op | None:
    """The operation that makes `x`, if just one operation uses its result."""
    while readers[x] == 1 and isinstance(x.op, nodes.ViewOp) and x.size == x.op.x.size == 1:
        x = x.op.x  # The builder computes a tile of one element as a scalar.
    return x.op if readers[x] == 1 else None


def _lane_offsets(x: Value, depth: int = 4) -> Affine | None:
    """What the lanes of an index add to a scalar that they share, which may be any number."""
    if not x.shape or x.affine:
        return Affine(0, (), x.affine.strides if x.affine else ())
    if isinstance(x.op, nodes.ViewOp) and (inner := _lane_offsets(x.op.x, depth)):
        return inner.seen_through(x.op.access)
    terms = [_lane_offsets(term, depth - 1) for term in x.args_of("add")] if depth else []
    return terms[0] + terms[1] if terms and terms[0] and terms[1] else None


def _lanes_differ(place: Place) -> bool:
    """Whether no two live lanes share a cell, as in `start + jnp.arange(8)` for any `start`."""
    dims, indices = [], []
    spread = place.access.spread(place.indices)
    for dim, index, size in zip(place.access.dims, spread, place.buffer.shape, strict=True):
        if index is not None and (offsets := _lane_offsets(index)):
            strides = tuple(s + offsets.stride(axis) for axis, s in enumerate(dim.strides))
            low, high = Dim(0, strides).span(place.access.shape)
            # A lane that counts from the end can meet only one that is a whole length away.
            if high - low < size or not dim.wraps:
                dim, index = Dim(0, strides), None
        dims.append(dim)
        indices += [] if index is None else [index]
    access = Access(place.access.shape, tuple(dims))
    return ownership.lanes_differ(Place(place.buffer, access, tuple(indices), place.mask))


def _as_update(
    load: nodes.MemoryOp, store: nodes.MemoryOp, readers: Mapping[Value, int]
) -> _Accumulation | None:
    if (
        not isinstance(load, nodes.LoadOp)
        or not isinstance(store, nodes.StoreOp)
        or is_atomic(load)
    ):
        return None
    read, written = load.place, store.place
    same_cells = (read.access, read.indices) == (written.access, written.indices)
    if not same_cells or read.mask not in (None, written.mask):
        return None
    # Of the lanes of a store that share a cell only the last counts, but in an atomic all do.
    if not _lanes_differ(written):
        return None
    op, dtype = _sole_source(store.x, readers), store.x.dtype
    if not isinstance(op, nodes.MapOp):
        return None
    is_sum = op.fn in ("add", "sub") and dtype != BOOL
    if not is_sum and (op.fn not in _FOR_INTEGERS or is_inexact(dtype)):
        return None
    for old, term in (op.args,) if op.fn == "sub" else (op.args, op.args[::-1]):
        if _sole_source(old, readers) is load:
            return _Accumulation(op.fn, term)
    return None


def _updates(kernel: KernelIR, buffer: Buffer) -> dict[Op, _Accumulation] | None:
    """The update of each store, if the buffer is then left with one kind of atomic alone."""
    found, atomics, uses = {}, set(), iter(kernel.uses[buffer])
    for op, parents in uses:
        if isinstance(op, nodes.AtomicOp) and not op.results and op.fn != "xchg":
            atomics.add(op.fn)
            continue
        # The store must come next, and run as often as the load.
        store = next(uses, None)
        if store is None or store.parents != parents:
            return None
        if (update := _as_update(op, store.op, kernel.readers)) is None:
            return None
        found[store.op] = update
        atomics.add(update.atomic)
    return found if len(atomics) == 1 else None


def only_accumulates(kernel: KernelIR, buffer: Buffer) -> bool:
    """Whether `make_updates_atomic` would leave a buffer with no plain load or store."""
    return _updates(kernel, buffer) is not None


class _MakeAtomic(Rewriter):
    def __init__(self, kernel: KernelIR, updates: Mapping[Op, _Accumulation]) -> None:
        super().__init__(kernel)
        self.updates = updates

    def visit(self, op: Op) -> Values:
        if not isinstance(op, nodes.StoreOp) or op not in self.updates:
            return super().visit(op)  # The load is left unused, and is swept away.
        update = self.updates[op]
        term = self.env[update.term]
        if update.fn == "sub":
            term = self.b.map("neg", term)
        self.b.accumulate(update.atomic, self.place(op.place), term)
        return ()


@compiler_pass
def make_updates_atomic(kernel: KernelIR, buffers: Iterable[Buffer]) -> KernelIR:
    updates: dict[Op, _Accumulation] = {}
    for buffer in buffers:
        updates |= _updates(kernel, buffer) or {}
    return _MakeAtomic(kernel, updates).run() if updates else kernel
