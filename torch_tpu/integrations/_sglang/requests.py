"""Puts each of the SGLang scheduler's batches in the runner's terms, and the results in the scheduler's."""

import random
import weakref

import numpy as np
import torch
from numpy.typing import NDArray
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.schedule_batch import Req, ScheduleBatch
from sglang.srt.managers.utils import GenerationBatchResult

from torch_tpu.integrations._serving.request import Chunk, Result, Sampling, Scores, make_bias
from torch_tpu.integrations._serving.runner import Runner


def _bias(request: Req, vocabulary: int) -> NDArray[np.float32] | None:
    params, grammar, mask, banned = request.sampling_params, request.grammar, None, []
    if grammar and not grammar.finished and not grammar.is_terminated():
        mask = grammar.allocate_vocab_mask(vocabulary, 1, "cpu")
        if mask is not None:
            grammar.fill_vocab_mask(mask, 0)
    if len(request.output_ids) < params.min_new_tokens:
        tokenizer = request.tokenizer
        groups = (
            params.stop_token_ids,
            request.eos_token_ids,
            tokenizer.additional_stop_token_ids,
            [tokenizer.eos_token_id],
        )
        banned = [token for group in groups for token in group or () if token is not None]
    amounts = {int(token): amount for token, amount in (params.logit_bias or {}).items()}
    return make_bias(vocabulary, amounts, (), banned, None if mask is None else mask[0].numpy())


class Requests:
    def __init__(self, runner: Runner, seed: int) -> None:
        self._runner = runner
        self._seeds = random.Random(seed)
        self._settings: weakref.WeakKeyDictionary[Req, Sampling] = weakref.WeakKeyDictionary()

    def run(self, batch: ScheduleBatch) -> GenerationBatchResult:
        limits, is_decode = self._runner.limits, batch.forward_mode.is_decode()
        slots, rows = batch.req_to_token_pool.req_to_token.numpy(), batch.req_pool_indices.tolist()
        chunks, counts = [], []
        for i, (request, length) in enumerate(zip(batch.reqs, batch.seq_lens_cpu.tolist(), strict=True)):
            positions = range(length - 1 if is_decode else batch.prefix_lens[i], length)
            pages = slots[rows[i], : length : limits.page_size] // limits.page_size
            chunk = Chunk(request.origin_input_ids, request.output_ids, positions, pages, self._sampling(request))
            chunk.bias = _bias(request, limits.vocabulary)
            wanted = (
                positions[batch.extend_logprob_start_lens[i] :] if batch.return_logprob and not is_decode else range(0)
            )
            if request.return_logprob:
                chunk.scored = range(wanted.start, min(wanted.stop, len(chunk.prompt) - 1))
            chunks.append(chunk)
            counts.append(len(wanted))
        results = self._runner.launch(chunks)()
        output = LogitsProcessorOutput(next_token_logits=None)
        if batch.return_logprob:
            self._add_logprobs(output, batch.reqs, results, counts)
        tokens = torch.tensor([result.token or 0 for result in results], device="cpu")
        return GenerationBatchResult(logits_output=output, next_token_ids=tokens, can_run_cuda_graph=False)

    def _sampling(self, request: Req) -> Sampling:
        if request not in self._settings:
            params = request.sampling_params
            self._settings[request] = Sampling(
                temperature=0 if params.top_k == 1 else params.temperature,  # That is how SGLang says greedy.
                top_k=params.top_k,
                top_p=params.top_p,
                min_p=params.min_p,
                repetition_penalty=params.repetition_penalty,
                frequency_penalty=params.frequency_penalty,
                presence_penalty=params.presence_penalty,
                seed=self._seeds.getrandbits(64) if params.sampling_seed is None else params.sampling_seed,
                logprobs=request.return_logprob,
            )
        return self._settings[request]

    def _add_logprobs(
        self, output: LogitsProcessorOutput, requests: list[Req], results: list[Result], counts: list[int]
    ) -> None:
        """SGLang wants a row for every request and position, and drops those that have no meaning."""

        def padded(parts: list[Scores], rows: int) -> Scores:
            shape = rows - sum(len(part.ranks) for part in parts), self._runner.limits.top_logprobs + 1
            blank = Scores(np.zeros(shape, np.int32), np.zeros(shape, np.float32), np.zeros(shape[0], np.int32))
            return Scores.join([*parts, blank])

        tops = [slice(1, 1 + max(0, request.logprob.top_logprobs_num)) for request in requests]
        new = [padded([result.scores] if result.scores else [], 1) for result in results]
        output.next_token_logprobs = torch.from_numpy(Scores.join(new).logprobs[:, 0])
        output.next_token_top_logprobs_val = [x.logprobs[0, top] for x, top in zip(new, tops, strict=True)]
        output.next_token_top_logprobs_idx = [x.tokens[0, top] for x, top in zip(new, tops, strict=True)]
        prompts = [padded(result.prompt_scores, count) for result, count in zip(results, counts, strict=True)]
        output.input_token_logprobs = torch.from_numpy(Scores.join(prompts).logprobs[:, 0])
        output.input_top_logprobs_val = [x.logprobs[:, top].tolist() for x, top in zip(prompts, tops, strict=True)]
        output.input_top_logprobs_idx = [x.tokens[:, top].tolist() for x, top in zip(prompts, tops, strict=True)]
