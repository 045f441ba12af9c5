"""Flax NNX objects among a function's arguments, whose state it may change.

Flax is never imported: if one of its objects exists, it is already loaded.
"""

import sys
from collections.abc import Callable

import jax
from jaxtyping import PyTree


def purify(
    fn: Callable[..., PyTree], args: tuple[PyTree, ...], kwargs: dict[str, PyTree]
) -> tuple[Callable[[], tuple[PyTree, PyTree]], Callable[[PyTree], None]]:
    """A call that returns its result and the state that it changed, and what writes that back."""
    nnx = sys.modules.get("flax.nnx")

    def is_object(x: object) -> bool:
        return nnx is not None and isinstance(x, nnx.Pytree | nnx.Variable)

    holders = (x for x in jax.tree.leaves((fn, args, kwargs), is_leaf=is_object) if is_object(x))
    if nnx is None or not (objects := list(holders)):
        return lambda: (fn(*args, **kwargs), None), lambda _: None
    definition, state = nnx.split(objects)

    def run() -> tuple[PyTree, PyTree]:
        copies = nnx.merge(definition, state, copy=True)
        before = {path: jax.tree.leaves(x) for path, x in nnx.to_flat_state(nnx.state(copies))}
        rest = iter(copies)
        own, own_args, own_kwargs = jax.tree.map(
            lambda x: next(rest) if is_object(x) else x, (fn, args, kwargs), is_leaf=is_object
        )
        result = own(*own_args, **own_kwargs)
        after = nnx.to_flat_state(nnx.state(copies))
        changed = [(path, x) for path, x in after if not _holds(x, before.get(path, [None]))]
        return result, nnx.from_flat_state(changed)

    return run, lambda changed: nnx.update(objects, changed) if changed else None


def _holds(variable: PyTree, arrays: list[object]) -> bool:
    return [*map(id, jax.tree.leaves(variable))] == [*map(id, arrays)]
