"""What XLA's GPU compiler makes of the `xla` back end and the loops. See `.ci/accelerators`."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxext as jx
from tests.compiler.backends import programs
from tests.compiler.backends.programs import Policy, recurrence, spec, with_gradient
from tests.gpu.h100 import compiled, launches
from tests.gpu.rivals import RIVALS

pytestmark = pytest.mark.skipif(
    "xla_gpu_cuda_data_dir" not in os.environ.get("XLA_FLAGS", ""),
    reason="tests/gpu/h100.py says how to run XLA's GPU compiler",
)


def temporaries(executable):
    return executable.memory_analysis().temp_size_in_bytes


def both(fn, args):
    floats = [k for k, x in enumerate(args) if jnp.issubdtype(x.dtype, np.floating)]

    def run(cotangent, *args):
        def of_floats(*values):
            given = dict(zip(floats, values, strict=True))
            return fn(*(given.get(k, x) for k, x in enumerate(args)))

        out, pull_back = jax.vjp(of_floats, *(args[k] for k in floats))
        return out, pull_back(cotangent)

    return (run, [jax.eval_shape(fn, *args), *args]) if floats else (fn, args)


def test_every_op_has_a_rival():
    assert set(jx.ops.__all__) <= set(RIVALS)


@pytest.mark.parametrize("mode", [lambda *given: given, both], ids=["forward", "both"])
@pytest.mark.parametrize("name", RIVALS)
def test_ops_beside_plain_jax(name, mode):
    *pair, args = RIVALS[name]
    ours, plain = (compiled(*mode(fn, args)) for fn in pair)
    # An op that needs half the memory or less does its work in steps, which each take launches.
    saving = temporaries(plain) / max(temporaries(ours), 2**20)
    assert launches(ours) <= (1.5 * launches(plain) + 2) * (saving if saving >= 2 else 1)
    # JAX clamps an index. An op tests it, and XLA may store the answer: a byte for each.
    flags = sum(x.size for x in args if x.dtype == np.int32)
    assert temporaries(ours) <= 1.04 * temporaries(plain) + flags + 2**16


def test_a_loop_up_to_the_program_id_has_a_known_length():
    @jx.kernel(out_shape=lambda x: x, grid=len)
    def prefix(x, out):
        i = jx.program_id(0)
        out[i] = jax.lax.fori_loop(0, i + 1, lambda j, y: y + x[j], jnp.zeros(x.shape[1]))

    assert launches(compiled(prefix, [spec(100, 8)])) < np.inf


@pytest.mark.parametrize("name", programs.PRIMITIVES)
def test_primitives_and_their_gradients(name):
    fn, args = programs.PRIMITIVES[name]
    assert "callback" not in compiled(with_gradient(fn), args).as_text()


ROWS, WIDTH, LENGTH = 4096, 1024, 200
CARRY = ROWS * WIDTH * 4


@pytest.mark.parametrize("k", [4, 16])
def test_checkpoints_hold_their_bound(k):
    memory = temporaries(compiled(*recurrence(Policy(checkpoints=k), LENGTH, ROWS, WIDTH)))
    assert k - 1 <= memory / CARRY <= k + 6  # One step and its transpose hold the others.


@pytest.mark.parametrize("carries", [16, 64])
def test_the_budget_of_a_loop_holds(carries):
    policy = Policy(memory_budget=carries * CARRY)
    memory = temporaries(compiled(*recurrence(policy, LENGTH, ROWS, WIDTH)))
    assert carries / 2 <= memory / CARRY <= carries


@pytest.mark.parametrize("carries", [12, 24])
def test_the_budget_of_a_function_holds(carries):
    @jx.checkpoint(memory_budget=carries * CARRY)
    def loss(weights, x):
        for w in weights:
            x = x + jnp.tanh(x @ w)
        return (x * x).sum()

    args = [[spec(WIDTH, WIDTH)] * 24, spec(ROWS, WIDTH)]
    assert carries / 2 <= temporaries(compiled(jax.grad(loss), args)) / CARRY <= carries
