"""A U-Net, after Ronneberger et al. (2015), with padding and batch normalization."""

import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def convolutions(inputs: int, outputs: int) -> nn.Module:
    layers: list[nn.Module] = []
    for channels in (inputs, outputs):
        layers += [nn.Conv2d(channels, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers)


class UNet(nn.Module):
    def __init__(self, widths: Sequence[int], classes: int) -> None:
        """Each width after the first is a level with half the resolution."""
        super().__init__()
        rising = list(itertools.pairwise(reversed(widths)))
        self.first = convolutions(3, widths[0])
        self.down = nn.ModuleList(convolutions(narrow, wide) for narrow, wide in itertools.pairwise(widths))
        self.enlarge = nn.ModuleList(nn.ConvTranspose2d(wide, narrow, 2, stride=2) for wide, narrow in rising)
        self.up = nn.ModuleList(convolutions(2 * narrow, narrow) for _, narrow in rising)
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, images: Tensor) -> Tensor:
        """Maps (batch, 3, height, width) images to (batch, classes, height, width) logits."""
        x, skipped = self.first(images), []
        for down in self.down:
            skipped.append(x)
            x = down(F.max_pool2d(x, 2))
        for enlarge, up in zip(self.enlarge, self.up, strict=True):
            x = up(torch.cat([skipped.pop(), enlarge(x)], dim=1))
        return self.head(x)
