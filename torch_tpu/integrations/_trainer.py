"""Puts the device's random state in the checkpoints of Transformers' Trainer, so that dropout resumes as it was.

Trainer names each device whose state it keeps. A callback cannot stand in: it is not told which checkpoint is resumed.
"""

import functools
from pathlib import Path

import torch
from transformers.trainer import Trainer

from torch_tpu import device

_save_others, _load_others = Trainer._save_rng_state, Trainer._load_rng_state


def _file(trainer: Trainer, checkpoint: str) -> Path:
    return Path(checkpoint, f"rng_state_tpu_{trainer.args.process_index}.pth")


@functools.wraps(_save_others)
def _save(self: Trainer, output_dir: str) -> None:
    _save_others(self, output_dir)
    if self.args.device.type == "tpu":
        torch.save(device.get_rng_state(self.args.device), _file(self, output_dir))


@functools.wraps(_load_others)
def _load(self: Trainer, checkpoint: str | None) -> None:
    _load_others(self, checkpoint)
    # A checkpoint from another device, or from fewer ranks, has no such file.
    if checkpoint is not None and self.args.device.type == "tpu" and _file(self, checkpoint).is_file():
        device.set_rng_state(torch.load(_file(self, checkpoint), weights_only=True), self.args.device)


Trainer._save_rng_state = _save  # type: ignore[method-assign]
Trainer._load_rng_state = _load  # type: ignore[method-assign]
