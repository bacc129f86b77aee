"""Transformers' generate() on a pretrained model, with its default cache and with a static one."""

import copy
import warnings
from collections.abc import Iterator
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer, LogitsProcessorList

from tools.benchmarks.measure import Row, counted, interleaved, seconds, tpu
from torch_tpu.runtime import events

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 32
WHOLE_MODEL_OPS = 500  # Its forward pass has over a thousand, and one layer has under a hundred.


def rows() -> Iterator[Row]:
    warnings.filterwarnings("ignore", "The tpu device keeps compiling")
    tokenizer: Any = AutoTokenizer.from_pretrained(NAME)
    chat = [{"role": "user", "content": "Why is the sky blue?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    on_cpu: Any = AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")
    on_tpu = copy.deepcopy(on_cpu).to("tpu")

    def generate(model: Any, **options: Any) -> list[list[int]]:
        inputs = {name: tensor.to(model.device) for name, tensor in prompt.items()}
        return model.generate(
            **inputs, max_new_tokens=TOKENS, min_new_tokens=TOKENS, do_sample=False, **options
        ).tolist()

    expected = generate(on_cpu)

    def check(**options: Any) -> None:
        assert generate(on_tpu, **options) == expected, "The tokens are not the CPU's."

    sizes: list[int] = []
    with events.subscribed(events.Compiling, lambda event: sizes.append(len(event.graph.nodes))):
        cold = seconds(check)
    yield Row("32 tokens, default cache, cold: compiles", tpu.metrics()["compiles"], "", limit=120)
    yield Row("the same: compiles of the whole model", sum(size >= WHOLE_MODEL_OPS for size in sizes), "", limit=4)
    yield Row("the same: time", cold, "s")
    check()
    times = interleaved(3, ours=check, cpu=lambda: generate(on_cpu))
    yield Row("32 tokens, default cache, warm", times["ours"], "s", ("CPU eager", times["cpu"]))

    compiles: list[int] = []
    note = LogitsProcessorList([lambda _, scores: compiles.append(tpu.metrics()["compiles"]) or scores])  # type: ignore[func-returns-value]
    static = {"cache_implementation": "static"}
    check(**static, logits_processor=note)
    yield Row("32 tokens, static cache, cold: compiles after the third", compiles[-1] - compiles[3], "")
    yield Row("32 tokens, static cache, warm: compiles", counted("compiles", lambda: check(**static)), "", limit=0)
    times = interleaved(3, ours=lambda: check(**static), cpu=lambda: generate(on_cpu, **static))
    yield Row("the same: time", times["ours"], "s", ("CPU eager", times["cpu"]))
