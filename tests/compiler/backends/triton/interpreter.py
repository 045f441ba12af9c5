"""Run `triton_call` on the CPU, in Triton's interpreter, which is made as harsh as a GPU.

- The lanes of a store or an atomic go in a random order.
- A live lane outside the arguments, or a write to an input, is an error.
- So is touching a cell that the program wrote, or writing one that it read, with no barrier since.
- Outputs that nobody initialised start as junk.

The interpreter has no `libdevice`, and does bf16 wrongly, so NumPy stands in for both.
"""

import contextlib
import threading
import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl
from jax.interpreters import mlir
from jax_triton import triton_lib
from triton.runtime import interpreter

from jaxext._compiler.backends.triton import launch

_builder, _Handle = interpreter.interpreter_builder, interpreter.TensorHandle
_lock = threading.Lock()
_GAP = 256
state = types.SimpleNamespace(is_gpu=True)


class _Memory:
    """The arguments of one launch, and the accesses of the current program since its barrier."""

    def __init__(self, arrays, writable):
        self.arrays, self.writable = arrays, np.array(writable)
        self.starts = np.array([x.ctypes.data for x in arrays], np.uint64)
        self.ends = self.starts + np.array([x.nbytes for x in arrays], np.uint64)
        self.rng, self.program, self.seen = np.random.default_rng(0), None, {}

    def touch(self, kind, pointers, mask):
        cells = pointers.data[np.broadcast_to(mask, pointers.data.shape)].ravel()
        inside = (cells[:, None] >= self.starts) & (cells[:, None] < self.ends)
        assert inside.any(1).all(), f"a {kind} outside the arguments"
        written = inside[:, self.writable].any(1)
        assert kind == "load" or written.all(), f"a {kind} to an input"
        if self.program != _builder.grid_idx:
            self.program, self.seen = _builder.grid_idx, {}
        cells = set(cells[written].tolist())
        for other, earlier in self.seen.items():
            harmless = kind == other != "store" or {kind, other} <= {"atomic", "cas"}
            assert harmless or earlier.isdisjoint(cells), f"no barrier from {other} to {kind}"
        self.seen.setdefault(kind, set()).update(cells)

    def shuffled(self, *handles):
        shape = handles[0].data.shape
        order = self.rng.permutation(handles[0].data.size)
        return order, [
            _Handle(np.broadcast_to(x.data, shape).ravel()[order], x.dtype) for x in handles
        ]

    def patches(self):
        base = interpreter.InterpreterBuilder

        def load(pointers, mask, *rest):
            self.touch("load", pointers, mask.data)
            return base.create_masked_load(_builder, pointers, mask, *rest)

        def store(pointers, x, mask, *rest):
            self.touch("store", pointers, mask.data)
            base.create_masked_store(_builder, *self.shuffled(pointers, x, mask)[1], *rest)

        def atomic(fn, pointers, x, mask, *rest):
            self.touch("atomic", pointers, mask.data)
            order, handles = self.shuffled(pointers, x, mask)
            old = base.create_atomic_rmw(_builder, fn, *handles, *rest)
            return _Handle(old.data[np.argsort(order)].reshape(pointers.data.shape), old.dtype)

        def cas(pointers, *rest):
            self.touch("cas", pointers, True)
            return base.create_atomic_cas(_builder, pointers, *rest)

        return dict(
            create_masked_load=load,
            create_masked_store=store,
            create_atomic_rmw=atomic,
            create_atomic_cas=cas,
            create_barrier=lambda: self.seen.clear(),
        )


def _numbers(x):
    return x.data.view(jnp.bfloat16).astype(np.float32) if x.dtype.scalar == tl.bfloat16 else x.data


def _cast(x, dtype):
    if dtype.scalar == tl.bfloat16:
        return _Handle(_numbers(x).astype(jnp.bfloat16).view(np.uint16), tl.bfloat16)
    return _Handle(_numbers(x).astype(interpreter._get_np_dtype(dtype)), dtype.scalar)


def _binary(a, b, fn):
    """Triton's own version gives a comparison the type of its operands."""
    result = interpreter.InterpreterBuilder.binary_op(_builder, a, b, fn)
    return _Handle(result.data, tl.int1) if result.data.dtype == bool else result


def _select(choice, a, b):
    """Triton 3.6 chooses between an int64 and a uint64, which NumPy would make floats."""
    return _Handle(np.where(choice.data, a.data.astype(b.data.dtype), b.data), b.dtype.scalar)


_REPAIRS = dict(
    create_select=_select,
    cast_impl=_cast,
    binary_op=_binary,
    get_bf16=lambda x: _cast(_Handle(np.float32([x]), tl.float32), tl.bfloat16),
    get_all_ones_value=lambda t: _Handle(~np.zeros(1, interpreter._get_np_dtype(t)), t.scalar),
    options=interpreter.InterpreterOptions(sanitize_overflow=False),
)


def _dot(a, b, total, *_):
    product = np.matmul(_numbers(a), _numbers(b), dtype=total.data.dtype)
    return _Handle(product + total.data, total.dtype.scalar)


def _tensor(array, dtype):
    return tl.tensor(_Handle(array, dtype), tl.block_type(dtype, list(array.shape)))


def _reduce(self, inputs):
    """Halve the axis until it is gone. Triton's own loop calls `combine_fn` for each element."""
    (x,) = inputs
    array = x.handle.data
    while array.shape[self.axis] > 1:
        halves = (_tensor(half, x.dtype) for half in np.split(array, 2, self.axis))
        array = self.combine_fn.fn(*halves).handle.data
    return [self.to_tensor(array.squeeze(self.axis), x.dtype)]


def _elementwise(fn):
    def apply(x, *rest):
        result = fn(x.handle.data, *(y.handle.data for y in rest))
        return tl.tensor(_Handle(result.astype(x.handle.data.dtype), x.dtype), x.type)

    return apply


_LIBDEVICE = types.SimpleNamespace(
    **{name: _elementwise(getattr(np, name)) for name in "exp expm1 log1p tanh fmod".split()},
    rsqrt=_elementwise(lambda x: 1 / np.sqrt(x)),
    nearbyint=_elementwise(np.rint),
    atan2=_elementwise(np.arctan2),
    pow=_elementwise(np.power),
)


def _call(self, *args, **kwargs):
    return interpreter.InterpretedFunction(self.fn).rewrite()(*args, **kwargs)


def _execute(fn, grid, arrays, writable):
    memory, semantic = _Memory(arrays, writable), interpreter.interpreter_semantic
    names = triton_lib._JAX_TO_TRITON_TYPE_MAP
    pointers = [
        tl.tensor(_Handle(np.array([x.ctypes.data], np.uint64), kind), kind)
        for x in arrays
        for kind in [tl.str_to_ty(f"*{names[x.dtype]}", None)]
    ]
    with _lock, np.errstate(all="ignore"), contextlib.ExitStack() as stack:
        for patch in (
            mock.patch.dict(vars(_builder), memory.patches(), create_dot=_dot, **_REPAIRS),
            mock.patch.dict(fn.__globals__, libdevice=_LIBDEVICE, interpreter_semantic=semantic),
            mock.patch.object(triton.JITFunction, "__call__", _call),
            mock.patch.object(interpreter.ReduceOps, "generic_reduce", _reduce),
        ):
            stack.enter_context(patch)
        stack.callback(interpreter._patch_lang(tl.sum.fn).restore)
        run = interpreter.InterpretedFunction(fn.fn).rewrite()
        stack.callback(interpreter._patch_lang(fn.fn).restore)
        index = lambda self: self.handle.data.item()  # Triton 3.6's fails on a recent NumPy.
        stack.enter_context(mock.patch.object(tl.tensor, "__index__", index))
        _builder.set_grid_dim(*triton_lib.normalize_grid(grid, {}))
        for ids in np.ndindex(_builder.grid_dim):
            _builder.set_grid_idx(*ids)
            run(*pointers)


def _own(x):
    """A copy with unused bytes on both sides, so that no two arguments touch."""
    room = np.empty(x.nbytes + 2 * _GAP, np.uint8)
    copy = room[_GAP:-_GAP].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


def _launch(*operands, fn, grid, out_shapes, input_output_aliases, **_):
    """As on a GPU, the parameters take the operands and then the results, in order."""
    sources = {result: operand for operand, result in input_output_aliases.items()}

    def callback(*operands):
        given = [_own(np.asarray(x)) for x in operands]
        results = [
            given[sources[k]] if k in sources else _own(np.full(x.shape, 77).astype(x.dtype))
            for k, x in enumerate(out_shapes)
        ]
        arrays = (given + results)[: len(fn.arg_names)]
        _execute(fn, grid, arrays, [any(x is y for y in results) for x in arrays])
        return results

    # A callback's thread may have 64-bit types off, so the arrays cross as bytes.
    def on_bytes(*raw):
        typed = [
            np.asarray(x).view(y.dtype).reshape(y.shape) for x, y in zip(raw, types_, strict=False)
        ]
        return [x.reshape(-1).view(np.uint8) for x in callback(*typed)]

    types_ = [jax.typeof(x) for x in operands]
    sizes = [jax.ShapeDtypeStruct((x.size * x.dtype.itemsize,), np.uint8) for x in out_shapes]
    raw = jax.pure_callback(on_bytes, sizes, *(x.ravel().view(np.uint8) for x in operands))
    return [
        x.view(like.dtype).reshape(like.shape) for x, like in zip(raw, out_shapes, strict=False)
    ]


def install():
    """From now on the CPU passes for a GPU, while `state.is_gpu` holds."""
    mlir.register_lowering(triton_lib.triton_kernel_call_p, mlir.lower_fun(_launch), platform="cpu")
    check = lambda ctx, name: [] if state.is_gpu else launch.refuse_platform(ctx, name=name)
    launch.needs_gpu_p.def_lowering(check, platform="cpu")
