"""Check that a kernel is well formed: its types, shapes, scopes and use of buffers.

Native code trusts all of these, so a fault here would be a wrong value or a stray access there.
"""

from collections.abc import Iterable, Sequence
from typing import assert_never

import numpy as np

from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.evaluate import MAPS, REDUCTIONS
from jaxext._compiler.ir.nodes import Block, Buffer, KernelIR, Op, Place, Value
from jaxext._compiler.ir.printer import mnemonic
from jaxext._compiler.ir.source import source_line
from jaxext._compiler.ir.types import BOOL, I32, I64, Shape, Type
from jaxext._compiler.ir.values import PREDICATES
from jaxext.primitives._access import Access
from jaxext.primitives.functional import COMBINE

_BINARY = """
    add and atan2 div eq ge gt le lt max min mul ne nextafter or pow recall rem shift_left
    shift_right_arithmetic shift_right_logical sub xor
"""
_ARITY = dict.fromkeys([*MAPS, "convert", "bitcast"], 1) | dict.fromkeys(_BINARY.split(), 2)
_ARITY["select"] = _ARITY["fma"] = _ARITY["multiply_add"] = 3


class InvalidIR(AssertionError):
    """The compiler made a malformed kernel. That is never the user's fault."""


def _require(holds: object, what: str) -> None:
    if not holds:
        raise InvalidIR(what)


def _types(values: Iterable[Value | Buffer]) -> list[Type]:
    return [x.type for x in values]


def _broadcasts(shape: Shape, lanes: Shape) -> bool:
    """Whether a tile is a scalar, or has the lanes' rank and stretches to them."""
    if not shape or shape == lanes:
        return True
    return len(shape) == len(lanes) and all(n in (1, lanes[a]) for a, n in enumerate(shape))


def _check_access(access: Access, shape: Shape) -> None:
    _require(len(access.dims) == len(shape), "an access needs an index for each dimension")
    rank = len(access.shape)
    _require(all(len(dim.strides) == rank for dim in access.dims), "a stride is missing")


def _check_place(place: Place) -> None:
    access = place.access
    if not isinstance(place, nodes.FlatPlace):
        _check_access(access, place.buffer.shape)
        dynamic = [dim for dim in access.dims if dim.dynamic]
        _require(len(dynamic) == len(place.indices), "each dynamic dimension needs one index")
        for dim, index in zip(dynamic, place.indices, strict=True):
            low, high = dim.limits or index.bounds
            # Range checks are dropped on the strength of these limits.
            holds = low <= index.bounds[0] and index.bounds[1] <= high
            _require(holds, "an index may leave the limits that its dimension claims")
    _require(all(x.dtype in (I32, I64) for x in place.indices), "an index must be int32 or int64")
    _require(place.mask is None or place.mask.dtype == BOOL, "a mask must be bool")
    fits = all(_broadcasts(x.shape, access.shape) for x in place.operands)
    _require(fits, "an index or a mask does not broadcast to the lanes")


def _check_map(op: nodes.MapOp) -> None:
    out, data = op.result, op.args[1:] if op.fn == "select" else op.args
    _require(len(op.args) == _ARITY.get(op.fn), "the function is unknown, or has other arguments")
    _require(all(_broadcasts(x.shape, out.shape) for x in op.args), "shapes do not broadcast")
    _require(all(x.dtype == data[0].dtype for x in data), "the arguments' dtypes differ")
    if op.fn == "select":
        _require(op.args[0].dtype == BOOL, "the predicate must be bool")
    if op.fn == "bitcast":
        _require(out.dtype.itemsize == data[0].dtype.itemsize, "the sizes differ")
    elif op.fn != "convert" and not (op.fn == "abs" and data[0].dtype.kind == "c"):
        expected = BOOL if op.fn in PREDICATES else data[0].dtype
        _require(out.dtype == expected, f"the result must be {expected}")


def _check_pure(op: nodes.PureOp) -> None:
    out = op.results[0]
    match op:
        case nodes.MapOp():
            _check_map(op)
        case nodes.ConstOp(value=value):
            _require(out.type == (value.array.shape, value.array.dtype), "the type is not its own")
        case nodes.IotaOp():
            _require(len(out.shape) == 1 and out.dtype == I32, "it must be a vector of int32")
        case nodes.ViewOp(x=x, access=access):
            _check_access(access, x.shape)
            _require(out.type == (access.shape, x.dtype), "the type is not that of the lanes")
            for dim, n in zip(access.dims, x.shape, strict=True):
                _require(not dim.dynamic and dim.inside(access.shape, n), "it leaves its tile")
                _require(np.count_nonzero(dim.strides) <= 1, "two axes move one dimension")
        case nodes.ReshapeOp(x=x):
            _require((out.size, out.dtype) == (x.size, x.dtype), "the size or the dtype changes")
        case nodes.ReduceOp(x=x):
            _require(op.fn in REDUCTIONS, "the function is unknown")
            _require(set(op.axes) <= set(range(len(x.shape))), "an axis is out of range")
            kept = tuple(n for a, n in enumerate(x.shape) if a not in op.axes)
            _require(out.type == (kept, x.dtype), "the type is not that of the other axes")
        case nodes.DotOp(a=a, b=b):
            _require(len(a.shape) == len(b.shape) >= 2 and a.dtype == b.dtype, "the sides differ")
            _require((*a.shape[:-2], a.shape[-1]) == b.shape[:-1], "the summed lengths differ")
            _require(out.shape == (*a.shape[:-1], b.shape[-1]), "the shape is not the product's")
        case nodes.HintOp(x=x) | nodes.PoolOp(x=x):
            _require(out.type == x.type, "the type changes")
        case nodes.PrimitiveOp():
            _require(len(op.args) == len(op.fn.keys), "the primitive has other arguments")
        case _:
            assert_never(op)


class _Verifier:
    def __init__(self, kernel: KernelIR) -> None:
        self.visible: set[Value | Buffer] = set(kernel.arguments)
        self.defined = set(self.visible)
        self.writable = set(kernel.outputs)
        self.current: Op | None = None

    def _define(self, items: Sequence[Value | Buffer], level: int, scope: list) -> None:
        for x in items:
            _require(x not in self.defined, "something is defined twice")
            _require(x.level == level, "something does not know the depth of its block")
            self.defined.add(x)
            self.visible.add(x)
        scope += items

    def block(self, block: Block, level: int) -> None:
        scope: list[Value | Buffer] = []
        self._define(block.params, level, scope)
        for op in block.ops:
            self.current = op
            _require(self.visible.issuperset(op.operands), "an operand is not in scope")
            self._op(op)
            for inner in op.blocks:
                self.block(inner, level + 1)
            _require(all(x.op is op for x in op.results), "a result belongs to another operation")
            self._define([op.buffer] if isinstance(op, nodes.LocalOp) else op.results, level, scope)
        _require(self.visible.issuperset(block.results), "a block's result is not in scope")
        self.visible.difference_update(scope)

    def _op(self, op: Op) -> None:
        if isinstance(op, nodes.PureOp):
            return _check_pure(op)
        if isinstance(op, nodes.MemoryOp):
            return self._memory(op)
        match op:
            case nodes.AllocOp():
                self.writable.add(op.buffer)
            case nodes.SnapshotOp():
                _require(op.buffer.type == op.x.type, "the buffer has another type")
            case nodes.CheckOp():
                _check_place(op.place)
            case nodes.PrintOp():
                _require(len(op.pairs) + sum(op.pairs) == len(op.args), "a part is missing")
            case nodes.CallOp():
                self._call(op)
            case nodes.IfOp():
                _require(op.predicate.type == ((), BOOL), "the predicate must be a bool scalar")
                for block in op.blocks:
                    _require(not block.params, "a branch has parameters")
                    _require(_types(block.results) == _types(op.results), "the branches differ")
            case nodes.LoopOp(count=count):
                _require(not count.shape and count.dtype.kind in "iu", "the count is no integer")
                _require(_types(op.body.params) == _types(op.args), "the parameters differ")
                same = _types(op.carries) == _types(op.body.results) == _types(op.results)
                _require(same, "a carry changes its type")
                flagged = _types(op.carries[:1]) == [((), BOOL)]
                _require(flagged or not op.conditional, "the first carry must be a bool scalar")
            case _:
                assert_never(op)

    def _call(self, op: nodes.CallOp) -> None:
        function, body = op.function, op.function.body
        _require(_types(op.args) == _types(body.params), "the arguments are not the function's")
        _require(_types(op.results) == _types(body.results), "the results are not the function's")
        for x, param in zip(op.args, body.params, strict=True):
            low, high = param.bounds
            _require(low <= x.bounds[0] and x.bounds[1] <= high, "an argument leaves its bounds")
        _require(_types(op.buffers) == _types(function.inputs), "the buffers differ")
        _require(self.visible.issuperset(op.buffers), "a buffer is not in scope")
        for buffer, own in zip(op.buffers, function.inputs, strict=True):
            _require(buffer in self.writable or own not in function.outputs, "it is read-only")

    def _memory(self, op: nodes.MemoryOp) -> None:
        buffer, lanes = op.place.buffer, op.place.access.shape
        _require(buffer in self.visible, f"the buffer `{buffer.name}` is not in scope")
        _check_place(op.place)
        _require(all(x.dtype == buffer.dtype for x in op.args + op.results), "the dtypes differ")
        _require(all(x.shape == lanes for x in op.results), "the result is not the lanes' shape")
        if isinstance(op, nodes.LoadOp):
            _require(_broadcasts(op.other.shape, lanes), "`other` does not broadcast to the lanes")
        else:
            _require(buffer in self.writable, f"the buffer `{buffer.name}` is read-only")
            _require(all(x.shape == lanes for x in op.args), "a value is not the lanes' shape")
            _require(op.fn in COMBINE, "the function is unknown")


def verify(kernel: KernelIR, when: str = "") -> None:
    """Raise `InvalidIR` for the first fault."""
    verifier = _Verifier(kernel)
    try:
        has_ids = _types(kernel.body.params) == [Type((), I32)] * len(kernel.grid)
        _require(has_ids or isinstance(kernel, nodes.FunctionIR), "each axis needs an int32 id")
        verifier.block(kernel.body, 0)
        for function in kernel.functions:
            verifier = _Verifier(function)
            verifier.block(function.body, 0)
    except InvalidIR as error:
        op = verifier.current
        where = f" in `{mnemonic(op)}` from {source_line(op.source)}" if op else ""
        raise InvalidIR(
            f"{kernel.name}: invalid IR{when}{where}: {error}. This is a fault of jaxext. Please "
            "report it, with the files that `JAXEXT_DUMP_IR=some_folder` writes."
        ) from None
