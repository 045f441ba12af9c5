"""Arguments, results and errors of `scan`, `fold` and `map`."""

import operator

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxext as jx

Time, Batch, Embed = jx.Axis("time", 4), jx.Axis("batch", 2), jx.Axis("embed", 3)
X = np.arange(24.0, dtype=np.float32).reshape(2, 4, 3)


@pytest.fixture
def x():
    return jx.named(X, (Batch, Time, Embed))


@pytest.mark.parametrize(
    "options", [{}, {"reverse": True, "unroll": 3}, {"remat": "full", "unroll": True}]
)
def test_axis_is_scanned_where_it_lies(x, options):
    step = lambda c, x, scale: (c + x * scale, {"sum": c + x * scale, "label": "same"})
    scale = jx.axes.full(Embed, 2.0)
    last, ys = jx.scan(step, "time", **options)(jx.axes.zeros((Batch, Embed)), x, scale=scale)
    order = slice(None, None, -1 if options.get("reverse") else 1)
    assert ys["sum"].axes == (Time, Batch, Embed) and ys["label"] == "same"
    assert_allclose(ys["sum"].array, 2 * X.transpose(1, 0, 2)[order].cumsum(0)[order])
    assert_allclose(last.array, 2 * X.sum(1))


def test_scalars_and_objects_pass_through():
    step = lambda c, x, k, zero_d, op: op(c, x * k * zero_d)
    assert jx.fold(step, Time)(0, np.arange(4.0), 2, jnp.float32(3), operator.add) == 36


def test_is_scanned():
    step = lambda c, x, whole: c + x * whole.sum()
    fold = jx.fold(step, Time, is_scanned=lambda leaf: leaf.shape == (4,))
    assert fold(0.0, jnp.arange(4.0), jnp.ones(5)) == 30
    assert jx.fold(lambda c, x: c + x.sum(), Time, is_scanned=False)(0.0, jnp.ones(5)) == 20


def test_nothing_scanned_with_a_sized_axis():
    assert jx.fold(lambda c: c + 1, jx.Axis("t", 11), remat="nested")(0) == 11


def test_wrong_size_names_both(x):
    with pytest.raises(ValueError, match="x has axis 'time' of size 4.*has size 5"):
        jx.fold(lambda c, x: c, jx.Axis("time", 5))(0.0, x)


def test_misspelt_axis_warns(x):
    with pytest.warns(UserWarning, match=r"'tme'.*batch\(2\), time\(4\), embed\(3\)"):
        jx.fold(lambda c, x: c, jx.Axis("tme", 4))(0.0, x)


def test_bare_name_needs_a_size():
    with pytest.raises(ValueError, match=r"Axis\('time', size\)"):
        jx.fold(lambda c: c, "time")(0.0)


@pytest.mark.parametrize("loop", [jx.scan, jx.fold])
def test_unequal_lengths_name_the_argument(loop):
    body = lambda c, x, y: None
    with pytest.raises(ValueError, match="^y has leading dimension 5.*size 4, taken from x"):
        loop(body, "t")(0.0, jnp.ones(4), jnp.ones(5))
    with pytest.raises(ValueError, match=r"^y\['layer'\].weight has leading dimension 5"):
        loop(body, "t")(0.0, jnp.ones(4), y={"layer": eqx.nn.LayerNorm(5)})


def test_carry_may_come_back_in_another_order(x):
    step = lambda c, x: (c + x).rearrange((Embed, Batch))
    last = jx.fold(step, Time)(jx.axes.zeros((Batch, Embed)), x)
    assert last.axes == (Batch, Embed)
    assert_allclose(last.array, X.sum(1))


def test_carry_may_hold_functions_and_start_from_a_python_number():
    step = lambda c: (c[0](c[1] + jnp.ones((), jnp.bfloat16)), c[0])[::-1]
    function, total = jx.fold(step, Time)((jnp.abs, 0))
    assert function is jnp.abs and total == 4 and total.dtype == jnp.bfloat16


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda c: c, "pair"),
        (lambda c: ([c], None), "structure of `init`"),
        (lambda c: ({"h": c["h"].rename({"embed": "other"})}, None), r"carry\['h'\].*'other'"),
        (lambda c: ({"h": c["h"].astype(int)}, None), r"carry\['h'\].*float32\[3\].*int32\[3\]"),
        (lambda c: (c, c["h"].broadcast_axis(Time)), "already has an axis 'time'"),
    ],
)
def test_bad_body(step, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jx.scan(step, Time)({"h": jx.axes.ones(Embed)})


@pytest.mark.parametrize(
    ("f", "axis", "options", "message"),
    [
        (1, Time, {}, "`f`"),
        (abs, -1, {}, "`axis`"),
        (abs, 2.0, {}, "`axis`"),
        (abs, Time, {"unroll": -1}, "`unroll`"),
        (abs, Time, {"reverse": "no"}, "`reverse`"),
        (abs, Time, {"is_scanned": "all"}, "`is_scanned`"),
    ],
)
def test_bad_option(f, axis, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jx.scan(f, axis, **options)


def test_map_with_several_arguments(x):
    f = lambda x, i, *, scale: x.sum() * scale + i
    ys = jx.map(f, Time, remat=True)(x, jnp.arange(4.0), scale=jnp.float32(2))
    assert ys.axes == (Time,)
    assert_allclose(ys.array, 2 * X.sum((0, 2)) + np.arange(4))


def test_gradient_of_a_map_under_a_schedule():
    total = lambda xs: jx.map(jnp.sin, "t", remat="nested")(xs).sum()
    assert_allclose(jax.jit(jax.grad(total))(X[0]), np.cos(X[0]), atol=1e-6)


def test_builtin_or_module_as_the_body():
    class Accumulate(eqx.Module):
        gain: jax.Array

        def __call__(self, c, x, init, f):
            return c + self.gain * x + init + f

    assert jx.fold(operator.add, Time)(0.0, jnp.arange(4.0)) == 6
    assert jx.fold(Accumulate(jnp.float32(2)), Time)(0.0, jnp.arange(4.0), init=1, f=2) == 24


@pytest.mark.parametrize("remat", [False, jx.ScanCheckpointPolicy(checkpoints=3)], ids=repr)
def test_progress(remat, capsys):
    power = lambda a: jx.fold(lambda c: c * a, jx.Axis("t", 500), remat=remat, progress=True)(1.0)
    assert jax.jit(jax.value_and_grad(power))(1.0) == (1, 500)
    jax.effects_barrier()
    forward, backward = capsys.readouterr().err.removesuffix("\n").split("\n")
    for direction, bar in [("forward", forward), ("backward", backward)]:
        frames = bar.split("\r")[1:]
        assert all(frame.startswith(f"t {direction} [") for frame in frames)
        assert [frame.split()[-2] for frame in frames] == [
            f"{done}/500" for done in [1, *range(5, 501, 5)]
        ]
    assert jax.jit(power)(1.0) == 1
    jax.effects_barrier()
    assert capsys.readouterr().err.count("forward [" + "#" * 30 + "] 500/500") == 1


@pytest.mark.parametrize("remat", ["nested", "full"])
def test_debug_print_is_not_repeated_by_reruns(remat, capsys):
    step = lambda c, a: (jx.debug_print("{}", c), c * a)[1]
    assert jax.jit(jax.grad(lambda a: jx.fold(step, Time, remat=remat)(1.0, a)))(2.0) == 32
    jax.effects_barrier()
    assert sorted(capsys.readouterr().out.split()) == ["1.0", "2.0", "4.0", "8.0"]


def test_haliax_arrays_come_back_as_haliax_arrays():
    hax = pytest.importorskip("haliax")
    axes = [hax.Axis(axis.name, axis.size) for axis in (Batch, Time, Embed)]
    x, init = hax.named(X, axes), hax.zeros((axes[0], axes[2]))
    step = lambda c, x: (hax.sin(c + x), c * x)
    expected = hax.scan(step, axes[1])(init, x)
    found = jx.scan(step, axes[1], remat=hax.ScanCheckpointPolicy(nested=True))(init, x)
    for ours, theirs in zip(found, expected, strict=False):
        assert type(ours) is hax.NamedArray and ours.axes == theirs.axes
        assert_allclose(ours.array, theirs.array, rtol=1e-6)
    for over in (jx.map, jx.vmap):
        doubled = over(lambda x: 2 * x, axes[1])(x)
        assert doubled.axes == (axes[1], axes[0], axes[2])
        assert_array_equal(doubled.rearrange(axes).array, 2 * X)


@pytest.mark.sampled
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("remat", [False, True, "nested", "4KiB"])
def test_save_every_keeps_the_last_output_of_each_group(remat, reverse):
    xs = jnp.linspace(0, 1, 11)

    def loss(scan, a):
        carry, ys = scan(lambda c, x: (jnp.sin(a * c + x), c * x))
        return carry + (ys**2).sum(), ys

    def plain(step):
        carry, ys = jax.lax.scan(step, 1.0, xs, reverse=reverse)
        return carry, ys[2::3]

    ours = lambda step: jx.scan(step, 11, remat=remat, reverse=reverse, save_every=3)(1.0, xs)
    found, expected = (jax.value_and_grad(loss, 1, has_aux=True)(f, 0.7) for f in (ours, plain))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5), found, expected)


@pytest.mark.parametrize("every", [0, -1, 1.5, True, None])
def test_a_bad_save_every(every):
    with pytest.raises(ValueError, match="`save_every` must be"):
        jx.scan(lambda c: (c, c), 4, save_every=every)
