"""`check`, `plan` and `doctor`."""

import json
import os
from importlib.metadata import version
from pathlib import Path

import pytest
import torch

from tests.migrate.command import report_of, torch_tpu
from tests.support.process import environment
from torch_tpu.migrate import _doctor
from torch_tpu.migrate._cli import main
from torch_tpu.migrate._compare import Comparison

PLANTED = """
import torch, torch_tpu

library = torch.library.Library("planted", "DEF")
library.define("cpu_only(Tensor x) -> Tensor")
library.impl("cpu_only", lambda x: x + 1, "CPU")
library.define("double(Tensor x) -> Tensor")
library.impl("double", lambda x: x * 2, "CPU")
library.impl("double", lambda x: x * 2.01, "PrivateUse1")

model = torch.nn.Linear(4, 4).to("tpu")
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
wide = torch.ones(2, dtype=torch.complex128).to("tpu")
print((wide * wide).cpu())  # refused
for step in range(100):
    x = torch.ops.planted.cpu_only(torch.ones(2, 4).to("tpu"))  # fallback
    x = torch.ops.planted.double(x)  # mismatch
    x = x.repeat(step + 1, 1)  # recompile
    loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
    print(loss.item())  # host-read
    if step == 2:
        print([parameter.cpu() for parameter in (*model.parameters(), x, loss)])
"""

TRAINING = """
import sys, torch

with torch.device("cuda"):
    model = torch.nn.Linear(int(sys.argv[1]), 4, bias=False)
optimizer = torch.optim.AdamW(model.parameters())
for step in range(1000):
    loss = model(torch.ones(1, model.in_features, device="cuda")).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 4 == 0:
        print(loss.item())
        torch.save(model.bias, sys.argv[2])
"""


def written(folder, source):
    (script := folder / "script.py").write_text(source)
    return script


def places(report):
    return sorted((finding["code"], finding["line"]) for finding in report["findings"])


def marked(source, *without):
    marks = ((line.partition("  # ")[2], number) for number, line in enumerate(source.splitlines(), 1))
    return sorted(mark for mark in marks if mark[0] and mark[0] not in without)


def test_check_finds_each_planted_fault_at_its_line(tmp_path):
    script = written(tmp_path, PLANTED)

    report = report_of("check", "--compare", "--steps", 6, script, XLA_FLAGS=None, TORCH_TPU_PADDING="off")

    assert places(report) == marked(PLANTED)
    assert all(finding["file"] == str(script) and finding["fix"] for finding in report["findings"])
    assert (report["steps"], report["chip"]) == (6, "v6e")


def test_check_passes_a_clean_script(tmp_path):
    script = written(tmp_path, TRAINING)

    report = report_of("check", "--redirect", "--chip", "none", "--steps", 12, script, 4, tmp_path / "saved")

    assert report["findings"] == []
    assert report["steps"] == 12


@pytest.mark.manual
def test_check_finds_the_same_lines_without_comparing(tmp_path):
    report = report_of("check", "--chip", "none", "--steps", 6, written(tmp_path, PLANTED), TORCH_TPU_PADDING="off")

    assert places(report) == marked(PLANTED, "refused", "mismatch")


@pytest.mark.manual
@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import torch\nprint(torch.ones(1))", ("device-unused", None)),
        ("import torch\ntorch.ones(1).cuda()", ("script-error", 2)),
        ("import sys\n\nsys.exit(3)", ("script-error", 3)),
        ("x = 1\ndef broken(:", ("script-error", 2)),
    ],
)
def test_check_does_not_pass_a_script_that_it_could_not_check(tmp_path, source, expected):
    assert places(report_of("check", written(tmp_path, source))) == [expected]


@pytest.mark.manual
def test_check_follows_spawned_workers():
    script = Path(__file__).with_name("scripts") / "cuda_spawn.py"
    line = script.read_text().splitlines().index("        total = total.item()") + 1

    assert places(report_of("check", "--redirect", "--chip", "none", script)) == [("host-read", line)]


@pytest.mark.parametrize("autocast", [False, pytest.param(True, marks=pytest.mark.manual)], ids=["float32", "bfloat16"])
def test_comparing_blames_no_op_of_a_correct_model(autocast):
    torch.manual_seed(0)
    nn = torch.nn
    # The bias before the normalisation has a gradient that is nothing but rounding.
    layers = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(2)
    model = nn.Sequential(*layers, nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), nn.Flatten()).to("tpu")
    optimizer = torch.optim.AdamW(model.parameters())

    with Comparison() as comparison:
        with torch.autocast("tpu", torch.bfloat16, enabled=autocast):
            loss = nn.functional.cross_entropy(model(torch.randn(3, 1, 6, 6).to("tpu")), torch.arange(3, device="tpu"))
        loss.backward()
        optimizer.step()

    assert list(comparison.findings()) == []
    assert comparison.count > 60


@pytest.mark.parametrize("width", [1024, pytest.param(2**29, marks=pytest.mark.manual)])
def test_plan_says_whether_a_script_fits_and_saves_nothing(tmp_path, width):
    (checkpoint := tmp_path / "checkpoint").write_text("real weights")

    report = report_of(
        "plan", "--chip", "v6e", "--redirect", written(tmp_path, TRAINING), width, checkpoint, XLA_FLAGS=None
    )

    assert report["plan"]["resident_bytes"] == pytest.approx(3 * 16 * width, rel=0.1)
    assert [finding["code"] for finding in report["findings"]] == ([] if width == 1024 else ["does-not-fit"])
    assert checkpoint.read_text() == "real weights"


@pytest.mark.parametrize(
    "words",
    [["check", "absent.py"], ["run"], ["run", "-m", "absent"], ["migrate", "absent"], ["plan", "--chip=v1", __file__]],
)
def test_misuse_exits_with_2(words, capsys, monkeypatch):
    monkeypatch.syspath_prepend(os.getcwd())  # So that the path is restored.

    assert main(words) == 2
    assert f"torch-tpu {words[0]}: error: " in capsys.readouterr().err


def test_doctor_passes_this_installation():
    report = report_of("doctor")

    assert report["findings"] == []
    assert report["versions"]["torch"] == version("torch") and report["device"]["count"] >= 1


def test_doctor_explains_what_keeps_the_package_from_loading(tmp_path):
    (tmp_path / "torch-2.9.0.dist-info").mkdir()
    (tmp_path / "torch-2.9.0.dist-info/METADATA").write_text("Name: torch\nVersion: 2.9.0\n")
    (tmp_path / "torch.py").write_text("__version__ = '2.9.0'")
    paths = f"{tmp_path}:{environment()['PYTHONPATH']}"

    wrong_torch, bad_setting = report_of("doctor", PYTHONPATH=paths, TORCH_TPU_FALLBACK="never")["findings"]
    run = torch_tpu("run", tmp_path / "torch.py", PYTHONPATH=paths)

    assert wrong_torch["code"] == "wrong-version" and "pip install 'torch>=2." in wrong_torch["fix"]
    assert bad_setting["code"] == "bad-setting" and "warn, error" in bad_setting["message"]
    assert run.returncode == 2 and "torch-tpu doctor" in run.stderr


def test_doctor_names_the_cure_for_chips_that_cannot_be_opened(tmp_path, monkeypatch):
    files = {"sys/bus/pci/devices/0/vendor": "0x1ae0", "sys/bus/pci/devices/0/device": "0x006f", "dev/vfio/0": ""}
    for name, text in (files | {"proc/41/cmdline": "python\0train.py\0", "proc/41/fd/0": ""}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "proc/41/fd/3").symlink_to(tmp_path / "dev/vfio/0")
    monkeypatch.delenv("TORCH_TPU_PLATFORM", raising=False)
    monkeypatch.setenv("TORCH_TPU_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(os, "access", lambda *_: False)
    monkeypatch.setattr(_doctor, "installed", lambda name: "0.0.21" if name == "libtpu" else version(name))

    report = json.loads(_doctor.doctor(tmp_path.resolve()).as_json("doctor"))

    fixes = {finding["code"]: finding["fix"] for finding in report["findings"]}
    assert list(fixes) == ["wrong-version", "no-permission", "chip-busy", "cache-unwritable"]
    assert "libtpu==0.0." in fixes["wrong-version"] and "kill 41" in fixes["chip-busy"]
    assert "chmod" in fixes["no-permission"] and report["chips"] == ["v6e"]
