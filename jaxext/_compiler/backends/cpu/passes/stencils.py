"""Turn additions at fixed distances from a program's own cell into one store of their sum.

That is the gradient of a stencil. Program `p` adds to `out[p + d]`, so the cell `q` gets what the
programs `q - d` would add, for each distance `d`. Each program works those terms out again.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jaxext._compiler.analysis import ownership
from jaxext._compiler.analysis.liveness import live_set
from jaxext._compiler.analysis.work import own_cost
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import Buffer, KernelIR, Op, Value
from jaxext._compiler.ir.rewrite import Rewriter, rebuild_at
from jaxext._compiler.ir.types import widened
from jaxext.primitives._access import Access

#: How many times the work of a program may grow, and how many more programs there may be.
_MOST_WORK, _MOST_PROGRAMS = 4, 2

Shift = tuple[int, ...]


class _Term(NamedTuple):
    """`shift` is along the axes of the grid, and `slide` along those of the tile."""

    op: nodes.AtomicOp
    shift: Shift
    slide: Shift


def _terms(kernel: KernelIR, buffer: Buffer) -> list[_Term]:
    """The additions to a buffer, if they differ only in their distance from the program's ids."""
    if ownership.accumulation(kernel, buffer) != "add" or ownership.is_owned(kernel, buffer):
        return []
    ids, terms, patterns = kernel.body.params, [], set()
    for op, parents in kernel.uses[buffer]:
        assert isinstance(op, nodes.AtomicOp)
        shift, slide, pattern = {}, {}, []
        for x in ownership.affines(op.place):
            if x is None or (x.symbols and x.strides) or len(x.symbols) > 1:
                return []
            for id_, step in x.symbols:
                if step != 1 or id_ in shift or id_ not in ids:
                    return []
                shift[id_] = x.const
            is_run = len(x.strides) == 1 and x.strides[0][1] == 1 and x.strides[0][0] not in slide
            if is_run:
                slide[x.strides[0][0]] = x.const
            elif x.strides:
                return []
            pattern.append(x.symbols or x.strides or x.const)
        missing = any(n > 1 and id_ not in shift for id_, n in zip(ids, kernel.grid, strict=True))
        if parents or missing or len(slide) < sum(n > 1 for n in op.x.shape):
            return []
        patterns.add((op.place.access.shape, *pattern))
        along_grid = tuple(shift.get(id_, 0) for id_ in ids)
        terms.append(_Term(op, along_grid, tuple(slide.get(a, 0) for a in range(len(op.x.shape)))))
    return terms if len(patterns) == 1 else []


class _Gather(Rewriter):
    """The new program `n` stands for the cell `n + low`, and for the old program of that number."""

    def __init__(self, kernel: KernelIR, terms: dict[Buffer, list[_Term]]) -> None:
        super().__init__(kernel)
        self.terms = terms
        shifts = [term.shift for found in terms.values() for term in found]
        self.low = [min(0, *column) for column in zip(*shifts, strict=True)]
        high = [max(0, *column) for column in zip(*shifts, strict=True)]
        self.grid = [n + b - a for n, a, b in zip(kernel.grid, self.low, high, strict=True)]

    def needed(self, ops: Sequence[Op]) -> list[Op]:
        live = live_set(self.kernel, [x for op in ops for x in op.operands])
        return [op for op in self.kernel.body.ops if op in live]

    def _become(self, ids: Values, shift: Shift, ops: Sequence[Op]) -> Value | None:
        """Compute the operands of `ops` as the program at a distance, and say if that exists."""
        b, kernel = self.b, self.kernel
        ids = [b.map("add", x, a - d) for x, a, d in zip(ids, self.low, shift, strict=True)]
        self.env = dict(zip(kernel.body.params, ids, strict=True))
        self.ops(self.needed(ops))
        return b.in_range(ids, kernel.grid)

    def program(self, ids: Values) -> None:
        b = self.b
        for buffer, terms in self.terms.items():
            slides = list(zip(*(term.slide for term in terms), strict=True))
            tile = terms[0].op.x.shape
            shape = tuple(n + max(s) - min(s) for n, s in zip(tile, slides, strict=True))
            total, whole = b.const(0, widened(buffer.dtype)), None
            for op, shift, slide in terms:
                exists = self._become(ids, shift, [op])
                place, term = self.place(op.place), self.env[op.x]
                back = [min(s) - offset for s, offset in zip(slides, slide, strict=True)]
                term = b.select(b.both(exists, place.mask), term, 0)
                if term.shape != shape:
                    window = nodes.moved(Access.whole(tile), back, shape)
                    term = b.load(b.place(b.snapshot(term), window), poison=False)
                total = b.map("add", total, b.convert(term, total.dtype))
                whole = b.place(buffer, nodes.moved(place.access, back, shape), place.indices)
            assert whole
            b.accumulate("add", whole, b.convert(total, buffer.dtype))
        writes = [op for op in self.kernel.body.ops if isinstance(op, nodes.WriteOp)]
        others = [op for op in writes if op.place.buffer not in self.terms]
        exists = self._become(ids, (0,) * len(ids), others)
        for op in others:
            rebuild_at(b, op, self.values(op.args), b.masked(self.place(op.place), exists))


def _only_writes_outputs(kernel: KernelIR) -> bool:
    """Whether the body is straight-line code that may be run again, but for its writes."""
    reads = any(op.results for buffer in kernel.outputs for op, _ in kernel.uses[buffer])
    kinds = nodes.PureOp | nodes.MemoryOp | nodes.SnapshotOp
    is_straight = all(isinstance(op, kinds) for op in kernel.ops)
    return is_straight and not reads and not kernel.find(nodes.PoolOp)


@compiler_pass
def gather_stencils(kernel: KernelIR) -> KernelIR:
    if kernel.programs <= 1 or not _only_writes_outputs(kernel):
        return kernel
    terms = {buffer: found for buffer in kernel.outputs if (found := _terms(kernel, buffer))}
    if not terms:
        return kernel
    rewriter = _Gather(kernel, terms)
    again = [x for found in terms.values() for op, *_ in found for x in rewriter.needed([op])]
    old, new = (sum(max(own_cost(op), 1) for op in ops) for ops in (kernel.ops, again))
    result = rewriter.run(rewriter.grid) if new <= _MOST_WORK * old else kernel
    return result if result.programs <= _MOST_PROGRAMS * kernel.programs else kernel
