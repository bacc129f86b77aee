"""Keeps a plan, whose tensors read as zeros, from saving over a real checkpoint. docs/planning.md lists the patches.

Each saver is patched at a name that it looks up at every call, so it does not matter how the caller imported it. That
alone is too late for `open(path, "wb")`, which empties the file first, and for wrappers that delete or rename files
around a save. So Python's file functions are patched too, to leave real checkpoints alone.
"""

import contextlib
import functools
import inspect
import io
import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from torch_tpu._compat import savers
from torch_tpu._import_hook import after_import
from torch_tpu.runtime.planning.checkpoint_files import CheckpointFiles

Function = Callable[..., Any]
Name = tuple[str, str]  # A module, and a function's dotted name in it.

_SKIPPED = object()  # What torch.save gets in place of an open file.


class _Thread(threading.local):
    guard: "_Guard | None" = None  # Of the plan that started this thread's work. It holds even after that plan's end.
    is_submitting = False


_thread = _Thread()
_open_guard: "_Guard | None" = None
_lock = threading.RLock()
_holders = 0  # The patches stay while a plan is open, or work that one started is running.
_undo = contextlib.ExitStack()
_awaited: set[Name] = set()  # Functions whose modules have not been imported yet.


def _locate(name: Any, folder: int | None = None) -> Path | None:
    """The path that a name or a descriptor stands for. A name may be relative to the descriptor of a folder."""
    if isinstance(name, int):
        return Path(os.path.realpath(f"/proc/self/fd/{name}"))
    if not isinstance(name, str | bytes | os.PathLike):
        return None
    path = Path(_locate(folder) or "", os.fsdecode(name))
    return Path(os.path.realpath(path.parent), path.name)


def _say_skipped(what: str) -> None:
    print(f"torch.tpu.plan: {what} was skipped, as a plan has no values.", file=sys.stderr)


class _Guard:
    """Each public method stands in for a patched function, which it gets as its first argument."""

    def __init__(self) -> None:
        self.files = CheckpointFiles()
        self.holders = 0

    def _protects(self, path: Path | None, action: str, is_save: bool = False) -> bool:
        """If the action `is_save`, any file from before the plan counts as a checkpoint, whatever its format."""
        if path is None or not (self.files.is_real(path) or (is_save and self.files.is_old(path))):
            return False
        _say_skipped(f"{action} {path}")
        return True

    def _skip_save(self, target: Any) -> None:
        """An empty file stands in for a new checkpoint until the plan ends, since the caller may go on to rename it."""
        path = _locate(target) or _locate(getattr(target, "name", None))
        _say_skipped(f"saving to {path or 'a file'}")
        if isinstance(target, str | os.PathLike) and not os.path.lexists(target):
            Path(target).touch()
        if path is not None and self.files.is_made(path):
            self.files.note_made(path, is_placeholder=True)

    def _open(self, opener: Function, name: Any, path: Path | None, is_save: bool = False) -> Any:
        if path is None or isinstance(name, int) or os.path.isdir(path):  # tempfile opens a folder to write in it.
            return opener(name)
        if self._protects(path, "writing to", is_save):
            return opener(os.devnull)
        is_new = not os.path.lexists(path)
        opened = opener(name)
        if is_new:
            self.files.note_made(path)
        return opened

    def open(self, original: Function, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        path = None if set(mode).isdisjoint("wxa+") else _locate(file)
        return self._open(lambda name: original(name, mode, *args, **kwargs), file, path, {"w", "b"} <= set(mode))

    def os_open(self, original: Function, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        found = _locate(path, kwargs.get("dir_fd")) if flags & (os.O_WRONLY | os.O_RDWR) else None
        return self._open(lambda name: original(name, flags, *args, **kwargs), path, found)

    def fsync(self, original: Function, fd: Any) -> None:
        """The null device, which stands in for a checkpoint that was opened to write, refuses to be synced."""
        if not os.path.samestat(os.fstat(fd if isinstance(fd, int) else fd.fileno()), os.stat(os.devnull)):
            original(fd)

    def remove(self, original: Function, path: Any, *args: Any, **kwargs: Any) -> None:
        if not self._protects(_locate(path, kwargs.get("dir_fd")), "deleting"):
            original(path, *args, **kwargs)

    def rename(self, original: Function, src: Any, dst: Any, **kwargs: Any) -> None:
        source, destination = _locate(src, kwargs.get("src_dir_fd")), _locate(dst, kwargs.get("dst_dir_fd"))
        is_save = source is not None and self.files.is_worthless(source)
        if self._protects(source, "renaming") or self._protects(destination, "replacing", is_save):
            return
        original(src, dst, **kwargs)
        if source is not None and destination is not None:
            self.files.note_moved(source, destination)

    @contextlib.contextmanager
    def open_archive(self, original: Function, target: Any, *args: Any) -> Iterator[Any]:
        """torch.save writes to what this yields. Saving to memory goes ahead, since pickling a tensor does that."""
        if isinstance(target, io.BytesIO):
            with original(target, *args) as archive:
                yield archive
            self.files.buffer_sizes.add(target.tell())
        else:
            self._skip_save(target)
            yield _SKIPPED

    def open_file(self, original: Function, target: Any, mode: str) -> Any:
        return self.open_archive(original, target, mode) if "w" in mode else original(target, mode)

    def write_archive(self, original: Function, saved: object, archive: object, *args: Any, **kwargs: Any) -> None:
        if archive is not _SKIPPED:
            original(saved, archive, *args, **kwargs)

    def serialize_file(self, original: Function, tensors: object, filename: Any, *args: Any, **kwargs: Any) -> None:
        self._skip_save(filename)

    def save_distributed(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        from torch.distributed.checkpoint import Metadata

        _say_skipped("saving a distributed checkpoint")
        return Metadata({})

    def save_distributed_later(self, original: Function, *args: Any, **kwargs: Any) -> Future[Any]:
        """No thread or process is started, so none outlives the plan."""
        saved: Future[Any] = Future()
        saved.set_result(self.save_distributed(original))
        return saved

    def start_thread(self, original: Function, thread: threading.Thread) -> None:
        """A pool's workers and daemons may serve real saves after the plan, and need never end."""
        if thread.daemon or _thread.is_submitting:
            return original(thread)
        run = thread.run

        def run_then_release() -> None:
            try:
                self._run(run)
            finally:
                _release(self)

        thread.run = run_then_release  # type: ignore[method-assign]
        _hold(self)
        try:
            original(thread)
        except RuntimeError:
            _release(self)
            raise

    def submit(self, original: Function, pool: ThreadPoolExecutor, work: Function, /, *args: Any, **kwargs: Any) -> Any:
        _thread.is_submitting = True
        try:
            future = original(pool, self._run, functools.partial(work, *args, **kwargs))
        finally:
            _thread.is_submitting = False
        _hold(self)
        future.add_done_callback(lambda _: _release(self))
        return future

    def _run(self, work: Function) -> Any:
        _thread.guard = self
        try:
            return work()
        finally:
            _thread.guard = None


_PATCHES: dict[Name, Function] = {
    savers.OPEN_ARCHIVE: _Guard.open_archive,
    savers.WRITE_ARCHIVE: _Guard.write_archive,
    savers.OPEN_LEGACY_FILE: _Guard.open_file,
    savers.WRITE_LEGACY_FILE: _Guard.write_archive,
    savers.SAVE_DISTRIBUTED: _Guard.save_distributed,
    savers.SAVE_ON_THREAD: _Guard.save_distributed_later,
    savers.SAVE_IN_PROCESS: _Guard.save_distributed_later,
    **{(f"safetensors{part}", "serialize_file"): _Guard.serialize_file for part in ("", ".torch", ".numpy")},
    ("builtins", "open"): _Guard.open,
    ("io", "open"): _Guard.open,
    ("os", "open"): _Guard.os_open,
    ("os", "fsync"): _Guard.fsync,
    **{("os", name): _Guard.remove for name in ("remove", "unlink", "rmdir")},
    **{("os", name): _Guard.rename for name in ("rename", "replace")},
    ("shutil", "rmtree"): _Guard.remove,
    ("threading", "Thread.start"): _Guard.start_thread,
    ("concurrent.futures.thread", "ThreadPoolExecutor.submit"): _Guard.submit,
}


def _guarded(original: Function, stand_in: Function) -> Function:
    """A module that is imported during a plan may keep this function, so outside a plan it acts as the original."""

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        guard = _thread.guard or _open_guard
        return original(*args, **kwargs) if guard is None else stand_in(guard, original, *args, **kwargs)

    # A class that keeps a built-in function does not make a method of it. The same holds for a partial.
    return call if inspect.isfunction(original) else functools.wraps(original)(functools.partial(call))


def _patch(name: Name) -> None:
    with _lock:
        _awaited.discard(name)
        if _holders:
            *holders, attribute = name[1].split(".")
            owner = functools.reduce(getattr, holders, sys.modules[name[0]])
            original = getattr(owner, attribute)
            _undo.callback(setattr, owner, attribute, original)
            setattr(owner, attribute, _guarded(original, _PATCHES[name]))


def _hold(guard: _Guard) -> None:
    global _holders
    with _lock:
        guard.holders += 1
        _holders += 1
        if _holders == 1:
            for name in _PATCHES.keys() - _awaited:
                _awaited.add(name)
                after_import(name[0], functools.partial(_patch, name))


def _release(guard: _Guard) -> None:
    global _holders
    with _lock:
        guard.holders -= 1
        _holders -= 1
        if not _holders:
            _undo.close()
        if not guard.holders:
            for file in guard.files.worthless():
                file.unlink()


@contextlib.contextmanager
def guarding_checkpoints() -> Iterator[None]:
    global _open_guard
    # A real save that is under way must finish first, or the guard would stop it halfway.
    for thread in threading.enumerate():
        if thread.name.startswith(savers.THREAD_PREFIX):
            thread.join()
    guard = _Guard()
    _hold(guard)
    try:
        _open_guard = guard
        yield
    finally:
        _open_guard = None
        _release(guard)
