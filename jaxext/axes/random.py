"""`jax.random` with named shapes. Parameters may be named arrays, and broadcast by name."""

import functools

import jax
from jax.typing import DTypeLike
from jaxtyping import PRNGKeyArray

from jaxext.axes._array import NamedArray, NamedOrScalar
from jaxext.axes._axis import AxisSelector, AxisSpec, as_axes
from jaxext.axes._named import aligned, dimension
from jaxext.axes._placement import by_name
from jaxext.axes._shapes import broadcast_to

__all__ = [
    "bernoulli",
    "categorical",
    "exponential",
    "gamma",
    "gumbel",
    "laplace",
    "normal",
    "permutation",
    "poisson",
    "randint",
    "truncated_normal",
    "uniform",
]


def _sample(
    name: str,
    key: PRNGKeyArray,
    shape: AxisSpec,
    dtype: DTypeLike | None,
    **parameters: NamedOrScalar,
) -> NamedArray:
    axes = as_axes(shape)
    arguments = {label: aligned(value, axes) for label, value in parameters.items()}
    if dtype is not None:
        arguments["dtype"] = dtype
    sampler = functools.partial(getattr(jax.random, name), shape=tuple(a.size for a in axes))
    like = [x for x in parameters.values() if isinstance(x, NamedArray)]
    return NamedArray(by_name(axes, like, lambda k, kw: sampler(k, **kw), key, arguments), axes)


def normal(key: PRNGKeyArray, shape: AxisSpec, dtype: DTypeLike = float) -> NamedArray:
    """Standard normal values."""
    return _sample("normal", key, shape, dtype)


def uniform(
    key: PRNGKeyArray,
    shape: AxisSpec,
    dtype: DTypeLike = float,
    minval: NamedOrScalar = 0.0,
    maxval: NamedOrScalar = 1.0,
) -> NamedArray:
    """Uniform values in `[minval, maxval)`."""
    return _sample("uniform", key, shape, dtype, minval=minval, maxval=maxval)


def truncated_normal(
    key: PRNGKeyArray,
    shape: AxisSpec,
    lower: NamedOrScalar,
    upper: NamedOrScalar,
    dtype: DTypeLike = float,
) -> NamedArray:
    """Standard normal values between `lower` and `upper`."""
    return _sample("truncated_normal", key, shape, dtype, lower=lower, upper=upper)


def bernoulli(key: PRNGKeyArray, shape: AxisSpec, p: NamedOrScalar = 0.5) -> NamedArray:
    """Booleans that are true with probability `p`."""
    return _sample("bernoulli", key, shape, None, p=p)


def randint(
    key: PRNGKeyArray,
    shape: AxisSpec,
    minval: NamedOrScalar,
    maxval: NamedOrScalar,
    dtype: DTypeLike = int,
) -> NamedArray:
    """Uniform integers in `[minval, maxval)`."""
    return _sample("randint", key, shape, dtype, minval=minval, maxval=maxval)


def exponential(key: PRNGKeyArray, shape: AxisSpec, dtype: DTypeLike = float) -> NamedArray:
    """Exponential values of rate 1."""
    return _sample("exponential", key, shape, dtype)


def gumbel(key: PRNGKeyArray, shape: AxisSpec, dtype: DTypeLike = float) -> NamedArray:
    """Standard Gumbel values."""
    return _sample("gumbel", key, shape, dtype)


def laplace(key: PRNGKeyArray, shape: AxisSpec, dtype: DTypeLike = float) -> NamedArray:
    """Standard Laplace values."""
    return _sample("laplace", key, shape, dtype)


def gamma(
    key: PRNGKeyArray, shape: AxisSpec, a: NamedOrScalar, dtype: DTypeLike = float
) -> NamedArray:
    """Gamma values with concentration `a` and rate 1."""
    return _sample("gamma", key, shape, dtype, a=a)


def poisson(
    key: PRNGKeyArray, shape: AxisSpec, lam: NamedOrScalar, dtype: DTypeLike = int
) -> NamedArray:
    """Poisson counts with mean `lam`."""
    return _sample("poisson", key, shape, dtype, lam=lam)


def categorical(
    key: PRNGKeyArray, logits: NamedArray, axis: AxisSelector, shape: AxisSpec | None = None
) -> NamedArray:
    """Positions along `axis`, drawn from `softmax(logits, axis)`.

    The result has the other axes of `logits`, or `shape`, which must include them.
    """
    classes = logits.resolve_axis(axis)
    axes = tuple(a for a in logits.axes if a != classes) if shape is None else as_axes(shape)
    plain = broadcast_to(logits, (*axes, classes)).array
    return NamedArray(by_name(axes, [logits], jax.random.categorical, key, plain), axes)


def permutation(
    key: PRNGKeyArray, x: NamedArray, axis: AxisSelector, independent: bool = False
) -> NamedArray:
    """`x` shuffled along `axis`: each slice in its own order if `independent`."""
    dim = dimension(x, axis)
    shuffled = by_name(x.axes, [x], jax.random.permutation, key, x.array, dim, independent)
    return NamedArray(shuffled, x.axes)
