import gzip
import re
import runpy
from pathlib import Path

import numpy as np
import pytest

read_text = runpy.run_path(str(Path(__file__).parents[2] / "examples/text_file.py"))["read_text"]

WESTERN = "A naïve “café” costs 5 €.\n\n\tThat’s all — for now.\n"
RUSSIAN = "Мороз и солнце, день чудесный.\nЕщё ты дремлешь.\n"
JAPANESE = "吾輩は猫である。名前はまだ無い。\n一つ 🐈\n"
UNICODE = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my text.txt"


@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["bare", "marked"])
@pytest.mark.parametrize("encoding", UNICODE)
def test_unicode(path, encoding, mark):
    for text in (WESTERN, RUSSIAN, JAPANESE, "word"):
        for end in ("\n", "\r\n", "\r"):
            path.write_bytes((mark + text.replace("\n", end)).encode(encoding))
            assert read_text(str(path)) == text


def test_windows_1252(path):
    path.write_bytes(WESTERN.replace("\n", "\r\n").encode("cp1252") + b"\x1a")
    assert read_text(str(path)) == WESTERN


def test_joined_files(path):
    path.write_bytes(2 * WESTERN.encode("utf-8-sig"))
    assert read_text(str(path)) == 2 * WESTERN


def test_accents_are_composed(path):
    path.write_bytes("cafe\u0301".encode())
    assert read_text(str(path)) == "caf\xe9"


def test_the_default_text():
    text = read_text(None)
    assert len(text) > 100_000 and "statement" in text


NOT_TEXT = {
    "gzip": gzip.compress(WESTERN.encode(), mtime=0),
    "zeros": bytes(64),
    "noise": np.random.default_rng(0).bytes(4096),
    "token ids": np.arange(200, 2000, dtype=np.uint16).tobytes(),
    "floats": np.linspace(0, 1, 64, dtype=np.float32).tobytes(),
    "stray nul": b"It is a line of ordinary text that ends in a NUL.\0\nAnd a last one.\n ",
    "cut utf-8": "déjà vu, café".encode()[:-1],
    "cut utf-16": WESTERN.encode("utf-16")[:-1],
    "cyrillic code page": RUSSIAN.encode("cp1251"),
    "shift-jis": JAPANESE[:16].encode("shift-jis"),
}


@pytest.mark.parametrize("kind", NOT_TEXT)
def test_what_is_not_text_is_refused(path, kind):
    path.write_bytes(NOT_TEXT[kind])
    with pytest.raises(ValueError, match=r"my text\.txt is binary.*save it as plain UTF-8"):
        read_text(str(path))


@pytest.mark.parametrize("data", [b"", b" \r\n", "".encode("utf-16"), "".encode("utf-8-sig")])
def test_an_empty_file_is_refused(path, data):
    path.write_bytes(data)
    with pytest.raises(ValueError, match=r"my text\.txt is empty"):
        read_text(str(path))


def test_what_cannot_be_read_is_refused(path):
    for bad in (path, path.parent):
        with pytest.raises(ValueError, match=f"Cannot read {re.escape(str(bad))}: .* Give the"):
            read_text(str(bad))
