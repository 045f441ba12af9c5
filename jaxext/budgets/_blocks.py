"""The ways to reverse a block of operations, and what each would cost."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxext._compat import Eqn, Jaxpr, core, weakref_lru_cache
from jaxext._jaxprs.barriers import fence
from jaxext._jaxprs.costs import as_compiled, device_bytes
from jaxext._jaxprs.fit import Passes
from jaxext._jaxprs.flat import variables
from jaxext._jaxprs.masks import Mask, compact, either, pick, present, spread
from jaxext._jaxprs.routine import Cotangents
from jaxext._jaxprs.saving import EVERYTHING, NOTHING, saving
from jaxext._jaxprs.tracing import Aval, behind_jit, call, types
from jaxext.budgets._graph import FunctionGraph, Node
from jaxext.loops.interface import Loop, SplitStep, as_policy

#: A value may be worth keeping if each of its bytes takes this many operations to make.
_COSTLY = 2
_MOST_LEVELS = 8


@dataclasses.dataclass(frozen=True, eq=False)
class Option:
    """One way to reverse a block.

    Attributes:
        kept: The bytes that last from its forward to its backward pass, beside its results.
        peak: The most bytes that it has at once, those included.
        work: The operations that it repeats.
        keeps: What it keeps, in words.
        saved: The operations whose results it keeps, if it recomputes others.
        rerun: Those others.
    """

    kept: int
    peak: int
    work: float
    build: Callable[[], Passes]
    keeps: str
    saved: Sequence[Node] = ()
    rerun: Sequence[Node] = ()

    @functools.cached_property
    def passes(self) -> Passes:
        return self.build()


@dataclasses.dataclass(frozen=True, eq=False)
class ChainBlock:
    """The passes of its options take the `inputs`, and give the `outputs`."""

    span: range
    inputs: Sequence[core.Atom]
    outputs: Sequence[core.Var]
    work: float
    options: Sequence[Option]


def cheap_to_copy(values: Sequence[Array], is_temporary: Mask, after: Sequence[Array]) -> Mask:
    """A large argument, such as a weight, is not worth a copy."""
    most = max((device_bytes([x]) for x in types(after)), default=0)
    return either(is_temporary, [device_bytes([x]) <= most for x in types(values)])


def _convolves(eqn: Eqn) -> bool:
    return eqn.primitive is lax.conv_general_dilated_p


@weakref_lru_cache
def _convolved(jaxpr: Jaxpr) -> list[bool]:
    """The inputs that a convolution reads. XLA may copy them to another layout long before."""
    flat = as_compiled(jaxpr)
    read = {x for eqn in filter(_convolves, flat.eqns) for x in variables(eqn.invars)}
    return [x in read for x in flat.inputs]


class Straight:
    """The passes of straight-line code, which keeps what `saves` allows."""

    def __init__(self, jaxpr: Jaxpr, wrt: Mask, saves: Callable, is_temporary: Mask = ()) -> None:
        once = Loop(jaxpr, 0, 0, (0,) * len(wrt), 1, False, 1, as_policy(True), "block")
        self.step, self.recomputes = SplitStep(once, wrt, saves), saves is not EVERYTHING
        self.is_temporary, self._shared = is_temporary, functools.cache(behind_jit)

    def advance(self, args: Sequence[Array]) -> list[Array]:
        return call(self._shared(self.step.advance), *args)

    def forward(self, args: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        results = call(self._shared(self.step.forward), *args)
        return results[: self.step.num_outputs], results[self.step.num_outputs :]

    def backward(
        self, args: Sequence[Array], saved: list[Array], cotangents: Cotangents
    ) -> Cotangents:
        step = self.step
        pullback, read = step.pullback(present(cotangents)), pick(args, step.reads)
        needed, seeds = [*read, *saved], compact(pick(cotangents, pullback.takes))
        if self.recomputes:
            is_temporary = pick(self.is_temporary, step.reads) + [True] * len(saved)
            needed = fence(needed, seeds, cheap_to_copy(needed, is_temporary, seeds))
        elif self.is_temporary:
            waits = _convolved(pullback.jaxpr)[len(step.invariants) :][: len(needed)]
            needed = spread(fence(pick(needed, waits), seeds, [False] * sum(waits)), waits, needed)
        found = call(self._shared(pullback.jaxpr), *step.compute_invariants([]), *needed, *seeds)
        return spread(found, pullback.gives)


def _rerun(graph: FunctionGraph, span: range, kept: Collection[core.Var]) -> list[Node]:
    """The operations that must run again for the derivative, if only `kept` is at hand."""
    wanted, found = set(), []
    for node in (graph.nodes[k] for k in reversed(span)):
        # A derivative reads its own operation's result before that gets a name.
        if node.reads_itself or any(x in wanted and x not in kept for x in node.eqn.outvars):
            found.append(node)
            wanted.update(node.operands)
        wanted.update(node.residuals)
    return found[::-1]


def unneeded_work(graph: FunctionGraph, spans: Sequence[range]) -> list[float]:
    """For each of some neighbouring spans, the work that no derivative in any of them needs."""
    needed = set(map(id, _rerun(graph, range(spans[0].start, spans[-1].stop), ())))
    nodes = (graph.nodes[span.start : span.stop] for span in spans)
    return [sum(x.work for x in own if id(x) not in needed and not x.is_loop) for own in nodes]


def _can_save(node: Node) -> bool:
    """Whether a name on its results spares a rerun. JAX fails to save a complex value by name."""
    avals: list[Aval] = [x.aval for x in node.eqn.outvars]
    is_complex = any(jnp.issubdtype(aval.dtype, jnp.complexfloating) for aval in avals)
    return not (node.reads_itself or is_complex)


class Levels:
    """Ever larger sets of a block's values, with those first that save the most work for a byte."""

    def __init__(self, graph: FunctionGraph, span: range, most: int = _MOST_LEVELS) -> None:
        def size(node: Node) -> int:
            return graph.bytes_of(node.eqn.outvars)

        rerun = _rerun(graph, span, ())
        costly = [x for x in rerun if x.work >= _COSTLY * size(x) > 0 and _can_save(x)]
        costly.sort(key=lambda node: -node.work / size(node))
        self.groups: list[list[Node]] = []
        total, room = sum(map(size, costly)), 0.0
        for node in costly:
            if room <= 0:
                self.groups.append([])
                room = total / most
            self.groups[-1].append(node)
            room -= size(node)
        names = [f"jaxext.level.{k}" for k in range(len(self.groups))]
        pairs = zip(names, self.groups, strict=True)
        self.names = {x: name for name, group in pairs for node in group for x in node.eqn.outvars}
        self.policies = [saving(names[:k]) for k in range(len(names) + 1)]

    def __iter__(self) -> Iterator[tuple[list[Node], Callable]]:
        for k, policy in enumerate(self.policies):
            yield [node for group in self.groups[:k] for node in group], policy


def _passing(graph: FunctionGraph, node: Node) -> int:
    """The bytes that the derivative of an operation works in."""
    results = graph.bytes_of(node.eqn.outvars)
    # Fused code writes one cotangent over another, and a convolution copies one of its factors.
    both = results if node.needs.is_fusing else results + graph.bytes_of(node.operands)
    return max(node.needs.scratch, both * 3 // 2 if _convolves(node.eqn) else both)


def straight_block(graph: FunctionGraph, span: range, built: dict[Hashable, Passes]) -> ChainBlock:
    """Equal blocks, such as those of a model's layers, share the passes that are `built`."""
    nodes = graph.nodes[span.start : span.stop]
    inputs, outputs = graph.imports(span), graph.exports(span)

    def own(values: Iterable[core.Var]) -> int:
        return graph.bytes_of({x for x in values if graph.made.get(x, -1) in span} - set(outputs))

    residuals = own(graph.held(span)) + sum(node.needs.held.inner_bytes for node in nodes)
    levels, wrt = Levels(graph, span), [x in graph.moving for x in inputs]
    is_temporary = [x in graph.made for x in inputs]

    def build(saves: Callable) -> Passes:
        names = {} if saves in (NOTHING, EVERYTHING) else levels.names
        level = levels.policies.index(saves) if names else saves
        if (key := (graph.form(span), level, *is_temporary)) not in built:
            built[key] = Straight(
                graph.jaxpr(span, inputs, outputs, names), wrt, saves, is_temporary
            )
        return built[key]

    peak = residuals + max(_passing(graph, node) for node in nodes)
    options = [Option(residuals, peak, 0, functools.partial(build, EVERYTHING), "everything")]
    for saved, policy in levels:
        values = {x for node in saved for x in node.eqn.outvars}
        if (kept := own(values)) < residuals:
            rerun = _rerun(graph, span, values)
            work, passes = sum(node.work for node in rerun) + 1, functools.partial(build, policy)
            keeps = "some results" if saved else "its inputs"
            options.append(Option(kept, peak + kept // 2, work, passes, keeps, saved, rerun))
    return ChainBlock(span, inputs, outputs, sum(node.work for node in nodes), options)
