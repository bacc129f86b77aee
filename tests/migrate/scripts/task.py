"""The model and the data that every script here trains, each in a style of its own."""

import torch
from torch import nn

STEPS, BATCH = 6, 8


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))


def dataset():
    inputs = torch.randn(STEPS * BATCH, 8, generator=torch.Generator().manual_seed(1))
    return torch.utils.data.TensorDataset(inputs, inputs[:, :4].argmax(1))


def loader(rank=0, ranks=1, **options):
    share = range(rank, STEPS * BATCH, ranks)
    return torch.utils.data.DataLoader(dataset(), BATCH // ranks, sampler=share, **options)


def log(loss):
    print(f"loss {float(loss):.7f}", flush=True)


def log_device(model):
    print(f"trained on {next(model.parameters()).device}", flush=True)
