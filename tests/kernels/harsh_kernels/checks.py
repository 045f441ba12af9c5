"""Compare a harsh kernel's values and gradient with the model's, on many inputs."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.kernels.harsh_kernels import language, model
from tests.kernels.random_kernels.checks import QUICK

INPUTS = 12
STARTS = [0, 0, 1, 3, -1, -3, 2**30 + 2, 2**31 - 1, 2**31 - 4, -(2**31), -(2**31) + 1]


def inputs(case, rng, turn):
    """Every third input has ties throughout, and every third has edge values."""
    real, integer = jnp.dtype(case.real), np.iinfo(case.integer)
    numbers = [
        [1.0],
        [0.0, -0.0, 1, 1, -1, 2, -2, 0.5],
        [1, 1, 2, 0.0, -0.0, np.inf, -np.inf, np.nan],
    ]
    x = rng.choice(numbers[turn % 3], case.size).astype(real)
    flushed = x.copy()
    if turn % 6 == 5 and case.real != "float16":  # XLA takes a subnormal for zero.
        x[x == 0] = jnp.finfo(real).smallest_subnormal * 8
        flushed[flushed == 0] = 0
    edges = [0, 1, 2, 3, 7, integer.max, integer.max - 1, integer.min, integer.max // 2 + 1]
    k = rng.choice(np.array(edges, case.integer), case.size)
    rest = [np.array(rng.choice([1.0, 1.0, 2.0, -1.0]), real), float(rng.choice([2.0, -1.0]))]
    rest += [k, rng.choice(STARTS, 2).astype(np.int32)]
    return [x, *rest], [flushed, *rest]


def _compiled(case, backend):
    kernel = language.kernel(case, backend)

    def both(arrays, cotangents):
        values, pull = jax.vjp(lambda x, w: kernel(x, w, *arrays[2:]), *arrays[:2])
        return values, pull(cotangents)

    return jax.jit(both, compiler_options=QUICK)


def _compare(case, found, expected, cotangents, tangents, signs):
    (values, gradients), (wanted, slopes, sizes) = found, expected
    info = jnp.finfo(case.real)
    for k, (x, y) in enumerate(zip(values, wanted, strict=True)):
        assert x.dtype == case.real
        x = np.asarray(x).astype(np.float64).reshape(y.shape)
        scale = 1 + np.abs(y[np.isfinite(y)]).max(initial=0)
        np.testing.assert_allclose(x, y, 0, 4 * float(info.eps) * scale, err_msg=f"output {k}")
        if k == 3 and signs:
            np.testing.assert_array_equal(np.signbit(x[y == 0]), np.signbit(y[y == 0]), "signs")
    if not all(np.isfinite(x).all() for x in (*wanted, *slopes, *sizes)):
        return ["values"]
    pair = lambda xs, ys: sum(
        np.sum(np.asarray(x).astype(float).ravel() * np.asarray(y).astype(float).ravel())
        for x, y in zip(xs, ys, strict=True)
    )
    slope, size = pair(slopes, cotangents), pair(sizes, cotangents)
    if size < 2**13:  # Beyond that, f16 may overflow on the way.
        error = abs(pair(gradients, tangents) - slope)
        eps = max(float(info.eps), 1e-6)
        assert error <= 4 * eps * size, (
            f"the gradient gives {pair(gradients, tangents)}, not {slope}"
        )
    return ["values", "gradients"]


def check(case, backends):
    """The names of the checks, once for each input that needed no rounding."""
    rng, done = np.random.default_rng(case.seed), []
    with jax.enable_x64():
        compiled = {backend: _compiled(case, backend) for backend in backends}
        for turn in range(INPUTS if case.programs < 10 else INPUTS // 2):
            arrays, flushed = inputs(case, rng, turn)
            tangents = [rng.integers(1, 4, np.shape(x)).astype(float) for x in arrays[:2]]
            expected, m = model.run(case, flushed, tangents)
            shapes = [y.shape if k in (0, 3) else y.shape[1:] for k, y in enumerate(expected[0])]
            cotangents = [
                rng.integers(1, 3, shape).astype(jnp.dtype(case.real)) for shape in shapes
            ]
            for backend in backends:
                if m.is_exact and not (backend == "debug" and m.strays):
                    try:
                        found = compiled[backend](arrays, cotangents)
                        names = _compare(case, found, expected, cotangents, tangents, turn % 6 != 5)
                    except AssertionError as error:
                        error.add_note(f"On {backend}, with the inputs {arrays}.")
                        raise
                    done += [f"{name} on {backend}" for name in names]
    return done
