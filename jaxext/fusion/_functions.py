"""Decide which calls in fused code stay calls. All others are inlined.

Inlined code runs no slower, but small functions that each call the next twice would make a body of
exponential length. A call hides its function from the passes that run on the caller, so it stays
only where none of those would gain from a look inside.
"""

import collections

from jaxext import _compat
from jaxext._compat import Eqn
from jaxext._compiler.analysis.work import is_counted
from jaxext._compiler.cutting.axes import Axes
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.nodes import FunctionIR, KernelIR
from jaxext._jaxprs.calls import inlined_size
from jaxext.fusion._graph import callee

#: The equations, when inlined, of the smallest function and of the smallest piece that has any.
_LEAST_FUNCTION, _LEAST_PIECE = 64, 2000
#: A write is sparse if it touches at most this part of its buffer.
_SPARSITY = 16


def worth_sharing(eqn: Eqn) -> set[int]:
    """The ids of the jaxprs in a long equation that are long too, and are called more than once."""
    bodies = list(_compat.inner_jaxprs(eqn))
    if sum(map(inlined_size, bodies)) < _LEAST_PIECE:
        return set()
    called = filter(None, (callee(x) for body in bodies for x in _compat.equations(body)))
    counts = collections.Counter(id(x) for x in called if inlined_size(x) >= _LEAST_FUNCTION)
    return {key for key, count in counts.items() if count > 1}


def can_stand_alone(function: FunctionIR) -> bool:
    """Whether a function is pure and ends on any arguments, and its caller need not see into it."""
    if not is_counted(function.body.ops):
        return False
    values = [*function.body.params, *(x for op in function.ops for x in op.results)]
    if any(x.dtype.kind == "c" for x in values):  # The caller splits each into two.
        return False
    for op in function.ops:
        if isinstance(op, nodes.PoolOp):
            return False
        # The caller could make a sparse update in place, where the function must copy the array.
        if isinstance(op, nodes.WriteOp) and _SPARSITY * op.x.size <= op.place.buffer.size:
            return False
    return True


def hides_batch_sums(kernel: KernelIR) -> bool:
    """Whether the likeliest cut has sums over the programs, which no call may make or take."""
    axes = Axes(kernel)
    longest = max(axes.classes.values(), default=0)
    return bool(axes.sums_over([x for x, length in axes.classes.items() if length == longest]))
