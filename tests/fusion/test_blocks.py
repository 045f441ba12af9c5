"""A blocked kernel in a fused loop is cut along its rows, if those never mix."""

import jax.numpy as jnp
import pytest
from jax import lax

import jaxext as jx
from jaxext._compiler.cutting.blocks import joined_blocks
from jaxext.fusion import _kernels
from tests.fusion.helpers import check, normal

BLOCK = 16


def row():
    return jx.program_id(0) * BLOCK + jnp.arange(BLOCK)[:, None]


BY_ROWS = [
    lambda x: x - x.mean(1, keepdims=True),
    lambda x: jnp.sin(x + row()),
    lambda x: x @ jnp.tri(5) / 5,
    lambda x: x[:, ::-1] * (row() % 3),
]
MIXING = [
    lambda x: x - x[:1],
    lambda x: x + jnp.where(row() < 50, x, 0).sum(0) / BLOCK,
    lambda x: x + jnp.arange(BLOCK)[:, None],
    lambda x: x + jx.program_id(0),
    lambda x: x + jnp.sin(row() + jx.program_id(0)),
    lambda x: x + jnp.minimum(row() - jx.program_id(0) * BLOCK, 7),
]


@pytest.mark.parametrize("body", BY_ROWS + MIXING)
def test_blocks_are_joined_only_if_no_row_can_tell(body, monkeypatch):
    spec, joined = jx.BlockSpec((BLOCK, 5), lambda i: (i, 0)), []

    @jx.kernel(out_shape=lambda x: x, grid=4, in_specs=[spec], out_specs=spec)
    def blocked(x, out):
        out[...] = body(x[...])

    def watched(kernel):
        joined.append(joined_blocks(kernel))
        return joined[-1]

    monkeypatch.setattr(_kernels, "joined_blocks", watched)
    f = lambda x: lax.fori_loop(0, 3, lambda _, x: jnp.tanh(blocked(x)), x)
    check(f, normal(50, 5), programs=50 if body in BY_ROWS else None)
    assert joined and all((x is not None) == (body in BY_ROWS) for x in joined)
