"""Point at the user's code in messages."""

import os
import pathlib
from typing import NamedTuple

import jax

from jaxext import _compat
from jaxext._compat import Traceback
from jaxext._jaxprs.calls import PACKAGE, is_users

UNKNOWN_LINE = "an unknown line"
_INSTALLED = str(pathlib.Path(jax.__file__).parents[1]) + os.sep


def source_line(traceback: Traceback | None, within_ops: bool = True) -> str:
    """The file and line that made an operation. Unless `within_ops`, that of an op's caller."""
    found = _compat.user_frames(traceback) if traceback else ()
    frames = [x for x in found if is_users(x[0], within_ops)]
    # An installed library's line is of less use than that of the code that called it.
    own = [x for x in frames if not x[0].startswith(_INSTALLED) or x[0].startswith(PACKAGE)]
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
