"""Read a text file to train on, however it was saved."""

import codecs
import re
import unicodedata
from pathlib import Path

# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
# Control characters, but for white space, a terminal's (bell, backspace, escape) and Ctrl-Z.
CONTROL = re.compile("[\x00-\x06\x0e-\x19\x1c-\x1f]")


def read_text(path: str | None) -> str:
    """The text of the file at `path`, with "\\n" for every line end and composed accents.

    The file may be UTF-8, UTF-16 or UTF-32, with or without a byte order mark, or Windows-1252.
    `None` gives the documentation that ships with Python, about 400 kB of English.

    Raises:
        ValueError: if the file is missing, unreadable or empty, or is not such text.
    """
    if path is None:
        from pydoc_data.topics import topics

        # Topics repeat each other, which would leak training text into any held-out part.
        return "\n\n".join(dict.fromkeys("\n".join(topics.values()).split("\n\n")))
    try:
        data = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise ValueError(
            f"Cannot read {path}: {error.strerror}. Give the path of a text file that you can read."
        ) from None
    text = _decode(data)
    if text is None:
        raise ValueError(
            f"{path} is binary, damaged, or in an encoding other than UTF-8, UTF-16, UTF-32 and "
            "Windows-1252. Unpack it if it is compressed, or save it as plain UTF-8 text."
        )
    # Files that were joined end to end have marks in the middle. DOS ends a file with Ctrl-Z.
    text = re.sub("\r+\n|\r", "\n", text.replace("\ufeff", "").removesuffix("\x1a"))
    text = unicodedata.normalize("NFC", text)
    if not text.strip():
        raise ValueError(f"{path} is empty. Give a file that holds some text.")
    return text


def _decode(data: bytes) -> str | None:
    for mark, encoding in MARKS.items():
        if data.startswith(mark):
            return _as_text(data, encoding)
    if b"\0" in data:
        return _unmarked_wide(data)
    text = _as_text(data, "utf-8")
    return _windows_1252(data) if text is None else text


def _as_text(data: bytes, encoding: str) -> str | None:
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        return None
    return None if CONTROL.search(text) else text


def _unmarked_wide(data: bytes) -> str | None:
    """The wrong width or byte order destroys spaces and line ends, which every script has."""

    def score(text: str) -> tuple[int, int]:
        return sum(map(text.count, " \r\n")), _count_ascii(text)

    readings = (_as_text(data, encoding) for encoding in MARKS.values())
    best = max(filter(None, readings), key=score, default="")
    spaces, plain = score(best)
    # Narrow text with a stray NUL also decodes, to nonsense that has lost most of its spaces.
    keeps_spaces = 4 * spaces > data.count(b" ") and 200 * spaces > len(best)
    return best if keeps_spaces or 2 * plain > len(best) else None


def _windows_1252(data: bytes) -> str | None:
    """Nearly any bytes decode as Windows-1252, so refuse those that look like something else."""
    text = _as_text(data, "cp1252")
    if text is None:
        return None
    special = len(text) - _count_ascii(text)
    as_utf8 = data.decode("utf-8", "ignore")
    damaged_utf8 = 4 * (len(as_utf8) - _count_ascii(as_utf8)) > special
    other_script = special > max(3, len(text) / 3)
    return None if damaged_utf8 or other_script else text


def _count_ascii(text: str) -> int:
    return len(text.encode("ascii", "ignore"))
