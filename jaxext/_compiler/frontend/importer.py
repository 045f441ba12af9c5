"""Translate a jaxpr into the tile IR."""

import heapq
import math
from collections.abc import Callable, Sequence

import jax
import numpy as np

from jaxext import _compat
from jaxext._compat import Eqn, Params, Traceback, core
from jaxext._compiler.analysis.work import LONG_ROW
from jaxext._compiler.frontend import control, keys, refs
from jaxext._compiler.frontend.reader import Item, Reader, as_values
from jaxext._compiler.ir.builder import Builder, Values, window
from jaxext._compiler.ir.evaluate import ELEMENTWISE
from jaxext._compiler.ir.nodes import HintOp, PrimitiveOp, PrintOp, Value
from jaxext._compiler.ir.primitive import BoundPrimitive
from jaxext._compiler.ir.source import source_line
from jaxext._compiler.ir.types import I32, Type, widened
from jaxext._jaxprs.calls import TRANSPARENT_CALLS, callee, is_library_call
from jaxext.primitives import grid
from jaxext.primitives._access import Access, Dim, unit

_IDENTITIES = """
    copy device_put name optimization_barrier pvary random_clone random_unwrap random_wrap reshard
    sharding_constraint stage
""".split()
_POSITIONS = ("program_id", "num_programs")
_REDUCTIONS = {"sum": "add", "prod": "mul"} | {n: n for n in ("max", "min", "and", "or", "xor")}


def apply(b: Builder, fn: Callable, *args: Value) -> list[Value]:
    """Build what a JAX function does to tiles. Its results come back as a flat list."""
    return Importer(b).apply(fn, *args)


class Importer(Reader):
    merges_axes = True

    def equation(self, eqn: Eqn, args: list[Item]) -> Sequence[Item]:
        name, params = eqn.primitive.name, eqn.params
        if name in ELEMENTWISE:  # Most are.
            return [_elementwise(self.b, eqn, as_values(args))]
        if inner := callee(eqn, TRANSPARENT_CALLS):
            outer = self.in_library
            self.in_library |= is_library_call(eqn)
            results = self.run(inner, args)
            self.in_library = outer
            return results
        if name in _IDENTITIES:
            return args
        if rule := control.RULES.get(name) or refs.RULES.get(name):
            return rule(self, eqn, args)
        if name in _POSITIONS:
            if not self.located:
                raise _hidden_position(name, self.b.source)
            axis = grid.check_axis(name, params["axis"], self.b.grid)
            if name == "program_id":
                return [self.b.program_ids[axis]]
            if length := self.lengths.get(axis):
                return [self.b.load(self.b.whole(length))]
            return [self.b.const(self.b.grid[axis], I32)]
        is_print = name == "debug_print" and set(params) == {"fmt"}
        has_refs = not all(isinstance(x, Value) for x in args)
        if has_refs or (_compat.has_effects(eqn) and not is_print):
            raise NotImplementedError(_refusal(name, self.b.source))
        values = tuple(as_values(args))
        if is_print:
            return self.b.append(PrintOp(params["fmt"], values, (False,) * len(values)))
        return self._pure(eqn, values)

    def _pure(self, eqn: Eqn, args: tuple[Value, ...]) -> Values:
        name, params = eqn.primitive.name, eqn.params
        if name in ("multiple_of", "max_contiguous"):
            hint = HintOp(args[0], name, tuple(params["values"]))
            return self.b.pure(hint, args[0].type) if self.backend == "triton" else args
        for jaxpr in core.jaxprs_in_params(params):
            for inner in _compat.equations(jaxpr):
                if inner.primitive.name in _POSITIONS:
                    raise _hidden_position(inner.primitive.name, inner.source_info.traceback)
        if name == "pow" and args[0].dtype == args[1].dtype:
            return [_elementwise(self.b, eqn, args)]
        if name == "dot_general":
            return [_dot(self.b, eqn, args[0], args[1], self.merges_axes)]
        if fn := keys.on_raw_data(eqn):
            with jax.threefry_partitionable(_compat.is_partitionable(eqn)):  # It decides the bits.
                return self.apply(fn, *args)
        types = [keys.raw_type(var.aval) for var in eqn.outvars]
        if len(types) == 1 and (result := _direct(self.b, name, params, args, types[0])):
            return [result]
        return self.b.pure(PrimitiveOp(BoundPrimitive(eqn), args), *types)


def _hidden_position(name: str, source: Traceback | None) -> Exception:
    """Passes change the grid, and would not see this use of it."""
    return NotImplementedError(
        f"`{name}` is called inside a function with a custom derivative, or inside its rule, at "
        f"{source_line(source)}. Call it in the kernel's body, and pass the result as an argument."
    )


def _refusal(name: str, source: Traceback | None) -> str:
    if name.startswith("custom_"):
        advice = (
            "A function with a custom derivative must be pure: load, store and print outside it."
        )
    elif name.startswith("debug_"):
        advice = "Use `jx.debug_print`."
    else:
        advice = "A body may have no side effect but on its refs. Move it out of the kernel."
    return f"A kernel cannot hold `{name}`, at {source_line(source)}. {advice}"


def _elementwise(b: Builder, eqn: Eqn, args: Values) -> Value:
    dtype = keys.raw_type(eqn.outvars[0].aval).dtype
    if eqn.params.get("out_dtype") is not None:
        args = [b.convert(x, dtype) for x in args]
    return b.map(eqn.primitive.name, *args, dtype=dtype)


def _direct(b: Builder, name: str, params: Params, args: Values, out: Type) -> Value | None:
    """The IR's own operation for a primitive, if it has one."""
    shape, dtype = out
    if name.startswith("reduce_") and name[7:] in _REDUCTIONS:
        return b.reduce(_REDUCTIONS[name[7:]], args[0], params["axes"])
    match name:
        case "multiply_add":
            return b.map(name, *args)
        case "add_any":
            return b.map("add", *args)
        case "convert_element_type":
            if args[0].dtype.kind == "c" and dtype.kind not in "cb":
                return b.convert(apply(b, jax.lax.real, args[0])[0], dtype)
            return b.convert(args[0], dtype)
        case "bitcast_convert_type" if args[0].shape == shape:
            return b.map("bitcast", args[0], dtype=dtype)
        case "round" if params["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN:
            return b.map("round", args[0])
        case "select_n":
            which, *cases = args
            if which.dtype == np.bool_:
                return b.select(which, cases[-1], cases[0])
            result = cases[0]
            for i, case in enumerate(cases[1:], 1):
                result = b.select(b.map("ge", which, i), case, result)
            return result
        case "clamp" if dtype.kind in "iu":
            return b.map("min", b.map("max", args[1], args[0]), args[2])
        case "iota":
            return b.iota(dtype, shape, params["dimension"])
        case "platform_index":
            return b.const(control.portable_branch(params["platforms"]), dtype)
        case "empty" | "empty2":
            return b.zeros(out)
        case "broadcast_in_dim":
            return b.broadcast(args[0], shape, params["broadcast_dimensions"])
        case "broadcast_to":
            return b.broadcast(args[0], shape)
        case "transpose":
            return b.transpose(args[0], params["permutation"])
        case "reshape" | "squeeze":
            order = params["dimensions"] if name == "reshape" else None
            return b.reshape(b.transpose(args[0], order) if order else args[0], shape)
        case "slice":
            rank, starts = len(shape), params["start_indices"]
            steps = params["strides"] or (1,) * rank
            dims = (Dim(int(starts[a]), unit(rank, a, int(steps[a]))) for a in range(rank))
            return b.view(args[0], Access(shape, tuple(dims)))
        case "rev":
            dims = list(Access.whole(shape).dims)
            for a in params["dimensions"]:
                dims[a] = Dim(shape[a] - 1, unit(len(shape), a, -1))
            return b.view(args[0], Access(shape, tuple(dims)))
        case "dynamic_slice":
            x, *starts = args
            starts = [clamped(b, start, x.shape[a] - shape[a]) for a, start in enumerate(starts)]
            return b.load(b.place(b.snapshot(x), window(shape), starts))
    return None


def clamped(b: Builder, x: Value, high: int) -> Value:
    """An integer of any type, brought into `[0, high]` as an int32."""
    high = min(high, np.iinfo(x.dtype).max)
    return b.convert(b.map("min", b.map("max", x, 0), high), I32)


def _main_axis(axes: Sequence[int], sizes: Sequence[int]) -> list[int]:
    """Of some axes, the last, whose cells are neighbours, unless another is much longer."""
    longest = heapq.nlargest(1, axes, sizes.__getitem__)
    if axes and sizes[axes[-1]] >= max(LONG_ROW, sizes[longest[0]] / 4):
        return [axes[-1]]
    return longest


def _dot(b: Builder, eqn: Eqn, x: Value, y: Value, merges_axes: bool) -> Value:
    """A product of matrices has one axis of each kind: rows, columns and terms of the sum.

    Several axes of a kind are merged into one. Or else one is taken, and the others count
    as a batch, which leaves every axis as it is.
    """
    dtype = keys.raw_type(eqn.outvars[0].aval).dtype
    if x.dtype != y.dtype:
        x, y = b.convert(x, dtype), b.convert(y, dtype)
    (x_sum, y_sum), (x_batch, y_batch) = eqn.params["dimension_numbers"]
    # Each axis is a pair of one in `x` and one in `y`. They are numbered as the result has them,
    # and the summed ones come last.
    rows = [(a, None) for a in range(len(x.shape)) if a not in (*x_sum, *x_batch)]
    columns = [(None, a) for a in range(len(y.shape)) if a not in (*y_sum, *y_batch)]
    sums = list(zip(x_sum, y_sum, strict=True))
    axes = [*zip(x_batch, y_batch, strict=True), *rows, *columns, *sums]
    sizes = [x.shape[a] if a is not None else y.shape[c or 0] for a, c in axes]
    m, n, k = ([axes.index(pair) for pair in kind] for kind in (rows, columns, sums))
    if not merges_axes:
        m, n, k = (_main_axis(kind, sizes) for kind in (m, n, k))
    batch, rank = [a for a in range(len(axes)) if a not in m + n + k], len(axes) - len(sums)

    def matrices(z: Value, side: int, down: list[int], across: list[int]) -> Value:
        order = batch + down + across
        spots = {axes[a][side]: i for i, a in enumerate(order)}
        z = b.broadcast(z, [sizes[a] for a in order], [spots[d] for d in range(len(z.shape))])
        merged = (math.prod(sizes[a] for a in kind) for kind in (down, across))
        return b.reshape(z, [*z.shape[: len(batch)], *merged])

    order, wide = batch + m + n, dtype if len(k) == len(sums) else widened(dtype)
    product = b.dot(matrices(x, 0, m, k), matrices(y, 1, k, n), wide, eqn.params["precision"])
    product = b.reshape(product, [sizes[a] for a in order])
    product = b.reduce("add", product, [i for i, a in enumerate(order) if a >= rank])
    order = [a for a in order if a < rank]
    return b.convert(b.transpose(product, [order.index(a) for a in range(rank)]), dtype)
