"""The Llama example under torchrun, against one process on the CPU."""

import io
import subprocess
import sys

import pytest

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


def test_two_ranks_fine_tune_chat_and_save_as_one_does(tiny_llama, monkeypatch):
    chat, typed = [f"--model={tiny_llama}", "--tokens=12", "--interactive"], "Hello\nWho are you?\n"
    monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
    expected = run_example("llama", *chat, "--steps=10", "--device=cpu").output

    actual = torchrun(*chat, "--steps=10", "--save=adapter", input=typed)

    assert words(actual) == words(expected)
    monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
    loaded = run_example("llama", *chat, "--adapter=adapter", "--device=cpu").output
    assert loaded.splitlines()[:-1] == expected.splitlines()[:-1]
