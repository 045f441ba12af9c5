"""Everything compiles for a TPU v5e, and stays on the chip."""

import math
import re

import jax
import pytest

from jaxext import ops
from tests.compiler.backends import programs
from tests.compiler.backends.programs import with_gradient


def checked_text(executable):
    text = executable.as_text()
    assert ":T(" in text, "only a TPU has tiled layouts"
    assert not re.search(r'is_host_transfer=true|custom_call_target="[^"]*(callback|jaxext)', text)
    return text


@pytest.mark.parametrize("name", programs.OPS)
def test_ops_and_their_gradients(compiled, name):
    fn, args = programs.OPS[name]
    checked_text(compiled(with_gradient(fn), args))


@pytest.mark.parametrize("name", programs.PRIMITIVES)
def test_primitives_and_their_gradients(compiled, name):
    fn, args = programs.PRIMITIVES[name]
    checked_text(compiled(with_gradient(fn), args))


@pytest.mark.parametrize("name", programs.POLICIES)
def test_scan_policies(compiled, name):
    checked_text(compiled(*programs.recurrence(programs.POLICIES[name])))


def test_training_step(compiled):
    checked_text(compiled(*programs.training_step()))


@pytest.mark.parametrize("name", ["matmul", "ragged matmul"])
def test_blocked_products_use_the_matrix_unit(compiled, name):
    fn, args, _ = programs.BLOCKED[name]
    text = checked_text(compiled(with_gradient(fn), args))
    assert text.count(" convolution(") >= 3  # The compiler's name for a matrix product.
    for sizes in re.findall(r" gather\(.*slice_sizes=\{([\d,]+)\}", text):
        assert math.prod(map(int, sizes.split(","))) >= 64 * 128


def test_sharded_over_two_by_two(chips):
    mesh, rows = jax.sharding.Mesh(chips, ("data", "model")), jax.P(("data", "model"))

    @jax.shard_map(mesh=mesh, in_specs=(rows, jax.P()), out_specs=rows)
    def normalize(x, scale):
        return ops.rms_norm(x, scale)

    args = [
        jax.ShapeDtypeStruct(shape, "float32", sharding=jax.NamedSharding(mesh, spec))
        for shape, spec in (((1024, 256), rows), ((256,), jax.P()))
    ]
    executable = jax.jit(with_gradient(normalize)).lower(*args).compile()
    text = checked_text(executable)
    assert "all-reduce" in text and "all-gather" not in text  # Only the scale's gradient moves.
    assert executable.output_shardings[1].shard_shape((1024, 256)) == (256, 256)
