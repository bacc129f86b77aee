"""A model of square layers, whose sizes make a plan's figures easy to work out."""

import torch
from torch import nn

WIDTH = 1024
WEIGHT = WIDTH * WIDTH * 2


def layers(count=2, width=WIDTH):
    with torch.device("tpu"):
        return nn.Sequential(*(nn.Linear(width, width, bias=False, dtype=torch.bfloat16) for _ in range(count)))


def batch(rows=8, width=WIDTH):
    return torch.ones(rows, width, dtype=torch.bfloat16, device="tpu")


def train(model, x, steps=2):
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
