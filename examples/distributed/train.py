"""Trains a small transformer on Python's language reference, with a rank for each chip.

torchrun --nproc-per-node 4 -m examples.distributed.train --parallelism ddp     # or fsdp: data parallel
torchrun --nproc-per-node 4 -m examples.distributed.train --parallelism tensor  # tensor parallel
torchrun --nproc-per-node 4 -m examples.distributed.train --parallelism 2d      # fsdp over pairs that split layers
"""

import contextlib
import os
from pathlib import Path

import torch
import torch.distributed as dist
from absl import app, flags
from torch import Tensor

import torch_tpu  # noqa: F401
from examples.distributed.checkpoints import Checkpoints
from examples.distributed.model import Config, Transformer
from examples.distributed.parallel import PARALLELISMS, make_mesh, parallelize, step
from examples.shared.text import language_reference
from torch_tpu.distributed import spmd_safe

_PARALLELISM = flags.DEFINE_enum("parallelism", "ddp", PARALLELISMS, "How to spread the model over the ranks.")
_STEPS = flags.DEFINE_integer("steps", 100, "How many batches to train on.", lower_bound=1)
_LAYERS = flags.DEFINE_integer("layers", Config.layers, "How many blocks the model has.", lower_bound=1)
_COMPILE = flags.DEFINE_bool("compile", False, "Whether to pass each block through torch.compile.")
_FUSE = flags.DEFINE_bool("fuse", True, "Whether a step, with its collectives, is one program.")
_CHECKPOINTS = flags.DEFINE_string("checkpoints", None, "A folder to save to, and to resume from.")
_SAVE_EVERY = flags.DEFINE_integer("save_every", 50, "The steps between checkpoints.", lower_bound=1)

BATCH_SIZE = 16  # Of all the ranks together.
LEARNING_RATE = 3e-3


def batch_of(text: Tensor, index: int) -> Tensor:
    """The same on every rank, and after a restart."""
    passages = text.unfold(0, Config.context + 1, 1)
    return passages[torch.randint(len(passages), (BATCH_SIZE,), generator=torch.Generator().manual_seed(index))]


def main(argv: list[str]) -> None:
    if len(argv) > 1 or "RANK" not in os.environ:
        raise app.UsageError("Start this with torchrun, and give it only flags.")
    dist.init_process_group("tpu_dist")
    mesh = make_mesh(_PARALLELISM.value)
    if BATCH_SIZE % mesh["data"].size() or Config.heads % mesh["tensor"].size():
        raise app.UsageError(f"{BATCH_SIZE} passages and {Config.heads} heads cannot be split evenly over {mesh}.")
    text = torch.tensor(list(language_reference().encode()))

    torch.manual_seed(0)
    model = parallelize(Transformer(Config(layers=_LAYERS.value)).to("tpu"), _PARALLELISM.value, mesh, _COMPILE.value)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)
    checkpoints = Checkpoints(Path(_CHECKPOINTS.value), model, optimizer) if _CHECKPOINTS.value else None

    for index in range(checkpoints.resume() if checkpoints else 0, _STEPS.value):
        with spmd_safe() if _FUSE.value else contextlib.nullcontext():
            loss = step(model, optimizer, batch_of(text, index), mesh)
        if dist.get_rank() == 0:
            print(f"step {index + 1}: loss {loss.item():.4f}", flush=True)
        if checkpoints and (index + 1) % _SAVE_EVERY.value == 0:
            checkpoints.save(index + 1)
    if checkpoints:
        checkpoints.wait()
    dist.destroy_process_group()


if __name__ == "__main__":
    app.run(main)
