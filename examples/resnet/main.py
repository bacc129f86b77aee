"""Classifies the images that are named with a pretrained ResNet-50. With none, trains a small ResNet.

resnet cat.jpg dog.png
resnet --images pets/     # pets/cat/*.jpg, pets/dog/*.jpg
"""

import statistics
import time
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from absl import app, flags
from torch import Tensor
from tqdm import tqdm
from transformers import AutoImageProcessor, AutoModelForImageClassification, ResNetConfig

from examples.resnet.labelled import digits, read_folder
from examples.shared import command, images, pretrained, training
from examples.shared.files import user_path

SIZES: dict[str, dict[str, Any]] = {
    "tiny": {"embedding_size": 8, "hidden_sizes": [16], "depths": [1]},
    "small": {"embedding_size": 16, "hidden_sizes": [16, 32, 64], "depths": [1, 1, 1]},
    "large": {"embedding_size": 64, "hidden_sizes": [64, 128, 256, 512], "depths": [2, 2, 2, 2]},  # ResNet-18.
}
BATCH_SIZE = 32

flags.adopt_module_key_flags(command)
_MODEL = flags.DEFINE_string("model", "microsoft/resnet-50", "What classifies: a name on the hub, or a folder.")
_IMAGES = flags.DEFINE_string("images", None, "What to train on: a folder for each class. By default, digits.")
_SIZE = flags.DEFINE_enum("size", "small", SIZES, "The size of the model to train.")
_SIDE = flags.DEFINE_integer("side", 32, "The side, in pixels, that training images are resized to.", lower_bound=8)
_STEPS = flags.DEFINE_integer("steps", 300, "How many batches to train on.", lower_bound=1)


@torch.no_grad()
def classify(paths: list[Path]) -> None:
    paths = [file for path in paths for file in (images.image_files(path) if path.is_dir() else [path])]
    for path in paths:  # A bad file is reported before the model is fetched.
        images.read_image(path)
    processor = pretrained.load(AutoImageProcessor.from_pretrained, _MODEL.value)
    model = pretrained.load(AutoModelForImageClassification.from_pretrained, _MODEL.value, dtype=command.dtype())
    command.place(model)

    seconds = []
    for path in tqdm(paths, unit="image"):
        pixels = processor(images.read_image(path), return_tensors="pt").pixel_values
        start = time.perf_counter()
        chances = model(pixels.to(model.device, model.dtype)).logits[0].float().softmax(-1).cpu()
        seconds.append(time.perf_counter() - start)
        top = chances.argsort(descending=True)[:5].tolist()
        tqdm.write("\n".join([str(path), *(f"{chances[i]:8.1%}  {model.config.id2label[i]}" for i in top)]))
    command.report(f"classified {len(paths)}", 1 / statistics.median(seconds), "images")


def logits_of(model: Any, pixels: Tensor) -> Tensor:
    return model(images.normalize(pixels)).logits


def loss_of(model: Any, pixels: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits_of(model, pixels), labels)


def learn() -> None:
    data = digits(_SIDE.value) if _IMAGES.value is None else read_folder(user_path(_IMAGES.value), _SIDE.value)
    seen, held_out = images.split(len(data.labels))
    config = ResNetConfig(layer_type="basic", id2label=dict(enumerate(data.classes)), **SIZES[_SIZE.value])
    model = AutoModelForImageClassification.from_config(config)
    command.place(model)
    print(f"Training {model.num_parameters():,} parameters on {len(seen):,} images of {len(data.classes)} classes.")

    batches = training.random_batches(data.pixels[seen], data.labels[seen], size=BATCH_SIZE)
    history = training.train(model, loss_of, batches, steps=_STEPS.value, learning_rate=3e-3, dtype=command.dtype())

    logits = training.predict(model, logits_of, zip(data.pixels[held_out].split(512)), command.dtype())
    accuracy = (logits.argmax(1) == data.labels[held_out]).float().mean()
    command.report(f"{history}, held-out accuracy {accuracy:.3f}", history.steps_a_second * BATCH_SIZE, "images")


def main(*files: str) -> None:
    if files and _IMAGES.present or _MODEL.present and not files:
        raise app.UsageError("Either name images for --model to classify, or train on --images.")
    if files:
        classify([user_path(file) for file in files])
    else:
        learn()


if __name__ == "__main__":
    command.run(main, takes_files=True)
