"""Generation with a static KV cache, for any of Transformers' decoders.

A prompt is read in chunks of one length, and the cache never grows. So a few programs serve every prompt and token.
"""

import itertools
import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import StaticCache, TextStreamer

from examples.shared.files import InputError

CHUNK = 64


class Writer:
    def __init__(self, model: Any, tokenizer: Any, *, context: int, temperature: float = 0.0) -> None:
        """`context` is the cache's length. A temperature of 0 takes the likeliest token."""
        self._model = model
        self._tokenizer = tokenizer
        self._context = context
        self._temperature = temperature
        self._seconds: list[float] = []

    @property
    def tokens_a_second(self) -> float:
        """Of the median token, which leaves out reading the prompt and compiling."""
        return 1 / statistics.median(self._seconds) if self._seconds else 0

    def has_room(self, prompt: list[int], length: int) -> bool:
        return len(prompt) + -len(prompt) % CHUNK + length <= self._context

    def check(self, prompt: list[int], length: int) -> None:
        if not prompt:
            raise InputError("--prompt", "it is empty")
        if not self.has_room(prompt, length):
            cause = f"its {len(prompt)} tokens and {length} more do not fit in --context={self._context}"
            raise InputError("--prompt", cause)

    def tokens(self, prompt: list[int]) -> Iterator[int]:
        """Continues the prompt until the cache is full."""
        model, device = self._model.eval(), self._model.device
        padding = -len(prompt) % CHUNK
        positions = torch.arange(self._context)[None] - padding
        mask = (positions >= 0).to(device)
        cache = StaticCache(model.config, max_cache_len=self._context)

        @torch.no_grad()
        def read(tokens: list[int], start: int) -> int:
            places = positions[:, start : start + len(tokens)].clamp(min=0).to(device)
            inputs = {"input_ids": torch.tensor([tokens]).to(device), "position_ids": places, "attention_mask": mask}
            return int(self._choose(model(**inputs, cache=cache, logits_to_keep=1).logits[0, -1]))

        padded = [0] * padding + prompt
        for start in range(0, len(padded), CHUNK):
            token = read(padded[start : start + CHUNK], start)
        for start in range(len(padded), self._context):
            yield token
            token = read([token], start)

    def _choose(self, logits: Tensor) -> Tensor:
        if not self._temperature:
            return logits.argmax()
        return torch.multinomial((logits.float() / self._temperature).softmax(-1), 1)

    def write(self, prompt: list[int], length: int) -> list[int]:
        """Prints at most `length` tokens as they come, and returns them."""
        self.check(prompt, length)
        ends = self._model.generation_config.eos_token_id
        ends = {self._tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}
        streamer = TextStreamer(self._tokenizer, skip_special_tokens=True)
        written, start = [], time.perf_counter()
        for token in itertools.islice(self.tokens(prompt), length):
            self._seconds.append(time.perf_counter() - start)
            if token in ends:
                break
            written.append(token)
            streamer.put(torch.tensor([token]))
            start = time.perf_counter()
        streamer.end()
        return written
