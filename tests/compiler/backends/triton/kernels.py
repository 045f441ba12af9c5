"""Small kernels that between them reach every path of the code generator."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxext as jx
from tests.compiler.backends.programs import spec, with_gradient

rng = np.random.default_rng(0)
CASES = {}


def normal(*shape, dtype=np.float32):
    return rng.normal(size=shape).astype(dtype)


def integers(high, *shape):
    return rng.integers(0, high, shape).astype(np.int32)


def on_tiles(fn):
    """A kernel with one program, which applies a function that returns a list of arrays."""

    def body(inputs, outputs):
        for out, x in zip(outputs["all"], fn(*(ref[...] for ref in inputs)), strict=False):
            out[...] = x

    kernel = jx.kernel(
        body, out_shape=lambda xs: {"all": jax.eval_shape(fn, *xs)}, name=fn.__name__
    )
    return lambda *args: kernel(args)["all"]


def case(*args, name=None, wrap=lambda fn: fn):
    def register(fn):
        CASES[name or fn.__name__] = wrap(fn), args
        return fn

    return register


def _pairs(values, dtype):
    values = np.array(values).astype(dtype)
    return np.repeat(values, len(values)), np.tile(values, len(values))


def float_functions(x, y):
    unary = "abs ceil cos exp expm1 floor is_finite log log1p neg rsqrt sign sin sqrt tanh"
    binary = "add sub mul div rem max min pow atan2 eq ne lt le gt ge"
    return [
        *(getattr(lax, name)(x) for name in unary.split()),
        *(getattr(lax, name)(x, y) for name in binary.split()),
        *(x.astype(dtype) for dtype in (bool, np.int8, np.uint16, np.int32, np.uint32, np.float16)),
        jnp.round(x),
        x * 0.1,
        jnp.signbit(jnp.where(x > 0, -0.0, 0.0).astype(x.dtype)),
    ]


def integer_functions(x, y):
    unary = "clz population_count sign bitwise_not neg"
    binary = """add sub mul div rem max min lt ge bitwise_and bitwise_or bitwise_xor shift_left
        shift_right_logical shift_right_arithmetic"""
    return [
        *(getattr(lax, name)(x) for name in unary.split()),
        *(getattr(lax, name)(x, y) for name in binary.split()),
        *(x.astype(dtype) for dtype in (bool, np.uint8, np.int32, np.float32, jnp.bfloat16)),
        jnp.abs(x),
    ]


def reductions(x):
    fns = [jnp.max, jnp.min, functools.partial(jnp.sum, dtype=x.dtype), jnp.argmax]
    fns += [functools.partial(jnp.prod, dtype=x.dtype)]
    if x.dtype.kind in "biu":
        fns += [
            lambda x, axis: lax.reduce_xor(x, [axis]),
            lambda x, axis: lax.reduce_and(x, [axis]),
        ]
    return [fn(x, axis=k % 2) for k, fn in enumerate(fns)] + [x.max()]


for _dtype in map(np.dtype, (np.float32, np.float64, jnp.bfloat16)):
    _values = [0, -1.5, 2.5, 0.25, 300, np.inf, -np.inf, np.nan, -7]
    case(*_pairs(_values, _dtype), name=f"functions of {_dtype}", wrap=on_tiles)(float_functions)
for _dtype in map(np.dtype, (np.int8, np.uint16, np.int32, np.uint32, np.int64)):
    _values = [0, 1, -1, 5, -7, 8 * _dtype.itemsize, 2 ** (8 * _dtype.itemsize - 1) - 1]
    _values += [-_values[-1] - 1, 100]
    case(*_pairs(_values, _dtype), name=f"functions of {_dtype}", wrap=on_tiles)(integer_functions)
for _x in (normal(3, 5), integers(100, 3, 5).astype(np.int8), integers(2, 3, 5) > 0):
    case(_x, name=f"reductions of {_x.dtype}", wrap=on_tiles)(reductions)


@case(np.where(np.eye(3, 5) * np.arange(5), np.nan, normal(3, 5)), wrap=on_tiles)
def reductions_of_nan(x):
    return [x.max(1), x.min(0)]


@case(normal(3, 4, 6), normal(70, 70), wrap=on_tiles)
def shapes(x, large):
    x, large = x + 1, large + 1
    return [
        *(x.reshape(shape) for shape in ((12, 6), (3, 24), (72,), (6, 2, 6))),
        x.transpose(2, 0, 1)[::-2, 1:, 3],
        (x > 1)[1, ::-1],
        x[2, 1, 5],
        jnp.cumsum(x, 2),
        jnp.concatenate([x, x[:1]]),
        x[0] * np.array([3.0, 1, 4, 1, 5, 9], np.float32),
        large[5:60:7, ::-9],
    ]


@case(normal(5) + 1j * normal(5), wrap=on_tiles)
def complex_numbers(z):
    return [z * z / (z + 2), jnp.abs(z), z.sum()]


@case(np.uint32(7), wrap=on_tiles)
def random_bits(seed):
    return [jax.random.bits(jax.random.key(seed), (5,), np.uint32)]


def product(a, b):
    return [
        jnp.matmul(
            a,
            b,
            preferred_element_type=jnp.promote_types(
                a.dtype, np.int32 if a.dtype.kind == "i" else np.float32
            ),
        )
    ]


for _batch, _m, _k, _n, _dtype in [
    ((), 3, 3, 1, "float32"),
    ((), 3, 5, 7, "float32"),
    ((), 17, 20, 33, "float32"),
    ((), 50, 3, 50, "float32"),
    ((), 3, 70, 40, "float32"),
    ((2, 3), 16, 9, 16, "float32"),
    ((), 100, 70, 100, "float32"),
    ((), 17, 20, 33, "bfloat16"),
    ((), 16, 16, 16, "float16"),
    ((), 17, 20, 16, "float64"),
    ((), 20, 20, 20, "int32"),
]:
    _args = [(30 * normal(*_batch, *s)).astype(jnp.dtype(_dtype)) for s in ((_m, _k), (_k, _n))]
    case(*_args, name=f"product {(*_batch, _m, _k, _n)} of {_dtype}", wrap=on_tiles)(product)


@jx.kernel(out_shape=lambda start, at, x: (start, [x] * 7), input_output_aliases={0: 0}, grid=1)
def atomics(start, at, x, cells, olds):
    fns = [jx.atomic_add, jx.atomic_max, jx.atomic_xchg, jx.atomic_min]
    fns += [jx.atomic_xor, jx.atomic_or, jx.atomic_and] * (x.dtype.kind in "biu")
    for k, (fn, old) in enumerate(zip(fns, olds, strict=False)):
        old[...] = fn(cells.at[k], at[...], x[...], mask=at[...] != 1)
        fn(cells.at[k], slice(3), x[:3])
    for k in range(2):
        jx.store(olds[-1], k, jx.atomic_cas(cells.at[7, k], start[7, 0], x[k]))


for _dtype in map(jnp.dtype, "float32 float64 bfloat16 int8 uint16 int32 uint64 bool".split()):
    _start, _x = ((integers(9, *s) - 4) * 31 for s in ((8, 4), (11,)))
    if jnp.issubdtype(_dtype, np.floating):
        _start, _x = _start / 31, _x / 31
        _start[1::2, 0], _start[1:5:2, 2], _x[5] = np.nan, -np.nan, np.nan
    _start, _x = (z > 0 if _dtype.kind == "b" else z.astype(_dtype) for z in (_start, _x))
    case(_start, integers(4, 11), _x, name=f"atomics on {_dtype}")(atomics)


def _collide(x, at):
    @jx.kernel(out_shape=(spec(7, x.shape[1]), spec(7, x.shape[1]), x))
    def collide(x, at, last, total, old):
        jx.store(last, at[...], x[...] ** 2, mask=x[...] > -1)
        old[...] = jx.atomic_add(total, at[...], x[...]) * jx.atomic_xchg(total, at[...], x[...])

    return jnp.concatenate(collide(x, at))


case(normal(12, 3), integers(7, 12), name="a few lanes collide")(with_gradient(_collide))
case(normal(20, 9), integers(7, 20), name="many lanes collide")(with_gradient(_collide))


@case(normal(5, 3), integers(4, 5), wrap=with_gradient)
@jx.kernel(out_shape=lambda x, n: x, grid=lambda x, n: len(x))
def control_flow(x, n, out):
    i = jx.program_id(0)
    row = x[i]
    a, b = lax.fori_loop(0, n[i], lambda k, c: (c[1], jnp.sin(c[0]) + c[1] * k), (row, row))
    _, c = lax.while_loop(lambda c: c[0] < i, lambda c: (c[0] + 2, c[1] * b), (0, a))
    out[i] = lax.switch(n[i], [lambda: c, lambda: c + b, lambda: -a])


@case(normal(10, 6), wrap=with_gradient)
@jx.kernel(
    out_shape=lambda x: x,
    grid=(2, 4),
    sequential=1,
    in_specs=[jx.BlockSpec((3, 3), lambda j, i: (i, j))],
    out_specs=jx.BlockSpec((3, 3), lambda j, i: (i, j)),
    scratch_shapes=[spec(5, 3)],
)
def scratch(x, out, history):
    history[jx.program_id(1) + 1] = jnp.tanh(history[jx.program_id(1)] + x[...].sum(0))
    out[...] = x[...] * history[1:4]


@case(normal(2, 3, 1, 2, 2), wrap=jax.vmap)
@jx.kernel(out_shape=lambda x: x, grid=lambda x: x.shape)
def long_grid(x, out):
    ids = tuple(jx.program_id(axis) for axis in range(4))
    out[ids] = x[ids] + sum(i * 10**axis for axis, i in enumerate(ids))


@case(normal(6))
@jx.kernel(out_shape=lambda x: (spec(), spec(dtype=np.int32)), grid=6)
def spin_lock(x, total, lock):
    lax.while_loop(lambda old: old != 0, lambda _: jx.atomic_cas(lock, 0, 1), np.int32(1))
    total[...] += x[jx.program_id(0)] * jx.load(lock, ..., volatile=True).astype(x.dtype)
    jx.atomic_xchg(lock, ..., 0)


@case(normal(64), np.array([32, 0], np.int32))
@jx.kernel(out_shape=lambda x, starts: x, grid=2, num_warps=2, num_stages=3, independent=True)
def hints(x, starts, out):
    start = jx.multiple_of(starts[jx.program_id(0)], 32)
    lane = jx.max_contiguous(start + jnp.arange(32, dtype=np.int32), 32)
    total = jx.load(x, lane, cache_modifier=".cg") + jx.load(x, lane, volatile=True)
    total += jx.load(x, lane, cache_modifier=".cv", eviction_policy="evict_first")
    total += jx.load(x, lane, eviction_policy="evict_last")
    jx.store(out, lane, total, eviction_policy="evict_first")


@case(normal(7, 5), normal(7, 3), wrap=with_gradient)
@jx.kernel(out_shape=lambda x, start: start, grid=2, input_output_aliases={1: 0})
def accumulator(x, start, out):
    """Its block hangs over the edge, and a loop reads and writes it under changing masks."""
    rows = jx.ds(4 * jx.program_id(0), 4)
    live = (4 * jx.program_id(0) + jnp.arange(4) < 7)[:, None]

    def step(k, _):
        jx.when(k == 1)(lambda: jx.store(out, rows, 1.0, mask=live & (jnp.arange(3) == 1)))
        seen = jx.load(out, rows, mask=live & (jnp.arange(3) != k), other=2.0)
        new = seen.sum(0) * jx.load(x, (rows, jx.ds(k, 1)), mask=live)
        jx.store(out, rows, new, mask=live & (new < 1))

    lax.fori_loop(0, 5, step, None)
