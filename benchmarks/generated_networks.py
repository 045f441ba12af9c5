"""Seeded neural networks over many widths, batches, dtypes and kinds of layer.

Products take most of their time, so XLA's libraries are hard to beat.
"""

import math
import random

import jax
import jax.numpy as jnp
import numpy as np
from generated_programs import Generated
from jax import lax

#: The multiplications of one layer.
_MOST_TERMS = 2**29
ACTIVATIONS = {"relu": jax.nn.relu, "tanh": jnp.tanh, "gelu": jax.nn.gelu, "sine": jnp.sin}


def _dense(x, w, act):
    return act(x @ w["square"] + w["bias"])


def _block(x, w, act):
    return x + act(jax.nn.standardize(x) @ w["up"]) @ w["down"]


def _gated(x, w, act):
    a, b = jnp.split(x @ w["up"], 2, -1)
    return jnp.concatenate([act(a) * b, a], -1) @ w["down"]


def _normed(x, w, act):
    return act(jax.nn.standardize(x @ w["square"].T, range(x.ndim - 1)))


def _attention(x, w, act):
    """Over the last axis of the batch, or over parts of it."""
    length = max(n for n in range(1, 513) if x.shape[-2] % n == 0)
    q, heads = x.reshape(-1, length, x.shape[-1]), math.gcd(x.shape[-1], 4)
    q, k = (y.reshape(*q.shape[:2], heads, -1) for y in (q, q @ w["square"]))
    return x + jax.nn.dot_product_attention(q, k, act(k), is_causal=heads > 2).reshape(x.shape)


def _mixing(x, w, act):
    """Each row takes in some others, as in a graph."""
    rows = x.reshape(-1, x.shape[-1])
    n = len(rows)
    senders, receivers = (jnp.arange(2 * n) * k % n for k in (7, 13))
    messages = act((rows[senders] - rows[receivers]) @ w["square"])
    return jax.ops.segment_sum(messages, receivers, n).reshape(x.shape)


def _convolved(x, w, act, stride=1, layout=("NHWC", "HWIO", "NHWC")):
    """The batch is of images, which are turned for a layout with the channels first."""
    orders = (0, 3, 1, 2), (3, 2, 0, 1), (0, 2, 3, 1)
    a, b, back = orders if layout[0] == "NCHW" else [range(4)] * 3
    x, filters = x.transpose(a), w["filters"].transpose(b)
    y = lax.conv_general_dilated(x, filters, (stride,) * 2, "SAME", dimension_numbers=layout)
    return act(y.transpose(back) + w["bias"])


def _planar(x, w, act):
    return _convolved(x, w, act, layout=("NCHW", "OIHW", "NCHW"))


def _doubled(x):
    return x.repeat(2, 1).repeat(2, 2)


def _strided(x, w, act):
    return _doubled(_convolved(x, w, act, 2))


def _pooled(x, w, act):
    window = 1, 2, 2, 1
    y = lax.reduce_window(_convolved(x, w, act), -jnp.inf, lax.max, window, window, "VALID")
    return _doubled(y)


ON_IMAGES = {f.__name__[1:]: f for f in (_convolved, _planar, _strided, _pooled, _dense, _normed)}
LAYERS = {f.__name__[1:]: f for f in (_dense, _block, _gated, _normed, _attention, _mixing)}
USES = "forward", "gradient", "gradient", "outer loss", "slope", "training", "ensemble"


def generate(seed: int) -> Generated:
    pick, numbers = random.Random(seed), np.random.default_rng(seed)
    width = pick.choice([12, 16, 24, 32, 48, 50, 64, 64, 96, 100, 128, 128, 200, 256, 300, 512])
    hidden = width * pick.choice([2, 2, 4])
    rows = min(int(2 ** pick.uniform(6, 15)), _MOST_TERMS // (width * hidden))
    length = pick.choice([0, 0, 16, 50, 64, 128, 256])
    batch = (rows // length, length) if 0 < 2 * length <= rows else (rows - rows % 16,)
    dtype = pick.choice(["float32"] * 6 + ["float64", "bfloat16"])
    names = pick.choices(list(LAYERS), [4, 3, 1, 1, 2, 1], k=pick.randint(1, 4))
    if seed % 3 == 0:
        width, side = (
            min(width, pick.choice([16, 32, 64, 128])),
            pick.choice([6, 8, 10, 14, 28, 32, 64]),
        )
        batch = (
            max(min(rows, _MOST_TERMS // (9 * width**2)) // side**2, 1),
            side,
            side,
        )
        names = pick.choices(list(ON_IMAGES), [4, 2, 1, 2, 1, 1], k=len(names))
    act, use = pick.choice(list(ACTIVATIONS)), pick.choice(USES)
    use = "forward" if dtype == "bfloat16" else use  # XLA's sums in a gradient lose most digits.
    members = (pick.choice([2, 5]),) if use == "ensemble" else ()

    def normal(*shape, scale=1.0):
        return (numbers.normal(size=shape) * scale).astype(jnp.dtype(dtype))

    shapes = {"square": (width, width), "up": (width, hidden), "down": (hidden, width)}
    shapes |= {"bias": (width,), "filters": (3, 3, width, width)}
    weights = [
        {
            k: normal(*members, *shape, scale=max(math.prod(shape[:-1]), width) ** -0.5)
            for k, shape in shapes.items()
        }
        for _ in names
    ]

    def model(weights, x):
        for name, w in zip(names, weights, strict=True):
            x = (LAYERS | ON_IMAGES)[name](x, w, ACTIVATIONS[act])
        return x

    def loss(weights, x):
        return jnp.square(model(weights, x) - x).mean()

    def slope(weights, x):
        return jnp.square(jax.jvp(lambda x: model(weights, x), (x,), (jnp.cos(x),))[1]).mean()

    def training(weights, x):
        def step(weights, _):
            value, gradient = jax.value_and_grad(loss)(weights, x)
            return jax.tree.map(lambda w, g: w - 0.01 * g, weights, gradient), value

        return lax.scan(step, weights, length=3)

    def with_outer_loss(f):
        return jax.value_and_grad(lambda weights, x: f(weights, x).std())

    fn, *around = {
        "forward": (model,),
        "gradient": (loss, jax.value_and_grad),
        "outer loss": (model, with_outer_loss),
        "slope": (slope, jax.grad),
        "training": (training,),
        "ensemble": (jax.vmap(jax.value_and_grad(loss), (0, None)),),
    }[use]
    shape = *batch, width
    description = f"{use} of {'+'.join(names)} with {act} on {dtype}{list(shape)}, {hidden} wide"
    return Generated(fn, [weights, normal(*shape)], dtype == "float64", True, description, *around)
