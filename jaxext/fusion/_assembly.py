"""Join the pieces of a region into its kernel."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxext._compat import core
from jaxext._compiler import pipeline
from jaxext._compiler.backends.choice import BackendName
from jaxext._compiler.cutting.compensate import compensate_sums
from jaxext._compiler.cutting.cut import build_cut, leader, section
from jaxext._compiler.cutting.deferred import deferred_part
from jaxext._compiler.cutting.halt import halt_on_failure
from jaxext._compiler.frontend import keys
from jaxext._compiler.ir.builder import Builder, Values
from jaxext._compiler.ir.manager import record
from jaxext._compiler.ir.nodes import Buffer, Constant, KernelIR, LoopOp, StoreOp, Value
from jaxext._compiler.ir.rewrite import Rewriter, finished
from jaxext._compiler.ir.types import I32, is_inexact
from jaxext._jaxprs.flat import variables
from jaxext.fusion._checks import Check
from jaxext.fusion._divisions import as_product
from jaxext.fusion._regions import Held, Member, Region, start_of


class Compiled(NamedTuple):
    """A region as kernels. A buffer that one of them gives may be the input of a later one.

    Attributes:
        kernels: The region's own, and then those that finish its sums over the programs.
        inputs: A buffer for each of the region's.
        outputs: The same. One may have a wider type than the region gives.
        starts: For a table, the input that it starts as.
        checks: Those of each piece that has some, in the order of the pieces.
    """

    kernels: list[KernelIR]
    inputs: list[Buffer]
    outputs: list[Buffer]
    starts: dict[Buffer, Buffer]
    checks: list[list[Check]]


class _Assembler:
    """`buffers` has one for each variable that may enter or leave, and `stored` those that do."""

    def __init__(
        self, region: Region, tables: Mapping[core.Var, Constant], backend: BackendName
    ) -> None:
        self.tables = tables
        self.region, self.buffers = region, dict[core.Var, Buffer]()
        self.backend: BackendName = backend
        self.inputs, self.outputs = list(region.inputs), region.outputs
        self.b = Builder(map(self._buffer, self.inputs))
        self.env: dict[core.Var, Value] = {}
        self.stored, self.wanted = dict.fromkeys(self.outputs), set(self.outputs)
        self.records: list[Buffer] = []
        self.checks: list[list[Check]] = []
        self.deferred: list[KernelIR] = []
        self.starts: dict[Buffer, Buffer] = {}

    def _buffer(self, x: core.Var) -> Buffer:
        if x not in self.buffers:
            self.buffers[x] = Buffer("y" if x in self.region.held else "x", *keys.raw_type(x.aval))
        return self.buffers[x]

    def _input(self, x: core.Var) -> Value:
        b, buffer = self.b, self._buffer(x)
        if x in self.tables:
            return b.reshape(b.const(self.tables[x].array.ravel(), buffer.dtype), buffer.shape)
        return b.load(b.whole(buffer))

    def _table(self, result: core.Var, start: core.Var | None) -> Buffer:
        if start in self.region.held:
            self.buffers[result] = self.buffers[start]
        elif start:
            self.starts[self._buffer(result)] = self._buffer(start)
        return self._buffer(result)

    def _add(self, k: int, member: Member, ids: Values) -> None:
        eqn, (piece, cut, _, outer) = self.region.graph.eqns[k], member
        operands = dict(zip(piece.inputs, variables(eqn.invars), strict=True))
        results = dict(zip(piece.kernel.outputs, eqn.outvars, strict=False))
        # Equal equations share a piece, so each needs tapes and records of its own.
        own = [*piece.kernel.outputs[len(results) :], *(x.buffer for x in cut.sums.tapes.values())]
        names = {old: Buffer(old.name, *old.type) for old in own}
        self.records += names.values()
        if checks := [Check(names[x.earliness], names[x.message], x.fail) for x in piece.checks]:
            self.checks.append(checks)
        if piece.table:
            names[piece.table.output] = self._table(
                eqn.outvars[0], start_of(self.region.graph, k, piece)
            )
        args = {buffer: self.env[x] for buffer, x in operands.items()}
        for position, buffer in piece.literals.items():
            literal = as_product(eqn).invars[position]
            assert isinstance(literal, core.Literal)
            args[buffer] = self.b.const(np.asarray(literal.val), buffer.dtype)
        cuts = list(zip((*outer, cut), ids, strict=True))
        found = build_cut(self.b, piece.kernel, cuts, args, names)
        self.env.update((x, found[buffer]) for buffer, x in results.items())
        leaving = {buffer: x for buffer, x in results.items() if x in self.wanted}
        if late := {buffer: x for buffer, x in leaving.items() if buffer in cut.sums.deferred}:
            names |= {buffer: self._buffer(x) for buffer, x in (operands | late).items()}
            self.deferred.append(kernel := deferred_part(piece.kernel, cut.sums, names))
            needed = (x for x in operands.values() if self._buffer(x) in kernel.inputs)
            self.stored |= dict.fromkeys(x for x in needed if x in self.region.held)
            for x in late.values():
                del self.stored[x]
        if cut.sums.compensated and self.backend == "cpu":
            # The groups' totals may cancel. Where it costs nothing, they meet in double precision.
            for buffer in leaving.keys() & cut.sums.partial:
                if is_inexact(buffer.dtype):
                    wide = np.promote_types(buffer.dtype, np.float64)
                    self.buffers[leaving[buffer]] = Buffer("y", buffer.shape, wide)

    def _store(self, x: core.Var, ids: Values) -> None:
        """Of the programs that hold the same part of a value, the first stores it."""
        b, buffer, held = self.b, self._buffer(x), self.region.held[x]
        if held is Held.TABLE:
            return
        ways = list(zip((*(level.held[x] for level in self.region.outer), held), ids, strict=True))
        at = {axis: i for axis, i in ways if isinstance(axis, int)}
        firsts = [b.map("eq", i, 0) for way, i in ways if way in (Held.WHOLE, Held.LOCAL)]

        def store() -> Values:
            if self.region.is_sum(x):
                place = section(b, buffer, at, leader(b) if held is Held.SUM else None)
                b.accumulate("add", place, b.convert(self.env[x], buffer.dtype))
            else:
                b.store(section(b, buffer, at), self.env[x])
            return ()

        if is_first := functools.reduce(b.both, firsts, None):
            b.branch(is_first, store, lambda: ())
        else:
            store()

    def compile(self, name: str) -> Compiled:
        b, region, backend = self.b, self.region, self.backend
        inputs = list(map(self._buffer, self.inputs))
        grid = *(level.length for level in region.outer), region.length
        with b.program(grid if region.length > 1 else ()) as body:
            ids = b.program_ids or [b.const(0, I32)]
            self.env.update((x, self._input(x)) for x in self.inputs)
            for k, member in sorted(region.members.items()):
                self._add(k, member, ids)
                for x in region.graph.eqns[k].outvars:  # A product then adds to its output itself.
                    if x in self.stored and region.is_sum(x):
                        self._store(x, ids)
            b.source = region.anchor.source_info.traceback
            for x in itertools.filterfalse(region.is_sum, self.stored):
                self._store(x, ids)
        outputs = *map(self._buffer, self.stored), *self.records
        main = KernelIR(name, b.grid, (*inputs, *self.starts), outputs, body, backend)
        main = record("assemble", finished(main, b))
        if any(member.cut.sums.compensated for member in region.members.values()):
            main = compensate_sums(main)
        main = halt_on_failure(main, {x.earliness for checks in self.checks for x in checks})
        rest = [dataclasses.replace(x, name=f"{name}_sums", backend=backend) for x in self.deferred]
        kernels = list(map(pipeline.SIMPLIFY, (main, *rest)))
        # XLA would compute an array that is not read, and copy one that a table starts as.
        unread = {x for x in inputs if not kernels[0].uses[x]}
        kernels[0] = kernels[0].with_signature((x for x in main.inputs if x not in unread), outputs)
        results = list(map(self._buffer, self.outputs))
        return Compiled(kernels, inputs, results, self.starts, self.checks)


def assemble(
    region: Region, tables: Mapping[core.Var, Constant], name: str, backend: BackendName
) -> Compiled:
    """`tables` has the values of some inputs."""
    return _Assembler(region, tables, backend).compile(name)


def in_place(found: Compiled, taken: int, given: int) -> Compiled:
    """The region with one of its outputs written over one of its inputs, if that is sound."""
    (kernel, *others), x, y = found.kernels, found.inputs[taken], found.outputs[given]
    if others or found.checks or kernel.find(LoopOp) or x.type != y.type or y in found.starts:
        return found
    if x not in kernel.inputs or x in found.starts.values() or len(kernel.uses[y]) != 1:
        return found
    if x.dtype.kind == "c":  # Its parts would be stored one after the other, a cell at a time.
        return found
    rewriter = Rewriter(kernel)
    rewriter.buffers[x] = y
    updating = rewriter.run()
    *reads, write = (use.op for use in updating.uses[y])
    # Any other read would first need a copy.
    if not isinstance(write, StoreOp) or any(op.place != write.place for op in reads):
        return found
    return found._replace(kernels=[updating], starts=found.starts | {y: x})
