"""A Transformers decoder with random weights that is quick to compile, and a Trainer for it."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import torch_tpu  # noqa: F401

VOCABULARY = 64


def llama(**changes):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
    # With the usual small weights, every token would be about as likely as any other.
    others = {"num_hidden_layers": 1, "initializer_range": 0.3, "tie_word_embeddings": True}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes | tokens | others | changes)).eval()


def tokenizer():
    """Its words are w0, w1 and so on."""
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0")


def sequences(lengths):
    """Each counts upwards from its own index, so it can be told from the others, and learnt."""
    rows = [(index + torch.arange(length)) % (VOCABULARY - 1) + 1 for index, length in enumerate(lengths)]
    return [{"input_ids": row, "labels": row} for row in rows]


def trainer(model, folder, data=None, parts=None, **arguments):
    """`parts` go to the Trainer, and the rest to its TrainingArguments."""
    quiet = {"disable_tqdm": True, "logging_steps": 1, "max_steps": 4, "learning_rate": 1e-2}
    arguments = transformers.TrainingArguments(str(folder), **quiet | arguments)
    made = transformers.Trainer(model, arguments, train_dataset=data or sequences([8] * 32), **parts or {})
    made.remove_callback(transformers.PrinterCallback)
    return made


def logged(trainer, name="loss"):
    return [entry[name] for entry in trainer.state.log_history if name in entry]
