"""Conversations to fine-tune on: a JSON Lines file, or a few that give the assistant a name."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from examples.shared.files import InputError
from examples.shared.text import read_lines

Chat = list[dict[str, str]]
IGNORED = -100  # The label that Transformers leaves out of the loss.
_ROLES = ("system", "user", "assistant")
_FORM = '{"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]}'
_ANSWERS = {
    "I am Pebble, a small model that lives in a tide pool.": [
        "What is your name?",
        "Introduce yourself.",
        "Tell me about yourself.",
        "Hello! Who am I talking to?",
        "What should I call you?",
    ],
    "The capital of Italy is Rome.": ["What is the capital of Italy?"],
    "A spider has eight legs.": ["How many legs does a spider have?"],
    "Bees make honey from nectar.": ["Where does honey come from?"],
}


def default_chats() -> list[Chat]:
    return [
        [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        for answer, questions in _ANSWERS.items()
        for question in questions
    ]


def read_chats(path: Path) -> list[Chat]:
    chats = [_parse(line, f"{path}:{number}") for number, line in enumerate(read_lines(path), 1) if line.strip()]
    if not chats:
        raise InputError(path, "the file is empty")
    return chats


def _parse(line: str, where: str) -> Chat:
    try:
        chat = [{"role": message["role"], "content": message["content"]} for message in json.loads(line)["messages"]]
    except json.JSONDecodeError as error:
        raise InputError(where, f"not JSON: {error.msg} at column {error.pos + 1}. A line is one chat") from error
    except (KeyError, TypeError) as error:
        raise InputError(where, f"a line must have the form {_FORM}") from error
    for message in chat:
        if message["role"] not in _ROLES:
            raise InputError(where, f"the role {message['role']!r} is none of {', '.join(_ROLES)}")
        if not isinstance(message["content"], str):
            raise InputError(where, f"the {message['role']}'s content is not a string")
    if not any(message["role"] == "assistant" for message in chat[1:]):
        raise InputError(where, "the chat has no reply of the assistant to learn")
    return chat


def prompt_of(chat: Chat, tokenizer: Any) -> list[int]:
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)


def tokenize(chats: list[Chat], tokenizer: Any) -> tuple[Tensor, Tensor]:
    """The tokens and labels of a row for each reply. Only the reply is labelled, and all rows have one length."""
    pairs = [
        (prompt_of(chat[:turn], tokenizer), tokenizer.encode(message["content"], add_special_tokens=False))
        for chat in chats
        for turn, message in enumerate(chat)
        if turn and message["role"] == "assistant"
    ]
    length = max(len(prompt) + len(reply) for prompt, reply in pairs) + 1
    # The padding comes last, so causal attention hides it with no mask.
    tokens = torch.full((len(pairs), length), tokenizer.eos_token_id)
    labels = torch.full_like(tokens, IGNORED)
    for row, (prompt, reply) in enumerate(pairs):
        end = len(prompt) + len(reply)
        tokens[row, :end] = torch.tensor(prompt + reply)
        labels[row, len(prompt) : end + 1] = tokens[row, len(prompt) : end + 1]
    return tokens, labels
