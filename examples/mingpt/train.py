"""Trains a character-level GPT, then prints a sample of its writing.

This is ordinary PyTorch: `import torch_tpu` provides the device, and --device cpu runs the same code.
"""

import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from absl import app, flags
from torch import Tensor, nn
from tqdm import tqdm

import torch_tpu  # noqa: F401
from examples.mingpt.model import GPT, Config
from examples.mingpt.text import TextError, language_reference, read_text

_DEVICE = flags.DEFINE_enum("device", "tpu", ["tpu", "cpu"], "Where to train.")
_TEXT = flags.DEFINE_string("text", None, "A text file to learn from. By default, Python's language reference.")
_STEPS = flags.DEFINE_integer("steps", 500, "How many batches to train on.", lower_bound=1)
_DROPOUT = flags.DEFINE_float("dropout", 0.1, "The probability of dropout.", lower_bound=0, upper_bound=1)
_COMPILE = flags.DEFINE_bool("compile", False, "Whether to pass the model through torch.compile.")

BATCH_SIZE = 16
LEARNING_RATE = 3e-3
SAMPLE_LENGTH = 300
TEMPERATURE = 0.7


def tokenize(text: str) -> tuple[Tensor, list[str]]:
    """Returns a token for each character, and the character for each token."""
    vocabulary = sorted(set(text))
    token_of = {character: token for token, character in enumerate(vocabulary)}
    return torch.tensor([token_of[character] for character in text]), vocabulary


def train(model: nn.Module, tokens: Tensor, steps: int, device: str) -> Iterator[float]:
    """Trains on random passages, and yields the loss of each step."""
    passages = tokens.unfold(0, Config.context + 1, 1)
    # A generator of its own gives the same batches on every device, whatever dropout draws.
    generator = torch.Generator().manual_seed(0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps, eta_min=LEARNING_RATE / 10)
    model.train()
    for _ in range(steps):
        batch = passages[torch.randint(len(passages), (BATCH_SIZE,), generator=generator)].to(device)
        loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        yield loss.item()


@torch.no_grad()
def sample(model: nn.Module, window: Tensor, length: int) -> Iterator[int]:
    """Continues a (1, context) window of tokens. It slides instead of growing, so every step has the same shapes."""
    model.eval()
    for _ in range(length):
        token = torch.multinomial((model(window)[:, -1] / TEMPERATURE).softmax(-1), 1)
        window = torch.cat([window[:, 1:], token], dim=1)
        yield int(token.item())


def load_text(file: str | None) -> str:
    if file is None:
        return language_reference()
    # `bazel run` starts the program in another directory than the one where the path was typed.
    path = Path(os.environ.get("BUILD_WORKING_DIRECTORY", ""), os.path.expanduser(file))
    try:
        return read_text(path, min_length=Config.context + 1)
    except TextError as error:
        sys.exit(str(error))


def main(argv: list[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected argument {argv[1]!r}. Give a text file with --text.")
    device, steps = _DEVICE.value, _STEPS.value
    tokens, vocabulary = tokenize(load_text(_TEXT.value))

    torch.manual_seed(0)
    model = GPT(Config(len(vocabulary), dropout=_DROPOUT.value)).to(device)
    if _COMPILE.value:
        model.compile()
    parameters = sum(parameter.numel() for parameter in model.parameters())
    print(f"Training {parameters:,} parameters on {len(tokens):,} characters ({len(vocabulary)} distinct) on {device}.")

    start = time.perf_counter()
    progress = tqdm(train(model, tokens, steps, device), total=steps, unit="step", mininterval=1)
    for loss in progress:
        progress.set_postfix(loss=f"{loss:.3f}", refresh=False)
    seconds = time.perf_counter() - start

    prompt = tokens[None, : Config.context].to(device)
    print("\n" + "".join(vocabulary[token] for token in sample(model, prompt, SAMPLE_LENGTH)) + "\n")
    print(f"final loss: {loss:.3f}")
    print(f"tokens a second: {steps * BATCH_SIZE * Config.context / seconds:,.0f} (compiling included)")
    print(f"compiles: {torch.tpu.metrics()['compiles']}")  # type: ignore[attr-defined]


if __name__ == "__main__":
    app.run(main)
