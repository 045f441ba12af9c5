"""Compare arrays, derivatives with finite differences, and transposes with their linear maps."""

import dataclasses
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxext.testing._subject import Arrays, Function, is_inexact, magnitude, widen

Problems = Iterator[str]
_RTOL = {np.dtype(np.float64): 1e-9, np.dtype(np.float32): 1e-4}
_PROBES = 256


@dataclasses.dataclass(frozen=True)
class Tolerance:
    """`eps` is the rounding of the coarsest type in play."""

    eps: float
    rtol: float
    atol: float

    @staticmethod
    def choose(arrays: Arrays, rtol: float | None, atol: float) -> "Tolerance":
        infos = [jnp.finfo(x.dtype) for x in arrays if is_inexact(x)]
        info = max(infos, key=lambda info: float(info.eps), default=jnp.finfo(np.float32))
        eps = float(info.eps)
        return Tolerance(eps, _RTOL.get(info.dtype, 4 * eps) if rtol is None else rtol, atol)

    def allowed(self, wanted: np.ndarray, scale: float = 0.0) -> np.ndarray:
        """Sums lose accuracy in proportion to their terms, so small elements get some slack.
        `scale` is the size of the terms where the whole array might have cancelled."""
        slack = self.rtol * magnitude(wanted) + self.eps * scale + self.atol
        return self.rtol * np.abs(wanted) + slack


def _excess(found: np.ndarray, wanted: np.ndarray, allowed: object) -> np.ndarray:
    """Each element's error as a multiple of what is allowed. NaN matches NaN."""
    with np.errstate(all="ignore"):
        ratio = np.abs(found - wanted) / allowed
    same = (found == wanted) | ((found != found) & (wanted != wanted))
    return np.where(same, 0.0, np.where(np.isnan(ratio), np.inf, ratio))


def _show(x: np.ndarray) -> str:
    return f"{x:.7g}" if is_inexact(x) else str(x)


def _worst(
    name: str, found: np.ndarray, wanted: np.ndarray, excess: np.ndarray, source: str
) -> Problems:
    if count := int(np.sum(excess > 1)):
        at = np.unravel_index(np.argmax(excess), found.shape)
        yield (
            f"{name} is {_show(found[at])} at {list(map(int, at))}, but {source} gives "
            f"{_show(wanted[at])} ({count} of {found.size} elements differ)"
        )


def mismatches(
    names: Sequence[str], found: Arrays, wanted: Arrays, source: str, tolerance: Tolerance,
    scales: Sequence[float] | None = None,
) -> Problems:  # fmt: skip
    if len(found) != len(wanted):
        yield f"there are {len(found)} outputs, but {source} gives {len(wanted)}"
        return
    for name, x, y, scale in zip(names, found, wanted, scales or [0.0] * len(names), strict=True):
        if (x.shape, x.dtype) != (y.shape, y.dtype):
            yield f"{name} is {x.dtype}{[*x.shape]}, but {source} gives {y.dtype}{[*y.shape]}"
            continue
        x, y = widen(x), widen(y)
        if is_inexact(x):
            excess = _excess(x, y, tolerance.allowed(y, scale))
        else:
            excess = (x != y) * (2 + np.abs(x.astype(float) - y))
        yield from _worst(name, x, y, excess, source)


def _changes(slopes: np.ndarray) -> np.ndarray:
    """How far each estimate but the first lies from its neighbours. Among many elements some agree
    by luck, so none is trusted beyond the median one."""
    gaps = np.abs(np.diff(slopes, axis=0))
    gaps[:-1] = np.maximum(gaps[:-1], gaps[1:])
    floors = [np.median(gap[np.isfinite(gap)].tolist() or [0.0]) for gap in gaps]
    return gaps + np.reshape(floors, (-1,) + (1,) * (slopes.ndim - 1))


def against_differences(
    names: Sequence[str], function: Function, point: Arrays, direction: Arrays, found: Arrays,
    tolerance: Tolerance, scales: Sequence[float],
) -> Problems:  # fmt: skip
    """Compare a directional derivative with central differences at a ladder of step sizes.

    No one step suits every element: a long one crosses kinks, and a short one drowns in rounding.
    So estimate each step's error from its neighbours, drop the steps that a shorter one
    contradicts, and accept a match with any of the best that are left.
    """
    steps = [h for h in 2.0 ** -np.arange(2, 27, 2) if h >= min(16 * tolerance.eps, 2**-4)]

    def moved(h: float) -> list[np.ndarray]:
        pairs = zip(point, direction, strict=True)
        shifted = [(widen(x) + h * widen(d)).astype(x.dtype) for x, d in pairs]
        return [widen(out) for out in function([jnp.asarray(x) for x in shifted])]

    centres, sides = moved(0.0), [(moved(h), moved(-h)) for h in steps]
    for i, (name, centre) in enumerate(zip(names, centres, strict=True)):
        h = np.reshape(steps, (-1,) + (1,) * centre.ndim)
        slope = widen(found[i])
        with np.errstate(all="ignore"):
            slopes = np.stack([up[i] - down[i] for up, down in sides]) / (2 * h)
            typical = np.reshape([magnitude(s) for s in slopes], h.shape)
            rounding = np.abs(centre) + scales[i] + np.abs(slopes) + typical
            errors = _changes(slopes) + (tolerance.eps * rounding / h)[1:]
            errors, slopes = np.nan_to_num(errors, nan=np.inf, posinf=np.inf), slopes[1:]
            apart = np.abs(slopes[:, None] - slopes) > 4 * (errors[:, None] + errors)
            for k in range(len(errors)):
                errors[k] = np.where(apart[k, k:].any(0), np.inf, errors[k])
            good = errors <= 4 * errors.min(0)
            allowed = 3 * errors + tolerance.rtol * (np.abs(slopes) + typical[1:]) + tolerance.atol
        excess = np.where(good, _excess(slope, slopes, allowed), np.inf).min(0)
        excess = np.where(np.isfinite(centre) & np.isfinite(errors.min(0)), excess, 0)
        best = np.take_along_axis(slopes, errors.argmin(0)[None], 0)[0, ...]
        yield from _worst(name, slope, np.asarray(best), excess, "a finite difference")


def _terms(xs: Arrays, ys: Arrays) -> np.ndarray:
    """The terms of an inner product. Where `xs` is zero, `ys` may hold anything."""
    pairs = zip(map(widen, xs), map(widen, ys), strict=True)
    with np.errstate(all="ignore"):
        return np.concatenate([np.real(np.where(x == 0, 0, x * y)).ravel() for x, y in pairs])


def against_adjoint(
    names: Sequence[str], linear: Function, tangents: Arrays, cotangents: Arrays, pulled: Arrays,
    tolerance: Tolerance, scale: float,
) -> Problems:  # fmt: skip
    """The dot-product identity `<c, linear(t)> = <pulled, t>`, for each input in turn."""
    zeros = [jnp.zeros_like(t) for t in tangents]
    for i, name in enumerate(names):

        def pushed(tangent: Array, i: int = i) -> np.ndarray:
            return _terms(cotangents, linear([*zeros[:i], tangent, *zeros[i + 1 :]]))

        left, right = pushed(tangents[i]), _terms([tangents[i]], [pulled[i]])
        size = np.linalg.norm(left) + np.linalg.norm(right)
        allowed = tolerance.rtol * size + tolerance.eps * scale + tolerance.atol
        if _excess(left.sum(), right.sum(), allowed) <= 1:
            continue
        text = f"{name} fails the dot-product identity: {right.sum():.7g} against {left.sum():.7g}"
        found = np.real(widen(pulled[i]))
        wanted = found.copy()
        for flat in np.unique(np.linspace(0, found.size - 1, _PROBES).astype(int)):
            unit = np.arange(found.size).reshape(found.shape) == flat
            wanted.flat[flat] = pushed(jnp.asarray(unit.astype(tangents[i].dtype))).sum()
        excess = _excess(found, wanted, tolerance.allowed(wanted))
        yield "; ".join([text, *_worst("it", found, wanted, excess, "the JVP")])
