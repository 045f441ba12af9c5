"""Random loops over a batch, with and without `fuse`: the same values, errors and effects.

`python -m tests.fusion.harsh_programs 2000` runs that many.
"""

import re
from functools import partial
from unittest import mock

import equinox as eqx  # noqa: F401 (The programs use it.)
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxext as jx
from tests.fusion.harsh_programs.writer import numbered

MESSAGES = ["<<little fuel>>", "<<much fuel>>"]


def masked_loop(going, step, state):
    """A while loop of up to 12 steps that JAX can reverse. A step not taken starts from ones."""

    def turn(state, _):
        goes = going(state)
        choose = lambda new, old: jnp.where(goes, new, old)
        new = step((choose(state[0], 1.0), *state[1:]))
        return jax.tree.map(choose, new, state), None

    return lax.scan(turn, state, length=12)[0]


def draw(rng, batch):
    half = rng.integers(0, rng.choice([4, 2000]), (batch // 2, 2))
    x = np.concatenate([half, -half[::-1]])
    x[rng.integers(batch)] += 1
    fuel = np.full(batch, rng.choice([50, 150]), np.int32)
    low = rng.integers(batch, size=rng.integers(4))
    fuel[low] = rng.integers(2, 9, len(low))
    return x.astype(np.float32), np.float32(rng.choice([0.3, 3])), fuel


def outcome(f, args, said):
    """The results, or the message of the error, and the effects."""
    said.clear()
    try:
        found = jax.block_until_ready(f(*args))
        jax.effects_barrier()
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        return re.findall("<<(.*?)>>", str(error))[-1], []
    return jax.tree.leaves(found), list(said)


def assert_as_accurate(found, expected, exact):
    """A value must be JAX's, unless it is no further than JAX's from that in double precision."""
    for k, (x, y) in enumerate(zip(found, expected, strict=True)):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        slack = 1e-5 * np.abs(np.nan_to_num(y, posinf=0, neginf=0)).max() + 1e-6
        if not np.allclose(x, y, 0, slack, equal_nan=True):
            truth = exact()[k]
            np.testing.assert_allclose(x, truth, 0, 2 * np.abs(y - truth).max() + slack)


@mock.patch("jaxext._compiler.costs.rates.LOOP_MARGIN", 0)  # Most are too small to gain.
def attempt(number):
    said, rng = [], np.random.default_rng(number)
    namespace = dict(globals(), say=lambda n: said.append(int(n)))
    exec(numbered(number), namespace)
    program, kind = namespace["program"], namespace["kind"]
    plain = jax.jit(partial(program, reference=True))
    args = draw(rng, namespace["batch"])
    fused = jax.jit(lambda *args: jx.fuse(program)(*args, reference=False)).lower(*args)
    assert "jaxext_kernel" in fused.as_text(), "No kernel was made."
    fused, checks = fused.compile(), {kind}

    def exact():
        with jax.enable_x64():
            wide = (x.astype(np.float64) if x.dtype.kind == "f" else x for x in args)
            return [np.asarray(x) for x in jax.tree.leaves(plain(*wide))]

    for _ in range(2 if kind == "sums" else 5):
        (found, effects), (expected, wanted) = (outcome(f, args, said) for f in (fused, plain))
        assert effects == wanted
        if isinstance(found, str) or isinstance(expected, str):
            assert found == expected, f"It gave {found}, and JAX {expected}."
            checks.add("raised")
        else:
            assert_as_accurate(found, expected, exact)
        args = draw(rng, namespace["batch"])
    return sorted(checks)
