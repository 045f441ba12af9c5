"""Import one equation of fused code as a gridless kernel.

Nothing is derived from that kernel, so calls are inlined at once. Axes are never merged, so that
each can still be followed.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxext._compat import Eqn, Jaxpr, core
from jaxext._compiler import pipeline
from jaxext._compiler.frontend import keys
from jaxext._compiler.frontend.importer import Importer
from jaxext._compiler.frontend.reader import Item, as_values
from jaxext._compiler.ir.builder import Builder
from jaxext._compiler.ir.nodes import Buffer, KernelIR, Value
from jaxext._compiler.ir.primitive import MARKERS, BoundPrimitive
from jaxext._compiler.ir.rewrite import finished
from jaxext._compiler.ir.source import Unsupported
from jaxext._compiler.ir.types import I32, widened
from jaxext.fusion._checks import Check, Recorder, failure
from jaxext.fusion._graph import callee
from jaxext.fusion._lockstep import POOLS, keeps_in_step, loop_tests
from jaxext.loops.interface import evaluate_taken, taken_p


class Imported(NamedTuple):
    """`kernel` has an input for each operand that is no literal, and an output for each result."""

    kernel: KernelIR
    checks: list[Check]


class _FusedImporter(Importer):
    def __init__(self, b: Builder) -> None:
        super().__init__(b)
        self.located = True
        self.recorder = Recorder(b)
        self.loop_tests: set[core.Var] = set()

    def run(
        self, jaxpr: Jaxpr, args: Sequence[Item], consts: Sequence[Item] | None = None
    ) -> list[Item]:
        self.loop_tests.update(loop_tests(jaxpr))
        return super().run(jaxpr, args, consts)

    def test(self, go: Value) -> tuple[Value, Value]:
        b = self.b
        flag, go = super().test(go)
        return b.pool("each", flag) if go.size > 1 else flag, go

    def equation(self, eqn: Eqn, args: list[Item]) -> Sequence[Item]:
        b, name = self.b, eqn.primitive.name
        if inner := callee(eqn):
            if name != "jit":
                return self.run(inner, args)
        elif name == "stop_gradient":
            return args
        elif eqn.primitive is taken_p:
            return self.apply(functools.partial(evaluate_taken, **eqn.params), args[0])
        elif name == "checkpointed_loop":
            return self.run(eqn.params["jaxpr"], args)
        elif name in POOLS and (eqn.outvars[0] in self.loop_tests or keeps_in_step(eqn)):
            (x,), fn = as_values(args), POOLS[name]
            flip = lambda x: b.map("not", x) if name == "unvmap_all" else x
            return [flip(b.pool(fn, b.reduce(fn, flip(x), range(len(x.shape)))))]
        elif found := failure(eqn):
            (fail, index), values = found, as_values(args)
            if isinstance(index, core.Literal):
                self.recorder.add(values[0], b.const(index.val, I32), fail)
            else:
                self.recorder.add(values[0], values[eqn.invars.index(index)], fail)
            return self.run(eqn.params["branches"][0], args[1:])
        elif name == "dot_general":
            return [self._dot(eqn, *as_values(args))]
        elif name == "eigh" or (name == "svd" and eqn.params["compute_uv"]):
            raise Unsupported(f"`{name}` (the signs of its vectors would not be XLA's)", b.source)
        elif name in ("kernel_call", "kernel_tangent", "fused"):
            raise Unsupported("a call of another kernel", b.source)
        elif name.endswith("callback") or name == "debug_print":
            raise Unsupported(f"`{name}`", b.source)
        elif name in MARKERS:
            impls = [keys.impl_of(x.aval) for x in eqn.invars]
            if (bound := BoundPrimitive(eqn.primitive, eqn.params, impls)).is_marker:
                found = zip(self.apply(bound.implement, *args), eqn.outvars, strict=True)
                return [b.convert(x, keys.raw_type(var.aval).dtype) for x, var in found]
        return super().equation(eqn, args)

    def _dot(self, eqn: Eqn, x: Value, y: Value) -> Value:
        """The longest axis of each kind is the product's own, and the others count as a batch."""
        b, dtype = self.b, keys.raw_type(eqn.outvars[0].aval).dtype
        if x.dtype != y.dtype:
            x, y = b.convert(x, dtype), b.convert(y, dtype)
        (x_sum, y_sum), (x_batch, y_batch) = eqn.params["dimension_numbers"]
        # Each axis gets a number, in the order of the result and then of the sum.
        rows = [(a, None) for a in range(len(x.shape)) if a not in (*x_sum, *x_batch)]
        columns = [(None, a) for a in range(len(y.shape)) if a not in (*y_sum, *y_batch)]
        batch, sums = list(zip(x_batch, y_batch, strict=True)), list(zip(x_sum, y_sum, strict=True))
        axes: list[tuple[int | None, int | None]] = [*batch, *rows, *columns, *sums]
        sizes = [x.shape[a] if a is not None else y.shape[c or 0] for a, c in axes]
        longest = lambda kind: max(map(axes.index, kind), key=sizes.__getitem__, default=None)
        m, n, k = longest(rows), longest(columns), longest(sums)
        outer = [a for a in range(len(axes)) if a not in (m, n, k)]

        def side(z: Value, which: int, order: list[int | None]) -> Value:
            spots = {axes[a][which]: i for i, a in enumerate(order) if a is not None}
            shape = [1 if a is None else sizes[a] for a in order]
            return b.broadcast(z, shape, [spots[d] for d in range(len(z.shape))])

        left, right = side(x, 0, [*outer, m, k]), side(y, 1, [*outer, k, n])
        summed, wide = len(axes) - len(sums), dtype if len(sums) < 2 else widened(dtype)
        order = [a for a in (*outer, m, n) if a is not None]
        product = b.dot(left, right, wide, eqn.params["precision"])
        product = b.reshape(product, [sizes[a] for a in order])
        product = b.reduce("add", product, [i for i, a in enumerate(order) if a >= summed])
        order = [a for a in order if a < summed]
        return b.convert(b.transpose(product, [order.index(a) for a in range(summed)]), dtype)


def import_equation(eqn: Eqn) -> Imported:
    """It raises `NotImplementedError` for what the `cpu` back end lacks."""
    buffer = lambda name, atom: Buffer(name, *keys.raw_type(atom.aval))
    inputs = {k: buffer("x", x) for k, x in enumerate(eqn.invars) if isinstance(x, core.Var)}
    outputs = [buffer("y", var) for var in eqn.outvars]
    b = Builder(inputs.values())
    with b.program(()) as body:
        importer, b.source = _FusedImporter(b), eqn.source_info.traceback
        args: list[Item] = [
            b.const(np.asarray(x.val), keys.raw_type(x.aval).dtype)
            if isinstance(x, core.Literal)
            else b.load(b.whole(inputs[k]))
            for k, x in enumerate(eqn.invars)
        ]
        for output, x in zip(outputs, as_values(importer.equation(eqn, args)), strict=True):
            b.store(b.whole(output), x)
    checks = importer.recorder.checks
    outputs += [x for check in checks for x in (check.earliness, check.message)]
    kernel = KernelIR(eqn.primitive.name, (), tuple(inputs.values()), tuple(outputs), body)
    return Imported(pipeline.FUSED_EQUATION(finished(kernel, b)), checks)
