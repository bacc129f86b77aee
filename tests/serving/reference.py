"""What the checks of the engines share: small models, their tokens on the CPU, and an offline run of an engine."""

import functools
from concurrent.futures import ThreadPoolExecutor

import peft
import torch
import transformers

from tests.serving.engines import MODEL

SHORT_PROMPTS = [list(range(100, 100 + length)) for length in (1, 3, 17, 40, 90)]
QUICK = {"XLA_FLAGS": "--xla_backend_optimization_level=0"}
SIZES = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "initializer_range": 0.1,
    "pad_token_id": 2,
}


@functools.cache
def load(name, adapter=None):
    # Only eager attention has Gemma's soft cap.
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
    return peft.PeftModel.from_pretrained(model, adapter, torch_device="cpu") if adapter else model


@functools.cache
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(MODEL)


@torch.no_grad()
def greedy(prompt, count, name=MODEL, adjust=lambda logits, output: logits, adapter=None):
    output, cache, new = [], None, prompt
    for _ in range(count):
        step = load(name, adapter)(torch.tensor([new]), past_key_values=cache, logits_to_keep=1)
        cache, new = step.past_key_values, [int(adjust(step.logits[0, -1], output).argmax())]
        output += new
    return output


def together(function, items, clients=16):
    with ThreadPoolExecutor(clients) as pool:
        return list(pool.map(function, items))


def save(folder, kind, seed=0, **sizes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **{"vocab_size": len(tokenizer())} | SIZES | sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("bias") or not parameter.any():  # Gemma's norms also start at zero.
            parameter.data.normal_(0, 0.1)
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def save_adapter(folder, name, seed, **options):
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 8, "target_modules": "all-linear", "init_lora_weights": False} | options)
    peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(name), config).save_pretrained(folder)
    return str(folder)


def offline(
    engine, model, options=None, *, dtype="float32", step=16, prompts=SHORT_PROMPTS, count=8, adapter=None, **variables
):
    """Nothing may compile once the engine has started."""
    given = {"model": model, "dtype": dtype, "prompts": prompts, "step": step, "count": count, "adapter": adapter}
    result = engine.run(engine.OFFLINE, given | {"options": options or {}}, **QUICK | variables)
    for before, after in zip(result["before"], result["after"], strict=True):
        assert (after["traces"], after["cpu_fallbacks"]) == (before["traces"], 0)
    return result | {"prompts": prompts}


@torch.no_grad()
def assert_greedy(run, model, **inputs):
    """The tokens are the model's likeliest, and have its log-probabilities."""
    for prompt, tokens, logprobs in zip(run["prompts"], run["tokens"], run["logprobs"], strict=True):
        best = model(torch.tensor([prompt + tokens[:-1]]), **inputs).logits[0, len(prompt) - 1 :].log_softmax(1).max(1)
        assert tokens == best.indices.tolist()
        torch.testing.assert_close(torch.tensor(logprobs), best.values, atol=1e-3, rtol=0)
