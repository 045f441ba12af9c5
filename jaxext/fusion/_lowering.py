"""Run fused code: a kernel for each region of its plan, and JAX's own rules for the rest."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxext import _compat
from jaxext._compat import Eqn, Jaxpr, Params, core
from jaxext._compiler import backends
from jaxext._compiler.analysis.limits import check_limits
from jaxext._compiler.backends.choice import BackendName
from jaxext._compiler.frontend import keys
from jaxext._compiler.ir.manager import is_strict, paused_collection
from jaxext._compiler.ir.primitive import raw
from jaxext._compiler.ir.source import SlowPath, Unsupported, source_line
from jaxext._jaxprs.tracing import call, trace
from jaxext.fusion._assembly import Compiled, assemble
from jaxext.fusion._checks import checked
from jaxext.fusion._graph import fused_p, members
from jaxext.fusion._regions import Region, plan
from jaxext.kernels.call import call as call_kernel

#: What XLA keeps of these may still have regions in the jaxprs that these parameters hold.
_BODIES = {
    "checkpointed_loop": ("jaxpr",),
    "cond": ("branches",),
    "remat2": ("jaxpr",),
    "scan": ("jaxpr",),
    "while": ("body_jaxpr",),
}


def has_kernels(backend: BackendName | None, on_cpu: bool) -> bool:
    """Whether regions are compiled. Elsewhere XLA runs the function as it is."""
    if backend in (None, "cpu"):
        return backends.automatic(on_cpu) == "cpu"
    return backend == "triton" or (on_cpu and backend == "debug")


_compiled: "weakref.WeakKeyDictionary[Region, dict[BackendName, Compiled | SlowPath]]" = (
    weakref.WeakKeyDictionary()
)


def compile_region(region: Region, name: str, backend: BackendName) -> Compiled | SlowPath:
    """A region's kernels, which its back end is known to take."""
    known = _compiled.setdefault(region, {})
    if backend not in known:
        try:
            with _compat.internal_tracing(), paused_collection():
                known[backend] = found = assemble(region, name, backend)
                for kernel in found.kernels:
                    check_limits(kernel)
                    backends.describe(kernel, backend)
        except Exception as error:  # Whatever JAX can run must still run, so XLA takes it.
            if is_strict() and not isinstance(error, Unsupported | ValueError):
                raise
            line = source_line(region.anchor.source_info.traceback)
            known[backend] = SlowPath(
                "the region", line, f"it did not compile ({error})", "Make it smaller."
            )
    return known[backend]


def _call(region: Region, compiled: Compiled, args: Sequence[Array]) -> list[Array]:
    given = zip(compiled.inputs, args, strict=True)
    arrays = {buffer: jnp.asarray(raw(x), buffer.dtype) for buffer, x in given}
    with jax.enable_x64():  # A sum may be wider than the types that the user has.
        for kernel in compiled.kernels:
            arrays |= call_kernel(kernel, {buffer: arrays[buffer] for buffer in kernel.inputs})
        dtypes = (keys.raw_type(var.aval).dtype for var in region.outputs)
        results = [arrays[y].astype(t) for y, t in zip(compiled.outputs, dtypes, strict=True)]
    if compiled.checks:
        results = checked(compiled.checks, arrays, results)
    found = []
    for var, x in zip(region.outputs, results, strict=True):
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
