import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.counting import counting
from tests.support.parity import assert_close

NAME = "distilbert/distilgpt2"


@torch.no_grad()
def test_logits_of_a_padded_batch_match_the_cpu():
    tokenizer = AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>")
    batch = tokenizer(["A tensor processing unit is a chip that", "Hello there"], padding=True, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(NAME)
    expected = model(**batch).logits
    with counting() as counts:
        actual = model.to("tpu")(**batch.to("tpu")).logits
    # Logits reach 100, and float32's rounding through all the layers leaves the two sides about 2e-4 apart.
    assert_close(actual, expected, atol=1e-3, rtol=0)
    assert counts["cpu_fallbacks"] == 0 and model.lm_head.weight is model.transformer.wte.weight
