"""Runs the user's script in this process, as `python` would."""

import dataclasses
import importlib.util
import multiprocessing.spawn
import os
import runpy
import sys
import traceback
import weakref
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any

from torch_tpu.migrate._report import Finding, Misuse


class Enough(BaseException):
    """Stops a script that has run enough steps. `except Exception` in the script does not catch it."""


class Steps:
    """Counts optimizer steps, and stops the script at `limit`. Where several optimizers take turns, a round is one."""

    def __init__(self, limit: int | None) -> None:
        self.count = 0
        self._limit = limit
        self._first: weakref.ref[Any] | None = None

    def hook(self, optimizer: Any, *_: Any) -> None:
        if self._first is None or self._first() is None:
            self._first = weakref.ref(optimizer)
        if self._first() is optimizer:
            self.count += 1
            if self._limit is not None and self.count >= self._limit:
                raise Enough


def _own_part(trace: TracebackType | None) -> TracebackType | None:
    while trace is not None and trace.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        trace = trace.tb_next
    return trace


def _print(error: BaseException) -> None:
    sys.excepthook(type(error), error.with_traceback(_own_part(error.__traceback__)), error.__traceback__)


@dataclasses.dataclass(frozen=True)
class Script:
    name: str
    arguments: Sequence[str]
    is_module: bool

    @classmethod
    def of(cls, words: Sequence[str], is_module: bool) -> "Script":
        words = words[1:] if words and words[0] == "--" else words
        if not words:
            raise Misuse("name a script, or a module after -m.")
        name, *arguments = words
        if is_module:
            sys.path.insert(0, os.getcwd())
            package = name.partition(".")[0]  # Looking further would import it.
            if not package or importlib.util.find_spec(package) is None:
                raise Misuse(f"there is no module named {name}.")
        elif not os.path.exists(name):
            raise Misuse(f"{name} does not exist.")
        elif name.endswith(".ipynb"):
            raise Misuse(f"{name} is a notebook. Make a script of it with `jupyter nbconvert --to script`.")
        else:
            sys.path.insert(0, os.path.dirname(os.path.realpath(name)))
        return cls(name, arguments, is_module)

    def _run(self) -> None:
        sys.argv = [self.name, *self.arguments]
        if self.is_module:
            runpy.run_module(self.name, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(os.path.abspath(self.name), run_name="__main__")

    def run_to_exit(self) -> int:
        try:
            self._run()
        except Exception as error:
            _print(error)
            return 1
        return 0

    def unused_device(self) -> Finding:
        fix = "Port it with `torch-tpu migrate --write`, or add --redirect; and have it read a result."
        return Finding("device-unused", "The script ran nothing on the tpu device.", fix, self.name)

    def run_for_findings(self, finish: Callable[[], None]) -> list[Finding]:
        """Runs it and then `finish`, which may raise the faults of work that was still pending."""
        from torch_tpu.runtime.sites import is_users

        try:
            try:
                self._run()
            except Enough:
                pass
            except SystemExit as stop:
                if stop.code:
                    raise
            finish()
        except (Exception, SystemExit) as error:
            _print(error)
            places = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
            if isinstance(error, SyntaxError) and error.filename and error.lineno:
                places.append((error.filename, error.lineno))
            own = (place for place in reversed(places) if is_users(place[0]))
            fix = "Mend what the traceback shows. Nothing after this line was checked."
            if "cuda" in str(error).lower():
                fix = "Port the script with `torch-tpu migrate --write`, or add --redirect."
            return [Finding("script-error", f"{type(error).__name__}: {error}", fix, *next(own, ()))]
        return []


class _Call:
    """Calls the function when it is unpickled."""

    def __init__(self, function: Callable[..., None], arguments: tuple[Any, ...]) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def repeat_in_spawned_processes(function: Callable[..., None], *arguments: Any) -> None:
    """A process that multiprocessing spawns will call `function` before it imports the script again."""
    prepare = multiprocessing.spawn.get_preparation_data

    def prepare_and_call(name: str) -> dict[str, Any]:
        return prepare(name) | {f"{function.__module__}.{function.__name__}": _Call(function, arguments)}

    multiprocessing.spawn.get_preparation_data = prepare_and_call
