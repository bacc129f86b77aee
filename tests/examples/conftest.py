import pytest
import torch

CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role[0] }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}a: {% endif %}"
)


@pytest.fixture(autouse=True)
def _bazel_run(tmp_path, monkeypatch):
    """As under `bazel run`, relative paths mean another folder than the process's own."""
    monkeypatch.setenv("BUILD_WORKING_DIRECTORY", str(tmp_path))


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """A folder with a chat model, whose weights are random and large enough for its replies to vary."""
    from transformers import LlamaConfig, LlamaForCausalLM, Qwen2Tokenizer

    folder = tmp_path_factory.mktemp("llama")
    tokenizer = Qwen2Tokenizer().train_new_from_iterator(["a"], 1, show_progress=False)  # A token for each byte.
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(vocab_size=258, num_hidden_layers=1, initializer_range=0.2, tie_word_embeddings=True, **sizes)
    config.eos_token_id = tokenizer.eos_token_id
    LlamaForCausalLM(config).save_pretrained(folder)
    return folder
