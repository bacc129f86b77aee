"""Users' files: what is read from them, and the one line that a bad one gets."""

import gzip
import io
import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoTokenizer

from examples.dlrm.clicks import PADDING, Clicks
from examples.llama.chats import IGNORED, read_chats, tokenize
from examples.resnet import labelled
from examples.shared.files import InputError
from examples.shared.images import read_image
from examples.shared.text import read_lines, read_text
from examples.unet import masks
from tests.examples.running import run_example
from tests.support.process import environment

TEXT = "Déjà vu: a naïve “quote”, and a snake 🐍.\nA second line.\n" * 3
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Olá"}]


def click(label="1", count="3", bag="68fd1e64"):
    return "\t".join([label, count, *[""] * 12, bag, *[""] * 25]) + "\n"


def chat(*messages):
    return json.dumps({"messages": messages}) + "\n"


def png(size=(8, 8), colours=2, format="PNG"):
    pixels = (np.arange(size[0] * size[1]) % colours).astype(np.uint8).reshape(size)
    Image.fromarray(pixels).save(file := io.BytesIO(), format)
    return file.getvalue()


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)


PAIRS = {f"d/{kind}/{name}.png": png() for kind in ("images", "masks") for name in "ab"}
BAD_INPUTS = [
    ("mingpt --text=f", {}, "f: No such file or directory"),
    ("mingpt --text=f", {"f/g": ""}, "f: Is a directory"),
    ("mingpt --text=f.gz", {"f.gz": gzip.compress(TEXT.encode())[:-20]}, "f.gz: Compressed file ended"),
    ("qwen --text=f", {"f": ""}, "f: the file is empty"),
    ("qwen --size=tiny --text=f", {"f": "word " * 30}, "f: too short: it has 31 tokens"),
    ("qwen --save=f", {"f": ""}, "f: File exists"),
    ("qwen --model=./m", {}, "m: No such file or directory"),
    ("qwen --model=m", {"m": ""}, "m: not a folder"),
    ("qwen --model=m", {"m/notes": ""}, "m: not a model's folder"),
    ("qwen --model=m", {"m/config.json": "{"}, "m: "),
    ("qwen --model=m", {"m/config.json": '{"model_type": "qwen3"}'}, "m: the model has no tokenizer"),
    ("llama --chats=f", {"f": "\n"}, "f: the file is empty"),
    ("llama --chats=f", {"f": chat(*CHAT) + "{oops}"}, "f:2: not JSON"),
    ("llama --chats=f", {"f": '{"text": "Hi"}'}, "f:1: a line must have the form"),
    ("llama --chats=f", {"f": chat(CHAT[0])}, "f:1: the chat has no reply"),
    ("llama --chats=f", {"f": chat({"role": "gpt", "content": ""})}, "f:1: the role 'gpt'"),
    ("llama --chats=f", {"f": chat({"role": "user", "content": None})}, "f:1: the user's content is not a string"),
    ("resnet f.jpg", {}, "f.jpg: No such file or directory"),
    ("resnet f.jpg", {"f.jpg": ""}, "f.jpg: the file is empty"),
    ("resnet f.jpg", {"f.jpg": "<html>"}, "f.jpg: not an image"),
    ("resnet f.png", {"f.png": png((99, 99), 251)[:100]}, "f.png: image file is truncated"),
    ("resnet --images=d", {}, "d: No such file or directory"),
    ("resnet --images=d", {"d/a.png": png()}, "d: it needs a folder of images for each of two or more classes"),
    ("resnet --images=d", {"d/a/1.png": png(), "d/b/notes.txt": ""}, "d/b: the folder holds no images"),
    ("dlrm --clicks=f", {}, "f: No such file or directory"),
    ("dlrm --clicks=f", {"f": ""}, "f: the file has no rows"),
    ("dlrm --clicks=f", {"f": click() + "\n1\t2\n"}, "f:3: expected 40 fields"),
    ("dlrm --clicks=f", {"f": click().replace("\t", ",")}, "f:1: expected 40 fields with tabs between"),
    ("dlrm --clicks=f", {"f": click(label="2")}, "f:1: the label is '2'"),
    ("dlrm --clicks=f", {"f": click(count="1,234")}, "f:1: field 2 is '1,234'"),
    ("dlrm --clicks=f", {"f": click(count="nan")}, "f:1: field 2 is 'nan'"),
    ("dlrm --clicks=f", {"f": click() * 10}, "f: the last fifth of its 10 rows needs both labels"),
    ("unet --data=d", {"d/a.png": png()}, "d: it needs two folders"),
    ("unet --data=d", PAIRS | {"d/images/c.png": png()}, "d/images/c.png: it has no mask"),
    ("unet --data=d", PAIRS | {"d/masks/b.png": png((4, 4))}, "d/masks/b.png: it has 4x4 pixels"),
    ("unet --data=d", PAIRS | {"d/masks/b.png": ""}, "d/masks/b.png: the file is empty"),
    ("unet --data=d", PAIRS | {"d/masks/b.gif": png(format="GIF")}, "d/masks/b.png: b.gif is a mask of the same name"),
    ("unet --data=d", {"d/images/a.png": png(), "d/masks/a.jpg": png(format="JPEG")}, "d/masks/a.jpg: a mask needs"),
    ("unet --data=d", {name: png(colours=1) for name in PAIRS}, "d/masks: the masks are all of one colour"),
    ("unet --data=d --picture=f.txt", PAIRS, "f.txt: --picture must name a .png file"),
]


@pytest.mark.parametrize(("command", "files", "message"), BAD_INPUTS, ids=[case[2] for case in BAD_INPUTS])
def test_a_bad_input_gets_one_line_before_any_training(tmp_path, command, files, message):
    write(tmp_path, files)

    run = run_example(*command.split(), "--device=cpu", check=False)

    assert run.error.startswith(f"{tmp_path}/{message}") and "\n" not in run.error
    assert not run.losses


def test_that_line_is_all_that_the_process_prints(tmp_path):
    command = [sys.executable, "-m", "examples.mingpt.main", "--text=absent.txt"]

    result = subprocess.run(command, env=environment(), capture_output=True, text=True)

    assert (result.returncode, result.stderr) == (1, f"{tmp_path}/absent.txt: No such file or directory.\n")


@pytest.mark.parametrize("damage", [b"", b"not weights"])
def test_damaged_weights_get_one_line(tmp_path, tiny_llama, damage):
    shutil.copytree(tiny_llama, tmp_path / "m")
    write(tmp_path, {"m/model.safetensors": damage})

    assert re.fullmatch(f"{tmp_path}/m: .*header.*", run_example("llama", "--model=m", check=False).error)


def test_a_chat_forgets_its_oldest_turns_but_refuses_one_message_that_does_not_fit(tiny_llama):
    flags = [f"--model={tiny_llama}", "--device=cpu", "--context=80", "--tokens=4"]

    assert run_example("llama", *flags, *["--prompt=" + "word " * 8] * 3).text.endswith("3 replies")
    assert "do not fit in --context=80" in run_example("llama", *flags, "--prompt=" + "word " * 20, check=False).error


def test_only_replies_are_learnt(tmp_path, tiny_llama):
    write(tmp_path, {"f": chat(*CHAT, *CHAT) + "\n"})
    tokenizer = AutoTokenizer.from_pretrained(tiny_llama)

    tokens, labels = tokenize(read_chats(tmp_path / "f"), tokenizer)

    assert [tokenizer.decode(row[row != IGNORED]) for row in labels] == ["Olá" + tokenizer.eos_token] * 2
    assert tokenizer.decode(tokens[1]) == "u: Hi\na: Olá\nu: Hi\na: Olá" + tokenizer.eos_token


def test_clicks_are_read_past_a_header_and_blank_lines(tmp_path):
    header = "\t".join(f"field{column}" for column in range(40)) + "\n"
    log = header + click("1", "-1", "a,b") + "\n" + click("0", "", "") + click("1.0", " 3 ", '"b"') + click("oops")
    write(tmp_path, {"day.gz": gzip.compress(log.replace("\n", "\r\n").encode("utf-8-sig"))})

    clicks = Clicks(read_lines(tmp_path / "day.gz"), "day", table_rows=1000, limit=3)
    counts, ids, offsets = clicks.batch(torch.arange(3), capacity=4)

    assert clicks.labels.tolist() == [1, 0, 1]
    torch.testing.assert_close(counts[:, 0], torch.tensor([0.5, 1, 4]).log())
    assert ids[0] != ids[1] == ids[2] != ids[3] == PADDING
    assert offsets.view(3, 26)[:, :2].tolist() == [[0, 2], [2, 2], [2, 3]]


def test_images_are_upright_opaque_and_of_eight_bits(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # The camera was on its side.
    Image.new("RGB", (4, 2)).save(tmp_path / "turned.jpg", exif=exif)
    Image.new("RGBA", (1, 1), (9, 9, 9, 0)).save(tmp_path / "clear.png")
    Image.new("I;16", (1, 1), 0x8000).save(tmp_path / "deep.png")

    assert read_image(tmp_path / "turned.jpg").size == (2, 4)
    assert read_image(tmp_path / "clear.png").getpixel((0, 0)) == (255, 255, 255)
    assert read_image(tmp_path / "deep.png").getpixel((0, 0)) == (128, 128, 128)


def test_a_folder_of_classes_is_read_past_stray_files(tmp_path):
    files = {"cat/1.PNG": png(), "cat/._1.png": "", "cat/Thumbs.db": "", "dog/1.png": png((5, 9)), ".git/x": ""}
    write(tmp_path, files | {"README": ""})

    data = labelled.read_folder(tmp_path, side=8)

    assert (data.classes, data.labels.tolist(), data.pixels.shape) == (["cat", "dog"], [0, 1], (2, 3, 8, 8))
    assert "1 images of 2 classes" in run_example("resnet", "--images=.", "--steps=1", "--device=cpu").output


@pytest.mark.parametrize("mode", ["L", "P", "RGB", "RGBA", "I;16"])
def test_each_colour_of_a_mask_is_a_class(tmp_path, mode):
    classes = np.arange(64, dtype=np.uint8).reshape(8, 8) % 3
    write(tmp_path, PAIRS)
    for name in "ab":
        Image.fromarray(classes * 100).convert(mode).save(tmp_path / f"d/masks/{name}.png")

    data = masks.read_folder(tmp_path / "d", side=8)

    assert data.classes == 3 and data.masks.tolist() == [classes.tolist()] * 2


def test_dice_is_the_mean_of_the_classes_that_occur():
    assert masks.dice(torch.tensor([0, 1, 1, 2]), torch.tensor([0, 0, 1, 2]), 4) == pytest.approx((2 / 3 + 1) / 2)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [(mark, encoding) for mark in ["", "\ufeff"] for encoding in ["utf-8", "utf-16-le", "utf-16-be"]]
    + [("\ufeff", "utf-32-le"), ("\ufeff", "utf-32-be")],
)
def test_encodings_and_line_endings_give_the_same_text(tmp_path, mark, encoding, newline):
    path = tmp_path / "book.txt"
    path.write_text(mark + TEXT, encoding=encoding, newline=newline)

    assert read_text(path, min_length=len(TEXT)) == TEXT


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["plain\n" * 50_000 + "café", "+-<>[]., " * 99, "a 😀 天地\n" * 5000], ids=len)
def test_text_whose_start_is_misleading_or_ends_inside_a_character(tmp_path, text, encoding):
    (path := tmp_path / "book.txt").write_text(text, encoding=encoding)

    assert read_text(path, min_length=1) == text


def test_a_letter_and_its_combining_accent_are_one_character(tmp_path):
    path = tmp_path / "book.txt"
    path.write_text("cafe\u0301", encoding="utf-8")

    assert read_text(path, min_length=1) == "caf\u00e9"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "the file is empty"),
        (b"\xef\xbb\xbf \r\n", "the file is empty"),
        (b"Too few.", "too short: it has 8 characters, and training needs 65"),
        ("café au lait".encode("cp1252") * 9, "not UTF-8 text: invalid continuation byte at byte 3"),
        (TEXT.encode("utf-16")[:-1], "not UTF-16-LE text: truncated data"),
        (bytes(100), "not text"),
    ],
    ids=["empty", "blank", "short", "cp1252", "truncated", "binary"],
)
def test_an_unusable_file_is_named_with_the_cause(tmp_path, data, cause):
    path = tmp_path / "book.txt"
    path.write_bytes(data)

    with pytest.raises(InputError, match=re.escape(f"{path}: {cause}")):
        read_text(path, min_length=65)
