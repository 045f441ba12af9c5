"""Import one equation of fused code as a gridless kernel.

Nothing is derived from that kernel, so calls need no rules of their own. Axes are never merged, so
that each can still be followed.
"""

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from jaxext._compat import Eqn, Jaxpr, core
from jaxext._compiler import pipeline
from jaxext._compiler.frontend import borrowed, keys, lapack
from jaxext._compiler.frontend.expansions import EXPANSIONS, WITH_BATCH_AXES, expand
from jaxext._compiler.frontend.importer import Importer
from jaxext._compiler.frontend.reader import Item, as_values, specialize
from jaxext._compiler.ir.builder import Builder, Values
from jaxext._compiler.ir.nodes import Buffer, FunctionIR, KernelIR, ReshapeOp, Value
from jaxext._compiler.ir.primitive import MARKERS, BoundPrimitive
from jaxext._compiler.ir.rewrite import build_function, finished
from jaxext._compiler.ir.source import Unsupported
from jaxext._compiler.ir.types import I32, Type
from jaxext._compiler.passes.expand_primitives import DIRECT
from jaxext._compiler.passes.inline import inline_functions
from jaxext.fusion._checks import Check, Recorder, failure
from jaxext.fusion._divisions import reciprocal
from jaxext.fusion._functions import can_stand_alone, hiding_batch_sums, identify, worth_sharing
from jaxext.fusion._graph import callee
from jaxext.fusion._kernels import inline_kernel
from jaxext.fusion._lockstep import POOLS, keeps_in_step, loop_tests
from jaxext.kernels._call import tangent
from jaxext.loops.interface import evaluate_taken, taken_p

#: These have rules of their own, whatever JAX lowers them as.
_KNOWN = {*DIRECT, *EXPANSIONS, *MARKERS, *POOLS, "broadcast_to", "lapack"}
#: An equation's function for each set of argument types, or `None` where it must be inlined.
_Versions = dict[tuple[Type, ...], FunctionIR | None]


class Imported(NamedTuple):
    """`kernel` has an input for each operand that is no literal, and an output for each result."""

    kernel: KernelIR
    checks: list[Check]


def _with_lapack(fn: BoundPrimitive, *args: Array) -> list[Array]:
    return fn.through(lapack.ROUTINES[fn.name], *args)


def _own_expansion(eqn: Eqn) -> Callable | None:
    """What to import at once in place of an equation, where a later pass would not do."""
    name = eqn.primitive.name
    if lapack.gives_signs(name, eqn.params):
        return specialize(_with_lapack, BoundPrimitive(eqn))
    # That pass would merge the axes of products, and tie the elements of a loop together.
    is_tied = name in (*WITH_BATCH_AXES, "eigh", "svd")
    if is_tied or (name not in _KNOWN and borrowed.definition(eqn.primitive)):
        types = [keys.raw_type(var.aval) for var in eqn.outvars]
        if types and all(math.prod(x.shape) for x in types):
            return specialize(expand, BoundPrimitive(eqn), types[0], True)
    return None


def _unmerged(x: Value, axis: int) -> list[int]:
    """The lengths of the axes that a reshape has merged into one of a value's."""
    old = x.op.x.shape if isinstance(x.op, ReshapeOp) else x.shape
    low, high = (math.prod(x.shape[:a]) for a in (axis, axis + 1))
    edges = sorted({n for n in itertools.accumulate([1, *old], operator.mul) if low <= n <= high})
    is_exact = len(edges) > 2 and (edges[0], edges[-1]) == (low, high)
    return [b // a for a, b in itertools.pairwise(edges)] if is_exact else [x.shape[axis]]


def _over_batches(fn: Callable, count: int, axis: int, out_axis: int, x: Array, w: Array) -> Array:
    for _ in range(count):
        fn = jax.vmap(fn, (axis, None), out_axis)
    return fn(x, w)


class _FusedImporter(Importer):
    """`functions` has an entry for each equation that is worth sharing."""

    def __init__(self, b: Builder, functions: dict[Hashable, _Versions]) -> None:
        super().__init__(b)
        self.functions = functions
        self.located, self.merges_axes = True, False
        self.recorder = Recorder(b)
        self.loop_tests: set[core.Var] = set()

    def run(
        self, jaxpr: Jaxpr, args: Sequence[Item], consts: Sequence[Item] | None = None
    ) -> list[Item]:
        self.loop_tests.update(loop_tests(jaxpr))
        return super().run(jaxpr, args, consts)

    def test(self, go: Value) -> tuple[Value, Value]:
        b = self.b
        flag, go = super().test(go)
        return b.pool("each", flag) if go.size > 1 else flag, go

    def equation(self, eqn: Eqn, args: list[Item]) -> Sequence[Item]:
        if self.functions and (known := self.functions.get(identify(eqn))) is not None:
            if found := self._call(eqn, known, as_values(args)):
                return found
        return self._inline(eqn, args)

    def _inline(self, eqn: Eqn, args: list[Item]) -> Sequence[Item]:
        b, name = self.b, eqn.primitive.name
        if inner := callee(eqn):
            if name != "jit":
                return self.run(inner, args)
        elif name == "stop_gradient":
            return args
        elif name == "div" and self.located:
            x, y = as_values(args)
            if factor := reciprocal(y.number):
                return [b.map("mul", x, b.const(factor, y.dtype, y.shape))]
        elif eqn.primitive is taken_p:
            return self.apply(functools.partial(evaluate_taken, **eqn.params), args[0])
        elif name == "checkpointed_loop":
            return self.run(eqn.params["jaxpr"], args)
        elif name in POOLS and (eqn.outvars[0] in self.loop_tests or keeps_in_step(eqn)):
            (x,), fn = as_values(args), POOLS[name]
            is_all = name == "unvmap_all"  # All are true unless any is false.
            x = b.pool(fn, b.reduce(fn, b.map("not", x) if is_all else x, range(len(x.shape))))
            return [b.map("not", x) if is_all else x]
        elif found := failure(eqn):
            (fail, index), values = found, as_values(args)
            if isinstance(index, core.Literal):
                self.recorder.add(values[0], b.const(index.val, I32), fail)
            else:
                self.recorder.add(values[0], values[eqn.invars.index(index)], fail)
            return self.run(eqn.params["branches"][0], args[1:])
        elif expansion := _own_expansion(eqn):
            with contextlib.suppress(NotImplementedError):  # It may yet prove dead.
                if name == "conv_general_dilated" and eqn.params["batch_group_count"] == 1:
                    return [self._convolve(eqn, expansion, *as_values(args))]
                found = zip(self.apply(expansion, *args), eqn.outvars, strict=True)
                return [b.broadcast(x, keys.raw_type(var.aval).shape) for x, var in found]
            if name in ("eigh", "svd"):
                raise Unsupported(f"`{name}` with these options", b.source)
        elif name == "kernel_call":
            return inline_kernel(b, eqn.params["kernel"], as_values(args))
        elif name == "kernel_tangent":
            return self.apply(functools.partial(tangent, **eqn.params), *args)
        elif name == "fused":
            raise Unsupported("a call of another kernel", b.source)
        elif name.endswith("callback") or name == "debug_print":
            raise Unsupported(f"`{name}`", b.source)
        elif name in MARKERS:
            if (bound := BoundPrimitive(eqn)).is_marker:
                found = zip(self.apply(bound.implement, *args), eqn.outvars, strict=True)
                return [b.convert(x, keys.raw_type(var.aval).dtype) for x, var in found]
        return super().equation(eqn, args)

    def _convolve(self, eqn: Eqn, expansion: Callable, x: Value, w: Value) -> Value:
        """`vmap` merges its axis into a convolution's batch, where it could not be cut."""
        (axis, *_), _, (out_axis, *_) = eqn.params["dimension_numbers"]
        lengths = _unmerged(x, axis)
        x = self.b.reshape(x, (*x.shape[:axis], *lengths, *x.shape[axis + 1 :]))
        fn = specialize(_over_batches, expansion, len(lengths) - 1, axis, out_axis)
        return self.b.reshape(self.apply(fn, x, w)[0], keys.raw_type(eqn.outvars[0].aval).shape)

    def _call(self, eqn: Eqn, known: _Versions, args: Values) -> Values | None:
        small = [self.b.shrink(x) for x in args]  # A broadcast is made inside, where it is free.
        types = tuple(x.type for x in small)
        if types not in known:
            inner = _FusedImporter(Builder(), self.functions)
            inner.in_library, inner.b.source = self.in_library, self.b.source

            def body(params: Values) -> Values:
                whole = [inner.b.broadcast(x, y.shape) for x, y in zip(params, args, strict=True)]
                return as_values(inner._inline(eqn, [*whole]))

            known[types] = None
            function = build_function("function", inner.b, [Value(*x) for x in types], body)
            if not inner.recorder.checks:
                with contextlib.suppress(Unsupported):  # Inlined, that part may prove dead.
                    function = pipeline.FUSED_EQUATION(function)
                    assert isinstance(function, FunctionIR)
                    known[types] = function if can_stand_alone(function) else None
        return (function := known[types]) and self.b.call(function, small)


def import_equation(eqn: Eqn) -> Imported:
    """It raises `NotImplementedError` for what the `cpu` back end lacks."""
    operands = ((k, x) for k, x in enumerate(eqn.invars) if isinstance(x, core.Var))
    inputs = {k: Buffer("x", *keys.raw_type(x.aval)) for k, x in operands}
    outputs = [Buffer("y", *keys.raw_type(var.aval)) for var in eqn.outvars]
    b = Builder(inputs.values())
    with b.program(()) as body:
        importer = _FusedImporter(b, {key: {} for key in worth_sharing(eqn)})
        b.source = eqn.source_info.traceback
        args: list[Item] = [
            b.const(np.asarray(x.val), keys.raw_type(x.aval).dtype)
            if isinstance(x, core.Literal)
            else b.load(b.whole(inputs[k]))
            for k, x in enumerate(eqn.invars)
        ]
        for output, x in zip(outputs, as_values(importer.equation(eqn, args)), strict=True):
            b.store(b.whole(output), x)
    checks = importer.recorder.checks
    outputs += [x for check in checks for x in (check.earliness, check.message)]
    kernel = KernelIR(eqn.primitive.name, (), tuple(inputs.values()), tuple(outputs), body)
    kernel = pipeline.FUSED_EQUATION(finished(kernel, b))
    kernel = pipeline.FUSED_EQUATION(inline_functions(kernel, hiding_batch_sums(kernel)))
    return Imported(kernel, checks)
