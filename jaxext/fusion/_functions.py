"""Decide which calls in fused code stay calls. All others are inlined.

Inlined code runs no slower, but small functions that each call the next twice would make a body of
exponential length. A call hides its function from the passes that run on the caller, so it stays
only where none of those would gain from a look inside.
"""

import collections
from collections.abc import Hashable

from jaxext import _compat
from jaxext._compat import Eqn, Jaxpr
from jaxext._compiler.analysis.work import is_counted
from jaxext._compiler.cutting.axes import Axes
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.nodes import FunctionIR, KernelIR
from jaxext._compiler.ir.primitive import BoundPrimitive
from jaxext._compiler.ir.types import is_inexact
from jaxext.fusion._graph import callee

#: The least `_size` of a function, and of a piece that has any.
_LEAST_FUNCTION, _LEAST_PIECE = 64, 4000
#: Each of these is a hash. It counts for three times its operations, as XLA compiles one quickly.
_HASHES, _HASH_SIZE = ("random_bits", "random_fold_in", "random_split", "threefry2x32"), 600
#: A write is sparse if it touches at most this part of its buffer.
_SPARSITY = 16


def _size(eqn: Eqn) -> int:
    """About how many operations an equation becomes if all of it is inlined."""
    if eqn.primitive.name in _HASHES:
        return _HASH_SIZE
    return 1 + sum(map(_size_of_all, _compat.inner_jaxprs(eqn)))


@_compat.weakref_lru_cache
def _size_of_all(jaxpr: Jaxpr) -> int:
    return sum(map(_size, _compat.open_jaxpr(jaxpr)[0].eqns))


def identify(eqn: Eqn) -> Hashable:
    """What is equal for the equations that one function could stand for, or else `None`."""
    if eqn.primitive.name in _HASHES:
        return BoundPrimitive(eqn), *(x.aval for x in eqn.invars)
    return (inner := callee(eqn)) and id(inner)


def worth_sharing(eqn: Eqn) -> list[Hashable]:
    """What `identify` gives for the equations in a long one that are long too, and that recur."""
    if _size(eqn) < _LEAST_PIECE:
        return []
    inside = (x for body in _compat.inner_jaxprs(eqn) for x in _compat.equations(body))
    found = (key for x in inside if (key := identify(x)) and _size(x) >= _LEAST_FUNCTION)
    return [key for key, count in collections.Counter(found).items() if count > 1]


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


def hiding_batch_sums(kernel: KernelIR) -> list[FunctionIR]:
    """The functions that could make or take a sum over the programs of the likeliest cut."""
    if not kernel.functions:
        return []
    axes = Axes(kernel)
    longest = max(axes.classes.values(), default=0)
    if not axes.sums_over([x for x, length in axes.classes.items() if length == longest]):
        return []

    def may_hide(function: FunctionIR) -> bool:
        ops = (op for part in (function, *function.functions) for op in part.ops)
        has_sums = any(isinstance(op, nodes.ReduceOp | nodes.DotOp | nodes.AtomicOp) for op in ops)
        return has_sums or any(is_inexact(x.dtype) for x in function.body.params)

    return list(filter(may_hide, kernel.functions))
