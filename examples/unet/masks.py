"""Images with a class for each pixel: read from a folder, or drawn. Class 0 is the background."""

import colorsys
import random
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from examples.shared.files import InputError
from examples.shared.images import image_files, open_image, read_image, to_pixels, to_rgb, visible_entries

MAX_CLASSES = 64


class Masked(NamedTuple):
    pixels: Tensor
    masks: Tensor
    classes: int


def shapes(side: int, count: int = 400) -> Masked:
    """A disc and a square on a noisy ground. Colours are random, so only the outline tells the two apart."""
    draw, pixels, masks = random.Random(0), [], []
    for _ in range(count):
        image = Image.new("RGB", (side, side), tuple(draw.randrange(90) for _ in range(3)))
        mask = Image.new("L", (side, side))
        for label in draw.sample([1, 2], 2):
            size = draw.randint(side // 5, side // 3)
            x, y = draw.randrange(side - size), draw.randrange(side - size)
            for canvas, fill in (image, tuple(draw.randrange(110, 256) for _ in range(3))), (mask, label):
                pen = ImageDraw.Draw(canvas)
                (pen.ellipse if label == 1 else pen.rectangle)((x, y, x + size, y + size), fill)
        pixels.append(to_pixels(image, side))
        masks.append(torch.from_numpy(np.array(mask)))
    noise = 12 * torch.randn(count, 3, side, side, generator=torch.Generator().manual_seed(0))
    return Masked((torch.stack(pixels) + noise).clamp(0, 255).byte(), torch.stack(masks), 3)


def read_folder(folder: Path, side: int) -> Masked:
    """Pairs images/NAME.* with masks/NAME.*. Each colour of the masks is a class, and the darkest is the background."""
    if not {"images", "masks"} <= {path.name for path in visible_entries(folder)}:
        raise InputError(folder, "it needs two folders, images and masks, whose files have the same names")
    mask_paths: dict[str, Path] = {}
    for path in image_files(folder / "masks"):
        if mask_paths.setdefault(path.stem, path) != path:
            raise InputError(path, f"{mask_paths[path.stem].name} is a mask of the same name")
    pixels, masks, colours = [], [], set()
    for path in image_files(folder / "images"):
        if path.stem not in mask_paths:
            raise InputError(path, f"it has no mask of the same name in {folder / 'masks'}")
        image, mask = read_image(path), _read_mask(mask_paths[path.stem])
        if mask.size != image.size:
            cause = f"it has {mask.width}x{mask.height} pixels, and its image has {image.width}x{image.height}"
            raise InputError(mask_paths[path.stem], cause)
        colours.update(np.unique(np.asarray(mask)).tolist())
        if len(colours) > MAX_CLASSES or mask_paths[path.stem].suffix.lower() in (".jpg", ".jpeg"):
            cause = (
                f"a mask needs one exact colour for each of at most {MAX_CLASSES} classes: save it as an unsmoothed PNG"
            )
            raise InputError(mask_paths[path.stem], cause)
        pixels.append(to_pixels(image, side))
        masks.append(torch.from_numpy(np.array(mask.resize((side, side), Image.Resampling.NEAREST))))
    if len(pixels) < 2:
        raise InputError(folder / "images", "it needs two images or more, since some are held out")
    if len(colours) < 2:
        raise InputError(folder / "masks", "the masks are all of one colour")
    classes = torch.searchsorted(torch.tensor(sorted(colours)), torch.stack(masks).long())
    return Masked(torch.stack(pixels), classes.byte(), len(colours))


def _read_mask(path: Path) -> Image.Image:
    """One integer for each pixel's colour."""
    mask = open_image(path)
    if mask.mode.startswith(("I", "F")):
        return mask.convert("I")
    red, green, blue = np.asarray(to_rgb(mask, "black"), np.int32).transpose(2, 0, 1)
    return Image.fromarray(red << 16 | green << 8 | blue)


def dice(predicted: Tensor, masks: Tensor, classes: int) -> float:
    """The mean over the classes that occur, less the background."""
    scores = []
    for label in range(1, classes):
        ours, true = predicted == label, masks == label
        if area := int(ours.sum() + true.sum()):
            scores.append(2 * int((ours & true).sum()) / area)
    return sum(scores) / len(scores) if scores else float("nan")


def picture(pixels: Tensor, masks: Tensor, predicted: Tensor, classes: int) -> Image.Image:
    """Three rows: the images, their masks and the predictions."""
    hues = [colorsys.hsv_to_rgb(label / classes, 0.7, 255 if label else 0) for label in range(classes)]
    palette = torch.tensor(hues).byte()
    tiles = torch.stack([pixels.permute(0, 2, 3, 1), palette[masks.long()], palette[predicted.long()]])
    framed = torch.nn.functional.pad(tiles, (0, 0, 1, 1, 1, 1), value=255)
    sheet = Image.fromarray(framed.transpose(1, 2).flatten(2, 3).flatten(0, 1).numpy())
    scale = max(128 // pixels.size(-1), 1)
    return sheet.resize((sheet.width * scale, sheet.height * scale), Image.Resampling.NEAREST)
