"""Writes a file whole or not at all."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Gives a new file, which takes the place of `path` if the block ends well."""
    final = Path(path).resolve()
    if final.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give the name of the file to write.")
    final.parent.mkdir(parents=True, exist_ok=True)
    temporary = final.with_name(f".{uuid.uuid4().hex}{final.suffix}")
    temporary.touch()
    try:
        yield temporary
        os.replace(temporary, final)
    finally:
        temporary.unlink(missing_ok=True)
