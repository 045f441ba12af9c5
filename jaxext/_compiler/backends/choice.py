"""Which back end the user asks for, and for which code."""

import contextlib
import os
from typing import Literal, cast, get_args

import jax

BackendName = Literal["cpu", "xla", "triton", "debug"]
NAMES: tuple[BackendName, ...] = get_args(BackendName)
_VARIABLE = "JAXEXT_BACKEND"

_chosen = jax.make_user_context(None)
#: Part of the key of JAX's caches. Each change of the variable gives it a value that it never had.
_generation = jax.make_user_context(0)
#: Which code gets kernels for its regions: what `fuse` has marked, all, or none.
Scope = Literal["marked", "all", "none"]
fusing = jax.make_user_context("marked")
_last_read: dict[str, str | None] = {}


def _read_variable() -> str | None:
    """The environment variable. If it has changed, `jit` reuses no earlier trace from now on.

    The value itself would not do as the key: a trace that is under way is filed under the old one.
    """
    value = os.environ.get(_VARIABLE) or None
    if _last_read.setdefault(_VARIABLE, value) != value:
        _generation.set_global(_generation.get_global() + 1)
        _last_read[_VARIABLE] = value
    return value


def check_name(what: str, name: object) -> None:
    if name is not None and name not in NAMES:
        raise ValueError(f"{what} is {name!r}. Use one of {', '.join(map(repr, NAMES))}.")


def use_backend(backend: BackendName | None) -> contextlib.AbstractContextManager[object]:
    """Choose the back end of the kernels that name none, in a `with` block and in this thread.

    It comes before the environment variable `JAXEXT_BACKEND`. With neither, a kernel uses `"cpu"`
    when it is lowered for a CPU and `"xla"` elsewhere.

    ```python
    with jx.use_backend("debug"):
        pass  # Kernels called here check for lanes out of range.
    ```
    """
    check_name("use_backend: `backend`", backend)
    return _chosen(backend)


def resolve(backend: BackendName | None) -> BackendName | None:
    """The back end of a kernel that asks for this one. `None` leaves it to the platform."""
    check_name("`backend`", backend)
    value = _read_variable()
    if chosen := backend or _chosen.value:
        return chosen
    check_name(f"The environment variable {_VARIABLE}", value)
    return cast(BackendName | None, value)
