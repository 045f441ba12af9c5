"""What happens around every pass: the verifier, the dump, and the errors of a kernel too large."""

import contextlib
import contextvars
import functools
import gc
import itertools
import os
import pathlib
import re
from collections.abc import Callable, Iterator
from typing import Concatenate, ParamSpec

from jaxext._compiler.ir.nodes import KernelIR
from jaxext._compiler.ir.printer import to_text
from jaxext._compiler.ir.source import TooLarge
from jaxext._compiler.ir.verify import verify

_P = ParamSpec("_P")
_numbers = itertools.count()
_is_paused = contextvars.ContextVar("is_paused", default=False)


@contextlib.contextmanager
def paused_collection() -> Iterator[None]:
    """Passes make many objects, and Python's collector would walk the heap again and again."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    token = _is_paused.set(True)
    try:
        yield
    finally:
        _is_paused.reset(token)
        gc.enable()


def collect_now() -> None:
    """Do the collection that would follow the pause."""
    if _is_paused.get():
        gc.collect(0)


@contextlib.contextmanager
def within_limits(name: str) -> Iterator[None]:
    """Name the kernel in the error for one that is too large to compile."""
    try:
        with paused_collection():
            yield
    except TooLarge as error:
        raise ValueError(f"{name}: {error}") from None
    except RecursionError:
        raise ValueError(
            f"{name}: its loops, branches and calls are nested too deeply for Python's stack. "
            "Flatten them, or allow more with `sys.setrecursionlimit`."
        ) from None


def is_strict() -> bool:
    """Whether to look for faults of the compiler itself, and to raise those that are found."""
    return os.environ.get("JAXEXT_VERIFY_IR") == "1"


def record(step: str, kernel: KernelIR) -> KernelIR:
    """Write the result of a step to `JAXEXT_DUMP_IR`, and verify it if `JAXEXT_VERIFY_IR=1`."""
    if folder := os.environ.get("JAXEXT_DUMP_IR"):
        name = re.sub(r"[^A-Za-z0-9]+", "_", kernel.name)[:64]
        path = pathlib.Path(folder, f"{os.getpid()}-{next(_numbers):05}-{name}-{step}.ir")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(to_text(kernel) + "\n", encoding="utf-8")
        except OSError as error:
            raise ValueError(
                f"JAXEXT_DUMP_IR is {folder!r}, which cannot be written to: {error}. "
                "Name another folder, or unset it."
            ) from None
    if is_strict():
        verify(kernel, f" after `{step}`")
    return kernel


def compiler_pass(
    fn: Callable[Concatenate[KernelIR, _P], KernelIR],
) -> Callable[Concatenate[KernelIR, _P], KernelIR]:
    """Mark a function from IR to IR. It must return its input if it changes nothing."""

    @functools.wraps(fn)
    def run(kernel: KernelIR, /, *args: _P.args, **kwargs: _P.kwargs) -> KernelIR:
        with within_limits(kernel.name):
            result = fn(kernel, *args, **kwargs)
        return result if result is kernel else record(fn.__name__, result)

    return run
