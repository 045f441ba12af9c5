"""Point at the user's code in messages."""

import contextlib
import os
import pathlib
from typing import NamedTuple

import jax

from jaxext import _compat
from jaxext._compat import Traceback, core

UNKNOWN_LINE = "an unknown line"
_PACKAGE = pathlib.Path(__file__).parents[2]
_JAX = str(pathlib.Path(jax.__file__).parent) + os.sep
_INSTALLED = str(pathlib.Path(jax.__file__).parents[1]) + os.sep


def is_jax_function(jaxpr: core.Jaxpr) -> bool:
    """Whether a jaxpr is that of `jnp.sort` or its like, which JAX traces once for all callers."""
    return (jaxpr.debug_info.func_filename or "").startswith(_JAX)


def is_users(file: str) -> bool:
    """Whether a file can hold a kernel's body."""
    path = pathlib.Path(file)
    ours = path.is_relative_to(_PACKAGE) and not path.is_relative_to(_PACKAGE / "ops")
    return not ours and not file.startswith(_JAX) and file != contextlib.__file__


def source_line(traceback: Traceback | None, within_ops: bool = True) -> str:
    """The file and line that made an operation. Unless `within_ops`, that of an op's caller."""
    frames = [x for x in _compat.user_frames(traceback) if is_users(x[0])] if traceback else []
    frames = [x for x in frames if within_ops or not x[0].startswith(f"{_PACKAGE}{os.sep}")]
    # An installed library's line is of less use than that of the code that called it.
    own = [x for x in frames if not x[0].startswith(_INSTALLED) or x[0].startswith(str(_PACKAGE))]
    return next((f"{file}:{line}" for file, line in own + frames), UNKNOWN_LINE)


class SlowPath(NamedTuple):
    """Something that runs slower than it could, or that is left to XLA."""

    operation: str
    line: str
    reason: str
    advice: str

    def __str__(self) -> str:
        return f"{self.operation} at {self.line}: {self.reason}. {self.advice}"


class Unsupported(NotImplementedError):
    """A back end cannot compile an operation, though `xla` can."""

    def __init__(self, what: str, traceback: Traceback | None = None) -> None:
        super().__init__(f"{what} at {source_line(traceback)}" if traceback else what)
        self.what, self.source = what, traceback


class TooLarge(Exception):
    """A kernel is past a limit. The message follows the kernel's name."""
