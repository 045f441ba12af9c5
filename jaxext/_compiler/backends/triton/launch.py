"""Run a generated module through `jax-triton`."""

import functools
import hashlib
import importlib
import linecache
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxext._compat import LoweringContext
from jaxext._compiler.backends.triton import printing
from jaxext._compiler.backends.triton.module import COMPILER_OPTIONS, TritonModule
from jaxext._compiler.backends.triton.passes.logs import Log
from jaxext._compiler.backends.triton.passes.reshaping import Table
from jaxext._compiler.backends.triton.versions import import_jax_triton
from jaxext._compiler.ir.nodes import KernelIR
from jaxext.extend import Primitive

_GPU = "JAX's GPU support, as with `pip install 'jax[cuda13]'`"

#: Stands before a launch. Only a lowering rule can see the platform, so it checks that.
needs_gpu_p = Primitive("triton_needs_gpu", multiple_results=True)
needs_gpu_p.def_abstract_eval(lambda *, name: [])


def refuse_platform(ctx: LoweringContext, *, name: str) -> list[object]:
    raise RuntimeError(
        f"{name}: the `triton` back end needs an NVIDIA or AMD GPU, but the kernel is being "
        f"lowered for {', '.join(ctx.platforms or ctx.module_context.platforms)}. On a machine "
        f"with a GPU, install {_GPU}. Elsewhere, leave `backend` unset."
    )


def _on_gpu(ctx: LoweringContext, *, name: str) -> list[object]:
    if not hasattr(importlib.import_module("jaxlib.gpu_triton"), "TritonKernel"):
        raise RuntimeError(f"{name}: the `triton` back end needs {_GPU}.")
    return []


needs_gpu_p.def_lowering(refuse_platform)
needs_gpu_p.def_lowering(_on_gpu, platform="cuda")
needs_gpu_p.def_lowering(_on_gpu, platform="rocm")


@functools.lru_cache(maxsize=1024)
def load(text: str, entry: str) -> object:
    """The `triton.jit` function in a module's text. Triton reads its source from `linecache`."""
    name = f"jaxext_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    file, namespace = f"<{name}>", {"__name__": name}
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    exec(compile(text, file, "exec"), namespace)
    return namespace[entry]


def _as_pairs(x: Array) -> Array:
    return jnp.stack([x.real, x.imag], -1) if jnp.iscomplexobj(x) else x


def run(original: KernelIR, module: TritonModule, arrays: Sequence[Array]) -> list[Array]:
    jax_triton, kernel = import_jax_triton(original.name), module.kernel
    needs_gpu_p.bind(name=original.name)
    memory = {buffer: jnp.zeros(buffer.shape, buffer.dtype) for buffer in kernel.outputs}
    memory |= zip(kernel.inputs[: len(arrays)], map(_as_pairs, arrays), strict=True)
    memory |= {b: jnp.asarray(b.array) for b in kernel.inputs if isinstance(b, Table)}

    given = [p for p in module.parameters if p.role != "fresh"]
    fresh = [p for p in module.parameters if p.role == "fresh"]
    operands = {p: p.storage.pack(memory[p.buffer]) for p in given}
    refs = {p: jax.new_ref(operands[p]) for p in given if p.role == "updated"}
    if any(p.role != "input" for p in module.parameters):
        results = jax_triton.triton_call(
            *(operands | refs).values(),
            kernel=load(module.text, module.entry),
            out_type=[jax.ShapeDtypeStruct(p.buffer.shape, p.storage.cell) for p in fresh],
            grid=(module.launched,),
            name=module.entry,
            backend_options=COMPILER_OPTIONS,
            **module.options,
        )
        found = {p: ref[...] for p, ref in refs.items()} | dict(zip(fresh, results, strict=True))
        memory |= {p.buffer: p.storage.unpack(x) for p, x in found.items()}
    if logs := [buffer for buffer in kernel.outputs if isinstance(buffer, Log)]:
        printing.show(logs, memory)
    return [
        lax.complex(x[..., 0], x[..., 1]) if like.dtype.kind == "c" else x
        for like, x in zip(original.outputs, map(memory.__getitem__, kernel.outputs), strict=False)
    ]
