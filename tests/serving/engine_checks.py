"""Each engine against Transformers on the CPU. engines_test.py runs this file where there is only loopback."""

import json
import random

import pytest
import requests
import torch

from tests.serving.engines import ENGINES, MODEL, PREEMPTS, wait_until
from tests.serving.reference import SHORT_PROMPTS, greedy, load, offline, save, together, tokenizer

LENGTH, CACHE, STEP, RUNNING = 256, 512, 32, 16
PROMPTS = [
    "Hello",
    "The capital of France is",
    "def fibonacci(n):\n    if n < 2:",
    "Once upon a time, in a village at the foot of a mountain, there lived",
    "List three uses of copper, and say for each one why another metal would not do as well:",
    "1, 1, 2, 3, 5, 8, 13, 21, 34, 55,",
    "Dear committee,\n\nI am writing to ask for more time for the bridge. The river rose twice in March, and both "
    "times it carried away the scaffolding. We have",
    "Water boils at a lower temperature on a mountain than at sea level. " * 3 + "The reason for this is that",
]


@pytest.fixture(scope="module", params=ENGINES)
def engine(request):
    return ENGINES[request.param]()


@pytest.fixture(scope="module")
def prompts():
    return [tokenizer().encode(text) for text in PROMPTS]


@pytest.fixture(scope="module")
def expected(prompts):
    return [greedy(prompt, 56) for prompt in prompts]


class TestServer:
    @pytest.fixture(scope="class")
    def server(self, engine):
        with engine.serving(variables=PREEMPTS, length=LENGTH, cache=CACHE, step=STEP, running=RUNNING):
            warm = engine.metrics()
            yield engine
            end = engine.metrics()
        assert (end["traces"], end["disk_hits"], end["cpu_fallbacks"]) == (warm["traces"], warm["disk_hits"], 0)

    def test_eight_prompts_together_some_of_them_in_chunks(self, server, prompts, expected):
        assert len({len(prompt) for prompt in prompts}) == 8 and len(prompts[-1]) > STEP
        assert together(lambda prompt: server.complete(prompt, 16).tokens, prompts) == [x[:16] for x in expected]

    def test_a_prefix_cache_hit(self, server, prompts, expected):
        server.complete(prompts[-1], 1)
        reply = server.complete(prompts[-1] + expected[-1][:5], 8)
        assert reply.cached >= 48
        assert reply.tokens == expected[-1][5:13]

    def test_preemption_changes_no_token(self, server, prompts, expected):
        before = server.preemptions()
        assert together(lambda prompt: server.complete(prompt, 56).tokens, prompts) == expected
        assert server.preemptions() > before

    def test_the_openai_client_streams_a_chat(self, server):
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        script = """
            import openai

            client = openai.OpenAI(base_url=given["url"] + "/v1", api_key="none")
            options = dict(model=given["model"], messages=given["messages"], temperature=0, max_tokens=6)
            result = [x.choices[0].delta.content for x in client.chat.completions.create(stream=True, **options)]
        """
        pieces = server.run(script, {"url": server.url, "model": MODEL, "messages": messages})
        prompt = tokenizer().apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        pieces = [piece for piece in pieces if piece]
        assert len(pieces) > 1
        assert "".join(pieces) == tokenizer().decode(greedy(prompt, 6))

    def test_a_stop_string(self, server, prompts, expected):
        text, stop = tokenizer().decode(expected[3]), tokenizer().decode(expected[3][4:6])
        assert server.complete(prompts[3], 16, stop=[stop]).text == text[: text.index(stop)]

    def test_seeds_and_filters(self, server, prompts, expected):
        def draw(options):
            return server.complete(prompts[3], 8, temperature=1.5, **options).tokens

        alone = draw({"seed": 1})
        same, other, *narrow = together(draw, [{"seed": 1}, {"seed": 2}, {"top_k": 1}, {"top_p": 1e-3}, {"min_p": 1}])
        assert alone == same != other
        assert narrow == [expected[3][:8]] * 3

    def test_penalties_and_a_bias(self, server, prompts, expected):
        prompt = prompts[5]

        def repetition(logits, output):
            seen = list({*output, *(prompt if server.penalizes_prompt else ())})
            logits[seen] = torch.where(logits[seen] > 0, logits[seen] / 1.8, logits[seen] * 1.8)
            return logits

        def additive(logits, output):
            counts = torch.tensor(output, dtype=torch.int64).bincount(minlength=len(logits))
            logits[expected[5][1]] -= 50
            return logits - 1.5 * counts - 2 * (counts > 0)

        cases = [
            {"repetition_penalty": 1.8},
            {"frequency_penalty": 1.5, "presence_penalty": 2, "logit_bias": {expected[5][1]: -50}},
        ]
        wanted = [greedy(prompt, 12, adjust=adjust) for adjust in (repetition, additive)]
        assert expected[5][:12] not in wanted
        assert together(lambda options: server.complete(prompt, 12, **options).tokens, cases) == wanted

    def test_log_probabilities(self, server, prompts, expected):
        tokens = torch.tensor(prompts[-1] + expected[-1][:4])
        with torch.no_grad():
            wanted = load(MODEL)(tokens[None, :-1]).logits[0].log_softmax(1).gather(1, tokens[1:, None]).flatten()
        reply = server.complete(prompts[-1], 4, logprobs=True)
        # A log-probability has the absolute rounding error of the large logits behind it, however small it is itself.
        torch.testing.assert_close(torch.tensor(reply.prompt_logprobs + reply.logprobs), wanted, atol=1e-3, rtol=0)

    def test_a_grammar(self, server, prompts):
        assert server.complete(prompts[1], 12, regex="(Rome|Oslo)!").text in ("Rome!", "Oslo!")

    def test_bad_requests_get_errors_and_the_server_goes_on(self, server, prompts, expected):
        with pytest.raises(requests.HTTPError, match="^400 .*context length"):
            server.complete([5] * (LENGTH + 1), 1)
        for token in (-1, 49152):
            with pytest.raises(requests.HTTPError, match="^400"):
                server.complete([5, token], 1)
        with pytest.raises(requests.HTTPError, match="^400 .*Not supported on the tpu device: .*logprob"):
            server.ask_for_what_is_unsupported()
        assert server.complete(prompts[0], 2).tokens == expected[0][:2]

    def test_a_client_that_hangs_up_frees_its_pages(self, server, prompts, expected):
        before = server.metrics()["executions"]
        body = {"model": MODEL, "prompt": "Hello", "max_tokens": 250, "ignore_eos": True, "stream": True}
        with server.post("/v1/completions", body, stream=True) as response:
            next(response.iter_lines())
        wait_until(server.is_idle, 300)
        assert server.metrics()["executions"] - before < 200
        assert server.complete(prompts[0], 2).tokens == expected[0][:2]

    def test_200_requests_from_16_clients_compile_nothing_and_memory_stays_flat(self, server):
        draw = random.Random(0)
        cases = [
            (
                draw.choices(
                    range(49152), k=draw.choice([draw.randint(1, 12), draw.randint(1, 12), draw.randint(1, 70)])
                ),
                draw.randint(1, 6),
                draw.choice([{}, {}, {"temperature": 1, "top_p": 0.9}, {"frequency_penalty": 1}, {"logprobs": True}]),
            )
            for _ in range(200)
        ]

        def count(case):
            return len(server.complete(case[0], case[1], **case[2]).tokens)

        before = server.metrics()
        counts = together(count, cases[:50])
        resident = server.resident_bytes()
        counts += together(count, cases[50:])
        after, grown = server.metrics(), server.resident_bytes() - resident
        print(f"Before: {before}\nAfter: {after}\nResident memory grew by {grown:,} bytes from {resident:,}.")
        assert counts == [case[1] for case in cases]
        assert (after["compiles"], after["traces"]) == (before["compiles"], before["traces"])
        assert after["memory_allocated"] - before["memory_allocated"] < 1 << 20
        assert grown < resident / 20


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """Its heads are as wide as the Pallas kernel needs."""
    return save(tmp_path_factory.mktemp("qwen"), "qwen3", head_dim=128)


def test_qwen3_offline_and_a_second_start_compiles_nothing(engine, qwen, tmp_path):
    for is_first in (True, False):
        run = offline(engine, qwen, step=32, TORCH_TPU_CACHE_DIR=str(tmp_path))
        tokens, (metrics,) = run["tokens"], run["after"]
        assert tokens == [greedy(prompt, 8, qwen) for prompt in SHORT_PROMPTS]
        assert (metrics["compiles"] > 0, metrics["disk_hits"] == 0) == (is_first, is_first)


@pytest.mark.parametrize("how", ["EMULATE", pytest.param("VERIFY_TARGET", marks=pytest.mark.libtpu)])
def test_bfloat16_chooses_near_the_best_and_its_programs_suit_a_v6e(engine, qwen, how):
    variables = {f"TORCH_TPU_{how}": "v6e", "TORCH_TPU_CACHE_DIR": ""}
    run = offline(engine, qwen, dtype="bfloat16", **variables)
    outputs, (metrics,) = run["tokens"], run["after"]
    assert metrics["compiles"] > 0 and metrics["verified"] == metrics["compiles"] * (how == "VERIFY_TARGET")
    for prompt, output in zip(SHORT_PROMPTS, outputs, strict=True):
        logits = load(qwen)(torch.tensor([prompt + output[:-1]])).logits[0, -8:]
        # The best logits are near 4, where a step of bfloat16 is 1/64; a token at random would lose about 3.
        assert (logits.max(1).values - logits[range(8), output]).max() < 0.1


def test_tensor_parallelism(engine, qwen):
    run = offline(engine, qwen, engine.TWO_RANKS)
    tokens, ranks = run["tokens"], run["after"]
    assert tokens == [greedy(prompt, 8, qwen) for prompt in SHORT_PROMPTS]
    whole = sum(parameter.nbytes for parameter in load(qwen).parameters())
    assert len(ranks) == (2 if engine.reports_every_rank else 1)
    assert all(rank["memory_allocated"] < 0.75 * whole for rank in ranks)


def test_unsupported_options_are_refused_by_name(engine, qwen):
    script = f"""
        {engine.CONFIGURE}
        result = {{}}
        for name, options in given["cases"].items():
            try:
                configure(**options)
            except Exception as error:
                result[name] = str(error)
    """
    errors = engine.run(script, {"model": qwen, "cases": engine.REFUSED})
    for name in engine.REFUSED:
        assert f"Not supported on the tpu device: {name}" in errors[name]


def test_a_checkpoint_quantised_outside_its_config_is_refused(engine, tmp_path):
    """ModelOpt saves one. SGLang's Llama would take its codes for weights, and only warn of the scales."""
    model = save(tmp_path, "llama")
    described = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": None}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(described))
    script = f"""
        {engine.CONFIGURE}
        try:
            result = configure() and "It was accepted."
        except Exception as error:
            result = str(error)
    """
    assert "Not supported on the tpu device: quantization=modelopt" in engine.run(script, {"model": model})
