"""How the wait for the compiler grows with a model's depth and a loop's length, and what sharing programs costs."""

import os
from collections.abc import Callable, Iterator
from typing import Any, cast
from unittest import mock

import jax
import jax.numpy as jnp
import torch
import transformers
from jax import Array
from torch import Tensor, nn

from tools.benchmarks import gpt, jax_training
from tools.benchmarks.cold import first_steps, in_new_process
from tools.benchmarks.measure import Row, counted, interleaved, tpu
from torch_tpu import runtime
from torch_tpu.runtime.pjrt_runtime import PjrtRuntime

WIDTH, HIDDEN, HEADS, KEY_HEADS, VOCABULARY, BATCH, LENGTH = 128, 344, 4, 2, 512, 4, 64
HEAD = WIDTH // HEADS
SIZES: dict[str, Any] = {"hidden_size": WIDTH, "intermediate_size": HIDDEN, "num_attention_heads": HEADS}


class Loss(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return self.model(inputs, labels=labels).loss


class Cell(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cell = nn.GRUCell(32, 64)

    def forward(self, xs: Tensor) -> Tensor:
        state = xs.new_zeros(xs.shape[1], 64)
        for x in xs:
            state = self.cell(x, state)
        return state.square().mean()


def torch_step(work: str, size: int) -> Callable[[], float]:
    torch.manual_seed(0)
    model: nn.Module
    options: dict[str, Any]
    if work == "llama":
        options = SIZES | {"vocab_size": VOCABULARY, "num_key_value_heads": KEY_HEADS, "use_cache": False}
        model = Loss(transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=size, **options)))
        inputs = [torch.randint(VOCABULARY, (BATCH, LENGTH))] * 2
    elif work == "vit":
        options = SIZES | {"image_size": 32, "patch_size": 4, "num_labels": 10}
        model = Loss(transformers.ViTForImageClassification(transformers.ViTConfig(num_hidden_layers=size, **options)))
        inputs = [torch.randn(BATCH, 3, 32, 32), torch.randint(10, (BATCH,))]
    else:
        model, inputs = Cell(), [torch.randn(size, 16, 32)]
    step = gpt.torch_step(model.to("tpu"), *(x.to("tpu") for x in inputs))
    return lambda: step().item()


def jax_loss(p: jax_training.Tree, tokens: Array) -> Array:
    angles = jnp.arange(LENGTH)[:, None, None] / 10000 ** (jnp.arange(0, HEAD, 2) / HEAD)
    cos, sin = jnp.cos(angles), jnp.sin(angles)

    def norm(x: Array, weight: Array) -> Array:
        return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6) * weight

    def rotate(t: Array) -> Array:
        first, second = jnp.split(t, 2, -1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)

    def layer(x: Array, w: jax_training.Tree) -> tuple[Array, None]:
        h = norm(x, w["norm1"])
        q, k, v = ((h @ w[name]).reshape(BATCH, LENGTH, -1, HEAD) for name in "qkv")
        x += jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True).reshape(x.shape) @ w["merge"]
        h = norm(x, w["norm2"])
        return x + (jax.nn.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"], None

    x, _ = jax.lax.scan(layer, p["tokens"][tokens], p["layers"])
    return jax_training.cross_entropy((norm(x, p["norm"]) @ p["head"])[:, :-1], tokens[:, 1:])


def jax_step(layers: int) -> Callable[[], float]:
    def weight(*shape: int) -> Array:
        return jnp.asarray(0.02 * torch.randn(shape).numpy())

    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(("k", "v"), (WIDTH, KEY_HEADS * HEAD))
    shapes |= dict.fromkeys(("q", "merge"), (WIDTH, WIDTH)) | dict.fromkeys(("gate", "up"), (WIDTH, HIDDEN))
    shapes |= {"down": (HIDDEN, WIDTH), "norm1": (WIDTH,), "norm2": (WIDTH,)}
    ends = {"tokens": weight(VOCABULARY, WIDTH), "norm": weight(WIDTH), "head": weight(WIDTH, VOCABULARY)}
    state = jax_training.adamw_state({"layers": {k: weight(layers, *shape) for k, shape in shapes.items()}, **ends})
    jitted, tokens = jax_training.adamw_step(jax_loss), jnp.asarray(torch.randint(VOCABULARY, (BATCH, LENGTH)).numpy())

    def step() -> float:
        nonlocal state
        state, loss = jitted(state, gpt.RATE, tokens)
        return loss.item()

    return step


def cold(work: str, size: int) -> float:
    return first_steps(jax_step(size) if work == "jax" else torch_step(work, size))


def peak_mb(step: Callable[[], float]) -> float:
    """Over a step's launches, the most that the live buffers and the running program's temporaries take together."""
    step()
    schedules = [schedule for _, schedule in cast(PjrtRuntime, runtime.current()).scheduler.schedules.items()]
    schedule = next(schedule for schedule in reversed(schedules) if len(schedule.inlined.graph.nodes) > 1000)
    graph, peak = schedule.inlined.graph, 0
    last_reader = {value: index for index, launch in enumerate(schedule.steps) for value in launch.part.inputs}
    held = {~i: view.storage_nbytes for i, view in enumerate(graph.inputs)}
    for index, launch in enumerate(schedule.steps):
        part, variant = launch.part, launch.choice.variant
        peak = max(
            peak, sum(held.values()) - sum(map(held.__getitem__, part.inputs)) + launch.program.interface.working_bytes
        )
        held |= {part.results[i]: graph.results[part.results[i]].storage_nbytes for i in variant.outputs}
        donated = {part.inputs[source] for source, _ in variant.donations}
        for value in (*part.inputs, *(part.results[i] for i in variant.outputs)):
            if value in donated or (value >= 0 and value not in schedule.live and last_reader.get(value, 0) <= index):
                del held[value]
    return peak / 1e6


def whole(step: Callable[[], float]) -> Callable[[], float]:
    return mock.patch.dict(os.environ, TORCH_TPU_WHOLE_PROGRAMS="1")(step)


def evaluation_compiles(compiled: bool) -> int:
    """Of two loops that follow one of 20 turns."""
    config = transformers.BertConfig(vocab_size=VOCABULARY, num_hidden_layers=2, **SIZES)
    model: Any = Loss(transformers.BertForSequenceClassification(config)).to("tpu").eval()
    model = torch.compile(model, backend="tpu") if compiled else model

    @torch.no_grad()
    def evaluate(turns: int) -> float:
        total = torch.zeros((), device="tpu")
        for _ in range(turns):
            total += model(torch.randint(VOCABULARY, (BATCH, 16)).to("tpu"), torch.randint(2, (BATCH,)).to("tpu"))
        return (total / turns).item()

    evaluate(20)
    return counted("compiles", lambda: (evaluate(57), evaluate(100)))


def rows() -> Iterator[Row]:
    def compare(name: str, work: str, size: int, peer_name: str, peer: int) -> Row:
        return Row(name, in_new_process(cold, work, size), "s", (peer_name, in_new_process(cold, work, peer)), 2)

    yield (llama := compare("a Llama of 32 layers with AdamW, cold", "llama", 32, "4 layers", 4))
    yield Row("the same", llama.ours, "s", ("JAX with lax.scan", in_new_process(cold, "jax", 32)), 2)
    yield compare("a ViT of 24 layers, cold", "vit", 24, "3 layers", 3)
    yield compare("a Python loop of 200 turns over a cell, cold", "cell", 200, "20 turns", 20)
    for compiled, name in ((False, "eager"), (True, "compiled")):
        yield Row(f"evaluation loops of new lengths, {name}: compiles", evaluation_compiles(compiled), "", limit=0)
    tpu.synchronize()
    shared, one = torch_step("llama", 32), whole(torch_step("llama", 32))
    times = interleaved(20, shared=shared, whole=one)
    yield Row("the Llama's steady step", times["shared"] * 1e3, "ms", ("one program", times["whole"] * 1e3), 1.05)
    yield Row("its peak memory", peak_mb(shared), "MB", ("one program", peak_mb(one)), 1.1)
