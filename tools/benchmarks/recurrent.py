"""Loops over time: how long they take to compile as they grow longer, and how fast they then run."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch._higher_order_ops import scan

from tools.benchmarks.measure import Row, interleaved, seconds

BATCH, FEATURES, HIDDEN = 32, 64, 128


def lstm_step(device: str, length: int) -> Callable[[], float]:
    torch.manual_seed(0)
    model = nn.LSTM(FEATURES, HIDDEN, num_layers=2).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    x, target = torch.randn(length, BATCH, FEATURES).to(device), torch.randn(length, BATCH, HIDDEN).to(device)

    def step() -> float:
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x)[0], target)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def scan_step(device: str, length: int) -> Callable[[], float]:
    weight, xs = (torch.randn(8, 8) / 8).to(device).requires_grad_(), torch.randn(length, 8, 8).to(device)

    def cell(state: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        state = torch.tanh(state @ weight + x)
        return state, state.clone()

    loss = torch.compile(lambda xs: scan(cell, torch.zeros_like(xs[0]), xs)[1].square().mean(), backend="tpu")
    return lambda: torch.autograd.grad(loss(xs), weight)[0].sum().item()


STEPS = {"lstm": lstm_step, "scan": scan_step}


def cold(work: str, length: int) -> float:
    """The seconds of the first three steps, in a new process with no disk cache."""
    command = [sys.executable, __file__, work, str(length)]
    return float(subprocess.check_output(command, env=os.environ | {"TORCH_TPU_CACHE_DIR": ""}))


def rows() -> Iterator[Row]:
    yield Row("an LSTM over 100 time steps, cold", cold("lstm", 100), "s", ("10 time steps", cold("lstm", 10)), 1.5)
    times = interleaved(20, tpu=lstm_step("tpu", 100), cpu=lstm_step("cpu", 100))
    yield Row("an LSTM over 100 time steps, a step", times["tpu"] * 1e3, "ms", ("CPU eager", times["cpu"] * 1e3), 2)
    yield Row("a scan of 200 rows, cold", cold("scan", 200), "s", ("20 rows", cold("scan", 20)), 1.5)


if __name__ == "__main__":
    first_steps = STEPS[sys.argv[1]]("tpu", int(sys.argv[2]))
    print(seconds(lambda: [first_steps() for _ in range(3)]))
