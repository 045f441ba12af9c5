"""Read a text file to train on, however it was saved."""

import re
import unicodedata
from pathlib import Path

import charset_normalizer

ENCODINGS = [
    "utf_8",
    "utf_16",
    "utf_16_le",
    "utf_16_be",
    "utf_32",
    "utf_32_le",
    "utf_32_be",
    "cp1252",
]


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
        match = charset_normalizer.from_path(Path(path).expanduser(), cp_isolation=ENCODINGS).best()
    except OSError as error:
        raise ValueError(
            f"Cannot read {path}: {error.strerror}. Give the path of a text file that you can read."
        ) from None
    if match is None or "\0" in str(match):
        raise ValueError(
            f"{path} is binary, damaged, or in an encoding other than UTF-8, UTF-16, UTF-32 and "
            "Windows-1252. Unpack it if it is compressed, or save it as plain UTF-8 text."
        )
    # Files that were joined end to end have marks in the middle. DOS ends a file with Ctrl-Z.
    text = re.sub("\r+\n|\r", "\n", str(match).replace("\ufeff", "").removesuffix("\x1a"))
    text = unicodedata.normalize("NFC", text)
    if not text.strip():
        raise ValueError(f"{path} is empty. Give a file that holds some text.")
    return text
