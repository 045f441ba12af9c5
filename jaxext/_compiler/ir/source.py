"""Point at the user's code in messages."""

import os
import pathlib
from typing import NamedTuple

import jax

from jaxext import _compat
from jaxext._compat import Traceback
from jaxext._jaxprs.calls import PACKAGE, is_users

UNKNOWN_LINE = "an unknown line"
#: The advice for code that XLA runs as fast as a kernel would.
NO_ADVICE = "Nothing needs to change."
_INSTALLED = str(pathlib.Path(jax.__file__).parents[1]) + os.sep


def source_line(traceback: Traceback | None, within_ops: bool = True) -> str:
    """The file and line that made an operation. Unless `within_ops`, that of an op's caller."""
    found = _compat.user_frames(traceback) if traceback else ()
    frames = [x for x in found if is_users(x[0], within_ops)]
    # An installed library's line is of less use than that of the code that called it.
    own = [x for x in frames if not x[0].startswith(_INSTALLED) or x[0].startswith(PACKAGE)]
    return next((f"{file}:{line}" for file, line in own + frames), UNKNOWN_LINE)


def is_own_line(line: str) -> bool:
    """Whether a line is in the user's code, and not in an installed library."""
    return line != UNKNOWN_LINE and not line.startswith((_INSTALLED, PACKAGE))


def duration(seconds: float) -> str:
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{float(f'{seconds * scale:.2g}'):,g} {unit}"


class SlowPath(NamedTuple):
    """Something that runs slower than it could, or that is left to XLA.

    Attributes:
        seconds: The estimate of what each call loses by it, or 0 if there is none.
        speedup: How many times as fast the loop around it should be without it.
    """

    operation: str
    line: str
    reason: str
    advice: str
    seconds: float = 0.0
    speedup: float = 1.0

    def __str__(self) -> str:
        text = f"{self.operation} at {self.line}: {self.reason}. {self.advice}"
        if self.speedup < 1.05:
            return text
        saved = duration(self.seconds)
        return f"{text} Its loop could be about {self.speedup:.1f}× as fast, and save {saved}."


class Unsupported(NotImplementedError):
    """A back end cannot compile an operation, though `xla` can."""

    def __init__(self, what: str, traceback: Traceback | None = None) -> None:
        super().__init__(f"{what} at {source_line(traceback)}" if traceback else what)
        self.what, self.source = what, traceback


class TooLarge(Exception):
    """A kernel is past a limit. The message follows the kernel's name."""
