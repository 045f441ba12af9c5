"""Trace a body into a kernel of the IR."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxext import _compat
from jaxext._compat import AbstractRef, core
from jaxext.backends.ir import keys
from jaxext.backends.ir.blocks import BlockRef
from jaxext.backends.ir.builder import Builder
from jaxext.backends.ir.evaluate import raw
from jaxext.backends.ir.importer import Importer
from jaxext.backends.ir.limits import check_limits
from jaxext.backends.ir.nodes import I32, I64, WRITES, Buffer, Kernel, Type, Value
from jaxext.backends.ir.promote import promote
from jaxext.backends.ir.prune import live_set, prune
from jaxext.backends.ir.rewrite import sequence
from jaxext.kernels.specs import Blocking
from jaxext.primitives import grid as grid_primitives
from jaxext.primitives.indexing import is_ref

_SMALL_TABLE = 2**12


@dataclasses.dataclass
class Operand:
    """One ref of the body. `array` is what it starts as: an array, a ref, or `None` for zeros."""

    name: str
    type: Type
    blocking: Blocking | None = None
    array: Any = None
    is_output: bool = False
    is_scratch: bool = False
    alias: "Operand | None" = None  # The output that starts as this input.

    @property
    def aval(self) -> Any:
        shape = self.blocking.shape if self.blocking else self.type.shape
        return AbstractRef(core.ShapedArray(shape, self.type.dtype))


@dataclasses.dataclass
class Traced:
    """A kernel, what each input starts as, and the buffer of each operand but the scratch."""

    kernel: Kernel
    arrays: dict[Buffer, Any]
    buffers: list[Buffer]


def ref_names(name: str, body: Callable[..., Any], counts: Sequence[int], static: Any) -> list[str]:
    """The names of the body's parameters, after a check that it takes this many refs."""
    total = sum(counts)
    try:
        signature = inspect.signature(body)
    except (TypeError, ValueError):
        return [f"ref{k}" for k in range(total)]
    try:
        signature.bind(*range(total), **static)
    except TypeError as error:
        raise TypeError(
            f"{name}: the body takes {signature}, but gets {total} refs ({counts[0]} for inputs, "
            f"{counts[1]} for outputs and {counts[2]} for scratch) and the keywords "
            f"{sorted(static)}: {error}. Give it a parameter for each, in that order."
        ) from None
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    names = [p.name for p in signature.parameters.values() if p.kind in positional]
    return (names + [f"ref{k}" for k in range(len(names), total)])[:total]


def _block_indices(name: str, operand: Operand, rank: int) -> list[Any]:
    blocking = operand.blocking
    assert blocking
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
    is_index = lambda x: not np.shape(x) and jnp.issubdtype(jnp.result_type(x), np.integer)
    if len(found) != len(blocking.sizes) or not all(map(is_index, found)):
        raise ValueError(
            f"{name}: the `index_map` of `{operand.name}` returned {tuple(map(jax.typeof, found))}. "
            f"It must return {len(blocking.sizes)} integer scalars, one for each dimension."
        )
    return found


def _block(b: Builder, buffer: Buffer, blocking: Blocking, indices: Sequence[Value]) -> BlockRef:
    starts, extra = [], buffer.shape[len(indices) :]  # The data of a PRNG key is always whole.
    for index, size, step, low, length in zip(
        indices, blocking.sizes, blocking.steps, blocking.lows, buffer.shape
    ):
        if index.dtype not in (I32, I64) or length >= 2**30:
            index = b.convert(index, jax.dtypes.canonicalize_dtype(I64))
        if max(map(abs, index.bounds)) * step >= 2**30:  # A wild index must not wrap into range.
            first, last = -(size or 1) // max(step, 1) - 1, (length + low) // max(step, 1) + 1
            index = b.map("min", b.map("max", index, first), last)
        starts.append(b.map("sub", b.map("mul", index, step), low))
    return BlockRef(buffer, (*starts, *(b.const(0, I32) for _ in extra)), blocking.sizes + extra)


def trace(
    name: str,
    body: Callable[..., Any],
    operands: Sequence[Operand],
    grid: tuple[int, ...],
    sequential: Callable[[Kernel], set[int]],
    **fields: Any,
) -> Traced:
    """`body` takes a ref for each operand. `sequential` picks grid axes to run in order."""
    blocked = [x for x in operands if x.blocking]
    with _compat.plain_tracing(), grid_primitives.tracing_grid(grid):
        maps = jax.make_jaxpr(lambda: [_block_indices(name, x, len(grid)) for x in blocked])()
        jaxpr = jax.make_jaxpr(body)(*(x.aval for x in operands))
    written = _compat.written_inputs(jaxpr)[-len(operands) :] if operands else []

    b = Builder()
    importer = Importer(b, fields["backend"])
    importer.located = True
    arrays: dict[Buffer, Any] = {}
    homes: dict[int, Buffer] = {}

    def home(label: str, aval: Any, array: Any) -> Buffer:
        """The buffer of an array. A ref has one however often it is passed."""
        if is_ref(array) and id(array) in homes:
            return homes[id(array)]
        buffer = homes[id(array)] = Buffer(label, *keys.raw_type(aval))
        if array is not None:
            arrays[buffer] = array
        return buffer

    def captured(consts: Sequence[Any]) -> list[Any]:
        found = []
        for x in consts:
            if not isinstance(x, core.Tracer) and not is_ref(x) and _is_constant(x):
                found.append(importer.constant(raw(x)))
                continue
            buffer = home("captured", core.ShapedArray(np.shape(x), jax.typeof(x).dtype), x)
            b.constant.update([] if is_ref(x) else [buffer])
            found.append(buffer if is_ref(x) else b.load(b.whole(buffer)))
        return found

    plain = [x for x in operands if not x.is_scratch]
    own = {id(x): home(x.name, core.ShapedArray(*x.type), x.array) for x in plain}
    for x, changes in zip(plain, written):
        if changes and x.alias:
            own[id(x)] = own[id(x.alias)]
    buffers = [own[id(x)] for x in plain]

    with b.program(grid) as block:
        scratch = [
            b.alloc(x.name, *keys.raw_type(x.aval.inner_aval)) for x in operands if x.is_scratch
        ]
        allocations = list(block.ops)
        indices = iter(importer.run(maps, (), captured(maps.consts)))
        refs: list[Any] = [
            _block(b, buffer, x.blocking, [next(indices) for _ in x.blocking.sizes])
            if x.blocking
            else buffer
            for x, buffer in zip(plain, buffers)
        ]
        importer.run(jaxpr, refs + scratch, captured(jaxpr.consts))

    stores = {op.place.buffer for op, _ in block.walk() if op.kind in WRITES}
    outputs = [buffer for x, buffer in zip(plain, buffers) if x.is_output]
    outputs += [buffer for buffer in arrays if buffer in stores and buffer not in outputs]
    kernel = Kernel(name, grid, tuple(arrays), tuple(outputs), block, **fields)
    check_limits(kernel)

    axes = sequential(kernel)
    for x, ref in zip(plain, refs):
        if x.blocking and x.blocking.index_map and isinstance(ref, BlockRef):
            if any(op.kind == "store" for op, _ in kernel.uses[ref.buffer]):
                axes |= _ignored_axes(kernel, ref)
    kernel = prune(promote(prune(sequence(kernel, sorted(axes), allocations))))
    return Traced(kernel, arrays, buffers)


def _is_constant(x: Any) -> bool:
    """Whether a closed-over array goes into the code, where index analysis can see it."""
    return np.size(x) == 1 or (np.size(x) <= _SMALL_TABLE and jnp.issubdtype(x.dtype, np.integer))


def _ignored_axes(kernel: Kernel, ref: BlockRef) -> set[int]:
    used = live_set(kernel.replace(outputs=()), ref.starts, effects=False)  # pyright: ignore[reportArgumentType]
    return {axis for axis, id_ in enumerate(kernel.body.params) if id_ not in used}
