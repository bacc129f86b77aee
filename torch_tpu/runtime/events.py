"""Which line of the user's code caused each compile, fallback and host read."""

import enum
import functools
import os
import sys
import sysconfig
import threading
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple

import torch

from torch_tpu._lru import Lru

_OURS = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(__file__)))
_LIBRARIES = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib"))


class _Owner(enum.Enum):
    FRAMEWORK = enum.auto()
    LIBRARY = enum.auto()
    USER = enum.auto()


class Site(NamedTuple):
    """A line of the user's code, and the line of a library that it led to, if any."""

    file: str
    line: int
    library_file: str = ""
    library_line: int = 0

    def __str__(self) -> str:
        inside = f" (in {self.library_file}:{self.library_line})" if self.library_file else ""
        return f"{self.file}:{self.line}{inside}"


class Event(NamedTuple):
    kind: str  # "compile", "recompile", "fallback" or "host read".
    site: Site
    detail: str


listeners: list[Callable[[Event], None]] = []  # Told of each event as it happens.
_counts: Lru[Event, int] = Lru(1000)
_lock = threading.Lock()


@functools.lru_cache(4096)
def _owner(file: str) -> _Owner:
    if file.startswith((*_OURS, "<eval_with_key>", "<frozen")) or file.endswith("contextlib.py"):
        return _Owner.FRAMEWORK
    return _Owner.LIBRARY if file.startswith(_LIBRARIES) else _Owner.USER


def _site_from(frame: FrameType | None) -> Site | None:
    library: tuple[str, int] | tuple[()] = ()
    while frame is not None:
        file = frame.f_code.co_filename
        owner = _owner(file)
        if owner is _Owner.USER:
            return Site(file, frame.f_lineno, *library)
        if owner is _Owner.LIBRARY and not library:
            library = file, frame.f_lineno
        frame = frame.f_back
    return Site(*library) if library else None


def current_site() -> Site:
    """Autograd's threads have no frames of the user's: theirs is the line where the main thread waits for them."""
    site = _site_from(sys._getframe()) or _site_from(sys._current_frames().get(threading.main_thread().ident or 0))
    return site or Site("<unknown>", 0)


def record(kind: str, site: Site, detail: str = "") -> None:
    event = Event(kind, site, detail)
    with _lock:
        _counts.put(event, (_counts.get(event) or 0) + 1)
    for listener in listeners:
        listener(event)


def report() -> str:
    with _lock:
        counts = _counts.items()
    lines = []
    for (kind, site, detail), count in counts:
        lines.append(f"{site}: {kind}{f' ({count} times)' if count > 1 else ''}{f': {detail}' if detail else ''}")
    return "\n".join(lines) or "Nothing has been compiled, run on the CPU or read back."
