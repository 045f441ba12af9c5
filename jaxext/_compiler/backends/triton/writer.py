"""Print the pure operations and the control flow of a kernel."""

import abc
import collections
import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import assert_never

import numpy as np
from jax import lax

from jaxext._compiler.backends.triton import arithmetic, barriers, tiles
from jaxext._compiler.backends.triton.passes.shapes import pad, padded
from jaxext._compiler.backends.triton.tiles import atom, type_name
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.nodes import Block, KernelIR, Op, Value
from jaxext._compiler.ir.printer import mnemonic
from jaxext._compiler.ir.source import Unsupported
from jaxext._compiler.ir.types import F32, I32, U32, is_inexact
from jaxext.primitives.functional import identity_of

#: An expression that is used once stays unnamed up to this length.
_INLINE = 48
_COMBINE = {"mul": "product", "max": "larger", "min": "smaller"}


class Writer(abc.ABC):
    """A `do_` method prints one kind of operation, and returns the text of any result.

    Args:
        fenced: The operations that need a barrier before them.
    """

    def __init__(self, kernel: KernelIR, fenced: set[Op]) -> None:
        self.kernel, self.fenced = kernel, fenced
        self.lines: list[str] = []
        self.depth = 1
        self.texts: dict[Value, str] = {}
        self.unbroadcast: dict[Value, str] = {}
        self.numbers = itertools.count()
        self.uses: collections.Counter[Value] = collections.Counter()
        self._count(kernel.body, 0)

    def _count(self, block: Block, level: int) -> None:
        """A use in an inner block counts double, so that no work moves into a loop."""
        for x in (*(x for op in block.ops for x in op.operands), *block.results):
            self.uses[x] += 1 if x.level == level else 2
        for inner in (inner for op in block.ops for inner in op.blocks):
            self._count(inner, level + 1)

    def line(self, text: str) -> None:
        self.lines.append("    " * self.depth + text)

    @contextlib.contextmanager
    def suite(self, head: str) -> Iterator[None]:
        self.line(f"{head}:")
        self.depth, before = self.depth + 1, len(self.lines)
        yield
        if len(self.lines) == before:
            self.line("pass")
        self.depth -= 1

    def fresh(self, stem: str = "v") -> str:
        return f"{stem}{next(self.numbers)}"

    def let(self, text: str, stem: str = "v") -> str:
        """A name for an expression."""
        if text.isidentifier():
            return text
        self.line(f"{(name := self.fresh(stem))} = {text}")
        return name

    def assign(self, names: Sequence[str], texts: Sequence[str]) -> None:
        if changed := [pair for pair in zip(names, texts, strict=True) if pair[0] != pair[1]]:
            self.line(" = ".join(", ".join(side) for side in zip(*changed, strict=True)))

    def exact(self, x: Value) -> str:
        """A value, with its dtype and its padded shape."""
        known = x.number
        return self.texts[x] if known is None else tiles.full(known, x.dtype, x.shape)

    def loose(self, x: Value) -> str:
        """A value, with its dtype, where Triton will broadcast it."""
        known = x.number
        if known is not None:
            return tiles.full(known, x.dtype)
        return self.unbroadcast.get(x, self.texts[x])

    def bare(self, x: Value) -> str:
        """A value, where Triton will broadcast it, and takes a number too."""
        known = x.number
        return self.loose(x) if known is None else tiles.literal(known, x.dtype)

    def block(self, block: Block) -> list[str]:
        for op in block.ops:
            if op in self.fenced:
                self.line("tl.debug_barrier()")
            if text := self._print(op):
                (x,) = op.results
                cheap = (
                    isinstance(op, nodes.MapOp | nodes.IotaOp | nodes.ReshapeOp)
                    and len(text) <= _INLINE
                )
                self.texts[x] = text if cheap and self.uses[x] == 1 else self.let(text)
        return [self.exact(x) for x in block.results]

    def _print(self, op: Op) -> str | None:
        if isinstance(op, nodes.AllocOp | nodes.MemoryOp):
            return self.memory(op)
        match op:
            case nodes.ConstOp():  # A scalar is written where it is used.
                return None
            case nodes.IotaOp():
                return tiles.positions(op.result.shape, 0)
            case nodes.ViewOp():
                return self.do_view(op, op.x)
            case nodes.ReshapeOp():
                return f"tl.reshape({self.exact(op.x)}, {padded(op.result.shape)})"
            case nodes.HintOp():
                return self.do_hint(op, op.x)
            case nodes.MapOp():
                return self.do_map(op, *op.args)
            case nodes.ReduceOp():
                return self.do_reduce(op, op.x)
            case nodes.DotOp():
                return self.do_dot(op, op.a, op.b)
            case nodes.IfOp():
                return self.do_if(op, op.predicate)
            case nodes.LoopOp():
                return self.do_loop(op, op.count, *op.carries)
            case nodes.PrimitiveOp():
                raise Unsupported("linear algebra that needs LAPACK", op.source)
            case (
                nodes.CallOp()
                | nodes.SnapshotOp()
                | nodes.CheckOp()
                | nodes.PrintOp()
                | nodes.PoolOp()
            ):
                raise Unsupported(f"`{mnemonic(op)}`", op.source)  # The pipeline removes these.
            case _:
                assert_never(op)

    @abc.abstractmethod
    def memory(self, op: nodes.AllocOp | nodes.MemoryOp) -> str | None: ...

    def do_view(self, op: nodes.ViewOp, x: Value) -> None:
        (out,), access = op.results, op.access
        if out.number is not None:
            return
        text, shape = tiles.view(self.exact(x), x.shape, x.dtype, access)
        if len(text) > _INLINE or (self.uses[out] > 1 and "(" in text):
            text = self.let(text)
        self.texts[out] = self.unbroadcast[out] = text
        if shape != padded(out.shape):
            self.texts[out] = f"tl.broadcast_to({text}, {padded(out.shape)})"

    def do_hint(self, op: nodes.HintOp, x: Value) -> str:
        """Triton takes powers of two, and a promise about a padded axis would not be kept."""
        name, text = op.name, self.exact(x)
        if x.dtype.kind not in "iu" or (name == "max_contiguous" and not x.shape):
            return text
        values = [v & -v for v in op.values]
        for axis, n in enumerate(x.shape):
            most = n if name == "max_contiguous" else values[axis]
            values[axis] = min(values[axis], most) if pad(n) == n else 1
        return f"tl.{name}({text}, {values})"

    def do_map(self, op: nodes.MapOp, *args: Value) -> str:
        fn, dtype = op.fn, op.result.dtype
        if fn in ("convert", "bitcast"):
            how = ", bitcast=True" if fn == "bitcast" else ""
            return f"{atom(self.exact(args[0]))}.to({type_name(dtype)}{how})"
        template = arithmetic.template(fn, args[-1].dtype)
        is_call = template.endswith(")")
        takes_numbers = not is_call or fn in ("select", "max", "min")
        takes_numbers &= any(x.number is None for x in args)
        texts = [self.bare(x) if takes_numbers else self.exact(x) for x in args]
        if fn.startswith("shift") or (fn in ("div", "rem") and dtype.kind in "iu"):
            texts[1] = tiles.filled(texts[1], args[1].shape, np.ones((), dtype))
            texts[0] = self.exact(args[0])
        if template.startswith("libdevice") and len({x.shape for x in args}) > 1:
            texts = [f"tl.broadcast_to({text}, {padded(op.result.shape)})" for text in texts]
        text = template.format(*(texts if is_call else map(atom, texts)))
        counts_bits = fn in ("clz", "population_count") and dtype != I32
        return f"{text}.to({type_name(dtype)})" if counts_bits else text

    def do_reduce(self, op: nodes.ReduceOp, x: Value) -> str:
        fn, axes = op.fn, op.axes
        text = tiles.filled(self.exact(x), x.shape, identity_of(fn, x.dtype), axes)
        for axis in reversed(axes):
            text = _reduce(fn, x, text, axis)
        return text

    def do_dot(self, op: nodes.DotOp, x: Value, y: Value) -> str:
        rank, zero, out = len(x.shape), np.zeros((), x.dtype), padded(op.result.shape)
        texts = [
            tiles.filled(self.exact(z), z.shape, zero, [axis])
            for z, axis in ((x, rank - 1), (y, rank - 2))
        ]
        if rank > 3:
            batch = math.prod(out[:-2])
            texts = [
                f"tl.reshape({text}, {[batch, *padded(z.shape[-2:])]})"
                for text, z in zip(texts, (x, y), strict=True)
            ]
        if x.dtype.itemsize == 8:
            texts.append('input_precision="ieee", out_dtype=tl.float64')
        elif x.dtype == F32 and not _allows_tf32(op.precision):
            texts.append('input_precision="ieee"')
        elif x.dtype == F32:
            texts = [*(f"to_tf32({text})" for text in texts), "input_precision=usual_precision()"]
        text = f"tl.dot({', '.join(texts)})"
        return f"tl.reshape({text}, {out})" if rank > 3 else text

    def do_if(self, op: nodes.IfOp, predicate: Value) -> None:
        names = [self.fresh() for _ in op.results]
        for head, block in zip((f"if {self.exact(predicate)}", "else"), op.blocks, strict=True):
            if block.ops or names or head != "else":
                with self.suite(head):
                    self.assign(names, self.block(block))
        self.texts.update(zip(op.results, names, strict=True))

    def do_loop(self, op: nodes.LoopOp, count: Value, *carries: Value) -> None:
        block, names = op.body, [self.fresh("carry") for _ in carries]
        index, counter = block.params[0], self.fresh("i")
        self.texts.update(zip([*block.params, *op.results], [counter, *names, *names], strict=True))
        varying = [padded(x.shape) for x in carries if x.number is None]
        starts = list(zip(names, carries, strict=True))
        # Triton 3.6 drops a `while`'s flag from its results, and then miscounts those after it.
        for name, x in starts[1:] + starts[:1] if op.conditional else starts:
            text = self.exact(x)
            if x.number is None and varying.count(padded(x.shape)) > 1:
                # Triton misses a carry that takes another's value if both start as one object.
                text = "tl.where(True, {0}, {0})".format(self.let(text))
            self.line(f"{name} = {text}")
        if op.conditional:
            self.line(f"{counter} = {tiles.full(0, index.dtype)}")
            with self.suite(f"while {names[0]}"):
                self.assign([*names, counter], [*self.block(block), f"{counter} + 1"])
            return
        step, stages = self.fresh("step"), "" if barriers.can_prefetch(op) else ", num_stages=1"
        # Triton's loops compare as signed.
        stop = f"{atom(self.exact(count))}.to(tl.int64)" if count.dtype == U32 else self.bare(count)
        with self.suite(f"for {step} in tl.range(0, {stop}{stages})"):
            if self.uses[index]:
                self.line(f"{counter} = tl.cast({step}, {type_name(index.dtype)})")
            self.assign(names, self.block(block))


def _allows_tf32(precision: lax.PrecisionLike) -> bool:
    """As in JAX on a GPU, all precisions but the highest do."""
    fast = None, lax.Precision.DEFAULT, lax.Precision.HIGH, lax.DotAlgorithmPreset.TF32_TF32_F32
    return all(p in fast for p in (precision if type(precision) is tuple else (precision,)))


def _reduce(fn: str, x: Value, text: str, axis: int) -> str:
    if fn == "add" and x.dtype == F32 and len(x.shape) == 3:  # It may look like a matrix product.
        return f"tl.reduce({text}, {axis}, plus)"
    if fn == "add" or (fn in ("max", "min") and not is_inexact(x.dtype)):
        return f"tl.{'sum' if fn == 'add' else fn}({text}, {axis})"
    return f"tl.reduce({text}, {axis}, {_COMBINE.get(fn, f'bits_{fn}')})"
