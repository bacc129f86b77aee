"""A minGPT and a ResNet, each trained on the device for a few steps."""

import torch
import torch.nn.functional as F
from torch import nn

import torch_tpu  # noqa: F401
from examples.mingpt.model import GPT, Config


def _unit(inputs, outputs, size, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class _Residual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.main = nn.Sequential(_unit(inputs, outputs, 3, stride), nn.ReLU(inplace=True), _unit(outputs, outputs, 3))
        self.skip = nn.Identity() if stride == 1 else _unit(inputs, outputs, 1, stride)

    def forward(self, x):
        return F.relu(self.main(x) + self.skip(x))


def _resnet():
    stem = _unit(3, 16, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)
    return nn.Sequential(*stem, _Residual(16, 16, 1), _Residual(16, 32, 2), *head)


def trained(name):
    """The model, still in training mode, and two batches."""
    torch.manual_seed(0)
    if name == "mingpt":
        model = GPT(Config(10, context=8, width=64, layers=2, dropout=0.1))
        batches, labels = torch.randint(10, (2, 2, 8)), torch.randint(10, (16,))
    else:
        model, batches, labels = _resnet(), torch.randn(2, 2, 3, 16, 16), torch.randint(10, (2,))
    model, batches, labels = model.to("tpu"), [batch.to("tpu") for batch in batches], labels.to("tpu")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for _ in range(3):
        F.cross_entropy(model(batches[0]).flatten(0, -2), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, batches


def state_of(model):
    tensors = {name: (id(t), t.device, t.cpu().tolist()) for name, t in model.state_dict(keep_vars=True).items()}
    return tensors, [module.training for module in model.modules()]


def evaluate(model, *inputs):
    with torch.no_grad():
        return model.eval()(*inputs).cpu().numpy()
