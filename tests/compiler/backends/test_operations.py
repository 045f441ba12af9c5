"""Every operation that `cpu` compiles, against XLA, on ordinary values and on awkward ones."""

import functools
import itertools
import math
import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxext._compat import equations
from jaxext._compiler.passes.expand_primitives import SUPPORTED
from tests.compiler.backends import routines, test_linalg
from tests.kernels.helpers import as_kernel, run
from tests.kernels.random_kernels.checks import QUICK

INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
DTYPES = ["bool", *INTEGERS, *FLOATS, "complex64", "complex128"]


@pytest.fixture(autouse=True)
def x64():
    with jax.enable_x64():
        yield


def kind(dtype):
    return "f" if dtype in FLOATS else np.dtype(dtype).kind


def awkward(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtype in INTEGERS:
        low, high, bits = jnp.iinfo(dtype).min, jnp.iinfo(dtype).max, jnp.iinfo(dtype).bits
        numbers = [0, 1, 2, 7, -1, -5, 100, bits - 1, bits, bits + 1, low, low + 1, high]
        return np.array([n % 2**64 for n in numbers], np.uint64).astype(dtype)
    if dtype in FLOATS:
        large = float(jnp.finfo(dtype).max) / 8
        numbers = [0, -0.0, 1, -1, 0.5, -0.3, 2.5, -3.5, 3, 1e-2, 30, -200, 300, large, -large]
        return np.array([*numbers, np.inf, -np.inf, np.nan], jnp.dtype(dtype))
    return np.array([0, 1, -1, 2j, 0.5 - 0.3j, -2 + 1.5j, -3 - 1j, 1e-3 + 2e-3j], dtype)


def _named(kinds, names, make=lambda fn: fn):
    return {name: (kinds, make(getattr(lax, name))) for name in names.split()}


_unary = functools.partial(_named, make=lambda fn: lambda x, y: fn(x))
_bits = lambda x, kind="u": lax.bitcast_convert_type(x, f"{kind}{x.dtype.itemsize}")

#: For each case, the kinds of dtype that it takes and a function of two arrays.
LANEWISE = {
    **_named("iufc", "add sub mul div"),
    **_named("biufc", "eq ne"),
    **_named("biuf", "lt le gt ge max min"),
    **_named("biu", "bitwise_and bitwise_or bitwise_xor"),
    **_named("iu", "shift_left shift_right_logical shift_right_arithmetic"),
    **_named("iuf", "rem"),
    **_named("f", "atan2 nextafter pow"),
    **_unary("iufc", "neg square sign stop_gradient"),
    **_unary("ifc", "abs"),
    **_unary("biu", "bitwise_not"),
    **_unary("iu", "clz population_count"),
    **_unary("fc", "exp expm1 log log1p sqrt rsqrt sin cos tan tanh logistic sinh cosh"),
    **_unary("f", "floor ceil round is_finite cbrt erf erfc erf_inv lgamma"),
    **_unary("f", "asin acos atan asinh acosh atanh"),
    **_unary("c", "real imag conj"),
    "complex": ("c", lambda x, y: lax.complex(x.imag, y.real)),
    "complex pow": ("c", lambda x, y: (x + 5) ** y),
    "frexp": ("f", lambda x, y: jnp.ldexp(*jnp.frexp(x))),
    "digamma": ("f", lambda x, y: lax.digamma(jnp.where(x == 0, 7, x))),  # At 0, versions differ.
    # JAX 0.10 takes `exp(x * log(2))`, which loses digits at large `x`. See `ACCURACY` for those.
    "exp2": ("fc", lambda x, y: lax.exp2(jnp.where(jnp.isfinite(x) & (abs(x) > 2), 0, x))),
    "log2": ("f", lambda x, y: jnp.log2(x)),
    "round to even": ("f", lambda x, y: jnp.round(x)),
    "powers": ("iufc", lambda x, y: [x**0, x**3]),
    "reciprocal powers": ("f", lambda x, y: x**-2),
    "floor_divide": ("iu", lambda x, y: [x // y, x % y]),
    "clamp": ("iuf", lambda x, y: lax.clamp(y, x, jnp.full_like(x, 3))),
    "select_n": ("biufc", lambda x, y: lax.select_n(jnp.arange(len(x)) % 3, x, y, x[::-1])),
    "casts": ("biuf", lambda x, y: [x.astype(dtype) for dtype in DTYPES]),
    "complex casts": ("c", lambda x, y: [x.astype(dtype) for dtype in ["bool", *DTYPES[-2:]]]),
    "bitcasts": ("iuf", lambda x, y: [_bits(x), lax.bitcast_convert_type(x, "uint8")]),
    "reduce_precision": ("f", lambda x, y: lax.reduce_precision(x, 8, 7)),
    "searchsorted": ("f", lambda x, y: jnp.searchsorted(jnp.arange(-3, 4, dtype=x.dtype), x)),
}

_ROWS = np.array([3, -1, 0, 9, 0, -7])
_SOME = np.array([3, -1, 0, 9])
SHAPED = {
    "sum": ("iufc", lambda x, y: [lax.reduce_sum(x, axes) for axes in ([0], [1], [0, 1])]),
    "prod": ("iufc", lambda x, y: lax.reduce_prod(x, [0])),
    "extremes": ("biuf", lambda x, y: [x.max(0), x.min(1), x.argmax(1), x.argmin(0)]),
    "bit reductions": (
        "biu",
        lambda x, y: [lax.reduce_and(x, [0]), lax.reduce_or(x, [1]), lax.reduce_xor(x, [1])],
    ),
    "running": ("iufc", lambda x, y: [lax.cumsum(x, 1), lax.cumprod(x, 0, reverse=True)]),
    "running extremes": ("iuf", lambda x, y: [lax.cummax(x, 1, reverse=True), lax.cummin(x, 0)]),
    "cumlogsumexp": ("f", lambda x, y: lax.cumlogsumexp(x, 0)),
    "dots": ("biufc", lambda x, y: [x @ y.T, x.T @ y, x @ y[0], jnp.einsum("ij,ij->i", x, y)]),
    "views": ("biufc", lambda x, y: [x.T, x[::-1, 1::3], x.reshape(-1, 4), x[:1].squeeze(0)]),
    "joins": (
        "biufc",
        lambda x, y: [jnp.concatenate([x, y], 1), jnp.stack([x, y], 1), jnp.tile(x, (2, 1))],
    ),
    "splits": ("biufc", lambda x, y: [jnp.split(x, [5], 1), jnp.unstack(x)]),
    "pad": ("biufc", lambda x, y: lax.pad(x, y[0, 1], [(1, -1, 1), (-2, 3, 0)])),
    "windows": (
        "biufc",
        lambda x, y: [
            lax.dynamic_slice(x, (7, 3), (2, 5)),
            lax.dynamic_update_slice(x, y[:2, :3], (1, 50)),
        ],
    ),
    "gathers": ("biufc", lambda x, y: [x[_ROWS], x.at[_ROWS, 2].get(mode="fill")]),
    "scatter": ("biufc", lambda x, y: x.at[np.array([2, -1, 0, 9])].set(y)),
    "scatter sums": ("iufc", lambda x, y: [x.at[_SOME].add(y), x.at[_SOME].subtract(y)]),
    "scatter products": ("iufc", lambda x, y: x.at[_SOME].multiply(y)),
    "scatter extremes": ("iuf", lambda x, y: [x.at[_SOME].max(y), x.at[_SOME].min(y, mode="clip")]),
    "sort": ("biuf", lambda x, y: [lax.sort((x, y), num_keys=2), jnp.argsort(x, 0)]),
    "top_k": ("iuf", lambda x, y: lax.top_k(x, 5)),
}


def results(cases, dtype, x, y):
    return {name: fn(x, y) for name, (kinds, fn) in cases.items() if kind(dtype) in kinds}


def compare(cases, dtype, x, y):
    fn = functools.partial(results, cases, dtype)
    found, expected = run(as_kernel(fn, "cpu"), x, y), run(fn, x, y)
    wrong = []
    for (path, b), a in zip(
        jax.tree.leaves_with_path(expected), jax.tree.leaves(found), strict=False
    ):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = np.asarray(a), np.asarray(b)
        same = a == b
        if jnp.issubdtype(a.dtype, np.inexact):
            info = jnp.finfo(a.dtype)
            ulps = 2 if info.bits == 16 else 32
            floor = 4 * min(float(info.eps), 2**-23)  # Narrow floats are computed in f32.
            a, b = a.astype(np.complex128), b.astype(np.complex128)
            with np.errstate(all="ignore"):
                same = np.isclose(a, b, ulps * float(info.eps), floor + float(info.tiny), True)
        if not same.all():
            at = np.argwhere(~same)[0]
            given = (x[at[0]], y[at[0]]) if x.ndim == 1 else at
            wrong.append(f"{jax.tree_util.keystr(path)}{given}: {a[*at]}, not {b[*at]}")
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.slow
def test_lanewise_operations(dtype):
    x, y = np.array(list(itertools.product(awkward(dtype), repeat=2))).T
    compare(LANEWISE, dtype, x, y)


def edges(dtype):
    info = jnp.finfo(dtype)
    small, tiny, eps, top = map(float, (info.smallest_subnormal, info.tiny, info.eps, info.max))
    sizes = [
        0,
        small,
        tiny / 4,
        tiny,
        4 * tiny,
        tiny**0.5,
        eps,
        0.5,
        1 - eps / 2,
        1,
        1 + eps,
        2,
        2.5,
    ]
    sizes += [3, math.log(top), 1 / eps, top**0.5, top / 2, top, np.inf]
    return np.array([*sizes, *(-x for x in sizes), -0.0, np.nan], jnp.dtype(dtype))


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", FLOATS)
def test_edge_values(dtype):
    """NaN, infinities and the signs of zeros are XLA's.

    XLA takes a subnormal for a zero, except where it calls the C library, which can then give
    nonsense, such as a negative `cbrt(1e-40)`. So the result for that zero is right too.
    """
    x, y = np.array(list(itertools.product(edges(dtype), repeat=2))).T
    tiny = np.finfo(np.float64 if dtype == "float64" else np.float32).tiny
    flush = lambda x: np.where(
        np.abs(x.astype(float)) < tiny, np.copysign(0, x.astype(float)), x.astype(float)
    ).astype(x.dtype)
    fn = functools.partial(results, LANEWISE, dtype)
    reference = jax.jit(fn, compiler_options=QUICK)
    first, second = reference(x, y), reference(flush(x), flush(y))
    if "lgamma" in first:  # At its roots, that of jax 0.11 and earlier has no correct digit.
        for root, slope in [(1, -np.euler_gamma), (2, 1 - np.euler_gamma)]:
            gap = np.nan_to_num(x.astype(float) - root, nan=1).clip(-1, 1)
            series = (slope * gap + (np.pi**2 / 6 + 1 - root) / 2 * gap**2 + 0.0).astype(x.dtype)
            for answer in (first, second):
                answer["lgamma"] = np.where(abs(gap) < 1e-6, series, answer["lgamma"])
    answers = map(jax.tree.leaves, (first, second))
    wrong = {}
    found = jax.tree.leaves_with_path(run(as_kernel(fn, "cpu"), x, y))
    for (path, a), b, c in zip(found, *answers, strict=True):
        if len(lanes := np.flatnonzero(~(_agree(a, b) | _agree(a, c)).reshape(len(x), -1).all(1))):
            wrong[jax.tree_util.keystr(path)] = [(x[k], y[k], a[k], b[k]) for k in lanes[:3]]
    assert not wrong


def _agree(a, b):
    if not jnp.issubdtype(a.dtype, np.inexact):
        return np.asarray(a == b)
    info = jnp.finfo(a.dtype)
    a, b = (np.asarray(x).astype(complex if a.dtype.kind == "c" else float) for x in (a, b))
    with np.errstate(all="ignore"):
        close = np.isclose(a, b, 2 ** (-info.nmant / 2), float(info.tiny), True)
    return close & ((a != 0) | (b != 0) | (np.signbit(a.real) == np.signbit(b.real)))


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint16", "int32", "uint64", *FLOATS, "complex64"]
)
@pytest.mark.slow
def test_operations_across_lanes(dtype):
    rng = np.random.default_rng(0)
    x, y = rng.choice(awkward(dtype), (2, 4, 19))
    if kind(dtype) in "fc":  # Small integers, whose sums are exact in any order.
        x, y, z = rng.integers(-2, 3, (3, 4, 19)).astype(jnp.dtype(dtype))
        if kind(dtype) == "f":
            x[0, 3], x[1, 7], x[2, 18] = np.nan, np.inf, -np.inf
        else:
            x, y = x + 1j * z, y - 1j * z[::-1]
    compare(SHAPED, dtype, x, y)


def _others(x):
    key = jax.random.fold_in(jax.random.split(jax.random.key(x.astype(int)))[0], 1)
    twice = jax.custom_vjp(lambda x: 2 * x)
    twice.defvjp(lambda x: (2 * x, None), lambda _, ct: (2 * ct,))
    return [
        jax.random.uniform(key, (3,)),
        lax.cond(x > 0, jax.nn.relu, twice, x),
        lax.while_loop(lambda c: c < 10, lambda c: c * 3, x),
        lax.scan(lambda c, item: (c * item, c), x, jnp.arange(3.0)),
        jax.grad(jnp.arcsin)(1 / x),
        *(getattr(lax, name)(x, x, x) for name in ("fma", "fmuladd") if hasattr(lax, name)),
        *([lax.polynomial(x, [x, 2 * x])] if hasattr(lax, "polynomial") else []),
        lax.eq_to_p.bind(x, x),
        lax.lt_to_p.bind(-0 * x, 0 * x),
        lax.le_to_p.bind(x, np.nan * x),
    ]


def test_control_flow_custom_rules_and_keys():
    compare({"others": ("f", lambda x, y: _others(x[0]))}, "float64", *np.full((2, 1), 2.0))


def test_every_supported_operation_has_a_case():
    seen = set()
    for dtype in ("int32", "float32", "complex64"):
        x = jnp.ones((4, 19), dtype)
        both = lambda x, dtype=dtype: [
            results(LANEWISE, dtype, x[0], x[1]),
            results(SHAPED, dtype, x, x),
        ]
        seen |= {eqn.primitive.name for eqn in equations(jax.make_jaxpr(both)(x))}
    seen |= {eqn.primitive.name for eqn in equations(jax.make_jaxpr(_others)(2.0))}
    for fn in (test_linalg.SQUARE | test_linalg.ANY).values():
        seen |= {eqn.primitive.name for eqn in equations(jax.make_jaxpr(fn)(jnp.eye(4)))}
    for fn in routines.ROUTINES.values():
        seen |= {eqn.primitive.name for eqn in equations(jax.make_jaxpr(fn)(jnp.eye(20)))}
    inside_keys = {"threefry2x32", "iota_2x32_shape"}
    newer = {"fma", "fmuladd", "log2", "one_minus_square", "polynomial", *routines.NEWER}
    absent = {name for name in newer if not hasattr(lax, f"{name}_p")}
    if jax.__version_info__ < (0, 12):
        absent |= {"random_gamma_grad", "random_poisson"}
    assert sorted(set(SUPPORTED) - seen - inside_keys - absent) == []


def _erf_inv(y):
    low, high = -7.0, 7.0
    for _ in range(90):
        middle = (low + high) / 2
        below = math.erf(middle) < y if y < 0.5 else math.erfc(middle) > 1 - y
        low, high = (middle, high) if below else (low, middle)
    return low


_WIDE = np.geomspace(1e-6, 80, 300)
_SIGNED, _UNIT = np.concatenate([-_WIDE, _WIDE]), 1 / (1 + 1 / np.geomspace(1e-6, 1e6, 300))
#: A function of Python's `math` or its like, the points, and the most error in units of `eps`.
ACCURACY = {
    "exp": (math.exp, _SIGNED, 2),
    "exp2": (math.exp2, _SIGNED, 2),
    "expm1": (math.expm1, _SIGNED, 4),
    "log": (math.log, _WIDE, 2),
    "log1p": (math.log1p, np.concatenate([-_UNIT, _WIDE]), 4),
    "logistic": (lambda x: 1 / (1 + math.exp(-x)), _SIGNED, 4),
    "sin": (math.sin, _SIGNED, 4),
    "cos": (math.cos, _SIGNED, 4),
    "tan": (math.tan, _SIGNED, 4),
    "sinh": (math.sinh, _SIGNED, 4),
    "cosh": (math.cosh, _SIGNED, 4),
    "tanh": (math.tanh, _SIGNED, 4),
    "asin": (math.asin, _UNIT, 4),
    "acos": (math.acos, _UNIT, 4),
    "atan": (math.atan, _SIGNED, 4),
    "asinh": (math.asinh, _SIGNED, 4),
    "acosh": (math.acosh, 1 + _WIDE, 4),
    "atanh": (math.atanh, _UNIT, 4),
    "cbrt": (math.cbrt, _SIGNED, 4),
    "erf": (math.erf, _SIGNED, 4),
    "erfc": (math.erfc, _SIGNED / 10, 64),
    "erf_inv": (_erf_inv, _UNIT, 8),
    "lgamma": (math.lgamma, np.concatenate([_WIDE / 200, 3 + _WIDE]), 64),
}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_accuracy_of_special_functions(dtype):
    points = {name: xs.astype(dtype) for name, (_, xs, _) in ACCURACY.items()}
    fn = lambda *xs: [getattr(lax, name)(x) for name, x in zip(points, xs, strict=False)]
    errors = {}
    for (name, xs), found in zip(
        points.items(), run(as_kernel(fn, "cpu"), *points.values()), strict=False
    ):
        exact = np.array([ACCURACY[name][0](float(x)) for x in xs])
        errors[name] = np.max(np.abs(np.asarray(found) / exact - 1)) / np.finfo(dtype).eps
    assert {name: error for name, error in errors.items() if not error <= ACCURACY[name][2]} == {}


def test_the_docs_list_the_supported_operations():
    page = (pathlib.Path(__file__).parents[3] / "docs" / "operations.md").read_text()
    table = page.split("## Primitives")[1].split("\n## ")[0]
    rows = [line for line in table.splitlines() if line.startswith("|")]
    assert sorted(re.findall(r"`([\w-]+)`", "\n".join(rows))) == SUPPORTED
