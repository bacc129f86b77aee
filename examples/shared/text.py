"""Text to train on: Python's language reference, or a file in any Unicode encoding, which may be gzipped."""

import codecs
import gzip
import io
import unicodedata
import zlib
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

from examples.shared.files import InputError, blaming

# UTF-32 comes first because its little-endian mark begins with UTF-16's.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "UTF-32-LE",
    codecs.BOM_UTF32_BE: "UTF-32-BE",
    codecs.BOM_UTF16_LE: "UTF-16-LE",
    codecs.BOM_UTF16_BE: "UTF-16-BE",
}


def language_reference() -> str:
    return "\n".join(topics.values())


def read_lines(path: Path) -> Iterator[str]:
    """Yields the file's lines as it reads them, with no byte order mark and with every line ending as a newline."""
    with blaming(path, EOFError, zlib.error), gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        encoding = _encoding_of(file.peek(4096))
        lines = io.TextIOWrapper(file, encoding)
        try:
            for line in lines:
                if "\0" in line:
                    raise InputError(path, "not text: it holds NUL characters")
                # An accented letter is one character, however it was saved.
                yield unicodedata.normalize("NFC", line.removeprefix("\ufeff"))
        except UnicodeDecodeError as error:
            where = f" at byte {file.tell() - len(error.object) + error.start}" if file.seekable() else ""
            raise InputError(path, f"not {encoding} text: {error.reason}{where}. Save it as UTF-8") from error


def read_text(path: Path, min_length: int) -> str:
    text = "".join(read_lines(path))
    if not text.strip():
        raise InputError(path, "the file is empty")
    if len(text) < min_length:
        raise InputError(path, f"too short: it has {len(text)} characters, and training needs {min_length}")
    return text


def _encoding_of(data: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if data.startswith(mark):
            return encoding
    # UTF-8 text has no zero bytes. In UTF-16, every space, digit and Latin letter has one, on the same side.
    even, odd = data[0::2].count(0), data[1::2].count(0)
    if abs(even - odd) > len(data) / 32:
        return "UTF-16-LE" if odd > even else "UTF-16-BE"
    return "UTF-8"
