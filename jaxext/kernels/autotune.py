"""Pick a function's static keywords by timing them."""

import functools
import itertools
import statistics
import threading
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, overload

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from jaxext._compat import core
from jaxext._compiler import backends
from jaxext.primitives.indexing import is_ref

Config = Mapping[str, Any]

_ROUNDS = 7
_ENOUGH_SECONDS = 0.25


class Autotuned:
    """A function that `jx.autotune` made. It is called like the function that it wraps."""

    def __init__(self, fn: Callable, configs: Sequence[Config], verbose: bool) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._configs, self._verbose = fn, configs, verbose
        self._name = getattr(fn, "__name__", "function")
        self._best: dict[Hashable, Config] = {}
        self._lock = threading.Lock()

    def __call__(self, *args: object, **static: object) -> PyTree:
        return self._fn(*args, **self.tune(*args, **static), **static)

    def tune(self, *args: PyTree, **static: object) -> dict[str, Any]:
        """The best keywords for arguments of these shapes and dtypes, timed on first use.

        A keyword that the caller gives is not tuned.
        """
        leaves, structure = jax.tree.flatten(args)
        types = tuple((jnp.shape(x), jax.typeof(x).dtype) for x in leaves)
        backend, x64 = backends.resolve(None), jax.config.values["jax_enable_x64"]
        key = structure, types, repr(sorted(static.items())), backend
        with self._lock:
            if key not in self._best:
                configs = [{k: v for k, v in c.items() if k not in static} for c in self._configs]
                configs = [c for i, c in enumerate(configs) if c not in configs[:i]]
                device = jax.config.values["jax_default_device"]

                def search() -> Config:
                    with backends.use_backend(backend), jax.enable_x64(x64):
                        with jax.default_device(device):
                            return self._search(configs, jax.tree.map(_stand_in, args), static)

                with ThreadPoolExecutor(1) as thread:  # Another thread is outside every trace.
                    best = thread.submit(search).result() if len(configs) > 1 else configs[0]
                self._best[key] = best
        return dict(self._best[key])

    def _search(self, configs: Sequence[Config], args: PyTree, static: Config) -> Config:
        runs: dict[int, Callable] = {}
        failures: dict[int, Exception] = {}
        for k, config in enumerate(configs):
            try:
                run = jax.jit(functools.partial(self._fn, **config, **static))
                jax.block_until_ready(run(*args))
                runs[k] = run
            except (TypeError, ValueError, RuntimeError) as error:
                failures[k] = error
        if not runs:
            raise ValueError(
                f"autotune: no candidate of `{self._name}` ran. "
                f"The first, {configs[0]}, failed with: {failures[0]}"
            ) from failures[0]

        times: dict[int, list[float]] = {k: [] for k in runs}
        for round_, k in itertools.product(range(_ROUNDS), runs):
            if round_ < 2 or sum(times[k]) < _ENOUGH_SECONDS:
                start = time.perf_counter()
                jax.block_until_ready(runs[k](*args))
                times[k].append(time.perf_counter() - start)
        medians = {k: statistics.median(found) for k, found in times.items()}
        best = min(medians, key=medians.__getitem__)
        if self._verbose:
            types = ", ".join(str(jax.typeof(x)) for x in jax.tree.leaves(args))
            print(f"autotune {self._name}({types})")
            for k, config in enumerate(configs):
                outcome = f"{1e3 * medians[k]:.3f} ms" if k in runs else f"failed: {failures[k]}"
                words = ", ".join(f"{name}={value!r}" for name, value in config.items())
                print(f"  {words}: {outcome.splitlines()[0]}{'  (best)' * (k == best)}")
        return configs[best]


def _stand_in(x: Any) -> PyTree:
    """What to time in place of an argument. A ref is copied, and a tracer becomes zeros."""
    if isinstance(x, core.Tracer):
        value = jnp.zeros(x.shape, x.dtype)
    else:
        value = x[...] if is_ref(x) else x
    return jax.new_ref(value) if is_ref(x) else jax.device_put(value)


@overload
def autotune(
    fn: Callable,
    /,
    configs: Sequence[Config] | None = None,
    *,
    verbose: bool = True,
    **choices: Sequence[object],
) -> Autotuned: ...
@overload
def autotune(
    fn: None = None,
    /,
    configs: Sequence[Config] | None = None,
    *,
    verbose: bool = True,
    **choices: Sequence[object],
) -> Callable[[Callable], Autotuned]: ...


def autotune(
    fn: Callable | None = None,
    /,
    configs: Sequence[Config] | None = None,
    *,
    verbose: bool = True,
    **choices: Sequence[object],
) -> Autotuned | Callable[[Callable], Autotuned]:
    """Time candidate static keywords on a call's arguments, and keep the best for their shapes.

    It is a decorator or a plain call, for a kernel or any JAX function.

    ```python
    @jx.autotune(block=[64, 256])
    @jx.kernel(out_shape=lambda x, block: x, grid=lambda x, block: jx.cdiv(len(x), block))
    def double(x, out, *, block):
        window = jx.ds(jx.program_id(0) * block, block)
        jx.store(out, window, 2 * jx.load(x, window))

    double(jnp.ones(1024))  # Times both, prints the result, and runs the faster.
    ```

    Args:
        configs: Candidates, each a dict of keywords.
        verbose: Print each candidate's time.
        **choices: The values to try for a keyword, in every combination with the others.

    A candidate that fails is skipped. Under `jit` or `grad` an argument has no values yet, so
    zeros stand in for it. If the time depends on the data, call `.tune(*args)` on real data first.
    """
    for name, values in choices.items():
        if isinstance(values, str) or not isinstance(values, Sequence) or not values:
            raise TypeError(
                f"autotune: `{name}` is {values!r}. List its values, as in `{name}=[64, 128]`."
            )
    if not (configs or choices) or not all(isinstance(config, Mapping) for config in configs or ()):
        raise TypeError(
            "autotune: give candidates, as `block=[64, 128]` or `configs=[{'block': 64}]`."
        )
    candidates = [
        {**config, **dict(zip(choices, values, strict=True))}
        for config in configs or [{}]
        for values in itertools.product(*choices.values())
    ]

    def decorate(fn: Callable) -> Autotuned:
        if not callable(fn):
            raise TypeError(
                f"autotune: `fn` is {fn!r}, not a function. Pass candidates as `configs=`."
            )
        return Autotuned(fn, candidates, verbose)

    return decorate if fn is None else decorate(fn)
