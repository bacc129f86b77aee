"""Qwen3, dense or as a mixture of experts: trains, and then continues a prompt.

With no --model, it trains a small configuration from scratch. With one, it trains only if given --text or --steps.
"""

from typing import Any

import torch
from absl import flags
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen2Tokenizer, Qwen3Config, Qwen3MoeConfig

from examples.shared import command, pretrained, training
from examples.shared.files import InputError, output_folder, user_path
from examples.shared.generation import Writer
from examples.shared.text import language_reference, read_text

SIZES = {"tiny": (32, 1), "small": (128, 2), "large": (512, 8)}  # The width, and the layers.
VOCABULARY_SIZE = 1024
BATCH_SIZE = 8
PASSAGE_LENGTH = 96
DEFAULT_STEPS = 800

flags.adopt_module_key_flags(command)
_MODEL = flags.DEFINE_string("model", None, "A name on the Hugging Face hub, such as Qwen/Qwen3-0.6B, or a folder.")
_SIZE = flags.DEFINE_enum("size", "small", SIZES, "The size of a new model.")
_EXPERTS = flags.DEFINE_integer("experts", None, "Makes a new model a mixture of this many experts.", lower_bound=2)
_TEXT = flags.DEFINE_string("text", None, "A text file to learn from. By default, Python's language reference.")
_STEPS = flags.DEFINE_integer(
    "steps", None, f"How many batches to train on; {DEFAULT_STEPS} by default.", lower_bound=1
)
_SAVE = flags.DEFINE_string("save", None, "A folder to save the model to, which --model can load.")
_PROMPT = flags.DEFINE_string("prompt", 'The "for" statement', "The text to continue.")
_TOKENS = flags.DEFINE_integer("tokens", 80, "The most tokens to write.", lower_bound=1)
_CONTEXT = flags.DEFINE_integer("context", 512, "The KV cache's length, in tokens.", lower_bound=1)
_TEMPERATURE = flags.DEFINE_float("temperature", 0.7, "0 takes the likeliest token.", lower_bound=0)
flags.mark_flags_as_mutual_exclusive(["model", "experts"])


def new_model(text: str) -> tuple[Any, Any]:
    tokenizer = Qwen2Tokenizer().train_new_from_iterator([text], VOCABULARY_SIZE, show_progress=False)
    width, layers = SIZES[_SIZE.value]
    sizes: dict[str, Any] = {"vocab_size": len(tokenizer), "hidden_size": width, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": width // 4}
    if _EXPERTS.value:
        config: Any = Qwen3MoeConfig(
            **sizes, num_experts=_EXPERTS.value, num_experts_per_tok=2, moe_intermediate_size=width, norm_topk_prob=True
        )
    else:
        config = Qwen3Config(**sizes, intermediate_size=3 * width)
    model = AutoModelForCausalLM.from_config(config)
    print(f"This is a new Qwen3 of {model.num_parameters():,} parameters, trained from scratch: not Qwen's weights.")
    return model, tokenizer


def loss_of(model: Any, passages: Tensor) -> Tensor:
    # With the routers' logits, the loss has a term that spreads the tokens over the experts.
    routing = {"output_router_logits": True} if hasattr(model.config, "num_experts") else {}
    return model(passages, labels=passages, use_cache=False, **routing).loss


def learn(model: Any, tokens: Tensor) -> training.History:
    if len(tokens) < PASSAGE_LENGTH:
        cause = f"too short: it has {len(tokens)} tokens, and training needs {PASSAGE_LENGTH}"
        raise InputError(user_path(_TEXT.value or ""), cause)
    batches = training.random_batches(tokens.unfold(0, PASSAGE_LENGTH, 1), size=BATCH_SIZE)
    rate = 2e-5 if _MODEL.value else 3e-3 * min(1, 128 / model.config.hidden_size)
    steps = _STEPS.value or DEFAULT_STEPS
    return training.train(model, loss_of, batches, steps=steps, learning_rate=rate, dtype=command.dtype())


def main() -> None:
    trains = not _MODEL.value or _TEXT.value is not None or _STEPS.value is not None
    text = language_reference() if _TEXT.value is None else read_text(user_path(_TEXT.value), PASSAGE_LENGTH)
    folder = output_folder(user_path(_SAVE.value)) if _SAVE.value else None
    if _MODEL.value:
        tokenizer = pretrained.load_tokenizer(AutoTokenizer.from_pretrained, _MODEL.value)
        dtype = torch.float32 if trains else command.dtype()
        model = pretrained.load(AutoModelForCausalLM.from_pretrained, _MODEL.value, dtype=dtype)
    else:
        model, tokenizer = new_model(text)
    command.place(model)
    writer = Writer(model, tokenizer, context=_CONTEXT.value, temperature=_TEMPERATURE.value)
    prompt = tokenizer.encode(_PROMPT.value)
    writer.check(prompt, _TOKENS.value)

    history = learn(model, torch.tensor(tokenizer.encode(text, verbose=False))) if trains else None
    if folder:
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)

    print("\n" + _PROMPT.value, end="", flush=True)
    written = writer.write(prompt, _TOKENS.value)
    print()
    if history:
        command.report(str(history), history.steps_a_second * BATCH_SIZE * PASSAGE_LENGTH, "tokens")
    else:
        command.report(f"wrote {len(written)} tokens", writer.tokens_a_second, "tokens")


if __name__ == "__main__":
    command.run(main)
