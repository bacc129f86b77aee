"""Lets a serving engine run this checkout, whose extension may be for another torch than the engine's."""

import shutil
from pathlib import Path

import torch_tpu


def stage_checkout(environment: Path, folder: Path) -> None:
    """Fills `folder`, for PYTHONPATH, with this checkout's Python and the extension that `environment` has."""
    package = Path(torch_tpu.__file__).parent
    shutil.copytree(package, folder / "torch_tpu", ignore=shutil.ignore_patterns("*.so"))
    for file in package.parent.glob("_torch_tpu_*.py"):
        shutil.copy(file, folder)
    for file in environment.absolute().glob("lib/*/site-packages/torch_tpu/*.so"):
        (folder / "torch_tpu" / file.name).symlink_to(file)
