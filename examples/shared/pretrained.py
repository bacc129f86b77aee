"""Models from the Hugging Face hub, or from a folder."""

from collections.abc import Callable
from typing import Any

from safetensors import SafetensorError

from examples.shared.files import InputError, blaming, user_path


def load(from_pretrained: Callable[..., Any], name: str, **options: Any) -> Any:
    """`name` is a folder if there is one, and otherwise a name on the hub."""
    path = user_path(name)
    if path.is_dir():
        name = str(path)
        if not any(path.glob("*config.json")):
            raise InputError(path, "not a model's folder: it has no config.json")
    elif path.exists():
        raise InputError(path, "not a folder. Give the folder that holds config.json")
    elif name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise InputError(path, "No such file or directory")
    with blaming(name, ValueError, SafetensorError):
        return from_pretrained(name, **options)


def load_tokenizer(from_pretrained: Callable[..., Any], name: str) -> Any:
    tokenizer = load(from_pretrained, name)
    if not tokenizer.encode("a", add_special_tokens=False):  # Transformers makes an empty one where it finds no files.
        raise InputError(tokenizer.name_or_path, "the model has no tokenizer")
    return tokenizer
