"""Optimizers under a schedule, and loss scaling."""

import pytest
import torch
from torch import optim

from tests.support.counting import counting
from tests.support.parity import assert_close

ONE_PATH = [optim.Adafactor, optim.Muon]
TWO_PATHS = [optim.Adadelta, optim.Adamax, optim.ASGD, optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop]
FUSED = [optim.Adagrad, optim.Adam, optim.AdamW, optim.SGD]
CASES = [(kind, {}) for kind in ONE_PATH + TWO_PATHS + FUSED] + [(kind, {"fused": True}) for kind in FUSED]
CASES += [(optim.AdamW, {"foreach": False}), (optim.SGD, {"foreach": False, "momentum": 0.9, "nesterov": True})]


def matrix(device):
    return torch.linspace(-1, 2, 6).view(2, 3).to(device).requires_grad_()


@pytest.mark.parametrize(("kind", "options"), CASES, ids=lambda value: getattr(value, "__name__", str(value)))
def test_a_changing_learning_rate_compiles_nothing(kind, options):
    weight = matrix("tpu")
    optimizer = kind([weight], lr=0.01, **options)

    def train(steps):
        for _ in range(steps):
            optimizer.param_groups[0]["lr"] *= 0.9
            optimizer.zero_grad()
            weight.square().sum().backward()
            optimizer.step()

    train(7)  # RAdam changes its formula at the sixth step.
    with counting() as counts:
        train(4)
    assert counts["compiles"] == 0


def test_cycling_the_betas_of_a_fused_optimizer_compiles_nothing():
    def train(device):
        weight = matrix(device)
        optimizer = optim.AdamW([weight], fused=True)
        schedule = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
        for step in range(8):
            with counting() as counts:
                weight.grad = weight.detach().sin()
                optimizer.step()
                schedule.step()
            assert step < 2 or counts["compiles"] == 0
        return weight

    assert_close(train("tpu"), train("cpu"))


@pytest.mark.parametrize("kind", FUSED)
def test_a_fused_optimizer_takes_its_learning_rate_from_a_tensor_on_the_device(kind):
    def train(device):
        weight = matrix(device)
        weight.grad = weight.detach().cos()
        kind([weight], lr=torch.tensor(0.1, device=device), fused=True).step()
        return weight

    assert_close(train("tpu"), train("cpu"))


def train_scaled(device, fused, factors):
    weight = matrix(device)
    optimizer = optim.Adam([weight], lr=0.1, fused=fused)
    scaler = torch.amp.GradScaler(device, init_scale=1024.0, growth_interval=2)
    history = []
    for factor in factors:
        optimizer.zero_grad()
        scaler.scale(weight.square().sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        history.append((weight.detach().clone(), scaler._scale.clone()))
    return history


@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_skips_steps_that_overflow_and_follows_the_cpu(fused):
    factors = [1.0, torch.inf, 2.0, 3.0, torch.nan, 1.0]
    history = train_scaled("tpu", fused, factors)
    assert_close(history, train_scaled("cpu", fused, factors))
    assert [scale.item() for _, scale in history] == [1024, 512, 512, 1024, 512, 512]


def test_grad_scaler_with_a_fused_optimizer_reads_nothing_back():
    with counting() as counts:
        train_scaled("tpu", True, [1.0, torch.inf])
    assert counts["host_reads"] == 0
