"""`compare`: run a function under `jit` and under `fuse`, and time both."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jaxtyping import Array

from jaxext import _compat
from jaxext._compiler.backends.choice import Scope, fusing
from jaxext._compiler.ir.primitive import raw
from jaxext._compiler.ir.source import duration
from jaxext._jaxprs.calls import function_name
from jaxext.fusion._decorator import Fused, partition
from jaxext.fusion._tables import html_table

#: A burst of calls lasts about so long, and all the bursts together so long, in seconds.
_BURST, _TOTAL = 0.012, 0.5


@dataclasses.dataclass(frozen=True)
class Comparison:
    """What `compare` measured, in seconds of wall time.

    Attributes:
        jit_first_call: It includes tracing and compiling, as `fuse_first_call` does.
        jit_seconds: A later call, as is `fuse_seconds`.
        difference: The largest between an element of the results. It is infinite where only one of
            the two is NaN.
    """

    jit_first_call: float
    fuse_first_call: float
    jit_seconds: float
    fuse_seconds: float
    difference: float

    @property
    def speedup(self) -> float:
        """How many times as fast the later calls are under `fuse`."""
        return self.jit_seconds / self.fuse_seconds

    def _rows(self) -> list[list[str]]:
        return [
            ["first call", duration(self.jit_first_call), duration(self.fuse_first_call)],
            ["later calls", duration(self.jit_seconds), duration(self.fuse_seconds)],
            ["speed-up", "", f"{self.speedup:.2f}×"],
            ["largest difference", "", f"{self.difference:.2g}"],
        ]

    def __str__(self) -> str:
        rows = ["", "jit", "fuse"], *self._rows()
        return "\n".join(f"{a:<18}{b:>10}{c:>10}" for a, b, c in rows)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return html_table(["", "jit", "fuse"], self._rows())


def quickest(calls: Sequence[Callable], args: Sequence[object], rounds: int = 3) -> list[float]:
    """The seconds of each call: the least, over some turns, of the median of a short burst."""

    def burst(call: Callable) -> float:
        times: list[float] = []
        while not times or (sum(times) < _BURST and len(times) < 40):
            start = time.perf_counter()
            jax.block_until_ready(call(*args))
            times.append(time.perf_counter() - start)
        return statistics.median(times[1:] or times)

    turns = [list(map(burst, calls))]
    while len(turns) < rounds and sum(map(sum, turns)) < _TOTAL:
        turns.append(list(map(burst, calls)))
    return np.min(turns, 0).tolist()


def _difference(x: Array, y: Array) -> float:
    a, b = np.asarray(raw(x)), np.asarray(raw(y))
    if a.dtype == jax.dtypes.float0:
        return 0
    differs = (a != b) & ((a == a) | (b == b))
    wide = object if a.dtype.kind in "iub" else complex  # A float would round a large integer.
    with np.errstate(all="ignore"):
        gaps = np.abs(a[differs].astype(wide) - b[differs].astype(wide)).astype(float)
    return float(np.where(np.isnan(gaps), np.inf, gaps).max(initial=0))


def compare(f: Callable[..., object], /, *args: object, **kwargs: object) -> Comparison:
    """Run a function under `jax.jit` and under `jx.fuse`, and give the times and the difference.

    It calls each several times, so side effects repeat. On the side of `jit`, XLA runs any fused
    code inside the function too, whether or not `jx.fuse_all` is on.

    ```python
    decay = lambda x: jax.lax.fori_loop(0, 1000, lambda _, x: x - 1e-3 * jnp.sin(x), x)
    print(jx.compare(decay, jnp.ones(4096)))
    ```

    Args:
        f: Any function that `jx.fuse` takes, or one that is fused already.
        args: Its arguments. Those that are not arrays are static, as are such `kwargs`.
    """
    if not callable(f):
        raise TypeError(
            f"compare: `f` must be a function, but it is {f!r}. Pass its arguments after it."
        )
    skeleton, arrays = partition((args, kwargs))
    if any(isinstance(x, _compat.core.Tracer) for x in arrays):
        raise TypeError("compare: an argument is traced. Call it outside `jit`, `grad` and `vmap`.")
    if any(isinstance(x, jax.Ref) for x in arrays):
        raise TypeError("compare: an argument is a `Ref`, which each run changes. Make it in `f`.")
    arrays = jax.block_until_ready(
        [x if isinstance(x, jax.Array) else jax.device_put(x) for x in arrays]
    )

    def first_call(scope: Scope) -> tuple[float, Callable, list[Array]]:
        def flat(*arrays: Array) -> list[Array]:
            args, kwargs = skeleton.fill(arrays)
            return partition(f(*args, **kwargs))[1]

        flat.__name__, start = function_name(f), time.perf_counter()
        with fusing(scope), jax.disable_jit(False):
            run = jax.jit(flat if scope == "none" else Fused(flat, None)).lower(*arrays).compile()
        found = jax.block_until_ready(run(*arrays))
        return time.perf_counter() - start, run, found

    plain_first, plain, expected = first_call("none")
    fused_first, fused, found = first_call("marked")
    difference = max(map(_difference, expected, found), default=0.0)
    plain_seconds, fused_seconds = quickest([plain, fused], arrays, rounds=7)
    return Comparison(plain_first, fused_first, plain_seconds, fused_seconds, difference)
