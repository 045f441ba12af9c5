"""Turn complex values into pairs of real ones.

A local buffer becomes two, and an argument gets a last dimension of 2.
"""

import functools
import itertools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxext._compiler.analysis import ownership
from jaxext._compiler.frontend.complex_math import FUNCTIONS, multiply
from jaxext._compiler.frontend.importer import apply
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.builder import Builder, Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import Block, Buffer, KernelIR, Op, Place, Value
from jaxext._compiler.ir.printer import mnemonic
from jaxext._compiler.ir.rewrite import Rewriter, rebuild, rebuild_at
from jaxext._compiler.ir.source import Unsupported
from jaxext._compiler.ir.types import BOOL, I32
from jaxext._compiler.machine import GENERIC
from jaxext._compiler.passes.serialize import serialize
from jaxext.primitives._access import Access, Dim

PRIMITIVES = ("real", "imag", "complex", "conj")


def _product(a: Array, b: Array, axes: tuple[int, ...]) -> Sequence[Array]:
    shape = [n for axis, n in enumerate(a.shape) if axis not in axes]
    a, b = (jnp.moveaxis(x, axes, range(len(axes))).reshape(-1, *shape) for x in (a, b))
    return lax.scan(lambda z, row: (multiply(*z, *row), None), (a[0], b[0]), (a[1:], b[1:]))[0]


def _matches(a: Array, b: Array, c: Array, d: Array) -> Array:
    return ((a == c) & (b == d)) | (((a != a) | (b != b)) & ((c != c) | (d != d)))


def _is_complex(x: Value | Buffer) -> bool:
    return x.dtype.kind == "c"


def _real_dtype(x: Value | Buffer) -> np.dtype:
    return np.dtype(f"f{x.dtype.itemsize // 2}")


def _paired(buffer: Buffer) -> Buffer:
    return Buffer(buffer.name, (*buffer.shape, 2), _real_dtype(buffer))


def _real_products(b: Builder, op: nodes.DotOp, p: Value, q: Value, r: Value, s: Value) -> Values:
    """`p @ r`, `q @ r`, `p @ s` and `q @ s`. A vector's parts share each pass over a matrix."""
    dot = functools.partial(b.dot, dtype=_real_dtype(op.result), precision=op.precision)
    *batch, m, n = op.result.shape
    rank = len(batch) + 2

    def by_rows(p: Value, q: Value, *matrices: Value) -> list[Value]:
        is_first = b.map("eq", b.iota(I32, [*batch, 2, p.shape[-1]], rank - 2), 0)
        both = [dot(b.select(is_first, p, q), x) for x in matrices]
        whole = Access.whole(both[0].shape)
        row = (*batch, 1, m * n)
        picks = (
            Access(row, (*whole.dims[:-2], Dim(k, (0,) * rank), whole.dims[-1])) for k in (0, 1)
        )
        return [b.reshape(b.view(x, k), op.result.shape) for k, x in itertools.product(picks, both)]

    if m == 1 < n and n * op.a.shape[-1] * op.b.dtype.itemsize > GENERIC.l1_bytes:
        pr, ps, qr, qs = by_rows(p, q, r, s)
        return pr, qr, ps, qs
    is_fixed = op.a.level < op.result.level  # It is transposed before the loop.
    if n == 1 < m and is_fixed and m * op.a.shape[-1] * op.a.dtype.itemsize > GENERIC.l1_bytes:
        order = [*range(rank - 2), rank - 1, rank - 2]
        return by_rows(*(b.transpose(x, order) for x in (r, s, p, q)))
    return dot(p, r), dot(q, r), dot(p, s), dot(q, s)


class _SplitComplex(Rewriter):
    """`env` maps a complex value to its real part, and `imaginary` to the other."""

    def __init__(self, kernel: KernelIR) -> None:
        super().__init__(kernel)
        self.imaginary: dict[Value, Value] = {}
        self.planes: dict[Buffer, list[Buffer]] = {}
        for buffer in filter(_is_complex, kernel.arguments):
            self.replace_buffer(buffer, _paired(buffer))

    def _parts(self, values: Values) -> list[Value]:
        return [part for x in values for part in (self.env[x], self.imaginary.get(x)) if part]

    def _join(self, values: Values, parts: Values) -> list[Value]:
        """The inverse of `_parts`: it records the imaginary parts, and returns the real ones."""
        rest, real = iter(parts), []
        for x in values:
            real.append(next(rest))
            if _is_complex(x):
                self.imaginary[x] = next(rest)
        return real

    def _part(self, place: Place, k: int) -> Place:
        if planes := self.planes.get(place.buffer):
            return self.place(place, planes[k])
        lanes = place.access.shape
        access = Access(lanes, (*place.access.dims, Dim(k, (0,) * len(lanes))))
        return self.place(Place(place.buffer, access, place.indices, place.mask))

    def visit(self, op: Op) -> Values:
        b, parts = self.b, self._parts(op.args)
        if isinstance(op, nodes.ControlOp):
            return self._join(op.results, self.control(op, parts[1:], self._block))
        if isinstance(op, nodes.AllocOp) and _is_complex(old := op.buffer):
            type_ = old.shape, _real_dtype(old)
            self.planes[old] = [b.alloc(old.name, *type_, op.zeroed) for _ in range(2)]
            return ()
        if isinstance(op, nodes.SnapshotOp) and _is_complex(op.buffer):
            self.planes[op.buffer] = list(map(b.snapshot, parts))
            return ()
        if not any(map(_is_complex, (*op.args, *op.results))):
            return super().visit(op)
        if isinstance(op, nodes.PrintOp):
            return b.append(nodes.PrintOp(op.fmt, tuple(parts), tuple(map(_is_complex, op.args))))
        if isinstance(op, nodes.MemoryOp):
            return self._join(op.results, self._memory(op, parts))
        return self._join(op.results, self._pure(op, parts))

    def _block(self, block: Block, params: Values) -> Values:
        self.block(block, self._join(block.params, params))
        return self._parts(block.results)

    def _memory(self, op: nodes.MemoryOp, parts: Values) -> Values:
        b, places = self.b, [self._part(op.place, k) for k in range(2)]
        if not isinstance(op, nodes.CasOp):
            return [y for k in range(2) for y in rebuild_at(b, op, [parts[k]], places[k])]
        if op.result.shape or not ownership.is_owned(self.kernel, op.place.buffer):
            raise Unsupported("`cas` of complex numbers", op.source)
        old = [b.load(place) for place in places]
        (hit,) = apply(b, _matches, *old, *parts[:2])
        for k in range(2):
            b.store(places[k], b.select(hit, parts[2 + k], old[k]))
        return old

    def _pure(self, op: Op, parts: list[Value]) -> Values:
        b, out, name = self.b, op.result, mnemonic(op)
        match op, name, parts:
            case nodes.ConstOp(value=value), _, _:
                return [b.const(x, x.dtype) for x in (np.real(value.array), np.imag(value.array))]
            case (nodes.ViewOp() | nodes.ReshapeOp() | nodes.PoolOp()) as moves, _, _:
                return [rebuild(b, moves, [x])[0] for x in parts]
            case nodes.ReduceOp(fn="add", axes=axes), _, _:
                return [b.reduce("add", x, axes) for x in parts]
            case nodes.ReduceOp(fn="mul", axes=axes), _, _:
                return apply(b, lambda x, y: _product(x, y, axes), *parts)
            case nodes.DotOp() as product, _, [_, _, _, _]:
                pr, qr, ps, qs = _real_products(b, product, *parts)
                return [b.map("sub", pr, qs), b.map("add", ps, qr)]
            case nodes.DotOp(precision=precision), _, [p, q]:
                real = b.dot(p, q, _real_dtype(out), precision)
                return [real, b.zeros(real)]
            case nodes.PrimitiveOp(), "real" | "imag", _:
                return [parts[0] if name == "real" else parts[1]]
            case nodes.PrimitiveOp(), "complex", _:
                return [b.broadcast(x, out.shape) for x in parts]
            case nodes.PrimitiveOp(), "conj", [x, *rest]:
                return [x, b.map("neg", rest[0]) if rest else b.zeros(x)]
            case nodes.MapOp(), "convert", [x, y] if out.dtype == BOOL:
                return [b.map("or", b.convert(x, BOOL), b.convert(y, BOOL))]
            case nodes.MapOp(), "convert", [x, *rest]:
                return [b.convert(part, _real_dtype(out)) for part in (x, *(rest or [b.zeros(x)]))]
            case nodes.MapOp(), _, _ if name in FUNCTIONS:
                return [b.broadcast(x, out.shape) for x in apply(b, FUNCTIONS[name], *parts)]
        name = op.fn if isinstance(op, nodes.ReduceOp) else name
        raise Unsupported(f"`{name}` of complex numbers", op.source)


@compiler_pass
def split_complex(kernel: KernelIR) -> KernelIR:
    """The kernel on real buffers with the same bytes, in the same order."""
    values = [x for op in kernel.ops for x in op.results]
    if not any(map(_is_complex, [*values, *kernel.uses])):
        return kernel
    for buffer in filter(_is_complex, kernel.outputs):  # Two cells cannot swap atomically.
        if any(isinstance(op, nodes.CasOp) for op, _ in kernel.uses[buffer]):
            kernel = serialize(kernel, ownership.shared_axes(kernel, buffer))
    return _SplitComplex(kernel).run()
