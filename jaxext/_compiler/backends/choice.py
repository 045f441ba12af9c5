"""Which back end the user asks for. `jit` sees both settings in its cache key."""

import contextlib
import os
import sys
import threading
from typing import Literal, get_args

import jax

BackendName = Literal["cpu", "xla", "triton", "debug"]
NAMES: tuple[BackendName, ...] = get_args(BackendName)
_VARIABLE = "JAXEXT_BACKEND"

_chosen = jax.make_user_context(None)
_environment = jax.make_user_context(None)
_lock = threading.Lock()
_is_watching = False


def _watch_environment() -> None:
    """Follow the variable from now on.

    A cached `jit` runs no Python, so it can learn of a new value only at the moment when that is
    set. `os.environ` reports each change as an audit event, just before it makes it.
    """
    global _is_watching
    key = _VARIABLE if os.name == "nt" else os.fsencode(_VARIABLE)

    def hear(event: str, args: tuple) -> None:
        if event == "os.putenv" and args[0] == key:
            _environment.set_global(os.fsdecode(args[1]) or None)
        elif event == "os.unsetenv" and args[0] == key:
            _environment.set_global(None)

    with _lock:
        if not _is_watching:
            sys.addaudithook(hear)
            _environment.set_global(os.environ.get(_VARIABLE) or None)
            _is_watching = True


def check_name(what: str, name: object) -> None:
    if name is not None and name not in NAMES:
        raise ValueError(f"{what} is {name!r}. Use one of {', '.join(map(repr, NAMES))}.")


def use_backend(backend: BackendName | None) -> contextlib.AbstractContextManager[object]:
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


def resolve(backend: BackendName | None) -> BackendName | None:
    """The back end of a kernel that asks for this one. `None` leaves it to the platform."""
    check_name("`backend`", backend)
    _watch_environment()
    if chosen := backend or _chosen.value:
        return chosen
    check_name(f"The environment variable {_VARIABLE}", _environment.value)
    return _environment.value
