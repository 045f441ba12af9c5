"""Warnings for two uses of `fuse` that run without an error, and are not what the user meant."""

import collections
import warnings

import jax
from jaxtyping import PyTree

#: How many values make a number one that keeps changing. An integer is often meant to be a size.
_MOST_VALUES = {float: 4, complex: 4, int: 8}


class ChangingNumbers:
    """Notes the Python numbers for which one function is traced."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.seen: dict[str, set[str]] = collections.defaultdict(set)

    def note(self, args: tuple[PyTree, ...], kwargs: dict[str, PyTree], skipped: int) -> None:
        """If the function is itself a pytree, it is the `skipped` first argument."""
        trees = {"fn": args[0] if skipped else None, "args": args[skipped:], "kwargs": kwargs}
        for label, tree in trees.items():
            for path, x in jax.tree.leaves_with_path(tree):
                if most := _MOST_VALUES.get(type(x)):
                    self._add(f"{label}{jax.tree_util.keystr(path)}", repr(x), most)

    def _add(self, where: str, value: str, most: int) -> None:
        values = self.seen[where]
        if len(values) < most and value not in values:
            values.add(value)
            if len(values) == most:
                warnings.warn(
                    f"{self.name}: `{where}` is a Python number, so it is static, and `jx.fuse` "
                    f"has now compiled for {most} values of it. Pass `jnp.asarray` of it.",
                    stacklevel=2,
                )


def warn_of_lost_work(name: str) -> None:
    """For a function that runs a loop and returns no array, such as a method that stores it."""
    warnings.warn(
        f"{name} runs a loop and returns no array. As under `jax.jit`, what it stores in an "
        "object is a tracer and not a result. To speed up a library's own loop, call it "
        "unchanged under `jx.fuse_all()`.",
        stacklevel=2,
    )
