"""How ops are launched, and how precise matrix products are. Both are process-wide, to reach autograd's threads."""

import contextlib
import enum
from collections.abc import Iterator

from torch_tpu import _C

EagerMode = _C.EagerMode
Precision = _C.Precision


def _require(value: object, kind: type[enum.Enum]) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"Expected one of {', '.join(f'torch.tpu.{member}' for member in kind)}, but got {value!r}.")


def get_eager_mode() -> EagerMode:
    """The current eager mode."""
    return _C.eager_mode()


def set_eager_mode(mode: EagerMode) -> None:
    """Sets the eager mode."""
    _require(mode, EagerMode)
    _C.set_eager_mode(mode)


@contextlib.contextmanager
def eager_mode(mode: EagerMode) -> Iterator[None]:
    """Sets the eager mode inside a block."""
    previous = get_eager_mode()
    set_eager_mode(mode)
    try:
        yield
    finally:
        set_eager_mode(previous)


@contextlib.contextmanager
def precision(passes: Precision) -> Iterator[None]:
    """Overrides `torch.set_float32_matmul_precision` for the ops that are called inside a block."""
    _require(passes, Precision)
    previous = _C.precision()
    _C.set_precision(passes)
    try:
        yield
    finally:
        _C.set_precision(previous)
