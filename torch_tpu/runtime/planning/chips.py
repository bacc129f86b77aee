"""The slice of chips that a name such as "v6e-8" stands for."""

import re
from typing import NamedTuple

from _torch_tpu_chips import CHIPS, Chip


class Slice(NamedTuple):
    name: str
    chip: Chip
    ranks: int = 1
    topology: str | None = None


def find_slice(name: str) -> Slice:
    if not isinstance(name, str):
        raise TypeError(f'Expected the name of a chip or a slice, such as "v6e" or "v6e-8", but got {name!r}.')
    match = re.fullmatch(r"(\w+?)(?:-(\d+))?", name)
    if match is None or match[1] not in CHIPS:
        raise ValueError(f"Unknown chip {name!r}. It must be one of {', '.join(CHIPS)}, or a slice such as v6e-8.")
    chip, cores = CHIPS[match[1]], int(match[2] or 1)
    if cores == 1:
        return Slice(name, chip)
    if cores not in chip.slices:
        sizes = ", ".join(f"{chip.name}-{size}" for size in chip.slices)
        raise ValueError(f"Unknown slice {name!r}. It must be one of {sizes}.")
    return Slice(name, chip, cores // chip.cores_per_device, f"{chip.name}:{chip.slices[cores]}")
