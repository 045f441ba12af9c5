"""The default path on GPU and TPU is plain StableHLO, whichever machine traces it."""

import math
import re

import jax
import numpy as np
import pytest

import jaxext as jx
from jaxext import ops
from tests.compiler.backends import programs
from tests.compiler.backends.programs import spec, with_gradient

ACCELERATORS = ("cuda", "rocm", "tpu")
#: XLA itself resolves these calls: they mark host memory and buffers that start as anything.
BUILT_IN = {"annotate_device_placement", "AllocateBuffer"}


def lowered(fn, args, platforms=ACCELERATORS):
    return jax.jit(fn).trace(*args).lower(lowering_platforms=platforms).as_text()


def custom_calls(text):
    return set(re.findall(r'custom_call @"?([\w.$]+)', text))


def check_portable(fn, args):
    text = lowered(fn, args)
    assert custom_calls(text) <= BUILT_IN
    assert not re.search(r"stablehlo\.(send|recv|infeed|outfeed)", text)


def test_the_lists_are_complete():
    assert sorted(programs.OPS) == sorted(ops.__all__)


@pytest.mark.sampled
@pytest.mark.parametrize("name", programs.OPS)
def test_ops_and_their_gradients(name):
    fn, args = programs.OPS[name]
    check_portable(with_gradient(fn), args)


@pytest.mark.slow
@pytest.mark.parametrize("name", programs.PRIMITIVES)
def test_primitives_and_their_gradients(name):
    fn, args = programs.PRIMITIVES[name]
    check_portable(with_gradient(fn), args)


@pytest.mark.sampled
@pytest.mark.parametrize("name", programs.POLICIES)
def test_scan_policies(name):
    check_portable(*programs.recurrence(programs.POLICIES[name]))


def test_training_step():
    check_portable(*programs.training_step())


@pytest.mark.parametrize("platform", ["cpu", *ACCELERATORS])
def test_the_back_end_follows_the_platform(platform):
    calls = custom_calls(lowered(ops.rms_norm, [spec(8, 16)], (platform,)))
    assert bool(calls) == (platform == "cpu")


def test_one_export_for_every_platform():
    def loss(x, scale):
        step = lambda x: ops.rms_norm(x, scale) + x
        return jx.fold(step, jx.Axis("t", 5), remat=programs.POLICIES["checkpoints"])(x).sum()

    args = np.arange(12, dtype=np.float32).reshape(3, 4), np.ones(4, np.float32)
    fn, platforms = jax.jit(jax.grad(loss, 1)), ("cpu", *ACCELERATORS)
    exported = jax.export.export(fn, platforms=platforms)(*args)
    assert exported.platforms == platforms
    assert custom_calls(exported.mlir_module()) <= BUILT_IN
    x = args[0]
    for _ in range(5):
        x = x + x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-5)
    # Scaling each column alike, the loss grows by the sum of what the steps added.
    np.testing.assert_allclose(exported.call(*args).sum(), (x - args[0]).sum(), rtol=1e-4)


@pytest.mark.sampled
@pytest.mark.parametrize("name", programs.BLOCKED)
def test_blocks_become_slices_and_products(name):
    fn, args, multiplies = programs.BLOCKED[name]
    text = lowered(with_gradient(fn), args)
    assert ("stablehlo.dot_general" in text) == multiplies
    windows = re.findall(r"stablehlo\.gather.*slice_sizes = array<i64: ([\d, ]+)>", text)
    assert len(windows) == text.count('stablehlo.gather"')
    assert all(math.prod(map(int, sizes.split(","))) >= 16 for sizes in windows)
    for numbers in re.findall(r"#stablehlo\.scatter<[^>]*>", text):
        assert "update_window_dims" in numbers


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="an older XLA drops barriers too soon")
def test_a_loop_updates_single_cells_in_place():
    cells = jax.ShapeDtypeStruct((5000,), np.float32)

    @jx.kernel(out_shape=lambda ids: (cells, cells), backend="xla")
    def visits(ids, count, before):
        def step(i, _):
            old = count[ids[i]]
            count[ids[i]] = old + 1
            before[i] = old

        jax.lax.fori_loop(0, len(ids), step, None)

    ids = np.array([3, 1, 3, 3], np.int32)
    assert visits(ids)[1][:4].tolist() == [0, 0, 1, 2]
    assert not re.search(
        r"f32\[5000\]\S* copy\(%get-tuple", jax.jit(visits).lower(ids).compile().as_text()
    )
