"""What turns cut graphs into programs and runs them. Importing this package loads no JAX."""

import contextlib
from collections.abc import Iterator

from torch_tpu import _C
from torch_tpu.runtime.protocol import Runtime


def current() -> Runtime:
    """The runtime that serves the device now. The first call starts it."""
    return _C.runtime()


@contextlib.contextmanager
def replaced_by(runtime: Runtime) -> Iterator[None]:
    """Has another runtime serve the device inside a block. Nothing may be pending or running at either end."""
    previous = current()
    _C.replace_runtime(runtime)
    try:
        yield
    finally:
        _C.replace_runtime(previous)
