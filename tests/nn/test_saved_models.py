"""Models that each release saved still open, and give the value and gradient that it gave."""

import importlib
import inspect
import pickle
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest

import jaxext as jx
from tests.nn.saved.make import POLICIES, X, build, run
from tests.test_public_api import MODULES

SAVED = Path(__file__).with_name("saved")
LOADERS = {
    "model.pickle": lambda path, like: pickle.loads(path.read_bytes()),
    "model.eqx": eqx.tree_deserialise_leaves,
    "state_dict.npz": lambda path, like: jx.nn.from_state_dict(like, dict(np.load(path))),
}


@pytest.mark.sampled
@pytest.mark.parametrize("file", LOADERS)
@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_a_saved_model_opens(release, file):
    like = build(1, with_fuse=release != "0.1.0")
    model = LOADERS[file](SAVED / release / file, like)
    assert jax.tree.structure(model) == jax.tree.structure(like)
    assert {name: model[name].gradient_checkpointing for name in POLICIES} == POLICIES
    found = np.hstack(jax.value_and_grad(run, 1)(model, X))
    np.testing.assert_allclose(found, np.load(SAVED / release / "results.npy"), rtol=1e-4)


def public_callables():
    modules = [importlib.import_module(f"jaxext{suffix}") for suffix in MODULES]
    found = [(name, getattr(module, name)) for module in modules for name in module.__all__]
    return [(name, x) for name, x in found if callable(x)]


def test_every_name_that_a_release_pickled_is_still_the_same_thing():
    """Each line has a module, and the names in it that pickles of a release may hold.

    They are those of the public functions, classes and methods, and of what their instances hold.
    """
    public, others = public_callables(), set()
    for line in (SAVED / "pickled_names.txt").read_text("utf-8").splitlines():
        module, *names = line.split()
        for name in names:
            found = pickle.loads(f"\x80\x04c{module}\n{name}\n.".encode("latin-1"))
            if "." in name:
                assert inspect.isroutine(found), name
            elif not any(name == known and found is x for known, x in public):
                others.add(name)
    assert others == {"Definition", "Dialect", "Pallas", "Updater", "_unflatten", "_with_tables"}


def test_every_public_function_and_class_can_be_a_field_of_a_pickled_model():
    public = public_callables()
    assert len(public) > 150 and pickle.loads(pickle.dumps(public)) == public
