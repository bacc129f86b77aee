"""What can happen to a program at any moment: a signal whose handler reads a tensor, and another thread."""

import signal
from concurrent.futures import ThreadPoolExecutor

import torch

from tests.support.parity import assert_close

_other_thread = ThreadPoolExecutor(1)


class Disturbances:
    def __init__(self):
        self._unread, self._read, self._running = [], [], []

    def signal(self, expected, actual, microseconds):
        """After that long, wherever this thread then is, a handler reads what `actual` holds now."""
        self._unread.append((actual.clone(), expected.clone()))
        signal.setitimer(signal.ITIMER_REAL, (1 + microseconds) / 1e6)

    def read_meanwhile(self, expected, actual):
        """Another thread computes on what `actual` holds now, and reads that, while this one goes on."""
        actual, expected = actual.clone(), expected.clone()
        self._running.append(_other_thread.submit(lambda: assert_close(actual.neg(), expected.neg())))

    @staticmethod
    def on_other_thread(function, *arguments):
        """What it records stays pending on that thread."""
        return _other_thread.submit(function, *arguments).result()

    def _handle(self, *_):
        if self._unread:
            actual, expected = self._unread.pop()
            self._read.append((actual.cpu(), expected))

    def __enter__(self):
        self._previous = signal.signal(signal.SIGALRM, self._handle)
        return self

    def __exit__(self, error, *_):
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, self._previous or signal.SIG_IGN)  # The default would end the process.
        for running in self._running:
            running.result()
        self.on_other_thread(torch.tpu.synchronize)
        for actual, expected in self._read + self._unread if error is None else ():
            assert_close(actual, expected)
