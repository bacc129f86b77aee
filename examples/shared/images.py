"""Image files, as cameras and editors save them."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from examples.shared.files import InputError, blaming


def visible_entries(folder: Path) -> list[Path]:
    with blaming(folder):
        return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))


def image_files(folder: Path) -> list[Path]:
    """Passes over notes, thumbnail databases and hidden files."""
    readable = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    paths = [path for path in visible_entries(folder) if path.suffix.lower() in readable]
    if not paths:
        raise InputError(folder, "the folder holds no images")
    return paths


def open_image(path: Path) -> Image.Image:
    """Reads it whole, and turns it upright."""
    with blaming(path, SyntaxError, ValueError, Image.DecompressionBombError):
        try:
            with Image.open(path) as image:
                return ImageOps.exif_transpose(image)
        except UnidentifiedImageError as error:
            cause = "not an image in a format that Pillow reads" if path.stat().st_size else "the file is empty"
            raise InputError(path, cause) from error


def to_rgb(image: Image.Image, background: str = "white") -> Image.Image:
    if image.mode.startswith("I;16"):  # Pillow would clip these to 255, and not scale them.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return Image.alpha_composite(Image.new("RGBA", image.size, background), image.convert("RGBA")).convert("RGB")


def read_image(path: Path) -> Image.Image:
    image = open_image(path)
    if image.mode in ("I", "F"):
        raise InputError(path, "its 32-bit pixels have no fixed range. Save it with 8 or 16 bits")
    return to_rgb(image)


def to_pixels(image: Image.Image, side: int) -> Tensor:
    """(3, side, side) bytes. All images get one size, since each shape would compile a program of its own."""
    return torch.from_numpy(np.array(image.resize((side, side), Image.Resampling.BILINEAR))).permute(2, 0, 1)


def normalize(pixels: Tensor) -> Tensor:
    """Bytes go to the device, and become floats there: a quarter of the traffic."""
    return pixels / 127.5 - 1


def split(count: int) -> tuple[Tensor, Tensor]:
    """The rows to train on, and a random fifth that is held out."""
    rows = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    held_out = max(count // 5, 1)
    return rows[held_out:], rows[:held_out]
