"""Sends 32 requests of mixed lengths to each engine's server, and then to Transformers' generate() on the device."""

import argparse
import contextlib
import itertools
import json
import os
import random
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import requests
import torch
import transformers

import torch_tpu  # noqa: F401 (it registers the device)
from tools.engine_imports import stage_checkout

REQUESTS, LONGEST_PROMPT, LONGEST_REPLY, SHORTEST = 32, 128, 64, 8
TARGET = 2
COMMANDS = {
    "vllm": "-m vllm.entrypoints.cli.main serve {model} --max-model-len 256 --max-num-seqs 32",
    "sglang": "-m sglang.launch_server --model-path {model} --context-length 256 --max-running-requests 32",
}
LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
NO_REPORTS = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}


class Request(NamedTuple):
    prompt: list[int]
    length: int  # Of the reply.


class Reply(NamedTuple):
    text: str
    first_token_at: float


class Figures(NamedTuple):
    tokens_a_second: float
    tokens_a_cpu_second: float
    first_token_seconds: float
    texts: list[str]


Serve = Callable[[list[Request]], list[Reply]]


def make_requests(seed: int) -> list[Request]:
    """The lengths are log-uniform, and the same for every seed. The tokens differ, so no prefix is found cached."""
    lengths, tokens = random.Random(0), random.Random(seed)

    def length(longest: int) -> int:
        return round(SHORTEST * (longest / SHORTEST) ** lengths.random())

    return [
        Request(tokens.choices(range(1000, 30000), k=length(LONGEST_PROMPT)), length(LONGEST_REPLY))
        for _ in range(REQUESTS)
    ]


def cpu_seconds() -> float:
    return sum(sum(p.cpu_times()[:2]) for p in [psutil.Process(), *psutil.Process().children(recursive=True)])


def waiting_share(probe: Path) -> float:
    """Of the time from the end of a step to the end of a decode step after it, the part before that was launched."""
    steps = sorted(tuple(map(float, line.split())) for line in probe.read_text().splitlines())
    pairs = [(a[1], launched, ended) for a, (launched, ended, decodes) in itertools.pairwise(steps) if decodes]
    return sum(max(0, launched - last) for last, launched, _ in pairs) / sum(ended - last for last, _, ended in pairs)


def measure(serve: Serve, rounds: int, warm_up: int) -> Figures:
    """The median of the rounds, after one of `warm_up` requests."""

    serve(make_requests(0)[:warm_up])
    figures = []
    for seed in range(1, rounds + 1):
        work, used, start = make_requests(seed), cpu_seconds(), time.perf_counter()
        replies = serve(work)
        elapsed, tokens = time.perf_counter() - start, sum(request.length for request in work)
        waited = statistics.median(reply.first_token_at - start for reply in replies)
        figures.append((tokens / elapsed, tokens / (cpu_seconds() - used), waited))
    rate, cpu_rate, waited = map(statistics.median, zip(*figures, strict=True))
    # A reply may end in the middle of a character, which vLLM holds back.
    return Figures(rate, cpu_rate, waited, [reply.text.rstrip("\N{REPLACEMENT CHARACTER}") for reply in replies])


@contextlib.contextmanager
def server(folder: Path, engine: str, model: str, dtype: str, scratch: Path) -> Iterator[Serve]:
    """It starts cold, with no disk cache, and prints how long that took. `scratch` has the staged checkout."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"

    def stream(request: Request) -> Reply:
        body: dict[str, Any] = {
            "model": model,
            "prompt": request.prompt,
            "max_tokens": request.length,
            "temperature": 0,
        }
        body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        with requests.post(f"{url}/v1/completions", json=body, stream=True, timeout=3600) as response:
            response.raise_for_status()
            lines = response.iter_lines(chunk_size=None)  # type: ignore[call-overload]
            events = [(time.perf_counter(), json.loads(x[5:])) for x in lines if x.startswith(b"data: {")]
        assert events[-1][1]["usage"]["completion_tokens"] == request.length
        return Reply("".join(choice["text"] for _, event in events for choice in event["choices"]), events[0][0])

    def is_up() -> bool:
        with contextlib.suppress(requests.ConnectionError):
            return requests.get(f"{url}/health", timeout=3600).ok
        return False

    command = f"{COMMANDS[engine]} --dtype {dtype} --host 127.0.0.1 --port {port}".split()
    command = [str(folder / "bin" / "python"), "-P", *(word.format(model=model) for word in command)]
    path = f"{scratch}:{Path(__file__).with_name('probe')}"
    variables = os.environ | LOOPBACK | NO_REPORTS
    variables |= {"PYTHONPATH": path, "SERVING_PROBE": str(scratch / "probe"), "TORCH_TPU_CACHE_DIR": ""}
    start, used = time.perf_counter(), cpu_seconds()
    process = subprocess.Popen(command, env=variables, stdout=sys.stderr, process_group=0)
    try:
        while not is_up():
            if process.poll() is not None:
                sys.exit(f"{engine}'s server has exited.")
            time.sleep(1)
        layers = transformers.AutoConfig.from_pretrained(model).num_hidden_layers
        took = f"{time.perf_counter() - start:.1f} s, {cpu_seconds() - used:.1f} CPU seconds"
        print(f"{engine} started with {layers} layers in {took}", flush=True)
        with ThreadPoolExecutor(REQUESTS) as clients:
            yield lambda work: list(clients.map(stream, work))
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def generate(name: str, dtype: str) -> Serve:
    """One batch, padded on the left, with a static cache: the form in which generate() compiles nothing once warm."""
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    model.to("tpu").generation_config.eos_token_id = None

    def serve(work: list[Request]) -> list[Reply]:
        prompts = [torch.tensor(request.prompt) for request in work]
        tokens = torch.nn.utils.rnn.pad_sequence(prompts, batch_first=True, padding_side="left")
        times = []

        class Clock(transformers.generation.BaseStreamer):
            def put(self, value: Any) -> None:
                times.append(time.perf_counter())  # The first call is for the prompts.

            def end(self) -> None:
                pass

        output = model.generate(
            tokens.to("tpu"),
            attention_mask=(tokens > 0).long().to("tpu"),
            max_new_tokens=max(request.length for request in work),
            do_sample=False,
            cache_implementation="static",
            streamer=Clock(),
        )
        rows = zip(output.cpu()[:, tokens.shape[1] :], work, strict=True)
        return [Reply(tokenizer.decode(row[: x.length], skip_special_tokens=True), times[1]) for row, x in rows]

    return serve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("environments", nargs="+", type=Path, help="absolute paths that tools/serving_env has made")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 100), metavar="N")
    parser.add_argument("--shallow", type=int, metavar="N", help="also time a start with the model's first N layers")
    options = parser.parse_args()
    for folder in options.environments:
        if not (folder / "serving_engine").is_file():
            parser.error(f"tools/serving_env did not make {folder}")

    results, waits = {}, {}
    for folder in options.environments:  # Before this process takes the chip.
        engine = (folder / "serving_engine").read_text()
        with tempfile.TemporaryDirectory() as name:
            stage_checkout(folder, scratch := Path(name))
            with server(folder, engine, options.model, options.dtype, scratch) as serve:
                results[engine] = measure(serve, options.rounds, 1)  # A server compiles all its programs at start-up.
            waits[engine] = waiting_share(scratch / "probe")
            if options.shallow:
                shallow = transformers.AutoModelForCausalLM.from_pretrained(
                    options.model, num_hidden_layers=options.shallow
                )
                shallow.save_pretrained(saved := str(scratch / "shallow"))
                transformers.AutoTokenizer.from_pretrained(options.model).save_pretrained(saved)
                with server(folder, engine, saved, options.dtype, scratch):
                    pass
    peer = measure(generate(options.model, options.dtype), options.rounds, REQUESTS)
    for name, figures in {"generate()": peer, **results}.items():
        line = f"{name:<11}{figures.tokens_a_second:7.1f} tokens/s{figures.tokens_a_cpu_second:7.1f} a CPU second"
        line += f"{figures.first_token_seconds:7.2f} s to the first token"
        if figures is not peer:
            ratio = figures.tokens_a_second / peer.tokens_a_second
            same = sum(ours == theirs for ours, theirs in zip(figures.texts, peer.texts, strict=True))
            line += f"  {ratio:.2f}x, target {TARGET}: {'met' if ratio >= TARGET else 'MISSED'}; {same} replies agree"
            line += f"; the device waits for {waits[name]:.1%} of a decode step"
        print(line)


if __name__ == "__main__":
    main()
