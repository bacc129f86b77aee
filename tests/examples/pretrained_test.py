"""The examples with the weights that they load by default."""

import itertools

import pytest
import torch
from PIL import Image
from sklearn.datasets import load_sample_image
from transformers import AutoModelForCausalLM, AutoTokenizer

from examples.llama.chats import prompt_of
from examples.shared.generation import Writer
from tests.examples.running import run_example
from tests.support.counting import counting

pytestmark = pytest.mark.manual

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_greedy_smollm2_gives_the_32_tokens_of_generate_on_the_cpu():
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    prompt = prompt_of([{"role": "user", "content": "Why is the sky blue?"}], tokenizer)
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=32, do_sample=False)[0, len(prompt) :].tolist()

    tokens = Writer(model.to("tpu"), tokenizer, context=128).tokens(prompt)
    actual = list(itertools.islice(tokens, 3))
    with counting() as counts:
        actual += itertools.islice(tokens, 29)

    assert len(expected) == 32 and actual == expected
    assert counts["compiles"] == 0 and counts["executions"] >= 29


def test_resnet_50_gives_the_top_five_of_the_cpu(tmp_path):
    names = ["china.jpg", "flower.jpg"]
    for name in names:
        Image.fromarray(load_sample_image(name)).save(tmp_path / name)

    expected = run_example("resnet", "--device=cpu", *names)
    with counting() as counts:
        actual = run_example("resnet", *names)

    assert actual.text == expected.text
    assert actual.text.count("%") == 10 and "palace" in actual.text
    assert counts["executions"] >= 2 and counts["cpu_fallbacks"] == 0
