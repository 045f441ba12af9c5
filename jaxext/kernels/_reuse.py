"""Give equal calls one compiled function, whichever kernel object they come from.

`jit` goes by a function's identity, so it would compile `jx.kernel(body, ...)(x)` on every call.
Here such a call is traced each time, as the body may read a changed global, and is then looked up
by what it does.
"""

import dataclasses
from collections.abc import Callable, Hashable, Iterable

import jax
from jaxtyping import Array, PyTree

from jaxext import _compat
from jaxext._compat import core
from jaxext._compiler.ir.nodes import Block, Buffer, KernelIR, Op, PlacedOp, PrimitiveOp, attributes
from jaxext._compiler.ir.source import source_line
from jaxext._compiler.ir.types import Constant
from jaxext._compiler.passes.inline import inline
from jaxext.kernels.specs import is_hashable


def _describe_kernel(kernel: KernelIR) -> Hashable:
    """Equal for kernels that differ only in the identity of their values and buffers."""
    numbers: dict[Hashable, int] = {}

    def number(items: Iterable[PyTree]) -> Hashable:
        return tuple(
            (numbers.setdefault(x, len(numbers)), x.type, getattr(x, "name", None)) for x in items
        )

    def operation(op: Op) -> Hashable:
        attrs = tuple(
            (k, number([v]) if isinstance(v, Buffer) else v) for k, v in attributes(op).items()
        )
        at = op.place if isinstance(op, PlacedOp) else None
        place = at and (number([at.buffer]), at.access, len(at.indices))
        inner = tuple(map(block, op.blocks))
        line = (
            source_line(op.source) if at or isinstance(op, PrimitiveOp) else None
        )  # For messages.
        return type(op), number(op.operands), number(op.results), attrs, place, inner, line

    def block(block: Block) -> Hashable:
        return number(block.params), tuple(map(operation, block.ops)), number(block.results)

    buffers = number(kernel.inputs), number(kernel.outputs)
    settings = kernel.name, kernel.grid, kernel.backend, kernel.options, kernel.slow_paths
    return settings, buffers, block(kernel.body)


def _describe(jaxpr: core.Jaxpr, derivatives: bool) -> Hashable:
    numbers: dict[Hashable, int] = {}

    def identify(x: core.Atom) -> Hashable:
        if isinstance(x, core.Literal):
            return Constant(x.val)
        return numbers.setdefault(x, len(numbers))

    def number(atoms: Iterable[core.Atom]) -> Hashable:
        return tuple((identify(x), x.aval) for x in atoms)

    def equation(eqn: core.JaxprEqn) -> Hashable:
        params = dict(eqn.params)
        if isinstance(kernel := params.get("kernel"), KernelIR):
            params["kernel"] = _describe_kernel(kernel if derivatives else inline(kernel))
        return eqn.primitive, number(eqn.invars), number(eqn.outvars), tuple(params.items())

    return number(jaxpr.invars), tuple(map(equation, jaxpr.eqns)), number(jaxpr.outvars)


@dataclasses.dataclass(frozen=True)
class _Call:
    name: str
    traced: bool
    description: Hashable
    jaxpr: core.Jaxpr = dataclasses.field(compare=False)


def _build(call: _Call) -> Callable:
    jaxpr = call.jaxpr

    def run(*args: Array) -> PyTree:
        return core.eval_jaxpr(jaxpr, (), *args)

    run.__name__ = run.__qualname__ = call.name
    # A `jit` of our own would hide from the transpose that two arguments share an accumulator.
    return run if call.traced else jax.jit(run)


_build_once = _compat.cache(256)(_build)


def function_of(name: str, jaxpr: core.Jaxpr, traced: bool) -> Callable:
    """A function that runs a jaxpr with no constants, under a transformation if `traced`.

    Custom derivative rules never compare equal. They count only if `traced`, so otherwise the
    function may hold another kernel's.
    """
    call = _Call(name, traced, _describe(jaxpr, traced), jaxpr)
    return _build_once(call) if is_hashable(call) else _build(call)
