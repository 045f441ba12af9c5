"""A primitive of JAX's for which the IR has no operation of its own."""

import contextlib
import copy
import functools
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxext._compat import Eqn, Params, is_partitionable, key_impl

MARKERS = """
    linear_solve maybe_set nonbatchable nondifferentiable_backward nontraceable select_if_vmap
    unvmap_all unvmap_any unvmap_max vprim
""".split()
#: The markers that stand for more than a step or two: Lineax's solve, alone and under `vmap`.
SOLVES = {"linear_solve", "vprim"}


def is_key(dtype: DTypeLike) -> bool:
    return bool(jnp.issubdtype(dtype, jax.dtypes.prng_key))


def raw(x: Array) -> Array:
    return jax.random.key_data(x) if is_key(jax.typeof(x).dtype) else x


class BoundPrimitive:
    """The primitive of an equation, with its parameters. PRNG keys go in and out as raw data."""

    def __init__(self, eqn: Eqn) -> None:
        self.primitive, self.params, self.name = eqn.primitive, eqn.params, eqn.primitive.name
        # The generator of each operand that is a key. A token has no dtype.
        avals = (x.aval for x in eqn.invars)
        self.keys = tuple(key_impl(x) if hasattr(x, "dtype") else None for x in avals)
        # Random bits depend on this flag as it was when the equation was made.
        self._partitionable = is_partitionable(eqn) if any(self.keys) else None
        params = tuple(sorted(self.params.items()))
        self._key: Hashable = self.primitive, params, self.keys, self._partitionable
        try:
            self._hash = hash(self._key)
        except TypeError:
            self._key = self._hash = id(self)

    def __call__(self, *args: Array) -> list[Array]:
        return self._apply(self.primitive.bind, args, self.primitive.get_bind_params(self.params))

    @property
    def is_pinned(self) -> bool:
        """Whether its backward rule may be nonlinear, so that calls must not merge or move."""
        name = self.name + type(self.params.get("_prim")).__name__
        return "custom_vjp" in name or "CustomVJP" in name

    def expand(self, *args: Array) -> list[Array]:
        """What a high-level primitive of JAX stands for."""
        return self._apply(self.primitive.to_lojax, args, self.params)

    def through(self, fn: Callable, *args: Array) -> list[Array]:
        """The results of a function that takes the primitive's own operands and parameters."""
        return self._apply(fn, args, self.params)

    @property
    def is_library_call(self) -> bool:
        """Whether it calls LAPACK, for each position along its first `batch` axes."""
        return self.name == "lapack"

    def with_params(self, **changes: Hashable) -> "BoundPrimitive":
        other = copy.copy(self)
        other.params = {**self.params, **changes}
        other._key = self.primitive, tuple(sorted(other.params.items())), self.keys, None
        other._hash = hash(other._key)
        return other

    @property
    def is_marker(self) -> bool:
        """Whether it is one of Equinox's or Lineax's, which only steer JAX's transformations."""
        module = getattr(self.primitive.impl, "__module__", None) or ""
        return self.name in MARKERS and not module.startswith("jax.")

    @property
    def implement(self) -> Callable[..., list[Array]]:
        """What a marker does once all transformations are over. Equal markers share its trace."""
        return _implementation(self)

    def _apply(self, fn: Callable, args: Sequence[Array], params: Params) -> list[Array]:
        pairs = zip(args, self.keys, strict=True)
        args = [jax.random.wrap_key_data(x, impl=k) if k else x for x, k in pairs]
        flag = self._partitionable
        with contextlib.nullcontext() if flag is None else jax.threefry_partitionable(flag):
            out = fn(*args, **params)
        return [raw(x) for x in (out if self.primitive.multiple_results else [out])]

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BoundPrimitive) and self._key == other._key

    def __str__(self) -> str:
        return self.params["routine"].target if self.is_library_call else self.name


@functools.lru_cache(maxsize=4096)
def _implementation(fn: BoundPrimitive) -> Callable[..., list[Array]]:
    return lambda *args: fn._apply(fn.primitive.impl, args, fn.params)
