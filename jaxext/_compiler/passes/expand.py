"""Reduce a kernel to what a compiled back end must know: no calls, and no complex numbers.

Reductions and products also come out in at least 32 bits, and a product with a vector or a very
short sum becomes a multiplication and a reduction.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxext._compiler.analysis import ownership
from jaxext._compiler.frontend.expansions import EXPANSIONS
from jaxext._compiler.frontend.importer import apply
from jaxext._compiler.ir.evaluate import ELEMENTWISE, Bound
from jaxext._compiler.ir.nodes import BOOL, F32, WRITES, Kernel, Op, Type, Value, is_narrow
from jaxext._compiler.ir.rewrite import Rewriter
from jaxext._compiler.ir.source import Unsupported
from jaxext._compiler.passes import complexes
from jaxext._compiler.passes.dce import prune
from jaxext._compiler.passes.inline import inline
from jaxext._compiler.passes.mem2reg import promote

_DIRECT = """
    broadcast_in_dim cond convert_element_type custom_jvp_call custom_vjp_call dot_general
    dynamic_slice iota random_bits random_fold_in random_seed random_split reduce_and reduce_max
    reduce_min reduce_or reduce_prod reduce_sum reduce_xor reshape rev scan select_n slice squeeze
    transpose while
"""
#: The JAX primitives that the compiled back ends take.
SUPPORTED = sorted({*ELEMENTWISE, *EXPANSIONS, *complexes.CALLS, *_DIRECT.split()})


@dataclasses.dataclass(frozen=True)
class _Expansion:
    bound: Bound
    out: Type

    def __call__(self, *args: Any) -> Any:
        return EXPANSIONS[self.bound.primitive.name](*args, out=self.out, **self.bound.params)


class _Expand(Rewriter):
    def visit(self, op: Op) -> Sequence[Value]:
        b, args, name = self.b, self.values(op.args), str(op.attrs.get("fn"))
        if op.kind == "call" and not any(x.size for x in op.results):
            return [b.zeros(x) for x in op.results]
        if op.kind == "call" and name not in complexes.CALLS:
            try:
                if name not in EXPANSIONS:
                    raise NotImplementedError
                found = apply(b, _Expansion(op.attrs["fn"], op.results[0].type), *args)
            except NotImplementedError:
                raise Unsupported(f"`{name}`", op.source) from None
            return [b.broadcast(x, like.shape) for x, like in zip(found, op.results)]
        if op.kind == "map" and name == "stop_gradient":
            return args
        if op.kind not in ("reduce", "dot"):
            return super().visit(op)
        dtype = op.results[0].dtype
        wide = F32 if is_narrow(dtype) else dtype
        args = [b.convert(x, wide) for x in args]
        if op.kind == "reduce":
            name = (
                {"add": "or", "max": "or", "mul": "and", "min": "and"}.get(name, name)
                if wide == BOOL
                else name
            )
            return [b.convert(b.reduce(name, args[0], op.attrs["axes"]), dtype)]
        return [b.convert(self._dot(op, *args), dtype)]

    def _dot(self, op: Op, x: Value, y: Value) -> Value:
        b, (*batch, m, k), n = self.b, x.shape, y.shape[-1]
        if min(m, k) > 1 and n > 3 and x.dtype != BOOL:
            return b.dot(x, y, x.dtype, op.attrs["precision"])
        multiply, add = ("and", "or") if x.dtype == BOOL else ("mul", "add")
        if m > 1 and k > 1:  # Sum along the rows of `x`, where it is contiguous.
            y = b.transpose(y, [*range(len(batch)), len(batch) + 1, len(batch)])
            terms = b.map(
                multiply, b.reshape(x, [*batch, m, 1, k]), b.reshape(y, [*batch, 1, n, k])
            )
            return b.reduce(add, terms, [len(batch) + 2])
        terms = b.map(multiply, b.reshape(x, [*batch, m, k, 1]), b.reshape(y, [*batch, 1, k, n]))
        return b.reduce(add, terms, [len(batch) + 1])


def _expand(kernel: Kernel) -> Kernel:
    while True:
        kernel = _Expand(inline(kernel)).run()
        calls = {str(op.attrs["fn"]) for op, _ in kernel.body.walk() if op.kind == "call"}
        if calls.issubset(complexes.CALLS):
            return kernel


class _Overwrite(Rewriter):
    """An addition that is the only write to its cells, which hold zeros, is a store."""

    def visit(self, op: Op) -> Sequence[Value]:
        kernel = self.kernel
        if op.kind == "atomic" and op.attrs["fn"] == "add" and not op.results:
            buffer = op.place.buffer
            uses = kernel.uses[buffer]
            writes = [use for use in uses if use[0].kind in WRITES]
            alone = all(o is op or ownership.apart(op.place, o.place) for o, _ in writes)
            once = alone and all(ownership.touches_once(kernel, *use) for use in writes)
            if once and buffer not in kernel.inputs:
                self.b.store(self.place(op.place), self.env[op.args[0]])
                return ()
        return super().visit(op)


def _check_dtypes(kernel: Kernel) -> None:
    typed = [(x, op.source) for op, _ in kernel.body.walk() for x in op.results]
    for x, source in typed + [(buffer, None) for buffer in kernel.uses]:
        if x.dtype.kind not in "biuc" and x.dtype not in (
            jnp.bfloat16,
            np.float16,
            F32,
            np.float64,
        ):
            raise Unsupported(f"the dtype {x.dtype}", source)


def lower(kernel: Kernel) -> Kernel:
    """The same computation, with buffers of the same bytes in the same positions."""
    _check_dtypes(kernel)
    kernel = _expand(kernel)
    if (split := complexes.split_complex(kernel)) is not kernel:
        kernel = _expand(split)
    pruned = prune(_Overwrite(prune(promote(prune(kernel)))).run())
    return pruned.replace(inputs=kernel.inputs, outputs=kernel.outputs)
