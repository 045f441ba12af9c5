"""Simulations, dynamic programming and small solvers, written in plain `jax.numpy`.

Each gives a function and its arguments, and then the transformation if a gradient is timed.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import stats


def normal(*shape, scale=1.0):
    return jnp.asarray(scale * np.random.default_rng(shape).normal(size=shape), jnp.float32)


def repeated(step, state, count):
    return lax.scan(lambda state, _: (step(state), None), state, length=count)[0]


def heat():
    """An update of the interior from four slices."""

    def step(u):
        around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
        return u.at[1:-1, 1:-1].add(0.1 * (around - 4 * u[1:-1, 1:-1]))

    return lambda u: repeated(step, u, 200), (normal(300, 300),)


def phase_field():
    """One Runge-Kutta step on a cube, for a loop that Python runs."""

    def slope(u):
        around = sum(jnp.roll(u, k, axis) for axis in range(3) for k in (1, -1))
        return 0.05 * (around - 5 * u - u**3)

    def step(u):
        a = slope(u)
        b = slope(u + a / 2)
        c = slope(u + b / 2)
        return u + (a + 2 * b + 2 * c + slope(u + c)) / 6

    return step, (normal(96, 96, 96, scale=0.3),)


def maxwell():
    """Two fields of three components on a staggered grid."""

    def curl(field, k):
        def slope(component, axis):
            return k * (field[component] - jnp.roll(field[component], k, axis))

        return jnp.stack(
            [slope((a + 2) % 3, (a + 1) % 3) - slope((a + 1) % 3, (a + 2) % 3) for a in range(3)]
        )

    def step(state):
        electric = state[0] + 0.3 * curl(state[1], 1)
        return electric, state[1] - 0.3 * curl(electric, -1)

    return lambda e: repeated(step, (e, jnp.zeros_like(e)), 40), (normal(3, 64, 64, 64),)


def recurrent_grad():
    """One sequence through a recurrent layer, with the loss and its gradient."""

    def loss(weights, series):
        def step(hidden, row):
            return (jnp.tanh(hidden @ weights[0] + row @ weights[1]),) * 2

        return jnp.mean((lax.scan(step, series[0], series)[1] - series) ** 2)

    weights = normal(256, 256, scale=0.04), normal(256, 256, scale=0.05)
    return loss, (weights, normal(200, 256)), jax.value_and_grad


def game_of_life():
    """Bytes, rolled along two axes."""
    shifts = [(i, j) for i in (-1, 0, 1) for j in (-1, 0, 1) if i or j]

    def step(cells):
        count = sum(jnp.roll(cells, shift, (0, 1)) for shift in shifts)
        return ((count == 3) | ((cells == 1) & (count == 2))).astype(cells.dtype)

    return lambda cells: repeated(step, cells, 200), ((normal(256, 256) > 0).astype(np.uint8),)


def reaction_diffusion():
    """The Gray-Scott model, with its Laplacian as a convolution."""
    stencil = jnp.array([[0.0, 1, 0], [1, -4, 1], [0, 1, 0]])

    def step(state):
        u, v = state
        du, dv = (jax.scipy.signal.convolve2d(x, stencil, mode="same") for x in state)
        return u + 0.16 * du - u * v * v + 0.035 * (1 - u), v + 0.08 * dv + u * v * v - 0.1 * v

    start = 1 + normal(128, 128, scale=0.01), jnp.abs(normal(128, 128, scale=0.1))
    return lambda *state: repeated(step, state, 100), start


def lattice_boltzmann():
    moves = np.array([(0, 0), (1, 0), (0, 1), (-1, 0), (0, -1), (1, 1), (-1, 1), (-1, -1), (1, -1)])
    weights, directions = np.float32([16, 4, 4, 4, 4, 1, 1, 1, 1]) / 36, np.float32(moves)

    def step(f):
        density = f.sum(-1, keepdims=True)
        u = f @ directions / density
        along, square = u @ directions.T, (u * u).sum(-1, keepdims=True)
        f -= 1.2 * (f - density * weights * (1 + 3 * along + 4.5 * along**2 - 1.5 * square))
        for k, move in enumerate(moves):
            f = f.at[..., k].set(jnp.roll(f[..., k], move, (0, 1)))
        return f

    return lambda f: repeated(step, f, 50), (weights * (1 + normal(128, 64, 9, scale=0.01)),)


def shallow_water():
    def step(state):
        h, u, v = state
        (hx, hy), (ux, uy), (vx, vy) = map(jnp.gradient, state)
        flux = jnp.gradient(h * u, axis=0) + jnp.gradient(h * v, axis=1)
        return h - flux / 100, u - (u * ux + v * uy + hx) / 100, v - (u * vx + v * vy + hy) / 100

    return lambda h: repeated(step, (h, 0 * h, 0 * h), 100), (1 + normal(100, 100, scale=0.01),)


def seismic_grad():
    """The gradient of a fourth-order wave simulation for its map of speeds."""
    taps = list(enumerate([-1 / 12, 4 / 3, -2.5, 4 / 3, -1 / 12]))

    def loss(speeds):
        def step(state, time):
            u, old = state
            inner = sum(w * (u[k : 76 + k, 2:-2] + u[2:-2, k : 76 + k]) for k, w in taps)
            new = 2 * u - old + speeds * jnp.zeros_like(u).at[2:-2, 2:-2].set(inner)
            return (new.at[5, 40].add(jnp.sin(time)), u), u[70, ::4]

        return (lax.scan(step, (0 * speeds, 0 * speeds), jnp.arange(300.0) / 5)[1] ** 2).sum()

    return loss, (jnp.full((80, 80), 0.2),), jax.grad


def alternating_directions():
    """Tridiagonal solves along the rows, and then along the columns."""

    def solve(right):
        def eliminate(last, x):
            return ((-1 / (3 + last[0]), (x + last[1]) / (3 + last[0])),) * 2

        rows = lax.scan(eliminate, (0.0, 0.0), right)[1]
        return lax.scan(lambda x, row: (row[1] - row[0] * x,) * 2, 0.0, rows, reverse=True)[1]

    both = lambda u: jax.vmap(solve)(jax.vmap(solve)(u).T)
    return lambda u: repeated(both, u, 20), (normal(128, 128),)


def spectral_flame():
    """The Kuramoto-Sivashinsky equation, with two FFTs in each step."""
    k = 16 * jnp.fft.rfftfreq(256)
    growth = jnp.exp(0.05 * (k**2 - k**4))
    step = lambda v: growth * (v - 0.025j * k * jnp.fft.rfft(jnp.fft.irfft(v) ** 2))
    return lambda u: jnp.fft.irfft(repeated(step, jnp.fft.rfft(u), 500)), (normal(256, scale=0.1),)


def long_convolution_grad():
    """A gated convolution as long as its signal, by FFTs, as in state-space language models."""

    def loss(filters, x):
        spectrum = jnp.fft.rfft(x, 2048) * jnp.fft.rfft(filters, 2048)
        return jnp.mean((jnp.fft.irfft(spectrum)[..., :1024] * jax.nn.sigmoid(x)) ** 2)

    return loss, (normal(64, 1024, scale=0.03), normal(4, 64, 1024)), jax.grad


def gravity():
    def step(state):
        x, v = state
        gaps = x[None] - x[:, None]
        v += 1e-3 * (gaps * ((gaps**2).sum(-1, keepdims=True) + 0.01) ** -1.5).sum(1)
        return x + 1e-3 * v, v

    return lambda x: repeated(step, (x, 0 * x), 200)[0], (normal(50, 3),)


def viterbi():
    def decode(moves, emissions):
        def step(best, emission):
            scores = best[:, None] + moves
            return scores.max(0) + emission, scores.argmax(0)

        best, sources = lax.scan(step, emissions[0], emissions[1:])
        return lax.scan(lambda k, row: (row[k], k), best.argmax(), sources, reverse=True)[1]

    return decode, (normal(24, 24), normal(3000, 24))


def shortest_paths():
    """The algorithm of Floyd and Warshall."""
    step = lambda k, lengths: jnp.minimum(lengths, lengths[:, k, None] + lengths[k])
    return lambda x: lax.fori_loop(0, len(x), step, x), (jnp.abs(normal(200, 200)),)


def savings_policy():
    """The endogenous grid method of economics, with powers and `jnp.interp`."""
    assets = jnp.linspace(0, 10, 200)

    def solve(moves, incomes):
        def step(spending):
            now = (0.96 * moves @ spending**-2.0) ** -0.5
            return jax.vmap(lambda c, y: jnp.interp(assets + y, assets + c, c))(now, incomes)

        return repeated(step, 0.1 * assets + incomes[:, None], 200)

    return solve, (jax.nn.softmax(normal(7, 7)), jnp.linspace(0.5, 2, 7))


def farthest_points():
    def pick(x):
        def step(nearest, _):
            chosen = nearest.argmax()
            return jnp.minimum(nearest, ((x - x[chosen]) ** 2).sum(-1)), chosen

        return lax.scan(step, jnp.full(len(x), 1e9), length=200)[1]

    return pick, (normal(4096, 3),)


def qubits_grad():
    """A circuit on a tensor of eight axes, each of length 2."""

    def loss(angles):
        def layer(state, row):
            for k, (c, s) in enumerate(zip(jnp.cos(row), jnp.sin(row), strict=True)):
                gate = jnp.array([[c, -1j * s], [-1j * s, c]])
                state = jnp.moveaxis(jnp.tensordot(gate, state, (1, k)), 0, k)
            return state, None

        start = jnp.zeros((2,) * 8, np.complex64).at[(0,) * 8].set(1)
        return (jnp.abs(lax.scan(layer, start, angles)[0][0]) ** 2).sum()

    return loss, (normal(100, 8),), jax.grad


def _depthwise(x, w):
    numbers = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, numbers, x.shape[-1])


def similarity_grad():
    """The structural similarity of two batches of images, with a window of 11 × 11."""
    bell = np.exp(-((np.arange(11) - 5) ** 2) / 4.5)
    window = np.tile(np.outer(bell, bell)[..., None, None] / bell.sum() ** 2, 3).astype(np.float32)

    def similarity(a, b):
        x, y, xx, yy, xy = (_depthwise(z, window) for z in (a, b, a * a, b * b, a * b))
        light = (2 * x * y + 0.1) / (x * x + y * y + 0.1)
        return (light * (2 * (xy - x * y) + 0.1) / (xx + yy - x * x - y * y + 0.1)).sum()

    a = normal(2, 128, 128, 3)
    return similarity, (a, jnp.sin(a)), jax.grad


def mobile_block_grad():
    """An inverted residual block, with a depthwise convolution between two products."""

    def loss(weights, x):
        wide = jax.nn.silu(_depthwise(jax.nn.silu(x @ weights[0]), weights[1]))
        return ((x + wide @ weights[2]) ** 2).mean()

    weights = [normal(*shape, scale=0.1) for shape in ((24, 96), (3, 3, 1, 96), (96, 24))]
    return loss, (weights, normal(8, 28, 28, 24)), jax.grad


def local_kriging_grad():
    """The likelihood of a Gaussian process, in which each point depends on 20 neighbours."""

    def one(scale, places, values):
        covariance = jnp.exp(-((places[:, None] - places) ** 2).sum(-1) / scale) + jnp.eye(21) / 10
        factor = jnp.linalg.cholesky(covariance)
        whitened = jax.scipy.linalg.solve_triangular(factor, values, lower=True)
        return whitened[-1] ** 2 / 2 + jnp.log(factor[-1, -1])

    loss = lambda *args: jax.vmap(one, (None, 0, 0))(*args).mean()
    return loss, (jnp.float32(1), normal(3000, 21, 2), normal(3000, 21)), jax.grad


def frequency_response():
    """A circuit of 12 nodes at 4,000 frequencies, each a complex linear system."""
    links, capacities = normal(12, 12), jnp.diag(1 + normal(12) ** 2)

    def response(frequency):
        matrix = links @ links.T + jnp.eye(12) + 1j * frequency * capacities
        return jnp.abs(jnp.linalg.solve(matrix, jnp.ones(12, np.complex64)))

    return jax.vmap(response), (jnp.logspace(-2, 2, 4000),)


def _graph(nodes, edges):
    senders, receivers = np.random.default_rng(0).integers(0, nodes, (2, edges), np.int32)
    return senders, np.sort(receivers)


def graph_attention_grad(nodes=10_000):
    """Three layers of four heads, on ten edges for each node."""

    def loss(layers, x, senders, receivers):
        total = lambda x: jax.ops.segment_sum(x, receivers, nodes)
        for w, (a, b) in layers:
            h = (x @ w).reshape(nodes, 4, -1)
            score = jax.nn.leaky_relu((h * a).sum(-1)[senders] + (h * b).sum(-1)[receivers])
            peak = lax.stop_gradient(jax.ops.segment_max(score, receivers, nodes))
            share = jnp.exp(score - peak[receivers])
            share /= total(share)[receivers]
            x = jax.nn.elu(total(h[senders] * share[..., None])).reshape(nodes, -1)
        return (x * x).mean()

    layers = [(normal(64, 64, scale=0.12), normal(2, 4, 16, scale=0.3))] * 3
    return loss, (layers, normal(nodes, 64), *_graph(nodes, 10 * nodes)), jax.grad


def ratings_grad():
    """A matrix factorisation, fitted to 300,000 ratings."""

    def loss(factors, users, items, ratings):
        return (((factors[0][users] * factors[1][items]).sum(-1) - ratings) ** 2).mean()

    factors = normal(20_000, 32, scale=0.3), normal(20_001, 32, scale=0.3)
    return loss, (factors, *_graph(20_000, 300_000), normal(300_000)), jax.grad


def flocking_grad():
    """300 birds that each steer by all the others, for 40 steps."""

    def loss(rules, start):
        def step(state):
            x, v = state
            near = jnp.exp(-rules[0] * ((x[:, None] - x) ** 2).sum(-1))
            near /= near.sum(1, keepdims=True)
            v += rules[1] * (near @ v - v) + rules[2] * (near @ x - x)
            return x + 0.1 * v, v

        return repeated(step, (start, start[::-1]), 40)[0].var()

    return loss, (jnp.array([1, 0.1, 0.1]), normal(300, 2)), jax.grad


def feature_planes_grad():
    """30,000 points each interpolate 32 features from three planes."""

    def loss(planes, points):
        def features(plane, a, b):
            sample = lambda x: jax.scipy.ndimage.map_coordinates(x, [points[a], points[b]], 1)
            return jax.vmap(sample, -1, -1)(plane)

        a, b, c = map(features, planes, (0, 0, 1), (1, 2, 2))
        return (jnp.tanh(a * b * c) ** 2).mean()

    return loss, (list(normal(3, 64, 64, 32)), 32 + normal(3, 30_000, scale=10)), jax.grad


def long_series_grad():
    """The likelihood of 20,000 readings under a Kalman filter of four states."""

    def loss(moves, readings):
        def step(state, y):
            mean, spread = moves @ state[0], moves @ state[1] @ moves.T + 0.1 * jnp.eye(4)
            error, variance = y - mean[0], spread[0, 0] + 1
            gain = spread[0] / variance
            state = mean + gain * error, spread - variance * jnp.outer(gain, gain)
            return state, error**2 / variance + jnp.log(variance)

        return lax.scan(step, (jnp.zeros(4), jnp.eye(4)), readings)[1].mean()

    return loss, (0.9 * jnp.eye(4) + normal(4, 4, scale=0.02), normal(20_000)), jax.grad


def _layers(*shapes):
    return [normal(*shape, scale=np.prod(shape[:-1]) ** -0.5) for shape in shapes]


def physics_informed_grad():
    """A network of width 64 is fitted to Burgers' equation at 4,096 points."""

    def loss(weights, points):
        def u(point):
            for w in weights[:-1]:
                point = jnp.tanh(point @ w)
            return point @ weights[-1]

        def residual(point):
            (du_dt, du_dx), curvature = jax.grad(u)(point), jax.grad(lambda p: jax.grad(u)(p)[1])
            return du_dt + u(point) * du_dx - 0.01 * curvature(point)[1]

        return jnp.square(jax.vmap(residual)(points)).mean()

    return loss, (_layers((2, 64), (64, 64), (64, 64), (64,)), normal(4096, 2)), jax.grad


def attention_grad():
    """Causal attention of four heads on four sequences of 512."""

    def loss(arrays):
        return jnp.square(jax.nn.dot_product_attention(*arrays, is_causal=True)).sum()

    return loss, (list(normal(3, 4, 512, 4, 64)),), jax.grad


def digits_grad():
    """Two convolutions with average pools and a dense layer, on 64 images of 28 × 28."""

    def loss(weights, x):
        for w in weights[:-1]:
            x = lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
            x = lax.reduce_window(jax.nn.relu(x), 0.0, lax.add, *[(1, 2, 2, 1)] * 2, "VALID") / 4
        return -jax.nn.log_softmax(x.reshape(len(x), -1) @ weights[-1])[:, 0].mean()

    weights = _layers((3, 3, 1, 32), (3, 3, 32, 64), (3136, 10))
    return loss, (weights, normal(64, 28, 28, 1)), jax.grad


def volatility_grad():
    """The likelihood of one series of returns under a GARCH model with Student's errors."""

    def loss(p, returns):
        def step(variance, x):
            surprise = -stats.t.logpdf(x, 5, p[0], jnp.sqrt(variance))
            return p[1] + p[2] * (x - p[0]) ** 2 + p[3] * variance, surprise

        return lax.scan(step, 1.0, returns)[1].mean()

    return loss, (jnp.array([0, 0.1, 0.1, 0.8]), normal(20_000)), jax.value_and_grad


def spin_flips():
    """One Metropolis chain on an Ising lattice, a spin at a time."""

    def step(spins, key):
        where, whether = jax.random.split(key)
        i, j = jax.random.randint(where, (2,), 0, 32)
        around = spins[(i + 1) % 32, j] + spins[i - 1, j] + spins[i, (j + 1) % 32] + spins[i, j - 1]
        flips = jax.random.uniform(whether) < jnp.exp(-0.8 * spins[i, j] * around)
        return spins.at[i, j].multiply(jnp.where(flips, -1, 1)), None

    def run(spins, key):
        return lax.scan(step, spins, jax.random.split(key, 20_000))[0]

    return run, (jnp.sign(normal(32, 32)), jax.random.key(0))


def lorenz_ring():
    """Lorenz's model of 40 variables on a ring, with a forcing too weak for chaos."""

    def slope(x):
        return (jnp.roll(x, -1) - jnp.roll(x, 2)) * jnp.roll(x, 1) - x + 0.8

    def step(x):
        return x + 0.001 * slope(x + 0.0005 * slope(x))

    return lambda x: repeated(step, x, 5000), (normal(40),)


PROGRAMS = {
    make.__name__: make
    for make in (
        *(heat, game_of_life, reaction_diffusion, lattice_boltzmann, shallow_water, seismic_grad),
        *(alternating_directions, spectral_flame, gravity, viterbi, shortest_paths),
        *(savings_policy, farthest_points, similarity_grad, mobile_block_grad),
        *(local_kriging_grad, frequency_response, graph_attention_grad, ratings_grad),
        *(phase_field, maxwell, recurrent_grad, flocking_grad, feature_planes_grad),
        *(long_series_grad, physics_informed_grad, attention_grad, digits_grad, qubits_grad),
        *(volatility_grad, spin_flips, lorenz_ring, long_convolution_grad),
    )
}
