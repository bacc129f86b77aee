"""Which line of the user's code is running."""

import functools
import os
import sys
import sysconfig
import threading
from pathlib import PurePath
from types import FrameType
from typing import NamedTuple

import torch

_FRAMEWORK = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(__file__)))
_LIBRARIES = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib"))


class Site(NamedTuple):
    """A line of the user's code, and the line of a library that it led to, if any."""

    file: str
    line: int
    library_file: str = ""
    library_line: int = 0

    def __str__(self) -> str:
        inside = f" (in {self.library_file}:{self.library_line})" if self.library_file else ""
        return f"{self.file}:{self.line}{inside}"


@functools.lru_cache(4096)
def _is_framework(file: str) -> bool:
    return file.startswith((*_FRAMEWORK, "<eval_with_key>", "<frozen")) or file.endswith("contextlib.py")


@functools.lru_cache(4096)
def is_users(file: str) -> bool:
    installed = file.startswith(_LIBRARIES) or not {"site-packages", "dist-packages"}.isdisjoint(PurePath(file).parts)
    return not installed and not _is_framework(file)


def current_site() -> Site:
    """Autograd's threads have no frames of the user's: theirs is the line where the main thread waits for them."""
    library: tuple[str, int] | tuple[()] = ()
    frame: FrameType | None = sys._getframe()
    may_switch = True
    while frame is not None:
        if not _is_framework(file := frame.f_code.co_filename):
            if is_users(file):
                return Site(file, frame.f_lineno, *library)
            library = library or (file, frame.f_lineno)
        if (frame := frame.f_back) is None and may_switch:
            frame, may_switch = sys._current_frames().get(threading.main_thread().ident or 0), False
    return Site(*library or ("<unknown>", 0))
