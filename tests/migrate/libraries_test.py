"""`migrate` over copies of large libraries."""

import ast
import importlib.util
import shutil
from pathlib import Path

import pytest

from torch_tpu.migrate._source.command import migrate

pytestmark = pytest.mark.manual


@pytest.mark.parametrize("name", ["transformers", "diffusers", "lightning"])
def test_every_changed_file_parses_and_a_second_pass_changes_nothing(name, tmp_path):
    source = Path(importlib.util.find_spec(name).origin).parent
    copy = shutil.copytree(source, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))

    report = migrate([str(copy)], write=True)

    changed = [change["file"] for change in report.facts["changes"]]
    print(f"{name}: {report.facts['files_read']} files, {len(changed)} changed, {len(report.findings)} findings")
    assert len(changed) > 20
    assert [finding for finding in report.findings if finding.code in ("unreadable", "unwritable")] == []
    for file in changed:
        ast.parse(Path(file).read_bytes())
    assert migrate(changed, write=True).facts["changes"] == []
