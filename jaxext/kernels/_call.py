"""The two primitives that stand for a kernel in a jaxpr, and their rules.

`kernel_call` runs a kernel. Its JVP binds `kernel_tangent`, which is linear in the tangents and
separate from the primal call, so that `jacfwd` leaves the primal unbatched. Only when that is
lowered or transposed does it become the forward-mode or the reverse-mode kernel. So a body may use
a `custom_vjp` function, and nothing is derived that is not used.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxext import _compat
from jaxext._compat import Aval, Eqn, ad, core, debug_effect, effects, mlir, pp
from jaxext._compiler import backends
from jaxext._compiler.analysis.activity import active_set
from jaxext._compiler.autodiff.forward import forward
from jaxext._compiler.autodiff.prepare import prepare
from jaxext._compiler.autodiff.reverse import reverse
from jaxext._compiler.ir.nodes import Buffer, KernelIR
from jaxext._compiler.ir.printer import to_text
from jaxext._compiler.ir.types import is_inexact
from jaxext._compiler.passes.batch import batch
from jaxext._compiler.passes.dce import slice_outputs
from jaxext._jaxprs.masks import pick
from jaxext._meshes import on_mesh_of
from jaxext.extend import Primitive, is_zero, wants, zero_tangent
from jaxext.kernels import _auto_sharding
from jaxext.kernels._derived import derive
from jaxext.primitives.debug import WITHOUT_PRINTS

Arrays = Mapping[Buffer, Array]

kernel_call_p = Primitive("kernel_call", multiple_results=True)
kernel_tangent_p = Primitive("kernel_tangent", multiple_results=True)

_compat.hold_weakly(KernelIR)


def _same_axes(args: Sequence[Array], also: Sequence[Array] = ()) -> list[object]:
    """Under `shard_map`, make all operands vary along the same axes."""
    axes = frozenset().union(*(_compat.varying_axes(jax.typeof(x)) for x in (*args, *also)))
    return [_compat.vary(x, axes) for x in args]


def call(kernel: KernelIR, arrays: Arrays) -> dict[Buffer, Any]:
    """Run a kernel on the arrays of its inputs."""
    operands = _same_axes([arrays[buffer] for buffer in kernel.inputs], list(arrays.values()))
    results = list(kernel_call_p.bind(*operands, kernel=kernel))
    return dict(zip(kernel.outputs, _same_axes(results, list(arrays.values())), strict=True))


def _types(avals: Sequence[core.ShapedArray], buffers: Sequence[Buffer]) -> list[Aval]:
    like = max(avals, key=lambda aval: len(_compat.varying_axes(aval)), default=None)
    return [_compat.array_type(buffer.shape, buffer.dtype, like) for buffer in buffers]


@kernel_call_p.def_effectful_abstract_eval
def _call_types(*avals: Any, kernel: KernelIR) -> tuple[Sequence[Aval], set[effects.Effect]]:
    return _types(avals, kernel.outputs), {debug_effect} if kernel.prints else set()


def _without_prints(*args: Array, kernel: KernelIR) -> list[Array]:
    quiet = derive(slice_outputs, kernel, kernel.outputs, False)
    results = call(quiet, dict(zip(kernel.inputs, args, strict=True)))
    return [results[buffer] for buffer in kernel.outputs]


WITHOUT_PRINTS[kernel_call_p] = _without_prints
backends.register(kernel_call_p)
kernel_call_p.def_lowering(functools.partial(_auto_sharding.lower, call, False))
kernel_call_p.def_lowering(functools.partial(_auto_sharding.lower, call, True), platform="cpu")


@kernel_call_p.def_jvp
def _call_jvp(
    primals: Sequence[Array], tangents: Sequence[Array], *, kernel: KernelIR
) -> tuple[Sequence[Array], Sequence[object]]:
    arrays = dict(zip(kernel.inputs, primals, strict=True))
    dots = {
        b: dot
        for b, dot in zip(kernel.inputs, tangents, strict=True)
        if is_inexact(b.dtype) and not is_zero(dot)
    }
    out, out_dots = _differentiate(kernel, arrays, dots)
    return list(out.values()), [out_dots.get(b, zero_tangent(x)) for b, x in out.items()]


def _differentiate(kernel: KernelIR, arrays: Arrays, dots: Arrays) -> tuple[Arrays, Arrays]:
    plan = derive(prepare, kernel, tuple(dots))
    found = call(plan.primal, arrays)
    out = {buffer: found.pop(buffer) for buffer in kernel.outputs}
    if not plan.outputs:
        return out, {}
    linear = plan.linear
    arrays = {
        **arrays,
        **found,
        **{x.final: jax.lax.stop_gradient(out[b]) for b, x in plan.extremes.items()},
    }
    inputs = tuple(buffer for buffer in linear.inputs if buffer in dots)
    outputs = tuple(b for b in plan.outputs if b in derive(active_set, linear, inputs))
    operands = _same_axes([arrays[b] for b in linear.inputs] + [dots[b] for b in inputs])
    tangents = outputs and kernel_tangent_p.bind(
        *operands, kernel=linear, inputs=inputs, outputs=outputs
    )
    out_dots = dict(zip(outputs, tangents, strict=True))
    counts = call(plan.counter, arrays) if plan.counter else {}
    for buffer, extreme in plan.extremes.items():
        kept = out[buffer] == arrays.get(buffer, 0)
        total = out_dots.pop(extreme.total, None)
        if buffer in dots:
            initial = jnp.where(kept, dots[buffer], 0).astype(extreme.total.dtype)
            total = initial if total is None else total + initial
        if total is not None:
            ties = jnp.maximum(counts[extreme.ties] + kept.astype(jnp.int32), 1)
            out_dots[buffer] = (total / ties.astype(total.dtype)).astype(buffer.dtype)
    return out, out_dots


@kernel_call_p.def_accumulating_transpose
def _call_transpose(cts: Sequence[Any], *args: Any, kernel: KernelIR) -> None:
    """The transpose of a linear kernel is its VJP, which then needs no linear input's value."""
    linear = {b: x for b, x in zip(kernel.inputs, args, strict=True) if isinstance(x, ad.GradAccum)}
    plan = derive(prepare, kernel, tuple(linear), False)
    if plan.extremes:
        raise _not_linear(kernel, next(iter(plan.extremes)))
    arrays = {b: x for b, x in zip(kernel.inputs, args, strict=True) if b not in linear}
    cotangents = {b: ct for b, ct in zip(kernel.outputs, cts, strict=True) if b in plan.outputs}
    _pull_back(plan.linear, arrays, linear, cotangents)


def _not_linear(kernel: KernelIR, buffer: Buffer) -> Exception:
    return TypeError(
        f"The kernel `{kernel.name}` is not linear in `{buffer.name}`, so it has no transpose. "
        "Use `jax.vjp`, which linearizes it first."
    )


def _pull_back(
    kernel: KernelIR,
    arrays: Arrays,
    accumulators: Mapping[Buffer, ad.GradAccum],
    cotangents: Arrays,
) -> None:
    inputs = tuple(b for b in kernel.inputs if wants(accumulators.get(b)))
    reached = derive(active_set, kernel, inputs)
    outputs = tuple(b for b, ct in cotangents.items() if b in reached and not is_zero(ct))
    if not outputs:
        return
    refs = {b: getattr(accumulators[b], "ref", None) for b in inputs if b not in kernel.outputs}
    refs = {b: ref for b, ref in refs.items() if ref is not None and b.dtype.itemsize >= 4}
    if len({id(ref) for ref in refs.values()}) < len(refs):
        refs = {}
    derived, partners = derive(reverse, kernel, inputs, outputs, tuple(refs))
    given = {partners[b]: cotangents[b].astype(partners[b].dtype) for b in outputs}
    given |= {partners[b]: ref[...] for b, ref in refs.items()} | dict(arrays)
    if needed := [buffer for buffer in derived.inputs if buffer not in given]:
        raise _not_linear(kernel, needed[0])
    results = call(derived, given)
    for buffer in inputs:
        if buffer in refs:
            refs[buffer][...] = results[partners[buffer]]
        else:
            accumulators[buffer].accum(results[partners[buffer]].astype(buffer.dtype))


def _batched(kernel: KernelIR, size: int, dims: tuple[int | None, ...]) -> KernelIR:
    mapped = {b: d for b, d in zip(kernel.inputs, dims, strict=True) if d is not None}
    return batch(kernel, size, dict.fromkeys(kernel.outputs, 0) | mapped)


@kernel_call_p.def_batching
def _call_batch(
    size: int, args: Sequence[Array], dims: Sequence[int | None], *, kernel: KernelIR
) -> Any:
    axes = dict(zip(kernel.inputs, dims, strict=True))
    out_dims = [axes.get(buffer) or 0 for buffer in kernel.outputs]
    mapped_args = [(x, d) for x, d in zip(args, dims, strict=True) if d is not None]
    splits = ((x, entry) for x, d in mapped_args if (entry := jax.typeof(x).sharding.spec[d]))
    sharded, split = next(splits, (None, None))
    if sharded is None:
        return _run_batch(kernel, size, args, dims), out_dims

    # The batch lies along explicit mesh axes, so each device runs its own part.
    mesh = jax.typeof(sharded).sharding.mesh

    def spec(dim: int | None) -> jax.P:
        return jax.P() if dim is None else jax.P(*[None] * dim, split)

    def place(x: object, dim: int | None) -> Array:
        return jax.sharding.reshard(x, jax.NamedSharding(mesh, spec(dim)))

    def part(*args: object) -> list[Any]:
        return _run_batch(kernel, size // jax.lax.axis_size(split), args, dims)

    mapped = jax.shard_map(
        part,
        mesh=mesh,
        axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
        in_specs=tuple(map(spec, dims)),
        out_specs=list(map(spec, out_dims)),
    )

    def run(*args: object) -> list[Any]:
        if kernel.prints:  # The devices along the mesh's other axes would each print too.
            return list(map(place, _run_batch(kernel, size, args, dims), out_dims))
        return mapped(*map(place, args, dims))

    return on_mesh_of(sharded, run, *args), out_dims


def _run_batch(
    kernel: KernelIR, size: int, args: Sequence[object], dims: Sequence[int | None]
) -> Any:
    batched = derive(_batched, kernel, size, tuple(dims))
    args = [_compat.replicate(x) for x in args]
    args = [
        x if x.shape == b.shape else jnp.broadcast_to(x, b.shape)
        for x, b in zip(args, batched.inputs, strict=True)
    ]
    return list(call(batched, dict(zip(batched.inputs, args, strict=True))).values())


@kernel_call_p.def_dce
def _call_dce(used: list[bool], live: list[bool], eqn: Any) -> tuple[list[bool], Eqn | None]:
    kernel = eqn.params["kernel"]
    if not any(used) and not eqn.effects:
        return [False] * len(eqn.invars), None
    if all(used):
        return [True] * len(eqn.invars), eqn
    pruned = derive(slice_outputs, kernel, tuple(pick(kernel.outputs, used)))
    if len(pruned.outputs) == len(kernel.outputs) or (eqn.invars and not pruned.inputs):
        return [True] * len(eqn.invars), eqn
    kept = [buffer in pruned.inputs for buffer in kernel.inputs]
    outvars = pick(eqn.outvars, [buffer in pruned.outputs for buffer in kernel.outputs])
    invars = pick(eqn.invars, kept)
    return kept, eqn.replace(invars=invars, outvars=outvars, params={"kernel": pruned})


def tangent(*args: Array, kernel: KernelIR, inputs: Any, outputs: Any) -> list[Array]:
    """What `kernel_tangent` computes, as a call of the forward-mode kernel."""
    derived, partners = derive(forward, kernel, inputs, outputs)
    results = call(
        derived, dict(zip([*kernel.inputs, *(partners[b] for b in inputs)], args, strict=True))
    )
    return [results[partners[buffer]] for buffer in outputs]


kernel_tangent_p.def_abstract_eval(lambda *avals, kernel, inputs, outputs: _types(avals, outputs))
kernel_tangent_p.def_lowering(mlir.lower_fun(tangent, multiple_results=True))


@kernel_tangent_p.def_jvp
def _tangent_jvp(
    primals: Sequence[Array], tangents: Sequence[Array], *, kernel: KernelIR, **params: Any
) -> tuple[Sequence[Array], Sequence[object]]:
    derived, partners = derive(forward, kernel, params["inputs"], params["outputs"])
    buffers = [*kernel.inputs, *(partners[b] for b in params["inputs"])]
    dots = {
        b: dot
        for b, dot in zip(buffers, tangents, strict=True)
        if b in derived.inputs and not is_zero(dot)
    }
    out, out_dots = _differentiate(derived, dict(zip(buffers, primals, strict=True)), dots)
    wanted = [partners[buffer] for buffer in params["outputs"]]
    return [out[b] for b in wanted], [out_dots.get(b, zero_tangent(out[b])) for b in wanted]


@kernel_tangent_p.def_accumulating_transpose
def _tangent_transpose(
    cts: Sequence[Array], *args: Any, kernel: KernelIR, inputs: Any, outputs: tuple[Buffer, ...]
) -> None:
    arrays = dict(zip(kernel.inputs, args, strict=False))
    for buffer, x in arrays.items():
        if isinstance(x, ad.GradAccum):
            raise _not_linear(kernel, buffer)
    accumulators = dict(zip(inputs, args[len(arrays) :], strict=True))
    _pull_back(kernel, arrays, accumulators, dict(zip(outputs, cts, strict=True)))


@kernel_tangent_p.def_batching
def _tangent_batch(
    size: int, args: Sequence[Array], dims: Sequence[int | None], **params: object
) -> object:
    results = jax.vmap(functools.partial(tangent, **params), tuple(dims), axis_size=size)(*args)
    return results, [0] * len(results)


def _print(eqn: Eqn, context: core.JaxprPpContext, settings: core.JaxprPpSettings) -> pp.Doc:
    text = pp.join(
        pp.brk(" " * 100), [pp.text(line) for line in to_text(eqn.params["kernel"]).splitlines()]
    )
    outs = core.pp_vars(eqn.outvars, context, print_shapes=settings.print_shapes)
    head = pp.concat([outs, pp.text(f" = {eqn.primitive.name}[")])
    tail = pp.concat([pp.text("] "), core.pp_vars(eqn.invars, context)])
    return pp.concat([head, pp.nest(2, pp.concat([pp.brk(" " * 100), text])), pp.brk(""), tail])


kernel_call_p.def_printing(_print)
kernel_tangent_p.def_printing(_print)
