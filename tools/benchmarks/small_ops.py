"""The cost of a small op, in chains of 200 that end in a wait for the result."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import torch

from tools.benchmarks.measure import Row, interleaved

CHAIN = 200


def chain(x: Any, y: Any) -> Any:
    for _ in range(CHAIN // 4):
        x = (x * y + y) * 0.5 - y
    return x


def rows() -> Iterator[Row]:
    host = torch.rand(8, 8), torch.rand(8, 8)
    there, arrays = [x.to("tpu") for x in host], [jnp.asarray(x.numpy()) for x in host]
    times = interleaved(
        300,
        ours=lambda: chain(*there).cpu(),
        cpu=lambda: chain(*host),
        jax=lambda: chain(*arrays).block_until_ready(),
    )
    each = {name: 1e6 * value / CHAIN for name, value in times.items()}
    yield Row("a small op, launch included", each["ours"], "us", ("CPU eager", each["cpu"]), 1.1)
    yield Row("the same", each["ours"], "us", ("eager JAX", each["jax"]))
