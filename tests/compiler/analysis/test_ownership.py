"""Whatever the index analysis claims must hold when every lane of every program is listed."""

import collections
import itertools

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from jaxext._compiler.analysis import ownership
from jaxext._compiler.ir.builder import Builder
from jaxext._compiler.ir.nodes import Buffer, KernelIR
from jaxext._compiler.ir.types import I32

GRID, TRIPS, LANES = (2, 3), 2, (2, 3)
RANGES = (*GRID, TRIPS, *LANES)


@st.composite
def stores(draw):
    """A coordinate is a constant and a coefficient for each of `RANGES`. Most are near to a
    dense layout, where the analysis has something to prove."""
    rows, sizes = np.zeros((2, 6), int), [1, 1]
    for k in draw(st.permutations(range(5))):
        if (d := draw(st.sampled_from([0, 0, 0, 1, 1, 1, None]))) is not None:
            rows[d, 1 + k], sizes[d] = sizes[d], sizes[d] * RANGES[k]
    found = []
    for _ in range(draw(st.integers(1, 2))):
        changed = rows.copy()
        for _ in range(draw(st.integers(0, 2))):
            changed[draw(st.integers(0, 1)), draw(st.integers(0, 5))] += draw(st.integers(-3, 3))
        limit = st.tuples(st.sampled_from(["lane", "edge"]), st.integers(0, 4))
        found.append((changed, draw(st.none() | limit)))
    return [max(n + draw(st.integers(-1, 1)), 1) for n in sizes], found


def build(shape, specs):
    b, buffer = Builder(), Buffer("out", shape, I32)

    def step(i, _):
        terms = [*b.program_ids, i, b.iota(I32, LANES, 0), b.iota(I32, LANES, 1)]
        for rows, limit in specs:
            at = [b.const(row[0], I32, LANES) for row in rows]
            for (d, row), k in itertools.product(enumerate(rows), range(5)):
                at[d] = b.map("add", at[d], b.map("mul", terms[k], row[1 + k]))
            mask = limit and b.map(
                "lt",
                *((terms[4], limit[1]) if limit[0] == "lane" else (at[0], shape[0] - 1 + limit[1])),
            )
            b.store(b.explicit(buffer, LANES, at, mask), b.const(1, I32))
        return ()

    with b.program(GRID) as body:
        b.loop(TRIPS, (), step)
    return KernelIR("k", GRID, (), (buffer,), body), buffer


def touched(shape, rows, limit):
    for point in np.ndindex(*RANGES):
        cell = tuple(rows @ (1, *point))
        if limit and (
            point[4] >= limit[1] if limit[0] == "lane" else cell[0] >= shape[0] - 1 + limit[1]
        ):
            continue
        if all(0 <= c < n for c, n in zip(cell, shape, strict=False)):
            yield point, cell


@pytest.mark.slow
def test_claims_hold():
    claims = collections.Counter()

    @settings(max_examples=500)
    @given(stores())
    def check(case):
        shape, specs = case
        kernel, buffer = build(shape, specs)
        if len(uses := kernel.uses[buffer]) < len(specs):
            return
        lanes = [list(touched(shape, *spec)) for spec in specs]
        every = [pair for some in lanes for pair in some]
        cells = {cell for _, cell in every}
        for axis in ownership.owned_axes(kernel, buffer):
            claims["owned"] += 1
            assert len({(cell, point[axis]) for point, cell in every}) == len(cells)
        if ownership.is_overwritten(kernel, buffer):
            claims["overwritten"] += 1
            assert len(cells) == buffer.size
        for use, some in zip(uses, lanes, strict=False):
            if ownership.touches_once(kernel, use):
                claims["once"] += 1
                assert len({cell for _, cell in some}) == len(some)
            if ownership.lanes_differ(use.op.place):
                claims["lanes"] += 1
                assert len({(point[:3], cell) for point, cell in some}) == len(some)

    check()
    assert len(claims) == 4 and min(claims.values()) > 20
