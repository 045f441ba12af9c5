import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxext as jx
from tests.fusion.helpers import normal, swings

N = 2**18
X = jax.ShapeDtypeStruct((N,), jnp.float32)


def line_of(fn, offset):
    return f"{fn.__code__.co_filename}:{fn.__code__.co_firstlineno + offset}"


@pytest.mark.no_region
def test_a_kernel_and_its_gradient():
    def body(x, where, out):
        out[jx.program_id(0)] = jnp.exp(x[where[jx.program_id(0)]])

    f = jx.kernel(body, out_shape=X, grid=N, name="pick")
    slope = jax.grad(lambda *args: (f(*args) ** 2).sum())
    report = jx.explain(slope, X, jax.ShapeDtypeStruct((N,), jnp.int32))
    forward, backward = report.kernels
    assert (forward.name, forward.backend, forward.programs) == ("pick", "cpu", N)
    assert forward.source.startswith(__file__) and "programs at a time" in forward.vectorised
    assert list(forward.writes.values()) == ["each cell by one thread"]
    assert forward.gradient is None and backward.gradient.startswith("recomputes")
    assert f"{N:,} programs" in str(report)


def test_it_runs_nothing_and_takes_keywords(capsys):
    def f(y, *, rate):
        jax.debug.print("ran")
        return jx.fuse(swings)(rate, y)

    report = jx.explain(f, normal(64, 2), rate=2.0)
    assert [kernel.programs for kernel in report.kernels] == [64] and not report.slow_paths
    assert not capsys.readouterr().out


@pytest.mark.no_region
def test_forward_mode_shows_its_own_kernel():
    f = lambda x: jax.jvp(lambda x: jx.ops.layer_norm(x, x[0], x[0]), (x,), (x,))
    assert ["jvp" in kernel.name for kernel in jx.explain(f, normal(8, 16)).kernels] == [
        False,
        True,
    ]


def lacking(x, out):
    out[...] = x[...].astype(jnp.float8_e4m3fn).astype(out.dtype)


def ordered(x, out):
    jx.atomic_add(out, jx.atomic_add(out, 0, 1.0).astype(int), x[jx.program_id(0)])


def dependent(x, out):
    out[jx.program_id(0)] = out[jx.program_id(0) // 2] + x[jx.program_id(0)]


def copying(x, out):
    step = lambda i, h: jnp.where(h[i] > 0, h.at[i].set(1.0), h) + h.at[i].set(2.0)[i + 1]
    out[...] = lax.fori_loop(0, 64, step, x[...])


def lonely(x, out):
    out[0] = lax.fori_loop(0, N, lambda i, c: jnp.exp(x[i] - c), 0.0)


@pytest.mark.parametrize(
    ("body", "grid", "operation", "reason"),
    [
        (lacking, (), "the dtype float8_e4m3fn", "runs on `xla`"),
        (ordered, N, "an atomic on `out`", "one after another"),
        (dependent, N, "a load from `out`", "run in order"),
        (copying, (), "an update in a loop", "each turn copies"),
        (lonely, (), "the body", "one thread"),
    ],
)
@pytest.mark.no_region
def test_slow_paths_of_kernels(body, grid, operation, reason):
    slow = jx.explain(jx.kernel(body, out_shape=X, grid=grid), X).slow_paths[0]
    assert (slow.operation, slow.line) == (operation, line_of(body, 1))
    assert reason in slow.reason and slow.advice


@pytest.mark.no_region
def test_a_callback_in_a_fused_loop():
    def f(x):
        return lax.fori_loop(0, 3, lambda _, x: jax.pure_callback(abs, x, x), x)

    (slow,) = jx.explain(jx.fuse(f), normal(4)).slow_paths
    assert (slow.operation, slow.line) == ("`pure_callback`", line_of(f, 1))


@pytest.mark.no_region
def test_plain_code_and_bad_input():
    assert "No kernel" in str(jx.explain(jnp.sin, X))
    with pytest.raises(TypeError, match="`f` must be a function"):
        jx.explain(X)
