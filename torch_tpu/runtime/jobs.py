"""Work that runs once, on a daemon thread, and that any thread or signal handler can wait for."""

import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar, cast

T = TypeVar("T")


class Job(Generic[T]):
    """Not a `concurrent.futures.Future`: a signal handler could run while that holds its lock, and then wait for it."""

    def __init__(self, work: Callable[[], T]) -> None:
        self.is_done, self.ended_at = False, 0.0
        self.value: T | None = None
        self.error: BaseException | None = None
        self._work: Callable[[], T] | None = work
        self._claimed, self._unfinished = threading.Lock(), threading.Lock()
        self._unfinished.acquire()

    @property
    def has_begun(self) -> bool:
        return self._claimed.locked()

    def result(self) -> T:
        if self.error is not None:
            raise self.error
        return cast(T, self.value)

    def run(self) -> None:
        """Does nothing if another thread has begun it."""
        if self._claimed.acquire(blocking=False) and self._work:
            try:
                self.value = self._work()
            except BaseException as error:
                self.error = error
            self.ended_at, self._work, self.is_done = time.monotonic(), None, True
            self._unfinished.release()

    def wait_briefly(self) -> None:
        """Ctrl-C may land on another thread, and would not end a wait with no time limit."""
        if not self.is_done and self._unfinished.acquire(timeout=0.1):
            self._unfinished.release()


def start_thread(function: Callable[[], None], name: str) -> None:
    try:
        threading.Thread(target=function, name=f"torch_tpu {name}", daemon=True).start()
    except RuntimeError:  # The interpreter is exiting, and starts no more threads.
        function()
