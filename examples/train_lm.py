"""Train a small Mamba-style character model whose kernels are written forward only.

python examples/train_lm.py                    # Python's documentation, about a minute
python examples/train_lm.py --text book.txt --steps 1000
python examples/train_lm.py --devices 4        # data-parallel, with the same losses
python examples/train_lm.py --compare          # beside the same model in plain jax.numpy
"""

import argparse
import contextlib
import functools
import itertools
import statistics
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from measure import temporary_bytes
from text_file import read_text

import jaxext as jx

WIDTH, INNER, STATE, RANK, TAPS = 64, 128, 16, 8, 4
Layers = jx.Axis("layers", 3)
BATCH, LENGTH = 16, 128


@jx.kernel(
    out_shape=lambda table, ids: jax.ShapeDtypeStruct((*ids.shape, table.shape[1]), table.dtype),
    grid=lambda table, ids: len(ids),
)
def embed(table, ids, out):
    """One program for each sequence. The derived gradient adds each row back into the table."""
    sequence = jx.program_id(0)
    out[sequence] = jx.load(table, ids[sequence])


class Parts(NamedTuple):
    """What the model is made of: jaxext's kernels, or plain `jax.numpy`."""

    embed: Callable
    scan: Callable
    norm: Callable
    cross_entropy: Callable
    fold: Callable


KERNELS = Parts(
    embed,
    jx.ops.selective_scan,
    jx.ops.rms_norm,
    jx.ops.cross_entropy,
    lambda step, x, layers: jx.fold(step, Layers, remat=True)(x, layers),
)


def plain_parts(remat_layers: bool = True, remat_steps: bool = True) -> Parts:
    def scan(x, delta, A, B, C, D):
        def step(h, inputs):
            x, dt, b, c = inputs
            h = jnp.exp(dt[..., None] * A) * h + (dt * x)[..., None] * b[:, None]
            return h, jnp.einsum("bdn,bn->bd", h, c)

        inputs = [z.swapaxes(0, 1) for z in (x, delta, B, C)]
        step = jax.checkpoint(step) if remat_steps else step
        return jax.lax.scan(step, jnp.zeros((len(x), *A.shape)), inputs)[1].swapaxes(0, 1) + D * x

    def fold(step, x, layers):
        step = jax.checkpoint(step) if remat_layers else step
        return jax.lax.scan(lambda x, layer: (step(x, layer), None), x, layers)[0]

    def norm(x, scale):
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5) * scale

    cross_entropy = optax.softmax_cross_entropy_with_integer_labels
    return Parts(lambda table, ids: table[ids], scan, norm, cross_entropy, fold)


def dense(key, rows, columns):
    return jax.random.normal(key, (rows, columns)) / rows**0.5


class Block(eqx.Module):
    scale: jax.Array
    to_inner: jax.Array
    to_gate: jax.Array
    taps: jax.Array
    to_selection: jax.Array
    to_delta: jax.Array
    delta_bias: jax.Array
    log_rate: jax.Array
    skip: jax.Array
    to_outer: jax.Array

    def __init__(self, key):
        keys = jax.random.split(key, 6)
        self.scale, self.skip = jnp.ones(WIDTH), jnp.ones(INNER)
        self.to_inner, self.to_gate = dense(keys[0], WIDTH, INNER), dense(keys[1], WIDTH, INNER)
        self.taps = dense(keys[2], TAPS, INNER)
        self.to_selection = dense(keys[3], INNER, RANK + 2 * STATE)
        self.to_delta = dense(keys[4], RANK, INNER)
        self.delta_bias = jnp.linspace(-6.0, -2.0, INNER)
        self.log_rate = jnp.tile(jnp.log(jnp.arange(1.0, STATE + 1)), (INNER, 1))
        self.to_outer = dense(keys[5], INNER, WIDTH) / 2

    def __call__(self, x, parts: Parts):
        normed = parts.norm(x, self.scale)
        past = jnp.pad(normed @ self.to_inner, ((0, 0), (TAPS - 1, 0), (0, 0)))
        u = jax.nn.silu(sum(past[:, k : k + x.shape[1]] * self.taps[k] for k in range(TAPS)))
        low_rank, B, C = jnp.split(u @ self.to_selection, [RANK, RANK + STATE], -1)
        delta = jax.nn.softplus(low_rank @ self.to_delta + self.delta_bias)
        y = parts.scan(u, delta, -jnp.exp(self.log_rate), B, C, self.skip)
        return x + (y * jax.nn.silu(normed @ self.to_gate)) @ self.to_outer


class Model(eqx.Module):
    table: jax.Array
    layers: Block
    scale: jax.Array
    to_logits: jax.Array

    def __init__(self, vocabulary: int, key):
        keys = jax.random.split(key, 3)
        self.table = jax.random.normal(keys[0], (vocabulary, WIDTH))
        self.layers = eqx.filter_vmap(Block)(jax.random.split(keys[1], Layers.size))
        self.scale, self.to_logits = jnp.ones(WIDTH), dense(keys[2], WIDTH, vocabulary) / 4

    def __call__(self, ids, parts: Parts):
        x = parts.fold(lambda x, layer: layer(x, parts), parts.embed(self.table, ids), self.layers)
        return parts.norm(x, self.scale) @ self.to_logits


def loss_of(model: Model, batch, parts: Parts):
    return parts.cross_entropy(model(batch[:, :-1], parts), batch[:, 1:]).mean()


def compile_step(parts: Parts, optimizer, *args):
    def step(model, state, batch):
        loss, gradients = jax.value_and_grad(loss_of)(model, batch, parts)
        updates, state = optimizer.update(gradients, state, model)
        return optax.apply_updates(model, updates), state, loss

    return jax.jit(step).lower(*args).compile()


def batches(ids: np.ndarray):
    """Windows at random places. A short text wraps around."""
    rng = np.random.default_rng(0)
    while True:
        starts = rng.integers(
            0, max(len(ids) - LENGTH, len(ids) * (len(ids) <= LENGTH)), (BATCH, 1)
        )
        yield ids[(starts + np.arange(LENGTH + 1)) % len(ids)]


def train(model: Model, optimizer, data, steps: int, devices: int = 1):
    """Returns the trained model and its speed in tokens per second."""
    print("compiling ...", flush=True)
    state = optimizer.init(model)
    if devices > 1:  # Sharding the batch is all that it takes: the kernels split themselves.
        mesh = jax.sharding.Mesh(jax.devices()[:devices], "data")
        model, state = jax.device_put((model, state), jax.NamedSharding(mesh, jax.P()))
        data = (jax.device_put(batch, jax.NamedSharding(mesh, jax.P("data"))) for batch in data)
    step = compile_step(KERNELS, optimizer, model, state, next(data))
    start = time.perf_counter()
    for i in range(1, steps + 1):
        model, state, loss = step(model, state, next(data))
        line = f"step {i:>{len(str(steps))}}/{steps}  loss {loss:.3f}"
        if i in (1, steps) or i % max(steps // 10, 10) == 0:
            print(f"{line}  {time.perf_counter() - start:5.1f} s", flush=True)
        elif sys.stdout.isatty():
            print(line, end="\r", flush=True)
    speed = steps * BATCH * LENGTH / (time.perf_counter() - start)
    return jax.device_put(model, jax.devices()[0]), speed


def sample(model: Model, prompt: np.ndarray, length: int) -> np.ndarray:
    def extend(window, key):
        token = jax.random.categorical(key, model(window[None], KERNELS)[0, -1] / 0.7)
        return jnp.append(window[1:], token), token

    keys = jax.random.split(jax.random.key(1), length)
    return np.asarray(jax.jit(lambda: jax.lax.scan(extend, prompt, keys)[1])())


def compare(model: Model, optimizer, batch) -> None:
    """Check the kernels against plain `jax.numpy`, then time a whole training step of each."""
    (loss, ours), (expected, theirs) = (
        jax.jit(jax.value_and_grad(functools.partial(loss_of, parts=parts)))(model, batch)
        for parts in (KERNELS, plain_parts())
    )
    errors = jax.tree.map(lambda a, b: float(jnp.abs(a - b).max() / jnp.abs(b).max()), ours, theirs)
    print(f"\nThe losses are {loss:.5f} with kernels and {expected:.5f} without.")
    print(f"The gradients differ by at most {max(jax.tree.leaves(errors)):.1e} of their size.\n")

    contenders = {"jaxext": KERNELS}
    for layers, steps in itertools.product((False, True), repeat=2):
        remat = " and ".join(["layers"] * layers + ["steps"] * steps) or "nothing"
        contenders[f"jax.numpy, recomputing {remat}"] = plain_parts(layers, steps)
    args = model, optimizer.init(model), batch
    compiled = {name: compile_step(parts, optimizer, *args) for name, parts in contenders.items()}
    times = {name: [] for name in compiled}
    for name in list(compiled) * 8:
        start = time.perf_counter()
        jax.block_until_ready(compiled[name](*args))
        times[name].append(time.perf_counter() - start)
    speeds = {name: BATCH * LENGTH / statistics.median(t[1:]) for name, t in times.items()}
    for name, speed in speeds.items():
        memory = temporary_bytes(compiled[name]) / 2**20
        print(f"{name:<40} {speed:9,.0f} tokens per second {memory:7.1f} MiB")
    ratio = speeds.pop("jaxext") / max(speeds.values())
    print(f"jaxext is {ratio:.1f}x as fast as the best of the others.")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "--text", metavar="FILE", help="the text to learn (default: Python's documentation)"
    )
    parser.add_argument(
        "--steps", type=int, help="training steps (default: 800, or 40 with --compare)"
    )
    parser.add_argument(
        "--backend", choices=["cpu", "xla", "triton", "debug"], help="of the kernels"
    )
    parser.add_argument(
        "--compare", action="store_true", help="also time the model in plain jax.numpy"
    )
    parser.add_argument(
        "--devices", type=int, default=1, help="to split each batch among (a CPU stands in for any)"
    )
    args = parser.parse_args(argv)
    if args.devices < 1 or BATCH % args.devices:
        parser.error(f"--devices is {args.devices}, but must divide the batch of {BATCH}")
    if args.devices > max(jax.config.jax_num_cpu_devices, 1):
        jax.config.update("jax_num_cpu_devices", args.devices)
    if args.devices > jax.device_count():
        parser.error(f"--devices is {args.devices}, but there are {jax.device_count()}")
    steps = (40 if args.compare else 800) if args.steps is None else args.steps
    if steps < 1:
        parser.error(f"--steps is {steps}, but must be at least 1")
    try:
        text = read_text(args.text)
    except ValueError as error:
        parser.error(str(error))

    alphabet, ids = np.unique(
        np.frombuffer(text.encode("utf-32-le"), np.uint32), return_inverse=True
    )
    print(f"{len(text):,} characters, {len(alphabet)} of them distinct")
    data, model = batches(ids.astype(np.int32)), Model(len(alphabet), jax.random.key(0))
    rate = optax.cosine_decay_schedule(1e-2, steps, alpha=0.1)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate))
    with jx.use_backend(args.backend) if args.backend else contextlib.nullcontext():
        model, speed = train(model, optimizer, data, steps, args.devices)
        written = "".join(map(chr, alphabet[sample(model, next(data)[0, :64], 300)]))
        encoding = sys.stdout.encoding or "utf-8"
        print(f"\nsample:\n{written.encode(encoding, 'replace').decode(encoding)}\n")
        print(f"{speed:,.0f} tokens per second")
        if args.compare:
            compare(model, optimizer, next(data))


if __name__ == "__main__":
    main()
