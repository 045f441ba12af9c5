"""Kernels as people first write them, with a program for each element, beside plain `jax.numpy`."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from plain_code import normal

import jaxext as jx


class Case(NamedTuple):
    """`others` are more spellings of the kernel: tiled by hand, or with the grid's axes swapped."""

    plain: Callable[..., Any]
    kernel: Callable[..., Any]
    args: tuple[Any, ...]
    trained: int = 1
    others: Mapping[str, Callable[..., Any]] = {}


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def uniform(*shape):
    return jnp.asarray(np.random.default_rng(shape).uniform(size=shape), jnp.float32)


def ids(count):
    return map(jx.program_id, range(count))


def splatting(side=256, count=512):
    def blend(state, blob, y, x):
        light, clear = state
        alpha = 0.5 * jnp.exp(
            -((y / side - blob[0]) ** 2 + (x / side - blob[1]) ** 2) * 200 * blob[2]
        )
        return [c + clear * alpha * blob[3 + k] for k, c in enumerate(light)], clear * (1 - alpha)

    def shade(blobs, y, x):
        zero = jnp.zeros(jnp.broadcast_shapes(y.shape, x.shape))
        step = lambda k, state: blend(state, blobs[k], y, x)
        return lax.fori_loop(0, count, step, ([zero] * 3, zero + 1))[0]

    @jx.kernel(out_shape=floats(3, side, side), grid=(side, side))
    def pixels(blobs, out):
        y, x = ids(2)
        for k, c in enumerate(shade(blobs, y, x)):
            out[k, y, x] = c

    @jx.kernel(out_shape=floats(3, side, side), grid=(side // 8, side // 32))
    def tiles(blobs, out):
        y, x = jx.program_id(0) * 8, jx.program_id(1) * 32
        for k, c in enumerate(shade(blobs, y + jnp.arange(8)[:, None], x + jnp.arange(32))):
            out[k, jx.ds(y, 8), jx.ds(x, 32)] = c

    plain = lambda blobs: jnp.stack(shade(blobs, jnp.arange(side)[:, None], jnp.arange(side)))
    return Case(plain, pixels, (uniform(count, 6),), others={"tiled": tiles})


def _material_points(dims, count, side, stress):
    corners = np.stack(np.meshgrid(*[range(3)] * dims, indexing="ij"), -1).reshape(-1, dims)

    def momenta(x, v, f):
        base = jnp.floor(x * (side - 3)).astype(int)
        d = corners - (x * (side - 3) - base + 0.5)
        weights = jnp.where(corners == 1, 0.75 - d**2, 0.5 * (1.5 - jnp.abs(d)) ** 2).prod(1)
        return tuple((base + corners).T), weights[:, None] * (v + d @ stress(f).T)

    @jx.kernel(out_shape=floats(*[side] * dims, dims), grid=count)
    def particles(f, v, x, out):
        p = jx.program_id(0)
        jx.atomic_add(out, *momenta(x[p], v[p], f[p]))

    def plain(f, v, x):
        cells, terms = jax.vmap(momenta)(x, v, f)
        return jnp.zeros((*[side] * dims, dims)).at[cells].add(terms)

    f = jnp.diag(jnp.linspace(0.7, 1.3, dims)) + normal(count, dims, dims, scale=0.03)
    return Case(plain, particles, (f, normal(count, dims), uniform(count, dims)), 2)


def mpm_2d(count=500_000):
    stress = lambda f: f @ f.T + (jnp.log(jnp.linalg.det(f)) - 1) * jnp.eye(2)
    return _material_points(2, count, 128, stress)


def mpm_3d(count=50_000):
    def stress(f):
        u, s, vt = jnp.linalg.svd(f, full_matrices=False)
        return (f - u @ vt) @ f.T + (s.prod() - 1) * jnp.eye(3)

    return _material_points(3, count, 32, stress)


def soft_dtw(pairs=256, n=64):
    def softmin(a, b, c):
        low = lax.stop_gradient(jnp.minimum(jnp.minimum(a, b), c))
        return low - jnp.log(jnp.exp(low - a) + jnp.exp(low - b) + jnp.exp(low - c))

    @jx.kernel(out_shape=floats(pairs), grid=pairs, scratch_shapes=floats(n + 1, n + 1))
    def table(x, y, out, r):
        p = jx.program_id(0)
        r[...] = jnp.full(r.shape, 1e4).at[0, 0].set(0)

        def cell(i, j):
            best = softmin(r[i, j], r[i, j + 1], r[i + 1, j])
            r[i + 1, j + 1] = (x[p, i] - y[p, j]) ** 2 + best

        lax.fori_loop(0, n, lambda i, _: lax.fori_loop(0, n, lambda j, _: cell(i, j), None), None)
        out[p] = r[n, n]

    def plain(x, y):
        """One antidiagonal at a time."""
        i, far = jnp.arange(n), jnp.full((1, pairs), 1e4)
        padded = jnp.pad(y.T[::-1], ((n, n), (0, 0)))

        def step(state, d):
            older, old = state
            cost = (x.T - lax.dynamic_slice_in_dim(padded, 2 * n - 1 - d, n)) ** 2
            new = cost + softmin(older[:-1], old[:-1], old[1:])
            new = jnp.where(((i <= d) & (d - i < n))[:, None], new, 1e4)
            return (old, jnp.concatenate([far, new])), None

        start = jnp.full((n + 1, pairs), 1e4)
        return lax.scan(step, (start.at[0].set(0), start), jnp.arange(2 * n - 1))[0][1][n]

    return Case(plain, table, (normal(pairs, n), normal(pairs, n, seed=1)), 2)


def hash_grid(count=65536, levels=16, size=2**16):
    def encode(lookup, x, level):
        x = x * (16 + 32 * level)
        base, total = jnp.floor(x), 0
        for corner in np.ndindex(2, 2, 2):
            c = (base + np.array(corner)).astype(jnp.uint32)
            slot = (c[0] ^ c[1] * np.uint32(2654435761) ^ c[2] * np.uint32(805459861)) % size
            weight = jnp.where(np.array(corner) == 1, x - base, 1 - (x - base)).prod()
            total += weight * lookup(level, slot.astype(int))
        return total

    def spelled(order):
        @jx.kernel(out_shape=floats(count, levels, 2), grid=(count, levels)[::order])
        def features(table, x, out):
            p, level = list(ids(2))[::order]
            out[p, level] = encode(lambda *at: table[at], x[p], level)

        return features

    def plain(table, x):
        one = lambda x, level: encode(lambda *at: table[at], x, level)
        return jax.vmap(jax.vmap(one, (0, None)), (None, 0), 1)(x, jnp.arange(levels))

    args = normal(levels, size, 2), uniform(count, 3)
    return Case(plain, spelled(1), args, others={"swapped": spelled(-1)})


def grid_sample(side=512, channels=3):
    def sample(image, y, x):
        y, x = y * (side - 1.001), x * (side - 1.001)
        i, j = y.astype(int), x.astype(int)
        u, v = y - i, x - j
        top = image(i, j) * (1 - v) + image(i, j + 1) * v
        return top * (1 - u) + (image(i + 1, j) * (1 - v) + image(i + 1, j + 1) * v) * u

    @jx.kernel(out_shape=floats(4, channels, side, side), grid=(4, side, side))
    def pixels(images, flow, out):
        n, y, x = ids(3)
        out[n, :, y, x] = sample(
            lambda i, j: images[n, :, i, j], flow[n, y, x, 0], flow[n, y, x, 1]
        )

    def plain(images, flow):
        one = lambda image, flow: sample(lambda i, j: image[i, j], flow[..., 0], flow[..., 1])
        return jax.vmap(jax.vmap(one, (0, None)))(images, flow)

    u = jnp.linspace(0.05, 0.95, side)
    flow = jnp.stack(jnp.meshgrid(u, u, indexing="ij"), -1) + 0.02 * uniform(4, side, side, 2)
    return Case(plain, pixels, (normal(4, channels, side, side), flow), 2)


def wave_3d(side=192):
    n = side - 2

    def update(u, old):
        around = u(0, 1, 1) + u(2, 1, 1) + u(1, 0, 1) + u(1, 2, 1) + u(1, 1, 0) + u(1, 1, 2)
        return 2 * u(1, 1, 1) - old + 0.1 * (around - 6 * u(1, 1, 1))

    def spelled(order):
        @jx.kernel(out_shape=floats(n, n, n), grid=(n, n, n))
        def cells(u, old, out):
            i, j, k = list(ids(3))[::order]
            out[i, j, k] = update(lambda a, b, c: u[i + a, j + b, k + c], old[i, j, k])

        return cells

    @jx.kernel(out_shape=floats(n, n, n), grid=(n, n))
    def rows(u, old, out):
        i, j = ids(2)
        out[i, j] = update(lambda a, b, c: u[i + a, j + b, c : c + n], old[i, j])

    plain = lambda u, old: update(lambda a, b, c: u[a : a + n, b : b + n, c : c + n], old)
    args = normal(side, side, side), normal(n, n, n)
    return Case(plain, spelled(1), args, 2, {"tiled": rows, "swapped": spelled(-1)})


def causal_convolution(batch=8, length=2048, channels=256, taps=4):
    @jx.kernel(out_shape=floats(batch, length, channels), grid=(batch, length, channels))
    def elements(x, w, out):
        b, t, c = ids(3)
        terms = (w[k, c] * jx.load(x, (b, t - k, c), mask=t >= k, other=0.0) for k in range(taps))
        out[b, t, c] = sum(terms)

    @jx.kernel(out_shape=floats(batch, length, channels), grid=(batch, length))
    def rows(x, w, out):
        b, t = ids(2)
        out[b, t] = sum(w[k] * jx.load(x, (b, t - k), mask=t >= k, other=0.0) for k in range(taps))

    def plain(x, w):
        padded = jnp.pad(x, ((0, 0), (taps - 1, 0), (0, 0)))
        return sum(w[k] * padded[:, taps - 1 - k :][:, :length] for k in range(taps))

    args = normal(batch, length, channels), normal(taps, channels)
    return Case(plain, elements, args, 2, {"tiled": rows})


CASES = [splatting, mpm_2d, mpm_3d, soft_dtw, hash_grid, grid_sample, wave_3d, causal_convolution]
