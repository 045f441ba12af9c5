"""Which back end the user asks for. `jit` sees both settings in its cache key."""

import contextlib
import os
import threading
from typing import Literal, SupportsIndex, get_args

import jax

BackendName = Literal["cpu", "xla", "triton", "debug"]
NAMES: tuple[BackendName, ...] = get_args(BackendName)
_VARIABLE = "JAXEXT_BACKEND"

_chosen = jax.make_user_context(None)
_environment = jax.make_user_context(None)
_lock = threading.Lock()


class _Variables(dict):
    """The store behind `os.environ`, once a kernel has been traced.

    A cached `jit` runs no Python, so it can learn of a new value only at the moment when that is
    set. A copy of the store is a plain dict, and has no such effect.
    """

    def __setitem__(self, key: str | bytes, value: str | bytes) -> None:
        super().__setitem__(key, value)
        _read_variable()

    def __delitem__(self, key: str | bytes) -> None:
        super().__delitem__(key)
        _read_variable()

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[type, tuple[dict]]:
        return dict, (dict(self),)


def _read_variable() -> None:
    if (value := os.environ.get(_VARIABLE) or None) != _environment.get_global():
        _environment.set_global(value)


def _follow_variable() -> None:
    with _lock:
        store = getattr(os.environ, "_data", None)  # A test's stand-in has none.
        if type(store) is dict:
            watched = _Variables(store)
            for mapping in (os.environ, getattr(os, "environb", None)):
                if getattr(mapping, "_data", None) is store:
                    vars(mapping)["_data"] = watched
        _read_variable()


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
    _follow_variable()
    if chosen := backend or _chosen.value:
        return chosen
    check_name(f"The environment variable {_VARIABLE}", _environment.value)
    return _environment.value
