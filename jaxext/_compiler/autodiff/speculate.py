"""Guess bounds for loops of run-time length, so that what they read fits on tapes.

A loop that fills a table seldom runs longer than the table is wide. So the nest gets two versions:
one whose loops are cut off at such guesses, and the original. A dry run, which computes nothing
but the numbers of iterations, shows which to take.
"""

import math
from collections.abc import Collection, Iterable, Mapping

from jaxext._compiler import pipeline
from jaxext._compiler.analysis.flows import Flows, joins
from jaxext._compiler.autodiff.replay import fits_a_tape, unstable_reads
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.builder import LoopBody, Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import Buffer, KernelIR, Op, Value
from jaxext._compiler.ir.rewrite import Rewriter
from jaxext._compiler.ir.types import BOOL

_ROOM = 2**26


def _guesses(kernel: KernelIR, loop: nodes.LoopOp) -> list[int]:
    """The lengths of the dimensions that a loop's integers index, in rising order."""
    flows, ops = Flows(), [op for op, _ in nodes.walk([loop])]
    for op in ops:
        if isinstance(op, nodes.MapOp | nodes.ViewOp) and op.result.dtype.kind in "iu":
            flows.add(op.args, op.result)
    moving = flows.reach(x for x in loop.body.params if x.dtype.kind in "iu")
    places = [op.place for op in ops if isinstance(op, nodes.MemoryOp)]
    sizes = {
        size
        for place in places
        for index, size in zip(place.access.spread(place.indices), place.buffer.shape, strict=True)
        if index in moving
    }
    sizes = sizes or {max(place.buffer.shape, default=1) for place in places}
    return sorted({min(size + 1, loop.count.bounds[1]) for size in sizes})


def _choose(kernel: KernelIR, reads: Mapping[Op, list[nodes.LoopOp]]) -> dict[nodes.LoopOp, int]:
    """The largest guesses that leave room for every tape."""
    open_ = {loop for loops in reads.values() for loop in loops if not loop.is_fixed}
    options = {loop: _guesses(kernel, loop) for loop in open_}

    def rows(loop: nodes.LoopOp) -> int:
        return options[loop][-1] if loop in options else loop.count.bounds[1]

    for op, loops in reads.items():
        while math.prod(map(rows, loops)) * op.result.nbytes > _ROOM:
            longest = max((loop for loop in loops if loop in options), key=rows, default=None)
            if longest is None or rows(longest) <= 2:
                return {}
            options[longest] = options[longest][:-1] or [rows(longest) // 2]
    return {loop: sizes[-1] for loop, sizes in options.items()}


def _can_run_dry(nest: nodes.ControlOp, loops: Collection[nodes.LoopOp]) -> bool:
    """Whether these loops run as long with the nest's writes left out."""
    flows, controls = Flows(), set()
    for op, parents in nodes.walk([nest]):
        if isinstance(op, nodes.ControlOp):
            test = op.params[0] if isinstance(op, nodes.LoopOp) and op.conditional else op.args[0]
            flows.add([test], op)
            for sources, targets in joins(op):
                flows.add([op, *sources], *targets)
        elif isinstance(op, nodes.LocalOp):
            flows.add(op.args, op.buffer)
        else:
            buffers = [op.place.buffer] if isinstance(op, nodes.MemoryOp) else []
            flows.add([*op.operands, *buffers], *op.results)
        if op in loops:
            controls.update([op, *parents])
    return controls.isdisjoint(flows.reach(b for b, writes in nest.touches.items() if writes))


class _DryRun(Rewriter):
    """Sets `too_long` if a loop outruns its guess. All else that it builds is dead code."""

    too_long: Buffer
    guesses: Mapping[nodes.LoopOp, int]

    def visit(self, op: Op) -> Values:
        if isinstance(op, nodes.WriteOp | nodes.PrintOp | nodes.CheckOp):
            return [self.b.zeros(x) for x in op.results]
        return super().visit(op)

    def _note(self, outruns: Value) -> None:
        self.b.accumulate("or", self.b.whole(self.too_long), outruns)

    def loop(self, op: nodes.LoopOp, carries: Values, body: LoopBody) -> Values:
        if op not in self.guesses:
            return super().loop(op, carries, body)
        if not op.conditional:
            self._note(self.b.map("gt", self.env[op.count], self.guesses[op]))
            return super().loop(op, carries, body)

        def counted(i: Value, state: Values) -> Values:
            self._note(self.b.map("ge", i, self.guesses[op]))
            return body(i, state)

        return super().loop(op, carries, counted)


class _Speculate(Rewriter):
    def __init__(self, kernel: KernelIR, nests: Mapping[Op, Mapping[nodes.LoopOp, int]]) -> None:
        super().__init__(kernel)
        self.nests = nests
        self.guesses: Mapping[nodes.LoopOp, int] = {}

    def visit(self, op: Op) -> Values:
        if op not in self.nests:
            return super().visit(op)
        b, dry = self.b, _DryRun(self.kernel)
        dry.b, dry.env, dry.buffers = b, self.env, self.buffers
        dry.too_long, dry.guesses = b.alloc("too_long", (), BOOL), self.nests[op]
        dry.visit(op)
        self.guesses, bounded = self.nests[op], super().visit
        too_long = b.load(b.whole(dry.too_long))
        return b.branch(too_long, lambda: self.plain().visit(op), lambda: bounded(op))

    def loop(self, op: nodes.LoopOp, carries: Values, body: LoopBody) -> Values:
        if op not in self.guesses:
            return super().loop(op, carries, body)
        count = self.b.map("min", self.env[op.count], self.guesses[op])
        return self.b.loop(count, carries, body, op.conditional)


@compiler_pass
def speculate(kernel: KernelIR, buffers: Iterable[Buffer]) -> KernelIR:
    """Give a bounded version to each nest whose reads of these buffers have no room on a tape."""
    parents = dict(kernel.sites)
    reads: dict[nodes.ControlOp, dict[Op, list[nodes.LoopOp]]] = {}
    for buffer in buffers:
        for op, loops in unstable_reads(kernel, buffer).items():
            if not fits_a_tape(op, loops):
                reads.setdefault(parents[op][0], {})[op] = loops
    nests: dict[Op, Mapping[nodes.LoopOp, int]] = {}
    for nest, found in reads.items():
        if (guesses := _choose(kernel, found)) and _can_run_dry(nest, guesses):
            nests[nest] = guesses
    return pipeline.SIMPLIFY(_Speculate(kernel, nests).run()) if nests else kernel
