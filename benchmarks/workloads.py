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

import jaxext as jx
from jaxext import ops

Fn = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Workload:
    """`floats` come first among the arguments, and the gradient is taken for all of them.

    `targets` are speed-ups over XLA, and `peer_target` one over the fastest library. `c_target` is
    the time over that of hand-written C.
    """

    name: str
    size: str
    floats: tuple[Any, ...]
    integers: tuple[Any, ...]
    kernel: Fn
    baselines: Mapping[str, Fn]
    targets: tuple[float, float | None]
    memory_target: float | None = None
    peer_target: float = 1
    c_target: float = 1.25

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
        c_target=1.75,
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


def _plain_cross_entropy(logits: Any, labels: Any) -> Any:
    return jax.nn.logsumexp(logits, 1) - jnp.take_along_axis(logits, labels[:, None], 1)[:, 0]


def cross_entropy(rows: int = 1024, classes: int = 32_000) -> Workload:
    return Workload(
        "cross_entropy",
        f"{rows} × {classes:,}",
        (_normal(rows, classes),),
        (_integers(classes, rows),),
        ops.cross_entropy,
        {"logsumexp": _plain_cross_entropy},
        (1, 1),
    )


def _plain_attention(q: Any, k: Any, v: Any) -> Any:
    q, k, v = (x.swapaxes(0, 1) for x in (q * q.shape[-1] ** -0.5, k, v))
    scores = jnp.where(jnp.tri(q.shape[1], dtype=bool), q @ k.mT, -np.inf)
    return (jax.nn.softmax(scores) @ v).swapaxes(0, 1)


def attention(length: int = 2048, heads: int = 8, width: int = 64) -> Workload:
    return Workload(
        "attention",
        f"{heads} heads, length {length}, width {width}",
        tuple(_normal(3, length, heads, width)),
        (),
        ops.attention,
        {
            "matmuls": _plain_attention,
            "jax.nn": functools.partial(jax.nn.dot_product_attention, is_causal=True),
        },
        (1.5, 1.3),
    )


def embedding_bag(bags: int = 16_384, rows: int = 2**20, width: int = 64) -> Workload:
    return Workload(
        "embedding_bag",
        f"{bags:,} bags of 32, a table of {rows:,} × {width}",
        (_normal(rows, width),),
        (_integers(rows, bags, 32),),
        ops.embedding_bag,
        {"gather": lambda table, ids: table[ids].sum(1)},
        (1, 1),
    )


@jx.kernel(
    out_shape=lambda a, b: jax.ShapeDtypeStruct((len(a), b.shape[1]), a.dtype),
    grid=lambda a, b: (jx.cdiv(len(a), 256), jx.cdiv(b.shape[1], 256)),
    in_specs=lambda a, b: [
        jx.BlockSpec((256, len(b)), lambda i, j: (i, 0)),
        jx.BlockSpec((len(b), 256), lambda i, j: (0, j)),
    ],
    out_specs=jx.BlockSpec((256, 256), lambda i, j: (i, j)),
)
def blocked_product(a: jax.Ref, b: jax.Ref, out: jax.Ref) -> None:
    out[...] = a[...] @ b[...]


def product(n: int = 1024) -> Workload:
    floats, plain = tuple(_normal(2, n, n)), {"matmul": jnp.matmul}
    targets = 1 / 1.1, 1 / 1.1
    return Workload(
        "product", f"{n}³", floats, (), blocked_product, plain, targets, peer_target=1 / 1.1
    )


def linear_cross_entropy(rows: int = 1024, width: int = 256, classes: int = 32_000) -> Workload:
    return Workload(
        "linear_cross_entropy",
        f"{rows} × {width} × {classes:,}",
        (_normal(rows, width), _normal(width, classes) * width**-0.5),
        (_integers(classes, rows),),
        ops.linear_cross_entropy,
        {"logsumexp": lambda x, w, labels: _plain_cross_entropy(x @ w, labels)},
        (1, 1),
    )


def grouped_matmul(rows: int = 8192, width: int = 512, groups: int = 8) -> Workload:
    sizes = _rng.multinomial(rows, _rng.dirichlet([4] * groups))

    def known_sizes(x: Any, w: Any, _: Any) -> Any:
        parts = jnp.split(x, sizes.cumsum()[:-1])
        return jnp.concatenate([part @ matrix for part, matrix in zip(parts, w, strict=True)])

    return Workload(
        "grouped_matmul",
        f"{rows} × {width} × {width}, {groups} groups",
        (_normal(rows, width), _normal(groups, width, width)),
        (jnp.asarray(sizes, np.int32),),
        ops.grouped_matmul,
        {"ragged_dot": lax.ragged_dot, "known sizes": known_sizes},
        (1, 1),
    )


def transformer(
    length: int = 1024, batch: int = 2, width: int = 256, layers: int = 4, vocabulary: int = 8192
) -> Workload:
    """The loss of a decoder with heads of width 64. Each layer has four matrices."""

    def loss(norm: Fn, attend: Fn, predict: Fn, table: Any, head: Any, *rest: Any) -> Any:
        *weights, tokens = rest
        x = table[tokens[:, :-1]]
        for at in range(0, len(weights), 4):
            qkv, mix, up, down = weights[at : at + 4]
            parts = (y.reshape(batch, length, -1, 64) for y in jnp.split(norm(x) @ qkv, 3, -1))
            x += attend(*parts).reshape(x.shape) @ mix
            x += jax.nn.gelu(norm(x) @ up) @ down
        return predict(norm(x).reshape(-1, width), head, tokens[:, 1:].ravel()).mean()

    shapes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)] * layers
    matrices = (_normal(*shape) * shape[0] ** -0.5 for shape in [(width, vocabulary), *shapes])
    predict = lambda x, w, labels: _plain_cross_entropy(x @ w, labels)
    plain = functools.partial(loss, jax.nn.standardize, jax.vmap(_plain_attention), predict)
    return Workload(
        "transformer",
        f"{layers} layers of width {width}, {batch} × {length} tokens",
        (_normal(vocabulary, width), *matrices),
        (_integers(vocabulary, batch, length + 1),),
        functools.partial(loss, ops.layer_norm, ops.attention, ops.linear_cross_entropy),
        {"plain": plain},
        (1, 1),
        peer_target=1.15,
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
    "embedding_bag": (embedding_bag, (16_001, 1_000_003, 72), (64, 1000)),
    "product": (product, (1001,), (300,)),
    "linear_cross_entropy": (linear_cross_entropy, (1001, 250, 31_999), (64, 32, 1000)),
    "grouped_matmul": (grouped_matmul, (8009, 500, 7), (256, 32)),
    "transformer": (transformer, (1001,), (32, 2, 64, 1, 100)),
}


def with_gradients(fn: Fn, workload: Workload) -> Fn:
    """The forward and backward passes, as a function of a cotangent and the arguments."""
    count = len(workload.floats)

    def both(cotangent: Any, *args: Any) -> Any:
        out, pull_back = jax.vjp(lambda *floats: fn(*floats, *args[count:]), *args[:count])
        return out, *pull_back(cotangent)

    return both


def parse_arguments(
    parser: argparse.ArgumentParser, rounds: int, argv: list[str] | None = None
) -> argparse.Namespace:
    """Read the command line, with the choice of workloads and of rounds added to it."""
    names = ", ".join(WORKLOADS)
    parser.formatter_class = argparse.RawTextHelpFormatter
    parser.add_argument("workloads", nargs="*", help=f"any of {names} (default: all)")
    parser.add_argument("--rounds", type=int, default=rounds, help="timed calls of each contender")
    args = parser.parse_args(argv)
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {unknown.pop()!r}; choose from {names}")
    if args.rounds < 2:
        parser.error("--rounds must be at least 2")
    args.workloads = args.workloads or list(WORKLOADS)
    return args
