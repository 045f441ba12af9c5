"""Programs that use real libraries as their users do, and some from public reports of slow code.

Each function returns `(fn, args)`. Some turn on float64, so each needs a process of its own.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random as jr


def rng():
    return np.random.default_rng(0)


def floats(x):
    return jnp.asarray(x, float)


def mlp_init(sizes, last=1.0):
    r = rng()
    ws = [
        (floats(r.normal(size=(a, b)) / a**0.5), floats(np.zeros(b)))
        for a, b in itertools.pairwise(sizes)
    ]
    return ws[:-1] + [(ws[-1][0] * last, ws[-1][1])]


def mlp(ws, x):
    for w, b in ws[:-1]:
        x = jnp.tanh(x @ w + b)
    return x @ ws[-1][0] + ws[-1][1]


def nuts_logistic():
    """Chains drift apart by rounding, so only the first draws compare. `work` counts the steps."""
    import numpyro
    import numpyro.distributions as D
    from numpyro.infer import NUTS

    r = rng()
    X = r.normal(size=(1000, 20))
    y = r.uniform(size=1000) < 1 / (1 + np.exp(-X @ r.normal(size=20) / 2))

    def model(X, y):
        w = numpyro.sample("w", D.Normal(0, 1).expand([20]).to_event(1))
        numpyro.sample("y", D.Bernoulli(logits=X @ w).to_event(1), obs=y)

    kernel, data = NUTS(model), (floats(X), floats(y))

    def fn(state, data):
        def step(s, _):
            s = kernel.sample(s, data, {})
            return s, (s.z["w"], s.num_steps)

        draws, steps = lax.scan(step, state, length=200)[1]
        return {"first": draws[:3], "work": steps.sum()}

    return fn, (kernel.init(jr.PRNGKey(0), 100, None, data, {}), data)


def svi_gamma():
    import numpyro
    import numpyro.distributions as D
    from numpyro.infer import SVI, Trace_ELBO

    def model(y):
        lam = numpyro.sample(
            "lam", D.Gamma(numpyro.sample("a", D.Gamma(2.0, 1.0)), 1.0).expand([50]).to_event(1)
        )
        numpyro.sample("y", D.Poisson(lam).to_event(1), obs=y)

    def guide(y):
        par = lambda n, s: numpyro.param(n, jnp.ones(s), constraint=D.constraints.positive)
        numpyro.sample("a", D.Gamma(par("a1", ()), par("a2", ())))
        numpyro.sample("lam", D.Gamma(par("l1", 50), par("l2", 50)).to_event(1))

    svi, y = SVI(model, guide, numpyro.optim.Adam(0.01), Trace_ELBO()), floats(rng().poisson(3, 50))

    def fn(state, y):
        state, losses = lax.scan(lambda s, _: svi.update(s, y), state, length=1000)
        return svi.get_params(state), losses

    return fn, (svi.init(jr.PRNGKey(0), y), y)


def _collect(env, ep, actor, obs, st, key, T):
    n = len(obs)

    def step(c, k):
        obs, st = c
        ka, ke = jr.split(k)
        logp = jax.nn.log_softmax(mlp(actor, obs))
        a = jr.categorical(ka, logp)
        o2, st, r, term, *_ = jax.vmap(env.step, (0, 0, 0, None))(jr.split(ke, n), st, a, ep)
        return (o2, st), (obs, a, jnp.take_along_axis(logp, a[:, None], 1)[:, 0], r, term)

    return lax.scan(step, (obs, st), jr.split(key, T))


def gym_rollout(n=256, width=64, name="CartPole-v1"):
    import gymnax

    env, ep = gymnax.make(name)

    def one(ws, key):
        obs, st = env.reset(key, ep)

        def step(c, k):
            obs, st = c
            ka, ke = jr.split(k)
            obs, st, r, term, *_ = env.step(ke, st, jr.categorical(ka, mlp(ws, obs.ravel())), ep)
            return (obs, st), (r, term)

        r, done = lax.scan(step, (obs, st), jr.split(key, 200))[1]
        return r.sum(), done.sum()

    d = int(np.prod(env.observation_space(ep).shape))
    return jax.vmap(one, (None, 0)), (
        mlp_init([d, width, width, env.num_actions]),
        jr.split(jr.key(0), n),
    )


def ppo(n=4, T=128, updates=5):
    import gymnax
    import optax

    env, ep = gymnax.make("CartPole-v1")
    opt = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(2.5e-4))

    def loss(p, b):
        obs, a, old, adv, ret = b
        logp = jax.nn.log_softmax(mlp(p[0], obs))
        ratio = jnp.exp(jnp.take_along_axis(logp, a[:, None], 1)[:, 0] - old)
        adv = (adv - adv.mean()) / (adv.std() + 1e-8)
        gain = jnp.minimum(ratio * adv, ratio.clip(0.8, 1.2) * adv).mean()
        return (
            -gain
            + 0.25 * ((mlp(p[1], obs)[:, 0] - ret) ** 2).mean()
            + 0.01 * (jnp.exp(logp) * logp).sum(1).mean()
        )

    def update(c, key):
        p, o, obs, st = c
        k1, k2 = jr.split(key)
        (obs, st), (os_, a, lp, r, d) = _collect(env, ep, p[0], obs, st, k1, T)
        v = mlp(p[1], jnp.concatenate([os_, obs[None]]))[..., 0]
        gae = lambda g, x: (x[0] + 0.94 * x[1] * g,) * 2
        adv = lax.scan(gae, jnp.zeros(n), (r + 0.99 * v[1:] * ~d - v[:-1], ~d), reverse=True)[1]
        flat = jax.tree.map(
            lambda x: x.reshape(n * T, *x.shape[2:]), (os_, a, lp, adv, adv + v[:-1])
        )

        def mini(c, b):
            value, g = jax.value_and_grad(loss)(c[0], b)
            u, o = opt.update(g, c[1])
            return (optax.apply_updates(c[0], u), o), value

        def epoch(c, k):
            order = jr.permutation(k, n * T).reshape(4, -1)
            return lax.scan(mini, c, jax.tree.map(lambda x: x[order], flat))

        (p, o), ls = lax.scan(epoch, (p, o), jr.split(k2, 4))
        return (p, o, obs, st), ls.mean()

    def fn(p, key):
        obs, st = jax.vmap(env.reset, (0, None))(jr.split(key, n), ep)
        c, ls = lax.scan(update, (p, opt.init(p), obs, st), jr.split(key, updates))
        return c[0], ls

    return fn, ((mlp_init([4, 64, 64, 2], 0.01), mlp_init([4, 64, 64, 1])), jr.key(0))


_HOPPER = """
<mujoco>
<option timestep="0.004" iterations="4" ls_iterations="6"/>
<default><geom contype="1" conaffinity="0"/></default>
<worldbody>
  <geom type="plane" size="5 5 .1" contype="0" conaffinity="1"/>
  <body pos="0 0 .72">
    <joint type="slide" axis="1 0 0"/><joint type="slide" axis="0 0 1"/><joint axis="0 1 0"/>
    <geom type="capsule" fromto="0 0 0 0 0 -.3" size=".05"/>
    <body pos="0 0 -.3">
      <joint name="a" axis="0 1 0" range="-60 60" damping="1" armature=".1"/>
      <geom type="capsule" fromto="0 0 0 0 0 -.35" size=".04"/>
      <body pos="0 0 -.35">
        <joint name="b" axis="0 1 0" range="-45 45" damping="1" armature=".1"/>
        <geom type="capsule" fromto="-.1 0 0 .2 0 0" size=".04"/>
      </body>
    </body>
  </body>
</worldbody>
<actuator><motor joint="a" gear="10"/><motor joint="b" gear="10"/></actuator>
</mujoco>"""


def mjx_hopper(n=64):
    import mujoco
    from mujoco import mjx

    m = mjx.put_model(mujoco.MjModel.from_xml_string(_HOPPER), impl="jax")
    d0 = mjx.make_data(m, impl="jax")

    def one(us):
        return lax.scan(lambda d, u: (mjx.step(m, d.replace(ctrl=u)), None), d0, us)[0].qpos

    fn = jax.vmap(one) if n else one
    us = floats(rng().normal(size=(n, 100, 2) if n else (100, 2)))
    return fn, (us,)


def lgssm(n=0, d=4):
    from dynamax.linear_gaussian_ssm import LinearGaussianSSM

    m = LinearGaussianSSM(d, 2)
    p, _ = m.initialize(jr.PRNGKey(0))
    ys = floats(rng().normal(size=(n, 200, 2) if n else (1000, 2)))
    ll = (
        (lambda p, ys: jax.vmap(functools.partial(m.marginal_log_prob, p))(ys).sum())
        if n
        else m.marginal_log_prob
    )
    return ll, (p, ys)


def stiff(n=0):
    import diffrax as dx

    jax.config.update("jax_enable_x64", True)

    def field(t, y, k):
        a, b, c = k[0] * y[0], k[1] * y[1] ** 2, k[2] * y[1] * y[2]
        return jnp.stack([c - a, a - b - c, b])

    def one(k):
        s = dx.diffeqsolve(
            dx.ODETerm(field),
            dx.Kvaerno5(),
            0.0,
            100.0,
            1e-4,
            jnp.array([1.0, 0, 0]),
            k,
            saveat=dx.SaveAt(ts=jnp.logspace(-3, 1.9, 10)),
            stepsize_controller=dx.PIDController(1e-7, 1e-9),
        )
        return s.ys, s.stats["num_steps"]

    k = np.array([0.04, 3e7, 1e4])
    return (
        (jax.vmap(one), (floats(k * rng().uniform(0.5, 2, (n, 3))),)) if n else (one, (floats(k),))
    )


def neural_ode():
    import diffrax as dx

    ts = jnp.linspace(0, 5, 20)

    def loss(ws, ys):
        solve = lambda y0: (
            dx.diffeqsolve(
                dx.ODETerm(lambda t, y, ws: mlp(ws, y)),
                dx.Tsit5(),
                0.0,
                5.0,
                0.1,
                y0,
                ws,
                saveat=dx.SaveAt(ts=ts),
                stepsize_controller=dx.PIDController(1e-3, 1e-6),
            ).ys
        )
        return ((jax.vmap(solve)(ys[:, 0]) - ys) ** 2).mean()

    return loss, (mlp_init([2, 64, 64, 2]), floats(rng().normal(size=(32, 20, 2))))


def neuron():
    import jaxley
    from jaxley.channels import HH

    cell = jaxley.Cell(jaxley.Branch(jaxley.Compartment(), ncomp=4), parents=[-1, 0, 0, 1, 1])
    cell.insert(HH())
    site = cell.branch(0).loc(0.0)
    site.stimulate(jaxley.step_current(1.0, 20.0, 0.1, 0.025, 25.0), verbose=False)
    site.record("v", verbose=False)
    cell.make_trainable("HH_gNa", verbose=False)
    cell.make_trainable("radius", verbose=False)
    fn = lambda p: jaxley.integrate(cell, p, delta_t=0.025)
    return fn, (cell.get_parameters(),)


def md(side=6, neighbours=False):
    from jax_md import energy, simulate, space

    box = side * 1.15
    disp, shift = space.periodic(box)
    R = floats(np.stack(np.meshgrid(*[np.arange(side)] * 3), -1).reshape(-1, 3) * 1.15 + 0.1)
    if not neighbours:
        init, step = simulate.nve(energy.lennard_jones_pair(disp), shift, 2e-3)
        return (lambda s: lax.fori_loop(0, 100, lambda _, s: step(s), s).momentum), (
            init(jr.PRNGKey(0), R, kT=0.5),
        )
    nf, e = energy.lennard_jones_neighbor_list(disp, box, dr_threshold=0.3)
    init, step = simulate.nve(e, shift, 2e-3)
    nb = nf.allocate(R)

    def body(_, c):
        nb = c[1].update(c[0].position)
        return step(c[0], neighbor=nb), nb

    return (lambda s, nb: lax.fori_loop(0, 100, body, (s, nb))[0].momentum), (
        init(jr.PRNGKey(0), R, kT=0.5, neighbor=nb),
        nb,
    )


def sinkhorn(n=256):
    from ott.geometry import pointcloud
    from ott.solvers import linear

    fn = lambda x, y: linear.solve(pointcloud.PointCloud(x, y, epsilon=0.05)).reg_ot_cost
    r = rng()
    return fn, (floats(r.normal(size=(n, 2))), floats(r.normal(size=(n, 2)) + 0.5))


def lindblad(N=12):
    import dynamiqs as dq

    a = dq.destroy(N)

    def fn(drive):
        H = 0.2 * a.dag() @ a.dag() @ a @ a + drive * (a + a.dag())
        return dq.mesolve(
            H,
            [0.5 * a],
            dq.fock_dm(N, 0),
            jnp.linspace(0, 5, 50),
            exp_ops=[a.dag() @ a],
            progress_meter=False,
        ).expects.real

    return fn, (floats(0.7),)


def evolution(name="CMA_ES"):
    import evosax.algorithms as A

    es = getattr(A, name)(population_size=32, solution=jnp.zeros(10))
    p = es.default_params

    def gen(s, k):
        k1, k2 = jr.split(k)
        x, s = es.ask(k1, s, p)
        fit = (100 * (x[:, 1:] - x[:, :-1] ** 2) ** 2 + (1 - x[:, :-1]) ** 2).sum(1)
        return es.tell(k2, x, fit, s, p)[0], fit.min()

    return (lambda s, key: lax.scan(gen, s, jr.split(key, 200))[1]), (
        es.init(jr.key(0), jnp.zeros(10), p),
        jr.key(1),
    )


def mcts():
    import mctx
    import pgx

    env = pgx.make("tic_tac_toe")
    B = 32

    def net(ws, s):
        out = mlp(ws, s.observation.reshape(B, -1).astype(float))
        return jnp.where(s.legal_action_mask, out[:, :9], -1e9), jnp.tanh(out[:, 9])

    def recur(ws, key, a, s):
        who = s.current_player
        s = jax.vmap(env.step)(s, a)
        logits, v = net(ws, s)
        return mctx.RecurrentFnOutput(
            reward=s.rewards[jnp.arange(B), who],
            discount=jnp.where(s.terminated, 0.0, -1.0),
            prior_logits=logits,
            value=v,
        ), s

    def fn(ws, key):
        s = jax.vmap(env.init)(jr.split(key, B))
        logits, v = net(ws, s)
        out = mctx.gumbel_muzero_policy(
            ws, key, mctx.RootFnOutput(prior_logits=logits, value=v, embedding=s), recur, 32
        )
        return out.action, out.action_weights

    return fn, (mlp_init([18, 32, 10]), jr.PRNGKey(0))


def _inertia(n):
    r = rng()
    offsets, mass, centre = r.normal(size=(n, 3)) / 5, r.uniform(1, 2, n), r.normal(size=(n, 3)) / 9
    below = np.tril(np.ones((n, n)))

    def inertia(q):
        frame, frames = jnp.eye(4), []
        for j in range(n):
            c, s = jnp.cos(q[j]), jnp.sin(q[j])
            turn = (
                jnp.array([[c, -s, 0], [s, c, 0], [0, 0, 1.0]])
                if j % 2
                else jnp.array([[1.0, 0, 0], [0, c, -s], [0, s, c]])
            )
            frame = frame @ jnp.eye(4).at[:3, :3].set(turn).at[:3, 3].set(offsets[j])
            frames.append(frame)
        frames = jnp.stack(frames)
        origin = frames[:, :3, 3]
        axis = jnp.where((np.arange(n) % 2 == 1)[:, None], frames[:, :3, 2], frames[:, :3, 0])
        com = origin + jnp.einsum("lij,lj->li", frames[:, :3, :3], centre)
        lin = jnp.cross(axis[None], com[:, None] - origin[None]) * below[..., None]
        ang = axis[None] * below[..., None]
        return jnp.einsum("l,lik,ljk->ij", mass, lin, lin) + 0.01 * jnp.einsum(
            "lik,ljk->ij", ang, ang
        )

    return inertia


def robot_inertia_batch():
    """JAX issue 26021: a robot's mass matrix, unrolled in Python, for 256 poses."""
    jax.config.update("jax_enable_x64", True)
    return jax.vmap(_inertia(12)), (jnp.asarray(rng().normal(size=(256, 12))),)


def masked_update():
    """JAX issue 10197: where(ok, rows.at[i].set(...), rows) in a loop is quadratic."""

    def run(first, stop):
        step = lambda rows, i: (
            jnp.where(i < stop, rows.at[i].set(0.999 * rows[i - 1]), rows),
            None,
        )
        return lax.scan(step, jnp.zeros((2000, 10, 10)).at[0].set(first), jnp.arange(1, 2000))[0][
            -1
        ]

    return run, (jnp.ones((10, 10)), jnp.int32(2000))


def _banded(n=2000):
    r = rng()
    return tuple(
        jnp.asarray(x)
        for x in (
            r.uniform(5, 6, n),
            r.normal(size=(n, 3)) / 3,
            r.normal(size=(n, 3)) / 3,
            r.normal(size=(n, 3, 3)) / 5,
        )
    )


def _factor(diag, left, right, move):
    def step(acc, row):
        d, p, q, a = row
        pivot = jnp.sqrt(d - p @ acc @ p)
        moved = acc @ a.T
        w = (q - p @ moved) / pivot
        return a @ moved + jnp.outer(w, w), (pivot, w)

    return lax.scan(step, jnp.zeros((3, 3)), (diag, left, right, move))[1]


def semiseparable():
    """JAX issue 36799: a quasiseparable Cholesky factor, with a 3 × 3 carry in float64."""
    jax.config.update("jax_enable_x64", True)
    return _factor, _banded()


def _orbits(mass, x, v):
    def pull(x):
        d = x[None] - x[:, None]
        r2 = (d * d).sum(-1) + jnp.eye(len(x))
        return (d * (mass / (r2 * jnp.sqrt(r2)))[..., None]).sum(1)

    def step(s, _):
        x, v = s
        x = x + 0.005 * v
        v = v + 0.01 * pull(x)
        x = x + 0.005 * v
        return (x, v), x[1, 0]

    return (lax.scan(step, (x, v), length=5000)[1] ** 2).mean()


def _planets():
    radius = np.array([0, 1, 1.6, 2.3])
    x, v = np.zeros((4, 3)), np.zeros((4, 3))
    x[:, 0], v[1:, 1], v[1:, 2] = radius, radius[1:] ** -0.5, 0.01
    return jnp.array([1, 1e-4, 2e-4, 1e-4]), jnp.asarray(x), jnp.asarray(v)


def orbits():
    """jnkepler issue 18: a star and three planets for 5,000 steps in float64."""
    jax.config.update("jax_enable_x64", True)
    return _orbits, _planets()


def many_fixed_steps():
    """Diffrax issue 518: Tsit5 on one scalar for 10,000 given steps."""
    import diffrax as dx

    def solve(y0):
        return dx.diffeqsolve(
            dx.ODETerm(lambda t, y, _: jnp.sin(y) + 0.1),
            dx.Tsit5(),
            0.0,
            20.0,
            None,
            y0,
            max_steps=10_000,
            saveat=dx.SaveAt(ts=jnp.linspace(0, 20, 10)),
            stepsize_controller=dx.StepTo(jnp.linspace(0, 20, 10_000)),
        ).ys

    return solve, (jnp.float32(1),)


def pixel_fits(**options):
    """Optimistix issue 70: a Levenberg-Marquardt fit for each of 1,024 pixels."""
    jax.config.update("jax_enable_x64", True)
    import optimistix as optx

    t, r = jnp.linspace(0, 3, 20), rng()
    curve = lambda p: p[0] * jnp.exp(-p[1] * t) + p[2]
    data = (
        jax.vmap(curve)(jnp.asarray(r.uniform(0.5, 2, (1024, 3)))) + r.normal(size=(1024, 20)) / 100
    )
    fit = lambda y: (
        optx.least_squares(
            lambda p, y: curve(p) - y,
            optx.LevenbergMarquardt(1e-8, 1e-8, **options),
            jnp.ones(3),
            y,
            throw=False,
        ).value
    )
    return jax.vmap(fit), (data,)


def allele_counts():
    """sgkit issue 1266: `bincount` of each pair of calls, under two `vmap`s."""
    calls = jnp.asarray(rng().integers(0, 4, (2000, 500, 2)), jnp.int8)
    return jax.vmap(jax.vmap(lambda pair: jnp.bincount(pair, length=4).astype(jnp.uint8))), (calls,)


def hmm_em():
    from dynamax.hidden_markov_model import GaussianHMM

    model = GaussianHMM(6, 3)
    params, properties = model.initialize(jr.PRNGKey(0))

    def fn(params, ys):
        state = model.initialize_m_step_state(params, properties)

        def step(params, _):
            stats, likelihoods = jax.vmap(functools.partial(model.e_step, params))(ys, None)
            return model.m_step(params, properties, stats, state)[0], likelihoods.sum()

        return lax.scan(step, params, length=5)[1]

    return fn, (params, floats(rng().normal(size=(8, 300, 3))))


def unscented_filter():
    from dynamax.nonlinear_gaussian_ssm import ParamsNLGSSM, UKFHyperParams, unscented_kalman_filter

    def swing(x):
        return jnp.stack([x[0] + 0.02 * x[1], x[1] - 0.2 * jnp.sin(x[0])])

    def fn(ys):
        params = ParamsNLGSSM(
            jnp.array([1.0, 0]),
            0.1 * jnp.eye(2),
            swing,
            0.01 * jnp.eye(2),
            lambda x: jnp.sin(x[:1]),
            0.1 * jnp.eye(1),
        )
        return unscented_kalman_filter(params, ys, UKFHyperParams()).filtered_means

    return fn, (
        floats(np.sin(np.arange(1000) / 16)[:, None] / 2 + rng().normal(size=(1000, 1)) / 9),
    )


def hmc_chains():
    import blackjax

    scale = floats(rng().uniform(0.5, 2, 10))
    sampler = blackjax.hmc(
        lambda x: -jnp.log1p((x / scale) ** 2 / 5).sum() * 3, 0.2, jnp.ones(10), 10
    )

    def chain(key, x):
        def step(state, key):
            state = sampler.step(key, state)[0]
            return state, state.position

        return lax.scan(step, sampler.init(x), jr.split(key, 200))[1]

    def fn(keys, xs):
        draws = jax.vmap(chain)(keys, xs)
        return {"first": draws[:, :3], "spread": draws.std()}

    return fn, (jr.split(jr.key(0), 32), floats(rng().normal(size=(32, 10))))


def eight_schools():
    import numpyro
    import numpyro.distributions as D
    from numpyro.infer import NUTS

    y, sigma = floats([28, 8, -3, 7, -1, 1, 18, 12]), floats([15, 10, 16, 11, 9, 11, 10, 18])

    def model():
        mu, tau = numpyro.sample("mu", D.Normal(0, 5)), numpyro.sample("tau", D.HalfCauchy(5))
        z = numpyro.sample("z", D.Normal(0, 1).expand([8]).to_event(1))
        numpyro.sample("y", D.Normal(mu + tau * z, sigma).to_event(1), obs=y)

    kernel = NUTS(model)

    def fn(state):
        def step(s, _):
            s = kernel.sample(s, (), {})
            return s, (s.z["mu"], s.num_steps)

        draws, steps = lax.scan(step, state, length=1000)[1]
        return {"first": draws[:3], "work": steps.sum()}

    return fn, (kernel.init(jr.PRNGKey(0), 500, None, (), {}),)


def sde_paths():
    import diffrax as dx

    def path(key):
        noise = dx.ControlTerm(
            lambda t, y, _: 0.3 * y, dx.VirtualBrownianTree(0.0, 1.0, 1e-3, (), key)
        )
        terms = dx.MultiTerm(dx.ODETerm(lambda t, y, _: 1 - y), noise)
        return dx.diffeqsolve(terms, dx.Heun(), 0.0, 1.0, 0.01, 1.0).ys

    return jax.vmap(path), (jr.split(jr.key(0), 256),)


def predator_prey_fit():
    import diffrax as dx

    ts = jnp.linspace(0, 10, 30)

    def field(t, y, p):
        return jnp.stack([y[0] * (p[0] - p[1] * y[1]), y[1] * (p[2] * y[0] - p[3])])

    def loss(p, starts):
        def solve(y0):
            steps = dx.PIDController(1e-5, 1e-7)
            return dx.diffeqsolve(
                dx.ODETerm(field),
                dx.Dopri5(),
                0.0,
                10.0,
                0.1,
                y0,
                p,
                saveat=dx.SaveAt(ts=ts),
                stepsize_controller=steps,
            ).ys

        return ((jax.vmap(solve)(starts) - 1) ** 2).mean()

    return loss, (floats([1.1, 0.9, 0.8, 1.2]), floats(rng().uniform(0.5, 2, (64, 2))))


def quasi_newton():
    import optimistix as optx

    jax.config.update("jax_enable_x64", True)

    def valley(x, _):
        return (10 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()

    def minimise(x):
        return optx.minimise(valley, optx.BFGS(1e-9, 1e-9), x, max_steps=500, throw=False).value

    return jax.vmap(minimise), (floats(rng().uniform(0.3, 1.5, (128, 6))),)


def adam_fit():
    import optax

    optimiser, x = optax.adam(1e-2), floats(rng().normal(size=(64, 4)))

    def fn(ws):
        def step(state, _):
            value, grads = jax.value_and_grad(
                lambda ws: ((mlp(ws, x)[:, 0] - jnp.sin(x).sum(1)) ** 2).mean()
            )(state[0])
            updates, moments = optimiser.update(grads, state[1])
            return (optax.apply_updates(state[0], updates), moments), value

        return lax.scan(step, (ws, optimiser.init(ws)), length=300)[1]

    return fn, (mlp_init([4, 32, 32, 1]),)


def ctc_loss():
    import optax

    labels = jnp.asarray(rng().integers(1, 20, (16, 24)))

    def loss(logits):
        return optax.ctc_loss(
            logits, jnp.zeros(logits.shape[:2]), labels, jnp.zeros(labels.shape)
        ).mean()

    return loss, (floats(rng().normal(size=(16, 200, 20))),)


def board_games(name="connect_four"):
    import pgx

    env = pgx.make(name)

    def game(key):
        def move(state, key):
            state = env.step(state, jr.categorical(key, jnp.log(state.legal_action_mask)))
            return state, state.rewards

        return lax.scan(move, env.init(key), jr.split(key, 42))[1].sum(0)

    return jax.vmap(game), (jr.split(jr.key(0), 256),)


def _mean_of(fn, args):
    return lambda *args: fn(*args).mean(), args


def _gradient(make):
    """A program whose loss is differentiated outside the fused code."""
    return lambda: (*make(), jax.value_and_grad)


#: Each gives a function and its arguments, and may give a transformation to apply to the function.
PROGRAMS = {
    "nuts_logistic": nuts_logistic,
    "svi_gamma": svi_gamma,
    "gym_rollout": gym_rollout,
    "ppo": ppo,
    "mjx_hopper": mjx_hopper,
    "lgssm_grad": _gradient(lgssm),
    "stiff": stiff,
    "neural_ode": _gradient(neural_ode),
    "jaxley": neuron,
    "sinkhorn": sinkhorn,
    "lindblad": lindblad,
    "cma_es": evolution,
    "mcts": mcts,
    "robot_inertia_batch": robot_inertia_batch,
    "masked_update": masked_update,
    "semiseparable": semiseparable,
    "orbits": orbits,
    "many_fixed_steps": many_fixed_steps,
    "pixel_fits": pixel_fits,
    "allele_counts": allele_counts,
    "md": md,
    "md_neighbours": functools.partial(md, 8, True),
    "hmm_em": hmm_em,
    "unscented_filter": unscented_filter,
    "hmc_chains": hmc_chains,
    "eight_schools": eight_schools,
    "sde_paths": sde_paths,
    "predator_prey_grad": _gradient(predator_prey_fit),
    "quasi_newton": quasi_newton,
    "adam_fit": adam_fit,
    "ctc_grad": _gradient(ctc_loss),
    "board_games": board_games,
    "lgssm_batch_grad": _gradient(functools.partial(lgssm, 64)),
    "stiff_batch": functools.partial(stiff, 256),
    "jaxley_grad": _gradient(lambda: _mean_of(*neuron())),
    "sinkhorn_grad": _gradient(sinkhorn),
    "minatar_rollout": functools.partial(gym_rollout, 64, 32, "Breakout-MinAtar"),
}
