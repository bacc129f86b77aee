"""Follows the requests that vLLM's scheduler sends as changes, and puts each step in the runner's terms."""

import random
import threading
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from vllm.v1.core.sched.output import GrammarOutput, NewRequestData, SchedulerOutput
from vllm.v1.outputs import AsyncModelRunnerOutput, LogprobsLists, LogprobsTensors, ModelRunnerOutput

from torch_tpu.integrations._serving.request import Chunk, Result, Sampling, Scores, make_bias
from torch_tpu.integrations._serving.runner import Runner


class _Request:
    def __init__(self, new: NewRequestData, seed: int) -> None:
        self.params = params = new.sampling_params
        self.prompt: list[int] = new.prompt_token_ids
        self.output: list[int] = []
        self.pages = list(new.block_ids[0])
        self.computed: int = new.num_computed_tokens
        self.scored = range(0 if params.prompt_logprobs is None else len(self.prompt) - 1)  # Those still to come.
        self.prompt_scores: list[Scores] = []
        self.sampling = Sampling(
            temperature=params.temperature,
            top_k=max(params.top_k, 0),
            top_p=params.top_p,
            min_p=params.min_p,
            repetition_penalty=params.repetition_penalty,
            frequency_penalty=params.frequency_penalty,
            presence_penalty=params.presence_penalty,
            seed=seed if params.seed is None else params.seed,
            logprobs=params.logprobs is not None,
        )

    def bias(self, vocabulary: int, grammar: NDArray[np.int32] | None) -> NDArray[np.float32] | None:
        params, output = self.params, self.output
        words = params.bad_words_token_ids or ()
        banned = [word[-1] for word in words if output[max(0, len(output) - len(word) + 1) :] == word[:-1]]
        if len(output) < params.min_tokens:
            banned += params.all_stop_token_ids
        return make_bias(vocabulary, params.logit_bias or {}, params.allowed_token_ids or (), banned, grammar)

    def take_prompt_scores(self, result: Result) -> LogprobsTensors | None:
        """vLLM wants them all at once, with the first token."""
        self.prompt_scores += result.prompt_scores
        self.scored = self.scored[sum(len(part.ranks) for part in result.prompt_scores) :]
        if result.token is None or not self.prompt_scores:
            return None
        tokens, logprobs, ranks = map(torch.from_numpy, Scores.join(self.prompt_scores))
        self.prompt_scores, width = [], self.params.prompt_logprobs + 1
        return LogprobsTensors(tokens[:, :width].contiguous(), logprobs[:, :width].contiguous(), ranks)


class _Reply(AsyncModelRunnerOutput):
    """vLLM schedules the next step while this one runs. Then it and the worker both ask, perhaps on two threads."""

    def __init__(self, wait: Callable[[], ModelRunnerOutput]) -> None:
        self._wait = wait
        self._lock = threading.Lock()
        self._output: ModelRunnerOutput | None = None

    def get_output(self) -> ModelRunnerOutput:
        with self._lock:
            self._output = self._output or self._wait()
        return self._output


class Requests:
    def __init__(self, runner: Runner, seed: int) -> None:
        self._runner = runner
        self._seeds = random.Random(seed)  # Every rank draws the same ones, and so samples the same tokens.
        self._requests: dict[str, _Request] = {}
        self._last: _Reply | None = None

    def update(self, step: SchedulerOutput) -> None:
        if self._last:
            self._last.get_output()
        for name in step.finished_req_ids:
            self._requests.pop(name, None)
        for new in step.scheduled_new_reqs:
            self._requests[new.req_id] = _Request(new, self._seeds.getrandbits(64))
        known = step.scheduled_cached_reqs
        for i, name in enumerate(known.req_ids):
            request = self._requests[name]
            request.computed = known.num_computed_tokens[i]
            del request.output[known.num_output_tokens[i] :]
            if name in known.resumed_req_ids:
                request.pages = []
            if pages := known.new_block_ids[i]:
                request.pages += pages[0]

    def launch(self, step: SchedulerOutput, grammar: GrammarOutput | None) -> AsyncModelRunnerOutput:
        masks = (
            dict(zip(grammar.structured_output_request_ids, grammar.grammar_bitmask, strict=False)) if grammar else {}
        )
        names, chunks = list(step.num_scheduled_tokens), []
        for name, count in step.num_scheduled_tokens.items():
            request = self._requests[name]
            positions = range(request.computed, request.computed + count)
            bias = request.bias(self._runner.limits.vocabulary, masks.get(name))
            chunks.append(
                Chunk(request.prompt, request.output, positions, request.pages, request.sampling, bias, request.scored)
            )
        wait = self._runner.launch(chunks)
        self._last = _Reply(lambda: self._reply(names, wait()))
        return self._last

    def _reply(self, names: list[str], results: list[Result]) -> ModelRunnerOutput:
        reply = ModelRunnerOutput(names, {name: i for i, name in enumerate(names)})
        for name, result in zip(names, results, strict=True):
            request, tokens = self._requests[name], [] if result.token is None else [result.token]
            request.output += tokens
            reply.sampled_token_ids.append(tokens)
            if scores := request.take_prompt_scores(result):
                reply.prompt_logprobs_dict[name] = scores
        if filler := next((result.scores for result in results if result.scores), None):
            reply.logprobs = LogprobsLists(*Scores.join([result.scores or filler for result in results]))
        return reply
