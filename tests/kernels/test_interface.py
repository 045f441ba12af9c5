"""What a kernel takes and returns."""

import collections
import dataclasses
import functools
import gc
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxext as jx
from tests.kernels.helpers import everywhere, f32, run

Type = jax.ShapeDtypeStruct
X = np.arange(1.0, 5.0, dtype=np.float32)


@pytest.fixture(params=["cpu", "xla", "debug"])
def backend(request):
    with jx.use_backend(request.param):
        yield request.param


@jx.kernel(out_shape=lambda x, **_: x)
def scale(x, out, *, by=2):
    out[...] = x[...] * by


def test_pytrees():
    Pair = collections.namedtuple("Pair", "total product")
    layer = eqx.nn.Linear(4, 4, key=jax.random.key(0))

    @jx.kernel(
        out_shape=lambda layer, data: [Pair(data["x"], data["x"]), {"none": None}],
        grid=2,
        in_specs=(None, {"x": None, "y": jx.BlockSpec((2,), lambda i: i)}),
        out_specs=[jx.BlockSpec((2,), lambda i: i), None],
    )
    def f(layer, data, pair, nothing):
        rows = jx.ds(2 * jx.program_id(0), 2)
        pair.total[...] = layer.weight[rows] @ data["x"][...] + layer.bias[rows]
        pair.product[...] = data["x"][rows] * data["y"][...]

    pair, nothing = f(layer, {"x": X, "y": -X})
    assert type(pair) is Pair and nothing == {"none": None}
    assert_allclose(pair.total, layer(X), rtol=1e-6)
    assert_array_equal(pair.product, -X * X)
    grads = eqx.filter_grad(lambda layer: f(layer, {"x": X, "y": X})[0].total.sum())(layer)
    assert_array_equal(grads.weight, np.tile(X, (4, 1)))


def test_python_and_numpy_arguments():
    assert scale(1.5) == 3 and scale(np.float64(1.5)).dtype == np.float32
    assert_array_equal(scale(np.arange(3)), np.int32([0, 2, 4]), strict=True)


def test_closed_over_arrays_and_tracers(backend):
    table = jnp.array([3, 0, 0, 1])

    def f(x, weights, shift):
        def body(x, out):
            i = jx.program_id(0)
            out[i] = x[...] * weights[i] + shift + jnp.asarray(X)[i]

        spec = jx.BlockSpec((None,), lambda i: table[i])
        return jx.kernel(body, out_shape=x, grid=4, in_specs=spec)(x) @ X

    plain = lambda x, weights, shift: (x[table] * weights + shift + X) @ X
    args = jnp.asarray(X), jnp.asarray(-X), jnp.float32(0.5)
    assert f(*args) == plain(*args)
    found, wanted = (jax.jit(jax.grad(g, (0, 1, 2)))(*args) for g in (f, plain))
    jax.tree.map(assert_array_equal, found, wanted)


def test_an_index_map_may_read_an_argument():
    specs = lambda x, order: (jx.BlockSpec((None,), lambda i: (3 - order)[i]), None)

    @jx.kernel(out_shape=lambda x, order: x, grid=4, in_specs=specs)
    def permute(x, order, out):
        out[jx.program_id(0)] = x[...]

    for order in (np.array([2, 0, 3, 1]), np.array([0, 1, 2, 3])):
        assert_array_equal(permute(X, order), X[3 - order])


@jx.kernel(out_shape=lambda x, total: x)
def exchange(x, total, old):
    old[...] = total[...]
    total[...] = total[...] * x[...] + 1


def test_ref_arguments_are_updated_in_place(backend):
    total = jax.new_ref(jnp.asarray(X))
    assert_array_equal(exchange(X, total), X)
    assert_array_equal(jax.jit(exchange)(X, total), X * X + 1)
    assert_array_equal(jax.jit(lambda: exchange(0 * X, total))(), (X * X + 1) * X + 1)
    assert_array_equal(total[...], np.ones(4))


def test_gradients_through_refs():
    def run(step, x, start):
        total = jax.new_ref(start)
        return (step(x, total) + step(2 * x, total) * total[...]).sum()

    def closing(x, total):
        def body(x, old):
            old[...] = total[...]
            total[...] = total[...] * x[...] + 1

        return jx.kernel(body, out_shape=x)(x)

    def plain(x, total):
        old = total[...]
        total[...] = old * x + 1
        return old

    grad = lambda step: jax.grad(functools.partial(run, step), (0, 1))
    wanted = grad(plain)(X, -X)
    for step in (exchange, closing):
        assert_allclose(grad(step)(X, -X), wanted)
        batch = jax.jit(jax.vmap(grad(step)))(np.stack([X, X]), np.stack([X, -X]))
        assert_allclose([part[1] for part in batch], wanted)


def test_one_ref_by_two_names():
    ref = jax.new_ref(jnp.asarray(X))

    def body(first, second, out):
        first[...] += 1
        ref[...] *= 2
        out[...] = second[...]

    kernel = jx.kernel(body, out_shape=X)
    assert_array_equal(kernel(ref, ref), 2 * X + 2)
    assert_array_equal(ref[...], 2 * X + 2)
    assert_array_equal(kernel(jax.new_ref(jnp.zeros(4)), jax.new_ref(jnp.ones(4))), np.ones(4))


def test_the_callers_arrays_never_change(backend):
    def body(x, start, out):
        x[...] += 100
        out[...] += x[...]

    x, start = jnp.asarray(X), jnp.asarray(-X)
    kernel = jx.kernel(body, out_shape=X, input_output_aliases={1: 0})
    assert_array_equal(kernel(x, start), np.full(4, 100))
    assert_array_equal(kernel(x, x), 2 * X + 100)
    assert_array_equal([x, start], [X, -X])
    grads = jax.grad(lambda x, start: kernel(x, start) @ X, (0, 1))(x, start)
    assert_array_equal(grads, [X, X])


@pytest.mark.sampled
def test_prng_keys(backend):
    keys, outer = jax.random.split(jax.random.key(1), 3), jax.random.key(2)
    spec = jx.BlockSpec((None,), lambda i: i)

    @jx.kernel(out_shape=lambda keys, x: (x, keys), grid=3, in_specs=spec, out_specs=spec)
    def noise(key, x, out, following):
        following[...] = jax.random.fold_in(key[...], 1)
        out[...] = x[...] * (jax.random.uniform(key[...]) + jax.random.uniform(outer))

    wanted = jax.vmap(jax.random.uniform)(keys) + jax.random.uniform(outer)
    out, pull, following = jax.vjp(lambda x: noise(keys, x), X[:3], has_aux=True)
    assert_allclose([out, *pull(jnp.ones(3))], [X[:3] * wanted, wanted], rtol=1e-6)
    assert (following == jax.vmap(jax.random.fold_in, (0, None))(keys, 1)).all()


def test_static_keywords():
    @jx.kernel(
        out_shape=lambda x, self: Type((len(self),), x.dtype), grid=lambda x, self: len(self)
    )
    def pick(x, out, *, self):
        out[jx.program_id(0)] = x[0] / jnp.asarray(self, x.dtype)[jx.program_id(0)]

    for values in [(0.0,), (-0.0,), [1, 2], [1, 4], np.array([8.0]), np.array([2.0])]:
        assert_array_equal(pick(X, self=values), 1 / jnp.asarray(values, np.float32))


def test_empty_grids_and_arrays(backend):
    @jx.kernel(
        out_shape=lambda x, start: (x, start),
        grid=lambda x, start: jx.cdiv(len(x), 2),
        in_specs=(jx.BlockSpec((2,), lambda i: i), None),
        out_specs=(jx.BlockSpec((2,), lambda i: i), None),
        input_output_aliases={1: 1},
    )
    def f(x, _, out, total):
        out[...] = x[...] ** 2
        jx.atomic_add(total, ..., x[...].sum())

    (out, total), pull = jax.vjp(f, X[:0], jnp.float32(3))
    assert out.shape == (0,) and total == 3
    assert [x.tolist() for x in pull((out, total))] == [[], 3]
    assert scale(np.zeros((3, 0), np.float32)).shape == (3, 0)
    assert jx.kernel(lambda x: None, out_shape=())(X) == ()


def test_x64(backend):
    x = np.array([1 + 2.0**-40])
    assert scale(x).dtype == np.float32
    with jax.enable_x64(True):
        assert_array_equal(scale(x), 2 * x, strict=True)
        assert_array_equal(jax.grad(lambda x: scale(x) @ x)(x), 4 * x, strict=True)
        assert scale(np.array([2**40]))[0] == 2**41


def test_at_compile_time():
    def f():
        with jax.ensure_compile_time_eval():
            return float(anew(X, 3.0)[1])

    assert jax.jit(f)() == 12


def test_a_kernel_may_call_another():
    def body(x, out):
        out[...] = scale(x[...]) * x[...]

    outer = jx.kernel(body, out_shape=X, backend="xla")
    assert_array_equal(jax.value_and_grad(lambda x: outer(x).sum())(X)[1], 4 * X)


def test_source():
    assert "define" in scale.source(X) and "stablehlo" in scale.source(X, backend="xla")
    assert "mul" in scale.source(Type((4,), np.float32), backend="debug", by=3)
    assert "-7" in scale.source(X, backend="debug", by=-7)
    with jx.use_backend("xla"):
        assert "stablehlo" in exchange.source(X, jax.new_ref(jnp.asarray(X)))


def test_the_printed_jaxpr_shows_the_body():
    @jx.kernel(out_shape=X, grid=4)
    def tally(x, out):
        jx.atomic_add(out, x[jx.program_id(0)].astype(int), 1.0, mask=x[0] > 0)

    text = str(jax.make_jaxpr(tally)(X))
    assert all(word in text for word in ("kernel_call", "tally", "atomic_rmw", "mask=", "(4,)"))
    assert "kernel_tangent" in str(jax.make_jaxpr(lambda x: jax.jvp(scale, (x,), (x,)))(X))


@pytest.fixture
def compilations():
    events = []

    def listen(event, *args, **kwargs):
        events.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


def anew(x, weights, power=2, first=jnp.abs):
    def body(x, out):
        out[...] = first(x[...]) ** power * weights

    spec = jx.BlockSpec((2,), lambda i: (i,))
    return jx.kernel(body, out_shape=x, grid=2, in_specs=[spec], out_specs=spec)(x)


def test_a_kernel_made_for_each_call_compiles_once(compilations):
    x, weights = jnp.asarray(X), [jnp.asarray(np.float32(k)) for k in range(4)]
    both = lambda w: (anew(x, w, first=jax.nn.relu), jax.vjp(anew, x, w)[1](x)[0])
    both(weights[0])
    assert compilations
    compilations.clear()
    results = [both(w) for w in weights]
    assert not compilations
    assert_array_equal(results, [[k * X**2] * np.array([[1], [2]]) for k in range(4)])
    assert_array_equal(anew(x, weights[1], power=3), X**3)


def test_kernels_that_differ_only_in_a_derivative_rule_keep_their_own():
    for slope in (2.0, 3.0):
        first = jax.custom_jvp(lambda x: x)
        first.defjvp(lambda xs, dots, slope=slope: (xs[0], slope * dots[0]))
        f = functools.partial(anew, weights=1.0, power=1, first=first)
        assert_array_equal([f(X), jax.jvp(f, (X,), (X,))[1]], [X, slope * X])


def test_a_kernel_is_traced_once_for_each_signature():
    traces = []
    kernel = jx.kernel(lambda x, out: traces.append(x.shape), out_shape=X)
    ref = jax.new_ref(jnp.zeros(2))
    for x in (X, X + 1, X[:3], X, ref, ref):
        kernel(x)
    assert traces == [(4,), (3,), (2,)]


def test_a_dropped_kernel_frees_what_it_closed_over():
    weights = jnp.arange(2.0) + 1
    alive = weakref.ref(weights)
    anew(X, weights)
    del weights
    gc.collect()
    assert alive() is None


bf16 = jnp.bfloat16


@everywhere
def test_a_python_scalar_stays_weak(backend):
    def body(x, s, out, other):
        out[...], other[...] = x[...] * s[...], x[...] * jx.load(s, ...)

    x = jnp.ones(2, bf16)
    for dtype in (bf16, np.float32):  # The second counts on the scalar's width.
        out = jax.ShapeDtypeStruct((2,), dtype)
        for found in run(jx.kernel(body, out_shape=(out, out), backend=backend), x, 2.0):
            assert found.dtype == dtype and found.tolist() == [2, 2]


@dataclasses.dataclass(frozen=True)
class Boxed:
    value: float


@pytest.mark.parametrize(
    "wrap", [np.float32, np.float16, bf16.dtype.type, float, Boxed, lambda x: (np.float32(x),)]
)
def test_keywords_that_are_equal_but_differ(wrap):
    @jx.kernel(out_shape=f32())
    def divide(x, out, *, by):
        out[...] = x[...] / np.float32(getattr(by, "value", by)).reshape(())

    assert [divide(1.0, by=wrap(zero)) for zero in (0.0, -0.0)] == [np.inf, -np.inf]
