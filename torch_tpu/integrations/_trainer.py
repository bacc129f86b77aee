"""Puts the device's random state in the checkpoints of Transformers' Trainer, so that dropout resumes as it was.

Trainer names each device whose state it keeps. A callback cannot stand in: it is not told which checkpoint is resumed.
"""

from pathlib import Path
from typing import Any

import torch
import wrapt
from transformers.trainer import Trainer

from torch_tpu import device


def _file(trainer: Trainer, checkpoint: str) -> Path:
    return Path(checkpoint, f"rng_state_tpu_{trainer.args.process_index}.pth")


@wrapt.patch_function_wrapper(Trainer, "_save_rng_state")
def _save(original: Any, trainer: Any, args: Any, kwargs: Any) -> None:
    original(*args, **kwargs)
    (folder,) = args or kwargs.values()
    if trainer.args.device.type == "tpu":
        torch.save(device.get_rng_state(trainer.args.device), _file(trainer, folder))


@wrapt.patch_function_wrapper(Trainer, "_load_rng_state")
def _load(original: Any, trainer: Any, args: Any, kwargs: Any) -> None:
    original(*args, **kwargs)
    (folder,) = args or kwargs.values()
    # A checkpoint from another device, or from fewer ranks, has no such file.
    if folder is not None and trainer.args.device.type == "tpu" and _file(trainer, folder).is_file():
        device.set_rng_state(torch.load(_file(trainer, folder), weights_only=True), trainer.args.device)
