"""JAX's checkpoint policies, which say what a gradient saves, and the names that they read."""

from collections.abc import Callable, Sequence

import jax

from jaxext._compat import Eqn, Jaxpr, equations, marked_name, name_p

EVERYTHING = jax.checkpoint_policies.everything_saveable
NOTHING = jax.checkpoint_policies.nothing_saveable


def saving(names: Sequence[str], offloaded: Sequence[str] = ()) -> Callable:
    """The JAX policy that keeps `names` on the device and `offloaded` on the host."""
    if not names and not offloaded:
        return NOTHING
    if not offloaded:  # The only policy of names that `jax_remat3` reads on jax 0.10.
        return jax.checkpoint_policies.save_only_these_names(*names)
    return jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=names,
        names_which_can_be_offloaded=offloaded,
        offload_src="device",
        offload_dst="pinned_host",
    )


def verdict(saves: Callable[..., object], eqn: Eqn) -> object:
    """What a policy does with the result of an equation."""
    avals = [var.aval for var in eqn.invars]
    if (name := marked_name(eqn)) is not None:
        return saves(name_p, *avals, name=name)
    return saves(eqn.primitive, *avals, **eqn.params)


def marked_names(jaxpr: Jaxpr) -> list[str]:
    """The names that `checkpoint_name` gives to values in `jaxpr`."""
    return sorted({name for eqn in equations(jaxpr) if (name := marked_name(eqn)) is not None})
