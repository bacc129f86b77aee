"""Images with a class each: a folder for each class, or scikit-learn's digits."""

from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image
from sklearn.datasets import load_digits
from torch import Tensor

from examples.shared.files import InputError
from examples.shared.images import image_files, read_image, to_pixels, visible_entries


class Labelled(NamedTuple):
    pixels: Tensor
    labels: Tensor
    classes: list[str]


def digits(side: int) -> Labelled:
    """1,797 handwritten digits of 8 × 8 pixels, from the UCI repository's optical recognition data."""
    data = load_digits()
    images = [Image.fromarray((image * 255 / 16).astype("uint8")).convert("RGB") for image in data.images]
    pixels = torch.stack([to_pixels(image, side) for image in images])
    return Labelled(pixels, torch.from_numpy(data.target), [str(name) for name in data.target_names])


def read_folder(folder: Path, side: int) -> Labelled:
    classes = [path for path in visible_entries(folder) if path.is_dir()]
    if len(classes) < 2:
        raise InputError(folder, f"it needs a folder of images for each of two or more classes, and has {len(classes)}")
    files = [(path, label) for label, name in enumerate(classes) for path in image_files(name)]
    pixels = torch.stack([to_pixels(read_image(path), side) for path, _ in files])
    return Labelled(pixels, torch.tensor([label for _, label in files]), [path.name for path in classes])
