"""Trains a U-Net to segment images, reports its Dice score on held-out ones, and saves a picture of its predictions."""

import torch.nn.functional as F
from absl import app, flags
from torch import Tensor, nn

from examples.shared import command, images, training
from examples.shared.files import InputError, blaming, output_folder, user_path
from examples.unet.masks import dice, picture, read_folder, shapes
from examples.unet.model import UNet

SIZES = {"tiny": (4, 8), "small": (8, 16, 32), "large": (64, 128, 256, 512, 1024)}
BATCH_SIZE = 8
SHOWN = 8

flags.adopt_module_key_flags(command)
_SIZE = flags.DEFINE_enum("size", "small", SIZES, "The model's size.")
_DATA = flags.DEFINE_string("data", None, "A folder with images/ and masks/ in it. By default, generated shapes.")
_SIDE = flags.DEFINE_integer("side", 32, "The side, in pixels, that images are resized to.", lower_bound=8)
_STEPS = flags.DEFINE_integer("steps", 400, "How many batches to train on.", lower_bound=1)
_PICTURE = flags.DEFINE_string("picture", "predictions.png", "Where to save the picture, as a PNG.")


def loss_of(model: nn.Module, pixels: Tensor, masks: Tensor) -> Tensor:
    return F.cross_entropy(model(images.normalize(pixels)), masks.long())


def masks_of(model: nn.Module, pixels: Tensor) -> Tensor:
    return model(images.normalize(pixels)).argmax(1)


def main() -> None:
    widths = SIZES[_SIZE.value]
    if _SIDE.value % (multiple := 2 ** (len(widths) - 1)):
        raise app.UsageError(f"With --size={_SIZE.value}, --side must be a multiple of {multiple}.")
    data = shapes(_SIDE.value) if _DATA.value is None else read_folder(user_path(_DATA.value), _SIDE.value)
    path = user_path(_PICTURE.value)
    if path.suffix.lower() != ".png" or path.is_dir():
        raise InputError(path, "--picture must name a .png file")
    output_folder(path.parent)
    seen, held_out = images.split(len(data.masks))
    model = UNet(widths, data.classes)
    command.place(model)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    print(f"Training {parameters:,} parameters on {len(seen):,} images with {data.classes} classes.")

    batches = training.random_batches(data.pixels[seen], data.masks[seen], size=BATCH_SIZE)
    rate = 1e-2 * min(1, 8 / widths[0])
    history = training.train(model, loss_of, batches, steps=_STEPS.value, learning_rate=rate, dtype=command.dtype())

    pixels, masks = data.pixels[held_out], data.masks[held_out]
    predicted = training.predict(model, masks_of, zip(pixels.split(BATCH_SIZE)), command.dtype())
    with blaming(path):
        picture(pixels[:SHOWN], masks[:SHOWN], predicted[:SHOWN], data.classes).save(path)
    print(f"{path} shows held-out images, their masks and the predictions.")
    score = dice(predicted, masks, data.classes)
    command.report(f"{history}, held-out Dice {score:.3f}", history.steps_a_second * BATCH_SIZE, "images")


if __name__ == "__main__":
    command.run(main)
