"""The programs that must reach every accelerator. Each is a function and its arguments."""

import functools
import importlib
import pathlib
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxext as jx
from jaxext import ops

Policy = jx.ScanCheckpointPolicy


def spec(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def ints(*shape):
    return spec(*shape, dtype=np.int32)


def with_gradient(fn):
    """The function that also gives the gradients of a weighted sum, for the float arguments."""

    def both(*args):
        floats = [k for k, x in enumerate(args) if jnp.issubdtype(x.dtype, np.floating)]

        def of_floats(*values):
            given = dict(zip(floats, values, strict=False))
            return fn(*(given.get(k, x) for k, x in enumerate(args)))

        if not floats:
            return [fn(*args)]
        out, pull_back = jax.vjp(of_floats, *(args[k] for k in floats))
        weights = jnp.cos(jnp.arange(out.size, dtype=np.float32)).reshape(out.shape)
        return [out, *pull_back(weights.astype(out.dtype))]

    return both


#: Every op, at a size that fills its usual blocks.
OPS = {
    "attention": (ops.attention, [spec(2, 512, 4, 64)] * 3),
    "cross_entropy": (ops.cross_entropy, [spec(64, 4000), ints(64)]),
    "csr_matvec": (ops.csr_matvec, [spec(5000), ints(5000), ints(301), spec(400)]),
    "embedding_bag": (ops.embedding_bag, [spec(500, 64), ints(200, 8), spec(200, 8)]),
    "gather_scatter": (ops.gather_scatter, [spec(500, 64), ints(3000), ints(3000), spec(3000)]),
    "grouped_matmul": (ops.grouped_matmul, [spec(1024, 256), spec(8, 256, 512), ints(8)]),
    "histogram": (functools.partial(ops.histogram, num_bins=256), [ints(10_000)]),
    "layer_norm": (ops.layer_norm, [spec(256, 1024), spec(1024), spec(1024)]),
    "linear_cross_entropy": (
        ops.linear_cross_entropy,
        [spec(512, 256), spec(256, 4000), ints(512)],
    ),
    "rms_norm": (ops.rms_norm, [spec(250, 768), spec(768)]),
    "segment_max": (
        functools.partial(ops.segment_max, num_segments=50),
        [spec(999, 32), ints(999)],
    ),
    "segment_softmax": (
        functools.partial(ops.segment_softmax, num_segments=50),
        [spec(999, 32), ints(999)],
    ),
    "segment_sum": (
        functools.partial(ops.segment_sum, num_segments=50),
        [spec(999, 32), ints(999)],
    ),
    "selective_scan": (
        ops.selective_scan,
        [*[spec(2, 256, 128)] * 2, spec(128, 16), *[spec(2, 256, 16)] * 2],
    ),
    "splat": (functools.partial(ops.splat, shape=(64, 64)), [spec(2000, 2), spec(2000)]),
}

POLICIES = {
    "none": False,
    "carries": True,
    "offload": "offload",
    "nested": "nested",
    "full": "full",
    "checkpoints": Policy(checkpoints=3),
    "budget": Policy(memory_budget="256KiB"),
    "names": Policy(save_block_internals="hidden"),
    "offloaded names": Policy(offload_block_internals="hidden"),
    "offloaded checkpoints": Policy(checkpoints=3, save_carries="offload"),
    "jax": jax.checkpoint_policies.dots_saveable,
}


def recurrence(remat, length=50, rows=8, width=128):
    """The gradient of a loop whose carry is f32[rows, width].

    A carry that only a product reads would be saved as bf16 on a TPU, so this one is a factor too.
    """

    def loss(w, init, xs):
        step = lambda c, x: c * jnp.tanh(jx.checkpoint_name(c @ w, "hidden") + x)
        return jx.fold(step, "t", remat=remat)(init, xs).sum()

    return jax.value_and_grad(loss), [spec(width, width), spec(rows, width), spec(length, width)]


def _use_every_primitive(x, counts, index):
    live = index < 6
    index = jx.max_contiguous(jx.multiple_of(index, 1), 1)
    seen = jx.load(x, index, mask=live, other=1.0, eviction_policy="evict_last")
    jx.store(x, jx.ds(index[0], 4), seen * seen, mask=live)
    seen += jx.swap(x, index, jx.dot(seen[:, None], seen[None])[0])
    for atomic in (jx.atomic_add, jx.atomic_max, jx.atomic_min, jx.atomic_xchg):
        seen += atomic(x, index, seen, mask=live)
    for atomic in (jx.atomic_and, jx.atomic_or, jx.atomic_xor):
        index ^= atomic(counts, index, index)
    jx.when(jx.atomic_cas(counts.at[0], index[0], 1) > 0)(lambda: jx.store(x, index, seen))


def _on_bare_refs(x, counts, index):
    x, counts = jax.new_ref(x), jax.new_ref(counts)
    _use_every_primitive(x, counts, index)
    return x[...]


@jx.kernel(out_shape=lambda x, counts, index: (x, counts), grid=2, sequential=0)
def _in_a_kernel(x, counts, index, out, total):
    out[...], total[...] = x[...] * jx.num_programs(0), counts[...] + jx.program_id(0)
    _use_every_primitive(out, total, index[...])


PRIMITIVES = {
    "bare refs": (_on_bare_refs, [spec(8), ints(8), ints(4)]),
    "kernel": (lambda *args: _in_a_kernel(*args)[0], [spec(8), ints(8), ints(4)]),
}


@jx.kernel(
    out_shape=lambda a, b: spec(len(a), b.shape[1]),
    grid=lambda a, b: (jx.cdiv(len(a), 128), jx.cdiv(b.shape[1], 128), jx.cdiv(len(b), 64)),
    in_specs=[
        jx.BlockSpec((128, 64), lambda i, j, k: (i, k)),
        jx.BlockSpec((64, 128), lambda i, j, k: (k, j)),
    ],
    out_specs=jx.BlockSpec((128, 128), lambda i, j, k: (i, j)),
)
def matmul(a, b, out):
    out[...] += jx.dot(a[...], b[...])


#: Kernels that touch only blocks, and whether they multiply matrices.
BLOCKED = {
    "matmul": (matmul, [spec(512, 256), spec(256, 384)], True),
    "ragged matmul": (matmul, [spec(500, 250), spec(250, 300)], True),
    "attention": (*OPS["attention"], True),
    "rms_norm": (*OPS["rms_norm"], False),
    "selective_scan": (*OPS["selective_scan"], False),
}


def training_step():
    """One step of the main example."""
    optax = pytest.importorskip("optax")
    with mock.patch.object(
        sys, "path", [str(pathlib.Path(__file__).parents[3] / "examples"), *sys.path]
    ):
        example = importlib.import_module("train_lm")
    optimizer = optax.adamw(1e-2)

    def step(model, state, batch):
        loss, gradients = jax.value_and_grad(example.loss_of)(model, batch, example.KERNELS)
        updates, state = optimizer.update(gradients, state, model)
        return optax.apply_updates(model, updates), state, loss

    model = jax.eval_shape(lambda: example.Model(96, jax.random.key(0)))
    batch = ints(example.BATCH, example.LENGTH + 1)
    return step, [model, jax.eval_shape(optimizer.init, model), batch]
