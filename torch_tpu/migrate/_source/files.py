"""Finds the files of a tree, and replaces one."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

KERNEL_SUFFIXES = (".cu", ".cuh")

_SUFFIXES = (".py", ".ipynb", *KERNEL_SUFFIXES)
_SKIPPED = {".git", ".hg", ".ipynb_checkpoints", "__pycache__", "dist-packages", "node_modules", "site-packages"}


def _ignored_by_git(folder: Path) -> set[Path]:
    # A repository's configuration may name a monitor, which git would run.
    listing = "-c core.fsmonitor=false ls-files -z --others --ignored --exclude-standard --directory".split()  # noqa: SIM905

    def git(*arguments: str) -> subprocess.CompletedProcess[bytes]:
        return subprocess.run(["git", *arguments], cwd=folder, capture_output=True, stdin=subprocess.DEVNULL)

    if shutil.which("git") is None:
        return set()
    result = git(*listing)
    if result.returncode:  # Outside a repository, as in an unpacked archive, its .gitignore files still count.
        with tempfile.TemporaryDirectory() as empty:
            git("init", "--bare", "--template=", empty)
            result = git(f"--git-dir={empty}", "--work-tree=.", *listing)
    return {folder / os.fsdecode(name) for name in result.stdout.split(b"\0") if name}


def _is_environment(folder: Path) -> bool:
    return any(os.path.exists(folder / name) for name in ("pyvenv.cfg", "conda-meta"))


def walk(root: Path, on_error: Callable[[OSError], None]) -> Iterator[Path]:
    """No link is followed: one that stays in the tree leads to a file that is found anyway."""
    if not root.is_dir():
        yield root
        return
    ignored: set[Path] = set()
    for name, folders, files in os.walk(root, onerror=on_error):
        folder = Path(name)
        if folder == root or ".git" in folders + files:
            ignored |= _ignored_by_git(folder)
        folders[:] = sorted(
            each
            for each in folders
            if not (each in _SKIPPED or folder / each in ignored or _is_environment(folder / each))
        )
        for path in (folder / each for each in sorted(files)):
            if path.suffix in _SUFFIXES and path not in ignored and not os.path.islink(path) and os.path.isfile(path):
                yield path


def replace(path: Path, data: bytes) -> None:
    """Whatever happens, the file has either all its old bytes or all the new."""
    path = path.resolve()
    status = path.stat()
    if not os.access(path, os.W_OK) or not status.st_mode & 0o222:
        raise PermissionError("it is read-only")
    descriptor, temporary = tempfile.mkstemp(".tmp", ".torch-tpu-", path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        with contextlib.suppress(PermissionError):
            os.chown(temporary, status.st_uid, status.st_gid)
        shutil.copymode(path, temporary)
        os.replace(temporary, path)
    except BaseException:
        os.unlink(temporary)
        raise
