"""How often Transformers' generate() compiles. The benchmark measures the same on a pretrained model."""

import copy

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM, LogitsProcessorList

import torch_tpu  # noqa: F401

TOKENS = 10


def compiles_at_each_token(**options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=64, num_hidden_layers=4, initializer_range=0.5, **sizes)).eval()
    prompt, compiles = torch.tensor([[1, 5, 9, 20, 33]]), []

    def note(_, scores):
        compiles.append(torch.tpu.metrics()["compiles"])
        return scores

    options |= {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS, "do_sample": False, "pad_token_id": 0}
    on_tpu = copy.deepcopy(model).to("tpu")
    tokens = on_tpu.generate(prompt.to("tpu"), logits_processor=LogitsProcessorList([note]), **options)
    assert tokens.tolist() == model.generate(prompt, **options).tolist()
    return [after - before for before, after in zip(compiles, compiles[1:], strict=False)]


@pytest.mark.filterwarnings("ignore:The tpu device keeps compiling")
def test_a_growing_cache_compiles_a_few_small_programs_a_token():
    assert max(compiles_at_each_token()[5:]) <= 3


@pytest.mark.filterwarnings("ignore:The tpu device keeps compiling")
def test_a_static_cache_compiles_nothing_once_warm():
    compiles_at_each_token(cache_implementation="static")
    assert not any(compiles_at_each_token(cache_implementation="static")[2:])
