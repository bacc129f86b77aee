"""The chips and slices that can be planned for."""

import re
from typing import NamedTuple

_GIB = 1 << 30
_FLAT = {4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
_CUBIC = {8: "2x2x1", 16: "2x2x2", 32: "2x2x4", 64: "2x4x4", 128: "4x4x4", 256: "4x4x8", 512: "4x8x8"}


class Chip(NamedTuple):
    """What one rank has. A tpu7x chip is two devices, so its figures are half the chip's."""

    name: str
    memory: int  # What the compiler lets programs use.
    flops_per_second: float  # In bfloat16.
    bytes_per_second: float
    slices: dict[int, str]  # By the number in a slice's name, its topology.
    cores_per_rank: int = 1  # That number counts cores.


CHIPS = {
    chip.name: chip
    for chip in (
        Chip("v5e", int(15.75 * _GIB), 197e12, 820e9, _FLAT),
        Chip("v5p", int(95.74 * _GIB), 459e12, 2460e9, _CUBIC, cores_per_rank=2),
        Chip("v6e", int(31.25 * _GIB), 920e12, 1640e9, _FLAT),
        Chip("tpu7x", int(94.75 * _GIB), 1155e12, 3700e9, _CUBIC),
    )
}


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
    return Slice(name, chip, cores // chip.cores_per_rank, f"{chip.name}:{chip.slices[cores]}")
