"""`eqx.error_if` in fused code raises what `jit` raises, and other looks across a batch see it."""

import re
import runpy

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxext as jx
from tests.fusion.helpers import assert_same, check, is_compiled, normal

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def raised(f, *args):
    with pytest.raises(Exception, match="<<") as error:
        jax.block_until_ready(f(*args))
    return re.findall("<<(.*?)>>", str(error.value))[-1]


def same_error(f, *args, programs):
    assert jx.explain(jx.fuse(f), *args).kernels[0].programs == programs
    found = raised(jx.fuse(f), *args)
    assert found == raised(jax.jit(f), *args)
    return found


def starts(**cells):
    """Ones for many groups of programs, with other values at some positions such as `at7`."""
    x = np.ones(600, np.float32)
    x[[int(name[2:]) for name in cells]] = list(cells.values())
    return x


@pytest.mark.sampled
@pytest.mark.parametrize(
    "ending",
    [
        lambda last, path: jnp.stack([path.max(), last.max()])[0],
        lambda last, path: jnp.stack([path.max(), last.max()])[1],
        lambda last, path: jnp.concatenate([path[0], last])[:3],
    ],
)
def test_a_check_is_raised_whichever_result_is_used(ending):
    def run(c):
        step = lambda c, _: (c := eqx.error_if(c, c > 5, "<<large>>") * 0.9, c)
        return lax.scan(step, c, length=9)

    f = lambda x: ending(*jax.vmap(run)(x))
    check(f, starts(), programs=600)
    same_error(f, starts(at500=9), programs=600)


def test_the_earliest_failure_is_raised():
    def run(c):
        def step(c, _):
            c = eqx.error_if(c, c > 50, "<<large>>")
            return 2 * eqx.error_if(c, c < -50, "<<small>>"), None

        return lax.scan(step, c, length=5)[0]

    f = jax.vmap(run)
    assert same_error(f, starts(at0=9, at599=-30), programs=600) == "small"
    assert same_error(f, starts(at0=-9, at599=30), programs=600) == "large"
    assert same_error(f, starts(at0=-30, at599=30), programs=600) == "large"


@pytest.mark.parametrize(("steps", "programs"), [(None, 600), (3, 1)])
def test_the_message_is_chosen_by_the_whole_batch(steps, programs):
    def guard(c):
        which = (c > 100).astype(int)
        return eqx.branched_error_if(c, c < 0, which, ["<<first>>", "<<second>>"])

    def run(c):
        if steps:
            return lax.fori_loop(0, steps, lambda _, c: guard(c) * 1.1, c)
        return guard(lax.fori_loop(0, 9, lambda _, c: c * 1.1, c))

    assert same_error(jax.vmap(run), starts(at0=-1, at599=200), programs=programs) == "second"


def doubled(c):
    return lax.while_loop(lambda c: c < 1, lambda c: 2 * c, c)


@pytest.mark.slow
@pytest.mark.parametrize("bad", [dict(at7=0), dict(at0=0, at599=-1)])
def test_no_loop_runs_on_after_a_failed_check(bad):
    # In the second case, the element that would never end passes the check itself.
    guard = lambda x: eqx.error_if(x, x < 0 if len(bad) > 1 else x <= 0, "<<not positive>>")
    after = lambda x: doubled(guard(x))
    within = lambda x: lax.fori_loop(0, 3, lambda _, x: after(x) / 4, x)
    same_error(jax.vmap(after), starts(**bad), programs=600)
    same_error(jax.vmap(within), starts(**bad), programs=1)
    report = check(jax.vmap(within), starts(at3=0.01), programs=1)
    assert "`eqx.error_if`" in [x.operation for x in report.slow_paths]


def test_a_failed_check_ends_long_and_endless_loops():
    def long(x):
        inner = lambda x: lax.fori_loop(0, 10**9, lambda _, x: jnp.sin(x[::-1]), x)
        return lax.fori_loop(0, 10**9, lambda _, x: inner(eqx.error_if(x, x[0] > 2, "<<>>")), x)

    def endless(x):
        step = lambda x: eqx.error_if(x * 2, (x > 100).any(), "<<it has diverged>>")
        return lax.while_loop(lambda x: x[0] != 8, step, x)

    same_error(long, jnp.full(2, 3.0), programs=1)
    same_error(endless, jnp.full(2, 3.0), programs=1)
    assert is_compiled(jx.fuse(endless), jnp.ones(2))
    assert_same(jx.fuse(endless)(jnp.ones(2)), jnp.full(2, 8.0))


def test_an_element_that_has_left_a_loop_still_meets_its_check():
    def run(c):
        return lax.while_loop(lambda c: c < 4, lambda c: eqx.error_if(c, c > 8, "<<>>") + 1, c)

    same_error(jax.vmap(run), np.float32([9] * 300 + [1] * 300), programs=1)


def test_a_check_whose_value_is_not_used_is_dropped():
    def step(_, c):
        eqx.error_if(c, c > 5, "unused")
        return c * 0.9

    check(jax.vmap(lambda c: lax.fori_loop(0, 3, step, c)), starts(at7=9), programs=600)


def test_a_check_in_a_gradient_and_on_each_device():
    step = lambda _, c: jnp.sin(eqx.error_if(c, c > 5, "<<large>>"))
    f = jax.vmap(lambda c: lax.fori_loop(0, 3, step, c))
    assert raised(jax.grad(lambda x: jx.fuse(f)(x).sum()), starts(at7=9)) == "large"
    mesh = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,))
    specs = dict(mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"), check_vma=False)
    sharded = jax.jit(jax.shard_map(jx.fuse(f), **specs))
    assert is_compiled(sharded, starts())
    assert_same(sharded(starts()), f(starts()))
    assert raised(sharded, starts(at0=9, at599=9)) == "large"


def test_a_check_that_gives_nan_does_so_for_the_whole_batch():
    step = lambda _, c: eqx.error_if(c, c > 5, "", on_error="nan") * 0.9
    f = jax.vmap(lambda c: lax.fori_loop(0, 3, step, c))
    check(f, starts(at7=9), programs=1)


SCRIPT = """
import equinox as eqx, jax, jax.numpy as jnp

def step(_, x):
    return jnp.where(eqx.internal.unvmap_any(x[0] > 2), x / 2, x[::-1] * 1.1)

run = jax.vmap(lambda x: jax.lax.fori_loop(0, 9, step, x))
"""


@pytest.mark.parametrize("path", ["mine/model.py", "diffrax/_integrate.py"])
def test_a_look_across_the_batch_for_a_value_sees_all_of_it(tmp_path, path):
    (script := tmp_path / path).parent.mkdir()
    script.write_text(SCRIPT)
    check(runpy.run_path(script)["run"], normal(300, 2), programs=1)


@pytest.mark.parametrize(("kind", "steps"), [("lax", None), ("checkpointed", 9), ("bounded", 32)])
def test_equinoxs_while_loop_is_cut(kind, steps):
    def run(x):
        going, step = lambda x: x < 9, lambda x: x * 1.3
        return eqx.internal.while_loop(going, step, x, kind=kind, max_steps=steps)

    check(jax.vmap(run), 1 + abs(normal(300)), programs=300)
