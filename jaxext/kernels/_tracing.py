"""Trace a body into a kernel of the IR."""

import dataclasses
import inspect
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxext import _compat
from jaxext._compat import AbstractRef, Aval, Eqn, Jaxpr, core
from jaxext._compiler import backends
from jaxext._compiler.analysis.limits import check_limits
from jaxext._compiler.analysis.liveness import live_set
from jaxext._compiler.analysis.ownership import told
from jaxext._compiler.frontend import keys
from jaxext._compiler.frontend.blocks import BlockRef
from jaxext._compiler.frontend.expansions import clamp_index
from jaxext._compiler.frontend.importer import Importer
from jaxext._compiler.frontend.reader import Item, as_values
from jaxext._compiler.ir.builder import Builder, Values
from jaxext._compiler.ir.manager import record, within_limits
from jaxext._compiler.ir.nodes import AllocOp, Buffer, KernelIR, Place, StoreOp, Value, touched_by
from jaxext._compiler.ir.source import source_line
from jaxext._compiler.ir.types import I32, I64, Shape, Type, is_inexact
from jaxext._compiler.passes.serialize import Scratch
from jaxext._jaxprs.calls import is_library_call
from jaxext.kernels._mistakes import explained
from jaxext.kernels._order import Order, choose_order
from jaxext.kernels.definition import Definition, Dialect
from jaxext.kernels.specs import Blocking
from jaxext.primitives import grid as grid_primitives
from jaxext.primitives._access import Access, Dim
from jaxext.primitives.indexing import is_ref

_SMALL_TABLE = 2**12
_LONGEST_AXIS = 2**31 - 1


@dataclasses.dataclass(eq=False)
class Operand:
    """One ref of the body. `array` is what it starts as: an array, a ref, or `None` for zeros."""

    name: str
    type: Type
    blocking: Blocking | None = None
    array: Any = None
    is_weak: bool = False  # It came as a Python scalar, and promotes like one.
    alias: "Operand | None" = None  # The output that starts as this input.

    @property
    def aval(self) -> Any:
        shape = self.blocking.shape if self.blocking else self.type.shape
        return AbstractRef(core.ShapedArray(shape, self.type.dtype, self.is_weak))


@dataclasses.dataclass
class Traced:
    """A kernel, what each input starts as, and the buffer of each of the body's outputs."""

    order: Order
    arrays: dict[Buffer, Any]
    outputs: list[Buffer]


class _BodyImporter(Importer):
    """An importer that can add inputs to the kernel. `arrays` holds what each one starts as."""

    def __init__(self, b: Builder, backend: str | None, dialect: Dialect) -> None:
        super().__init__(b, backend)
        self.located, self.dialect = True, dialect
        self.arrays: dict[Buffer, Any] = {}
        self.closed_over: set[Buffer] = set()
        self._refs: dict[int, Buffer] = {}

    def buffer(self, label: str, aval: Aval, array: Any) -> Buffer:
        """The buffer of an array. A ref has one however often it is passed."""
        buffer = Buffer(label, *keys.raw_type(aval))
        if is_ref(array):
            buffer = self._refs.setdefault(id(array), buffer)
        if array is not None:
            self.arrays[buffer] = array
        return buffer

    def capture(self, x: Any) -> Any:
        """What stands in the body for an array or a ref that it closes over."""
        if _is_constant(x):
            return self.constant(x)
        buffer = self.buffer("captured", core.ShapedArray(np.shape(x), jax.typeof(x).dtype), x)
        if is_ref(x):
            self.closed_over.add(buffer)
            return buffer
        self.b.constant.add(buffer)
        return self.b.load(self.b.whole(buffer))

    def equation(self, eqn: Eqn, args: list[Item]) -> Sequence[Item]:
        if _compat.marked_name(eqn) is not None:
            return [
                self.b.map("keep", x) if isinstance(x, Value) and is_inexact(x.dtype) else x
                for x in args
            ]
        if rule := self.dialect.rule_for(eqn):
            return rule(self, eqn, args)
        name = eqn.primitive.name
        if name == "axis_index":
            return [self.capture(jax.lax.axis_index(eqn.params["axis_name"]))]
        if _is_collective(eqn):
            raise NotImplementedError(
                f"A kernel cannot hold the collective `{name}`, at {source_line(self.b.source)}. "
                "Apply it to the kernel's arguments or results."
            )
        located = self.located
        self.located = located and not is_library_call(eqn)  # Its line is the call's.
        results = super().equation(eqn, args)
        self.located = located
        return results


def _is_constant(x: Any) -> bool:
    """Whether a closed-over array goes into the code, where index analysis can see it."""
    if isinstance(x, core.Tracer) or is_ref(x) or not getattr(x, "is_fully_addressable", True):
        return False
    return np.size(x) <= _SMALL_TABLE and getattr(x.dtype, "kind", "V") in "iub"


def _is_collective(eqn: Eqn) -> bool:
    """Whether an equation works along a named axis."""
    if eqn.primitive.name.startswith("custom_"):  # It is not inlined, so nothing looks inside.
        return any(isinstance(effect, core.NamedAxisEffect) for effect in eqn.effects)
    names = eqn.params.get("axis_name", eqn.params.get("axes"))
    named = any(not isinstance(name, int | np.integer) for name in jax.tree.leaves(names))
    return named and eqn.primitive.name != "pvary"


def _is_index(x: object) -> bool:
    is_integer = type(x) is int or jnp.issubdtype(getattr(x, "dtype", bool), np.integer)
    return is_integer and not getattr(x, "shape", ()) and not is_ref(x)


def _block_indices(name: str, operand: Operand, blocking: Blocking, grid: Shape) -> list[object]:
    rank = len(grid)
    if blocking.index_map is None:
        return [0] * len(blocking.sizes)
    try:
        inspect.signature(blocking.index_map).bind(*range(rank))
    except TypeError:
        raise TypeError(
            f"{name}: the `index_map` of `{operand.name}` must take {rank} arguments, "
            "one for each axis of the grid."
        ) from None
    found = blocking.index_map(*map(grid_primitives.program_id, range(rank)))
    found = list(found) if isinstance(found, Sequence) else [found]
    if len(found) != len(blocking.sizes) or not all(map(_is_index, found)):
        types = tuple(jax.typeof(x) if isinstance(x, jax.Array) else x for x in found)
        raise ValueError(
            f"{name}: the `index_map` of `{operand.name}` returned {types}. "
            f"It must return {len(blocking.sizes)} integer scalars, one for each dimension."
        )
    return found


def _block(b: Builder, buffer: Buffer, blocking: Blocking, indices: Values) -> BlockRef:
    starts, extra = [], buffer.shape[len(indices) :]  # The data of a PRNG key is always whole.
    for index, size, step, low, length in zip(
        indices, blocking.sizes, blocking.steps, blocking.lows, buffer.shape, strict=False
    ):
        if index.dtype not in (I32, I64) or length >= 2**30:
            index = b.convert(index, jax.dtypes.canonicalize_dtype(I64))
        if max(map(abs, index.bounds)) * step >= 2**30:  # A wild index must not wrap into range.
            first, last = -(size or 1) // max(step, 1) - 1, (length + low) // max(step, 1) + 1
            index = b.map("min", b.map("max", index, first), last)
        starts.append(b.map("sub", b.map("mul", index, step), low))
    return BlockRef(buffer, (*starts, *(b.const(0, I32) for _ in extra)), blocking.sizes + extra)


def _trace_body(name: str, body: Callable[..., None], operands: Sequence[Operand]) -> Jaxpr:
    def attempt(operands: Iterable[Operand]) -> Jaxpr:
        # The importer follows refs through loops.
        with within_limits(name), explained(name), _compat.free_refs():
            return jax.make_jaxpr(lambda *refs: body(*refs))(*(x.aval for x in operands))

    try:
        return attempt(operands)
    except (TypeError, ValueError):
        if not any(x.is_weak for x in operands):
            raise
    # A body may count on a scalar's full width, as when it stores `bf16 * scalar` in f32.
    return attempt(dataclasses.replace(x, is_weak=False) for x in operands)


def trace(
    definition: Definition,
    body: Callable[..., None],
    inputs: list[Operand],
    outputs: list[Operand],
    scratch: list[Operand],
    sizes: Sequence[int | Array],
    sequential: set[int],
    options: tuple[tuple[str, Hashable], ...],
) -> Traced:
    """`body` takes a ref for each operand. `sizes` are those of the grid, and may be traced."""
    name, dialect = definition.name, definition.dialect
    arguments, operands = inputs + outputs, inputs + outputs + scratch
    blocked = {x: x.blocking for x in arguments if x.blocking}
    grid = tuple(n if isinstance(n, int) else _LONGEST_AXIS for n in sizes)
    with _compat.plain_tracing(), grid_primitives.tracing_grid(grid), dialect.tracing():
        maps = jax.make_jaxpr(lambda: [_block_indices(name, *x, grid) for x in blocked.items()])()
        jaxpr = _trace_body(name, body, operands)
    written = _compat.written_inputs(jaxpr)[-len(operands) :] if operands else []

    b, backend = Builder(), backends.resolve(definition.backend)
    importer = _BodyImporter(b, backend, dialect)
    buffers = {x: importer.buffer(x.name, core.ShapedArray(*x.type), x.array) for x in arguments}
    for x, changes in zip(inputs, written, strict=False):
        if changes and x.alias:
            buffers[x] = buffers[x.alias]
        elif not changes and not is_ref(x.array):
            importer.read_only.add(buffers[x])
    for axis, n in enumerate(sizes):
        if not isinstance(n, int):
            length = clamp_index(n, _LONGEST_AXIS)
            importer.lengths[axis] = importer.buffer("programs", jax.typeof(length), length)

    with within_limits(name), b.program(grid) as block:
        private = [b.alloc(x.name, *keys.raw_type(x.aval.inner_aval)) for x in scratch]
        allocations = [op for op in block.ops if isinstance(op, AllocOp)]
        indices = iter(as_values(importer.run(maps, (), [*map(importer.capture, maps.consts)])))
        chosen = {x: [next(indices) for _ in blocking.sizes] for x, blocking in blocked.items()}
        blocks = {x: _block(b, buffers[x], blocking, chosen[x]) for x, blocking in blocked.items()}
        refs = [blocks.get(x, buffers[x]) for x in arguments]
        importer.run(jaxpr, [*refs, *private], [*map(importer.capture, jaxpr.consts)])

    # A ref that the body writes is an output of the kernel too.
    stores = {buffer for op in block.ops for buffer, writes in touched_by(op).items() if writes}
    arrays, results = importer.arrays, [buffers[x] for x in outputs]
    updated = [buffer for buffer in arrays if buffer in stores and buffer not in results]
    kernel = KernelIR(name, grid, tuple(arrays), (*results, *updated), block, backend, options)
    check_limits(kernel)

    axes, owned = sequential | dialect.sequential(kernel, private), {}
    for x, blocking in blocked.items():
        buffer = buffers[x]
        if blocking.index_map and any(isinstance(op, StoreOp) for op, _ in kernel.uses[buffer]):
            axes |= _ignored_axes(kernel, blocks[x])
        if list(buffers.values()).count(buffer) == 1 and buffer not in importer.closed_over:
            owned[buffer] = _axes_with_own_blocks(kernel, blocking, chosen[x])
    kernel, lasting = record("import", kernel), Scratch(allocations, axes)
    order = choose_order(kernel, lasting, importer.lengths, owned, definition.independent)
    return Traced(order, arrays, results)


def _axes_with_own_blocks(kernel: KernelIR, blocking: Blocking, indices: Values) -> set[int]:
    """The axes along which programs see different blocks, whatever they index inside them."""
    pairs = zip(indices, blocking.sizes, blocking.steps, strict=True)
    tiled = tuple(index for index, size, step in pairs if (size or 1) <= step)
    blocks = Buffer("blocks", (_LONGEST_AXIS,) * len(tiled), I32)
    place = Place(blocks, Access((), (Dim(0, (), dynamic=True),) * len(tiled)), tiled)
    return {axis for axis, shown in enumerate(told(kernel.body.params, [place])) if shown}


def _ignored_axes(kernel: KernelIR, ref: BlockRef) -> set[int]:
    """The axes whose id does not affect where a block starts."""
    without_outputs = kernel.with_signature(kernel.inputs + kernel.outputs, ())
    used = live_set(without_outputs, ref.starts, effects=False)
    return {axis for axis, id_ in enumerate(kernel.body.params) if id_ not in used}
