"""`explain`: how the kernels and the fused code in a function will run."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import jax

from jaxext import _compat
from jaxext._compat import Eqn, Jaxpr, Lowered
from jaxext._compiler import backends
from jaxext._compiler.analysis.shards import splits
from jaxext._compiler.analysis.work import GUESSED_TRIPS
from jaxext._compiler.backends.choice import fusing
from jaxext._compiler.costs import choices, rates
from jaxext._compiler.costs.choices import Choice
from jaxext._compiler.costs.xla import xla_load
from jaxext._compiler.ir.nodes import KernelIR
from jaxext._compiler.ir.printer import first_line
from jaxext._compiler.ir.source import (
    NO_ADVICE,
    UNKNOWN_LINE,
    SlowPath,
    Unsupported,
    duration,
    is_own_line,
    source_line,
)
from jaxext._compiler.machine import host, shared_among
from jaxext._jaxprs.calls import LOOP_BODIES, function_name, is_library_call
from jaxext._jaxprs.tracing import body_of, prune, trace
from jaxext.fusion import _lowering
from jaxext.fusion._blockers import blockers
from jaxext.fusion._decorator import partition
from jaxext.fusion._faults import current_line
from jaxext.fusion._graph import fused_p, has_fused
from jaxext.fusion._joining import joined
from jaxext.fusion._lines import OwnLines
from jaxext.fusion._pauses import paused
from jaxext.fusion._pieces import Pieces
from jaxext.fusion._planner import plan
from jaxext.fusion._residuals import backward, recomputation, unsaved_marks
from jaxext.fusion._shards import Shards, sharded_lengths
from jaxext.fusion._tables import html_table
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
        speedup: For a region, the estimate of how many times as fast it is as on XLA.
        seconds: The same for the time that it saves in each call of the function.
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
    speedup: float | None = None
    seconds: float = 0.0

    def _facts(self) -> dict[str, str]:
        threads = "" if self.threads is None else f" on {_count(self.threads, 'thread')}"
        kinds = list(self.writes.values())
        writes = (f"{_count(kinds.count(how), 'output')}, {how}" for how in dict.fromkeys(kinds))
        gain = self.speedup if self.backend == "cpu" else None  # No other has estimates.
        return {
            "gain": f"about {gain:.1f}× as fast as XLA" if gain else "",
            "runs": f"{_count(self.programs, 'program')}{threads}, on `{self.backend}`",
            "vectors": self.vectorised,
            "writes": "" if self.speedup else "; ".join(writes),  # A region's are not the user's.
            "scratch": "" if self.scratch_bytes is None else f"{self.scratch_bytes:,} bytes",
            "gradient": self.gradient or "",
        }

    def __str__(self) -> str:
        lines = (f"  {label:<9}{text}" for label, text in self._facts().items() if text)
        return "\n".join([f"{self.name} at {self.source}", *lines])


@dataclasses.dataclass(frozen=True)
class Explanation:
    """What `explain` found.

    Attributes:
        slow_paths: The costliest first, and last those that need no change.
        choices: Each has a `subject` and its `line`, what was `taken` and `rejected`, the estimates
            `seconds` and `rejected_seconds`, and a `reason`.
        speedup: The estimate of how many times as fast fused code makes the whole function.
    """

    kernels: tuple[KernelReport, ...]
    slow_paths: tuple[SlowPath, ...]
    choices: tuple[Choice, ...] = ()  # A pickle of 0.2.0 has none.
    speedup: float | None = None

    def _headline(self) -> list[str]:
        if not self.kernels:
            return ["No kernel runs: XLA does all the work."]
        return (
            [f"It should be about {self.speedup:.1f}× as fast as on XLA."] if self.speedup else []
        )

    def _sections(self) -> dict[str, list[SlowPath]]:
        slow = [x for x in self.slow_paths if x.advice != NO_ADVICE]
        left = [x for x in self.slow_paths if x.advice == NO_ADVICE]
        sections = {"Slow paths and fallbacks": slow, "Left to XLA, at no loss": left}
        return {title: rows for title, rows in sections.items() if rows}

    def __str__(self) -> str:
        parts = [*self._headline(), *map(str, self.kernels)]
        for title, rows in self._sections().items():
            lines = (f"  {x}".removesuffix(f" {NO_ADVICE}") for x in rows)
            parts.append("\n".join([title, *lines]))
        return "\n\n".join(parts)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        parts = [f"<p>{line}</p>" for line in self._headline()]
        if self.kernels:
            header = ["kernel", "line", *self.kernels[0]._facts()]
            parts.append(
                html_table(header, ([x.name, x.source, *x._facts().values()] for x in self.kernels))
            )
        for title, rows in self._sections().items():
            gains = (f"{x.speedup:.1f}×, {duration(x.seconds)}" if x.seconds else "" for x in rows)
            cells = ([*x[:4], gain] for x, gain in zip(rows, gains, strict=True))
            parts.append(html_table([title, "line", "reason", "advice", "to gain"], cells))
        return "".join(parts)


def _count(n: int, noun: str) -> str:
    return f"{n:,} {noun}" if n == 1 else f"{n:,} {noun}s"


def _why_not_native() -> str | None:
    obstacle = backends.cpu_obstacle()
    return obstacle and f"the `cpu` back end cannot run, because {obstacle}"


def _in_order(slow_paths: Iterable[SlowPath]) -> tuple[SlowPath, ...]:
    """Loops within loops may name one cause twice, and then the larger estimate stands."""
    found: dict[tuple[object, ...], SlowPath] = {}
    for x in sorted(slow_paths, key=lambda x: (x.advice == NO_ADVICE, -x.seconds)):
        found.setdefault(x[:4], x)
    return tuple(found.values())


def _for_region(slow_paths: Iterable[SlowPath]) -> Iterable[SlowPath]:
    """The user has written neither a region's programs nor its buffers."""
    for x in slow_paths:
        if x.operation.startswith("an access of"):
            reason = "it reads or writes cells that lie far apart"
            yield SlowPath("an array", x.line, reason, "Try another order of its axes.")
        elif not re.match("the body|an atomic", x.operation):
            yield x


class _Site(NamedTuple):
    """Where some code runs.

    Attributes:
        times: How often, in one call of the function.
        partitions: The devices among which XLA splits it.
        sharded: As `Shards.of` takes it.
    """

    times: float
    partitions: int
    sharded: frozenset[int] | None

    def inside(self, eqn: Eqn) -> "_Site":
        if eqn.primitive.name in LOOP_BODIES:
            return self._replace(times=self.times * eqn.params.get("length", GUESSED_TRIPS))
        if eqn.primitive.name == "shard_map":
            return _Site(self.times, self.partitions // _compat.manual_devices(eqn) or 1, None)
        return self


class _Explainer:
    """`on_xla` and `saved` are the seconds that the regions would take on XLA, and take less."""

    def __init__(self, whole: Jaxpr) -> None:
        self.lines = OwnLines(whole, current_line())
        self.kernels: list[KernelReport] = []
        self.slow: list[SlowPath] = []
        self.choices: list[Choice] = []
        self.on_cpu, self.pieces = jax.default_backend() == "cpu", Pieces(leaves_libraries=False)
        self.on_xla = self.saved = 0.0
        self._seen: set[Jaxpr] = set()

    def jaxpr(self, jaxpr: Jaxpr, site: _Site, line: str | None = None) -> None:
        if jaxpr not in self._seen:
            self._seen.add(jaxpr)
            for eqn in body_of(jaxpr).eqns:
                self.equation(eqn, site, line)

    def equation(self, eqn: Eqn, site: _Site, line: str | None = None) -> None:
        """The trace of a kernel's call is shared, so its `line` is that of the call around it."""
        if eqn.primitive not in (kernel_call_p, kernel_tangent_p, fused_p):
            for inner in _compat.inner_jaxprs(eqn):
                here = line or (self.lines.of(eqn) if is_library_call(eqn) else None)
                with shared_among(backends.local_devices(_compat.manual_devices(eqn))):
                    self.jaxpr(inner, site.inside(eqn), here)
            return
        here = line or self.lines.of(eqn)
        if eqn.primitive is kernel_call_p:
            self.own_kernel(eqn.params["kernel"], site, here)
        elif eqn.primitive is kernel_tangent_p:
            avals = [x.aval for x in eqn.invars]
            self.jaxpr(trace(functools.partial(tangent, **eqn.params), avals), site, here)
        else:
            self.fused(eqn.params["jaxpr"], eqn.params, site, here)

    def own_kernel(self, kernel: KernelIR, site: _Site, line: str) -> None:
        if not kernel.programs:
            return
        line = first_line(kernel) if line == UNKNOWN_LINE else line
        # Some sharding may be followed. Compiling warns if the actual one is not.
        if site.partitions > 1 and not (can_split(kernel) and splits(kernel)):
            reason = "it cannot split itself among its arguments' devices, so each runs all of it"
            self.slow.append(
                SlowPath(f"`{kernel.name}`", line, reason, "Call it in `jax.shard_map`.")
            )
        report, slow = self.kernel(kernel, line)
        gradient = recomputation(kernel) if kernel.is_backward else None
        self.kernels.append(dataclasses.replace(report, gradient=gradient))
        self.slow += [*slow, *unsaved_marks(kernel)]

    def kernel(self, kernel: KernelIR, line: str) -> tuple[KernelReport, Sequence[SlowPath]]:
        subject, name = f"`{kernel.name}`", kernel.backend or ("cpu" if self.on_cpu else "xla")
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
        self.choices += [choice._replace(line=line) for choice in facts.choices]
        return KernelReport(
            kernel.name, line, name, kernel.programs, *facts[:4], None
        ), facts.slow_paths

    def note(self, slow: SlowPath, eqn: Eqn | None, times: float = 1) -> None:
        line = self.lines.of(eqn) if eqn and not is_own_line(slow.line) else slow.line
        self.slow.append(slow._replace(line=line, seconds=times * slow.seconds))

    def fused(self, jaxpr: Jaxpr, params: _compat.Params, site: _Site, line: str) -> None:
        backend, name = params["backend"], params["name"]
        reasons = {
            "its back end is `xla`": backend == "xla",
            "it is not on a CPU": not self.on_cpu and backend != "triton",
            _why_not_native(): not _lowering.has_kernels(backend, self.on_cpu),
        }
        if reason := next(filter(reasons.get, reasons), None):
            advice = "It is as fast as under `jit`."
            self.slow.append(SlowPath(f"`{name}`", line, f"{reason}, so XLA runs it", advice))
            return self.jaxpr(jaxpr, site)
        backend, original, jaxpr = backend or "cpu", jaxpr, _lowering.rewritten(jaxpr)
        shards = Shards.of(jaxpr, site.partitions, site.sharded if backend == "cpu" else None)
        found = plan(jaxpr, machine := _lowering.machine_for(backend), shards)
        count = len(self.kernels) + len(self.slow)
        for eqn, slow in found.refusals:
            self.note(slow, eqn, site.times)
        for loop in found.blocked:
            for eqn, slow in () if paused(loop) else blockers(loop, self.pieces, machine):
                self.note(slow, eqn, site.times)
        # With no regions it is lowered as it is, and any fused code in it gets its own plan.
        is_apart = has_fused(original) and not _lowering.has_regions(jaxpr, machine, shards)
        if is_apart or not found.graph.eqns:  # One that was too long to plan may call kernels too.
            self.jaxpr(original, site)
        self.choices += [x._replace(line=self.lines.of(eqn)) for eqn, x in found.choices]
        estimates = {id(eqn): x for eqn, x in found.choices if x.taken == choices.KERNEL}
        for region in found.regions:
            compiled = _lowering.compile_region(region, name, backend, shards)
            if isinstance(compiled, SlowPath):
                self.note(compiled, region.anchor)
                continue
            main, choice = (
                compiled.kernels[0],
                estimates[id(region.anchor)],
            )  # The rest finish sums.
            report, slow_paths = self.kernel(main, self.lines.of(region.anchor))
            saved = site.times * (choice.rejected_seconds - choice.seconds)
            self.on_xla += site.times * choice.rejected_seconds
            self.saved += saved
            gradient, speedup = (
                params["gradient"] or backward(region, main),
                choice.rejected_seconds / choice.seconds,
            )
            self.kernels.append(
                dataclasses.replace(report, gradient=gradient, speedup=speedup, seconds=saved)
            )
            for slow in _for_region(slow_paths):
                self.note(slow, region.anchor)
        for eqn in () if is_apart else found.left:
            if not (inner := [] if eqn in found.whole else _lowering.bodies(eqn)):
                self.equation(eqn, site)
            for body in inner:
                with shared_among(backends.local_devices(_compat.manual_devices(eqn))):
                    self.fused(body, params, site if paused(eqn) else site.inside(eqn), "")
        if line and count == len(self.kernels) + len(self.slow):
            reason = "no loop or chain of operations in it would be faster as a kernel"
            self.slow.append(SlowPath(f"`{name}`", line, reason, NO_ADVICE))


def _explain(jaxpr: Jaxpr, site: _Site) -> Explanation:
    explainer, speedup = _Explainer(jaxpr), None
    with _compat.internal_tracing():
        explainer.jaxpr(jaxpr, site)
        if explainer.on_xla:
            whole = rates.seconds(xla_load(body_of(jaxpr).eqns, (), (), host()))
            whole = max(whole, explainer.on_xla)
            speedup = whole / (whole - explainer.saved)
    slow_paths = _in_order(explainer.slow)
    return Explanation(tuple(explainer.kernels), slow_paths, tuple(explainer.choices), speedup)


def explain_lowered(jaxpr: Jaxpr, lowered: Lowered, faults: Sequence[SlowPath]) -> Explanation:
    """For a program under `fuse_all`."""
    if faults:
        return Explanation((), tuple(faults))
    module = lowered.module
    sharded = frozenset(_compat.sharded_lengths(module))
    return _explain(jaxpr, _Site(1, _compat.module_partitions(module), sharded))


def combined(parts: Sequence[Explanation]) -> Explanation:
    """The report of several programs. How often each was called is not known."""
    kernels = {str(x): x for part in parts for x in part.kernels}.values()
    return Explanation(
        tuple(sorted(kernels, key=lambda x: -x.seconds)),
        _in_order(x for part in parts for x in part.slow_paths),
        tuple(x for part in parts for x in part.choices),
    )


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
    jaxpr = prune(jaxpr, [True] * len(jaxpr.out_avals), keep_inputs=True)[0]
    jaxpr = joined(jaxpr) if jax.default_backend() == "cpu" else jaxpr
    if fusing.value == "all" and jax.default_backend() == "cpu":
        jaxpr = _lowering.as_fused(jaxpr, function_name(f), backends.resolve(None))
    placed = [
        x for x in arrays if not isinstance(x, _compat.core.Tracer) and getattr(x, "sharding", None)
    ]
    partitions = max((x.sharding.num_devices for x in placed), default=1)
    sharded = frozenset(n for x in placed for n in sharded_lengths(x.shape, x.sharding))
    return _explain(jaxpr, _Site(1, partitions, sharded))
