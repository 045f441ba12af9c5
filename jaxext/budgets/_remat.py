"""Put JAX's own `checkpoint` where a person would: on each layer, and on each step of a loop.

A layer is a call of one of the user's functions, as the tracebacks of the operations show. That
needs no budget. Unlike a plan, it saves memory in derivatives of any order.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence
from types import CodeType

import jax
from jaxtyping import Array

from jaxext import _compat
from jaxext._compat import Eqn, Jaxpr
from jaxext._jaxprs.calls import is_users
from jaxext._jaxprs.flat import lookup
from jaxext._jaxprs.tracing import call, is_inexact, trace
from jaxext.budgets._graph import FunctionGraph, Node
from jaxext.budgets._spans import block_spans, weights_of

#: So many levels of the user's calls are looked at. With no calls, there are these many blocks.
_DEEPEST, _COUNTS = 8, (2, 4, 8, 16, 32, 64)
#: The places in the user's code that an operation came from, from the outermost.
_Path = tuple[tuple[CodeType, int], ...]


def _path(eqn: Eqn) -> _Path:
    traceback = eqn.source_info.traceback
    frames = zip(*traceback.raw_frames(), strict=True) if traceback else ()
    return tuple(x for x in frames if is_users(x[0].co_filename))[::-1]


def _calls_at(paths: Sequence[_Path], depth: int) -> list[range]:
    """The calls that are so deep. Of two from one place, the second starts as the first did."""
    spans: list[range] = []
    for k, path in enumerate(paths):
        if len(path) > depth:
            first = paths[spans[-1].start] if spans and spans[-1].stop == k else ()
            if first[:depth] == path[:depth] and (path != first or path == paths[k - 1]):
                spans[-1] = range(spans[-1].start, k + 1)
            else:
                spans.append(range(k, k + 1))
    return spans


def _is_done(node: Node) -> bool:
    """Whether an operation is part of a backward pass, or has a `checkpoint` already."""
    inside = (x for inner in _compat.inner_jaxprs(node.eqn) for x in _compat.equations(inner))
    return any(
        _compat.is_transposed(x) or x.primitive.name == "remat2" for x in (node.eqn, *inside)
    )


def _layers(graph: FunctionGraph) -> list[range]:
    """The blocks with the least memory. More have more between them, and less inside each."""
    nodes, weights = graph.nodes, weights_of(graph)
    paths, is_done = [_path(node.eqn) for node in nodes], list(map(_is_done, nodes))
    levels = zip(*paths, strict=False)
    shared = sum(1 for _ in itertools.takewhile(lambda x: len(set(x)) == 1, levels))

    def suits(span: range) -> bool:
        first = nodes[span.start].fused
        if not any(nodes[k].residuals or nodes[k].reads_itself for k in span):
            return False
        return not any(is_done[k] or nodes[k].is_loop or nodes[k].fused is not first for k in span)

    def memory(spans: Sequence[range]) -> float:
        inside = [weights[span.start : span.stop].sum() for span in spans]
        kept = graph.bytes_of(x for span in spans for x in graph.exports(span))
        return weights.sum() - sum(inside) + kept + max(inside, default=0)

    def best(options: Iterable[list[range]]) -> list[range]:
        return min(([*filter(suits, spans)] for spans in ([], *options)), key=memory)

    called = best(_calls_at(paths, max(shared, 1) + depth) for depth in range(_DEEPEST))
    if called or any(node.is_loop for node in nodes) or any(is_done):
        return called
    return best(block_spans(graph, most) for most in _COUNTS)


def _operation(node: Node, *args: Array) -> list[Array]:
    eqn, params = node.eqn, dict(node.eqn.params)
    if node.is_loop and eqn.primitive.name == "scan" and not _is_done(node):
        step = params["jaxpr"]
        params["jaxpr"] = trace(jax.checkpoint(functools.partial(call, step)), step.in_avals)
    return _compat.bind_again(eqn, args, params)


def in_blocks(jaxpr: Jaxpr, args: Sequence[Array]) -> list[Array]:
    graph = FunctionGraph(jaxpr, list(map(is_inexact, jaxpr.in_avals)))
    if graph.has_effects or not graph.nodes:  # JAX's `checkpoint` would repeat an effect.
        return call(jaxpr, *args)
    env = graph.constants | dict(zip(graph.inputs, args, strict=True))
    layers, k = {span.start: span for span in _layers(graph)}, 0
    while k < len(graph.nodes):
        node, span = graph.nodes[k], layers.get(k)
        if span:
            inputs, outputs = graph.imports(span), graph.exports(span)
            run = jax.checkpoint(functools.partial(call, graph.jaxpr(span, inputs, outputs, {})))
        else:
            inputs, outputs = node.eqn.invars, node.eqn.outvars
            run = functools.partial(_operation, node)
        env.update(zip(outputs, node.run(run, *lookup(env, inputs)), strict=True))
        k = span.stop if span else k + 1
    return graph.results(env)
