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

import torch_tpu

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Without these, an engine connects a socket to an outside address to learn its own, and reports its use.
LOOPBACK = {
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
}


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
        self.python = Path(os.environ[f"SERVING_ENV_{self.name.upper()}"], "bin", "python")

    @contextlib.contextmanager
    def _process(self, arguments, log, **variables):
        # This checkout's package comes before the one in the environment, and nothing else of ours does.
        variables = os.environ | LOOPBACK | {"PYTHONPATH": str(Path(torch_tpu.__file__).parents[1])} | variables
        command = [self.python, *map(str, arguments)]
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
    def serving(self, **limits):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        command = [*self.command(**limits).split(), "--dtype", "float32", "--host", "127.0.0.1", "--port", port]
        with self._process(command, None, VLLM_SERVER_DEV_MODE="1") as self.process:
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
    OFFLINE = """
        import vllm

        engine = vllm.LLM(given["model"], dtype=given["dtype"], max_num_seqs=4, max_num_batched_tokens=given["step"],
                          kv_cache_memory_bytes=1 << 21, **given["options"])
        before = engine.collective_rpc("tpu_metrics")
        prompts = [{"prompt_token_ids": prompt} for prompt in given["prompts"]]
        replies = engine.generate(prompts, vllm.SamplingParams(temperature=0, max_tokens=8, ignore_eos=True))
        tokens = [list(reply.outputs[0].token_ids) for reply in replies]
        result = dict(tokens=tokens, before=before, after=engine.collective_rpc("tpu_metrics"))
    """
    CONFIGURE = (
        "import vllm; configure = lambda **options: vllm.EngineArgs(given['model'], **options).create_engine_config()"
    )
    REFUSED = {
        "quantization=fp8": {"quantization": "fp8"},
        "speculative_config": {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}},
        "lora_config": {"enable_lora": True},
        "kv_cache_dtype=fp8": {"kv_cache_dtype": "fp8"},
        "pipeline_parallel_size=2": {"pipeline_parallel_size": 2},
        "cpu_offload_gb": {"cpu_offload_gb": 1},
        "dtype=torch.float16": {"dtype": "float16"},
    }

    def command(self, length, cache, step, running):
        return (
            f"-m vllm.entrypoints.cli.main serve {MODEL} --max-model-len {length} "
            f"--num-gpu-blocks-override {cache // 16} "
            f"--max-num-batched-tokens {step} --max-num-seqs {running} --enable-prompt-tokens-details"
        )

    def complete(self, prompt, count, *, logprobs=False, regex=None, **sampling):
        body = {"prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": not regex, **sampling}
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

    def preemptions(self):
        return self.gauge("num_preemptions_total")

    def is_idle(self):
        return self.gauge("kv_cache_usage_perc") == self.gauge("num_requests_running") == 0


class Sglang(Engine):
    name = "sglang"
    penalizes_prompt = False
    OFFLINE = """
        import sglang

        engine = sglang.Engine(model_path=given["model"], dtype=given["dtype"], max_running_requests=4,
                               chunked_prefill_size=given["step"], max_total_tokens=1024, **given["options"])
        metrics = lambda: [state["tpu_metrics"] for state in engine.get_server_info()["internal_states"]]
        before = metrics()
        sampling = dict(temperature=0, max_new_tokens=8, ignore_eos=True)
        replies = engine.generate(input_ids=given["prompts"], sampling_params=sampling)
        result = dict(tokens=[reply["output_ids"] for reply in replies], before=before, after=metrics())
    """
    CONFIGURE = (
        "from sglang.srt.server_args import ServerArgs; "
        "configure = lambda **options: ServerArgs(model_path=given['model'], **options).resolve_once()"
    )
    REFUSED = {
        "quantization=fp8": {"quantization": "fp8"},
        "speculative_algorithm=NGRAM": {"speculative_algorithm": "NGRAM"},
        "enable_lora=True": {"enable_lora": True},
        "kv_cache_dtype=fp8_e5m2": {"kv_cache_dtype": "fp8_e5m2"},
        "tp_size=2": {"tp_size": 2},
        "enable_hierarchical_cache=True": {"enable_hierarchical_cache": True},
        "dtype=torch.float16": {"dtype": "float16"},
    }
    _retractions = 0

    def command(self, length, cache, step, running):
        return (
            f"-m sglang.launch_server --model-path {MODEL} --context-length {length} --max-total-tokens {cache} "
            f"--chunked-prefill-size {step} --max-running-requests {running} --schedule-conservativeness 0.01"
        )

    def complete(self, prompt, count, *, logprobs=False, seed=None, **sampling):
        sampling = {"max_new_tokens": count, "temperature": 0, "ignore_eos": "regex" not in sampling} | sampling
        body = {"input_ids": prompt, "sampling_params": sampling | {"sampling_seed": seed}}
        body |= {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2} if logprobs else {}
        reply = self.post("/generate", body).json()
        info = reply["meta_info"]
        self._retractions += info["num_retractions"]
        new, old = ([row[0] for row in info.get(f"{kind}_token_logprobs", ())] for kind in ("output", "input"))
        return Reply(reply["output_ids"], reply["text"], info["cached_tokens"], new, old[1:])

    def ask_for_what_is_unsupported(self):
        self.post("/generate", {"text": "a", "return_logprob": True, "token_ids_logprob": [5]})

    def metrics(self):
        return requests.get(f"{self.url}/server_info", timeout=600).json()["internal_states"][0]["tpu_metrics"]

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
