"""Run a box of programs together.

Each array has a leading axis for each axis of the grid, of length 1 where it is the same for all
programs. Where programs disagree on a branch or a trip count, all go along under a mask.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxext._compiler.analysis import ownership
from jaxext._compiler.analysis.liveness import Dependencies
from jaxext._compiler.analysis.uniformity import varying_sets
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.evaluate import evaluate
from jaxext._compiler.ir.interpret import Arrays, Interpreter
from jaxext._compiler.ir.nodes import Block, Buffer, KernelIR, Op, Value
from jaxext.primitives import functional
from jaxext.primitives._access import Access, Dim, both, unit

_FEW_TURNS = 16


def _reads_before_writes(kernel: KernelIR) -> set[Op]:
    """The reads whose innermost loop, which may be that over the grid, writes their buffer."""
    found: set[Op] = set()
    for buffer, uses in kernel.uses.items():
        for op, parents in uses:
            loops = nodes.loops_among(parents[buffer.level :])
            if loops[-1].touches[buffer] if loops else buffer in kernel.outputs:
                found.add(op)
    return found


def _runs_to_its_bound(kernel: KernelIR, op: nodes.LoopOp) -> bool:
    """Whether some program is likely to take a loop's most turns, or those are few."""
    if op.conditional:
        return False
    sources = Dependencies(kernel).reach([op.count])
    is_formula = not any(isinstance(node, Buffer | nodes.LoopOp) for node in sources)
    return op.count.bounds[1] <= (min(kernel.programs, 2**16) if is_formula else 0) + _FEW_TURNS


class LockStep(Interpreter):
    def __init__(self, kernel: KernelIR, arrays: Arrays, on_cpu: bool) -> None:
        super().__init__(kernel, arrays)
        self.on_cpu = on_cpu
        self.varying, self.rank = varying_sets(kernel), len(kernel.grid)
        self.fenced = _reads_before_writes(kernel)
        self.chunk: tuple[int, ...] = ()
        self.live: Array | None = None

    def programs(self, corner: Sequence[Array | int], chunk: Sequence[int]) -> Arrays:
        self.chunk, ids = tuple(chunk), []
        for axis, start in enumerate(corner):
            shape = [n if a == axis else 1 for a, n in enumerate(chunk)]
            ids.append(lax.broadcasted_iota(np.int32, shape, axis) + jnp.asarray(start, np.int32))
        return self.block(self.kernel.body, ids)

    def _lead(self, x: Value | Buffer) -> tuple[int, ...]:
        """The leading axes of the array that holds `x` for all programs."""
        pairs = zip(self.chunk, self.varying, strict=True)
        return tuple(n if x in along else 1 for n, along in pairs)

    def _fit(self, arrays: Arrays, values: Values) -> list[Array]:
        pairs = zip(arrays, values, strict=True)
        return [jnp.broadcast_to(x, self._lead(value) + value.shape) for x, value in pairs]

    def _ranked(self, x: Array, rank: int) -> Array:
        """A scalar of each program, ready to broadcast against tiles of this rank."""
        return x.reshape(x.shape + (1,) * (self.rank + rank - x.ndim))

    def pure(self, op: nodes.PureOp, args: Arrays) -> Arrays:
        out = op.results[0].type
        if isinstance(op, nodes.MapOp):
            return evaluate(op, out, [self._ranked(x, len(out.shape)) for x in args])

        def lift(depth: int, *args: Array) -> Arrays:
            if depth == self.rank:
                return evaluate(op, out, args)
            axes = tuple(0 if len(x) > 1 else None for x in args)
            args = tuple(x if len(x) > 1 else x.squeeze(0) for x in args)
            if 0 not in axes:
                return [y[None] for y in lift(depth + 1, *args)]
            return jax.vmap(lambda *args: lift(depth + 1, *args), axes)(*args)

        return lift(0, *args)

    def allocate(self, buffer: Buffer, start: Array) -> None:
        self.memory[buffer] = jnp.broadcast_to(start, self._lead(buffer) + buffer.shape)

    def check(self, op: nodes.CheckOp) -> None:
        """Only `debug` checks ranges."""

    def _locate(self, op: nodes.MemoryOp) -> tuple[Array, Access, list[Array], Array | None]:
        """The array, access, indices and mask of an operation, with the programs as lanes too."""
        place, ids = op.place, self.kernel.body.params
        rank, array = len(place.access.shape), self.memory[place.buffer]
        own = array.shape[: array.ndim - len(place.buffer.shape)]
        mask = self._ranked(self.env[place.mask], rank) if place.mask else None
        if isinstance(op, nodes.LoadOp):
            lead = self._lead(op.result)
        else:
            lead, live = own or self.chunk, self.live
            if live is not None:  # Programs that share a local buffer agree on what they write.
                live = live.any([a for a, n in enumerate(lead) if n == 1], keepdims=True)
                mask = both(mask, self._ranked(live, rank))
        dims = [Dim(0, unit(self.rank + rank, a, int(n > 1))) for a, n in enumerate(own)]
        indices = []
        for dim, index in zip(place.access.dims, place.access.spread(place.indices), strict=True):
            steps = [0] * self.rank
            if index is not None:
                x, terms = self.env[index], dict(index.affine.symbols) if index.affine else {}
                is_regular = all(v in ids or max(self._lead(v), default=1) == 1 for v in terms)
                if terms and is_regular and not dim.wraps and not index.shape and dim.limits:
                    # The index is the first program's plus a stride for each id, which XLA can
                    # run as a slice and not as a gather.
                    steps = [terms.get(id_, 0) * (n > 1) for id_, n in zip(ids, lead, strict=True)]
                    low, high = Dim(0, tuple(steps)).span(lead)
                    x = lax.slice(x, (0,) * self.rank, (1,) * self.rank)
                    limits = dim.limits[0] - low, dim.limits[1] - high
                    dim = dataclasses.replace(dim, limits=limits)
                indices.append(self._ranked(x, rank))
            dims.append(dataclasses.replace(dim, strides=(*steps, *dim.strides)))
        return array, Access(lead + place.access.shape, tuple(dims)), indices, mask

    def _fence(self, op: nodes.MemoryOp, found: Array) -> Array:
        """Finish a small read before the next write. XLA would fuse it into its later users, and
        keep the old cells for them by copying the whole buffer in every iteration."""
        buffer = op.place.buffer
        if op in self.fenced and 8 * found.size < self.memory[buffer].size:
            found, self.memory[buffer] = lax.optimization_barrier((found, self.memory[buffer]))
        return found

    def access(self, op: nodes.MemoryOp, args: Arrays) -> Arrays:
        buffer, (array, access, indices, mask) = op.place.buffer, self._locate(op)
        if isinstance(op, nodes.LoadOp):
            other = self._ranked(args[0], len(op.place.access.shape))
            found = functional.read(array, access, indices, mask, other, op.poison)
            return [self._fence(op, found)]
        *expected, x = (jnp.broadcast_to(arg, access.shape) for arg in args)
        if isinstance(op, nodes.CasOp):
            found = functional.compare_and_swap(array, access, indices, expected[0], x, mask)
            self.memory[buffer] = found[0]
            return found[1:]
        lanes, olds = (access, indices, x, mask), []
        order = dict(reverse=op.reverse, injective=ownership.is_exclusive(self.kernel, op.place))
        if op.results:
            old = functional.old_values(op.fn, array, *lanes, poison=op.poison, **order)
            olds = [self._fence(op, old)]
        self.memory[buffer] = functional.update(op.fn, self.memory[buffer], *lanes, **order)
        return olds

    def _under(self, mask: Array, block: Block, params: Arrays) -> list[Array]:
        outer, self.live = self.live, both(self.live, mask)
        results = self.block(block, params)
        self.live = outer
        return results

    def _where(self, mask: Array, a: Arrays, b: Arrays) -> list[Array]:
        pairs = zip(a, b, strict=True)
        return [jnp.where(self._ranked(mask, x.ndim - self.rank), x, y) for x, y in pairs]

    def branch(self, op: nodes.IfOp, predicate: Array) -> Arrays:
        if predicate.size == 1:
            return self.choose(
                op, predicate.reshape(()), lambda b: self._fit(self.block(b, ()), op.results)
            )
        then = self._under(predicate, op.then, ())
        otherwise = self._under(~predicate, op.otherwise, ())
        return self._fit(self._where(predicate, then, otherwise), op.results)

    def loop(self, op: nodes.LoopOp, count: Array, carries: Arrays) -> Arrays:
        block = op.body
        # At each turn of a loop of unknown length, an accelerator waits for the host.
        is_counted = not self.on_cpu and count.size > 1 and _runs_to_its_bound(self.kernel, op)

        def running(i: Array, carries: Arrays) -> Array:
            return carries[0] if op.conditional else i < count

        def step(i: Array, carries: Arrays) -> list[Array]:
            mask, params = running(i, carries), [i.reshape((1,) * self.rank), *carries]
            if mask.size == 1:
                return self._fit(self.block(block, params), op.results)
            results = self._under(mask, block, params)
            return self._fit(self._where(mask, results, carries), op.results)

        def go(i: Array, carries: Arrays) -> Array:
            if op.is_fixed or is_counted:
                return i < np.asarray(op.count.bounds[1], op.count.dtype)
            mask = running(i, carries)
            return (mask if self.live is None else mask & self.live).any()

        return self.repeat(block, count, step, self._fit(carries, op.results), go)
