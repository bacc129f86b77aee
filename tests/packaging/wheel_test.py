"""The package as a user gets it: installed in a new venv, away from the checkout."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from torch_tpu._version import __version__

pytestmark = pytest.mark.skipif("WHEEL_DIR" not in os.environ, reason="WHEEL_DIR must hold the output of //:wheel")

TRAINING_STEP = """
import sys, torch, torch_tpu
assert torch_tpu.__file__.startswith(sys.prefix), torch_tpu.__file__

def train(device):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 2).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(torch.randn(8, 4).to(device)).square().mean().backward()
    optimizer.step()
    return model.weight.detach()

weight = train("tpu")
torch.testing.assert_close(weight.cpu(), train("cpu"))
print(weight.device.type, torch.tpu.metrics()["cpu_fallbacks"])
"""


class Venv:
    def __init__(self, root):
        venv.create(root, symlinks=True)
        self.root = root
        self.site = Path(sysconfig.get_path("platlib", "venv", {"platbase": str(root)}))

    def run(self, *command, **settings):
        env = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "TORCH_TPU_"))}
        env |= {"TORCH_TPU_CACHE_DIR": str(self.root / "cache"), **settings}
        result = subprocess.run(command, cwd=self.root, env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout.strip()

    def python(self, code, **settings):
        return self.run(self.root / "bin/python", "-c", code, **settings)

    def pip_install(self, *args):
        self.run(sys.executable, "-m", "pip", "--python", self.root / "bin/python", "install", *args)

    def link_dependencies(self, distribution):
        """Borrows from this environment what `distribution` declares and nothing else, as installing takes minutes."""
        for requirement in map(Requirement, distribution.requires or []):
            if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
                dependency = importlib.metadata.distribution(requirement.name)
                for name in {file.parts[0] for file in dependency.files} - {"..", "__pycache__"}:
                    if not (self.site / name).exists():
                        (self.site / name).symlink_to(dependency.locate_file(name))
                self.link_dependencies(dependency)

    @property
    def distribution(self):
        (distribution,) = importlib.metadata.distributions(name="torch-tpu", path=[str(self.site)])
        return distribution

    @property
    def files(self):
        return {str(file) for file in self.distribution.files}


@pytest.fixture(scope="module")
def wheel():
    (path,) = Path(os.environ["WHEEL_DIR"]).absolute().glob("*.whl")
    return path


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    environment = Venv(tmp_path_factory.mktemp("wheel"))
    environment.pip_install("--no-index", "--no-deps", wheel)
    environment.link_dependencies(environment.distribution)
    return environment


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A repository of the working tree as it is now, so that pip leaves no build folder in the real one."""
    source, copy = Path(__file__).resolve().parents[2], tmp_path_factory.mktemp("checkout")
    listing = subprocess.check_output(["git", "ls-files", "-co", "--exclude-standard"], cwd=source, text=True)
    for name in listing.splitlines():
        if (source / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source / name, copy / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in [["init"], ["add", "."], ["commit", "-m", "Snapshot"]]:
        subprocess.run(git + command, cwd=copy, check=True, capture_output=True)
    return copy


def test_holds_the_extension_and_its_types_but_no_sources(wheel):
    names = set(zipfile.ZipFile(wheel).namelist())

    others = {name for name in names if name.startswith("torch_tpu/") and not name.endswith(".py")}
    assert others == {"torch_tpu/_C.so", "torch_tpu/_C.pyi", "torch_tpu/py.typed"}
    top_level = {name.partition("/")[0] for name in names}
    assert top_level == {"_torch_tpu_autoload.py", "torch_tpu", f"torch_tpu-{__version__}.dist-info"}


def test_runs_a_training_step(installed):
    assert installed.python(TRAINING_STEP) == "tpu 0"


def test_importing_torch_is_enough_when_a_platform_is_set(installed):
    code = "import torch; print(torch.accelerator.current_accelerator(), torch.ones(3, device='tpu').sum().item())"

    assert installed.python(code, TORCH_TPU_PLATFORM="cpu") == "tpu 3.0"


@pytest.mark.parametrize("settings", [{}, {"TORCH_TPU_PLATFORM": "cpu"}], ids=["plain", "autoloading"])
def test_can_be_imported_before_torch(installed, settings):
    # torch then calls the entry point while torch_tpu is half imported.
    assert installed.python("import torch_tpu, torch; print(torch.tpu.is_available())", **settings) == "True"


def test_changes_nothing_unless_asked_for(installed):
    code = """
import sys, torch
print(torch._C._get_privateuse1_backend_name(), hasattr(torch, "tpu"), {"torch_tpu._C", "jax"} & set(sys.modules))
"""
    assert installed.python(code) == "privateuseone False set()"


@pytest.mark.manual
@pytest.mark.parametrize("scheme", ["", "git+file://"], ids=["folder", "git"])
def test_pip_installs_the_same_files_without_bazel(installed, checkout, tmp_path, scheme):
    environment = Venv(tmp_path)
    environment.pip_install(f"{scheme}{checkout}")

    assert environment.files == installed.files
    assert environment.distribution.read_text("METADATA") == installed.distribution.read_text("METADATA")
    assert environment.python(TRAINING_STEP) == "tpu 0"
