"""One updating line, in a terminal or a notebook, while the user waits for the compiler."""

import os
import sys
import threading
import warnings
from typing import Any

import torch.distributed as dist

from torch_tpu import _settings
from torch_tpu.runtime import events

_QUIET_SECONDS = 2

_lines: dict[int, Any] = {}  # A tqdm bar for each thread that is waiting.


def _is_watched() -> bool:
    rank = dist.get_rank() if dist.is_initialized() else os.environ.get("RANK") or os.environ.get("LOCAL_RANK")
    in_notebook = type(sys.stderr).__module__.startswith(("ipykernel", "google.colab"))
    on_screen = in_notebook or (hasattr(sys.stderr, "isatty") and sys.stderr.isatty())
    return on_screen and rank in (None, 0, "0", "-1") and _settings.PROGRESS.get()


def _new_line(text: str) -> Any:
    """As a tqdm bar, it takes a row below the user's own bars, and gives it back."""
    with warnings.catch_warnings(action="ignore"):  # tqdm warns in a notebook that has no widgets.
        from tqdm.auto import tqdm

    return tqdm(desc=text, bar_format="{desc}", leave=False, dynamic_ncols=True)


def show(event: events.CompileProgress) -> None:
    thread, left = threading.get_ident(), event.programs_left
    if not left:
        if (line := _lines.pop(thread, None)) is not None:
            line.close()
    elif event.seconds >= _QUIET_SECONDS and _is_watched():
        place = f"{os.path.basename(event.site.file)}:{event.site.line}"
        text = f"tpu: compiling for {place}, {left} program{'s' * (left > 1)} left, {event.seconds:.0f} s"
        if thread not in _lines:
            _lines[thread] = _new_line(text)
        elif _lines[thread].desc != text:
            _lines[thread].set_description_str(text)
