"""Chats with a pretrained Llama, after fine-tuning it with LoRA if asked.

Under torchrun, each rank holds a share of every layer:
  torchrun --nproc-per-node 3 -m examples.llama.main
"""

import contextlib
import functools
import io
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from absl import flags
from peft import LoraConfig, PeftModel, get_peft_model
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_module
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.distributed import DistributedConfig

from examples.llama.chats import Chat, default_chats, prompt_of, read_chats, tokenize
from examples.shared import command, pretrained, training
from examples.shared.files import InputError, output_folder, user_path
from examples.shared.generation import Writer

BATCH_SIZE = 4
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))

flags.adopt_module_key_flags(command)
_MODEL = flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "A name on the hub, or a folder.")
_PROMPTS = flags.DEFINE_multi_string(
    "prompt", ["Who are you?", "What is the capital of France?"], "A message to answer. Repeat it for more turns."
)
_INTERACTIVE = flags.DEFINE_bool("interactive", False, "Whether to read the messages from standard input instead.")
_TOKENS = flags.DEFINE_integer("tokens", 96, "The most tokens in a reply.", lower_bound=1)
_CONTEXT = flags.DEFINE_integer("context", 512, "The KV cache's length, in tokens.", lower_bound=1)
_TEMPERATURE = flags.DEFINE_float("temperature", 0, "0 takes the likeliest token.", lower_bound=0)
_LORA = flags.DEFINE_bool("lora", False, "Whether to fine-tune first. --chats, --steps and --save imply it.")
_CHATS = flags.DEFINE_string("chats", None, "JSON Lines to fine-tune on. By default, chats that give the model a name.")
_STEPS = flags.DEFINE_integer("steps", 20, "How many batches to fine-tune on.", lower_bound=1)
_SAVE = flags.DEFINE_string("save", None, "A folder to save the LoRA adapter to.")
_ADAPTER = flags.DEFINE_string("adapter", None, "A saved LoRA adapter to load.")


def load_model() -> Any:
    options: dict[str, Any] = {"dtype": command.dtype()}
    if RANKS > 1:
        heads = pretrained.load(AutoConfig.from_pretrained, _MODEL.value).num_key_value_heads
        if heads % RANKS:
            raise InputError(_MODEL.value, f"its {heads} key-value heads cannot be split evenly over {RANKS} ranks")
        options["distributed_config"] = DistributedConfig(tp_size=RANKS)
    return pretrained.load(AutoModelForCausalLM.from_pretrained, _MODEL.value, **options)


def replicate_whole_adapters(model: Any) -> None:
    """PEFT shards one matrix of each LoRA pair, and leaves the other a plain tensor. AdamW and clipping take no mix."""
    mesh = next(weight.device_mesh for weight in model.parameters() if isinstance(weight, DTensor))
    for layer in model.modules():
        if isinstance(layer, nn.Linear) and layer.weight.requires_grad and not isinstance(layer.weight, DTensor):
            distribute_module(
                layer,
                mesh,
                input_fn=lambda _, inputs, mesh: DTensor.from_local(inputs[0], mesh),  # type: ignore[arg-type]
                output_fn=lambda _, output, mesh: output.to_local(),
            )


def loss_of(model: Any, tokens: Tensor, labels: Tensor) -> Tensor:
    return model(input_ids=tokens, labels=labels, use_cache=False).loss


def fine_tune(model: Any, tokenizer: Any, chats: list[Chat]) -> str:
    tokens, labels = tokenize(chats, tokenizer)
    if tokens.size(1) > _CONTEXT.value:
        cause = f"the longest chat has {tokens.size(1)} tokens, which is more than --context={_CONTEXT.value}"
        raise InputError(_CHATS.value or "--lora", cause)
    batches = training.random_batches(tokens, labels, size=BATCH_SIZE)
    history = training.train(model, loss_of, batches, steps=_STEPS.value, learning_rate=2e-3, dtype=command.dtype())
    return str(history)


def typed_messages() -> Iterator[str]:
    """Until an empty line. The first rank reads them for all."""
    while True:
        print("\n> ", end="", flush=True)
        line = [sys.stdin.readline().strip() if RANK == 0 else ""]
        if RANKS > 1:
            dist.broadcast_object_list(line)
        if not line[0]:
            return
        yield line[0]


def converse(writer: Writer, tokenizer: Any) -> int:
    """Returns the number of replies."""
    chat: Chat = []
    replies = 0
    for message in typed_messages() if _INTERACTIVE.value else _PROMPTS.value:
        if not _INTERACTIVE.value:
            print(f"\n> {message}", flush=True)
        chat.append({"role": "user", "content": message})
        while len(chat) > 1 and not writer.has_room(prompt_of(chat, tokenizer), _TOKENS.value):
            del chat[:2]  # The oldest exchange makes room.
        reply = writer.write(prompt_of(chat, tokenizer), _TOKENS.value)
        chat.append({"role": "assistant", "content": tokenizer.decode(reply)})
        replies += 1
    print()
    return replies


def tune_and_chat() -> None:
    tunes = _LORA.value or _CHATS.present or _STEPS.present or _SAVE.present
    chats = default_chats() if _CHATS.value is None else read_chats(user_path(_CHATS.value))
    folder = output_folder(user_path(_SAVE.value)) if _SAVE.value else None
    tokenizer = pretrained.load_tokenizer(AutoTokenizer.from_pretrained, _MODEL.value)
    if not tokenizer.chat_template:
        raise InputError(_MODEL.value, "the model has no chat template. Take an instruction-tuned one")

    model = load_model()
    if _ADAPTER.value:
        load_adapter = functools.partial(PeftModel.from_pretrained, model, is_trainable=tunes)
        model = pretrained.load(load_adapter, _ADAPTER.value)
    elif tunes:
        model = get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"]))
    if tunes and RANKS > 1:
        replicate_whole_adapters(model)
    command.place(model)

    results = [fine_tune(model, tokenizer, chats)] if tunes else []
    if folder:
        model.save_pretrained(folder, is_main_process=RANK == 0)
    writer = Writer(model, tokenizer, context=_CONTEXT.value, temperature=_TEMPERATURE.value)
    results.append(f"{converse(writer, tokenizer)} replies")
    command.report(", ".join(results), writer.tokens_a_second, "tokens")


def main() -> None:
    with contextlib.ExitStack() as stack:
        if RANKS > 1:
            if command.DEVICE.value != "tpu":
                raise InputError("--device", "under torchrun, Transformers puts the shards on the tpu device")
            dist.init_process_group("tpu_dist")
            stack.callback(dist.destroy_process_group)
            if RANK:  # Every rank computes the same reply, and the first prints it.
                stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        tune_and_chat()


if __name__ == "__main__":
    command.run(main)
