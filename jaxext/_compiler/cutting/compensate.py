"""Keep the rounding errors of a running total of partial sums, and of the factors on its terms.

The partial sums of a batch can be far larger than their total. Added up plainly over many steps,
they would lose digits that JAX keeps, as it completes each step's sum first.
"""

import itertools

import numpy as np

from jaxext._compiler.analysis.flows import value_flows
from jaxext._compiler.cutting.batch_sums import LARGE_SUMS, running_totals
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.builder import Builder, Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import Block, KernelIR, Node, Op, Value
from jaxext._compiler.ir.rewrite import Rewriter, rebuild

#: The steps in a run. Their error is that of a sum over so many more elements of the batch.
_RUN = 16


def _two_sum(b: Builder, x: Value, y: Value) -> tuple[Value, Value]:
    """A sum and its exact error, by Knuth's method."""
    total = b.map("add", x, y)
    taken = b.map("sub", total, x)
    return total, b.map("add", b.map("sub", x, b.map("sub", total, taken)), b.map("sub", y, taken))


def _two_product(b: Builder, x: Value, y: Value) -> tuple[Value, Value]:
    """A product and its exact error, by Dekker's method: products of halves do not round."""

    def halves(z: Value) -> tuple[Value, Value]:
        spread = b.map("mul", z, 2 ** (np.finfo(z.dtype).nmant // 2 + 1) + 1)
        high = b.map("sub", spread, b.map("sub", spread, z))
        return high, b.map("sub", z, high)

    product = b.map("mul", x, y)
    error = b.map("neg", product)
    for factors in itertools.product(halves(x), halves(y)):
        error = b.map("add", error, b.map("mul", *factors))
    return product, error


class _Compensate(Rewriter):
    """A value stays the nearest float, so an operation that ignores its error only rounds once."""

    def __init__(self, kernel: KernelIR, partial: set[Node], totals: set[Node]) -> None:
        super().__init__(kernel)
        self.partial, self.totals = partial, totals
        self.errors: dict[Value, Value] = {}

    def _error(self, x: Value) -> Value:
        return self.errors.get(x) or self.b.zeros(x)

    def _finite(self, error: Value) -> Value:
        """The error of an infinite value is not a number, and must not reach the value."""
        difference = self.b.map("sub", error, error)
        return self.b.select(self.b.map("eq", difference, difference), error, 0)

    def visit(self, op: Op) -> Values:
        if isinstance(op, nodes.ControlOp):
            return self._control(op)
        b, fn = self.b, op.fn if isinstance(op, nodes.MapOp) else None
        if fn in ("mul", "div") and op.result in self.partial and op.result.dtype.kind == "f":
            return [self._scale(op, fn)]
        if self.totals.isdisjoint(op.results) and self.errors.keys().isdisjoint(op.args):
            return super().visit(op)
        if fn in ("add", "sub"):
            return [self._add(op, fn)]
        if fn == "convert":
            parts = self.env[op.args[0]], self._finite(self._error(op.args[0]))
            return [b.map("add", *(b.convert(x, op.result.dtype) for x in parts))]
        moves = isinstance(op, nodes.ViewOp | nodes.ReshapeOp) or fn in ("neg", "select")
        if moves and isinstance(op, nodes.PureOp):
            predicate = op.args[:-2]  # Of a select. The others have one operand.
            errors = map(self._error, op.args[len(predicate) :])
            (self.errors[op.result],) = rebuild(b, op, [*self.values(predicate), *errors])
        return super().visit(op)

    def _sum(self, x: Value, y: Value, *errors: Value | None) -> tuple[Value, Value]:
        """The float nearest to the sum of two values and their errors, and its own error."""
        b, (total, error) = self.b, _two_sum(self.b, x, y)
        for earlier in filter(None, errors):
            error = b.map("add", error, earlier)
        error = self._finite(error)
        nearest = b.map("add", total, error)
        return nearest, b.map("sub", error, b.map("sub", nearest, total))

    def _add(self, op: Op, fn: str) -> Value:
        x, y = self.values(op.args)
        x_error, y_error = map(self.errors.get, op.args)
        if fn == "sub":
            y, y_error = self.b.map("neg", y), y_error and self.b.map("neg", y_error)
        total, self.errors[op.result] = self._sum(x, y, x_error, y_error)
        return total

    def _scale(self, op: Op, fn: str) -> Value:
        b, (old, other) = self.b, op.args if op.args[0] in self.partial else op.args[::-1]
        x, factor = self.values((old, other))
        if fn == "mul":
            result, error = _two_product(b, x, factor)
            error = b.map("add", error, b.map("mul", self._error(old), factor))
        else:
            result = b.map("div", x, factor)
            product, error = _two_product(b, result, factor)
            rest = b.map("sub", b.map("sub", x, product), b.map("sub", error, self._error(old)))
            error = b.map("div", rest, factor)
        self.errors[op.result] = error
        return result

    def _control(self, op: nodes.ControlOp) -> Values:
        """The errors of the totals become further carries and results."""
        kept = [k for k, x in enumerate(op.joined) if x in self.totals]
        start, count = self.values(op.args[1:]), len(op.results)
        if isinstance(op, nodes.LoopOp):
            start += [self._error(op.carries[k]) for k in kept]

        def run(block: Block, params: Values) -> Values:
            own = len(block.params)
            if isinstance(op, nodes.LoopOp):
                self.errors.update(zip((op.params[k] for k in kept), params[own:], strict=True))
            results = self.block(block, params[:own])
            return results + [self._error(block.results[k]) for k in kept]

        if isinstance(op, nodes.LoopOp) and (additions := self._plain_additions(op, kept)):
            self.totals = self.totals.difference(additions)
            found = self._in_runs(op, kept, start)
        else:
            found = self.control(op, start, run)
        self.errors.update(zip((op.results[k] for k in kept), found[count:], strict=True))
        return found[:count]

    def _plain_additions(self, loop: nodes.LoopOp, kept: list[int]) -> list[Value]:
        """The values of large totals in one step, if it adds to them and has no other use."""
        if not loop.is_fixed or sum(loop.params[k].size for k in kept) < LARGE_SUMS:
            return []
        found = []
        for k in kept:
            found.append(loop.body.results[k])
            while terms := [x for x in found[-1].args_of("add") if x in self.totals]:
                found.append(terms[0])
            if found[-1] is not loop.params[k]:
                return []
        return found if all(self.kernel.readers[x] == 1 for x in found) else []

    def _in_runs(self, op: nodes.LoopOp, kept: list[int], start: Values) -> Values:
        """Add the terms of a few steps plainly, and compensate only the sum of such a run."""
        b, steps, count = self.b, op.count.bounds[0], len(op.carries)
        even = (n for n in range(_RUN, _RUN // 4, -1) if steps % n == 0)
        length = min(steps, next(even, _RUN))

        def run(number: Value, state: Values) -> Values:
            first = b.map("mul", number, length)

            def step(i: Value, carries: Values) -> Values:
                i = b.map("min", b.map("add", first, i), steps - 1)  # It only tells the bounds.
                return self.block(op.body, [i, *carries])

            start = [b.zeros(x) if k in kept else x for k, x in enumerate(state[:count])]
            turns = b.map("min", b.map("sub", steps, first), length)
            found, errors = list(b.loop(turns, start, step)), []
            for k, earlier in zip(kept, state[count:], strict=True):
                found[k], error = self._sum(state[k], found[k], earlier)
                errors.append(error)
            return [*found, *errors]

        return b.loop(b.const(-(-steps // length), op.count.dtype), start, run)


@compiler_pass
def compensate_sums(kernel: KernelIR) -> KernelIR:
    """Each step must only add to such a total, as `batch_sums.py` makes sure."""
    sums = (op.result for op in kernel.ops if isinstance(op, nodes.PoolOp) and op.fn == "add")
    partial = value_flows(kernel, False).reach(sums)
    totals = {x for cycle in running_totals(kernel, partial) for x in cycle}
    return _Compensate(kernel, partial, totals).run() if totals else kernel
