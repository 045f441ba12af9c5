"""`explain`: how the kernels and the fused code in a function will run."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping

import jax

from jaxext import _compat
from jaxext._compat import Eqn, Jaxpr
from jaxext._compiler import backends, pipeline
from jaxext._compiler.analysis.residuals import marked
from jaxext._compiler.analysis.shards import splits
from jaxext._compiler.autodiff.saving import SAVED
from jaxext._compiler.costs.choices import Choice
from jaxext._compiler.ir.nodes import KernelIR, LoadOp, WriteOp
from jaxext._compiler.ir.printer import first_line
from jaxext._compiler.ir.source import UNKNOWN_LINE, SlowPath, Unsupported, source_line
from jaxext._jaxprs.calls import is_library_call
from jaxext._jaxprs.tracing import prune, trace
from jaxext.fusion import _lowering
from jaxext.fusion._decorator import partition
from jaxext.fusion._graph import fused_p
from jaxext.fusion._planner import plan
from jaxext.fusion._regions import Region
from jaxext.kernels._call import kernel_call_p, kernel_tangent_p, tangent
from jaxext.kernels._partition import can_split


@dataclasses.dataclass(frozen=True)
class KernelReport:
    """One kernel, or one region of fused code.

    Attributes:
        source: A line of its body or its call, or the loop or reduction that the region is for.
        threads: `None` where XLA or the GPU decides, as for `scratch_bytes`.
        vectorised: What fills the vectors.
        writes: For each output, how threads divide it.
        scratch_bytes: What all its threads need together, beside the inputs and outputs.
        gradient: For a backward pass, what it saves and what it recomputes.
    """

    name: str
    source: str
    backend: str
    programs: int
    threads: int | None
    vectorised: str
    writes: Mapping[str, str]
    scratch_bytes: int | None
    gradient: str | None

    def __str__(self) -> str:
        threads = "" if self.threads is None else f" on {_count(self.threads, 'thread')}"
        kinds = list(self.writes.values())
        writes = (f"{_count(kinds.count(how), 'output')}, {how}" for how in dict.fromkeys(kinds))
        rows = {
            "runs": f"{_count(self.programs, 'program')}{threads}, on `{self.backend}`",
            "vectors": self.vectorised,
            "writes": "; ".join(writes),
            "scratch": None if self.scratch_bytes is None else f"{self.scratch_bytes:,} bytes",
            "gradient": self.gradient,
        }
        lines = (f"  {label:<9}{text}" for label, text in rows.items() if text)
        return "\n".join([f"{self.name} at {self.source}", *lines])


@dataclasses.dataclass(frozen=True)
class Explanation:
    """What `explain` found.

    Attributes:
        slow_paths: Each has an `operation`, a `line`, a `reason` and `advice`.
        choices: Each has a `subject` and its `line`, what was `taken` and `rejected`, the estimates
            `seconds` and `rejected_seconds`, and a `reason`.
    """

    kernels: tuple[KernelReport, ...]
    slow_paths: tuple[SlowPath, ...]
    choices: tuple[Choice, ...] = ()  # A pickle of 0.2.0 has none.

    def __str__(self) -> str:
        parts = list(map(str, self.kernels)) or ["No kernel runs: XLA does all the work."]
        for title, rows in ("Choices", self.choices), ("Slow paths and fallbacks", self.slow_paths):
            if rows:
                parts.append("\n".join([title, *(f"  {x}" for x in rows)]))
        return "\n\n".join(parts)

    __repr__ = __str__


def _count(n: int, noun: str) -> str:
    return f"{n:,} {noun}" if n == 1 else f"{n:,} {noun}s"


def _kept_bytes(kernel: KernelIR) -> int:
    """What a program writes in one loop and reads in a later one."""
    total = 0
    for buffer, uses in kernel.uses.items():
        if buffer.name in ("tape", "stack", "slot"):
            reads = {up[buffer.level :][:1] for op, up in uses if isinstance(op, LoadOp)}
            writes = {up[buffer.level :][:1] for op, up in uses if isinstance(op, WriteOp)}
            total += buffer.nbytes if reads != writes else 0
    return total


def _recomputation(kernel: KernelIR) -> str:
    kernel = pipeline.DEBUG(kernel)
    kept = f"and saves {_kept_bytes(kernel):,} bytes in each program"
    if nbytes := sum(b.nbytes for b in kernel.inputs if b.name == SAVED and kernel.uses[b]):
        return f"reads {nbytes:,} bytes that the forward pass saved, recomputes the rest, {kept}"
    return f"recomputes the forward pass, {kept}"


def _unsaved_marks(kernel: KernelIR) -> Iterator[SlowPath]:
    reason = "it would take 2 GiB or more, or its loop has no bound, so a gradient recomputes it"
    for residual, fits in marked(kernel):
        if not fits and residual.x.op:
            line = source_line(residual.x.op.source)
            yield SlowPath("`checkpoint_name`", line, reason, "Mark a smaller value, or none.")


def _why_not_native() -> str | None:
    obstacle = backends.cpu_obstacle()
    return obstacle and f"the `cpu` back end cannot run, because {obstacle}"


class _Explainer:
    def __init__(self, is_sharded: bool) -> None:
        self.is_sharded = is_sharded
        self.kernels: list[KernelReport] = []
        self.slow: list[SlowPath] = []
        self.choices: list[Choice] = []
        self.on_cpu = jax.default_backend() == "cpu"
        self._seen: set[Jaxpr] = set()

    def jaxpr(self, jaxpr: Jaxpr, line: str | None = None) -> None:
        if jaxpr not in self._seen:
            self._seen.add(jaxpr)
            for eqn in _compat.open_jaxpr(jaxpr)[0].eqns:
                self.equation(eqn, line)

    def equation(self, eqn: Eqn, line: str | None = None) -> None:
        """The trace of a kernel's call is shared, so its `line` is that of the call around it."""
        here = line or source_line(eqn.source_info.traceback)
        if eqn.primitive is kernel_call_p:
            kernel = eqn.params["kernel"]
            self.kernel(kernel, here, _recomputation(kernel) if kernel.is_backward else None)
        elif eqn.primitive is kernel_tangent_p:
            avals = [x.aval for x in eqn.invars]
            self.jaxpr(trace(functools.partial(tangent, **eqn.params), avals), here)
        elif eqn.primitive is fused_p:
            self.fused(eqn.params["jaxpr"], eqn.params, here)
        else:
            outer = self.is_sharded
            self.is_sharded &= eqn.primitive.name != "shard_map"
            for inner in _compat.inner_jaxprs(eqn):
                self.jaxpr(inner, here if line or is_library_call(eqn) else None)
            self.is_sharded = outer

    def kernel(self, kernel: KernelIR, line: str, gradient: str | None) -> None:
        if not kernel.programs:
            return
        subject = f"`{kernel.name}`"
        name = kernel.backend or ("cpu" if self.on_cpu else "xla")
        if line == UNKNOWN_LINE:
            line = first_line(kernel)
        if name == "cpu" and (reason := _why_not_native()):
            self.slow.append(SlowPath(subject, line, reason, "It runs on `xla`."))
            name = "xla"
        try:
            facts = backends.describe(kernel, name)
        except Unsupported as error:
            reason = f"the `{name}` back end lacks it, so all of {subject} runs on `xla`"
            where = source_line(error.source) if error.source else line
            advice = "Compute it outside the kernel, or write it with other operations."
            self.slow.append(SlowPath(error.what, where, reason, advice))
            name, facts = "xla", backends.describe(kernel, "xla")
        # Some sharding may be followed. Compiling warns if the actual one is not.
        if self.is_sharded and not (can_split(kernel) and splits(kernel)):
            reason = "it cannot split itself among its arguments' devices, so each runs all of it"
            self.slow.append(SlowPath(subject, line, reason, "Call it in `jax.shard_map`."))
        self.slow += [*facts.slow_paths, *_unsaved_marks(kernel)]
        self.choices += [choice._replace(line=line) for choice in facts.choices]
        report = KernelReport(kernel.name, line, name, kernel.programs, *facts[:4], gradient)
        self.kernels.append(report)

    def fused(self, jaxpr: Jaxpr, params: _compat.Params, line: str) -> None:
        backend, name = params["backend"], params["name"]
        reasons = {
            "its back end is `xla`": backend == "xla",
            "it is not on a CPU": not self.on_cpu and backend != "triton",
            _why_not_native(): not _lowering.has_kernels(backend, self.on_cpu),
            "its arguments are on several devices, and it is in no `shard_map`": self.is_sharded,
        }
        if reason := next(filter(reasons.get, reasons), None):
            advice = "It is as fast as under `jit`."
            self.slow.append(SlowPath(f"`{name}`", line, f"{reason}, so XLA runs it", advice))
            self.jaxpr(jaxpr)
            return

        def line_of(eqn: Eqn) -> str:
            own = source_line(eqn.source_info.traceback)  # JAX's shared traces may have lost it.
            return line if line and own == UNKNOWN_LINE else own

        found = plan(jaxpr, _lowering.machine_for(backend or "cpu"))
        count = len(self.kernels) + len(self.slow)
        self.slow += found.refusals
        if not found.graph.eqns:  # It was too long to plan, but it may call kernels.
            self.jaxpr(jaxpr)
        for eqn, choice in found.choices:
            self.choices.append(choice._replace(line=line_of(eqn)))
        for region in found.regions:
            compiled = _lowering.compile_region(region, name, backend or "cpu")
            if isinstance(compiled, SlowPath):
                self.slow.append(compiled)
                continue
            main = compiled.kernels[0]  # The others only finish its sums.
            self.kernel(main, line_of(region.anchor), params["gradient"] or _backward(region, main))
        for eqn in found.left:
            if inner := _lowering.bodies(eqn):
                for body in inner:
                    self.fused(body, params, "")
            else:
                self.equation(eqn)
        if line and count == len(self.kernels) + len(self.slow):
            reason = "it has no loop, large temporary or batch of matrices that suits a kernel"
            self.slow.append(SlowPath(f"`{name}`", line, reason, "XLA does such code well."))


def _backward(region: Region, kernel: KernelIR) -> str | None:
    """What a region keeps, if it holds a backward pass that JAX derived inside the fused code."""
    stacks = (str(region.graph.eqns[k].source_info.name_stack) for k in region.members)
    if not any("transpose(" in stack for stack in stacks):
        return None
    return f"saves what JAX saves, of which {_kept_bytes(kernel):,} bytes stay in each program"


def explain(f: Callable[..., object], /, *args: object, **kwargs: object) -> Explanation:
    """Say how the kernels and the fused code in a function will run, and what is slow in them.

    It runs nothing. The result prints as a report, and has the same facts as fields.

    ```python
    decay = jx.fuse(lambda x: jax.lax.fori_loop(0, 1000, lambda _, x: x - 1e-3 * jnp.sin(x), x))
    print(jx.explain(jax.grad(lambda x: decay(x).sum()), jnp.ones(4096)))
    ```

    Args:
        f: Any function that calls kernels or fused code, such as a gradient.
        args: Its arguments, or a `jax.ShapeDtypeStruct` for any array. Those that are not arrays
            are static, as are such `kwargs`.
    """
    if not callable(f):
        raise TypeError(
            f"explain: `f` must be a function, but it is {f!r}. Pass its arguments after it."
        )
    skeleton, arrays = partition((args, kwargs), shapes=True)

    def flat(*arrays: jax.Array) -> list[jax.Array]:
        args, kwargs = skeleton.fill(arrays)
        return partition(f(*args, **kwargs))[1]

    with jax.disable_jit(False):
        jaxpr = _compat.lowered(jax.make_jaxpr(flat)(*arrays))
    shardings = (
        getattr(x, "sharding", None) for x in arrays if not isinstance(x, _compat.core.Tracer)
    )
    explainer = _Explainer(any(x and x.num_devices > 1 for x in shardings))
    with _compat.internal_tracing():
        explainer.jaxpr(prune(jaxpr, [True] * len(jaxpr.out_avals), keep_inputs=True)[0])
    slow_paths = tuple(dict.fromkeys(explainer.slow))
    return Explanation(tuple(explainer.kernels), slow_paths, tuple(explainer.choices))
