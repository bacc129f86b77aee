"""Times a DDP step against the same step under JAX's shard_map, and measures what FSDP2 saves in memory.

torchrun --nproc-per-node 4 -m tools.benchmarks.distributed.step_time
"""

import copy
import functools
import gc
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from absl import app, flags
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from examples.distributed.model import Config, Transformer
from examples.distributed.parallel import make_mesh, parallelize, step
from tools.benchmarks.distributed import jax_step
from torch_tpu import device, runtime
from torch_tpu.distributed import spmd_safe

_WIDTH = flags.DEFINE_integer("width", 256, "The model's width.")
_LAYERS = flags.DEFINE_integer("layers", 4, "How many blocks it has.")
_BATCH = flags.DEFINE_integer("batch", 8, "The passages that each rank takes in a step.")
_STEPS = flags.DEFINE_integer("steps", 15, "How many steps of each form are timed.")

_WARM_UP = 4
_LEARNING_RATE = 1e-3
_PEER = "JAX shard_map"


def _report(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def _torch_step(initial: Transformer, parallelism: str, mesh: DeviceMesh, fused: bool) -> Callable[[Tensor], float]:
    model = parallelize(copy.deepcopy(initial).to("tpu"), parallelism, mesh)
    run = functools.partial(step, model, torch.optim.AdamW(model.parameters(), _LEARNING_RATE), mesh=mesh)
    return lambda batch: (spmd_safe(run) if fused else run)(batch).item()


def _time_steps(initial: Transformer, config: Config, mesh: DeviceMesh, batches: Tensor) -> None:
    # JAX runs on the device's own client, so both use the same chips and the same connections.
    devices = runtime.current().client.devices_of(range(dist.get_world_size()))
    weights = {name: tensor.numpy() for name, tensor in initial.state_dict().items()}
    peer = jax_step.make_step(weights, config, _LEARNING_RATE, devices)
    forms = {
        _PEER: lambda batch: peer(batch.numpy()),
        "DDP": _torch_step(initial, "ddp", mesh, fused=False),
        "DDP in spmd_safe": _torch_step(initial, "ddp", mesh, fused=True),
    }
    losses: dict[str, float] = {}
    seconds = torch.zeros(len(forms), len(batches), 2)
    for i, batch in enumerate(batches):
        for j, (name, run) in enumerate(forms.items()):  # In turn, so that each meets the same load on the machine.
            dist.barrier()
            start, start_cpu = time.perf_counter(), time.process_time()
            losses[name] = run(batch)
            seconds[j, i] = torch.tensor([time.perf_counter() - start, time.process_time() - start_cpu])
    dist.all_reduce(seconds := seconds.to("tpu"), dist.ReduceOp.AVG)

    medians = [[statistics.median(times) for times in form[_WARM_UP:].t().tolist()] for form in seconds.cpu()]
    _report(f"{'':18}{'ms a step':>10}{'ratio':>7}{'CPU ms a rank':>15}{'ratio':>7}{'last loss':>11}")
    for name, (wall, cpu) in zip(forms, medians, strict=True):
        ratios = wall / medians[0][0], cpu / medians[0][1]
        _report(f"{name:18}{wall * 1e3:10.1f}{ratios[0]:7.2f}{cpu * 1e3:15.1f}{ratios[1]:7.2f}{losses[name]:11.5f}")
        if abs(losses[name] - losses[_PEER]) > 1e-3:
            raise RuntimeError(f"{name} and {_PEER} did not compute the same step.")


def _held_bytes() -> int:
    gc.collect()
    device.synchronize()
    return device.memory_allocated()


def _measure_memory(initial: Transformer, mesh: DeviceMesh, batch: Tensor) -> None:
    before = _held_bytes()
    run = _torch_step(initial, "fsdp", mesh, fused=True)
    for _ in range(2):
        run(batch)
    held, whole = _held_bytes() - before, 3 * sum(parameter.nbytes for parameter in initial.parameters())
    _report(
        f"FSDP2 holds {held:,} bytes between steps: {held / whole:.3f} of the weights and AdamW's state, {whole:,}."
    )


def main(_: list[str]) -> None:
    dist.init_process_group("tpu_dist")
    torch.manual_seed(0)
    config, mesh = Config(width=_WIDTH.value, layers=_LAYERS.value), make_mesh("ddp")
    initial = Transformer(config)
    shape = _WARM_UP + _STEPS.value, _BATCH.value * dist.get_world_size(), config.context + 1
    batches = torch.randint(config.vocabulary_size, shape)
    parameters = sum(parameter.numel() for parameter in initial.parameters())
    _report(f"{parameters:,} parameters on {dist.get_world_size()} ranks of {device.get_device_name()}")
    _measure_memory(initial, mesh, batches[0])
    _time_steps(initial, config, mesh, batches)
    dist.destroy_process_group()


if __name__ == "__main__":
    app.run(main)
