"""Pads each step to a bucket, and runs it as one program: the model, the writes to the KV cache, and sampling."""

import abc
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from torch_tpu import device as tpu
from torch_tpu.integrations._serving import sizes
from torch_tpu.integrations._serving.program import Program
from torch_tpu.integrations._serving.request import Chunk, Result, Sampling, Scores
from torch_tpu.integrations._serving.sampler import Sampler
from torch_tpu.lowering.ops.paged_attention import PAGED_ATTENTION, cache_dtype, cache_shape
from torch_tpu.lowering.ops.token_sampling import SAMPLE, SCORE

_SCORED_AT_ONCE = 32
_Read = Callable[[], None]


class Batch(NamedTuple):
    """What the attention layers of one step need."""

    caches: Sequence[Tensor]
    pages: Tensor
    cached: Tensor
    added: Tensor

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, cap: float | None
    ) -> Tensor:
        where = self.caches[layer], self.pages, self.cached, self.added
        return PAGED_ATTENTION(query, key, value, *where, scale, window, cap)


@dataclasses.dataclass(frozen=True)
class Limits:
    tokens: int  # In a step.
    requests: int  # In a step.
    length: int  # Of a request.
    pages: int
    page_size: int
    vocabulary: int
    top_logprobs: int


class Runner(abc.ABC):
    """An engine says how its model is called, and where its sampling differs."""

    penalizes_prompt = True  # Whether the repetition penalty covers the prompt's tokens.
    filters_jointly = False  # See sample_tokens.
    scores_raw_logits = True  # Or else those after the bias, the penalties and the temperature.

    def __init__(
        self,
        model: nn.Module,
        layers: Sequence[tuple[int, int]],
        dtype: torch.dtype,
        limits: Limits,
        communicates: bool = False,
    ) -> None:
        """`layers` gives the KV heads of each attention layer, and their width."""
        self.model, self.limits = model, limits
        self._device = torch.device("tpu", tpu.current_device())
        self._buckets = sizes.buckets(limits.tokens)
        shapes = [cache_shape(limits.pages, limits.page_size, *layer, dtype) for layer in layers]
        stored = cache_dtype(dtype, tpu.get_device_properties().platform)
        self._caches = [torch.zeros(shape, dtype=stored, device=self._device) for shape in shapes]
        self._sampler = Sampler(limits.requests, limits.vocabulary, self.penalizes_prompt, self._device)
        self._step = Program(model, self._record_step, communicates)
        self._score = Program(model, self._record_scores, communicates)
        tpu.synchronize()

    @abc.abstractmethod
    def hidden_states(self, tokens: Tensor, positions: Tensor, batch: Batch) -> Tensor: ...

    @abc.abstractmethod
    def logits(self, hidden_states: Tensor) -> Tensor: ...

    def warm_up(self) -> None:
        """Compiles every program that a step can need. It writes to page 0, which neither engine hands out."""
        bias = np.zeros(self.limits.vocabulary, np.float32)
        for size in self._buckets:
            self._launch([(Chunk([0, 0], [], range(1), [0], Sampling(), scored=range(1)), Result())], size)
        self._sampler.settings([Chunk([0], [], range(1), [0], Sampling(), bias)], 1)
        tpu.synchronize()

    def launch(self, chunks: Sequence[Chunk]) -> Callable[[], list[Result]]:
        """Returns the function that waits for the results. A chunk may read pages that an earlier one writes."""
        results = [Result() for _ in chunks]
        reads = [read for part in self._parts(chunks, results) for read in self._launch(part)]

        def wait() -> list[Result]:
            for read in reads:
                read()
            return results

        return wait

    def _parts(self, chunks: Sequence[Chunk], results: Sequence[Result]) -> Iterator[list[tuple[Chunk, Result]]]:
        part: list[tuple[Chunk, Result]] = []
        room = self._buckets[-1]
        for chunk, result in zip(chunks, results, strict=True):
            left = chunk.positions
            while left:
                if not room or len(part) == self.limits.requests:
                    yield part
                    part, room = [], self._buckets[-1]
                taken, left = left[:room], left[room:]
                part.append((dataclasses.replace(chunk, positions=taken), result))
                room -= len(taken)
        if part:
            yield part

    def _upload(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).to(self._device)

    def _launch(self, part: Sequence[tuple[Chunk, Result]], at_least: int = 0) -> list[_Read]:
        """Returns the functions that fill in the results."""
        chunks = [chunk for chunk, _ in part]
        count = sum(len(chunk.positions) for chunk in chunks)
        size = next(size for size in self._buckets if size >= max(count, at_least))
        rows, page_size = min(size, self.limits.requests), self.limits.page_size
        tokens = np.zeros((2, size), np.int32)
        requests = np.zeros((4, rows), np.int32)
        pages = np.zeros((rows, -(-self.limits.length // page_size)), np.int32)
        scored: list[tuple[Result, int, list[int]]] = []
        end = 0
        for i, (chunk, result) in enumerate(part):
            span, start, end = chunk.positions, end, end + len(chunk.positions)
            tokens[:, start:end] = chunk.tokens(span), span
            requests[:, i] = span.start, len(span), end - 1, chunk.samples and chunk.sampling.logprobs
            used = -(-span.stop // page_size)
            pages[i, :used] = chunk.pages[:used]
            if wanted := range(max(span.start, chunk.scored.start), min(span.stop, chunk.scored.stop)):
                following = chunk.tokens(range(wanted.start + 1, wanted.stop + 1))
                scored.append((result, start + wanted.start - span.start, following))
        if pages.min() < 0 or pages.max() >= self.limits.pages:
            raise IndexError(f"A request was given a page outside the {self.limits.pages} of the KV cache.")

        inputs = [self._upload(x) for x in (tokens, requests, pages, *self._sampler.settings(chunks, rows))]
        hidden, sampled, *scores = self._step(*inputs, self._sampler.history, self._sampler.bias, *self._caches)

        sampling = [(i, result) for i, (chunk, result) in enumerate(part) if chunk.samples]

        def read_tokens() -> None:
            chosen = sampled.tolist()
            host = _download(scores) if requests[3].any() else None
            for i, result in sampling:
                result.token = chosen[i]
                result.scores = host.rows(i, i + 1) if host and requests[3, i] else None

        reads = [
            self._launch_scores(hidden, result, row + i, following[i : i + _SCORED_AT_ONCE])
            for result, row, following in scored
            for i in range(0, len(following), _SCORED_AT_ONCE)
        ]
        return [*reads, read_tokens] if sampling else reads

    def _launch_scores(self, hidden: Tensor, result: Result, row: int, following: Sequence[int]) -> _Read:
        picks = np.zeros((2, _SCORED_AT_ONCE), np.int32)
        picks[:, : len(following)] = range(row, row + len(following)), following
        scores = self._score(hidden, self._upload(picks))
        return lambda: result.prompt_scores.append(_download(scores).rows(0, len(following)))

    def _record_step(self, tokens: Tensor, requests: Tensor, pages: Tensor, *rest: Tensor) -> list[Tensor]:
        integers, floats, history, bias, *caches = rest
        cached, added, last, wants_scores = requests
        hidden = self.hidden_states(tokens[0], tokens[1], Batch(caches, pages, cached, added))
        logits = self.logits(hidden.index_select(0, last))
        sampled, adjusted = SAMPLE(logits, history, bias, integers, floats, self.filters_jointly)
        scores = SCORE(logits if self.scores_raw_logits else adjusted, sampled, wants_scores, self.limits.top_logprobs)
        return [hidden, sampled, *scores]

    def _record_scores(self, hidden: Tensor, picks: Tensor) -> Sequence[Tensor]:
        logits = self.logits(hidden.index_select(0, picks[0]))
        return SCORE(logits, picks[1], picks.new_ones(1), self.limits.top_logprobs)


def _download(scores: Sequence[Tensor]) -> Scores:
    return Scores(*(x.cpu().numpy() for x in scores))
