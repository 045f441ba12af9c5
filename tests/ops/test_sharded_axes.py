"""Each op runs on the shards of each of its batch-like axes, with its gradient."""

import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxext as jx
from jaxext import ops
from tests.kernels.helpers import assert_close

#: The size of each axis. Those in lower case may be sharded.
SIZES = dict(a=6, b=4, c=2, d=6, e=12, h=4, k=2, Y=2, Z=3, W=5, N=7, I=1)
ROW_STARTS = np.array([1, 4, 4, 11], np.int32)


def attend(q, k, bias, segments, lengths):
    options = dict(segment_ids=segments, query_offset=1, key_value_seq_lengths=lengths)
    return ops.attention(q, k, jnp.sin(k), bias=bias, **options)


def recur(x, A, B, D):
    return ops.selective_scan(x, x**2, -(A**2), B, jnp.cos(B), D)


#: An op and the axes of its arguments. Those that start with `#` are integers from 0 to 4.
CASES = {
    "layer_norm": (ops.layer_norm, "abcW W W"),
    "rms_norm": (ops.rms_norm, "ZaW"),
    "cross_entropy": (ops.cross_entropy, "abW #ab"),
    "linear_cross_entropy": (ops.linear_cross_entropy, "abZ ZW #ab W"),
    "histogram": (lambda ids: ops.histogram(ids, 4), "#abc"),
    "weighted histogram": (lambda ids, weights: ops.histogram(ids, 4, weights), "#ab ab"),
    "segment_sum": (lambda x, ids: ops.segment_sum(x, ids, 4), "abc #a"),
    "segment_softmax": (lambda x, ids: ops.segment_softmax(x, ids, 4), "eb #e"),
    "segment_max": (lambda x, ids: jnp.tanh(ops.segment_max(x, ids, 4)), "eb #e"),
    "splat": (lambda at, x: ops.splat(at + 2, x, (4, 5)), "aY abc"),
    "gather_scatter": (ops.gather_scatter, "Wbc #a #a a"),
    "embedding_bag": (ops.embedding_bag, "Wd #abZ abZ"),
    "csr_matvec": (lambda data, ids, x: ops.csr_matvec(data, ids, ROW_STARTS, x), "e #e Wbc"),
    "grouped_matmul": (ops.grouped_matmul, "eW ZWd #Z"),
    "selective_scan": (recur, "acZd dY acZY d"),
    "attention": (attend, "cbahZ cbNhZ IbhaN #cbN #cb"),
    "grouped attention": (lambda q, k: ops.attention(q, k, -k), "cWeZ cWkZ"),
    "attention with one key head": (lambda q, k: ops.attention(q, k, -k), "WhZ WIZ"),
}
#: Axes that are sharded together.
TWINS = {"k": "e"}


def axes_of(name):
    return sorted({x for x in CASES[name][1] if x.islower()} - set(TWINS))


@functools.cache
def problem(name):
    """The op with its gradient, its arguments, and its results on one device."""
    op, layout = CASES[name]
    rng, args = np.random.default_rng(0), []
    for axes in layout.split():
        shape = [SIZES[x] for x in axes.lstrip("#")]
        x = rng.integers(5, size=shape) if "#" in axes else rng.normal(size=shape).round(1)
        args.append(x.astype(np.int32 if "#" in axes else np.float32))
    floats = [k for k, x in enumerate(args) if x.dtype.kind == "f"]

    def loss(*args):
        out = op(*args)
        return jnp.sin(out).sum(), out

    fn = jax.grad(loss, floats, has_aux=True) if floats else op
    return fn, args, jax.jit(fn)(*args)


def moves(compiled):
    return re.findall(
        r" (all-gather|all-to-all|collective-permute)(?:-start)?\(", compiled.as_text()
    )


@contextlib.contextmanager
def shardy(is_on):
    before = jax.config.values["jax_use_shardy_partitioner"]
    jax.config.update("jax_use_shardy_partitioner", is_on)
    try:
        yield
    finally:
        jax.config.update("jax_use_shardy_partitioner", before)


def run(fn, args, mode):
    """The results, with a check that no shard left its device."""
    with shardy(mode != "no shardy"):
        if mode == "export":
            fn = jax.export.export(jax.jit(fn))(*args).call
        compiled = jax.jit(fn).lower(*args).compile()
        assert not moves(compiled)
        assert ("jaxext_kernel" in compiled.as_text()) == (mode != "export")
        return compiled(*args)


def check(name, axes, mode):
    kind = AxisType.Explicit if mode == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((2,) * len(axes), tuple(axes), (kind,) * len(axes))
    fn, args, expected = problem(name)

    def place(x, layout):
        names = [TWINS.get(axis, axis) for axis in layout.lstrip("#")]
        return jax.device_put(
            x, jax.NamedSharding(mesh, jax.P(*(n if n in axes else None for n in names)))
        )

    assert_close(run(fn, list(map(place, args, CASES[name][1].split())), mode), expected, 1e-4)


MODES = "explicit", "automatic", "export", "no shardy"


@pytest.mark.sampled
@pytest.mark.parametrize(
    "name, mode",
    [
        ("layer_norm", "export"),
        ("cross_entropy", "no shardy"),
        ("linear_cross_entropy", "automatic"),
        ("weighted histogram", "no shardy"),
        ("segment_max", "explicit"),
        ("csr_matvec", "export"),
        ("grouped_matmul", "explicit"),
        ("grouped attention", "automatic"),
    ],
)
def test_several_axes_at_once(name, mode):
    check(name, axes_of(name)[-3:], mode)


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name, axis", [(x, axis) for x in CASES for axis in axes_of(x)])
def test_each_axis(name, axis, mode):
    check(name, [axis], mode)


@pytest.mark.parametrize("mode", ["export", "no shardy"])
def test_a_kernel_of_the_users(mode):
    rows = jx.BlockSpec((2, 3), lambda i: (i, 0))

    @jx.kernel(out_shape=lambda x: (x, x[0]), grid=4, in_specs=[rows], out_specs=(rows, None))
    def ramp(x, out, total):
        out[...] = x[...] * jx.program_id(0)
        jx.atomic_add(total, ..., x[...].sum(0))

    x = np.arange(24, dtype=np.float32).reshape(8, 3)
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,))
    found = run(ramp, [jax.device_put(x, jax.NamedSharding(mesh, jax.P("data")))], mode)
    assert_close(found, (x * (np.arange(8) // 2)[:, None], x.sum(0)))


def plain_norm(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)


X = np.random.default_rng(0).normal(size=(4, 6, 5)).astype(np.float32)


def test_an_axis_that_vmap_maps_and_one_inside():
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), (AxisType.Explicit,) * 2)):
        x = jax.device_put(X, jax.P("a", "b"))
        fn = jax.value_and_grad(lambda x: jax.vmap(ops.rms_norm)(x).sum())
        assert_close(run(fn, [x], "explicit")[0], plain_norm(X).sum(), 1e-4)


def test_a_result_keeps_its_sharding_outside_jit():
    mesh = jax.make_mesh((1, 2), ("a", "b"), (AxisType.Explicit,) * 2)
    x = jax.device_put(X, jax.NamedSharding(mesh, jax.P("a", "b")))
    for out in ops.rms_norm(x), jax.vjp(ops.rms_norm, x)[0]:
        assert jax.typeof(out) == jax.typeof(x)
        assert_close(out, plain_norm(X), 1e-5)


def test_a_sharding_that_only_jit_is_told_of():
    mesh = jax.make_mesh((2,), ("a",), (AxisType.Auto,))
    fn = jax.jit(ops.rms_norm, in_shardings=jax.NamedSharding(mesh, jax.P("a")))
    assert not moves(compiled := fn.lower(X).compile())
    assert_close(compiled(X), plain_norm(X), 1e-5)


def test_an_automatic_axis_inside_shard_map():
    mesh = jax.make_mesh((2, 2), ("a", "b"), (AxisType.Auto,) * 2)
    specs = dict(in_specs=jax.P("a"), out_specs=jax.P("a"))
    fn = jax.jit(jax.shard_map(ops.rms_norm, mesh=mesh, axis_names={"a"}, **specs))
    x = jax.device_put(X, jax.NamedSharding(mesh, jax.P("a", "b")))
    assert not moves(compiled := fn.lower(x).compile())
    assert_close(compiled(x), plain_norm(X), 1e-5)
