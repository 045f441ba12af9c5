"""The gradient of a MuJoCo rollout with contacts, whose solver is a `lax.while_loop`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxext as jx

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::FutureWarning")]

# A ball that starts in the floor, and is pushed along it against friction.
BALL = """
<mujoco>
  <option timestep="0.004" iterations="3" ls_iterations="4"/>
  <worldbody>
    <geom type="plane" size="1 1 .1"/>
    <body pos="0 0 .09">
      <joint name="along" type="slide" axis="1 0 0"/>
      <joint name="up" type="slide" axis="0 0 1"/>
      <geom type="sphere" size=".1"/>
    </body>
  </worldbody>
  <actuator><motor joint="along" gear="40"/><motor joint="up" gear="10"/></actuator>
</mujoco>
"""


def test_the_gradient_of_a_rollout_with_contacts():
    mujoco, mjx = pytest.importorskip("mujoco"), pytest.importorskip("mujoco.mjx")
    with jax.enable_x64():
        model = mjx.put_model(mujoco.MjModel.from_xml_string(BALL), impl="jax")
        start = mjx.make_data(model, impl="jax")

        def step(data, control):
            data = mjx.step(model, data.replace(ctrl=control))
            return data, data.qfrc_constraint[1]

        def loss(controls):
            ends, forces = jax.vmap(lambda own: jax.lax.scan(step, start, own))(controls)
            return jnp.sum(ends.qvel**2), forces

        controls, *directions = np.random.default_rng(0).normal(size=(3, 2, 5, 2))
        gradient, forces = jax.jit(jax.grad(jx.fuse(loss), has_aux=True))(controls)
        assert (forces > 0).all()
        plain = jax.jit(loss)
        for v in directions:
            slope = (plain(controls + 1e-6 * v)[0] - plain(controls - 1e-6 * v)[0]) / 2e-6
            np.testing.assert_allclose(jnp.vdot(gradient, v), slope, rtol=1e-5)
