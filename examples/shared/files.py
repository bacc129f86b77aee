"""The user's files: where they are, and what is said when one cannot be used."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path


class InputError(Exception):
    """An input cannot be used. The message is one line that names it and the cause."""

    def __init__(self, name: object, cause: str) -> None:
        super().__init__(f"{name}: {' '.join(cause.split()).rstrip('.')}.")


def user_path(name: str) -> Path:
    # `bazel run` starts the program in another directory than the one where the path was typed.
    return Path(os.environ.get("BUILD_WORKING_DIRECTORY", ""), os.path.expanduser(name))


@contextlib.contextmanager
def blaming(name: object, *errors: type[Exception]) -> Iterator[None]:
    """Turns an OSError in the block, or one of `errors`, into an InputError about `name`."""
    caught: tuple[type[Exception], ...] = OSError, *errors
    try:
        yield
    except caught as error:
        raise InputError(name, getattr(error, "strerror", None) or str(error)) from error


def output_folder(path: Path) -> Path:
    """Makes the folder. Call it before training, so that a mistake in the path costs no work."""
    with blaming(path):
        path.mkdir(parents=True, exist_ok=True)
    if not os.access(path, os.W_OK):
        raise InputError(path, "the folder cannot be written to")
    return path
