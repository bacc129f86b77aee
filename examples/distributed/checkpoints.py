"""Checkpoints that are written while training goes on, and can be read by any number of ranks."""

from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim import Optimizer


class Checkpoints:
    """Each has a folder of its own, so a save that is cut short cannot harm the one before."""

    def __init__(self, folder: Path, model: nn.Module, optimizer: Optimizer) -> None:
        self._folder = folder
        self._model = model
        self._optimizer = optimizer
        self._group = dist.new_group(backend="gloo")  # The saving thread's messages must not mix with training's.
        self._saving: Any = None

    def _state(self) -> dict[str, Any]:
        model, optimizer = get_state_dict(self._model, self._optimizer)
        return {"model": model, "optimizer": optimizer}

    def save(self, steps: int) -> None:
        self.wait()
        path = self._folder / f"step_{steps}"
        self._saving = dcp.async_save(self._state(), checkpoint_id=path, process_group=self._group)

    def wait(self) -> None:
        if self._saving is not None:
            self._saving.result()

    def resume(self) -> int:
        """Loads the latest that is whole, if there is one, and returns how many steps it had taken."""
        # PyTorch writes this file last, once every rank has written its part.
        whole = [int(path.parent.name.removeprefix("step_")) for path in self._folder.glob("step_*/.metadata")]
        if not whole:
            return 0
        state = self._state()
        dcp.load(state, checkpoint_id=self._folder / f"step_{max(whole)}", process_group=self._group)
        set_state_dict(
            self._model, self._optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        return max(whole)
