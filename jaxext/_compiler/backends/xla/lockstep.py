"""Run a box of programs together.

Each array has a leading axis for each axis of the grid, of length 1 where it is the same for all
programs. Where programs disagree on a branch or a trip count, all go along under a mask.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxext._compiler.analysis import ownership
from jaxext._compiler.analysis.flows import Flows, joins
from jaxext._compiler.ir.evaluate import Function
from jaxext._compiler.ir.interpret import Interpreter
from jaxext._compiler.ir.nodes import WRITES, Block, Buffer, Kernel, Op, Value
from jaxext.primitives import functional
from jaxext.primitives.access import Access, Dim, both, unit


def _varying(kernel: Kernel) -> list[set[Any]]:
    """For each axis of the grid, the values and local buffers that may differ along it."""
    flows, shared = Flows(), set(kernel.inputs + kernel.outputs)
    for op, parents in kernel.body.walk():
        if not op.blocks:
            flows.add(op.operands, *op.results)
        if op.kind == "alloc":
            flows.add(op.args, op.attrs["buffer"])
        elif op.at and op.at.buffer not in shared:
            flows.add([op.at.buffer], *op.results)
            flows.add(
                [*op.operands, *parents[op.at.buffer.level :]] * (op.kind in WRITES), op.at.buffer
            )
        elif op.at and op.kind in WRITES:
            flows.add(kernel.body.params, *op.results)
        elif op.blocks:
            flows.add([op.blocks[0].params[1] if op.attrs.get("conditional") else op.args[0]], op)
            for sources, targets in joins(op):
                flows.add([op, *sources], *targets)
    return [flows.reach([id_]) for id_ in kernel.body.params]


def _reads_before_writes(kernel: Kernel) -> set[Op]:
    """The reads whose innermost loop, which may be that over the grid, writes their buffer."""
    found = set()
    for buffer, uses in kernel.uses.items():
        writes = [parents for op, parents in uses if op.kind in WRITES]
        for op, parents in uses:
            loops = [parent for parent in parents[buffer.level :] if parent.kind == "loop"]
            if any(loops[-1] in around for around in writes) if loops else buffer in kernel.outputs:
                found.add(op)
    return found


class LockStep(Interpreter):
    def __init__(self, kernel: Kernel, arrays: Sequence[Any]) -> None:
        super().__init__(kernel, arrays)
        self.varying, self.rank = _varying(kernel), len(kernel.grid)
        self.fenced = _reads_before_writes(kernel)
        self.chunk: tuple[int, ...] = ()
        self.live: Any = None

    def programs(self, corner: Sequence[Any], chunk: Sequence[int]) -> None:
        self.chunk, ids = tuple(chunk), []
        for axis, start in enumerate(corner):
            shape = [n if a == axis else 1 for a, n in enumerate(chunk)]
            ids.append(lax.broadcasted_iota(np.int32, shape, axis) + jnp.asarray(start, np.int32))
        self.block(self.kernel.body, ids)

    def _lead(self, x: Value | Buffer) -> tuple[int, ...]:
        return tuple(n if x in along else 1 for n, along in zip(self.chunk, self.varying))

    def _fit(self, arrays: Sequence[Any], values: Sequence[Value]) -> list[Any]:
        return [jnp.broadcast_to(x, self._lead(v) + v.shape) for x, v in zip(arrays, values)]

    def _ranked(self, x: Any, rank: int) -> Any:
        """A scalar of each program, ready to broadcast against tiles of this rank."""
        return None if x is None else x.reshape(x.shape + (1,) * (self.rank + rank - x.ndim))

    def pure(self, op: Op, *args: Any) -> Sequence[Any]:
        if op.kind == "map":
            return Function.of(op)(*(self._ranked(x, len(op.results[0].shape)) for x in args))

        def lift(depth: int, *args: Any) -> Any:
            if depth == self.rank:
                return Function.of(op)(*args)
            axes = tuple(0 if len(x) > 1 else None for x in args)
            args = tuple(x if len(x) > 1 else x.squeeze(0) for x in args)
            if 0 not in axes:
                return [y[None] for y in lift(depth + 1, *args)]
            return jax.vmap(lambda *args: lift(depth + 1, *args), axes)(*args)

        return lift(0, *args)

    def do_alloc(self, op: Op, *init: Any) -> Sequence[Any]:
        buffer = op.attrs["buffer"]
        start = init[0] if init else jnp.zeros((), buffer.dtype)
        self.memory[buffer] = jnp.broadcast_to(start, self._lead(buffer) + buffer.shape)
        return ()

    def _locate(self, op: Op) -> tuple[Any, Access, list[Any], Any]:
        """The array, access, indices and mask of an operation, with the programs as lanes too."""
        place, ids = op.place, self.kernel.body.params
        rank, array = len(place.access.shape), self.memory[place.buffer]
        own = array.shape[: array.ndim - len(place.buffer.shape)]
        mask = self._ranked(place.mask and self.env[place.mask], rank)
        if op.kind == "load":
            lead = self._lead(op.results[0])
        else:
            lead, live = own or self.chunk, self.live
            if live is not None:  # Programs that share a local buffer agree on what they write.
                live = live.any([a for a, n in enumerate(lead) if n == 1], keepdims=True)
            mask = both(mask, self._ranked(live, rank))
        dims = [Dim(0, unit(self.rank + rank, a, int(n > 1))) for a, n in enumerate(own)]
        indices = []
        for dim, index in zip(place.access.dims, place.access.spread(place.indices)):
            steps = [0] * self.rank
            if index is not None:
                x, terms = self.env[index], dict(index.form.symbols) if index.form else None
                regular = terms and all(
                    v in ids or max(self._lead(v), default=1) == 1 for v in terms
                )
                if terms and regular and not dim.wraps and not index.shape and dim.limits:
                    steps = [terms.get(id_, 0) * (n > 1) for id_, n in zip(ids, lead)]
                    low, high = Dim(0, tuple(steps)).span(lead)
                    x = lax.slice(x, (0,) * self.rank, (1,) * self.rank)
                    dim = dataclasses.replace(
                        dim, limits=(dim.limits[0] - low, dim.limits[1] - high)
                    )
                indices.append(self._ranked(x, rank))
            dims.append(dataclasses.replace(dim, strides=(*steps, *dim.strides)))
        return array, Access(lead + place.access.shape, tuple(dims)), indices, mask

    def _injective(self, op: Op) -> bool:
        return ownership.lanes_differ(op.place) and ownership.is_owned(self.kernel, op.place.buffer)

    def _fence(self, op: Op, found: Any) -> Any:
        """Finish a small read before the next write. XLA would fuse it into its later users, and
        keep the old cells for them by copying the whole buffer in every iteration."""
        buffer = op.place.buffer
        if op in self.fenced and 8 * found.size < self.memory[buffer].size:
            found, self.memory[buffer] = lax.optimization_barrier((found, self.memory[buffer]))
        return found

    def do_load(self, op: Op, other: Any) -> Sequence[Any]:
        other = self._ranked(other, len(op.place.access.shape))
        return [self._fence(op, functional.read(*self._locate(op), other, op.attrs["poison"]))]

    def do_atomic(self, op: Op, x: Any) -> Sequence[Any]:
        fn, buffer = op.attrs.get("fn", "xchg"), op.place.buffer
        array, access, indices, mask = self._locate(op)
        lanes = access, indices, jnp.broadcast_to(x, access.shape), mask
        order = dict(reverse=op.attrs.get("reverse", False), injective=self._injective(op))
        olds = [
            self._fence(
                op, functional.old_values(fn, array, *lanes, poison=op.attrs["poison"], **order)
            )
            for _ in op.results
        ]
        self.memory[buffer] = functional.update(fn, self.memory[buffer], *lanes, **order)
        return olds

    do_store = do_atomic

    def do_cas(self, op: Op, *args: Any) -> Sequence[Any]:
        array, access, indices, mask = self._locate(op)
        expected, x = (jnp.broadcast_to(arg, access.shape) for arg in args)
        found = functional.compare_and_swap(array, access, indices, expected, x, mask)
        self.memory[op.place.buffer] = found[0]
        return found[1:]

    def _under(self, mask: Any, block: Block, params: Sequence[Any]) -> list[Any]:
        outer, self.live = self.live, both(self.live, mask)
        results = self.block(block, params)
        self.live = outer
        return results

    def _where(self, mask: Any, a: Sequence[Any], b: Sequence[Any]) -> list[Any]:
        return [jnp.where(self._ranked(mask, x.ndim - self.rank), x, y) for x, y in zip(a, b)]

    def do_if(self, op: Op, predicate: Any) -> Sequence[Any]:
        if predicate.size == 1:
            return self.choose(
                op, predicate.reshape(()), lambda b: self._fit(self.block(b, ()), op.results)
            )
        then, otherwise = (
            self._under(predicate, op.blocks[0], ()),
            self._under(~predicate, op.blocks[1], ()),
        )
        return self._fit(self._where(predicate, then, otherwise), op.results)

    def do_loop(self, op: Op, count: Any, *carries: Any) -> Sequence[Any]:
        (block,) = op.blocks

        def running(i: Any, carries: Sequence[Any]) -> Any:
            return carries[0] if op.attrs["conditional"] else i < count

        def step(i: Any, carries: Sequence[Any]) -> list[Any]:
            mask, params = running(i, carries), [i.reshape((1,) * self.rank), *carries]
            if mask.size == 1:
                return self._fit(self.block(block, params), op.results)
            return self._fit(
                self._where(mask, self._under(mask, block, params), carries), op.results
            )

        def go(i: Any, carries: Sequence[Any]) -> Any:
            fixed = op.args[0].bounds[0] == op.args[0].bounds[1] and not op.attrs["conditional"]
            return i < op.args[0].bounds[0] if fixed else both(running(i, carries), self.live).any()

        return self.repeat(block, count, go, step, self._fit(carries, op.results))
