"""The plan that repeats the least work for a chain of unequal blocks, by dynamic programming.

To reverse the blocks from `s` up to `t` in `m` bytes, either run block `s` with one of its options
and reverse the rest in what is left, or run up to some `i` keeping nothing, reverse the rest, and
then come back for the first part. A value that is used later is charged to the block that makes
it: until that block is reversed, either it or its cotangent is alive.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxext.budgets._blocks import ChainBlock, Option, unneeded_work
from jaxext.budgets._graph import FunctionGraph

#: Memory is counted in this many equal parts.
_BINS = 512
#: Straight-line code is compiled once for each time that it runs. This bounds that, on average.
_MOST_COPIES = 3
#: In so many blocks at the end of a rerun, work that no derivative needs is known to be skipped.
_TAIL = 4


class Run(NamedTuple):
    block: int
    option: Option


class Redo(NamedTuple):
    """Blocks that keep nothing at first, and follow `steps` when the backward pass gets to them."""

    blocks: range
    steps: tuple["Run | Redo", ...]


Steps = tuple[Run | Redo, ...]


class ChainPlan(NamedTuple):
    """`memory` is an estimate, and `work` is 1 with no reruns. Without `steps`, all is kept."""

    steps: Steps
    memory: int
    work: float


def walk(steps: Steps, depth: int = 0) -> Iterator[tuple[Run, int]]:
    """Each block, and how many more times it runs for the sake of others."""
    for step in steps:
        yield from walk(step.steps, depth + 1) if isinstance(step, Redo) else [(step, depth)]


class Chain:
    def __init__(self, graph: FunctionGraph, blocks: Sequence[ChainBlock]) -> None:
        self.graph, self.blocks, n = graph, blocks, len(blocks)
        starts = [block.span.start for block in blocks] + [len(graph.nodes)]
        flows = np.zeros((n + 1, n + 1), np.int64)
        for k, block in enumerate(blocks):
            for x in graph.exports(block.span):
                flows[k, np.searchsorted(starts, graph.last[x], "right") - 1] += graph.sizes[x]
        later = np.triu(np.cumsum(flows[:, ::-1], 1)[:, ::-1], 1)
        #: The bytes that the blocks from `s` up to `i` make for those from `i` on.
        self.crossing = np.cumsum(later[::-1], 0)[::-1]
        self.work = sum(block.work for block in blocks) or 1
        self._again = self._rerun_work()
        self._tables = functools.lru_cache(2)(self._solve)
        cheapest = (min(block.options, key=lambda x: x.work) for block in blocks)
        self.plain = self._plan(tuple(map(Run, range(n), cheapest)))._replace(steps=(), work=1.0)

    @functools.cached_property
    def _needed(self) -> list[np.ndarray]:
        """For each `t`, the work of each block before it in a rerun that ends there."""
        nodes, first = self.graph.nodes, 0
        works = np.array([block.work for block in self.blocks], float)
        found = [works[:t].copy() for t in range(len(works) + 1)]
        for t, last in enumerate(self.blocks, 1):
            first = t if nodes[last.span.start].is_loop else max(first, t - _TAIL)
            if first < t:
                found[t][first:] -= unneeded_work(
                    self.graph, [x.span for x in self.blocks[first:t]]
                )
        return found

    def _rerun_work(self) -> np.ndarray:
        """The part of all the work that it takes to run the blocks from `s` up to `t` again."""
        found = np.zeros((len(self._needed),) * 2)
        for t, own in enumerate(self._needed):
            found[:t, t] = np.cumsum(own[::-1] / self.work + 1e-6)[::-1]
        return found

    def reruns(self, steps: Steps, ends: tuple[int, ...] = ()) -> Iterator[float]:
        """For each block in order, the work that it repeats for the sake of others."""
        for step in steps:
            if isinstance(step, Redo):
                yield from self.reruns(step.steps, (*ends, step.blocks.stop))
            else:
                yield sum(float(self._needed[t][step.block]) for t in ends)

    def _peak(self, steps: Steps) -> int:
        held = peak = 0
        for step in steps:
            if isinstance(step, Redo):
                peak = max(peak, held + self._peak(step.steps))
                held += self.crossing[step.blocks.start, step.blocks.stop]
            else:
                held += self.crossing[step.block, step.block + 1]
                peak, held = max(peak, held + step.option.peak), held + step.option.kept
        return int(peak)

    def _repeated(self, step: Run | Redo) -> float:
        if isinstance(step, Run):
            return step.option.work / self.work
        again = float(self._again[step.blocks.start, step.blocks.stop])
        return again + sum(map(self._repeated, step.steps))

    def _plan(self, steps: Steps) -> ChainPlan:
        return ChainPlan(steps, self._peak(steps), 1 + sum(map(self._repeated, steps)))

    def _options(self, s: int, unit: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each option of a block: the bins that it keeps and that it needs, and its work."""
        rows = np.array([(x.kept, x.peak, x.work / self.work) for x in self.blocks[s].options])
        kept, peak = np.rint((rows[:, :2].T + self.crossing[s, s + 1]) / unit)
        return np.minimum(kept, _BINS + 1).astype(int), peak, rows[:, 2]

    def _solve(self, unit: float) -> np.ndarray:
        """The least work for each `s`, `t` and number of bins, behind room for shifts."""
        n, width = len(self.blocks), _BINS + 1
        table = np.full((n + 1, n + 1, 2 * width), np.inf, np.float32)
        shifted = sliding_window_view(table, width, axis=2)
        table[range(n + 1), range(n + 1), width:] = 0
        for s in reversed(range(n)):
            kept, peak, work = self._options(s, unit)
            own = np.where(np.arange(width) >= peak[:, None], work[:, None], np.inf)
            held = np.minimum(np.rint(self.crossing[s] / unit), width).astype(int)
            again = self._again[s].astype(np.float32)[:, None]
            for t in range(s + 1, n + 1):
                best = (own + shifted[s + 1, t, width - kept]).min(0)
                if t > s + 1:
                    rest = shifted[np.arange(s + 1, t), t, width - held[s + 1 : t]]
                    rest += table[s, s + 1 : t, width:] + again[s + 1 : t]
                    best = np.minimum(best, rest.min(0))
                table[s, t, width:] = best
        return table

    def _steps(self, unit: float, s: int, t: int, bins: int) -> Steps:
        table, steps = self._tables(unit), []

        def at(s: int | np.ndarray, t: int | np.ndarray, bins: int | np.ndarray) -> np.ndarray:
            return table[s, t, np.maximum(_BINS + 1 + bins, 0)]

        while s < t:
            kept, peak, work = self._options(s, unit)
            runs = np.where(peak <= bins, work + at(s + 1, t, bins - kept), np.inf)
            ends = np.arange(s + 1, t)
            held = np.rint(self.crossing[s, ends] / unit).astype(int)
            redos = at(ends, t, bins - held) + at(s, ends, bins)
            redos = redos + self._again[s, ends]
            if (k := int(np.argmin([*runs, *redos]))) < len(runs):
                steps.append(Run(s, self.blocks[s].options[k]))
                s, bins = s + 1, bins - kept[k]
            else:
                end = int(ends[k - len(runs)])
                steps.append(Redo(range(s, end), self._steps(unit, s, end, bins)))
                s, bins = end, bins - held[k - len(runs)]
        return tuple(steps)

    def _copies(self, plan: ChainPlan) -> float:
        spans = ((self.blocks[run.block].span, depth) for run, depth in walk(plan.steps))
        return sum(len(span) * depth for span, depth in spans) / len(self.graph.nodes)

    def within(self, memory: float, most_copies: float = _MOST_COPIES) -> ChainPlan | None:
        """The plan with the least work whose estimate is about `memory` at most."""
        if memory >= self.plain.memory:
            return self.plain
        unit = 2 ** math.ceil(math.log2(max(memory, 1))) / _BINS
        n, bins = len(self.blocks), int(memory / unit)
        if math.isinf(self._tables(unit)[0, n, _BINS + 1 + bins]):
            return None
        plan = self._plan(self._steps(unit, 0, n, bins))
        return plan if self._copies(plan) <= most_copies else None

    def _least(self, most_copies: float) -> ChainPlan:
        best, low = self.plain, max(min(x.peak for x in b.options) for b in self.blocks) * 0.99
        high = min(2 * low + 1, best.memory)
        while not (found := self.within(high, most_copies)):
            low, high = high, 2 * high
        best = found
        while high > 1.02 * low + 1:
            middle = (low + high) / 2
            found = self.within(middle, most_copies)
            best, low, high = (found, low, middle) if found else (best, middle, high)
        return best

    def _tightened(self, step: Run | Redo) -> Run | Redo:
        if isinstance(step, Redo):
            return step._replace(steps=tuple(map(self._tightened, step.steps)))
        block, now = self.blocks[step.block], step.option
        most = max(now.work, _MOST_COPIES * block.work)
        allowed = (x for x in block.options if x.kept <= now.kept and x.work <= most)
        return step._replace(option=min(allowed, key=lambda x: (x.peak, x.work)))

    @functools.cached_property
    def smallest(self) -> list[ChainPlan]:
        """The least memory with each block run twice at most, and then with more runs.

        In the last, no block uses the room below the estimated peak, which XLA's may not leave.
        """
        plans = list(map(self._least, (1, _MOST_COPIES)))
        if plans[-1].steps:
            plans.append(self._plan(tuple(map(self._tightened, plans[-1].steps))))
        return list(dict.fromkeys(plans))
