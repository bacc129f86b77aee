"""Threads that compile. They are away from the caller's dispatch modes and JAX traces, and let Ctrl-C reach it."""

import collections
import concurrent.futures
import contextlib
import ctypes
import os
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

from torch_tpu import _C
from torch_tpu.runtime import events
from torch_tpu.runtime.sites import current_site

Job = tuple[Future[Any], Callable[[], Any]]

_queues: dict[threading.Thread, collections.deque[Job]] = {}
_in_xla: set[threading.Thread] = set()
_claiming = threading.Lock()


class Abandoned(BaseException):
    """Stops a compile that is still running when the process exits."""


def _work(jobs: collections.deque[Job]) -> None:
    with contextlib.suppress(IndexError, Abandoned):
        while True:
            future, build = jobs.popleft()
            with _claiming:
                if future.running() or future.done():
                    continue
                future.set_running_or_notify_cancel()
            try:
                future.set_result(build())
            except BaseException as error:
                future.set_exception(error)
    _queues.pop(threading.current_thread(), None)


def start(jobs: Sequence[Job]) -> None:
    """Starts the jobs that are not under way. They get threads of their own, and queue behind no other compile."""
    queue = collections.deque(job for job in jobs if not job[0].running() and not job[0].done())
    for _ in range(min(len(queue), len(os.sched_getaffinity(0)))):
        thread = threading.Thread(target=_work, args=(queue,), name="torch_tpu compiler", daemon=True)
        try:
            _queues[thread] = queue
            thread.start()
        except RuntimeError:  # The interpreter is exiting, and starts no more threads.
            _work(_queues.pop(thread))


def wait_for(futures: Collection[Future[Any]]) -> None:
    site, start = current_site(), time.monotonic()
    try:
        with events.during(events.WaitingForCompiler()):
            # Ctrl-C may land on another thread, and would not end a wait with no time limit.
            while left := concurrent.futures.wait(futures, timeout=0.1).not_done:
                events.emit(events.CompileProgress(site, len(left), time.monotonic() - start))
    finally:
        events.emit(events.CompileProgress(site, 0, time.monotonic() - start))


@contextlib.contextmanager
def in_xla() -> Iterator[None]:
    """Marks a call that runs no Python, and so cannot be stopped."""
    _in_xla.add(thread := threading.current_thread())
    try:
        yield
    finally:
        _in_xla.discard(thread)


def abandon() -> None:
    """Lets the process exit without waiting for compiles that nothing waits for, as after Ctrl-C."""
    threads = dict(_queues)
    for thread, queue in threads.items():
        queue.clear()
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(Abandoned))
    deadline = time.monotonic() + 2
    while any(thread.is_alive() and thread not in _in_xla for thread in threads) and time.monotonic() < deadline:
        time.sleep(0.01)
    if any(thread.is_alive() for thread in threads):
        _C.abandon_threads_at_exit()
