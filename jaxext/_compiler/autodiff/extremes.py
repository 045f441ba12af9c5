"""Make `atomic_max`, `atomic_min` and `atomic_cas` differentiable.

The tangent of a maximum is the mean over the values that tie for it. Where a buffer only collects
extremes, the final values tell the winners, in any order and in parallel: see `among_winners`.
Otherwise `lane_by_lane` follows the operations one at a time.
"""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxext._compiler.analysis import ownership
from jaxext._compiler.frontend.importer import apply
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import Buffer, KernelIR, Op, Place, Value
from jaxext._compiler.ir.rewrite import Rewriter
from jaxext._compiler.ir.types import I32, is_inexact, is_narrow, widened
from jaxext.primitives.functional import same_value

_UNROUNDED = "abs ceil floor keep max min neg round select sign stop_gradient".split()


def is_nonlinear(op: Op) -> bool:
    return isinstance(op, nodes.CasOp) or (
        isinstance(op, nodes.AtomicOp) and op.fn in ("max", "min")
    )


def _reproducible(kernel: KernelIR, x: Value) -> bool:
    """Whether every compilation gives `x` the same bits. At most one rounding may lead to it, as a
    compiler may fuse two, reorder a sum, or skip rounding to a narrow float."""
    pending, seen = [(x, 1)], set()
    while pending:
        x, roundings = item = pending.pop()
        if item in seen or not is_inexact(x.dtype):
            continue
        seen.add(item)
        if (op := x.op) is None or (
            isinstance(op, nodes.MemoryOp) and op.place.buffer in kernel.outputs
        ):
            return False
        fn = op.fn if isinstance(op, nodes.MapOp | nodes.ReduceOp) else None
        is_basic = isinstance(op, nodes.MapOp) and fn in ("add", "sub", "mul", "convert")
        if is_basic and not is_narrow(x.dtype):
            roundings -= 1
        elif isinstance(op, nodes.LoadOp) and op.place.buffer not in kernel.inputs:
            return False
        elif (
            not isinstance(op, nodes.ConstOp | nodes.ViewOp | nodes.ReshapeOp | nodes.LoadOp)
            and fn not in _UNROUNDED
        ):
            return False
        if roundings < 0:
            return False
        pending += [(arg, roundings) for arg in op.args]
    return True


def collects_extremes(kernel: KernelIR, buffer: Buffer) -> bool:
    """Whether `among_winners` applies to an output."""
    return ownership.accumulation(kernel, buffer) in ("max", "min") and all(
        _reproducible(kernel, op.args[0]) for op, _ in kernel.uses[buffer]
    )


class _Winners(Rewriter):
    def __init__(self, kernel: KernelIR, finals: Mapping[Buffer, Buffer], count: bool) -> None:
        super().__init__(kernel)
        self.finals, self.count = finals, count
        self.b.constant.update(finals.values())

    def visit(self, op: Op) -> Values:
        if not isinstance(op, nodes.AtomicOp) or op.place.buffer not in self.finals:
            return super().visit(op)
        b, x, place = self.b, self.env[op.x], self.place(op.place)
        wins = b.map("eq", x, b.load(self.place(op.place, self.finals[op.place.buffer])))
        term = wins if self.count else b.select(wins, x, 0)
        b.accumulate("add", place, b.convert(term, place.buffer.dtype))
        return ()


@compiler_pass
def among_winners(
    kernel: KernelIR, finals: Mapping[Buffer, Buffer], totals: Mapping[Buffer, Buffer], count: bool
) -> KernelIR:
    """Sum or `count` into `totals` the values that equal the final ones, which are new inputs."""
    rewriter = _Winners(kernel, finals, count)
    rewriter.buffers.update(totals)
    inputs = [buffer for buffer in kernel.inputs if buffer not in finals]
    return rewriter.run(inputs=(*inputs, *finals.values()))


@jax.custom_jvp
def _blend(exact: Array, old: Array, new: Array, weight: Array) -> Array:
    """`exact`, with the tangent of `old` moved towards that of `new` by `weight`."""
    return exact


@_blend.defjvp
def _blend_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    weight, (_, old, new, _) = primals[3], tangents
    kept, gained = jnp.where(weight == 1, 0, old), jnp.where(weight == 0, 0, new)
    return _blend(*primals), kept * (1 - weight) + gained * weight


def _extreme(old: Array, new: Array, ties: Array, is_max: Array) -> tuple[Array, Array]:
    """A cell's next value, and how many values beside the first tie for it."""
    beats = jnp.where(is_max, new > old, new < old)
    ties = jnp.where(beats, 0, ties + (new == old))
    weight = jnp.where(beats | (new == old), 1 / (1 + ties).astype(old.dtype), 0)
    exact = jax.lax.stop_gradient(jnp.where(beats | (new != new), new, old))
    return _blend(exact, old, new, weight), ties


def _swapped(old: Array, expected: Array, new: Array) -> Array:
    return jnp.where(same_value(old, expected), new, old)


class _LaneByLane(Rewriter):
    def __init__(self, kernel: KernelIR, target: Buffer) -> None:
        super().__init__(kernel)
        self.target = target

    def visit(self, op: Op) -> Values:
        b = self.b
        if isinstance(op, nodes.LocalOp) and op.buffer is self.target:
            self.ties = b.alloc("ties", self.target.shape, I32)
        if not isinstance(op, nodes.WriteOp) or op.place.buffer is not self.target:
            return super().visit(op)
        if not is_nonlinear(op):
            b.store(self.place(op.place, self.ties), b.const(0, I32))
            return super().visit(op)
        place = self.place(op.place)
        shape, count = place.access.shape, place.access.size
        operands = [place.mask or b.const(True, bool), *self.values(op.args), *b.coordinates(place)]
        tables = [b.snapshot(b.reshape(b.broadcast(x, shape), [count])) for x in operands]
        olds = b.alloc("old", [count], self.target.dtype, zeroed=False)

        def lane(i: Value, _: Values) -> Values:
            live, *rest = (b.load(b.row(table, [i])) for table in tables)
            cell, tally = (b.row(x, rest[len(op.args) :], live) for x in (place.buffer, self.ties))
            b.store(b.row(olds, [i]), self._lane(op, cell, tally, rest[: len(op.args)]))
            return ()

        b.loop(count, (), lane)
        return [b.reshape(b.load(b.whole(olds)), shape)]

    def _lane(self, op: nodes.WriteOp, cell: Place, tally: Place, args: Values) -> Value:
        b = self.b
        old = b.load(cell)
        if isinstance(op, nodes.CasOp):
            (new,), ties = apply(b, _swapped, old, *args), b.const(0, I32)
        else:
            is_max = b.const(op.fn == "max", bool)
            wide = (b.convert(x, widened(x.dtype)) for x in (old, args[0]))  # For `1 / ties`.
            new, ties = apply(b, _extreme, *wide, b.load(tally, poison=False), is_max)
        b.store(cell, b.convert(new, old.dtype))
        b.store(tally, ties)
        return old


@compiler_pass
def lane_by_lane(kernel: KernelIR, buffer: Buffer) -> KernelIR:
    """Turn the nonlinear atomics on a local buffer into loads and stores."""
    return _LaneByLane(kernel, buffer).run()
