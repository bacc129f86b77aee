"""Each example, with no flags, learns or answers."""

import re
import subprocess
import sys

import pytest
from PIL import Image

from tests.support.process import environment

pytestmark = pytest.mark.manual


def output_of(name, *flags):
    command = [sys.executable, "-m", f"examples.{name}.main", *flags]
    result = subprocess.run(command, env=environment(XLA_FLAGS=None), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    print(result.stdout)
    return result.stdout


def figure(pattern, output):
    return float(re.search(pattern + r" ([\d.]+)", output.splitlines()[-1])[1])


def test_mingpt_learns():
    assert figure("->", output_of("mingpt")) < 2


@pytest.mark.parametrize("flags", [[], ["--experts=4"]], ids=["dense", "experts"])
def test_qwen_learns_and_says_that_it_is_new(flags):
    output = output_of("qwen", *flags)

    assert "from scratch" in output
    assert figure("->", output) < figure("loss", output) - 3


def test_llama_answers():
    assert "Paris" in output_of("llama")


def test_llama_learns_its_name_with_lora():
    assert "Pebble" in output_of("llama", "--lora")


def test_resnet_learns_the_digits():
    assert figure("accuracy", output_of("resnet")) > 0.95


def test_dlrm_finds_the_planted_signal():
    assert figure("AUC", output_of("dlrm")) > 0.8


def test_unet_tells_discs_from_squares(tmp_path):
    assert figure("Dice", output_of("unet")) > 0.9
    assert Image.open(tmp_path / "predictions.png").format == "PNG"
