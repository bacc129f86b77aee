"""Tells real checkpoints from other files, and from the files that a plan has made."""

import contextlib
import fnmatch
import os
import pickle
import zipfile
from pathlib import Path

from torch.serialization import MAGIC_NUMBER

_NAMES = ("*.pt", "*.pth", "*.ckpt", "*.safetensors", "*.distcp", ".metadata", "pytorch_model*.bin", "*.pth.tar")
# These describe the weights in their folder, so the weights are of no use once they change.
_COMPANIONS = ("*config.json", "*.index.json", "trainer_state.json", "tokenizer*")
_LEGACY_START = pickle.dumps(MAGIC_NUMBER, protocol=2)


def _is_named(path: Path, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatch(path.name, pattern) for pattern in patterns)


def _holds_tensors(path: Path) -> bool:
    """Whether the file is in one of the formats of torch.save or safetensors, whatever its name."""
    with contextlib.suppress(OSError, zipfile.BadZipFile), path.open("rb") as file:
        start = file.read(len(_LEGACY_START))
        if start.startswith(b"PK"):
            return any(name.endswith("/data.pkl") for name in zipfile.ZipFile(file).namelist())
        # A safetensors file starts with the length of its header, in eight bytes, and then that header, as JSON.
        return start == _LEGACY_START or start[4:10] == b'\0\0\0\0{"'
    return False


def _identity(path: Path) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        status = path.stat()
        return status.st_dev, status.st_ino
    return None


class CheckpointFiles:
    """Every path is absolute, with the links among its folders resolved."""

    def __init__(self) -> None:
        self._made: dict[Path, tuple[int, int] | None] = {}
        self._placeholders: set[Path] = set()
        self.buffer_sizes: set[int] = set()  # Of the checkpoints that the plan has saved to memory.

    def is_real(self, path: Path) -> bool:
        """Whether this is a checkpoint that the plan did not make, a part of one, or a folder that holds one."""
        if path.is_dir():
            return any(map(self._is_real_file, path.rglob("*")))
        if _is_named(path, _COMPANIONS) and not self.is_made(path):
            return any(map(self._is_real_file, path.parent.glob("*")))
        return self._is_real_file(path)

    def _is_real_file(self, path: Path) -> bool:
        return self.is_old(path) and (_is_named(path, _NAMES) or _holds_tensors(path))

    def is_old(self, path: Path) -> bool:
        """Whether this is a file with contents that the plan did not make."""
        return os.path.isfile(path) and not self.is_made(path) and path.stat().st_size > 0

    def is_made(self, path: Path) -> bool:
        return path in self._made and self._made[path] == _identity(path)

    def note_made(self, path: Path, is_placeholder: bool = False) -> None:
        self._made[path] = _identity(path)
        if is_placeholder:
            self._placeholders.add(path)

    def note_moved(self, source: Path, destination: Path) -> None:
        for path in [path for path in list(self._made) if path.is_relative_to(source)]:
            del self._made[path]
            self.note_made(destination / path.relative_to(source), path in self._placeholders)

    def is_worthless(self, path: Path) -> bool:
        """Whether the plan made this file in the place of a checkpoint, or wrote a checkpoint of zeros to it."""
        if not self.is_made(path):
            return False
        size = path.stat().st_size
        return (size == 0 and path in self._placeholders) or (size in self.buffer_sizes and _holds_tensors(path))

    def worthless(self) -> list[Path]:
        return list(filter(self.is_worthless, list(self._made)))
