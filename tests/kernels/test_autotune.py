import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxext as jx

X = np.linspace(0, 1, 256, dtype=np.float32)


@jx.kernel(out_shape=lambda x, **_: x, grid=lambda x, block, **_: jx.cdiv(len(x), block))
def square(x, out, *, block, waste=0):
    """`waste` costs time and changes nothing, so the best candidate is known."""
    window = jx.ds(jx.program_id(0) * block, block)
    values = jx.load(x, window)
    spun = jax.lax.fori_loop(0, waste, lambda _, y: jnp.sin(y), values)
    jx.store(out, window, jnp.where(spun > 2, 0, values**2))


def test_picks_remembers_and_reports(capsys):
    tuned = jx.autotune(square, block=[64], waste=[20_000, 0, 30_000])
    np.testing.assert_allclose(tuned(X), X**2)
    report = capsys.readouterr().out.splitlines()
    assert report[0] == "autotune square(float32[256])"
    assert ["(best)" in line for line in report[1:]] == [False, True, False]
    assert tuned.tune(X + 1) == {"block": 64, "waste": 0}
    assert not capsys.readouterr().out
    tuned(X[:100])
    assert "float32[100]" in capsys.readouterr().out


def test_under_jit_and_grad_with_given_keywords(capsys):
    configs = [{"block": 32}, {"block": 100}]
    tuned = jx.autotune(configs=configs, waste=[0, 1], verbose=False)(square)
    gradient = jax.jit(jax.grad(lambda x: tuned(x, waste=0).sum()))(X)
    np.testing.assert_allclose(gradient, 2 * X)
    assert set(tuned.tune(X, waste=0)) == {"block"}
    assert not capsys.readouterr().out


def test_timing_leaves_a_ref_alone():
    @jx.autotune(block=[2, 4], verbose=False)
    @jx.kernel(out_shape=(), grid=lambda x, block: len(x) // block)
    def bump(x, *, block):
        x[jx.ds(jx.program_id(0) * block, block)] += 1

    ref = jax.new_ref(jnp.zeros(8))
    bump(ref)
    np.testing.assert_array_equal(ref[...], np.ones(8))


def test_failing_candidates(capsys):
    assert jx.autotune(square, block=[-1, 64]).tune(X) == {"block": 64}
    assert "block=-1: failed" in capsys.readouterr().out
    with pytest.raises(ValueError, match="no candidate of `square` ran"):
        jx.autotune(square, block=[-1, -2])(X)


@pytest.mark.parametrize(
    "options, message",
    [({}, "give candidates"), ({"block": 64}, r"`block` is 64. List its values")],
)
def test_bad_input(options, message):
    with pytest.raises(TypeError, match=message):
        jx.autotune(square, **options)
