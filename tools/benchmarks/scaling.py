"""How our own time and memory grow with the number of layers and of steps."""

import gc
import os
import statistics
import time
import tracemalloc
from collections.abc import Iterator
from pathlib import Path

import jax

from tools.benchmarks import gpt
from tools.benchmarks.estimates import estimating
from tools.benchmarks.measure import Row, seconds, tpu
from torch_tpu.lowering.context import Target
from torch_tpu.lowering.module import lower


def resident_mb() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def costs(layers: int) -> tuple[float, float, float]:
    """The seconds to record a step and to lower it, and the megabytes that lowering takes. XLA's part is left out."""
    with estimating("v6e") as estimates, jax.default_device(estimates.client.device(0)):
        step = gpt.torch_step(gpt.GPT(layers, width=8).to("tpu"), *gpt.batch().to("tpu"))
        recording = statistics.median(seconds(step) for _ in range(9))
        graph, variant, _ = estimates.graphs[-1]
        gc.collect()
        lowering = min(seconds(lambda: lower(graph, variant, Target("tpu"))) for _ in range(2))
        tracemalloc.start()
        lower(graph, variant, Target("tpu"))
        peak = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
    return recording, lowering, peak


def rows() -> Iterator[Row]:
    step = gpt.torch_step(gpt.GPT(1, width=8).to("tpu"), *gpt.batch()[:, :1].to("tpu"))

    def run(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            step()
        tpu.synchronize()
        return time.perf_counter() - start

    run(500)
    thousand, before = run(1_000), resident_mb()
    yield Row("10,000 steps: time a step", run(10_000) / 10, "ms", ("1,000 steps", thousand))
    yield Row("the same: resident memory after them", resident_mb(), "MB", ("before", before), 1.01)

    few, many = costs(3), costs(30)
    names = [("time to record a step", "s"), ("time to lower it", "s"), ("Python memory to lower it", "MB")]
    for (name, unit), small, large in zip(names, few, many, strict=True):
        yield Row(f"30 layers: {name}", large, unit, ("3 layers", small), 10)
