"""Bring sums and products to the forms that the compiled back ends emit.

They come out in at least 32 bits, and a product with a vector or a very short sum becomes a
multiplication and a reduction. A small power becomes products and a root, and `nextafter` works on
bits. Nothing is derived or vectorised after this, so `stop_gradient` and pools go too, and a
negation under `abs`. `softplus(x)` and `softplus(-x)` then share their functions.
"""

import functools

import jax.numpy as jnp
import numpy as np

from jaxext._compiler.analysis.work import LONG_ROW, small_exponent
from jaxext._compiler.ir.builder import Builder, Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import DotOp, KernelIR, MapOp, Op, PoolOp, ReduceOp, Value
from jaxext._compiler.ir.rewrite import Rewriter, replace_ops
from jaxext._compiler.ir.source import Unsupported
from jaxext._compiler.ir.types import BOOL, is_narrow, widened

_ON_BOOLS = {"add": "or", "max": "or", "mul": "and", "min": "and"}
_FLOATS = (jnp.bfloat16, np.float16, np.float32, np.float64)


def _is_matrix_product(op: DotOp) -> bool:
    (m, k), n = op.a.shape[-2:], op.b.shape[-1]
    is_tall = max(k, n) < LONG_ROW <= max(op.result.shape)  # Its vectors run down the columns.
    return min(m, k) > 1 and n > 3 and not is_tall and op.result.dtype != BOOL


def _is_legal(op: Op) -> bool:
    if isinstance(op, ReduceOp):
        return not is_narrow(op.x.dtype) and not (op.x.dtype == BOOL and op.fn in _ON_BOOLS)
    if isinstance(op, DotOp):
        return _is_matrix_product(op) and op.a.dtype == op.result.dtype == widened(op.a.dtype)
    if isinstance(op, MapOp):
        is_plain = op.fn not in ("stop_gradient", "nextafter") and not small_exponent(op)
        return is_plain and not (op.fn == "abs" and op.args[0].args_of("neg"))
    return not isinstance(op, PoolOp)


def _power(b: Builder, x: Value, exponent: float) -> Value:
    """Its error is a few roundings, as that of JAX's `integer_pow` is.

    No part of it leaves the range of floats unless the result does.
    """
    one, inf = (b.const(number, x.dtype) for number in (1, np.inf))
    root = b.select(b.map("eq", x, b.map("neg", inf)), inf, b.map("sqrt", x))
    x, root = (b.map("div", one, y) if exponent < 0 else y for y in (x, root))
    is_whole = exponent.is_integer()
    factors = [x] * int(abs(exponent)) + ([] if is_whole else [root])
    product = functools.reduce(functools.partial(b.map, "mul"), factors)
    return product if is_whole else b.map("abs", product)


def _next_after(b: Builder, x: Value, y: Value) -> Value:
    """It is expanded this late since libraries write long chains of it, which each pass copies."""
    bits = np.dtype(f"i{x.dtype.itemsize}")
    own, other = (b.map("bitcast", z, dtype=bits) for z in (x, y))
    grows = b.map("eq", b.map("gt", y, x), b.map("gt", x, 0))
    step = b.select(grows, b.const(1, bits), -1)
    tiny = b.map("or", b.map("and", other, np.iinfo(bits).min), 1)
    moved = b.select(b.map("eq", x, 0), tiny, b.map("add", own, step))
    found = b.select(b.map("eq", x, y), y, b.map("bitcast", moved, dtype=x.dtype))
    return b.select(b.map("or", b.map("ne", x, x), b.map("ne", y, y)), np.nan, found)


def _make_legal(rewriter: Rewriter, op: Op) -> Values:
    b, args, dtype = rewriter.b, rewriter.values(op.args), op.result.dtype
    if exponent := small_exponent(op):
        return [b.broadcast(_power(b, args[0], exponent), op.result.shape)]
    if isinstance(op, MapOp) and op.fn == "nextafter":
        return [b.broadcast(_next_after(b, *args), op.result.shape)]
    if isinstance(op, MapOp) and op.fn == "abs":
        (x,) = args[0].args_of("neg") or args
        return [b.broadcast(b.map("abs", x), op.result.shape)]
    if not isinstance(op, ReduceOp | DotOp):
        return args
    args = [b.convert(x, widened(dtype)) for x in args]
    if isinstance(op, DotOp):
        return [b.convert(_dot(b, op, *args), dtype)]
    fn = _ON_BOOLS.get(op.fn, op.fn) if dtype == BOOL else op.fn
    return [b.convert(b.reduce(fn, args[0], op.axes), dtype)]


def _dot(b: Builder, op: DotOp, x: Value, y: Value) -> Value:
    (*batch, m, k), n = x.shape, y.shape[-1]
    if _is_matrix_product(op):
        return b.dot(x, y, x.dtype, op.precision)
    multiply, add = ("and", "or") if x.dtype == BOOL else ("mul", "add")
    if m > 1 and k > 1:  # Sum along the rows of `x`, where it is contiguous.
        y = b.transpose(y, [*range(len(batch)), len(batch) + 1, len(batch)])
        x, y = b.reshape(x, [*batch, m, 1, k]), b.reshape(y, [*batch, 1, n, k])
        return b.reduce(add, b.map(multiply, x, y), [len(batch) + 2])
    x, y = b.reshape(x, [*batch, m, k, 1]), b.reshape(y, [*batch, 1, k, n])
    return b.reduce(add, b.map(multiply, x, y), [len(batch) + 1])


def vector_products_as_sums(kernel: KernelIR) -> KernelIR:
    """Unlike the rest of `legalize`, this may come before the choice of lanes."""
    thin = (op for op in kernel.find(DotOp) if min(*op.a.shape[-2:], op.b.shape[-1]) == 1)
    return replace_ops(kernel, thin, _make_legal)


@compiler_pass
def check_dtypes(kernel: KernelIR) -> KernelIR:
    typed = [(x.dtype, op.source) for op in kernel.ops for x in op.results]
    for dtype, source in typed + [(buffer.dtype, None) for buffer in kernel.uses]:
        if dtype.kind not in "biuc" and dtype not in _FLOATS:
            raise Unsupported(f"the dtype {dtype}", source)
    return kernel


@compiler_pass
def legalize(kernel: KernelIR) -> KernelIR:
    return replace_ops(kernel, (op for op in kernel.ops if not _is_legal(op)), _make_legal)
