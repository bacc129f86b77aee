"""Versions are pinned in several files, each read by a different tool."""

import sys
import tomllib
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from torch_tpu._version import TORCH_VERSION

ROOT = Path(__file__).parents[2]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
BUILD_REQUIREMENTS = PYPROJECT["build-system"]["requires"]
DEPENDENCIES = PYPROJECT["project"]["dependencies"]
EXTRAS = PYPROJECT["project"]["optional-dependencies"]["tpu"]  # `litert` is tested in an environment of its own.
LOCK = [line for file in ROOT.glob("third_party/python/*_lock.txt") for line in file.read_text().splitlines()]
LOCKED = {canonicalize_name(name): version for name, _, version in (line.partition("==") for line in LOCK) if version}


def test_every_torch_pin_agrees():
    for requirements in [BUILD_REQUIREMENTS, DEPENDENCIES, LOCK]:
        assert f"torch=={TORCH_VERSION}" in requirements
    assert torch.__version__.partition("+")[0] == TORCH_VERSION


@pytest.mark.parametrize("line", sorted({*BUILD_REQUIREMENTS, *DEPENDENCIES, *EXTRAS}))
def test_the_lock_file_satisfies_the_metadata(line):
    requirement = Requirement(line)

    assert LOCKED[canonicalize_name(requirement.name)] in requirement.specifier


def test_pybind11_is_the_release_that_torch_bundles():
    # With another, tensors still convert, but the classes that torch binds do not.
    homes = [Path(torch.__file__).parent, Path(sys.prefix)]  # conda keeps the headers in the second.
    header = next(file for home in homes for file in home.glob("include/pybind11/detail/common.h")).read_text()

    for part, number in zip(["MAJOR", "MINOR", "PATCH"], LOCKED["pybind11"].split("."), strict=True):
        assert f"#define PYBIND11_VERSION_{part} {number}\n" in header
