"""The training text: Python's language reference, or a file in any Unicode encoding."""

import codecs
import unicodedata
from pathlib import Path
from pydoc_data.topics import topics

# UTF-32 comes first because its little-endian mark begins with UTF-16's.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "UTF-32-LE",
    codecs.BOM_UTF32_BE: "UTF-32-BE",
    codecs.BOM_UTF16_LE: "UTF-16-LE",
    codecs.BOM_UTF16_BE: "UTF-16-BE",
}


class TextError(Exception):
    """A file cannot be trained on. The message is one line that names it and the cause."""


def language_reference() -> str:
    return "\n".join(topics.values())


def read_text(path: Path, min_length: int) -> str:
    """Returns the file's text, with no byte order mark and with every line ending as a newline."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise TextError(f"{path}: {error.strerror}.") from error
    encoding = _encoding_of(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        cause = f"{error.reason} at byte {error.start}"
        raise TextError(f"{path}: not {encoding} text: {cause}. Save it as UTF-8.") from error
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    text = unicodedata.normalize("NFC", text)  # An accented letter is one token, however it was saved.
    if "\0" in text:
        raise TextError(f"{path}: not text: it holds NUL characters.")
    if not text.strip():
        raise TextError(f"{path}: the file is empty.")
    if len(text) < min_length:
        raise TextError(f"{path}: too short: it has {len(text)} characters, and training needs {min_length}.")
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
