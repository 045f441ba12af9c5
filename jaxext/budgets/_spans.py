"""Split a list of operations into blocks, where the fewest bytes cross."""

import heapq
import itertools

import numpy as np

from jaxext.budgets._graph import FunctionGraph

#: The search takes time with the cube of the number of blocks.
_MOST_BLOCKS = 100


def weights_of(graph: FunctionGraph) -> np.ndarray:
    """For each operation, the bytes of what it makes that reverse mode would keep."""
    weights = np.array([node.needs.held.inner_bytes for node in graph.nodes], float)
    for x in graph.held(range(len(graph.nodes))) & graph.made.keys():
        weights[graph.made[x]] += graph.sizes[x]
    return weights


def block_spans(graph: FunctionGraph, most: int = _MOST_BLOCKS) -> list[range]:
    """A loop is a block of its own. Then the block that keeps most is split, again and again."""
    nodes, before = graph.nodes, np.concatenate([[0], np.cumsum(weights_of(graph))])
    lives = [(k, graph.last[x], graph.sizes[x]) for x, k in graph.made.items() if x in graph.last]
    made, last, sizes = np.array(lives, np.int64).reshape(-1, 3).T

    def best_place(span: range) -> int | None:
        # A value that outlives the block is kept wherever that is split, and so does not count.
        inside = (made >= span.start) & (last < span.stop)
        changes = np.zeros(len(nodes) + 1)
        np.add.at(changes, made[inside] + 1, sizes[inside])
        np.add.at(changes, last[inside] + 1, -sizes[inside])
        places = np.arange(span.start + 1, span.stop)
        crossing, total = np.cumsum(changes)[places], before[span.stop] - before[span.start]
        left = before[places] - before[span.start]
        smaller = np.minimum(left, total - left)
        pays = (smaller >= crossing) & (16 * smaller > total)
        scores = np.where(pays, (crossing + 1) * (2 - smaller / max(total, 1)), np.inf)
        return int(places[scores.argmin()]) if pays.any() else None

    edges = {0, len(nodes)}
    for k, (a, b) in enumerate(itertools.pairwise(nodes), 1):
        if a.is_loop or b.is_loop or a.fused is not b.fused:
            edges.add(k)

    def entry(start: int, stop: int) -> tuple[float, int, int]:
        return before[start] - before[stop], start, stop

    heap = sorted(itertools.starmap(entry, itertools.pairwise(sorted(edges))))
    while heap and len(edges) <= most:
        weight, start, stop = heapq.heappop(heap)
        if -weight * 4 * _MOST_BLOCKS > before[-1] and (place := best_place(range(start, stop))):
            edges.add(place)
            heapq.heappush(heap, entry(start, place))
            heapq.heappush(heap, entry(place, stop))
    return list(itertools.starmap(range, itertools.pairwise(sorted(edges))))
