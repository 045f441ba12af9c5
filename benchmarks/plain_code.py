"""Programs in plain `jax.numpy` and `lax`, as their users would write them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


class Program(NamedTuple):
    """The gradient is taken in the first `trained` arguments."""

    fn: Callable[..., Any]
    args: tuple[Any, ...]
    trained: int = 1
    tolerance: float = 1e-3


def normal(*shape: int, scale: float = 1.0, seed: int = 0) -> jax.Array:
    return jnp.asarray(
        scale * np.random.default_rng([seed, *shape]).normal(size=shape), jnp.float32
    )


def rk4(f, y, dt):
    k1 = f(y)
    k2 = f(y + dt / 2 * k1)
    k3 = f(y + dt / 2 * k2)
    k4 = f(y + dt * k3)
    return y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)


def pendulums(count=8192, steps=200):
    def swing(params, y):
        f = lambda y: jnp.stack([y[1], -params[0] * jnp.sin(y[0]) - params[1] * y[1]])
        return lax.scan(lambda y, _: (rk4(f, y, 0.01), None), y, length=steps)[0]

    return Program(jax.vmap(swing, (None, 0)), (jnp.array([9.8, 0.1]), normal(count, 2)), 2)


def _filter(solve):
    def run(model, start, ys):
        a, h, q, r = model

        def step(state, y):
            x, p = state
            x, p = a @ x, a @ p @ a.T + q
            s = h @ p @ h.T + r
            gain = solve(s, h @ p).T
            x = x + gain @ (y - h @ x)
            return (x, p - gain @ s @ gain.T), x

        return lax.scan(step, (jnp.zeros(4), start), ys)[1]

    model = 0.9 * jnp.eye(4) + normal(4, 4, scale=0.03), normal(2, 4), 0.1 * jnp.eye(4), jnp.eye(2)
    return run, model


def kalman_filters(count=1024, steps=256):
    run, model = _filter(jnp.linalg.solve)
    starts = jnp.eye(4) * (1 + normal(count, 1, 1) ** 2)
    return Program(jax.vmap(run, (None, 0, 0)), (model, starts, normal(count, steps, 2)))


def kalman_cholesky(steps=2000):
    linalg = jax.scipy.linalg
    run, model = _filter(lambda s, b: linalg.cho_solve(linalg.cho_factor(s, lower=True), b))
    return Program(run, (model, jnp.eye(4), normal(steps, 2)))


def bodies(count=3000):
    def forces(x, mass):
        d = x[None] - x[:, None]
        r2 = (d * d).sum(-1) + 0.01
        return (d * (mass * lax.rsqrt(r2) / r2)[..., None]).sum(1)

    return Program(forces, (normal(count, 3), 1 + normal(count) ** 2))


def mixture(count=100_000, k=32, d=8):
    def likelihood(params, x):
        means, log_scales, logits = params
        z = (x[:, None] - means) * jnp.exp(-log_scales)
        joint = -0.5 * (z * z).sum(-1) - log_scales.sum(-1) + jax.nn.log_softmax(logits)
        return jax.nn.logsumexp(joint, 1).mean()

    params = normal(k, d), normal(k, d, scale=0.1, seed=1), normal(k)
    return Program(likelihood, (params, normal(count, d)))


def grus(count=256, steps=128, width=16, features=4):
    def run(params, xs):
        w, u, bias = params

        def step(h, x):
            (xr, xz, xn), (hr, hz, hn) = jnp.split(x @ w + bias, 3), jnp.split(h @ u, 3)
            r, z = jax.nn.sigmoid(xr + hr), jax.nn.sigmoid(xz + hz)
            return (1 - z) * jnp.tanh(xn + r * hn) + z * h, None

        return lax.scan(step, jnp.zeros(width), xs)[0]

    params = normal(features, 3 * width), normal(width, 3 * width, scale=0.2), normal(3 * width)
    return Program(jax.vmap(run, (None, 0)), (params, normal(count, steps, features)))


def lstm(steps=2000, width=32, features=8):
    def run(params, xs):
        def step(state, x):
            h, c = state
            i, f, g, o = jnp.split(jnp.concatenate([x, h]) @ params[0] + params[1], 4)
            c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.nn.sigmoid(o) * jnp.tanh(c)
            return (h, c), h

        return lax.scan(step, (jnp.zeros(width), jnp.zeros(width)), xs)[1]

    params = normal(features + width, 4 * width, scale=0.15), normal(4 * width, scale=0.1)
    return Program(run, (params, normal(steps, features)))


def hmms(count=512, steps=256, states=8, symbols=16):
    def likelihood(params, observed):
        move, emit = (jax.nn.log_softmax(x) for x in params)
        step = lambda a, y: (jax.nn.logsumexp(a[:, None] + move, 0) + emit[:, y], None)
        return jax.nn.logsumexp(lax.scan(step, jnp.zeros(states), observed)[0])

    observed = jnp.asarray(np.random.default_rng(0).integers(0, symbols, (count, steps)))
    params = normal(states, states), normal(states, symbols)
    return Program(jax.vmap(likelihood, (None, 0)), (params, observed))


def ray_marching(side=256):
    def depth(spheres, direction):
        def distance(p):
            return jnp.minimum((jnp.linalg.norm(p - spheres, axis=1) - 0.5).min(), p[1] + 1.5)

        def step(state):
            t, _, i = state
            gap = distance(t * direction - jnp.array([0, 0, 4.0]))
            return t + gap, gap, i + 1

        going = lambda s: (s[1] > 1e-3) & (s[0] < 20) & (s[2] < 100)
        return jnp.exp(-lax.while_loop(going, step, (0.0, 1.0, 0))[0])

    u = jnp.linspace(-0.6, 0.6, side)
    rays = jnp.stack([*jnp.meshgrid(u, u), jnp.ones((side, side))], -1).reshape(-1, 3)
    rays /= jnp.linalg.norm(rays, axis=1, keepdims=True)
    return Program(jax.vmap(depth, (None, 0)), (normal(5, 3), rays), 0)


def scalars(steps=10_000):
    def run(forcing, x):
        f = lambda x: (jnp.roll(x, -1) - jnp.roll(x, 2)) * jnp.roll(x, 1) - x + forcing
        return lax.scan(lambda x, _: (rk4(f, x, 0.001), None), x, length=steps)[0]

    return Program(run, (jnp.float32(0.8), normal(40, scale=0.3)), 2)


def chain(links=12, steps=1000):
    def energy(x, stiffness):
        lengths = jnp.linalg.norm(jnp.diff(x, axis=0, prepend=0.0), axis=1)
        return (stiffness * (lengths - 1) ** 2).sum() / 2 + x[:, 1].sum()

    def run(stiffness, x):
        def step(state, _):
            x, v = state
            v = 0.999 * v - 0.002 * jax.grad(energy)(x, stiffness)
            return (x + 0.002 * v, v), None

        return lax.scan(step, (x, jnp.zeros_like(x)), length=steps)[0][0]

    x = jnp.stack([jnp.arange(1.0, links + 1), jnp.zeros(links)], 1)
    return Program(run, (jnp.full(links, 50.0), x), 2)


def history(steps=20_000):
    def run(rate, x):
        def step(i, state):
            x, h = state
            x = x + rate * jnp.sin(x[::-1])
            return x, h.at[i].set(x)

        return lax.fori_loop(0, steps, step, (x, jnp.zeros((steps, len(x)))))[1]

    return Program(run, (jnp.float32(1e-4), normal(4)), 2)


def wave(side=64, steps=1000):
    def run(speed, u):
        def step(state, _):
            u, old = state
            around = sum(jnp.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1))
            return (2 * u - old + speed * (around - 4 * u), u), None

        return lax.scan(step, (u, u), length=steps)[0][0]

    return Program(run, (jnp.full((side, side), 0.2), normal(side, side)), 2)


def _predators():
    import diffrax

    def solve(rates, y):
        def field(t, y, rates):
            meetings = y[0] * y[1]
            return jnp.stack([rates[0] * y[0] - meetings, rates[1] * meetings - y[1]])

        control = diffrax.PIDController(rtol=1e-5, atol=1e-6)
        term, solver = diffrax.ODETerm(field), diffrax.Tsit5()
        return diffrax.diffeqsolve(
            term, solver, 0, 20, 0.1, y, rates, stepsize_controller=control
        ).ys

    return solve, jnp.array([1.1, 0.7])


def diffrax_alone():
    solve, rates = _predators()
    return Program(solve, (rates, jnp.array([2.0, 1.0])), 2, 1e-2)


def diffrax_batched(count=512):
    solve, rates = _predators()
    return Program(jax.vmap(solve, (None, 0)), (rates, 1 + jnp.abs(normal(count, 2))), 2, 1e-2)


def optimistix_roots(count=2048):
    import optimistix

    def root(a, target):
        f = lambda x, target: a @ x + jnp.tanh(x) - target
        solver = optimistix.Newton(rtol=1e-4, atol=1e-4)
        return optimistix.root_find(f, solver, jnp.zeros(3), target, throw=False).value

    a = 2 * jnp.eye(3) + normal(3, 3, scale=0.2)
    return Program(jax.vmap(root, (None, 0)), (a, normal(count, 3)), 2)


def blackjax_nuts(draws=200):
    import blackjax

    def sample(scales, key):
        density = lambda x: -0.5 * ((x / scales) ** 2).sum()
        nuts = blackjax.nuts(density, 0.3, jnp.ones(10))
        step = lambda state, key: (nuts.step(key, state)[0], state.position)
        return lax.scan(step, nuts.init(jnp.zeros(10)), jax.random.split(key, draws))[1]

    return Program(sample, (jnp.linspace(0.5, 2, 10), jax.random.key(0)), 0)


def transformer_block(batch=4, length=256, width=256, heads=4):
    def run(params, x):
        qkv, out, up, down = params
        norm = lambda x: jax.nn.standardize(x, -1)
        q, k, v = jnp.unstack((norm(x) @ qkv).reshape(batch, length, 3, heads, -1), axis=2)
        x = x + jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ out
        return x + jax.nn.gelu(norm(x) @ up) @ down

    shapes = (width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)
    return Program(run, ([normal(*s, scale=0.05) for s in shapes], normal(batch, length, width)))


def cnn(batch=32):
    def run(params, x):
        for w in params[:-1]:
            numbers = "NHWC", "HWIO", "NHWC"
            x = jnp.tanh(lax.conv_general_dilated(x, w, (2, 2), "SAME", dimension_numbers=numbers))
        return jax.nn.log_softmax(x.mean((1, 2)) @ params[-1])

    params = normal(3, 3, 3, 16, scale=0.2), normal(3, 3, 16, 32, scale=0.1), normal(32, 10)
    return Program(run, (params, normal(batch, 32, 32, 3)))


#: Programs that XLA does well already, as products take most of their time.
DENSE = [transformer_block, cnn]
LOOPS = [
    *(pendulums, kalman_filters, kalman_cholesky, bodies, mixture, grus, lstm, hmms, ray_marching),
    *(
        scalars,
        chain,
        history,
        wave,
        diffrax_alone,
        diffrax_batched,
        optimistix_roots,
        blackjax_nuts,
    ),
]
