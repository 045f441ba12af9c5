"""The kernel workloads: their data, their plain `jax.numpy` baselines and their targets."""

import argparse
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxext import ops

Fn = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Workload:
    """`floats` come first among the arguments, and the gradient is taken for all of them."""

    name: str
    size: str
    floats: tuple[Any, ...]
    integers: tuple[Any, ...]
    kernel: Fn
    baselines: Mapping[str, Fn]
    targets: tuple[float, float | None]
    memory_target: float | None = None

    @property
    def args(self) -> tuple[Any, ...]:
        return self.floats + self.integers


_rng = np.random.default_rng(0)


def _normal(*shape: int) -> Any:
    return jnp.asarray(_rng.standard_normal(shape, np.float32))


def _uniform(low: float, high: float, *shape: int) -> Any:
    return jnp.asarray(low + (high - low) * _rng.random(shape, np.float32))


def _integers(high: int, *shape: int) -> Any:
    return jnp.asarray(_rng.integers(0, high, shape, np.int32))


def histogram(n: int = 2**24, bins: int = 256) -> Workload:
    def plain(x: Any) -> Any:
        return jnp.zeros(bins, np.int32).at[x].add(1, mode="promise_in_bounds")

    kernel = functools.partial(ops.histogram, num_bins=bins)
    size = f"{n:,} values, {bins} bins"
    return Workload(
        "histogram", size, (), (_integers(bins, n),), kernel, {"scatter": plain}, (10, None)
    )


def message_passing(edges: int = 2**20, nodes: int = 50_000, width: int = 64) -> Workload:
    def plain(x: Any, w: Any, src: Any, dst: Any) -> Any:
        return jnp.zeros_like(x).at[dst].add(w[:, None] * x[src])

    return Workload(
        "message_passing",
        f"{edges:,} edges, {nodes:,} nodes, width {width}",
        (_normal(nodes, width), _normal(edges)),
        (_integers(nodes, edges), _integers(nodes, edges)),
        lambda x, w, src, dst: ops.gather_scatter(x, src, dst, w),
        {"scatter": plain},
        (4, 6),
        0.25,
    )


def splat(n: int = 2**22, side: int = 512) -> Workload:
    def corners(points: Any, values: Any) -> list[tuple[Any, Any]]:
        cell = jnp.floor(points)
        (i, j), (u, v) = cell.astype(np.int32).T, (points - cell).T
        weights = (1 - u) * (1 - v), (1 - u) * v, u * (1 - v), u * v
        return [
            (i * side + j + step, w * values)
            for step, w in zip((0, 1, side, side + 1), weights, strict=False)
        ]

    def four(points: Any, values: Any) -> Any:
        image = jnp.zeros(side * side)
        for at, w in corners(points, values):
            image = image.at[at].add(w)
        return image.reshape(side, side)

    def one(points: Any, values: Any) -> Any:
        at, w = map(jnp.concatenate, zip(*corners(points, values), strict=False))
        return jnp.zeros(side * side).at[at].add(w).reshape(side, side)

    return Workload(
        "splat",
        f"{n:,} particles, {side} × {side}",
        (_uniform(0, side - 1.01, n, 2), _normal(n)),
        (),
        functools.partial(ops.splat, shape=(side, side)),
        {"four scatters": four, "one scatter": one},
        (6, 4),
        0.25,
    )


def csr_matvec(rows: int = 200_000) -> Workload:
    lengths = _rng.integers(1, 40, rows)
    indptr = jnp.asarray(np.concatenate([[0], np.cumsum(lengths)]), np.int32)
    row_of = jnp.asarray(np.repeat(np.arange(rows), lengths), np.int32)

    def plain(data: Any, x: Any, indices: Any, indptr: Any, row_of: Any) -> Any:
        return jax.ops.segment_sum(data * x[indices], row_of, rows, indices_are_sorted=True)

    return Workload(
        "csr_matvec",
        f"{rows:,} rows of 1 to 39",
        (_normal(len(row_of)), _normal(rows)),
        (_integers(rows, len(row_of)), indptr, row_of),
        lambda data, x, indices, indptr, row_of: ops.csr_matvec(data, indices, indptr, x),
        {"segment_sum": plain},
        (2.5, 3),
    )


def selective_scan(
    length: int = 2048, batch: int = 4, width: int = 256, state: int = 16
) -> Workload:
    def plain(wrap: Fn, x: Any, delta: Any, a: Any, b: Any, c: Any) -> Any:
        def step(h: Any, inputs: Any) -> Any:
            x, dt, b, c = inputs
            h = jnp.exp(dt[..., None] * a) * h + (dt * x)[..., None] * b[:, None]
            return h, jnp.einsum("bdn,bn->bd", h, c)

        inputs = [z.swapaxes(0, 1) for z in (x, delta, b, c)]
        return lax.scan(wrap(step), jnp.zeros((batch, width, state)), inputs)[1].swapaxes(0, 1)

    floats = _normal(batch, length, width), _uniform(0.01, 0.1, batch, length, width)
    floats += _uniform(-2, -0.1, width, state), *_normal(2, batch, length, state)
    return Workload(
        "selective_scan",
        f"batch {batch}, length {length}, width {width}, state {state}",
        floats,
        (),
        ops.selective_scan,
        {
            "scan": functools.partial(plain, lambda f: f),
            "remat": functools.partial(plain, jax.checkpoint),
        },
        (1.3, 2.5),
        0.25,
    )


def layer_norm(rows: int = 4096, width: int = 1024) -> Workload:
    def plain(x: Any, scale: Any, bias: Any) -> Any:
        x = x - x.mean(1, keepdims=True)
        return x * lax.rsqrt((x * x).mean(1, keepdims=True) + 1e-5) * scale + bias

    baselines = {"two passes": plain, "standardize": lambda x, s, b: jax.nn.standardize(x) * s + b}
    floats = _normal(rows, width), _normal(width), _normal(width)
    return Workload(
        "layer_norm", f"{rows} × {width}", floats, (), ops.layer_norm, baselines, (1, 5)
    )


def cross_entropy(rows: int = 1024, classes: int = 32_000) -> Workload:
    def plain(logits: Any, labels: Any) -> Any:
        return jax.nn.logsumexp(logits, 1) - jnp.take_along_axis(logits, labels[:, None], 1)[:, 0]

    return Workload(
        "cross_entropy",
        f"{rows} × {classes:,}",
        (_normal(rows, classes),),
        (_integers(classes, rows),),
        ops.cross_entropy,
        {"logsumexp": plain},
        (1, 1),
    )


def attention(length: int = 2048, heads: int = 8, width: int = 64) -> Workload:
    def plain(q: Any, k: Any, v: Any) -> Any:
        q, k, v = (x.swapaxes(0, 1) for x in (q * width**-0.5, k, v))
        scores = jnp.where(jnp.tri(length, dtype=bool), q @ k.mT, -np.inf)
        return (jax.nn.softmax(scores) @ v).swapaxes(0, 1)

    return Workload(
        "attention",
        f"{heads} heads, length {length}, width {width}",
        tuple(_normal(3, length, heads, width)),
        (),
        ops.attention,
        {
            "matmuls": plain,
            "jax.nn": functools.partial(jax.nn.dot_product_attention, is_causal=True),
        },
        (1.5, 1.3),
    )


#: Each workload's maker, with its arguments at an odd size and at one that an interpreter can run.
WORKLOADS: dict[str, tuple[Callable[..., Workload], tuple[int, ...], tuple[int, ...]]] = {
    "histogram": (histogram, (15_000_017, 301), (2**16,)),
    "message_passing": (message_passing, (1_000_003, 47_111, 72), (2**12, 500)),
    "splat": (splat, (4_000_037, 501), (2**14, 64)),
    "csr_matvec": (csr_matvec, (190_001,), (1000,)),
    "selective_scan": (selective_scan, (2003, 3, 250, 16), (128,)),
    "layer_norm": (layer_norm, (4001, 1001), (256,)),
    "cross_entropy": (cross_entropy, (1001, 31_999), (32,)),
    "attention": (attention, (2003, 7, 72), (256,)),
}


def with_gradients(fn: Fn, workload: Workload) -> Fn:
    """The forward and backward passes, as a function of a cotangent and the arguments."""
    count = len(workload.floats)

    def both(cotangent: Any, *args: Any) -> Any:
        out, pull_back = jax.vjp(lambda *floats: fn(*floats, *args[count:]), *args[:count])
        return out, *pull_back(cotangent)

    return both


def parse_arguments(parser: argparse.ArgumentParser, rounds: int) -> argparse.Namespace:
    """Read the command line, with the choice of workloads and of rounds added to it."""
    names = ", ".join(WORKLOADS)
    parser.formatter_class = argparse.RawTextHelpFormatter
    parser.add_argument("workloads", nargs="*", help=f"any of {names} (default: all)")
    parser.add_argument("--rounds", type=int, default=rounds, help="timed calls of each contender")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {unknown.pop()!r}; choose from {names}")
    if args.rounds < 2:
        parser.error("--rounds must be at least 2")
    args.workloads = args.workloads or list(WORKLOADS)
    return args
