"""Seeded programs over many primitives, dtypes, layouts and sizes.

A program applies a few stages to a state: in a loop, in straight-line code, to all pairs of a
batch or along the edges of a graph. The state is one vector or matrix, or a batch of them along
any axis.
"""

import dataclasses
import math
import random
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import linalg, special

#: The cost model is fitted on seeds below this one.
FIRST_HELD_OUT = 10**6


def _index(x):
    return (jnp.abs(x) * 7).astype(jnp.int32) % x.shape[-1]


def _key(x):
    return jax.random.key((jnp.abs(x).ravel()[0] * 0).astype(jnp.uint32))


def _rows(fn):
    """A stage for vectors as one for matrices too."""
    return lambda x, w: fn(x, w) if x.ndim == 1 else jax.vmap(fn, (0, None))(x, w)


def _positive_definite(x, w):
    row = x.reshape(-1, x.shape[-1])[0]
    return jnp.outer(row, row.conj()) / len(w) + jnp.eye(len(w), dtype=x.dtype)


def _pool(x, w):
    window = (1,) * (x.ndim - 1) + (3,)
    return lax.reduce_window(x, -jnp.inf, lax.max, window, (1,) * x.ndim, "SAME") - 0.2


def _inner_loop(x, w):
    return lax.while_loop(lambda y: jnp.abs(y).max() > 0.3, lambda y: 0.6 * y, x + 0.5)


#: Each takes a state and a square matrix that the batch shares, and keeps the state bounded.
ANY_NUMBERS = {
    "affine": lambda x, w: x // 2 + w[0] if x.dtype.kind in "iu" else 0.5 * x + 0.1 * w[0],
    "roll": lambda x, w: jnp.roll(x, 1, -1),
    "shift": lambda x, w: jnp.concatenate([x[..., 1:], x[..., :1] * 0 + 1], -1),
    "reverse": lambda x, w: jnp.flip(x, 0),
    "transpose": lambda x, w: x.T.reshape(x.shape),
    "gather": lambda x, w: jnp.take_along_axis(x, _index(x), -1),
    "update": lambda x, w: x.at[..., _index(x).ravel()[0]].set(1),
    "branch": lambda x, w: lax.cond(jnp.abs(x).ravel()[0] > 0.3, jnp.negative, jnp.flip, x),
}
INTEGERS = {
    "hash": lambda x, w: (x * 31 + 7) ^ (x >> 3),
    "modulo": lambda x, w: (x + 11) % 13,
    "divide": lambda x, w: (x + 100) // (jnp.abs(w[0]) % 7 + 1),
    "bits": lambda x, w: lax.population_count(x) + (x << 1),
    "running": lambda x, w: jnp.cumsum(x, -1, x.dtype),
    "sort": lambda x, w: jnp.sort(x) ^ w[0],
    "count": _rows(lambda x, w: jnp.bincount(_index(x), length=len(x)).astype(x.dtype) + w[0]),
    "total": lambda x, w: x + x.sum(-1, x.dtype, keepdims=True),
    "square product": lambda x, w: x @ w + 1,
}
INEXACT = {
    "rational": lambda x, w: x / (2 + x * x.conj()) + 0.1,
    "exp": lambda x, w: jnp.exp(-x * x.conj() + 0.1 * x),
    "normalise": lambda x, w: x / jnp.sqrt((jnp.abs(x) ** 2).mean(-1, keepdims=True) + 0.1),
    "centre": lambda x, w: x - 0.5 * x.mean(0),
    "running mean": lambda x, w: jnp.cumsum(x, -1) / x.shape[-1],
    "scatter": _rows(lambda x, w: 0.5 * x.at[_index(x)].add(0.01 / len(x))),
    "square product": lambda x, w: 0.5 * x + x @ w / len(w),
    "square transposed": lambda x, w: 0.5 * x + x @ w.T / len(w),
}
WIDE = {
    "fft": lambda x, w: 0.5 * jnp.fft.ifft(jnp.fft.fft(x) * w[0]).real.astype(x.dtype) + 0.1,
    "square solve": lambda x, w: jnp.linalg.solve(_positive_definite(x, w), x.T).T + 0.1,
    "square cholesky": lambda x, w: 0.4 * x @ jnp.linalg.cholesky(_positive_definite(x, w)),
    "square triangular": lambda x, w: (
        linalg.solve_triangular(w / len(w) + 3 * jnp.eye(len(w), dtype=x.dtype), x.T).T + 0.1
    ),
    "square qr": lambda x, w: 0.9 * x @ jnp.linalg.qr(_positive_definite(x, w))[0],
    "square eigh": lambda x, w: (
        0.3 * x * jnp.linalg.eigvalsh(_positive_definite(x, w)).clip(0, 2) + 0.1
    ),
}
REAL = {
    "select": lambda x, w: jnp.where(x > 0.2, 0.7 * x, 0.3 - x),
    "sqrt": lambda x, w: jnp.sqrt(0.5 * x * x + 0.1),
    "tanh": lambda x, w: jnp.tanh(x + 0.1),
    "sin": lambda x, w: jnp.sin(x) + 0.1,
    "log": lambda x, w: jnp.log(1.5 + x * x / (1 + x * x)),
    "power": lambda x, w: (jnp.abs(x) / 4 + 0.1) ** 0.7,
    "angle": lambda x, w: 0.3 * jnp.arctan2(x, w[0] + 2),
    "fraction": lambda x, w: (x + 0.37) % 1.0,
    "gelu": lambda x, w: jax.nn.gelu(x, approximate=False) * 0.9,
    "softplus": lambda x, w: 0.5 * jax.nn.softplus(x),
    "softmax": lambda x, w: jax.nn.softmax(x),
    "peak": lambda x, w: 0.5 * (x - x.max(-1, keepdims=True)),
    "argmax": lambda x, w: 0.5 * x + jax.nn.one_hot(x.argmax(-1), x.shape[-1], dtype=x.dtype) / 4,
    "square layer": lambda x, w: jnp.tanh(x @ w / math.sqrt(len(w))),
    "sort": lambda x, w: 0.9 * jnp.sort(x) + 0.1 * w[0],
    "top": lambda x, w: 0.5 * x + 0.2 * lax.top_k(x, min(3, x.shape[-1]))[0][..., -1:],
    "pool": _pool,
    "convolve": _rows(lambda x, w: 0.2 * jnp.convolve(x, w[0, : min(len(x), 5)], "same") + 0.1),
    "lgamma": lambda x, w: 0.3 * special.gammaln(jnp.abs(x) + 0.5).clip(-2, 2),
    "normal": lambda x, w: 0.5 * x + 0.1 * jax.random.normal(_key(x), x.shape, x.dtype),
    "dropout": lambda x, w: jnp.where(jax.random.bernoulli(_key(x), 0.9, x.shape), x, 0.5),
    "inner loop": _inner_loop,
}
#: These have no gradient, or none that is finite everywhere.
_FORWARD_ONLY = {"inner loop", "square eigh"}
_LONGEST_SQUARE = 256


@dataclasses.dataclass
class Generated:
    """If it `needs_x64`, it must be traced with that on. If it `is_counted`, the length of each
    loop is known. Its `transform` goes around the fused function."""

    fn: Callable
    args: list[np.ndarray]
    needs_x64: bool
    is_counted: bool
    description: str
    transform: Callable[[Callable], Callable] = lambda fn: fn


def _stages(dtype: np.dtype) -> dict[str, Callable]:
    if dtype.kind in "iu":
        return ANY_NUMBERS | INTEGERS
    found = ANY_NUMBERS | INEXACT | (WIDE if dtype.itemsize >= 4 else {})
    return found if dtype.kind == "c" else found | REAL


def generate(seed: int) -> Generated:
    rng = random.Random(seed)
    kinds = ["float32"] * 10 + ["float64"] * 4 + ["complex64", "complex128", "int32", "int32"]
    dtype = jnp.dtype(rng.choice([*kinds, "uint8", "bfloat16"]))
    form = rng.choice(["scan"] * 5 + ["stream", "while", "straight", "straight", "pairs"])
    width = rng.choice([1, 2, 3, 3, 4, 6, 8, 12, 16, 20, 32, 50, 64, 120, 256, 1000, 2048, 30_000])
    width = min(width, 16 if seed % 2 else 64) if form == "pairs" else width
    state = (rng.choice([2, 3, 4, 8, 30, 100]), width) if rng.random() < 0.3 else (width,)
    batch = rng.choice([0, 0, 0, 3, 16, 32, 250, 1024, 20_000, 300_000])
    batch = min(batch, 10**6 // math.prod(state))
    is_differentiated = dtype.kind == "f" and form != "while" and rng.random() < 0.2
    names = [
        name
        for name in _stages(dtype)
        if width <= _LONGEST_SQUARE or not name.startswith("square")
        if not is_differentiated or name not in _FORWARD_ONLY
    ]
    names = rng.choices(names, k=rng.randint(1, 2 if is_differentiated else 4))
    if any(name in WIDE and name.startswith("square") for name in names):
        batch = min(batch, 2**19 // width**2)
    each = math.prod(state) * (width if any(name.startswith("square") for name in names) else 8) / 8
    budget = 2 ** rng.uniform(16, 21)
    if form == "pairs":
        batch = max(math.isqrt(int(4 * budget / max(each, math.prod(state)))), 2)
    steps = min(max(int(budget / max(batch, 1) / max(each, 4)), 3), 10_000)
    axis = rng.choice([0, 0, 0, len(state)]) if form != "pairs" else 0
    repeats, stacks = rng.choice([1, 1, 3, 8]), rng.random() < 0.3
    if form == "pairs" and rng.random() < 0.6:
        form, degree = "edges", rng.choice([1, 4, 16])
        batch = max(batch**2 // degree, 2)
        ends = np.random.default_rng(seed).integers(0, batch, (2, degree * batch), np.int32)
        ends[1] = np.sort(ends[1]) if stacks else ends[1]

    def step(x, w):
        for name in names:
            x = _stages(dtype)[name](x, w).astype(dtype)
        return x

    def run(x, w):
        if form == "straight":
            for _ in range(repeats):
                x = step(x, w)
            return x
        if form == "stream":  # The steps lie along the first axis.
            return lax.scan(lambda y, row: (step(y - row, w),) * 2, x[0], x)[1]
        if form == "while":
            limit = steps - (jnp.abs(x).ravel()[0] > 0.5)
            return lax.while_loop(
                lambda s: s[0] < limit, lambda s: (s[0] + 1, step(s[1], w)), (0, x)
            )[1]
        return lax.scan(lambda x, _: (step(x, w), x if stacks else None), x, length=steps)

    def program(xs, w):
        if form == "pairs":
            return jax.vmap(lambda x: jax.vmap(step, (0, None))(xs - x, w).sum(0))(xs)
        if form == "edges":
            messages = jax.vmap(step, (0, None))(xs[ends[0]] - xs[ends[1]], w)
            return jax.ops.segment_sum(messages, ends[1], batch)
        return jax.vmap(run, (axis, None))(xs, w) if batch else run(xs, w)

    def loss(xs, w):
        return sum((y * y).sum() for y in jax.tree.leaves(program(xs, w)))

    def numbers(shape):
        values = np.random.default_rng([seed, *shape]).uniform(-1, 1, (2, *shape))
        if dtype.kind in "iu":
            return (50 * np.abs(values[0])).astype(dtype)
        return (values[0] + 1j * values[1] if dtype.kind == "c" else values[0]).astype(dtype)

    shape = [steps, *state] if form == "stream" else [*state]
    shape[axis:axis] = [batch] if batch else []
    args = [numbers(shape), numbers((width if width <= _LONGEST_SQUARE else 1, width))]
    count = {"straight": repeats, "pairs": batch, "edges": 1}.get(form, steps)
    words = [f"{form} × {count}", f"{dtype}{list(state)}", f"batch {batch} at {axis}", *names]
    words += ["gradient"] * is_differentiated + ["stacked"] * (stacks and form == "scan")
    fn = jax.grad(loss, (0, 1)) if is_differentiated else program
    is_counted = form != "while" and "inner loop" not in names
    return Generated(fn, args, dtype in (np.float64, np.complex128), is_counted, ", ".join(words))
