"""The function under test, as a function from a list of arrays to a list of arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree, Shaped

Arrays = Sequence[Shaped[Array, "..."]]
Function = Callable[[Arrays], Arrays]


def is_inexact(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def widen(x: Any) -> np.ndarray:
    """Values in NumPy, at a precision that the checks' own arithmetic does not spoil."""
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        x = jax.random.key_data(x)
    if not is_inexact(x):
        return np.asarray(x)
    return np.asarray(x).astype(complex if jnp.issubdtype(x.dtype, jnp.complexfloating) else float)


def magnitude(x: object) -> float:
    """The mean absolute value of the finite elements."""
    sizes = np.abs(widen(x))
    return float(sizes[np.isfinite(sizes)].sum() / max(sizes.size, 1))


def _names(prefix: str, tree: PyTree) -> list[str]:
    return [prefix + jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]


class Subject:
    """A function and its arguments. Arrays, Python floats and refs are traced, and the rest stay
    as they are. Each call gets a fresh copy of each ref, whose last value counts as an output."""

    def __init__(self, function: Callable, args: Sequence[PyTree]) -> None:
        self.function = function
        self._leaves, self._tree = jax.tree.flatten(tuple(args))
        kinds = jax.Array | jax.Ref | np.ndarray | np.generic | float | complex
        self._traced = [i for i, x in enumerate(self._leaves) if isinstance(x, kinds)]
        self._refs = [i for i in self._traced if isinstance(self._leaves[i], jax.Ref)]
        names = _names("args", tuple(args))
        self.input_names = [names[i] for i in self._traced]
        self.inputs = [
            self._leaves[i][...] if i in self._refs else jnp.asarray(self._leaves[i])
            for i in self._traced
        ]
        result, finals = self._call(function, self.inputs)
        self.outputs = self._flatten(result, finals)
        self.output_names = _names("output", result)
        self.output_names += [f"the last value of {names[i]}" for i in self._refs]
        self.varied = [i for i, x in enumerate(self.inputs) if is_inexact(x) and x.size]
        self.smooth = [i for i, x in enumerate(self.outputs) if is_inexact(x)]
        self._rng = np.random.default_rng(0)

    def _call(self, function: Callable, inputs: Arrays) -> tuple[Any, list[Any]]:
        leaves = list(self._leaves)
        for i, x in zip(self._traced, inputs, strict=True):
            leaves[i] = jax.new_ref(x) if i in self._refs else x
        return function(*self._tree.unflatten(leaves)), [leaves[i][...] for i in self._refs]

    def _flatten(self, result: PyTree, finals: list[Array]) -> list[Any]:
        return [jnp.asarray(x) for x in jax.tree.leaves(result)] + finals

    def flat(self, function: Callable | None = None) -> Function:
        """A new function of all the inputs, so that no check meets another's cached trace."""
        return lambda inputs: self._flatten(*self._call(function or self.function, inputs))

    def differentiable(self, varied: Sequence[int], function: Callable | None = None) -> Function:
        """The inexact outputs as a function of the inputs in `varied`."""

        def run(values: Arrays) -> Arrays:
            given = dict(zip(varied, values, strict=True))
            outputs = self.flat(function)([given.get(i, x) for i, x in enumerate(self.inputs)])
            return [outputs[i] for i in self.smooth]

        return run

    def noise(self, like: Any, scale: Any = 1.0) -> Shaped[Array, "..."]:
        """Random values of either sign, none of them near zero."""

        def draw() -> np.ndarray:
            return self._rng.uniform(0.5, 1, like.shape) * self._rng.choice([-1, 1], like.shape)

        values = draw() + 1j * draw() if jnp.iscomplexobj(like) else draw()
        return jnp.asarray(np.asarray(values * scale).astype(like.dtype))

    def direction(self, x: object) -> Shaped[Array, "..."]:
        """A random tangent, each element about as large as its own value or the typical one."""
        sizes = np.abs(widen(x))
        typical = np.median(sizes[np.isfinite(sizes) & (sizes > 0)].tolist() or [1.0])
        return self.noise(x, np.where(np.isfinite(sizes), np.maximum(sizes, typical / 4), typical))

    def cotangent(self, out: object) -> Shaped[Array, "..."]:
        """A random cotangent, which leaves out the elements that are not finite."""
        return self.noise(out, np.isfinite(widen(out)))

    def variant(self, x: Any, number: int) -> Shaped[Array, "..."]:
        """Another value that is likely to be as valid as `x`: a rearrangement, or one close by."""
        if not number:
            return x
        if is_inexact(x):
            return jnp.asarray((widen(x) + widen(self.direction(x)) / 8).astype(x.dtype))
        return jnp.roll(x, number)
