"""Pretrained models of each kind, through `pipeline` and `generate`, against the CPU."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from sklearn.datasets import load_sample_image

from tests.support.parity import assert_close

pytestmark = [pytest.mark.manual, pytest.mark.filterwarnings("ignore:The tpu device keeps compiling")]


def on_both(task, name, *inputs, **options):
    results = []
    for device in "tpu", "cpu":
        pipeline = transformers.pipeline(task, name, device=device)
        assert pipeline.model.device.type == device
        results.append(pipeline(*inputs, **options))
    return results


def assert_same_ranking(actual, expected):
    assert actual == [choice | {"score": pytest.approx(choice["score"], abs=1e-4)} for choice in expected]


def test_bert_fills_a_mask():
    actual, expected = on_both("fill-mask", "google-bert/bert-base-uncased", "The capital of France is [MASK].")
    assert_same_ranking(actual, expected)
    assert actual[0]["token_str"] == "paris"


def test_vit_classifies_a_photograph():
    photograph = Image.fromarray(load_sample_image("flower.jpg"))
    assert_same_ranking(*on_both("image-classification", "google/vit-base-patch16-224", photograph))


@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 2}, {"cache_implementation": "static"}], ids=["greedy", "beams", "static cache"]
)
def test_t5_translates(options):
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    batch = tokenizer("translate English to German: The house is wonderful.", return_tensors="pt")
    tokens = []
    for device in "tpu", "cpu":
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small", device_map=device)
        tokens.append(model.generate(**batch.to(device), max_new_tokens=8, **options)[0].tolist())
    assert tokens[0] == tokens[1]
    assert tokenizer.decode(tokens[0], skip_special_tokens=True) == "Das Haus ist wunderbar."


def chord():
    """There is no recording to hand. Whisper says something of any sound."""
    time = np.arange(2 * 16000, dtype=np.float32) / 16000
    return sum(np.sin(2 * np.pi * pitch * time) for pitch in (220, 277, 330)) * np.exp(-time) / 4


def test_whisper_transcribes():
    options = {"generate_kwargs": {"max_new_tokens": 4}}
    actual, expected = on_both("automatic-speech-recognition", "openai/whisper-tiny", chord(), **options)
    assert actual == expected and actual["text"].strip()


@torch.no_grad()
def test_whisper_gives_the_logits_of_the_cpu():
    processor = transformers.AutoProcessor.from_pretrained("openai/whisper-tiny")
    batch = processor(audio=chord(), text="A chord fades.", sampling_rate=16000, return_tensors="pt")
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    expected = model(**batch).logits
    # Logits reach 30, and even those near zero carry the rounding of sums of that size: about 1e-4.
    assert_close(model.to("tpu")(**batch.to("tpu")).logits, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}], ids=["default cache", "static cache"])
def test_gpt2_continues_a_text(options):
    options = options | {"max_new_tokens": 6, "do_sample": False}
    actual, expected = on_both("text-generation", "distilbert/distilgpt2", "A tensor processing unit is", **options)
    assert actual == expected
