"""Lower fused code: a kernel for each region of its plan, and JAX's own rules for the rest."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterable
from typing import Any

import jax

from jaxext import _compat
from jaxext._compat import Eqn, Jaxpr, core
from jaxext._compiler import backends
from jaxext._compiler.analysis.limits import check_limits
from jaxext._compiler.backends import cpu
from jaxext._compiler.backends.choice import BackendName, fusing
from jaxext._compiler.backends.cpu.cache import cached, files, storable
from jaxext._compiler.ir.manager import collect_now, paused_collection
from jaxext._compiler.ir.nodes import Buffer, Constant, KernelIR
from jaxext._compiler.ir.source import SlowPath, Unsupported, source_line
from jaxext._compiler.machine import GENERIC, Machine, host
from jaxext._jaxprs.calls import inlined_size
from jaxext._jaxprs.masks import pick
from jaxext._jaxprs.tracing import body_of, call_type, takes_refs, trace, with_body
from jaxext.fusion._accumulators import with_sums_first
from jaxext.fusion._assembly import Compiled, assemble, in_place
from jaxext.fusion._checks import Raiser, failure
from jaxext.fusion._constants import lift_data, tables_of
from jaxext.fusion._factors import with_swapped_factors
from jaxext.fusion._faults import fault
from jaxext.fusion._graph import Reach, fused_p
from jaxext.fusion._hoisting import hoisted
from jaxext.fusion._invariants import without_constant_stacks
from jaxext.fusion._lockstep import keeps_in_step
from jaxext.fusion._lookups import regrouped
from jaxext.fusion._pauses import paused
from jaxext.fusion._planner import MAX_EQUATIONS, RegionPlan, plan
from jaxext.fusion._recipe import KeptStep, Operand, Recipe, RegionStep, follow
from jaxext.fusion._regions import Region
from jaxext.fusion._shards import ONE_DEVICE, Shards
from jaxext.fusion._solves import with_bare_solves
from jaxext.fusion._spectra import with_free_signs
from jaxext.fusion._stacks import restacked

#: What XLA keeps of these may still have regions in the jaxprs that these parameters hold.
_BODIES = {
    "checkpointed_loop": ("jaxpr",),
    "cond": ("branches",),
    "remat2": ("jaxpr",),
    "scan": ("jaxpr",),
    "shard_map": ("jaxpr",),
    "while": ("body_jaxpr",),
}
#: For each result of a loop's step that is a carry, the position of its input, from the end.
Carries = tuple[int, ...]


def has_kernels(backend: BackendName | None, on_cpu: bool) -> bool:
    """Whether regions are compiled. Elsewhere XLA runs the function as it is."""
    if fusing.value == "none":
        return False
    if backend in (None, "cpu"):
        return backends.automatic(on_cpu) == "cpu"
    return backend == "triton" or (on_cpu and backend == "debug")


def is_for_cpu(backend: BackendName | None) -> bool:
    """Whether `cpu` is likely to compile fused code, whose platform is not known yet."""
    return jax.default_backend() == "cpu" and backend in (None, "cpu") and fusing.value != "none"


def machine_for(backend: BackendName) -> Machine:
    """The machine that regions are chosen for."""
    return GENERIC if backend == "triton" else host()


def compile_region(
    region: Region, name: str, backend: BackendName, shards: Shards, carries: Carries = ()
) -> Compiled | SlowPath:
    """A region's kernels, which its back end is known to take."""
    # A NumPy constant may have been changed in place since the last time.
    return _compile(region, tuple(tables_of(region).items()), name, backend, shards, carries)


@_compat.weakref_lru_cache
def _compile(
    region: Region,
    tables: tuple[tuple[core.Var, Constant], ...],
    name: str,
    backend: BackendName,
    shards: Shards,
    carries: Carries,
) -> Compiled | SlowPath:
    line = source_line(region.anchor.source_info.traceback)
    try:
        with _compat.internal_tracing(), paused_collection():
            found = _over_carries(region, assemble(region, dict(tables), name, backend), carries)
            for kernel in found.kernels:
                check_limits(kernel)
                backends.describe(kernel, backend)
    except (Unsupported, ValueError) as error:
        return SlowPath("the code", line, f"it did not compile ({error})", "Make it smaller.")
    except Exception as error:
        return fault("the code", line, error)
    if shards.devices > 1 and not all(map(shards.can_run, found.kernels)):
        reason = "its kernel cannot be split among the devices, so XLA runs it"
        return SlowPath("the code", line, reason, "Call it inside `jax.shard_map`.")
    return found


def bodies(eqn: Eqn) -> list[Jaxpr]:
    """The jaxprs inside an equation that XLA keeps, in which regions are looked for in turn."""
    if found := paused(eqn):
        return [found.quiet]
    found = [eqn.params[key] for key in _BODIES.get(eqn.primitive.name, ())]
    found = [x for item in found for x in (item if isinstance(item, tuple) else (item,))]
    return [x for x in found if all(_compat.is_plain_array(var.aval) for var in body_of(x).invars)]


@_compat.weakref_lru_cache
def has_regions(jaxpr: Jaxpr, machine: Machine, shards: Shards) -> bool:
    found = plan(jaxpr, machine, shards)
    opened = (x for x in found.graph.eqns if x not in found.whole)
    return bool(found.regions) or any(_fused_bodies(x, machine, shards) for x in opened)


def _fused_bodies(eqn: Eqn, machine: Machine, shards: Shards) -> list[int]:
    """The positions of those of an equation's `bodies` that are to be lowered as fused code."""
    if eqn.primitive.name == "shard_map":  # Its plan is for one device, and is made there.
        return list(range(len(bodies(eqn))))
    return [k for k, body in enumerate(bodies(eqn)) if has_regions(body, machine, shards)]


def as_fused(jaxpr: Jaxpr, name: str, backend: BackendName | None, carries: Carries = ()) -> Jaxpr:
    """A jaxpr as one call of fused code, unless it takes a ref."""
    if takes_refs(jaxpr):
        return jaxpr
    body, consts = _compat.open_jaxpr(jaxpr)
    inner, lifted = lift_data(jaxpr)
    params = {"jaxpr": inner, "name": name, "backend": backend, "gradient": None}
    params |= {"carries": carries} if carries else {}
    results, effects = [core.Var(x.aval) for x in body.outvars], call_type(jaxpr=inner)[1]
    eqn = core.new_jaxpr_eqn(
        [*pick(body.constvars, lifted), *body.invars], results, fused_p, params, effects
    )
    body = body.replace(eqns=[eqn], outvars=results, effects=effects, debug_info=body.debug_info)
    return body if isinstance(jaxpr, core.Jaxpr) else _compat.close_jaxpr(body, consts)


def _carries(eqn: Eqn, body: Jaxpr) -> Carries:
    if eqn.primitive.name == "scan":
        fixed, count = _compat.scan_counts(eqn)
    elif eqn.primitive.name == "while":
        fixed, count = eqn.params["body_nconsts"], len(eqn.outvars)
    else:
        return ()
    return tuple(fixed + k - len(body.in_avals) for k in range(count))


def _mark(name: str, backend: BackendName, eqn: Eqn, positions: list[int]) -> Eqn:
    """An equation with some of its `bodies` marked as fused."""
    chosen = [jaxpr for k, jaxpr in enumerate(bodies(eqn)) if k in positions]
    params = {"name": name, "backend": backend, "gradient": None}

    def mark(x: Any) -> Any:
        if type(x) is tuple:
            return tuple(map(mark, x))
        is_chosen = any(x is jaxpr for jaxpr in chosen)
        return as_fused(x, name, backend, _carries(eqn, x)) if is_chosen else x

    if not (found := paused(eqn)):
        return eqn.replace(params={key: mark(x) for key, x in eqn.params.items()})
    run_quiet = functools.partial(fused_p.bind, jaxpr=found.quiet, **params)
    with _compat.internal_tracing():
        whole = trace(functools.partial(found.whole, run_quiet), [x.aval for x in eqn.invars])
    return eqn.replace(primitive=fused_p, params=params | {"jaxpr": whole, "backend": "xla"})


def _is_compiled_ahead(kernel: KernelIR, shards: Shards) -> bool:
    is_whole = shards.devices == 1 or kernel.programs == 1  # Otherwise XLA has yet to split it.
    return is_whole and kernel.backend == "cpu" and kernel.programs > 0


def _region_step(
    region: Region, compiled: Compiled, operands: list[Operand], shards: Shards
) -> RegionStep:
    numbers: dict[Buffer, int] = {}

    def number(*buffers: Buffer) -> list[int]:
        return [numbers.setdefault(buffer, len(numbers)) for buffer in buffers]

    def ahead(kernel: KernelIR) -> cpu.NativeKernel | KernelIR:
        return cpu.compile_kernel(kernel) if _is_compiled_ahead(kernel, shards) else kernel

    number(*compiled.inputs)
    kernels = [(ahead(x), number(*x.inputs), number(*x.outputs)) for x in compiled.kernels]
    checks = [
        [(numbers[x.earliness], numbers[x.message], x.fail) for x in group]
        for group in compiled.checks
    ]
    avals = [x.aval for x in region.outputs]
    starts = [(numbers[table], numbers[start]) for table, start in compiled.starts.items()]
    return RegionStep(operands, avals, starts, kernels, checks, number(*compiled.outputs))


def _over_carries(region: Region, compiled: Compiled, carries: Carries) -> Compiled:
    """Let a kernel overwrite the carries that it reads last. XLA would copy its results."""
    if not carries:
        return compiled
    graph, earlier = region.graph, Reach(region.graph, forwards=False)
    earlier.add(min(region.members))
    for position, y in zip(carries, graph.outputs, strict=False):
        x = graph.inputs[position]
        is_own = x in region.inputs and all(k in earlier for k in graph.users[x])
        if is_own and x not in graph.results and isinstance(y, core.Var) and y in region.outputs:
            compiled = in_place(compiled, list(region.inputs).index(x), region.outputs.index(y))
    return compiled


def _begun(
    region: Region, name: str, backend: BackendName, shards: Shards, carries: Carries
) -> Compiled | None:
    """A region's kernels, on which LLVM works while the next region is written."""
    is_native = backend == "cpu" and shards.devices == 1
    with cpu.compiling() if is_native else contextlib.nullcontext():
        compiled = compile_region(region, name, backend, shards, carries if is_native else ())
    if not isinstance(compiled, Compiled):
        return None
    for kernel in compiled.kernels:
        if _is_compiled_ahead(kernel, shards):
            cpu.prepare(kernel)
    return compiled


def _write_recipe(
    jaxpr: Jaxpr, name: str, backend: BackendName, shards: Shards, carries: Carries
) -> Recipe | None:
    if not has_regions(jaxpr, machine := machine_for(backend), shards):
        return None
    found = plan(jaxpr, machine, shards)
    graph, regions = found.graph, {min(region.members): region for region in found.regions}
    begun = {k: _begun(region, name, backend, shards, carries) for k, region in regions.items()}
    if any(begun.values()):
        collect_now()  # LLVM is still busy.
    numbers, count = dict[core.Var, int](), itertools.count()
    steps: list[KeptStep | RegionStep] = []

    def define(variables: Iterable[core.Var]) -> None:
        numbers.update(zip(variables, count, strict=False))

    def read(atoms: Iterable[core.Atom]) -> list[Operand]:
        return [numbers[x] if isinstance(x, core.Var) else x for x in atoms]

    define([*graph.inputs, *graph.constants])
    for node in graph.order():
        region = regions.get(node)
        if region and (compiled := begun[node]):
            try:
                steps.append(_region_step(region, compiled, read(region.inputs), shards))
                define(region.outputs)
                continue
            except Unsupported as error:  # Only LLVM has yet to refuse it.
                fault("the code", source_line(region.anchor.source_info.traceback), error)
        for eqn in (graph.eqns[k] for k in (sorted(region.members) if region else [node])):
            fused = [] if eqn in found.whole else _fused_bodies(eqn, machine, shards)
            steps.append(KeptStep(read(eqn.invars), eqn, fused))
            define(eqn.outvars)
    constants = [core.Literal(x, var.aval) for var, x in graph.constants.items()]
    return Recipe(constants, steps, read(graph.outputs))


def _note(eqn: Eqn) -> Raiser | bool:
    """What planning reads from an equation's traceback, and from the identity of its callback."""
    check = failure(eqn)
    return check[0] if check else keeps_in_step(eqn)


def rewritten(jaxpr: Jaxpr) -> Jaxpr:
    """What is planned in place of a jaxpr of fused code."""
    if inlined_size(jaxpr) > MAX_EQUATIONS:  # These would inline its calls.
        return jaxpr
    jaxpr = with_bare_solves(jaxpr) or jaxpr
    jaxpr = without_constant_stacks(jaxpr) or jaxpr
    jaxpr = with_sums_first(jaxpr) or jaxpr
    jaxpr = restacked(jaxpr) or jaxpr
    jaxpr = hoisted(jaxpr) or jaxpr
    jaxpr = regrouped(jaxpr) or jaxpr
    jaxpr = with_swapped_factors(jaxpr) or jaxpr
    return with_free_signs(jaxpr) or jaxpr


def with_regions(
    jaxpr: Jaxpr, name: str, backend: BackendName, shards: Shards, carries: Carries
) -> Jaxpr:
    """The jaxpr to lower in place of one of fused code."""
    original, jaxpr = jaxpr, rewritten(jaxpr)

    def write() -> Recipe | None:
        # A plan in memory may have the values of a NumPy constant that has since been changed in
        # place. It must not be stored under the key of the new values, so a copy is planned.
        own = with_body(jaxpr, body_of(jaxpr).replace()) if files.folder() else jaxpr
        return _write_recipe(own, name, backend, shards, carries)

    with paused_collection():
        is_stored = backend == "cpu" and shards.devices == 1
        recipe = cached(("recipe", name, jaxpr, carries), write, _note) if is_stored else write()
        mark = functools.partial(_mark, name, backend)
        return follow(recipe, jaxpr, mark) if recipe else original


@storable
@dataclasses.dataclass(frozen=True)
class PlanSummary:
    """What transformations ask about the plan of a jaxpr, before it is lowered."""

    has_regions: bool
    is_complete: bool
    stored_bytes: int


def _summary(found: RegionPlan) -> PlanSummary:
    return PlanSummary(bool(found.regions), found.is_complete, found.stored_bytes)


def summary(jaxpr: Jaxpr) -> PlanSummary:
    """The platform is not known yet, so the host must not matter."""
    return cached(("summary", jaxpr), lambda: _summary(plan(jaxpr, GENERIC)), _note)


def on_host(jaxpr: Jaxpr) -> PlanSummary:
    """That of the plan that `cpu` will follow."""
    machine = machine_for("cpu")
    return cached(("on host", jaxpr), lambda: _summary(plan(rewritten(jaxpr), machine)), _note)


def finds_kernels(jaxpr: Jaxpr) -> bool:
    """Whether it has regions of its own, or inside the loops and branches that XLA keeps."""
    return cached(("kernels", jaxpr), lambda: has_regions(jaxpr, GENERIC, ONE_DEVICE), _note)
