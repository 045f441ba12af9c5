"""Models as their users would write them. Each takes what is put around a block or a step."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax


def same(fn):
    return fn


def normal(*shape, scale=1.0):
    return scale * jax.random.normal(jax.random.key(sum(shape)), shape)


class Block(eqx.Module):
    norms: tuple
    attention: eqx.nn.MultiheadAttention
    mlp: eqx.nn.MLP
    dropout: eqx.nn.Dropout

    def __init__(self, width, key):
        first, second = jax.random.split(key)
        self.norms = eqx.nn.LayerNorm(width), eqx.nn.LayerNorm(width)
        self.attention = eqx.nn.MultiheadAttention(4, width, key=first)
        self.mlp = eqx.nn.MLP(width, width, 4 * width, 1, jax.nn.gelu, key=second)
        self.dropout = eqx.nn.Dropout(0.1)

    def __call__(self, x, key):
        y = jax.vmap(self.norms[0])(x)
        x = x + self.attention(y, y, y)
        return x + self.dropout(jax.vmap(self.mlp)(jax.vmap(self.norms[1])(x)), key=key)


def transformer(wrap=same, layers=12, width=128, batch=8, length=128):
    blocks = [Block(width, key) for key in jax.random.split(jax.random.key(0), layers)]
    params, rest = eqx.partition(blocks, eqx.is_array)

    def loss(params, x, key):
        for own, static, subkey in zip(params, rest, jax.random.split(key, layers), strict=True):
            run = lambda own, x, keys, static=static: jax.vmap(eqx.combine(own, static))(x, keys)
            x = wrap(run)(own, x, jax.random.split(subkey, len(x)))
        return (x**2).mean()

    return loss, (params, normal(batch, length, width), jax.random.key(1))


def scanned_transformer(wrap=same, layers=12, width=128, batch=8, length=128):
    keys = jax.random.split(jax.random.key(0), layers)
    params, rest = eqx.partition(eqx.filter_vmap(lambda key: Block(width, key))(keys), eqx.is_array)

    def loss(params, x, key):
        def run(x, layer):
            keys = jax.random.split(layer[1], len(x))
            return jax.vmap(eqx.combine(layer[0], rest))(x, keys), None

        return (lax.scan(wrap(run), x, (params, jax.random.split(key, layers)))[0] ** 2).mean()

    return loss, (params, normal(batch, length, width), jax.random.key(1))


def unet(wrap=same, side=64, batch=8, widths=(16, 32, 64)):
    def pair(w, x):
        for kernel in w:
            x = lax.conv_general_dilated(
                x, kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")
            )
            x = jax.nn.silu(jax.nn.standardize(x, (1, 2)))
        return x

    def loss(params, x):
        (down, up), skips = params, []
        for w in down[:-1]:
            skips.append(x := wrap(pair)(w, x))
            n, h, _, c = x.shape
            x = x.reshape(n, h // 2, 2, h // 2, 2, c).mean((2, 4))
        x = wrap(pair)(down[-1], x)
        for w in up:
            x = wrap(pair)(w, jnp.concatenate([x.repeat(2, 1).repeat(2, 2), skips.pop()], -1))
        return (x**2).mean()

    weights = lambda a, b: (normal(3, 3, a, b, scale=0.1), normal(3, 3, b, b, scale=0.1))
    down = [weights(a, b) for a, b in zip((3, *widths), widths, strict=False)]
    up = [weights(a + b, b) for a, b in zip(widths[::-1], widths[-2::-1], strict=False)]
    return loss, ((down, up), normal(batch, side, side, 3))


def _cell(w, h, x):
    gate = jax.nn.sigmoid(h @ w[0] + x)
    return gate * h + (1 - gate) * jnp.tanh(h @ w[1] + x)


def _recur(wrap, w, h, xs):
    return lax.scan(wrap(lambda h, x: (_cell(w, h, x), None)), h, xs)[0]


def long_scan(wrap=same, steps=10_000, batch=16, width=64):
    loss = lambda w, h, xs: (_recur(wrap, w, h, xs) ** 2).mean()
    return loss, (normal(2, width, width, scale=0.1), normal(batch, width), normal(steps, width))


def nested_scans(wrap=same, outer=8, inner=500, batch=32, width=64):
    def loss(w, h, xs):
        episode = lambda h, xs: (jnp.sin(_recur(wrap, w, h, xs)), None)
        return (lax.scan(wrap(episode), h, xs)[0] ** 2).mean()

    return loss, (
        normal(2, width, width, scale=0.1),
        normal(batch, width),
        normal(outer, inner, width),
    )


def encoder_decoder(wrap=same, steps=200, batch=32, width=128):
    def loss(w, h, xs):
        def decode(state, target):
            h = _cell(w[1], state[0], target)
            return (h, state[1] + ((h - target) ** 2).mean()), None

        return lax.scan(wrap(decode), (_recur(wrap, w[0], h, xs), 0.0), xs[::-1])[0][1]

    return loss, (normal(2, 2, width, width, scale=0.1), normal(batch, width), normal(steps, width))


MODELS = [transformer, scanned_transformer, unet, long_scan, nested_scans, encoder_decoder]
