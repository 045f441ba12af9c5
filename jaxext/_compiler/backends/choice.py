"""Which back end the user asks for. `jit` sees both settings in its cache key."""

import contextlib
import os
from typing import Any

import jax

NAMES = ("cpu", "xla", "triton", "debug")
_VARIABLE = "JAXEXT_BACKEND"

_chosen = jax.make_user_context(None)
_environment = jax.make_user_context(os.environ.get(_VARIABLE) or None)


class _WatchedEnviron(type(os.environ)):  # pyright: ignore[reportGeneralTypeIssues]
    """A cached `jit` runs no Python, so it can learn of a new value only when that is set."""

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(key, value)
        if key == _VARIABLE:
            _environment.set_global(value or None)

    def __delitem__(self, key: Any) -> None:
        super().__delitem__(key)
        if key == _VARIABLE:
            _environment.set_global(None)


if type(os.environ) is not dict:  # A test's stand-in cannot be watched.
    os.environ.__class__ = _WatchedEnviron


def check_name(what: str, name: Any) -> None:
    if name is not None and name not in NAMES:
        raise ValueError(f"{what} is {name!r}. Use one of {', '.join(map(repr, NAMES))}.")


def use_backend(backend: str | None) -> contextlib.AbstractContextManager[Any]:
    """Choose the back end of the kernels that name none, in a `with` block and in this thread.

    It comes before the environment variable `JAXEXT_BACKEND`. With neither, a kernel uses `"cpu"`
    when it is lowered for a CPU and `"xla"` elsewhere.

    ```python
    with jx.use_backend("debug"):
        pass  # Kernels called here check for races and for lanes out of range.
    ```
    """
    check_name("use_backend: `backend`", backend)
    return _chosen(backend)


def resolve(backend: str | None) -> str | None:
    """The back end of a kernel that asks for this one. `None` leaves it to the platform."""
    check_name("`backend`", backend)
    if chosen := backend or _chosen.value:
        return chosen
    check_name(f"The environment variable {_VARIABLE}", _environment.value)
    return _environment.value
