"""Run fused code: a kernel for each region of its plan, and JAX's own rules for the rest."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxext import _compat
from jaxext._compat import Eqn, Params, core
from jaxext._compiler import backends, pipeline
from jaxext._compiler.analysis.limits import check_limits
from jaxext._compiler.backends.choice import BackendName
from jaxext._compiler.frontend import keys
from jaxext._compiler.ir.builder import Builder
from jaxext._compiler.ir.manager import is_strict, paused_collection, record
from jaxext._compiler.ir.nodes import Buffer, KernelIR
from jaxext._compiler.ir.primitive import raw
from jaxext._compiler.ir.source import SlowPath, Unsupported, source_line
from jaxext._compiler.ir.types import BOOL, I32
from jaxext._compiler.passes.cut import build_cut, section
from jaxext.fusion._graph import fused_p, members, variables
from jaxext.fusion._importer import Check
from jaxext.fusion._regions import Held, Region, plan
from jaxext.kernels.call import call as call_kernel
from jaxext.loops._jaxprs import Jaxpr, call, trace

#: What XLA keeps of these may still have regions in the jaxprs that these parameters hold.
_BODIES = {
    "checkpointed_loop": ("jaxpr",),
    "cond": ("branches",),
    "remat2": ("jaxpr",),
    "scan": ("jaxpr",),
    "while": ("body_jaxpr",),
}


class Compiled(NamedTuple):
    """The kernel's inputs and first outputs are the region's."""

    kernel: KernelIR
    checks: list[Check]


def has_kernels(backend: BackendName | None, on_cpu: bool) -> bool:
    """Whether regions are compiled. Elsewhere XLA runs the function as it is."""
    if backend in (None, "cpu"):
        return backends.automatic(on_cpu) == "cpu"
    return backend == "triton" or (on_cpu and backend == "debug")


def _assemble(region: Region, name: str, backend: BackendName) -> Compiled:
    inputs = {x: Buffer("x", *keys.raw_type(x.aval)) for x in region.inputs}
    outputs = {x: Buffer("y", *keys.raw_type(x.aval)) for x in region.outputs}
    b, checks = Builder(inputs.values()), {}
    with b.program((region.length,) if region.length > 1 else ()) as body:
        at = b.program_ids[0] if b.program_ids else b.const(0, I32)
        env = {x: b.load(b.whole(buffer)) for x, buffer in inputs.items()}
        for k, (piece, cut, _) in sorted(region.members.items()):
            eqn, kernel = region.graph.eqns[k], piece.kernel
            args = dict(zip(kernel.inputs, (env[x] for x in variables(eqn.invars)), strict=True))
            found = build_cut(b, kernel, cut, at, args)
            env.update(zip(eqn.outvars, map(found.__getitem__, kernel.outputs), strict=False))
            checks.update(dict.fromkeys(piece.checks))
        b.source = region.anchor.source_info.traceback
        for x, buffer in outputs.items():
            held = region.held[x]
            if isinstance(held, int):
                b.store(b.place(buffer, section(buffer.shape, held), [at]), env[x])
                continue
            whole = b.whole(buffer).access
            if held is Held.SHARE:
                leader = b.pool("first", b.const(True, BOOL))
                b.accumulate("add", b.place(buffer, whole, (), leader), env[x])
            else:
                first = b.map("eq", at, 0)
                b.branch(first, lambda x=x, y=buffer: b.store(b.whole(y), env[x]) or (), lambda: ())
    results = (*outputs.values(), *(check.status for check in checks))
    kernel = KernelIR(name, b.grid, tuple(inputs.values()), results, body, backend)
    return Compiled(pipeline.SIMPLIFY(record("assemble", kernel)), list(checks))


_compiled: "weakref.WeakKeyDictionary[Region, dict[BackendName, Compiled | SlowPath]]" = (
    weakref.WeakKeyDictionary()
)


def compile_region(region: Region, name: str, backend: BackendName) -> Compiled | SlowPath:
    """A region's kernel, which its back end is known to take."""
    known = _compiled.setdefault(region, {})
    if backend not in known:
        try:
            with _compat.internal_tracing(), paused_collection():
                known[backend] = found = _assemble(region, name, backend)
                check_limits(found.kernel)
                backends.describe(found.kernel, backend)
        except Exception as error:  # Whatever JAX can run must still run, so XLA takes it.
            if is_strict() and not isinstance(error, Unsupported | ValueError):
                raise
            line = source_line(region.anchor.source_info.traceback)
            known[backend] = SlowPath(
                "the region", line, f"it did not compile ({error})", "Make it smaller."
            )
    return known[backend]


def _checked(check: Check, status: Array, x: Array) -> Array:
    """`x`, unless the check has failed. A callback with an effect would slow every call down."""

    def fail(status: np.ndarray) -> np.ndarray:
        check.fail(np.asarray(status) - 1)
        return np.full(x.shape, np.nan if x.dtype.kind == "f" else 0, x.dtype)

    like = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return lax.cond(status > 0, lambda: jax.pure_callback(fail, like, status), lambda: x)


def _call(region: Region, compiled: Compiled, args: Sequence[Array]) -> list[Array]:
    kernel = compiled.kernel
    arrays = {b: jnp.asarray(raw(x), b.dtype) for b, x in zip(kernel.inputs, args, strict=True)}
    results = call_kernel(kernel, arrays)
    for check in compiled.checks:
        smallest = min(kernel.outputs[: len(region.outputs)], key=lambda b: (not b.size, b.size))
        results[smallest] = _checked(check, results[check.status], results[smallest])
    found = []
    for var, x in zip(region.outputs, results.values(), strict=False):
        impl = keys.impl_of(var.aval)
        x = jax.random.wrap_key_data(x, impl=impl) if impl else x
        found.append(_compat.weaken(x) if getattr(var.aval, "weak_type", False) else x)
    return found


def bodies(eqn: Eqn) -> list[Jaxpr]:
    """The jaxprs inside an equation that XLA keeps, in which regions are looked for in turn."""
    found = [eqn.params[key] for key in _BODIES.get(eqn.primitive.name, ())]
    found = [x for item in found for x in (item if isinstance(item, tuple) else (item,))]
    is_pure = lambda jaxpr: all(
        map(_compat.is_plain_array, (x.aval for x in _compat.open_jaxpr(jaxpr)[0].invars))
    )
    return list(filter(is_pure, found))


@_compat.weakref_lru_cache
def _has_regions(jaxpr: Jaxpr) -> bool:
    found = plan(jaxpr)
    return bool(found.regions) or any(
        _has_regions(x) for eqn in found.graph.eqns for x in bodies(eqn)
    )


def _with_regions(eqn: Eqn, name: str, backend: BackendName) -> Params:
    """The parameters of an equation, with the jaxprs that have regions marked as fused."""
    chosen = [jaxpr for jaxpr in bodies(eqn) if _has_regions(jaxpr)]

    def mark(x: Any) -> Any:
        if type(x) is tuple:
            return tuple(map(mark, x))
        if not any(x is jaxpr for jaxpr in chosen):
            return x
        closed = _compat.close_jaxpr(*_compat.open_jaxpr(x))
        bind = functools.partial(
            fused_p.bind, jaxpr=closed, name=name, backend=backend, gradient=None
        )
        marked = trace(bind, closed.in_avals)
        return _compat.open_jaxpr(marked)[0] if isinstance(x, core.Jaxpr) else marked

    return {key: mark(x) for key, x in eqn.params.items()} if chosen else eqn.params


def run(jaxpr: Jaxpr, name: str, backend: BackendName, *args: Array) -> list[Array]:
    if not _has_regions(jaxpr):
        return call(jaxpr, *args)
    found = plan(jaxpr)
    graph, regions = found.graph, {region.bits: region for region in found.regions}
    env: dict[core.Var, Array] = graph.constants | dict(zip(graph.inputs, args, strict=True))
    read = lambda atoms: [x.val if isinstance(x, core.Literal) else env[x] for x in atoms]
    for step in graph.order(list(regions)):
        region = regions.get(step)
        if region and isinstance(compiled := compile_region(region, name, backend), Compiled):
            env.update(
                zip(region.outputs, _call(region, compiled, read(region.inputs)), strict=True)
            )
            continue
        for eqn in (graph.eqns[k] for k in members(step)):
            results = _compat.bind_again(eqn, read(eqn.invars), _with_regions(eqn, name, backend))
            env.update(zip(eqn.outvars, results, strict=True))
    return read(graph.outputs)
