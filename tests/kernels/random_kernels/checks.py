"""Compare a random kernel's values and derivatives with those of the NumPy model."""

import functools

import jax
import numpy as np
import pytest

from tests.kernels.random_kernels import model
from tests.kernels.random_kernels.generate import random_like

#: A kernel's speed does not matter here, and compiling is nearly all of the cost.
QUICK = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}


def _run(fn, *args):
    return jax.tree.map(np.asarray, jax.jit(fn, compiler_options=QUICK)(*args))


def _close(what, found, expected, tolerance):
    for k, (x, y) in enumerate(zip(found, expected, strict=True)):
        if y.dtype.kind in "fc":
            atol = tolerance * (1 + np.abs(y).max())
            np.testing.assert_allclose(x, y, 0, atol, err_msg=f"{what}, array {k}")
        else:
            np.testing.assert_array_equal(x, y, f"{what}, array {k}", strict=True)


def _pairing(xs, ys):
    """The product under which JAX transposes, and the size of its terms."""
    terms = np.concatenate([np.ravel(x * y) for x, y in zip(xs, ys, strict=True)])
    return terms.sum().real, 1 + np.abs(terms).sum()


def check(case, backends=("debug", "xla", "cpu"), derivatives=True):
    """Check the values on each back end, then each derivative on one that the seed picks.

    Returns the names of the checks. A kernel that magnifies rounding errors too much has none.
    """
    with jax.enable_x64():
        return _Check(case).all(list(backends), derivatives)


class _Check:
    def __init__(self, case):
        self.case, self.arrays = case, case.arrays()
        self.kernel = functools.cache(case.kernel)
        self.rng = np.random.default_rng(case.seed + 1)
        self.wide = np.promote_types(case.real, np.float64)
        self.tolerance = 1e-3 if case.real == "float32" else 1e-9
        self.expected, self.strays = model.run(case, self.arrays, self.wide)
        floats = [k for k, x in enumerate(case.inputs) if x.dtype == case.real]
        self.varied = [k for k in floats if self.rng.random() < 0.8] or floats
        self.results = [k for k, x in enumerate(case.outputs) if x.dtype == case.real]
        self.primals = [self.arrays[k] for k in self.varied]
        self.tangents = [random_like(self.rng, x) for x in self.primals]
        self.cotangents = [
            random_like(self.rng, self.expected[k]).astype(case.real) for k in self.results
        ]

    def merged(self, arrays, primals):
        given = dict(zip(self.varied, primals, strict=False))
        return [given.get(k, x) for k, x in enumerate(arrays)]

    def moved(self, step, directions=None):
        """The model's float outputs, a step along the tangents."""
        directions = directions or self.tangents
        at = [
            x + step * dx.astype(self.wide) for x, dx in zip(self.primals, directions, strict=False)
        ]
        outputs, _ = model.run(self.case, self.merged(self.arrays, at), self.wide)
        return [outputs[k] for k in self.results]

    @np.errstate(invalid="ignore")  # A case whose model overflows is then passed over.
    def slope(self, step):
        return [
            (a - b) / (2 * step) for a, b in zip(self.moved(step), self.moved(-step), strict=False)
        ]

    def function(self, backend, arrays):
        kernel = self.kernel(backend)

        def fn(*primals):
            outputs = kernel(*self.merged(arrays, primals))
            return [outputs[k] for k in self.results]

        return fn

    def all(self, backends, derivatives):
        slope = self.slope(1e-6)
        sizes = [np.abs(x).max() for x in slope + [self.expected[k] for k in self.results]]
        if not np.max(sizes) < (1e3 if self.case.real == "float32" else 1e5):
            return []
        if self.strays and "debug" in backends:
            backends.remove("debug")
            with pytest.raises(IndexError, match="out of range"):
                self.case.kernel("debug")(*self.arrays)
        pick = lambda: str(self.rng.choice(backends + backends[-1:] * 3))
        first = pick() if derivatives and backends else None  # Its values come with its tangents.
        for backend in (name for name in backends if name != first):
            found = _run(self.kernel(backend), *self.arrays)
            _close(f"values on {backend}", found, self.expected, self.tolerance)
        done = ["values", *["strays"] * self.strays]
        if first is None:
            return done
        tangents = self.forward(first, slope)
        self.reverse(pick(), tangents)
        extra = self.rng.choice(["second", "batch", *[""] * 8])
        if extra and self.case.real == "float64":
            done += [str(extra)] * getattr(self, extra)(pick())
        return [*done, "forward", "reverse"]

    def forward(self, backend, slope):
        def fn(arrays, xs, dxs):
            call = lambda *xs: self.kernel(backend)(*self.merged(arrays, xs))
            values, tangents = jax.jvp(call, xs, dxs)
            return values, [tangents[k] for k in self.results]

        values, found = _run(fn, self.arrays, self.primals, self.tangents)
        _close(f"values under jvp on {backend}", values, self.expected, self.tolerance)
        try:
            _close(f"jvp on {backend}", found, slope, max(self.tolerance, 1e-6))
        except AssertionError:  # The step may have crossed a kink.
            _close(f"jvp on {backend}", found, self.slope(1e-8), max(self.tolerance, 1e-5))
        return found

    def gradient(self, backend, arrays):
        return lambda *xs: jax.vjp(self.function(backend, arrays), *xs)[1](self.cotangents)

    def reverse(self, backend, tangents):
        fn = lambda arrays, xs: self.gradient(backend, arrays)(*xs)
        found, size = _pairing(_run(fn, self.arrays, self.primals), self.tangents)
        expected, _ = _pairing(tangents, self.cotangents)
        assert abs(found - expected) <= self.tolerance / 10 * size, (
            f"vjp on {backend} gives {found}, and jvp {expected}"
        )

    def second(self, backend):
        """Reverse over reverse, against a second difference where two steps agree on it."""

        def curvature(step):
            sums = [_pairing(self.moved(s), self.cotangents)[0] for s in (-step, 0, step)]
            return (sums[0] - 2 * sums[1] + sums[2]) / step**2

        expected = curvature(1e-4)
        if abs(expected - curvature(2e-4)) > 1e-4 * (1 + abs(expected)):
            return False
        fn = lambda arrays, xs, dxs: jax.vjp(self.gradient(backend, arrays), *xs)[1](tuple(dxs))
        found, size = _pairing(_run(fn, self.arrays, self.primals, self.tangents), self.tangents)
        assert abs(found - expected) <= 1e-3 * size, (
            f"the second derivative on {backend} is {found}, not {expected}"
        )
        return True

    def batch(self, backend):
        """`vmap` of some inputs, each on a random axis."""
        axes = [int(self.rng.integers(x.ndim + 1)) for x in self.primals]
        stacks = [
            np.stack([x, x + 0.01 * dx], axis)
            for x, dx, axis in zip(self.primals, self.tangents, axes, strict=False)
        ]
        fn = lambda arrays, xs: jax.vmap(self.function(backend, arrays), tuple(axes))(*xs)
        if model.run(self.case, self.merged(self.arrays, _seconds(stacks, axes)))[1] > self.strays:
            return False
        expected = [np.stack(pair) for pair in zip(self.moved(0), self.moved(0.01), strict=False)]
        _close(f"vmap on {backend}", _run(fn, self.arrays, stacks), expected, self.tolerance)
        return True


def _seconds(stacks, axes):
    return [np.take(x, 1, axis) for x, axis in zip(stacks, axes, strict=False)]
