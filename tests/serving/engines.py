"""Starts vLLM or SGLang from its own environment, and gives both the same few calls."""

import contextlib
import dataclasses
import json
import os
import re
import signal
import socket
import subprocess
import tempfile
import textwrap
import time
from pathlib import Path

import psutil
import requests

from tools.engine_imports import stage_checkout

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
# Without these, an engine connects a socket to an outside address to learn its own, and reports its use.
LOOPBACK = {
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
}

# SGLang reserves all the room that a request with ignore_eos can need, so its cache never fills. This makes it preempt.
PREEMPTS = {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "25"}


@dataclasses.dataclass
class Reply:
    tokens: list
    text: str
    cached: int
    logprobs: list
    prompt_logprobs: list


class Engine:
    name: str

    def __init__(self):
        environment = Path(os.environ[f"SERVING_ENV_{self.name.upper()}"])
        self.python = environment / "bin/python"
        self._imports = tempfile.TemporaryDirectory()
        stage_checkout(environment, Path(self._imports.name))

    @contextlib.contextmanager
    def _process(self, arguments, log, **variables):
        variables = os.environ | LOOPBACK | {"PYTHONPATH": self._imports.name} | variables
        command = [self.python, "-P", *map(str, arguments)]
        process = subprocess.Popen(command, env=variables, stdout=log, stderr=log, process_group=0)
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def run(self, source, given=None, **variables):
        """Runs a script in the engine's environment. It reads `given`, and what it leaves in `result` is returned."""
        with tempfile.TemporaryDirectory() as folder:
            script, result = Path(folder, "script.py"), Path(folder, "result.json")
            body = f"import json\ngiven = {given!r}\n{textwrap.dedent(source)}\n"
            body += f"with open({str(result)!r}, 'w') as file: json.dump(result, file)"
            script.write_text("if __name__ == '__main__':\n" + textwrap.indent(body, "    "))
            with self._process([script], None, **variables) as process:
                process.wait(1800)
            return json.loads(result.read_text())

    @contextlib.contextmanager
    def serving(self, model=MODEL, options="", variables=None, **limits):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        command = f"{self.command(model, **limits)} {options} --dtype float32 --host 127.0.0.1 --port {port}".split()
        variables = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", **(variables or {})}
        self.model = model
        with self._process(command, None, **variables) as self.process:
            wait_until(self._is_up, 1800)
            yield self

    def _is_up(self):
        assert self.process.poll() is None, "the server has exited"
        with contextlib.suppress(requests.ConnectionError):
            return requests.get(f"{self.url}/health", timeout=600).ok

    def post(self, path, body, **options):
        response = requests.post(self.url + path, json=body, timeout=1800, **options)
        if not response.ok:
            raise requests.HTTPError(f"{response.status_code} {response.text}")
        return response

    def gauge(self, name):
        text = requests.get(f"{self.url}/metrics", timeout=600).text
        return sum(map(float, re.findall(rf"^{self.name}:{name}{{.*}} (\S+)$", text, re.MULTILINE)))

    def resident_bytes(self):
        server = psutil.Process(self.process.pid)
        return sum(process.memory_info().rss for process in [server, *server.children(recursive=True)])


class Vllm(Engine):
    name = "vllm"
    penalizes_prompt = True
    reports_every_rank = True
    TWO_RANKS = {"tensor_parallel_size": 2}
    ADAPTERS = {"enable_lora": True, "max_lora_rank": 8}
    DRAFTS = {
        "speculative_config": {
            "method": "ngram",
            "num_speculative_tokens": 3,
            "prompt_lookup_min": 2,
            "prompt_lookup_max": 4,
        }
    }
    FOR_TRAINING = "--enable-lora --max-lora-rank 8 --max-loras 2 --max-cpu-loras 4 --enable-sleep-mode"
    TWO_REPLICAS = "--data-parallel-size 2 --api-server-count 1"
    POOLING = "--runner pooling"
    OFFLINE = """
        import vllm

        limits = dict(max_num_seqs=4, max_num_batched_tokens=given["step"], max_model_len=128)
        engine = vllm.LLM(given["model"], dtype=given["dtype"], num_gpu_blocks_override=64, **limits | given["options"])
        before = engine.collective_rpc("tpu_metrics")
        prompts = [{"prompt_token_ids": prompt} for prompt in given["prompts"]]
        sampling = vllm.SamplingParams(temperature=0, max_tokens=given["count"], ignore_eos=True, logprobs=0)
        adapter = given["adapter"] and vllm.lora.request.LoRARequest("one", 1, given["adapter"])
        replies = [reply.outputs[0] for reply in engine.generate(prompts, sampling, lora_request=adapter)]
        tokens = [list(reply.token_ids) for reply in replies]
        logprobs = [[row[token].logprob for token, row in zip(x.token_ids, x.logprobs)] for x in replies]
        result = dict(tokens=tokens, logprobs=logprobs, before=before, after=engine.collective_rpc("tpu_metrics"))
    """
    CONFIGURE = (
        "import vllm; configure = lambda **options: vllm.EngineArgs(given['model'], **options).create_engine_config()"
    )
    REFUSED = {
        "quantization=fp8": {"quantization": "fp8"},
        "speculative decoding by ngram_gpu": {
            "speculative_config": {"method": "ngram_gpu", "num_speculative_tokens": 2}
        },
        "fully_sharded_loras": {"enable_lora": True, "fully_sharded_loras": True},
        "data parallelism with tensor parallelism": {"data_parallel_size": 2, "tensor_parallel_size": 2},
        "pipeline_parallel_size=2": {"pipeline_parallel_size": 2},
        "cpu_offload_gb": {"cpu_offload_gb": 1},
        "dtype=torch.float16": {"dtype": "float16"},
    }

    def command(self, model, length, cache, step, running):
        return (
            f"-m vllm.entrypoints.cli.main serve {model} --max-model-len {length} "
            f"--num-gpu-blocks-override {cache // 16} "
            f"--max-num-batched-tokens {step} --max-num-seqs {running} --enable-prompt-tokens-details"
        )

    def complete(self, prompt, count, *, logprobs=False, regex=None, adapter=None, **sampling):
        body = {"prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": not regex, **sampling}
        body |= {"model": adapter} if adapter else {}
        body |= {"logprobs": 2, "prompt_logprobs": 0} if logprobs else {}
        body |= {"structured_outputs": {"regex": regex}} if regex else {}
        reply = self.post("/v1/completions", body | {"return_token_ids": True}).json()
        (choice,), details = reply["choices"], reply["usage"]["prompt_tokens_details"] or {}
        scored = zip(prompt[1:], choice["prompt_logprobs"][1:], strict=True) if logprobs else ()
        return Reply(
            choice["token_ids"],
            choice["text"],
            details.get("cached_tokens", 0),
            logprobs and choice["logprobs"]["token_logprobs"],
            [row[str(token)]["logprob"] for token, row in scored],
        )

    def ask_for_what_is_unsupported(self):
        self.post("/v1/completions", {"prompt": "a", "logprobs": 1, "logprob_token_ids": [5]})

    def metrics(self):
        return self.post("/collective_rpc", {"method": "tpu_metrics"}).json()["results"][0]

    def load_adapter(self, name, path):
        self.post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": path})

    def drop_adapter(self, name):
        self.post("/v1/unload_lora_adapter", {"lora_name": name})

    def sleep(self):
        """It drops the weights."""
        self.post("/sleep?level=2", None)

    def wake(self):
        self.post("/wake_up", None)

    def update_weights(self, path):
        """With no path, it reads the last checkpoint again."""
        self.post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": path}})
        self.post("/reset_prefix_cache", None)

    def rerank(self, query, documents):
        results = self.post("/v1/rerank", {"query": query, "documents": documents}).json()["results"]
        return [x["relevance_score"] for x in sorted(results, key=lambda x: x["index"])]

    def busy_replicas(self):
        text = requests.get(f"{self.url}/metrics", timeout=600).text
        return sum(float(x) > 0 for x in re.findall(r"^vllm:generation_tokens_total{.*} (\S+)$", text, re.MULTILINE))

    def preemptions(self):
        return self.gauge("num_preemptions_total")

    def is_idle(self):
        return self.gauge("kv_cache_usage_perc") == self.gauge("num_requests_running") == 0


class Sglang(Engine):
    name = "sglang"
    penalizes_prompt = False
    reports_every_rank = False
    TWO_RANKS = {"tp_size": 2}
    ADAPTERS = {"enable_lora": True, "max_lora_rank": 8, "lora_target_modules": ["all"]}
    DRAFTS = {"speculative_algorithm": "NGRAM", "speculative_num_draft_tokens": 4}
    FOR_TRAINING = (
        "--enable-lora --max-lora-rank 8 --max-loras-per-batch 3 --lora-target-modules all --enable-memory-saver "
        "--skip-server-warmup"
    )
    TWO_REPLICAS = "--dp-size 2"
    POOLING = "--is-embedding"
    OFFLINE = """
        import sglang

        engine = sglang.Engine(model_path=given["model"], dtype=given["dtype"], max_running_requests=4,
                               chunked_prefill_size=given["step"], max_total_tokens=1024, context_length=128,
                               **given["options"])
        metrics = lambda: [state["tpu_metrics"] for state in engine.get_server_info()["internal_states"]]
        before = metrics()
        sampling = dict(temperature=0, max_new_tokens=given["count"], ignore_eos=True)
        adapter = given["adapter"] and engine.load_lora_adapter("one", given["adapter"]) and "one"
        replies = engine.generate(input_ids=given["prompts"], sampling_params=sampling, return_logprob=True,
                                  lora_path=adapter)
        logprobs = [[row[0] for row in reply["meta_info"]["output_token_logprobs"]] for reply in replies]
        tokens = [reply["output_ids"] for reply in replies]
        result = dict(tokens=tokens, logprobs=logprobs, before=before, after=metrics())
    """
    CONFIGURE = (
        "from sglang.srt.server_args import ServerArgs; "
        "configure = lambda **options: ServerArgs(model_path=given['model'], **options).resolve_once()"
    )
    REFUSED = {
        "quantization=fp8": {"quantization": "fp8"},
        "speculative_algorithm=EAGLE": {"speculative_algorithm": "EAGLE"},
        "enable_lora_overlap_loading=True": {"enable_lora_overlap_loading": True},
        "data parallelism with tensor parallelism": {"dp_size": 2, "tp_size": 2},
        "enable_hierarchical_cache=True": {"enable_hierarchical_cache": True},
        "dtype=torch.float16": {"dtype": "float16"},
    }
    _retractions = 0
    _replicas = frozenset()

    def command(self, model, length, cache, step, running):
        return (
            f"-m sglang.launch_server --model-path {model} --context-length {length} --max-total-tokens {cache} "
            f"--chunked-prefill-size {step} --max-running-requests {running}"
        )

    def complete(self, prompt, count, *, logprobs=False, seed=None, adapter=None, **sampling):
        sampling = {"max_new_tokens": count, "temperature": 0, "ignore_eos": "regex" not in sampling} | sampling
        body = {"input_ids": prompt, "sampling_params": sampling | {"sampling_seed": seed}, "lora_path": adapter}
        body |= {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2} if logprobs else {}
        reply = self.post("/generate", body).json()
        info = reply["meta_info"]
        self._replicas |= {info.get("dp_rank")} - {None}
        self._retractions += info["num_retractions"]
        new, old = ([row[0] for row in info.get(f"{kind}_token_logprobs", ())] for kind in ("output", "input"))
        return Reply(reply["output_ids"], reply["text"], info["cached_tokens"], new, old[1:])

    def ask_for_what_is_unsupported(self):
        self.post("/generate", {"text": "a", "return_logprob": True, "token_ids_logprob": [5]})

    def metrics(self):
        return requests.get(f"{self.url}/server_info", timeout=600).json()["internal_states"][0]["tpu_metrics"]

    def load_adapter(self, name, path):
        self.post("/load_lora_adapter", {"lora_name": name, "lora_path": path})

    def drop_adapter(self, name):
        self.post("/unload_lora_adapter", {"lora_name": name})

    def sleep(self):
        self.post("/release_memory_occupation", {})

    def wake(self):
        self.post("/resume_memory_occupation", {})

    def update_weights(self, path):
        self.post("/update_weights_from_disk", {"model_path": path})

    def rerank(self, query, documents):
        results = self.post("/v1/rerank", {"query": query, "documents": documents}).json()
        return [x["score"] for x in sorted(results, key=lambda x: x["index"])]

    def busy_replicas(self):
        return len(self._replicas)

    def preemptions(self):
        return self._retractions

    def is_idle(self):
        (load,) = requests.get(f"{self.url}/v1/loads", timeout=600).json()["loads"]
        return load["num_running_reqs"] == load["num_used_tokens"] == 0


ENGINES = {"vllm": Vllm, "sglang": Sglang}


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"{condition.__name__} was still false after {seconds} s"
        time.sleep(0.5)
