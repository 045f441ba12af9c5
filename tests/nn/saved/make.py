"""Save a model in each format, with the jaxext that is first on the path.

For a release, run this with the oldest supported JAX, and commit the new folder:

    git archive --prefix=release/ COMMIT jaxext | tar -x
    PYTHONPATH=release python tests/nn/saved/make.py VERSION
"""

import pickle
import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import jaxext as jx

Layer, Embed = jx.Axis("layer", 3), jx.Axis("embed", 2)
X = np.float32([1, -2])
POLICIES = {
    "stacked": jx.ScanCheckpointPolicy(checkpoints=2),
    "blocks": jx.ScanCheckpointPolicy.from_bool_or_str("nested"),
}


def build(seed, with_fuse):
    keys = jax.random.split(jax.random.key(seed), (4, Layer.size))
    model = {"scale": jx.axes.random.normal(keys[0, 0], Embed), "axis": Embed}
    for cls, name, key in zip((jx.nn.Stacked, jx.nn.BlockSeq), POLICIES, keys[1:3], strict=True):
        make = cls.init(Layer, eqx.nn.Linear, gradient_checkpointing=POLICIES[name])
        model[name] = make(2, 2, key=key)
    head = eqx.nn.Linear(2, 2, key=keys[3, 0])
    model["head"] = jx.fuse(head) if with_fuse else head
    return model | {"activation": jx.axes.tanh, "pool": jx.axes.mean}


def run(model, x):
    y = model["head"](model["blocks"].fold(model["stacked"].fold(x)))
    scaled = jx.named(y, model["axis"]) * model["scale"]
    return model["pool"](model["activation"](scaled), "embed").scalar()


if __name__ == "__main__":
    folder = Path(__file__).with_name(sys.argv[1])
    folder.mkdir()
    model = build(0, hasattr(jx, "fuse"))
    (folder / "model.pickle").write_bytes(pickle.dumps(model))
    eqx.tree_serialise_leaves(folder / "model.eqx", model)
    np.savez(folder / "state_dict.npz", **jx.nn.to_state_dict(model))
    np.save(folder / "results.npy", jnp.hstack(jax.value_and_grad(run, 1)(model, X)))
