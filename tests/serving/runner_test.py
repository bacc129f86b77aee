"""The runner that both engines share, on a model that needs neither: its buckets, its sampling and its scores."""

import dataclasses
import math
import random
import runpy
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import _torch_tpu_chips
from tests.support.counting import counting
from tests.support.process import run_script
from torch_tpu.integrations._serving import machine
from torch_tpu.integrations._serving.drafts import ngram_drafts
from torch_tpu.integrations._serving.request import Chunk, Sampling, Scores
from torch_tpu.integrations._serving.runner import Runner
from torch_tpu.integrations._serving.steps import Limits, Served
from torch_tpu.integrations._serving.weights import Weights
from torch_tpu.lowering.ops.token_sampling import SAMPLE

VOCABULARY, PAGE, LENGTH = 50, 8, 96
LIMITS = Limits(32, 4, LENGTH, pages=128, page_size=PAGE, vocabulary=VOCABULARY, top_logprobs=3, drafts=3)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.tokens, self.positions = nn.Embedding(VOCABULARY, 16), nn.Embedding(LENGTH, 16)
        self.mix, self.head = nn.Linear(16, 48), nn.Linear(16, VOCABULARY)

    def forward(self, tokens, positions, attend):
        x = self.tokens(tokens) + self.positions(positions)
        return x + 5 * attend(*self.mix(x).view(-1, 3, 2, 8).unbind(1)).flatten(1)


class ModelRunner(Runner):
    def hidden_states(self, tokens, positions, batch):
        return self.model(tokens, positions, lambda *heads: batch.attend(0, *heads, 1.0, None, None))

    def logits(self, hidden_states):
        return self.model.head(hidden_states)


MODEL = Model()


@torch.no_grad()
def logits_on_cpu(tokens):
    def attend(*heads):
        return F.scaled_dot_product_attention(*(x.swapaxes(0, 1) for x in heads), is_causal=True, scale=1).swapaxes(
            0, 1
        )

    return MODEL.head(MODEL(torch.tensor(tokens), torch.arange(len(tokens)), attend))


@pytest.fixture(scope="module")
def runner():
    runner = ModelRunner(Served(Model().to("tpu"), [(2, 8)], torch.float32, torch.float32), LIMITS)
    runner.warm_up()
    return runner


def chunks_of(lengths, settings, **fields):
    table = LENGTH // PAGE
    prompts = [random.Random(length).choices(range(VOCABULARY), k=length) for length in lengths]
    return [
        Chunk(prompt, [], range(len(prompt)), range(1 + i * table, 1 + (i + 1) * table), sampling, **fields)
        for i, (prompt, sampling) in enumerate(zip(prompts, settings, strict=False))
    ]


def generate(runner, chunks, steps):
    for _ in range(steps):
        for chunk, result in zip(chunks, runner.launch(chunks)(), strict=True):
            chunk.output += result.tokens
            chunk.positions = range(chunk.positions.stop, chunk.positions.stop + 1)
    return [chunk.output for chunk in chunks]


def greedy_on_cpu(chunk, steps):
    output, wanted = [], chunk.sampling
    for _ in range(steps):
        x = logits_on_cpu(chunk.prompt + output)[-1] + (0 if chunk.bias is None else torch.from_numpy(chunk.bias))
        for token in {*chunk.prompt, *output}:
            x[token] *= wanted.repetition_penalty ** (-1 if x[token] > 0 else 1)
        for token in set(output):
            x[token] -= wanted.frequency_penalty * output.count(token) + wanted.presence_penalty
        output.append(int(x.argmax()))
    return output


def test_any_mix_gives_the_cpus_tokens_and_compiles_nothing(runner):
    """There are more requests and tokens than a step holds, and more with penalties than there are rows for them."""
    settings = [
        Sampling(),
        Sampling(repetition_penalty=3),
        Sampling(frequency_penalty=-0.3),
        Sampling(presence_penalty=2),
        Sampling(frequency_penalty=1, repetition_penalty=0.7),
        Sampling(),
    ]
    chunks = chunks_of([1, 70, 9, 33, 8, 2], settings)
    chunks[-1].bias = np.where(np.arange(VOCABULARY) % 7, -np.inf, 0).astype(np.float32)
    with counting() as counts:
        outputs = generate(runner, chunks, 12)
    assert outputs == [greedy_on_cpu(chunk, 12) for chunk in chunks]
    assert counts["compiles"] == counts["traces"] == 0


def test_a_decode_step_is_one_program_and_one_read(runner):
    chunks = chunks_of([5, 20], [Sampling(temperature=1, top_p=0.9), Sampling(frequency_penalty=1)])
    generate(runner, chunks, 1)
    held = torch.tpu.memory_allocated()
    with counting() as counts:
        generate(runner, chunks, 10)
    assert (counts["executions"], counts["host_reads"], counts["compiles"]) == (10, 10, 0)
    assert chunks[1].output == greedy_on_cpu(chunks[1], 11)
    assert torch.tpu.memory_allocated() == held


def test_a_seed_gives_the_same_tokens_in_any_batch_and_after_a_preemption(runner):
    def sampling(seed):
        return Sampling(temperature=2, top_k=20, frequency_penalty=0.5, seed=seed)

    (alone,) = generate(runner, chunks_of([6], [sampling(-7)]), 16)
    chunks = chunks_of([30, 6, 6], map(sampling, [1, -7, 2**40]))
    generate(runner, chunks, 8)
    chunks[1] = dataclasses.replace(chunks[1], positions=range(14), pages=[100, 90, 110])
    _, same, other = generate(runner, chunks, 8)
    assert alone == same != other


def test_log_probabilities_of_the_prompt_and_of_the_new_token(runner):
    chunks = chunks_of([3, 70], [Sampling(), Sampling(temperature=3, logprobs=True)])
    chunks[1].scored = range(2, 69)
    with counting() as counts:
        plain, scored = runner.launch(chunks)()
    assert (plain.scores, plain.prompt_scores, counts["compiles"]) == ([], [], 0)
    expected = logits_on_cpu(chunks[1].prompt).log_softmax(1)[2:]
    following = torch.tensor([*chunks[1].prompt[3:], *scored.tokens])[:, None]
    tokens, logprobs, ranks = map(torch.from_numpy, Scores.join([*scored.prompt_scores, *scored.scores]))
    assert tokens.tolist() == torch.cat([following, expected.topk(3).indices], 1).tolist()
    torch.testing.assert_close(logprobs, expected.gather(1, tokens.long()), atol=1e-4, rtol=0)
    assert ranks.tolist() == (expected >= expected.gather(1, following)).sum(1).tolist()


def test_a_step_is_launched_before_the_last_ones_tokens_are_read(runner):
    def chunks():
        return chunks_of([5, 20, 9], [Sampling(), Sampling(frequency_penalty=1), Sampling(temperature=2, seed=3)])

    expected, ahead = generate(runner, chunks(), 8), chunks()
    last = runner.launch(ahead)
    for _ in range(7):
        for chunk in ahead:
            chunk.positions = range(chunk.positions.stop, chunk.positions.stop + 1)
        with counting() as counts:
            following = runner.launch(ahead)
        assert counts["host_reads"] == counts["compiles"] == 0
        for chunk, result in zip(ahead, last(), strict=True):
            chunk.output += result.tokens
        last = following
    assert [chunk.output + result.tokens for chunk, result in zip(ahead, last(), strict=True)] == expected
    with pytest.raises(IndexError, match="position 4 of a request that has 3 tokens"):
        runner.launch([Chunk([1, 2, 3], [], range(4, 5), [1])])


def test_unread_tokens_with_no_slot_or_a_stale_row_come_through_the_host(runner):
    chunks = chunks_of(range(2, 8), [Sampling(presence_penalty=2) for _ in range(6)])
    first = runner.launch(chunks)
    second = runner.launch([dataclasses.replace(x, positions=range(len(x.prompt), len(x.prompt) + 1)) for x in chunks])
    assert [a.tokens + b.tokens for a, b in zip(first(), second(), strict=True)] == [
        greedy_on_cpu(x, 2) for x in chunks
    ]


@pytest.mark.parametrize("temperature", [0, 2])
def test_drafts_change_no_token(runner, temperature):
    def sampling(**options):
        return Sampling(temperature=temperature, seed=5, logprobs=True, **options)

    (expected,) = generate(runner, chunks_of([7], [sampling()]), 5)
    chunks = chunks_of([7] * 5, [*(sampling() for _ in range(4)), sampling(presence_penalty=1e-9)])
    generate(runner, chunks, 1)
    for chunk, right in zip(chunks, [0, 1, 2, 3, 3], strict=True):
        chunk.drafts = [(token + (i == right)) % VOCABULARY for i, token in enumerate(expected[1:4])]
        chunk.positions = range(7, 11)
    with counting() as counts:
        results = runner.launch(chunks)()
    assert [result.tokens for result in results] == [expected[1:stop] for stop in (2, 3, 4, 5, 2)]
    assert all([scores.tokens[0, 0] for scores in result.scores] == result.tokens for result in results)
    assert counts["compiles"] == 0


@pytest.mark.parametrize(
    ("text", "expected"),
    [("abcXYZbcQQabc", "XYZ"), ("abXYZabUVWab", "UVW"), ("xyabab", "aba"), ("abXb", ""), ("a", "")],
)
def test_drafts_follow_the_longest_and_latest_match(text, expected):
    assert bytes(ngram_drafts(list(text.encode()), 3, 2, 4)).decode() == expected


def test_weights_change_and_sleep_without_a_compile(runner):
    weights, head, expected = (
        Weights(runner.model),
        runner.model.head,
        greedy_on_cpu(chunks_of([9], [Sampling()])[0], 3),
    )

    def tokens():
        return generate(runner, chunks_of([9], [Sampling()]), 3)[0]

    held = torch.tpu.memory_allocated()
    with counting() as counts:
        with weights.updating():
            head.bias.data[7:8].copy_(torch.tensor([99.0]))
        assert tokens() == [7] * 3
        with pytest.raises(RuntimeError, match="size"), weights.updating():
            head.bias.data.zero_()
            head.weight.data.copy_(torch.zeros(3))
        runner.free_caches()
        weights.release(keeps_parameters=True)
        freed = held - torch.tpu.memory_allocated()
        with pytest.raises(RuntimeError, match="Wake the engine"):
            tokens()
        weights.restore()
        runner.make_caches()
        assert tokens() == [7] * 3
        weights.release(keeps_parameters=False)
        weights.restore()
        with weights.updating():
            runner.model.load_state_dict(MODEL.state_dict())
        assert tokens() == expected
    assert freed == sum(x.nbytes for x in MODEL.parameters()) + LIMITS.pages * PAGE * 2 * 16 * 4
    assert counts["compiles"] == counts["traces"] == 0


def test_an_update_may_derive_one_weight_from_another():
    model = torch.nn.BatchNorm1d(4).to("tpu")
    weights = Weights(model)

    def load(values):
        model.weight.data[:] = values
        model.running_mean.copy_(model.weight.data).add_(1).mul_(2)
        torch.add(model.weight.data, 1, out=model.running_var)
        model.bias.data[2:] -= model.weight.data[2:] * 3
        model.bias.data[[1, 0]] = values[2:]

    with counting() as counts:
        with weights.updating():
            load(torch.arange(4.0))
        with pytest.raises(ZeroDivisionError), weights.updating():
            load(torch.ones(4))
            raise ZeroDivisionError
        state = [x.tolist() for x in (model.weight, model.running_mean, model.running_var, model.bias)]
    assert state == [[0, 1, 2, 3], [2, 4, 6, 8], [1, 2, 3, 4], [3, 2, -6, -9]]
    assert counts["traces"] == 0


def test_a_page_outside_the_cache_is_an_error(runner):
    with pytest.raises(IndexError, match="outside the 128"):
        runner.launch([Chunk([1], [], range(1), [128], Sampling())])


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p", "joint", "kept"),
    [
        (1, 0, 1, 0, False, 6),
        (2, 3, 1, 0, False, 3),
        (1, 0, 0.7, 0, False, 3),
        (1, 0, 1e-9, 0, False, 1),
        (1, 0, 1, 0.2, False, 4),
        (1, 3, 0.7, 0, False, 2),
        (1, 3, 0.7, 0, True, 3),
    ],
)
def test_draws_follow_the_filtered_distribution(temperature, top_k, top_p, min_p, joint, kept):
    draws, shares = 4000, torch.tensor([0.1, 0.4, 0.04, 0.25, 0.06, 0.15])
    integers = torch.tensor([[-1, top_k, 0, i % 50, i // 50] for i in range(draws)], dtype=torch.int32).T
    floats = torch.tensor([temperature, top_p, min_p, 1.0, 0, 0])[:, None].expand(6, draws)
    tensors = shares.log().expand(draws, 6), torch.zeros(1, 6, dtype=torch.int32), torch.zeros(1, 6), integers, floats
    counts = SAMPLE(*(x.contiguous().to("tpu") for x in tensors), joint)[0].cpu().bincount(minlength=6)
    weights = shares ** (1 / temperature) * (shares >= shares.topk(kept).values[-1])
    assert (counts > 0).tolist() == (weights > 0).tolist()
    torch.testing.assert_close(counts / draws, weights / weights.sum(), atol=2 / math.sqrt(draws), rtol=0)


@pytest.mark.parametrize(("visible", "own"), [({}, "1"), ({"TPU_VISIBLE_CHIPS": "2,3"}, "3")])
def test_a_replica_sees_only_its_own_chip(monkeypatch, visible, own):
    monkeypatch.setattr(machine._startup, "chips", lambda: ["v6e"] * 4)
    monkeypatch.setattr(machine, "os", types.SimpleNamespace(environ=dict(visible)))
    machine.take_chip(1)
    assert machine.os.environ == {"LOCAL_RANK": "1", "TPU_VISIBLE_CHIPS": own}


@pytest.mark.parametrize(("engine", "later"), [("vllm", "0.36.1"), ("sglang", "0.5.24")])
def test_an_untested_engine_version_is_a_warning(tmp_path, monkeypatch, engine, later):
    (folder := tmp_path / f"{engine}-{later}.dist-info").mkdir()
    (folder / "METADATA").write_text(f"Name: {engine}\nVersion: {later}\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.warns(RuntimeWarning, match=f"is for {engine}>=.*, and {engine} {later} is installed"):
        runpy.run_module(f"torch_tpu.integrations._{engine}.__init__")


@pytest.mark.skipif(_torch_tpu_chips.find_chips(), reason="chips make the plugins active")
def test_the_plugins_are_inactive_and_light_unless_the_device_is_wanted():
    run_script(
        """
        import os, sys
        from _torch_tpu_autoload import sglang_platform, vllm_platform

        assert vllm_platform() is sglang_platform() is None
        os.environ["TORCH_TPU_PLATFORM"] = "cpu"
        assert vllm_platform() and sglang_platform()
        assert not {"torch", "torch_tpu", "jax"} & set(sys.modules)
        """,
        TORCH_TPU_PLATFORM=None,
    )
