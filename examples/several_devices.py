"""Fit an embedding table on several devices, with a kernel and its derived gradient.

    python examples/several_devices.py

Each example is a bag of tokens, and its target is the sum of their hidden values. The batch is
split among the devices and the table is replicated, in three ways that give the same fit. With no
accelerator, the CPU stands in for four devices.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np

import jaxext as jx

P = jax.P
VOCABULARY, BAG, WIDTH = 64, 4, 8


@jx.kernel(
    out_shape=lambda table, bags: jax.ShapeDtypeStruct((len(bags), WIDTH), table.dtype),
    grid=lambda table, bags: len(bags),
    in_specs=(None, jx.BlockSpec((None, BAG), lambda i: (i, 0))),
    out_specs=jx.BlockSpec((None, WIDTH), lambda i: (i, 0)),
)
def embed(table, bag, out):
    out[...] = table[bag[...]].sum(0)


def directly(table, bags):
    """Each program keeps to its own bag, so the kernel splits itself among the devices."""
    return embed(table, bags)


def with_shard_map(table, bags):
    """Each device runs the kernel on its shard. The table's gradient is summed over them."""
    return jax.shard_map(embed, in_specs=(P(), P("data")), out_specs=P("data"))(table, bags)


def with_vmap(table, bags):
    """The kernel is mapped over an axis that is explicitly sharded, to the same effect."""
    return jax.vmap(lambda bag: embed(table, bag[None])[0])(bags)


def fit(model, bags, targets, steps):
    @jax.jit
    def step(table, bags, targets):
        error = lambda table: ((model(table, bags) - targets) ** 2).mean()
        loss, gradient = jax.value_and_grad(error)(table)
        return table - 20 * gradient, loss

    table, losses = jax.device_put(jnp.zeros((VOCABULARY, WIDTH)), P()), []
    for _ in range(steps):
        table, loss = step(table, bags, targets)
        losses.append(float(loss))
    return losses


def main(argv=None):
    parser = argparse.ArgumentParser(description=str(__doc__).splitlines()[0])
    parser.add_argument("--steps", type=int, default=50)
    steps = parser.parse_args(argv).steps

    rng, devices = np.random.default_rng(0), jax.device_count()
    bags = rng.integers(VOCABULARY, size=(256 * devices, BAG))
    targets = rng.standard_normal((VOCABULARY, WIDTH), np.float32)[bags].sum(1)
    results = []
    with jax.set_mesh(jax.make_mesh((devices,), ("data",), (jax.sharding.AxisType.Explicit,))):
        bags, targets = jax.device_put((bags, targets), P("data"))
        for model in (directly, with_shard_map, with_vmap):
            results.append(fit(model, bags, targets, steps))
            first, last = results[-1][0], results[-1][-1]
            print(f"{model.__name__:15} on {devices} devices: loss {first:.3f} -> {last:.2e}")
    return results


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    main()
