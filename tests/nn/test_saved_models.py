"""Models that each release saved still open, and give the value and gradient that it gave."""

import pickle
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest

import jaxext as jx
from tests.nn.saved.make import POLICIES, X, build, run

SAVED = Path(__file__).with_name("saved")
LOADERS = {
    "model.pickle": lambda path, like: pickle.loads(path.read_bytes()),
    "model.eqx": eqx.tree_deserialise_leaves,
    "state_dict.npz": lambda path, like: jx.nn.from_state_dict(like, dict(np.load(path))),
}


@pytest.mark.parametrize("file", LOADERS)
@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_a_saved_model_opens(release, file):
    like = build(1, with_fuse=release != "0.1.0")
    model = LOADERS[file](SAVED / release / file, like)
    assert jax.tree.structure(model) == jax.tree.structure(like)
    assert {name: model[name].gradient_checkpointing for name in POLICIES} == POLICIES
    found = np.hstack(jax.value_and_grad(run, 1)(model, X))
    np.testing.assert_allclose(found, np.load(SAVED / release / "results.npy"), rtol=1e-4)


def test_every_function_of_axes_can_be_a_field_of_a_pickled_model():
    functions = [x for name in jx.axes.__all__ if callable(x := getattr(jx.axes, name))]
    assert len(functions) > 100 and pickle.loads(pickle.dumps(functions)) == functions
