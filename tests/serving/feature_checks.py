"""Each feature of each engine against the CPU. engines_test.py runs this file where there is only loopback."""

import copy
import random
from pathlib import Path

import pytest
import requests
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.serving.engines import EMBEDDER, ENGINES, MODEL, PREEMPTS, RERANKER, wait_until
from tests.serving.reference import (
    QUICK,
    SHORT_PROMPTS,
    SIZES,
    assert_greedy,
    greedy,
    load,
    offline,
    save,
    save_adapter,
    together,
    tokenizer,
)

# An emulated chip has a chip's buckets, and lowers each program for that chip too.
ON_V6E = {"TORCH_TPU_EMULATE": "v6e"}
TEXTS = ["Hi.", "Copper carries current well.", "The river rose twice in March, and took the bridge. " * 12, "A wire."]


@pytest.fixture(scope="module", params=ENGINES)
def engine(request):
    return ENGINES[request.param]()


WINDOW = {"sliding_window": 12}
FAMILIES = {
    "qwen3_moe": {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": False},
    "mixtral": {"num_local_experts": 4},
    "gemma2": WINDOW
    | {
        "hidden_act": "gelu_pytorch_tanh",
        "head_dim": 32,
        "query_pre_attn_scalar": 8,
        "attn_logit_softcapping": 1.5,
        "final_logit_softcapping": 4.0,
    },
    "gemma3_text": WINDOW | {"head_dim": 32, "layer_types": ["sliding_attention", "full_attention"]},
    "mistral": WINDOW,
    "phi": {"intermediate_size": 256, "num_key_value_heads": 4},
    "phi3": {},
    "qwen2": {},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_of_models(engine, family, tmp_path):
    model = save(tmp_path, family, **FAMILIES[family])
    assert_greedy(offline(engine, model, **ON_V6E), load(model))


def test_experts_on_two_ranks(engine, tmp_path):
    model = save(tmp_path, "qwen3_moe", **FAMILIES["qwen3_moe"])
    assert_greedy(offline(engine, model, engine.TWO_RANKS), load(model))


def quantize(engine, folder, form, source=MODEL, **options):
    script = f"""
        import runpy
        result = runpy.run_path({str(Path(__file__).with_name("quantizers.py"))!r})["make"](**given)
    """
    engine.run(script, {"source": source, "layers": 2, "form": form, "folder": str(folder), **options})
    return str(folder / "quantized"), str(folder / "plain")


# The most that a format may take of bfloat16's memory.
SHARES = {"W8A8": 0.55, "FP8": 0.55, "fp8_blocks": 0.55, "gptq8": 0.55, "W4A16_ASYM": 0.3, "awq": 0.3, "gptq4": 0.3}


@pytest.mark.parametrize(("form", "share"), SHARES.items())
def test_a_quantised_checkpoint(engine, tmp_path, form, share):
    quantized, plain = quantize(engine, tmp_path, form)
    run = offline(engine, quantized, **ON_V6E)
    assert_greedy(run, load(plain))
    linear = sum(x.numel() for x in load(plain).model.layers.parameters() if x.ndim == 2)
    others = sum(x.nbytes for x in load(plain).parameters()) - 4 * linear
    held = run["after"][0]["parameter_bytes"] - others
    print(f"{form}: {held / (2 * linear):.3f} of bfloat16")
    assert held < share * 2 * linear


def test_a_float8_cache_with_the_checkpoints_scales(engine, tmp_path):
    scales = [(2**-5, 2**-9), (2**-4, 2**-7)]
    quantized, plain = quantize(engine, tmp_path, "FP8_DYNAMIC", cache_scales=scales)
    run = offline(engine, quantized, prompts=SHORT_PROMPTS[:3], **ON_V6E)

    class Cache(transformers.DynamicCache):
        def update(self, keys, values, layer, *_, **__):
            pairs = zip((keys, values), scales[layer], strict=True)
            return [(x / by).clamp(-448, 448).to(torch.float8_e4m3fn).float() * by for x, by in pairs]

    assert_greedy(run, load(plain), past_key_values=Cache())
    with pytest.raises(AssertionError):
        assert_greedy(run, load(plain))


def test_quantised_weights_and_an_adapter_on_two_ranks(engine, tmp_path):
    """Each rank has half of a group of the attention's output matrix, and both have the one KV head."""
    quantized, plain = quantize(
        engine, tmp_path, "awq", save(tmp_path / "source", "llama", num_attention_heads=2, num_key_value_heads=1)
    )
    adapter = save_adapter(tmp_path / "adapter", plain, 0)
    assert_greedy(offline(engine, quantized, engine.TWO_RANKS | engine.ADAPTERS, adapter=adapter), load(plain, adapter))


def test_drafts_change_no_token_and_save_steps(engine, tmp_path):
    """A small model with a small vocabulary soon repeats itself."""
    model, prompts = save(tmp_path, "llama", vocab_size=256, initializer_range=0.02), SHORT_PROMPTS[:3]
    run = offline(engine, model, engine.DRAFTS, prompts=prompts, count=80, **ON_V6E)
    assert_greedy(run, load(model))
    steps = run["after"][0]["executions"] - run["before"][0]["executions"]
    print(f"80 tokens took {steps} steps.")
    assert steps < 70


def test_two_replicas(engine, tmp_path):
    model = save(tmp_path, "llama")
    with engine.serving(model, engine.TWO_REPLICAS, QUICK, length=128, cache=512, step=16, running=4):
        replies = together(lambda prompt: engine.complete(prompt, 8).tokens, SHORT_PROMPTS * 4)
        assert replies == [greedy(prompt, 8, model) for prompt in SHORT_PROMPTS] * 4
        assert engine.busy_replicas() == 2


def embed(engine, texts):
    script = """
        import openai

        client = openai.OpenAI(base_url=given["url"] + "/v1", api_key="none")
        result = [x.embedding for x in client.embeddings.create(model=given["model"], input=given["texts"]).data]
    """
    before = engine.metrics()
    vectors = torch.tensor(engine.run(script, {"url": engine.url, "model": engine.model, "texts": texts}))
    assert (engine.metrics()["traces"], engine.metrics()["cpu_fallbacks"]) == (before["traces"], 0)
    return vectors


def test_embeddings_of_an_encoder(engine):
    import sentence_transformers

    with engine.serving(EMBEDDER, engine.POOLING, QUICK | ON_V6E, length=160, cache=2048, step=160, running=3):
        vectors = embed(engine, TEXTS)
    expected = sentence_transformers.SentenceTransformer(EMBEDDER, device="cpu").encode(TEXTS, convert_to_tensor=True)
    torch.testing.assert_close(vectors, expected, atol=1e-5, rtol=0)


def test_embeddings_of_a_decoder_in_chunks(engine, tmp_path):
    model = save(tmp_path, "qwen3")
    with engine.serving(model, engine.POOLING, QUICK | ON_V6E, length=128, cache=512, step=16, running=4):
        vectors = embed(engine, SHORT_PROMPTS)
    last = torch.stack([load(model).model(torch.tensor([x])).last_hidden_state[0, -1] for x in SHORT_PROMPTS])
    torch.testing.assert_close(vectors, torch.nn.functional.normalize(last), atol=1e-5, rtol=0)


def test_reranking(engine):
    import sentence_transformers

    query = "Which metal is good for wires?"
    with engine.serving(RERANKER, engine.POOLING, QUICK | ON_V6E, length=160, cache=2048, step=160, running=3):
        scores = engine.rerank(query, TEXTS)
    expected = sentence_transformers.CrossEncoder(RERANKER, device="cpu").predict([(query, text) for text in TEXTS])
    torch.testing.assert_close(torch.tensor(scores), torch.from_numpy(expected), atol=1e-4, rtol=0)


class TestAdaptersAndTraining:
    @pytest.fixture(scope="class")
    def model(self, tmp_path_factory):
        return save(tmp_path_factory.mktemp("model"), "llama", vocab_size=1024)

    @pytest.fixture(scope="class")
    def adapters(self, model, tmp_path_factory):
        kinds = {
            "all": {},
            "some": {"r": 4, "lora_alpha": 16, "target_modules": ["q_proj", "v_proj"], "use_rslora": True},
            "uneven": {"rank_pattern": {"up_proj": 2}, "alpha_pattern": {"layers.1.mlp.down_proj": 32}},
        }
        return {x: save_adapter(tmp_path_factory.mktemp(x), model, i, **kinds[x]) for i, x in enumerate(kinds)}

    @pytest.fixture(scope="class")
    def server(self, engine, model, adapters):
        variables = QUICK | ON_V6E | PREEMPTS
        with engine.serving(model, engine.FOR_TRAINING, variables, length=128, cache=256, step=16, running=8):
            warm = engine.metrics()
            for name, path in adapters.items():
                engine.load_adapter(name, path)
            yield engine
            end = engine.metrics()
        assert (end["traces"], end["compiles"], end["cpu_fallbacks"]) == (warm["traces"], warm["compiles"], 0)

    def test_more_adapters_at_once_than_there_are_slots(self, server, model, adapters):
        cases = [(prompt, name) for prompt in SHORT_PROMPTS[1:4] for name in (None, *adapters)]
        expected = [greedy(prompt, 8, model, adapter=adapters.get(name)) for prompt, name in cases]
        assert len(set(map(tuple, expected))) == len(cases)
        assert together(lambda case: server.complete(case[0], 8, adapter=case[1]).tokens, cases) == expected

    def test_an_adapter_is_dropped_and_its_name_given_to_another(self, server, model, adapters):
        for path in (adapters["all"], adapters["some"]):
            server.load_adapter("passing", path)
            assert server.complete([5, 6], 8, adapter="passing").tokens == greedy([5, 6], 8, model, adapter=path)
            server.drop_adapter("passing")

    def test_bad_adapters_get_errors_and_the_server_goes_on(self, server, model, tmp_path):
        cases = {
            "rank 16, but max_lora_rank is 8": save_adapter(tmp_path / "wide", model, 0, r=16),
            "adapters with use_dora": save_adapter(tmp_path / "dora", model, 0, use_dora=True),
            "is not a LoRA adapter": model,
        }
        for message, path in cases.items():
            with pytest.raises(requests.HTTPError, match=message):
                server.load_adapter("bad", path)
        assert server.complete([5, 6], 4).tokens == greedy([5, 6], 4, model)

    def test_500_requests_with_adapters_cancellations_and_preemption(self, server, model, adapters):
        draw, names = random.Random(0), [None, *adapters]
        kinds = [
            (draw.choices(range(1024), k=draw.randint(1, 40)), draw.randint(1, 40), draw.choice(names))
            for _ in range(40)
        ]
        expected = [greedy(prompt, count, model, adapter=adapters.get(name)) for prompt, count, name in kinds]
        cases = [None if draw.random() < 0.1 else draw.randrange(len(kinds)) for _ in range(500)]

        def send(case):
            if case is not None:
                return server.complete(*kinds[case][:2], adapter=kinds[case][2]).tokens
            body = {"model": model, "prompt": [5], "max_tokens": 120, "ignore_eos": True, "stream": True}
            with server.post("/v1/completions", body, stream=True) as response:
                next(response.iter_lines())

        before, preemptions = server.metrics(), server.preemptions()
        replies = together(send, cases[:100])
        resident = server.resident_bytes()
        replies += together(send, cases[100:])
        wait_until(server.is_idle, 300)
        after, grown = server.metrics(), server.resident_bytes() - resident
        preemptions, on_device = (
            server.preemptions() - preemptions,
            after["memory_allocated"] - before["memory_allocated"],
        )
        print(f"{cases.count(None)} cancelled, {preemptions} preempted. Grown: {on_device} on tpu, {grown} resident.")
        assert replies == [None if case is None else expected[case] for case in cases]
        assert preemptions > 0 and after["traces"] == before["traces"]
        assert on_device < 1 << 16 and grown < resident / 20

    def test_new_weights_and_sleep(self, server, model, adapters, tmp_path):
        other, prompt = save(tmp_path, "llama", seed=1, vocab_size=1024), SHORT_PROMPTS[3]
        server.update_weights(other)
        assert server.complete(prompt, 8).tokens == greedy(prompt, 8, other) != greedy(prompt, 8, model)
        awake = server.metrics()
        server.sleep()
        freed = awake["memory_allocated"] - server.metrics()["memory_allocated"]
        cache = 256 * 2 * 2 * 32 * 4
        assert freed >= awake["parameter_bytes"] + cache
        server.wake()
        if server.name == "vllm":  # It has dropped the weights.
            server.update_weights(None)
        assert server.complete(prompt, 8).tokens == greedy(prompt, 8, other)
        server.update_weights(model)
        assert server.complete(prompt, 8, adapter="all").tokens == greedy(prompt, 8, model, adapter=adapters["all"])


@pytest.mark.parametrize("engine", ["sglang"], indirect=True)
def test_new_weights_from_tensors(engine, tmp_path):
    """SGLang's Gemma computes with each norm's weight as it loads it."""
    models = [save(tmp_path / str(i), "gemma2", seed=i, vocab_size=1024, **FAMILIES["gemma2"]) for i in range(3)]
    script = """
        import sglang
        from safetensors.torch import load_file
        from sglang.srt.weight_sync.tensor_bucket import FlattenedTensorBucket

        engine = sglang.Engine(model_path=given["models"][0], dtype="float32", max_running_requests=4,
                               chunked_prefill_size=16, max_total_tokens=1024, context_length=128)
        traces = lambda: engine.get_server_info()["internal_states"][0]["tpu_metrics"]["traces"]
        before, result = traces(), []
        first, second = (list(load_file(f"{x}/model.safetensors").items()) for x in given["models"][1:])
        misshapen = first + [("model.norm.weight", first[0][1])]
        for tensors, form in (first, None), (second, "flattened_bucket"), (misshapen, None):
            if form:
                bucket = FlattenedTensorBucket(named_tensors=tensors)
                payload = {"flattened_tensor": bucket.get_flattened_tensor(), "metadata": bucket.get_metadata()}
                tensors = [sglang.srt.utils.MultiprocessingSerializer.serialize(payload)]
            engine.begin_weight_update()
            outcome = engine.update_weights_from_tensor(tensors, load_format=form)
            engine.end_weight_update()
            sampling = dict(temperature=0, max_new_tokens=8, ignore_eos=True)
            reply = engine.generate(input_ids=given["prompt"], sampling_params=sampling)
            result.append([*outcome, reply["output_ids"]])
        assert traces() == before
    """
    prompt = SHORT_PROMPTS[3]
    first, second, refused = engine.run(script, {"models": models, "prompt": prompt}, **QUICK | ON_V6E)
    expected = [greedy(prompt, 8, model) for model in models]
    assert len(set(map(tuple, expected))) == 3
    assert first[0] and second[0], (first, second)
    assert [(x[0], x[2]) for x in (first, second, refused)] == [
        (True, expected[1]),
        (True, expected[2]),
        (False, expected[2]),
    ]
    assert "No weight was changed" in refused[1]


@pytest.mark.parametrize("encoder", ["clip", "siglip"])
@pytest.mark.parametrize("engine", ["vllm"], indirect=True)
def test_llava_sees_images(engine, encoder, tmp_path):
    torch.manual_seed(0)
    words = copy.deepcopy(tokenizer())
    words.add_special_tokens({"additional_special_tokens": ["<image>"]})
    has_class_token = encoder == "clip"
    strategy = {"vision_feature_select_strategy": "default" if has_class_token else "full"}
    vision = {"model_type": f"{encoder}_vision_model", "image_size": 32, "patch_size": 8, "num_hidden_layers": 3}
    vision |= {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    text = SIZES | {"model_type": "llama", "vocab_size": len(words), "architectures": ["LlamaForCausalLM"]}
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=text, image_token_index=len(words) - 1, image_seq_length=16, **strategy
    )
    model = transformers.LlavaForConditionalGeneration(config).eval()
    model.save_pretrained(tmp_path)
    # Published checkpoints have the names that Transformers 4 gave.
    saved = load_file(file := tmp_path / "model.safetensors")
    save_file(
        {name.replace("vision_tower.", "vision_tower.vision_model."): x.clone() for name, x in saved.items()}, file
    )
    if encoder == "clip":
        pictures = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    else:
        pictures = transformers.SiglipImageProcessorPil(size={"height": 32, "width": 32})
    processor = transformers.LlavaProcessor(
        pictures, words, patch_size=8, num_additional_image_tokens=int(has_class_token), **strategy
    )
    processor.save_pretrained(tmp_path)
    images = torch.randint(256, (2, 32, 32, 3), dtype=torch.uint8)
    cases = [
        ("What is <image> here?", [0]),
        ("What is <image> here?", [1]),
        ("<image> or <image>?", [1, 0]),
        ("Hello", []),
    ]
    script = """
        import numpy, PIL.Image, vllm

        limits = dict(max_num_seqs=4, max_num_batched_tokens=16, max_model_len=128, num_gpu_blocks_override=64)
        engine = vllm.LLM(given["model"], dtype="float32", limit_mm_per_prompt={"image": 2}, **limits)
        before = engine.collective_rpc("tpu_metrics")[0]["traces"]
        images = [PIL.Image.fromarray(numpy.array(x, numpy.uint8)) for x in given["images"]]
        prompts = [
            {"prompt": text, "multi_modal_data": {"image": [images[i] for i in shown]}} if shown else text
            for text, shown in given["cases"]
        ]
        sampling = vllm.SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=0)
        replies = [reply.outputs[0] for reply in engine.generate(prompts, sampling)]
        result = [[list(x.token_ids), [row[i].logprob for i, row in zip(x.token_ids, x.logprobs)]] for x in replies]
        assert engine.collective_rpc("tpu_metrics")[0]["traces"] == before
    """
    replies = engine.run(script, {"model": str(tmp_path), "images": images.tolist(), "cases": cases}, **QUICK | ON_V6E)
    assert replies[0] != replies[1]
    for (text, shown), (tokens, logprobs) in zip(cases, replies, strict=True):
        inputs = processor(text=text, images=[images[i].numpy() for i in shown] or None, return_tensors="pt")
        run = {"prompts": inputs["input_ids"].tolist(), "tokens": [tokens], "logprobs": [logprobs]}
        assert_greedy(run, model, pixel_values=inputs.get("pixel_values"))
