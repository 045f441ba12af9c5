"""These tests run the real TPU compiler, which needs no device. See `.ci/accelerators`."""

import os
import socket

import jax
import numpy as np
import pytest

ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
}


@pytest.fixture(scope="session")
def chips():
    """The four chips of a v5e that is not there."""
    if os.environ.get("JAXEXT_TEST_TPU") != "1":
        pytest.skip("set JAXEXT_TEST_TPU=1 to run the TPU compiler")
    # libtpu can query a cloud's metadata server, so it is loaded only where it reaches none.
    if wrong := {key: x for key, x in ENVIRONMENT.items() if os.environ.get(key) != x}:
        pytest.fail(f"The TPU compiler needs these environment variables: {wrong}.")
    if any(name.startswith(("eth", "en", "wl", "veth")) for _, name in socket.if_nameindex()):
        pytest.fail("Run the TPU compiler without a network, under `unshare -n`.")
    from jax.experimental import topologies

    return np.array(topologies.get_topology_desc("v5e:2x2", "tpu").devices).reshape(2, 2)


@pytest.fixture(scope="session")
def compiled(chips):
    """Compile a function for one chip."""
    sharding = jax.NamedSharding(jax.sharding.Mesh(chips[0, :1], "chip"), jax.P())

    def compile_(fn, args):
        place = lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)
        return jax.jit(fn).lower(*jax.tree.map(place, args)).compile()

    return compile_
