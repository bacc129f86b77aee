"""The Llama example under torchrun, against one process on the CPU."""

import io
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from tests.examples.running import run_example
from tests.support.process import environment

pytestmark = pytest.mark.manual


def torchrun(*flags, input=""):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, "--nproc-per-node=2", "-m", "examples.llama.main", *flags]
    variables = environment(TORCH_TPU_CPU_DEVICES=None, GLOO_SOCKET_IFNAME="lo")
    result = subprocess.run(command, env=variables, input=input, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr
    return result.stdout


def words(output):
    """Less the lines that XLA's collectives print, and the speed and compiles."""
    lines = [line for line in output.rsplit(" | ", 2)[0].splitlines() if "Gloo" not in line and "peer" not in line]
    return " ".join(lines).split()


def test_two_ranks_fine_tune_chat_and_save_as_one_does(tiny_llama, tmp_path, monkeypatch):
    model, typed = [f"--model={tiny_llama}", "--tokens=12"], "Hello\nWho are you?\n"
    run_example("llama", *model, "--device=cpu", "--steps=1", "--save=start")
    flags = [*model, "--adapter=start", "--steps=5", "--interactive"]
    monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
    expected = run_example("llama", *flags, "--device=cpu", "--save=one").output

    actual = torchrun(*flags, "--save=two", input=typed)

    assert words(actual) == words(expected) and "2 replies" in actual
    one, two = (load_file(tmp_path / folder / "adapter_model.safetensors") for folder in ("one", "two"))
    torch.testing.assert_close(two, one, atol=1e-4, rtol=0)  # A step moves a weight by about 2e-3.
