"""Text to train on: Python's language reference, or a file in any Unicode encoding, which may be gzipped."""

import gzip
import io
import unicodedata
import zlib
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import chardet

from examples.shared.files import InputError, blaming

# Older encodings are refused, since a wrong guess among them would garble the text without an error.
_UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]


def language_reference() -> str:
    return "\n".join(topics.values())


def read_lines(path: Path) -> Iterator[str]:
    """Yields the file's lines as it reads them, with no byte order mark and with every line ending as a newline."""
    with blaming(path, EOFError, zlib.error), gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        guess = chardet.detect(file.peek(4096), include_encodings=_UNICODE, no_match_encoding="utf-8")
        lines = io.TextIOWrapper(file, guess["encoding"] or "utf-8")
        try:
            for line in lines:
                if "\0" in line:
                    raise InputError(path, "not text: it holds NUL characters")
                # An accented letter is one character, however it was saved.
                yield unicodedata.normalize("NFC", line.removeprefix("\ufeff"))
        except UnicodeDecodeError as error:
            where = f" at byte {file.tell() - len(error.object) + error.start}" if file.seekable() else ""
            cause = f"not {error.encoding.upper()} text: {error.reason}{where}. Save it as UTF-8"
            raise InputError(path, cause) from error


def read_text(path: Path, min_length: int) -> str:
    text = "".join(read_lines(path))
    if not text.strip():
        raise InputError(path, "the file is empty")
    if len(text) < min_length:
        raise InputError(path, f"too short: it has {len(text)} characters, and training needs {min_length}")
    return text
