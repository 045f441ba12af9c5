from xml.etree import ElementTree

import equinox as eqx
import equinox.internal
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


@pytest.mark.no_region
def test_every_blocker_the_costliest_first():
    def cheap(_, x):
        return jax.pure_callback(abs, x, x)

    def costly(_, y):
        jax.debug.print("{}", y[0])
        return jnp.sin(y[:, ::-1]) + jnp.arcsin(1j * y[0]).imag

    f = jx.fuse(lambda y: (lax.fori_loop(0, 3, cheap, y[0]), lax.fori_loop(0, 999, costly, y)))
    report = jx.explain(f, normal(4096, 2))
    lines = [line_of(costly, 1), line_of(costly, 2), line_of(cheap, 1)]
    assert [x.line for x in report.slow_paths] == lines
    first, second, third = report.slow_paths
    assert (first.operation, second.operation[:6]) == ("`jax.debug.print`", "`asin`")
    assert first.seconds == second.seconds > third.seconds and "× as fast" in str(first)


@pytest.mark.by_estimates
def test_one_program_has_its_gain_and_no_complaint():
    def f(a):
        return lax.fori_loop(0, 10**5, lambda _, a: jnp.linalg.inv(a) + jnp.eye(3), a)

    report = jx.explain(jx.fuse(f), normal(3, 3))
    assert report.kernels[0].speedup > 3 and report.speedup > 3 and not report.slow_paths
    assert "× as fast as XLA" in str(report) and "`x`" not in str(report)


def test_a_line_inside_a_library_becomes_that_of_the_call():
    def f(y):
        return jax.vmap(
            lambda y: eqx.internal.while_loop(lambda y: y[0] < 9, jnp.exp, y, kind="lax")
        )(y)

    (kernel,) = jx.explain(jx.fuse(f), normal(64, 2)).kernels
    assert kernel.source.startswith(__file__)


def test_a_report_is_a_table_in_a_notebook():
    def f(y):
        return swings(1.0, y), lax.fori_loop(0, 3, lambda _, x: jax.pure_callback(abs, x, x), y)

    f.__name__ = "<b>"
    page = ElementTree.fromstring(f"<p>{jx.explain(jx.fuse(f), normal(64, 2))._repr_html_()}</p>")
    assert [table.find("tbody/tr/td").text for table in page.iter("table")] == [
        "<b>",
        "`pure_callback`",
    ]


def test_a_number_that_keeps_changing():
    f, y = jx.fuse(lambda y, *, rate: swings(rate, y)), normal(8, 2)
    for rate in 1.0, 2.0, 3.0, 1.0:
        f(y, rate=rate)
    with pytest.warns(UserWarning, match=r"`kwargs\['rate'\]` is a Python number.*jnp.asarray"):
        f(y, rate=4.0)
    f(y, rate=5.0)


@pytest.mark.no_region
def test_a_method_that_stores_its_results():
    class Sampler:
        def run(self, y):
            self.draws = swings(1.0, y)

    with pytest.warns(UserWarning, match="run runs a loop and returns no array.*fuse_all"):
        jx.fuse(Sampler().run)(normal(8, 2))


@pytest.mark.by_estimates
def test_a_part_that_pays_only_by_itself():
    part = jx.fuse(lambda x: jnp.exp(-((x[:, None] - x) ** 2)).sum(1))
    f, x = jx.fuse(lambda x, w: (part(x), w @ w)), jax.ShapeDtypeStruct((1000,), jnp.float32)
    w = jax.ShapeDtypeStruct((4096, 4096), jnp.float32)
    assert jax.jit(f).lower(x, w).as_text().count("jaxext_kernel") == 1
    assert len(jx.explain(f, x, w).kernels) == 1
