"""Kernels on several devices, against the same function in `jax.numpy` on one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import jaxext as jx

P = jax.P
X = np.linspace(-1, 1, 24, dtype=np.float32).reshape(8, 3)
W = np.float32([0.5, -1, 2])
ROW = jx.BlockSpec((None, 3), lambda i: (i, 0))


@pytest.fixture(params=["cpu", "xla"])
def backend(request):
    with jx.use_backend(request.param):
        yield request.param


def mesh_of(kind, shape=(4,)):
    return jax.make_mesh(shape, ("a", "b")[: len(shape)], (kind,) * len(shape))


@jx.kernel(
    out_shape=lambda x, w: (x, jax.ShapeDtypeStruct((), x.dtype)),
    grid=lambda x, w: len(x),
    in_specs=(ROW, None),
    out_specs=(ROW, None),
)
def layer(x, w, out, total):
    y = jax.lax.fori_loop(0, 2, lambda _, y: jnp.sin(y) * w[...], x[...])
    out[...] = jax.nn.relu(y)
    jx.atomic_add(total, ..., y.sum())


def plain(x, w):
    y = jnp.sin(jnp.sin(x) * w) * w
    return jax.nn.relu(y), y.sum()


def loss(f, x, w):
    out, total = f(x, w)
    return (out**2).sum() + total


def close(found, wanted):
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5), found, wanted)


def with_gradients(f):
    return jax.value_and_grad(functools.partial(loss, f), (0, 1))


WANTED = functools.cache(lambda: jax.jit(with_gradients(plain))(X, W))


def sharded(mesh):
    @jax.shard_map(mesh=mesh, in_specs=(P("a"), P()), out_specs=(P("a"), P()))
    def f(x, w):
        out, total = layer(x, w)
        return out, jax.lax.psum(total, "a")

    return f


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("name", "kind"),
    [("cpu", AxisType.Explicit), ("xla", AxisType.Auto), ("debug", AxisType.Explicit)],
)
def test_shard_map_sums_the_gradient_of_a_replicated_input(name, kind):
    mesh, wanted = mesh_of(kind, (2, 2)), WANTED()
    with jx.use_backend(name), jax.set_mesh(mesh):
        x = jax.device_put(X, P("a"))
        close(jax.jit(with_gradients(sharded(mesh)))(x, W), wanted)


def test_shard_map_with_further_transformations():
    def all_of(f):
        second = jax.hessian(lambda w: loss(f, X, w))(W)
        return second, jax.vmap(jax.checkpoint(with_gradients(f)), (None, 0))(X, np.stack([W, -W]))

    f = sharded(mesh_of(AxisType.Auto))
    close(*jax.jit(lambda: [all_of(f), all_of(plain)])())


def test_eager_shard_map():
    close(sharded(mesh_of(AxisType.Auto))(X, W), plain(X, W))


@pytest.mark.parametrize("check_vma", [True, False])
def test_grad_inside_shard_map(check_vma):
    def inside(f):
        settings = dict(mesh=mesh_of(AxisType.Auto), in_specs=(P("a"), P()), out_specs=P("a"))
        grad = lambda x, w: jax.grad(functools.partial(loss, f), 1)(x, w)[None]
        return jax.jit(jax.shard_map(grad, check_vma=check_vma, **settings))(X, W)

    close(inside(layer), inside(plain))


def test_a_maximum_and_a_ref_in_shard_map():
    @jx.kernel(out_shape=lambda x, w, count: w, grid=2)
    def top(x, w, count, out):
        jx.atomic_max(out, ..., x[jx.program_id(0)] * w[...])
        jx.atomic_add(count, ..., x[0, 0])

    @jax.shard_map(mesh=mesh_of(AxisType.Auto), in_specs=(P("a"), P()), out_specs=P("a"))
    def f(x, w):
        count = jax.new_ref(0 * x[0, 0])
        return top(x, w, count)[None] + count[...]

    def reference(x, w):
        return jnp.maximum((x * w).reshape(4, 2, 3).max(1), 0) + 2 * x[::2, :1]

    grad = lambda f: jax.jit(jax.grad(lambda x, w: (f(x, w) ** 2).sum(), (0, 1)))(X, W)
    close(grad(f), grad(reference))


def test_axis_index_in_a_body(backend):
    @jx.kernel(out_shape=lambda w: w)
    def shift(w, out):
        @jx.when(jax.lax.axis_index("a") > 0)
        def _():
            out[...] = w[...] * jax.lax.axis_index("a") + jax.lax.axis_size("a")

    mapped = functools.partial(jax.shard_map, shift, mesh=mesh_of(AxisType.Auto), in_specs=P())
    wanted = np.stack([0 * W, W + 4, 2 * W + 4, 3 * W + 4])
    f = mapped(out_specs=P("a"))
    close(jax.jit(f)(W), wanted.ravel())
    close(jax.jit(jax.grad(lambda w: f(w).sum()))(W), np.full(3, 6))
    close(jax.vmap(shift, None, axis_size=4, axis_name="a")(W), wanted)
    with pytest.raises(ValueError, match="out_specs"):  # The result is known to vary.
        jax.jit(mapped(out_specs=P()))(W)


@pytest.mark.parametrize("collective", [jax.lax.psum, jax.lax.pmax, jax.lax.all_gather])
def test_a_collective_in_a_body_is_refused(collective):
    @jx.kernel(out_shape=lambda x: x)
    def f(x, out):
        out[...] = collective(x[...], "a").sum(0, keepdims=True).reshape(-1, 3)[:1] + x[...]

    with pytest.raises(NotImplementedError, match="collective.*test_sharding"):
        jax.jit(jax.shard_map(f, mesh=mesh_of(AxisType.Auto), in_specs=P("a"), out_specs=P("a")))(X)


def test_sharded_arrays_under_jit(backend):
    x = jax.device_put(X, NamedSharding(mesh_of(AxisType.Auto), P("a")))
    close(jax.jit(with_gradients(layer))(x, W), WANTED())
    close(layer(x, W), plain(X, W))


def test_printing_with_sharded_arrays(backend, capfd):
    @jx.kernel(out_shape=lambda x: x)
    def noisy(x, out):
        jx.debug_print("first {:.2f}", x[...].ravel()[0])
        out[...] = -x[...]

    def lines(f, kind):
        mesh = mesh_of(kind, (2, 2))
        with jax.set_mesh(mesh):
            close(jax.jit(f)(jax.device_put(X.reshape(4, 2, 3), P(("a", "b")))).ravel(), -X.ravel())
        jax.effects_barrier()
        return sorted(capfd.readouterr().out.splitlines())

    each = sorted(f"first {x:.2f}" for x in X[::2, 0])
    specs = dict(in_specs=P(("a", "b")), out_specs=P(("a", "b")))
    assert lines(noisy, AxisType.Auto) == ["first -1.00"]
    assert lines(jax.shard_map(noisy, **specs), AxisType.Auto) == each
    assert lines(jax.vmap(noisy), AxisType.Explicit) == each


def test_explicit_mode(backend):
    wanted = WANTED()
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        x = jax.device_put(X, P("a"))
        out, _ = layer(x, W)
        assert jax.typeof(out) == jax.typeof(x)
        value, grads = jax.jit(with_gradients(layer))(x, W)
        assert jax.typeof(grads[0]) == jax.typeof(x)
        close((value, grads), wanted)


def test_explicit_arrays_with_no_mesh_set():
    x = jax.device_put(X, NamedSharding(mesh_of(AxisType.Explicit), P("a")))
    close(layer(x, W), plain(X, W))
    close(jax.jit(with_gradients(layer))(x, W), WANTED())


def test_eager_transformations_in_explicit_mode():
    batch = np.stack([X, -X, 2 * X, X + 1])
    mapped = lambda f: jax.vmap(with_gradients(f), (0, None))
    wanted = jax.jit(mapped(plain))(batch, W)
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        close(mapped(layer)(jax.device_put(batch, P("a")), W), wanted)


@pytest.mark.parametrize("spec", [P(None, "b"), P("a", "b")], ids=str)
def test_vmap_in_explicit_mode(spec):
    batch = np.stack([X, -X, 2 * X, X + 1])

    def all_of(f, x):
        mapped = jax.vmap(f, (0, None))
        outer = jax.grad(lambda x, w: loss(mapped, x, w).sum(), (0, 1))(x, W)
        return mapped(x, W), jax.vmap(with_gradients(f), (0, None))(x, W), outer

    with jax.set_mesh(mesh_of(AxisType.Explicit, (2, 2))):
        x = jax.device_put(batch, spec)
        found, wanted = jax.jit(lambda x: [all_of(layer, x), all_of(plain, x)])(x)
    close(found, wanted)
    assert jax.tree.map(jax.typeof, found) == jax.tree.map(jax.typeof, wanted)


def test_vmap_over_an_explicit_axis_gathers_nothing():
    batch = np.stack([X, -X, 2 * X, X + 1])
    x = jax.device_put(batch, NamedSharding(mesh_of(AxisType.Explicit), P("a")))
    mapped = jax.vmap(layer, (0, None))
    assert "all-gather" not in jax.jit(mapped).lower(x, W).compile().as_text()
    close(mapped(x, W), jax.vmap(plain, (0, None))(batch, W))


def test_refs_closures_and_maxima_in_explicit_mode():
    def f(x, scale):
        ref = jax.new_ref(x)

        def body(x, ref, top):
            ref[...] *= scale.sum()
            jx.atomic_max(top, ..., 2 * ref[...])

        return (jx.kernel(body, out_shape=x, input_output_aliases={0: 0})(x, ref) * ref[...]).sum()

    reference = lambda x, scale: (jnp.maximum(x, 2 * x * scale.sum()) * x * scale.sum()).sum()
    wanted = jax.grad(reference, (0, 1))(X, X + 0.1)
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        x = jax.device_put(X, P("a"))
        with pytest.warns(UserWarning, match="gathered on each device"):
            close(jax.jit(jax.grad(f, (0, 1)))(x, x + 0.1), wanted)


def test_a_result_stays_on_its_arguments_device():
    device = jax.devices()[2]
    assert layer(jax.device_put(X, device), W)[0].devices() == {device}


@pytest.mark.sampled
@pytest.mark.parametrize("block", [(None, 2048), (2, 1024)])
def test_picks_from_a_large_block_and_sums_into_one_need_no_other_shard(block):
    rows, spec = block[0] or 1, jx.BlockSpec(block, lambda i: (i, 0))
    x = np.arange(4 * rows * block[1], dtype=np.float32).reshape(4 * rows, -1) % 9

    def spread(x):
        at = (x.ravel()[:8] * 99).astype(int)
        return jax.ops.segment_sum(x.T.ravel()[at] * x[..., at].sum(), at, x.size).reshape(x.shape)

    @jx.kernel(out_shape=lambda x: x, grid=4, in_specs=spec, out_specs=spec)
    def body(x, out):
        out[...] += spread(x[...])

    def plain(x):
        return jax.vmap(spread)(x.reshape(4, *filter(None, block))).reshape(x.shape)

    def both(f):
        return jax.jit(lambda x: (f(x), jax.vjp(f, x)[1](x)))

    sharded = jax.device_put(x, NamedSharding(mesh_of(AxisType.Auto), P("a")))
    compiled = both(body).lower(sharded).compile()
    assert "all-gather" not in compiled.as_text() and "all-reduce" not in compiled.as_text()
    jax.tree.map(np.testing.assert_allclose, compiled(sharded), both(plain)(x))
