"""Trains a character-level GPT, then prints a sample of its writing."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from absl import flags
from torch import Tensor, nn

from examples.mingpt.model import GPT, Config
from examples.shared import command, training
from examples.shared.files import user_path
from examples.shared.text import language_reference, read_text

SIZES = {
    "tiny": {"width": 32, "layers": 1, "heads": 2},
    "small": {"width": 128, "layers": 3, "heads": 4},
    "large": {"width": 512, "layers": 8, "heads": 8},
}
BATCH_SIZE = 16
TEMPERATURE = 0.7

flags.adopt_module_key_flags(command)
_SIZE = flags.DEFINE_enum("size", "small", SIZES, "The model's size.")
_TEXT = flags.DEFINE_string("text", None, "A text file to learn from. By default, Python's language reference.")
_STEPS = flags.DEFINE_integer("steps", 500, "How many batches to train on.", lower_bound=1)
_DROPOUT = flags.DEFINE_float("dropout", 0.1, "The probability of dropout.", lower_bound=0, upper_bound=1)
_TOKENS = flags.DEFINE_integer("tokens", 300, "How many characters to write.", lower_bound=0)


def tokenize(text: str) -> tuple[Tensor, list[str]]:
    """Returns a token for each character, and the character for each token."""
    vocabulary = sorted(set(text))
    token_of = {character: token for token, character in enumerate(vocabulary)}
    return torch.tensor([token_of[character] for character in text]), vocabulary


def loss_of(model: nn.Module, passages: Tensor) -> Tensor:
    return F.cross_entropy(model(passages[:, :-1]).flatten(0, 1), passages[:, 1:].flatten())


@torch.no_grad()
def sample(model: nn.Module, window: Tensor, length: int) -> Iterator[int]:
    """Continues a (1, context) window of tokens. It slides instead of growing, so every step has the same shapes."""
    model.eval()
    for _ in range(length):
        token = torch.multinomial((model(window)[:, -1] / TEMPERATURE).softmax(-1), 1)
        window = torch.cat([window[:, 1:], token], dim=1)
        yield int(token.item())


def main() -> None:
    text = language_reference() if _TEXT.value is None else read_text(user_path(_TEXT.value), Config.context + 1)
    tokens, vocabulary = tokenize(text)
    config = Config(len(vocabulary), dropout=_DROPOUT.value, **SIZES[_SIZE.value])
    model = GPT(config)
    command.place(model)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    print(f"Training {parameters:,} parameters on {len(tokens):,} characters ({len(vocabulary)} distinct).")

    batches = training.random_batches(tokens.unfold(0, config.context + 1, 1), size=BATCH_SIZE)
    rate = 3e-3 * min(1, 128 / config.width)
    history = training.train(model, loss_of, batches, steps=_STEPS.value, learning_rate=rate, dtype=command.dtype())

    prompt = tokens[None, : config.context].to(command.DEVICE.value)
    print("\n" + "".join(vocabulary[token] for token in sample(model, prompt, _TOKENS.value)) + "\n")
    command.report(str(history), history.steps_a_second * BATCH_SIZE * config.context, "tokens")


if __name__ == "__main__":
    command.run(main)
