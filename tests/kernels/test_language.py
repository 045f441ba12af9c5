"""Kernels as people write them, against plain JAX in value and in both modes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxext as jx
from tests.kernels.helpers import (
    as_kernel,
    assert_close,
    assert_same_function,
    compiled,
    everywhere,
    f32,
    i32,
    normal,
    run,
)

ROW = jx.BlockSpec((None,), lambda i: i)


@everywhere
def test_csr_row_means(backend):
    starts, columns = np.array([0, 3, 3, 4, 9]), np.array([0, 2, 4, 1, 0, 1, 2, 3, 4])
    rows = np.repeat(np.arange(4), np.diff(starts))

    @jx.kernel(out_shape=f32(4), grid=4, out_specs=ROW, backend=backend)
    def spmv(values, x, scale, starts, columns, out):
        low, high = starts[jx.program_id(0)], starts[jx.program_id(0) + 1]
        term = lambda j: values[j] * x[columns[j]] * (scale[...] / (high - low))
        out[...] = lax.fori_loop(low, high, lambda j, total: total + term(j), 0.0)

    def plain(values, x, scale):
        return jnp.zeros(4).at[rows].add(values * x[columns] * scale / np.diff(starts)[rows])

    args = normal(9), normal(5), np.float32(2)
    assert_same_function(lambda *args: spmv(*args, starts, columns), plain, *args)


@everywhere
def test_newton_iteration(backend):
    @jx.kernel(out_shape=f32(3), grid=3, in_specs=ROW, out_specs=ROW, backend=backend)
    def root(a, out):
        far = lambda x: jnp.abs(x * x - a[...]) > 1e-6 * a[...]
        out[...] = lax.while_loop(far, lambda x: (x + a[...] / x) / 2, a[...] + 1)

    assert_same_function(root, jnp.sqrt, np.array([0.3, 2, 1e4], np.float32))


@pytest.mark.sampled
@everywhere
@pytest.mark.parametrize("moves", [False, True])
def test_a_while_loop_whose_limit_is_in_a_ref(backend, moves):
    @jx.kernel(out_shape=f32(3), grid=3, in_specs=[None, ROW], out_specs=ROW, backend=backend)
    def product(x, count, out):
        def step(state):
            if moves:
                count[...] -= 1
            return state[0] + 1, state[1] * x[state[0]]

        out[...] = lax.while_loop(lambda s: count[...] + 1 > s[0], step, (np.int32(1), 1.0))[1]

    counts, lengths = np.array([4, -2, 3], np.int32), [2, 0, 2] if moves else [4, 0, 3]
    plain = lambda x: jnp.stack([x[1 : 1 + n].prod() for n in lengths])
    assert_same_function(lambda x: product(x, counts), plain, normal(6))
    assert ("conditional" in product.source(normal(6), counts, backend="debug")) == moves


@compiled
def test_tiled_matmul_with_ragged_edges(backend):
    @jx.kernel(
        out_shape=f32(10, 21),
        grid=(3, 2, 3),
        in_specs=[
            jx.BlockSpec((4, 5), lambda i, j, k: (i, k)),
            jx.BlockSpec((5, 16), lambda i, j, k: (k, j)),
        ],
        out_specs=jx.BlockSpec((4, 16), lambda i, j, k: (i, j)),
        backend=backend,
    )
    def matmul(a, b, out):
        out[...] += jx.dot(a[...], b[...])

    assert_same_function(matmul, jnp.matmul, normal(10, 13), normal(13, 21))


@compiled
def test_blockwise_attention_in_scratch(backend):
    queries, keys = (
        jx.BlockSpec((4, 8), pick) for pick in (lambda i, j: (i, 0), lambda i, j: (j, 0))
    )

    @jx.kernel(
        out_shape=f32(10, 8),
        grid=(3, 3),
        in_specs=[queries, keys, keys],
        out_specs=queries,
        scratch_shapes=[f32(4, 1), f32(4, 1), f32(4, 8)],
        sequential=1,
        backend=backend,
    )
    def attention(q, k, v, out, top, weight, total):
        j = jx.program_id(1)
        jx.store(top, ..., -jnp.inf, mask=j == 0)
        scores = jnp.where(j * 4 + jnp.arange(4) < 11, q[...] @ k[...].T, -jnp.inf)
        new = jnp.maximum(top[...], scores.max(1, keepdims=True))
        p, fade = jnp.exp(scores - new), jnp.exp(top[...] - new)
        weight[...] = weight[...] * fade + p.sum(1, keepdims=True)
        total[...], top[...] = total[...] * fade + p @ v[...], new

        @jx.when(j == jx.num_programs(1) - 1)
        def _():
            out[...] = total[...] / weight[...]

    plain = lambda q, k, v: jax.nn.softmax(q @ k.T) @ v
    assert_same_function(attention, plain, normal(10, 8), normal(11, 8, seed=3), normal(11, 8))


@compiled
def test_pytrees_closures_and_static_keywords(backend):
    def fn(tree, table):
        @jx.kernel(out_shape=lambda tree, power: {"y": tree["x"]}, backend=backend)
        def kernel(tree, out, *, power):
            out["y"][...] = tree["x"][...] ** power * table + tree["rest"][0][...]

        return kernel(tree, power=3)

    plain = lambda tree, table: {"y": tree["x"] ** 3 * table + tree["rest"][0]}
    assert_same_function(fn, plain, {"x": normal(5), "rest": [normal()]}, normal(5, seed=4))


@compiled
def test_a_ref_is_updated_in_place(backend):
    @jx.kernel(out_shape=(), grid=3, backend=backend)
    def scale(x, state):
        state[jx.program_id(0)] *= x[jx.program_id(0)]

    def fn(x, start):
        state = jax.new_ref(start)
        scale(x, state)
        scale(x, state)
        return state[...]

    assert_same_function(fn, lambda x, start: start * x * x, normal(3), normal(3, seed=4))


@everywhere
@pytest.mark.parametrize("programs, size", [(0, 0), (0, 3), (2, 0)])
def test_empty_grids_and_arrays(backend, programs, size):
    @jx.kernel(out_shape=lambda x: (x, f32()), grid=programs, backend=backend)
    def kernel(x, out, total):
        jx.atomic_add(out, ..., jnp.cumsum(x[...]))
        jx.atomic_add(total, ..., x[...].sum() + 1)

    plain = lambda x: (programs * jnp.cumsum(x), programs * (x.sum() + 1))
    assert_same_function(kernel, plain, normal(size))


ACTIVATIONS = """
    celu elu gelu glu hard_sigmoid hard_silu hard_tanh leaky_relu log_sigmoid log_softmax logsumexp
    mish relu relu6 selu sigmoid silu soft_sign softmax softplus sparse_plus sparse_sigmoid
    squareplus standardize tanh
"""


def test_activations():
    def fn(x):
        found = {name: getattr(jax.nn, name)(x) for name in ACTIVATIONS.split()}
        found["exact gelu"] = jax.nn.gelu(x, approximate=False)
        found["log1mexp"] = jax.nn.log1mexp(x * x + 0.1)
        found["one_hot"] = jax.nn.one_hot(x.argmax(), len(x)) * x
        return found

    x = np.concatenate([3 * normal(14), [0, 1, -1, 6, 40, -40]], dtype=np.float32)
    assert_same_function(as_kernel(fn, "cpu"), fn, x)


def test_gradients_of_expanded_operations():
    def fn(x):
        at = np.array([2, 0, 2])
        return [
            [jnp.sort(x), lax.top_k(x, 2)[0], jnp.cumsum(x, 1), jnp.cumprod(x, 0), x.prod(1)],
            [x[at], x.at[at].add(x), x.at[at].max(2 * x), jnp.pad(x, 1), jnp.clip(x, -0.5, 0.5)],
            [jnp.einsum("ij,kj->ik", x, x), lax.erf(x), lax.lgamma(x * x + 1), jnp.hypot(x, 2)],
        ]

    assert_same_function(as_kernel(fn, "cpu"), fn, normal(3, 5))


@pytest.mark.slow
@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_samplers(make_key):
    random, shape = jax.random, (9,)

    def smooth(x, key):
        if make_key is random.PRNGKey:
            return x * random.normal(random.fold_in(key, 3), shape)
        samplers = random.normal, random.uniform, random.exponential, random.gumbel, random.laplace
        return [
            *(x * sample(key, shape) for sample in samplers),
            jnp.where(random.bernoulli(random.split(key)[1], 0.5, shape), x, 0),
            random.truncated_normal(key, -1 - x * x, 1.0, shape),
            random.uniform(key, shape, minval=x, maxval=5),
            x[random.randint(key, shape, 0, 9)] + x[random.categorical(key, x, shape=shape)],
            random.permutation(key, x) + random.choice(key, x, shape),
        ]

    key = make_key(7)
    kernel = as_kernel(smooth, "cpu")
    assert_same_function(lambda x: kernel(x, key), lambda x: smooth(x, key), normal(9))


def test_an_operation_that_cpu_lacks_runs_on_xla_with_its_line():
    fn = lambda x: jnp.arcsin(1j * x).imag
    x = normal(131) / 9
    with pytest.warns(UserWarning, match=f"`asin` .*at {__file__}:{fn.__code__.co_firstlineno}"):
        assert_close(run(as_kernel(fn, None), x), np.arcsinh(x))


@compiled
def test_custom_rules_are_followed(backend):
    clipped = jax.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, ct: (ct - ct.mean(),))
    rounded = jax.custom_jvp(lambda x: jnp.round(x))
    rounded.defjvps(lambda dx, y, x: 3 * dx)

    def fn(x):
        return jnp.where(jnp.arange(5) < 3, rounded(clipped(x * x)) * x, 0)

    gradient = lambda fn: run(jax.grad(lambda x: fn(x).sum()), normal(5))
    assert_close(gradient(as_kernel(fn, backend)), gradient(fn))


@pytest.mark.parametrize("where", ["function", "rule"])
def test_program_id_inside_a_custom_rule_is_refused(where):
    position = lambda here: jx.program_id(0) if where == here else 1
    scaled = jax.custom_jvp(lambda x: x * position("function"))
    scaled.defjvps(lambda dx, y, x: dx * position("rule"))

    @jx.kernel(out_shape=f32(3), grid=3, in_specs=ROW, out_specs=ROW)
    def kernel(x, out):
        out[...] = scaled(x[...])

    with pytest.raises(NotImplementedError, match="pass the result as an argument"):
        jax.make_jaxpr(jax.grad(lambda x: kernel(x).sum()))(normal(3))


@everywhere
def test_a_lock(backend):
    @jx.kernel(out_shape=(f32(), i32()), grid=40, in_specs=ROW, backend=backend)
    def product(x, out, lock):
        lax.while_loop(lambda old: old != 0, lambda _: jx.atomic_cas(lock, 0, 1), 1)
        out[...] = (out[...] + 1) * (x[...] + 1) - 1
        jx.atomic_xchg(lock, ..., 0)

    x = normal(40) / 10
    assert_same_function(lambda x: product(x)[0], lambda x: jnp.prod(x + 1) - 1, x)


def compact(backend):
    """Each program takes two slots from a counter, so the order of the results is not fixed."""

    @jx.kernel(out_shape=(f32(12), i32(12), i32()), grid=6, backend=backend)
    def kernel(x, values, origins, counter):
        for i in (jx.program_id(0), jx.program_id(0) + 6):
            slot = jx.atomic_add(counter, ..., 1)
            values[slot], origins[slot] = x[i] ** 2, i

    return kernel


@everywhere
def test_the_gradient_follows_the_slots_that_a_counter_gave(backend):
    def fn(x, weights):
        values, pull_back, origins = jax.vjp(lambda x: compact(backend)(x)[:2], x, has_aux=True)
        return values, origins, pull_back(weights)[0]

    x, weights = normal(12), normal(12, seed=1)
    values, origins, gradient = run(fn, x, weights)
    assert sorted(origins.tolist()) == list(range(12))
    assert_close([values, gradient[origins]], [x[origins] ** 2, 2 * x[origins] * weights])


@compiled
def test_a_recomputed_kernel_takes_the_same_slots(backend):
    kernel = compact(backend)
    recomputed = jax.custom_vjp(kernel)
    recomputed.defvjp(lambda x: (kernel(x), x), lambda x, ct: jax.vjp(kernel, x)[1](ct))

    def loss(x):
        values, origins, _ = recomputed(x)
        return (values * origins).sum()

    x = normal(12)
    assert_close(run(jax.grad(loss), x), 2 * x * np.arange(12))


@pytest.mark.sampled
@compiled
@pytest.mark.parametrize("op", ["max", "min"])
@pytest.mark.parametrize(
    "prepare", [lambda x: x, lambda x: x / 4 * 3 + 1], ids=["read", "computed"]
)
def test_extremes_share_ties_between_programs(backend, op, prepare):
    at = np.array([0, 1, 0, 2, 1, 0, 2, 2, 3, 0, 1, 3])

    @jx.kernel(out_shape=f32(5), grid=3, input_output_aliases={1: 0}, backend=backend)
    def kernel(x, _, at, out):
        lanes = jx.ds(jx.program_id(0) * 4, 4)
        getattr(jx, f"atomic_{op}")(out, at[lanes], prepare(x[lanes]))

    x = np.array([4, 0, 4, -8, 0, 4, -8, 8, 4, -4, 0, 8], np.float32)
    start = prepare(np.array([0, 0, 4, 8, 1], np.float32))
    plain = lambda x, start: getattr(start.at[at], op)(prepare(x))
    assert_same_function(lambda x, start: kernel(x, start, at), plain, x, start)


@compiled
def test_a_tie_is_even_where_lanes_are_known_to_share_a_cell(backend):
    block = jx.BlockSpec((2,), lambda i: i)

    @jx.kernel(out_shape=f32(1), grid=2, in_specs=block, backend=backend)
    def best(x, out):
        jx.atomic_max(out, jnp.zeros(2, int), x[...])

    gradient = run(jax.grad(lambda x: best(x)[0]), np.array([5.0, 5, 5, 1]))
    assert_close(gradient, np.array([1, 1, 1, 0]) / 3)


@compiled
def test_a_clipped_gradient_is_clipped_in_each_iteration(backend):
    clipped = jax.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, ct: (jnp.clip(ct, -1, 1),))
    fn = lambda w: lax.fori_loop(0, 4, lambda i, total: total + 3 * clipped(w), 0 * w)
    assert run(jax.grad(as_kernel(fn, backend)), 1.0) == jax.grad(fn)(1.0) == 4


@pytest.mark.parametrize("low, high", [(-(2**30), 2**30), (-(2**31), 2**31 - 1), (5, -(2**31))])
def test_loop_bounds_far_apart(low, high):
    @jx.kernel(out_shape=i32(), backend="cpu")
    def last(low, high, out):
        out[...] = lax.fori_loop(low[...], high[...], lambda i, _: i, 7)

    assert last(low, high) == (high - 1 if high > low else 7)


X = np.array([1, 2, 3, 4], np.float32)


@everywhere
def test_dots(backend):
    @jx.kernel(out_shape=(i32(1, 1), f32(3, 1)), backend=backend)
    def dots(a, b, c, d, exact, narrow):
        exact[...], narrow[...] = jx.dot(a[...], b[...]), jx.dot(c[...], d[...])

    found = run(dots, np.array([[16777217]]), np.array([[1]]), np.ones((3, 3)), np.ones((3, 1)))
    assert [x.tolist() for x in found] == [[[16777217]], [[3], [3], [3]]]


@everywhere
def test_debug_print(backend, capfd):
    @jx.kernel(out_shape=f32(), grid=2, backend=backend)
    def talk(x, out):
        jx.debug_print("{{a}} {}", 3)

        @jx.when(jx.program_id(0) == 1)
        def _():
            jx.debug_print('%s %n "\\', x[...], x[0] > 0)
            lax.fori_loop(0, x[1].astype(int), lambda i, _: jx.debug_print("{:.1f}", x[i]), None)

    jax.block_until_ready(run(talk, X))
    jax.effects_barrier()
    lines = ["{a} 3", "{a} 3", '%s %n "\\ [1. 2. 3. 4.] True', "1.0", "2.0"]
    assert capfd.readouterr().out.splitlines() == lines
