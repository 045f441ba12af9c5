"""Give each Fourier transform another axis for its vectors, and a length that stays in cache."""

import math

from jaxtyping import Array

from jaxext._compiler.analysis.work import LONG_ROW, transform_axis, vector_axis
from jaxext._compiler.frontend.fourier import Parts, butterflies_p, in_two_steps
from jaxext._compiler.frontend.importer import apply
from jaxext._compiler.frontend.reader import specialize
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import KernelIR, PrimitiveOp
from jaxext._compiler.ir.rewrite import Rewriter, replace_ops
from jaxext._compiler.ir.types import Shape
from jaxext._compiler.machine import GENERIC

#: The terms of a transform whose vectors are worked on together, on the stack.
_MOST_TERMS = 512
#: The folds of a shorter one would fill too little of each vector.
_LEAST_FOLDED = 32


def _as_it_is(x: Array, y: Array, axis: int) -> Parts:
    x, y = butterflies_p.bind(x, y, axis=axis)
    return x, y


def _rows(n: int) -> int:
    """The shorter side of the fold of a length that best fills vectors both ways."""

    def vectors(rows: int) -> int:
        sides = rows, n // rows
        return sum(a * -(-b // LONG_ROW) for a, b in (sides, sides[::-1]))

    return min((k for k in range(math.isqrt(n), 0, -1) if n % k == 0), key=vectors)


def _is_ready(shape: Shape, axis: int) -> bool:
    n, others = shape[axis], math.prod(shape) // shape[axis]
    is_across = vector_axis(shape) != axis or (others < LONG_ROW and n < _LEAST_FOLDED)
    return n <= _MOST_TERMS and is_across


def _oriented(x: Array, y: Array, axis: int) -> Parts:
    n = x.shape[axis]
    if _is_ready(x.shape, axis):
        return _as_it_is(x, y, axis)
    others = [a for a, k in enumerate(x.shape) if a != axis and k >= LONG_ROW]
    if others and n < GENERIC.lanes**2:
        other = others[-1]
        x, y = _as_it_is(x.swapaxes(axis, other), y.swapaxes(axis, other), other)
        return x.swapaxes(axis, other), y.swapaxes(axis, other)
    rest = _oriented if n // _rows(n) > _MOST_TERMS else _as_it_is
    return in_two_steps(rest, x, y, axis, _rows(n))


@compiler_pass
def orient_transforms(kernel: KernelIR) -> KernelIR:
    def orient(rewriter: Rewriter, op: PrimitiveOp) -> Values:
        return apply(rewriter.b, specialize(_oriented, axis=axes[op]), *rewriter.values(op.args))

    axes = {op: transform_axis(op) for op in kernel.find(PrimitiveOp)}
    left = [op for op, a in axes.items() if a is not None and not _is_ready(op.args[0].shape, a)]
    return replace_ops(kernel, left, orient)
